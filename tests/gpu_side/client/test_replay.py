"""`SampleError.replay()` and `.error_type`."""

import gc
import os
import pickle
import tracemalloc

import numpy as np
import pytest
import torch
from plain import leaf

import lossfleet


def failure(call, *batch, **shared):
    with pytest.raises(lossfleet.SampleError) as caught:
        call(*batch, **shared)
    return caught.value.with_traceback(None)


def test_replay_has_the_inputs_weights_and_seed_as_submitted(fleet):
    def fn(x, item, model):
        if item["bad"]:
            raise KeyError(model(x).item() + item["t"].item(), torch.rand(()).item())
        return model(x).sum()

    x, model = torch.randn(5, 2), torch.nn.Linear(2, 1)
    items = [{"bad": n == 3, "t": torch.tensor(n)} for n in range(5)]
    expected = model(x[3]).item() + 3
    error = failure(fleet.loss(fn), x, items, model=model)
    x.zero_(), model.weight.data.zero_(), items.clear()
    fleet.map(torch.sum, torch.randn(5, 2000))
    state = torch.get_rng_state()
    for _ in range(2):
        with pytest.raises(KeyError) as caught:
            error.replay()
        assert caught.value.args[0] == expected and repr(caught.value.args[1]) in str(error)
        assert caught.traceback[-1].name == "fn" and caught.traceback[-1].locals["x"].shape == (2,)
    assert torch.equal(torch.get_rng_state(), state) and error.error_type == "KeyError"


def test_replay_works_with_handles_after_the_fleet_has_closed():
    def fn(n, table, made, weights):
        raise ValueError(table[n].item() + made["n"] + weights.sum().item())

    with lossfleet.Fleet(1) as fleet:
        handles = {
            "table": fleet.share(torch.arange(9000)),
            "made": fleet.per_worker(lambda: {"n": 1}),
        }
        error = failure(fleet.task(fn), [7], weights=torch.ones(9000), **handles)
    del fleet, handles
    gc.collect()
    with pytest.raises(ValueError, match="9008"):
        error.replay()


def test_backward_and_estimates_are_replayed(fleet):
    x = torch.tensor([1.0, 0.0], requires_grad=True)
    layer = fleet.layer(torch.sqrt, check_finite=True)
    estimated = fleet.loss(torch.sqrt, grad=lossfleet.SPSA(0.1), check_finite=True)
    for error in (failure(layer(x).sum().backward), failure(estimated, x)):
        assert (error.index, error.error_type) == (1, "FloatingPointError")
        with pytest.raises(FloatingPointError, match="gradient"):
            error.replay()


def test_errors_of_skipped_samples_are_replayed_and_pickled(fleet):
    task = fleet.task(np.linalg.inv, on_error="skip")
    with pytest.warns(UserWarning, match="skipped"):
        _, skipped = task([np.eye(2), np.zeros((2, 2))])
    for error in (skipped, failure(task, [np.zeros((2, 2))])):
        with pytest.raises(np.linalg.LinAlgError):
            error.replay()
        loaded = pickle.loads(pickle.dumps(error))
        assert (str(loaded), loaded.index) == (str(error), error.index)
        assert loaded.error_type == "numpy.linalg.LinAlgError"
        with pytest.raises(lossfleet.FleetError, match="is a copy"):
            loaded.replay()


def test_sample_that_passes_here_says_so(local):
    error = failure(local.task(lambda pid: 1 / (os.getpid() == pid)), [os.getpid()])
    with pytest.warns(UserWarning, match="did not fail this time"):
        error.replay()


def test_broken_rule_has_no_error_type(inline):
    assert failure(inline.loss(lambda x: x), leaf(2, 2)).error_type is None


def test_error_holds_its_sample_and_not_the_batch(remote):
    task, batch = remote.task(lambda x: 1 / 0), np.zeros((64, 1 << 16), np.uint8)
    failure(task, batch[:2])
    tracemalloc.start()
    try:
        error = failure(task, batch)
        remote.map(abs, [1] * 4)
        gc.collect()
        held = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert error.index == 0 and held < batch.nbytes / 4
