"""Says how an object is pickled, alike in a program and in a sample, with its tensors left out."""

import copyreg
import pickle
from collections.abc import Callable
from typing import Any

import cloudpickle
import torch

from ....protocol import trees
from ....protocol.leaves import Leaf
from ....protocol.mirror import objects
from ..handles import Handle
from ..specs import is_dense
from .attributes import has_own_reduce, reduce_own_subclass
from .later import Reduced
from .modules import reduce_module

_MAKE_EMPTY = (copyreg.__newobj__, object.__new__)  # type: ignore[attr-defined]


def reduce_lifted(value: object, leaf: Callable[[Any], Leaf]) -> Reduced | None:
    """How to pickle the value, or None for its own way. `leaf` takes what is lifted out."""
    if isinstance(value, torch.Tensor):
        if is_dense(value):
            return objects.lifted, tuple(leaf(value))
        # A sparse tensor copies its pieces, so it could not follow slots that change. One on the
        # meta device has no contents.
        return pickle.loads, (pickle.dumps(value if value.is_meta else value.cpu()),)
    if isinstance(value, torch.nn.Module):
        return reduce_module(value)
    if isinstance(value, Handle) or trees.is_plain_array(value):
        return objects.lifted, tuple(leaf(value))
    kind = type(value)
    if has_own_reduce(kind) and (reduced := reduce_own_subclass(value)):
        return reduced
    if hasattr(kind, "__getattr__") and not hasattr(kind, "__setstate__"):
        return _reduce_proxy(value)
    return None


def _reduce_proxy(value: object) -> Reduced | None:
    """Loading would ask it for `__setstate__` while it has nothing to pass the question to."""
    reduced = reduce_object(value)
    if not is_plain(value, reduced):
        return None
    make, arguments, state, *rest = reduced
    if type(state) is not dict or any(rest):
        return None
    return make, arguments, state, None, None, objects.set_attributes


def reduce_object(value: object) -> Any:
    """What pickle would make of a Python object; None for anything else."""
    if not objects.is_python_object(value) or type(value) in cloudpickle.Pickler.dispatch_table:
        return None
    return value.__reduce_ex__(5)


def is_plain(value: object, reduced: object) -> bool:
    """Whether `reduced` only makes an empty object and gives it a state."""
    if type(reduced) is not tuple or len(reduced) < 3:
        return False
    make, arguments, _, *rest = reduced
    has_items = any(rest[:2])
    return make in _MAKE_EMPTY and arguments == (type(value),) and not has_items
