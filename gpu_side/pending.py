"""A call that has been submitted."""

import threading
import time
from collections.abc import Sequence
from concurrent.futures import CancelledError
from typing import Any

import torch

from ..protocol.work import LOSS
from . import buffers, notices
from .assemble import outputs_of
from .compiler import opaque
from .inject import Stage, inject
from .profiling import named
from .replies import Replies
from .run import Run
from .trip import Trip


class Pending:
    """The result of ``submit``. The call advances in the background.

    Example::

        >>> pending = fleet.task(abs).submit([-1, -2])
        >>> pending.result()
        [1, 2]
        >>> pending.done()
        True
    """

    def __init__(self, call: tuple[Run, Trip, list[torch.Tensor]] | None, value: Any = None):
        self._call, self._value = call, value
        self._lock = threading.RLock()

    @opaque
    def result(self, timeout: float | None = None) -> Any:
        """Waits for the call, and returns what a direct call would have returned.

        Raises:
            TimeoutError: it has not ended after ``timeout`` seconds. It goes on.
            concurrent.futures.CancelledError: it was cancelled.
        """
        if call := self._call:
            run, trip, inputs = call
            with named("lossfleet.wait"):
                run.wait(trip, timeout)
            with self._lock, named("lossfleet.assemble"):
                if self._call:
                    began = time.perf_counter()
                    self._value = _conclude(run, run.finish(trip), inputs)
                    self._call = None
                    run.engine.records.note_trainer("assemble", began, time.perf_counter())
        return self._value

    @opaque
    def done(self) -> bool:
        """Whether :meth:`result` would return or raise at once."""
        call = self._call
        return call is None or call[1].done

    @opaque
    def cancel(self) -> bool:
        """Stops the call, even if it has begun. Returns False if it had already ended."""
        if call := self._call:
            run, trip, _ = call
            run.fleet._check_process()
            run.engine.cancel(trip)
            return isinstance(trip.failure, CancelledError)
        return False


Pending.__module__ = "lossfleet"


def _conclude(run: Run, replies: Replies, inputs: Sequence[torch.Tensor]) -> Any:
    """`inputs` has a tensor for each of the plan's trainable ports."""
    plan = run.plan
    if changed := replies.blocks[0].results.buffers:
        buffers.write_back(plan, changed)
    if torch.is_grad_enabled() or not inputs:
        return _attach(run, replies, inputs)
    # The grad mode is the one that held at submit.
    with torch.inference_mode(False), torch.enable_grad():
        return _attach(run, replies, inputs)


def _attach(run: Run, replies: Replies, inputs: Sequence[torch.Tensor]) -> Any:
    plan, outputs = run.plan, outputs_of(run, replies)
    tensors = outputs.tensors
    ports = [plan.ports[at] for at in plan.trainable]
    if run.eager:
        used = [replies.has(port) for port in ports]
    else:
        reached = {key for block in replies.blocks for key in block.results.reached}
        used = [port.key in reached or port.key not in plan.call.doubtful for port in ports]
    chosen = [at for at, flag in enumerate(outputs.differentiable) if flag]
    if chosen and any(used):
        stage = Stage(
            run,
            [port for port, flag in zip(ports, used, strict=True) if flag],
            [outputs.ports[at] for at in chosen],
            [],
        )
        sources = [tensor for tensor, flag in zip(inputs, used, strict=True) if flag]
        attached = inject(stage, sources, [tensors[at] for at in chosen])
        for at, tensor in zip(chosen, attached, strict=True):
            tensors[at] = tensor
    elif inputs and any(tensor.is_floating_point() or tensor.is_complex() for tensor in tensors):
        remedy = 'grad="returned"' if plan.options.kind == LOSS else "a vjp as grad"
        notices.warn(
            f"no result of {plan.name} depends on an input that requires grad, so nothing will "
            "train through it. The likely cause is .detach(), .item(), torch.tensor() or NumPy "
            f"inside it. If it cannot use autograd, pass {remedy} or FiniteDifferences()."
        )
    # The graph may outlive the inputs; it needs only their snapshot.
    plan.originals, plan.modules = [], []
    return outputs.build(tensors)
