"""Takes a call apart, before anything is sent, into its structure and its tensors."""

import enum
import functools
from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.autograd import forward_ad

from ...protocol import codec, settings, torch_internals
from ...protocol.leaves import PartLeaf
from ...protocol.plans import AUTOGRAD, PERTURBED, TASK, CallPlan
from ...protocol.tensors import dtype_name
from ...protocol.trees import Container, Tree
from . import differences
from .argnums import check_argnums
from .batch.items import Description
from .batch.split import Batch
from .code import contexts
from .code.capture import Capture
from .handles import Handle
from .noise import draw_noise, noise_specs
from .parts import Part, Store
from .snapshot import Snapshot
from .specs import CPU, HALVES, ROWS, SHARED, TensorSpec, as_sent, requires_grad, spec_of
from .user_warnings import Once

NO_FORWARD_MODE = (
    "a fleet has no forward-mode derivatives. Use reverse mode: grad, vjp or jacrev, and "
    "jacrev(jacrev(f)) for a Hessian."
)
# A keyword's text of this length or more travels as a part.
_LONG_TEXT = 256


class NoDefault(enum.Enum):
    """Stands for a `default` that was not given, since a task's may be None."""

    NO_DEFAULT = enum.auto()

    def __repr__(self) -> str:
        return "<no default>"


NO_DEFAULT = NoDefault.NO_DEFAULT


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
    sigma: float = 0.0
    reduction: str = "none"
    batch_dims: int = 1
    stack: bool = False
    compile: bool = False
    vectorize: bool = False
    has_aux: bool = False
    check_finite: bool = False
    audit: bool = False
    default: Any = field(default=NO_DEFAULT, compare=False)  # the result of a skipped sample
    # What the builder was given. Saved models hold these.
    arguments: dict[str, Any] = field(default_factory=dict, compare=False)


@dataclass(eq=False, slots=True)
class Call:
    """A call as it was submitted, but for the values of its tensors. It never changes."""

    options: Options
    name: str  # of fn, for messages
    plan: CallPlan
    # The plan's trees as bytes. Plans compare equal where one has 1 and the other 1.0 or True.
    packed_trees: bytes
    count: int  # of samples
    shape: tuple[int, ...]  # of the batch
    specs: list[TensorSpec]  # of its rows, then of each sample's own tensors, then of shared ones
    trainable: list[int]  # the positions of the specs that want a gradient
    coordinates: int  # the real numbers in those tensors, if autograd is not their source
    noise: list[TensorSpec]  # what `Perturbed` adds to the inputs
    items: list[Description]  # each sample's share of the positional lists, if there are any
    lifetimes: dict[str, Hashable]  # equal for the shared tensors that tend to change together
    store: Store
    program: Part | None
    keyword_parts: list[Part]  # of the keywords that may be large
    handle_parts: list[Part]
    # What the results are like.
    device: torch.device
    half: torch.dtype | None  # the half type of the first floating-point input, if it has one
    number_dtype: torch.dtype  # for a result that is a plain number
    named_tuples: dict[tuple[str, ...], type]  # the user's classes, by their name and fields

    def snapshot(self, values: Sequence[object], seed: int) -> Snapshot:
        """Copies the values, of which there is one for each spec. `seed` gives their noise."""
        specs, sent = self.specs, list(map(as_sent, self.specs, values))
        if self.noise:
            specs = specs + self.noise
            sent += draw_noise(self.noise, self.options.sigma, seed)
        return Snapshot(self.store, self.count, specs, sent, self.items, self.lifetimes)


class Originals(NamedTuple):
    """The user's own objects. A graph outlives them, so a `Call` holds none."""

    values: list[Any]  # one for each of the call's specs
    modules: list[torch.nn.Module]
    # For the plain loop of `check` and the audit.
    fn: Any
    vjp: Any
    keywords: dict[str, Any]  # with those that a partial had bound
    batch: Batch
    handles: Collection[Handle]


def draw_seed() -> int:
    """Draws from torch's global generator, so that `manual_seed` and checkpointing govern it."""
    with torch_internals.without_transforms():
        return int(torch.randint(1 << 62, (), device=CPU).item())


def take_apart(
    store: Store,
    options: Options,
    functions: tuple[Any, Any],
    arguments: Sequence[object],
    keywords: dict[str, Any],
    once: Once,
) -> tuple[Call, Originals]:
    """Looks at all that can have changed since the last call. `functions` is fn and the vjp."""
    fn, vjp = functions
    shared = keywords
    if type(fn) is functools.partial and not fn.args and vjp is None:
        # As keywords they follow `numpy=True`, and a new value does not reload the code.
        shared, fn = fn.keywords | keywords, fn.func
    frozen = options.source != AUTOGRAD and torch.is_grad_enabled()
    capture = Capture(store, plain=isinstance(fn, str), frozen=frozen)
    if store.initializer:
        capture.leaf(store.initializer)
    fn_tree, vjp_tree = capture.function(fn, "fn"), capture.function(vjp, "grad")
    keyword_trees, keyword_parts = _describe_keywords(shared, capture)
    batch = Batch(arguments, options.batch_dims, capture, options.numpy)
    program = capture.program()

    specs, values = _list_tensors(batch, capture)
    if torch_internals.forward_mode_is_on():
        _refuse_dual_tensors(values)
    wants_gradients = torch.is_grad_enabled() and options.kind != TASK
    trainable = [at for at, value in enumerate(values) if wants_gradients and requires_grad(value)]
    trainable_keys, computed_keys = _sort_trainable(specs, values, trainable, batch)
    coordinates, noise = 0, []
    if options.source != AUTOGRAD and batch.count:
        wanted = [specs[at] for at in trainable]
        coordinates = check_argnums(options.argnums, options.source, batch, wanted)
        if options.source == PERTURBED:
            noise = noise_specs(options.argnums, options.draws, batch, specs, values)
    device, floating = _first_device_and_dtype(batch, values)
    number_dtype = torch.float64 if floating is torch.float64 else torch.float32

    plan = CallPlan(
        kind=options.kind,
        fn=fn_tree,
        vjp=vjp_tree,
        arguments=batch.arguments,
        keywords=keyword_trees,
        program=program.id if program else None,
        handles=list(capture.handles),
        trainable=trainable_keys,
        computed=computed_keys,
        numpy=options.numpy,
        timeout=options.timeout,
        skip=options.skip,
        source=options.source,
        argnums=options.argnums,
        eps=options.eps,
        draws=options.draws,
        dtype=dtype_name(number_dtype),
        settings=settings.current(store.is_local),
        has_aux=options.has_aux,
        check_finite=options.check_finite,
    )
    call = Call(
        options=options,
        name=fn if isinstance(fn, str) else getattr(fn, "__name__", type(fn).__name__),
        plan=plan,
        packed_trees=codec.pack([batch.arguments, keyword_trees]),
        count=batch.count,
        shape=batch.shape,
        specs=specs,
        trainable=trainable,
        coordinates=coordinates,
        noise=noise,
        items=batch.items,
        lifetimes=capture.lifetimes() if capture.tensors else {},
        store=store,
        program=program,
        keyword_parts=keyword_parts,
        handle_parts=[part for handle in capture.handles.values() for part in handle.parts],
        device=device,
        half=floating if floating in HALVES else None,
        number_dtype=number_dtype,
        named_tuples=capture.named_tuples,
    )
    _warn_of_unsplit_keywords(keywords, batch, once)
    differences.of_tensors(specs, values, once)
    if contexts.any_is_open() and not options.numpy and any(spec.dtype for spec in specs):
        contexts.warn_of(once, differentiates=options.source == AUTOGRAD and bool(trainable))
    for topic, doubt in batch.doubts().items():
        once.warn(topic, doubt)
    if capture.generator:
        differences.of_generator(*capture.generator, once)
    return call, Originals(
        values, capture.modules, fn, vjp, shared, batch, capture.handles.values()
    )


def _describe_keywords(
    keywords: dict[str, Any], capture: Capture
) -> tuple[dict[str, Tree], list[Part]]:
    """A container may be large, so it becomes a part, which travels only when it changes."""
    described: dict[str, Tree] = {}
    parts = []
    for name, value in keywords.items():
        tree = capture.tree(value, f"keyword {name!r}")
        is_long_text = isinstance(tree, (str, bytes)) and len(tree) >= _LONG_TEXT
        if is_long_text or isinstance(tree, Container):
            parts.append(capture.store.record(tree))
            tree = PartLeaf(parts[-1].id)
        described[name] = tree
    return described, parts


def _list_tensors(batch: Batch, capture: Capture) -> tuple[list[TensorSpec], list[Any]]:
    """A spec for each of the call's tensors and arrays, and those themselves."""
    specs, values = [], []
    for owner, found in (
        (ROWS, batch.rows),
        *enumerate(batch.item_tensors),
        (SHARED, capture.tensors),
    ):
        for key, value in found.items():
            specs.append(spec_of(key, owner, value))
            values.append(value)
    return specs, values


def _sort_trainable(
    specs: list[TensorSpec], values: list[Any], trainable: list[int], batch: Batch
) -> tuple[list[str], list[str]]:
    """Returns the plan's `trainable` and `computed`. A sample's own keys go in its description."""
    keys, computed = [], []
    for at in trainable:
        spec = specs[at]
        if spec.owner >= 0:
            batch.items[spec.owner].trainable.append(spec.key)
            continue
        keys.append(spec.key)
        if spec.owner == SHARED and not values[at].is_leaf:
            computed.append(spec.key)
    return keys, computed


def _first_device_and_dtype(batch: Batch, values: list[Any]) -> tuple[torch.device, torch.dtype]:
    """The first tensor's device and the first floating-point dtype, which the results take after.

    Positional arguments come first, in the order in which they were given.
    """
    if batch.item_tensors and batch.rows:
        first_sample = batch.rows | batch.item_tensors[0]
        values = [first_sample[key] for _, key in batch.keys(0)] + values
    device = floating = None
    for value in values:
        if isinstance(value, torch.Tensor):
            device = device or value.device
            if not floating and (value.is_floating_point() or value.is_complex()):
                floating = value.dtype.to_real()
        elif not floating and value.dtype.kind == "f":
            floating = torch.float64 if value.dtype.itemsize >= 8 else torch.float32
        if device and floating:
            break
    return device or CPU, floating or torch.get_default_dtype()


def _refuse_dual_tensors(values: list[Any]) -> None:
    for value in values:
        if isinstance(value, torch.Tensor) and forward_ad.unpack_dual(value).tangent is not None:
            raise NotImplementedError(NO_FORWARD_MODE)


def _warn_of_unsplit_keywords(keywords: dict[str, Any], batch: Batch, once: Once) -> None:
    for name, value in keywords.items():
        shape = value.shape if isinstance(value, (torch.Tensor, np.ndarray)) else ()
        if batch.count > 1 and shape[: len(batch.shape)] == batch.shape:
            once.warn(
                f"keyword {name}",
                f"keyword {name!r} is as long as the batch, but keywords are not split: "
                "every sample gets all of it. Pass it by position to split it, or bind it "
                "with functools.partial to share it without this warning.",
            )
