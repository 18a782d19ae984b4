"""Sends numba's functions, with the overloads that the user's code has registered for them.

numba keeps overloads, `register_jitable`'s among them, in a registry that no pickle mentions.
"""

import sys
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

from ....protocol.mirror import numba_code
from .later import Later, Reduced
from .ownership import is_own, travels_by_value


def is_dispatcher(kind: type) -> bool:
    """Whether it is the class of a function that `numba.jit` has made."""
    module = sys.modules.get("numba.core.dispatcher")
    # Not by ancestry: a CUDA kernel's class has a state of another form.
    return module is not None and (
        getattr(kind, "_reduce_states", None) is module.Dispatcher._reduce_states
    )


def reduce_dispatcher(jitted: Any) -> Reduced:
    """numba's own pickle would send own modules by name, and compile before they had come."""
    state = jitted._reduce_states()
    del state["can_compile"], state["sigs"]
    return numba_code.dispatcher, (jitted._reduce_class(), state)


def reduce_class(cls: Any) -> Reduced:
    """How a worker rebuilds a class that `jitclass` has made."""
    fields = list(vars(cls)["class_type"].struct.items())
    return sys.modules["numba.experimental"].jitclass, (cls.__bases__[0], fields)


def compilations(jitted: list[Any]) -> list[Later]:
    """The calls that compile those functions that were declared with signatures."""
    declared = [each for each in jitted if not getattr(each, "_can_compile", True)]
    # In the trainer's order, which has a function before those that call it.
    declared.sort(key=lambda each: min(done.fndesc.uid for done in each.overloads.values()))
    return [Later(numba_code.fix_signatures, each, _signatures(each)) for each in declared]


def _signatures(jitted: Any) -> list[Any]:
    return [compiled.signature for compiled in jitted.overloads.values()]


class Overload(NamedTuple):
    """One of the user's overloads."""

    name: str  # of the function, method or attribute
    own_target: Callable[..., Any] | None  # the function, if that travels by value
    registration: Later


class _OwnOverloads:
    """The user's entries in numba's registry. That only grows, so each entry is read once."""

    def __init__(self) -> None:
        self._found: dict[int, Overload] = {}  # by the id of its template
        self._functions_read = self._members_read = 0

    def now(self) -> list[Overload]:
        templates = sys.modules["numba.core.typing.templates"]
        registry = templates.builtin_registry
        # Counted first, since another thread may add entries, or read them, meanwhile.
        functions, members = len(registry.functions), len(registry.attributes)
        for template in filter(_is_the_users, registry.functions[self._functions_read :]):
            self._found[id(template)] = _of_function(template)
        for template in filter(_is_the_users, registry.attributes[self._members_read :]):
            is_method = issubclass(template, templates._OverloadMethodTemplate)
            decorator = "overload_method" if is_method else "overload_attribute"
            self._found[id(template)] = _of_member(template, decorator)
        self._functions_read, self._members_read = functions, members
        return list(self._found.values())


_OWN_OVERLOADS = _OwnOverloads()


def overloads_for(functions: Collection[object], names: set[str]) -> Iterator[Later]:
    """The calls that register the overloads which those functions, with those names, may need."""
    for overload in _OWN_OVERLOADS.now():
        target = overload.own_target
        if (target in functions) if target else (overload.name in names):
            yield overload.registration


def _is_the_users(template: Any) -> bool:
    implementation = getattr(template, "_overload_func", None)
    if implementation is None or numba_code.MIRRORED in template.metadata:
        return False
    # `register_jitable`'s implementation is numba's, and returns the target itself.
    homes = implementation.__module__, getattr(template.key, "__module__", None)
    return any(home in sys.modules and is_own(home) for home in homes)


def _of_function(template: Any) -> Overload:
    target = template.key
    options = {
        "jit_options": dict(template._jit_options),
        "strict": template._strict,
        "inline": template._inline.value,
        "prefer_literal": template.prefer_literal,
        **template.metadata,
    }
    registration = Later(
        numba_code.overload, id(template), id(target), target, template._overload_func, options
    )
    own_target = target if travels_by_value(target) else None
    return Overload(getattr(target, "__name__", ""), own_target, registration)


def _of_member(template: Any, decorator: str) -> Overload:
    name, inline = template._attr, template._inline.value
    arguments = decorator, template.key, name, template._overload_func, inline
    return Overload(name, None, Later(numba_code.overload_member, id(template), *arguments))
