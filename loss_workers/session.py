"""What a worker holds for each trainer: parts, and what it has built from them.

Whatever is built from a part is filed under that part's id, and goes when the part is dropped.
"""

import functools
import os
import pkgutil
import sys
import traceback
from collections.abc import Callable, Collection
from typing import Any

from ..protocol import codec, mirror, modes, trees, work
from ..protocol.memory import SharedFile
from ..protocol.messages import Chunk, Payload
from ..protocol.trees import Tree
from ..protocol.work import Call, Constant
from .complaint import Complaint
from .program import Program, unpickle
from .slots import Slot, Watch


class Values:
    """Resolves the leaves of a call's or a constant's trees."""

    def __init__(
        self, session: "Session", source: Call | Constant, loaded: dict[int | None, Program]
    ) -> None:
        self.session, self._shared = session, source.shared
        self.slots: dict[str, Slot] = {}
        known = loaded.get(source.program)
        if known is None or not known.built_from.items() <= source.shared.items():
            self.program = Program(session.mirrors)
            if source.program is not None:
                session.refuse_if_restricted()
                # Loading writes to the mirrors, and may import what another program mirrors.
                session.owner.deactivate()
                self.program.load(session.read(source.program), self.leaf)
            loaded[source.program] = self.program
        self.program = loaded[source.program]
        self.slots = dict(self.program.captured)

    def leaf(self, leaf: Tree, numpy: bool = False) -> Any:
        tag = leaf[0]
        if tag == trees.OBJECT:
            return self.program.objects[leaf[1]]
        if tag == work.PART:
            return self.fill(self.session.read(leaf[1]), numpy)
        if tag == work.HANDLE:
            return self.session.handles[leaf[1]].value(numpy)
        key = leaf[1]
        if key not in self.slots:
            self.slots[key] = self.program.slot(leaf, self._shared[key], self.session.read)
        slot = self._current(key)
        return slot.array if numpy else slot.value

    def fill(self, tree: Tree, numpy: bool = False) -> Any:
        return trees.fill(tree, functools.partial(self.leaf, numpy=numpy))

    def function(self, tree: Tree) -> Any:
        return self.session.imported(tree) if type(tree) is str else self.fill(tree)

    def refresh(self) -> None:
        """Gives the slots these values again; another call may have had its turn since."""
        for key in self.slots:
            self._current(key)

    def _current(self, key: str) -> Slot:
        slot, part = self.slots[key], self._shared[key]
        if slot.part != part:
            slot.hold(part, self.session.read(part))
        return slot


class Handle:
    """The value behind `fleet.share` or `fleet.per_worker`."""

    def __init__(self, session: "Session", constant: Constant) -> None:
        self._constant = constant
        self._built: dict[bool, Any] = {}
        for inner in constant.handles:
            session.handle(inner)
        self.values = Values(session, constant, {})
        if constant.factory:
            session.owner.activate([self.values.program])
            made = self.values.function(constant.tree)()
            self._built = {False: made, True: made}

    def value(self, numpy: bool) -> Any:
        if numpy not in self._built:
            self._built[numpy] = self.values.fill(self._constant.tree, numpy)
        return self._built[numpy]

    def close(self) -> None:
        if self._constant.factory and callable(close := getattr(self._built[False], "close", None)):
            self.values.session.owner.activate([self.values.program])
            try:
                close()
            except Exception:
                traceback.print_exc()


class Loaded:
    """A call, ready to run a chunk."""

    def __init__(self, session: "Session", call: Call, values: Values, graphs: dict[int, Any]):
        self.session, self.call, self.values, self.graphs = session, call, values, graphs
        values.refresh()
        self.fn: Callable[..., Any] = values.function(call.fn)
        self.vjp = values.function(call.settings.get("vjp"))
        self.keywords = {
            name: values.fill(tree, call.numpy) for name, tree in call.keywords.items()
        }
        self.watch = Watch(values.slots.values(), values.program.modules)

    def unpickle(self, data: bytes, leaf: Callable[[Tree], Any]) -> list[Any]:
        self.session.refuse_if_restricted()
        objects: list[Any] = unpickle(data, mirror.Scope(self.session.mirrors, leaf))[0]
        return objects


class Session:
    def __init__(self, owner: "Sessions") -> None:
        self.owner = owner
        self.mirrors = mirror.Mirrors()
        self.parts: dict[int, Payload] = {}
        self.programs: dict[int | None, Program] = {}
        self.handles: dict[int, Handle] = {}
        self.ungrouped: set[int | None] = set()  # their samples cannot share a backward pass
        self._calls: dict[int, tuple[Call, Values, dict[int, Any]]] = {}

    def read(self, part: int) -> Any:
        return codec.decode(self.parts[part], self.owner.memory)

    def load(self, part: int) -> Loaded:
        known = self._calls.get(part)
        call = known[0] if known else work.from_list(Call, self.read(part))
        modes.apply(call.modes)
        self.owner.move_to(call.place)
        handles = [self.handle(handle).values.program for handle in call.handles]
        if not known:
            # A kept graph holds the slots of the call that built it.
            origin = self._calls.get(call.origin)
            values = origin[1] if origin else Values(self, call, self.programs)
            known = self._calls[part] = call, values, origin[2] if origin else {}
        self.owner.activate([*handles, known[1].program])
        return Loaded(self, *known)

    def handle(self, part: int) -> Handle:
        if part not in self.handles:
            self.handles[part] = Handle(self, work.from_list(Constant, self.read(part)))
        return self.handles[part]

    def imported(self, name: str) -> Any:
        only = self.owner.only
        if only is not None and name not in only:
            raise Complaint(f"it was started with --only {' --only '.join(only)}, not {name!r}.")
        return pkgutil.resolve_name(name)

    def refuse_if_restricted(self) -> None:
        if self.owner.only is not None:
            raise Complaint(
                "it was started with --only, so it unpickles nothing. Give fn as one of "
                f"{', '.join(map(repr, self.owner.only))}, and pass plain data alone."
            )

    def drop(self, parts: Collection[int]) -> None:
        for part in parts:
            if handle := self.handles.pop(part, None):
                handle.close()
            self.parts.pop(part, None)
            self.programs.pop(part, None)
            self.ungrouped.discard(part)
            self._calls.pop(part, None)


class Sessions:
    """All the trainers of one worker. One program at a time owns the process's modules."""

    def __init__(
        self, memory: SharedFile | None, only: list[str] | None = None, inline: bool = False
    ) -> None:
        self.memory, self.only, self.inline = memory, only, inline
        self.active: list[Program] | None = None
        self._installed = mirror.Installed()
        self._sessions: dict[int, Session] = {}
        self._place: list[str] | None = None

    def receive(self, chunk: Chunk) -> Session:
        session = self._sessions.get(chunk.session) or Session(self)
        self._sessions[chunk.session] = session
        session.drop(chunk.drops)
        session.parts.update(chunk.parts)
        return session

    def drop(self, session: int, parts: Collection[int]) -> None:
        if known := self._sessions.get(session):
            known.drop(parts)
            self.deactivate()
            if not known.parts:
                del self._sessions[session]

    def activate(self, programs: list[Program]) -> None:
        if programs == self.active:
            return
        self.deactivate()
        for program in programs:
            scope = program.scope
            scope.enter()
            # In the trainer the real modules must stay, but where fn itself imports them.
            names = scope.imports & scope.modules.keys() if self.inline else scope.modules
            self._installed.add({name: scope.modules[name] for name in names})
        self.active = programs

    def deactivate(self) -> None:
        self._installed.clear()
        self.active = None

    def move_to(self, place: list[str] | None) -> None:
        """Follows a trainer on this machine to its working folder and import path."""
        if place and self.memory and place != self._place:
            os.chdir(place[0])
            sys.path[:] = place[1:]
            self._place = place

    def close(self) -> None:
        for session, known in list(self._sessions.items()):
            self.drop(session, list(known.parts))
