"""Collates the samples' `aux` into one structure, with a tensor or a list for each field."""

import functools
import math
from typing import Any

import numpy as np
import torch

_NUMBERS = (int, float, complex)
_EXACT_INTEGERS = 1 << 53


def collate(samples: list[Any], shape: tuple[int, ...]) -> Any:
    """Joins one field of the samples' aux. A sample that was skipped, or lacks it, is None."""
    present = [each for each in samples if each is not None]
    if not present:
        return samples
    first = present[0]
    if all(isinstance(each, dict) for each in present):
        keys = dict.fromkeys(key for each in present for key in each)
        return {key: collate([(each or {}).get(key) for each in samples], shape) for key in keys}
    if all(type(each) is type(first) and isinstance(each, tuple) for each in present):
        if len(set(map(len, present))) > 1:
            return samples
        columns = zip(*(each or [None] * len(first) for each in samples), strict=True)
        fields = [collate(list(column), shape) for column in columns]
        return getattr(first, "_make", tuple)(fields)
    if not all(map(_is_number, present)):
        return samples
    numbers = [math.nan if each is None else _plain(each) for each in samples]
    if any(type(each) is int and abs(each) > _EXACT_INTEGERS for each in numbers):
        return samples
    # Always floating, so that the dtype does not change when a sample is missing.
    dtypes = {each.dtype for each in present if isinstance(each, torch.Tensor)}
    floats = [each for each in dtypes if each.is_floating_point or each.is_complex]
    dtype = functools.reduce(torch.promote_types, floats, torch.float32 if floats else torch.double)
    if complex in map(type, numbers):
        dtype = dtype.to_complex()
    return torch.tensor(numbers, dtype=dtype, device="cpu").reshape(shape)


def _is_number(value: object) -> bool:
    if isinstance(value, (np.ndarray, np.generic)):
        return value.ndim == 0 and value.dtype.kind in "biufc"
    return value.ndim == 0 if isinstance(value, torch.Tensor) else isinstance(value, _NUMBERS)


def _plain(number: object) -> Any:
    return number.item() if hasattr(number, "item") else number
