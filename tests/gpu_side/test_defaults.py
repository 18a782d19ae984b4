"""With `default=`, a failed sample's result is a constant, as in a loop that catches its error."""

import collections
import io
import math
import os
import time
import warnings

import numpy as np
import pytest
import torch
from plain import assert_same, leaf, loop
from torch import nn

import lossfleet

pytestmark = pytest.mark.filterwarnings(
    "ignore:skipped", "ignore:every sample failed", "ignore:.*cannot be vectorized"
)

Pair = collections.namedtuple("Pair", "values peak")


def fragile(x, fails, weight=1.0):
    if fails:
        raise ValueError("no solution")
    return (weight * x).sin()


def fragile_sum(x, fails, weight=1.0):
    return fragile(x, fails, weight).sum()


def caught(fn, default):
    def guarded(*sample, **shared):
        try:
            return fn(*sample, **shared)
        except ValueError:
            return default

    return guarded


def full(shape, value):
    return torch.full(shape, value, dtype=torch.float64)


# Each call's outputs are laid out by the last one's, so the order matters.
HISTORY = [[1, 0, 0, 0], [0, 0, 0, 0], [0, 1, 0, 1], [1, 1, 1, 0], [0, 0, 0, 0]]


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_a_losss_default_counts_and_has_no_gradient(fleet, reduction):
    criterion = fleet.loss(fragile_sum, reduction=reduction, on_error="skip", default=7)
    for fails in HISTORY:
        x, weight = leaf(4, 3), leaf(3)
        plain = loop(caught(fragile_sum, full((), 7.0)), x, fails, weight=weight)
        plain = plain if reduction == "none" else getattr(plain, reduction)()
        assert_same(criterion(x, fails, weight=weight), plain, [x, weight])


@pytest.mark.parametrize("options", [{}, {"vectorize": True}, {"stack": False}], ids=str)
@pytest.mark.parametrize("default", [-1, np.full(3, -1.0), -torch.ones(3)], ids=type)
def test_a_layers_default_takes_a_failed_samples_place(fleet, default, options):
    layer = fleet.layer(fragile, on_error="skip", default=default, **options)
    for fails in map(torch.tensor, HISTORY):
        x, weight = leaf(4, 3), leaf(3)
        plain = loop(caught(fragile, full((3,), -1.0)), x, fails, weight=weight)
        assert_same(torch.stack([*layer(x, fails, weight=weight)]), plain, [x, weight])


def fragile_vjp(grad_output, output, x, fails):
    assert not fails
    return grad_output * x.cos()


@pytest.mark.parametrize(
    "grad", [fragile_vjp, lossfleet.FiniteDifferences()], ids=["vjp", "finite"]
)
def test_a_layer_without_autograd_skips_too(local, grad):
    layer = local.layer(fragile, grad=grad, on_error="skip", default=0.0)
    for fails in HISTORY:
        x = leaf(4, 3)
        assert_same(layer(x, fails), loop(caught(fragile, full((3,), 0.0)), x, fails), [x])


def test_second_derivatives_pass_a_skipped_sample_by(local):
    layer = local.layer(fragile, on_error="skip", default=2.0)
    assert torch.autograd.gradgradcheck(lambda x: layer(x, [0, 1, 0]), leaf(3, 2))


@pytest.mark.parametrize(
    ("default", "values", "peak"),
    [(-1, [-1.0] * 3, -1), ({"pair": (torch.arange(3), 9), "name": "wave"}, [0.0, 1.0, 2.0], 9)],
    ids=["number", "structure"],
)
def test_a_default_takes_the_outputs_structure_and_dtypes(inline, default, values, peak):
    def fn(x, fails):
        return {"name": "wave", "pair": Pair(fragile(x, fails), x.argmax())}

    layer = inline.layer(fn, batch_dims=2, on_error="skip", default=default)
    x = torch.randn(2, 2, 3, dtype=torch.bfloat16)
    pair = layer(x, torch.tensor([[0, 0], [1, 0]]))["pair"]
    assert (pair.values.dtype, pair.peak.dtype) == (torch.bfloat16, torch.int64)
    assert (pair.values[1, 0].tolist(), pair.peak[1, 0]) == (values, peak)
    assert pair.peak[1, 1] == x[1, 1].argmax()


def test_a_timeout_or_a_crash_does_not_end_a_layers_step():
    def fn(x, fate):
        time.sleep(60 * (fate == "hangs"))
        return os._exit(1) if fate == "dies" else x.sin()

    x = leaf(4, 3)
    with lossfleet.Fleet(2, retries=0) as fleet:
        layer = fleet.layer(fn, timeout=1, on_error="skip", default=0.0)
        pending = layer.submit(x, ["lives", "hangs", "dies", "lives"])
        assert_same(pending.result(), x.sin() * torch.tensor([[1], [0], [0], [1]]), [x])
    kinds = {index: type(error) for index, error in pending.skipped.items()}
    assert kinds == {1: lossfleet.SampleTimeoutError, 2: lossfleet.WorkerCrashError}


@pytest.mark.parametrize("default", [None, 0.0, {"reward": [0]}], ids=repr)
def test_a_tasks_default_stands_in_its_list_and_its_stream(fleet, default):
    task = fleet.task(lambda n: 1 / n, on_error="skip", default=default)
    assert task([1, 0, 2]) == list(task.imap([1, 0, 2])) == [1.0, default, 0.5]
    assert task([0, 0]) == [default] * 2


def test_a_default_stays_as_it_was_given(inline):
    rewards, output = {"reward": [0]}, torch.zeros(3)
    task = inline.task(lambda n: 1 / n, on_error="skip", default=rewards)
    layer = inline.layer(fragile, stack=False, on_error="skip", default=output)
    for _ in range(2):
        rewards["reward"].append(1)
        output += 1
        first, second = task([0, 0])
        first["reward"].append(2)
        assert second == {"reward": [0]}
        first, second, _ = layer(torch.ones(3, 3), [1, 1, 0])
        first += 1
        assert not second.any()


@pytest.mark.parametrize("kind", ["loss", "layer"])
def test_a_call_in_which_every_sample_fails_has_zero_gradients_and_always_warns(fleet, kind):
    fn, default = (fragile_sum, 2.0) if kind == "loss" else (fragile, full((3,), 2.0))
    call = getattr(fleet, kind)(fn, on_error="skip", default=default)
    x, weight = full((4, 3), math.nan).requires_grad_(), leaf(3)
    with warnings.catch_warnings(record=True, action="default") as shown:
        for _ in range(6):
            for result in call(x, [1] * 4, weight=weight), call.submit(x, [1] * 4).result():
                assert result.dtype is torch.float64 and result.eq(2).all()
                result.sum().backward()
    assert ["every sample failed" in str(each.message) for each in shown] == [True] * 12
    assert not (x.grad.any() or weight.grad.any())


def test_a_number_cannot_fill_an_output_of_unknown_shape(inline):
    layer = inline.layer(fragile, stack=False, on_error="skip", default=0.0)
    ragged = [torch.ones(size) for size in (1, 2, 3)]
    assert layer(ragged, [0, 0, 0])
    with pytest.raises(ValueError, match="their shapes differ"):
        layer(ragged, [0, 1, 0])
    with pytest.raises(ValueError, match=r"every sample failed.*torch\.zeros\(shape\)"):
        layer(ragged, [1, 1, 1])


def test_a_function_that_cannot_be_loaded_is_not_skipped(local):
    with pytest.raises(lossfleet.SampleError, match="cannot be loaded"):
        local.task("nowhere:fn", on_error="skip", default=None)(range(4))


@pytest.mark.parametrize(
    ("kind", "options", "words"),
    [
        ("task", {"on_error": "raise", "default": None}, 'needs on_error="skip"'),
        ("loss", {"on_error": "raise", "default": 0}, 'needs on_error="skip"'),
        ("layer", {}, "a layer needs an output"),
        ("loss", {"default": None}, "one real number"),
        ("loss", {"default": "0"}, "one real number"),
        ("loss", {"default": torch.zeros(2)}, "one real number"),
        ("layer", {"default": None}, "form of one sample's output"),
        ("layer", {"default": (1, object())}, "form of one sample's output"),
        ("layer", {"default": leaf(3)}, "no gradient"),
    ],
)
def test_a_wrong_default_is_refused_at_once(inline, kind, options, words):
    with pytest.raises((TypeError, ValueError), match=words):
        getattr(inline, kind)(fragile, **{"on_error": "skip", **options})


@pytest.mark.parametrize("fails", [0, 1])
@pytest.mark.parametrize(
    ("default", "words"),
    [
        ((torch.zeros(2), 0), r"default\[0\] has shape \(2,\), but .* shape \(3,\)"),
        (torch.zeros(3), "has a sequence of 2"),
        (math.nan, "dtype torch.int64 cannot hold"),
    ],
)
def test_a_default_that_does_not_fit_the_output_raises_before_any_failure(
    inline, default, words, fails
):
    layer = inline.layer(lambda x, f: (fragile(x, f), x.argmax()), on_error="skip", default=default)
    with pytest.raises(ValueError, match=words):
        layer(torch.ones(2, 3), [0, fails])


def test_pending_says_which_samples_were_skipped(fleet):
    x, before = leaf(4, 3), fleet.stats()["skipped"]
    pending = fleet.loss(fragile_sum, on_error="skip").submit(x, [0, 1, 0, 1])
    while not pending.done():
        time.sleep(0.001)
    early = pending.skipped
    with pytest.warns(UserWarning, match="skipped 2 of 4"):
        pending.result()
    assert early == pending.skipped and list(early) == [1, 3]
    assert fleet.stats()["skipped"] == before + 2
    assert (early[3].index, early[3].error_type) == (3, "ValueError")
    with pytest.raises(ValueError, match="no solution"):
        early[3].replay()
    for batch in ([], [1]):
        pending = fleet.task(abs, on_error="skip").submit(batch)
        assert (pending.result(), pending.skipped) == (batch, {})


def test_the_skips_of_a_running_call_are_unknown(local, tmp_path):
    def wait_for(path):
        while not os.path.exists(path):
            time.sleep(0.001)

    pending = local.task(wait_for).submit([str(tmp_path / "go")])
    try:
        with pytest.raises(lossfleet.FleetError, match="has not ended"):
            pending.skipped  # noqa: B018
    finally:
        (tmp_path / "go").touch()
    assert pending.result() == [None]


def test_defaults_are_saved_with_a_model(inline):
    model = nn.ModuleList(
        [
            inline.loss(fragile_sum, on_error="skip", default=3),
            inline.layer(fragile, on_error="skip", default=torch.arange(2.0)),
        ]
    )
    model.task = inline.task(fragile, on_error="skip", default=None)
    torch.save(model, file := io.BytesIO())
    file.seek(0)
    loaded = inline.attach(torch.load(file, weights_only=False))
    batch = torch.zeros(2, 2), [0, 1]
    assert loaded[0](*batch) == 1.5
    assert loaded[1](*batch).tolist() == [[0, 0], [0, 1]]
    assert loaded.task(*batch)[1] is None


def test_defaults_lie_on_the_inputs_device(accelerator, local):
    for default, fails in (2.0, [0, 1]), (torch.full((3,), 2.0), [1, 1]):
        x = torch.zeros(2, 3, device=accelerator.device, requires_grad=True)
        output = local.layer(fragile, on_error="skip", default=default)(x, fails)
        output.sum().backward()
        assert output.device == x.grad.device == x.device
        assert output.cpu().tolist() == [[2.0 * each] * 3 for each in fails]
        assert x.grad.cpu().tolist() == [[1.0 - each] * 3 for each in fails]


@pytest.mark.parametrize("kind", ["loss", "layer"])
def test_a_failed_draw_of_perturbed_gives_its_sample_the_default(local, kind):
    options = {"reduction": "none"} if kind == "loss" else {}
    build, grad = getattr(local, kind), lossfleet.Perturbed(0.1, draws=4)
    skipping = build(fragile_sum, grad=grad, on_error="skip", default=full((), 5.0), **options)
    whole = build(fragile_sum, grad=grad, **options)
    for fails in map(torch.tensor, [*HISTORY, [1] * 4]):
        x, results = leaf(4, 3), []
        for call, failing in (skipping, fails), (whole, 0 * fails):
            torch.manual_seed(1)
            results.append(call(x, failing))
        assert_same(results[0], results[1].masked_fill(fails.bool(), 5.0), [x])


@pytest.mark.filterwarnings("error:.*differs from the loop")
def test_an_audit_does_not_take_a_default_for_a_difference(inline):
    layer = inline.layer(fragile, on_error="skip", default=full((3,), 5.0), audit=True)
    for fails in [[1] * 4, *HISTORY]:
        x = leaf(4, 3)
        assert_same(layer(x, fails) * x, loop(caught(fragile, full((3,), 5.0)), x, fails) * x, [x])
