"""The plain Python loop over a call's samples, on the user's own objects, to judge the fleet by."""

import contextlib
import pkgutil
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from ...protocol import seeding, torch_internals
from ...protocol.plans import AUTOGRAD, LOSS, PERTURBED, RETURNED, VJP
from ..client.surroundings import set_aside_surroundings
from ..inputs.call import Originals
from ..inputs.handles import Handle
from ..inputs.specs import widened
from . import backward, smoothing
from .fleet_run import FleetRun, Gradients, Outputs
from .input_copies import InputCopies, Offsets
from .samples import InputKey, LoopSample, flatten, map_tensors, unflatten
from .stand_ins import Links, ancestors_among, standing_in
from .state import State


@dataclass
class LoopRun:
    """What one pass of the loop gave."""

    outputs: Outputs = field(default_factory=dict)
    gradients: Gradients = field(default_factory=dict)
    has_own_backward: bool = False  # a custom `autograd.Function` lies behind the outputs
    changed: tuple[str, ...] = ()  # the paths of what it changed. That has been undone
    seconds: float = 0.0  # in fn and its backward

    def add(self, gradients: Iterable[tuple[InputKey, torch.Tensor]]) -> None:
        for key, gradient in gradients:
            self.gradients[key] = gradient.detach().to_dense() + self.gradients.get(key, 0)

    @contextlib.contextmanager
    def timing(self) -> Iterator[None]:
        began = time.perf_counter()
        yield
        self.seconds += time.perf_counter() - began


@dataclass(frozen=True)
class _Pass:
    """What the samples of one pass of the loop have in common."""

    keywords: dict[str, Any]  # as fn gets them
    weights: Outputs | None
    offsets: Offsets
    originals: dict[int, torch.Tensor]  # the user's tensors, by their stand-ins' ids
    result: LoopRun


class Loop:
    """Runs fn here, giving each sample the seed and the form of inputs that a worker would.

    It remembers the user's objects as they are when it is made, and each pass puts them back so.
    `handles` takes charge of the values that it builds for handles.
    """

    def __init__(self, run: FleetRun, indices: Sequence[int], handles: contextlib.ExitStack):
        self._run, self._options, given = run, run.options, run.originals
        with torch.inference_mode(False), torch.enable_grad():
            self._samples = {index: LoopSample(given.batch, index) for index in indices}
        roots = roots_of(given)
        inputs = [*run.shared.values()]
        for sample in self._samples.values():
            for number, argument in enumerate(sample.arguments()):
                roots[f"argument {number}[{sample.index}]"] = argument
            inputs += sample.inputs.values()
        tensors = [each for each in inputs if isinstance(each, torch.Tensor)]
        self.state = State(roots, inputs)
        self._ancestors = ancestors_among([each for each in tensors if each.requires_grad])
        self.fn, self._vjp = _resolved(given.fn), _resolved(given.vjp)
        self.keywords = {
            name: handles.enter_context(self._opened(value))
            for name, value in given.keywords.items()
        }

    def inputs(self, index: int) -> dict[InputKey, torch.Tensor]:
        """That sample's own tensors that get a gradient."""
        own = self._samples[index].inputs
        return {key: tensor for key, tensor in own.items() if self._run.is_trainable(key)}

    def run(
        self,
        indices: Sequence[int] | None = None,
        weights: Outputs | None = None,
        offsets: Offsets | None = None,
        lost_bits: int | None = None,
    ) -> LoopRun:
        """Runs those samples in that order. With `weights`, each one's backward follows it.

        With `lost_bits`, all the tensors that fn reaches are first rounded to that many bits fewer.
        """
        indices = list(self._samples) if indices is None else indices
        if self._options.source == PERTURBED:
            return self._run_draws(indices, weights, lost_bits)
        return self._run_once(indices, weights, offsets or {}, lost_bits)

    def _run_draws(
        self, indices: Sequence[int], weights: Outputs | None, lost_bits: int | None
    ) -> LoopRun:
        keys = [key for index in indices for key in self._samples[index].inputs]
        noise = smoothing.noise_of(self._run, keys)
        offsets = [
            {key: drawn[draw] for key, drawn in noise.items()}
            for draw in range(self._options.draws)
        ]
        passes = [self._run_once(indices, None, each, lost_bits) for each in offsets]
        draws = [each.outputs for each in passes]
        return LoopRun(
            outputs=smoothing.mean_outputs(self._run, draws),
            gradients=smoothing.estimate(self._run, draws, noise, weights) if weights else {},
            changed=tuple(dict.fromkeys(path for each in passes for path in each.changed)),
            seconds=sum(each.seconds for each in passes),
        )

    def _run_once(
        self,
        indices: Sequence[int],
        weights: Outputs | None,
        offsets: Offsets,
        lost_bits: int | None,
    ) -> LoopRun:
        result = LoopRun()
        with (
            set_aside_surroundings(),
            torch.set_grad_enabled(self._run.grad_enabled),
            _generators_restored({each.device for each in self.state.tensors if not each.is_cpu}),
            standing_in(self.state.tensors, lost_bits) as originals,
        ):
            try:
                keywords = map_tensors(self.keywords, self._as_fn_sees)
                current = _Pass(keywords, weights, offsets, originals, result)
                for index in indices:
                    self._run_sample(self._samples[index], current)
            finally:
                result.changed = tuple(self.state.restore())
        return result

    def _run_sample(self, sample: LoopSample, current: _Pass) -> None:
        options, result, links = self._options, current.result, Links()
        inputs = sample.inputs | self._run.shared
        leaves = {key: tensor for key, tensor in inputs.items() if self._run.is_trainable(key)}
        counter = backward.GradCounter(leaves, current.originals)
        with self._arguments(sample, current, links) as arguments:
            with result.timing():
                seeding.seed(self._run.seed, sample.index, 0)
                returned = self.fn(*arguments, **current.keywords)
            output, gradient = returned if options.source == RETURNED else (returned, None)
            output = output[0] if options.has_aux else output
            tree, tensors = flatten(output, self._run.call.number_dtype)
            # An output may be the tensor inside an argument, which holds its copy only until here.
            tensors = [tensor.clone() for tensor in tensors]
        if options.kind == LOSS:
            tensors = [tensors[0].reshape(())]
        result.outputs[sample.index] = [tensor.detach().clone() for tensor in tensors]
        if current.weights is None:
            return
        weights, links.are_followed = current.weights[sample.index], False
        if not self._run.has_gradients_of(len(self._samples)):
            seeding.seed(self._run.seed, sample.index, 1)
        if options.source == AUTOGRAD:
            result.add(counter.take())
            graph = backward.Graph(tensors)
            result.has_own_backward |= graph.has_own_backward
            with result.timing():
                graph.backward(weights, list(leaves.values()))
            result.add(counter.take())
            return
        if options.source == VJP:
            grad_output = unflatten(tree, [self._as_fn_sees(each.clone()) for each in weights])
            with self._arguments(sample, current, links) as arguments, result.timing():
                gradient = self._vjp(grad_output, output, *arguments, **current.keywords)
        keys = {id(tensor): key for key, tensor in leaves.items()}
        pairs = backward.written(sample.arguments(), options.argnums, gradient)
        result.add((keys[id(tensor)], each) for tensor, each in pairs)

    @contextlib.contextmanager
    def _arguments(self, sample: LoopSample, current: _Pass, links: Links) -> Iterator[list[Any]]:
        """Copies that fn may write into. A tensor inside an object changes in its place instead."""
        copies = InputCopies(
            sample, self._run.shared, current.offsets, self._ancestors, current.originals, links
        )

        def argument(value: object) -> Any:
            made = copies.of(value)
            if self._options.source != AUTOGRAD and isinstance(made, torch.Tensor):
                made = made.detach()
            return self._as_fn_sees(made)

        arguments = sample.arguments(argument)
        with copies.inside_objects():
            yield arguments

    def _as_fn_sees(self, value: object) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        value = widened(value).cpu()
        return value.numpy(force=True) if self._options.numpy else value

    def _opened(self, value: object) -> contextlib.AbstractContextManager[Any]:
        if not isinstance(value, Handle):
            return contextlib.nullcontext(value)
        # It loads the workers' code, which takes longer than most audits.
        from ..client import inline

        return inline.opened(value, self._options.numpy)


def roots_of(originals: Originals) -> dict[str, Any]:
    """What all samples can reach, by the names that a report gives it."""
    cache = torch_internals.parametrize_cache()
    return {**originals.keywords, "fn": originals.fn, "grad": originals.vjp, "parametrize": cache}


@contextlib.contextmanager
def _generators_restored(devices: Iterable[torch.device]) -> Iterator[None]:
    """A `torch.manual_seed` in fn seeds the devices' generators too."""
    with contextlib.ExitStack() as stack:
        for device in devices:
            stack.enter_context(torch.random.fork_rng([device.index], device_type=device.type))
        yield


def _resolved(function: object) -> Any:
    return pkgutil.resolve_name(function) if isinstance(function, str) else function
