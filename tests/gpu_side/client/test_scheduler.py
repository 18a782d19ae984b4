"""The scheduler, in memory: any order of events ends each sample once, in chunks of a fit size."""

import heapq
import itertools
import random
from collections import Counter

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from lossfleet.gpu_side.scheduler import Abort, Accept, Finish, Job, Scheduler, Send, Span
from lossfleet.gpu_side.sizing import Cost, fixed_block
from lossfleet.protocol.messages import CRASH, GONE, TIMEOUT
from lossfleet.protocol.work import RAISED, UNLOADABLE

picks = st.integers(0, 1000)


def pick(items, number):
    items = list(items)
    return items[number % len(items)]


def units_of(sent):
    return [unit for unit in range(sent.span.start, sent.span.stop) if unit not in sent.omit]


class Cluster(RuleBasedStateMachine):
    """Plays the hosts, and keeps books of its own from the instructions alone."""

    def __init__(self):
        super().__init__()
        self.scheduler, self.now = Scheduler(), 0.0
        self.names = itertools.count(1)
        self.hosts = {}  # name: (slots, remote)
        self.flying, self.landed, self.aborted = {}, [], set()
        self.live = {}  # job: how often each unit has ended
        self.omitted, self.guilty, self.crashes = {}, {}, Counter()
        self.cost = Cost()

    def obey(self, instructions, failed=()):
        for order in instructions:
            if type(order) is Send:
                self.check_send(order)
                self.flying[order.chunk] = order
            elif type(order) is Accept:
                self.live[order.sent.job].update(set(units_of(order.sent)).difference(failed))
            elif type(order) is Abort:
                assert order.sent.chunk not in self.aborted
                self.aborted.add(order.sent.chunk)
            elif type(order) is Finish:
                self.check_finish(order.job, self.live.pop(order.job))

    def check_send(self, sent):
        job, span, (slots, remote) = sent.job, sent.span, self.hosts[sent.host]
        assert job in self.live
        assert span.start < span.stop
        assert self.load(sent.host) < slots * (2 if remote else 1)
        assert not set(units_of(sent)) & (self.omitted[job] | job.skipped.keys())
        if job.fixed or span.host:
            assert (span.start, span.stop) in [(each.start, each.stop) for each in job.spans]
        else:
            assert span.stop - span.start <= job.most
        # A pinned chunk has no inputs, so it is of use only where its graphs are.
        assert not span.host or (span.host == sent.host and span in job.spans)

    def check_finish(self, job, ended):
        if job.failure:
            assert job.failure.outside_samples or job.failure.unit in self.guilty[job]
        else:
            assert job.skipped.keys() == self.guilty[job]
            ended.update([*job.skipped, *self.omitted[job]])
            assert ended == Counter(range(job.spans[-1].stop))

    def load(self, host):
        return sum(sent.host == host for sent in self.flying.values())

    def land(self, number):
        self.landed.append(self.flying.pop(pick(self.flying, number)))
        return self.landed[-1]

    @rule(
        sizes=st.lists(st.tuples(st.integers(1, 9), st.integers(0, 4)), min_size=1, max_size=4),
        retries=st.integers(0, 2),
        skip=st.booleans(),
        fixed=st.booleans(),
        most=st.sampled_from([1, 3, 1 << 62]),
        omit=st.sets(st.integers(0, 9), max_size=2),
    )
    def submit(self, sizes, retries, skip, fixed, most, omit):
        edges = [0, *itertools.accumulate(size for size, _ in sizes)]
        spans = [Span(edges[at], edges[at + 1], host, host) for at, (_, host) in enumerate(sizes)]
        omit = {unit for unit in omit if unit < edges[-1]}
        job = Job(spans, self.cost, retries, skip, fixed, most, set(omit))
        self.live[job], self.omitted[job], self.guilty[job] = Counter(), omit, set()
        self.obey(self.scheduler.submitted(job))

    @rule(slots=st.integers(1, 3), remote=st.booleans())
    def join(self, slots, remote):
        name = next(self.names)
        self.hosts[name] = slots, remote
        self.obey(self.scheduler.host_changed(name, slots, remote))

    @precondition(lambda self: self.hosts)
    @rule(number=picks, slots=st.sampled_from([0, 0, 1, 4]))
    def drain_or_resize(self, number, slots):
        name = pick(self.hosts, number)
        self.hosts[name] = slots, self.hosts[name][1]
        self.obey(self.scheduler.host_changed(name, *self.hosts[name]))

    @precondition(lambda self: self.hosts)
    @rule(number=picks)
    def leave(self, number):
        name = pick(self.hosts, number)
        del self.hosts[name]
        for chunk in [chunk for chunk, sent in self.flying.items() if sent.host == name]:
            self.landed.append(self.flying.pop(chunk))
        self.obey(self.scheduler.host_left(name, "unplugged", self.now))

    @precondition(lambda self: self.flying)
    @rule(number=picks, seconds=st.sampled_from([1e-6, 1e-3, 1.0]))
    def succeed(self, number, seconds):
        sent = self.land(number)
        count = len(units_of(sent))
        timing = count, count * seconds, count * seconds**2
        self.obey(self.scheduler.chunk_done(sent.host, sent.chunk, timing, [], self.now))

    @precondition(lambda self: self.flying)
    @rule(number=picks, which=picks, how=st.sampled_from([RAISED, RAISED, RAISED, UNLOADABLE]))
    def fail(self, number, which, how):
        sent = self.land(number)
        failed = [pick(units_of(sent), which)] if units_of(sent) else []
        self.guilty[sent.job].update(failed)
        failures = [(unit, how, "") for unit in failed]
        done = self.scheduler.chunk_done(sent.host, sent.chunk, (0, 0.0, 0.0), failures, self.now)
        self.obey(done, failed)

    @precondition(lambda self: self.flying)
    @rule(number=picks, which=picks, fault=st.sampled_from([CRASH, CRASH, TIMEOUT, GONE]))
    def lose(self, number, which, fault):
        sent = self.land(number)
        job, unit = sent.job, pick([*units_of(sent), -1], which)
        if unit >= 0 and fault != GONE:
            self.crashes[job, unit] += 1
            if fault == TIMEOUT or self.crashes[job, unit] > job.retries:
                self.guilty[job].add(unit)
        self.obey(self.scheduler.chunk_lost(sent.host, sent.chunk, unit, fault, "", self.now))

    @precondition(lambda self: self.landed)
    @rule(number=picks)
    def repeat(self, number):
        sent = pick(self.landed, number)
        self.assert_ignored(sent.host, sent)

    @precondition(lambda self: self.flying)
    @rule(number=picks)
    def answer_from_the_wrong_host(self, number):
        sent = pick(self.flying.values(), number)
        self.assert_ignored(sent.host + 1, sent)

    def assert_ignored(self, host, sent):
        assert not self.scheduler.chunk_done(host, sent.chunk, (1, 1.0, 1.0), [], self.now)
        assert not self.scheduler.chunk_lost(host, sent.chunk, sent.span.start, CRASH, "", self.now)

    @precondition(lambda self: self.omitted)
    @rule(number=picks)
    def cancel(self, number):
        job = pick(self.omitted, number)
        self.live.pop(job, None)
        self.obey(self.scheduler.cancelled(job))

    @rule()
    def wait(self):
        self.now += 1
        self.obey(self.scheduler.time_passed(self.now))
        assert not any(job.failure for job in self.live)

    @invariant()
    def no_sample_has_ended_or_runs_twice(self):
        for job, ended in self.live.items():
            flying = [sent for sent in self.flying.values() if sent.job is job]
            counts = ended + Counter(unit for sent in flying for unit in units_of(sent))
            assert set(counts.values()) <= {1}

    @invariant()
    def chunks_of_ended_jobs_are_aborted(self):
        assert self.flying == self.scheduler.flights
        for chunk, sent in self.flying.items():
            assert (chunk in self.aborted) == (sent.job not in self.live)

    @invariant()
    def no_worker_idles_while_samples_wait(self):
        if any(job.queue for job in self.live):
            assert all(self.load(name) >= slots for name, (slots, _) in self.hosts.items())

    def teardown(self):
        """With one sound host, every call ends."""
        self.join(1, False)
        while self.flying:
            self.succeed(0, 1e-3)
        assert not self.live


TestCluster = Cluster.TestCase
TestCluster.settings = settings(max_examples=80, stateful_step_count=50)


def simulate(seconds, speeds, cost, remote=False, **options):
    """The chunks that hosts of one worker each are sent, and the time at which the last ends."""
    scheduler, now, sent, ends = Scheduler(), 0.0, [], []
    free = dict.fromkeys(range(1, len(speeds) + 1), 0.0)
    for host in free:
        scheduler.host_changed(host, 1, remote)
    orders = scheduler.submitted(Job([Span(0, len(seconds))], cost, 0, **options))
    while True:
        for order in (order for order in orders if type(order) is Send):
            times = [seconds[unit] / speeds[order.host - 1] for unit in units_of(order)]
            free[order.host] = max(now, free[order.host]) + sum(times)
            heapq.heappush(ends, (free[order.host], order.chunk, order.host, times))
            sent.append(order)
        if not ends:
            return [len(units_of(order)) for order in sent], now
        now, chunk, host, times = heapq.heappop(ends)
        timing = len(times), sum(times), sum(each**2 for each in times)
        orders = scheduler.chunk_done(host, chunk, timing, [], now)


def once_warm(seconds, speeds, **options):
    cost = Cost()
    return [simulate(seconds, speeds, cost, **options) for _ in range(3)][-1]


def test_samples_of_unknown_cost_start_one_at_a_time():
    sizes, _ = simulate([0.01] * 100, [1] * 4, Cost())
    assert sizes[:4] == [1] * 4
    assert max(sizes) > 1


def test_cheap_samples_take_one_chunk_a_worker():
    assert once_warm([1e-5] * 256, [1] * 4)[0] == [64] * 4


def test_chunks_shrink_toward_the_end_of_a_call():
    sizes, _ = once_warm([0.004] * 512, [1] * 4)
    assert sizes == sorted(sizes, reverse=True)
    assert sizes[0] > 10 * sizes[-1]


def test_death_wastes_at_most_half_a_second_or_one_sample():
    assert max(once_warm([0.1] * 500, [1] * 2)[0]) <= 5
    assert max(once_warm([3.0] * 50, [1] * 2)[0]) == 1


def test_chunks_of_large_samples_keep_to_their_limit():
    assert max(once_warm([1e-5] * 256, [1] * 2, most=10)[0]) == 10


@pytest.mark.parametrize("seed", range(5))
def test_uneven_samples_end_nearly_together(seed):
    generator = random.Random(seed)
    seconds = [generator.expovariate(200) for _ in range(512)]
    sizes, end = once_warm(seconds, [1] * 8)
    assert end < sum(seconds) / 8 + max(seconds)
    assert len(sizes) < len(seconds) / 3


def test_slow_node_does_not_hold_up_a_call():
    _, end = once_warm([0.01] * 3000, [1, 1, 0.25], remote=True)
    assert end < 1.15 * 30 / 2.25


@pytest.mark.parametrize("count", [1, 15, 16, 100, 1000, 1_000_000])
def test_fixed_blocks_are_enough_to_share_and_few_enough_to_sum(count):
    assert min(count, 8) <= len(range(0, count, fixed_block(count))) <= 128


def test_failure_names_the_first_sample_as_the_plain_loop_would():
    scheduler, job = Scheduler(), Job([Span(0, 2)], Cost(), 0)
    scheduler.host_changed(1, 2)
    first, second = scheduler.submitted(job)
    assert not scheduler.chunk_done(1, second.chunk, (1, 0.0, 0.0), [(1, RAISED, "")], 0.0)
    ending = scheduler.chunk_done(1, first.chunk, (1, 0.0, 0.0), [(0, RAISED, "")], 0.1)
    assert (ending, job.failure.unit) == ([Finish(job)], 0)


def test_chunk_that_brings_down_every_host_is_given_up():
    scheduler, job = Scheduler(), Job([Span(0, 1)], Cost(), 2)
    scheduler.submitted(job)
    for host in range(1, 50):
        scheduler.host_changed(host, 1)
        scheduler.host_left(host, "unplugged", 0.0)
    assert (job.failure.how, job.failure.text) == (GONE, "unplugged")
