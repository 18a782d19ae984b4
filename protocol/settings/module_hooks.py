"""Warns on a worker when fn calls a module that the trainer's global hooks would have seen.

The hooks themselves stay in the trainer. What follows is only whether it has any: while it has, a
worker has one hook of ours, which warns. So a function that calls no module stays quiet.
"""

import sys
import warnings
from types import ModuleType
from typing import Any

from .. import torch_internals

_installed: list[Any] = []  # the handle of our hook, while it is registered


def read(_: ModuleType) -> dict[str, bool]:
    return {"present": bool(_installed or _of_the_user())}


def write(home: ModuleType, _: str, present: bool) -> None:
    while _installed:
        _installed.pop().remove()
    if present:
        _installed.append(home.register_module_forward_pre_hook(_warn))


def _of_the_user() -> list[Any]:
    """The global hooks but for ours, and for torch's own, which only count and trace."""
    home = sys.modules[torch_internals.GLOBAL_HOOKS_HOME]
    return [
        hook
        for table in torch_internals.global_hook_tables(home)
        for hook in table.values()
        if hook is not _warn and not str(getattr(hook, "__module__", "")).startswith("torch.")
    ]


def _warn(module: object, inputs: object) -> None:
    # An initializer may have registered the trainer's hooks here too.
    if not _of_the_user():
        warnings.warn(
            "fn calls a module, but the trainer's global module hooks, such as those of "
            "register_module_forward_hook, do not run on workers. Register them on the module "
            "itself, or on the workers too, with initializer=.",
            stacklevel=1,
        )
