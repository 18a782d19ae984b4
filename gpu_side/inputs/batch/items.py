"""Describes one sample's items of the list arguments, whatever they hold."""

import builtins
import io
import pickle
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import cloudpickle
import numpy as np
import torch

from ....protocol import mirror, trees
from ....protocol.leaves import Leaf, LentLeaf, SampleObjectLeaf
from ....protocol.trees import Tree
from ..code.capture import Capture
from ..code.generators import GENERATORS, is_global_generator
from ..code.native import is_native
from ..code.ownership import travels_by_value
from ..code.paths import Root
from ..code.reducers import is_plain, reduce_lifted, reduce_object
from ..code.refusals import refusal, refuse_wrapper
from ..handles import Handle
from ..specs import is_dense, leaf_of

UNSIZED = trees.SCALARS - {str, bytes}
_SHARED = (Handle, np.ufunc, torch.jit.ScriptFunction)


@dataclass(slots=True)
class Description:
    """One sample's share of the list arguments, as `work.Item` has it, but for the arrays."""

    trees: list[Tree]
    pickled: bytes | None
    trainable: list[str]


class ModuleHolders:
    """Finds the modules that several samples hold: they travel once, and their gradients add."""

    def __init__(self, alone: bool) -> None:
        self.described_too_soon: set[int] = set()
        self._alone = alone
        self._first_holder: dict[int, tuple[int, torch.nn.Module]] = {}
        self._shared: set[int] = set()

    def is_shared(self, module: torch.nn.Module, index: int) -> bool:
        first, _ = self._first_holder.setdefault(id(module), (index, module))
        if first != index and id(module) not in self._shared:
            self._shared.add(id(module))
            self.described_too_soon.add(first)
        return self._alone or id(module) in self._shared


class Describer:
    """Makes one sample's `Description`, and collects the `tensors` that it names."""

    def __init__(self, capture: Capture, modules: ModuleHolders, index: int) -> None:
        self.tensors: dict[str, Any] = {}
        self.text_bytes = 0  # of its strings and bytes
        self._capture, self._modules, self._index = capture, modules, index
        self._leaves: dict[int, Leaf] = {}
        self._objects: list[Any] = []
        self._names: list[str] = []
        self._instances: dict[int, Any] = {}  # by id: each object, and how it was reduced
        self._memo: dict[int, tuple[int, Any]] = {}  # the program's, by id
        self._last: Any = None

    def describe(self, values: Sequence[object], names: list[str]) -> Description:
        found = []
        for value, name in zip(values, names, strict=True):
            self._capture.blame = name
            try:
                found.append(trees.lift(value, self._text_or_leaf, self._capture.kind, UNSIZED))
            except Exception as error:
                raise refusal(f"sample {self._index} of {name}", error) from error
        if not self._objects:
            return Description(found, None, [])
        try:
            self._described = Description(found, self._pickle(self._objects), [])
        except Exception as error:
            culprit = self._last
            for value, name in zip(self._objects, self._names, strict=True):  # noqa: B007
                try:
                    self._pickle(value)
                except Exception:
                    break
            what = f"sample {self._index} of {name}"
            roots = [Root(what, values[names.index(name)])]
            raise refusal(what, error, culprit, roots) from error
        if self._instances:
            self._capture.samples.append((self._instances, self._relink))
        return self._described

    def _relink(self, memo: dict[int, Any]) -> None:
        """An object that the program holds too is the program's, with this sample's own state."""
        self._memo = memo
        self._described.pickled = self._pickle(self._objects)

    def _text_or_leaf(self, value: object) -> Tree:
        if type(value) is str or type(value) is bytes:
            self.text_bytes += len(value)
            return value
        return self._leaf(value)

    def _leaf(self, value: object) -> Leaf:
        leaf = self._leaves.get(id(value))
        if leaf is not None:
            return leaf
        if is_dense(value) or trees.is_plain_array(value):
            key = f"s{len(self.tensors)}"
            leaf, self.tensors[key] = leaf_of(key, value), value
        elif self._is_shared(value):
            return self._capture.leaf(value)
        else:
            leaf = SampleObjectLeaf(len(self._objects))
            self._objects.append(value)
            self._names.append(self._capture.blame)
        self._leaves[id(value)] = leaf
        return leaf

    def _is_shared(self, value: object) -> bool:
        if isinstance(value, torch.nn.Module):
            refuse_wrapper(value)
            return self._modules.is_shared(value, self._index)
        if isinstance(value, type) and value.__module__ == "builtins":
            # Such as the class of bound methods, which pickle cannot find.
            return not hasattr(builtins, value.__name__)
        return (
            isinstance(value, _SHARED)
            or travels_by_value(value)
            or is_global_generator(value)
            or is_native(value)
        )

    def reduce(self, value: object) -> Any:
        self._last = value
        if self._is_shared(value):
            return mirror.lifted, tuple(self._capture.leaf(value))
        if isinstance(value, GENERATORS):
            self._capture.generator = type(value).__name__, f"sample {self._index}"
        if not mirror.is_python_object(value):
            return reduce_lifted(value, self._leaf)
        # `__getstate__` may make a new function each time, which a finished program cannot take.
        known = self._instances.get(id(value))
        _, lifted, reduced = known or (value, reduce_lifted(value, self._leaf), None)
        reduced = lifted or reduced or reduce_object(value)
        has_iterators = type(reduced) is tuple and any(reduced[3:5])
        self._instances[id(value)] = value, lifted, None if has_iterators else reduced
        if id(value) in self._memo and is_plain(value, reduced):
            return mirror.lifted, tuple(LentLeaf(self._memo[id(value)][0])), *reduced[2:]
        return reduced

    def _pickle(self, value: object) -> bytes:
        file = io.BytesIO()
        pickler = _ItemPickler(file, protocol=5)
        pickler.describer = self
        pickler.dump(value)
        return file.getvalue()


class _ItemPickler(pickle.Pickler):
    """Pickles a sample's objects, with their tensors and shared objects left out."""

    describer: Describer
    dispatch_table = cloudpickle.Pickler.dispatch_table

    def reducer_override(self, value: object) -> Any:
        return self.describer.reduce(value) or NotImplemented
