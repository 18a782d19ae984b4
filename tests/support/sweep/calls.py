"""The calls to sweep: the samples that torch tests its own operators with, and some more.

Importing torch's table changes its global settings, so only the sweep's own process may do that.
"""

import contextlib
import itertools
import operator
import re
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_leaves, tree_map_only

# How many of an operator's samples to take for each type, and for each other spelling of it.
SAMPLES = {torch.float64: 20, torch.int64: 2, torch.complex128: 1, torch.bool: 1}
OTHER_SPELLINGS = {torch.float64: 3, torch.int64: 1, torch.complex128: 1, torch.bool: 1}
# These are private, take no tensor, need a GPU, or are written in Python with the others.
LEFT_OUT = re.compile(r"^(torch|signal|masked|sparse)\.|^jiterator|^_[a-z]|_backward")


class Call(NamedTuple):
    """One operation with its arguments, as a mode sees it."""

    func: Callable
    args: tuple
    kwargs: dict

    def tensors(self):
        return [leaf for leaf in tree_leaves((self.args, self.kwargs)) if torch.is_tensor(leaf)]

    def __str__(self):
        def brief(tensor):
            return f"{tensor.dtype}{list(tensor.shape)}"

        return str(tree_map_only(torch.Tensor, brief, (*self.args, self.kwargs))).replace("'", "")


class Recorder(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.calls.append(Call(func, *copies((args, kwargs or {}))))
        return func(*args, **kwargs or {})


def copies(tree):
    return tree_map_only(torch.Tensor, lambda tensor: tensor.detach().clone(), tree)


def recorded(spelling, args, kwargs):
    """The operations behind one spelling, such as `Tensor.add` behind `operator.add`."""
    args, kwargs = copies((args, kwargs))
    with contextlib.suppress(Exception), Recorder() as recorder:
        spelling(*args, **kwargs)
    return [call for call in recorder.calls if call.tensors()]


def spread(items, count):
    """Up to `count` of the items, at even distances, from the last one back."""
    return items[::-1][:: max(1, -(-len(items) // count))]


def calls_of_operator(info):
    aliases = [(each.op, each.method_variant, each.inplace_variant) for each in info.aliases]
    others = [info.method_variant, info.inplace_variant, *itertools.chain(*aliases)]
    others += [info.operator_variant, info.inplace_operator_variant]
    others += OPERATORS.get(info.name, [])
    for dtype in SAMPLES:
        if dtype not in info.supported_dtypes("cpu"):
            continue
        made = itertools.islice(info.sample_inputs_func(info, "cpu", dtype, False), 120)
        samples = [((each.input, *each.args), each.kwargs) for each in made]
        for sample in spread(samples, SAMPLES[dtype]):
            yield from recorded(info.op, *sample)
        for spelling in filter(None, others):
            for sample in spread(samples, OTHER_SPELLINGS[dtype]):
                yield from recorded(spelling, *sample)
    errors = info.error_inputs_func(info, "cpu") if info.error_inputs_func else ()
    for error in itertools.islice(errors, 12):
        sample = error.sample_input
        for spelling in filter(None, (info.op, info.method_variant)):
            yield from recorded(spelling, (sample.input, *sample.args), sample.kwargs)


# Other spellings that take the samples of one of torch's operators.
OPERATORS = {
    "bitwise_and": [operator.and_, operator.iand],
    "bitwise_not": [operator.invert],
    "bitwise_or": [operator.or_, operator.ior],
    "bitwise_xor": [operator.xor, operator.ixor],
    "eq": [operator.eq],
    "floor_divide": [operator.floordiv],
    "log_softmax": [F.log_softmax],
    "pow": [operator.pow, operator.ipow],
    "softmax": [F.softmax],
}

# What torch's table lacks. Each runs on two tensors of every shape and type below.
MORE = {
    "detach": lambda x, y: (x.detach(), torch.detach(x), x.data),
    "cpu": lambda x, y: (x.cpu(), x.to("cpu"), x.to(y)),
    "type": lambda x, y: (x.type_as(y), x.type(torch.float32), x.to(torch.float32)),
    "copy_": lambda x, y: (x.copy_(y), x.fill_(2), x.fill_(y)),
    "numbers": lambda x, y: (x + 2, x * 0, x / 0),
    "numbers first": lambda x, y: (2 - x, 0 / x, 2**x),
    "powers": lambda x, y: (x**2, x**0.5, x**0),
    "in place": lambda x, y: (operator.iadd(x, 2), operator.imul(x, 0), operator.itruediv(x, 2)),
    "comparisons": lambda x, y: (x > 0, x == 0, x != 0),
    "where": lambda x, y: (mask := x == y, torch.where(mask, x, 0.0), x.where(mask, y)),
    "clamp": lambda x, y: (x.clamp(min=0), x.clamp(0, 1), torch.clamp(x, max=y)),
    "torch.clamp": lambda x, y: (
        torch.clamp(x, min=0),
        torch.clamp(x, 0, 1),
        torch.clamp(x, max=1),
    ),
    "clip": lambda x, y: (x.clip(min=0), x.clip(0, 1), torch.clip(x, 0, 1), torch.clip(x, max=1)),
    "products": lambda x, y: (x @ y, torch.matmul(x, y), torch.einsum("...i,...i", x, y)),
    "added products": lambda x, y: (
        x.addmm(x, y),
        torch.addmm(x, x, y),
        torch.addmv(x[0], x, y[0]),
    ),
    "added batches": lambda x, y: (x.baddbmm(x, y), torch.baddbmm(x, x, y)),
    "relu": lambda x, y: (x.relu(), torch.relu(x), x.relu_(), F.relu(y, inplace=True)),
    "clamp_": lambda x, y: (x.clamp_(min=0), x.clamp_(0, 1), x.clamp_(max=y)),
    "masked_fill_": lambda x, y: x.masked_fill_(x == y, 2),
    "conversions": lambda x, y: (torch.as_tensor(x), reversed(x), x.real, x.imag),
    "slogdet": lambda x, y: (x.slogdet(), torch.slogdet(x)),
    "validation": lambda x, y: torch._is_all_true(x == y),  # in every distribution
    "cells": lambda x, y: (
        torch.rnn_tanh_cell(x, y, x, y),
        torch.gru_cell(x, y, three := x.repeat(3, 1), three),
        torch.lstm_cell(x, (x, y), four := x.repeat(4, 1), four),
    ),
    "setitem": lambda x, y: (operator.setitem(x, ..., y), operator.setitem(x, x == y, 2)),
}
SHAPES = [(), (0,), (3,), (3, 3), (2, 3, 3)]


def more_calls(spelling):
    for dtype, shape in itertools.product(SAMPLES, SHAPES):
        if dtype is torch.float64 or shape == (3,):
            pair = [torch.testing.make_tensor(shape, dtype=dtype, device="cpu") for _ in range(2)]
            yield from recorded(spelling, pair, {})


def sources():
    """By name, functions that each give some calls."""
    found = {}
    for info in op_db:
        if not LEFT_OUT.search(info.name):
            name = f"{info.name}.{info.variant_test_name}".rstrip(".")
            found[name] = lambda info=info: calls_of_operator(info)
    for name, spelling in MORE.items():
        found[f"more.{name}"] = lambda spelling=spelling: more_calls(spelling)
    return found
