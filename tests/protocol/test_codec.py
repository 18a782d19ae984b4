import collections
import struct

import msgpack
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from lossfleet.protocol import codec, trees
from lossfleet.protocol.errors import ProtocolError
from lossfleet.protocol.leaves import ObjectLeaf
from lossfleet.protocol.machine.memory import TRAINER, Arena, SharedFile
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
        return ObjectLeaf(len(lifted) - 1)

    tree, received = over_the_wire([trees.lift(value, leaf), lifted])
    classes = {("Pair", *Pair._fields): Pair}
    assert_identical(
        trees.fill(trees.read(tree), lambda leaf: received[leaf.position], classes), value
    )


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
    assert sum(map(len, codec.encode(to_array(view)))) < 4100


@pytest.mark.parametrize("size", [codec.INLINE_BYTES // 8 + 1, codec.FRAME_BYTES // 8 * 2 + 5])
def test_large_arrays_travel_in_capped_frames_and_arrive_aligned(size):
    array = np.arange(size, dtype=np.float64)
    header, *frames = codec.encode(array)
    assert max(map(len, frames)) <= codec.FRAME_BYTES
    askew = [memoryview(bytearray(b"." + bytes(frame)))[1:] for frame in frames]
    back = codec.decode([header, *askew])
    assert back.flags.aligned and back.flags.writeable
    assert np.array_equal(back, array)


@pytest.mark.parametrize(
    "value",
    [
        [np.full(3, number) for number in range(30_000)],
        [np.full(codec.INLINE_BYTES // 8 + number % 2, number) for number in range(100)],
        [list(range(300_000)), np.arange(100_000)],
        "text" * codec.FRAME_BYTES,
    ],
    ids=["tiny arrays", "arrays at the limit", "numbers", "text"],
)
def test_no_frame_is_above_the_cap_and_small_arrays_share_frames(value):
    frames = codec.encode(value)
    assert max(map(len, frames)) <= codec.FRAME_BYTES
    assert len(frames) < 100
    assert_identical(codec.decode(list(map(bytes, frames))), value)


@pytest.mark.parametrize("whole_frames", [1, 2])
def test_a_header_may_end_at_any_byte_of_a_frame(whole_frames):
    for short in range(12):
        value = bytes(whole_frames * codec.FRAME_BYTES - short)
        assert over_the_wire(value) == value


def test_a_message_that_lacks_any_one_frame_is_refused():
    frames = codec.encode([bytes(2 * codec.FRAME_BYTES), np.arange(100_000)])
    for lost in range(len(frames)):
        with pytest.raises(ProtocolError):
            codec.decode(frames[:lost] + frames[lost + 1 :])


@pytest.mark.parametrize("value", [object(), {1}, np.array([None]), np.zeros(1, "i4,i4")])
def test_only_plain_data_is_sent(value):
    with pytest.raises(TypeError, match="not plain data"):
        codec.encode(value)


def extension(code, name, shape, elements=b"", place=0, position=0):
    start = struct.pack("<BBBQ", place, len(name), len(shape), position)
    descriptor = start + name + struct.pack(f"<{len(shape)}Q", *shape)
    return msgpack.packb(msgpack.ExtType(code, descriptor + elements))


@pytest.mark.parametrize(
    "name", [b"", b"|O", b"|V8", b"<i4,O", b"<(2,)i4", b"<f3", b"<M8[s/0]", b"<m8[0s]", b"\xff"]
)
def test_only_plain_dtypes_are_read(name):
    with pytest.raises(ProtocolError):
        codec.decode([extension(0, name, [1], bytes(8))])


@pytest.mark.parametrize("name", [b"|S0", b"<U0"])
def test_elements_of_no_size_cannot_make_a_huge_array(name):
    with pytest.raises(ProtocolError):
        codec.decode([extension(0, name, [1 << 50])])


def test_a_scalar_that_is_no_text_is_refused():
    with pytest.raises(ProtocolError):
        codec.decode([extension(1, b"<U1", [], b"\xff" * 4)])


@pytest.mark.parametrize(
    ("place", "position", "length", "cause"),
    [
        (0, 0, 1 << 40, "needs"),
        (1, 1, 1 << 40, "needs"),
        (1, 1, 9, "needs"),
        (1, 7, 8, "cut or malformed"),
        (1, 0, 8, "cannot read"),
        (2, TRAINER, 1 << 40, "outside"),
        (2, TRAINER - 4, 8, "outside"),
        (2, (1 << 64) - 1, 8, "outside"),
        (3, 0, 8, "cannot read"),
    ],
)
def test_declared_shape_and_offset_are_checked_against_the_bytes(place, position, length, cause):
    arena = Arena(TRAINER)
    arena.allocate(64)
    with pytest.raises(ProtocolError, match=cause):
        codec.decode([extension(0, b"|u1", [length], b"", place, position), bytes(8)], arena)


def test_arrays_in_shared_memory_travel_as_offsets():
    arena = Arena(TRAINER)
    array = arena.allocate(1 << 20)[0][4096:].view(np.float32)
    array[:] = np.arange(len(array))
    frames = codec.encode(array, arena)
    assert sum(map(len, frames)) < 100
    assert np.array_equal(codec.decode(frames, SharedFile(arena.descriptor, TRAINER)), array)
    with pytest.raises(ProtocolError, match="cannot read"):
        codec.decode(frames)
    for other in (array[::2], array[::-1], array.copy()):
        assert np.array_equal(over_the_wire(other, arena), other)


def test_structure_that_contains_itself_is_walked_once():
    visits, cycle = [], [object()]
    cycle.append(cycle)
    with pytest.raises(ValueError, match="contains itself"):
        trees.lift(cycle, visits.append)
    assert len(visits) == 1
