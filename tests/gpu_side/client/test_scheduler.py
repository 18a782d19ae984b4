"""The scheduler, in memory: any order of events ends each sample once, in chunks of a fit size."""

import heapq
import itertools
import random
import statistics
from collections import Counter, deque

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from lossfleet.gpu_side.client.assignments import Failure, KeptChunk, RequestState
from lossfleet.gpu_side.client.scheduler import (
    AbortChunk,
    FinishRequest,
    Retry,
    Scheduler,
    Send,
    Skip,
)
from lossfleet.protocol.cost import Timing
from lossfleet.protocol.messages import GONE, NODE_CRASH, RAISED
from lossfleet.protocol.sums import block_size

picks = st.integers(0, 1000)


def pick(items, number):
    items = list(items)
    return items[number % len(items)]


def drained(scheduler):
    while scheduler.instructions:
        yield scheduler.instructions.popleft()


def timing_of(times):
    return Timing(len(times), sum(times), sum(each**2 for each in times))


def is_subtree(chunk):
    block, units = chunk.request.block, chunk.request.units
    widths = (block << level for level in range(10))
    return any(chunk.start % w == 0 and chunk.stop == min(units, chunk.start + w) for w in widths)


class Cluster(RuleBasedStateMachine):
    """Plays the nodes, and keeps books of its own from the instructions alone."""

    def __init__(self):
        super().__init__()
        self.scheduler, self.now = Scheduler(itertools.count(1)), 0.0
        self.numbers, self.workers, self.speeds = itertools.count(1), {}, {}
        self.flying, self.live, self.guilty, self.graphs = {}, {}, {}, {}

    def obey(self):
        for instruction in drained(self.scheduler):
            subject = instruction[0]
            if type(instruction) is Send:
                self.check_send(subject)
                self.flying[subject.id] = subject
            elif type(instruction) is AbortChunk:
                del self.flying[subject.id]
            elif type(instruction) is Retry:
                assert subject.node not in self.workers
            elif type(instruction) is Skip:
                assert subject.skip
            else:
                self.check_finish(subject, self.live.pop(subject))

    def check_send(self, chunk):
        request = chunk.request
        assert request in self.live and self.workers[chunk.node] and chunk.start < chunk.stop
        if chunk.follows:
            # It has no inputs, so it is of use only where its graphs are.
            assert (
                KeptChunk(chunk.follows, chunk.node, chunk.start, chunk.stop)
                in self.graphs[request]
            )
        else:
            assert chunk.stop - chunk.start <= max(request.max_units, request.block)
        assert not request.block or chunk.is_suspect or is_subtree(chunk)
        neighbours = [each for each in self.flying.values() if each.node == chunk.node]
        assert not any(
            each.is_suspect or chunk.is_suspect for each in neighbours if not each.request.failure
        )

    def check_finish(self, request, ended):
        if request.failure:
            how, unit = request.failure.how, request.failure.unit
            assert how in (GONE, NODE_CRASH) or unit == min(self.guilty[request])
        else:
            assert not self.guilty[request] and ended == Counter(range(request.units))

    @rule(
        units=st.integers(1, 40),
        block=st.sampled_from([0, 0, 1, 3]),
        max_units=st.sampled_from([1, 5, 1 << 30]),
        skip=st.booleans(),
        graphs=st.lists(st.integers(1, 4), max_size=3),
    )
    def submit(self, units, block, max_units, skip, graphs):
        request, width = RequestState(units, self.speeds, 0, block, max_units), 16 * (block or 1)
        request.skip = skip
        self.live[request], self.guilty[request] = Counter(), set()
        self.graphs[request] = [
            KeptChunk(1000 + start, node, start, min(units, start + width))
            for start, node in zip(range(0, units, width), itertools.cycle(graphs))
        ]
        self.scheduler.submitted(request, self.graphs[request], self.now)
        self.obey()

    @rule(workers=st.integers(1, 3))
    def join(self, workers):
        node = next(self.numbers)
        self.workers[node] = workers
        self.scheduler.node_changed(node, workers, self.now)
        self.obey()

    @precondition(lambda self: self.workers)
    @rule(number=picks)
    def drain(self, number):
        node = pick(self.workers, number)
        self.workers[node] = 0
        self.scheduler.node_changed(node, 0, self.now)
        self.obey()

    @precondition(lambda self: self.workers)
    @rule(number=picks)
    def leave(self, number):
        node = pick(self.workers, number)
        del self.workers[node]
        self.flying = {key: chunk for key, chunk in self.flying.items() if chunk.node != node}
        self.scheduler.node_left(node, "unplugged", self.now)
        self.obey()

    @precondition(lambda self: self.flying)
    @rule(number=picks)
    def begin(self, number):
        self.scheduler.chunk_begun(pick(self.flying.values(), number), self.now)
        self.obey()

    @precondition(lambda self: self.flying)
    @rule(number=picks, seconds=st.sampled_from([1e-5, 0.01, 3.0]))
    def succeed(self, number, seconds):
        chunk = self.flying.pop(pick(self.flying, number))
        units = range(chunk.start, chunk.stop)
        self.live[chunk.request].update(() if chunk.is_trial else units)
        self.scheduler.chunk_done(chunk, timing_of([seconds] * len(units)), None, self.now)
        self.obey()

    @precondition(lambda self: self.flying)
    @rule(number=picks, which=picks)
    def fail(self, number, which):
        chunk = self.flying.pop(pick(self.flying, number))
        unit = pick(range(chunk.start, chunk.stop), which)
        self.guilty[chunk.request].add(unit)
        failure = Failure(unit, RAISED, "", chunk.node)
        self.scheduler.chunk_done(chunk, (0, 0.0, 0.0), failure, self.now)
        self.obey()

    @precondition(lambda self: self.live)
    @rule(number=picks)
    def cancel(self, number):
        request = pick(self.live, number)
        del self.live[request]
        self.scheduler.cancelled(request, self.now)
        self.obey()

    @rule(seconds=st.sampled_from([0.01, 1.0]))
    def wait(self, seconds):
        self.now += seconds
        self.scheduler.time_passed(self.now)
        self.obey()

    @invariant()
    def each_unit_is_in_one_place(self):
        assert all(chunk.request in self.live for chunk in self.flying.values())
        for request, ended in self.live.items():
            spans = [
                (c.start, c.stop)
                for c in self.flying.values()
                if c.request is request and not c.is_trial
            ]
            if request.suspects and not request.block:
                spans += [(unit, unit + 1) for unit in request.suspects.waiting]
            others = Counter(unit for span in [*spans, *request.queue] for unit in range(*span))
            assert request.failure or ended + others == Counter(range(request.units))

    @invariant()
    def nothing_waits_while_all_nodes_are_idle(self):
        assert self.flying or not self.live or not any(self.workers.values())

    def teardown(self):
        self.join(1)
        while self.flying:
            self.succeed(0, 1e-3)
        assert not self.live


TestCluster = Cluster.TestCase
TestCluster.settings = settings(max_examples=80, stateful_step_count=50)


def simulate(seconds, nodes, speeds, **options):
    """The sizes of each node's chunks, and the time at which the last ends.

    A node is its number of workers and its speed. It deals single samples to free workers.
    """
    scheduler, now, events = Scheduler(itertools.count(1)), 0.0, []
    free = {node: [0.0] * workers for node, (workers, _) in enumerate(nodes, 1)}
    sizes = [[] for _ in nodes]
    for node, workers in free.items():
        scheduler.node_changed(node, len(workers), now)
    scheduler.submitted(RequestState(len(seconds), speeds, 0, **options), [], now)
    while True:
        for chunk, *_ in (each for each in drained(scheduler) if type(each) is Send):
            times = [each / nodes[chunk.node - 1][1] for each in seconds[chunk.start : chunk.stop]]
            workers, ends = free[chunk.node], []
            if not chunk.begun:
                heapq.heappush(events, (max(now, workers[0]), chunk.id, 0, chunk, None))
            for each in times:
                ends.append(max(now, workers[0]) + each)
                heapq.heapreplace(workers, ends[-1])
            heapq.heappush(events, (max(ends), chunk.id, 1, chunk, times))
            sizes[chunk.node - 1].append(len(times))
        if not events:
            return sizes, now
        now, _, _, chunk, times = heapq.heappop(events)
        if times:
            scheduler.chunk_done(chunk, timing_of(times), None, now)
        else:
            scheduler.chunk_begun(chunk, now)


def once_warm(seconds, nodes, **options):
    speeds = {}
    return deque((simulate(seconds, nodes, speeds, **options) for _ in range(3)), 1)[0]


def test_samples_of_unknown_cost_start_with_one_for_each_worker():
    sizes, _ = simulate([0.01] * 400, [(4, 1), (8, 1)], {})
    assert [each[0] for each in sizes] == [4, 8]
    assert max(sizes[0]) > 4


def test_a_short_call_is_one_chunk_a_node():
    assert once_warm([1e-4] * 300, [(16, 1), (64, 1), (20, 1)])[0] == [[48], [192], [60]]


def test_a_chunk_is_about_a_second_or_one_sample_a_worker():
    assert max(once_warm([0.1] * 500, [(4, 1)])[0][0]) in (36, 40)
    assert max(once_warm([3.0] * 50, [(4, 1)])[0][0]) == 4


def test_chunks_of_large_samples_keep_to_their_limit():
    assert max(once_warm([1e-5] * 256, [(2, 1)], max_units=10)[0][0]) == 10


@pytest.mark.parametrize("seed", range(5))
def test_stragglers_leave_no_worker_idle(seed):
    generator = random.Random(seed)
    seconds = [generator.lognormvariate(1, 1.2) for _ in range(2000)]
    _, end = simulate(seconds, [(16, 1), (16, 1)], {})
    assert end < 1.05 * sum(seconds) / 32 + max(seconds)


def test_nodes_of_different_speeds_end_together():
    _, end = once_warm([0.01] * 30_000, [(8, 1), (8, 1), (8, 0.25)])
    assert end < 1.03 * 300 / 18


def test_a_node_too_slow_for_one_sample_is_tried_ever_more_rarely_until_it_recovers():
    speeds, seconds = {}, [0.005] * 32
    calls = [simulate(seconds, [(4, 1), (4, 0.02)], speeds) for _ in range(60)]
    tried = [number for number, (sizes, _) in enumerate(calls) if number and sizes[1]]
    gaps = [later - earlier for earlier, later in itertools.pairwise(tried)]
    assert len(tried) == 3 and gaps[1] > 3 * gaps[0]
    assert all(calls[number][0][1] == [1] for number in tried)
    assert statistics.median(end for _, end in calls) == pytest.approx(0.04)
    sizes, _ = [simulate(seconds, [(4, 1), (4, 1)], speeds) for _ in range(200)][-1]
    assert sizes == [[16], [16]]


@pytest.mark.parametrize("count", [1, 15, 16, 100, 1000, 1_000_000])
def test_fixed_blocks_are_enough_to_share_and_few_enough_to_sum(count):
    assert min(count, 8) <= len(range(0, count, block_size(count))) <= 128


def test_failure_names_the_first_sample_as_the_plain_loop_would():
    scheduler, request = Scheduler(itertools.count(1)), RequestState(2, {}, 0)
    for node in (1, 2):
        scheduler.node_changed(node, 1, 0.0)
    scheduler.submitted(request, [], 0.0)
    (first,), (second,) = drained(scheduler)
    scheduler.chunk_done(second, (1, 0.0, 0.0), Failure(1, RAISED, "", 2), 0.0)
    assert not scheduler.instructions
    scheduler.chunk_done(first, Timing(1), Failure(0, RAISED, "", 1), 0.1)
    assert (list(scheduler.instructions), request.failure.unit) == ([FinishRequest(request)], 0)


def test_chunk_that_brings_down_every_node_is_given_up():
    scheduler, request = Scheduler(itertools.count(1)), RequestState(1, {}, 2)
    scheduler.submitted(request, [], 0.0)
    for node in range(1, 50):
        scheduler.node_changed(node, 1, 0.0)
        scheduler.node_left(node, "unplugged", 0.0)
    assert (request.failure.how, request.failure.text) == (GONE, "unplugged")


def run_with_a_killer(killers, nodes=8, drains=False, died=True, begins=True, **options):
    """Each chunk that holds one of `killers` ends its node. Returns how the request fared."""
    scheduler, request = Scheduler(itertools.count(1)), RequestState(24, {}, 0, **options)
    flying, ran, skipped = deque(), Counter(), []
    for node in range(nodes):
        scheduler.node_changed(node, 4, 0.0)
    scheduler.submitted(request, [], 0.0)
    while True:
        for instruction in drained(scheduler):
            if type(instruction) is Send:
                flying.append(instruction.chunk)
            elif type(instruction) is Skip:
                skipped.append(instruction.failure.unit)
        if request.over or not flying:
            return request.failure, nodes - len(scheduler.nodes), skipped, ran
        if (chunk := flying.popleft()).node not in scheduler.nodes:
            continue
        units = set(range(chunk.start, chunk.stop)).difference(skipped)
        if begins:
            scheduler.chunk_begun(chunk, 0.0)
        if units.isdisjoint(killers):
            ran.update(() if chunk.is_trial else units)
            scheduler.chunk_done(chunk, timing_of([0.01] * len(units)), None, 0.0)
        else:
            scheduler.node_changed(chunk.node, 0 if drains else 4, 0.0)
            scheduler.node_left(chunk.node, "unplugged", 0.0, died)


@pytest.mark.parametrize("block", [0, 4])
def test_a_sample_that_kills_nodes_is_blamed_at_the_third(block):
    failure, deaths, *_ = run_with_a_killer({9}, block=block)
    assert (failure.unit, failure.how, deaths) == (9, NODE_CRASH, 3)
    failure, deaths, skipped, ran = run_with_a_killer({9, 22}, block=block, skip=True)
    assert (failure, sorted(skipped)) == (None, [9, 22]) and deaths <= 6
    assert ran == Counter(set(range(24)) - {9, 22})


@pytest.mark.parametrize("excuse", [{"drains": True}, {"died": False}, {"begins": False}], ids=str)
def test_no_sample_is_blamed_for_nodes_that_were_going_anyway(excuse):
    failure, _, skipped, _ = run_with_a_killer({9}, nodes=30, skip=True, **excuse)
    assert (failure.how, skipped) == (GONE, [])
