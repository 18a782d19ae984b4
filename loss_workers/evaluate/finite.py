"""`check_finite=True`: a NaN or an infinity in a sample's value or gradient is its failure."""

from typing import Any

import numpy as np
import torch

from ...protocol.plans import LOSS, CallPlan
from ...protocol.tensors import dtype_named
from ...protocol.torch_internals import sparse_values_of
from .gradients.autograd import Cotangents, Gradients
from .outputs import Output
from .sample import Sample


def check_output(call: CallPlan, output: Output) -> None:
    values = list(output.values.values())
    if call.kind == LOSS and not values:
        # A plain number may overflow only in the dtype that the trainer gives it.
        values = [torch.tensor(output.tree, dtype=torch.float64).to(dtype_named(call.dtype))]
    for value in values:
        _check(value, "its value" if call.kind == LOSS else "its output")


def check_gradients(
    call: CallPlan, sample: Sample, gradients: Gradients, cotangents: Cotangents
) -> None:
    # An overflow from further on is not this sample's fault, and GradScaler must see it.
    if not all(is_finite(each) for given in cotangents for each in given.values()):
        return
    for key, gradient in gradients.items():
        if not is_finite(gradient):
            holders = (at for at, tree in enumerate(call.arguments) if key in sample.keys(tree))
            other = f"a tensor of shape {tuple(gradient.shape)}"
            _check(gradient, "the gradient of " + next(map("argument {}".format, holders), other))


def is_finite(value: Any) -> bool:
    if isinstance(value, torch.Tensor):
        return bool((sparse_values_of(value) if value.is_sparse else value).isfinite().all())
    return bool(np.isfinite(value).all())


def _check(value: Any, what: str) -> None:
    if not is_finite(value):
        found = sparse_values_of(value) if getattr(value, "is_sparse", False) else value
        kind = "NaN" if (found != found).any() else "an infinity"
        raise FloatingPointError(f"{what} is not finite: it holds {kind} (check_finite=True).")
