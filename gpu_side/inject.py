"""Joins the workers' results to the trainer's autograd graph.

A stage is a finished trip. Differentiating it is a trip of the next order, whose results make
the next stage, so one Function serves every order.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch

from ..protocol.work import cotangent_key
from . import staging
from .batched import Tensors, is_batched, row_by_row
from .ports import CPU, ROWS, Port
from .profiling import named
from .replies import Replies
from .run import Run
from .staging import Snapshot


@dataclass
class Stage:
    run: Run
    inputs: list[Port]
    outputs: list[Port]
    cotangents: list[Snapshot]  # those of the orders before


def inject(
    stage: Stage, inputs: Sequence[torch.Tensor], outputs: list[torch.Tensor]
) -> tuple[torch.Tensor, ...]:
    attached: tuple[torch.Tensor, ...] = _attach(stage, outputs, *inputs)
    return attached


class FleetCall(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, stage: Stage, outputs: list[torch.Tensor], *inputs: torch.Tensor) -> Any:
        ctx.stage = stage
        ctx.set_materialize_grads(False)
        # Only a higher derivative reads them, to link its graph to theirs.
        ctx.save_for_backward(*inputs)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *grad_outputs: torch.Tensor | None) -> Any:
        stage: Stage | None = ctx.stage
        if stage is None:
            raise RuntimeError(
                "Trying to backward through the graph a second time: the fleet has let go of this "
                "call. Specify retain_graph=True the first time."
            )
        keep = torch._C._autograd._get_current_graph_task_keep_graph()
        if not keep:
            # As a built-in frees its saved tensors: past losses must not hold their batches.
            ctx.stage = None
        # Read once: under checkpointing, a second time raises.
        inputs = ctx.saved_tensors if torch.is_grad_enabled() else ()
        with named("lossfleet.backward"):
            if is_batched(grad_outputs):
                return (
                    None,
                    None,
                    *row_by_row(partial(_backward, stage, inputs, True), grad_outputs),
                )
            return None, None, *_backward(stage, inputs, keep, grad_outputs)


def _backward(
    stage: Stage, inputs: Sequence[torch.Tensor], keep: bool, grad_outputs: Tensors
) -> Tensors:
    create = torch.is_grad_enabled()
    run, order = stage.run, len(stage.cotangents) + 1
    ports = [
        port for port, given in zip(stage.outputs, grad_outputs, strict=True) if given is not None
    ]
    weights = [given.to_dense() for given in grad_outputs if given is not None]
    if not weights:
        return [None] * len(stage.inputs)
    stored = run.first if run.eager and order == 1 else None
    if stored:
        gradients = _weighed(run, stored, stage.inputs, weights[0])
        if not create:
            return gradients
        weights = [weights[0] / run.divisor]
    cotangents = [*stage.cotangents, run.snapshot(order, ports, weights)]
    if not stored:
        replies = run.derive(cotangents, keep or create)
        gradients = [replies.tensor(port) for port in stage.inputs]
    present = [at for at, gradient in enumerate(gradients) if gradient is not None]
    if create and present:
        keyed = [port._replace(key=cotangent_key(order, port.key)) for port in ports]
        following = Stage(
            run, stage.inputs + keyed, [stage.inputs[at] for at in present], cotangents
        )
        found = [gradient for gradient in gradients if gradient is not None]
        attached = inject(following, [*inputs, *weights], found)
        for at, gradient in zip(present, attached, strict=True):
            gradients[at] = gradient
    return gradients


def _weighed(
    run: Run, stored: Replies, ports: list[Port], weights: torch.Tensor
) -> list[torch.Tensor | None]:
    """A loss's gradients came with its values, for a cotangent of 1. No trip is needed."""
    if run.skipped and weights.ndim:
        # A skipped sample's NaN may have come back as its weight.
        weights = weights.index_fill(0, torch.tensor([*run.skipped], device=weights.device), 0)
    if weights.is_cpu and not staging.cuda.serves(CPU):
        array = (
            weights.numpy(force=True) if weights.ndim else np.array(weights.item() / run.divisor)
        )
        return [stored.tensor(port, array) for port in ports]
    weights = weights.detach() / run.divisor

    def on_device(port: Port) -> torch.Tensor | None:
        """Reading the weights here would make the host wait for the GPU."""
        gradient = stored.tensor(port)
        if gradient is None:
            return None
        factor = weights.to(gradient.device, gradient.dtype)
        if weights.ndim:
            shape = -1, *[1] * (gradient.ndim - 1)
            factor = factor.reshape(shape) if port.owner == ROWS else factor[port.owner]
        return gradient * factor

    return list(map(on_device, ports))


class Anchor(torch.autograd.Function):
    """Stands for an input as it is at `submit`, whatever is done to it before `result`.

    The output holds no data, but leads to the input's present place in the graph.
    """

    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor) -> torch.Tensor:
        ctx.set_materialize_grads(False)
        return tensor.new_empty_strided(tensor.shape, [0] * tensor.ndim)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor | None) -> Any:
        return gradient


_attach: Callable[..., Any] = FleetCall.apply
anchor: Callable[[torch.Tensor], torch.Tensor] = Anchor.apply
