"""Builds a request's plan, once: a later request with the same signature gets it again.

A plan is made from its signature and from nothing else, so one that is found again cannot be stale.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch

from ...protocol import codec, work
from ...protocol.messages import NodePlan
from ...protocol.plans import LOSS, VALUE, CallPlan, Form, InputLayout, Mode, RequestPlan
from ...protocol.sums import Sum, block_size
from ...protocol.trees import Tree
from ..inputs.parts import Part, Store
from ..inputs.specs import ROWS, SHARED, TensorSpec

# A last, shorter batch has a plan of its own, as may each of a step's calls of one loss.
_KEPT_PLANS = 4
_NUMPY_NAMES = {
    torch.float32: "<f4",
    torch.float64: "<f8",
    torch.complex64: "<c8",
    torch.complex128: "<c16",
}
_LOSS_ROWS = [Form(VALUE, "<f8", [])]


class Purpose(NamedTuple):
    """What a request is for."""

    mode: Mode
    order: int  # of the derivative; 0 for the forward pass
    keep: bool  # the workers keep their graphs for a later request


class Grouping(NamedTuple):
    """Whether a request's samples run together, under `vectorize`."""

    how: int = 0  # as `RequestPlan.vectorize`
    size: int = 0  # the most samples in a group, until the request's own replies say more


class LayerOutput(NamedTuple):
    """What every sample's output was like in a layer's last call."""

    input_rows: list[Form]  # of that call
    tree: Tree
    rows: list[Form]


class Signature(NamedTuple):
    """All that a plan follows from."""

    # The call's trees as bytes, which tell 1 from 1.0 and True. They are compared before `call`,
    # where `==` could raise for NumPy scalars of different kinds.
    packed_trees: bytes
    call: CallPlan
    store: Store  # the fleet's: the ids of parts mean nothing to another
    purpose: Purpose
    vectorize: int  # as `RequestPlan.vectorize`
    compile: int  # as `RequestPlan.compile`
    count: int  # type: ignore[assignment]  # of samples
    pieces: int  # of each sample
    retries: int
    inputs: list[InputLayout]
    gradients: list[TensorSpec]  # the rows and shared tensors whose gradients it returns
    last_output: LayerOutput | None


@dataclass(frozen=True, slots=True)
class Plan:
    """The trainer's view of a plan: what it has sent of it, and how to read the results."""

    signature: Signature
    request: RequestPlan
    part: Part  # for workers: the `CallPlan` and the `RequestPlan`
    node: NodePlan
    packed_node: bytes
    row_columns: dict[str, int]  # by key, the position of a row's mark among a unit's
    sum_positions: dict[str, int]  # by key, the position of a shared gradient in the `Sum`
    sum_size: int  # in bytes; 0 if no gradient is shared
    rows_for: Callable[[int], work.Rows]  # the layout of the results of so many units


def find_plan(recent: tuple[Plan, ...], signature: Signature) -> tuple[Plan, ...]:
    """Returns the plans to keep. The first of them is the signature's."""
    for at, plan in enumerate(recent):
        if plan.signature == signature:
            return (plan, *recent[:at], *recent[at + 1 :]) if at else recent
    return (_build(signature), *recent[: _KEPT_PLANS - 1])


def _build(signature: Signature) -> Plan:
    call, purpose, vectorize = signature.call, signature.purpose, signature.vectorize
    output, rows = _output_rows(signature)
    rows = rows + [_form(spec) for spec in signature.gradients if spec.owner == ROWS]
    summed = [_form(spec) for spec in signature.gradients if spec.owner == SHARED]
    # A `Sum` has its tensors of double precision first.
    summed.sort(key=lambda form: form.dtype in ("<f4", "<c8"))
    request = RequestPlan(
        mode=purpose.mode,
        order=purpose.order,
        keep=purpose.keep,
        pieces=signature.pieces,
        inputs=signature.inputs,
        rows=rows,
        output=output,
        summed=summed,
        vectorize=vectorize,
        compile=signature.compile,
    )
    units = signature.count * signature.pieces
    edges, wide = work.sum_layout(summed) if summed else ([], 0)
    # A derivative follows its forward's groups, so a forward has blocks if the derivative will sum.
    sums = summed or any(key in signature.inputs[0].places for key in call.trainable)
    in_blocks = call.settings.deterministic and (sums or vectorize)
    node = NodePlan(
        units=units,
        block=block_size(units, bool(vectorize)) if in_blocks else 0,
        marks=1 + len(rows),
        sum_edges=edges,
        sum_wide=wide,
        retries=signature.retries,
        skip=call.skip,
        timeout=call.timeout or 0.0,
    )
    return Plan(
        signature=signature,
        request=request,
        part=signature.store.record([call, request]),
        node=node,
        packed_node=codec.pack(node),
        row_columns={form.key: column for column, form in enumerate(rows, 1)},
        sum_positions={form.key: position for position, form in enumerate(summed)},
        sum_size=Sum.size(edges) if edges else 0,
        rows_for=functools.lru_cache(8)(functools.partial(work.Rows, rows)),
    )


def _output_rows(signature: Signature) -> tuple[Tree, list[Form]]:
    """The tree and the rows that fn's output is expected to have. Any other becomes a record."""
    if signature.call.kind == LOSS and not signature.purpose.order:
        return None, _LOSS_ROWS
    last = signature.last_output
    if last and last.input_rows == signature.inputs[0].rows:
        return last.tree, last.rows
    return None, []


def _form(spec: TensorSpec) -> Form:
    """The form of a gradient: one sample's slice of rows, or all of a shared tensor."""
    assert spec.dtype
    shape = spec.shape[1:] if spec.owner == ROWS else spec.shape
    return Form(spec.key, _NUMPY_NAMES.get(spec.dtype, "<f4"), list(shape))
