"""One try at running a group: its forward pass, its gradients, and the writing of its results."""

from collections.abc import Iterable
from time import perf_counter
from typing import Any

import numpy as np
import torch

from ....protocol import seeding
from ....protocol.codec import Array
from ....protocol.plans import LOSS, VALUE, Mode
from ....protocol.tickets import SEVERAL
from ....protocol.torch_internals import tree_map_only
from .. import finite
from ..gradients import autograd
from ..gradients.autograd import Gradients
from ..graphs import KeptForward, KeptGroup
from ..outputs import Output, take_apart
from ..sample import Sample
from ..steps import Steps
from ..writer import as_array
from .compare import agrees
from .signals import NOT_FNS_FAULT, CannotVectorize, ResultsDiffer, SamplesDisagree
from .stacked import StackedSamples
from .together import run_together


class Attempt:
    """Samples that are to run together. Its public methods are called once each, in their order.

    Any of them but `write_others` may raise, and the caller then abandons the first unit.
    """

    _forward: KeptForward  # its tensors have the samples along dimension 0
    _is_new: bool  # the forward pass ran in this attempt, and was not kept from an earlier request

    def __init__(self, steps: Steps, units: list[int]) -> None:
        if steps.board.begin(SEVERAL, steps.loading):
            raise CannotVectorize(NOT_FNS_FAULT)  # The ticket has been cancelled.
        self._began = perf_counter()
        self._steps, self._chunk, self._units = steps, steps.chunk, units
        self._request = steps.chunk.request
        self._stacked = StackedSamples(steps.chunk, units)
        self._cotangents = self._stacked.cotangents() if self._request.order else []
        self._own_gradients: dict[str, Array] = {}  # with a row for each sample
        self._shared_gradients: Gradients = {}  # summed over the samples
        self._first_is_in_rows = False
        self.seconds = 0.0  # of both passes, without the comparison

    def run_forward(self) -> int:
        """Returns the bytes that one sample took, or 0 if the forward pass had been kept."""
        groups, size = self._chunk.graphs.groups, 0
        kept = groups.get(self._units[0])
        if self._request.order == 1 and not self._request.keep:
            for unit in self._units:
                groups.pop(unit, None)
        if not all(self._cotangents):
            raise CannotVectorize(NOT_FNS_FAULT)  # The samples have no gradient.
        if kept and kept.units == self._units:
            self._forward, self._is_new = kept.forward, False
        else:
            self._forward, size = self._run_fn()
            self._is_new = True
        self.seconds += perf_counter() - self._began
        return size

    def compare(self) -> None:
        """Runs the first and the last sample alone too, and requires the same results."""
        steps, alone = self._steps, {}
        for position in 0, len(self._units) - 1:
            sample = Sample(self._chunk, self._units[position])
            alone[position] = steps.forward(sample)
            self._require_no_shared_writes()
            if sample.fields:
                steps.writer.note(sample.unit, sample.fields)
        steps.board.begin(SEVERAL, 3 * steps.timeout)
        # A loss that is a plain number has no tensor for `agrees` to look at.
        numbers_agree = self._forward.output.values or all(
            self._output_of(position).tree == each.output.tree for position, each in alone.items()
        )
        if not (numbers_agree and agrees(self._forward, alone)):
            raise ResultsDiffer(self._chunk.loaded.fn)

    def run_backward(self) -> None:
        steps, began, gradients = self._steps, perf_counter(), {}
        if self._request.mode is not Mode.VALUE:
            steps.board.begin(SEVERAL, steps.timeout)
            gradients = autograd.by_autograd(
                self._chunk, self._stacked, self._forward, self._cotangents
            )
            self._require_no_shared_writes()
        steps.board.begin(SEVERAL, 0.0)
        self.seconds += perf_counter() - began
        for key, gradient in gradients.items():
            if key in self._stacked.stacks:
                self._own_gradients[key] = as_array(gradient)
            else:
                self._shared_gradients[key] = gradient
        if self._chunk.call.check_finite:
            _require_finite(map(torch.from_numpy, self._own_gradients.values()), len(self._units))
            if not all(map(finite.is_finite, self._shared_gradients.values())):
                raise CannotVectorize(NOT_FNS_FAULT)

    def write_first(self) -> None:
        """The sum of the shared gradients goes with it. After that, nothing can fail."""
        fields: dict[str, Any] = {}
        if self._request.mode is Mode.VALUE:
            self._steps.note_forward(fields, self._forward)
        self._first_is_in_rows = self._write(0, self._shared_gradients, fields)

    def write_others(self) -> None:
        """One by one until a sample's results fit in rows, and from there on all at once."""
        units, request = self._units, self._request
        position, is_in_rows = 0, self._first_is_in_rows
        while not is_in_rows and position + 1 < len(units):
            position += 1
            is_in_rows = self._write(position, {}, {})
        if is_in_rows:
            values = {} if request.order else self._forward.output.values
            self._steps.writer.repeat(units, position, self._own_gradients | values)
        if request.keep and not request.order:
            self._chunk.graphs.groups.update(dict.fromkeys(units, KeptGroup(units, self._forward)))

    def _run_fn(self) -> tuple[KeptForward, int]:
        steps, stacked, loaded = self._steps, self._stacked, self._chunk.loaded

        def run(views: list[torch.Tensor]) -> Any:
            returned = loaded.fn(*stacked.build_with(views), **loaded.keywords)
            steps.leave_if_forked()
            return returned

        def seed(position: int) -> None:
            seeding.seed(stacked.seed, self._units[position], 0)

        leaves = stacked.prepare()
        # A group that ends in the time of one sample shows that each of its samples would.
        steps.board.begin(SEVERAL, steps.timeout)
        returned, size = run_together(run, list(stacked.tensors.values()), len(self._units), seed)
        self._require_no_shared_writes()
        return KeptForward(self._take_apart(returned), leaves, loaded.leaves), size

    def _take_apart(self, returned: Any) -> Output:
        """The first sample's tree, with the values of all."""
        call, count = self._chunk.call, len(self._units)
        first = take_apart(call, _row_of(returned, 0))
        result = returned[0] if call.has_aux else returned
        if call.kind == LOSS:
            values = {VALUE: result.reshape(count)} if first.values else {}
        else:
            found = take_apart(call._replace(has_aux=False), result).values
            # Numbers and arrays are the same for all samples, and have no dimension for them yet.
            values = {
                key: found[key].expand(count, *one.shape) for key, one in first.values.items()
            }
        if call.check_finite:
            _require_finite(values.values() or [torch.tensor([first.tree] * count)], count)
        return Output(returned, first.tree, values)

    def _output_of(self, position: int) -> Output:
        return take_apart(self._chunk.call, _row_of(self._forward.output.returned, position))

    def _write(self, position: int, shared: Gradients, fields: dict[str, Any]) -> bool:
        """Returns whether it all went into rows, from tensors that have the others' values too."""
        output = self._output_of(position) if self._is_new else None
        if self._request.order and output:
            self._steps.note_forward(fields, KeptForward(output, {}, {}))
            output = None
        own = {key: rows[position, ...] for key, rows in self._own_gradients.items()}
        self._steps.writer.write(self._units[position], output, shared | own, fields)
        return not fields and bool(self._forward.output.values)

    def _require_no_shared_writes(self) -> None:
        watch = self._chunk.loaded.watch
        if not watch.idle and watch.inspect():
            raise CannotVectorize("it writes into a tensor that the samples share")


def _row_of(returned: object, position: int) -> Any:
    """What fn would have returned for one sample of the group."""
    return tree_map_only(torch.Tensor, lambda rows: rows[position], returned)


def _require_finite(stacks: Iterable[torch.Tensor], count: int) -> None:
    """Sets apart the samples that the loop must judge."""
    is_finite = np.ones(count, bool)
    for rows in stacks:
        is_finite &= rows.isfinite()[..., None].flatten(1).all(1).numpy()
    if not is_finite.any():
        raise CannotVectorize(NOT_FNS_FAULT)
    if not is_finite.all():
        groups = [np.flatnonzero(flags).tolist() for flags in (is_finite, ~is_finite)]
        raise SamplesDisagree(NOT_FNS_FAULT, groups)
