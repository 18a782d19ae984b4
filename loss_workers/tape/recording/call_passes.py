"""Passes over a tape's steps, which save the calls of torch memory and time.

While a dispatch mode is on, autograd makes a new tensor for every sum of gradients. For a wide
weight that is used at each step of a loop, those sums would be most of a replay.
"""

import collections
import dataclasses
from collections.abc import Collection

from ..tape import Call, Constant, Input, Load, Release, Step, Store, View, flatten


def improve(steps: list[Step], outputs: tuple[View, ...], written: Collection[int]) -> list[Step]:
    """`written` are the blocks that change after they are made."""
    kept = {view.block for view in outputs}
    return _with_releases(_sum_in_place(steps, kept, written), kept)


def _sum_in_place(steps: list[Step], kept: set[int], written: Collection[int]) -> list[Step]:
    """Lets a sum overwrite a first operand that no later step reads.

    If its other operand is a product of matrices that only this sum reads, they become one call.
    """
    places_of = collections.defaultdict(list)  # The steps that mention each block.
    for place, step in enumerate(steps):
        for block in _blocks_of(step):
            places_of[block].append(place)
    not_spare = kept | {step.block for step in steps if isinstance(step, Input)}
    changed = set(written)
    improved = dict(enumerate(steps))
    for place, step in enumerate(steps):
        if not (isinstance(step, Call) and _is_plain_sum(step)):
            continue
        total, term = step.arguments
        is_spare = total.block not in not_spare and places_of[total.block][-1] == place
        if not is_spare or total.block == term.block or not _is_laid_out_as(total, step.results[0]):
            continue
        changed.add(total.block)
        made_at, *read_at = places_of[term.block]
        is_only_reader = read_at == [place] and term.block not in kept
        factors = _factors_of(term, steps[made_at]) if is_only_reader else ()
        if factors and not any(factor.block in changed for factor in factors):
            del improved[made_at]
            operator, arguments = "addmm_.default", (total, *factors)
        else:
            operator, arguments = "add_.Tensor", (total, term)
        improved[place] = dataclasses.replace(step, operator=operator, arguments=arguments)
    return list(improved.values())


def _factors_of(view: View, maker: Step) -> tuple[View, ...]:
    """The two matrices whose product the view is, if its maker multiplies matrices."""
    if not isinstance(maker, Call) or maker.operator != "mm.default":
        return ()
    if view == _transposed(maker.results[0]):
        return tuple(_transposed(factor) for factor in reversed(maker.arguments))
    return maker.arguments if view == maker.results[0] else ()


def _with_releases(steps: list[Step], kept: set[int]) -> list[Step]:
    """Frees each block after the last step that uses it."""
    seen = set(kept)
    reversed_steps: list[Step] = []
    for step in reversed(steps):
        if last_used := set(_blocks_of(step)) - seen:
            reversed_steps.append(Release(tuple(sorted(last_used))))
            seen |= last_used
        reversed_steps.append(step)
    return reversed_steps[::-1]


def _is_plain_sum(call: Call) -> bool:
    """Whether it adds two tensors that have its result's dtype and shape."""
    if call.operator != "add.Tensor" or call.keywords:
        return False
    (result,) = call.results
    return all(
        isinstance(term, View) and (term.dtype, term.shape) == (result.dtype, result.shape)
        for term in call.arguments
    )


def _is_laid_out_as(view: View, other: View) -> bool:
    return dataclasses.replace(view, block=other.block) == other


def _transposed(view: View) -> View:
    return dataclasses.replace(view, shape=view.shape[::-1], strides=view.strides[::-1])


def _blocks_of(step: Step) -> list[int]:
    if isinstance(step, Call):
        items = flatten([step.arguments, list(step.keywords.values()), step.results])
        return [item.block for item in items if isinstance(item, View)]
    return [step.block] if isinstance(step, (Constant, Load, Store)) else []
