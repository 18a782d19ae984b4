"""A task over inputs of any length: a few calls at a time, whose results are yielded in order."""

import collections
import itertools
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from typing import Any

from ..protocol.errors import SampleError
from .inputs.batch import containers
from .pending import Pending

_CALLS = 4  # in flight, so that workers have more to do while one ends
_MOST_FOR_A_WORKER = 64  # samples in one call
# A call that takes less is mostly overhead; one that takes more holds results back.
_SHORT, _LONG = 0.05, 0.5


def samples_of(iterables: Sequence[Any]) -> Iterator[tuple[Any, ...]]:
    if not iterables:
        raise TypeError("imap needs at least one iterable.")
    for position, each in enumerate(iterables):
        if isinstance(each, Mapping) or containers.advice_against(each):
            raise TypeError(
                f"argument {position} is of type {type(each).__name__}; imap takes iterables that "
                "give one item a sample, in order."
            )
    return zip(*map(containers.in_order, iterables), strict=True)


def stream(
    samples: Iterator[tuple[Any, ...]],
    submit: Callable[[list[list[Any]], int], Pending],
    workers: Callable[[], int],
    skip: bool,
) -> Generator[Any, None, None]:
    """`submit` takes a batch and the index of its first sample. Its calls skip what fails."""
    flying = collections.deque[Pending]()
    offset, share, ended = 0, 1, False
    unreadable: list[Exception] = []
    samples = _until_error(samples, unreadable)
    try:
        while True:
            began, count = time.perf_counter(), workers()
            # With no workers, submitting is running: nothing is gained by reading ahead.
            while not ended and len(flying) < (_CALLS if count else 1):
                batch = list(itertools.islice(samples, share * max(1, count)))
                if not (ended := not batch):
                    flying.append(submit(list(map(list, zip(*batch, strict=True))), offset))
                    offset += len(batch)
            if not flying:
                break
            results = flying[0].result()
            flying.popleft()
            took = time.perf_counter() - began
            if took < _SHORT or took > _LONG:
                share = min(2 * share, _MOST_FOR_A_WORKER) if took < _SHORT else max(1, share // 2)
            results.reverse()
            while results:
                if not skip and isinstance(results[-1], SampleError):
                    raise results.pop()
                yield results.pop()
        if unreadable:
            raise unreadable.pop()
    finally:
        for pending in flying:
            pending.cancel()


def _until_error(samples: Iterable[Any], errors: list[Exception]) -> Iterator[Any]:
    """An input's error must wait for the results of the samples before it."""
    try:
        yield from samples
    except Exception as error:
        errors.append(error)
