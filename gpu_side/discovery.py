"""Finds the endpoints behind a fleet's addresses, again and again, on a thread that may block."""

import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple, TypeAlias

from ..protocol import addresses
from ..protocol.addresses import Address, Source, describe

# A launcher that knows where its nodes are is a function.
Finder: TypeAlias = Source | Callable[[], list[Address]]

_EAGER_SECONDS, _CALM_SECONDS = 0.25, 2.0


class Found(NamedTuple):
    name: str
    endpoints: list[Address]
    problem: str  # why there is none
    listing: bool  # its nodes come and go, so one bad entry says nothing about the rest


class Discovery:
    def __init__(self, finders: Sequence[Finder]) -> None:
        self.found = [Found(describe(each), [], "still looking it up", True) for each in finders]
        self.eager = True
        self._finders, self._closed = finders, threading.Event()
        threading.Thread(target=self._run, name="lossfleet-discovery", daemon=True).start()

    def close(self) -> None:
        self._closed.set()

    def _run(self) -> None:
        while not self._closed.is_set():
            for position, finder in enumerate(self._finders):
                self.found[position] = _look(finder)
            self._closed.wait(_EAGER_SECONDS if self.eager else _CALM_SECONDS)


def _look(finder: Finder) -> Found:
    endpoints: list[Address] = []
    problem = "no node has started yet"
    try:
        if isinstance(finder, Path):
            named = addresses.announced(finder)
            problem = "no node is announced there" if finder.is_dir() else "there is no such folder"
        else:
            named = [finder] if isinstance(finder, Address) else finder()
    except Exception as error:
        named, problem = [], str(error)
    for address in named:
        try:
            endpoints += addresses.resolve(address)
        except ValueError as error:
            problem = str(error)
    return Found(describe(finder), endpoints, problem, not isinstance(finder, Address))
