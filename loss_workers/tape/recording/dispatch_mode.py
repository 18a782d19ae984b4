"""Sees every operation of a run, those of the backward pass too, and adds it to the trace."""

import sys
from typing import Any

from torch import Tensor, nn

from ....protocol.torch_internals import TorchDispatchMode, without_function_modes
from .operators import Operator, OperatorKind, describe
from .state import RecordingState

# For `detach`, torch lists the classes of plain tensors among the subclasses.
_PLAIN_CLASSES = {Tensor, nn.Parameter}

# By the overload's id, which is quicker to hash. Torch keeps its overloads alive.
_operators: dict[int, Operator] = {}


class OperationWatcher(TorchDispatchMode):  # type: ignore[misc]
    """Lets torch carry out each operation, and then records it."""

    def __init__(self, state: RecordingState) -> None:
        super().__init__()
        self._state = state

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Otherwise torch wraps the method below, and imports its compiler for that."""
        return False

    def __torch_dispatch__(
        self, overload: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        # The other two watchers would slow the recorder's own code, and take it for fn's.
        profile = sys.getprofile()
        sys.setprofile(None)
        try:
            with without_function_modes():
                return self._run(overload, types, args, kwargs or {})
        finally:
            sys.setprofile(profile)

    def _run(
        self, overload: Any, classes: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]
    ) -> Any:
        state = self._state
        state.operation_count += 1
        operator = _operators.get(id(overload))
        if operator is None:
            operator = _operators[id(overload)] = describe(overload)
        if operator.kind is OperatorKind.COMPOSITE:
            with self:
                return overload.decompose(*arguments, **keywords)
        try:
            result = overload(*arguments, **keywords)
        except Exception:
            # If fn catches this, it takes a branch that no guard stands for.
            state.refuse(f"gets an error from {operator.name.partition('.')[0]}")
            raise
        if classes and not _PLAIN_CLASSES.issuperset(classes):
            state.refuse(f"uses a tensor of the class {classes[0].__name__}")
        elif operator.kind is OperatorKind.COMPUTE:
            state.attempt(state.trace.add, operator, overload, arguments, keywords, result)
        elif operator.kind is OperatorKind.UNSAFE:
            state.refuse(f"calls the operator {operator.name}, which no tape can hold")
        elif operator.kind is OperatorKind.LIFT:
            state.refuse_if_numpy_drew()
            state.attempt(state.trace.add_constant, result)
        else:
            self._note_view(operator, arguments[0], result)
        return result

    def _note_view(self, operator: Operator, viewed: Tensor | complex, view: Tensor) -> None:
        """Most views need nothing, since tensors are found by their storage."""
        state = self._state
        if not isinstance(viewed, Tensor):
            # Backward takes the conjugate of a complex number as a view.
            state.attempt(state.trace.add_constant, view)
        elif operator.kind is OperatorKind.RESHAPE_IN_PLACE:
            state.refuse_if_shared(viewed)
        if operator.name.startswith("as_strided"):
            state.attempt(state.trace.shadows.check_strided_view, view)
