"""Pickles a `torch.nn.Module` with what its own pickle drops or refuses."""

from typing import Any

import torch

from ....protocol import torch_internals
from ....protocol.mirror import lightning, objects
from .attributes import completed, has_own_reduce
from .later import Reduced
from .ownership import is_own

_HOOKS = [name for name in vars(torch.nn.Module()) if "_hook" in name]


def reduce_module(module: torch.nn.Module) -> Reduced | None:
    """How to pickle a module; None if its own way loses nothing."""
    fields, reduced = vars(module), None
    if "parametrizations" in torch_internals.submodules_of(module):
        reduced = _reduce_parametrized(module)
    elif has_own_reduce(type(module)):
        # A compiled or traced module is built anew from its parts, with no hooks.
        hooks = {name: fields[name] for name in _HOOKS if fields.get(name)}
        return completed(module.__reduce_ex__(5), hooks) if hooks else None
    if "_trainer" in fields and _drops_its_trainer(module):
        return completed(reduced or module.__reduce_ex__(5), _lightning_attributes(module))
    return reduced


def _reduce_parametrized(module: Any) -> Reduced:
    """torch refuses to pickle such a module, whose class is made on the fly. We send the class."""
    empty = object.__new__, (type(module),)
    state = _state_of(module)
    if not torch_internals.parametrizations_are_cached():
        return *empty, state
    # All samples must see one value, as in the loop: this fills the cache, or finds it there.
    cached = {
        name: objects.CachedValue(_holder(getattr(module, name)))
        for name in module.parametrizations
    }
    return *empty, (state, cached), None, None, objects.fill_cached


def _state_of(module: Any) -> Any:
    cls: Any = torch.nn.utils.parametrize.type_before_parametrizations(module)
    return cls.__getstate__(module)


def _drops_its_trainer(module: Any) -> bool:
    """As a `LightningModule` does, whichever of Lightning's packages it is from."""
    if not hasattr(module._trainer, "current_epoch"):
        return False
    state = _state_of(module)
    return isinstance(state, dict) and state.get("_trainer") is None


def _lightning_attributes(module: Any) -> dict[str, Any]:
    trainer = module._trainer
    counters = [getattr(trainer, name, 0) for name in lightning.COUNTERS]
    constants = {name: getattr(trainer, name, None) for name in lightning.CONSTANTS}
    holder = _holder(torch.tensor(counters, device="cpu"))
    attributes: dict[str, Any] = {"_trainer": lightning.TrainerStandIn(holder, constants)}
    if (log := getattr(type(module), "log", None)) and not is_own(log.__module__):
        attributes["log"] = lightning.log
    return attributes


def is_holder(module: torch.nn.Module) -> bool:
    """Whether it looks like a `_holder`, whose tensor changes at every step."""
    return type(module) is torch.nn.Module


def _holder(value: torch.Tensor) -> torch.nn.Module:
    """A buffer takes new contents on a worker, where any other tensor would reload the program."""
    holder = torch.nn.Module()
    torch_internals.buffers_of(holder)["value"] = value
    return holder
