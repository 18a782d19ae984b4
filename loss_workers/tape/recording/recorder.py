"""Watches a real run of fn from three sides, and never stops it.

- A dispatch mode sees every operation, and adds it to the trace.
- A function mode sees the ways in which torch gives values to Python without an operation.
- A profile function sees each call of native code, whoever makes it.

After a refusal they let everything pass, so fn runs to its end.
"""

import contextlib
import gc
import random
import sys
from collections.abc import Sequence
from types import FrameType
from typing import Any, Self

from torch import Tensor

from ..native.kernels import load_kernels
from ..obstacles import CannotRecord, Obstacle
from ..tape import Tape
from . import native_calls
from .assembly import assemble
from .dispatch_mode import OperationWatcher
from .function_mode import FunctionWatcher
from .state import WRITES_SHARED, RecordingState
from .trace import checked_numpy_dtype

_ENGINE = __name__.rsplit(".", 2)[0]


class Recorder:
    """Records what runs inside its `with` blocks, on this thread.

    `inputs` are the sample's tensors, and `shared` every other tensor that fn can reach. A tape
    takes them all, in that order. The run's own results are the plain run's if it gives a tape.

    Example::

        recorder = Recorder([x])
        with recorder:
            value = fn(x)
            gradients = torch.autograd.grad(value, [x])
        tape = recorder.tape([value, *gradients])
    """

    def __init__(
        self, inputs: Sequence[Tensor], shared: Sequence[Tensor] = (), *, max_bytes: int = 200 << 20
    ) -> None:
        kernels = load_kernels()
        self._max_bytes = max_bytes
        self._state = state = RecordingState(shared, max_bytes)
        self._function_watcher = FunctionWatcher(state)
        self._watchers = contextlib.ExitStack()
        self._backward_watchers: list[contextlib.ExitStack] = []
        if not kernels.is_native:
            state.refuse("cannot be replayed while NUMBA_DISABLE_JIT is set")
        reasons = [None] * len(inputs) + [WRITES_SHARED] * len(shared)
        state.attempt(state.trace.shadows.add_inputs, [*inputs, *shared], reasons)

    @property
    def obstacle(self) -> Obstacle | None:
        """The first refusal so far."""
        return self._state.obstacle

    def __enter__(self) -> Self:
        self._state.outermost = sys._getframe(1)
        self._state.note_numpy_state()
        self._random_state = random.getstate()
        # The finalizers of unrelated garbage would count as fn's own calls.
        if gc.isenabled():
            gc.disable()
            self._watchers.callback(gc.enable)
        self._watchers.enter_context(OperationWatcher(self._state))
        self._watchers.enter_context(self._function_watcher)
        self._other_profile = sys.getprofile()
        sys.setprofile(self._on_profile_event)
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        was_watching = sys.getprofile() == self._on_profile_event
        sys.setprofile(self._other_profile)
        while self._backward_watchers:
            self._backward_watchers.pop().close()
        self._watchers.close()
        state = self._state
        state.outermost = sys._getframe()
        if error_type is not None:
            state.refuse(f"raises {error_type.__name__}")
        if not was_watching:
            state.refuse("replaces the profile function, which the recorder needs")
        if random.getstate() != self._random_state:
            state.refuse("draws from Python's random")
        state.refuse_if_numpy_drew()
        state.outermost = None

    def add_inputs(self, tensors: Sequence[Tensor]) -> None:
        """Adds inputs for what will be recorded next, such as a layer's cotangents."""
        self._state.attempt(self._state.trace.shadows.add_inputs, tensors, [None] * len(tensors))

    def tape(self, outputs: Sequence[Tensor]) -> Tape | Obstacle:
        """A tape that computes `outputs` from all inputs so far, or why there is none."""
        result = self._state.attempt(self._assemble, outputs) or self.obstacle
        assert result is not None
        return result

    def _assemble(self, outputs: Sequence[Tensor]) -> Tape:
        trace = self._state.trace
        for output in outputs:
            checked_numpy_dtype(output.dtype)
        tape = assemble(trace, [trace.shadows.view_in_block(output) for output in outputs])
        if tape.nbytes > self._max_bytes:
            raise CannotRecord(trace.table.too_long)
        return tape

    def _on_profile_event(self, frame: FrameType, event: str, function: Any) -> None:
        if not event.startswith("c_"):
            return
        if function.__name__ == "run_backward":
            # A function mode is off inside the functions that it sees, `backward` among them.
            if event == "c_call":
                self._backward_watchers.append(contextlib.ExitStack())
                self._backward_watchers[-1].enter_context(self._function_watcher)
            else:
                self._backward_watchers.pop().close()
        elif event == "c_call" and (cause := native_calls.why_unsafe(function)):
            is_own = frame.f_globals.get("__name__", "").startswith(_ENGINE)
            if not is_own and not native_calls.is_bystander(frame, self._state.outermost):
                self._state.refuse(cause)
