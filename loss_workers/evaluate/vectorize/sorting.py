"""Runs those of a ticket's samples that can run together, and leaves the rest to the loop."""

import statistics
from collections.abc import Callable, Hashable, Iterable
from time import perf_counter
from typing import Any

import numpy as np
import torch
from torch._functorch.predispatch import lazy_load_decompositions
from torch.utils._pytree import tree_map_only

from ....protocol import seeding, work
from ....protocol.plans import COMPARE, LOSS, VALUE, Mode
from ....protocol.tickets import SEVERAL, Board
from ....protocol.work import Tally
from .. import finite
from ..chunk import OpenChunk
from ..gradients import autograd
from ..gradients.autograd import Forward, Gradients
from ..graphs import KeptGroup
from ..loading.loaded import Loaded
from ..outputs import Output, take_apart
from ..sample import Sample
from ..steps import Steps
from ..writer import Writer, as_array
from .compare import agrees
from .group import run_together
from .signals import CannotVectorize, SamplesDisagree, Signal, TooLarge
from .stacked import UNLIKE, Stacked


class Vectorizer:
    def __init__(self, steps: Steps, chunk: OpenChunk, writer: Writer, board: Board) -> None:
        self._steps, self._chunk, self._writer, self._board = steps, chunk, writer, board
        lazy_load_decompositions()  # Now, because it would count against a sample's timeout.

    def run(self, units: list[int], loaded: Loaded) -> list[int]:
        """Returns the units that are left, in order. Their errors will show when they run alone."""
        chunk = self._chunk
        self._compares = chunk.request.vectorize == COMPARE
        self._differs, self._bytes, self._seconds = False, 0, 0.0
        alike: dict[Hashable, list[int]] = {}
        left = []
        for unit in units:
            if unit in chunk.graphs.samples:  # Its forward ran alone.
                left.append(unit)
            else:
                key = Stacked.likeness(chunk, unit), id(chunk.graphs.groups.get(unit))
                alike.setdefault(key, []).append(unit)
        waiting = [(group, UNLIKE if len(alike) > 1 else "") for group in alike.values()]
        causes, most = list[str](), len(units)
        while waiting:
            group, cause = waiting.pop()
            if len(group) > most:
                waiting += [(group[most:], cause), (group[:most], cause)]
                continue
            try:
                if len(group) < 2 or self._differs:
                    raise CannotVectorize(cause)
                self._attempt(group, loaded)
            except SamplesDisagree as signal:
                waiting += [([group[at] for at in each], str(signal)) for each in signal.groups]
            except TooLarge as signal:
                most = len(group) // 2
                waiting.append((group, str(signal)))
            except Signal as signal:
                left += group
                causes += [str(signal)] * len(group) if signal.cause else []
        cause = self._cause if self._differs else statistics.mode(causes or [""])
        together = len(units) - len(left)
        tally = Tally(together, len(causes), cause, self._differs, self._bytes, self._seconds)
        if together or causes:
            self._writer.note(units[0], {work.TALLY: tally})
        return sorted(left)

    def _attempt(self, units: list[int], loaded: Loaded) -> None:
        """Writes the results of all the units, or raises a signal and writes none."""
        try:
            finish = self._evaluate(units, loaded)
        except BaseException as error:
            self._steps.abandon(units[0], error)
            if isinstance(error, (Signal, self._chunk.session.process.ending)):
                raise
            raise CannotVectorize(f"a group of them raises {error!r}") from None
        finish()

    def _evaluate(self, units: list[int], loaded: Loaded) -> Callable[[], None]:
        """Goes as far as the first unit's results, after which nothing can fail."""
        chunk, request, board = self._chunk, self._chunk.request, self._board
        if board.begin(SEVERAL, self._steps.loading):
            raise CannotVectorize("")
        began, stacked = perf_counter(), Stacked(chunk, units)
        kept: Any = chunk.graphs.groups.get(units[0])
        cotangents = stacked.cotangents() if request.order else []
        if request.order == 1 and not request.keep:
            for unit in units:
                chunk.graphs.groups.pop(unit, None)
        if not all(cotangents):
            raise CannotVectorize("")  # They have no gradient.
        is_new = not kept or kept.units != units
        forward = self._forward(stacked, units, loaded) if is_new else kept.forward
        took, own = perf_counter() - began, set(stacked.stacks)
        if self._compares:
            self._compare(forward, units, own, loaded)
        began = perf_counter()
        fields: dict[str, Any] = {}
        gradients: Gradients = {}
        if request.mode is not Mode.VALUE:
            board.begin(SEVERAL, self._steps.timeout)
            gradients = autograd.by_autograd(chunk, stacked, forward, cotangents)
            _require_no_writes(loaded)
        else:
            self._steps.note_forward(fields, forward)
        board.begin(SEVERAL, 0.0)
        self._seconds = max(self._seconds, (took + perf_counter() - began) / len(units))
        rows = {key: as_array(gradients.pop(key)) for key in own & gradients.keys()}
        if chunk.call.check_finite:
            _require_finite(map(torch.from_numpy, rows.values()), len(units))
            if not all(map(finite.is_finite, gradients.values())):
                raise CannotVectorize("")

        def write(at: int, gradients: Gradients, fields: dict[str, Any]) -> bool:
            """Returns whether it all went into rows, from tensors that have the others' too."""
            output = self._output(forward, at) if is_new else None
            if request.order and output:
                fields[work.REDONE], output = self._steps.differentiable(output), None
            gradients |= {key: each[at, ...] for key, each in rows.items()}
            self._writer.write(units[at], output, gradients, fields)
            return not fields and bool(forward.output.values)

        def finish() -> None:
            at, in_rows = 0, first_in_rows
            while not in_rows and (at := at + 1) < len(units):
                in_rows = write(at, {}, {})
            if in_rows:
                results = rows if request.order else rows | forward.output.values
                self._writer.repeat(units, at, results)
            if request.keep and not request.order:
                chunk.graphs.groups.update(dict.fromkeys(units, KeptGroup(units, forward)))

        # The sum of the shared gradients goes with the first.
        first_in_rows = write(0, gradients, fields)
        return finish

    def _forward(self, stacked: Stacked, units: list[int], loaded: Loaded) -> Forward:
        def run(views: list[torch.Tensor]) -> Any:
            returned = loaded.fn(*stacked.build_with(views), **loaded.keywords)
            self._steps.leave_if_forked()
            return returned

        def seed(at: int) -> None:
            seeding.seed(stacked.seed, units[at], 0)

        call, count, leaves = self._chunk.call, len(units), stacked.prepare()
        # A group that ends in the time of one sample shows that each of its samples would.
        self._board.begin(SEVERAL, self._steps.timeout)
        returned, size = run_together(run, list(stacked.tensors.values()), count, seed)
        _require_no_writes(loaded)
        self._bytes = max(self._bytes, size)
        first = take_apart(call, tree_map_only(torch.Tensor, lambda rows: rows[0], returned))
        result = returned[0] if call.has_aux else returned
        if call.kind == LOSS:
            values = {VALUE: result.reshape(count)} if first.values else {}
        else:
            values = take_apart(call._replace(has_aux=False), result).values
            # Numbers and arrays are the same for all.
            values = {
                key: values[key].expand(count, *one.shape) for key, one in first.values.items()
            }
        if call.check_finite:
            _require_finite(values.values() or [torch.tensor([first.tree] * count)], count)
        return Forward(Output(returned, first.tree, values), leaves, loaded.leaves)

    def _output(self, forward: Forward, at: int) -> Output:
        returned = tree_map_only(torch.Tensor, lambda rows: rows[at], forward.output.returned)
        return take_apart(self._chunk.call, returned)

    def _compare(self, forward: Forward, units: list[int], own: set[str], loaded: Loaded) -> None:
        alone = {}
        for at in 0, len(units) - 1:
            sample = Sample(self._chunk, units[at])
            alone[at] = self._steps.forward(sample)
            _require_no_writes(loaded)
            if sample.fields:
                self._writer.note(units[at], sample.fields)
        self._board.begin(SEVERAL, 3 * self._steps.timeout)
        numbers = (self._output(forward, at).tree == each.output.tree for at, each in alone.items())
        whole = {at: _with_all_leaves(each) for at, each in alone.items()}
        if agrees(_with_all_leaves(forward), whole, own) and (
            forward.output.values or all(numbers)
        ):
            self._compares = False
            return
        signal = CannotVectorize(
            "a group gave another result than its samples alone; it may read Python state that it "
            "changes, such as a counter"
        )
        if code := getattr(getattr(loaded.fn, "forward", loaded.fn), "__code__", None):
            signal.file, signal.line = code.co_filename, code.co_firstlineno
        self._differs, self._cause = True, str(signal)
        raise signal


def _with_all_leaves(forward: Forward) -> Forward:
    return Forward(forward.output, forward.leaves | forward.shared, {})


def _require_finite(stacks: Iterable[torch.Tensor], count: int) -> None:
    """Sets apart the samples that the loop must judge."""
    flags = np.ones(count, bool)
    for rows in stacks:
        flags &= rows.isfinite()[..., None].flatten(1).all(1).numpy()
    if not flags.any():
        raise CannotVectorize("")
    if not flags.all():
        raise SamplesDisagree("", [np.flatnonzero(each).tolist() for each in (flags, ~flags)])


def _require_no_writes(loaded: Loaded) -> None:
    if not loaded.watch.idle and loaded.watch.inspect():
        raise CannotVectorize("it writes into a tensor that the samples share")
