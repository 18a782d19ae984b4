import gc
import math
import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from plain import assert_same, leaf, loop
from torch.autograd import gradcheck
from torch.testing import assert_close

import lossfleet
from lossfleet import SampleError

REDUCE = {"mean": torch.mean, "sum": torch.sum, "none": lambda values: values}


def distance(pred, target, power=3):
    return (pred - target).abs().pow(power).sum()


def distance_by_hand(pred, target, power=3):
    error = pred - target
    return np.sum(np.abs(error) ** power), power * np.abs(error) ** (power - 1) * np.sign(error)


@pytest.mark.parametrize("reduction", REDUCE)
@pytest.mark.parametrize("width", [5, 20_000])
def test_autograd_loss_matches_the_plain_loop(fleet, reduction, width):
    pred, target = leaf(7, width), leaf(7, width)
    ours = fleet.loss(distance, reduction=reduction)(pred, target, power=2.5)
    assert_same(ours, REDUCE[reduction](loop(distance, pred, target, power=2.5)), [pred, target])


@pytest.mark.parametrize("reduction", REDUCE)
def test_returned_gradient_matches_the_plain_loop(fleet, reduction):
    pred, target = leaf(7, 5), leaf(7, 5).detach()
    criterion = fleet.loss(distance_by_hand, reduction=reduction, grad="returned", numpy=True)
    assert_same(criterion(pred, target), REDUCE[reduction](loop(distance, pred, target)), [pred])


def test_argnums_picks_the_inputs_of_returned_gradients(fleet):
    def fn(scale, pair, vector):
        value = scale * (pair["a"] * vector).sum()
        return value, (scale * pair["a"], {"a": scale * vector})

    scale, a, vector = torch.rand(4).double(), leaf(4, 3), leaf(4, 3)
    ours = fleet.loss(fn, grad="returned", argnums=(2, 1))(scale, {"a": a, "b": range(4)}, vector)
    assert_same(ours, (scale * (a * vector).sum(1)).mean(), [a, vector])


def test_gradcheck(fleet):
    assert gradcheck(fleet.loss(distance, reduction="none"), (leaf(3, 2), leaf(3, 2)))
    assert gradcheck(fleet.loss(lambda z: (z * z).abs().sum()), leaf(3, 2, dtype=torch.complex128))


def test_ctc_matches_the_batched_builtin(fleet):
    def ctc(log_probs, target):
        return F.ctc_loss(log_probs, target, [len(log_probs)], [len(target)], reduction="sum")

    logits, lengths = leaf(5, 20, 6), [20, 14, 17, 9, 20]
    targets = [torch.randint(1, 6, (n,)) for n in (4, 3, 6, 1, 5)]
    log_probs = logits.log_softmax(-1)
    ours = fleet.loss(ctc, reduction="none")(
        [p[:n] for p, n in zip(log_probs, lengths, strict=True)], targets
    )
    builtin = F.ctc_loss(
        log_probs.transpose(0, 1),
        torch.cat(targets),
        lengths,
        [*map(len, targets)],
        reduction="none",
    )
    assert_same(ours, builtin, [logits])


def test_a_function_named_by_a_string_is_imported_on_the_worker(fleet):
    pred, target = leaf(4, 3), leaf(4, 3)
    ours = fleet.loss("torch.nn.functional:smooth_l1_loss")(pred, target, beta=0.5)
    assert_same(ours, F.smooth_l1_loss(pred, target, beta=0.5), [pred, target])


def test_value_and_gradient_take_one_round_trip(local):
    loss = local.loss(distance, reduction="none")(leaf(6, 3), leaf(6, 3))
    before = local.stats()["chunks"]
    loss.backward(torch.rand(6))
    assert local.stats()["chunks"] == before


def test_backward_repeats_with_retain_graph_and_raises_without(fleet):
    pred, target = leaf(4, 3), leaf(4, 3)
    loss = fleet.loss(distance)(pred, target)
    (3 * loss).backward(retain_graph=True)
    loss.backward()
    assert_close(pred.grad, 4 * torch.autograd.grad(loop(distance, pred, target).mean(), pred)[0])
    with pytest.raises(RuntimeError, match="second time"):
        loss.backward()


def test_no_gradient_is_computed_or_sent_under_no_grad(local):
    criterion = local.loss(lambda x: x.sum() + torch.is_grad_enabled() + x.requires_grad)
    pred, before = leaf(4, 50_000), local.stats()["bytes_received"]
    with torch.no_grad():
        loss = criterion(pred)
    assert not loss.requires_grad
    assert_close(loss, pred.sum(1).mean())
    assert local.stats()["bytes_received"] - before < 2000


def test_later_calls_never_overwrite_a_gradient(local):
    criterion, inputs = local.loss(lambda x: (x * x).sum() / 2, reduction="sum"), []
    losses = []
    for _ in range(6):
        inputs.append(leaf(8, 30_000))
        losses.append(criterion(inputs[-1]))
        if len(inputs) % 2:
            losses.pop().backward()
    sum(losses).backward()
    for x in inputs:
        assert torch.equal(x.grad, x)


def test_a_kept_loss_lets_go_of_its_batch_after_backward(local):
    pred = leaf(4, 3) * 2
    loss, seen = local.loss(torch.sum)(pred), weakref.ref(pred)
    loss.backward()
    del pred
    gc.collect()
    assert seen() is None and loss.grad_fn is not None


@pytest.mark.parametrize("half", [torch.float16, torch.bfloat16])
def test_half_precision_reaches_fn_as_float32_and_is_scaled_before_narrowing(fleet, half):
    def faint(x):
        assert x.dtype is torch.float32
        return 1e-9 * x.sum()

    pred = leaf(4, 3, dtype=half)
    loss = fleet.loss(faint, reduction="sum")(pred)
    (loss * 2.0**24).backward()
    assert loss.dtype is torch.float32
    assert_close(pred.grad, torch.full_like(pred, 1e-9 * 2.0**24))


@pytest.mark.parametrize(
    ("given", "expected"),
    [(torch.float64, torch.float64), (torch.float16, torch.float32), (torch.int64, torch.float32)],
)
def test_a_plain_number_takes_the_first_floating_dtype(local, given, expected):
    loss = local.loss(lambda index, x: 1)(torch.arange(3), torch.ones(3, dtype=given))
    assert_close(loss, torch.ones((), dtype=expected))


def test_workers_follow_the_default_dtype(fleet):
    torch.set_default_dtype(torch.float64)
    try:
        assert fleet.map(lambda _: torch.ones(1), [0])[0].dtype is torch.float64
    finally:
        torch.set_default_dtype(torch.float32)
    assert fleet.map(lambda _: torch.ones(1), [0])[0].dtype is torch.float32


@pytest.mark.parametrize("reduction", REDUCE)
def test_an_empty_batch_gives_what_builtin_losses_give(local, reduction):
    pred = leaf(0)
    ours = local.loss(distance, reduction=reduction)(pred, pred.detach())
    assert_close(ours, F.mse_loss(pred, pred.detach(), reduction=reduction), equal_nan=True)
    ours.sum().backward()
    assert pred.grad.shape == (0,)


def test_samples_that_ignore_their_input_get_zero_gradient(fleet):
    def fn(x, used):
        return x.square().sum() if used else torch.tensor(2.0, dtype=x.dtype)

    pred, used = leaf(6, 3), [False, False, False, True, False, True]
    assert_same(fleet.loss(fn)(pred, used), loop(fn, pred, used).mean(), [pred])


@pytest.mark.parametrize("fn", [lambda x: x.detach().sum(), lambda x: x.sum().item()])
def test_a_cut_graph_warns_and_backward_raises(fleet, fn):
    with pytest.warns(UserWarning, match=r"\.detach\(\), \.item\(\)") as caught:
        loss = fleet.loss(fn)(leaf(3, 2))
    assert caught[0].filename == __file__
    with pytest.raises(RuntimeError, match="does not require grad"):
        loss.backward()


def test_an_exception_names_the_first_failing_sample_and_shows_the_traceback(fleet):
    def fussy(x, index):
        return x.sum() * math.sqrt(4 - index)

    with pytest.raises(SampleError, match=r"(?s)sample 5 .*ValueError.*in fussy") as caught:
        fleet.loss(fussy)(leaf(9, 2), range(9))
    assert caught.value.index == 5
    assert fleet.loss(fussy)(torch.ones(1, 2), [0]) == 4


@pytest.mark.parametrize(
    ("grad", "fn", "message"),
    [
        ("autograd", lambda x: x, r"a Tensor of shape \(3,\); a loss must be one real scalar"),
        ("autograd", lambda x: None, "returned None"),
        ("autograd", lambda x: (x.sum(), x), 'pass grad="returned"'),
        ("returned", lambda x: x.sum(), r"must return \(value, gradient\)"),
        ("returned", lambda x: (x.sum(), x[:1]), r"shape \(1,\) .* expected shape \(3,\)"),
        ("returned", lambda x: (x.sum(), x.expand(2, 3)), r"shape \(2, 3\)"),
        ("returned", lambda x: (x.sum(), None), r"None as the gradient of argument 0"),
        ("returned", lambda x: (x.sum(), [[1], [2, 3]]), r"expected shape \(3,\)"),
    ],
)
def test_a_wrong_result_says_what_came_and_what_was_expected(local, grad, fn, message):
    with pytest.raises(SampleError, match=message):
        local.loss(fn, grad=grad)(leaf(2, 3))


def test_inputs_outside_argnums_must_not_require_grad(local):
    criterion, fixed = local.loss(distance_by_hand, grad="returned", numpy=True), torch.ones(2, 3)
    with pytest.raises(ValueError, match="argument 1 requires grad"):
        criterion(leaf(2, 3), leaf(2, 3))
    with pytest.raises(ValueError, match="argument 1 requires grad"):
        criterion(leaf(2, 3), [leaf(3), leaf(3)])
    with pytest.raises(ValueError, match="in a keyword"):
        criterion(leaf(2, 3), fixed, power=leaf())
    with torch.no_grad():
        assert criterion(fixed, fixed.clone().requires_grad_()) == 0


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"numpy": True}, ValueError, "returned.*FiniteDifferences.*SPSA"),
        ({"reduction": "avg"}, ValueError, "'mean' or 'sum' or 'none'"),
        ({"grad": print}, ValueError, "a loss takes"),
        ({"argnums": (0, 0)}, ValueError, "each once"),
        ({"timeout": 0}, ValueError, "above 0"),
        ({"timeout": "1"}, TypeError, "a number"),
        ({"on_error": "ignore"}, ValueError, "'raise' or 'skip'"),
        ({"grad": lossfleet.SPSA}, TypeError, r"SPSA\(\)"),
    ],
)
def test_wrong_options_raise_at_once(inline, options, error, message):
    with pytest.raises(error, match=message):
        inline.loss(distance, **options)
