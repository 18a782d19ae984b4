"""Reads and sets the modes of torch that change a result. Loads torch on first use."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeAlias

from .. import torch_internals

if TYPE_CHECKING:
    import torch

# Grad mode, the default dtype, deterministic algorithms and whether they only warn, anomaly
# detection and whether it looks for NaNs. It is read for every call and ticket, so it stays a
# plain tuple, to be compared and handed to `set_modes`.
Modes: TypeAlias = "tuple[bool, torch.dtype, bool, bool, bool, bool]"


@functools.cache
def _getters() -> tuple[Callable[[], Any], ...]:
    import torch

    return (
        torch.is_grad_enabled,
        torch.get_default_dtype,
        torch_internals.deterministic_algorithms,
        torch_internals.deterministic_only_warns,
        torch.is_anomaly_enabled,
        torch.is_anomaly_check_nan_enabled,
    )


def modes() -> Modes:
    return tuple(map(operator.call, _getters()))


def set_modes(wanted: Modes) -> None:
    if wanted == modes():
        return
    import torch

    grad, dtype, deterministic, only_warns, anomaly, check_nan = wanted
    torch.set_grad_enabled(grad)
    torch.set_default_dtype(dtype)
    # The public switch imports the compiler, which would cost each worker seconds.
    torch_internals.set_deterministic_algorithms(deterministic, warn_only=only_warns)
    torch.set_anomaly_enabled(anomaly, check_nan)
