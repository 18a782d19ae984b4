"""Whatever a call reuses from earlier ones, be it code, costs or memory, must change no result."""

import functools
import multiprocessing
import random
import sys
import types

import numpy as np
import pytest
import torch
from mishaps import once, segfault, sigkill
from torch.testing import assert_close

import lossfleet
from lossfleet.gpu_side.client.history import History

assert_equal = functools.partial(assert_close, rtol=0, atol=0)
COUNT, VICTIM = 48, 29
SCALE = 1.0


def run(criterion, x, *others, **shared):
    torch.manual_seed(0)
    x = x.clone().requires_grad_()
    values = criterion(x, *others, **shared)
    values.sum().backward()
    return values.detach(), x.grad


def warmed(fleet, fn, *batch, **options):
    """A loss whose samples are known to be cheap, so that they run in groups."""
    criterion = fleet.loss(fn, reduction="none", **options)
    for _ in range(3):
        run(criterion, *batch)
    return criterion


def one_by_one(fleet, fn, **options):
    """With no cost known, each sample is a group of its own."""
    criterion = fleet.loss(fn, reduction="none", timeout=60, **options)
    criterion.history = History()
    return criterion


def hooked(x, hook):
    y = x * 2
    y.register_hook(hook)
    return y.square().sum()


def in_numba():
    import numba

    return numba.njit(lambda: np.random.random())


class ScalesItsCotangent(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, cotangent):
        return cotangent.mul_(3)


LOSSES = {
    "smooth": lambda x, y: (x - y).tanh().square().sum(),
    "random": lambda x, y: (x * torch.rand(5) * np.random.rand() * random.random()).sum(),
    "writes": lambda x, y: x.mul_(y.add_(1)).sum(),
    "some are numbers": lambda x, y: x.sum() if y[0] > 0 else 2.5,
    "some are detached": lambda x, y: (x if y[0] > 0 else y).square().sum(),
    "shapes and dtypes": lambda x, y: x.sum().half() if y[0] > 0 else x[:1].double(),
    "sparse": lambda x, y: x.gather(0, torch.tensor([1, 1]), sparse_grad=True).sum(),
    "inner gradient": lambda x, y: torch.autograd.grad(x.pow(3).sum(), x, create_graph=True)[0][0],
    "writes its cotangent": lambda x, y: ScalesItsCotangent.apply(x.sum()),
    "torch in backward": lambda x, y: hooked(x, lambda grad: grad * torch.rand(())),
    "numpy in backward": lambda x, y: hooked(x, lambda grad: grad * np.random.rand()),
    "random in backward": lambda x, y: hooked(x, lambda grad: grad * random.random()),
}


@pytest.mark.parametrize("name", LOSSES)
def test_samples_in_groups_give_what_each_gives_alone(fleet, name):
    fn, batch = LOSSES[name], torch.randn(2, COUNT, 5)
    assert_equal(run(warmed(fleet, fn, *batch), *batch), run(one_by_one(fleet, fn), *batch))


@pytest.mark.slow
def test_numba_draws_in_backward_keep_to_their_sample(local):
    draw, x = in_numba(), torch.randn(COUNT, 5)

    def fn(x):
        return hooked(x, lambda grad: grad * draw())

    assert_equal(run(warmed(local, fn, x), x), run(one_by_one(local, fn), x))


RETURNS = {
    "usual": lambda x: (float(x.sum()), np.cos(x)),
    "numpy scalar, wider gradient": lambda x: (x.sum(), np.cos(x).astype(np.float64)),
    "lists": lambda x: [int(x[0]), x.tolist()],
    "mixed": lambda x: (1.0, x if x[0] > 0 else torch.tensor(-x)),
    "writes": lambda x: (1.0, np.negative(x, out=x)),
}


@pytest.mark.parametrize("name", RETURNS)
def test_returned_gradients_in_groups_are_those_of_each_alone(fleet, name):
    fn, x, options = RETURNS[name], torch.randn(COUNT, 5), {"grad": "returned", "numpy": True}
    assert_equal(run(warmed(fleet, fn, x, **options), x), run(one_by_one(fleet, fn, **options), x))


def marked_batch():
    x = torch.rand(COUNT, 5)
    x[VICTIM] = -1
    return x


def in_backward(action):
    return lambda x: hooked(x, lambda grad: action() if x[0] < 0 else None)


def test_error_in_a_groups_backward_names_its_sample(fleet):
    criterion = warmed(fleet, in_backward(lambda: 1 / 0), torch.rand(COUNT, 5))
    with pytest.raises(lossfleet.SampleError, match="ZeroDivisionError") as caught:
        run(criterion, marked_batch())
    assert caught.value.index == VICTIM


@pytest.mark.parametrize("kind", ["local", "remote"])
def test_crash_in_a_groups_backward_names_its_sample(request, kind):
    criterion = warmed(request.getfixturevalue(kind), in_backward(segfault), torch.rand(COUNT, 5))
    with pytest.raises(lossfleet.WorkerCrashError, match="SIGSEGV") as caught:
        run(criterion, marked_batch())
    assert caught.value.index == VICTIM


def test_each_samples_backward_follows_its_own_forward(fleet, tmp_path):
    scratch, log = functools.cache(lambda: torch.empty(5)), str(tmp_path / "log")

    def fn(x):
        with open(log, "a") as file:
            file.write(".")
        return (x * scratch().copy_(x.detach())).sum()

    x = torch.randn(COUNT, 5)
    criterion = fleet.loss(fn, reduction="none")
    for _ in range(12):
        assert_equal(run(criterion, x)[1], x)
    assert (tmp_path / "log").stat().st_size == 12 * COUNT


def test_death_in_a_groups_backward_leaves_gradients_unchanged(local, tmp_path):
    fn, x = in_backward(once(tmp_path / "died", sigkill)), marked_batch()
    assert_equal(run(warmed(local, fn, torch.rand(COUNT, 5)), x)[1], 8 * x)
    assert (tmp_path / "died").exists()


def scaled(x, power=1, *, shift=0.0):
    return (SCALE * x**power + shift + helper(x)).sum()


def helper(x):
    return x


def in_a_loop(fn):
    return lambda x, **shared: torch.stack([fn(row, **shared) for row in x])


CHANGES = {
    "global": lambda patch: patch.setitem(globals(), "SCALE", 3.0),
    "mutable global": lambda patch: patch.setitem(globals(), "SCALE", torch.tensor(2.0)),
    "helper": lambda patch: patch.setitem(globals(), "helper", abs),
    "helper's code": lambda patch: patch.setattr(helper, "__code__", (lambda x: -x).__code__),
    "default": lambda patch: patch.setattr(scaled, "__defaults__", (2,)),
    "keyword default": lambda patch: patch.setitem(scaled.__kwdefaults__, "shift", 1.0),
}


@pytest.mark.parametrize("name", CHANGES)
def test_repeated_call_sees_changed_code(fleet, monkeypatch, name):
    x = torch.randn(4, 3)
    criterion = warmed(fleet, scaled, x)
    CHANGES[name](monkeypatch)
    assert_equal(run(criterion, x), run(in_a_loop(scaled), x))


def test_repeated_call_sees_cells_modules_and_containers_change(fleet, monkeypatch):
    settings = types.ModuleType("own_settings")
    settings.rate, weight, table, x = 1.0, 1.0, ([1.0],), torch.randn(4, 3)
    monkeypatch.setitem(sys.modules, "own_settings", settings)
    losses = [
        lambda x: x.sum() * weight,
        lambda x: x.sum() * settings.rate,
        lambda x: x.sum() * table[0][0],
    ]
    criteria = [warmed(fleet, fn, x) for fn in losses]
    weight, settings.rate, table[0][0] = 2.0, 3.0, 4.0
    for criterion, fn in zip(criteria, losses, strict=True):
        assert_equal(run(criterion, x), run(in_a_loop(fn), x))


def test_deleted_global_is_gone_on_the_workers_too(fleet, monkeypatch):
    x = torch.randn(8, 3)
    with monkeypatch.context() as patch:
        patch.setitem(globals(), "abs", torch.sin)
        criterion = warmed(fleet, lambda x: abs(x).sum(), x)
    assert_equal(run(criterion, x), run(in_a_loop(criterion.fn), x))


@pytest.mark.slow
def test_repeated_call_of_an_installed_numba_closure_keeps_its_array(local):
    import numba

    installed = {"__name__": "numpy"}
    exec("def make(weights): return lambda x: x[0] * weights[0]", installed)
    task = local.task(numba.njit(installed["make"](np.array([3.0]))), numpy=True)
    assert [task(torch.ones(2, 1)) for _ in range(4)] == [[3, 3]] * 4


def test_repeated_call_tells_equal_keywords_apart(fleet):
    task = fleet.task(lambda x, value: repr(value))
    for value in (1, 1, True, 1.0, 0.0, 0.0, -0.0, "1"):
        assert task(torch.zeros(1), value=value) == [repr(value)]


def test_repeated_call_follows_shape_dtype_and_grad_mode(fleet):
    criterion = warmed(fleet, scaled, torch.randn(4, 3))
    for x in (torch.randn(5, 3), torch.randn(4, 3).double(), torch.randn(3, 4).T):
        assert_equal(run(criterion, x), run(in_a_loop(scaled), x))
        assert not criterion(x).requires_grad
        with torch.no_grad():
            assert not criterion(x.requires_grad_()).requires_grad
        x.requires_grad_(False)


def test_repeated_layer_keeps_each_calls_own_graphs(fleet):
    layer, xs = fleet.layer(torch.sin), [torch.randn(4, 3, requires_grad=True) for _ in range(3)]
    sum(layer(x).sum() for x in xs).backward()
    assert_equal([x.grad for x in xs], [x.detach().cos() for x in xs])


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("retain", [False, True])
def test_large_gradient_is_scaled_once_and_never_overwritten(local, reduction, retain):
    criterion = local.loss(lambda x: x.square().sum(), reduction=reduction)
    upstream, held = torch.arange(8.0) if reduction == "none" else torch.tensor(4.0), []
    factor = upstream.reshape(-1, 1) / (8 if reduction == "mean" else 1)
    for _ in range(3):
        x = torch.randn(8, 300_000, requires_grad=True)
        loss = criterion(x)
        for again in [True] * retain + [False]:
            held.append((torch.autograd.grad(loss, x, upstream, again)[0], 2 * x.detach() * factor))
    for found, expected in held:
        assert_equal(found, expected)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_forked_child_has_its_own_copy_of_a_large_gradient(local):
    x = torch.rand(8, 300_000)
    gradient = run(warmed(local, lambda x: x.square().sum(), x), x)[1]
    child = multiprocessing.get_context("fork").Process(target=gradient.numpy().fill, args=[0])
    child.start()
    child.join()
    assert child.exitcode == 0
    assert_equal(gradient, 2 * x)


def test_large_gradients_memory_is_used_again_only_after_its_last_view_has_died(local):
    criterion, x = local.loss(lambda x: x.square().sum()), torch.rand(8, 700_000)
    first = run(criterion, x)[1]
    address, corner = first.data_ptr(), first[1:].numpy()[0, :5]
    del first
    second = run(criterion, -x)[1]
    assert_equal(torch.from_numpy(corner), x[1, :5] / 4)
    del corner
    third = run(criterion, 2 * x[:7])[1]
    assert third.data_ptr() == address
    assert_close([second, third], [-x / 4, 4 * x[:7] / 7])


def test_large_gradient_of_a_layer_and_of_skipped_samples(local):
    x = torch.rand(8, 300_000)
    assert_equal(run(local.layer(torch.square), x)[1], 2 * x)
    x[5] = -1
    criterion = local.loss(lambda x: x.sum() if x[0] >= 0 else 1 / 0, on_error="skip")
    with pytest.warns(UserWarning, match="skipped 1 of 8"):
        assert_close(run(criterion, x)[1], (x >= 0) / 7)


def test_a_stateful_adjoint_gets_its_own_forward_in_every_call(fleet):
    class Solver(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            Solver.last = x.clone()
            return x.exp().sum()

        @staticmethod
        def backward(ctx, weight):
            return weight * Solver.last.exp()

    criterion, x = fleet.loss(Solver.apply, reduction="none"), torch.randn(COUNT, 5)
    for _ in range(6):
        assert_equal(run(criterion, x)[1], x.exp())


def test_an_object_that_derives_from_its_modules_weights_follows_them(fleet):
    class Cached(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = torch.nn.Linear(3, 1)

        def __setstate__(self, state):
            super().__setstate__(state)
            self.norm = float(self.inner.weight.detach().norm())

    model, task = Cached(), fleet.task(lambda _, model: model.norm)
    for _ in range(3):
        model.inner.weight.data *= 2
        assert task([0], model=model) == [float(model.inner.weight.detach().norm())]
