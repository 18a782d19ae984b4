"""Sees the ways in which torch gives a tensor's values to Python or C without an operation."""

import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..tape import flatten
from .scalar_indices import ScalarIndexing, items_of, one_hot
from .state import RecordingState

_BUILDS = "builds a tensor from other tensors' values, where torch.stack would do"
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


class FunctionWatcher(TorchFunctionMode):
    """Refuses such a reading, guards what it reads, or avoids it."""

    def __init__(self, state: RecordingState) -> None:
        super().__init__()
        self._state = state
        self._indexing = ScalarIndexing(state)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        state, keywords, name = self._state, kwargs or {}, getattr(func, "__name__", "")
        if state.obstacle is not None:
            return func(*args, **keywords)
        if name in ("__getitem__", "__setitem__"):
            x, index, *value = args
            if any(map(_lists_tensors, (*items_of(index), *value))):
                state.refuse(_BUILDS)
            return self._indexing.set(x, index, *value) if value else self._indexing.get(x, index)
        if name in _CONVERSIONS:
            return self._convert(func, *args)
        if func is torch.nn.functional.one_hot:
            return one_hot(*args, **keywords)
        if name in _FORBIDDEN:
            state.refuse(_FORBIDDEN[name])
        elif name in _FACTORIES and any(map(_lists_tensors, (*args, *keywords.values()))):
            state.refuse(_BUILDS)
        elif name in _HIDDEN_READERS:
            _guard_integers(flatten([args, list(keywords.values())]))
        elif func == _SET_DATA:
            state.refuse_if_shared(args[0])
        return func(*args, **keywords)

    def _convert(self, conversion: Any, x: Tensor) -> Any:
        """Inside `torch.Tensor([x, y])`, torch hides from a dispatch mode what it reads."""
        count_before = self._state.operation_count
        number = conversion(x)
        if self._state.operation_count == count_before:
            self._state.refuse(_BUILDS)
        return number


def _guard_integers(values: list[Any]) -> None:
    for value in values:
        if isinstance(value, Tensor) and not (value.is_floating_point() or value.is_complex()):
            for element in value.flatten():
                element.item()


def _lists_tensors(value: object) -> bool:
    if isinstance(value, (int, float, slice, str)) or not isinstance(value, Sequence):
        return False
    return any(isinstance(item, Tensor) or _lists_tensors(item) for item in value)
