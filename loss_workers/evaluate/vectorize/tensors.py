"""Keeps track of the tensors that fn makes, so that a write does what it does for one sample.

A tensor is *batched* (vmap's wrapper, with a row for each sample) or *common* (a plain tensor, the
same for all). A common tensor that fn made becomes batched when a sample's value is written into
it. Any other common tensor outlives the sample, and must not be written into.

A *false copy* would be a view if the sample ran alone. A *selection* is a false copy that comes
from indexing with an integer that differs between samples.
"""

import contextlib
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from ....protocol.torch_internals import (
    add_batch_dim,
    base_of,
    is_batched,
    storage_id,
    storage_use_count,
    swap_contents,
    unwrap_batched,
)
from .signals import CannotVectorize

_STRIDED = torch.strided


class FalseCopy(NamedTuple):
    """The memory of a copy, and of the source that it would be a view of in a sample alone."""

    copy: StorageWeakRef
    source: StorageWeakRef


class Selection(NamedTuple):
    """A false copy that is `source[index]`. A write into it can be passed on to the source."""

    copy: weakref.ref[Tensor]
    source: Tensor
    parts: tuple[Any, ...]  # of the index
    index_values: list[Any]  # when it was made; fn may write into the index later


def tensors_in(values: Iterable[object]) -> list[Tensor]:
    """The tensors among the values, and inside their lists and tuples."""
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, (list, tuple)):
            found += tensors_in(value)
    return found


class GroupTensors:
    """The tensors of one run of fn, for `count` samples, at vmap's `level`."""

    def __init__(self, count: int, level: int) -> None:
        self.count, self.level = count, level
        self.bytes = 0  # for one sample, of all that has been batched; a graph may keep it all
        # By id: a dead tensor's entry is soon overwritten, which costs less than a callback.
        self.batched: dict[int, weakref.ref[Tensor]] = {}
        self._common: dict[int, weakref.ref[Tensor]] = {}
        self._false_copies: list[FalseCopy] = []
        self._selections: dict[int, Selection] = {}  # by the id of the copy

    def wrap(self, rows: Tensor) -> Tensor:
        """A batched tensor, of which each sample sees one of the rows."""
        tensor: Tensor = add_batch_dim(rows, 0, self.level)
        self.batched[id(tensor)] = weakref.ref(tensor)
        self.bytes += tensor.numel() * tensor.itemsize
        return tensor

    def plain(self, tensor: Tensor) -> Tensor:
        """What lies inside a batched tensor; a common one as it is."""
        plain: Tensor = unwrap_batched(tensor, self.level)[0]
        return plain

    def rows(self, tensor: Tensor) -> Tensor:
        """The samples' values along dimension 0."""
        unwrapped: tuple[Tensor, int | None] = unwrap_batched(tensor, self.level)
        plain, dim = unwrapped
        if dim is None:
            return plain.expand(self.count, *plain.shape)
        return plain.movedim(dim, 0) if dim else plain

    def record(self, result: object, operands: Iterable[object]) -> None:
        """Notes the tensors that an operation returned."""
        for tensor in tensors_in((result,)):
            if is_batched(tensor):
                self.batched[id(tensor)] = weakref.ref(tensor)
                self.bytes += tensor.numel() * tensor.itemsize
            else:
                self.record_common(tensor, operands)

    def record_common(self, tensor: Tensor, operands: Iterable[object]) -> None:
        """fn made it, unless it lies in the memory of an operand that fn did not make."""
        if tensor.layout is not _STRIDED:
            return
        storage = tensor.untyped_storage()
        for operand in tensors_in(operands):
            if operand.layout is not _STRIDED:
                return
            if not is_batched(operand) and operand.untyped_storage() is storage:
                if not self._made_by_fn(operand):
                    return
                break
        self._common[id(tensor)] = weakref.ref(tensor)

    def record_false_copy(self, copy: Tensor, source: Tensor) -> None:
        pair = FalseCopy(*(StorageWeakRef(self.plain(t).untyped_storage()) for t in (copy, source)))
        if pair.copy.cdata != pair.source.cdata:
            self._false_copies.append(pair)

    def record_selection(self, copy: Tensor, source: Tensor, index: tuple[object, ...]) -> None:
        self.record_false_copy(copy, source)
        self._selections[id(copy)] = Selection(
            weakref.ref(copy), source, index, self._values(index)
        )

    def selection_of(self, copy: object) -> Selection | None:
        """None if it is no selection, or if fn has changed its index since."""
        found = self._selections.get(id(copy))
        if found and found.copy() is copy and self._values(found.parts) == found.index_values:
            return found
        return None

    def is_selection(self, copy: object, source: Tensor, index: tuple[object, ...]) -> bool:
        found = self.selection_of(copy)
        return bool(found and found.source is source and found.index_values == self._values(index))

    @contextlib.contextmanager
    def writing_through(self, copy: Tensor) -> Iterator[None]:
        """Allows writes into a selection and its source, for a caller that makes them equal."""
        selection = self._selections.pop(id(copy))
        storages = storage_id(self.plain(copy)), storage_id(self.plain(selection.source))
        self._false_copies = [
            each for each in self._false_copies if (each.copy.cdata, each.source.cdata) != storages
        ]
        yield
        self.record_selection(copy, selection.source, selection.parts)

    def prepare_write(self, target: Tensor, differs: bool) -> None:
        """Makes `target` ready for a write, which `differs` between samples or not."""
        if self._false_copies:
            self._false_copies = [each for each in self._false_copies if not each.copy.expired()]
            storage = storage_id(self.plain(target))
            for copy, source in self._false_copies:
                if storage in (copy.cdata, source.cdata) and not source.expired():
                    raise CannotVectorize("it writes into a view that differs between samples")
        if is_batched(target):
            return
        # Memory borrowed from NumPy is not resizable.
        if not (self._made_by_fn(target) and target.untyped_storage().resizable()):
            raise CannotVectorize("it writes into a tensor that the samples share")
        if differs:
            self._make_batched(target)

    def keep_last_sample(self) -> None:
        """Makes every batched tensor plain, with the last sample's values and its graph."""
        with torch.inference_mode(False):  # It also turns autograd on.
            self._unbatch(lambda rows: rows[-1])

    def release(self) -> None:
        """Makes the batched tensors that fn kept plain, as the last sample would leave them."""
        self._unbatch(lambda rows: rows.detach()[-1])

    def _unbatch(self, select: Callable[[Tensor], Tensor]) -> None:
        for tensor in _alive(self.batched):
            if is_batched(tensor):
                swap_contents(tensor, select(self.rows(tensor)))
        self.batched.clear()

    def _values(self, index: tuple[object, ...]) -> list[Any]:
        return [self.rows(part).tolist() if isinstance(part, Tensor) else part for part in index]

    def _made_by_fn(self, tensor: Tensor) -> bool:
        reference = self._common.get(id(tensor))
        return reference is not None and reference() is tensor

    def _make_batched(self, target: Tensor) -> None:
        """Gives each sample a copy of the memory, and moves every view that fn holds onto it."""
        base = target if base_of(target) is None else base_of(target)
        storage = storage_id(base)
        views = [t for t in _alive(self._common) if storage_id(t) == storage]
        holders = len({id(base), *map(id, views)}) + 1  # And the storage's Python object.
        if (
            storage_use_count(storage) > holders
            or base.untyped_storage().nbytes() != base.nbytes
            or not all(_is_plain_view(view, base) for view in views)
        ):
            raise CannotVectorize("it writes into a tensor that has an alias other than a view")

        def geometry(view: Tensor) -> tuple[tuple[int, ...], tuple[int, ...]]:
            return (self.count, *view.shape), (base.numel(), *view.stride())

        self.bytes += base.nbytes
        with torch.enable_grad():
            copies = base.new_empty_strided(*geometry(base)).copy_(base)
            moved = [
                copies
                if view is base
                else copies.as_strided(*geometry(view), view.storage_offset())
                for view in views
            ]
        for view, rows in zip(views, moved, strict=True):
            swap_contents(view, add_batch_dim(rows, 0, self.level))
            self.batched[id(view)] = self._common.pop(id(view))


def _is_plain_view(view: Tensor, base: Tensor) -> bool:
    return (
        (view is base or base_of(view) is base)
        and view.dtype == base.dtype
        and not (view.is_conj() or view.is_neg() or (view.requires_grad and view.is_leaf))
    )


def _alive(references: dict[int, weakref.ref[Tensor]]) -> list[Tensor]:
    return [tensor for reference in references.values() if (tensor := reference()) is not None]
