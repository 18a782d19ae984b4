"""Losses and layers under torch.func.

A transform may replay, batch or nest a derivative in any way, so nothing is kept between trips:
each one starts from its tensors and the call's seed.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import torch

from ..protocol.work import cotangent_key
from .assemble import Outputs, outputs_of
from .plan import NO_FORWARD_MODE, Plan
from .ports import Port
from .run import Run

if TYPE_CHECKING:
    from .fleet import Fleet


def active() -> bool:
    return bool(torch._C._are_functorch_transforms_active())


@dataclass
class _Step:
    """A trip to be made. Its tensors are the call's, then the cotangents of each order."""

    fleet: "Fleet"
    plan: Plan
    seed: int
    arrays: dict[int, Any]  # the NumPy inputs, which no transform touches, by position
    levels: list[list[Port]] = field(default_factory=list)  # what each order's cotangents weigh
    found: list[Outputs] = field(default_factory=list)  # by the first trip

    def differentiated(self) -> list[tuple[int, Port]]:
        """The tensors that the next order returns gradients for, with their positions."""
        ports = self.plan.ports
        found, at = [(at, ports[at]) for at in self.plan.trainable], len(ports)
        for order, level in enumerate(self.levels, 1):
            for port in level:
                found.append((at, port._replace(key=cotangent_key(order, port.key))))
                at += 1
        return found


def call(fleet: "Fleet", plan: Plan, seed: int) -> Any:
    if plan.options.skip:
        raise ValueError('on_error="skip" does not work under torch.func; use "raise" there.')
    values = plan.values()
    arrays = {at: value for at, value in enumerate(values) if not isinstance(value, torch.Tensor)}
    step = _Step(fleet, plan, seed, arrays)
    tensors = _apply(step, *[None if at in arrays else v for at, v in enumerate(values)])
    return step.found[0].build(tensors)


class _Transformed(torch.autograd.Function):
    @staticmethod
    def forward(step: _Step, *tensors: Any) -> tuple[torch.Tensor, ...]:
        at = len(step.plan.ports)
        values = [step.arrays.get(position, value) for position, value in enumerate(tensors[:at])]
        run = Run(step.fleet, step.plan, values, step.seed, prepare_gradients=False)
        if not step.levels:
            step.found.append(outputs_of(run, run.finish(run.start())))
            return tuple(step.found[-1].tensors)
        cotangents = []
        for order, level in enumerate(step.levels, 1):
            cotangents.append(run.snapshot(order, level, tensors[at : at + len(level)]))
            at += len(level)
        replies = run.derive(cotangents, keep=False)
        gradients = [
            (replies.tensor(port), tensors[position])
            for position, port in replace(step, levels=step.levels[:-1]).differentiated()
        ]
        return tuple(
            torch.zeros_like(like) if gradient is None else gradient.to_dense()
            for gradient, like in gradients
        )

    @staticmethod
    def setup_context(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        ctx.step = inputs[0]
        ctx.save_for_backward(*inputs[1:])

    @staticmethod
    def backward(ctx: Any, *grad_outputs: torch.Tensor) -> Any:
        step: _Step = ctx.step
        if step.levels:
            ports = [port for _, port in replace(step, levels=step.levels[:-1]).differentiated()]
        else:
            ports = step.found[0].ports
        weighed = [
            (port, given)
            for port, given in zip(ports, grad_outputs, strict=True)
            if given is not None and (given.is_floating_point() or given.is_complex())
        ]
        following = replace(step, levels=[*step.levels, [port for port, _ in weighed]])
        saved = ctx.saved_tensors
        found = _apply(following, *saved, *(given for _, given in weighed))
        by_position = dict(zip((at for at, _ in step.differentiated()), found, strict=True))
        return None, *map(by_position.get, range(len(saved)))

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        raise NotImplementedError(NO_FORWARD_MODE)

    @staticmethod
    def vmap(info: Any, in_dims: Sequence[int | None], step: _Step, *tensors: Any) -> Any:
        dimensions = in_dims[1:]
        # jacrev batches the cotangents alone, and each of those must meet the same random draws.
        inputs_differ = any(each is not None for each in dimensions[: len(step.plan.ports)])
        stride = int(inputs_differ and info.randomness == "different")
        results = [
            _apply(
                replace(step, seed=hash((step.seed, at)) % 2**63 if stride else step.seed),
                *(
                    tensor if dimension is None else tensor.select(dimension, at)
                    for tensor, dimension in zip(tensors, dimensions, strict=True)
                ),
            )
            for at in range(info.batch_size)
        ]
        stacked = tuple(torch.stack(column) for column in zip(*results, strict=True))
        return stacked, (0,) * len(stacked)


_apply: Callable[..., Any] = _Transformed.apply
