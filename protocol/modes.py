"""The global switches of torch that a call takes from the trainer to its workers."""

from typing import Any

from .tensors import dtype_name, dtype_named

GRAD, DEFAULT_DTYPE, DETERMINISTIC, WARN_ONLY, ANOMALY, CHECK_NAN = range(6)


def current() -> list[Any]:
    import torch

    return [
        torch.is_grad_enabled(),
        dtype_name(torch.get_default_dtype()),
        torch.are_deterministic_algorithms_enabled(),
        torch.is_deterministic_algorithms_warn_only_enabled(),
        torch.is_anomaly_enabled(),
        torch.is_anomaly_check_nan_enabled(),
    ]


def apply(modes: list[Any]) -> None:
    import torch

    if modes != current():
        torch.set_grad_enabled(modes[GRAD])
        torch.set_default_dtype(dtype_named(modes[DEFAULT_DTYPE]))
        # The public switch imports the compiler, which would cost each worker seconds.
        torch._C._set_deterministic_algorithms(modes[DETERMINISTIC], warn_only=modes[WARN_ONLY])
        torch.set_anomaly_enabled(modes[ANOMALY], modes[CHECK_NAN])
