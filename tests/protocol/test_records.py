import random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lossfleet.protocol import codec, records
from lossfleet.protocol.errors import ProtocolError

arrays = st.builds(
    lambda count, dtype, step: np.arange(count).astype(dtype)[::step],
    st.sampled_from([0, 1, 127, 128, 1023, 1024, 1025, 5000]),
    st.sampled_from(["u1", "f2", "f8", "c16", "M8[s]"]),
    st.sampled_from([1, -1, 3]),
)


def laid_out(*values, packer=None):
    """The block, and where each record starts."""
    packed = list(map((packer or records.Packer()).pack, values))
    starts = np.cumsum([0, *(sum(map(len, pieces)) for pieces in packed)]).tolist()
    block = np.full(starts[-1], 0xFF, np.uint8)
    records.lay_out([piece for pieces in packed for piece in pieces], block)
    return block, starts


@given(st.lists(st.lists(arrays | st.text() | st.integers(), max_size=4), max_size=4))
def test_records_read_back_together_and_each_alone(values):
    block, starts = laid_out(*values)
    np.testing.assert_equal(list(records.read_all(block)), values)
    for value, start, stop in zip(values, starts, starts[1:], strict=False):
        np.testing.assert_equal(records.read(block, start), value)
        np.testing.assert_equal(records.read(block[start:stop].copy()), value)


def test_large_arrays_are_not_copied_in_packing_or_reading():
    odd, wide = np.ones(1025, np.uint8), np.ones(300, np.complex128)
    assert any(np.shares_memory(piece, wide) for piece in records.Packer().pack(wide)[1:])
    block, _ = laid_out("x", [odd, wide])
    for array in list(records.read_all(block))[1]:
        assert np.shares_memory(array, block) and array.flags.aligned


def test_a_header_as_long_as_a_frame_is_one_record():
    values = [bytes(codec.FRAME_BYTES - short) for short in range(8)]
    assert list(records.read_all(laid_out(*values)[0])) == values


def test_blanked_records_are_passed_over():
    block, starts = laid_out(0, np.ones(500), 2, 3)
    records.blank(block[starts[1] : starts[3]])
    assert list(records.read_all(block)) == [0, 3]


def test_a_value_that_cannot_be_packed_leaves_nothing_in_the_next_record():
    packer, value = records.Packer(), [np.arange(500)]
    with pytest.raises(TypeError, match="not plain data"):
        packer.pack([np.ones(700), object()])
    assert np.array_equal(laid_out(value, packer=packer)[0], laid_out(value)[0])


@pytest.mark.parametrize("read", [records.read, lambda block: list(records.read_all(block))])
def test_a_record_cut_anywhere_is_refused(read):
    block, _ = laid_out(["text", np.ones(128)])
    for length in range(1, len(block)):
        with pytest.raises(ProtocolError):
            read(block[:length])


def test_an_array_cannot_reach_into_the_next_record():
    block, starts = laid_out(np.ones(128), np.ones(128))
    block[8:16].view("<u8")[0] = starts[1] - 16
    with pytest.raises(ProtocolError, match="outside their record"):
        records.read(block)


def test_mutated_records_are_read_or_refused():
    value = {"small": np.arange(3), "large": np.ones(128), "rest": [2j, np.float32(3), 1 << 70]}
    original, starts = laid_out([0, value], [1, value])
    generator, refused = random.Random(0), set()
    for _ in range(2000):
        block = original.copy()
        for _ in range(generator.randint(1, 3)):
            at = generator.choice(starts[:2]) + generator.randrange(180)
            block[at] = generator.randrange(256)
        try:
            refused.add(not list(records.read_all(block)))
        except ProtocolError:
            refused.add(True)
    assert refused == {True, False}
