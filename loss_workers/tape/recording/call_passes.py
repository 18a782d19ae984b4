"""Passes over a tape's steps, which save the calls of torch memory and time.

While a dispatch mode is on, autograd makes a new tensor for every sum of gradients. For a wide
weight that is used at each step of a loop, those sums would be most of a replay.
"""

import collections
import dataclasses
from collections.abc import Collection

from ..tape import (
    CallOperator,
    FillConstant,
    FreeBlocks,
    Input,
    LoadRegisters,
    Step,
    StoreRegisters,
    View,
    flatten,
)

_IN_PLACE_FORMS = {
    **{f"{name}.Tensor": f"{name}_.Tensor" for name in ("add", "sub", "mul", "div")},
    **{f"{name}.Scalar": f"{name}_.Scalar" for name in ("mul", "div")},
    **{f"{name}.default": f"{name}_.default" for name in ("neg", "sqrt", "exp", "log", "sigmoid")},
    "pow.Tensor_Scalar": "pow_.Scalar",
}


def improve(steps: list[Step], outputs: tuple[View, ...], written: Collection[int]) -> list[Step]:
    """`written` are the blocks that change after they are made."""
    kept = {view.block for view in outputs}
    return _with_releases(_work_in_place(steps, kept, written), kept)


def _work_in_place(steps: list[Step], kept: set[int], written: Collection[int]) -> list[Step]:
    """Lets an elementwise call overwrite a first operand that no later step reads.

    A sum and a product of matrices that only this sum reads become one call.
    """
    places_of = collections.defaultdict(list)  # The steps that mention each block.
    for place, step in enumerate(steps):
        for block in _blocks_of(step):
            places_of[block].append(place)
    not_spare = kept | {step.block for step in steps if isinstance(step, Input)}
    changed = set(written)
    improved = dict(enumerate(steps))
    for place, step in enumerate(steps):
        if not isinstance(step, CallOperator) or step.operator not in _IN_PLACE_FORMS:
            continue
        target, *others = step.arguments
        if not isinstance(target, View) or not _is_laid_out_as(target, step.results[0]):
            continue
        mentions = places_of[target.block]
        is_last_read = mentions[-1] == place and mentions.count(place) == 1
        if target.block in not_spare or not is_last_read:
            continue
        changed.add(target.block)
        improved[place] = dataclasses.replace(step, operator=_IN_PLACE_FORMS[step.operator])
        if not _is_plain_sum(step):
            continue
        (term,) = others
        made_at, *read_at = places_of[term.block]
        is_only_reader = read_at == [place] and term.block not in kept
        factors = _factors_of(term, steps[made_at]) if is_only_reader else ()
        if factors and not any(factor.block in changed for factor in factors):
            del improved[made_at]
            arguments = target, *factors
            improved[place] = dataclasses.replace(
                step, operator="addmm_.default", arguments=arguments
            )
    return list(improved.values())


def _factors_of(view: View, maker: Step) -> tuple[View, ...]:
    """The two matrices whose product the view is, if its maker multiplies matrices."""
    if not isinstance(maker, CallOperator) or maker.operator != "mm.default":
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
            reversed_steps.append(FreeBlocks(tuple(sorted(last_used))))
            seen |= last_used
        reversed_steps.append(step)
    return reversed_steps[::-1]


def _is_plain_sum(call: CallOperator) -> bool:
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
    if isinstance(step, CallOperator):
        items = flatten([step.arguments, list(step.keywords.values()), step.results])
        return [item.block for item in items if isinstance(item, View)]
    return [step.block] if isinstance(step, (FillConstant, LoadRegisters, StoreRegisters)) else []
