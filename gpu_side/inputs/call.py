"""Takes a call apart, before anything is sent, into its structure and its tensors."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.autograd import forward_ad

from ...protocol import settings, torch_internals
from ...protocol.leaves import PartLeaf
from ...protocol.plans import AUTOGRAD, FINITE, TASK, CallPlan
from ...protocol.tensors import dtype_name, is_inexact
from ...protocol.trees import Container, Tree
from . import differences
from .batch.split import Batch
from .code.capture import Capture
from .parts import Part, Store
from .snapshot import Snapshot
from .specs import CPU, HALVES, ROWS, SHARED, TensorSpec, as_sent, requires_grad, spec_of
from .user_warnings import Once

MAX_EVALUATIONS = 1_000_000

NO_FORWARD_MODE = (
    "a fleet has no forward-mode derivatives. Use reverse mode: grad, vjp or jacrev, and "
    "jacrev(jacrev(f)) for a Hessian."
)


@dataclass(frozen=True)
class Options:
    """The choices that a loss, a layer or a task is built with."""

    kind: str
    numpy: bool
    timeout: float | None
    skip: bool
    source: str = AUTOGRAD
    argnums: int | tuple[int, ...] = 0
    eps: float | None = None
    draws: int = 0
    reduction: str = "none"
    batch_dims: int = 1
    stack: bool = False
    vectorize: bool = False
    has_aux: bool = False
    check_finite: bool = False
    # What the builder was given. Saved models hold these.
    arguments: dict[str, Any] = field(default_factory=dict, compare=False)


class Originals(NamedTuple):
    """The user's own objects. A graph outlives them, so a `Call` holds none."""

    values: list[Any]  # one for each of the call's specs
    modules: list[torch.nn.Module]


def draw_seed() -> int:
    """From torch's global generator, so that `manual_seed` and checkpointing govern it."""
    with torch_internals.without_transforms():
        return int(torch.randint(1 << 62, (), device=CPU).item())


def take_apart(
    store: Store,
    options: Options,
    functions: tuple[Any, Any],
    arguments: Sequence[Any],
    keywords: dict[str, Any],
    once: Once,
) -> tuple["Call", Originals]:
    """`functions` is fn and the vjp, if there is one."""
    fn, vjp = functions
    shared = keywords
    if type(fn) is functools.partial and not fn.args and vjp is None:
        # As keywords they follow `numpy=True`, and a new value does not reload the code.
        shared, fn = fn.keywords | keywords, fn.func
    frozen = options.source != AUTOGRAD and torch.is_grad_enabled()
    capture, originals = Capture(store, plain=isinstance(fn, str), frozen=frozen), list[Any]()
    if store.initializer:
        capture.leaf(store.initializer)
    call = Call(options, (fn, vjp), arguments, shared, capture, originals)
    for name, value in keywords.items():
        shape = value.shape if isinstance(value, (torch.Tensor, np.ndarray)) else ()
        if call.count > 1 and shape[: len(call.shape)] == call.shape:
            once.warn(
                f"keyword {name}",
                f"keyword {name!r} is as long as the batch, but keywords are not split: "
                "every sample gets all of it. Pass it by position to split it, or bind it "
                "with functools.partial to share it without this warning.",
            )
    differences.of_tensors(call.specs, originals, once)
    for topic, doubt in call.doubts.items():
        once.warn(topic, doubt)
    if capture.generator:
        differences.of_generator(*capture.generator, once)
    return call, Originals(originals, capture.modules)


class Call:
    """All of a call but its tensors, which it appends to `values`. It never changes."""

    def __init__(
        self,
        options: Options,
        functions: tuple[Any, Any],
        arguments: Sequence[Any],
        keywords: dict[str, Any],
        capture: Capture,
        values: list[Any],
    ) -> None:
        fn, vjp = functions
        self.options, self._store = options, capture.store
        self.name = fn if isinstance(fn, str) else getattr(fn, "__name__", type(fn).__name__)
        self.trees: list[Part] = []
        described = capture.function(fn, "fn"), capture.function(vjp, "grad")
        shared = {
            name: self._as_part(capture.tree(value, f"keyword {name!r}"))
            for name, value in keywords.items()
        }
        batch = Batch(arguments, options.batch_dims, capture, options.numpy)
        self.program, self.doubts = capture.program(), batch.doubts()
        self.handles = [part for handle in capture.handles.values() for part in handle.parts]
        self.count, self.shape, self.named_tuples = batch.count, batch.shape, capture.named_tuples
        self._lifetimes = capture.lifetimes() if capture.tensors else {}
        self.specs: list[TensorSpec] = []
        for owner, found in [
            (ROWS, batch.rows),
            *enumerate(batch.singles),
            (SHARED, capture.tensors),
        ]:
            self.specs += [spec_of(key, owner, value) for key, value in found.items()]
            values += found.values()
        self._read_types(batch, values)
        wanted = torch.is_grad_enabled() and options.kind != TASK
        # Positions among the specs.
        self.trainable = [at for at, value in enumerate(values) if wanted and requires_grad(value)]
        self._items: list[list[Any]] = [[*item, []] for item in batch.items]
        common, computed = list[str](), list[str]()
        for at in self.trainable:
            key, owner, *_ = self.specs[at]
            (common if owner < 0 else self._items[owner][2]).append(key)
            if owner == SHARED and not values[at].is_leaf:
                computed.append(key)
        if options.source != AUTOGRAD and self.count:
            self._check_argnums(batch, values)
        self.spec = CallPlan(
            options.kind,
            *described,
            arguments=batch.arguments,
            keywords=shared,
            program=self.program.id if self.program else None,
            handles=list(capture.handles),
            trainable=common,
            computed=computed,
            numpy=options.numpy,
            timeout=options.timeout,
            skip=options.skip,
            source=options.source,
            argnums=options.argnums,
            eps=options.eps,
            draws=options.draws,
            has_aux=options.has_aux,
            check_finite=options.check_finite,
            dtype=dtype_name(self.number_dtype),
            settings=settings.current(self._store.is_local),
        )

    def snapshot(self, values: Sequence[Any]) -> Snapshot:
        sent = list(map(as_sent, self.specs, values))
        return Snapshot(self._store, self.count, self.specs, sent, self._items, self._lifetimes)

    def _as_part(self, tree: Tree) -> Tree:
        """A container may be large, so it travels only when it changes."""
        is_long_text = isinstance(tree, (str, bytes)) and len(tree) >= 256
        if not (is_long_text or isinstance(tree, Container)):
            return tree
        self.trees.append(self._store.record(tree))
        return PartLeaf(self.trees[-1].id)

    def _read_types(self, batch: Batch, values: list[Any]) -> None:
        """The results take after the first input of a kind: positional ones, as they were given."""
        in_order = values
        if batch.singles and batch.rows:
            own = batch.rows | batch.singles[0]
            in_order = [own[key] for _, key in batch.keys(0)] + values
        tensors = (value for value in in_order if isinstance(value, torch.Tensor))
        self.device = next((tensor.device for tensor in tensors), CPU)
        first = next(filter(None, map(_floating, in_order)), None) or torch.get_default_dtype()
        self.half = first if first in HALVES else None
        self.number_dtype = torch.float64 if first is torch.float64 else torch.float32
        if torch_internals.forward_mode_is_on() and any(
            isinstance(value, torch.Tensor) and forward_ad.unpack_dual(value).tangent is not None
            for value in values
        ):
            raise NotImplementedError(NO_FORWARD_MODE)

    def _check_argnums(self, batch: Batch, values: list[Any]) -> None:
        argnums = self.options.argnums
        chosen = argnums if isinstance(argnums, tuple) else (argnums,)
        if max(chosen) >= len(batch.arguments):
            raise ValueError(
                f"argnums={argnums}, but the call has {len(batch.arguments)} to choose from."
            )
        self.coordinates, index, holders = 0, None, {}
        for at in self.trainable:
            key, owner, shape, *_ = self.specs[at]
            self.coordinates += values[at].numel() * (1 + values[at].is_complex())
            if index != max(0, owner):
                holders = batch.holders(index := max(0, owner))
            outside = [number for number in holders[key] if number not in chosen]
            if outside or not holders[key]:
                what = f"a tensor of shape {shape} in " + (
                    "a keyword, in fn or in its globals" if owner == SHARED else "an object"
                )
                raise ValueError(
                    f"{f'argument {outside[0]}' if outside else what} requires grad, but with this "
                    f"grad= only the tensors of argnums={argnums} get one. Detach it, pass it "
                    'as a positional argument named in argnums, or use grad="autograd".'
                )
        if self.options.source == FINITE and 2 * self.coordinates > MAX_EVALUATIONS:
            raise ValueError(
                f"FiniteDifferences would need {2 * self.coordinates:,} evaluations of fn; the "
                f"limit is {MAX_EVALUATIONS:,} a call. Use SPSA, whose cost does not grow with "
                "the input."
            )


def _floating(value: Any) -> torch.dtype | None:
    if isinstance(value, torch.Tensor):
        return value.dtype.to_real() if is_inexact(value) else None
    if value.dtype.kind == "f":
        return torch.float64 if value.dtype.itemsize >= 8 else torch.float32
    return None
