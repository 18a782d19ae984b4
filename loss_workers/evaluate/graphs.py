"""Forward passes, and those of them that a worker keeps for a later backward."""

from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

import torch

from .loading.program import Program
from .outputs import Output

Leaves: TypeAlias = dict[str, torch.Tensor]  # by key


@dataclass(slots=True)
class KeptForward:
    """The forward pass of one sample, or of a group that ran together."""

    output: Output
    leaves: Leaves  # the sample's own trainable inputs
    shared: Leaves  # the trainable inputs of all samples
    clones: Leaves = field(default_factory=dict)  # what fn got in place of its own leaves


class KeptGroup(NamedTuple):
    """The one forward pass of samples that ran together."""

    units: list[int]
    forward: KeptForward


@dataclass(slots=True)
class KeptGraphs:
    """The graphs of one call. Any may be forgotten: backward then runs its samples again."""

    # The graphs of the samples that ran alone, by unit.
    samples: dict[int, KeptForward] = field(default_factory=dict)
    groups: dict[int, KeptGroup] = field(default_factory=dict)  # under each of its units
    program: Program | None = None  # whose objects and tensors they refer to

    def forget(self) -> None:
        self.samples.clear()
        self.groups.clear()


class GraphStore:
    """The kept graphs of all a trainer's calls, each under the id of a part."""

    def __init__(self) -> None:
        self._calls: dict[int, KeptGraphs] = {}

    def of_call(self, part: int, program: Program) -> KeptGraphs:
        if part not in self._calls:
            self._calls[part] = KeptGraphs()
        graphs = self._calls[part]
        graphs.program = program
        return graphs

    def forget(self, program: Program | None) -> None:
        """Drops the graphs that refer to that program's objects; or with None, all graphs."""
        for graphs in self._calls.values():
            if program in (None, graphs.program):
                graphs.forget()

    def drop(self, part: int) -> None:
        # An open chunk may still refer to them.
        if graphs := self._calls.pop(part, None):
            graphs.forget()
            graphs.program = None
