"""Runs a call's forward pass, and joins its results to the graph of the inputs."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from ...protocol import torch_internals
from ...protocol.errors import SampleError
from ...protocol.plans import LOSS, TASK, Mode
from ...protocol.tensors import is_inexact
from ..client.client import Client
from ..client.history import History
from ..client.request import Request
from ..inputs import differences, user_warnings
from ..inputs.call import Call, Originals
from ..inputs.specs import CPU, TensorSpec
from . import buffers, estimates
from .defaults import with_zero_gradients
from .function import attach
from .outputs import Outputs, outputs_of
from .stages import Stage, Tensors


class Forward(NamedTuple):
    """A call that has been taken apart, with all else that its forward pass needs."""

    client: Client
    call: Call
    history: History
    originals: Originals
    values: list[Any]  # those of the originals, with half precision widened

    def request(self, seed: int, offset: int | None = None) -> Request:
        """Copies the values as they are now."""
        inputs = self.call.snapshot(self.values, seed)
        return Request.forward(self.call, self.history, seed, inputs, offset)

    def result(self, request: Request, inputs: Sequence[torch.Tensor]) -> Any:
        """What the caller gets. `inputs` has a tensor for each of the call's trainable specs."""
        results, warned = request.exchange.results, self.history.warned
        if results.differences or results.buffers:
            specs, values = self.call.specs, self.originals.values
            differences.of_results(specs, values, results.differences, results.buffers, warned)
        if results.buffers:
            buffers.write_back(self.call, self.originals, results.buffers, warned)
        if torch.is_grad_enabled() or not inputs:
            return self._attached(request, inputs)
        # The grad mode is the one that held at submit.
        with torch.inference_mode(False), torch.enable_grad():
            return self._attached(request, inputs)

    def under_transforms(self, seed: int) -> tuple[Any, dict[int, SampleError]]:
        """The result, and the errors of a task's skipped samples.

        Only inside the Function are torch.func's tensors plain, so the request runs there.
        """
        client, call, options = self.client, self.call, self.call.options
        if options.skip and options.kind != TASK:
            raise ValueError('on_error="skip" does not work under torch.func; use "raise" there.')
        trainable = set(call.trainable)
        specs = [spec if at in trainable else None for at, spec in enumerate(call.specs)]
        rows: list[Outputs] = []  # one for each row of the enclosing vmaps
        skipped: dict[int, SampleError] = {}

        def run(row_seed: int, tensors: Tensors) -> tuple[Stage, Tensors]:
            if rows and options.kind == TASK:
                raise ValueError(
                    "vmap cannot stack a task's plain data. Use fleet.layer under vmap."
                )
            if rows and options.has_aux:
                raise ValueError("vmap cannot stack aux. Return it among the outputs of a layer.")
            pairs = zip(self.values, tensors, strict=True)
            plain = [value if tensor is None else tensor for value, tensor in pairs]
            request = self._replace(values=plain).request(row_seed)
            client.run(request)
            skipped.update(client.errors_of_skipped(request))
            outputs, _ = self._outputs(request)
            rows.append(outputs)
            return Stage(
                client, request, specs, outputs.specs, (), outputs.divisor
            ), outputs.tensors

        tensors = [value if isinstance(value, torch.Tensor) else None for value in self.values]
        attached = attach(run, tensors, _row_seeds(seed))
        return rows[0].build(attached), skipped

    def _attached(self, request: Request, inputs: Sequence[torch.Tensor]) -> Any:
        if len(request.skipped) == self.call.count and inputs:
            return self._only_defaults(request, inputs)
        outputs, used = self._outputs(request)
        tensors = outputs.tensors
        if used:
            # A tensor that no sample used must stay out of the graph, as must a constant output.
            chosen = [at for at, flag in enumerate(outputs.differentiable) if flag]
            specs, values = [outputs.specs[at] for at in chosen], [tensors[at] for at in chosen]
            stage = Stage(self.client, request, [*used.values()], specs, (), outputs.divisor)
            attached = attach(lambda *_: (stage, values), [inputs[at] for at in used])
            for at, tensor in zip(chosen, attached, strict=True):
                tensors[at] = tensor
        return outputs.build(tensors)

    def _only_defaults(self, request: Request, inputs: Sequence[torch.Tensor]) -> Any:
        """The result of a call in which every sample failed. A backward through it still works."""
        outputs = outputs_of(request, self.client.pool)
        result = outputs.build(outputs.tensors)
        if not self.call.options.has_aux:
            return with_zero_gradients(self.call, result, inputs)
        result, aux = result
        return with_zero_gradients(self.call, result, inputs), aux

    def _outputs(self, request: Request) -> tuple[Outputs, dict[int, TensorSpec]]:
        """The outputs, and the trainable specs that they may depend on, by position among those."""
        call, results = self.call, request.exchange.results
        outputs = outputs_of(request, self.client.pool)
        specs = enumerate(map(call.specs.__getitem__, call.trainable))
        if not any(outputs.differentiable):
            used = {}
        elif request.purpose.mode is Mode.VALUE_AND_GRADIENT:
            used = {at: spec for at, spec in specs if results.has(spec)}
        else:
            unreached = set(call.plan.computed) - results.reached
            used = {at: spec for at, spec in specs if spec.key not in unreached}
        if call.trainable and not used and any(map(is_inexact, outputs.tensors)):
            _warn_that_nothing_trains(call)
        elif call.coordinates and request.gradients and estimates.is_first_estimate(request):
            on_the_cpu = [spec._replace(device=CPU) for spec in request.gradients]
            estimates.warn_if_all_zero(request, results.tensors(on_the_cpu))
        return outputs, used


def _warn_that_nothing_trains(call: Call) -> None:
    remedy = 'grad="returned"' if call.options.kind == LOSS else "a vjp as grad"
    user_warnings.warn(
        f"no result of {call.name} depends on an input that requires grad, so nothing will "
        "train through it. The likely cause is .detach(), .item(), torch.tensor() or NumPy "
        f"inside it. If it cannot use autograd, pass {remedy} or FiniteDifferences()."
    )


def _row_seeds(seed: int) -> torch.Tensor:
    """A seed for each row of the enclosing vmaps."""
    seeds, generator = torch.tensor(seed, device="cpu"), np.random.default_rng(seed)
    for each in torch_internals.active_transforms():
        if isinstance(each, torch_internals.VmapInterpreter) and each.randomness() != "same":
            with torch_internals.without_transforms():
                rows = torch.from_numpy(generator.integers(2**63, size=each.batch_size()))
            seeds = seeds ^ torch_internals.add_batch_dim(rows, 0, each.level())
    return seeds
