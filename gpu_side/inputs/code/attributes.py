"""Adds to an object's pickle the attributes that a library's `__reduce__` knows nothing of."""

import copyreg
import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from ....protocol.mirror import objects
from .later import Reduced
from .ownership import is_own

_METHODS = ("__reduce__", "__reduce_ex__")
_DEFAULTS = object.__reduce__, object.__reduce_ex__


def has_own_reduce(kind: Any) -> bool:
    """Whether its objects pickle in another way than by their state alone."""
    return (kind.__reduce__, kind.__reduce_ex__) != _DEFAULTS


def reduce_own_subclass(value: object) -> Reduced | None:
    """Reduces an object of the user's subclass of an array, a `defaultdict` or the like."""
    kind = type(value)
    if not is_own(kind.__module__) or kind in copyreg.dispatch_table:
        return None
    base = next(cls for cls in kind.__mro__ if not vars(cls).keys().isdisjoint(_METHODS))
    # A base with attributes of its own may leave some out on purpose, unless it is a container.
    chooses = base.__dictoffset__ and not issubclass(base, (dict, np.ndarray))
    if chooses or is_own(base.__module__):
        return None
    fields, slots = _attributes_of(value)
    slots = {name: item for name, item in slots.items() if not hasattr(base, name)}
    if not (fields or slots):
        return None
    reduced = value.__reduce_ex__(5)
    # NumPy's scalars arrive as objects of the base class, which have no place for attributes.
    keeps_class = reduced[0] is kind or any(argument is kind for argument in reduced[1])
    return completed(reduced, (fields, slots)) if keeps_class else None


def maker_with_attributes(batch: Any, rebuilt: Any) -> Callable[[dict[Any, Any]], Any]:
    """What makes a sample of a mapping's class, with the attributes that the batch was given.

    `rebuilt` is what the class makes of the batch's items. The attributes that it has too are left
    to the constructor, which may derive them from each sample's items.
    """
    cls = type(batch)
    if not is_own(cls.__module__):
        return cls
    ours, theirs = ({**fields, **slots} for fields, slots in map(_attributes_of, (batch, rebuilt)))
    given = {
        name: value
        for name, value in ours.items()
        if name not in batch and not (name in theirs and _seem_alike(value, theirs[name]))
    }
    return functools.partial(objects.with_attributes, cls, given) if given else cls


def _seem_alike(one: Any, other: Any) -> bool:
    """False only where a difference can be seen."""
    if type(one) is not type(other):
        return False
    compare: Any = type(one).__eq__
    if one is other or compare is object.__eq__:
        return True
    if isinstance(one, (torch.Tensor, np.ndarray)):
        if one.shape != other.shape:
            return False
        return bool(((one == other) | ((one != one) & (other != other))).all())  # NaN is NaN.
    try:
        return bool(one == other)
    except (RuntimeError, ValueError):  # It holds tensors or arrays.
        return True


def _attributes_of(value: object) -> tuple[dict[str, Any], dict[str, Any]]:
    """The attributes in the value's `__dict__`, and those in its slots."""
    state: Any = object.__getstate__(value)
    fields, slots = state if type(state) is tuple else (state, {})
    return fields or {}, slots


def completed(reduced: Any, attributes: Any) -> Reduced | None:
    """`reduced`, with attributes that a worker sets after its state."""
    if isinstance(reduced, str):
        return None  # The worker finds the object by that name.
    make, arguments, state, items, pairs, set_state = (*reduced, None, None, None, None)[:6]
    return make, arguments, (state, set_state, attributes), items, pairs, objects.complete
