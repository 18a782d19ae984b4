"""A node's workers share each tape, whatever happens to the one that records it."""

import os
import signal
from pathlib import Path

import psutil
import pytest
import torch
from tapes import against_loop, batch, recurrence, replayed_in, warm

import lossfleet
from lossfleet.loss_workers.evaluate.compile import folder, known

pytestmark = pytest.mark.filterwarnings("error:.*cannot be compiled")


def mapped_tapes(process):
    return {each.path for each in process.memory_maps() if each.path.endswith(".tape")}


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(psutil.Process, "memory_maps"), reason="it reads processes' maps")
def test_workers_map_one_copy_which_outlives_them_and_ends_with_the_fleet():
    with lossfleet.Fleet(2) as fleet:
        criterion = fleet.loss(recurrence, compile=True)
        template = psutil.Process(fleet.map(lambda _: os.getppid(), [0])[0])

        def until_both_replay():
            for _ in range(50):
                warm(fleet, lambda: against_loop(criterion, recurrence, *batch()))
                if all(tapes := [*map(mapped_tapes, template.children())]) and len(tapes) == 2:
                    return tapes
            pytest.fail("one worker has run every sample")

        first, second = until_both_replay()
        assert first == second
        [path] = first
        template.children()[0].kill()
        assert until_both_replay() == [{path}, {path}]
        root = Path(path).parents[1]
        assert len([*root.rglob("*.tape")]) == 1
    assert not root.exists()


@pytest.mark.slow
def test_a_worker_that_dies_in_a_recording_costs_no_sample(local):
    def fn(x, target):
        # Only a recording runs under a dispatch mode.
        if torch._C._len_torch_dispatch_stack():
            os.kill(os.getpid(), signal.SIGKILL)
        return recurrence(x, target)

    criterion = local.loss(fn, compile=True)
    with pytest.warns(UserWarning, match="its worker died while fn was being recorded") as caught:
        for _ in range(60):
            against_loop(criterion, fn, *batch())
            if caught:
                break


def test_a_claim_that_is_held_makes_nobody_wait(tmp_path):
    first, second = (folder.KeyFolder(str(tmp_path / "tapes"), b"key") for _ in range(2))
    with first.claim() as has_first, second.claim() as has_second:
        assert (has_first, has_second) == (True, False)
    with second.claim() as has_second:
        assert has_second


def test_a_folder_that_others_can_write_is_not_used(tmp_path):
    tmp_path.chmod(0o777)
    with pytest.raises(PermissionError), folder.KeyFolder(str(tmp_path), b"key").claim():
        pass


def test_the_least_recently_used_tapes_go_first(monkeypatch):
    with lossfleet.Fleet(0) as fleet:
        criterion = fleet.loss(recurrence, compile=True)

        def replays(steps):
            return replayed_in(fleet, lambda: criterion(*batch(4, steps))) > 0

        monkeypatch.setattr(folder, "MOST_TAPES", 2)
        monkeypatch.setattr(known, "MOST_TAPES", 2)
        for steps in 2, 3, 2, 4:
            warm(fleet, lambda: criterion(*batch(steps=steps)))  # noqa: B023
        assert [replays(steps) for steps in (2, 3, 4)] == [True, False, True]
