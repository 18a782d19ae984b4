"""The scalar instructions. Each reads the registers a, b and c, and writes one register.

Every register is a float64. An instruction's code is an operation plus a rounding, which makes the
result a value of the tensor's dtype. These are plain integers so that numba sees constants.
"""

# Rows of the recorder's table that do not reach the interpreter.
CONSTANT = 0  # The float64 whose bits lie in the columns b and c.
LOAD = 1  # Element b of the block's contents that step a made.
ALIAS = 2  # The same value as row a. The passes make these.
STORE = 3  # Register a is wanted here by a step outside the interpreter.

GUARD = 4  # Stops the replay unless a and b are the same value.
COPY = 5
ADD = 6
SUBTRACT = 7
MULTIPLY = 8
DIVIDE = 9
MULTIPLY_ADD = 10  # a * b + c. The product is rounded too, so two instructions may become this one.
WHERE = 11  # b if a else c.
NEGATE = 12
ABS = 13
MAXIMUM = 14  # NaN if either is; b in a tie.
MINIMUM = 15
EQUAL = 16
NOT_EQUAL = 17
LESS = 18
LESS_EQUAL = 19
AND = 20
OR = 21
SQRT = 22
FLOOR = 23
CEIL = 24
ROUND = 25  # Halves go to the even neighbour.

# From here on, an operation calls the C library and takes several times as long.
FIRST_SLOW = 26
EXP = 26
EXPM1 = 27
LOG = 28
LOG1P = 29
LOG2 = 30
LOG10 = 31
SIN = 32
COS = 33
TAN = 34
ASIN = 35
ACOS = 36
ATAN = 37
SINH = 38
COSH = 39
TANH = 40
ERF = 41
LGAMMA = 42
ATAN2 = 43
POWER = 44
FMOD = 45

OPERATION_BITS = 63

TO_FLOAT64 = 0
TO_FLOAT32 = 64
TO_INTEGER = 128  # Truncates, and stops the replay at INTEGER_LIMIT.
TO_BOOL = 192
ROUNDING_BITS = 192

# A float64 holds every integer below this magnitude.
INTEGER_LIMIT = 2**53

# A finished instruction keeps its code in the lowest byte of its first word, and the register that
# it writes in the other three.
CODE_BITS = 255
TARGET_SHIFT = 8
MOST_REGISTERS = 1 << 24
