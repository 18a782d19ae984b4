import random
from random import gauss

import numba
import numpy as np
import pytest
import torch
from numpy.random import rand
from plain import leaf

import lossfleet


def draws(_):
    return torch.rand(()).item(), np.random.rand(), random.random(), rand(), gauss(0, 1)


@numba.njit
def compiled_draws():
    return np.random.rand(), random.random()


def seeded(run):
    torch.manual_seed(7)
    return run()


def test_results_are_identical_on_any_fleet(local, remote, inline):
    runs = [
        seeded(lambda fleet=fleet: fleet.map(draws, range(9))) for fleet in (local, remote, inline)
    ]
    assert runs[0] == runs[1] == runs[2]


def test_every_sample_call_and_generator_draws_differently(fleet):
    found = np.array([fleet.map(draws, range(50)) for _ in range(2)])
    assert len(np.unique(found.round(6))) > 0.99 * found.size
    assert abs(found[..., :4].mean() - 0.5) < 0.05


@pytest.mark.slow
def test_numba_is_seeded_too(local, inline):
    runs = [
        seeded(lambda fleet=fleet: fleet.map(lambda _: compiled_draws(), range(6)))
        for fleet in (local, local, inline)
    ]
    assert runs[0] == runs[1] == runs[2]
    assert len(np.unique(runs[0])) == 12


def test_a_call_draws_one_seed_and_leaves_the_other_generators_alone(fleet):
    expected = seeded(lambda: (torch.empty((), dtype=torch.int64).random_(), torch.rand(3))[1])
    states = random.getstate(), np.random.get_state()[1].tolist()
    assert torch.equal(seeded(lambda: (fleet.map(draws, range(5)), torch.rand(3))[1]), expected)
    assert states == (random.getstate(), np.random.get_state()[1].tolist())


def test_a_factory_does_not_draw_from_the_last_samples_seed(fleet):
    def built():
        fleet.map(draws, range(8))
        return set(fleet.map(lambda _, own: own, range(8), own=fleet.per_worker(lambda: draws(0))))

    runs = [seeded(built) for _ in range(8)]
    assert len(set().union(*runs)) == sum(map(len, runs))


@pytest.mark.parametrize("make", [np.random.default_rng, random.Random, torch.Generator])
def test_a_captured_generator_warns(local, make):
    generator = make()
    with pytest.warns(UserWarning, match="random generator.*its numbers repeat"):
        local.task(lambda _: type(generator).__name__)([0])


@pytest.fixture
def deterministic():
    torch._C._set_deterministic_algorithms(True)
    yield
    torch._C._set_deterministic_algorithms(False)


@pytest.mark.parametrize("kind", ["loss", "layer"])
def test_deterministic_sums_agree_bit_for_bit(local, remote, inline, deterministic, kind):
    x, weight = leaf(75, 20, dtype=torch.float32), leaf(20, 20, dtype=torch.float32)

    def gradient(fleet):
        call = getattr(fleet, kind)(lambda row: (weight @ (row * torch.rand(20))).sin().sum())
        return [seeded(lambda: torch.autograd.grad(call(x).sum(), weight)[0]) for _ in range(3)]

    first, *others = gradient(inline) + gradient(local) + gradient(remote)
    assert all(torch.equal(first, other) for other in others)


def test_inline_errors_lead_to_the_original_exception():
    with lossfleet.Fleet(0) as fleet, pytest.raises(lossfleet.SampleError) as caught:
        fleet.map(lambda n: 1 / n, [1, 0])
    assert isinstance(caught.value.__cause__, ZeroDivisionError)
