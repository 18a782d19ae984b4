"""What a recording needs to know about an operator, read once from its schema."""

import enum
from dataclasses import dataclass
from typing import Any

import torch
from torch import DispatchKey

from ....protocol.torch_internals import schema_of
from ..rules.operation import RULES, Rule


class OperatorKind(enum.Enum):
    """What an ATen operator does, as far as a recording must know."""

    VIEW = enum.auto()  # Gives another view of a storage.
    RESHAPE_IN_PLACE = enum.auto()  # Changes a tensor's shape or strides, and none of its values.
    LIFT = enum.auto()  # Announces a tensor that was made from Python's or NumPy's values.
    COMPUTE = enum.auto()
    COMPOSITE = enum.auto()  # Is made of other operators. Only inference mode leaves one whole.
    UNSAFE = enum.auto()


@dataclass(frozen=True, slots=True)
class Operator:
    """One overload of an operator."""

    name: str  # Such as "add_.Tensor".
    pure_name: str  # The name of its rule, such as "add.Tensor".
    kind: OperatorKind
    rule: Rule | None
    is_in_place: bool
    is_random: bool
    written: tuple[tuple[int, str], ...]  # The position and name of each argument that it writes.


# Views whose schemas do not say so.
_VIEWS = {"_unsafe_view", "unsafe_split", "unsafe_split_with_sizes"}
# These read files, print, or give a tensor other memory.
_UNSAFE = {"from_file", "_print", "set_", "resize_", "resize_as_", "set_data"}
# While training, these write running statistics, though their schemas do not say so.
BATCH_NORMS = {"native_batch_norm.default", "batch_norm_update_stats.default"}


def describe(overload: Any) -> Operator:
    schema = schema_of(overload)
    namespace, _, packet = schema.name.partition("::")
    written = tuple(
        (position, argument.name)
        for position, argument in enumerate(schema.arguments)
        if argument.alias_info is not None and argument.alias_info.is_write
    )
    is_in_place = packet.endswith("_") and len(written) == 1 and written[0][0] == 0
    pure = packet.removesuffix("_") if is_in_place else packet
    pure_name = f"{pure}.{schema.overload_name}" if schema.overload_name else pure
    name = f"{packet}.{schema.overload_name or 'default'}"
    tensor_count = sum("Tensor" in str(argument.type) for argument in schema.arguments)
    if namespace != "aten":
        name, kind = f"{namespace}::{packet}", OperatorKind.UNSAFE
    elif packet in _UNSAFE:
        kind = OperatorKind.UNSAFE
    elif _is_composite(overload) and pure_name not in RULES:
        kind = OperatorKind.COMPOSITE
    elif packet == "lift_fresh":
        kind = OperatorKind.LIFT
    elif torch.Tag.inplace_view in overload.tags:
        kind = OperatorKind.RESHAPE_IN_PLACE
    elif overload.is_view or packet in _VIEWS:
        # A second tensor would choose the view by its values.
        kind = OperatorKind.VIEW if tensor_count == 1 else OperatorKind.UNSAFE
    else:
        kind = OperatorKind.COMPUTE
    is_random = torch.Tag.nondeterministic_seeded in overload.tags
    return Operator(name, pure_name, kind, RULES.get(pure_name), is_in_place, is_random, written)


def _is_composite(overload: Any) -> bool:
    has_kernel = overload.has_kernel_for_dispatch_key
    return has_kernel(DispatchKey.CompositeImplicitAutograd) and not has_kernel(DispatchKey.CPU)
