"""Remembers which parts a peer holds, so that each travels to it once."""

from collections.abc import Iterable, Mapping

from .messages import Payload


class Ledger:
    def __init__(self) -> None:
        self._held: set[int] = set()
        self._drops: list[int] = []
        self._stale = False

    def missing(self, needs: Iterable[int], parts: Mapping[int, Payload]) -> dict[int, Payload]:
        """The parts that the peer lacks. They count as sent."""
        new = {part: parts[part] for part in needs if part not in self._held}
        self._held.update(new)
        return new

    def forget(self, parts: Iterable[int]) -> None:
        dropped = self._held.intersection(parts)
        self._held -= dropped
        self._drops += dropped

    def take_drops(self) -> list[int]:
        """What the peer has not yet been told to forget."""
        drops, self._drops, self._stale = self._drops, [], False
        return drops

    def take_stale_drops(self) -> list[int]:
        """The same, but only if no chunk has carried any since this was last asked."""
        if self._stale:
            return self.take_drops()
        self._stale = True
        return []
