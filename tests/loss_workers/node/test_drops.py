"""Parts that the trainer has dropped leave the workers, however many there are."""

import sys

import pytest
import torch

from lossfleet.protocol.tickets import MOST_DROPS


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_handles_dropped_at_every_step_do_not_pile_up_on_a_worker(local):
    def look_up(at, tables):
        with open("/proc/self/maps") as maps:
            return tables[at][0].item(), len(maps.readlines())

    task, count, mappings = local.task(look_up), 2 * MOST_DROPS, []
    for step in range(12):
        values = range(step * count, (step + 1) * count)
        tables = [local.share(torch.full((4096,), float(each))) for each in values]
        (first, mapped), (last, _) = task([0, count - 1], tables=tables)
        assert (first, last) == (values[0], values[-1])
        mappings.append(mapped)
    # A worker maps each handle's tensor apart.
    assert mappings[-1] - mappings[0] < 3 * count
