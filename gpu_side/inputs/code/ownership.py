"""Tells the user's own code, which travels, from installed code, which workers import."""

import functools
import importlib.util
import sys
import sysconfig
import types
from collections.abc import Iterator
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path
from typing import Any

_PACKAGE = __name__.partition(".")[0]
_STANDARD_LIBRARY = Path(sysconfig.get_path("stdlib")).resolve()
CACHED_FUNCTION = type(functools.cache(len))
HEAP_TYPE = 1 << 9  # in a class's `__flags__`, unless compiled code defines it statically


def is_own(name: str | None) -> bool:
    """Whether the module of that name lies outside the standard library and site-packages."""
    if name == "__main__" or name is None or (module := sys.modules.get(name)) is None:
        return True
    fields = getattr(module, "__dict__", {})
    if place := fields.get("__file__") or next(iter(fields.get("__path__") or ()), None):
        return _is_own_module(name, place)
    # Built into Python or into an extension, or else made by hand.
    top = name.partition(".")[0]
    return is_own(top) if top != name else top not in sys.stdlib_module_names


@functools.cache
def _is_own_module(name: str, place: str) -> bool:
    return name.partition(".")[0] != _PACKAGE and is_own_place(place)


@functools.cache
def is_own_place(place: str) -> bool:
    path = Path(place)
    return not (
        place.endswith(tuple(EXTENSION_SUFFIXES))
        or {"site-packages", "dist-packages"}.intersection(path.parts)
        or path.resolve().is_relative_to(_STANDARD_LIBRARY)
    )


def travels_by_value(value: object) -> bool:
    """Whether it is a function, class or module that no worker could import."""
    if isinstance(value, (types.FunctionType, CACHED_FUNCTION)):
        return has_no_installed_name(value)
    if isinstance(value, type):
        return bool(value.__flags__ & HEAP_TYPE) and has_no_installed_name(value)
    if isinstance(value, types.ModuleType):
        return sys.modules.get(value.__name__) is not value or is_own(value.__name__)
    return False


def has_no_installed_name(value: Any) -> bool:
    """Whether a function or class is the user's, or is not found under its name, as a lambda."""
    if is_own(value.__module__):
        return True
    found: Any = sys.modules[value.__module__]
    for name in value.__qualname__.split("."):
        found = getattr(found, name, None)
    return found is not value


def module_of(namespace: dict[str, Any]) -> types.ModuleType | None:
    """The imported module whose globals those are. Code that `exec` has run may have none."""
    module = sys.modules.get(namespace.get("__name__", ""))
    return module if getattr(module, "__dict__", None) is namespace else None


def would_be_own(top: str) -> bool:
    """Looks without importing: an installed package may be meant for the workers alone."""
    if top in sys.modules:
        return is_own(top)
    spec = importlib.util.find_spec(top)
    if spec is None:
        return False
    places = [spec.origin] if spec.has_location else spec.submodule_search_locations
    return any(is_own_place(str(place)) for place in places or ())


def own_modules() -> Iterator[tuple[str, types.ModuleType]]:
    """The user's importable modules, with their names. Each comes before those that import it."""
    for name, module in sys.modules.copy().items():
        path = str(getattr(module, "__dict__", {}).get("__file__"))
        if path.endswith(".py") and not name.startswith("__") and is_own(name):
            yield name, module
