"""Runs one call for a group of ordinary and bad samples, and for each of them alone."""

import contextlib
import functools
import math
from typing import NamedTuple
from unittest import mock

import torch
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from lossfleet.loss_workers.evaluate.vectorize import (
    CannotVectorize,
    Signal,
    draws,
    mode,
    operations,
    run_together,
)

MOST_ELEMENTS = 3000  # of a call's tensors; larger calls only cost time


class Trial(NamedTuple):
    """A group that ran by vmap's rule. `fault` says how it differs from the loop, if it does."""

    tensors: list  # the operands of one of its samples
    kwargs: dict
    fault: str


class Outcome(NamedTuple):
    """What one sample gives alone, or a group gives with its samples along dimension 0."""

    outputs: list
    views: list  # for each output, the operands whose memory it shares
    gradients: list | None  # by operand; None if backward raises


class Sample(NamedTuple):
    tensors: list
    number: int  # chooses the weights of its outputs in backward
    outcome: Outcome | None  # when it runs alone; None if it raises


def with_element(tensor, value):
    changed = tensor.clone(memory_format=torch.contiguous_format)
    changed.view(-1)[tensor.numel() // 2 :][:1] = value
    return changed


def shuffled(tensor):
    return tensor.flatten().flip(0).view(tensor.shape)


def bad_versions(tensor):
    """Singular, tied, out of range and not finite."""
    found = {"zeros": torch.zeros_like(tensor), "ones": torch.ones_like(tensor)}
    if is_inexact(tensor):
        found["negated"] = -3 * tensor
        found["nan"] = with_element(tensor, math.nan)
        found["inf"] = with_element(tensor, math.inf)
        found["all -inf"] = torch.full_like(tensor, -math.inf)
    elif tensor.dtype in (torch.int64, torch.int32):
        found |= {str(value): with_element(tensor, value) for value in (-1, -77, 77)}
    return found


def is_inexact(tensor):
    return tensor.is_floating_point() or tensor.is_complex()


def trials(call):
    """Tries the call as it is, with each factor at 0, with two types, and with empty operands."""
    tensors = call.tensors()
    if sum(map(torch.numel, tensors)) > MOST_ELEMENTS or not all(map(is_plain, tensors)):
        return
    bench = Bench(call)
    yield from bench.trials()
    for name, value in call.kwargs.items():
        if name in ("alpha", "beta", "value", "weight") and type(value) in (int, float) and value:
            yield from Bench(call._replace(kwargs=call.kwargs | {name: 0})).trials()
    if sum(each.dtype is torch.float64 for each in tensors) > 1:
        yield from bench.trials_of_mixed_types()
    if any(each.ndim and each.numel() for each in tensors):
        yield from bench.trial_of_empty_operands()


def is_plain(tensor):
    return tensor.layout is torch.strided and tensor.device.type == "cpu"


class Bench:
    """One call, whose tensors each sample replaces with its own."""

    def __init__(self, call):
        self.func, self.kwargs = call.func, call.kwargs
        self.leaves, self.tree = tree_flatten((call.args, call.kwargs))
        self.places = [at for at, leaf in enumerate(self.leaves) if torch.is_tensor(leaf)]
        self.tensors = [self.leaves[at].contiguous() for at in self.places]
        self.everything = list(range(len(self.tensors)))
        kind = operations.look_up(call.func).kind
        written = operations.written_by(kind, call.args, call.kwargs)
        written += call.args[:1] if operations.name_of(call.func) == "__setitem__" else ()
        self.written = [at for at in self.places if any(self.leaves[at] is t for t in written)]
        self.is_uninitialized = "empty" in operations.name_of(call.func)
        self.trains = True
        if self.alone(self.tensors).outcome is None:  # Some refuse what requires grad.
            self.trains = False
            self.trains = self.alone(self.tensors).outcome is None

    def trials(self):
        tensors, everything = self.tensors, self.everything
        first = self.alone(tensors)
        for at in everything[:4]:
            versions = bad_versions(tensors[at]) if tensors[at].numel() else {}
            bad = {
                name: self.alone(replaced(tensors, at, version), number)
                for number, (name, version) in enumerate(versions.items(), 2)
            }
            second = self.alone(replaced(tensors, at, shuffled(tensors[at])), 1)
            fine = [sample for sample in bad.values() if sample.outcome]
            # That operand alone differs between the samples, and then they all do.
            for own in [[at], everything][: len(tensors)]:
                if own == [at] or at == 0:
                    yield from self.compare("ordinary", own, [first, second])
                if fine:
                    yield from self.compare(f"operand {at} is bad", own, [first, *fine])
                for name in (name for name in bad if not bad[name].outcome):
                    yield from self.compare(f"{name} in operand {at}", own, [first, bad[name]])
            if len(tensors) > 1 and (worst := bad.get("nan") or bad.get("77")):
                others = [other for other in everything if other != at]
                yield from self.compare(f"they share a bad operand {at}", others, [worst, worst])

    def trials_of_mixed_types(self):
        at = max(at for at, each in enumerate(self.tensors) if each.dtype is torch.float64)
        sample = self.alone(replaced(self.tensors, at, self.tensors[at].float()))
        for own in [at], self.everything:
            yield from self.compare("two types", own, [sample, sample])

    def trial_of_empty_operands(self):
        sample = self.alone([tensor[:0] if tensor.ndim else tensor for tensor in self.tensors])
        yield from self.compare("no rows", self.everything, [sample, sample])

    def compare(self, label, own, samples):
        """`own` has the operands that differ between the samples. Yields one trial, or none."""
        try:
            group = self.together(own, samples)
        except Signal:
            return  # The samples would run one at a time, through this operation at least.
        operands = samples[0].tensors
        fault = self.difference(group, [sample.outcome for sample in samples], own, operands)
        yield Trial(operands, self.kwargs, fault and f"{fault} ({label}; operands {own} differ)")

    def run(self, tensors):
        leaves = self.leaves.copy()
        for at, tensor in zip(self.places, tensors, strict=True):
            leaves[at] = tensor.clone() if at in self.written else tensor
        args, kwargs = tree_unflatten(leaves, self.tree)
        return self.func(*args, **kwargs), [leaves[at] for at in self.written]

    def alone(self, tensors, number=0):
        inputs = list(map(self.leaf, tensors))
        try:
            result = self.run(inputs)
        except Exception:
            return Sample(tensors, number, None)
        return Sample(tensors, number, outcome(result, inputs, lambda t: weights(t.shape, number)))

    def together(self, own, samples):
        inputs = [
            self.leaf(torch.stack([each.tensors[at] for each in samples]) if at in own else tensor)
            for at, tensor in enumerate(samples[0].tensors)
        ]

        def run(views):
            views = dict(zip(own, views, strict=True))
            return self.run([views.get(at, tensor) for at, tensor in enumerate(inputs)])

        def weigh(output):
            return torch.stack([weights(output.shape[1:], each.number) for each in samples])

        result, _ = run_together(run, [inputs[at] for at in own], len(samples), lambda at: None)
        return outcome(result, inputs, weigh)

    def leaf(self, tensor):
        return tensor.detach().requires_grad_(self.trains and is_inexact(tensor))

    def difference(self, group, alone, own, operands):
        if None in alone:
            return "no error"
        single = any(each.dtype in (torch.float32, torch.complex64) for each in operands)
        for at, sample in enumerate(alone):
            if len(sample.outputs) != len(group.outputs) or sample.views != group.views:
                return "another structure, or other views"
            for got, expected in zip(group.outputs, sample.outputs, strict=True):
                if not torch.is_tensor(expected):
                    if got != expected:
                        return "another Python value"
                elif got.shape[:1] != (len(alone),) or form(got[at]) != form(expected):
                    return "another shape, type or requires_grad"
                elif not (self.is_uninitialized or close(got[at], expected, single)):
                    return f"another value of sample {at}"
        if group.gradients is None or any(sample.gradients is None for sample in alone):
            all_raise = group.gradients is None and any(s.gradients is None for s in alone)
            return "" if all_raise else "an error in one backward only"
        for at, got in enumerate(group.gradients):
            each = torch.stack([sample.gradients[at] for sample in alone])
            if not close(got, each if at in own else each.sum(0).to(got.dtype), single):
                return f"another gradient of operand {at}"
        return ""


@contextlib.contextmanager
def trusting_every_rule():
    """Inside it, a group runs by vmap's rule whether that is listed or not, or else is given up."""
    with (
        mock.patch.object(operations, "unfit_for", lambda func: ()),
        mock.patch.object(draws, "_other_states", dict),  # It costs more than most trials.
        mock.patch.object(mode, "run_per_sample", refuse),
    ):
        yield


def refuse(*_):
    raise CannotVectorize("it has no rule")


def replaced(tensors, at, tensor):
    return [*tensors[:at], tensor, *tensors[at + 1 :]]


@functools.cache
def weights(shape, number):
    return 1.5 + (torch.arange(shape.numel(), dtype=torch.float64) + number).sin().view(shape)


def outcome(result, inputs, weigh):
    outputs = [leaf for leaf in tree_leaves(result) if leaf is not None]
    views = [
        [at for at, each in enumerate(inputs) if shares_memory(output, each)] for output in outputs
    ]
    attached = [output for output in outputs if getattr(output, "requires_grad", False)]
    gradients = list(map(torch.zeros_like, inputs))
    if attached:
        trainable = [at for at, each in enumerate(inputs) if each.requires_grad]
        seeds = [weigh(output).to(output.dtype) for output in attached]
        try:
            wanted = [inputs[at] for at in trainable]
            found = torch.autograd.grad(attached, wanted, seeds, materialize_grads=True)
        except Exception:
            return Outcome(outputs, views, None)
        for at, gradient in zip(trainable, found, strict=True):
            gradients[at] = gradient.to_dense()
    return Outcome(outputs, views, gradients)


def shares_memory(output, operand):
    is_dense = torch.is_tensor(output) and output.layout is torch.strided and output.numel()
    return bool(is_dense) and output.untyped_storage() is operand.untyped_storage()


def form(tensor):
    return tensor.shape, tensor.dtype, tensor.requires_grad


def close(got, expected, single):
    if got.shape != expected.shape:
        return False
    if torch.equal(got, expected):
        return True
    if not is_inexact(expected):
        return False
    tolerance = 1e-3 if single or torch.finfo(expected.dtype).bits < 64 else 1e-8
    scale = float(expected.detach().abs().nan_to_num(0, 0, 0).max())
    margin = tolerance * max(1.0, min(scale, 1e4))
    return torch.allclose(got, expected, tolerance, margin, equal_nan=True)
