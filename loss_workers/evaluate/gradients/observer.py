"""Sees what the user's own code does with autograd: its backward passes, and its uses of `.grad`.

A worker has neither the trainer's graph nor its `.grad`s. So it reports which of them fn would have
needed, and the trainer judges whether that made a difference.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import torch

from ....protocol.tensors import nodes_behind
from ....protocol.work import Differences
from ..sample import Sample


class Observer:
    """An `AutogradSpy` that notes what the user's code has done since the last `clear`."""

    def __init__(self) -> None:
        self.sample: Sample | None = None  # while its forward runs
        self.clear()

    def clear(self) -> None:
        self.has_seen = False  # anything at all; until then, no `.grad` can have been set
        self.assigned: set[int] = set()  # the ids of tensors with a history that got a `.grad`
        self._has_accumulated = False
        self._read: set[str] = set()
        self._derivatives: set[tuple[str, str]] = set()

    def report(self) -> Differences | None:
        """What the trainer must judge, if anything."""
        # A fn that calls backward() reads `.grad` for its own gradients, or to clear it.
        read = [] if self._has_accumulated else sorted(self._read)
        derivatives = sorted(self._derivatives)
        return Differences({}, [], read, derivatives) if read or derivatives else None

    def on_empty_gradient(self, tensor: torch.Tensor, reader: str) -> None:
        # torch itself looks at `.grad` whenever it clears, copies or converts a module.
        if self.sample and not reader.startswith("torch.") and (key := self.sample.key_of(tensor)):
            self.has_seen = True
            self._read.add(key)

    def on_assignment(self, tensor: torch.Tensor) -> None:
        self.has_seen = True
        if not tensor.is_leaf:
            self.assigned.add(id(tensor))

    def on_backward(self, outputs: Sequence[Any], inputs: Sequence[Any], accumulates: bool) -> None:
        self.has_seen = True
        self._has_accumulated |= accumulates
        if (sample := self.sample) is None:
            return
        # Only these can have been computed from another input.
        shared = sample.chunk.loaded.leaves
        computed = {key: sample.leaves[key] for key in sample.clones}
        computed |= {key: shared[key] for key in sample.chunk.call.computed}
        if not computed:
            return
        variables = set(filter(None, map(sample.key_of, inputs or _readable(sample))))
        others = {key: leaf for key, leaf in computed.items() if variables - {key}}
        for key in leaves_behind(outputs, others):
            self._derivatives.update((variable, key) for variable in variables - {key})


def _readable(sample: Sample) -> list[torch.Tensor]:
    """The inputs whose `.grad` a plain backward() sets, but for parameters."""
    shared = sample.chunk.loaded.leaves.values()
    own = [clone for clone in sample.clones.values() if clone.retains_grad]
    return own + [leaf for leaf in shared if not isinstance(leaf, torch.nn.Parameter)]


def leaves_behind(values: Iterable[Any], leaves: dict[str, torch.Tensor]) -> list[str]:
    """The keys of those leaves that the values depend on."""
    sought = {id(leaf): key for key, leaf in leaves.items()}
    found = [sought.pop(id(value)) for value in values if id(value) in sought]
    for node in nodes_behind(values):
        if not sought:
            break
        if key := sought.pop(id(getattr(node, "variable", None)), None):
            found.append(key)
    return found


# One for the process, like the functions of torch that it stands in for.
OBSERVER = Observer()
