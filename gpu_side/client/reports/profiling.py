"""Names ranges for torch.profiler, at no cost while it is off."""

import contextlib
from typing import Any

import torch

from ....protocol.torch_internals import profiler_enabled

_NOTHING = contextlib.nullcontext()


def named(name: str) -> contextlib.AbstractContextManager[Any]:
    return torch.profiler.record_function(name) if profiler_enabled() else _NOTHING
