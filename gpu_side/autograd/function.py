"""The one autograd Function: for losses and layers, every order of derivative, and torch.func.

Its forward runs a request, or takes one that has ended. Its backward applies it again, to the
request of the next order. Under vmap it runs once for each row, and its first output says which
stage is the row's.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch

from ...protocol import torch_internals
from ...protocol.torch_internals import transforms_active
from ..client.reports.profiling import named
from ..inputs.call import NO_FORWARD_MODE
from .stages import Stage, Tensors

# Takes a number that tells vmap's rows apart, and the Function's tensors.
Run: TypeAlias = Callable[[int, Tensors], tuple[Stage, Tensors]]


class _Stages(list[Stage]):
    """A stage for each row of vmap. It is a subclass because torch.func would copy a list."""


def attach(run: Run, tensors: Tensors, row: torch.Tensor | None = None) -> Tensors:
    """The outputs of `run`, joined to the graph of `tensors`."""
    # Function.apply inspects forward's signature each time, which a small call would notice.
    apply = _apply if transforms_active() else _apply_plainly
    return apply(run, _Stages(), row, *tensors)[1:]  # type: ignore[no-any-return]


class FleetCall(torch.autograd.Function):
    """The autograd Function that attaches a request's results to the request's inputs."""

    @staticmethod
    def forward(run: Run, stages: list[Stage], row: torch.Tensor | None, *tensors: Any) -> Any:
        stage, outputs = run(0 if row is None else int(row), tensors)
        stages.append(stage)
        return None if row is None else torch.tensor(len(stages) - 1, device="cpu"), *outputs

    @staticmethod
    def setup_context(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        _run, ctx.stages, _row, *tensors = inputs
        ctx.row = output[0]
        ctx.set_materialize_grads(False)
        # Only a higher derivative reads the inputs, to link its graph to theirs.
        ctx.save_for_backward(*tensors)

    @staticmethod
    def backward(ctx: Any, _: None, *grad_outputs: torch.Tensor | None) -> Any:
        if (stages := ctx.stages) is None:
            raise RuntimeError(
                "Trying to backward through the graph a second time: the fleet has let go of this "
                "call. Specify retain_graph=True the first time."
            )
        keep = torch_internals.backward_keeps_graph()
        if not keep:
            # As a built-in frees its saved tensors: past losses must not hold their batches.
            ctx.stages = None
        # Read once: under checkpointing, a second time raises.
        saved = ctx.saved_tensors if torch.is_grad_enabled() else None
        derive = functools.partial(_derive, stages, ctx.row, saved)
        with named("lossfleet.backward"):
            if any(map(_is_legacy, grad_outputs)):
                return None, None, None, *_row_by_row(derive, grad_outputs)
            return None, None, None, *derive(keep, grad_outputs)

    @staticmethod
    def jvp(ctx: object, *tangents: object) -> Any:
        raise NotImplementedError(NO_FORWARD_MODE)

    @staticmethod
    def vmap(info: Any, in_dims: Sequence[int | None], run: Run, stages: Any, *tensors: Any) -> Any:
        def row(at: int) -> Any:
            pairs = zip(tensors, in_dims[2:], strict=True)
            own = (each if axis is None else each.select(axis, at) for each, axis in pairs)
            return _apply(run, stages, *own)

        if tensors[0] is None:
            tensors = torch.zeros((), dtype=torch.int64, device="cpu"), *tensors[1:]
        stacked = tuple(_stack(list(map(row, range(info.batch_size)))))
        return stacked, tuple(None if each is None else 0 for each in stacked)


_apply: Callable[..., Any] = FleetCall.apply


def _apply_plainly(*arguments: object) -> Any:
    arguments = torch_internals.unwrap_dead_wrappers(arguments)
    return super(torch.autograd.Function, FleetCall).apply(*arguments)  # type: ignore[no-untyped-call]


def _derive(
    stages: list[Stage], row: torch.Tensor | None, saved: Tensors | None, keep: bool, given: Tensors
) -> Tensors:
    """With `saved` inputs, the gradients can be differentiated again."""
    weighed = [at for at, each in enumerate(given) if each is not None]
    weights = [_dense(each) for each in given if each is not None]
    count, create = len(stages[0].inputs), saved is not None
    if not weights:
        return [None] * count
    if stages[0].divisor > 1:
        weights = [weights[0] / stages[0].divisor]
    keep = keep or create or transforms_active()

    def run(number: int, tensors: Any) -> tuple[Stage, Tensors]:
        return stages[number].derive(weighed, tensors[-len(weighed) :], keep, create)

    if create or row is not None or transforms_active():
        return attach(run, [*(saved or ()), *weights], row)
    _, gradients = run(0, weights)
    return gradients


def _dense(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor.layout == torch.strided else tensor.to_dense()


def _is_legacy(tensor: torch.Tensor | None) -> bool:
    return tensor is not None and torch_internals.is_legacy_batched(tensor)


def _row_by_row(derive: Callable[[bool, Tensors], Tensors], given: Tensors) -> Tensors:
    """``is_grads_batched=True`` has a vmap of its own, which is older and takes no rule."""
    expose, hide = torch_internals.remove_legacy_batch_dim, torch_internals.add_legacy_batch_dim
    exposed = [None if each is None else expose(each, 1, 1, 0) for each in given]
    rows = [
        derive(True, [None if each is None else each[at % len(each)] for each in exposed])
        for at in range(max(len(each) for each in exposed if each is not None))
    ]
    return [None if each is None else hide(each, 0, 1) for each in _stack(rows)]


def _stack(rows: list[Tensors]) -> Tensors:
    """A gradient that only some rows have is zero in the others."""
    stacked: list[torch.Tensor | None] = []
    for column in zip(*rows, strict=True):
        like = next((_dense(each) for each in column if each is not None), None)
        if like is not None:
            like = torch.stack(
                [torch.zeros_like(like) if each is None else _dense(each) for each in column]
            )
        stacked.append(like)
    return stacked


class Anchor(torch.autograd.Function):
    """Stands for an input as it is at `submit`, whatever is done to it before `result`.

    The output holds no data, but leads to the input's present place in the graph.
    """

    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor) -> torch.Tensor:
        ctx.set_materialize_grads(False)
        return tensor.new_empty_strided(tensor.shape, [0] * tensor.ndim)

    @staticmethod
    def backward(ctx: object, gradient: torch.Tensor | None) -> Any:
        return gradient


anchor: Callable[[torch.Tensor], torch.Tensor] = Anchor.apply
