"""`vectorize=True` gives the plain loop's answer through real fleets, whatever fn does."""

import os
import pickle
import random
import signal
import time
import warnings
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from groups import gradients
from programs import compiled, program
from torch import nn
from torch._C._functorch import get_unwrapped, is_batchedtensor
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import lossfleet

pytestmark = pytest.mark.filterwarnings("error:.*one at a time")


def inputs(*shape):
    return torch.randn(*shape, dtype=torch.double, requires_grad=True)


def group_size(x):
    return len(get_unwrapped(x)) if is_batchedtensor(x) else 1


def recurrence(x, weight=None):
    states = torch.zeros(len(x) + 1, 3, dtype=x.dtype)
    for t, step in enumerate(x):
        before = states[t].clone()
        states[t + 1] = torch.tanh(step + (before if weight is None else weight @ before))
    return states


def energy(x, weight=None):
    return recurrence(x, weight).square().sum()


def assert_like_loop(got, fn, batch, leaves, **shared):
    expected = [fn(*sample, **shared) for sample in zip(*batch, strict=True)]
    expected = expected if isinstance(got, list) else torch.stack(expected)
    assert_close(got, expected)
    assert_close(gradients(got, leaves), gradients(expected, leaves))


def test_a_worker_runs_its_whole_share_at_once_from_the_first_call(fleet):
    fleet.map(abs, [0])
    layer = fleet.layer(lambda x: (x, group_size(x)), vectorize=True, has_aux=True)
    workers = max(1, fleet.workers)
    assert layer(torch.zeros(20))[1].tolist() == [20 // workers] * 20
    assert layer(torch.zeros(600))[1].tolist() == [600 // workers] * 600


def test_groups_grow_within_a_long_first_call(fleet):
    criterion = fleet.loss(
        lambda x: (-x, group_size(x)), reduction="none", vectorize=True, has_aux=True
    )
    x = torch.randn(6000)
    losses, sizes = criterion(x)
    assert_close(losses, -x)
    assert sizes[0] <= 32 and sizes.median() > 1000


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_a_loss_and_its_shared_gradients_match_the_loop(fleet, reduction):
    criterion = fleet.loss(energy, reduction=reduction, vectorize=True)
    reduce = {"mean": torch.mean, "sum": torch.sum, "none": torch.clone}[reduction]
    for count in 9, 70, 1:
        x, weight = inputs(count, 4, 3), inputs(3, 3)
        got = criterion(x, weight=weight * 2)
        expected = reduce(torch.stack([energy(each, weight * 2) for each in x]))
        assert_close(got, expected)
        assert_close(gradients(got, [x, weight]), gradients(expected, [x, weight]))


def test_a_model_trains_as_in_the_loop_and_its_unused_parameters_get_no_gradient(fleet):
    def fn(tokens, label, model):
        scores = model["head"](model["table"](tokens).mean(0))
        return nn.functional.cross_entropy(scores, label)

    def train(criterion):
        torch.manual_seed(0)
        parts = {"table": nn.Embedding(9, 4, sparse=True), "head": nn.Linear(4, 3)}
        model = nn.ModuleDict({**parts, "unused": nn.Linear(1, 1)})
        optimizer = torch.optim.SGD(model.parameters(), 0.5)
        tokens, labels = torch.randint(9, (12, 5)), torch.randint(3, (12,))
        for _ in range(3):
            optimizer.zero_grad()
            criterion(tokens, labels, model=model).backward()
            optimizer.step()
        assert model["unused"].weight.grad is None
        return model.state_dict()

    def loop(*batch, model):
        return torch.stack([fn(*sample, model) for sample in zip(*batch, strict=True)]).mean()

    assert_close(train(fleet.loss(fn, vectorize=True)), train(loop))


@dataclass
class Track:
    points: torch.Tensor
    scale: float


def test_ragged_samples_are_grouped_by_shape_value_and_requires_grad(fleet):
    def fn(track, offset):
        return energy(track.points) * track.scale + float(offset)

    points = [inputs(2 + at % 2, 3).requires_grad_(at % 16 < 12) for at in range(48)]
    tracks = [Track(each, 1.0 + at // 12) for at, each in enumerate(points)]
    offsets = np.arange(48) // 16
    got = fleet.loss(fn, reduction="none", vectorize=True)(tracks, offsets)
    assert_like_loop(got, fn, (tracks, offsets), points)


def test_a_ragged_layer_gives_no_gradient_to_samples_that_were_not_used(fleet):
    xs, weight = [inputs(2 + at % 2, 3) for at in range(16)], inputs(3, 3)
    xs[3].data[0] = torch.nan
    outputs = fleet.layer(recurrence, stack=False, vectorize=True)(xs, weight=weight)
    sum(each.sum() for each in outputs[4:]).backward()
    assert [x.grad is None for x in xs] == [True] * 4 + [False] * 12
    expected = sum(recurrence(x, weight).sum() for x in xs[4:])
    leaves = [weight, *xs[4:]]
    assert_close([each.grad for each in leaves], list(torch.autograd.grad(expected, leaves)))


def test_a_layer_keeps_its_groups_graph_and_may_return_constants(fleet, tmp_path):
    def fn(x):
        with open(tmp_path / "runs", "a") as file:
            file.write("x")
        return {"states": recurrence(x), "best": x.argmax(), "steps": len(x), "one": torch.ones(2)}

    layer = fleet.layer(fn, vectorize=True)
    for _ in range(2):
        (tmp_path / "runs").write_text("")
        x = inputs(10, 4, 3)
        got = layer(x)
        assert_like_loop(got["states"], recurrence, [x], [x])
        assert_close(got["best"], x.flatten(1).argmax(1))
        assert got["steps"].tolist() == [4] * 10
        assert_close(got["one"], torch.ones(10, 2))
    assert len((tmp_path / "runs").read_text()) <= 2


@pytest.mark.parametrize(("kind", "fn"), [("loss", energy), ("layer", recurrence)])
def test_second_derivatives_match_finite_differences(fleet, kind, fn):
    call = getattr(fleet, kind)(fn, vectorize=True)
    arguments = inputs(4, 2, 3), inputs(3, 3)
    assert torch.autograd.gradgradcheck(lambda x, w: call(x, weight=w), arguments, fast_mode=True)


def test_samples_that_agree_on_a_branch_run_together(fleet):
    def fn(x, length):
        return energy(x[:length]) if x[0, 0] > 0 else x.sum()

    x, lengths = inputs(40, 4, 3), torch.randint(2, 4, (40,))
    got = fleet.layer(fn, vectorize=True)(x, lengths)
    assert_like_loop(got, fn, (x, lengths), [x])


def test_a_plain_number_is_the_loss_of_every_sample_in_its_group(fleet):
    criterion = fleet.loss(lambda x: 2.0 + bool(x > 4), reduction="none", vectorize=True)
    assert criterion(torch.arange(16)).tolist() == [2.0] * 5 + [3.0] * 11


def draws_from_numpy(x):
    return x.sum() * np.random.rand()


def calls_a_solver(x):
    return x.sum() * float(np.linalg.norm(x.detach().numpy()))


def iterates_until_it_converges(x):
    return x.sum() * sum(range(int(1000 * x.abs().sum())))


@pytest.mark.parametrize("fn", [draws_from_numpy, calls_a_solver, iterates_until_it_converges])
def test_one_warning_names_the_line_that_keeps_samples_apart(fleet, fn):
    x, results = inputs(8, 3), []
    with pytest.warns(UserWarning, match="one at a time") as caught:
        for criterion in fleet.loss(fn), *[fleet.loss(fn, vectorize=True)] * 3:
            torch.manual_seed(1)
            loss = criterion(x)
            results.append((loss, *torch.autograd.grad(loss, x)))
    assert_close(results[1:], results[:1] * 3)
    assert len(caught) == 1
    assert f"{__file__}:{fn.__code__.co_firstlineno + 1}:" in str(caught[0].message)


@pytest.mark.filterwarnings("error")
def test_the_trainers_checkpointing_does_not_keep_samples_apart(fleet):
    x, layer = inputs(8, 3), fleet.layer(torch.sin, vectorize=True)
    with torch.autograd.graph.save_on_cpu():
        got = checkpoint(lambda x: layer(x).exp(), x, use_reentrant=False)
    assert_close(torch.autograd.grad(got.sum(), x)[0], x.sin().exp() * x.cos())


def test_later_calls_stop_trying_even_if_the_loss_is_built_anew(local, tmp_path):
    def fn(x):
        with open(tmp_path / "runs", "a") as file:
            file.write("x")
        return torch.as_tensor(x.numpy().sum())

    for _ in range(4):
        (tmp_path / "runs").write_text("")
        with pytest.warns(UserWarning, match="one at a time"):
            local.loss(fn, vectorize=True)(torch.ones(8, 2))
    assert len((tmp_path / "runs").read_text()) == 8


def test_another_module_of_the_same_class_is_tried_afresh(local):
    x = torch.randn(8, 5, 2)
    with pytest.warns(UserWarning) as caught:
        got = local.layer(nn.Sequential(nn.BatchNorm1d(2)), vectorize=True)(x)
    assert any("one at a time" in str(each.message) for each in caught)
    assert_close(got, torch.stack([nn.BatchNorm1d(2)(each) for each in x]))
    assert_close(local.layer(nn.Sequential(nn.Tanh()), vectorize=True)(x), x.tanh())


def test_each_sample_gets_the_draws_that_it_would_get_alone(fleet):
    def fn(x):
        return nn.functional.dropout(x) + torch.randn(3)

    x, results = inputs(8, 3), []
    for vectorize in False, True:
        torch.manual_seed(1)
        got = fleet.layer(fn, vectorize=vectorize)(x)
        results.append((got, gradients(got, [x])))
    assert_close(*results)


@pytest.mark.parametrize("where", ["value", "gradient"])
def test_a_counter_is_caught_by_the_comparison(fleet, where):
    calls = []

    def fn(x):
        calls.append(None)
        scaled = x * len(calls)
        return (scaled if where == "value" else scaled + (x - scaled).detach()).sum()

    x = torch.ones(8, 1, requires_grad=True)
    with pytest.warns(UserWarning, match="one at a time.*counter"):
        fleet.loss(fn, vectorize=True)(x).backward()
    assert len(x.grad.unique()) >= 4


def test_a_write_that_no_mode_sees_is_undone(local):
    def fn(x, counter):
        with torch._C.DisableTorchFunction():
            counter.add_(1)
        return x.sum() * counter

    with pytest.warns(UserWarning) as caught:
        got = local.loss(fn, vectorize=True)(torch.ones(8, 1), counter=torch.zeros(()))
    assert got == 1
    assert any("one at a time" in str(each.message) for each in caught)


def test_a_term_that_is_left_on_a_module_still_warns(local):
    class Penalized(nn.Linear):
        def forward(self, x):
            self.penalty = self.weight.square().sum()
            return super().forward(x)

    with pytest.warns(UserWarning, match="left a tensor on Penalized.penalty"):
        local.layer(Penalized(2, 2), vectorize=True)(torch.ones(8, 2))


class ClipsItsGradient(torch.autograd.Function):
    generate_vmap_rule = True
    setup_context = staticmethod(lambda *_: None)
    forward = staticmethod(lambda x: x.clone())
    backward = staticmethod(lambda _, gradient: gradient.clamp(-1, 1))


def test_a_backward_that_is_not_linear_sees_one_sample_at_a_time(local):
    weight = torch.ones(3, requires_grad=True)
    criterion = local.loss(
        lambda x: x @ ClipsItsGradient.apply(weight), reduction="sum", vectorize=True
    )
    with pytest.warns(UserWarning, match="one at a time"):
        criterion(torch.full((8, 3), 0.1))
        criterion(torch.full((8, 3), 0.9)).backward()
    assert_close(weight.grad, torch.full((3,), 7.2))


def fails(x, how):
    if (x < 0).any():
        time.sleep(60 if how == "hangs" else 1 / 0)
    return x.square().sum()


def test_an_error_names_the_first_sample_that_fails(fleet):
    x = torch.ones(12, 2)
    x[[4, 9]] = -1
    with pytest.raises(lossfleet.SampleError, match="ZeroDivisionError") as caught:
        fleet.loss(fails, vectorize=True)(x, how="raises")
    assert caught.value.index == 4


def test_a_timeout_names_its_sample(local):
    x = torch.ones(12, 2)
    x[7] = -1
    with pytest.raises(lossfleet.SampleTimeoutError) as caught:
        local.loss(fails, vectorize=True, timeout=1)(x, how="hangs")
    assert caught.value.index == 7


@pytest.fixture
def deterministic():
    torch._C._set_deterministic_algorithms(True)
    yield
    torch._C._set_deterministic_algorithms(False)


@pytest.mark.parametrize("in_blocks", [False, True])
def test_only_the_sample_that_kills_its_group_is_skipped(local, request, in_blocks):
    if in_blocks:
        request.getfixturevalue("deterministic")
    x, weight = torch.arange(12.0), torch.ones((), requires_grad=True)
    x[7] = -1

    def fn(x, weight):
        with torch._C._DisableFuncTorch(), torch._C.DisableTorchFunction():
            is_fatal = bool(((get_unwrapped(x) if is_batchedtensor(x) else x) < 0).any())
        if is_fatal:
            os.kill(os.getpid(), signal.SIGKILL)
        return x * weight

    criterion = local.loss(fn, reduction="sum", on_error="skip", vectorize=True)
    with pytest.warns(UserWarning, match=r"skipped 1 of 12 samples \(7\)"):
        criterion(x, weight=weight).backward()
    assert weight.grad == 66 - 7


def test_a_group_that_outlasts_the_timeout_runs_one_by_one(local):
    def fn(x):
        time.sleep(60 if is_batchedtensor(x) else 0)
        return x.sum()

    assert local.loss(fn, vectorize=True, timeout=1)(torch.ones(6, 2)) == 2


def test_a_nan_stays_in_its_sample_and_aux_comes_back(fleet):
    def fn(x, weight):
        value = (x * weight).abs().sqrt().sum()
        return value, {"twice": 2 * value, "name": "same"}

    x, weight = inputs(12, 3), inputs(3)
    x.data[2], x.data[9] = torch.nan, 0  # The second has a finite value.
    options = {"has_aux": True, "check_finite": True, "on_error": "skip"}
    with pytest.warns(UserWarning, match=r"skipped 2 of 12 samples \(2, 9\)"):
        got, aux = fleet.loss(fn, vectorize=True, **options)(x, weight=weight)
    good = [at for at in range(12) if at not in (2, 9)]
    values = torch.stack([fn(x[at], weight)[0] for at in good])
    assert_close(aux["twice"][good], 2 * values.detach())
    assert_close(gradients(got, [x, weight]), gradients(values.mean(), [x, weight]))


def test_a_group_is_bounded_by_its_memory(local):
    def fn(x):
        large = x.expand(1 << 22)  # 16 MiB, as far as the count goes
        return large[0] + large[1], group_size(x)

    criterion = local.loss(fn, has_aux=True, vectorize=True)
    for most in 16, 8:
        loss, sizes = criterion(torch.ones(128))
        assert loss == 2
        assert 4 <= sizes.median() <= sizes.max() <= most


def test_deterministic_results_do_not_depend_on_the_workers(local, remote, inline, deterministic):
    x, weight = torch.randn(75, 6, 3, requires_grad=True), torch.randn(3, 3, requires_grad=True)
    results = []
    for fleet in inline, local, remote:
        for call in fleet.loss(energy, vectorize=True), fleet.layer(recurrence, vectorize=True):
            for _ in range(2):
                got = call(x, weight=weight)
                results.append((got, gradients(got, [x, weight])))
    assert_close(results, [results[0], results[0], results[2], results[2]] * 3, rtol=0, atol=0)


def test_other_sources_of_gradients_are_refused(inline):
    for build, grad in (inline.loss, "returned"), (inline.layer, lossfleet.SPSA()):
        with pytest.raises(ValueError, match='vectorize=True needs grad="autograd"'):
            build(energy, grad=grad, vectorize=True)


def test_a_saved_loss_stays_vectorized(inline):
    loaded = pickle.loads(pickle.dumps(inline.loss(calls_a_solver, vectorize=True)))
    inline.attach(loaded)
    with pytest.warns(UserWarning, match="one at a time"):
        loaded(inputs(4, 3))


@pytest.mark.parametrize("first", [0, 40])
def test_generated_programs_match_the_loop(local, first):
    alone = 0
    for number in range(first, first + 40):
        source = program(random.Random(number))
        if made := compiled(source, number, samples=8):
            fn, batch, shared = made
            results = []
            for vectorize in False, True:
                torch.manual_seed(0)
                with warnings.catch_warnings(record=True) as caught:
                    warnings.simplefilter("always")
                    got = local.layer(fn, vectorize=vectorize)(*batch)
                    results.append((got, gradients(got, [batch[0], shared])))
            assert_close(*results, rtol=1e-5, atol=1e-6, msg=lambda text: text + source)  # noqa: B023
            assert not any("counter" in str(each.message) for each in caught), source
            alone += any("one at a time" in str(each.message) for each in caught)
    assert alone < 12
