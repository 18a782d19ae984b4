"""A request that has ended, as autograd sees it. Differentiating one stage makes the next."""

import functools
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import torch

from ...protocol import trees
from ...protocol.errors import FleetError
from ...protocol.plans import AUTOGRAD, Mode, cotangent_key
from ..client.client import Client
from ..client.request import Request
from ..inputs import staging
from ..inputs.batch.items import Description
from ..inputs.snapshot import Snapshot
from ..inputs.specs import CPU, ROWS, TensorSpec, spec_of, widened
from . import estimates
from .outputs import layer_array
from .reruns import compare_reruns

Tensors: TypeAlias = Sequence[torch.Tensor | None]


class Stage(NamedTuple):
    """What one application of the Function needs for its backward.

    `inputs` and `outputs` are in the order of its tensors, with None for one that has no gradient.
    """

    client: Client
    forward_pass: Request
    inputs: list[TensorSpec | None]
    outputs: Sequence[TensorSpec | None]
    cotangents: tuple[Snapshot, ...] = ()  # those of the orders before
    divisor: int = 1  # of a mean, which autograd has not seen being taken

    def derive(
        self, weighed: list[int], weights: Sequence[torch.Tensor], keep: bool, create: bool
    ) -> tuple["Stage", Tensors]:
        """The inputs' gradients, for those cotangents of the outputs at `weighed`.

        With `keep`, this can be repeated. Only with `create` can the new stage be derived in turn.
        """
        client, forward_pass, order = self.client, self.forward_pass, len(self.cotangents) + 1
        call = forward_pass.call
        is_stored = order == 1 and forward_pass.purpose.mode is Mode.VALUE_AND_GRADIENT
        if is_stored and not create:
            return self, self._weigh_stored(weights[0])
        if order > 1 and call.options.source != AUTOGRAD:
            raise FleetError(
                f"the gradient of {call.name} was written by hand or estimated, so it cannot "
                'be differentiated again. A second derivative needs grad="autograd".'
            )
        outputs = list(filter(None, map(self.outputs.__getitem__, weighed)))
        keyed = [
            spec_of(cotangent_key(order, spec.key), spec.owner, weight)
            for spec, weight in zip(outputs, weights, strict=True)
        ]
        latest = self._snapshot(keyed, weights)
        cotangents = *self.cotangents, latest
        following = Stage(client, forward_pass, [*self.inputs, *keyed], self.inputs, cotangents)
        if is_stored:
            return following, self._weigh_stored(weights[0])
        gradients: Tensors
        if call.noise:
            gradients = estimates.perturbed_gradients(forward_pass, self.inputs, outputs, weights)
        else:
            gradients = self._from_the_workers(cotangents, keep)
        if estimates.is_first_estimate(forward_pass) and any(weight.any() for weight in weights):
            estimates.warn_if_all_zero(forward_pass, gradients)
        return following, gradients

    def _from_the_workers(self, cotangents: Sequence[Snapshot], keep: bool) -> Tensors:
        client, forward_pass = self.client, self.forward_pass
        client.check_open()
        request = forward_pass.derivative(cotangents, list(filter(None, self.inputs)), keep)
        client.run(request)
        if request.exchange.results.redone:
            compare_reruns(forward_pass, request.exchange.results)
        return request.exchange.results.tensors(self.inputs)

    def _snapshot(self, specs: list[TensorSpec], cotangents: Sequence[torch.Tensor]) -> Snapshot:
        """Copies the cotangents. For a vjp it adds the outputs, so that any worker can run it."""
        results, count = self.forward_pass.exchange.results, self.forward_pass.call.count
        specs, values, items = specs.copy(), list(map(widened, cotangents)), []
        for index in range(count if results.returned else 0):
            described = [results.returned[index]] if index in results.returned else []
            items.append(Description(described, None, []))
            for leaf in trees.leaves(described[0]) if described else ():
                values.append(array := layer_array(results, leaf.key, index))
                specs.append(spec_of(leaf.key, index, array))
        return Snapshot(self.client.store, count, specs, values, items)

    def _weigh_stored(self, weights: torch.Tensor) -> Tensors:
        """Multiplies the gradients that came with a loss's values by the losses' cotangents."""
        results, skipped = self.forward_pass.exchange.results, self.forward_pass.skipped
        if weights.is_cpu:
            return results.tensors(self.inputs, weights.numpy(force=True))
        # Reading the weights here would make the host wait for the GPU.
        weights = weights.detach()
        if skipped and weights.ndim:
            # A skipped sample's NaN may have come back as its weight.
            indexes = staging.to_device(torch.tensor([*skipped], device=CPU), weights.device)
            weights = weights.index_fill(0, indexes, 0)

        # In two steps: the weights' device may lack the dtype.
        moved = functools.cache(lambda device, dtype: weights.to(device).to(dtype))

        def weigh(spec: TensorSpec | None, gradient: torch.Tensor | None) -> torch.Tensor | None:
            if spec is None or gradient is None:
                return None
            factor: torch.Tensor = moved(gradient.device, gradient.dtype)
            if weights.ndim:
                shape = -1, *[1] * (gradient.ndim - 1)
                factor = factor.reshape(shape) if spec.owner == ROWS else factor[spec.owner]
            return gradient * factor

        return list(map(weigh, self.inputs, results.tensors(self.inputs)))
