"""Splits positional arguments into samples."""

import collections
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import PackedSequence

from ...protocol import trees
from ...protocol.tensors import dtype_name
from ...protocol.trees import ARRAY, DICT, NAMED, TENSOR, Tree
from ...protocol.work import ITEM, ROW
from .capture import Capture, refusal
from .items import Item, Modules
from .specs import dtype_for_fn, is_dense

MAX_SAMPLES = 1_000_000
MAX_SAMPLE_BYTES = 4 << 30

_NESTED = (list, tuple, range, torch.Tensor, np.ndarray)
_RULE = (
    "Positional arguments are split per sample; pass a value that all samples share as a keyword."
)


class Batch:
    """The positional arguments: tensors and arrays as `rows`, and lists as each sample's items."""

    def __init__(self, arguments: Sequence[Any], dimensions: int, capture: Capture) -> None:
        if not arguments:
            raise TypeError(f"a call needs at least one positional argument. {_RULE}")
        self.rows: dict[str, Any] = {}
        self.singles: list[dict[str, Any]] = []
        self.items: list[list[Any]] = []  # for each sample: its trees, and its pickled objects
        self.shape: tuple[int, ...] = ()
        self._dimensions, self._capture = dimensions, capture
        self._lists: list[tuple[str, Sequence[Any]]] = []
        self._first = ""
        self.arguments = [
            self._split(argument, f"argument {position}", 1)
            for position, argument in enumerate(arguments)
        ]
        if not self._first:
            raise ValueError(f"the positional arguments hold nothing to split. {_RULE}")
        self.count = math.prod(self.shape)
        row_bytes = sum(map(_bytes, self.rows.values())) // max(1, self.count)
        _check_size(row_bytes, "each sample")
        if self._lists:
            self._describe_items(row_bytes)

    def keys(self, index: int) -> Iterator[tuple[int, str]]:
        """A sample's tensors and arrays outside objects, in order, each with its argument."""
        for number, tree in enumerate(self.arguments):
            for leaf in trees.leaves(tree):
                inner = trees.leaves(self.items[index][0][leaf[1]]) if leaf[0] == ITEM else [leaf]
                yield from ((number, each[1]) for each in inner if each[0] in (ROW, TENSOR, ARRAY))

    def holders(self, index: int) -> dict[str, list[int]]:
        """The arguments in which each of a sample's tensors stands."""
        found = collections.defaultdict[str, list[int]](list)
        for number, key in self.keys(index):
            found[key].append(number)
        return found

    def _split(self, value: Any, name: str, depth: int) -> Tree:
        if isinstance(value, (torch.Tensor, np.ndarray)):
            return self._split_array(value, name)
        if isinstance(value, PackedSequence):
            return self._split_list(_sequences(value), name)
        fields = trees.fields_of(value)
        if not fields and isinstance(value, (list, tuple, range)):
            return self._split_list(value, name)
        if not fields and not isinstance(value, Mapping):
            raise TypeError(
                f"{name} is of type {type(value).__name__}, which has no samples. {_RULE}"
            )
        if depth > trees.MAX_DEPTH:
            raise refusal(name.partition("[")[0], trees.TooDeep())
        cls = type(value)
        self._capture.blame = name
        if fields:
            pairs = zip(fields, value, strict=True)
            items = [self._split(item, f"{name}.{field}", depth + 1) for field, item in pairs]
            return [NAMED, items, list(fields), self._capture.kind(cls), cls.__name__]
        items = [self._split(item, f"{name}[{key!r}]", depth + 1) for key, item in value.items()]
        keys = [self._capture.tree(key, name) for key in value]
        return [DICT, items, keys, self._capture.kind(cls) if _rebuilds(value) else None]

    def _split_array(self, value: Any, name: str) -> Tree:
        dimensions = self._dimensions
        if value.ndim < dimensions:
            needed = "no dimension" if dimensions == 1 else f"fewer than {dimensions} dimensions"
            raise ValueError(f"{name} has shape {tuple(value.shape)}: {needed} to split. {_RULE}")
        try:
            dense = is_dense(value)
        except TypeError as error:
            raise TypeError(f"{name}: {error}.") from None
        if not dense and not trees.is_plain_array(value):
            return self._split_list(value, name)
        self._agree(tuple(value.shape[:dimensions]), name)
        if dimensions > 1:
            _check_size(_bytes(value) // max(1, math.prod(self.shape)), "each sample")
            value = value.reshape(math.prod(self.shape), *value.shape[dimensions:])
        key = f"r{len(self.rows)}"
        self.rows[key] = value
        return [ROW, key, dtype_name(dtype_for_fn(value)) if dense else None]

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
        self._lists.append((name, items))
        return [ITEM, len(self._lists) - 1]

    def _agree(self, shape: tuple[int, ...], name: str) -> None:
        if not self._first:
            _check_count(math.prod(shape), name)
            self._first, self.shape = name, shape
        elif shape != self.shape:
            ours, first = (" x ".join(map(str, sizes)) for sizes in (shape, self.shape))
            raise ValueError(f"{name} has {ours} samples but {self._first} has {first}. {_RULE}")

    def _describe_items(self, row_bytes: int) -> None:
        names = [name for name, _ in self._lists]
        samples = list(zip(*(items for _, items in self._lists), strict=True))
        modules = Modules(alone=self.count == 1)

        def describe(index: int) -> tuple[list[Any], dict[str, Any]]:
            values = samples[index]
            if trees.SCALARS.issuperset(map(type, values)):
                return [list(values), None], {}
            item = Item(self._capture, modules, index)
            described = item.describe(values, names)
            size = sum(map(_bytes, item.tensors.values())) + len(described[1] or b"")
            _check_size(row_bytes + size, f"sample {index}")
            return described, item.tensors

        found = [describe(index) for index in range(self.count)]
        while modules.described_too_soon:
            index = modules.described_too_soon.pop()
            found[index] = describe(index)
        self.items = [described for described, _ in found]
        self.singles = [tensors for _, tensors in found]


def _rebuilds(mapping: Mapping[Any, Any]) -> bool:
    """Whether a sample can be a mapping of the same class too, made as ``cls(a_dict)``."""
    cls = type(mapping)
    if cls is dict or not issubclass(cls, (dict, collections.UserDict)):
        return False
    # A class with a constructor of its own may refuse a dict, or take it for its first field.
    try:
        again = cls(dict(mapping))
        return len(again) == len(mapping) and all(
            isinstance(again[key], Mapping) == isinstance(item, Mapping)
            for key, item in mapping.items()
        )
    except Exception:
        return False


def _sequences(packed: PackedSequence) -> list[torch.Tensor]:
    """In the batch's original order, attached to the packed data."""
    sizes = packed.batch_sizes
    positions = torch.arange(int(sizes[0]), device="cpu")[:, None]
    present = positions < sizes
    steps = (sizes.cumsum(0) - sizes + positions)[present]
    in_order = packed.data[steps.to(packed.data.device)].split(present.sum(1).tolist())
    if packed.unsorted_indices is None:
        return list(in_order)
    return [in_order[position] for position in packed.unsorted_indices.tolist()]


def _bytes(value: Any) -> int:
    return int(value.nbytes)


def _check_count(count: int, name: str) -> None:
    if count > MAX_SAMPLES:
        raise ValueError(
            f"{name} has {count:,} samples; a call takes at most {MAX_SAMPLES:,}. Make several "
            "calls, or let fn take a group of samples."
        )


def _check_size(size: int, what: str) -> None:
    if size > MAX_SAMPLE_BYTES:
        raise ValueError(f"{what} holds {size / 2**30:.1f} GiB; a sample may hold at most 4 GiB.")
