"""The short way through a chunk, for a loss whose arguments are all dense tensors.

Its results are those of the general way in `evaluate`, bit for bit. It spares cheap samples the
walk through trees, and lets a group of them share one backward pass, whose fixed cost is several
times that of a small graph.
"""

from collections.abc import Callable, Iterable, Iterator
from time import perf_counter
from typing import Any

import numpy as np
import torch

from ..protocol import seeding
from ..protocol.codec import Array
from ..protocol.messages import SEVERAL_SAMPLES
from ..protocol.tensors import to_array, to_tensor
from ..protocol.work import RETURNED, VALUE, Samples, is_dense_loss
from .board import Board, Dismissed
from .by_hand import as_returned
from .collector import Collector
from .gradients import Forward, differentiate
from .outputs import take_apart
from .sample import Sample
from .session import Loaded

# A group's inputs, and so roughly its graphs, stay in the processor's cache.
_GROUP_BYTES = 1 << 20
_NUMBERS = frozenset({float, np.float32, np.float64})
_unbind_copy: Callable[..., Any] = torch.unbind_copy
_FLOATS = frozenset({torch.float32, torch.float64})


def suits(loaded: Loaded, samples: Samples) -> bool:
    return loaded.watch.idle and not samples.omit and is_dense_loss(loaded.call)


class Sweep:
    """`after_fn` runs after each sample. If `run` raises, sample `position` is to blame."""

    def __init__(
        self,
        loaded: Loaded,
        samples: Samples,
        collector: Collector,
        board: Board,
        after_fn: Callable[[], object],
    ) -> None:
        self._loaded, self._samples, self._collector = loaded, samples, collector
        self._board, self._after_fn = board, after_fn
        self.position = self.ran = 0

    def run(self, spans: Iterable[tuple[int, int]]) -> None:
        """Each span is the first position of some samples, and the position after their last."""
        if self._loaded.call.source == RETURNED:
            self._with_returned_gradients(spans)
            return
        for start, stop in spans:
            size = self._group_size()
            for first in range(start, stop, size):
                last = min(stop, first + size)
                if not self._with_autograd(first, last):
                    self._loaded.session.ungrouped.add(self._loaded.call.program)
                    self.ran -= last - first
                    for alone in range(first, last):
                        self._with_autograd(alone, alone + 1)
                if self._board.cancelled():
                    return

    def _group_size(self) -> int:
        loaded = self._loaded
        # What a sample leaves in a `per_worker` object must still be there for its backward.
        if loaded.call.handles or loaded.call.program in loaded.session.ungrouped:
            return 1
        size = sum(rows.nbytes // len(rows) for rows in self._samples.rows.values())
        return max(1, min(self._samples.group, _GROUP_BYTES // max(1, size)))

    def _evaluate(self, first: int, columns: list[Iterable[Any]]) -> Iterator[Any]:
        """What fn returns for each sample. `position` moves on when the next is asked for."""
        fn, keywords, after_fn = self._loaded.fn, self._loaded.keywords, self._after_fn
        board, seed, results = self._board, self._samples.seed, self._collector.results
        began, self.position = perf_counter(), first
        for index, arguments in enumerate(zip(*columns, strict=True), self._samples.start + first):
            if not board.begin(index, None):
                return
            seeding.seed(seed, index, 0)
            returned = fn(*arguments, **keywords)
            after_fn()
            yield returned
            self.position += 1
            self.ran += 1
            seconds = perf_counter() - began
            began += seconds
            results.seconds += seconds
            results.squares += seconds * seconds

    def _with_returned_gradients(self, spans: Iterable[tuple[int, int]]) -> None:
        loaded, samples, collector = self._loaded, self._samples, self._collector
        call, values = loaded.call, collector.results.outputs
        inputs = [
            (samples.rows[key], None if call.numpy else as_) for _, key, as_ in call.arguments
        ]
        usual = call.eager and type(call.settings["argnums"]) is int
        if usual:
            like = samples.rows[call.trainable[0]]
            shape, kind = like.shape[1:], like.dtype.kind
            rows, filled = collector.rows(call.trainable[0], shape, like.dtype)
        for first, last in spans:
            columns = [_copies(array[first:last], dtype) for array, dtype in inputs]
            for position, returned in enumerate(self._evaluate(first, columns), first):
                if usual and type(returned) is tuple and len(returned) == 2:
                    value, gradient = returned
                    fits = type(gradient) is np.ndarray and gradient.shape == shape
                    if fits and gradient.dtype.kind == kind and type(value) in _NUMBERS:
                        values[position], rows[position] = float(value), gradient
                        filled.append(position)
                        continue
                forward = Forward(take_apart(call, returned), {})
                collector.add_output(position, forward.output)
                if call.eager:
                    sample = Sample(loaded, samples, samples.start + position)
                    collector.add_gradients(position, as_returned(loaded, sample, forward, []))
            if self.position < last:
                return

    def _with_autograd(self, first: int, last: int) -> bool:
        """False if these samples must run again, one at a time."""
        call, collector = self._loaded.call, self._collector
        results, leaves, columns = collector.results, {}, list[Iterable[Any]]()
        # The backward of `unbind_copy` would copy a lone sample's gradient once more.
        alone, inputs = last - first == 1, self._samples.rows
        where = first if alone else slice(first, last)
        for _, key, dtype in call.arguments:
            tensor = to_tensor(inputs[key][where, ...], dtype)
            if key in call.trainable:
                leaves[key] = tensor.requires_grad_()
            columns.append([tensor.clone()] if alone else _unbind_copy(tensor))
        seconds, squares, attached = results.seconds, results.squares, []
        for position, value in enumerate(self._evaluate(first, columns), first):
            if type(value) is torch.Tensor and not value.ndim and value.dtype in _FLOATS:
                results.outputs[position] = value.item()
                collector.note_dtype(value.dtype)
            else:
                output = take_apart(call, value)
                collector.add_output(position, output)
                value = output.values.get(VALUE)
            if value is not None and value.requires_grad:
                attached.append(value)
        if self.position < last or not (attached and leaves):
            return True
        began, self.position = perf_counter(), first
        gradients = self._backward(attached, leaves, not alone)
        if gradients is None:
            return False
        for key, gradient in gradients.items():
            array = to_array(gradient.to_dense() if gradient.is_sparse else gradient)
            rows, filled = collector.rows(key, inputs[key].shape[1:], array.dtype)
            rows[where] = array
            filled += range(first, last)
        # Each sample is charged for backward in proportion to its forward.
        factor = 1 + (perf_counter() - began) / max(1e-9, results.seconds - seconds)
        results.seconds = seconds + (results.seconds - seconds) * factor
        results.squares = squares + (results.squares - squares) * factor**2
        return True

    def _backward(
        self, values: list[torch.Tensor], leaves: dict[str, torch.Tensor], together: bool
    ) -> dict[str, torch.Tensor] | None:
        root = torch.stack(values) if together else values[0]
        if together:
            self._board.begin(SEVERAL_SAMPLES, None)
            seeding.mark()
        try:
            gradients = differentiate([root], [torch.ones_like(root)], leaves, False, False)
        except BaseException as error:
            if together and not isinstance(error, (Dismissed, KeyboardInterrupt)):
                return None
            raise
        # A random backward must continue its own sample's stream.
        return None if together and seeding.drawn_since_mark() else gradients


def _copies(rows: Array, dtype: str | None) -> Iterable[Any]:
    """Each is made just before its sample runs. With a dtype, they are tensors."""
    arrays = rows if rows.ndim > 1 else (rows[at, ...] for at in range(len(rows)))
    if dtype is None:
        return map(np.ndarray.copy, arrays)
    return (to_tensor(array, dtype).clone() for array in arrays)
