"""Finds the names that a function's code reads, from its bytecode."""

import contextlib
import dis
import marshal
import types
import weakref
from typing import Any, NamedTuple


class Import(NamedTuple):
    """An import statement inside a function."""

    module: str
    level: int  # its number of leading dots
    taken: tuple[str, ...]  # the names after ``from module import``


class Reads(NamedTuple):
    """What a function's code, with the functions nested in it, refers to by name."""

    code: bytes  # marshalled
    variables: tuple[str, ...]  # globals
    names: frozenset[str]  # anything that may be a module's attribute
    imports: tuple[Import, ...]
    evaluates: bool  # it gives `eval` or `exec` its module's namespace
    computes_names: bool  # it calls `getattr` or `vars`


# By identity: equal code objects may come from different files. A code object never changes.
_READS: dict[int, Reads] = {}


def reads(code: types.CodeType) -> Reads:
    found = _READS.get(id(code))
    if found is None:
        found = _READS[id(code)] = _scan(code)
        weakref.finalize(code, _READS.pop, id(code), None).atexit = False
    return found


def closure_values(function: types.FunctionType) -> dict[str, Any]:
    """By name, the values of the variables that it shares with the function around it."""
    values = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # The variable has no value yet.
            values[name] = cell.cell_contents
    return values


def _scan(outer: types.CodeType) -> Reads:
    variables, names, imports = set[str](), set[str](), list[Import]()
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
                level, taken = steps[at - 2].argval, steps[at - 1].argval
                imports.append(Import(step.argval, level, taken or ()))
    return Reads(
        code=marshal.dumps(outer),
        variables=tuple(sorted(variables)),
        names=frozenset(name for name in names if not name.startswith("__")),
        imports=tuple(imports),
        evaluates=evaluates,
        computes_names=not variables.isdisjoint(("getattr", "vars")),
    )


def _argument_count(steps: list[dis.Instruction]) -> int:
    """How many arguments are passed to what the first step loads; 0 if that is unclear."""
    depth = 0
    for step in steps:
        depth += dis.stack_effect(step.opcode, step.arg, jump=False)
        if step.opname == "CALL" and depth == 1:
            return step.arg or 0
    return 0
