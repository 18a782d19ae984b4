"""What each instruction computes, and the loop that runs them. numba compiles these functions."""

import math

import numpy as np
from numpy.typing import NDArray

from . import opcodes as op

FINISHED = -1


def interpret(
    program: NDArray[np.uint32], registers: NDArray[np.float64], start: int, stop: int
) -> int:
    """Runs `program[start:stop]`. Returns FINISHED, or the instruction that stopped the replay."""
    # Unsigned indices spare numba its test for negative ones.
    for at in range(np.uint64(start), np.uint64(stop)):
        word = program[at, 0]
        code = word & op.CODE_BITS
        a, b = registers[program[at, 1]], registers[program[at, 2]]
        # The commonest instructions have cases of their own, which saves them a second jump.
        if code == op.MULTIPLY_ADD + op.TO_FLOAT32:
            value = np.float64(np.float32(a * b) + np.float32(registers[program[at, 3]]))
        elif code == op.ADD + op.TO_FLOAT32:
            value = np.float64(np.float32(a + b))
        elif code == op.SUBTRACT + op.TO_FLOAT32:
            value = np.float64(np.float32(a - b))
        elif code == op.MULTIPLY + op.TO_FLOAT32:
            value = np.float64(np.float32(a * b))
        elif code == op.MULTIPLY_ADD:
            value = a * b + registers[program[at, 3]]
        elif code == op.ADD:
            value = a + b
        elif code == op.MULTIPLY:
            value = a * b
        elif code == op.WHERE:
            c = registers[program[at, 3]]
            value = b if a != 0 else c
        else:
            may_go_on, value = execute(code, a, b, registers[program[at, 3]])
            if not may_go_on:
                return int(np.int64(at))
        registers[np.uint32(word >> op.TARGET_SHIFT)] = value
    return FINISHED


def execute(code: int, a: float, b: float, c: float) -> tuple[bool, np.float64]:
    """Returns whether the replay may go on after one instruction, and the instruction's value."""
    operation, rounding = code & op.OPERATION_BITS, code & op.ROUNDING_BITS
    if operation == op.GUARD:
        is_same = a == b and math.copysign(1.0, a) == math.copysign(1.0, b)
        return is_same or (a != a and b != b), np.float64(0.0)
    if code == op.MULTIPLY_ADD + op.TO_FLOAT32:
        return True, np.float64(np.float32(a * b) + np.float32(c))
    value = np.float64(compute(operation, a, b, c))
    if rounding == op.TO_FLOAT32:
        return True, np.float64(np.float32(value))
    if rounding == op.TO_INTEGER:
        # Adding zero turns -0.0, which no integer is, into 0.0.
        return bool(abs(value) < op.INTEGER_LIMIT), np.trunc(value) + 0.0
    if rounding == op.TO_BOOL:
        return True, np.float64(1.0 if value != 0 else 0.0)
    return True, value


def compute(operation: int, a: float, b: float, c: float) -> float:
    """The operation's value before rounding. The compiler makes one jump of these tests."""
    value = a
    if operation == op.ADD:
        value = a + b
    elif operation == op.SUBTRACT:
        value = a - b
    elif operation == op.MULTIPLY:
        value = a * b
    elif operation == op.DIVIDE:
        value = a / b
    elif operation == op.MULTIPLY_ADD:
        value = a * b + c
    elif operation == op.WHERE:
        value = b if a != 0 else c
    elif operation == op.NEGATE:
        value = -a
    elif operation == op.ABS:
        value = abs(a)
    elif operation == op.MAXIMUM:
        value = a if (a > b) | (a != a) else b
    elif operation == op.MINIMUM:
        value = a if (a < b) | (a != a) else b
    elif operation == op.EQUAL:
        value = 1.0 if a == b else 0.0
    elif operation == op.NOT_EQUAL:
        value = 1.0 if a != b else 0.0
    elif operation == op.LESS:
        value = 1.0 if a < b else 0.0
    elif operation == op.LESS_EQUAL:
        value = 1.0 if a <= b else 0.0
    elif operation == op.AND:
        value = 1.0 if (a != 0) & (b != 0) else 0.0
    elif operation == op.OR:
        value = 1.0 if (a != 0) | (b != 0) else 0.0
    elif operation == op.SQRT:
        value = math.sqrt(a)
    elif operation == op.FLOOR:
        value = np.floor(a)
    elif operation == op.CEIL:
        value = np.ceil(a)
    elif operation == op.ROUND:
        value = np.rint(a)
    elif operation == op.EXP:
        value = math.exp(a)
    elif operation == op.EXPM1:
        value = math.expm1(a)
    elif operation == op.LOG:
        value = math.log(a)
    elif operation == op.LOG1P:
        value = math.log1p(a)
    elif operation == op.LOG2:
        value = np.log2(a)
    elif operation == op.LOG10:
        value = math.log10(a)
    elif operation == op.SIN:
        value = math.sin(a)
    elif operation == op.COS:
        value = math.cos(a)
    elif operation == op.TAN:
        value = math.tan(a)
    elif operation == op.ASIN:
        value = math.asin(a)
    elif operation == op.ACOS:
        value = math.acos(a)
    elif operation == op.ATAN:
        value = math.atan(a)
    elif operation == op.SINH:
        value = math.sinh(a)
    elif operation == op.COSH:
        value = math.cosh(a)
    elif operation == op.TANH:
        value = math.tanh(a)
    elif operation == op.ERF:
        value = math.erf(a)
    elif operation == op.LGAMMA:
        value = math.lgamma(a)
    elif operation == op.ATAN2:
        value = math.atan2(a, b)
    elif operation == op.POWER:
        value = math.pow(a, b)
    elif operation == op.FMOD:
        value = np.fmod(a, b)
    return value
