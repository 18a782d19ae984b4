"""`has_aux=True`: plain data beside the result, collated over the samples."""

import collections
import copy
import math
import pickle

import numpy as np
import pytest
import torch
from plain import assert_same, leaf, loop
from torch.testing import assert_close

import lossfleet

Status = collections.namedtuple("Status", "name steps")


def cubes(x):
    return (x**3).sum()


def terms(x):
    return cubes(x), {"first": x[0], "both": (2 * x[1], x)}


def returned(x):
    return terms(x), 3 * x**2


@pytest.mark.parametrize("reduction", ["sum", "none"])
def test_aux_comes_beside_the_loops_value_and_gradient(fleet, reduction):
    x, w = leaf(5, 2), leaf()
    criterion = fleet.loss(lambda x, w: terms(x * w), reduction=reduction, has_aux=True)
    loss, aux = criterion(x, w=w)
    plain = loop(cubes, x * w)
    assert_same(loss, plain.sum() if reduction == "sum" else plain, [x, w])
    assert_close(aux, {"first": x[:, 0] * w, "both": (2 * x[:, 1] * w, list(x * w))})
    assert not aux["first"].requires_grad and not aux["both"][1][0].requires_grad


@pytest.mark.parametrize("grad", ["returned", lossfleet.FiniteDifferences(), lossfleet.SPSA()])
def test_aux_is_that_of_the_unmoved_sample_with_every_source(fleet, grad):
    x = leaf(3, 2)
    loss, aux = fleet.loss(returned if grad == "returned" else terms, grad=grad, has_aux=True)(x)
    assert torch.equal(aux["first"], x[:, 0])
    if not isinstance(grad, lossfleet.SPSA):
        assert_same(loss, loop(cubes, x).mean(), [x])


@pytest.mark.parametrize("grad", ["autograd", lambda weight, output, x: weight * output])
def test_layer_has_aux_in_its_batchs_shape(fleet, grad):
    x = leaf(2, 3, 4)
    layer = fleet.layer(lambda x: (x.exp(), x.max()), batch_dims=2, grad=grad, has_aux=True)
    for _ in range(2):
        output, aux = layer(x)
        assert_same(output, x.exp(), [x])
        assert torch.equal(aux, x.amax(2))


def test_skipped_and_lacking_samples_leave_nan_and_none(fleet):
    def fn(n):
        aux = {"inverse": 1 / n, "status": Status(f"s{n}", np.int32(n)), "pairs": [n] * n}
        return 0.0, aux | ({"late": True, "id": 2**60 + 1} if n == 2 else {})

    with pytest.warns(UserWarning, match="skipped 1 of 3"):
        _, aux = fleet.loss(fn, has_aux=True, on_error="skip")([1, 0, 2])
    found = torch.stack([aux["inverse"], aux["status"].steps, aux["late"]])
    expected = [[1, math.nan, 0.5], [1, math.nan, 2], [math.nan, math.nan, 1]]
    assert_close(found, torch.tensor(expected, dtype=torch.float64), equal_nan=True)
    assert aux["status"].name == ["s1", None, "s2"]
    assert aux["pairs"] == [[1], None, [2, 2]]
    assert aux["id"] == [None, None, 2**60 + 1]


def test_fields_of_unlike_forms_are_lists(inline):
    samples = [{"a": (1,), "b": 1, "c": None}, {"a": (1, 2), "b": "x", "c": None}]
    _, aux = inline.loss(lambda aux: (0.0, aux), has_aux=True)(samples)
    assert aux == {"a": [(1,), (1, 2)], "b": [1, "x"], "c": [None, None]}


def test_aux_takes_no_trip_of_its_own(local):
    x, criterion = leaf(1, 2), local.loss(terms, has_aux=True)
    before = local.stats()["chunks"]
    criterion(x)[0].backward()
    assert local.stats()["chunks"] == before + 1


@pytest.mark.parametrize(
    ("fn", "options", "words"),
    [
        (cubes, {"has_aux": True}, r"must return \(result, aux\)"),
        (terms, {"has_aux": True, "grad": "returned"}, r"\(\(value, aux\), gradient\)"),
        (terms, {}, "pass has_aux=True"),
        (lambda x: (x.sum(), {1}), {"has_aux": True}, "set, which is not plain data"),
    ],
)
def test_wrong_form_says_the_right_one(inline, fn, options, words):
    with pytest.raises(lossfleet.SampleError, match=words):
        inline.loss(fn, **options)(leaf(2, 2))


def test_empty_batch_has_an_empty_aux(inline):
    assert inline.loss(terms, reduction="sum", has_aux=True)(torch.zeros(0, 2)) == (0, {})


def test_func_grad_passes_aux_on_and_vmap_refuses_it(inline):
    x, criterion = leaf(3, 2), inline.loss(terms, reduction="sum", has_aux=True)
    gradient, aux = torch.func.grad(criterion, has_aux=True)(x)
    assert_close((gradient, aux["first"]), (3 * x**2, x[:, 0]))
    with pytest.raises(ValueError, match="vmap cannot stack aux"):
        torch.vmap(criterion)(leaf(2, 3, 2))


def test_saved_loss_keeps_its_options(inline):
    criterion = inline.loss(terms, has_aux=True, check_finite=True)
    loaded = inline.attach(pickle.loads(pickle.dumps(copy.deepcopy(criterion))))
    assert loaded(torch.ones(2, 2))[1]["first"].tolist() == [1, 1]
    with pytest.raises(lossfleet.SampleError, match="not finite"):
        loaded(torch.full((2, 2), math.nan))
