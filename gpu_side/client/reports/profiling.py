"""Names ranges for torch.profiler, at no cost while it is off."""

import contextlib
from typing import Any

import torch

_NOTHING = contextlib.nullcontext()
_enabled = torch._C._autograd._profiler_enabled


def named(name: str) -> contextlib.AbstractContextManager[Any]:
    return torch.profiler.record_function(name) if _enabled() else _NOTHING
