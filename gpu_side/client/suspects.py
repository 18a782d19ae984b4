"""Finds the sample that takes its whole node down.

Under Kubernetes, a sample that runs out of memory kills every process of its node, and so leaves
nobody to say which it was. Sent on from node to node, it would end them all. So a unit that has
been on two nodes as they died is a suspect, and runs on a node by itself. If that node dies too,
the unit is blamed.
"""

from collections import deque
from dataclasses import dataclass, field


@dataclass(eq=False)
class Suspects:
    """The units of one request that have been on a node as it died."""

    ranges_lost: list[range] = field(default_factory=list)  # the chunks that such nodes had begun
    waiting: deque[int] = field(default_factory=deque)  # units that are to run apart

    def node_died_under(self, units: range) -> list[range]:
        """Makes suspects of those to which this has happened before. Returns the other units."""
        others, done = [], units.start
        for earlier in sorted(self.ranges_lost, key=lambda each: each.start):
            again = range(max(done, earlier.start), min(units.stop, earlier.stop))
            if again:
                others.append(range(done, again.start))
                self.waiting += again
                done = again.stop
        others.append(range(done, units.stop))
        self.ranges_lost.append(units)
        return [each for each in others if each]
