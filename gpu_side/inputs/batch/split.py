"""Splits positional arguments into samples."""

import collections
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import PackedSequence

from ....protocol import trees
from ....protocol.leaves import ItemLeaf, KeyedLeaf, ObjectLeaf, RowLeaf
from ....protocol.tensors import dtype_name
from ....protocol.trees import DictNode, NamedTupleNode, Tree
from .. import staging
from ..code.capture import Capture
from ..code.refusals import refusal
from ..specs import dtype_for_fn, is_dense
from . import containers
from .items import UNSIZED, Describer, Description, ModuleHolders

MAX_SAMPLES = 1_000_000
MAX_SAMPLE_BYTES = 4 << 30

_nbytes = operator.attrgetter("nbytes")
_NESTED = (list, tuple, range, torch.Tensor, np.ndarray)
_RULE = (
    "Positional arguments are split per sample; pass a value that all samples share as a keyword."
)
_COLLATED = (
    "If a DataLoader made it of a tuple or list in each sample, pass torch.stack(it, dim=1) or "
    "list(zip(*it)) in its place"
)


class Batch:
    """The positional arguments: tensors and arrays as `rows`, and lists as each sample's items."""

    def __init__(
        self, arguments: Sequence[object], dimensions: int, capture: Capture, numpy: bool
    ) -> None:
        if not arguments:
            raise TypeError(f"a call needs at least one positional argument. {_RULE}")
        self.rows: dict[str, Any] = {}
        self.item_tensors: list[dict[str, Any]] = []  # by sample, then by key; arrays too
        self.items: list[Description] = []  # one for each sample, if there are lists
        self.shape: tuple[int, ...] = ()
        self._dimensions, self._capture, self._numpy = dimensions, capture, numpy
        self.lists: list[tuple[str, Sequence[Any]]] = []  # each with its name
        self._first = ""
        # Fields that default_collate may have made, each with the samples that it would then have.
        self._collated: dict[str, int] = {}
        self.arguments = [
            self._split(argument, f"argument {position}", 1)
            for position, argument in enumerate(arguments)
        ]
        if not self._first:
            raise ValueError(f"the positional arguments hold nothing to split. {_RULE}")
        self.count = math.prod(self.shape)
        row_bytes = sum(map(_nbytes, self.rows.values())) // max(1, self.count)
        _check_size(row_bytes, "each sample")
        if self.lists:
            self._describe_items(row_bytes)

    def doubts(self) -> dict[str, str]:
        """By name, a warning for each field that could as well be read the other way."""
        if not self._collated:
            return {}
        lengths = set(self._collated.values())
        if len(self._collated) < len(self.rows) + len(self.lists):
            lengths.add(self.count)
        return {
            name: f"{name} is a list, so each sample gets one of its items. {_COLLATED}. If it is "
            "meant so, torch.stack(it) or a tuple says the same without this warning."
            for name in (self._collated if len(lengths) == 1 else ())
        }

    def keys(self, index: int) -> Iterator[tuple[int, str]]:
        """A sample's tensors and arrays outside objects, in order, each with its argument."""
        for number, tree in enumerate(self.arguments):
            for leaf in trees.leaves(tree):
                is_item = isinstance(leaf, ItemLeaf)
                inner = trees.leaves(self.items[index].trees[leaf.position]) if is_item else [leaf]
                yield from ((number, each.key) for each in inner if isinstance(each, KeyedLeaf))

    def holders(self, index: int) -> dict[str, list[int]]:
        """The arguments in which each of a sample's tensors stands."""
        found = collections.defaultdict[str, list[int]](list)
        for number, key in self.keys(index):
            found[key].append(number)
        return found

    def arguments_of(
        self, index: int, row: Callable[[str], Any], item: Callable[[Any], Any]
    ) -> list[Any]:
        """A sample's arguments in this process.

        `row` gives its slice of the rows with that key, and `item` what stands for a list's item.
        """

        def value_of(leaf: RowLeaf | ItemLeaf | ObjectLeaf) -> Any:
            if isinstance(leaf, RowLeaf):
                return row(leaf.key)
            if isinstance(leaf, ItemLeaf):
                _, items = self.lists[leaf.position]
                return item(items[index])
            return self._capture._objects[leaf.position]

        return [trees.fill(tree, value_of) for tree in self.arguments]

    def _split(self, value: Any, name: str, depth: int) -> Tree:
        if isinstance(value, (torch.Tensor, np.ndarray)):
            return self._split_array(value, name)
        if isinstance(value, PackedSequence):
            return self._split_list(_sequences(value), name)
        if value is None and depth > 1:
            return None
        fields = trees.fields_of(value)
        if not fields and isinstance(value, (list, tuple, range)):
            may_be_collated = depth > 1 and type(value) is list and self._dimensions == 1
            if may_be_collated and (length := containers.collated_length(value)):
                self._collated[name] = length
            return self._split_list(value, name)
        structure = None if fields else containers.fields_of(value, self._dimensions, self._numpy)
        if not fields and not structure:
            return self._split_list(_samples_of(value, name), name)
        if depth > trees.MAX_DEPTH:
            raise refusal(name.partition("[")[0], trees.TooDeep())
        cls = type(value)
        self._capture.blame = name
        if fields:
            named = zip(fields, value, strict=True)
            items = [self._split(item, f"{name}.{field}", depth + 1) for field, item in named]
            return NamedTupleNode(items, list(fields), cls.__name__, self._capture.kind(cls))
        assert structure
        contents, make = structure
        pairs = list(contents.items())
        items = [self._split(item, f"{name}[{key!r}]", depth + 1) for key, item in pairs]
        keys = [self._capture.tree(key, name) for key, _ in pairs]
        return DictNode(items, keys, None if make is None else self._capture.leaf(make))

    def _split_array(self, value: Any, name: str) -> Tree:
        dimensions = self._dimensions
        if value.ndim < dimensions:
            needed = "no dimension" if dimensions == 1 else f"fewer than {dimensions} dimensions"
            raise ValueError(f"{name} has shape {tuple(value.shape)}: {needed} to split. {_RULE}")
        if getattr(value, "is_nested", False):
            return self._split_list(value.unbind(), name)
        try:
            dense = is_dense(value)
        except TypeError as error:
            raise TypeError(f"{name}: {error}.") from None
        if isinstance(value, torch.Tensor) and value.is_meta:
            raise TypeError(f"{name} is on the meta device, so it has no values to send.")
        if not dense and not trees.is_plain_array(value):
            return self._split_list(value, name)
        self._agree(tuple(value.shape[:dimensions]), name)
        if dimensions > 1:
            _check_size(value.nbytes // max(1, math.prod(self.shape)), "each sample")
            value = value.reshape(math.prod(self.shape), *value.shape[dimensions:])
        key = f"r{len(self.rows)}"
        self.rows[key] = value
        return RowLeaf(key, dtype_name(dtype_for_fn(value)) if dense else None)

    def _split_list(self, items: Any, name: str) -> Tree:
        try:
            shape = [len(items)]
        except OverflowError:
            raise ValueError(f"{name} has more than {MAX_SAMPLES:,} samples.") from None
        for _ in range(1, self._dimensions):
            _check_count(math.prod(shape), name)
            lengths = {len(item) if isinstance(item, _NESTED) else None for item in items}
            if len(lengths) > 1 or None in lengths:
                raise ValueError(
                    f"with batch_dims={self._dimensions}, the items of {name} must be lists or "
                    "tensors of one length."
                )
            shape.append(lengths.pop() if lengths else 0)  # type: ignore[arg-type]
            _check_count(math.prod(shape), name)
            items = [inner for item in items for inner in item]
        self._agree(tuple(shape), name)
        self.lists.append((name, items))
        return ItemLeaf(len(self.lists) - 1)

    def _agree(self, shape: tuple[int, ...], name: str) -> None:
        if not self._first:
            _check_count(math.prod(shape), name)
            self._first, self.shape = name, shape
        elif shape != self.shape:
            ours, first = (" x ".join(map(str, sizes)) for sizes in (shape, self.shape))
            advice = _RULE
            for list_name, (other, *_) in ((self._first, shape), (name, self.shape)):
                if self._collated.get(list_name) == other:
                    advice = f"{list_name} is a list, with one item a sample. {_COLLATED}."
            raise ValueError(f"{name} has {ours} samples but {self._first} has {first}. {advice}")

    def _describe_items(self, row_bytes: int) -> None:
        names = [name for name, _ in self.lists]
        samples = list(zip(*(items for _, items in self.lists), strict=True))
        modules = ModuleHolders(alone=self.count == 1)

        def describe(index: int) -> tuple[Description, dict[str, Any]]:
            values = samples[index]
            if UNSIZED.issuperset(map(type, values)):
                return Description(list(values), None, []), {}
            if trees.SCALARS.issuperset(map(type, values)):
                size = sum([len(each) for each in values if type(each) not in UNSIZED])
                _check_size(row_bytes + size, f"sample {index}")
                return Description(list(values), None, []), {}
            item = Describer(self._capture, modules, index)
            described = item.describe(values, names)
            size = sum(map(_nbytes, item.tensors.values())) + len(described.pickled or b"")
            _check_size(row_bytes + size + item.text_bytes, f"sample {index}")
            return described, item.tensors

        found = [describe(index) for index in range(self.count)]
        while modules.described_too_soon:
            index = modules.described_too_soon.pop()
            found[index] = describe(index)
        self.items = [described for described, _ in found]
        self.item_tensors = [tensors for _, tensors in found]


def _samples_of(value: object, name: str) -> list[Any]:
    """The samples of a collection that is neither a list nor a tensor."""
    advice = containers.advice_against(value)
    if advice is None and isinstance(value, Sized):
        if isinstance(value, Iterable) or hasattr(value, "__getitem__"):
            _check_count(len(value), name)
            return list(containers.in_order(value))
    elif advice is None and isinstance(value, Iterable):
        advice = "It has no length: pass list(it), or use imap. "
    raise TypeError(
        f"{name} is of type {type(value).__name__}, which has no samples. {advice or ''}{_RULE}"
    )


def _sequences(packed: PackedSequence) -> list[torch.Tensor]:
    """The sequences in the batch's original order, attached to the packed data."""
    sizes = packed.batch_sizes
    positions = torch.arange(int(sizes[0]), device="cpu")[:, None]
    present = positions < sizes
    steps = (sizes.cumsum(0) - sizes + positions)[present]
    joined = packed.data[staging.to_device(steps, packed.data.device)]
    in_order = joined.split(present.sum(1).tolist())
    if packed.unsorted_indices is None:
        return list(in_order)
    # This waits for the device. Each sample's shape depends on the order, which lies there.
    return [in_order[position] for position in packed.unsorted_indices.tolist()]


def _check_count(count: int, name: str) -> None:
    if count > MAX_SAMPLES:
        raise ValueError(
            f"{name} has {count:,} samples; a call takes at most {MAX_SAMPLES:,}. Make several "
            "calls, or let fn take a group of samples."
        )


def _check_size(size: int, what: str) -> None:
    if size > MAX_SAMPLE_BYTES:
        raise ValueError(f"{what} holds {size / 2**30:.1f} GiB; a sample may hold at most 4 GiB.")
