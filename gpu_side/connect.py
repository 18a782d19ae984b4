"""A fleet of nodes that are already running."""

import math
import numbers
import os
from collections.abc import Iterable, Sequence

import zmq

from ..protocol.errors import AuthenticationError
from ..protocol.network import addresses as parsing
from ..protocol.network import keys
from ..protocol.network.keys import Key
from .client.links.discovery import Finder
from .client.links.remote import RemoteTransport
from .client.thread import ClientThread
from .fleet import Fleet, Function
from .options import check_count


def connect(
    *addresses: str | Iterable[str],
    key_file: str | os.PathLike[str] | None = None,
    wait: float = 30.0,
    retries: int = 2,
    initializer: Function | None = None,
) -> Fleet:
    """A fleet of ``lossfleet serve`` nodes. It returns once one of them has answered.

    Nodes that come up, come back or appear behind a name later on join by themselves.

    Args:
        addresses: each is ``host:port``, or ``dir:PATH`` for a folder where nodes announce
            themselves. By default, those in ``LOSSFLEET_ADDRESS``.
        key_file: by default ``LOSSFLEET_KEY_FILE``, else ``lossfleet/key`` in your config folder.
        wait: the most seconds to spend with no node reachable, now or during a call.
        retries: how often a sample runs again after it has killed its worker.
        initializer: as for :class:`Fleet`. Its effects reach other trainers that use the nodes.

    Raises:
        ConnectError: no node answered in time.
        AuthenticationError: the key is missing, or is not the nodes' key.
    """
    sources = parsing.parse_all(addresses)
    if not isinstance(wait, numbers.Real):
        raise TypeError(f"wait must be a number of seconds, not {wait!r}.")
    if not 0 <= wait <= math.inf:
        raise ValueError(f"wait must not be negative; it is {wait}.")
    try:
        key = keys.read(keys.find(key_file))
    except ValueError as error:
        names = ", ".join(map(parsing.describe, sources))
        raise AuthenticationError(f"cannot connect to {names}: {error}") from None
    return reach(sources, key, wait, check_count("retries", retries, 0), initializer)


def reach(
    finders: Sequence[Finder], key: Key, wait: float, retries: int, initializer: Function | None
) -> Fleet:
    made: list[RemoteTransport] = []

    def transport(poller: zmq.Poller) -> RemoteTransport:
        made.append(RemoteTransport(poller, finders, key, wait))
        return made[0]

    fleet = Fleet.__new__(Fleet)._adopt(ClientThread(transport, None), retries, initializer)
    try:
        made[0].settled.wait()
        if made[0].failure:
            raise made[0].failure
    except BaseException:
        fleet.close()
        raise
    return fleet
