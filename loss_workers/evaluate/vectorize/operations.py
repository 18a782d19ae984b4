"""Sorts torch's operations by what they need beyond vmap's batching rules."""

import enum
import functools
from typing import Any, NamedTuple

import torch
from torch._C._functorch import get_unwrapped, is_batchedtensor

from .checked_rules import Trait, name_of, unfit_for
from .tensors import tensors_in


class Kind(enum.Enum):
    ORDINARY = enum.auto()
    METADATA = enum.auto()  # Reads what all samples have in common, such as the shape.
    WRITE = enum.auto()  # Changes its first argument.
    INDEX = enum.auto()
    VALUE = enum.auto()  # Turns a tensor into a Python value.
    AUTOGRAD_FLAG = enum.auto()  # The wrapper hides it.
    DATA = enum.auto()
    LAYOUT = enum.auto()  # Reads the strides, or copies depending on them.
    NORM = enum.auto()  # May update running statistics, and leaves their version as it was.
    CUSTOM = enum.auto()  # Its backward is the user's code.
    TIES = enum.auto()  # With no `dim`, the rule gives one of several equal elements all gradient.
    EMBEDDING = enum.auto()  # The rule joins the samples' tables, and counts all their indices.
    REFUSED = enum.auto()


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


class Operation(NamedTuple):
    """What a group must know of one of torch's functions."""

    kind: Kind
    unfit_for: tuple[Trait, ...]  # the calls that must not use vmap's rule


@functools.lru_cache(4096)
def look_up(func: Any) -> Operation:
    return Operation(_kind_of(func), unfit_for(func))


def _kind_of(func: Any) -> Kind:
    name = name_of(func)
    if getattr(func, "__name__", "") == "__set__":
        return Kind.REFUSED
    if name in _KINDS:
        return _KINDS[name]
    if name.endswith("_") and not name.endswith("__"):
        return Kind.WRITE
    if isinstance(func, torch._ops.OpOverload) and func._schema.is_mutable:
        return Kind.REFUSED
    if isinstance(func, (torch._ops.OperatorBase, torch._ops.OpOverloadPacket)):
        is_torchs_own = str(func).startswith("aten.")
        return Kind.ORDINARY if is_torchs_own else Kind.CUSTOM
    return Kind.ORDINARY


def written_by(kind: Kind, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[torch.Tensor]:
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
    operation: Operation,
    operands: list[torch.Tensor],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> bool:
    """Whether vmap's answer may differ from the loop's. One of the operands is batched."""
    kind = operation.kind
    if any(trait(operands, kwargs) for trait in operation.unfit_for):
        return True
    # Autocast would see the operation that the rule turns this one into.
    if torch._C._is_any_autocast_enabled():
        return True
    if kind is Kind.TIES and len(args) + len(kwargs) == 1:
        return get_unwrapped(operands[0]).requires_grad
    if kind is Kind.EMBEDDING:
        own_table = any(is_batchedtensor(t) and t.is_floating_point() for t in operands)
        return own_table or any(args[3:4]) or bool(kwargs.get("scale_grad_by_freq"))
    dtypes = {t.dtype for t in operands} - {torch.bool}
    if len(dtypes) < 2 or not any(t.ndim == 0 and is_batchedtensor(t) for t in operands):
        return False
    # In type promotion, a batched scalar ranks as the vector that holds it.
    inexact = sum(dtype.is_floating_point or dtype.is_complex for dtype in dtypes)
    return inexact > 1 or len(dtypes) - inexact > 1


def index_rule_is_wrong(
    parts: tuple[Any, ...], arrays: list[Any], scalars: list[torch.Tensor], assigns: bool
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
        and (len(arrays) > 1 or any(map(is_batchedtensor, tensors_in(arrays))))
    )
