"""Records one sample, and holds the tape against a plain run of it."""

from collections.abc import Callable
from time import perf_counter
from typing import Any, NamedTuple

import torch

from ....protocol import seeding, trees, work
from ....protocol.codec import Array
from ....protocol.leaves import TensorLeaf
from ....protocol.plans import LOSS, Mode
from ....protocol.tickets import SEVERAL
from ...tape import Obstacle, Recorder, Replayer, Tape
from ..chunk import OpenChunk
from ..gradients import autograd
from ..gradients.autograd import Cotangents, Gradients
from ..graphs import KeptForward
from ..outputs import take_apart
from ..sample import Sample
from ..steps import Steps
from . import hidden_state, keys
from .results import Layout, Result, difference

_TIMED_REPLAYS = 3


class Recorded(NamedTuple):
    """A tape that has been replayed on its own sample."""

    tape: Tape
    layout: Layout
    difference: str  # from the plain run; "" if there was none


def run_plainly(steps: Steps, sample: Sample, cotangents: Cotangents) -> Result:
    """The sample's result without a tape. Nothing is written, and no graph is kept."""
    mode, forward = steps.chunk.request.mode, steps.forward(sample)
    if mode is not Mode.VALUE_AND_GRADIENT:
        steps.note_forward(sample.fields, forward)
    if mode is Mode.VALUE:
        return Result(forward.output, {}, sample.fields)
    if mode is Mode.DERIVATIVE:
        steps.board.begin(sample.unit, steps.timeout)
    gradients = steps.gradients(sample, forward, cotangents)
    return Result(None if cotangents else forward.output, gradients, sample.fields)


def inputs_of(
    layout: Layout, sample: Sample, shared: list[Array], cotangents: Cotangents
) -> list[Array]:
    own = map(sample.arrays.__getitem__, layout.tensors)
    return [*own, *shared, *keys.flatten(cotangents).values()]


class _NotedSample(Sample):
    """A sample that notes each tensor that it gives to fn."""

    def __init__(self, chunk: OpenChunk, unit: int) -> None:
        super().__init__(chunk, unit)
        self._rows: list[tuple[str, torch.Tensor]] = []

    def tensor(self, key: str, dtype: str, wants_gradient: bool) -> Any:
        self._rows.append((key, super().tensor(key, dtype, wants_gradient)))
        return self._rows[-1][1]

    def given(self) -> list[tuple[str, torch.Tensor]]:
        """With their keys. Parameters come another way than the rest."""
        parameters = [each for each in self.made.items() if type(each[1]) is torch.nn.Parameter]
        return self._rows + parameters


class Recording:
    """The attempt to make a tape of one unit. `Steps.abandon` must follow it."""

    _recorder: Recorder

    def __init__(self, steps: Steps, unit: int, cotangents: Cotangents) -> None:
        self._steps, self._chunk, self._cotangents = steps, steps.chunk, cotangents
        self._sample = _NotedSample(steps.chunk, unit)
        self._is_loss = steps.chunk.call.kind == LOSS

    def run(self) -> Recorded | Obstacle:
        """Raises what the sample raises. Only its plain runs count against its timeout."""
        chunk, steps = self._chunk, self._steps
        arguments = Sample(chunk, self._sample.unit).build()
        if state := hidden_state.reachable_state(chunk, arguments):
            return self._at_definition(f"can reach {state}")
        # The first run may fill fn's caches. What the second still changes is state.
        states, seconds = [], []
        for _ in range(2):
            sample, began = Sample(chunk, self._sample.unit), perf_counter()
            plain = run_plainly(steps, sample, self._cotangents)
            seconds.append(perf_counter() - began)
            if steps.inspect(sample):
                return self._at_definition("writes into a shared tensor or array")
            states.append(chunk.values.program.initial_state.contents())
        if change := hidden_state.changed_state(*states):
            return self._at_definition(change)
        # A tape must compute what the caches hold, since that may follow from the weights.
        chunk.values.drop_caches()
        chunk.rebuild_keywords()
        try:
            recorded = self._record(plain.fields)
        except Exception as error:
            steps.leave_if_forked(error)
            return self._at_definition(f"fails only while it is recorded, with {error!r:.300}")
        if isinstance(recorded, Obstacle):
            return recorded
        tape, layout = recorded
        return self._try_out(tape, layout._replace(plain_seconds=min(seconds)), plain)

    def _record(self, fields: dict[str, Any]) -> tuple[Tape, Layout] | Obstacle:
        forward = self._steps.evaluate(self._sample, self._recorded(self._chunk.loaded.fn))
        if not self._is_loss:
            # A number among a layer's outputs becomes a tensor, which the tape must see made.
            call = self._chunk.call._replace(has_aux=False)
            with self._recorder:
                forward.output.values = take_apart(call, forward.output.returned).values
        gradients = self._backward(forward)
        if isinstance(gradients, Obstacle):
            return gradients
        if any(gradient.is_sparse for gradient in gradients.values()):
            return self._at_definition("has a sparse gradient")
        output, has_output = forward.output, not self._cotangents
        values = output.values if has_output else {}
        aux = output.aux if has_output else None
        aux_leaves = trees.leaves(aux.tree) if aux else ()
        aux_tensors = [leaf.key for leaf in aux_leaves if isinstance(leaf, TensorLeaf)]
        aux_values = [(output.aux_values or {})[key] for key in aux_tensors]
        tape = self._recorder.tape([*values.values(), *aux_values, *gradients.values()])
        if isinstance(tape, Obstacle):
            return tape
        return tape, Layout(
            tensors=[key for key, _ in self._sample.given()],
            has_output=has_output,
            tree=output.tree,
            values={key: value.requires_grad for key, value in values.items()},
            has_aux=aux is not None,
            aux_tree=aux.tree if aux else None,
            aux_arrays=aux.arrays if aux else {},
            aux_tensors=aux_tensors,
            gradients={key: key in forward.shared for key in gradients},
            fields={name: value for name, value in fields.items() if name != work.REDONE},
        )

    def _recorded(self, fn: Callable[..., Any]) -> Callable[..., Any]:
        def recorded_fn(*arguments: object, **keywords: object) -> Any:
            self._steps.board.begin(SEVERAL, self._steps.loading)
            own = [tensor for _, tensor in self._sample.given()]
            self._recorder = Recorder(
                own, [slot.value for slot in keys.shared_tensors(self._chunk)]
            )
            with self._recorder:
                return fn(*arguments, **keywords)

        return recorded_fn

    def _backward(self, forward: KeptForward) -> Gradients | Obstacle:
        if self._recorder.obstacle:
            return self._recorder.obstacle
        if self._chunk.request.mode is Mode.VALUE:
            return {}
        values = forward.output.values
        given = {
            key: torch.from_numpy(array.copy())
            for key, array in keys.flatten(self._cotangents).items()
        }
        self._recorder.add_inputs(list(given.values()))
        generator = torch.get_rng_state()
        with self._recorder:
            if not self._cotangents:
                given = {key: torch.ones_like(value) for key, value in values.items()}
            seeds = {
                key: given[key] for key in given if key in values and values[key].requires_grad
            }
            gradients = autograd.backward(
                *autograd.weighed(values, seeds),
                [forward.leaves, forward.shared],
                forward.clones,
            )
        # A derivative's backward has a seed of its own, and a tape has only the forward's.
        if self._cotangents and not torch.equal(generator, torch.get_rng_state()):
            return self._at_definition("draws random numbers in its backward")
        return gradients

    def _try_out(self, tape: Tape, layout: Layout, plain: Result) -> Recorded | Obstacle:
        sample, replayer, seconds = self._sample, Replayer(tape), []
        shared = [slot.array for slot in keys.shared_tensors(self._chunk)]
        inputs = inputs_of(layout, sample, shared, self._cotangents)
        for _ in range(_TIMED_REPLAYS):
            began = perf_counter()
            if tape.draws:
                seeding.seed(sample.seed, sample.index, 0)
            arrays = replayer.run(inputs)
            if isinstance(arrays, Obstacle):
                return arrays
            replayed = layout.result(arrays, self._is_loss)
            seconds.append(perf_counter() - began)
        layout = layout._replace(
            recorded_sample=sample.index,
            recorded_seed=sample.seed,
            recorded_weights=self._chunk.weights,
            recorded_inputs=keys.hash_of(b"", inputs),
            replay_seconds=min(seconds),
        )
        return Recorded(tape, layout, difference(replayed, plain, self._is_loss))

    def _at_definition(self, cause: str) -> Obstacle:
        """For a cause that has no line of its own."""
        fn = self._chunk.loaded.fn
        code = getattr(getattr(fn, "forward", fn), "__code__", None)
        return Obstacle(cause, code.co_filename, code.co_firstlineno) if code else Obstacle(cause)
