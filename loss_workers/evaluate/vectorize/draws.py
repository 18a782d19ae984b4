"""Gives each sample its own stream of torch's generator, and notices any other draw."""

import contextlib
import random
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import numpy as np
import torch

from ....protocol.torch_internals import at_end_of_backward
from .signals import CannotVectorize, frames_between

Stack = list[tuple[FrameType, int]]


class Draws:
    """The random streams of a group's samples.

    While fn runs, the global generators are the last sample's. `seed(position)` seeds them.
    """

    def __init__(self, count: int, seed: Callable[[int], None]) -> None:
        self._count, self._seed = count, seed
        self._streams: list[torch.Tensor] = []  # the state of torch's generator for each sample
        self._drawn: str | None = None  # the library whose generator fn has used, if not torch
        seed(count - 1)
        self._torch_state, self._other_states = _torch_state(), _other_states()

    def turns(self) -> Iterator[int]:
        """Gives the positions in order, each with torch's generator set to that sample's stream."""
        _require_torch_state(self._torch_state)
        if not self._streams:
            # Seeding costs more than a small model's share of a group, so it waits for the need.
            self._drawn = _changed(self._other_states)
            for position in range(self._count):
                self._seed(position)
                self._streams.append(torch.get_rng_state())
        for position, stream in enumerate(self._streams):
            torch.default_generator.set_state(stream)
            yield position
            self._streams[position] = torch.get_rng_state()
        self._torch_state = _torch_state()

    def check(self, run_alone: Callable[[], Any]) -> None:
        """Raises if fn drew outside `turns`. `run_alone` repeats one sample, to find the line."""
        _require_torch_state(self._torch_state)
        if name := self._drawn or _changed(self._other_states):
            signal = CannotVectorize(f"it draws from the generator of {name}")
            signal.locate(_first_draw(run_alone))
            raise signal


def forbid_draws_in_backward(_gradient: torch.Tensor) -> None:
    """A tensor hook that fails the backward pass if anything after it draws."""
    before = _torch_state(), _other_states()

    def check() -> None:
        if (_torch_state(), _other_states()) != before:
            raise CannotVectorize("its backward draws from a generator")

    at_end_of_backward(check)


def _first_draw(run: Callable[[], Any]) -> Stack:
    """The stack at the first line that changes a generator other than torch's."""
    before, here, tracer = _other_states(), sys._getframe(), sys.gettrace()
    seen = set()
    stack: Stack = []  # at the line that has just run
    found: Stack = []

    def trace(frame: Any, event: str, _: Any) -> Any:
        if stack and _changed(before):
            found.extend(reversed(stack[:-1]))
            sys.settrace(None)  # fn runs on to its end, to put back what it has changed.
            return None
        stack.clear()
        current = frame.f_back if event == "return" else frame
        # Reading the generators is slow, so only a line's first turn is looked at.
        if (place := (current.f_code, current.f_lineno, event)) not in seen:
            seen.add(place)
            stack.extend(frames_between(current, here))
        return trace

    with contextlib.suppress(Exception):
        try:
            sys.settrace(trace)
            run()
        finally:
            sys.settrace(tracer)
    return found


def _torch_state() -> bytes:
    return torch.get_rng_state().numpy().tobytes()


def _require_torch_state(expected: bytes) -> None:
    if _torch_state() != expected:
        raise CannotVectorize("it seeds or restores torch's generator")


def _other_states() -> dict[str, object]:
    _, key, *rest = np.random.get_state()
    states = {"NumPy": (np.asarray(key).tobytes(), rest), "random": random.getstate()}
    if numba := sys.modules.get("numba._helperlib"):
        pointers = numba.rnd_get_np_state_ptr(), numba.rnd_get_py_state_ptr()
        return states | {"numba": [numba.rnd_get_state(pointer) for pointer in pointers]}
    return dict(states)


def _changed(before: dict[str, object]) -> str | None:
    return next((name for name, now in _other_states().items() if now != before.get(name)), None)
