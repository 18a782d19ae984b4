"""The instruction set, and the loops over instructions that numba compiles."""
