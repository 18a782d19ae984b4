"""Takes a call apart, before anything is sent, into its structure and its tensors."""

import os
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.autograd import forward_ad

from ..protocol import modes, trees
from ..protocol.tensors import dtype_name
from ..protocol.trees import Tree
from ..protocol.work import AUTOGRAD, FINITE, HANDLE, PART, TASK, Call
from .capture import Capture
from .history import History, keep_latest
from .options import Options
from .parts import Part, Store
from .ports import CPU, HALVES, ROWS, SHARED, Port, port_of, requires_grad, widened
from .split import Batch

MAX_EVALUATIONS = 1_000_000

_NO_KEYS: list[str] = []


class Plan:
    def __init__(
        self,
        store: Store,
        options: Options,
        history: History,
        functions: tuple[Any, Any],
        arguments: Sequence[Any],
        keywords: dict[str, Any],
        bound: dict[str, Any],
    ) -> None:
        """`functions` is fn and the vjp, if there is one. `bound` has a partial's keywords."""
        self.options, self.history = options, history
        fn, vjp = functions
        self.name = fn if isinstance(fn, str) else getattr(fn, "__name__", type(fn).__name__)
        capture = Capture(store, plain=isinstance(fn, str))
        self.parts: list[Part] = []
        described = [capture.function(fn, "fn"), capture.function(vjp, "grad")]
        shared = {
            name: self._as_part(capture.tree(value, f"keyword {name!r}"), store)
            for name, value in (bound | keywords).items()
        }
        batch = Batch(arguments, options.batch_dims, capture)
        program = capture.program()
        self.count, self.shape = batch.count, batch.shape
        self.named_tuples, self.modules = capture.named_tuples, capture.modules
        self.reach = capture.reach
        # Set on a plan that is used again: its first trip is the same every time.
        self.template: Plan | None = None
        self.description: Part | None = None
        self._list_ports(batch, capture)
        self._find_trainable(batch)
        self._warn(keywords, capture)
        self.kept_parts = list(self.parts)
        if program:
            keep_latest(history.programs, program.id, program)
            self.parts.append(program)
        self.parts += [part for handle in capture.handles.values() for part in handle.parts]
        trainable = [self.ports[at] for at in self.trainable]
        self.call = Call(
            kind=options.kind,
            fn=described[0],
            arguments=batch.arguments,
            keywords=shared,
            program=program.id if program else None,
            shared={},
            handles=list(capture.handles),
            trainable=[port.key for port in trainable if port.owner < 0],
            numpy=options.numpy,
            timeout=options.timeout,
            skip=options.skip,
            source=options.source,
            settings={
                "argnums": options.argnums,
                "vjp": described[1],
                "eps": options.eps,
                "draws": options.draws,
                "stack": options.stack,
                "dtype": dtype_name(self.number_dtype),
            },
            modes=modes.current(),
            place=[os.getcwd(), *map(os.fspath, sys.path)] if store.arena else None,
            doubtful=[
                self.ports[at].key
                for at in self.trainable
                if self.ports[at].owner == SHARED and not self.originals[at].is_leaf
            ],
        )

    def again(self, originals: list[Any]) -> "Plan":
        """The same plan for other tensors of the same form."""
        plan = Plan.__new__(Plan)
        vars(plan).update(vars(self), originals=originals, template=self)
        return plan

    def _as_part(self, tree: Tree, store: Store) -> Tree:
        """A container may be large, so it travels only when it changes."""
        small = len(tree) < 256 if type(tree) in (str, bytes) else type(tree) is not list
        if small or (type(tree) is list and tree[0] in (trees.TENSOR, trees.OBJECT, HANDLE)):
            return tree
        self.parts.append(store.value(tree))
        return [PART, self.parts[-1].id]

    def _list_ports(self, batch: Batch, capture: Capture) -> None:
        self.ports: list[Port] = []
        self.originals: list[Any] = []
        owners = [(ROWS, batch.rows), *enumerate(batch.singles), (SHARED, capture.tensors)]
        for owner, values in owners:
            for key, value in values.items():
                self.ports.append(port_of(key, owner, value))
                self.originals.append(value)
        tensors = [value for value in self._in_order(batch) if isinstance(value, torch.Tensor)]
        self.device = tensors[0].device if tensors else CPU
        floating = (_floating(value) for value in self._in_order(batch))
        first = next(filter(None, floating), torch.get_default_dtype())
        self.half = first if first in HALVES else None
        self.number_dtype = torch.float64 if first is torch.float64 else torch.float32
        if forward_ad._current_level >= 0 and any(
            isinstance(value, torch.Tensor) and forward_ad.unpack_dual(value).tangent is not None
            for value in self.originals
        ):
            raise NotImplementedError(NO_FORWARD_MODE)

    def _in_order(self, batch: Batch) -> list[Any]:
        """Enough of the inputs to find the first of a kind: positional ones, as they were given."""
        if not batch.singles or not batch.rows:
            return self.originals
        first = batch.rows | batch.singles[0]
        return [first[key] for _, key in batch.keys(0)] + self.originals

    def _find_trainable(self, batch: Batch) -> None:
        options = self.options
        wanted = torch.is_grad_enabled() and options.kind != TASK
        self.trainable = [
            at for at, value in enumerate(self.originals) if wanted and requires_grad(value)
        ]
        self.items = [[*item, _NO_KEYS] for item in batch.items]
        for at in self.trainable:
            key, owner, *_ = self.ports[at]
            if owner >= 0:
                self.items[owner][2] = [*self.items[owner][2], key]
        tensors = [self.originals[at] for at in self.trainable]
        self.coordinates = sum(tensor.numel() * (1 + tensor.is_complex()) for tensor in tensors)
        # What the gradients of a chunk will take: the shared ones, and each sample's.
        self.gradient_bytes = [0, 0]
        for at, tensor in zip(self.trainable, tensors, strict=True):
            size = tensor.numel() * max(4, tensor.itemsize) + 64
            self.gradient_bytes[self.ports[at].owner != SHARED] += size
        self.gradient_bytes[1] //= max(1, self.count)
        if options.source != AUTOGRAD and self.count:
            self._check_argnums(batch)

    def _check_argnums(self, batch: Batch) -> None:
        argnums = self.options.argnums
        chosen = argnums if isinstance(argnums, tuple) else (argnums,)
        if max(chosen) >= len(batch.arguments):
            raise ValueError(
                f"argnums={argnums}, but the call has {len(batch.arguments)} to choose from."
            )

        for at in self.trainable:
            port = self.ports[at]
            numbers = batch.holders(port.key, port.owner)
            outside = [number for number in numbers if number not in chosen]
            if outside or not numbers:
                what = f"a tensor of shape {port.shape} in " + (
                    "a keyword, in fn or in its globals" if port.owner == SHARED else "an object"
                )
                raise ValueError(
                    f"{f'argument {outside[0]}' if outside else what} requires grad, but with this "
                    f"grad= only the tensors of argnums={argnums} get one. Detach it, pass it "
                    'as a positional argument named in argnums, or use grad="autograd".'
                )
        evaluations = 2 * self.coordinates
        if self.options.source == FINITE and evaluations > MAX_EVALUATIONS:
            raise ValueError(
                f"FiniteDifferences would need {evaluations:,} evaluations of fn; the limit is "
                f"{MAX_EVALUATIONS:,} a call. Use SPSA, whose cost does not grow with the input."
            )

    def _warn(self, keywords: dict[str, Any], capture: Capture) -> None:
        for name, value in keywords.items():
            shape = value.shape if isinstance(value, (torch.Tensor, np.ndarray)) else ()
            if self.count > 1 and shape[: len(self.shape)] == self.shape:
                self.history.warn_once(
                    f"keyword {name}",
                    f"keyword {name!r} is as long as the batch, but keywords are not split: "
                    "every sample gets all of it. Pass it by position to split it, or bind it "
                    "with functools.partial to share it without this warning.",
                )
        if capture.generator:
            self.history.warn_once(
                "generator",
                f"fn or a keyword holds a random generator ({capture.generator}). Each worker gets "
                "a copy, so its numbers repeat. Draw from the global generators of torch, NumPy or "
                "random, which are seeded for each sample.",
            )

    def values(self) -> list[Any]:
        """One for each port, as fn will see it."""
        return list(map(widened, self.originals))


NO_FORWARD_MODE = (
    "a fleet has no forward-mode derivatives. Use reverse mode: grad, vjp or jacrev, and "
    "jacrev(jacrev(f)) for a Hessian."
)


def _floating(value: Any) -> torch.dtype | None:
    if isinstance(value, torch.Tensor):
        return value.dtype.to_real() if value.is_floating_point() or value.is_complex() else None
    if value.dtype.kind == "f":
        return torch.float64 if value.dtype.itemsize >= 8 else torch.float32
    return None
