"""The passes that turn the recorder's table into a program. numba compiles these functions.

A row of the table is (code, a, b, c). Row n defines the value n, and reads only earlier rows.
Row 0 is the constant zero, which also stands for an operand that an operation does not have.
A pass may rewrite a row, but never changes its value, so recording can go on afterwards.
"""

import numpy as np
from numpy.typing import NDArray

from . import opcodes as op
from .interpreter import execute

Rows = NDArray[np.int32]
Numbers = NDArray[np.int32]

UNASSIGNED = -1


def simplify(
    rows: Rows, constants: NDArray[np.float64], recent: Numbers, start: int, stop: int
) -> None:
    """Computes what is constant, and turns rows that repeat an earlier value into aliases.

    `constants` is the table seen as float64. `recent` is a hash table of rows, whose length is a
    power of two. It forgets a row at a collision, which costs only a repeated instruction.
    """
    for at in range(start, stop):
        code = rows[at, 0]
        if code == op.LOAD:
            continue
        if code != op.CONSTANT:
            are_constant = True
            for column in range(1, 4):
                if rows[rows[at, column], 0] == op.ALIAS:
                    rows[at, column] = rows[rows[at, column], 1]
                are_constant &= rows[rows[at, column], 0] == op.CONSTANT
            if code == op.STORE:
                continue
            a, b, c = rows[at, 1], rows[at, 2], rows[at, 3]
            if are_constant:
                may_go_on, value = execute(code, constants[a, 1], constants[b, 1], constants[c, 1])
                if may_go_on:
                    rows[at, 0], rows[at, 1], constants[at, 1] = op.CONSTANT, 0, value
            else:
                same = unchanged_operand(rows, constants, code, a, b, c)
                if same != UNASSIGNED:
                    rows[at, 0], rows[at, 1] = op.ALIAS, same
                    continue
        mixed = 0
        for column in range(4):
            mixed = (mixed + rows[at, column]) * 0x2545F4914F6CDD1D
        slot = (mixed >> 40) & (len(recent) - 1)
        earlier = recent[slot]
        is_repeat = True
        for column in range(4):
            is_repeat &= rows[earlier, column] == rows[at, column]
        if is_repeat:
            rows[at, 0], rows[at, 1] = op.ALIAS, earlier
        else:
            recent[slot] = at


def unchanged_operand(
    rows: Rows, constants: NDArray[np.float64], code: int, a: int, b: int, c: int
) -> int:
    """The row that this instruction equals for all values, NaN and -0.0 too; else UNASSIGNED."""
    operation = code & op.OPERATION_BITS
    if operation == op.WHERE and rows[a, 0] == op.CONSTANT:
        return b if constants[a, 1] != 0 else c
    if operation == op.WHERE and b == c:
        return b
    if operation == op.MULTIPLY and rows[a, 0] == op.CONSTANT and constants[a, 1] == 1:
        return b
    is_scaling = operation == op.MULTIPLY or operation == op.DIVIDE
    if is_scaling and rows[b, 0] == op.CONSTANT and constants[b, 1] == 1:
        return a
    if operation == op.NEGATE and rows[a, 0] == code:
        return int(rows[a, 1])
    return UNASSIGNED


def count_uses(rows: Rows, uses: Numbers) -> None:
    """Counts each row's readers, from the guards and from the stores that `uses` already marks.

    A row that is left at zero is dead. A product that only one sum reads is merged into that sum.
    """
    for at in range(len(uses) - 1, -1, -1):
        if rows[at, 0] == op.GUARD:
            uses[at] = 1
        if uses[at] and rows[at, 0] >= op.STORE:
            for column in range(1, 4):
                uses[rows[at, column]] += 1
    for at in range(len(uses)):
        if uses[at] and (rows[at, 0] == op.ADD or rows[at, 0] == op.ADD + op.TO_FLOAT32):
            rounding = rows[at, 0] & op.ROUNDING_BITS
            for column in range(1, 3):
                product, addend = rows[at, column], rows[at, 3 - column]
                if uses[product] == 1 and rows[product, 0] == op.MULTIPLY + rounding:
                    rows[at, 0], rows[at, 3] = op.MULTIPLY_ADD + rounding, addend
                    rows[at, 1], rows[at, 2] = rows[product, 1], rows[product, 2]
                    uses[product] = 0
                    break


def allocate(
    rows: Rows, uses: Numbers, register_of: Numbers, count: int, program: NDArray[np.uint32]
) -> int:
    """Gives every live row a register, fills `program`, and returns the number of registers.

    The constants and loads come with the first `count` registers, and keep them. Walking backward,
    any other value takes a register at its last reader, and gives it back at its own row.
    """
    spare = np.empty(len(uses), np.int32)
    spare_count, position = 0, len(program)
    for at in range(len(uses) - 1, -1, -1):
        code = rows[at, 0]
        if not uses[at] or code < op.STORE:
            continue
        if code > op.GUARD:
            spare[spare_count] = register_of[at]
            spare_count += 1
        for column in range(3, 0, -1):
            if register_of[rows[at, column]] != UNASSIGNED:
                continue
            if spare_count:
                spare_count -= 1
                register_of[rows[at, column]] = spare[spare_count]
            else:
                register_of[rows[at, column]] = count
                count += 1
        if code != op.STORE:
            position -= 1
            # A guard's value is zero, so it may go to the register of the constant zero.
            target = register_of[0 if code == op.GUARD else at]
            program[position, 0] = code | target << op.TARGET_SHIFT
            for column in range(1, 4):
                program[position, column] = register_of[rows[at, column]]
    return count
