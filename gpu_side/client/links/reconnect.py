"""Why each endpoint is out of use, when to try it again, and when to give up on them all.

It has no socket and no clock.
"""

import logging
import math
import sys
from dataclasses import dataclass

from ....protocol.errors import AuthenticationError, ConnectError
from ....protocol.network.addresses import Address
from .discovery import Found

log = logging.getLogger("lossfleet")

_QUIET_SECONDS = 2.0
_LONGEST_PAUSE, _LONGEST_PAUSE_ALONE = 2.0, 0.25
# Attempts a second over all endpoints, so that a folder of stale announcements costs little.
_CALM_RATE = 10
_MOST_NAMED = 8


@dataclass
class _Outage:
    """Why a node cannot be reached, and when to try it again."""

    error: ConnectError
    lasting: bool = False  # waiting will not mend it
    pause: float = 0.025
    retry_at: float = math.inf
    logged: bool = False


class Outages:
    """The endpoints that are out of use. A call waits at most `wait` seconds for any node."""

    def __init__(self, wait: float) -> None:
        self._wait = wait
        self._known: dict[Address, _Outage] = {}
        self._alone_since: float | None = None
        self._said_so = False

    def due(self, endpoints: set[Address], now: float) -> set[Address]:
        """Those of the endpoints to try now. Any other endpoint's outage is forgotten."""
        self._known = {each: self._known[each] for each in self._known.keys() & endpoints}
        return endpoints - {each for each, known in self._known.items() if now < known.retry_at}

    def turn(self, endpoint: Address) -> float:
        """Sorts endpoints: first the untried, then those that have been due for longest."""
        return self._known[endpoint].retry_at if endpoint in self._known else -math.inf

    def hold(self, endpoint: Address) -> None:
        """An attempt has failed, and there is no other until `note` says why."""
        self._known.setdefault(endpoint, _Outage(ConnectError("no answer yet")))
        self._known[endpoint].retry_at = math.inf

    def note(
        self, endpoint: Address, error: ConnectError, now: float, lasting: bool = False
    ) -> None:
        before = self._known.get(endpoint) or _Outage(ConnectError())
        # One refusal may be from a node that came up between the attempt and its diagnosis.
        lasting |= type(error) is type(before.error) is AuthenticationError
        patient = lasting or self._alone_since is None
        longest = max(_LONGEST_PAUSE, len(self._known) / _CALM_RATE)
        pause = min(2 * before.pause, longest if patient else _LONGEST_PAUSE_ALONE)
        logged = lasting and before.logged
        self._known[endpoint] = _Outage(error, lasting, pause, now + pause, logged)

    def clear(self, endpoint: Address) -> None:
        self._known.pop(endpoint, None)

    def carry_on(self) -> None:
        """Nobody waits for a node, so no error will tell of those that cannot be used."""
        self._alone_since, self._said_so = None, False
        for endpoint, outage in self._known.items():
            if outage.lasting and not outage.logged:
                outage.logged = True
                log.warning("node %s cannot be used: %s", endpoint, outage.error)

    def alone(self, found: list[Found], now: float) -> ConnectError | None:
        """A node is needed and none serves. Returns the error once waiting is over."""
        if self._alone_since is None:
            self._alone_since = now
            for known in self._known.values():
                if known.retry_at < math.inf:
                    known.retry_at = min(known.retry_at, now)
        waited, hopeless = now - self._alone_since, all(map(self._hopeless, found))
        # Even with no patience, one attempt gets its answer.
        if hopeless or waited > max(self._wait, 1.0):
            self._alone_since, self._said_so = None, False
            kinds = (type(known.error) for known in self._known.values() if known.lasting)
            after = "" if hopeless else f" within {self._wait:g} seconds"
            text = f"no node could be reached{after}. {self._explain(found)}"
            return next(kinds, ConnectError)(text)
        if waited > _QUIET_SECONDS and not self._said_so:
            self._said_so = True
            line = f"waiting up to {self._wait:g} seconds for a node. {self._explain(found)}"
            print(f"lossfleet: {line}", file=sys.stderr, flush=True)
        return None

    def _hopeless(self, found: Found) -> bool:
        """A machine with both kinds of IP address may well listen on only one of them."""
        kinds = {each.ipv6 for each in found.endpoints}
        promising = {each.ipv6 for each in found.endpoints if self._is_passing(each)}
        return found.lasting or (not found.listing and kinds != promising)

    def _explain(self, found: list[Found]) -> str:
        lines = []
        for each in found:
            if not each.endpoints:
                lines.append(f"{each.name}: {each.problem}")
            for endpoint in sorted(each.endpoints, key=self._is_passing)[:_MOST_NAMED]:
                name = each.name if each.name == str(endpoint) else f"{each.name} ({endpoint})"
                known = self._known.get(endpoint)
                lines.append(f"{name}: {known.error if known else 'no answer yet'}")
        return " ".join(line if line.endswith(("?", ".")) else f"{line}." for line in lines)

    def _is_passing(self, endpoint: Address) -> bool:
        return not (endpoint in self._known and self._known[endpoint].lasting)
