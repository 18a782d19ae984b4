"""The plain Python loop over the samples, written apart from the fleet so that it can judge it."""

import copy
import pkgutil
from collections import UserDict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import torch
from torch.nn.utils.rnn import PackedSequence, unpack_sequence

from ...protocol import seeding, trees
from ...protocol.work import LOSS, RETURNED
from ..inputs.call import Options, draw_seed
from ..inputs.specs import widened

Outputs: TypeAlias = list[list[torch.Tensor]]  # each sample's, flattened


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


def arrays_in(value: Any) -> list[Any]:
    found: list[Any] = []
    map_tensors(value, found.append)
    return found


def samples_of(batch: Sequence[Any], dimensions: int) -> list[tuple[Any, ...]]:
    return list(zip(*(_unbind(argument, dimensions) for argument in batch), strict=True))


def _unbind(value: Any, dimensions: int) -> list[Any]:
    if isinstance(value, PackedSequence):
        return unpack_sequence(value)
    if isinstance(value, Mapping):
        return [
            dict(zip(value, row, strict=True))
            for row in samples_of(list(value.values()), dimensions)
        ]
    if trees.fields_of(value):
        return [getattr(value, "_make", type(value))(row) for row in samples_of(value, dimensions)]
    if dimensions == 1:
        return list(value)
    return [inner for item in value for inner in _unbind(item, dimensions - 1)]


def flatten(output: Any) -> list[torch.Tensor]:
    """The numbers in one sample's output, on the CPU."""
    if isinstance(output, Mapping):
        output = list(output.values())
    if isinstance(output, (list, tuple)):
        return [tensor for item in output for tensor in flatten(item)]
    if output is None or isinstance(output, str):
        return []
    return [output.cpu() if isinstance(output, torch.Tensor) else torch.tensor(np.array(output))]


class Loop:
    """Runs fn here, giving each sample the seed and the form of inputs that a worker would."""

    def __init__(
        self,
        fn: Any,
        options: Options,
        batch: Sequence[Any],
        keywords: dict[str, Any],
        modules: list[torch.nn.Module],
    ) -> None:
        self._fn = pkgutil.resolve_name(fn) if isinstance(fn, str) else fn
        self._options, self.batch, self._keywords = options, list(batch), keywords
        self._buffers = [
            (module, name, buffer, buffer.clone())
            for module in modules
            for name, buffer in module.named_buffers(recurse=False)
        ]
        self._random_state = torch.get_rng_state()
        self._seed = draw_seed()

    def reset(self) -> None:
        """Undoes what a run has changed. The fleet's next call then draws this loop's seed."""
        torch.set_rng_state(self._random_state)
        for module, name, buffer, saved in self._buffers:
            buffer.data.copy_(saved)
            setattr(module, name, buffer)

    def samples(self, swap: Mapping[int, torch.Tensor]) -> list[tuple[Any, ...]]:
        """`swap` has stand-ins for some of the batch's tensors, by their ids."""
        batch = map_tensors(self.batch, lambda tensor: swap.get(id(tensor), tensor))
        return samples_of(batch, self._options.batch_dims)

    def run(self, backwards: bool = False, swap: Mapping[int, torch.Tensor] = {}) -> Outputs:
        """The outputs are in sample order, whatever the order of running."""
        self.reset()
        samples = self.samples(swap)
        outputs: Outputs = [[] for _ in samples]
        keywords = map_tensors(self._keywords, self._as_fn_sees)
        with seeding.restored(), torch.autocast("cpu", enabled=False):
            for index in range(len(samples))[:: -1 if backwards else 1]:
                arguments = map_tensors(samples[index], lambda each: _own(self._as_fn_sees(each)))
                seeding.seed(self._seed, index, 0)
                output = self._fn(*arguments, **keywords)
                returned = self._options.source == RETURNED
                outputs[index] = flatten(output[0] if returned else output)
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
