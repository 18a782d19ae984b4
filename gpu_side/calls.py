"""The three kinds of call.

Saved models name `Loss`, `Layer` and `Task` in this module, and hold what `__getstate__` returns.
"""

import dataclasses
import time
from collections.abc import Generator, Hashable, Iterable, Sequence
from typing import Any, NamedTuple, Protocol

import torch

from ..protocol.torch_internals import transforms_active
from . import imap
from .autograd.function import anchor
from .autograd.outputs import of_no_samples
from .autograd.result import Forward
from .check.audit import audit_if_due
from .client.client import Client
from .client.history import History
from .client.reports.profiling import named
from .compiler import opaque, refuse_tracing
from .inputs.call import Options, draw_seed, take_apart
from .inputs.specs import widened
from .options import check_function, choose
from .pending import Pending, Running

# A change in the meaning of what is saved needs a new number, and a way to read the old one.
_FORMAT = 1


class HasClient(Protocol):
    """A fleet, as far as its calls use it."""

    def _running(self) -> Client: ...


class PerSample:
    """What losses, layers and tasks share."""

    fleet: HasClient
    fn: Any
    vjp: Any
    options: Options
    history: History | None  # from its first call on

    def _bind(self, fleet: HasClient, fn: Any, options: Options, vjp: Any = None) -> None:
        check_function("fn", fn)
        vars(self).update(fleet=fleet, options=options, history=None)
        self.fn, self.vjp = fn, vjp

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
        state = {**state, "options": choose(kind, **arguments), "history": None}
        # A module's own method fills in what an older torch did not save.
        getattr(super(), "__setstate__", vars(self).update)(state)


class Task(PerSample):
    """What :meth:`Fleet.task` returns."""

    def __init__(self, fleet: HasClient, fn: Any, options: Options) -> None:
        self._bind(fleet, fn, options)

    @opaque
    def __call__(self, /, *batch: Any, **shared: Any) -> list[Any]:
        results: list[Any] = _call(self, batch, shared, True)
        return results

    def imap(self, /, *iterables: Iterable[Any], **shared: Any) -> Generator[Any, None, None]:
        """As :meth:`Fleet.imap`, with this task's options."""
        samples, client, seed = imap.samples_of(iterables), self.fleet._running(), draw_seed()
        # The results before a failed sample are still wanted.
        task = Task(self.fleet, self.fn, dataclasses.replace(self.options, skip=True))
        task.history = client.history_for((self.options.kind, code_of(self.fn)))
        # The length of these batches is nothing that the user chose.
        task.history.warned.update(f"keyword {name}" for name in shared)

        def submit(batch: list[list[Any]], offset: int) -> Any:
            return _call(task, batch, shared, False, _StreamPosition(seed, offset))

        return imap.stream(samples, submit, lambda: client.workers, self.options.skip)


class _Differentiable(PerSample, torch.nn.Module):
    """A module whose forward pass is a call."""

    def __init__(self, fleet: HasClient, fn: Any, options: Options, vjp: Any = None) -> None:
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
    """What :meth:`Fleet.loss` returns."""


class Layer(_Differentiable):
    """What :meth:`Fleet.layer` returns."""


def code_of(fn: Any) -> Hashable:
    """The same for a function, closure, partial or object that is made anew at every step."""
    inner = getattr(fn, "func", fn)
    code: Any = getattr(inner, "__code__", None) or getattr(inner, "__qualname__", type(inner))
    return fn if isinstance(fn, str) else code


class _StreamPosition(NamedTuple):
    """Where a call lies in an `imap`. Its samples are seeded and numbered as the stream's."""

    seed: int
    offset: int  # how many samples came before


def _call(
    target: PerSample,
    batch: Sequence[Any],
    shared: dict[str, Any],
    wait: bool,
    stream: _StreamPosition | None = None,
) -> Any:
    """The result if `wait`, and otherwise a `Pending`."""
    refuse_tracing()
    client, options = target.fleet._running(), target.options
    began, request = time.perf_counter(), None
    if (history := target.history) is None:
        history = target.history = client.history_for((options.kind, code_of(target.fn)))
    try:
        with named("lossfleet.submit"):
            functions = target.fn, target.vjp
            call, originals = take_apart(
                client.store, options, functions, batch, shared, history.warned
            )
            seed, offset = stream or (draw_seed(), None)
            values = list(map(widened, originals.values))
            forward = Forward(client, call, history, originals, values)
            client.statistics.count_call(call.count)
            if not call.count:
                pending = Pending(None, of_no_samples(call, originals.values))
            elif transforms_active():
                pending = Pending(None, *forward.under_transforms(seed))
            else:
                # One anchor each: a tensor that no sample uses must stay out of the result's graph.
                inputs = [values[at] if wait else anchor(values[at]) for at in call.trainable]
                request = forward.request(seed, offset)
                audit = None
                if options.audit:
                    audit = audit_if_due(forward, request, code_of(target.fn), not wait)
                pending = Pending(Running(forward, request, inputs, audit))
                client.start(request, wait_for_device=wait)
        client.statistics.note_trainer(f"submit {call.name}", began, time.perf_counter())
        return pending.result() if wait else pending
    except BaseException:
        if request:
            client.cancel(request)
        raise
