"""The plain loop, and the comparisons with it."""
