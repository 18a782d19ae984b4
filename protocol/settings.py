"""The process-wide settings that a call takes from the trainer to its workers."""

import os
import sys
from typing import Any

from .tensors import dtype_name, dtype_named

_MODES = 6


def current(local: bool = False) -> list[Any]:
    """Torch's modes; for workers on this machine, the working folder and import path too."""
    torch = sys.modules["torch"]
    found = [
        torch.is_grad_enabled(),
        dtype_name(torch.get_default_dtype()),
        torch.are_deterministic_algorithms_enabled(),
        torch.is_deterministic_algorithms_warn_only_enabled(),
        torch.is_anomaly_enabled(),
        torch.is_anomaly_check_nan_enabled(),
    ]
    return [*found, os.getcwd(), *map(os.fspath, sys.path)] if local else found


def apply(settings: list[Any]) -> None:
    local = len(settings) > _MODES
    if settings == current(local):
        return
    torch = sys.modules["torch"]
    grad, dtype, deterministic, warn_only, anomaly, check_nan, *place = settings
    torch.set_grad_enabled(grad)
    torch.set_default_dtype(dtype_named(dtype))
    # The public switch imports the compiler, which would cost each worker seconds.
    torch._C._set_deterministic_algorithms(deterministic, warn_only=warn_only)
    torch.set_anomaly_enabled(anomaly, check_nan)
    if local:
        os.chdir(place[0])
        sys.path[:] = place[1:]
