"""No tape outlives a change in what fn reads, over histories of calls."""

import functools
import random

import numpy as np
import pytest
import torch
from plain import leaf
from tapes import BATCH, against_loop, batch, note_run, recurrence, replayed_in, runs, warm
from torch import nn

from lossfleet.loss_workers.evaluate.compile import known

pytestmark = pytest.mark.filterwarnings("error:.*cannot be compiled")

SCALE = 1.0
OFFSET = torch.zeros((), dtype=torch.float64)
WEIGHTS = np.ones(5)


class Cell(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.tensor(0.5, dtype=torch.float64))
        self.register_buffer("shift", torch.zeros((), dtype=torch.float64))
        self.squashes = True

    def forward(self, state, step):
        # A cache, which a tape must compute again from each call's weights.
        if not hasattr(self, "squared"):
            self.squared = self.gain**2
        state = self.squared * state + step + self.shift
        return state.tanh() if self.squashes and self.training else state


def everything(x, target, cell, power, options):
    state = OFFSET
    for step, weight in zip(x, WEIGHTS, strict=False):
        state = cell(state, SCALE * float(weight) * step)
    if target > 0.7:
        state = -state
    return (state - options["aim"] * target).abs() ** power


@pytest.mark.parametrize(("kind", "seed"), [("inline", 0), ("inline", 1), ("local", 2)])
def test_a_history_of_changes_gives_the_loops_results(request, monkeypatch, kind, seed):
    fleet, draw = request.getfixturevalue(kind), random.Random(seed)
    criterion, cell = fleet.loss(everything, compile=True), Cell()
    shared, shape = {"cell": cell, "power": 2, "options": {"aim": 1.0}}, {"steps": 3}
    monkeypatch.setitem(globals(), "WEIGHTS", np.ones(5))
    changes = [
        lambda: cell.gain.data.add_(0.1),
        lambda: cell.shift.add_(0.1),
        lambda: monkeypatch.setitem(globals(), "OFFSET", OFFSET + 0.1),
        lambda: monkeypatch.setitem(globals(), "SCALE", 3 - SCALE),
        lambda: WEIGHTS.__setitem__(0, 3 - WEIGHTS[0]),
        lambda: setattr(cell, "squashes", not cell.squashes),
        lambda: cell.train(not cell.training),
        lambda: cell.gain.requires_grad_(not cell.gain.requires_grad),
        lambda: shared.update(power=5 - shared["power"]),
        lambda: shared["options"].update(aim=3 - shared["options"]["aim"]),
        lambda: shape.update(steps=7 - shape["steps"]),
    ]

    def call(*arguments, **keywords):
        del cell.squared
        return criterion(*arguments, **keywords)

    def step():
        inputs = [cell.gain] if cell.gain.requires_grad else []
        against_loop(call, everything, *batch(**shape), inputs=inputs, **shared)

    for change in draw.sample(changes, len(changes)):
        warm(fleet, step, samples=BATCH // 2)
        change()
        step()


def test_new_values_of_tensors_and_a_new_loss_need_no_new_tape(inline):
    def step():
        gain = leaf()
        criterion = inline.loss(recurrence, compile=True)
        against_loop(criterion, recurrence, *batch(steps=5), inputs=[gain], gain=gain)

    warm(inline, step)
    assert replayed_in(inline, step) >= BATCH - 1


def test_each_common_number_of_rounds_gets_a_tape(fleet):
    def settle(x, target):
        while target > 0.2:
            x, target = x.sin(), target - 0.3
        return (x * target).sum()

    criterion = fleet.loss(settle, compile=True)
    warm(fleet, lambda: against_loop(criterion, settle, *batch()), most_steps=120)


def test_the_tapes_of_past_epochs_make_way(inline, monkeypatch):
    def fn(x, target, epoch):
        return recurrence(x, target) * int(epoch)

    monkeypatch.setattr(known, "_MOST_BRANCHES", 2)
    criterion = inline.loss(fn, compile=True)
    for epoch in torch.arange(1, 5):
        step = functools.partial(against_loop, criterion, fn, *batch(40, 2), epoch=epoch)
        warm(inline, step, samples=39)


def test_nothing_is_recorded_before_it_would_pay(inline, caplog):
    def fn(x, target):
        note_run()
        return recurrence(x, target)

    criterion = inline.loss(fn, compile=True)
    assert [runs(caplog, lambda: criterion(*batch(8))) for _ in range(4)] == [8] * 4
    assert replayed_in(inline, lambda: criterion(*batch(8))) == 6


def test_a_tape_is_compared_again_ever_more_rarely(inline):
    criterion, samples = inline.loss(recurrence, compile=True), batch(1000, steps=2)
    compared = [1000 - replayed_in(inline, lambda: criterion(*samples)) for _ in range(5)]
    assert 0 < sum(compared[1:]) + compared[0] - 34 < 20
