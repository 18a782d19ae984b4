"""Finds the endpoints behind a fleet's addresses, again and again, on threads that may block."""

import contextlib
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple, TypeAlias

from ....protocol.errors import ConnectError
from ....protocol.network import addresses
from ....protocol.network.addresses import Address, Source, describe

# A launcher that knows where its nodes are is a function. It raises ConnectError if waiting
# for them is of no use.
Finder: TypeAlias = Source | Callable[[], list[Address]]

_EAGER_SECONDS, _CALM_SECONDS = 0.25, 2.0
# A name that takes longer to look up counts from a later round.
_PROMPT_SECONDS = 0.25
_PENDING = "still looking it up"
# Each look-up takes descriptors.
_LOOKUPS_AT_ONCE = 64


class Found(NamedTuple):
    """The nodes that one address stands for at present."""

    name: str
    endpoints: list[Address]
    problem: str  # why there is none
    listing: bool  # its nodes come and go, so one bad entry says nothing about the rest
    lasting: bool = False  # waiting will not mend the problem


class _Lookup:
    """One name's latest records. A dead machine's name may take long, and must delay no other."""

    def __init__(self, address: Address, turns: threading.Semaphore) -> None:
        self.endpoints: list[Address] = []
        self.problem = _PENDING
        self._address, self._turns = address, turns
        self._thread: threading.Thread | None = None

    def renew(self) -> threading.Thread | None:
        """The thread that looks it up now, unless it is an IP address or one is still at it."""
        if self.endpoints == [self._address] or (self._thread and self._thread.is_alive()):
            return None
        self._thread = threading.Thread(target=self._resolve, name="lossfleet-lookup", daemon=True)
        self._thread.start()
        return self._thread

    def _resolve(self) -> None:
        try:
            with self._turns:
                self.endpoints = addresses.resolve(self._address)
        except ValueError as error:
            self.endpoints, self.problem = [], str(error)


class Discovery:
    """A thread that keeps resolving a fleet's addresses, and lists the results in `found`."""

    def __init__(self, finders: Sequence[Finder]) -> None:
        self.found = [Found(describe(each), [], _PENDING, True) for each in finders]
        self.eager = True
        self._finders, self._closed = finders, threading.Event()
        self._lookups: dict[Address, _Lookup] = {}
        threading.Thread(target=self._run, name="lossfleet-discovery", daemon=True).start()

    def close(self) -> None:
        self._closed.set()

    def _run(self) -> None:
        turns = threading.Semaphore(_LOOKUPS_AT_ONCE)
        while not self._closed.is_set():
            listed = [_list(finder) for finder in self._finders]
            self._lookups = {
                address: self._lookups.get(address) or _Lookup(address, turns)
                for named, *_ in listed
                for address in named
            }
            threads = []
            # If no thread can start now, the next round tries again.
            with contextlib.suppress(RuntimeError):
                threads = [lookup.renew() for lookup in self._lookups.values()]
            deadline = time.monotonic() + _PROMPT_SECONDS
            for thread in filter(None, threads):
                thread.join(max(0.0, deadline - time.monotonic()))
            self.found = [
                self._gather(finder, *each)
                for finder, each in zip(self._finders, listed, strict=True)
            ]
            self._closed.wait(_EAGER_SECONDS if self.eager else _CALM_SECONDS)

    def _gather(self, finder: Finder, named: list[Address], problem: str, lasting: bool) -> Found:
        lookups = [self._lookups[address] for address in named]
        endpoints = [endpoint for lookup in lookups for endpoint in lookup.endpoints]
        problem = lookups[0].problem if lookups else problem
        return Found(describe(finder), endpoints, problem, not isinstance(finder, Address), lasting)


def _list(finder: Finder) -> tuple[list[Address], str, bool]:
    """The addresses that it has now, what to say if there is none, and whether that will last."""
    try:
        if isinstance(finder, Path):
            problem = "no node is announced there" if finder.is_dir() else "there is no such folder"
            return addresses.announced(finder), problem, False
        named = [finder] if isinstance(finder, Address) else finder()
        return named, "no node has started yet", False
    except Exception as error:
        return [], str(error), isinstance(error, ConnectError)
