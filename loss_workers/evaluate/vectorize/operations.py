"""Sorts torch's operations by what they need beyond vmap's batching rules."""

import enum
import functools
from typing import Any, NamedTuple

import torch

from ....protocol.torch_internals import (
    AnyOperator,
    OperatorOverload,
    OperatorPacket,
    autocast_is_on,
    is_batched,
    schema_of,
    unwrap_one_transform,
)
from .checked_rules import Trait, name_of, unfit_for
from .tensors import tensors_in


class Kind(enum.Enum):
    """What an operation needs from a group's mode."""

    ORDINARY = enum.auto()
    METADATA = enum.auto()  # Reads what all samples have in common, such as the shape.
    WRITE = enum.auto()  # Changes its first argument.
    INDEX = enum.auto()  # Reads or assigns `tensor[index]`.
    VALUE = enum.auto()  # Turns a tensor into a Python value.
    AUTOGRAD_FLAG = enum.auto()  # Reads a flag that vmap's wrapper hides.
    DATA = enum.auto()  # `.data`, which the wrapper lacks.
    LAYOUT = enum.auto()  # Reads the strides, or copies depending on them.
    NORM = enum.auto()  # May update running statistics, and leaves their version as it was.
    CUSTOM = enum.auto()  # Its backward is the user's code.
    TIES = enum.auto()  # With no `dim`, the rule gives one of several equal elements all gradient.
    EMBEDDING = enum.auto()  # The rule joins the samples' tables, and counts all their indices.
    REFUSED = enum.auto()  # Only a sample on its own can do it.


_NAMES = {
    Kind.METADATA: """shape size dim ndim ndimension dtype device layout numel nelement __len__
        element_size itemsize nbytes is_floating_point is_complex is_cpu is_cuda is_meta is_nested
        is_quantized is_sparse""",
    Kind.WRITE: """__iadd__ __isub__ __imul__ __idiv__ __itruediv__ __ifloordiv__ __imod__ __ipow__
        __iand__ __ior__ __ixor__ __ilshift__ __irshift__""",
    Kind.INDEX: "__getitem__ __setitem__",
    Kind.VALUE: """__bool__ __int__ __index__ __float__ __complex__ __contains__ __repr__ __format__
        item tolist equal allclose is_nonzero""",
    Kind.AUTOGRAD_FLAG: "requires_grad is_leaf",
    Kind.DATA: "data",
    Kind.LAYOUT: "reshape reshape_as flatten ravel contiguous is_contiguous stride",
    Kind.NORM: "batch_norm instance_norm",
    Kind.TIES: "max min median nanmedian",
    Kind.EMBEDDING: "embedding",
    Kind.REFUSED: """numpy __array__ __dlpack__ __reduce_ex__ __deepcopy__ data_ptr storage
        untyped_storage as_strided as_strided_ as_strided_scatter set_ resize_ resize_as_ _base
        _version apply_ map_ backward grad grad_fn register_hook register_post_accumulate_grad_hook
        retain_grad requires_grad_ detach_ _make_dual native_batch_norm _native_batch_norm_legit
        batch_norm_update_stats fused_moving_avg_obs_fake_quant""",
}
_KINDS = {name: kind for kind, names in _NAMES.items() for name in names.split()}


class FunctionFacts(NamedTuple):
    """What a group must know of one of torch's functions."""

    kind: Kind
    unfit_for: tuple[Trait, ...]  # the calls that must not use vmap's rule


@functools.lru_cache(4096)
def look_up(func: object) -> FunctionFacts:
    return FunctionFacts(_kind_of(func), unfit_for(func))


def _kind_of(func: object) -> Kind:
    name = name_of(func)
    if getattr(func, "__name__", "") == "__set__":
        return Kind.REFUSED
    if name in _KINDS:
        return _KINDS[name]
    if name.endswith("_") and not name.endswith("__"):
        return Kind.WRITE
    if isinstance(func, OperatorOverload) and schema_of(func).is_mutable:
        return Kind.REFUSED
    if isinstance(func, (AnyOperator, OperatorPacket)):
        is_torchs_own = str(func).startswith("aten.")
        return Kind.ORDINARY if is_torchs_own else Kind.CUSTOM
    return Kind.ORDINARY


def written_by(kind: Kind, args: tuple[object, ...], kwargs: dict[str, Any]) -> list[torch.Tensor]:
    """The tensors that a call writes into."""
    if kind is Kind.WRITE or kwargs.get("inplace"):
        return tensors_in(args[:1] or list(kwargs.values())[:1])
    if kwargs.get("max_norm") is not None:  # An embedding rescales the rows that it looks up.
        return tensors_in(args[1:2])
    if kind is Kind.NORM and kwargs.get("training", kwargs.get("use_input_stats", True)):
        # They lie at these places in torch's functions, and in the two of torch.nn.functional.
        return tensors_in(
            args[3:5] or args[1:3] or map(kwargs.get, ("running_mean", "running_var"))
        )
    return tensors_in([kwargs.get("out")])


def rule_is_wrong(
    operation: FunctionFacts,
    operands: list[torch.Tensor],
    args: tuple[object, ...],
    kwargs: dict[str, Any],
) -> bool:
    """Whether vmap's answer may differ from the loop's. One of the operands is batched."""
    kind = operation.kind
    if any(trait(operands, kwargs) for trait in operation.unfit_for):
        return True
    # Autocast would see the operation that the rule turns this one into.
    if autocast_is_on():
        return True
    if kind is Kind.TIES and len(args) + len(kwargs) == 1:
        return bool(unwrap_one_transform(operands[0]).requires_grad)
    if kind is Kind.EMBEDDING:
        has_own_table = any(is_batched(each) and each.is_floating_point() for each in operands)
        scales_by_frequency = any(args[3:4]) or kwargs.get("scale_grad_by_freq")
        return bool(has_own_table or scales_by_frequency)
    return _is_promoted_wrongly(operands)


def _is_promoted_wrongly(operands: list[torch.Tensor]) -> bool:
    """In type promotion, a batched scalar ranks as the vector that holds it."""
    dtypes = {each.dtype for each in operands} - {torch.bool}
    if len(dtypes) < 2 or not any(each.ndim == 0 and is_batched(each) for each in operands):
        return False
    inexact = sum(dtype.is_floating_point or dtype.is_complex for dtype in dtypes)
    return inexact > 1 or len(dtypes) - inexact > 1


def index_rule_is_wrong(
    parts: tuple[object, ...], arrays: list[Any], scalars: list[torch.Tensor], assigns: bool
) -> bool:
    """`arrays` are the index's advanced `parts`, and `scalars` those of them with no dimension."""
    # vmap takes a scalar for one more array, which moves the result's dimensions.
    if scalars and len(scalars) < len(arrays):
        return True
    # It misplaces the assigned values when the arrays do not come first, but for one common array.
    spanning = [part for part in parts if type(part) is not int]
    return (
        assigns
        and any(part is not array for part, array in zip(spanning, arrays, strict=False))
        and (len(arrays) > 1 or any(map(is_batched, tensors_in(arrays))))
    )
