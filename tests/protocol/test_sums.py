import math
import warnings

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lossfleet.protocol.sums import Sum, SumTree, block_size
from lossfleet.protocol.work import sum_layout

FORMS = [["w0", "<f8", [3]], ["w1", "<c16", [2]], ["w2", "<f4", [5, 3]], ["w3", "<c8", []]]


def sum_of(forms, tensors):
    """A tensor that is None is absent, and its bytes are NaN."""
    edges, wide = sum_layout(forms)
    total = Sum(np.full(Sum.size(edges), 0xFF, np.uint8), edges, wide)
    total.clear()
    for number, tensor in enumerate(tensors):
        if tensor is not None:
            total.present[number] = 1
            total.data[edges[number] : edges[number + 1]] = tensor.reshape(-1).view(np.uint8)
    return total


def bits(total):
    spans = zip(total.present, total.edges, total.edges[1:], strict=False)
    return [total.data[start:stop].tobytes() if present else None for present, start, stop in spans]


def drawn(forms, generator, chance=0.7):
    def tensor(dtype, shape):
        real, imaginary = generator.standard_normal((2, math.prod(shape)))
        return (real + 1j * imaginary if "c" in dtype else real).astype(dtype)

    return [tensor(*form[1:]) if generator.random() < chance else None for form in forms]


def added(first, second):
    pairs = zip(first, second, strict=True)
    return [b if a is None else a if b is None else a + b for a, b in pairs]


def assert_adds_as_numpy(forms, count, seed, chance=0.7):
    generator = np.random.default_rng(seed)
    expected, *terms = [drawn(forms, generator, chance) for _ in range(1 + count)]
    total, others = sum_of(forms, expected), [sum_of(forms, term) for term in terms]
    total.add(others)
    for term, other in zip(terms, others, strict=True):
        expected = added(expected, term)
        assert bits(other) == bits(sum_of(forms, term))
    assert bits(total) == bits(sum_of(forms, expected))


def forms_of(*dtypes):
    lengths = st.sampled_from([0, 1, 3, 40_001])
    return st.lists(
        st.tuples(st.just("w"), st.sampled_from(dtypes), st.tuples(lengths)), max_size=3
    )


@given(forms_of("<f8", "<c16"), forms_of("<f4", "<c8"), st.integers(0, 3), st.integers(0, 99))
def test_sums_add_as_numpy_does_and_an_absent_tensor_stays_absent(wide, narrow, count, seed):
    assert_adds_as_numpy(wide + narrow, count, seed)


def test_sums_large_enough_for_threads_add_as_numpy_does():
    assert_adds_as_numpy([["w0", "<f8", [300_001]], ["w1", "<f4", [700_001]]], 2, 0, chance=1)


def test_an_overflow_is_left_for_the_trainer_to_find():
    forms, huge = [["w0", "<f4", [1]]], [np.float32([3e38])]
    total = sum_of(forms, huge)
    with warnings.catch_warnings(action="error"), np.errstate(all="raise"):
        total.add([sum_of(forms, huge)])
    assert total.data.view(np.float32)[0] == np.inf


@pytest.mark.parametrize("seed", range(8))
def test_pieces_hold_all_that_is_defined_and_nothing_else(seed):
    tensors = drawn(FORMS, np.random.default_rng(seed), chance=0.5)
    total, copy = sum_of(FORMS, tensors), sum_of(FORMS, [])
    for at, piece in total.pieces():
        copy.block[at : at + len(piece)] = piece
    assert bits(copy) == bits(total)
    defined = sum(tensor.nbytes for tensor in tensors if tensor is not None)
    assert sum(len(piece) for _, piece in total.pieces()) == len(FORMS) + defined


def in_pairs(terms):
    while len(terms) > 1:
        pairs = [terms[at : at + 2] for at in range(0, len(terms), 2)]
        terms = [added(*pair) if len(pair) == 2 else pair[0] for pair in pairs]
    return terms[0]


def subtrees(first, width, count, generator):
    """A random division of `count` leaves."""
    if first >= count:
        return []
    if width == 1 or generator.random() < 0.3:
        return [range(first, min(first + width, count))]
    half = width // 2
    return subtrees(first, half, count, generator) + subtrees(first + half, half, count, generator)


@given(st.integers(1, 70), st.integers(1, 5), st.integers(0, 999))
def test_a_tree_gives_the_same_bits_for_any_order_and_any_division(units, block, seed):
    generator = np.random.default_rng(seed)
    leaves = [drawn(FORMS, generator) for _ in range(0, units, block)]
    sums, trainer = [sum_of(FORMS, leaf) for leaf in leaves], SumTree(block, units)
    chunks = subtrees(0, 1 << (len(leaves) - 1).bit_length(), len(leaves), generator)
    generator.shuffle(chunks)
    for chunk in chunks:
        node = SumTree(block, units)
        for leaf in generator.permutation(chunk).tolist():
            node.add(leaf * block, min((leaf + 1) * block, units), sums[leaf])
        assert list(node.waiting.values()) == [sums[chunk.start]]
        trainer.add(chunk.start * block, min(chunk.stop * block, units), sums[chunk.start])
    assert list(trainer.waiting.values()) == [sums[0]]
    assert bits(sums[0]) == bits(sum_of(FORMS, in_pairs(leaves)))


@pytest.mark.parametrize("workers", [1, 4])
def test_a_tree_holds_few_sums_at_once(workers):
    tree, generator, most = SumTree(1, 128), np.random.default_rng(0), 0
    for first in range(0, 128, workers):
        for leaf in generator.permutation(range(first, first + workers)).tolist():
            tree.add(leaf, leaf + 1, sum_of(FORMS, []))
            most = max(most, len(tree.waiting))
    assert most <= math.log2(128) + workers - 1


@given(st.integers(1, 1_000_000))
def test_blocks_are_enough_to_share_and_few_enough_to_merge(units):
    assert min(units, 8) <= math.ceil(units / block_size(units)) <= 128
