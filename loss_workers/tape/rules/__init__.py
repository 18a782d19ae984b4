"""Rules, which turn one small ATen operation into scalar instructions.

A rule takes an `Operation` and the operator's own arguments, and returns the values of its results.
It raises `NoRule` for arguments that it does not cover, and the tape then calls torch. So a missing
rule costs speed, never the answer. Every rule is swept against its operator by the tests.
"""

from . import elementwise, indexing, linalg, moves, networks, readings, reductions
from .operation import ROUNDINGS, RULES, Operation

__all__ = [
    "ROUNDINGS",
    "RULES",
    "Operation",
    "elementwise",
    "indexing",
    "linalg",
    "moves",
    "networks",
    "readings",
    "reductions",
]
