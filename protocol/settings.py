"""The process-wide settings that a call takes from the trainer to its workers.

Torch's modes always follow. To make another setting follow, add a row to `TABLE`. Both sides look
at every row for every call, so a row's `peek` must cost next to nothing.
"""

import copy
import functools
import os
import re
import sys
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import msgpack

from .machine.environment import NODES_OWN
from .tensors import dtype_name, dtype_named

# Positions in a call's settings: torch's modes, then the packed values of the table.
GRAD, DETERMINISTIC, PACKED = 0, 2, 6

Values: TypeAlias = dict[str, dict[str, Any]]  # by row, then by key; a missing key reads as None


class Setting(NamedTuple):
    """Each function first takes the module. Nothing imports that for the setting's sake."""

    module: str
    peek: Callable[[Any], Any]  # anything that compares unequal after a change
    write: Callable[[Any, str, Any], object]  # a key and its value
    read: Callable[[Any], dict[str, Any]] | None = None  # plain data, unless `peek` gives that
    local: bool = False  # only for workers on the trainer's machine


def _attributes(module: str, holder: Callable[[Any], Any], *names: str) -> Setting:
    return Setting(
        module,
        lambda module: {name: getattr(holder(module), name) for name in names},
        lambda module, name, value: setattr(holder(module), name, value),
    )


def _numpy_errors(numpy: Any) -> dict[str, Any]:
    # These two need a handler, which stays in the trainer.
    return {key: "warn" if how in ("call", "log") else how for key, how in numpy.geterr().items()}


def class_name(cls: type) -> str:
    return f"{cls.__module__}:{cls.__qualname__}"


class _Named(type):
    """Matches by name: a worker may have a mirror of the class, or not have imported it yet."""

    def __subclasscheck__(cls, other: type) -> bool:
        return class_name(cls) in map(class_name, other.__mro__)


@functools.lru_cache(256)
def _category(name: str) -> type:
    module, _, qualified = name.partition(":")
    return _Named("Category", (), {"__module__": module, "__qualname__": qualified})


def _read_filters(warnings: Any) -> dict[str, Any]:
    """The filters up to the last that raises. Those before it may exempt a warning."""

    def pattern(text: Any) -> Any:
        return [text.pattern, text.flags] if isinstance(text, re.Pattern) else text

    found = [
        [action == "error", pattern(message), class_name(category), pattern(module), line]
        for action, message, categories, module, line in warnings.filters
        for category in (categories if isinstance(categories, tuple) else [categories])
    ]
    while found and not found[-1][0]:
        found.pop()
    return {"filters": found}


def _write_filters(warnings: Any, _: str, filters: list[Any]) -> None:
    """Whatever does not raise goes to the trainer, whose own filters decide what is shown."""

    def pattern(text: Any) -> Any:
        return re.compile(*text) if isinstance(text, list) else text

    warnings.resetwarnings()
    warnings.filters += [
        ("error" if raises else "always", pattern(message), _category(name), pattern(module), line)
        for raises, message, name, module, line in filters
    ]
    warnings.filters.append(("always", None, Warning, None, 0))


def _read_levels(logging: Any) -> dict[str, Any]:
    manager = logging.root.manager
    loggers = [("", logging.root), *manager.loggerDict.copy().items()]
    levels = {name: level for name, logger in loggers if (level := getattr(logger, "level", 0))}
    return {**levels, ":disable": manager.disable}


def _write_level(logging: Any, name: str, level: int | None) -> None:
    (logging.disable if name == ":disable" else logging.getLogger(name).setLevel)(level or 0)


def _folder(_: Any) -> dict[str, Any]:
    try:
        return {"folder": os.getcwd()}
    except FileNotFoundError:
        return {}


def _write_variable(_: Any, name: str, value: str | None) -> None:
    if value is None:
        os.environ.pop(name, None)
    else:
        os.environ[name] = value


TABLE = {
    "numpy": Setting(
        "numpy",
        lambda numpy: numpy.geterr(),
        lambda numpy, key, how: numpy.seterr(**{key: how}),
        _numpy_errors,
    ),
    "warnings": Setting("warnings", lambda module: module.filters, _write_filters, _read_filters),
    "recursion": Setting(
        "sys",
        lambda _: {"limit": sys.getrecursionlimit()},
        lambda _, __, limit: sys.setrecursionlimit(limit),
    ),
    "logging": Setting(
        "logging",
        # Setting any logger's level empties this cache, and so takes the token away.
        lambda logging: [logging.root._cache.setdefault(__name__, object())],
        _write_level,
        _read_levels,
    ),
    "decimal": _attributes("decimal", lambda decimal: decimal.getcontext(), "prec", "rounding"),
    "mpmath": _attributes("mpmath", lambda mpmath: mpmath.mp, "prec"),
    "jax": Setting(
        "jax",
        lambda jax: {
            name: getattr(jax.config, name)
            for name in ("jax_enable_x64", "jax_default_matmul_precision")
        },
        lambda jax, name, value: jax.config.update(name, value),
    ),
    "sklearn": Setting(
        "sklearn",
        lambda sklearn: sklearn.get_config(),
        # A worker's version may lack an option.
        lambda sklearn, key, value: (
            key in sklearn.get_config() and sklearn.set_config(**{key: value})
        ),
    ),
    "folder": Setting("os", _folder, lambda _, __, path: os.chdir(path or "/"), local=True),
    "path": Setting(
        "sys",
        lambda _: sys.path,
        lambda _, __, entries: sys.path.__setitem__(slice(None), entries),
        lambda _: {"entries": list(map(str, sys.path))},
        local=True,
    ),
    "environment": Setting(
        "os",
        lambda os: getattr(os.environ, "_data", os.environ),
        _write_variable,
        lambda _: {k: v for k, v in os.environ.items() if k not in NODES_OWN},
        local=True,
    ),
    # A Manager admits only the processes that have its owner's key, as a Pool's workers do.
    "manager key": Setting(
        "multiprocessing",
        lambda module: {"key": bytes(module.current_process().authkey)},
        lambda module, _, key: setattr(module.current_process(), "authkey", key),
        local=True,
    ),
}


class Reader:
    """Reads this process's settings. While none changes, it gives the same object again."""

    def __init__(self, local: bool) -> None:
        self._rows = {name: row for name, row in TABLE.items() if local or not row.local}
        self._peeks = [row[:2] for row in self._rows.values()]
        self._last: tuple[list[Any], Values] = [None] * len(self._rows), {}

    def read(self) -> Values:
        loaded, (before, values) = sys.modules.get, self._last
        peeked = [
            peek(module)
            if (module := loaded(name)) and not getattr(module.__spec__, "_initializing", False)
            else None
            for name, peek in self._peeks
        ]
        if peeked != before:
            peeked, values = list(map(copy.copy, peeked)), values.copy()
            for (name, row), new, old in zip(self._rows.items(), peeked, before, strict=True):
                if new is None:
                    values.pop(name, None)
                elif new != old:
                    values[name] = row.read(sys.modules[row.module]) if row.read else new
            self._last = peeked, values
        return values


_READERS = {local: Reader(local) for local in (False, True)}
_PACKED: dict[bool, tuple[Values | None, bytes]] = dict.fromkeys(_READERS, (None, b""))


def current(local: bool) -> list[Any]:
    """The settings for a call. `local`: its workers are on this machine."""
    values, (known, packed) = _READERS[local].read(), _PACKED[local]
    if values is not known:
        packed = msgpack.packb(values, default=_plain, unicode_errors="surrogatepass")
        _PACKED[local] = values, packed
    return [*modes(), packed]


def _plain(value: Any) -> Any:
    return value.item() if hasattr(value, "item") else str(value)


def unpack(packed: bytes) -> Values:
    values: Values = msgpack.unpackb(packed, unicode_errors="surrogatepass")
    return values


def modes() -> list[Any]:
    torch = sys.modules["torch"]._C
    return [
        torch.is_grad_enabled(),
        dtype_name(torch.get_default_dtype()),
        torch._get_deterministic_algorithms(),
        torch._get_deterministic_algorithms_warn_only(),
        torch.is_anomaly_enabled(),
        torch.is_anomaly_check_nan_enabled(),
    ]


def set_modes(wanted: list[Any]) -> None:
    if wanted == modes():
        return
    torch = sys.modules["torch"]
    grad, dtype, deterministic, warn_only, anomaly, check_nan = wanted
    torch.set_grad_enabled(grad)
    torch.set_default_dtype(dtype_named(dtype))
    # The public switch imports the compiler, which would cost each worker seconds.
    torch._C._set_deterministic_algorithms(deterministic, warn_only=warn_only)
    torch.set_anomaly_enabled(anomaly, check_nan)
