"""audit=True warns once when a worker differs from the loop, and otherwise leaves no trace."""

import copy
import functools
import os
import pickle
import random
import warnings

import numpy as np
import pytest
import torch
from plain import leaf
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import lossfleet
from lossfleet.gpu_side.check import audit

pytestmark = pytest.mark.filterwarnings(
    "error:the fleet differs", "error:audit=True", "ignore:fn changed shared buffers"
)

TRAINER = os.getpid()


@pytest.fixture(autouse=True)
def uncounted():
    """The fleets are shared, and would count on from another test's calls of the same code."""
    audit._RECORDS.clear()


def on_a_worker():
    return os.getpid() != TRAINER


def warnings_of(run):
    with warnings.catch_warnings(record=True, action="always") as caught:
        run()
    return [str(each.message) for each in caught if "skipped" not in str(each.message)]


class Annealed:
    """Its pickle drops the weight, so workers go on with the first one."""

    weight = 1.0

    def __call__(self, x):
        return self.weight * x.square().sum()

    def __reduce__(self):
        return type(self), ()


def test_weight_that_stops_travelling_is_caught_at_the_next_audit_and_once(fleet):
    fn, heard = Annealed(), {}
    criterion = fleet.loss(fn, audit=True)
    for call in range(1, 18):
        fn.weight = 1.0 if call < 5 else 0.5
        heard[call] = warnings_of(lambda: criterion(leaf(4, 3)))
    assert [call for call, texts in heard.items() if texts] == [8]
    (text,) = heard[8]
    assert "differs from the plain loop in call 8 of Annealed, sample" in text
    assert "relative error of 5.0e-01" in text


def test_schedule_doubles_up_to_256_and_counts_on_for_a_loss_built_anew(local, tmp_path):
    def fn(x, call):
        if not on_a_worker():
            with open(tmp_path / "calls", "a") as file:
                print(call, file=file)
        return x.sum()

    for call in range(1, 770):
        local.loss(fn, audit=True)(torch.ones(1), call=call)
    expected = [2**power for power in range(10)] + [768]
    assert list(map(int, (tmp_path / "calls").read_text().split())) == expected


def doubling_on_workers(tensor):
    tensor = tensor.clone()
    tensor.register_hook(lambda gradient: gradient * (1 + on_a_worker()))
    return tensor


BUILDERS = {
    "mean": lambda fleet, fn: fleet.loss(fn, audit=True),
    "none": lambda fleet, fn: fleet.loss(fn, reduction="none", audit=True),
    "layer": lambda fleet, fn: fleet.layer(fn, audit=True),
}


@pytest.mark.parametrize("name", BUILDERS)
def test_gradients_that_differ_are_caught_shared_ones_included(local, name):
    shared = BUILDERS[name](local, lambda x, w: (x * doubling_on_workers(w)).sum())
    (text,) = warnings_of(lambda: shared(leaf(4, 3), w=leaf(3)))
    assert "gradient of a shared tensor of shape (3,)" in text
    own = BUILDERS[name](local, lambda x: doubling_on_workers(x).sum())
    (text,) = warnings_of(lambda: own([leaf(2), leaf(2)]))
    assert "gradient of the input of shape (2,)" in text


def test_written_gradients_that_differ_are_caught(local):
    for x in (
        local.loss(lambda x: (x.sum(), x * 0 + 1 + on_a_worker()), grad="returned", audit=True),
        local.layer(np.cumsum, grad=lambda g, _, x: g * on_a_worker(), numpy=True, audit=True),
    ):
        (text,) = warnings_of(functools.partial(x, leaf(4, 3)))
        assert "gradient of the input" in text


def noisy(x, model):
    hidden = checkpoint(model, x, use_reentrant=False)
    hidden.register_hook(lambda gradient: gradient + torch.rand_like(gradient))
    return hidden.sum() * np.random.rand() * random.random()


@pytest.mark.parametrize("name", BUILDERS)
def test_audited_run_is_quiet_and_the_same_bit_for_bit(fleet, name):
    def train(is_audited):
        torch.manual_seed(0), np.random.seed(0), random.seed(0)
        body = nn.Linear(3, 3)
        head = nn.Sequential(
            nn.BatchNorm1d(3), nn.Dropout(), nn.utils.spectral_norm(nn.Linear(3, 2))
        )
        model, hooks = nn.ModuleList([body, head]), []
        head[0].weight.register_hook(lambda _: hooks.append(1))
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        fn = lambda x, model: model(x).sum() * np.random.rand() * random.random()  # noqa: E731
        x = BUILDERS[name](fleet, fn) if is_audited else unaudited(BUILDERS[name](fleet, fn))
        for _ in range(4):
            with torch.autocast("cpu"):
                result = x(body(torch.randn(1, 5, 3)), model=head)
            result.sum().backward()
            optimizer.step()
        grads = [each.grad for each in model.parameters()]
        drawn = torch.rand(()), np.random.rand(), random.random()
        return model.state_dict(), grads, len(hooks), drawn

    assert_close(train(True), train(False), rtol=0, atol=0)


def unaudited(x):
    build = x.fleet.layer if x.options.kind == "layer" else x.fleet.loss
    return build(x.fn, **{**x.options.arguments, "audit": False})


@pytest.mark.parametrize("name", BUILDERS)
def test_random_backward_is_no_alarm(local, name):
    model = nn.Linear(3, 3).double()
    BUILDERS[name](local, noisy)(leaf(4, 3), model=model)
    frozen = copy.deepcopy(model).requires_grad_(False)
    BUILDERS[name](local, lambda x: noisy(x, frozen))(leaf(4, 3))
    assert model.weight.grad is None


@pytest.mark.parametrize("kind", ["loss", "layer"])
def test_samples_that_ran_together_are_no_alarm(local, kind):
    model = nn.Sequential(nn.Linear(3, 8), nn.Dropout(), nn.Linear(8, 1))
    x = getattr(local, kind)(lambda x: model(x).sum(), vectorize=True, audit=True)
    for _ in range(4):
        x(torch.randn(16, 3, requires_grad=True)).sum().backward()
    assert model[0].weight.grad.any()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_values_are_audited_without_gradients(local, mode):
    model = nn.Linear(3, 2)
    with mode():
        x = torch.randn(4, 3)
        local.layer(lambda x, model: model(x), audit=True)(x, model=model)
        differing = local.layer(lambda x: model(x) + on_a_worker(), audit=True)
        with pytest.warns(UserWarning, match="its value"):
            differing(x)


def test_call_inside_a_checkpoint_and_cached_parametrizations_still_train(local):
    model = nn.utils.parametrizations.weight_norm(nn.Linear(3, 3).double())
    layer, x = local.layer(lambda x: model(x).sin(), audit=True), leaf(4, 3)
    inputs = [x, *model.parameters()]
    expected = torch.autograd.grad((model(x).sin() + model(x)).sum(), inputs)
    with nn.utils.parametrize.cached():
        found = model(x) + checkpoint(layer, x, use_reentrant=False)
        assert_close(torch.autograd.grad(found.sum(), inputs), expected)


def test_sample_that_failed_is_never_run_here(local):
    def fn(x, fails):
        assert on_a_worker() or not fails, "the trainer ran a sample that had failed"
        if fails:
            raise ValueError
        return x.sum() + on_a_worker()

    criterion = local.loss(fn, on_error="skip", audit=True)
    (text,) = warnings_of(lambda: criterion(leaf(6, 2), [True] * 4 + [False, True]))
    assert "sample 4: its value" in text


def test_values_changed_after_submit_defer_the_audit(local):
    scale, x = [1.0], leaf(4, 3)
    criterion = local.loss(lambda x, w: scale[0] * (x * w).sum() + on_a_worker(), audit=True)
    w = leaf(3)
    for change in (lambda: scale.append(scale.pop() + 1), w.data.neg_):
        pending = criterion.submit(x, w=w)
        change()
        pending.result()
    (text,) = warnings_of(criterion.submit(x, w=w).result)
    assert "call 3" in text


def test_what_the_trainer_cannot_run_says_so_once(local):
    gain = local.per_worker(lambda: 2)
    by_name = functools.partial(local.loss("torch:sum", audit=True), leaf(2, 3))
    built = local.loss(lambda x, gain: gain * x.sum(), audit=True)
    for call, cause in ((by_name, "by name"), (lambda: built(leaf(2), gain=gain), "per_worker")):
        (text,) = warnings_of(lambda: [call() for _ in range(4)])  # noqa: B023
        assert "audit=True does nothing" in text and cause in text


def test_shared_constants_and_estimators_are_audited(local):
    table = local.share(np.arange(3.0))
    criterion = local.loss(
        lambda x, table: table @ x + on_a_worker(), grad=lossfleet.SPSA(), numpy=True, audit=True
    )
    (text,) = warnings_of(lambda: criterion(leaf(2, 3), table=table))
    assert "its value" in text


def test_error_in_the_trainer_warns_and_the_call_returns(local):
    criterion = local.loss(lambda x: x.sum() * (1 / on_a_worker()), audit=True)
    with pytest.warns(UserWarning, match="in the trainer it raised ZeroDivisionError"):
        assert criterion(torch.ones(2, 3)) == 3


def test_option_is_saved_with_a_model(local):
    model = local.attach(pickle.loads(pickle.dumps(local.layer("torch:cos", audit=True))))
    with pytest.warns(UserWarning, match="audit=True"):
        model(torch.ones(2))


def test_model_on_a_device_is_audited_and_stays_there(local, accelerator):
    device = accelerator.device
    model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Dropout()).to(device)
    criterion = local.loss(lambda x, gain: model(x).square().sum() * gain(), audit=True)
    x = torch.randn(4, 5, 3, device=device, requires_grad=True)
    with torch.autocast(device.type):
        criterion(x.half(), gain=lambda: 1).backward()
        with pytest.warns(UserWarning, match="call 2"):
            criterion.submit(x, gain=on_a_worker).result()
    assert x.grad.device == model[0].weight.grad.device == model[1].running_mean.device == device


def test_audit_uses_no_graph_that_a_failed_backward_has_left(inline):
    def refuse(_):
        raise ValueError("no backward")

    def fn(x):
        if x[0] < 0:
            x.register_hook(refuse)
        return x.square()

    torch.manual_seed(1)  # The second audit then picks a sample other than 0.
    layer = inline.layer(fn, stack=False, audit=True)
    # The failure leaves the other samples' graphs on the worker, for as long as its error lives.
    outputs = layer(torch.tensor([[-1.0]] + [[1.0]] * 14, requires_grad=True))
    with pytest.raises(lossfleet.SampleError, match="no backward") as caught:
        sum(outputs).backward()
    x = torch.full((15, 1), 3.0, requires_grad=True)
    sum(layer(x)).backward()
    assert_close(x.grad, 2 * x.detach())
    assert caught.value.index == 0
