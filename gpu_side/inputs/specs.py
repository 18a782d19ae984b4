"""How each tensor of a call belongs to its samples.

Inputs, outputs and cotangents are all lists of specs, and a gradient has its tensor's spec. That
is what lets one autograd Function serve losses, layers and their derivatives of any order.
"""

from typing import Any, NamedTuple

import torch

from ...protocol.leaves import ArrayLeaf, TensorLeaf
from ...protocol.tensors import dtype_name
from ...protocol.torch_internals import is_wrapped_by_transform, unwrap_one_transform

ROWS = -1  # one slice along dimension 0 for each sample
SHARED = -2  # the same for all samples, so its gradient is their sum

HALVES = (torch.float16, torch.bfloat16)
_WIDER = {**dict.fromkeys(HALVES, torch.float32), torch.complex32: torch.complex64}
if hasattr(torch, "bcomplex32"):
    _WIDER[torch.bcomplex32] = torch.complex64
CPU = torch.device("cpu")


class TensorSpec(NamedTuple):
    """What is known of one tensor or array of a call, apart from its values."""

    key: str
    owner: int  # ROWS, SHARED, or the one sample that has it
    shape: tuple[int, ...]
    device: torch.device
    dtype: torch.dtype | None  # as fn sees it; None for an array


def spec_of(key: str, owner: int, value: Any) -> TensorSpec:
    if isinstance(value, torch.Tensor):
        return TensorSpec(key, owner, tuple(value.shape), value.device, dtype_for_fn(value))
    return TensorSpec(key, owner, value.shape, CPU, None)


def dtype_for_fn(tensor: torch.Tensor) -> torch.dtype:
    return _WIDER.get(tensor.dtype, tensor.dtype)


def widened(value: object) -> Any:
    """Autograd narrows the gradient again, after it has been scaled, so none underflows early."""
    if isinstance(value, torch.Tensor) and value.dtype in _WIDER:
        return value.to(_WIDER[value.dtype])
    return value


def as_sent(spec: TensorSpec, value: Any) -> Any:
    """A shared array in Fortran's order travels as its transpose, so that workers can map it."""
    if spec.dtype is None:
        return value.T if spec.owner == SHARED and value.flags.fnc else value
    return widened(value)


def requires_grad(value: object) -> bool:
    """At any level of torch.func's wrappers; vmap's hides what is inside it."""
    if not isinstance(value, torch.Tensor):
        return False
    while not value.requires_grad:
        if not is_wrapped_by_transform(value):
            return False
        value = unwrap_one_transform(value)
    return True


SHARDED_ADVICE = (
    "A sharded module has only this rank's part of its weights. Call the fleet inside its forward, "
    "where they are whole, and pass the weights that fn needs; or leave that module unsharded"
)
_PLAIN = (torch.Tensor, torch.nn.Parameter)


class NotDense(TypeError):
    """A kind of tensor that cannot travel."""


def is_dense(value: object) -> bool:
    """Whether it is a tensor that can travel as an array. Any other gets no gradient."""
    if not isinstance(value, torch.Tensor):
        return False
    if type(value) not in _PLAIN:
        _refuse_placeholder(value)
    if value.is_meta:
        return False  # It has no values, as in a template for `functional_call`.
    if value.layout == torch.strided and not (value.is_nested or value.is_quantized):
        return True
    if value.requires_grad or value.is_nested or value.is_quantized:
        raise NotDense(
            "a nested or quantized tensor, or a sparse one that requires grad, cannot be sent; "
            "pass the dense tensors that it is made of"
        )
    return False


def _refuse_placeholder(tensor: torch.Tensor) -> None:
    """Refuses the subclasses that do not hold their values."""
    if torch.nn.parameter.is_lazy(tensor):
        raise NotDense(
            "it is an uninitialized parameter or buffer. Run the lazy module once in the trainer, "
            "before the first call"
        )
    if type(tensor).__module__.startswith("torch.distributed."):
        raise NotDense(f"it is a {type(tensor).__name__}. {SHARDED_ADVICE}")


def leaf_of(key: str, value: Any) -> TensorLeaf | ArrayLeaf:
    if isinstance(value, torch.Tensor):
        dtype = dtype_name(dtype_for_fn(value))
        parameter = issubclass(type(value), torch.nn.Parameter)
        return TensorLeaf(key, dtype, parameter, requires_grad(value), list(value.shape))
    return ArrayLeaf(key, value.dtype.str, list(value.shape), value.flags.fnc)
