"""The errors for values that cannot be sent: where each lies, and what to do about it."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from ....protocol import torch_internals, trees
from ..specs import SHARDED_ADVICE, NotDense
from .paths import Root, path_to

_PER_WORKER = (
    "Build it on each worker with fleet.per_worker(factory), and pass that handle as a keyword. "
    "For a large constant there is fleet.share(value)."
)
_OTHER_MODULE = "Send a module that pickles, such as the one that this was made from."
_OUT_OF_MODULE = (
    "The module that holds it must travel with the call, or it would never train. Take only this "
    "value out of the module; if fn needs it, pass it as a keyword from fleet.per_worker(factory)."
)


class Unfit(ValueError):
    """Raised for a value that could be pickled, but must not be."""


def refuse_wrapper(module: torch.nn.Module) -> None:
    if isinstance(module, DistributedDataParallel):
        raise Unfit(
            "DistributedDataParallel must run in the trainer to average gradients. Call the "
            "fleet inside the forward of the module that it wraps, and pass a submodule"
        )


def refusal(
    what: str, error: Exception, culprit: object = None, roots: Sequence[Root] = ()
) -> Exception:
    """The error for the user, with the name of the argument that could not be sent.

    If attributes lead from one of the `roots` to the `culprit`, that path is the name instead.
    """
    holders = [culprit]
    if path := path_to(culprit, roots):
        what, holders = path.text, path.objects
    if isinstance(error, RecursionError) or "recursion" in str(error):
        return ValueError(f"{what} cannot be sent: it is nested too deeply.")
    if isinstance(error, (Unfit, trees.TooDeep)):
        return ValueError(f"{what} cannot be sent: {error}.")
    text = f"{what} cannot be sent to the workers: {str(error).rstrip('.')}."
    return TypeError(text if isinstance(error, NotDense) else f"{text} {_advice(holders)}")


def _advice(holders: list[Any]) -> str:
    """`holders` lead to the culprit, which comes last. A handle cannot carry a gradient."""
    culprit = holders[-1]
    if isinstance(culprit, torch_internals.CompiledModule):
        culprit = torch_internals.wrap_compiled_module(culprit)
    if any(map(_is_sharded, holders)):
        return f"{SHARDED_ADVICE}."
    if _trains(culprit):
        return _OTHER_MODULE
    return _OUT_OF_MODULE if any(map(_trains, holders)) else _PER_WORKER


def _trains(value: Any) -> bool:
    is_module = isinstance(value, torch.nn.Module)
    return is_module and any(parameter.requires_grad for parameter in value.parameters())


def _is_sharded(value: object) -> bool:
    return any(cls.__module__.startswith("torch.distributed.fsdp") for cls in type(value).__mro__)
