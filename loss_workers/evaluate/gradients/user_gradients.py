"""Gradients that the user wrote: those that fn returns, and those of a vjp."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from ....protocol import seeding, trees
from ....protocol.codec import Array
from ....protocol.leaves import ItemLeaf, KeyedLeaf, TensorLeaf
from ....protocol.plans import VALUE
from ....protocol.tensors import to_array
from ....protocol.trees import Container, DictNode, Tree
from ..chunk import OpenChunk
from ..graphs import KeptForward
from ..outputs import converted
from ..sample import Sample
from ..tracebacks import Misuse, describe
from .autograd import Cotangents, Gradients


def as_returned(
    chunk: OpenChunk, sample: Sample, forward: KeptForward, cotangents: Cotangents
) -> Gradients:
    found = _Filing(sample, "fn").all(chunk, forward.output.gradient)
    if cotangents:
        return {key: gradient * cotangents[0][VALUE] for key, gradient in found.items()}
    return found


def by_vjp(
    chunk: OpenChunk, sample: Sample, forward: KeptForward, cotangents: Cotangents
) -> Gradients:
    output, call = forward.output, chunk.call

    def cotangent(leaf: TensorLeaf) -> Any:
        value, given = output.values[leaf.key], cotangents[0].get(leaf.key)
        tensor = (
            torch.zeros_like(value) if given is None else torch.tensor(given, dtype=value.dtype)
        )
        return to_array(tensor) if call.numpy else tensor

    seeding.seed(sample.seed, sample.index, 1)
    grad_output = trees.fill(output.tree, cotangent)
    loaded = chunk.loaded
    returned = loaded.vjp(grad_output, output.returned, *sample.build(), **loaded.keywords)
    return _Filing(sample, "the vjp").all(chunk, returned)


class _Filing:
    """Files gradients under their inputs' keys. Autograd would sum one of the wrong shape."""

    def __init__(self, sample: Sample, who: str) -> None:
        self._sample, self._who = sample, who
        self._trainable = set(sample.trainable())
        self._found: Gradients = {}

    def all(self, chunk: OpenChunk, given: object) -> Gradients:
        argnums, arguments = chunk.call.argnums, chunk.call.arguments
        if isinstance(argnums, int):
            self._file(arguments[argnums], given, (argnums,))
        elif isinstance(given, (tuple, list)) and len(given) == len(argnums):
            for number, gradient in zip(argnums, given, strict=True):
                self._file(arguments[number], gradient, (number,))
        else:
            raise Misuse(
                f"{self._who} gave {describe(given)} as its gradients; argnums={tuple(argnums)} "
                f"needs a tuple of {len(argnums)}."
            )
        return self._found

    def _file(self, tree: Tree, gradient: object, path: tuple[object, ...]) -> None:
        if isinstance(tree, KeyedLeaf):
            if (key := tree.key) in self._trainable:
                array = self._array(gradient, self._sample.arrays[key], path)
                self._found[key] = self._found[key] + array if key in self._found else array
        elif isinstance(tree, ItemLeaf):
            self._file(self._sample.tree(tree), gradient, path)
        elif isinstance(tree, Container) and not self._trainable.isdisjoint(
            self._sample.keys(tree)
        ):
            self._file_each(tree, gradient, path)

    def _file_each(self, tree: Container, gradient: object, path: tuple[object, ...]) -> None:
        items = tree.items
        if isinstance(tree, DictNode):
            if dataclasses.is_dataclass(gradient):
                names = (field.name for field in dataclasses.fields(gradient))
                gradient = {name: getattr(gradient, name) for name in names}
            if not isinstance(gradient, Mapping):
                raise self._complaint(gradient, path, "a dict")
            for key, item in zip(tree.keys, items, strict=True):
                name = trees.fill(key, repr)
                self._file(item, gradient.get(name), (*path, name))
        elif isinstance(gradient, (list, tuple)) and len(gradient) == len(items):
            for position, item in enumerate(items):
                self._file(item, gradient[position], (*path, position))
        else:
            raise self._complaint(gradient, path, f"a sequence of {len(items)}")

    def _array(self, gradient: object, like: Array, path: tuple[object, ...]) -> Array:
        if type(gradient) is np.ndarray and (gradient.shape, gradient.dtype) == (
            like.shape,
            like.dtype,
        ):
            return gradient
        array = gradient
        if isinstance(gradient, torch.Tensor):
            array = gradient.to_dense() if gradient.is_sparse else gradient
            array = to_array(array.float() if array.dtype is torch.bfloat16 else array)
        try:
            array = np.asarray(converted(array))
        except ValueError:
            array = np.array(None)  # a ragged list
        if array.shape != like.shape or array.dtype.kind not in "biufc":
            raise self._complaint(gradient, path, f"shape {like.shape}")
        if array.dtype.kind == "c" != like.dtype.kind:
            raise self._complaint(gradient, path, "real numbers")
        result: Array = array.astype(like.dtype, copy=False)
        return result

    def _complaint(self, gradient: object, path: tuple[object, ...], expected: str) -> Misuse:
        name = f"argument {path[0]}" + "".join(f"[{step!r}]" for step in path[1:])
        return Misuse(
            f"{self._who} gave {describe(gradient)} as the gradient of {name}; expected {expected}."
        )
