"""Finds the names that a function's code reads, from its bytecode."""

import dis
import marshal
import types
import weakref
from typing import NamedTuple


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
