"""A chunk as a worker sees it: its plan, its function ready to call, and its inputs in memory."""

from typing import NamedTuple

import numpy as np

from ...protocol.codec import Array
from ...protocol.machine.memory import Machine
from ...protocol.plans import CallPlan, RequestPlan
from ...protocol.tickets import ChunkBody, Manifest
from .graphs import KeptGraphs
from .loading.loaded import Loaded
from .loading.session import Session
from .plan import ReadyPlan


class Records(NamedTuple):
    """The samples' `Item` records, end to end."""

    offsets: memoryview  # of each, counted from a start that lies before this chunk's
    block: Array


class OpenChunk:
    """The chunk that a worker has open. One object serves all the chunks of a plan, in turn."""

    def __init__(self, session: Session, memory: Machine, plan_id: int) -> None:
        self.session, self._memory = session, memory
        call, request = session.parts.value(plan_id, list)
        self.call, self.request = CallPlan.read(call), RequestPlan.read(request)
        self.plan = ReadyPlan(self.call, self.request)
        self.values = session.values(plan_id, self.call, self.request.inputs[0])
        self.graphs = KeptGraphs()
        self.seed = 0
        self.offset = 0  # in a stream of calls, how many samples came before
        self.first_sample = 0
        self.rows: dict[str, Array] = {}
        self.records: dict[int, Records] = {}  # by order; 0 has the call's own inputs
        self.weights: list[int] = []  # the shared tensors' parts; other contents have other ids
        self._bundles: list[int] = []
        self._graphs_part = 0  # if the call keeps graphs, the part that they are filed under

    @property
    def loaded(self) -> Loaded:
        """fn and its shared values. Only `values` holds them, so they go when their weights do."""
        assert self.values.loaded
        return self.values.loaded

    def enter(self, manifest: Manifest, body: ChunkBody) -> None:
        """Takes another chunk's inputs. It runs none of the user's code; `load` does."""
        self.seed, self.offset = body.seed, body.offset
        self._graphs_part, self._bundles = body.graphs, body.bundles
        self.weights = body.bundles[: self.plan.bundle_edges[1]]
        pieces, memory, inputs = self.request.pieces, self._memory, manifest.inputs
        self.first_sample = manifest.start // pieces
        count = (manifest.stop - 1) // pieces + 1 - self.first_sample
        for key, dtype, shape, at in self.plan.row_inputs:
            view, offset = memory.find(inputs[at], inputs[at + 1])
            self.rows[key] = np.ndarray((count, *shape), dtype, view, offset)
        self.records.clear()
        for order, at in self.plan.record_inputs.items():
            view, offset = memory.find(inputs[at], inputs[at + 1])
            offsets = view[offset : offset + inputs[at + 1]].cast("q")
            self.records[order] = Records(offsets, memory.window(inputs[at + 2], inputs[at + 3]))

    def load(self) -> None:
        """Takes on the call's settings, code and shared values, where they differ from the last."""
        session, call, values = self.session, self.call, self.values
        session.process.settings.follow(call.settings)
        if session.loans:
            session.take_back_loans()
        for handle in call.handles:
            session.handle(handle)
        values.bind(self.weights)
        if values.loaded is None:
            values.load(call)
        elif self.plan.container_keywords:
            self.rebuild_keywords()
        if self._graphs_part:
            self.graphs = session.graphs.of_call(self._graphs_part, values.program)
        else:
            self.graphs = KeptGraphs()  # Not those of the plan's last chunk.

    def rebuild_keywords(self) -> None:
        """Gives fn new copies of the keywords' lists and dicts, since it may have changed them."""
        for name, tree in self.plan.container_keywords.items():
            self.loaded.keywords[name] = self.values.fill(tree, self.call.numpy)

    def shared_cotangents(self) -> dict[str, Array]:
        window, edges = self.session.parts.window, self.plan.bundle_edges
        return {
            key: np.ndarray(shape, dtype, window(self._bundles[edges[order] + bundle]), offset)
            for order, layout in enumerate(self.request.inputs[1:], 1)
            for key, (bundle, offset, dtype, shape) in layout.places.items()
        }
