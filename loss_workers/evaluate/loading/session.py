"""What a worker has built for each trainer: programs, handles' values and kept graphs.

Whatever is built from a part is filed under that part's id, and goes when the part is dropped.
"""

import functools
import os
import traceback
from collections.abc import Callable, Collection, Iterator
from types import ModuleType
from typing import Any

import numpy as np

from ....protocol import mirror, seeding, trees
from ....protocol.leaves import (
    ArrayLeaf,
    FileLeaf,
    HandleLeaf,
    Leaf,
    LentLeaf,
    ObjectLeaf,
    PartLeaf,
    TensorLeaf,
)
from ....protocol.machine.memory import Machine
from ....protocol.plans import CallPlan, Constant, InputLayout, Places
from ....protocol.trees import Tree
from ..graphs import GraphStore
from ..tracebacks import Misuse, explain
from .loaded import Loaded
from .parts import Parts
from .process import Process
from .program import Loans, Program, unpickle
from .slots import Bundle, Slot
from .watch import Watch


class Values:
    """The shared values of a call or of a constant: it resolves the leaves of their trees.

    `programs` has those that it may share with others; it adds any that it loads.
    """

    def __init__(
        self,
        session: "Session",
        program: int | None,
        places: Places,
        programs: dict[int | None, list[Program]],
    ) -> None:
        self._session, self._program_part, self._places = session, program, places
        self._programs = programs
        self.program = Program(session.mirrors)
        self.signature = ""  # of the call that it serves
        self.loaded: Loaded | None = None  # for as long as the shared tensors stay as they are
        self._bundles: list[int] | None = None
        self._own_slots: dict[str, Slot] = {}  # of the tensors outside the program
        self._new_slots = self._own_slots  # where `leaf` puts the slots that it makes
        self._mapped: dict[int, Bundle] = {}
        self._files: dict[str, Any] = {}

    @property
    def slots(self) -> dict[str, Slot]:
        return self.program.slots | self._own_slots

    def bind(self, bundles: list[int]) -> None:
        """Gives the shared tensors the contents of those parts, loading the program if it must."""
        if bundles == self._bundles and self.program.bound_places is self._places:
            return
        self._bundles, self._mapped, self.loaded = bundles, {}, None
        self._new_slots = self._own_slots = {
            key: slot for key, slot in self._own_slots.items() if self._fits(slot)
        }
        known = self._programs.setdefault(self._program_part, [])
        fitting = (each for each in known if all(map(self._fits, each.fixed.values())))
        self.program = next(fitting, None) or self._load(known)
        for key, slot in self.program.movable.items():
            if not self._fits(slot):
                slot.move(self._bundle(key), self._places[key])
        self.program.bound_places = self._places

    def load(self, call: CallPlan) -> None:
        """Makes `loaded`, from the contents that have been bound and the call's handles."""
        session = self._session
        handles = [session.handles[handle] for handle in call.handles]
        programs = [*(each.program for each in handles), self.program]
        session.process.activate(programs)
        self.drop_caches()
        fn, vjp = self.function(call.fn), self.function(call.vjp)
        keywords = {name: self.fill(tree, call.numpy) for name, tree in call.keywords.items()}
        slots = self.slots
        leaves = {key: slots[key].value for key in call.trainable if key in slots}
        constants = [bundle for each in handles for bundle in each.constants]
        watch = Watch(slots.values(), leaves, self.program, constants)
        self.loaded = Loaded(fn, vjp, keywords, programs, slots, leaves, watch, session.graphs)

    def drop_caches(self) -> None:
        """Puts fn's objects, and the shared tensors' attributes, back as they were loaded."""
        # A tensor outside the program arrives with no attributes.
        attributes = [vars(slot.value) for slot in self._own_slots.values() if slot.is_tensor]
        if self.program.initial_state.restore() or any(attributes):
            # A custom backward may read what its forward has left there.
            self._session.graphs.forget(self.program)
        for each in attributes:
            each.clear()

    def unbind(self) -> None:
        self.program, self._bundles, self.loaded = Program(self._session.mirrors), None, None
        self._new_slots = self._own_slots = {}
        self._mapped = {}

    def leaf(self, leaf: Leaf, numpy: bool = False) -> Any:
        if isinstance(leaf, ObjectLeaf):
            return self.program.objects[leaf.position]
        if isinstance(leaf, LentLeaf):
            self._session.lender = self
            return self._session.loans.lend(self.program.instances[leaf.position])
        if isinstance(leaf, PartLeaf):
            return self.fill(self._session.parts.value(leaf.part, trees.read), numpy)
        if isinstance(leaf, HandleLeaf):
            return self._session.handles[leaf.part].value(numpy)
        if isinstance(leaf, FileLeaf):
            if repr(leaf) not in self._files:
                self._files[repr(leaf)] = _mapped_file(leaf)
            return self._files[repr(leaf)]
        assert isinstance(leaf, (TensorLeaf, ArrayLeaf))
        key = leaf.key
        slot = self.program.slots.get(key) or self._new_slots.get(key)
        if slot is None:
            slot = self._new_slots[key] = Slot(leaf, self._bundle(key), self._places[key])
        return slot.array if numpy else slot.value

    def fill(self, tree: Tree, numpy: bool = False) -> Any:
        if not isinstance(tree, tuple):
            return tree
        return trees.fill(tree, functools.partial(self.leaf, numpy=numpy))

    def function(self, tree: Tree) -> Any:
        return self._session.process.imported(tree) if type(tree) is str else self.fill(tree)

    def _fits(self, slot: Slot) -> bool:
        assert self._bundles is not None
        place = self._places[slot.leaf.key]
        return slot.lies_at(self._bundles[place.bundle], place)

    def _bundle(self, key: str) -> Bundle:
        """The mapping that holds a tensor. Equal bundles are one part, but are mapped apart."""
        assert self._bundles is not None
        position = self._places[key].bundle
        if position not in self._mapped:
            self._mapped[position] = self._session.parts.map(self._bundles[position])
        return self._mapped[position]

    def _load(self, known: list[Program]) -> Program:
        session = self._session
        program = self.program = Program(session.mirrors)
        if self._program_part is not None:
            session.process.refuse_if_restricted()
            # Loading writes to the mirrors, and may import what another program mirrors.
            session.process.deactivate()
            self._new_slots = program.slots
            try:
                program.load(session.parts.window(self._program_part), self.leaf)
            finally:
                self._new_slots = self._own_slots
        known.append(program)
        return program


def _mapped_file(leaf: FileLeaf) -> Any:
    with open(leaf.path, "rb") as file:
        if os.fstat(file.fileno()).st_ino != leaf.inode:
            raise Misuse(
                f"{leaf.path} has been replaced since its memmap was given to fleet.share."
            )
        return np.memmap(
            file, np.dtype(leaf.dtype), "r", leaf.offset, tuple(leaf.shape), leaf.order
        )


class LoadedHandle:
    """The value behind `fleet.share` or `fleet.per_worker`."""

    def __init__(self, session: "Session", constant: Constant) -> None:
        self._process, self._constant = session.process, constant
        self._built: dict[bool, Any] = {}
        self._values = Values(session, constant.program, constant.places, {})
        inner = [session.handle(part) for part in constant.handles]
        self._values.bind(constant.bundles)
        self.program = self._values.program
        # What a factory captures is its object's to write to.
        self.constants: list[Bundle] = [bundle for each in inner for bundle in each.constants]
        if constant.factory:
            self._process.activate([self.program])
            with self._process.settings.keeping(), seeding.restored():
                # The last sample's seed may be another worker's too, or another run's.
                seeding.seed_from_system()
                factory = self._values.function(constant.tree)
                made = None if isinstance(factory, ModuleType) else factory()
            self._built = {False: made, True: made}
        else:
            self.value(False)
            self.constants += {slot.bundle for slot in self._values.slots.values() if slot.bundle}

    @property
    def has_object(self) -> bool:
        """Whether a factory made its value, whose end may then take any time."""
        return self._constant.factory and not self._constant.initializer

    @property
    def slots(self) -> dict[str, Slot]:
        return self._values.slots

    @property
    def inner(self) -> list[int]:
        """The handles that its value holds."""
        return self._constant.handles

    def value(self, numpy: bool) -> Any:
        if numpy not in self._built:
            self._built[numpy] = self._values.fill(self._constant.tree, numpy)
        return self._built[numpy]

    def close(self) -> None:
        if self.has_object:
            self._process.activate([self.program])
            try:
                if callable(getattr(self._built[False], "close", None)):
                    self._built[False].close()
            except Exception:
                traceback.print_exc()
            # Its `__del__` may read the globals that are about to go.
            self._built.clear()
        self.program.scope.withdraw()


class Session:
    """All that a worker holds for one trainer."""

    def __init__(self, process: Process, memory: Machine) -> None:
        self.process, self.parts, self.mirrors = process, Parts(memory), mirror.Mirrors()
        self.handles: dict[int, LoadedHandle] = {}
        self.loans = Loans()
        self.lender: Values | None = None  # whose objects are on loan
        self.graphs = GraphStore()
        self._programs: dict[int | None, list[Program]] = {}
        self._values: dict[int, Values] = {}  # by plan

    def values(self, plan: int, call: CallPlan, inputs: InputLayout) -> Values:
        """A plan's values. A forward and its derivatives share them, and so share fn's caches."""
        # As text, because `==` would take the keywords 1, 1.0 and True for the same.
        signature = repr((call, inputs))
        values = next((each for each in self._values.values() if each.signature == signature), None)
        if values is None:
            values = Values(self, call.program, inputs.places, self._programs)
            values.signature = signature
        self._values[plan] = values
        return values

    def handle(self, part: int) -> LoadedHandle:
        if part not in self.handles:
            constant = self.parts.value(part, Constant.read)
            try:
                self.handles[part] = LoadedHandle(self, constant)
            except Exception as error:
                if not constant.initializer:
                    raise
                raise Misuse(f"the fleet's initializer failed: {explain(error)}") from error
        return self.handles[part]

    def handles_within(self, parts: list[int]) -> Iterator[LoadedHandle]:
        """Those handles, each followed by the ones that it holds."""
        for part in parts:
            yield self.handles[part]
            yield from self.handles_within(self.handles[part].inner)

    def take_back_loans(self) -> None:
        """Ends a sample's loans, and drops fn's caches, which may hold that sample's tensors."""
        self.loans.take_back()
        if lender := self.lender:
            self.lender = None
            lender.drop_caches()

    def unpickle(self, data: bytes, leaf: Callable[[Leaf], Any]) -> list[Any]:
        self.process.refuse_if_restricted()
        objects: list[Any] = unpickle(data, mirror.Scope(self.mirrors, leaf))[0]
        return objects

    def drop(self, parts: Collection[int]) -> None:
        self.take_back_loans()  # Now, while the lender's program is still whole.
        for part in parts:
            self.graphs.drop(part)
            self._values.pop(part, None)
            if part in self.handles:
                for values in self._values.values():
                    values.loaded = None
                self.handles.pop(part).close()
                self.process.deactivate()
            if part in self._programs:
                self._withdraw(self._programs.pop(part))
        if mapped := self.parts.mapped(parts):
            self._let_go_of(mapped)
        self.parts.drop(parts)

    def _let_go_of(self, bundles: Collection[int]) -> None:
        def views(slot: Slot) -> bool:
            return slot.bundle is not None and slot.bundle.part in bundles

        for values in self._values.values():
            if any(map(views, values.slots.values())):
                values.unbind()
        for programs in self._programs.values():
            stale = [each for each in programs if any(map(views, each.fixed.values()))]
            programs[:] = [each for each in programs if each not in stale]
            self._withdraw(stale)
            for program in programs:
                for slot in filter(views, program.movable.values()):
                    slot.vacate()
                    program.bound_places = None

    def _withdraw(self, programs: list[Program]) -> None:
        for program in programs:
            self.process.deactivate()
            program.scope.withdraw()
