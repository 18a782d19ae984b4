"""Views CPU tensors as NumPy arrays and back, for every dtype. Loads torch on first use."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any

from .codec import Array
from .errors import ProtocolError

if TYPE_CHECKING:
    import torch

# NumPy has none of these, so their bits travel as integers of the same width.
_FOREIGN = ("bfloat16", "bcomplex32", "complex32", "float8", "float4")


@functools.cache
def _torch() -> Any:
    return importlib.import_module("torch")


@functools.cache
def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


@functools.cache
def dtype_named(name: str) -> torch.dtype:
    import torch

    dtype = vars(torch).get(name)
    if not isinstance(dtype, torch.dtype):
        raise ProtocolError(f"{name!r} is not a dtype of this version of torch")
    return dtype


@functools.cache
def _carrier(dtype: torch.dtype) -> torch.dtype:
    if dtype_name(dtype).startswith(_FOREIGN):
        return dtype_named(f"int{8 * dtype.itemsize}")
    return dtype


def is_inexact(tensor: torch.Tensor) -> bool:
    """Whether its dtype can have a gradient."""
    return tensor.is_floating_point() or tensor.is_complex()


def nodes_behind(values: Iterable[object]) -> Iterator[Any]:
    """Each node of the autograd graph that leads to those values, once."""
    ahead, seen = [getattr(value, "grad_fn", None) for value in values], {None}
    while ahead:
        if (node := ahead.pop()) not in seen:
            seen.add(node)
            ahead += [following for following, _ in node.next_functions]  # type: ignore[union-attr]
            yield node


def to_array(tensor: torch.Tensor) -> Array:
    """The tensor's own elements, without a copy unless it is a conjugate or negated view."""
    carrier = _carrier(tensor.dtype)
    if carrier is not tensor.dtype:
        tensor = tensor.detach().resolve_conj().resolve_neg().view(carrier)
    return tensor.numpy(force=True)


def to_tensor(array: Array, name: str | None = None) -> torch.Tensor:
    """A tensor on the array's memory. `name` is the dtype that `to_array` was given."""
    return tensor_maker(name)(array)


@functools.cache
def tensor_maker(name: str | None) -> Callable[[Array], torch.Tensor]:
    """`to_tensor` for one dtype."""
    from_numpy: Callable[[Array], torch.Tensor] = _torch().from_numpy
    if name is None or not name.startswith(_FOREIGN):
        return from_numpy
    dtype = dtype_named(name)
    return lambda array: from_numpy(array).view(dtype)
