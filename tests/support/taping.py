"""Records a function with its gradients, and compares replays with plain torch."""

import numpy as np
import torch

from lossfleet.loss_workers.tape import Obstacle, Recorder, Replayer
from lossfleet.loss_workers.tape.tape import CallOperator


def leaves(tensors):
    return [each.detach().clone().requires_grad_(each.is_floating_point()) for each in tensors]


def with_gradients(fn, inputs, shared=()):
    """fn's outputs, and then the gradients of a weighted sum of them."""
    # The copies let fn write into its arguments.
    outputs = fn(*[each.clone() for each in inputs])
    outputs = list(outputs) if isinstance(outputs, (tuple, list)) else [outputs]
    wanted = [each for each in (*inputs, *shared) if each.requires_grad]
    ends = [each for each in outputs if each.requires_grad]
    if not ends:
        return outputs
    weights = [
        torch.linspace(0.5, 1.5, end.numel(), dtype=end.dtype).view(end.shape) for end in ends
    ]
    gradients = torch.autograd.grad(ends, wanted, weights, allow_unused=True)
    return outputs + [each for each in gradients if each is not None]


def record(fn, *inputs, shared=(), **options):
    """A tape or an obstacle."""
    inputs = leaves(inputs)
    recorder = Recorder(inputs, shared, **options)
    with recorder:
        outputs = with_gradients(fn, inputs, shared)
    return recorder.tape(outputs)


def replayer_of(fn, *inputs, shared=()):
    tape = record(fn, *inputs, shared=shared)
    assert not isinstance(tape, Obstacle), str(tape)
    return Replayer(tape)


def replay(replayer, *tensors):
    return replayer.run([each.detach().numpy() for each in tensors])


def calls_in(tape):
    assert not isinstance(tape, Obstacle), str(tape)
    return [step.operator for step in tape.steps if isinstance(step, CallOperator)]


def assert_same(arrays, tensors, note=""):
    assert not isinstance(arrays, Obstacle), f"{arrays} {note}"
    for place, (array, tensor) in enumerate(zip(arrays, tensors, strict=True)):
        expected = tensor.numpy(force=True)
        assert (array.shape, array.dtype) == (expected.shape, expected.dtype)
        tolerance = {"float32": 1e-4, "complex64": 1e-4, "float64": 1e-10}.get(array.dtype.name)
        if tolerance is None:
            is_same = array == expected
        else:
            is_same = np.isclose(array, expected, tolerance, tolerance, equal_nan=True)
        assert is_same.all(), f"result {place} is\n{array}\nand not\n{expected}\n{note}"


def assert_replays(replayer, fn, *inputs, shared=()):
    """The replay gives plain torch's values and gradients."""
    arrays = replay(replayer, *inputs, *shared)
    assert_same(arrays, with_gradients(fn, leaves(inputs), shared), f"for {inputs}")
