"""What all of a worker's trainers share: its modules, its settings, and what it may run."""

import pkgutil
from typing import Any

from ....protocol import mirror
from ....protocol.tickets import Dismissed
from ..tracebacks import Misuse
from .follower import Follower
from .program import Program


class Process:
    """The state of a worker's process, whose modules belong to one call at a time."""

    def __init__(self, only: list[str] | None, inline: bool) -> None:
        self.only, self.inline = only, inline
        # Whatever else fn raises is its failure, such as SystemExit or a Rust solver's panic.
        self.ending = KeyboardInterrupt if inline else Dismissed
        self._active: list[Program] | None = None
        self._installed = mirror.Installed()
        self.settings = Follower(restricted=only is not None)
        if not inline:
            self.settings.watch_imports()

    def activate(self, programs: list[Program]) -> None:
        if programs == self._active:
            return
        self.deactivate()
        for program in programs:
            scope = program.scope
            scope.enter()
            # In the trainer the real modules must stay, but where fn itself imports them.
            names = scope.imports & scope.modules.keys() if self.inline else scope.modules
            self._installed.add({name: scope.modules[name] for name in names})
            if not self.inline:
                self._installed.overlay(scope)
        self._active = programs

    def deactivate(self) -> None:
        self._installed.clear()
        self._active = None

    def imported(self, name: str) -> Any:
        if (only := self.only) is not None and name not in only:
            raise Misuse(f"it was started with --only {' --only '.join(only)}, not {name!r}.")
        return pkgutil.resolve_name(name)

    def refuse_if_restricted(self) -> None:
        if self.only is not None:
            raise Misuse(
                "it was started with --only, so it unpickles nothing. Give fn as one of "
                f"{', '.join(map(repr, self.only))}, and pass plain data alone."
            )
