"""Gives unpickled objects their tensors, and the state that their own pickles leave out."""

from collections.abc import Callable
from typing import Any, NamedTuple

from .. import trees
from .scope import loading


def lifted(*fields: Any) -> Any:
    """The value of the leaf with those fields."""
    return loading.get().leaf(trees.read(fields))


def is_python_object(value: Any) -> bool:
    """Whether all its state is in attributes, so that it can be emptied and filled again."""
    kind: Any = type(value)
    return kind.__new__ is object.__new__


def set_attributes(target: Any, attributes: Any) -> None:
    """Takes what `object.__getstate__` gives: a dict, or a dict and the values of slots."""
    fields, slots = attributes if type(attributes) is tuple else (attributes, {})
    if fields:
        vars(target).update(fields)
    for name, value in slots.items():
        object.__setattr__(target, name, value)


class _Completion(NamedTuple):
    """What `complete` takes, as a plain tuple. The first two are from the object's own pickle."""

    state: Any
    set_state: Callable[[Any, Any], object] | None
    attributes: Any  # for `set_attributes`


def complete(target: Any, fields: tuple[Any, ...]) -> None:
    """Sets an object's state as pickle would, and then the attributes that the state lacks."""
    completion = _Completion._make(fields)
    if completion.state is not None:
        set_state = completion.set_state or getattr(type(target), "__setstate__", set_attributes)
        set_state(target, completion.state)
    set_attributes(target, completion.attributes)


def with_attributes(make: Callable[[Any], Any], attributes: dict[str, Any], items: Any) -> Any:
    """A sample of a batch that is a mapping of the user's class, with the batch's attributes."""
    made = make(items)
    for name, value in attributes.items():
        object.__setattr__(made, name, value)
    return made


class CachedValue:
    """The `forward` of a parametrization that the trainer has evaluated under ``cached()``.

    `holder` is a module, so that its buffer can take the next call's value in place.
    """

    def __init__(self, holder: Any) -> None:
        self.holder = holder

    def __call__(self) -> Any:
        return self.holder.value


def fill_cached(target: Any, fields: tuple[Any, dict[str, CachedValue]]) -> None:
    """Sets a parametrized module's state, and makes its tensors those of the trainer's cache."""
    state, cached = fields
    target.__setstate__(state)
    for name, value in cached.items():
        vars(target.parametrizations[name])["forward"] = value
