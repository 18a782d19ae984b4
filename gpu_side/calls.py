"""The three kinds of call. Saved models name `Loss` and `Layer` here, with their attributes."""

import sys
import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch._compile import _disable_dynamo

from ..protocol.work import TASK
from . import transforms
from .assemble import of_no_samples
from .inject import anchor
from .options import Options, check_function
from .pending import Pending
from .plan import History, Plan
from .profiling import named
from .run import Run, draw_seed

if TYPE_CHECKING:
    from .fleet import Fleet


class PerSample:
    """What losses, layers and tasks share."""

    fleet: "Fleet"
    fn: Any
    vjp: Any
    options: Options
    history: History

    def _bind(self, fleet: "Fleet", fn: Any, options: Options, vjp: Any = None) -> None:
        check_function("fn", fn)
        self.fleet, self.fn, self.vjp = fleet, fn, vjp
        self.options, self.history = options, History()

    def submit(self, /, *batch: Any, **shared: Any) -> Pending:
        """Starts the call. The inputs' values and the grad mode are fixed now."""
        pending: Pending = _opaque(_submit)(self, batch, shared, False)
        return pending


class Task(PerSample):
    def __init__(self, fleet: "Fleet", fn: Any, options: Options) -> None:
        self._bind(fleet, fn, options)

    def __call__(self, /, *batch: Any, **shared: Any) -> list[Any]:
        results: list[Any] = _opaque(_call)(self, batch, shared)
        return results


class _Differentiable(PerSample, torch.nn.Module):
    def __init__(self, fleet: "Fleet", fn: Any, options: Options, vjp: Any = None) -> None:
        super().__init__()
        self._bind(fleet, fn, options, vjp)

    def forward(self, /, *batch: Any, **shared: Any) -> Any:
        return _opaque(_call)(self, batch, shared)

    def extra_repr(self) -> str:
        if isinstance(self.fn, torch.nn.Module):
            return ""
        return str(getattr(self.fn, "__qualname__", self.fn))


class Loss(_Differentiable):
    pass


class Layer(_Differentiable):
    pass


def _submit(
    target: PerSample, batch: Sequence[Any], shared: dict[str, Any], at_once: bool
) -> Pending:
    """`at_once`: the caller will do nothing but wait."""
    fleet, began = target.fleet, time.perf_counter()
    engine = fleet._running()
    with named("lossfleet.submit"):
        functions = target.fn, target.vjp
        plan = Plan(engine.store, target.options, target.history, functions, batch, shared)
        seed = draw_seed()
        engine.records.count(calls=1, samples=plan.count)
        if not plan.count:
            return Pending(None, of_no_samples(plan))
        if transforms.active() and plan.options.kind != TASK:
            return Pending(None, transforms.call(fleet, plan, seed))
        values = plan.values()
        inputs = [values[at] for at in plan.trainable]
        if not at_once:
            # One each: a tensor that no sample uses must stay out of the result's graph.
            inputs = [anchor(tensor) for tensor in inputs]
        run = Run(fleet, plan, values, seed, prepare_gradients=True)
        pending = Pending((run, run.start(wait_for_device=at_once), inputs))
    engine.records.note_trainer(f"submit {plan.name}", began, time.perf_counter())
    return pending


def _call(target: PerSample, batch: Sequence[Any], shared: dict[str, Any]) -> Any:
    pending = _submit(target, batch, shared, True)
    try:
        return pending.result()
    except BaseException:
        pending.cancel()
        raise


_HIDDEN: dict[Any, Callable[..., Any]] = {
    function: _disable_dynamo(function) for function in (_call, _submit)
}


def _opaque(function: Callable[..., Any]) -> Callable[..., Any]:
    """Makes the call one graph break for torch.compile, without loading the compiler."""
    return _HIDDEN[function] if "torch._dynamo" in sys.modules else function
