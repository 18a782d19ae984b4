"""Tells the user's own code, which travels, from installed code, which workers import."""

import dis
import functools
import marshal
import sys
import sysconfig
import types
import weakref
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path
from typing import NamedTuple

_PACKAGE = __name__.partition(".")[0]
_STANDARD_LIBRARY = Path(sysconfig.get_path("stdlib")).resolve()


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


class Reads(NamedTuple):
    """What a function's code, with the functions nested in it, refers to by name."""

    code: bytes
    variables: tuple[str, ...]  # globals
    names: frozenset[str]  # anything that may be a module's attribute
    imports: tuple[tuple[str, int, tuple[str, ...]], ...]  # module, level, names taken from it
    evaluates: bool  # it gives `eval` or `exec` its module's namespace


_READS: dict[int, Reads] = {}


def reads(code: types.CodeType) -> Reads:
    # By identity: equal code objects may come from different files.
    found = _READS.get(id(code))
    if found is None:
        found = _READS[id(code)] = _scan(code)
        weakref.finalize(code, _READS.pop, id(code), None).atexit = False
    return found


def _scan(outer: types.CodeType) -> Reads:
    variables, names, imports = set[str](), set[str](), []
    codes, evaluates = [outer], False
    for code in codes:
        codes += [item for item in code.co_consts if isinstance(item, types.CodeType)]
        names.update(code.co_names)
        names.update(item for item in code.co_consts if type(item) is str and item.isidentifier())
        steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
        for at, step in enumerate(steps):
            if step.opname in ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS"):
                variables.add(step.argval)
                if step.argval in ("eval", "exec"):
                    evaluates |= "globals" in code.co_names or _argument_count(steps[at:]) < 2
            elif step.opname == "IMPORT_NAME":
                imports.append((step.argval, steps[at - 2].argval, steps[at - 1].argval or ()))
    public = frozenset(name for name in names if not name.startswith("__"))
    return Reads(marshal.dumps(outer), tuple(sorted(variables)), public, tuple(imports), evaluates)


def _argument_count(steps: list[dis.Instruction]) -> int:
    """Of the call of what the first step loads; 0 if that is not plain to see."""
    depth = 0
    for step in steps:
        depth += dis.stack_effect(step.opcode, step.arg, jump=False)
        if step.opname == "CALL" and depth == 1:
            return step.arg or 0
    return 0
