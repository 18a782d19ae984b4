"""Keeps a worker's process-wide settings as the trainer has them.

What a sample changes is undone before the next chunk. What an initializer, a factory or an import
of the worker's own changes stays, for as long as the trainer has the value that workers start with.
"""

import contextlib
import importlib
import sys
import threading
import warnings
from collections.abc import Iterator
from importlib.machinery import ModuleSpec
from typing import Any

from ....protocol import mirror, settings
from ....protocol.settings import PACKED, TABLE, Values

# Every import that runs a module goes through its `_load_unlocked`. No public hook sees one end.
_IMPORTS: Any = importlib.import_module("importlib._bootstrap")
_LIBRARIES = {row.module for row in TABLE.values()}


class Follower:
    """A `restricted` worker takes no folder, path or environment from a trainer."""

    def __init__(self, restricted: bool) -> None:
        self._rows = {name for name, row in TABLE.items() if not (restricted and row.local)}
        self._reader = settings.Reader(local=True)
        self._initial = self._reader.read().copy()
        self._own: dict[tuple[str, str], Any] = {}
        self._packed = b""
        self._trainers: Values = {}
        self._settled: Values | None = None  # what the reader gave when all was as it should be
        self._importing = False

    def follow(self, wanted: list[Any]) -> None:
        settings.set_modes(wanted[:PACKED])
        if wanted[PACKED] != self._packed:
            values = settings.unpack(wanted[PACKED])
            self._trainers = {name: values[name] for name in self._rows.intersection(values)}
            self._packed, self._settled = wanted[PACKED], None
        if (now := self._reader.read()) is not self._settled:
            # Filters that only hide warnings do not show in the values, and must go too.
            self._write({name: self._wanted(name) for name in now}, {**now, "warnings": {}})
            self._settled = self._reader.read()

    @contextlib.contextmanager
    def keeping(self, trainer_did_too: bool = False) -> Iterator[None]:
        """The settings made inside it are the worker's own."""
        before, modes = self._reader.read(), settings.modes()
        try:
            yield
        finally:
            settings.set_modes(modes)
            now = self._reader.read()
            for name, key in _differences(before | self._new_libraries(before), now):
                # A sample may be under way, with changes of its own that must not last.
                if name in before and before[name].get(key) != self._wanted(name).get(key):
                    continue
                if not (trainer_did_too and name in self._trainers):
                    self._own[name, key] = now[name].get(key)
                self._write({name: {**now[name], key: self._wanted(name).get(key)}}, now)

    def watch_imports(self) -> None:
        load, thread = _IMPORTS._load_unlocked, threading.get_ident()

        def watched(spec: ModuleSpec) -> Any:
            if threading.get_ident() != thread:
                return load(spec)
            with contextlib.nullcontext() if self._importing else self._outermost_import():
                module = load(spec)
                if spec.name in _LIBRARIES:
                    # At once: the importer may go on to compute with it.
                    now = self._reader.read()
                    new = [name for name in now if TABLE[name].module == spec.name]
                    self._write({name: self._wanted(name) for name in new}, now)
            return module

        _IMPORTS._load_unlocked = watched

    @contextlib.contextmanager
    def in_trainer(self) -> Iterator[None]:
        """For samples that run in the trainer's process, which gets its settings back."""
        load, before, modes = _IMPORTS._load_unlocked, self._reader.read(), settings.modes()
        with warnings.catch_warnings():
            try:
                self.watch_imports()
                yield
            finally:
                _IMPORTS._load_unlocked = load
                settings.set_modes(modes)
                self._write(before, self._reader.read())

    @contextlib.contextmanager
    def _outermost_import(self) -> Iterator[None]:
        # Whatever a pickle names, the trainer has imported: it has seen the warnings, and has
        # the settings that it wants.
        pickled = mirror.loading.get(None) is not None
        quiet = warnings.catch_warnings(action="ignore") if pickled else contextlib.nullcontext()
        self._importing = True
        try:
            with self.keeping(pickled), quiet:
                yield
        finally:
            self._importing = False

    def _new_libraries(self, before: Values) -> Values:
        return {name: self._wanted(name) for name in self._reader.read() if name not in before}

    def _wanted(self, name: str) -> dict[str, Any]:
        initial = self._initial.setdefault(name, self._reader.read()[name])
        trainers = self._trainers.get(name, initial)
        return trainers | {
            key: value
            for (row, key), value in self._own.items()
            if row == name and trainers.get(key) == initial.get(key)
        }

    def _write(self, wanted: Values, now: Values) -> None:
        for name, key in _differences(wanted, now):
            row = TABLE[name]
            row.write(sys.modules[row.module], key, wanted[name].get(key))


def _differences(ours: Values, theirs: Values) -> list[tuple[str, str]]:
    return [
        (name, key)
        for name, values in ours.items()
        if values != theirs.get(name, values)
        for key in values | theirs[name]
        if values.get(key) != theirs[name].get(key)
    ]
