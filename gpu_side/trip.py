"""One evaluation of a function over all samples: what its chunks carry, and how it ended.

The caller makes a trip and waits for it. In between, only the engine's thread touches it.
"""

import contextlib
import threading
import time
from collections.abc import Sequence
from typing import Any

from ..protocol import codec, work
from ..protocol.codec import Array
from ..protocol.errors import SampleError
from ..protocol.memory import Arena, Space
from ..protocol.messages import Payload
from ..protocol.work import AUTOGRAD, Call, Samples
from .blame import error_for
from .parts import Part, Store
from .replies import Block, Replies
from .scheduler import Failure, Job, Span
from .sizing import group_size
from .staging import Snapshot


class Trip:
    """`snapshots` has the inputs, then the cotangents of each order."""

    def __init__(
        self,
        call: Call,
        seed: int,
        job: Job,
        snapshots: Sequence[Snapshot],
        items: list[list[Any]],
        parts: Sequence[Part],
        name: str,
    ) -> None:
        self.call, self._seed, self.job, self.name = call, seed, job, name
        self.known_description: Part | None = None
        self.units = job.spans[-1].stop
        self.replies = Replies(job.fixed)
        self.skipped: dict[int, SampleError] = {}
        self.warnings: list[list[Any]] = []  # of failed chunks too, which they may explain
        self.parts = list(parts)
        self.began, self.finished_units = time.monotonic(), 0
        # The shared memory that a reply is offered, for the chunk and for each unit.
        self.reply_bytes = [0, 0]
        # One block for all chunks' rows, so that each call touches the same pages.
        self.whole: Array | None = None
        self._snapshots, self._items = snapshots, items
        self._outcomes: list[BaseException | None] = []
        # Not a Condition: Ctrl-C can leave one of those locked, and the engine would then hang.
        self._gate = threading.Lock()
        self._gate.acquire()

    @property
    def in_transit(self) -> bool:
        return self._snapshots[-1].in_transit

    def prepare(self, store: Store) -> None:
        """Waits for the device, if it must, and completes the call's description."""
        inputs, *cotangents = self._snapshots
        for snapshot in self._snapshots:
            snapshot.finish()
            self.parts += snapshot.shared.values()
        self.call.shared = {key: part.id for key, part in inputs.shared.items()}
        self.call.cotangents = {
            key: part.id for snapshot in cotangents for key, part in snapshot.shared.items()
        }
        self.description = self.known_description or Part(store, work.as_list(self.call))
        self.by_id = {part.id: part for part in [self.description, *self.parts]}
        self.payloads = {part.id: part.payload for part in self.by_id.values()}
        self.needs = list(self.payloads)
        self.unit_bytes = sum(snapshot.bytes for snapshot in self._snapshots) // self.units

    def body(self, span: Span, omit: list[int], store: Store) -> tuple[Payload, Space | None, int]:
        """With the memory for its reply, and its size in bytes, shared memory included."""
        call = self.call
        first, last = span.start // call.pieces, (span.stop - 1) // call.pieces + 1
        # A worker that kept the graphs needs the cotangents alone.
        bare = span.host != 0 and call.source == AUTOGRAD
        snapshots = self._snapshots[bare:]
        rows = {key: rows[first:last] for each in snapshots for key, rows in each.rows.items()}
        ragged = [each.singles[first:last] for each in snapshots if each.singles]
        singles = [
            {key: array for arrays in sample for key, array in arrays.items()}
            for sample in zip(*ragged, strict=True)
        ]
        items = None if bare else self._items[first:last]
        space, place = None, None
        if store.arena and (space := self._space(span, store.arena)):
            place = self._place(space, store.arena)
        group = 1 if self.job.one_by_one else group_size(self.job.cost)
        samples = Samples(
            span.start, span.stop, omit, self._seed, group, rows, singles, items, place
        )
        in_memory = sum(each.bytes for each in snapshots if each.in_arena) * (last - first)
        body = codec.encode(work.as_list(samples), store.arena if in_memory else None)
        return body, space, codec.size_of(body) + in_memory * call.pieces // self.units

    def _space(self, span: Span, arena: Arena) -> Space | None:
        if self.whole is not None:
            return Space(self.whole[span.start : span.stop].reshape(-1))
        size = self.reply_bytes[0] + (span.stop - span.start) * self.reply_bytes[1]
        # Pages that the reply does not reach cost nothing.
        return Space(arena.allocate(size + size // 2)) if size > codec.INLINE_BYTES else None

    @staticmethod
    def _place(space: Space, arena: Arena) -> list[int]:
        return [arena.locate(space.block) or 0, len(space.block)]

    def owed(self, span: Span, omit: list[int]) -> int:
        """How many units a chunk's worker must run."""
        return span.stop - span.start - len(omit)

    def received(self, size: int, block: Block, ran: int) -> int:
        """Notes a reply of `size` bytes, and returns how many bytes it stands for."""
        units = block.stop - block.start
        self.finished_units += units
        each = (size - self.reply_bytes[0]) // units
        self.reply_bytes[1] = max(each, self.reply_bytes[1] * 3 // 4)
        return size

    def accept(self, block: Block) -> None:
        self.replies.add(block)

    def sample_was_lost(self) -> None:
        """A worker died in one. The scheduler runs it again."""

    def settle(self, error: BaseException | None) -> bool:
        """Ends the trip, from any thread. Only the first ending counts."""
        self._outcomes.append(error)
        first = self._outcomes[0] is error
        if first:
            with contextlib.suppress(RuntimeError):
                self._gate.release()
        return first

    @property
    def done(self) -> bool:
        return bool(self._outcomes)

    @property
    def failure(self) -> BaseException | None:
        return self._outcomes[0] if self._outcomes else None

    def wait(self, seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        while not self._outcomes and (left := deadline - time.monotonic()) > 0:
            # The gate opens for one waiter. Any other sees the outcome a moment later.
            self._gate.acquire(timeout=min(left, 0.1))
        return self.done

    def conclude(self, nodes: dict[int, str]) -> bool:
        """Settles with what the scheduler found, or has a new job and returns False.

        `nodes` names the remote hosts.
        """
        job = self.job

        def worded(failure: Failure) -> SampleError:
            return error_for(failure, self.call, self.name, job.retries, nodes.get(failure.host))

        for _, failure in sorted(job.skipped.items(), reverse=True):
            error = worded(failure)
            self.skipped[error.index] = error
        self.settle(job.failure and worded(job.failure))
        return True
