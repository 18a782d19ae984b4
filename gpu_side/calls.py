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
from .history import History
from .inject import anchor
from .options import Options, check_function, choose
from .pending import Pending
from .profiling import named
from .repeats import plan_for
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
        pending: Pending = _call(self, batch, shared, False)
        return pending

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
        results: list[Any] = _call(self, batch, shared, True)
        return results


class _Differentiable(PerSample, torch.nn.Module):
    def __init__(self, fleet: "Fleet", fn: Any, options: Options, vjp: Any = None) -> None:
        super().__init__()
        self._bind(fleet, fn, options, vjp)

    @opaque
    def forward(self, /, *batch: Any, **shared: Any) -> Any:
        return _call(self, batch, shared, True)

    def extra_repr(self) -> str:
        if isinstance(self.fn, torch.nn.Module):
            return ""
        return str(getattr(self.fn, "__qualname__", self.fn))


class Loss(_Differentiable):
    pass


class Layer(_Differentiable):
    pass


def _call(target: PerSample, batch: Sequence[Any], shared: dict[str, Any], wait: bool) -> Any:
    """The result if `wait`, and otherwise a `Pending`."""
    refuse_tracing()
    fleet, began, run = target.fleet, time.perf_counter(), None
    engine = fleet._running()
    try:
        with named("lossfleet.submit"):
            functions = target.fn, target.vjp
            plan = plan_for(engine.store, target.options, target.history, functions, batch, shared)
            seed = draw_seed()
            engine.records.count(calls=1, samples=plan.count)
            if not plan.count:
                pending = Pending(None, of_no_samples(plan))
            elif transforms.active():
                pending = transforms.submit(fleet, plan, seed)
            else:
                values = plan.values()
                inputs = [values[at] for at in plan.trainable]
                if not wait:
                    # One each: a tensor that no sample uses must stay out of the result's graph.
                    inputs = [anchor(tensor) for tensor in inputs]
                run = Run(fleet, plan, values, seed, prepare_gradients=True)
                pending = Pending((run, run.start(wait_for_device=wait), inputs))
        engine.records.note_trainer(f"submit {plan.name}", began, time.perf_counter())
        return pending.result() if wait else pending
    except BaseException:
        if run:
            run.cancel()
        raise
