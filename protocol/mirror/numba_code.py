"""Rebuilds numba's functions, and registers the overloads that the user's code has made."""

from typing import Any

from .scope import loading

# Marks an overload's metadata. With `workers=0` the trainer must not take it for one of its own.
MIRRORED = "mirrored_by_lossfleet"


def dispatcher(cls: Any, state: dict[str, Any]) -> Any:
    """A jitted function. numba makes one for each of the trainer's, and finds it again later."""
    return cls._rebuild(**state, can_compile=True, sigs=[])


def fix_signatures(jitted: Any, signatures: list[Any]) -> None:
    """Compiles a function that was declared with signatures, once all that it reads has come."""
    if jitted._can_compile:
        for signature in signatures:
            jitted.compile(signature)
        jitted.disable_compile()


def overload(
    identity: int, target_identity: int, target: Any, implementation: Any, options: dict[str, Any]
) -> None:
    """As ``numba.extending.overload(target, **options)(implementation)``."""
    from numba import extending
    from numba.core.registry import cpu_target

    mirrors = loading.get().mirrors
    known = mirrors.overloaded.setdefault(target_identity, target)
    if identity not in mirrors.overloads:
        options[MIRRORED] = True
        extending.overload(known, **options)(implementation)
        mirrors.overloads.add(identity)
    if known is not target:
        # Each program makes an own function anew, and numba takes this copy for the first.
        cpu_target.typing_context.refresh()
        target._numba_type_ = cpu_target.typing_context.resolve_value_type(known)


def overload_member(
    identity: int, decorator: str, owner: object, name: str, implementation: object, inline: object
) -> None:
    """The same for the `decorator` ``overload_method`` or ``overload_attribute``."""
    from numba import extending

    mirrors = loading.get().mirrors
    if identity not in mirrors.overloads:
        register = getattr(extending, decorator)(owner, name, inline=inline, **{MIRRORED: True})
        register(implementation)
        mirrors.overloads.add(identity)
