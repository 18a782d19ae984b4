"""Splits positional arguments into samples."""
