"""Watches a real run of fn from three sides, and never disturbs it.

- A dispatch mode sees every operation, those of the backward pass too, and adds it to the trace.
- A function mode sees the ways in which torch gives values to Python without an operation.
- A profile function sees each call of native code, whoever makes it.

After a refusal they let everything pass, so fn runs to its end.
"""

import gc
import inspect
import random
import sys
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ....protocol.torch_internals import (
    TorchDispatchMode,
    without_dispatch_modes,
    without_function_modes,
)
from ..native.kernels import load_kernels
from ..obstacles import NoRule, Obstacle, Refused, obstacle_here
from ..tape import Tape, flatten
from . import native_calls, scalar_indices
from .assembly import assemble
from .operators import Kind, Operator, describe
from .trace import Trace, checked_numpy_dtype

_ENGINE = __name__.rsplit(".", 2)[0]
_WRITES_SHARED = "writes into a shared tensor"
_BUILDS = "builds a tensor from other tensors' values, where torch.stack would do"
_DRAWS_NUMPY = "draws from NumPy's generator"

_FORBIDDEN = {
    "numpy": "reads a tensor's memory with .numpy()",
    "tolist": "reads a tensor's memory with .tolist()",
    "data_ptr": "reads a tensor's memory with .data_ptr()",
    "untyped_storage": "uses a tensor's storage",
    "__array__": "turns a tensor into a NumPy array",
    "__dlpack__": "hands a tensor's memory on through DLPack",
    "__repr__": "prints or formats a tensor",
    "__format__": "prints or formats a tensor",
}
_SET_DATA = inspect.getattr_static(Tensor, "data").__set__
_CONVERSIONS = {"__float__", "__int__", "__index__", "__bool__", "__complex__", "item"}
_FACTORIES = {"tensor", "as_tensor", "asarray", "new_tensor", "new"}
# These read the integers of a tensor argument before any operation is dispatched.
_HIDDEN_READERS = {
    *("tensor_split", "ctc_loss", "_pack_padded_sequence", "_pad_packed_sequence"),
    *("lstm", "gru", "rnn_tanh", "rnn_relu"),
}

_PLAIN_CLASSES = {Tensor, torch.nn.Parameter}
_operators: dict[int, tuple[Operator, Any]] = {}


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
        load_kernels()
        self.obstacle: Obstacle | None = None
        self._max_bytes = max_bytes
        self._outermost: FrameType | None = None
        self._trace = Trace(max_bytes, lambda cause: obstacle_here(cause, self._outermost))
        self._shared = {id(tensor): tensor for tensor in shared}
        self._operation_count = 0
        self._dispatch_mode, self._function_mode = _DispatchMode(self), _FunctionMode(self)
        reasons = [None] * len(inputs) + [_WRITES_SHARED] * len(shared)
        self._attempt(self._trace.shadows.add_inputs, [*inputs, *shared], reasons)

    def __enter__(self) -> Self:
        self._outermost = sys._getframe(1)
        self._numpy_state, self._random_state = _numpy_state(), random.getstate()
        # The finalizers of unrelated garbage would count as fn's own calls.
        self._was_collecting = gc.isenabled()
        gc.disable()
        self._dispatch_mode.__enter__()
        self._function_mode.__enter__()
        self._other_profile = sys.getprofile()
        sys.setprofile(self._on_profile_event)
        return self

    def __exit__(self, *error: Any) -> None:
        sys.setprofile(self._other_profile)
        self._function_mode.__exit__(*error)
        self._dispatch_mode.__exit__(*error)
        if self._was_collecting:
            gc.enable()
        self._outermost = sys._getframe()
        if _numpy_state() != self._numpy_state:
            self._refuse(_DRAWS_NUMPY)
        if random.getstate() != self._random_state:
            self._refuse("draws from Python's random")
        if error[0] is not None:
            self._refuse(f"raises {error[0].__name__}")
        self._outermost = None

    def add_inputs(self, tensors: Sequence[Tensor]) -> None:
        """Adds inputs for what will be recorded next, such as a layer's cotangents."""
        self._attempt(self._trace.shadows.add_inputs, tensors, [None] * len(tensors))

    def tape(self, outputs: Sequence[Tensor]) -> Tape | Obstacle:
        """A tape that computes `outputs` from all inputs so far, or why there is none."""
        tape: Tape | None = self._attempt(self._assemble, outputs)
        return self.obstacle or tape  # type: ignore[return-value]

    def _assemble(self, outputs: Sequence[Tensor]) -> Tape:
        for output in outputs:
            checked_numpy_dtype(output.dtype)
        tape = assemble(self._trace, [self._trace.shadows.view_in_block(each) for each in outputs])
        if tape.nbytes > self._max_bytes:
            raise Refused(f"is too long to record in {self._max_bytes / 2**20:.3g} MiB")
        return tape

    def _attempt(self, action: Callable[..., Any], *arguments: Any) -> Any:
        """Does a piece of recording, unless the run is refused. No error of it reaches fn."""
        if self.obstacle is not None:
            return None
        try:
            return action(*arguments)
        except Refused as refusal:
            self._refuse(str(refusal))
        except Exception as error:
            self._refuse(f"does something that cannot be recorded ({error!r:.200})")
        return None

    def _refuse(self, cause: str) -> None:
        self.obstacle = self.obstacle or obstacle_here(cause, self._outermost)

    def on_operation(
        self, overload: Any, subclasses: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]
    ) -> Any:
        self._operation_count += 1
        if id(overload) not in _operators:
            _operators[id(overload)] = describe(overload), overload
        operator = _operators[id(overload)][0]
        try:
            result = overload(*arguments, **keywords)
        except Exception:
            # If fn catches this, it takes a branch that no guard stands for.
            self._refuse(f"gets an error from {operator.name.partition('.')[0]}")
            raise
        # For `detach`, torch lists the classes of plain tensors too.
        if subclasses and not _PLAIN_CLASSES.issuperset(subclasses):
            self._refuse(f"uses a tensor of the class {subclasses[0].__name__}")
        elif operator.kind is Kind.UNSAFE:
            self._refuse(f"calls the operator {operator.name}, which no tape can hold")
        elif operator.kind is Kind.COMPUTE:
            self._attempt(self._trace.add, operator, overload, arguments, keywords, result)
        elif operator.kind is Kind.LIFT:
            if _numpy_state() != self._numpy_state:
                self._refuse(_DRAWS_NUMPY)
            self._attempt(self._trace.add_constant, result)
        elif not isinstance(arguments[0], Tensor):
            # Backward takes the conjugate of a complex number as a view.
            self._attempt(self._trace.add_constant, result)
        elif operator.kind is Kind.RESHAPE_IN_PLACE and id(arguments[0]) in self._shared:
            self._refuse(_WRITES_SHARED)
        elif operator.name.startswith("as_strided"):
            self._attempt(self._trace.shadows.check_strided_view, result)
        return result

    def on_function(
        self, function: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]
    ) -> Any:
        name = getattr(function, "__name__", "")
        if name in _FORBIDDEN:
            self._refuse(_FORBIDDEN[name])
        elif name in ("__getitem__", "__setitem__") and self.obstacle is None:
            return self._index(function, *arguments)
        elif name in _CONVERSIONS:
            # Inside `torch.Tensor([x, y])`, torch hides from the dispatch mode what it reads.
            count_before = self._operation_count
            result = function(*arguments, **keywords)
            if self._operation_count == count_before:
                self._refuse(_BUILDS)
            return result
        elif name in _FACTORIES and any(map(_lists_tensors, (*arguments, *keywords.values()))):
            self._refuse(_BUILDS)
        elif function is torch.nn.functional.one_hot:
            return scalar_indices.one_hot(*arguments, **keywords)
        elif name in _HIDDEN_READERS:
            self._guard_integers(flatten([arguments, list(keywords.values())]))
        elif function == _SET_DATA and id(arguments[0]) in self._shared:
            self._refuse(_WRITES_SHARED)
        return function(*arguments, **keywords)

    def _guard_integers(self, values: list[Any]) -> None:
        for value in values:
            if isinstance(value, Tensor) and not (value.is_floating_point() or value.is_complex()):
                for element in value.flatten():
                    element.item()

    def _index(self, function: Any, x: Tensor, index: Any, *value: Any) -> Any:
        items = scalar_indices.items_of(index)
        if any(map(_lists_tensors, (*items, *value))):
            self._refuse(_BUILDS)
        if not any(map(scalar_indices.is_scalar_index, items)):
            return function(x, index, *value)
        places = scalar_indices.places_of_varying(x, items, self._is_constant)
        if not places:
            return function(x, index, *value)
        if value:
            return scalar_indices.set_item(x, items, places, *value)
        copy = scalar_indices.get_item(x, items, places)
        self._attempt(self._trace.shadows.note_stand_in, copy, x)
        return copy

    def _is_constant(self, index: Tensor) -> bool:
        """Whether the index is the same in every replay, or should be treated so."""
        with without_dispatch_modes():
            try:
                return self._trace.table.are_constant(self._trace.shadows.read(index))
            except (NoRule, Refused, RuntimeError):
                return True

    def _on_profile_event(self, frame: FrameType, event: str, function: Any) -> None:
        if event[0] != "c" or event == "call":
            return
        if function.__name__ == "run_backward":
            # A function mode is off inside the functions that it sees, `backward` among them.
            if event == "c_call":
                self._function_mode.__enter__()
            else:
                self._function_mode.__exit__(None, None, None)
        elif event == "c_call" and (cause := native_calls.why_unsafe(function)):
            is_own = frame.f_globals.get("__name__", "").startswith(_ENGINE)
            if not is_own and not native_calls.is_bystander(frame, self._outermost):
                self._refuse(cause)


class _DispatchMode(TorchDispatchMode):  # type: ignore[misc]
    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self._on_operation = recorder.on_operation

    def __torch_dispatch__(
        self, overload: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        profile = sys.getprofile()
        sys.setprofile(None)
        try:
            with without_function_modes():
                return self._on_operation(overload, types, args, kwargs or {})
        finally:
            sys.setprofile(profile)

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Otherwise torch wraps the method above, and imports its compiler for that."""
        return False


class _FunctionMode(TorchFunctionMode):
    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self._on_function = recorder.on_function

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._on_function(func, args, kwargs or {})


def _lists_tensors(value: Any) -> bool:
    if not isinstance(value, (list, tuple)):
        return False
    return any(isinstance(leaf, Tensor) for leaf in flatten(value))


def _numpy_state() -> list[Any]:
    """The state of NumPy's global generator, in a form that can be compared."""
    state = np.random.get_state(legacy=False)
    parts = [*state["state"].values(), state.get("has_gauss")]
    return [part.tobytes() if isinstance(part, np.ndarray) else part for part in parts]
