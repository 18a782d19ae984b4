"""Reads this process's settings, at little cost while they stay as they were."""

import copy
import operator
import sys
from collections.abc import Callable
from types import ModuleType
from typing import NamedTuple

import msgpack

from ..tensors import dtype_name, dtype_named
from .table import TABLE, Values
from .torch_modes import Modes, modes


class Settings(NamedTuple):
    """The settings of one call: torch's modes, then the values of the table, packed."""

    grad: bool
    default_dtype: str
    deterministic: bool
    deterministic_only_warns: bool
    anomaly: bool
    anomaly_checks_nan: bool
    packed: bytes

    def modes(self) -> Modes:
        return (
            self.grad,
            dtype_named(self.default_dtype),
            self.deterministic,
            self.deterministic_only_warns,
            self.anomaly,
            self.anomaly_checks_nan,
        )


class _Libraries(NamedTuple):
    """The rows whose libraries have been imported. Its last three fields run in parallel."""

    found: list[ModuleType | None] | None  # `sys.modules` at every row; None during an import
    names: list[str]
    peeks: list[Callable[[ModuleType], object]]
    modules: list[ModuleType]


class _Reading(NamedTuple):
    """A reader's last result. It is replaced whole, since several threads may make calls."""

    libraries: _Libraries
    peeked: list[object]
    values: Values


class Reader:
    """Reads the table. While no setting changes, it gives the same object again."""

    def __init__(self, local: bool) -> None:
        self._rows = {name: row for name, row in TABLE.items() if local or not row.local}
        self._module_names = [row.module for row in self._rows.values()]
        self._last = _Reading(_Libraries(None, [], [], []), [], {})

    def read(self) -> Values:
        last = self._last
        libraries = last.libraries
        found = list(map(sys.modules.get, self._module_names))
        if found != libraries.found:
            libraries = self._libraries(found)
        peeked = list(map(operator.call, libraries.peeks, libraries.modules))
        if libraries is last.libraries and peeked == last.peeked:
            return last.values
        before = dict(zip(last.libraries.names, last.peeked, strict=True))
        now = dict(zip(libraries.names, map(_as_it_is_now, peeked), strict=True))
        values = last.values
        if now != before:
            values = {
                name: last.values[name]
                if name in before and before[name] == now[name]
                else self._rows[name].read(module)
                for name, module in zip(libraries.names, libraries.modules, strict=True)
            }
        self._last = _Reading(libraries, list(now.values()), values)
        return values

    def _libraries(self, found: list[ModuleType | None]) -> _Libraries:
        present = {name: module for name, module in zip(self._rows, found, strict=True) if module}
        ready = {
            name: module
            for name, module in present.items()
            if not getattr(module.__spec__, "_initializing", False)
        }
        peeks = [self._rows[name].peek for name in ready]
        return _Libraries(found if ready == present else None, [*ready], peeks, [*ready.values()])


class _Current(NamedTuple):
    """The last result of `current`, with what it was made from."""

    modes: Modes
    values: Values
    settings: Settings


_READERS = {local: Reader(local) for local in (False, True)}
_CURRENT: dict[bool, _Current] = {}


def current(local: bool) -> Settings:
    """The settings for a call. `local`: its workers are on this machine."""
    now, values, last = modes(), _READERS[local].read(), _CURRENT.get(local)
    if last and values is last.values:
        if now == last.modes:
            return last.settings
        packed = last.settings.packed
    else:
        packed = msgpack.packb(values, default=_plain, unicode_errors="surrogatepass")
    grad, dtype, *switches = now
    settings = Settings._make((grad, dtype_name(dtype), *switches, packed))
    _CURRENT[local] = _Current(now, values, settings)
    return settings


def unpack(packed: bytes) -> Values:
    values: Values = msgpack.unpackb(packed, unicode_errors="surrogatepass")
    return values


def _as_it_is_now(peeked: object) -> object:
    """A peek may give a library's own list or dict, or a tuple of them."""
    return tuple(map(copy.copy, peeked)) if type(peeked) is tuple else copy.copy(peeked)


def _plain(value: object) -> object:
    return value.item() if hasattr(value, "item") else str(value)
