"""`fleet.summary()`, and skips that stay visible."""

import re
import time
import warnings
from collections import Counter

import pytest
import torch
from plain import leaf

import lossfleet
from lossfleet.gpu_side.client.reports.statistics import Statistics
from lossfleet.gpu_side.client.reports.summary import Period, summarize
from lossfleet.protocol.work import WAITING


def percent(text, word):
    return int(re.search(rf"{word} (\d+)%", text)[1])


def test_summary_tells_a_slow_fleet_from_a_slow_trainer(fleet):
    def steps(in_trainer, in_fleet):
        fleet.summary()
        for _ in range(3):
            time.sleep(in_trainer)
            fleet.map(time.sleep, [in_fleet] * 4)
        return fleet.summary()

    steps(0, 0)
    slow_fleet, slow_trainer = steps(0, 0.03), steps(0.2, 0)
    assert slow_fleet.startswith("3 calls in") and "(12 samples)" in slow_trainer
    assert percent(slow_fleet, "waited") > percent(slow_trainer, "waited")
    assert percent(slow_fleet, "busy") > percent(slow_trainer, "busy")
    assert "not the fleet" in slow_trainer and "not the fleet" not in slow_fleet
    assert fleet.summary().startswith("No sample has run")


def test_start_up_is_left_out():
    with lossfleet.Fleet(0) as fleet:
        fleet.map(time.sleep, [0.01])
        assert fleet.summary().startswith("No sample has run")


@pytest.mark.parametrize(
    ("waiting", "packing", "changes", "words"),
    [
        (9, 0, {"compute_seconds": 34}, "add workers"),
        (5, 0, {"compute_seconds": 19}, "Micro-batches"),
        (1, 0, {}, "not the fleet"),
        (2, 7, {}, "taking the inputs apart"),
        (9, 0, {"samples": 20}, "too few samples"),
        (9, 0, {"calls": 10_000, "samples": 80_000}, "round trip"),
        (9, 0, {"transfer_seconds": 6}, "moving inputs"),
        (9, 0, {}, "slowest samples"),
    ],
)
def test_each_limit_is_named(waiting, packing, changes, words):
    counts = {"calls": 10, "samples": 320, "skipped": 0, "replayed": 0, "compute_seconds": 3}
    counts |= {"transfer_seconds": 0} | changes
    assert words in summarize(Period(0, 10, waiting, packing), counts, workers=4, nodes=1)


@pytest.mark.parametrize(
    ("builder", "options", "samples", "advised"),
    [
        ("loss", {}, 320, ["compile", "vectorize"]),
        ("layer", {}, 80, ["compile"]),
        ("loss", {"vectorize": True}, 320, []),
        ("loss", {"compile": True}, 320, []),
        ("loss", {"grad": lossfleet.SPSA()}, 320, []),
        ("task", {}, 320, []),
    ],
)
def test_an_option_is_advised_only_where_it_applies(inline, builder, options, samples, advised):
    counts = {"calls": 10, "samples": samples, "skipped": 0, "replayed": 0, "compute_seconds": 34}
    inline.summary()
    getattr(inline, builder)(torch.sum, **options)(torch.ones(4, 2))
    period = Period(0, 10, 9, 0, inline._client.statistics._period.has_plain_autograd)
    assert re.findall(r"(\w+)=True", summarize(period, counts, workers=4, nodes=1)) == advised


@pytest.mark.parametrize(("replayed", "words"), [(0, "before their tapes"), (9000, "add workers")])
def test_samples_that_await_a_tape_are_the_limit_only_while_they_are_many(replayed, words):
    counts = {"calls": 10, "samples": 32 + replayed, "skipped": 0, "replayed": replayed}
    period = Period(0, 10, 9, 0, not_replayed=Counter({WAITING: 32}))
    assert words in summarize(period, counts | {"compute_seconds": 34}, workers=4, nodes=1)


def test_lossfleets_own_modules_are_never_advised_for_preloading():
    statistics = Statistics()
    statistics.node(None)["workers"] = 1
    statistics.note_slow_imports(["lossfleet.loss_workers.tape", "numba"])
    assert "preload=['numba']" in statistics.summary()


def test_draws_of_one_sample_are_not_too_few_for_the_workers(inline):
    counts = {"calls": 1, "samples": 1, "skipped": 0, "replayed": 0, "compute_seconds": 3}
    inline.summary()
    inline.loss(torch.sum, grad=lossfleet.Perturbed(1.0))(torch.ones(1, 2))
    period = Period(0, 10, 9, 0, spread=inline._client.statistics._period.spread)
    assert "too few" not in summarize(period, counts | {"transfer_seconds": 0}, workers=4, nodes=1)


def test_every_skip_is_counted_and_warnings_go_on_at_a_falling_rate(fleet):
    task, before = fleet.task(lambda n: 1 / n, on_error="skip"), fleet.stats()["skipped"]
    warned = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("default")
        for step in range(1, 41):
            task([1, 0, 0])
            warned += [step] * len(caught)
            caught.clear()
    assert warned == [*range(1, 11), 20, 30, 40]
    assert fleet.stats()["skipped"] == before + 80


def test_sample_that_fails_only_in_backward_is_said_to_lack_its_gradient(fleet):
    x, w = torch.tensor([1.0, 0.0, 4.0], dtype=torch.float64), leaf().detach().abs()
    criterion = fleet.loss(
        lambda x, w: (x * w).sqrt(), reduction="none", on_error="skip", check_finite=True
    )
    losses = criterion(x, w=w.requires_grad_())
    with pytest.warns(UserWarning, match=r"\(1\) in backward.* gradients are missing"):
        losses.sum().backward()
    assert losses[1] == 0 and torch.isclose(w.grad, 1.5 / w.sqrt())
