"""Models that hold a loss or a layer are copied, converted, saved and loaded like any other.

saved/format_1.pt is `torch.save(model_of(fleet), path)` from release 0.1. Never write it again:
every release must load and run it. A new format gets a new file.
"""

import copy
import functools
import io
import pickle
from pathlib import Path

import cloudpickle
import pytest
import scripts
import torch
from torch import nn
from torch.testing import assert_close

import lossfleet
from lossfleet.gpu_side import calls

FORMAT_1 = Path(__file__).parents[1] / "saved" / "format_1.pt"


def model_of(fleet):
    model = nn.Sequential(
        fleet.layer(nn.Linear(3, 3), batch_dims=2, timeout=60),
        fleet.layer("numpy:sin", numpy=True, grad=lossfleet.FiniteDifferences(eps=1e-5)),
        fleet.loss(torch.norm, reduction="sum", on_error="skip"),
    )
    model.measure = fleet.task("builtins:len")
    return model.double()


def assert_runs_like_the_plain_loop(model):
    x, linear = torch.randn(4, 2, 3, dtype=torch.float64), model[0].fn
    found, expected = model(x), sum(each.norm() for each in linear(x).sin())
    assert_close(found, expected)
    assert_close(*(torch.autograd.grad(loss, linear.weight) for loss in (found, expected)))
    assert model.measure(x) == [2] * 4


def saved(value, **options):
    file = io.BytesIO()
    torch.save(value, file, **options)
    return io.BytesIO(file.getvalue())


def load(file):
    return torch.load(file, weights_only=False)


def test_deep_copy_shares_the_fleet_but_not_the_parameters(fleet):
    model = model_of(fleet)
    twin = copy.deepcopy(model)
    assert all(each.fleet is fleet for each in (*twin, twin.measure))
    nn.init.eye_(twin[0].fn.weight)
    assert not torch.equal(model[0].fn.weight, twin[0].fn.weight)
    assert_runs_like_the_plain_loop(twin)
    assert_runs_like_the_plain_loop(model)


def test_module_given_as_fn_is_a_submodule(local):
    inner = nn.Sequential(nn.Linear(3, 3), nn.Dropout())
    layer, x = local.layer(inner), torch.randn(4, 3, dtype=torch.float64)
    assert list(layer.state_dict()) == ["fn.0.weight", "fn.0.bias"]
    layer(x.float())
    layer.load_state_dict(local.layer(nn.Sequential(nn.Linear(3, 3))).state_dict())
    layer.to(torch.float64).eval()
    assert_close(layer(x), inner[0](x))


def test_state_dict_loads_as_weights_only(local):
    model = model_of(local)
    assert_close(torch.load(saved(model.state_dict()), weights_only=True), model.state_dict())
    assert not local.loss(torch.norm).state_dict()


class OwnMethod(nn.Module):
    def __init__(self, fleet):
        super().__init__()
        self.gain = nn.Parameter(torch.tensor(2.0))
        self.fleet, self.criterion = fleet, fleet.loss(self.of_one_sample)

    def of_one_sample(self, x):
        return self.gain * x.sum()


def test_copy_of_a_model_whose_method_is_fn_trains_its_own_parameters(fleet):
    model = OwnMethod(fleet)
    for twin in (copy.deepcopy(model), fleet.attach(load(saved(model)))):
        twin.criterion(torch.ones(2, 3)).backward()
        assert (twin.gain.grad, model.gain.grad, twin.fleet) == (3, None, fleet)


def test_what_is_saved_does_not_depend_on_the_fleet_or_on_past_calls(local, remote):
    first, second = model_of(local), model_of(remote)
    second.load_state_dict(first.state_dict())
    assert_runs_like_the_plain_loop(second)
    assert saved(first).getvalue() == saved(second).getvalue()


def test_saved_model_names_little_of_lossfleet(local):
    names = torch.serialization.get_unsafe_globals_in_checkpoint(saved(model_of(local)))
    assert {name for name in names if name.startswith("lossfleet")} == {
        "lossfleet.FiniteDifferences",
        "lossfleet.Fleet",
        "lossfleet.gpu_side.calls.Layer",
        "lossfleet.gpu_side.calls.Loss",
        "lossfleet.gpu_side.calls.Task",
    }


def test_loaded_model_says_how_to_give_it_a_fleet(local):
    model = load(saved(model_of(local)))
    with pytest.raises(lossfleet.FleetError, match=r"Fleet\(\)\.attach\(model\)"):
        model(torch.zeros(4, 2, 3))
    assert_runs_like_the_plain_loop(local.attach(model))


def test_attach_moves_a_model_between_running_fleets(local, remote):
    model = model_of(local)
    assert_runs_like_the_plain_loop(model)
    before = remote.stats()["calls"]
    assert_runs_like_the_plain_loop(remote.attach(model))
    assert remote.stats()["calls"] == before + 4


def test_loss_that_is_given_another_fleet_uses_no_plan_of_the_first():
    def fn(x, scale):
        return (x * scale).sum()

    x = torch.randn(4, 2)
    # Two new fleets give the same ids to different plans.
    with lossfleet.Fleet(0) as first, lossfleet.Fleet(0) as second:
        moved, other = first.loss(fn), second.loss(fn)
        moved(x, scale=1)
        other(x, scale=100)
        moved.fleet = second
        assert_close(moved(x, scale=1), torch.stack([fn(row, 1) for row in x]).mean())


def test_model_from_the_first_release_loads_and_runs(fleet):
    assert_runs_like_the_plain_loop(fleet.attach(load(FORMAT_1)))


def test_model_from_a_later_release_says_to_upgrade(local, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(calls, "_FORMAT", calls._FORMAT + 1)
        file = saved(model_of(local))
    with pytest.raises(ValueError, match="upgrade"):
        load(file)


def test_lambda_is_saved_by_cloudpickle(local):
    layer = load(saved(local.layer(lambda x: 2 * x), pickle_module=cloudpickle))
    assert local.attach(layer)(torch.ones(2)).tolist() == [2, 2]


def test_model_that_keeps_a_handle_is_copied_but_says_how_to_be_saved(local):
    layer = local.layer(functools.partial(torch.add, other=local.share(torch.ones(3))))
    assert_close(copy.deepcopy(layer)(torch.ones(2, 3)), torch.full((2, 3), 2.0))
    with pytest.raises(TypeError, match="Save the state_dict"):
        pickle.dumps(layer)


@pytest.mark.slow
def test_loaded_model_runs_in_a_new_process(remote, tmp_path):
    model, x = model_of(remote), torch.randn(4, 2, 3, dtype=torch.float64)
    torch.save((model, x), tmp_path / "model.pt")
    script = (
        "import torch; model, x = torch.load('model.pt', weights_only=False); import lossfleet; "
        "print(lossfleet.Fleet(1).attach(model)(x).item())"
    )
    printed = scripts.output(script, cwd=tmp_path)
    assert float(printed) == pytest.approx(model(x).item())
