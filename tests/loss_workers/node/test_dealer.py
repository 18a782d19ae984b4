"""How a node deals out groups, on a simulated clock and with workers that only pretend."""

import heapq
import itertools
import math
from collections import Counter
from dataclasses import dataclass, field

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from lossfleet.loss_workers.node.dealer import AbortGroup, Dealer, FinishChunk, ReleaseChunk, Undo
from lossfleet.loss_workers.node.group_size import group_size
from lossfleet.loss_workers.node.queues import QueuedChunk, TrainerQueue
from lossfleet.protocol.cost import Cost, Timing
from lossfleet.protocol.messages import CRASH, GONE, LOAD_CRASH, TIMEOUT, UNLOADABLE
from lossfleet.protocol.tickets import LOADING, SEVERAL


def cost_of(seconds):
    return Cost(10.0, 10 * seconds, 10 * seconds**2, False) if seconds else Cost()


def timing(group, seconds=0.01):
    count = group.stop - group.start
    return Timing(count, count * seconds, count * seconds**2)


@dataclass
class Written:
    """What the workers have left in a chunk's memory, and what should follow from their deaths."""

    omitted: set
    rows: Counter = field(default_factory=Counter)
    sums: dict = field(default_factory=dict)  # lists of units, with None for half an addition
    crashes: Counter = field(default_factory=Counter)
    blamed: list = field(default_factory=list)
    suspects: set = field(default_factory=set)  # units that must run alone from now on
    deaths_outside_samples: int = 0
    may_fail: bool = False
    must_fail: bool = False
    overtaken: bool = False  # some of its units have waited while later ones ran
    died_loading: bool = False
    ended: str = ""
    released: bool = False


def sum_of(group):
    return group.start if group.chunk.block else group.worker


def units(group):
    return range(group.start, group.stop)


picks = st.integers(0, 11)
has_groups = precondition(lambda self: self.busy)


class Node(RuleBasedStateMachine):
    @initialize(workers=st.integers(1, 4))
    def start(self, workers):
        self.dealer, self.now, self.ids = Dealer(workers), 0.0, itertools.count(1)
        self.trainers = [TrainerQueue(), TrainerQueue(), TrainerQueue()]
        self.chunks, self.busy, self.aborted = {}, {}, set()
        self.alive, self.dead, self.vacant = [], [], workers
        for _ in range(workers):
            self.worker_starts()

    @precondition(lambda self: self.vacant)
    @rule()
    def worker_starts(self):
        self.vacant -= 1
        self.alive.append(next(self.ids))
        self.dealer.worker_free(self.alive[-1])
        self.advance()

    @precondition(lambda self: sum(not chunk.over for chunk in self.chunks) < 4)
    @rule(
        trainer=st.integers(0, 2),
        request=st.integers(1, 2),
        first=st.integers(0, 2),
        count=st.integers(1, 24),
        seconds=st.sampled_from([0.01, 0, 1e-6, 0.2]),
        retries=st.sampled_from([2, 1, 0]),
        skip=st.booleans(),
        summed=st.booleans(),
        block=st.sampled_from([0, 0, 1, 3]),
        omit=st.sets(st.integers(0, 12), max_size=2),
        largest=st.lists(picks, max_size=3),
        graphs=st.just([]) | st.lists(picks, min_size=1, max_size=4),
    )
    def chunk_arrives(
        self, trainer, request, first, count, seconds, omit, largest, graphs, **options
    ):
        start, stop = 12 * first, 12 * first + count
        omit = {start + unit for unit in omit if unit < count}
        cost, workers = cost_of(seconds), self.alive + self.dead[-1:]
        chunk = QueuedChunk(
            self.trainers[trainer], request, start, stop, cost, omit=omit, **options
        )
        starts = range(start, stop, chunk.block or 1)
        chunk.first = list(dict.fromkeys(starts[at % len(starts)] for at in largest))
        self.chunks[chunk] = Written(set(omit))
        edges = itertools.pairwise([*range(start, stop, chunk.block or 4), stop])
        pairs = zip(edges, itertools.cycle(graphs))
        graphs = [(*edge, workers[home % len(workers)]) for edge, home in pairs]
        self.dealer.add(chunk, graphs, self.now)
        self.advance()

    @has_groups
    @rule(pick=picks, times=st.integers(1, 4))
    def groups_finish(self, pick, times):
        for number in range(times):
            if self.busy:
                self.finish(self.take(pick + number), -1)

    @has_groups
    @rule(pick=picks, at=picks)
    def sample_raises(self, pick, at):
        group = self.take(pick)
        failed_at = -1 if group.chunk.skip else units(group)[at % len(units(group))]
        self.chunks[group.chunk].must_fail |= failed_at >= 0
        self.finish(group, failed_at)

    @has_groups
    @rule(pick=picks)
    def group_is_returned(self, pick):
        group = self.take(pick)
        self.dealer.group_returned(group.worker, self.now)
        self.dealer.worker_free(group.worker)
        self.advance()

    @precondition(lambda self: self.alive)
    @rule(pick=picks)
    def worker_dies_idle_or_before_it_began(self, pick):
        worker = self.alive[pick % len(self.alive)]
        self.busy.pop(worker, None)
        self.lose(worker, None, CRASH)

    @has_groups
    @rule(pick=picks, fault=st.sampled_from([CRASH, CRASH, UNLOADABLE, GONE]))
    def worker_dies_loading(self, pick, fault):
        group = self.take(pick)
        if fault != GONE:
            self.blame_no_sample(group, fault)
        self.lose(group.worker, LOADING, fault)

    @has_groups
    @rule(
        pick=picks, at=picks, fault=st.sampled_from([CRASH, TIMEOUT, GONE]), several=st.booleans()
    )
    def worker_dies_running(self, pick, at, fault, several):
        group = self.take(pick)
        chunk, written = group.chunk, self.chunks[group.chunk]
        if not (to_run := [unit for unit in units(group) if unit not in written.omitted]):
            return self.finish(group, -1)
        unit = to_run[at % len(to_run)]
        self.write(group, range(group.start, unit))
        written.sums[sum_of(group)].append(None)
        if fault == GONE or written.ended:
            pass
        elif several and len(units(group)) > 1:
            if chunk.block:
                self.blame_no_sample(group, fault)
            else:
                written.suspects.update(units(group))
        else:
            written.suspects.add(unit)
            written.crashes[unit] += 1
            if fault == TIMEOUT or written.crashes[unit] > chunk.retries:
                written.blamed.append((unit, fault, "cause"))
                written.omitted.add(unit)
                written.must_fail |= not chunk.skip
        self.lose(group.worker, SEVERAL if several else unit, fault)

    @precondition(lambda self: self.chunks)
    @rule(pick=picks)
    def trainer_cancels(self, pick):
        chunk = list(self.chunks)[pick % len(self.chunks)]
        self.chunks[chunk].ended = self.chunks[chunk].ended or "cancelled"
        self.dealer.cancel(chunk)
        self.advance()

    @rule(seconds=st.sampled_from([0.01, 0.3, 100.0]))
    def time_passes(self, seconds):
        self.now += seconds
        failing = [each for each in self.chunks.values() if each.must_fail and not each.overtaken]
        self.dealer.time_passed(self.now)
        self.advance()
        assert seconds < 0.3 or all(written.ended for written in failing)

    @invariant()
    def each_busy_worker_has_one_group(self):
        assert self.dealer.running == self.busy
        assert set(self.dealer.idle) == set(self.alive) - set(self.busy)
        for trainer in self.trainers:
            chunks = [group.chunk for group in self.busy.values() if group.chunk.trainer is trainer]
            assert dict(trainer.running) == Counter(chunk.request for chunk in chunks)

    @invariant()
    def only_the_running_sample_uses_a_retry(self):
        for chunk, written in self.chunks.items():
            assert (chunk.deaths.crashes if chunk.deaths else {}) == written.crashes
            assert chunk.omit == written.omitted
            assert [f for f in chunk.failures if f[1] in (CRASH, TIMEOUT)] == written.blamed

    @invariant()
    def a_chunk_is_released_as_soon_as_it_has_ended_and_is_empty(self):
        for chunk, written in self.chunks.items():
            assert written.released == bool(written.ended and not self.groups_of(chunk))
            assert self.aborted.issuperset(self.groups_of(chunk) if written.ended else ())

    @invariant()
    def no_worker_idles_while_it_could_work(self):
        if self.dealer.idle and not any(written.died_loading for written in self.chunks.values()):
            assert not any(chunk.queue for chunk in self.chunks)

    def teardown(self):
        """With no more faults, everything ends and nothing is left over."""
        if not hasattr(self, "dealer"):
            return
        while self.vacant:
            self.worker_starts()
        for _ in range(200):
            self.groups_finish(0, 1)
        assert all(written.released for written in self.chunks.values())
        dealer = self.dealer
        assert not (dealer.running or dealer._active or dealer._failing or dealer._pinned)
        assert dealer._alive == set(self.alive)
        assert not any(trainer.running or trainer.waiting for trainer in self.trainers)

    def groups_of(self, chunk):
        return [group for group in self.busy.values() if group.chunk is chunk]

    def take(self, pick):
        return self.busy.pop(list(self.busy)[pick % len(self.busy)])

    def write(self, group, run):
        written = self.chunks[group.chunk]
        run = [unit for unit in run if unit not in written.omitted]
        written.rows.update(run)
        written.sums.setdefault(sum_of(group), []).extend(run)

    def finish(self, group, failed_at):
        self.write(group, units(group))
        self.chunks[group.chunk].died_loading = False
        self.dealer.group_finished(group.worker, timing(group), failed_at, self.now)
        self.dealer.worker_free(group.worker)
        self.advance()

    def blame_no_sample(self, group, fault):
        written = self.chunks[group.chunk]
        written.died_loading = True
        written.deaths_outside_samples += 1
        written.must_fail |= fault != CRASH
        written.may_fail |= written.deaths_outside_samples > group.chunk.retries

    def lose(self, worker, doing, fault):
        self.alive.remove(worker)
        self.dead.append(worker)
        self.vacant += 1
        self.dealer.worker_lost(worker, doing, fault, "cause", self.now)
        self.advance()

    def advance(self):
        while self.dealer.instructions:
            instruction = self.dealer.instructions.popleft()
            carry_out = {
                Undo: self.undo,
                AbortGroup: self.abort,
                FinishChunk: self.reply,
                ReleaseChunk: self.free,
            }
            carry_out[type(instruction)](*instruction)
        for chunk, written in self.chunks.items():
            written.overtaken |= bool(chunk.first or (chunk.has_failed and chunk.queue))
        while group := self.dealer.next_group(self.now):
            self.begin(group)

    def begin(self, group):
        chunk, written = group.chunk, self.chunks[group.chunk]
        assert group.worker in self.alive and group.worker not in self.busy
        assert not written.ended
        assert chunk.start <= group.start < group.stop <= chunk.stop
        assert not any(written.rows[unit] for unit in units(group))
        assert group.start < chunk.failed_at
        for other in self.groups_of(chunk):
            assert not written.died_loading
            assert other.stop <= group.start or group.stop <= other.start
        if chunk.block:
            assert group.start % chunk.block == 0
            assert group.stop == min(group.start + chunk.block, chunk.stop)
        elif written.suspects.intersection(units(group)):
            assert len(units(group)) == 1
        self.busy[group.worker] = group

    def undo(self, group):
        written = self.chunks[group.chunk]
        assert not written.ended and group.worker in self.dead
        written.sums.pop(sum_of(group), None)
        for unit in units(group):
            del written.rows[unit]

    def abort(self, group):
        assert self.busy[group.worker] is group and group not in self.aborted
        self.aborted.add(group)

    def reply(self, chunk):
        written = self.chunks[chunk]
        assert not written.ended
        written.ended = "replied"
        if chunk.failed_at < math.inf:
            assert written.must_fail or (written.may_fail and chunk.failures)
            return
        assert not written.must_fail and not self.groups_of(chunk)
        everything = range(chunk.start, chunk.stop)
        assert sorted(unit for group in chunk.finished for unit in units(group)) == [*everything]
        expected = Counter(unit for unit in everything if unit not in written.omitted)
        assert written.rows == expected
        if chunk.summed:
            assert Counter(itertools.chain(*written.sums.values())) == expected

    def free(self, chunk):
        written = self.chunks[chunk]
        assert written.ended and not written.released and not self.groups_of(chunk)
        written.released = True


TestAnyHistory = Node.TestCase
TestAnyHistory.settings = settings(max_examples=150, stateful_step_count=40)


def dealer_of(workers, cores=None):
    dealer = Dealer(workers, cores)
    for worker in range(1, workers + 1):
        dealer.worker_free(worker)
    return dealer


def add(dealer, count, trainer=None, request=1, seconds=1.0, graphs=(), now=0.0, **options):
    chunk = QueuedChunk(
        trainer or TrainerQueue(), request, 0, count, cost_of(seconds), 2, **options
    )
    dealer.add(chunk, list(graphs), now)
    return chunk


def deal(dealer, now=0.0):
    return list(iter(lambda: dealer.next_group(now), None))


def finish(dealer, group, failed_at=-1, now=0.0, seconds=1.0):
    dealer.group_finished(group.worker, timing(group, seconds), failed_at, now)
    dealer.worker_free(group.worker)


def crash(dealer, group, doing):
    dealer.worker_lost(group.worker, doing, CRASH, "SIGSEGV", 0.0)
    dealer.worker_free(group.worker + 100)


def shares(costs, depths, arrivals, workers=4, span=60.0):
    """Each trainer's part of the workers' time, from the last arrival on.

    A trainer keeps `depth` chunks at the node, each of one sample that takes `cost` seconds.
    """
    dealer, order = dealer_of(workers), itertools.count()
    trainers = [TrainerQueue() for _ in costs]
    events = [(at, next(order), n, None) for n, at in enumerate(arrivals) for _ in range(depths[n])]
    used = [0.0] * len(costs)
    while events[0][0] < max(arrivals) + span:
        now, _, number, group = heapq.heappop(events)
        if group:
            finish(dealer, group, now=now)
        add(dealer, 1, trainers[number], now=now)
        for group in deal(dealer, now):
            number = trainers.index(group.chunk.trainer)
            used[number] += costs[number] * (now >= max(arrivals))
            heapq.heappush(events, (now + costs[number], next(order), number, group))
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
    ids=["alike", "long samples", "deep queue", "latecomer", "three"],
)
def test_busy_trainers_get_equal_time(costs, depths, arrivals):
    assert shares(costs, depths, arrivals) == pytest.approx([1 / len(costs)] * len(costs), abs=0.03)


def test_time_that_one_trainer_cannot_use_goes_to_the_other():
    light, heavy = shares([0.1, 0.1], [1, 8], [0, 0])
    assert light > 0.12
    assert light + heavy == pytest.approx(1, abs=0.01)


def test_the_request_with_the_fewest_groups_running_goes_first():
    dealer, trainer = dealer_of(4), TrainerQueue()
    add(dealer, 100, trainer, request=1)
    running = deal(dealer)
    add(dealer, 100, trainer, request=2)
    following = []
    for group in running:
        finish(dealer, group)
        following += [each.chunk.request for each in deal(dealer)]
    assert following == [2, 2, 1, 1]


def test_short_requests_end_one_after_another():
    dealer, trainer = dealer_of(2), TrainerQueue()
    for request in (1, 2, 3):
        add(dealer, 16, trainer, request, seconds=0.01)
    order = []
    while groups := deal(dealer):
        order += [group.chunk.request for group in groups]
        for group in groups:
            finish(dealer, group, seconds=0.01)
    assert order == sorted(order) and set(order) == {1, 2, 3}


def test_a_group_waits_for_its_home_and_goes_to_another_worker_if_that_dies():
    dealer = dealer_of(2)
    add(dealer, 2, graphs=[(0, 1, 2), (1, 2, 2)])
    [first] = deal(dealer)
    assert (first.worker, first.start) == (2, 0)
    dealer.worker_lost(2, None, CRASH, "SIGKILL", 0.0)
    assert [(group.worker, group.start) for group in deal(dealer)] == [(1, 0)]


def test_after_a_death_in_loading_a_group_waits_even_at_its_home():
    dealer = dealer_of(3)
    add(dealer, 1, graphs=[(0, 1, 3)])
    [elsewhere] = deal(dealer)
    add(dealer, 3, graphs=[(0, 1, 1), (1, 2, 2), (2, 3, 3)])
    dying, trying = deal(dealer)
    crash(dealer, dying, LOADING)
    finish(dealer, elsewhere)
    assert deal(dealer) == []
    finish(dealer, trying)
    assert {group.start: group.worker for group in deal(dealer)} == {0: 2, 2: 3}


def test_a_failure_waits_a_moment_for_earlier_samples_only():
    dealer = dealer_of(4)
    chunk = add(dealer, 4)
    _, second, third, _ = deal(dealer)
    finish(dealer, third, failed_at=2)
    finish(dealer, second, failed_at=1, now=0.1)
    assert not dealer.instructions
    dealer.time_passed(1.0)
    assert (dealer.instructions[0], chunk.failed_at) == (FinishChunk(chunk), 1)
    dealer = dealer_of(2)
    chunk = add(dealer, 2)
    first, second = deal(dealer)
    finish(dealer, first, failed_at=0)
    assert [type(each) for each in dealer.instructions] == [FinishChunk, AbortGroup]


@pytest.mark.parametrize(
    ("block", "first", "expected"),
    [
        (0, [5, 1, 6], [(5, 6), (1, 2), (6, 7), (0, 1), (2, 5), (7, 10)]),
        (4, [8, 0], [(8, 10), (0, 4), (4, 8)]),
    ],
)
def test_the_units_that_go_first_start_first_and_blocks_stay_whole(block, first, expected):
    dealer, dealt = dealer_of(1), []
    add(dealer, 10, seconds=0, block=block, first=first).cost = cost_of(1e-6)
    while groups := deal(dealer):
        dealt += [(group.start, group.stop) for group in groups]
        finish(dealer, *groups, seconds=1e-6)
    assert dealt == expected


def test_a_failure_waits_for_all_the_earlier_samples_that_it_has_overtaken():
    dealer = dealer_of(2)
    chunk = add(dealer, 6, seconds=0, first=[3, 5])
    failing, later = deal(dealer)
    finish(dealer, failing, failed_at=3)
    for start, failed_at in [(0, -1), (1, 1)]:
        [earlier] = deal(dealer)
        dealer.time_passed(100.0)
        assert earlier.start == start and not dealer.instructions
        finish(dealer, earlier, failed_at, now=100.0)
    assert (list(dealer.instructions), chunk.failed_at) == (
        [FinishChunk(chunk), AbortGroup(later)],
        1,
    )


@pytest.mark.parametrize("slow_from", [0, 13, 29])
def test_slow_neighbours_end_as_soon_as_if_each_sample_had_its_own_ticket(slow_from):
    seconds = [0.1 if slow_from <= unit < slow_from + 3 else 0.002 for unit in range(32)]
    free = [0.0] * 4
    for each in seconds:
        heapq.heapreplace(free, free[0] + each)
    dealer, now, ends = dealer_of(4), 0.0, []
    add(dealer, 32).cost = Cost(32.0, sum(seconds), sum(each**2 for each in seconds), False)
    while (groups := deal(dealer, now)) or ends:
        for group in groups:
            times = seconds[group.start : group.stop]
            heapq.heappush(ends, (now + sum(times), group.worker, times))
        now, worker, times = heapq.heappop(ends)
        dealer.group_finished(worker, (len(times), sum(times), sum(t**2 for t in times)), -1, now)
        dealer.worker_free(worker)
    assert now == pytest.approx(max(free))


@pytest.mark.parametrize(("cores", "first_group"), [(64, (9, 10)), (2, (0, 2))])
def test_a_few_milliseconds_are_evened_out_only_where_tickets_go_side_by_side(cores, first_group):
    dealer, cost = dealer_of(64, cores), Cost(1.0, 0.01, 0.01**2 + 0.004**2, False)
    dealer.add(QueuedChunk(TrainerQueue(), 1, 0, 128, cost, 2, first=[9]), [], 0.0)
    group = dealer.next_group(0.0)
    assert (group.start, group.stop) == first_group


def deaths_until_it_ends(dealer, chunk, doing):
    """`doing(group)` is what its worker dies in, or None if it does not."""
    deaths = 0
    while not chunk.over:
        assert deaths < 100, "it never ends"
        for group in deal(dealer):
            if (state := doing(group)) is None:
                finish(dealer, group)
            else:
                deaths += 1
                crash(dealer, group, state)
    return deaths


def test_workers_that_die_loading_side_by_side_count_as_one_attempt():
    dealer = dealer_of(4)
    chunk = add(dealer, 100)
    assert deaths_until_it_ends(dealer, chunk, lambda _: LOADING) == 4 + chunk.retries
    assert [how for _, how, _ in chunk.failures] == [LOAD_CRASH]


def test_deaths_in_loading_end_a_chunk_although_groups_finish_in_between():
    dealer, seen = dealer_of(1), set()
    chunk = add(dealer, 3, summed=True)

    def on_a_second_ticket(group):
        return LOADING if group.worker in seen else seen.add(group.worker)

    deaths_until_it_ends(dealer, chunk, on_a_second_ticket)
    assert [how for _, how, _ in chunk.failures] == [LOAD_CRASH]


@pytest.mark.parametrize(("block", "failure"), [(0, [5, CRASH]), (4, [4, LOAD_CRASH])])
def test_a_sample_that_always_dies_among_several_ends_its_chunk(block, failure):
    dealer = dealer_of(1)
    chunk = add(dealer, 8, seconds=1e-6, block=block)
    deaths_until_it_ends(dealer, chunk, lambda group: SEVERAL if 5 in units(group) else None)
    assert chunk.failures == [(*failure, "SIGSEGV")]


@pytest.mark.parametrize(("remaining", "size"), [(64, 16), (128, 32), (160, 20), (3, 1)])
def test_samples_that_run_together_get_even_shares_with_no_reserve(remaining, size):
    assert group_size(Cost(), remaining, 4, 32) == group_size(cost_of(9), remaining, 4, 32) == size


@pytest.mark.parametrize(
    ("seconds", "least", "most"),
    [(0, 1, 1), (1e-6, 250, 250), (1e-4, 200, 249), (0.01, 4, 5), (9.0, 1, 1)],
    ids=["unknown", "too cheap to hold back", "a reserve", "long enough", "one long sample"],
)
def test_groups_are_sized_by_the_cost_of_a_sample(seconds, least, most):
    assert least <= group_size(cost_of(seconds), 1000, 4) <= most
