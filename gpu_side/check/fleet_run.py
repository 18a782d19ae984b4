"""What the fleet has computed for one call, sample by sample and on the CPU."""

import itertools
from collections.abc import Hashable, Iterable
from typing import Any, TypeAlias

import torch

from ...protocol.plans import LOSS, Mode, cotangent_key
from ...protocol.tensors import is_inexact
from ..autograd.outputs import loss_dtype
from ..autograd.result import Forward
from ..autograd.stages import Stage
from ..client.request import Request
from ..client.results import Results
from ..inputs.snapshot import Snapshot
from ..inputs.specs import CPU, ROWS, SHARED, TensorSpec, spec_of
from .samples import InputKey

Outputs: TypeAlias = dict[int, list[torch.Tensor]]  # by sample, each flattened
Gradients: TypeAlias = dict[InputKey, torch.Tensor]


class FleetRun:
    """A submitted call, with the user's own objects. Its results can be read once it has ended.

    Nothing here enters the user's graph: derivatives are asked of the workers directly.
    """

    def __init__(self, forward: Forward, request: Request) -> None:
        self._client, self._request, self.seed = forward.client, request, request.seed
        self.call, self.options = forward.call, forward.call.options
        self.originals = originals = forward.originals
        self.wanted = [self.call.specs[at] for at in self.call.trainable]
        initializer = self.call.store.initializer
        self.handles = [handle for handle in originals.handles if handle is not initializer]
        self.uses_per_worker = any(handle.is_per_worker for handle in self.handles)
        self.grad_enabled = torch.is_grad_enabled()
        pairs = zip(self.call.specs, originals.values, strict=True)
        self._values = {(spec.key, spec.owner): value for spec, value in pairs}
        self._trainable = {(spec.key, spec.owner) for spec in self.wanted}
        self.shared: dict[InputKey, Any] = {
            InputKey(key, None): value
            for (key, owner), value in self._values.items()
            if owner == SHARED
        }

    @property
    def workers(self) -> int:
        return self._client.workers

    def is_trainable(self, key: InputKey) -> bool:
        return (key.key, self._owner(key)) in self._trainable

    def identity(self, key: InputKey) -> Hashable:
        """Equal for the keys of one and the same tensor."""
        owner = self._owner(key)
        return key if owner == ROWS else id(self._values[key.key, owner])

    def shape_of(self, key: InputKey) -> tuple[int, ...]:
        """That of the tensor which the user passed."""
        return tuple(self._values[key.key, self._owner(key)].shape)

    def succeeded(self) -> list[int]:
        return [index for index in range(self.call.count) if index not in self._request.skipped]

    def outputs(self, indices: Iterable[int]) -> Outputs:
        return {index: self._outputs_of(self._request, index) for index in indices}

    def outputs_alone(self, index: int) -> Outputs | None:
        """Runs that sample again, with no other beside it. None if it fails."""
        request = self._request.for_one_sample(index)
        return {index: self._outputs_of(request, index)} if self._client.try_run(request) else None

    def has_gradients_of(self, samples: int) -> bool:
        """Whether the gradients of that many samples came with the values.

        A shared tensor's came only as the sum of all the samples'.
        """
        if self._request.purpose.mode is not Mode.VALUE_AND_GRADIENT:
            return False
        return samples == self.call.count or all(spec.owner != SHARED for spec in self.wanted)

    def gradients(self, weights: Outputs) -> Gradients:
        """Those of all samples, as backward would get them. A loss's weights must be 1."""
        if self.has_gradients_of(self.call.count):
            return self._gradients_in(self._request.exchange.results, weights)
        specs, tensors = _flat(weights)
        inputs: list[TensorSpec | None] = [spec._replace(device=CPU) for spec in self.wanted]
        stage = Stage(self._client, self._request, inputs, specs)
        _, found = stage.derive(list(range(len(specs))), tensors, keep=False, create=False)
        gradients: Gradients = {}
        for spec, tensor in zip(self.wanted, found, strict=True):
            if tensor is not None and spec.owner == ROWS:
                gradients |= {InputKey(spec.key, at): row for at, row in enumerate(tensor)}
            elif tensor is not None:
                sample = None if spec.owner == SHARED else spec.owner
                gradients[InputKey(spec.key, sample)] = tensor.to_dense()
        return gradients

    def gradients_of_one(self, index: int, weights: list[torch.Tensor]) -> Gradients | None:
        """Those of that sample alone; None if its backward fails with these weights.

        It touches no graph that the user's backward will need: a worker runs the sample again.
        """
        if self.has_gradients_of(1):
            return self._gradients_in(self._request.exchange.results, [index])
        if self.call.noise:
            # Its backward runs nothing on a worker.
            found = self.gradients({index: weights})
            return {key: each for key, each in found.items() if key.sample == index}
        specs, tensors = _flat({index: weights})
        pairs = zip(specs, tensors, strict=True)
        keyed = [spec_of(cotangent_key(1, spec.key), index, tensor) for spec, tensor in pairs]
        cotangents = Snapshot(self._client.store, self.call.count, keyed, tensors)
        request = self._request.for_one_sample(index, cotangents, self.wanted)
        if not self._client.try_run(request):
            return None
        return self._gradients_in(request.exchange.results, [index])

    def _owner(self, key: InputKey) -> int:
        if key.sample is None:
            return SHARED
        return ROWS if (key.key, ROWS) in self._values else key.sample

    def _outputs_of(self, request: Request, index: int) -> list[torch.Tensor]:
        results = request.exchange.results
        found = (results.array(_output_key(number), index) for number in itertools.count())
        arrays: list[Any] = list(itertools.takewhile(lambda array: array is not None, found))
        if self.options.kind == LOSS:
            arrays = [arrays[0].astype(loss_dtype(self.call, results))]
        return [torch.from_numpy(array.copy()) for array in arrays]

    def _gradients_in(self, results: Results, indices: Iterable[int]) -> Gradients:
        chosen, gradients = dict.fromkeys(indices), {}
        for spec in self.wanted:
            if spec.owner == SHARED:
                (total,) = results.tensors([spec._replace(device=CPU)])
                if total is not None:
                    gradients[InputKey(spec.key, None)] = total.to_dense()
            for index in chosen if spec.owner == ROWS else chosen.keys() & {spec.owner}:
                if (array := results.array(spec.key, index)) is not None:
                    gradients[InputKey(spec.key, index)] = torch.from_numpy(array.copy())
        return gradients


def _output_key(number: int) -> str:
    return f"o{number}"


def _flat(weights: Outputs) -> tuple[list[TensorSpec], list[torch.Tensor]]:
    """Each weight that can be a cotangent, with the spec of its output."""
    specs, tensors = [], []
    for index, own in weights.items():
        for number, tensor in enumerate(own):
            if is_inexact(tensor):
                specs.append(spec_of(_output_key(number), index, tensor))
                tensors.append(tensor)
    return specs, tensors
