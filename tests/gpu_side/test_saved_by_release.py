"""A model that release 0.2 saved loads, and each of its options still does what it did.

saved/release_0_2.pt is `torch.save(every_option.model_of(fleet), path)` from that release. Never
write it again.
"""

from pathlib import Path

import every_option
import pytest
import torch
from plain import assert_same, leaf, loop
from torch.testing import assert_close

from lossfleet import SampleError

SAVED = Path(__file__).parents[1] / "saved" / "release_0_2.pt"


@pytest.fixture
def model(fleet):
    return fleet.attach(torch.load(SAVED, weights_only=False))


def test_its_options_are_those_of_a_model_built_today(model, fleet):
    def options(model):
        return [call.options for call in (*model.values(), model.inverse)]

    assert options(model) == options(every_option.model_of(fleet))


def test_vectorized_calls_give_the_loops_results_and_aux(model):
    x = leaf(4, 2, 3)
    output, aux = model.wave(x)
    assert_same(output, x.cumsum(2).sin(), [x])
    assert_close(aux["peak"].flatten(), x.amax(2).flatten())
    assert_same(model.energy(x), loop(every_option.energy, x).mean(), [x])


def test_written_gradients_reach_their_arguments(model):
    x, y = leaf(4, 3), leaf(4, 3)
    assert_same(model.product(x, y), list(x * y), [x, y])
    assert_same(model.distance(x.detach(), y), (x.detach() - y).square().sum(), [y])


@pytest.mark.parametrize(("name", "eps"), [("spsa", 0.5), ("differences", 0.25)])
def test_estimators_keep_their_steps(model, name, eps):
    x = leaf(4, 1)
    model[name](x).backward()
    assert_close(x.grad, ((x + eps) ** 3 - (x - eps) ** 3) / (2 * eps))


def test_a_value_that_is_not_finite_fails_its_sample(model):
    x = torch.tensor([[4.0], [-1.0], [9.0]])
    with pytest.raises(SampleError, match="sample 1"):
        model.log(x)
    with pytest.warns(UserWarning, match="skipped 1 of 3"):
        values, sizes = model.root(x)
    assert_close(values, x.sqrt().flatten(), equal_nan=True)
    assert_close(sizes, torch.tensor([1, torch.nan, 1]), equal_nan=True, check_dtype=False)


def test_the_task_gets_arrays_and_skips_a_failure(model):
    with pytest.warns(UserWarning, match="skipped 1 of 2"):
        first, second = model.inverse(torch.tensor([[2.0], [0.0]]))
    assert (first, second.error_type) == (("ndarray", 0.5), "ZeroDivisionError")
