"""The plain Python loop over the samples, on the user's own objects, to judge the fleet by."""

import contextlib
import copy
import pkgutil
from collections import UserDict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import torch
from torch.nn.utils.rnn import PackedSequence

from ...protocol import seeding, trees
from ...protocol.leaves import ItemLeaf, ObjectLeaf, RowLeaf
from ...protocol.plans import LOSS, RETURNED
from ..inputs.batch.split import Batch
from ..inputs.call import Options, draw_seed
from ..inputs.code.capture import Capture
from ..inputs.parts import Store
from ..inputs.specs import CPU, dtype_for_fn, widened
from .state import State

Outputs: TypeAlias = list[list[torch.Tensor]]  # each sample's, flattened
Moves: TypeAlias = Sequence[tuple[torch.Tensor, torch.Tensor]]  # tensors, with new values


def map_tensors(value: Any, change: Callable[[Any], Any]) -> Any:
    """A copy of the containers, with each tensor and array changed."""
    if isinstance(value, (torch.Tensor, np.ndarray)):
        return change(value)
    if isinstance(value, PackedSequence):
        return PackedSequence(change(value.data), *value[1:])
    if isinstance(value, (dict, UserDict)):
        mapped = copy.copy(value)
        mapped.update({key: map_tensors(item, change) for key, item in value.items()})
        return mapped
    if type(value) in (list, tuple) or trees.fields_of(value):
        return getattr(value, "_make", type(value))([map_tensors(item, change) for item in value])
    return value


def flatten(output: Any) -> list[torch.Tensor]:
    """The numbers in one sample's output, on the CPU."""
    if isinstance(output, Mapping):
        output = list(output.values())
    if isinstance(output, (list, tuple)):
        return [tensor for item in output for tensor in flatten(item)]
    if output is None or isinstance(output, str):
        return []
    return [output.cpu() if isinstance(output, torch.Tensor) else torch.tensor(np.array(output))]


@contextlib.contextmanager
def on_the_cpu(tensors: Iterable[torch.Tensor]) -> Iterator[None]:
    """Within it, wherever they are held, the tensors are what a worker gets: leaves on the CPU.

    Each object takes another tensor's place. Setting its `data` would cut it off from DDP's hooks.
    """

    def swap(*pair: torch.Tensor) -> None:
        # Its weak references would forbid the swap.
        torch.clear_autocast_cache()
        torch._C._swap_tensor_impl(*pair)

    with contextlib.ExitStack() as stack:
        if torch.get_default_device() != CPU:
            stack.enter_context(CPU)
        for tensor in tensors:
            if tensor.requires_grad or not tensor.is_cpu or tensor.dtype != dtype_for_fn(tensor):
                twin = widened(tensor.detach().to(CPU, copy=True))
                swap(tensor, twin.requires_grad_(tensor.requires_grad))
                stack.callback(swap, tensor, twin)
        yield


class Loop:
    """Runs fn here, giving each sample the seed and the form of inputs that a worker would."""

    def __init__(
        self,
        fn: Any,
        options: Options,
        batch: Sequence[Any],
        keywords: dict[str, Any],
        state: State,
        store: Store,
    ) -> None:
        self._fn = pkgutil.resolve_name(fn) if isinstance(fn, str) else fn
        self._options, self._batch, self._keywords = options, batch, keywords
        self._state, self._store = state, store
        self._latest = self.split([])

    def split(self, moves: Moves) -> tuple[Batch, Capture, int]:
        """The samples, with the seed that a call would draw. The moves last until a `restore`."""
        for tensor, value in moves:
            tensor.data.copy_(value)
        with seeding.restored():
            capture = Capture(self._store)
            batch = Batch(self._batch, self._options.batch_dims, capture, self._options.numpy)
            return batch, capture, draw_seed()

    def run(self, backwards: bool = False, moves: Moves = (), afresh: bool = True) -> Outputs:
        """The outputs are in sample order, whatever the order of running."""
        if afresh:
            self._state.restore()
            self._latest = self.split(moves)
        batch, capture, seed = self._latest
        outputs: Outputs = [[] for _ in range(batch.count)]
        keywords = map_tensors(self._keywords, self._as_fn_sees)
        # Indexing would give each sample's backward the whole batch's size.
        rows = {key: list(each) for key, each in batch.rows.items()}
        wrappings = (self._options.source == RETURNED) + self._options.has_aux

        def leaf(leaf: RowLeaf | ItemLeaf | ObjectLeaf) -> Any:
            if isinstance(leaf, ObjectLeaf):
                return capture._objects[leaf.position]
            column = rows[leaf.key] if isinstance(leaf, RowLeaf) else batch._lists[leaf.position][1]
            return map_tensors(column[index], lambda each: _own(self._as_fn_sees(each)))

        with seeding.restored(), torch.autocast("cpu", enabled=False):
            for index in range(batch.count)[:: -1 if backwards else 1]:
                arguments = [trees.fill(tree, leaf) for tree in batch.arguments]
                seeding.seed(seed, index, 0)
                output = self._fn(*arguments, **keywords)
                for _ in range(wrappings):
                    output = output[0]
                outputs[index] = flatten(output)
                if self._options.kind == LOSS:
                    outputs[index] = [outputs[index][0].reshape(())]
        return outputs

    def _as_fn_sees(self, value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        value = widened(value).cpu()
        return value.numpy(force=True) if self._options.numpy else value


def _own(value: Any) -> Any:
    """fn may write into its inputs."""
    return value.clone() if isinstance(value, torch.Tensor) else copy.copy(value)
