"""What the engine needs from the way to its workers, be they local or remote."""

from collections.abc import Collection, Iterator
from typing import Any, NamedTuple, Protocol, TypeAlias

from ..protocol.errors import FleetError
from ..protocol.messages import Chunk, Done, Drop, Lost


class Joined(NamedTuple):
    """A host is there, or its number of workers has changed. `node` is a remote one's address."""

    host: int
    slots: int
    node: str | None


class Left(NamedTuple):
    host: int
    cause: str


class Replied(NamedTuple):
    host: int
    message: Done | Lost


class Restarted(NamedTuple):
    host: int
    workers: int
    cause: str


class Stranded(NamedTuple):
    """There is no host, and waiting for one is over."""

    error: FleetError


Event: TypeAlias = Joined | Left | Replied | Restarted | Stranded


class Transport(Protocol):
    """Registers its own sockets with the engine's poller. Only the engine's thread calls it."""

    expected: int  # workers known to be coming
    chunk_bytes: int

    def events(self, readable: Collection[Any]) -> Iterator[Event]: ...

    def tick(self, now: float, waiting: bool) -> Iterator[Event]:
        """Called several times a second. `waiting`: a call needs workers, and there is none."""

    def send(self, host: int, message: Chunk | Drop) -> None:
        """If it cannot arrive, a Left follows."""

    def cancel(self, host: int, chunk: int) -> None: ...

    def close(self) -> None: ...
