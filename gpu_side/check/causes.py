"""Finds out why a sample differs between the fleet and the plain loop, by running it otherwise."""

import contextlib
import dataclasses
import types

from ...protocol.errors import FleetError, SampleError
from ..client import inline
from ..client.client import Client
from .caller import Caller
from .comparison import compare_values
from .fleet_run import FleetRun, Outputs
from .loop import Loop

UNSEEN_STATE = "a generator made with no seed, the clock, a cache, or state inside a library"
_OF_THE_NEIGHBOURS = (
    "samples that run at the same time share something, such as a scratch file or a port. Give "
    "each sample its own, for example with tempfile.TemporaryDirectory()"
)
_OF_THE_PROCESS = (
    "fn reads something that only this process has: a setting made by a module's top-level "
    "statements, a patch, a registry, or its process id. Repeat the set-up with initializer="
)
_OF_THE_COPY = (
    "the copy of an object that fn uses is not like the original: its pickle drops some state, or "
    "fn relies on its id or on memory that two arrays share. Build it with fleet.per_worker"
)


def of_a_difference(
    caller: Caller, run: FleetRun, loop: Loop, expected: Outputs, index: int, tolerance: float
) -> str:
    """`expected` has the loop's outputs, from which the fleet's differ in sample `index`."""
    alone = run.outputs_alone(index)
    if alone and compare_values(alone, run.outputs([index]), tolerance).is_beyond_rounding:
        return f"{_OF_THE_NEIGHBOURS}. On the fleet, this sample gave another value when run alone"
    # `workers=0` makes the same copies as any fleet, but runs them in this process.
    client = Client(inline.Inline(1), 0)
    with contextlib.closing(client):
        fleet = types.SimpleNamespace(_running=lambda: client)
        here = type(caller.x)(fleet, loop.fn, caller.options, run.originals.vjp)
        try:
            copied = dataclasses.replace(caller, x=here, keywords=loop.keywords).run_again()
        except (FleetError, TypeError, ValueError):  # such as for what a handle stands for
            return f"{_OF_THE_PROCESS}. Or {_OF_THE_COPY}"
        found = compare_values(copied.outputs(expected), expected, tolerance)
    return _OF_THE_COPY if found.is_beyond_rounding else _OF_THE_PROCESS


def note_race(run: FleetRun, error: SampleError) -> None:
    """Adds a note to the error of a sample that raised, if it succeeds when no other runs."""
    if type(error) is SampleError and run.outputs_alone(error.index):
        error.add_note(
            f"Sample {error.index} succeeds when it runs alone. The likely cause: "
            f"{_OF_THE_NEIGHBOURS}."
        )
