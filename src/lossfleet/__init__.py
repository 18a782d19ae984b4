"""Per-sample PyTorch losses, layers and tasks on a fleet of CPU workers, with gradients."""

# loky, which counts cores, needs this module. It cannot be imported once the main thread has ended.
import concurrent.futures.process  # noqa: F401
import importlib
import os
import sys
from typing import TYPE_CHECKING, Any

if sys.platform == "win32":
    raise ImportError(
        "lossfleet needs WSL on Windows: run `wsl --install`, then install lossfleet inside it."
    )

# An editable install of a checkout without symbolic links finds the folders at its top level.
if not os.path.isdir(os.path.join(__path__[0], "protocol")):
    __path__.append(os.path.dirname(os.path.dirname(__path__[0])))

from .protocol.errors import (
    AuthenticationError,
    ConnectError,
    FleetError,
    SampleError,
    SampleTimeoutError,
    WorkerCrashError,
)

if TYPE_CHECKING:
    from .gpu_side.check.checker import check
    from .gpu_side.connect import connect
    from .gpu_side.fleet import Fleet
    from .gpu_side.on_ray import launch_on_ray
    from .gpu_side.options import SPSA, FiniteDifferences, Perturbed
    from .gpu_side.pending import Pending

__all__ = [
    "SPSA",
    "AuthenticationError",
    "ConnectError",
    "FiniteDifferences",
    "Fleet",
    "FleetError",
    "Pending",
    "Perturbed",
    "SampleError",
    "SampleTimeoutError",
    "WorkerCrashError",
    "check",
    "connect",
    "launch_on_ray",
]

# Loaded on first use: they need torch, and the command line does not.
_HOMES = {
    "FiniteDifferences": "options",
    "Fleet": "fleet",
    "Pending": "pending",
    "Perturbed": "options",
    "SPSA": "options",
    "check": "check.checker",
    "connect": "connect",
    "launch_on_ray": "on_ray",
}


def __dir__() -> list[str]:
    return list(__all__)


if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module 'lossfleet' has no attribute {name!r}")
        value = getattr(importlib.import_module(f".gpu_side.{_HOMES[name]}", __name__), name)
        globals()[name] = value
        return value
