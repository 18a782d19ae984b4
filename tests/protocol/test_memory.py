import contextlib
import itertools
import mmap
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lossfleet.protocol.errors import ProtocolError
from lossfleet.protocol.machine import system
from lossfleet.protocol.machine.memory import NODE, TRAINER, Arena, Machine, SharedFile

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="only Linux has this")


@pytest.fixture
def arena():
    return Arena(TRAINER)


def seen_by_another(arena):
    return SharedFile(arena.descriptor, arena.base)


VIEWS = {
    "slice": lambda block: block[50:].view(np.int16)[::2],
    "memoryview": lambda block: block.data[8:],
    "frombuffer": lambda block: np.frombuffer(block[64:].data, np.float32),
    "array on an array": lambda block: np.ndarray((4, 4), np.float64, block, 64),
    "array on a memoryview": lambda block: np.ndarray((4, 4), np.float64, block.data, 64),
    "tensor": lambda block: torch.from_numpy(block[64:].view(np.float32))[3:],
}


@pytest.mark.parametrize("name", VIEWS)
def test_a_block_is_reused_only_after_its_last_view_dies(arena, name):
    block, first = arena.allocate(100_000)
    view = VIEWS[name](block)
    del block
    other, second = arena.allocate(100_000)
    assert second != first
    del view
    assert arena.allocate(len(other))[1] == first


@given(st.lists(st.integers(0, 70_000) | st.sampled_from(["free", "trim"]), max_size=30))
def test_live_blocks_never_overlap_and_keep_their_bytes(steps):
    arena, live = Arena(NODE), {}
    for number, step in enumerate(steps, 1):
        if step == "trim":
            arena.trim(float("inf"))
        elif step != "free":
            live[number] = arena.allocate(step)
            live[number][0][:] = number
            assert len(live[number][0]) == step and live[number][1] % mmap.PAGESIZE == 0
        elif live:
            del live[list(live)[number % len(live)]]
    other = seen_by_another(arena)
    for number, (block, address) in live.items():
        assert (other.window(address, len(block)) == number).all()
    assert len({address for _, address in live.values()}) == len(live)


def test_threads_never_get_the_same_block(arena):
    def keeps_its_bytes(number):
        block, _ = arena.allocate(5000)
        block[:] = number % 256
        time.sleep(0)
        return (block == number % 256).all()

    with ThreadPoolExecutor(4) as threads:
        assert all(threads.map(keeps_its_bytes, range(1000)))


@on_linux
def test_only_idle_blocks_give_their_pages_back(arena):
    def resident():
        return os.fstat(arena.descriptor).st_blocks * 512

    (kept, _), (freed, address) = arena.allocate(1 << 22), arena.allocate(1 << 22)
    kept[:] = freed[:] = 1
    del freed
    arena.trim(time.monotonic())
    assert resident() == 2 << 22
    arena.trim(time.monotonic() + 60)
    assert resident() == 1 << 22 and kept.all()
    assert arena.allocate(1 << 22)[1] == address


def test_large_blocks_are_whole_for_a_process_that_mapped_the_file_while_it_was_small(arena):
    other, blocks = seen_by_another(arena), []
    for number, size in enumerate([100, 200 << 20, 64 << 20, 40 << 20, (64 << 20) + 1, 100], 1):
        block, address = arena.allocate(size)
        block[[0, -1]] = number
        blocks.append((block, address))
        # A small window first maps less than the block.
        head, whole = other.window(address, 1), other.window(address, size)
        assert head[0] == whole[0] == whole[-1] == number
        assert other.locate(head) == other.locate(whole) == address
        assert arena.locate(block[-1:]) == address + size - 1
    for (block, address), (_, following) in itertools.pairwise(blocks):
        assert address + len(block) <= following
    assert arena.locate(np.zeros(10)) is None


def test_a_block_too_large_to_map_is_refused_and_the_arena_goes_on(arena):
    with pytest.raises(MemoryError, match="cannot be mapped"):
        arena.allocate(1 << 52)
    block, address = arena.allocate(100)
    block[:] = 1
    assert address == TRAINER and seen_by_another(arena).window(address, 100).all()
    system.release_file(arena.descriptor)


def test_addresses_outside_the_files_are_refused(arena):
    node = Arena(NODE)
    (ours, here), (theirs, there) = node.allocate(8), arena.allocate(8)
    ours[:], theirs[:] = 1, 2
    machine, end = Machine(node, arena), os.fstat(arena.descriptor).st_size
    assert (machine.window(here, 8)[0], machine.window(there, 8)[0]) == (1, 2)
    for address, size in [(-1, 1), (end, 1), (end - 4, 8), (TRAINER + end, 0), (there, 1 << 60)]:
        with pytest.raises(ProtocolError, match="outside"):
            machine.window(address, size)
    with pytest.raises(ProtocolError, match="outside"):
        Machine(node, None).window(there, 8)


def test_a_write_to_a_copy_on_write_block_is_private_until_a_reset_undoes_it(arena):
    _, (block, address) = arena.allocate(100), arena.allocate(10_000)
    block[:] = 7
    other = seen_by_another(arena)
    private = other.copy_on_write(address, len(block))
    tensor = torch.from_numpy(private)
    tensor[5000:] += 1
    assert (block == 7).all() and private[-1] == 8
    assert other.locate(private) is None
    assert system.has_copied_pages(private) in (True, None)
    assert other.copy_on_write(address, len(block), private) is private
    assert (tensor == 7).all()
    assert not system.has_copied_pages(private)


@on_linux
def test_mappings_and_the_descriptor_last_as_long_as_their_users():
    def mappings():
        with open("/proc/self/maps") as lines:
            return sum(line.split()[4] == str(file.st_ino) for line in lines)

    def descriptors():
        """Of this file alone: other tests' fleets open and close their own meanwhile."""
        count = 0
        for number in os.listdir("/proc/self/fd"):
            with contextlib.suppress(OSError):
                count += os.path.samestat(os.fstat(int(number)), file)
        return count

    arena = Arena(NODE)
    file = os.fstat(arena.descriptor)
    block, address = arena.allocate(100)
    block[:] = 3
    private = arena.copy_on_write(address, 100)[1:]
    assert descriptors() == 1
    del arena
    assert descriptors() == 0
    assert (mappings(), block[0], private[0]) == (2, 3, 3)
    del block, private
    assert mappings() == 0
