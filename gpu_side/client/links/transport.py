"""What the dispatcher needs from the way to its nodes, be they remote, local or in this process."""

from collections.abc import Collection, Iterator
from typing import NamedTuple, Protocol, TypeAlias

from ....protocol.errors import FleetError
from ....protocol.messages import Cancel, ChunkMessage, Drop, Message


class Heard(NamedTuple):
    """A node joins with its first Roster. `address` is a remote one's."""

    node: int
    message: Message
    address: str | None = None


class Left(NamedTuple):
    """A node's session has ended, and all its chunks are lost."""

    node: int
    cause: str
    died: bool  # or so it seems; otherwise it is alive, but a message could not be used


class Stranded(NamedTuple):
    """There is no node, and waiting for one is over."""

    error: FleetError


Event: TypeAlias = Heard | Left | Stranded


class Transport(Protocol):
    """Registers its own sockets with the thread's poller. Only that thread calls it."""

    expected: int  # workers known to be coming
    chunk_bytes: int

    def events(self, readable: Collection[object]) -> Iterator[Event]: ...

    def tick(self, now: float, waiting: bool) -> Iterator[Event]:
        """Called several times a second. `waiting`: a call needs workers, and there is none."""

    def send(self, node: int, message: ChunkMessage | Drop | Cancel) -> None:
        """If the message cannot arrive, a `Left` event follows."""

    def disconnect(self) -> None:
        """Ends every session, with no event. Later ticks begin new ones."""

    def close(self) -> None: ...
