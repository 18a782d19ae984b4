"""A chunk as a worker sees it: its function, ready to call, and its inputs in shared memory."""

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

from ...protocol import settings
from ...protocol.codec import Array
from ...protocol.leaves import PartLeaf
from ...protocol.machine.memory import Machine
from ...protocol.plans import CallPlan, Form, RequestPlan
from ...protocol.tickets import Manifest
from .loading.session import Session, Values
from .loading.watch import Watch


class Loaded:
    """A call's code and shared values, for one version of the shared tensors."""

    def __init__(self, session: Session, values: Values, call: CallPlan) -> None:
        handles = [session.handles[handle] for handle in call.handles]
        self.programs = [*(each.program for each in handles), values.program]
        session.process.activate(self.programs)
        self.fn: Callable[..., Any] = values.function(call.fn)
        self.vjp = values.function(call.vjp)
        self.keywords = {key: values.fill(tree, call.numpy) for key, tree in call.keywords.items()}
        slots = values.slots
        self.leaves = {key: slots[key].value for key in call.trainable if key in slots}
        # A shared object may cache a piece of graph, as a distribution does, for later samples.
        self.shares_graphs = bool(slots)
        constants = [bundle for each in handles for bundle in each.constants]
        self.watch = Watch(slots.values(), values.program.modules, constants)


class Chunk:
    """One object serves all the chunks of a description, so that it prepares for them once."""

    def __init__(self, session: Session, memory: Machine, description: int) -> None:
        self.session, self._memory = session, memory
        call, request = session.parts.value(description, list)
        self.call, self.request = CallPlan.read(call), RequestPlan.read(request)
        places = [layout.places for layout in self.request.inputs]
        self.values = session.values(description, self.call.program, places[0])
        counts = [max((place.bundle + 1 for place in each.values()), default=0) for each in places]
        self._bundle_edges = list(itertools.accumulate(counts, initial=0))
        # None stands for a snapshot's records.
        self._inputs: list[Form | None] = []
        for layout in self.request.inputs:
            self._inputs += layout.rows
            self._inputs += [None] * layout.has_records
        self._containers = {
            name: tree for name, tree in self.call.keywords.items() if isinstance(tree, PartLeaf)
        }

    def enter(self, manifest: Manifest) -> None:
        """Takes another chunk's inputs. It runs none of the user's code; `load` does."""
        _, self.start, self.stop, _, body, inputs, _ = manifest
        _, self.seed, self.offset, graphs, *bundles = body
        self.graphs: dict[int, Any] = self.session.graphs.setdefault(graphs, {})
        pieces, memory = self.request.pieces, self._memory
        self.first_sample = self.start // pieces
        count = (self.stop - 1) // pieces + 1 - self.first_sample
        self.rows: dict[str, Array] = {}
        self.records: list[tuple[Any, Array]] = []  # their offsets, and their bytes
        places = iter(inputs)
        for form in self._inputs:
            if form:
                view, at = memory.find(next(places), next(places))
                self.rows[form.key] = np.ndarray((count, *form.shape), form.dtype, view, at)
            else:
                offsets = memory.window(next(places), next(places)).data.cast("q")
                self.records.append((offsets, memory.window(next(places), next(places))))
        self._bundles = bundles

    def load(self) -> None:
        session, call, values = self.session, self.call, self.values
        session.process.settings.follow(call.settings)
        if session.loans:
            session.loans.take_back()
        for handle in call.handles:
            session.handle(handle)
        bundles = self._bundles[: self._bundle_edges[1]]
        values.bind(bundles)
        # What fn derived under no_grad would cut the graph of the next call.
        values.program.start_from((bundles, call.settings[settings.GRAD]))
        if values.loaded is None:
            values.loaded = Loaded(session, values, call)
            session.process.settings.follow(call.settings)
        else:
            # fn may have changed the last call's.
            for name, tree in self._containers.items():
                values.loaded.keywords[name] = values.fill(tree, call.numpy)

    def shared_cotangents(self) -> dict[str, Array]:
        window, levels = self.session.parts.window, zip(self.request.inputs, self._bundle_edges)  # noqa: B905
        return {
            key: np.ndarray(shape, dtype, window(self._bundles[first + position]), offset)
            for layout, first in itertools.islice(levels, 1, None)
            for key, (position, offset, dtype, shape) in layout.places.items()
        }
