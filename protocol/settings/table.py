"""The settings that follow the trainer, one row each. To make another follow, add a row.

Both sides look at every row for every call, so a row's `peek` must cost next to nothing.
"""

import os
import sys
from collections.abc import Callable
from operator import attrgetter, methodcaller
from types import ModuleType
from typing import Any, NamedTuple, TypeAlias

from .. import torch_internals
from ..machine.environment import NODES_OWN
from . import module_hooks, warning_filters

Values: TypeAlias = dict[str, dict[str, Any]]  # by row, then by key; a missing key reads as None


class Row(NamedTuple):
    """How to read and write the settings of one library.

    Each function first takes the module. A row counts only once something else has imported that.
    """

    module: str
    peek: Callable[[ModuleType], object]  # anything that compares unequal after a change
    read: Callable[[ModuleType], dict[str, Any]]  # plain data, by key
    write: Callable[[ModuleType, str, Any], object]  # takes a key and its value
    local: bool = False  # only for workers on the trainer's machine


def _attributes(module: str, holder: Callable[[ModuleType], object], *names: str) -> Row:
    """The row for some attributes of the object that `holder` finds in the module."""
    values = attrgetter(*names)
    return Row(
        module,
        peek=lambda module: values(holder(module)),
        read=lambda module: {name: getattr(holder(module), name) for name in names},
        write=lambda module, name, value: setattr(holder(module), name, value),
    )


def _read_numpy_errors(numpy: ModuleType) -> dict[str, str]:
    # These two need a handler, which stays in the trainer.
    return {key: "warn" if how in ("call", "log") else how for key, how in numpy.geterr().items()}


def _peek_log_levels(logging: ModuleType) -> list[object]:
    """A token in the root logger's cache. Setting any logger's level empties that cache."""
    return [logging.root._cache.setdefault(__name__, object())]


def _read_log_levels(logging: ModuleType) -> dict[str, int]:
    manager = logging.root.manager
    loggers = [("", logging.root), *manager.loggerDict.copy().items()]
    levels = {name: level for name, logger in loggers if (level := getattr(logger, "level", 0))}
    return {**levels, ":disable": manager.disable}


def _write_log_level(logging: ModuleType, name: str, level: int | None) -> None:
    if name == ":disable":
        logging.disable(level or 0)
    else:
        logging.getLogger(name).setLevel(level or 0)


def _write_sklearn_option(sklearn: ModuleType, key: str, value: object) -> None:
    # A worker's version may lack the option.
    if key in sklearn.get_config():
        sklearn.set_config(**{key: value})


def _read_folder(_: ModuleType) -> dict[str, str]:
    try:
        return {"folder": os.getcwd()}
    except FileNotFoundError:
        return {}


def _write_path(_: ModuleType, __: str, entries: list[str]) -> None:
    sys.path[:] = entries


def _write_variable(_: ModuleType, name: str, value: str | None) -> None:
    if value is None:
        os.environ.pop(name, None)
    else:
        os.environ[name] = value


def _read_manager_key(multiprocessing: ModuleType) -> dict[str, bytes]:
    return {"key": bytes(multiprocessing.current_process().authkey)}


_JAX_OPTIONS = ("jax_enable_x64", "jax_default_matmul_precision")

TABLE = {
    "numpy": Row(
        "numpy",
        peek=methodcaller("geterr"),
        read=_read_numpy_errors,
        write=lambda numpy, key, how: numpy.seterr(**{key: how}),
    ),
    "warnings": Row("warnings", attrgetter("filters"), warning_filters.read, warning_filters.write),
    "recursion": Row(
        "sys",
        peek=methodcaller("getrecursionlimit"),
        read=lambda _: {"limit": sys.getrecursionlimit()},
        write=lambda _, __, limit: sys.setrecursionlimit(limit),
    ),
    "logging": Row("logging", _peek_log_levels, _read_log_levels, _write_log_level),
    "module hooks": Row(
        torch_internals.GLOBAL_HOOKS_HOME,
        peek=torch_internals.global_hook_tables,
        read=module_hooks.read,
        write=module_hooks.write,
    ),
    # Attention's fast path zeroes what is padded, and its fused kernel has no second derivative.
    "fast attention": Row(
        "torch.backends.mha",
        peek=torch_internals.attention_has_fast_path,
        read=lambda mha: {"enabled": mha.get_fastpath_enabled()},
        write=lambda mha, _, enabled: mha.set_fastpath_enabled(enabled),
    ),
    "fused attention": Row(
        "torch.backends.cuda",
        peek=methodcaller("flash_sdp_enabled"),
        read=lambda backend: {"enabled": backend.flash_sdp_enabled()},
        write=lambda backend, _, enabled: backend.enable_flash_sdp(enabled),
    ),
    "distributions": Row(
        "torch.distributions",
        peek=torch_internals.validates_arguments,
        read=lambda module: {"validate": torch_internals.validates_arguments(module)},
        write=lambda module, _, validate: module.Distribution.set_default_validate_args(validate),
    ),
    "decimal": _attributes("decimal", methodcaller("getcontext"), "prec", "rounding"),
    "mpmath": _attributes("mpmath", attrgetter("mp"), "prec"),
    "jax": Row(
        "jax",
        peek=attrgetter(*(f"config.{name}" for name in _JAX_OPTIONS)),
        read=lambda jax: {name: getattr(jax.config, name) for name in _JAX_OPTIONS},
        write=lambda jax, name, value: jax.config.update(name, value),
    ),
    "sklearn": Row(
        "sklearn", methodcaller("get_config"), methodcaller("get_config"), _write_sklearn_option
    ),
    "folder": Row(
        "os", _read_folder, _read_folder, lambda _, __, path: os.chdir(path or "/"), local=True
    ),
    "path": Row(
        "sys",
        peek=attrgetter("path"),
        read=lambda _: {"entries": list(map(str, sys.path))},
        write=_write_path,
        local=True,
    ),
    "environment": Row(
        "os",
        # Comparing the undecoded dict is far quicker. A test's mock may have none.
        peek=lambda _: getattr(os.environ, "_data", os.environ),
        read=lambda _: {name: value for name, value in os.environ.items() if name not in NODES_OWN},
        write=_write_variable,
        local=True,
    ),
    # A Manager admits only the processes that have its owner's key, as a Pool's workers do.
    "manager key": Row(
        "multiprocessing",
        peek=attrgetter("process._current_process._config"),
        read=_read_manager_key,
        write=lambda module, _, key: setattr(module.current_process(), "authkey", key),
        local=True,
    ),
}
