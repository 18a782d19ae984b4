"""What a worker knows of each key: its tapes, and whether it is time to record or compare one."""

import collections
from dataclasses import dataclass

from ...tape import Replayer
from .folder import MOST_BYTES, MOST_TAPES, KeyFolder
from .results import Layout

# A recording takes about as long as this many samples. A worker's samples follow each other, so
# when it has run that many of one key, the steps have lost to them what a recording would cost.
RECORDING_COST = 32
# A tape replays for this many times a plain run's seconds before it is compared with one again.
_FIRST_INTERVAL = 20
_MOST_DOUBLINGS = 5
# A new tape is held against another sample, one of a later call, and one with other weights. Each
# number is the count of comparisons that the tape has after that.
_OTHER_SAMPLE, _LATER_CALL, _OTHER_WEIGHTS = 1, 2, 3
_FIRST_BRANCHES = 4  # tapes of one key, before any has shown its worth
_MOST_BRANCHES = 32
_MOST_REFUSALS = 3  # a refusal may come from a rare branch
_MOST_KEYS = 4096


@dataclass(eq=False, slots=True)
class Branch:
    """One tape of a key. Each outcome of fn's branches has its own."""

    name: str
    replayer: Replayer
    layout: Layout
    draws: bool
    size: int  # in bytes
    first_chunk: int  # the count of this worker's chunks when it met the tape
    comparisons: int  # on the whole node
    seconds: float = 0.0  # of this worker's replays since the last of those
    served: int = 0  # samples
    misses: int = 0  # samples that no tape has fitted, since this one last served
    has_lasted: bool = False  # it has served in a later chunk, or paid for its recording

    @property
    def is_due_for_comparison(self) -> bool:
        doublings = max(0, self.comparisons - _OTHER_WEIGHTS)
        interval = _FIRST_INTERVAL << min(doublings, _MOST_DOUBLINGS)
        return self.seconds >= interval * self.layout.plain_seconds

    @property
    def is_spent(self) -> bool:
        """Whether it has paid for its recording and then fallen out of use."""
        return min(self.served, self.misses) >= RECORDING_COST

    def comparisons_needed(self, seed: int, weights: list[int]) -> int:
        """The count that the tape must reach before it replays in a call with those.

        Only other weights can show a constant that has come, unseen, from the recorded ones. The
        next call may not have them yet, as when gradients accumulate.
        """
        if not self.comparisons:
            return _OTHER_SAMPLE
        if weights != self.layout.recorded_weights:
            return _OTHER_WEIGHTS
        return _OTHER_SAMPLE if seed == self.layout.recorded_seed else _LATER_CALL

    def note_served(self, chunk: int) -> None:
        self.served += 1
        self.misses = 0
        if chunk != self.first_chunk or self.served >= RECORDING_COST:
            self.has_lasted = True


class KnownKey:
    """A worker's view of one key's folder, and its count of the samples that had no tape."""

    def __init__(self, folder: KeyFolder, chunk: int) -> None:
        self.folder = folder
        self.branches: list[Branch] = []  # those that have served lately, and most, come first
        self.misses = 0  # since the key's last tape appeared
        self.first_chunk = chunk
        self.refreshed_in = -1  # a chunk
        self.is_dropped = False
        self.refusal = ""  # why no more tapes are recorded

    def refresh(self, chunk: int) -> bool:
        """Learns what the node's workers have done. Returns whether there is a new tape."""
        if self.is_dropped:
            return False
        listing, is_first_use = self.folder.listing(), self.refreshed_in != chunk
        self.refreshed_in = chunk
        if listing.is_dropped:
            self.branches, self.is_dropped, self.refusal = [], True, self.folder.text("dropped")
            return False
        if len(listing.refusals) >= _MOST_REFUSALS and not self.refusal:
            self.refusal = self.folder.text(listing.refusals[0])
        self.branches = [each for each in self.branches if each.name in listing.comparisons]
        for branch in self.branches:
            if (comparisons := listing.comparisons.pop(branch.name)) != branch.comparisons:
                branch.comparisons, branch.seconds = comparisons, 0.0
        if self.branches and is_first_use:
            self.branches.sort(key=lambda branch: (branch.misses, -branch.served))
            self.folder.note_use()
        added = [self._add(name, count, chunk) for name, count in listing.comparisons.items()]
        return any(added)

    def drop(self, cause: str) -> None:
        """Ends the use of the key's tapes, on the whole node."""
        self.folder.drop(cause)
        self.branches, self.is_dropped, self.refusal = [], True, cause

    def note_miss(self) -> None:
        self.misses += 1
        for branch in self.branches:
            branch.misses += 1

    def make_room(self, is_trial: bool) -> bool:
        """Returns whether one more tape may be recorded.

        If fn reads a number that changes now and then, such as the epoch, an old tape makes way.
        """
        if not self._has_enough_branches(is_trial):
            return True
        spent = [branch for branch in self.branches if branch.is_spent]
        if spent:
            oldest = max(spent, key=lambda branch: branch.misses)
            self.folder.remove(oldest.name)
            self.branches.remove(oldest)
        return bool(spent)

    def _has_enough_branches(self, is_trial: bool) -> bool:
        """Whether one more would not pay, as when fn takes a number from a tensor.

        A trial is too short to show that a tape lasts, so there it need only fit another sample.
        """
        if not self.branches:
            return False
        # A sample tries the tapes in turn, and each runs until its guard stops it.
        layout = self.branches[0].layout
        affordable = max(_FIRST_BRANCHES, 2 * layout.plain_seconds / layout.replay_seconds)
        lasting = sum(is_trial or each.has_lasted for each in self.branches if each.comparisons)
        return len(self.branches) >= min(_MOST_BRANCHES, affordable, _FIRST_BRANCHES + 2 * lasting)

    def _add(self, name: str, comparisons: int, chunk: int) -> bool:
        try:
            tape, layout = self.folder.load(name)
        except (OSError, ValueError):
            return False
        branch = Branch(name, Replayer(tape), layout, tape.draws, tape.nbytes, chunk, comparisons)
        self.branches.append(branch)
        self.misses = 0
        return True


class KnownKeys:
    """All that a worker has met, under the node's folder `root`. The least recent are forgotten."""

    def __init__(self, root: str) -> None:
        self._root = root
        self._keys = collections.OrderedDict[bytes, KnownKey]()
        self.chunk = 0  # counts those that this worker has opened with the option

    def find(self, key: bytes) -> KnownKey:
        if (known := self._keys.get(key)) is None:
            known = self._keys[key] = KnownKey(KeyFolder(self._root, key), self.chunk)
            if len(self._keys) > _MOST_KEYS:
                self._keys.popitem(last=False)
        self._keys.move_to_end(key)
        if known.refreshed_in != self.chunk:
            self.refresh(known)
        return known

    def refresh(self, known: KnownKey) -> bool:
        """Returns whether that key, which is the latest, has a new tape."""
        if not known.refresh(self.chunk):
            return False
        size = count = 0
        for key, each in reversed(list(self._keys.items())):
            size += sum(branch.size for branch in each.branches)
            count += len(each.branches)
            if (size > MOST_BYTES or count > MOST_TAPES) and each is not known:
                del self._keys[key]
        return True
