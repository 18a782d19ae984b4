"""Without autograd, only the arguments named by `argnums` get gradients. Any other is refused."""

import math

from ...protocol.plans import FINITE
from .batch.split import Batch
from .specs import SHARED, TensorSpec

MAX_EVALUATIONS = 1_000_000


def check_argnums(
    argnums: int | tuple[int, ...], source: str, batch: Batch, trainable: list[TensorSpec]
) -> int:
    """Raises unless all trainable tensors lie in those arguments. Counts their real numbers."""
    chosen = argnums if isinstance(argnums, tuple) else (argnums,)
    if max(chosen) >= len(batch.arguments):
        raise ValueError(
            f"argnums={argnums}, but the call has {len(batch.arguments)} to choose from."
        )
    coordinates, sample, holders = 0, None, {}
    for spec in trainable:
        assert spec.dtype
        coordinates += math.prod(spec.shape) * (2 if spec.dtype.is_complex else 1)
        if sample != max(0, spec.owner):
            sample = max(0, spec.owner)
            holders = batch.holders(sample)
        outside = [number for number in holders[spec.key] if number not in chosen]
        if outside or not holders[spec.key]:
            raise _no_gradient_for(spec, outside, argnums)
    if source == FINITE and 2 * coordinates > MAX_EVALUATIONS:
        raise ValueError(
            f"FiniteDifferences would need {2 * coordinates:,} evaluations of fn; the "
            f"limit is {MAX_EVALUATIONS:,} a call. Use SPSA, whose cost does not grow with "
            "the input."
        )
    return coordinates


def _no_gradient_for(
    spec: TensorSpec, arguments: list[int], argnums: int | tuple[int, ...]
) -> ValueError:
    """`arguments` are those that hold the tensor, unless it is shared or inside an object."""
    remedy = "pass it as a positional argument named in argnums"
    if arguments:
        what = f"argument {arguments[0]}"
    elif spec.owner == SHARED:
        what = f"a tensor of shape {spec.shape} in a keyword, in fn or in its globals"
        remedy = "pass `k.expand(len(batch), *k.shape)`, where k is that tensor, as a positional "
        remedy += "argument named in argnums"
    else:
        what = f"a tensor of shape {spec.shape} in an object"
    return ValueError(
        f"{what} requires grad, but with this grad= only the tensors of argnums={argnums} get one. "
        f'Detach it; or {remedy}; or use grad="autograd".'
    )
