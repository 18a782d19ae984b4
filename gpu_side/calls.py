"""The three kinds of call.

Saved models name `Loss`, `Layer` and `Task` in this module, and hold what `__getstate__` returns.
"""

import time
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch

from . import transforms
from .assemble import of_no_samples
from .compiler import opaque, refuse_tracing
from .inject import anchor
from .options import Options, check_function, choose
from .pending import Pending
from .plan import History, Plan
from .profiling import named
from .run import Run, draw_seed

if TYPE_CHECKING:
    from .fleet import Fleet

# A change in the meaning of what is saved needs a new number, and a way to read the old one.
_FORMAT = 1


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

    @opaque
    def submit(self, /, *batch: Any, **shared: Any) -> Pending:
        """Starts the call. The inputs' values and the grad mode are fixed now."""
        return _submit(self, batch, shared, False)

    def __getstate__(self) -> dict[str, Any]:
        """The options are saved as the builder's arguments, which are public and so stay."""
        state = dict(super().__getstate__())  # type: ignore[call-overload]
        del state["history"]
        return {**state, "options": (_FORMAT, self.options.kind, self.options.arguments)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        version, *saved = state["options"]
        if version > _FORMAT:
            raise ValueError("this model was saved by a newer lossfleet; upgrade to load it.")
        kind, arguments = saved
        state = {**state, "options": choose(kind, **arguments), "history": History()}
        # A module's own method fills in what an older torch did not save.
        getattr(super(), "__setstate__", vars(self).update)(state)


class Task(PerSample):
    def __init__(self, fleet: "Fleet", fn: Any, options: Options) -> None:
        self._bind(fleet, fn, options)

    @opaque
    def __call__(self, /, *batch: Any, **shared: Any) -> list[Any]:
        results: list[Any] = _call(self, batch, shared)
        return results


class _Differentiable(PerSample, torch.nn.Module):
    def __init__(self, fleet: "Fleet", fn: Any, options: Options, vjp: Any = None) -> None:
        super().__init__()
        self._bind(fleet, fn, options, vjp)

    @opaque
    def forward(self, /, *batch: Any, **shared: Any) -> Any:
        return _call(self, batch, shared)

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
    refuse_tracing()
    fleet, began = target.fleet, time.perf_counter()
    engine = fleet._running()
    with named("lossfleet.submit"):
        functions = target.fn, target.vjp
        plan = Plan(engine.store, target.options, target.history, functions, batch, shared)
        seed = draw_seed()
        engine.records.count(calls=1, samples=plan.count)
        if not plan.count:
            return Pending(None, of_no_samples(plan))
        if transforms.active():
            return transforms.submit(fleet, plan, seed)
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
