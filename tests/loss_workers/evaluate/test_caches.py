"""Neither what fn has cached, nor what another call has done, changes a call's result."""

import collections

import pytest
import torch
from plain import assert_same, leaf
from torch import nn

from lossfleet import SampleError

GLOBAL_CACHE = None


class OnAttribute(nn.Module):
    def __init__(self):
        super().__init__()
        self.cache = None

    def forward(self, x, rate):
        if self.cache is None:
            self.cache = torch.as_tensor(rate).exp()
        return (x * self.cache).sum()


class InSlot:
    __slots__ = ("cache",)

    def __call__(self, x, rate):
        if not hasattr(self, "cache"):
            self.cache = torch.as_tensor(rate).exp()
        return (x * self.cache).sum()


class OnClass:
    cache = None

    def __call__(self, x, rate):
        if OnClass.cache is None:
            OnClass.cache = torch.as_tensor(rate).exp()
        return (x * self.cache).sum()


def in_container(container):
    def fn(x, rate):
        if not container:
            (getattr(container, "add", None) or container.append)(torch.as_tensor(rate).exp())
        return (x * next(iter(container))).sum()

    return fn


def in_cell():
    cache = None

    def fn(x, rate):
        nonlocal cache
        if cache is None:
            cache = torch.as_tensor(rate).exp()
        return (x * cache).sum()

    return fn


def in_global(x, rate):
    global GLOBAL_CACHE
    if GLOBAL_CACHE is None:
        GLOBAL_CACHE = torch.as_tensor(rate).exp()
    return (x * GLOBAL_CACHE).sum()


CACHING = {
    "attribute": OnAttribute,
    "slot": InSlot,
    "class": OnClass,
    "list": lambda: in_container([]),
    "deque": lambda: in_container(collections.deque()),
    "set": lambda: in_container(set()),
    "cell": in_cell,
    "global": lambda: in_global,
}


@pytest.mark.parametrize("kind", ["loss", "layer"])
@pytest.mark.parametrize("place", CACHING)
def test_a_cache_follows_keywords_and_shapes(fleet, place, kind):
    call, rate = getattr(fleet, kind)(CACHING[place]()), leaf(3)
    for length, given in [
        (2, rate),
        (4, rate),
        (4, rate),
        (2, rate),
        (2, 0.5),
        (2, 0.25),
        (2, rate),
    ]:
        x = leaf(6, length, 3)
        plain = (x * torch.as_tensor(given).exp()).sum((1, 2)).mean()
        assert_same(call(x, rate=given).mean(), plain, [x, rate])


def caches_on_a_parameter(x, model):
    if not hasattr(model.weight, "largest"):
        model.weight.largest = model.weight.max().item()
    return model(x).sum() * model.weight.largest


@pytest.mark.parametrize("vectorize", [False, True])
def test_a_cache_on_a_parameter_follows_the_weights(fleet, vectorize):
    criterion = fleet.loss(caches_on_a_parameter, vectorize=vectorize)
    for _ in range(4):
        model, x = nn.Linear(3, 1).double(), leaf(8, 3)
        plain = model(x).mean() * model.weight.max().item()
        assert_same(criterion(x, model=model), plain, [x, model.weight])


def test_a_cache_on_a_tensor_goes_when_a_sample_fails(inline):
    def fn(fails, weight):
        weight.runs = getattr(weight, "runs", 0) + 1
        if fails:
            raise ValueError
        return weight.runs

    task, weight = inline.task(fn), torch.ones(3)
    with pytest.raises(SampleError):
        task([True], weight=weight)
    assert task([False], weight=weight) == [1]


def test_a_cache_follows_the_settings(fleet):
    cache = {}
    task = fleet.task(lambda _: cache.setdefault("one", torch.ones(1)).element_size())
    assert task(range(4)) == [4] * 4
    torch.set_default_dtype(torch.float64)
    try:
        assert task(range(4)) == [8] * 4
    finally:
        torch.set_default_dtype(torch.float32)


def test_a_cache_lasts_while_nothing_changes(inline):
    seen = []
    task = inline.task(lambda _, scale: seen.append(scale) or len(seen))
    assert [task([0], scale=scale) for scale in (1, 1, 2)] == [[1], [2], [1]]


def test_a_failed_sample_leaves_nothing_for_the_next(fleet):
    def fn(x, fails, model, stack):
        model.eval()
        stack.append(1)
        torch.set_grad_enabled(False)
        if fails:
            raise ValueError
        torch.set_grad_enabled(True)
        stack.pop()
        return model.train()(x).sum() * (1 + len(stack))

    def guarded(x, fails, model, stack):
        assert model.training and torch.is_grad_enabled()
        return fn(x, fails, model, stack)

    model, x = nn.Linear(3, 1).double(), leaf(8, 3)
    with pytest.warns(UserWarning, match="skipped 4 of 8"):
        ours = fleet.loss(guarded, on_error="skip")(x, [True, False] * 4, model=model, stack=[])
    assert_same(ours, model(x[1::2]).mean(), [x, model.weight])


class Scaler(nn.Module):
    def __init__(self, scale):
        super().__init__()
        self.weight = nn.Parameter(leaf(3).detach())
        self.register_buffer("scale", torch.full((3,), scale).double())

    def forward(self, x, write=None):
        if write:
            getattr(self, write).detach().mul_(2)
        return x * self.weight / self.scale


@pytest.mark.filterwarnings("ignore:fn changed shared buffers")
@pytest.mark.parametrize("same_module", [False, True])
@pytest.mark.parametrize("write", ["scale", "weight"])
def test_a_later_calls_write_leaves_an_earlier_backward_alone(fleet, write, same_module):
    first, x = Scaler(2.0), leaf(4, 3)
    second = first if same_module else Scaler(5.0)
    layer = fleet.layer(lambda x, module, write: module(x, write))
    plain, ours = x * first.weight / 2, layer(x, module=first, write=None)
    if write == "weight":
        with pytest.raises(SampleError, match="changed a shared parameter"):
            layer(x, module=second, write=write)
    else:
        layer(x, module=second, write=write)
    assert_same(ours, plain, [x, first.weight])


@pytest.mark.filterwarnings("ignore:fn wrote into a value")
def test_another_functions_write_into_a_constant_leaves_a_backward_alone(fleet):
    values, x = torch.rand(3).double(), leaf(4, 3)
    table = fleet.share(values)
    ours = fleet.layer(lambda x, table: x * table)(x, table=table)
    fleet.map(lambda _, table: float(table.add_(1)[0]), range(8), table=table)
    assert_same(ours, x * values, [x])


class ReadsItsModule(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, holder):
        ctx.holder = holder
        return x * holder["factor"]

    @staticmethod
    def backward(ctx, upstream):
        return upstream * ctx.holder["factor"], None


def test_a_backward_finds_what_its_own_call_has_cached(fleet):
    holder, x = {}, leaf(4, 3)

    def fn(x, factor):
        holder.setdefault("factor", factor)
        return ReadsItsModule.apply(x, holder)

    layer = fleet.layer(fn)
    assert_same(layer(layer(x, factor=2), factor=3), 6 * x, [x])


def test_a_layer_that_caches_runs_each_sample_once(inline):
    runs, cache = inline.per_worker(list), {}

    def fn(x, weight, runs):
        runs.append(1)
        return x * cache.setdefault("weight", weight.exp())

    layer, x, weight = inline.layer(fn), leaf(4, 3), leaf(3)
    for _ in range(3):
        assert_same(layer(x, weight=weight, runs=runs), x * weight.exp(), [x, weight])
    assert inline.map(lambda _, runs: len(runs), [0], runs=runs) == [12]


@pytest.mark.parametrize("vectorize", [False, True])
def test_cache_made_from_an_object_that_the_samples_hold_too_keeps_its_gradient(fleet, vectorize):
    prior, cache = torch.distributions.Normal(torch.randn(3, requires_grad=True), 1.0), {}

    def fn(x, own):
        if not cache:
            cache["at one"] = prior.log_prob(torch.ones(3))
        return cache["at one"] @ own.log_prob(x)

    x = torch.randn(8, 3)
    got = fleet.loss(fn, vectorize=vectorize)(x, [prior] * 8)
    expected = torch.stack([fn(row, prior) for row in x]).mean()
    torch.testing.assert_close(*(torch.autograd.grad(each, prior.loc) for each in (got, expected)))
