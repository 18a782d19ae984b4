import collections
import dataclasses
import functools
import threading
import warnings
from typing import NamedTuple

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from plain import assert_same, leaf, loop
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves, tree_map


class Point(NamedTuple):
    x: torch.Tensor
    weight: float

    def energy(self):
        return self.weight * self.x.square().sum()


@dataclasses.dataclass
class Graph:
    nodes: torch.Tensor
    parent: "Graph | None" = None


def test_dicts_and_named_tuples_are_split_field_by_field(fleet):
    def fn(fields):
        assert type(fields) is collections.OrderedDict and isinstance(fields["point"], Point)
        return fields["point"].energy() + fields["shift"].sum() * len(fields["name"])

    x, shift, weights, names = leaf(3, 2), np.random.rand(3, 4), [1.0, 2.0, 3.0], ["a", "", "abc"]
    batch = collections.OrderedDict(point=Point(x, weights), shift=shift, name=np.array(names))
    samples = [
        collections.OrderedDict(point=Point(x[i], weights[i]), shift=shift[i], name=names[i])
        for i in range(3)
    ]
    assert_same(fleet.loss(fn, reduction="none")(batch), loop(fn, samples), [x])


def test_tensors_inside_objects_get_gradients(fleet):
    def fn(graph):
        assert isinstance(graph, Graph) and graph.parent.parent is graph
        return graph.nodes.sin().sum() * graph.parent.nodes.sum()

    tensors = [leaf(n) for n in range(1, 9)]
    graphs = [Graph(a, Graph(b * 2)) for a, b in zip(tensors[:4], tensors[4:], strict=True)]
    for graph in graphs:
        graph.parent.parent = graph
    assert_same(fleet.loss(fn)(graphs), loop(fn, graphs).mean(), tensors)


shapes = st.lists(st.integers(0, 3), max_size=2).map(torch.Size)
specs = st.builds(lambda shape, grad: leaf(*shape).requires_grad_(grad), shapes, st.booleans())
structures = st.recursive(
    specs | st.integers(-3, 3) | st.none(),
    lambda inner: st.one_of(
        st.lists(inner, max_size=3),
        st.tuples(inner, inner),
        st.dictionaries(st.sampled_from("abc"), inner, max_size=2),
    ),
    max_leaves=5,
)


def mix(row, item, weight):
    tensors = [each for each in tree_leaves(item) if isinstance(each, torch.Tensor)]
    return sum((each * row[0] + weight).sin().sum() for each in [row, *tensors])


def mix_each(row, item, weight):
    return tree_map(
        lambda each: (weight * row.sum() + (0 if each is None else each)).cos(), (item, 1)
    )


@settings(max_examples=60)
@given(st.lists(structures, min_size=1, max_size=6), st.sampled_from(["sum", "none", "layer"]))
def test_random_ragged_batches_match_the_plain_loop(fleet, items, how):
    rows, weight = leaf(len(items), 2), leaf()
    inputs = [
        rows,
        weight,
        *(each for each in tree_leaves(items) if getattr(each, "requires_grad", 0)),
    ]
    if how == "layer":
        ours = fleet.layer(mix_each, stack=False)(rows, items, weight=weight)
        plain = [mix_each(*sample, weight) for sample in zip(rows, items, strict=True)]
    else:
        ours = fleet.loss(mix, reduction=how)(rows, items, weight=weight)
        plain = loop(mix, rows, items, weight=weight)
    assert_same(ours, plain.sum() if how == "sum" else plain, inputs)


@pytest.mark.parametrize("width", [4, 40_000])
def test_fn_may_write_into_its_inputs(fleet, width):
    def fn(x, array, items):
        array += 1
        items["seen"].append(items["t"].mul_(2))
        return x.mul_(x.detach().clone()).sum() + array.sum() + sum(items["seen"]).sum()

    x, array, items = leaf(3, width), np.zeros((3, width)), [{"seen": [], "t": torch.ones(2)}] * 3
    before = x.detach().clone()
    loss = fleet.loss(fn, reduction="sum")(x, array, items)
    loss.backward()
    assert_close(loss, before.square().sum() + 3 * (width + 4))
    assert torch.equal(x, before) and torch.equal(x.grad, before)
    assert not array.any() and not items[0]["seen"] and items[0]["t"].sum() == 2


def test_strided_and_expanded_inputs_keep_their_values(fleet):
    base = leaf(6, 5)
    batch = base.T[:, ::2], base[0, :1].expand(5, 3), np.asfortranarray(np.random.rand(5, 3, 2))

    def fn(a, b, c):
        return (a * b.exp() * torch.tensor(c[:, 1])).sum()

    assert_same(fleet.loss(fn)(*batch), loop(fn, *batch).mean(), [base])


def test_numpy_turns_every_tensor_argument_into_an_array(fleet):
    def kinds(row, item, shared, bound, constant):
        found = row, item["t"], shared[0], bound, constant
        return [type(each).__name__ for each in found]

    one = torch.ones(3)
    task = fleet.task(functools.partial(kinds, bound=one), numpy=True)
    found = task(torch.ones(1, 2), [{"t": one}], shared=[one], constant=fleet.share(one))
    assert found == [["ndarray"] * 5]


def test_sparse_constants_travel(fleet):
    adjacency, x = torch.eye(3).double().to_sparse(), leaf(2, 3, 2)
    criterion = fleet.loss(lambda x, adjacency: (adjacency @ x).square().sum())
    for scale in (1, 2):
        ours = criterion(x, adjacency=scale * adjacency)
        assert_same(ours, (scale * x).square().sum() / 2, [x])


def test_a_keyword_as_long_as_the_batch_warns_once(local):
    def fn(x, target):
        return (x - target).sum()

    criterion, x = local.loss(fn), torch.ones(4, 2)
    with pytest.warns(UserWarning, match="keyword 'target' is as long as the batch"):
        criterion(x, target=x)
    with warnings.catch_warnings(action="error"):
        criterion(x, target=x)
        local.loss(functools.partial(fn, target=x))(x)


def nested(depth):
    value = 1
    for _ in range(depth):
        value = [value]
    return value


def containing_itself(empty):
    empty.update(a=empty, b=empty) if isinstance(empty, dict) else empty.extend([empty, empty])
    return empty


GIANT = torch.zeros(1).expand(2, 2**30 + 1)


@pytest.mark.parametrize(
    ("batch", "shared", "error", "message"),
    [
        (
            (torch.ones(32), [0] * 31),
            {},
            ValueError,
            "argument 1 has 31 samples but argument 0 has 32",
        ),
        (({"a": [1], "b": [1, 2]},), {}, ValueError, r"argument 0\['b'\] has 2 samples"),
        ((), {}, TypeError, "at least one positional"),
        (([1], 0.5), {}, TypeError, "argument 1 is of type float.*keyword"),
        (("abc",), {}, TypeError, "argument 0 is of type str"),
        ((torch.tensor(1.0),), {}, ValueError, "no dimension to split"),
        (([1, 2], [1, threading.Lock()]), {}, TypeError, "sample 1 of argument 1.*per_worker"),
        (([1],), {"ok": Graph(1), "lock": [threading.Lock()]}, TypeError, "keyword 'lock'.*share"),
        ((range(1_000_001),), {}, ValueError, "at most 1,000,000"),
        ((range(10**30),), {}, ValueError, "1,000,000"),
        ((GIANT,), {}, ValueError, "at most 4 GiB"),
        (([GIANT[0]],), {}, ValueError, "sample 0 holds 4.0 GiB"),
        (([nested(101)],), {}, ValueError, "100 levels"),
        (([containing_itself([])],), {}, ValueError, "contains itself"),
        ((containing_itself({}),), {}, ValueError, "contains itself"),
        (([1],), {"k": containing_itself({})}, ValueError, "keyword 'k'.*contains itself"),
        (([Graph(nested(5000))],), {}, ValueError, "nested too deeply"),
    ],
    ids=range(17),
)
def test_wrong_arguments_are_named_before_anything_is_sent(local, batch, shared, error, message):
    before = local.stats()["bytes_sent"]
    with pytest.raises(error, match=message):
        local.map(lambda *_, **__: 0, *batch, **shared)
    assert local.stats()["bytes_sent"] == before


def test_nesting_up_to_the_limit_travels_both_ways(fleet):
    assert fleet.map(lambda item: item, [nested(100)]) == [nested(100)]


class TwoFields(dict):
    def __init__(self, x, y):
        super().__init__(x=x, y=y)


class OptionalField(dict):
    def __init__(self, x, y=None):
        super().__init__(x=x, y=y)


@pytest.mark.parametrize("cls", [TwoFields, OptionalField])
def test_a_dict_class_with_its_own_constructor_splits_into_plain_dicts(fleet, cls):
    assert fleet.map(lambda sample: sample, cls([1, 2], [3, 4])) == [
        {"x": 1, "y": 3},
        {"x": 2, "y": 4},
    ]


def doubled(levels, inner):
    for _ in range(levels):
        inner = (inner, inner)
    return inner


def test_a_container_that_stands_twice_travels_once_both_ways(fleet):
    def unwrap(tree, shared):
        for _ in range(60):
            tree, shared = tree[1], shared[0]
        return doubled(60, [tree, shared])

    (found,) = fleet.map(unwrap, [doubled(60, 1)], shared=doubled(60, 2))
    for _ in range(60):
        assert found[0] is found[1]
        found = found[1]
    assert found == [1, 2]


def test_a_list_that_stands_twice_is_one_list_and_its_returned_gradients_add_up(fleet):
    def fn(sample):
        assert sample[0] is sample[1]
        return 0.0, [[torch.tensor(2.0)], [torch.tensor(3.0)]]

    x = torch.ones((), requires_grad=True)
    fleet.loss(fn, grad="returned")([2 * [[x]]]).backward()
    assert x.grad == 5


def test_a_layer_may_return_one_container_twice(fleet):
    def fn(row):
        inner = [row.sin()]
        return inner, inner if row[0] else [row.cos()]

    for x in (torch.ones(3, 2), torch.eye(2)):
        (first,), (second,) = fleet.layer(fn)(x.requires_grad_())
        expected = torch.stack([fn(row)[0][0] + 2 * fn(row)[1][0] for row in x])
        found = first + 2 * second
        gradients = [torch.autograd.grad(each.sum(), x) for each in (found, expected)]
        torch.testing.assert_close((found, gradients[0]), (expected, gradients[1]))
