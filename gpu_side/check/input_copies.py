"""What fn gets for each input of one sample in the plain loop: moved, linked and writable."""

import contextlib
import copy
from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias

import torch

from .samples import InputKey, LoopSample
from .stand_ins import Ancestor, Links, replaced

Offsets: TypeAlias = Mapping[InputKey, torch.Tensor]  # to add to the samples' own inputs


class InputCopies:
    """The copies of the tensors and arrays for one run of fn, while stand-ins are in place.

    `ancestors` and `originals` are by a tensor's id, as `stand_ins` gives them.
    """

    def __init__(
        self,
        sample: LoopSample,
        shared: Mapping[InputKey, Any],
        offsets: Offsets,
        ancestors: Mapping[int, list[torch.Tensor]],
        originals: Mapping[int, torch.Tensor],
        links: Links,
    ) -> None:
        self._ancestors, self._originals, self._links = ancestors, originals, links
        # All of these are by id too.
        own = sample.inputs
        self._inputs = {id(each): each for each in (*own.values(), *shared.values())}
        self._offsets = {id(each): offsets[key] for key, each in own.items() if key in offsets}
        # fn may write into these, and torch forbids that of their stand-ins, which are leaves.
        self._computed = {
            key for key in map(id, own.values()) if key in originals and not originals[key].is_leaf
        }
        self._copies: dict[int, Any] = {}
        self._outside_objects: dict[int, Any] = {}
        sample.arguments(lambda value: self._outside_objects.setdefault(id(value), value))

    def of(self, value: Any) -> Any:
        """One inside an object is its own copy, unless it is moved, linked or computed."""
        if id(value) in self._copies:
            return self._copies[id(value)]
        made = _moved(value, self._offsets[id(value)]) if id(value) in self._offsets else value
        ancestors = [
            Ancestor(self._originals[id(each)], self.of(each))
            for each in self._ancestors.get(id(value), ())
            if id(each) in self._inputs
        ]
        if ancestors and torch.is_grad_enabled():
            made = self._links.copy(made, self._originals[id(value)], ancestors)
        elif id(value) in self._outside_objects or id(value) in self._computed:
            made = made.clone() if isinstance(made, torch.Tensor) else copy.copy(made)
        self._copies[id(value)] = made
        return made

    @contextlib.contextmanager
    def inside_objects(self) -> Iterator[None]:
        """Within it, the shared tensors and those inside objects hold their copies."""
        held = [each for key, each in self._inputs.items() if key not in self._outside_objects]
        # All copies are made first, since each is made from its ancestors' stand-ins.
        pairs = [(value, self.of(value)) for value in held]
        with contextlib.ExitStack() as stack:
            for value, made in pairs:
                if made is not value:
                    stack.enter_context(replaced(value, made))
            yield


def _moved(value: Any, offset: torch.Tensor) -> Any:
    if isinstance(value, torch.Tensor):
        return value + offset.to(value.dtype)
    return value + offset.numpy().astype(value.dtype)
