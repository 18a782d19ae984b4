"""What a program's objects held when it was loaded, so that what fn leaves on them can go."""

import itertools
import operator
from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterable, Mapping
from types import ModuleType
from typing import Any

_MAPPINGS = (dict, OrderedDict, defaultdict)
CONTAINERS = frozenset({*_MAPPINGS, list, deque, set})
_UNSET = object()


class InitialState:
    """A shallow copy of the places where fn may cache: containers, variables and globals.

    An object's attributes are among the containers, as its `__dict__`. A variable is a closure's
    cell, or one of an object's `__slots__`. A class's attributes count as its globals.
    """

    def __init__(
        self,
        containers: Iterable[Any] = (),
        variables: Iterable[tuple[object, str]] = (),
        module_globals: Iterable[tuple[ModuleType | type, dict[str, Any]]] = (),
    ) -> None:
        self._containers = list(containers)
        self._lengths = list(map(len, self._containers))
        self._copies = [each.copy() if each else () for each in self._containers]
        # Live views, and what they show now: one pass over both finds any change.
        filled = [each for each in self._containers if each]
        self._views = [*filled, *(each.values() for each in filled if type(each) in _MAPPINGS)]
        self._members = list(itertools.chain.from_iterable(self._views))
        self._variables = [(owner, name, _value_of(owner, name)) for owner, name in variables]
        self._globals: dict[ModuleType | type, dict[str, Any]] = {}
        for module, values in module_globals:
            self._globals.setdefault(module, {}).update(values)

    @property
    def holders(self) -> list[Any]:
        """Its own containers that refer to the members of the program's."""
        return [self._members, *self._copies]

    def contents(self) -> list[tuple[Any, Any]]:
        """What those places hold now. Each value comes after its key, or after None."""
        found: list[tuple[Any, Any]] = [
            (name, _value_of(owner, name)) for owner, name, _ in self._variables
        ]
        for container in [*map(vars, self._globals), *self._containers]:
            is_mapping = isinstance(container, Mapping)
            found += container.items() if is_mapping else [(None, each) for each in container]
        return found

    def restore(self) -> bool:
        """Returns whether anything had changed."""
        return self._restore_containers() | self._restore_variables() | self._restore_globals()

    def _restore_containers(self) -> bool:
        members = itertools.chain.from_iterable(self._views)
        if list(map(len, self._containers)) == self._lengths and all(
            map(operator.is_, members, self._members)
        ):
            return False
        for container, copy in zip(self._containers, self._copies, strict=True):
            if container or copy:
                container.clear()
                (container.extend if isinstance(container, list | deque) else container.update)(
                    copy
                )
        # A set may have come back in another order.
        self._members[:] = itertools.chain.from_iterable(self._views)
        return True

    def _restore_variables(self) -> bool:
        has_changed = False
        for owner, name, value in self._variables:
            if _value_of(owner, name) is not value:
                has_changed = True
                # Past a frozen dataclass's own methods, as a cache on one must have gone.
                if value is _UNSET:
                    object.__delattr__(owner, name)
                else:
                    object.__setattr__(owner, name, value)
        return has_changed

    def _restore_globals(self) -> bool:
        has_changed = False
        for owner, values in self._globals.items():
            find = vars(owner).get
            if not all(map(operator.is_, map(find, values), values.values())):
                has_changed = True
                for name in [name for name, value in values.items() if find(name) is not value]:
                    setattr(owner, name, values[name])
        return has_changed


def _value_of(owner: object, name: str) -> Any:
    try:
        return object.__getattribute__(owner, name)
    except (AttributeError, ValueError):  # the second for an empty cell
        return _UNSET
