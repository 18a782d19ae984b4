"""The plan: all of a request but its values and its seed. It is equal from step to step.

The trainer builds and packs a plan once, as a part. A worker turns it into ready functions once.

Every tensor has a key, and a gradient has the key of its tensor. The keys are ``r0``, ``r1``...
for tensors that are split into rows, ``s0``... within one sample's items, ``w0``... for shared
tensors and ``o0``... within one sample's output.

A derivative is the same call at a higher `order`: the request that differentiates the results of
order n - 1 takes one cotangent for each of them, keyed by `cotangent_key`, and returns gradients
for all the inputs and cotangents that came before.
"""

import enum
from collections.abc import Sequence
from typing import Any, NamedTuple, Self, TypeAlias

from . import trees
from .settings import Settings
from .trees import Tree

# The kinds of call, and the sources of gradients.
LOSS, LAYER, TASK = "loss", "layer", "task"
AUTOGRAD, RETURNED, VJP, FINITE, SPSA = "autograd", "returned", "vjp", "finite", "spsa"
PERTURBED = "perturbed"

IMPORT_NAME = r"\w+(\.\w+)*:\w+(\.\w+)*"
VALUE = "o0"  # the key of a loss's only output

# The values of `RequestPlan.vectorize`. COMPARE also checks a first group against single samples.
TOGETHER, COMPARE = 1, 2
# The values of `RequestPlan.compile`. The second does not wait until a recording would pay.
RECORD_WHEN_DUE, RECORD_AT_ONCE = 1, 2
GROUP_BYTES = 128 << 20  # what the tensors of samples that run together should add up to


def cotangent_key(order: int, key: str) -> str:
    return f"{order}:{key}"


def noise_key(key: str) -> str:
    """The key of the noise that `Perturbed` adds to a tensor, which has a row for each draw."""
    return f"z{key}"


class Form(NamedTuple):
    """What a tensor is like: one sample's slice of rows, or a whole shared gradient."""

    key: str
    dtype: str  # NumPy's name for it
    shape: Sequence[int]


class Place(NamedTuple):
    """Where a shared tensor lies. Shared tensors travel in parts called bundles."""

    bundle: int  # the bundle's position among those of its inputs or cotangents
    offset: int
    dtype: str  # NumPy's name for it
    shape: Sequence[int]


Places: TypeAlias = dict[str, Place]  # by key


class Mode(enum.Enum):
    """What a request computes for each sample."""

    VALUE = "value"  # fn's result alone
    VALUE_AND_GRADIENT = "value and gradient"  # a loss, and its gradients for a cotangent of 1
    DERIVATIVE = "derivative"  # the gradients for the cotangents that come with the request


class CallPlan(NamedTuple):
    """What all the requests of a call have in common, but for the values of its tensors."""

    kind: str
    fn: Tree  # "module:name", or an object of the program
    vjp: Tree
    arguments: list[Tree]  # the positional arguments of every sample
    keywords: dict[str, Tree]
    program: int | None  # the part with the pickled objects
    handles: list[int]
    trainable: list[str]  # the keys of rows and shared tensors that want a gradient
    # Shared tensors with a history, which backward must not enter unless a sample used them.
    computed: list[str]
    numpy: bool
    timeout: float | None
    skip: bool  # on_error="skip"
    source: str  # where gradients come from
    argnums: int | Sequence[int]
    eps: float | None
    draws: int
    dtype: str  # for a result that is a plain number
    settings: Settings
    has_aux: bool
    check_finite: bool

    @classmethod
    def read(cls, fields: list[Any]) -> Self:
        """The plan that has travelled as that list."""
        plan = cls(*fields)
        return plan._replace(
            fn=trees.read(plan.fn),
            vjp=trees.read(plan.vjp),
            arguments=trees.read_each(plan.arguments),
            keywords={name: trees.read(tree) for name, tree in plan.keywords.items()},
            settings=Settings(*plan.settings),
        )


class InputLayout(NamedTuple):
    """How a call's inputs, or one order's cotangents, lie in a chunk.

    A chunk carries each of the `rows`; then, with `has_records`, the offsets of the samples' `Item`
    records and their bytes.
    """

    rows: list[Form]
    has_records: bool
    places: Places

    @classmethod
    def read(cls, fields: list[Any]) -> Self:
        rows, has_records, places = fields
        return cls(_read_forms(rows), has_records, _read_places(places))


class RequestPlan(NamedTuple):
    """What one evaluation of a call computes, and how its inputs and results are laid out."""

    mode: Mode
    order: int  # of the derivative; 0 for the forward pass
    keep: bool  # the worker keeps each sample's graph for a later request
    pieces: int  # each sample's evaluations are spread over this many units
    inputs: list[InputLayout]  # the call's inputs, then each order's cotangents
    rows: list[Form]  # of results
    output: Tree  # the tree of a layer's output that fits those rows
    summed: list[Form]  # the tensors of the `Sum`
    vectorize: int = 0  # or TOGETHER, or COMPARE
    compile: int = 0  # or RECORD_WHEN_DUE, or RECORD_AT_ONCE

    @classmethod
    def read(cls, fields: list[Any]) -> Self:
        """The plan that has travelled as that list."""
        plan = cls(*fields)
        return plan._replace(
            mode=Mode(plan.mode),
            inputs=[InputLayout.read(list(layout)) for layout in plan.inputs],
            rows=_read_forms(plan.rows),
            output=trees.read(plan.output),
            summed=_read_forms(plan.summed),
        )


class Constant(NamedTuple):
    """The part behind a handle: a shared value, or a factory that each worker calls once."""

    tree: Tree
    program: int | None
    handles: list[int]
    places: Places
    bundles: list[int]
    factory: bool
    initializer: bool  # a factory with no value; its tree may be the name of a module

    @classmethod
    def read(cls, fields: list[Any]) -> Self:
        constant = cls(*fields)
        return constant._replace(
            tree=trees.read(constant.tree), places=_read_places(constant.places)
        )


def _read_forms(forms: list[Any]) -> list[Form]:
    return list(map(Form._make, forms))


def _read_places(places: dict[str, Any]) -> Places:
    return {key: Place._make(place) for key, place in places.items()}
