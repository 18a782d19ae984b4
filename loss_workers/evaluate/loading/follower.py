"""Keeps a worker's process-wide settings as the trainer has them.

What a sample changes is undone before the next chunk. What an initializer, a factory or an import
of the worker's own changes stays, for as long as the trainer has the value that workers start with.
"""

import contextlib
import sys
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from ....protocol import mirror, settings, torch_internals
from ....protocol.settings import TABLE, Settings, Values

_LIBRARIES = {row.module for row in TABLE.values()}
# An import that computes for this long also takes some megabytes, and is worth preloading.
_SLOW_IMPORT_SECONDS = 0.1


class Follower:
    """Writes the trainer's settings into this process, and remembers which are the worker's own.

    A `restricted` worker takes no folder, path or environment from a trainer.
    """

    def __init__(self, restricted: bool) -> None:
        self._rows = {name for name, row in TABLE.items() if not (restricted and row.local)}
        self._reader = settings.Reader(local=True)
        self._initial = self._reader.read().copy()  # each row as this process first had it
        self._own: dict[tuple[str, str], Any] = {}  # by row and key
        self._followed: Settings | None = None  # what `follow` was last given
        self._trainers_modes = settings.modes()
        self._trainers_packed = b""
        self._trainers: Values = {}
        self._settled: Values | None = None  # what the reader gave when all was as it should be
        self._importing = False
        self.slow_imports: list[str] = []  # modules' names, until the trainer has been told

    def follow(self, wanted: Settings) -> None:
        """Puts a call's settings in force, where this process has others."""
        if wanted is not self._followed:
            self._take(wanted)
        settings.set_modes(self._trainers_modes)
        now = self._reader.read()
        if now is not self._settled:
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
            new_libraries = {name: self._wanted(name) for name in now if name not in before}
            for name, key in _differences(before | new_libraries, now):
                # A sample may be under way, with changes of its own that must not last.
                if name in before and before[name].get(key) != self._wanted(name).get(key):
                    continue
                if not (trainer_did_too and name in self._trainers):
                    self._own[name, key] = now[name].get(key)
                self._write({name: {**now[name], key: self._wanted(name).get(key)}}, now)

    def watch_imports(self) -> Callable[[], None]:
        """Treats what this thread's imports set as the worker's own. Returns what ends that."""
        thread = threading.get_ident()

        def watched(load: Callable[[ModuleSpec], ModuleType], spec: ModuleSpec) -> ModuleType:
            if threading.get_ident() != thread:
                return load(spec)
            with contextlib.nullcontext() if self._importing else self._outermost_import(spec.name):
                module = load(spec)
                if spec.name in _LIBRARIES:
                    # At once: the importer may go on to compute with it.
                    now = self._reader.read()
                    new = [name for name in now if TABLE[name].module == spec.name]
                    self._write({name: self._wanted(name) for name in new}, now)
            return module

        return torch_internals.wrap_imports(watched)

    @contextlib.contextmanager
    def in_trainer(self) -> Iterator[None]:
        """For samples that run in the trainer's process, which gets its settings back."""
        before, modes = self._reader.read(), settings.modes()
        with warnings.catch_warnings():
            stop_watching = self.watch_imports()
            try:
                yield
            finally:
                stop_watching()
                settings.set_modes(modes)
                self._write(before, self._reader.read())

    def _take(self, wanted: Settings) -> None:
        self._followed, self._trainers_modes = wanted, wanted.modes()
        if wanted.packed != self._trainers_packed:
            values = settings.unpack(wanted.packed)
            self._trainers = {name: values[name] for name in self._rows.intersection(values)}
            self._trainers_packed, self._settled = wanted.packed, None

    @contextlib.contextmanager
    def _outermost_import(self, module: str) -> Iterator[None]:
        # Whatever a pickle names, the trainer has imported: it has seen the warnings, and has
        # the settings that it wants.
        pickled = mirror.loading.get(None) is not None
        quiet = warnings.catch_warnings(action="ignore") if pickled else contextlib.nullcontext()
        self._importing, began = True, time.thread_time()
        try:
            with self.keeping(pickled), quiet:
                yield
            if time.thread_time() - began > _SLOW_IMPORT_SECONDS:
                self.slow_imports.append(module)
        finally:
            self._importing = False

    def _wanted(self, name: str) -> dict[str, Any]:
        """The trainer's values of a row, but the worker's own where the trainer has the initial."""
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
    """The row and key of each setting that differs, in the rows that both have."""
    return [
        (name, key)
        for name, values in ours.items()
        if values != theirs.get(name, values)
        for key in values | theirs[name]
        if values.get(key) != theirs[name].get(key)
    ]
