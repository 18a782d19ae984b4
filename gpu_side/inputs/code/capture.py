"""Collects what all the samples of a call share: fn, the keywords, and all that those reach.

Tensors and arrays are lifted out wherever they hide, so each travels only when its own content
changes and gets its own gradient. What remains is pickled as one program.
"""

import copyreg
import pickle
from collections.abc import Callable, Hashable
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch.nn.parallel import DistributedDataParallel

from ....protocol import mirror, trees
from ....protocol.leaves import FileLeaf, HandleLeaf, Leaf, ObjectLeaf
from ....protocol.machine import system
from ....protocol.trees import Tree
from ..handles import Handle
from ..parts import Part, Store
from ..specs import NotDense, is_dense, leaf_of, requires_grad
from .generators import GENERATORS
from .paths import path_to
from .pickling import CodePickler

_ADVICE = (
    " Build it on each worker with fleet.per_worker(factory), and pass that handle as a keyword. "
    "For a large constant there is fleet.share(value)."
)
_TRAINABLE_ADVICE = " Send a module that pickles, such as the one that this was made from."


class _Bare(NamedTuple, Generic[TypeVar("T")]):  # type: ignore[misc]
    """It has whatever this version of Python gives every named tuple."""

    field: int = 0


_BARE_NAMED_TUPLE = {*vars(trees.named_tuple("Bare")), *vars(_Bare), "__annotations_cache__"}


class Unfit(ValueError):
    """It could be pickled, but must not be."""


def refusal(what: str, error: Exception, culprit: Any = None) -> Exception:
    """Puts the argument's name on whatever stops it from being sent."""
    if isinstance(error, RecursionError) or "recursion" in str(error):
        return ValueError(f"{what} cannot be sent: it is nested too deeply.")
    if isinstance(error, (Unfit, trees.TooDeep)):
        return ValueError(f"{what} cannot be sent: {error}.")
    # A handle cannot carry a gradient.
    advice = "" if isinstance(error, NotDense) else _ADVICE
    if isinstance(culprit, torch._C.ScriptModule):
        culprit = torch.jit._recursive.wrap_cpp_module(culprit)
    if isinstance(culprit, torch.nn.Module) and any(p.requires_grad for p in culprit.parameters()):
        advice = _TRAINABLE_ADVICE
    return TypeError(f"{what} cannot be sent to the workers: {str(error).rstrip('.')}.{advice}")


class Capture:
    """`plain` prefers what a node can read without unpickling.

    With `files`, the workers map an array's read-only file for themselves. With `frozen`, the call
    would refuse a shared tensor that requires grad.
    """

    def __init__(
        self, store: Store, plain: bool = False, files: bool = False, frozen: bool = False
    ) -> None:
        self.store, self._plain, self._files, self._frozen = store, plain, files, frozen
        self.tensors: dict[str, Any] = {}
        self.handles: dict[int, Handle] = {}
        self.modules: list[torch.nn.Module] = []
        self.classes: list[type] = []
        self.named_tuples: dict[tuple[str, ...], type] = {}
        self.generator: tuple[str, str] | None = None  # its class, and what holds it
        # Each sample's objects by id, and what to call with the memo if the program has some too.
        self.samples: list[tuple[dict[int, Any], Callable[[dict[int, Any]], None]]] = []
        self.blame = "fn"  # the argument that objects are found in, for errors
        self._leaves: dict[int, Leaf] = {}
        self._pickled: set[int] = set()  # the ids of what lies inside the program
        self._seen: set[int] = set()  # the ids of its other objects
        self._objects: list[Any] = []
        self._blames: list[str] = []

    def tree(self, value: Any, name: str) -> Tree:
        self.blame = name
        try:
            return trees.lift(value, self.leaf, self.kind)
        except Exception as error:
            raise refusal(name, error) from error

    def function(self, function: Any, name: str) -> Tree:
        self.blame = name
        return function if function is None or isinstance(function, str) else self.leaf(function)

    def leaf(self, value: Any) -> Leaf:
        leaf = self._leaves.get(id(value))
        if leaf is not None:
            return leaf
        if isinstance(value, Handle):
            return self._handle(value)
        if self._files and (leaf := _file_leaf(value)):
            return leaf
        if is_dense(value) or trees.is_plain_array(value):
            key = f"w{len(self.tensors)}"
            leaf, self.tensors[key] = leaf_of(key, value), value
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
        """Call this last: it finds more tensors."""
        if not self._objects:
            self.samples = []
            return None
        # Methods of a handle's classes read the globals as they are now, like any other code.
        classes = [cls for handle in self.handles.values() for cls in handle.classes]
        omitted: set[tuple[str, str]] = set()
        while True:
            self.modules = []
            pickler = self._pickler = CodePickler(self._special, omitted)
            try:
                if pickler.dump_with_modules(self._objects + classes):
                    break
            except Exception as error:
                roots = list(zip(self._blames, self._objects, strict=True))
                raise refusal(
                    path_to(pickler.last, roots) or self._culprit(), error, pickler.last
                ) from error
        pickler.dump(self.modules)
        del self._pickler  # it refers to this, and a cycle would keep the user's tensors
        self.classes = pickler.classes
        common = [relink for own, relink in self.samples if not self._seen.isdisjoint(own)]
        memo, self.samples = pickler.memo.copy() if common else {}, []
        for relink in common:
            relink(memo)
        for cls in pickler.classes:
            if issubclass(cls, tuple) and hasattr(cls, "_fields"):
                self.named_tuples[cls.__name__, *cls._fields] = cls
        return self.store.part([pickler.file.getvalue()])

    def lifetimes(self) -> dict[str, Hashable]:
        """For each tensor, a value that is equal for those that tend to change together.

        A change in a module's own tensors must not touch any whose change rebuilds the program.
        """
        tables = [table for each in self.modules for table in (each._parameters, each._buffers)]
        owned = {id(tensor) for table in tables for tensor in table.values()}
        return {
            key: (id(value) in self._pickled, id(value) in owned, requires_grad(value))
            for key, value in self.tensors.items()
        }

    def _handle(self, handle: Handle) -> HandleLeaf:
        if handle.store is not self.store:
            raise Unfit("it is a handle from another fleet; make one with this fleet")
        if not handle.parts:
            raise Unfit("it is a handle that has been closed")
        self.handles[handle.parts[0].id] = handle
        return HandleLeaf(handle.parts[0].id)

    def _special(self, value: Any) -> Any:
        if isinstance(value, torch.nn.Module):
            refuse_wrapper(value)
            self.modules.append(value)
        elif isinstance(value, GENERATORS) and not self._pickler.guessing:
            self.generator = type(value).__name__, "fn or a keyword"
        elif self._pickler.guessing and requires_grad(value) and id(value) not in self._leaves:  # noqa: SIM102
            # As an input, the last step's `loss` would chain every step's graph to the one before.
            if self._frozen or not value.is_leaf:
                raise Unfit("it requires grad, and only `eval` may read it")
        self._seen.add(id(value))
        if reduced := reduce_lifted(value, self.leaf):
            self._pickled.add(id(value))
        return reduced

    def _culprit(self) -> str:
        """The argument that does not pickle, where no attribute leads to what failed."""
        for value, name in zip(self._objects, self._blames, strict=True):
            try:
                CodePickler(self._special, set()).dump_with_modules(value)
            except Exception:
                return name
        return "fn"


def _file_leaf(value: Any) -> FileLeaf | None:
    if not trees.is_plain_array(value) or value.flags.writeable or not value.flags.forc:
        return None
    found = system.file_behind(value) if value.size else None
    if not found:
        return None
    path, inode, offset = found
    return FileLeaf(
        path, inode, offset, value.dtype.str, list(value.shape), "F" if value.flags.fnc else "C"
    )


def refuse_wrapper(module: torch.nn.Module) -> None:
    if isinstance(module, DistributedDataParallel):
        raise Unfit(
            "DistributedDataParallel must run in the trainer to average gradients. Call the "
            "fleet inside the forward of the module that it wraps, and pass a submodule"
        )


def reduce_lifted(value: Any, leaf: Callable[[Any], Leaf]) -> Any:
    """A reduce tuple that leaves a tensor, an array or a handle out of a pickle, or None."""
    if isinstance(value, Handle) or trees.is_plain_array(value) or is_dense(value):
        return mirror.lifted, tuple(leaf(value))
    if isinstance(value, torch.nn.Module) and "parametrizations" in value._modules:
        # It refuses to be pickled because its class is made on the fly; such classes travel here.
        state = type(value).__bases__[0].__getstate__(value)  # type: ignore[call-arg]
        return object.__new__, (type(value),), state
    if isinstance(value, torch.Tensor):
        # A sparse tensor copies its pieces, so it could not follow slots that change.
        return pickle.loads, (pickle.dumps(value.cpu()),)
    if hasattr(type(value), "__getattr__") and not hasattr(type(value), "__setstate__"):
        # Loading would ask a wrapper for that method while it has nothing to pass the question to.
        reduced = reduce_object(value)
        if is_plain(value, reduced) and type(reduced[2]) is dict:
            return *reduced[:3], None, None, mirror.fill_fields
    return None


def reduce_object(value: Any) -> Any:
    """What pickle would make of a Python object; None for anything else."""
    if not mirror.is_python_object(value) or type(value) in CodePickler.dispatch_table:
        return None
    return value.__reduce_ex__(5)


def is_plain(value: Any, reduced: Any) -> bool:
    """Whether the reduce tuple only makes an empty object and gives it a state."""
    empty = copyreg.__newobj__, (type(value),)  # type: ignore[attr-defined]
    return bool(reduced) and reduced[:2] == empty and len(reduced) > 2 and not any(reduced[3:])
