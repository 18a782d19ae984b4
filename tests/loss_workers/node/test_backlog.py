"""How a node shares its workers among trainers, on a simulated clock."""

import heapq
import itertools

import pytest

from lossfleet.loss_workers.backlog import Backlog, Trainer, Waiting
from lossfleet.protocol.messages import Chunk


def chunk(number=1, needs=(), worker=0):
    return Waiting(Chunk(number, 0, list(needs), {}, [], [], worker), b"")


def backlog_of(workers):
    backlog = Backlog()
    for worker in range(1, workers + 1):
        backlog.worker_free(worker, 0.0)
    return backlog


def shares(costs, depths, arrivals, workers=4, span=60.0):
    """Each trainer's part of the workers' time, from the last arrival on.

    A trainer keeps `depth` chunks at the node, each of which takes `cost` seconds.
    """
    backlog, order = backlog_of(workers), itertools.count()
    trainers = [Trainer(number, b"") for number in range(len(costs))]
    events = [(at, next(order), n, 0) for n, at in enumerate(arrivals) for _ in range(depths[n])]
    used = [0.0] * len(costs)
    while events[0][0] < max(arrivals) + span:
        now, _, number, worker = heapq.heappop(events)
        if worker:
            backlog.worker_free(worker, now)
        backlog.add(trainers[number], chunk(), now)
        while turn := backlog.next_turn():
            number = turn.trainer.session
            used[number] += costs[number] * (now >= max(arrivals))
            heapq.heappush(events, (now + costs[number], next(order), number, turn.worker))
    return [each / (workers * span) for each in used]


@pytest.mark.parametrize(
    ("costs", "depths", "arrivals"),
    [
        ([0.1, 0.1], [8, 8], [0, 0]),
        ([0.5, 0.02], [8, 8], [0, 0]),
        ([0.1, 0.1], [200, 8], [0, 0]),
        ([0.1, 0.1], [8, 8], [0, 300]),
        ([0.5, 0.1, 0.03], [8, 8, 8], [0, 10, 20]),
    ],
    ids=["alike", "long chunks", "deep queue", "latecomer", "three"],
)
def test_busy_trainers_get_equal_time(costs, depths, arrivals):
    assert shares(costs, depths, arrivals) == pytest.approx([1 / len(costs)] * len(costs), abs=0.03)


def test_time_that_one_trainer_cannot_use_goes_to_the_other():
    light, heavy = shares([0.1, 0.1], [1, 8], [0, 0])
    assert light > 0.12
    assert light + heavy == pytest.approx(1, abs=0.01)


def test_a_chunk_waits_for_its_parts_and_delays_no_other():
    backlog, trainer = backlog_of(2), Trainer(1, b"")
    backlog.add(trainer, chunk(1, needs=[7]), 0.0)
    backlog.add(trainer, chunk(2), 0.0)
    assert (backlog.next_turn().waiting.chunk.id, backlog.next_turn()) == (2, None)
    trainer.parts[7] = []
    assert backlog.next_turn().waiting.chunk.id == 1


def test_a_chunk_for_one_worker_waits_for_it_and_is_given_back_if_it_dies():
    backlog, trainer = backlog_of(2), Trainer(1, b"")
    for number in (1, 2):
        backlog.add(trainer, chunk(number, worker=2), 0.0)
    running = backlog.next_turn()
    assert (running.worker, backlog.next_turn()) == (2, None)
    assert backlog.worker_lost(2, 1.0) == (running, [chunk(2, worker=2)])
    assert (backlog.queued, backlog.running) == (0, {})
