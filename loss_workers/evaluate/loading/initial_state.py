"""What a program's objects held when it was loaded, so that what fn leaves on them can go."""

import contextlib
import itertools
import operator
from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterable, Sequence
from types import CellType, ModuleType
from typing import Any

_MAPPINGS = (dict, OrderedDict, defaultdict)
CONTAINERS = frozenset({*_MAPPINGS, list, deque, set})
_UNSET = object()


class InitialState:
    """A shallow copy of the places where fn may cache: containers, closures' cells and globals.

    An object's attributes are among the containers, as its `__dict__`.
    """

    def __init__(
        self,
        containers: Iterable[Any] = (),
        cells: Iterable[CellType] = (),
        module_globals: Sequence[tuple[ModuleType, dict[str, Any]]] = (),
    ) -> None:
        self._containers = list(containers)
        self._lengths = list(map(len, self._containers))
        self._copies = [each.copy() if each else () for each in self._containers]
        # Live views, and what they show now: one pass over both finds any change.
        filled = [each for each in self._containers if each]
        self._views = [*filled, *(each.values() for each in filled if type(each) in _MAPPINGS)]
        self._members = list(itertools.chain.from_iterable(self._views))
        self._cells = [(cell, _contents(cell)) for cell in cells]
        self._globals: dict[ModuleType, dict[str, Any]] = {}
        for module, values in module_globals:
            self._globals.setdefault(module, {}).update(values)

    @property
    def holders(self) -> list[Any]:
        """Its own containers that refer to the members of the program's."""
        return [self._members, *self._copies]

    def restore(self) -> bool:
        """Returns whether anything had changed."""
        return self._restore_containers() | self._restore_cells() | self._restore_globals()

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

    def _restore_cells(self) -> bool:
        changed = [(cell, value) for cell, value in self._cells if _contents(cell) is not value]
        for cell, value in changed:
            if value is _UNSET:
                del cell.cell_contents
            else:
                cell.cell_contents = value
        return bool(changed)

    def _restore_globals(self) -> bool:
        has_changed = False
        for module, values in self._globals.items():
            namespace = vars(module)
            if not all(map(operator.is_, map(namespace.get, values), values.values())):
                namespace.update(values)
                has_changed = True
        return has_changed


def _contents(cell: CellType) -> Any:
    with contextlib.suppress(ValueError):
        return cell.cell_contents
    return _UNSET
