"""Large samples start first, and nothing else about a call changes."""

import itertools
import logging
import os
import time

import pytest
import torch

import lossfleet
from lossfleet.gpu_side.client.assignments import RequestState, Speed
from lossfleet.gpu_side.client.largest_first import SampleSizes
from lossfleet.gpu_side.client.scheduler import Scheduler
from lossfleet.protocol.cost import Cost

LENGTHS = [10, 20, 200, 30, 40, 50, 300, 60]


def sequences():
    return [torch.randn(length, dtype=torch.float64, requires_grad=True) for length in LENGTHS]


def first_chunk(sizes, workers=2, seconds=0.01, spread=0.5, nodes=1, pieces=1, **options):
    scheduler = Scheduler(itertools.count(1))
    for node in range(nodes):
        scheduler.node_changed(node, workers, 0.0)
    cost = Cost(1.0, seconds, seconds**2 * (1 + spread**2), False) if seconds else Cost()
    speeds = {node: Speed(cost) for node in range(nodes)}
    sizes = SampleSizes(list(itertools.accumulate(sizes, initial=0)), pieces)
    request = RequestState((len(sizes.edges) - 1) * pieces, speeds, 0, sizes=sizes, **options)
    scheduler.submitted(request, [], 0.0)
    chunk = scheduler.instructions[0].chunk
    return chunk.stop, list(chunk.first)


IN_ORDER = (8, [6, 2, 7, 5, 4, 3, 1, 0])


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, IN_ORDER),
        ({"seconds": 30.0}, IN_ORDER),
        ({"seconds": 0}, IN_ORDER),
        ({"seconds": 0, "nodes": 2}, (2, [])),
        ({"block": 2}, (8, [6, 2, 4, 0])),
        ({"pieces": 2}, (16, [12, 13, 4, 5, 14, 15, 10, 11])),
        ({"workers": 1}, (8, [])),
        ({"workers": 8}, (8, [])),
        ({"spread": 0.01}, (8, [])),
        ({"seconds": 1e-4}, (8, [])),
        ({"together": 4}, (8, [])),
    ],
    ids=str,
)
def test_samples_are_put_in_order_only_where_that_can_pay(options, expected):
    assert first_chunk(LENGTHS, **options) == expected


def test_samples_of_one_size_keep_the_batchs_order_and_short_chunks():
    assert first_chunk([48, 64] * 4, seconds=30.0) == (2, [])


def test_each_worker_starts_with_the_largest_sample_that_is_left(fleet):
    def began(sequence):
        now = time.monotonic()
        time.sleep(len(sequence) / 1e4)
        return now

    task = fleet.task(began)
    for _ in range(2):
        times = task(sequences())
        assert times.index(min(times)) in ((2, 6) if fleet.workers else (0,))


def test_the_error_names_the_sample_that_the_loop_would(fleet):
    def fn(sequence):
        if len(sequence) == 40:
            time.sleep(0.4)
        if len(sequence) in (40, 300):
            raise ValueError(len(sequence))

    with pytest.raises(lossfleet.SampleError, match="ValueError: 40") as caught:
        fleet.map(fn, sequences())
    assert caught.value.index == 4


def test_the_error_names_an_earlier_sample_that_crashes_after_a_larger_one_has_failed(local):
    def fn(sequence):
        if len(sequence) == 300:
            raise ValueError
        if len(sequence) == 40:
            time.sleep(0.05)
            os._exit(3)

    with pytest.raises(lossfleet.WorkerCrashError) as caught:
        local.map(fn, sequences())
    assert caught.value.index == 4


def test_seeds_buffers_and_deterministic_sums_are_those_of_the_batchs_order(local, inline):
    def fn(sequence, model):
        time.sleep(len(sequence) / 1e4)
        return model(sequence[:, None] + torch.rand(())).sin().sum()

    def step(fleet):
        torch.manual_seed(1)
        model, batch = torch.nn.BatchNorm1d(1).double(), sequences() * 5
        with pytest.warns(UserWarning, match="running_mean"):
            loss = fleet.loss(fn)(batch, model=model)
        return loss, model.running_mean, torch.autograd.grad(loss, [model.weight, *batch[:8]])

    torch.use_deterministic_algorithms(True)
    try:
        torch.testing.assert_close(step(local), step(inline), rtol=0, atol=0)
    finally:
        torch.use_deterministic_algorithms(False)


def test_a_sample_that_timed_out_is_not_logged_as_retried(local, caplog):
    def cost(x):
        time.sleep(30 if x[0] > 5 else 0)
        return float(x.sum())

    x = torch.tensor([[0.0, 0.0], [9.0, 9.0]], dtype=torch.float64, requires_grad=True)
    options = {"grad": lossfleet.FiniteDifferences(), "timeout": 1, "on_error": "skip"}
    criterion = local.loss(cost, numpy=True, **options)
    with caplog.at_level(logging.WARNING), pytest.warns(UserWarning, match="skipped 1 of 2"):
        criterion(x)
    assert not [line for line in caplog.messages if "to 1" in line]
