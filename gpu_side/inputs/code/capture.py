"""Collects what all the samples of a call share: fn, the keywords, and all that those reach.

Tensors and arrays are lifted out wherever they hide, so each travels only when its own content
changes and gets its own gradient. What remains is pickled as one program.
"""

from collections.abc import Callable, Hashable
from typing import Any, Generic, Literal, NamedTuple, TypeAlias, TypeVar

import torch

from ....protocol import trees
from ....protocol.leaves import FileLeaf, HandleLeaf, Leaf, ObjectLeaf
from ....protocol.machine import system
from ....protocol.torch_internals import buffers_of, parameters_of
from ....protocol.trees import Tree
from ..handles import Handle
from ..parts import Part, Store
from ..specs import is_dense, leaf_of, requires_grad
from .follow_ups import FollowUps, StartAgain
from .later import Reduced
from .modules import is_holder
from .paths import Root
from .pickling import CodePickler
from .reducers import reduce_lifted
from .refusals import Unfit, refusal, refuse_wrapper

# A sample's objects by id, and what to call with the pickler's memo if the program has some too.
SampleObjects: TypeAlias = tuple[dict[int, Any], Callable[[dict[int, Any]], None]]


class _Bare(NamedTuple, Generic[TypeVar("T")]):  # type: ignore[misc]
    """A named tuple with only what this version of Python gives every one."""

    field: int = 0


_BARE_NAMED_TUPLE = {*vars(trees.named_tuple("Bare")), *vars(_Bare), "__annotations_cache__"}


class Capture:
    """What one call shares: describe each value with `tree` or `function`, then ask for `program`.

    Args:
        plain: prefer what a node can read without unpickling.
        files: let the workers map an array's read-only file for themselves.
        frozen: the call would refuse a shared tensor that requires grad.
    """

    def __init__(
        self, store: Store, plain: bool = False, files: bool = False, frozen: bool = False
    ) -> None:
        self.store = store
        self._plain, self._files, self._frozen = plain, files, frozen
        self.tensors: dict[str, Any] = {}  # tensors and arrays, by key
        self.handles: dict[int, Handle] = {}  # by the id of their part
        self.modules: list[torch.nn.Module] = []
        self.classes: list[type] = []  # those that travel by value
        self.named_tuples: dict[tuple[str, ...], type] = {}  # by name and fields
        self.generator: tuple[str, str] | None = None  # a random one's class, and what holds it
        self.samples: list[SampleObjects] = []
        self.blame = "fn"  # the argument that objects are found in, for errors
        self._leaves: dict[int, Leaf] = {}  # by id
        self._objects: list[Any] = []  # the program's own, by position
        self._blames: list[str] = []  # one for each of those
        self._inside: set[int] = set()  # the ids of all that the program holds, but for code

    def tree(self, value: object, name: str) -> Tree:
        self.blame = name
        try:
            return trees.lift(value, self.leaf, self.kind)
        except Exception as error:
            raise refusal(name, error) from error

    def function(self, function: object, name: str) -> Tree:
        if function is None or isinstance(function, str):
            return function
        self.blame = name
        return self.leaf(function)

    def leaf(self, value: object) -> Leaf:
        leaf = self._leaves.get(id(value))
        if leaf is not None:
            return leaf
        if isinstance(value, Handle):
            return self._handle(value)
        if self._files and (leaf := _file_leaf(value)):
            return leaf
        if is_dense(value) or trees.is_plain_array(value):
            key = f"w{len(self.tensors)}"
            self.tensors[key] = value
            leaf = leaf_of(key, value)
        else:
            leaf = ObjectLeaf(len(self._objects))
            self._objects.append(value)
            self._blames.append(self.blame)
        self._leaves[id(value)] = leaf
        return leaf

    def kind(self, cls: type) -> Leaf | None:
        """A class for a container. A named tuple with no methods can do without."""
        if fields := getattr(cls, "_fields", None):
            self.named_tuples[cls.__name__, *fields] = cls
            if self._plain and _BARE_NAMED_TUPLE.union(fields).issuperset(vars(cls)):
                return None
        return self.leaf(cls)

    def program(self) -> Part | None:
        """Pickles the objects. Call this last: it finds more tensors."""
        # They refer to this capture, and a cycle would keep the user's tensors.
        samples, self.samples = self.samples, []
        if not self._objects:
            return None
        objects = self._objects.copy()
        for handle in self.handles.values():
            # Methods of a handle's classes read the globals as they are now, like any other code.
            objects += handle.classes
        try:
            pickler = self._pickle(objects)
        except _Failure as failure:
            raise self._refusal(failure) from failure.error
        pickler.dump(self.modules)
        if samples:
            self._relink(samples, pickler)
        self.classes = pickler.classes
        for cls in self.classes:
            if issubclass(cls, tuple) and hasattr(cls, "_fields"):
                self.named_tuples[cls.__name__, *cls._fields] = cls
        if pickler.generators:
            self.generator = pickler.generators[-1], "fn or a keyword"
        return self.store.part([pickler.file.getvalue()])

    def lifetimes(self) -> dict[str, Hashable]:
        """For each tensor, a value that is equal for those that tend to change together.

        A change in a module's own tensors must not touch any whose change rebuilds the program.
        """
        owners: dict[int, str] = {}
        for module in self.modules:
            tensors = *parameters_of(module).values(), *buffers_of(module).values()
            owners |= dict.fromkeys(map(id, tensors), "holder" if is_holder(module) else "module")
        return {
            key: (id(value) in self._inside, owners.get(id(value)), requires_grad(value))
            for key, value in self.tensors.items()
        }

    def _handle(self, handle: Handle) -> HandleLeaf:
        if handle.store is not self.store:
            raise Unfit("it is a handle from another fleet; make one with this fleet")
        if not handle.parts:
            raise Unfit("it is a handle that has been closed")
        self.handles[handle.parts[0].id] = handle
        return HandleLeaf(handle.parts[0].id)

    def _pickle(self, objects: list[Any]) -> CodePickler:
        omitted: set[tuple[str, str]] = set()
        while True:
            self.modules = []
            pickler = CodePickler(self._reduce)
            try:
                pickler.dump(objects)
                if pickler.needs_follow_ups:
                    FollowUps(pickler, omitted).dump()
            except StartAgain:
                continue
            except Exception as error:
                raise _Failure(error, pickler.last) from None
            return pickler

    def _reduce(self, value: Any, guessing: bool) -> Reduced | None:
        """`guessing`: the value may be there only for `eval` to find."""
        if isinstance(value, torch.nn.Module):
            refuse_wrapper(value)
            self.modules.append(value)
        elif guessing and requires_grad(value) and id(value) not in self._leaves:  # noqa: SIM102
            # As an input, the last step's `loss` would chain every step's graph to the one before.
            if self._frozen or not value.is_leaf:
                raise Unfit("it requires grad, and only `eval` may read it")
        self._inside.add(id(value))
        return reduce_lifted(value, self.leaf)

    def _relink(self, samples: list[SampleObjects], pickler: CodePickler) -> None:
        """Lets the samples that hold some of the program's objects refer to those."""
        common = [relink for objects, relink in samples if not self._inside.isdisjoint(objects)]
        memo = pickler.memo.copy() if common else {}
        for relink in common:
            relink(memo)

    def _refusal(self, failure: "_Failure") -> Exception:
        roots = list(map(Root, self._blames, self._objects))
        return refusal(self._first_to_fail(roots), failure.error, failure.culprit, roots)

    def _first_to_fail(self, roots: list[Root]) -> str:
        for root in roots:
            try:
                self._pickle([root.value])
            except _Failure:
                return root.name
        return "fn"


class _Failure(Exception):
    """A pickler's error, with the object that it had last met."""

    def __init__(self, error: Exception, culprit: object) -> None:
        self.error, self.culprit = error, culprit


def _file_leaf(value: Any) -> FileLeaf | None:
    if not trees.is_plain_array(value) or value.flags.writeable or not value.flags.forc:
        return None
    found = system.file_behind(value) if value.size else None
    if not found:
        return None
    path, inode, offset = found
    order: Literal["C", "F"] = "F" if value.flags.fnc else "C"
    return FileLeaf(path, inode, offset, value.dtype.str, list(value.shape), order)
