"""Makes a call's result from its first request, and joins it to the graph of the inputs."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from ...protocol import torch_internals
from ...protocol.plans import LOSS, TASK
from ...protocol.tensors import is_inexact
from ..client.client import Client
from ..client.history import History
from ..client.request import Request
from ..inputs import user_warnings
from ..inputs.call import Call
from ..inputs.specs import TensorSpec
from .function import attach
from .outputs import Outputs, outputs_of
from .stages import Stage, Tensors


def first_request(call: Call, history: History, seed: int, values: Sequence[Any]) -> Request:
    wanted = [call.specs[at] for at in call.trainable]
    return Request(call, history, seed, [call.snapshot(values)], wanted)


def result_of(client: Client, request: Request, inputs: Sequence[torch.Tensor]) -> Any:
    """`inputs` has a tensor for each of the call's trainable specs."""
    outputs = outputs_of(request, client.pool)
    tensors, used = outputs.tensors, _used(request, outputs)
    if any(used):
        # A tensor that no sample has used must stay out of the graph, as must a constant output.
        chosen = [at for at, flag in enumerate(outputs.differentiable) if flag]
        specs = [outputs.specs[at] for at in chosen]
        stage = Stage(client, request, [*filter(None, used)], specs, (), outputs.divisor)
        sources = [tensor for tensor, spec in zip(inputs, used, strict=True) if spec]
        attached = attach(lambda *_: (stage, [tensors[at] for at in chosen]), sources)
        for at, tensor in zip(chosen, attached, strict=True):
            tensors[at] = tensor
    return outputs.build(tensors)


def under_transforms(
    client: Client, call: Call, history: History, seed: int, values: list[Any]
) -> Any:
    """Only inside the Function are torch.func's tensors plain, so the request runs there."""
    if call.options.skip and call.options.kind != TASK:
        raise ValueError('on_error="skip" does not work under torch.func; use "raise" there.')
    found: list[Outputs] = []

    def run(seed: int, tensors: Tensors) -> tuple[Stage, Tensors]:
        plain = [
            value if each is None else each for value, each in zip(values, tensors, strict=True)
        ]
        if found and call.options.kind == TASK:
            raise ValueError("vmap cannot stack a task's plain data. Use fleet.layer under vmap.")
        if found and call.options.has_aux:
            raise ValueError("vmap cannot stack aux. Return it among the outputs of a layer.")
        request = first_request(call, history, seed, plain)
        client.run(request)
        found.append(outputs := outputs_of(request, client.pool))
        _used(request, outputs)
        specs: list[TensorSpec | None] = [None] * len(values)
        for at in call.trainable:
            specs[at] = call.specs[at]
        return Stage(client, request, specs, outputs.specs, (), outputs.divisor), outputs.tensors

    tensors = [value if isinstance(value, torch.Tensor) else None for value in values]
    attached = attach(run, tensors, _seeds(seed))
    return found[0].build(attached)


def _used(request: Request, outputs: Outputs) -> list[TensorSpec | None]:
    """The trainable specs, with None for those that the outputs are known not to depend on."""
    call, results = request.call, request.results
    specs = [call.specs[at] for at in call.trainable]
    if not any(outputs.differentiable):
        used: list[TensorSpec | None] = [None] * len(specs)
    elif request.eager:
        used = [spec if results.has(spec) else None for spec in specs]
    else:
        unreached = set(call.spec.computed) - results.reached
        used = [None if spec.key in unreached else spec for spec in specs]
    if specs and not any(used) and any(map(is_inexact, outputs.tensors)):
        remedy = 'grad="returned"' if call.options.kind == LOSS else "a vjp as grad"
        user_warnings.warn(
            f"no result of {call.name} depends on an input that requires grad, so nothing will "
            "train through it. The likely cause is .detach(), .item(), torch.tensor() or NumPy "
            f"inside it. If it cannot use autograd, pass {remedy} or FiniteDifferences()."
        )
    return used


def _seeds(seed: int) -> torch.Tensor:
    """One for each row of the enclosing vmaps."""
    seeds, generator = torch.tensor(seed, device="cpu"), np.random.default_rng(seed)
    for each in torch_internals.active_transforms():
        if isinstance(each, torch_internals.VmapInterpreter) and each.randomness() != "same":
            with torch_internals.without_transforms():
                rows = torch.from_numpy(generator.integers(2**63, size=each.batch_size()))
            seeds = seeds ^ torch_internals.add_batch_dim(rows, 0, each.level())
    return seeds
