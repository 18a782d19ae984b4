"""Says how a worker gets the operators of `torch.ops` that the user's code has registered."""

import functools
import os
import re
import types
from importlib.machinery import SourceFileLoader

import torch

from ....protocol import torch_internals
from ....protocol.mirror import imports
from .later import Reduced
from .names import reads
from .ownership import is_own, is_own_place, own_modules

NAMESPACE = torch_internals.OperatorNamespace
OPERATORS: tuple[type, ...] = (
    torch_internals.OperatorOverload,
    torch_internals.OperatorPacket,
    torch_internals.CustomOperator,
)


def name_of(value: object) -> str | None:
    """An operator's "namespace::name", or a namespace's "namespace::". None for anything else."""
    if isinstance(value, NAMESPACE):
        return f"{value.name}::"
    if isinstance(value, OPERATORS):
        return "::".join(_path_of(value).split(".")[:2])
    return None


def reduce_operator(value: object) -> Reduced | None:
    """How a worker finds an operator, or a namespace of them; None for any other value."""
    name = name_of(value)
    if name is None:
        return None
    if isinstance(value, NAMESPACE):
        return getattr, (torch.ops, value.name)
    return imports.operator, (*sources(name), _path_of(value))


def _path_of(operator: object) -> str:
    """Under `torch.ops`, such as "aten.add.Tensor"."""
    is_custom = isinstance(operator, torch_internals.CustomOperator)
    return str(torch_internals.overload_of_custom_op(operator) if is_custom else operator)


def among(names: set[str]) -> list[str]:
    """The operators defined in Python that code with those names may take from `torch.ops`."""
    defined = (name.partition(".")[0] for name in list(torch_internals.defined_operators))
    return sorted({name for name in defined if names.issuperset(name.split("::"))})


def sources(operator: str) -> tuple[str, list[str], list[str]]:
    """The arguments of `imports.set_up_operator`: its name, and modules and libraries to load."""
    modules = list(definers(operator))
    if custom := torch_internals.custom_operators.get(operator):
        home = torch_internals.function_of_custom_op(custom).__module__
        if not is_own(home):
            modules.append(home)
    libraries = (path for path in torch.ops.loaded_libraries if is_own_place(os.path.dirname(path)))
    return operator, modules, sorted(libraries)


@functools.lru_cache(256)
def definers(operator: str) -> dict[str, set[str]]:
    """The own modules that may register it, each with the globals that its functions read.

    The dispatcher does not record who registered a kernel or a derivative, so the source must say.
    """
    found: dict[str, set[str]] = {}
    if operator not in among(set(operator.split("::"))):
        return found
    spelled = re.compile(rf"""["']{operator.partition("::")[0]}(::|["'])""")
    for name, module in own_modules():
        loader = SourceFileLoader(name, str(vars(module).get("__file__")))
        source = (os.path.isfile(loader.path) and loader.get_source(name)) or ""
        if spelled.search(source) and re.search(r"torch\.library|import library", source):
            inner = compile(source, loader.path, "exec").co_consts
            codes = [code for code in inner if isinstance(code, types.CodeType)]
            found[name] = {variable for code in codes for variable in reads(code).variables}
    return found
