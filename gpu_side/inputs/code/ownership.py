"""Tells the user's own code, which travels, from installed code, which workers import."""

import functools
import importlib.util
import sys
import sysconfig
import types
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path
from typing import Any

_PACKAGE = __name__.partition(".")[0]
_STANDARD_LIBRARY = Path(sysconfig.get_path("stdlib")).resolve()
CACHED_FUNCTION = type(functools.cache(len))
HEAP_TYPE = 1 << 9


def is_own(name: str | None) -> bool:
    """Whether the module of that name lies outside the standard library and site-packages."""
    module = sys.modules.get(name or "")
    if module is None or name == "__main__":
        return True
    top = (name or "").partition(".")[0]
    if top == _PACKAGE:
        return False
    fields = getattr(module, "__dict__", {})
    place = fields.get("__file__") or next(iter(fields.get("__path__") or ()), None)
    if place:
        return is_own_place(place)
    # Built into Python or into an extension, or else made by hand.
    return is_own(top) if top != name else top not in sys.stdlib_module_names


@functools.cache
def is_own_place(place: str) -> bool:
    path = Path(place)
    return not (
        place.endswith(tuple(EXTENSION_SUFFIXES))
        or {"site-packages", "dist-packages"}.intersection(path.parts)
        or path.resolve().is_relative_to(_STANDARD_LIBRARY)
    )


def travels_by_value(value: Any) -> bool:
    """Whether it is a function, class or module that no worker could import."""
    if isinstance(value, types.ModuleType):
        return sys.modules.get(value.__name__) is not value or is_own(value.__name__)
    if isinstance(value, type):
        if not value.__flags__ & HEAP_TYPE:
            return False
    elif not isinstance(value, (types.FunctionType, CACHED_FUNCTION)):
        return False
    if is_own(value.__module__):
        return True
    found: Any = sys.modules[value.__module__]
    for name in value.__qualname__.split("."):
        found = getattr(found, name, None)
    return found is not value


def would_be_own(top: str) -> bool:
    """Looks without importing: an installed package may be meant for the workers alone."""
    if top in sys.modules:
        return is_own(top)
    spec = importlib.util.find_spec(top)
    places = (
        [spec.origin] if spec and spec.has_location else spec and spec.submodule_search_locations
    )
    return any(map(is_own_place, places or ()))
