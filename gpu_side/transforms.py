"""Calls under torch.func.

A transform may replay, batch or nest a derivative in any way, so nothing is kept between trips:
each one starts from its tensors and the call's seed.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch._C import _functorch
from torch._functorch import pyfunctorch

from ..protocol.work import TASK, cotangent_key
from . import notices
from .assemble import Outputs, outputs_of
from .pending import Pending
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


def submit(fleet: "Fleet", plan: Plan, seed: int) -> Pending:
    values = plan.values()
    if plan.options.kind == TASK:
        with pyfunctorch.temporarily_clear_interpreter_stack():
            run = Run(fleet, plan, list(map(_unwrapped, values)), seed, prepare_gradients=False)
            return Pending((run, run.start(), []))
    if plan.options.skip:
        raise ValueError('on_error="skip" does not work under torch.func; use "raise" there.')
    arrays = {at: value for at, value in enumerate(values) if not isinstance(value, torch.Tensor)}
    step = _Step(fleet, plan, arrays)
    tensors = [None if at in arrays else value for at, value in enumerate(values)]
    outputs = _apply(step, _seeds(seed), *tensors)
    return Pending(None, step.found[0].build(outputs))


def _unwrapped(value: Any) -> Any:
    while isinstance(value, torch.Tensor) and _functorch.is_functorch_wrapped_tensor(value):
        if _functorch.is_batchedtensor(value):
            raise ValueError("vmap cannot stack a task's plain data. Use fleet.layer under vmap.")
        value = _functorch.get_unwrapped(value)
    return value


def _seeds(seed: int) -> torch.Tensor:
    """One for each row of the enclosing vmaps. As an input, it reaches every derivative too."""
    seeds, generator = torch.tensor(seed, device="cpu"), np.random.default_rng(seed)
    for each in pyfunctorch.retrieve_all_functorch_interpreters():
        if isinstance(each, pyfunctorch.VmapInterpreter) and each.randomness() != "same":
            with torch._C._DisableFuncTorch():
                rows = torch.from_numpy(generator.integers(2**63, size=each.batch_size()))
            seeds = seeds ^ _functorch._add_batch_dim(rows, 0, each.level())
    return seeds


class _Transformed(torch.autograd.Function):
    @staticmethod
    def forward(step: _Step, seed: torch.Tensor, *tensors: Any) -> tuple[torch.Tensor, ...]:
        at = len(step.plan.ports)
        values = [step.arrays.get(position, value) for position, value in enumerate(tensors[:at])]
        run = Run(step.fleet, step.plan, values, int(seed), prepare_gradients=False)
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
        if len(step.levels) == 1 and all(gradient is None for gradient, _ in gradients):
            notices.warn(
                f"no result of {step.plan.name} depends on an input that requires grad, so its "
                "gradient is zero. The likely cause is .detach(), .item() or NumPy inside it."
            )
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
        seed, *saved = ctx.saved_tensors
        found = _apply(following, seed, *saved, *(given for _, given in weighed))
        by_position = dict(zip((at for at, _ in step.differentiated()), found, strict=True))
        return None, None, *map(by_position.get, range(len(saved)))

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        raise NotImplementedError(NO_FORWARD_MODE)

    @staticmethod
    def vmap(info: Any, in_dims: Sequence[int | None], step: _Step, *tensors: Any) -> Any:
        results = [
            _apply(
                step,
                *(
                    tensor if dimension is None else tensor.select(dimension, at)
                    for tensor, dimension in zip(tensors, in_dims[1:], strict=True)
                ),
            )
            for at in range(info.batch_size)
        ]
        stacked = tuple(torch.stack(column) for column in zip(*results, strict=True))
        return stacked, (0,) * len(stacked)


_apply: Callable[..., Any] = _Transformed.apply
