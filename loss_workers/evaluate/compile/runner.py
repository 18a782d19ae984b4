"""Gives a sample its result from a tape where one fits, and otherwise lets it run as it is."""

import collections
import contextlib
from collections.abc import Callable, Iterator
from time import perf_counter
from typing import NamedTuple, TypeAlias

from ....protocol import seeding, work
from ....protocol.codec import Array
from ....protocol.plans import LOSS, RECORD_AT_ONCE
from ....protocol.work import (
    COMPARED,
    NEEDS_NUMBA,
    NEW,
    REFUSED,
    SLOWER,
    UNIQUE,
    WAITING,
    NotReplayed,
)
from ...tape import Obstacle, load_kernels
from .. import finite
from ..gradients.autograd import Cotangents
from ..sample import Sample
from ..steps import Steps
from ..tracebacks import Misuse
from . import keys
from .known import RECORDING_COST, Branch, KnownKey, KnownKeys
from .recording import Recorded, Recording, inputs_of, run_plainly
from .results import Result, difference

RunUnit: TypeAlias = Callable[[Steps, Sample], None]

_DIFFERS = (
    "a replay differed from a plain run in {what}. fn may read something that does not travel "
    "with the call, such as a clock or a package's globals, or it may magnify rounding errors"
)
_IS_SLOWER = "its tape is slower than a plain run"


class _Replay(NamedTuple):
    """A sample's result, and the tape that it came from."""

    branch: Branch
    inputs: list[Array]
    result: Result
    seconds: float


class Compiler:
    """Runs the units of one plan under ``compile=True``. `run_as_it_is` runs one without."""

    def __init__(self, steps: Steps, known: KnownKeys, run_as_it_is: RunUnit) -> None:
        self._steps, self._chunk, self._known = steps, steps.chunk, known
        self._run_as_it_is = run_as_it_is
        self._is_loss = steps.chunk.call.kind == LOSS
        self._is_trial = steps.chunk.request.compile == RECORD_AT_ONCE
        self._keys: keys.Keys | None = None
        self._shared: list[Array] | None = None  # the tapes' shared inputs, in this ticket
        # What the trainer has not been told yet.
        self._not_replayed = collections.Counter[str]()
        self._cause, self._differs = "", False

    def enter(self, trainer: int) -> None:
        """Follows the loading of each chunk."""
        if self._keys is None:
            try:
                load_kernels()
            except ImportError as error:
                raise Misuse(f"{NEEDS_NUMBA} Importing it failed: {error}") from None
            self._keys = keys.Keys(self._chunk, trainer)
        self._keys.enter()
        self._known.chunk += 1

    def run(self, steps: Steps, sample: Sample) -> None:
        cotangents = sample.cotangents() if self._chunk.request.order else []
        if not all(cotangents):
            self._run_as_it_is(steps, sample)
            return
        assert self._keys
        known = self._known.find(self._keys.of(sample, cotangents))
        replay = self._replay(known, sample, cotangents)
        if not isinstance(replay, _Replay) and self._known.refresh(known):
            replay = self._replay(known, sample, cotangents)
        if not isinstance(replay, _Replay):
            self._run_without_tape(known, sample, cotangents, replay)
        elif self._takes_comparison(known, replay, sample.seed):
            self._compare(known, replay, sample, cotangents)
        else:
            self._write(sample, replay.result)
            is_own_tape = sample.index == replay.branch.layout.recorded_sample
            if self._is_trial and is_own_tape and not replay.branch.comparisons:
                self._not_replayed[UNIQUE] += 1

    def end_ticket(self, unit: int) -> None:
        """Tells the trainer of the samples that were not replayed. A warm ticket has none."""
        # The weights' memory is used again once nothing views it.
        self._shared = None
        if self._not_replayed or self._differs:
            report = NotReplayed(dict(self._not_replayed), self._cause, self._differs)
            self._steps.writer.note(unit, {work.NOT_REPLAYED: report})
            self._not_replayed.clear()
            self._cause, self._differs = "", False

    def _replay(
        self, known: KnownKey, sample: Sample, cotangents: Cotangents
    ) -> _Replay | Obstacle | None:
        """Tries the key's tapes in turn. If none fits, returns what stopped the last."""
        arrays: list[Array] | Obstacle | None = None
        for branch in known.branches:
            began = perf_counter()
            if self._shared is None:
                self._shared = [slot.array for slot in keys.shared_tensors(self._chunk)]
            if self._steps.timeout:
                self._steps.board.begin(sample.unit, self._steps.timeout)
            if branch.draws:
                seeding.seed(sample.seed, sample.index, 0)
            inputs = inputs_of(branch.layout, sample, self._shared, cotangents)
            arrays = branch.replayer.run(inputs)
            if not isinstance(arrays, Obstacle):
                branch.note_served(self._known.chunk)
                seconds = perf_counter() - began
                branch.seconds += seconds
                return _Replay(branch, inputs, branch.layout.result(arrays, self._is_loss), seconds)
        assert not isinstance(arrays, list)
        return arrays

    def _write(self, sample: Sample, result: Result) -> None:
        steps, call, request = self._steps, self._chunk.call, self._chunk.request
        if call.check_finite:
            if result.output:
                finite.check_output(call, result.output)
            finite.check_gradients(call, sample, result.gradients, sample.cotangents())
        if steps.timeout:
            steps.board.begin(sample.unit, 0.0)
        if request.order and not request.keep:
            self._chunk.graphs.samples.pop(sample.unit, None)
        steps.writer.write(sample.unit, *result)

    def _takes_comparison(self, known: KnownKey, replay: _Replay, seed: int) -> bool:
        """A comparison holds up its step, so only one worker of a node makes each later one."""
        branch, weights = replay.branch, self._chunk.weights
        if branch.comparisons < branch.comparisons_needed(seed, weights):
            self._known.refresh(known)
        if not branch.comparisons:
            # The recorded inputs have been compared already, and would earn the tape no trust.
            return keys.hash_of(b"", replay.inputs) != branch.layout.recorded_inputs
        if branch.comparisons < branch.comparisons_needed(seed, weights):
            return True
        if not branch.is_due_for_comparison:
            return False
        branch.seconds = 0.0
        count = branch.comparisons
        return known.folder.count_comparison(branch.name, count, count + 1)

    def _compare(
        self, known: KnownKey, replay: _Replay, sample: Sample, cotangents: Cotangents
    ) -> None:
        """The plain run's result is the one that counts."""
        self._chunk.graphs.samples.pop(sample.unit, None)
        began = perf_counter()
        try:
            plain = run_plainly(self._steps, sample, cotangents)
        except Exception as error:
            is_not_finite = self._chunk.call.check_finite and type(error) is FloatingPointError
            if not is_not_finite:
                self._drop_as_wrong(known, f"that only the plain run raised {type(error).__name__}")
            raise
        branch, plain_seconds = replay.branch, perf_counter() - began
        needed = branch.comparisons_needed(sample.seed, self._chunk.weights)
        if what := difference(replay.result, plain, self._is_loss):
            self._drop_as_wrong(known, what)
        elif plain_seconds < min(replay.seconds, branch.layout.replay_seconds):
            # The machine may have stalled in the recording's plain runs, or in this one replay.
            known.drop(_IS_SLOWER)
        elif branch.comparisons < needed:
            known.folder.count_comparison(branch.name, branch.comparisons, needed)
        self._known.refresh(known)
        self._steps.finish(sample, plain.output, plain.gradients)
        self._not_replayed[COMPARED] += 1

    def _run_without_tape(
        self, known: KnownKey, sample: Sample, cotangents: Cotangents, stop: Obstacle | None
    ) -> None:
        is_hopeless = known.refusal or not known.make_room(self._is_trial)
        if not is_hopeless and (self._is_trial or known.misses >= RECORDING_COST):
            self._record(known, sample.unit, cotangents)
        known.note_miss()
        self._run_as_it_is(self._steps, sample)
        if known.refusal == _IS_SLOWER:
            self._not_replayed[SLOWER] += 1
        elif known.refusal or is_hopeless:
            self._not_replayed[REFUSED] += 1
            if not self._differs:
                self._cause = known.refusal or f"{stop}, with too many different outcomes"
        else:
            self._not_replayed[NEW if known.first_chunk == self._known.chunk else WAITING] += 1

    def _record(self, known: KnownKey, unit: int, cotangents: Cotangents) -> None:
        """Raises what the sample raises when it runs as it is."""
        with contextlib.ExitStack() as claim:
            is_ours = False
            with _dropping_if_unstorable(known):
                is_ours = claim.enter_context(known.folder.claim())
            if is_ours and not self._known.refresh(known) and not known.refusal:
                self._chunk.loaded.watch.widen()
                recorded = Recording(self._steps, unit, cotangents).run()
                self._steps.abandon(unit, None)
                self._steps.board.begin(unit, self._steps.loading)
                with _dropping_if_unstorable(known):
                    self._store(known, recorded)
        self._known.refresh(known)

    def _store(self, known: KnownKey, recorded: Recorded | Obstacle) -> None:
        if isinstance(recorded, Obstacle):
            known.folder.refuse(str(recorded))
        elif recorded.difference:
            self._drop_as_wrong(known, recorded.difference)
        elif recorded.layout.replay_seconds > recorded.layout.plain_seconds:
            known.drop(_IS_SLOWER)
        else:
            known.folder.publish(recorded.tape, recorded.layout)

    def _drop_as_wrong(self, known: KnownKey, what: str) -> None:
        self._cause, self._differs = _DIFFERS.format(what=what), True
        known.drop(self._cause)


@contextlib.contextmanager
def _dropping_if_unstorable(known: KnownKey) -> Iterator[None]:
    """A full or read-only disk must fail no sample."""
    try:
        yield
    except OSError as error:
        known.drop(f"its tape cannot be stored in the workers' temporary folder: {error}")
