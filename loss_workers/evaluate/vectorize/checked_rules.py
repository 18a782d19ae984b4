"""Says for which calls vmap's rule for an operation is known to give the loop's answer.

`checked_rules.txt` lists the operations that have passed the sweep of `make sweep`. An operation
that is not listed there runs for each sample in turn, which is slower and always right.
"""

import functools
from collections.abc import Callable, Sequence
from importlib import resources
from typing import Any

from torch import Tensor

from ....protocol.tensors import is_inexact

Trait = Callable[[Sequence[Tensor], dict[str, Any]], bool]


def _has_two_precisions(tensors: Sequence[Tensor], _keywords: object) -> bool:
    dtypes = {tensor.dtype for tensor in tensors}
    return len(dtypes) > 1 and sum(each.is_floating_point or each.is_complex for each in dtypes) > 1


# A trait is a kind of call for which a listed operation may still be unfit. Each is a test on the
# call's tensors and keyword arguments. Those that real losses meet least come first.
TRAITS: dict[str, Trait] = {
    "empty": lambda tensors, _: 0 in map(Tensor.numel, tensors),
    "complex": lambda tensors, _: any(map(Tensor.is_complex, tensors)),
    "mixed": _has_two_precisions,
    "scaled": lambda _, keywords: "alpha" in keywords or "beta" in keywords,
    "integers": lambda tensors, _: not any(map(is_inexact, tensors)),
    "scalar": lambda tensors, _: 0 in map(Tensor.dim, tensors),
    "several": lambda tensors, _: len(tensors) > 1,
}


def name_of(func: Any) -> str:
    """The short name of a function, method or attribute of torch, such as `add` or `shape`."""
    name: str = getattr(func, "__name__", "")
    return func.__self__.__name__ if name in ("__get__", "__set__") else name.partition(".")[0]


def full_name_of(func: object) -> str:
    """The name under which the list has it, such as `torch.add` or `Tensor.add`."""
    module = getattr(func, "__module__", None)
    return f"{'Tensor' if module in (None, 'torch._tensor') else module}.{name_of(func)}"


@functools.cache
def listed() -> dict[str, list[str]]:
    """The operations that have passed, each with the names of the traits for which it has not."""
    lines = resources.files(__package__).joinpath("checked_rules.txt").read_text().splitlines()
    rows = (line.split() for line in lines if not line.startswith("#"))
    return {name: traits for name, *traits in rows}


def unfit_for(func: object) -> tuple[Trait, ...]:
    """The traits of the calls that must not use its rule."""
    traits = listed().get(full_name_of(func))
    return (_any_call,) if traits is None else tuple(TRAITS[name] for name in traits)


def _any_call(_tensors: object, _keywords: object) -> bool:
    return True
