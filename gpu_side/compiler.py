"""Keeps torch.compile and the tracers out of a fleet's calls.

`torch.compiler.disable` would do, but it loads the compiler, which takes seconds, in every trainer
and in any worker that unpickles a model. These are the marks that the compiler looks for.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

from ..protocol.errors import FleetError
from ..protocol.torch_internals import (
    SKIP_FRAME,
    CompilerStrategy,
    is_tracing,
    set_compiler_strategy,
)

Function = TypeVar("Function", bound=Callable[..., Any])

_REASON = (
    "a lossfleet call runs Python in other processes, so it cannot be part of a graph. Drop "
    "fullgraph=True, or compile the parts before and after the call."
)


def opaque(function: Function) -> Function:
    """Makes a call of `function` one graph break, with nothing below it compiled."""
    vars(function).update(_torchdynamo_disable=True, _torchdynamo_disable_msg=_REASON)
    set_compiler_strategy(function.__code__, CompilerStrategy(SKIP_FRAME, SKIP_FRAME))
    return function


def refuse_tracing() -> None:
    """A trace would hold this call's results as constants, and give them for any input."""
    if is_tracing() or torch.compiler.is_exporting():
        raise FleetError(
            "a lossfleet call runs Python in other processes, so it cannot be traced or exported. "
            "Export the model without it, or with the plain loop in its place."
        )
