"""Asks nodes how they are, and draws the answers."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import zmq
from rich.table import Table
from rich.text import Text

from ...protocol import messages
from ...protocol.errors import AuthenticationError, FleetError, VersionError
from ...protocol.messages import Hello, Roster
from ...protocol.network import addresses, connection, sockets
from ...protocol.network.addresses import Address, Source
from ...protocol.network.keys import Key

_WAIT_SECONDS = 3.0
_COLUMNS = {
    "workers": "workers",
    "busy": "busy",
    "queued": "queued",
    "trainers": "trainers",
    "samples_per_second": "samples/s",
    "restarts": "restarts",
}


def survey(sources: list[Source], key: Key) -> list[dict[str, Any]]:
    """One entry for each node, with ``"error"`` set if it did not answer."""
    named: list[Address] = []
    entries: list[dict[str, Any]] = []
    for source in sources:
        found = addresses.announced(source) if isinstance(source, Path) else [source]
        named += found
        if not found:
            entries.append({"address": f"dir:{source}", "error": "no node is announced there"})
    named = list(dict.fromkeys(named))
    with zmq.Context() as context, ThreadPoolExecutor(32) as pool:
        asked = []
        for address, lookup in [(each, pool.submit(addresses.resolve, each)) for each in named]:
            try:
                asked.append({at: pool.submit(_ask, context, at, key) for at in lookup.result()})
            except ValueError as error:
                entries.append({"address": str(address), "error": str(error)})
        for answers in asked:
            # A machine with both kinds of IP address has answered if it did so on one kind.
            alive = {at.ipv6 for at, answer in answers.items() if not answer.result()["error"]}
            entries += [
                each.result() for at, each in answers.items() if not alive or at.ipv6 in alive
            ]
    return list({entry.get("node", entry["address"]): entry for entry in entries}.values())


def _ask(
    context: sockets.Context, endpoint: Address, key: Key, again: bool = True
) -> dict[str, Any]:
    link = connection.Connection(context, endpoint, key, connection.session_name())
    try:
        sockets.send(link.socket, Hello(trainer=False))
        readable, *_ = zmq.select([link.socket, link.monitor], [], [], _WAIT_SECONDS)
        if not readable:
            raise FleetError(connection.NO_ANSWER)
        if link.socket not in readable:
            raise connection.diagnose(endpoint, key)
        roster = messages.decode(sockets.receive(link.socket))
        if not isinstance(roster, Roster):
            raise FleetError("it did not answer with its status")
    except FleetError as error:
        if again and isinstance(error, AuthenticationError):
            # It may have come up between the attempt and the diagnosis.
            return _ask(context, endpoint, key, again=False)
        cause = connection.version_mismatch(error) if isinstance(error, VersionError) else error
        return {"address": str(endpoint), "error": str(cause)}
    finally:
        link.close()
    about = {"node": roster.node, "python": roster.python, "torch": roster.torch}
    counts = {
        name: value for name, value in roster.report.items() if type(value) in (int, float, bool)
    }
    return {**counts, **about, "address": str(endpoint), "error": None}


def table(entries: list[dict[str, Any]]) -> Table:
    drawn = Table(box=None)
    drawn.add_column("node", no_wrap=True)
    for title in _COLUMNS.values():
        drawn.add_column(title, justify="right", no_wrap=True)
    drawn.add_column("state")
    for entry in entries:
        state = "down" if entry["error"] else "draining" if entry.get("draining") else "up"
        numbers = [f"{entry[name]:.0f}" if name in entry else "-" for name in _COLUMNS]
        drawn.add_row(literal(entry["address"]), *numbers, state)
    return drawn


def problems(entries: list[dict[str, Any]]) -> list[Text]:
    return [literal(f"{entry['address']}: {entry['error']}") for entry in entries if entry["error"]]


def literal(text: str) -> Text:
    """Neither markup nor a terminal's escape codes take effect."""
    return Text("".join(char if char.isprintable() else repr(char)[1:-1] for char in text))
