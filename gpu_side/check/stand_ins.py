"""Gives the plain loop CPU copies of the user's tensors, which know how the originals are linked.

A *stand-in* is a leaf that takes a tensor's place inside the tensor's own Python object, so fn
finds it wherever the tensor is held. A backward pass ends there: it reaches no hook, `.grad` or
graph of the user's.
"""

import contextlib
import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from ...protocol import torch_internals
from ...protocol.tensors import is_inexact
from ..inputs.specs import CPU, dtype_for_fn, widened
from .tolerances import rounded


@contextlib.contextmanager
def replaced(tensor: torch.Tensor, other: torch.Tensor) -> Iterator[None]:
    """Within it, the two objects hold each other's tensor. Setting `data` would keep the hooks."""
    _swap(tensor, other)
    try:
        yield
    finally:
        _swap(tensor, other)


def _swap(one: torch.Tensor, other: torch.Tensor) -> None:
    try:
        torch_internals.swap_tensors(one, other)
    except RuntimeError:
        # Autocast holds weak references to the weights that it has cast, which forbid the swap.
        torch.clear_autocast_cache()
        torch_internals.swap_tensors(one, other)


@contextlib.contextmanager
def standing_in(
    tensors: Iterable[torch.Tensor], lost_bits: int | None = None
) -> Iterator[dict[int, torch.Tensor]]:
    """Within it, the tensors are what a worker gets. Yields the originals, by the tensors' ids.

    With `lost_bits`, each floating-point number is rounded to that many bits fewer.
    """
    originals = {}
    with contextlib.ExitStack() as stack:
        for tensor in tensors:
            if lost_bits is not None and is_inexact(tensor) and tensor.layout == torch.strided:
                stand_in = rounded(cpu_copy(tensor), lost_bits).requires_grad_(tensor.requires_grad)
            elif tensor.requires_grad or not _is_as_on_a_worker(tensor):
                stand_in = cpu_copy(tensor).requires_grad_(tensor.requires_grad)
            elif is_inexact(tensor):
                stand_in = tensor.data  # fn may make it require grad.
            else:
                continue
            stack.enter_context(replaced(tensor, stand_in))
            stack.callback(torch_internals.set_aside_tensor_hooks(tensor))
            originals[id(tensor)] = stand_in
        yield originals


def _is_as_on_a_worker(tensor: torch.Tensor) -> bool:
    if not tensor.is_cpu or tensor.dtype != dtype_for_fn(tensor) or tensor.is_inference():
        return False
    return tensor.layout != torch.strided or tensor.is_contiguous()


def cpu_copy(tensor: torch.Tensor) -> torch.Tensor:
    """A detached copy, with half precision widened.

    It is contiguous, as a worker's is: dropout and `randn_like` draw in the order of memory.
    """
    copy: torch.Tensor = widened(tensor.detach().to(CPU, copy=True))
    return copy.contiguous() if copy.layout == torch.strided else copy


def ancestors_among(tensors: Sequence[torch.Tensor]) -> dict[int, list[torch.Tensor]]:
    """By a tensor's id, those of the others that it was computed from, with none in between."""
    # A set of the tensors is an integer, with one bit for each.
    bits = {_edge_to(tensor): 1 << position for position, tensor in enumerate(tensors)}
    behind: dict[Any, int] = {None: 0}  # by node of the graph
    ahead: list[Any] = [tensor.grad_fn for tensor in tensors]
    while ahead:
        if (node := ahead.pop()) in behind:
            continue
        found, unknown = 0, []
        for earlier, number in node.next_functions:
            leaf = getattr(earlier, "variable", None)
            if bit := bits.get((earlier, number) if leaf is None else _edge_to(leaf)):
                found |= bit
            elif earlier in behind:
                found |= behind[earlier]
            else:
                unknown.append(earlier)
        if unknown:
            ahead += node, *unknown
        else:
            behind[node] = found
    return {
        id(tensor): [other for position, other in enumerate(tensors) if found >> position & 1]
        for tensor in tensors
        if (found := behind[tensor.grad_fn])
    }


def _edge_to(tensor: torch.Tensor) -> tuple[Any, int]:
    return (tensor.grad_fn, tensor.output_nr) if tensor.grad_fn else (None, id(tensor))


class Ancestor(NamedTuple):
    """An input from which another input was computed."""

    original: torch.Tensor  # in the user's graph
    seen: torch.Tensor  # what fn gets in its place


class Links:
    """Lets fn differentiate one input by another, through the user's graph between them.

    The loop's own backward pass wants each input's partial derivative, so it sets `are_followed`
    to False.
    """

    def __init__(self) -> None:
        self.are_followed = True

    def copy(
        self, value: torch.Tensor, original: torch.Tensor, ancestors: list[Ancestor]
    ) -> torch.Tensor:
        """A copy of `value`, which depends on the ancestors as `original` does."""
        seen = [ancestor.seen for ancestor in ancestors]
        linked: torch.Tensor = LinkFunction.apply(self, (original, ancestors), value, *seen)  # type: ignore[no-untyped-call]
        return linked

    def follow(
        self, original: torch.Tensor, ancestors: list[Ancestor], gradient: torch.Tensor
    ) -> list[torch.Tensor | None]:
        """The ancestors' gradients, for that gradient of `original`."""
        if not self.are_followed:
            return [None] * len(ancestors)
        is_derived_again = torch.is_grad_enabled()
        weight = gradient.detach().to(original).requires_grad_(is_derived_again)
        with _stopping_at([ancestor.original for ancestor in ancestors]):
            found: Sequence[torch.Tensor | None] = torch.autograd.grad(
                original,
                [ancestor.original for ancestor in ancestors],
                weight,
                retain_graph=True,
                create_graph=is_derived_again,
                allow_unused=True,
            )

        def for_fn(each: torch.Tensor) -> torch.Tensor:
            if not each.requires_grad:
                return cpu_copy(each)
            return self.copy(cpu_copy(each), each, [*ancestors, Ancestor(weight, gradient)])

        return [None if each is None else for_fn(each) for each in found]


class LinkFunction(torch.autograd.Function):
    """The node that `Links.copy` puts in fn's graph."""

    @staticmethod
    def forward(ctx: Any, links: Links, ends: Any, value: torch.Tensor, *_: Any) -> torch.Tensor:
        ctx.links, (ctx.original, ctx.ancestors) = links, ends
        return value.clone()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        return None, None, gradient, *ctx.links.follow(ctx.original, ctx.ancestors, gradient)


def is_link(node: object) -> bool:
    return isinstance(getattr(node, "links", None), Links)


@contextlib.contextmanager
def _stopping_at(tensors: list[torch.Tensor]) -> Iterator[None]:
    """Within it, no gradient passes beyond the tensors: their own links will pass it on."""

    def stop(gradients: tuple[object, ...], number: int) -> tuple[Any, ...]:
        return (*gradients[:number], None, *gradients[number + 1 :])

    with contextlib.ExitStack() as stack:
        for tensor in tensors:
            if tensor.grad_fn:
                hook = functools.partial(stop, number=tensor.output_nr)
                stack.enter_context(tensor.grad_fn.register_prehook(hook))
        yield
