import collections
import os

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from lossfleet.protocol import codec, trees
from lossfleet.protocol.errors import ProtocolError
from lossfleet.protocol.memory import Arena, SharedFile, Space
from lossfleet.protocol.tensors import dtype_name, to_array, to_tensor

Pair = collections.namedtuple("Pair", "left right")

TORCH_DTYPES = sorted(
    {
        dtype
        for dtype in vars(torch).values()
        if isinstance(dtype, torch.dtype)
        and (dtype.is_floating_point or dtype.is_complex or dtype_name(dtype) in np.sctypeDict)
    },
    key=str,
)

scalars = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(),
    st.integers(-(2**200), 2**200),
    st.floats(),
    st.complex_numbers(),
    st.text(st.characters()),
    st.binary(),
    arrays.floating_dtypes(endianness="=").flatmap(arrays.from_dtype),
)
any_array = arrays.arrays(
    arrays.scalar_dtypes(), arrays.array_shapes(min_dims=0, min_side=0)
).flatmap(lambda array: st.sampled_from([array, array.T, array[..., None][..., ::-1][..., 0]]))
keys = st.one_of(st.text(), st.integers(), st.tuples(st.integers(), st.text()))
values = st.recursive(
    scalars | any_array,
    lambda inner: st.one_of(
        st.lists(inner, max_size=3),
        st.lists(inner, max_size=3).map(tuple),
        st.dictionaries(keys, inner, max_size=3),
        st.builds(Pair, inner, inner),
    ),
    max_leaves=8,
)


def over_the_wire(value, memory=None):
    return codec.decode([bytes(frame) for frame in codec.encode(value, memory)], memory)


def assert_identical(found, expected):
    assert type(found) is type(expected)
    if isinstance(expected, dict):
        assert_identical(list(found.items()), list(expected.items()))
    elif isinstance(expected, (list, tuple)):
        for pair in zip(found, expected, strict=True):
            assert_identical(*pair)
    elif isinstance(expected, np.ndarray):
        assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
        assert found.tobytes() == expected.tobytes()
    else:
        assert repr(found) == repr(expected)


@given(values)
def test_nested_values_come_back_identical(value):
    lifted = []

    def leaf(array):
        lifted.append(array)
        return [trees.ARRAY, len(lifted) - 1]

    tree, received = over_the_wire([trees.lift(value, leaf), lifted])
    classes = {("Pair", *Pair._fields): Pair}
    assert_identical(trees.fill(tree, lambda leaf: received[leaf[1]], classes), value)


@pytest.mark.parametrize("dtype", TORCH_DTYPES, ids=str)
@pytest.mark.filterwarnings("ignore:ComplexHalf")
def test_every_torch_dtype_keeps_its_bits(dtype):
    raw = torch.randint(0, 2 if dtype is torch.bool else 256, (6, 4 * dtype.itemsize))
    whole = raw.to(torch.uint8).view(dtype)
    for tensor in (whole, whole.T, whole[::2, 1], whole[1, 1], whole[:0]):
        back = to_tensor(over_the_wire(to_array(tensor)), dtype_name(dtype))
        assert (back.dtype, back.shape) == (dtype, tensor.shape)
        assert to_array(back).tobytes() == to_array(tensor).tobytes()


def test_conjugate_and_negated_views_send_their_values():
    tensor = torch.randn(3, dtype=torch.complex64).conj()
    for view in (tensor, tensor.imag):
        assert torch.equal(to_tensor(over_the_wire(to_array(view))), view)


def test_a_view_sends_its_own_elements_not_its_storage():
    view = torch.zeros(1000, 1000)[:, 3]
    assert codec.size_of(codec.encode(to_array(view))) < 4100


@pytest.mark.parametrize("size", [codec.INLINE_BYTES // 8 + 1, codec.FRAME_BYTES // 8 * 2 + 5])
def test_large_arrays_travel_in_capped_frames_and_arrive_aligned(size):
    array = np.arange(size, dtype=np.float64)
    header, *frames = codec.encode(array)
    assert max(map(len, frames)) <= codec.FRAME_BYTES
    askew = [memoryview(bytearray(b"." + bytes(frame)))[1:] for frame in frames]
    back = codec.decode([header, *askew])
    assert back.flags.aligned and back.flags.writeable
    assert np.array_equal(back, array)


def test_arrays_in_shared_memory_travel_as_offsets():
    arena = Arena()
    array = arena.allocate(1 << 20)[4096:].view(np.float32)
    array[:] = np.arange(len(array))
    frames = codec.encode(array, arena)
    assert codec.size_of(frames) < 100
    assert np.array_equal(codec.decode(frames, SharedFile(arena.descriptor)), array)


def test_an_offset_outside_the_memory_is_refused():
    block = np.zeros(8192, np.uint8)
    frames = codec.encode(block[4096:], Space(block))
    with pytest.raises(ProtocolError, match="outside"):
        codec.decode(frames, Space(block[:5000]))
    with pytest.raises(ProtocolError, match="cannot read"):
        codec.decode(frames)


def test_a_block_is_reused_only_after_its_last_view_dies():
    arena = Arena()
    view = arena.allocate(100_000)[50:].view(np.int16)[::2]
    first = arena.locate(view) - 50
    assert arena.locate(arena.allocate(100_000)) != first
    del view
    assert arena.locate(arena.allocate(100_000)) == first


def test_idle_blocks_give_their_pages_back():
    arena = Arena()
    arena.allocate(1 << 22)[:] = 1
    assert os.fstat(arena.descriptor).st_blocks
    arena.trim(float("inf"))
    assert not os.fstat(arena.descriptor).st_blocks


def test_structure_that_contains_itself_is_walked_once():
    visits, cycle = [], [object()]
    cycle.append(cycle)
    with pytest.raises(ValueError, match="contains itself"):
        trees.lift(cycle, visits.append)
    assert len(visits) == 1
