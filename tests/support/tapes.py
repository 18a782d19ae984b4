"""What the tests of ``compile=True`` share."""

import logging

import torch
from plain import assert_same, leaf, loop

# A worker records once it has run 32 samples of a kind, so a few calls of this many are enough.
BATCH = 24


def recurrence(x, target, gain=0.5):
    state = torch.zeros((), dtype=x.dtype)
    for step in x:
        state = torch.tanh(step + gain * state)
    return (state - target) ** 2


def batch(samples=BATCH, steps=4):
    return leaf(samples, steps), torch.rand(samples, dtype=torch.float64)


def replayed_in(fleet, step):
    before = fleet.stats()["replayed"]
    step()
    return fleet.stats()["replayed"] - before


def warm(fleet, step, samples=BATCH, most_steps=40):
    """Repeats the step until it has replayed that many samples."""
    for _ in range(most_steps):
        if replayed_in(fleet, step) >= samples:
            return
    raise AssertionError(f"too few samples were replayed:\n{fleet.summary()}")


def against_loop(criterion, fn, *arguments, inputs=(), **shared):
    """Holds a loss's mean against the loop's, with the gradients of the first argument."""
    first = arguments[0] if isinstance(arguments[0], list) else [arguments[0]]
    plain = loop(fn, *arguments, **shared).mean()
    assert_same(criterion(*arguments, **shared), plain, [*first, *inputs])


def note_run():
    """Logs that fn's own code has run, which it does not in a replay."""
    logging.getLogger("runs").warning("ran")


def runs(caplog, step):
    caplog.clear()
    step()
    return caplog.messages.count("ran")
