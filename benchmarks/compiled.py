"""``compile=True`` on six sequential losses, at 2 samples a worker and at 16.

At 2 it stands beside the loop, every process peer, the plain fleet, ``vectorize`` and
``torch.vmap``. At 16 a peer's step takes a second, so only the peer that won at 2 races again.
"""

import warnings
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from .calibration import sized
from .contender import Choices, Lossfleet
from .processes import Team
from .race import CONTENDERS, PROCESS_PEERS, launch, race, speed
from .results import Figure, Options, Result, Timing
from .vectorize import PLAIN, Sequential, Vmap
from .workloads import Workload

# Each loss's steps for about 50 ms a sample. Calibration goes on from there.
_STEPS = {"reservoir": 250, "rotations": 200, "kalman": 130, "soft_dtw": 36, "ode": 70, "crf": 200}
NAMES = tuple(f"compiled-{name}" for name in _STEPS)
VMAP_ACCEPTS = ("rotations", "kalman", "crf")
COMPILE: dict[str, Any] = {"compile": True}
VECTORIZED = "vectorize"
SAMPLE_MS = 50
_ROUNDS = {2: 4, 16: 3}  # by samples a worker
_OVER_PEER = {2: 8, 16: 20}
_MOST_WARMING_SAMPLES = 20_000


class Warm(Lossfleet):
    """A fleet that is timed only once its tapes are recorded."""

    def load(self, workload: Workload) -> Choices:
        choices = super().load(workload)
        warnings.filterwarnings("ignore", ".*cannot be compiled")
        self._warm(workload.samples)
        return choices

    def _warm(self, samples: int) -> None:
        """Until, of some tens of samples in a row, none awaits a recording."""
        steps = -(-32 // samples)
        for first in range(0, _MOST_WARMING_SAMPLES // samples, steps):
            self.fleet.summary()
            self.run(range(first, first + steps), {})
            if "awaited a recording" not in self.fleet.summary():
                # A layer's backward has a tape of its own, which the summary does not count.
                self.run(range(steps), {})
                return

    def share_replayed(self) -> float:
        """In percent, over some more steps."""
        before = self.fleet.stats()
        self.run(range(10), {})
        replayed, samples = (
            self.fleet.stats()[key] - before[key] for key in ("replayed", "samples")
        )
        return 100 * replayed / samples


def sequential(name: str, steps: int, samples: int) -> Sequential:
    from .sequential_losses import problems

    function = f"benchmarks.sequential_losses:{problems(1)[name].fn.__name__}"
    return Sequential(function=function, name=name, steps=max(4, steps), samples=samples, guards={})


def run(names: list[str], options: Options) -> Iterator[Result]:
    if "lossfleet" not in options.contenders:
        return
    wanted = [name for name in ("loop", *PROCESS_PEERS) if name in options.contenders]
    kinds = {name: CONTENDERS[name] for name in wanted}
    kinds |= {"vmap": Vmap, PLAIN: Lossfleet, VECTORIZED: Lossfleet, "lossfleet": Warm}
    with launch(kinds, options.workers) as teams:
        for name in names:
            yield from _both_sizes(name.removeprefix("compiled-"), teams, options)


def _both_sizes(name: str, teams: dict[str, Team], options: Options) -> Iterator[Result]:
    workload: Any = sized(
        lambda steps: sequential(name, steps, 1), _STEPS[name], SAMPLE_MS, options
    )
    racing = [key for key in teams if key != "vmap" or name in VMAP_ACCEPTS]
    for share in 2, 16:
        plain = replace(workload, samples=options.size(share, 1) * options.workers)
        sides = dict.fromkeys(racing, plain)
        sides[VECTORIZED] = replace(plain, guards={"vectorize": True})
        sides["lossfleet"] = replace(plain, guards=COMPILE)
        timings = race({key: teams[key] for key in racing}, sides, options, _ROUNDS[share])
        peers = PROCESS_PEERS.keys() & timings.keys()
        fastest = min(peers, key=lambda peer: timings[peer].median_ms, default=None)
        shape = " x ".join(map(str, plain.inputs(0).pred.shape[1:]))
        yield Result(
            f"compiled-{name}" + "-16" * (share == 16),
            f"compile=True; {share} samples a worker, with inputs of {shape}",
            _figures(timings, fastest, share),
            timings,
        )
        racing = [key for key in racing if key == fastest or key not in (*peers, PLAIN)]


def _figures(timings: dict[str, Timing], fastest: str | None, share: int) -> list[Figure]:
    measure = f"speed over the fastest process peer ({fastest or 'none'})"
    targets = {VECTORIZED: 1, "vmap": 1} if share == 16 else {}
    return [Figure(measure, speed(timings, fastest), "x", _OVER_PEER[share])] + [
        Figure(f"speed over {other}", speed(timings, other), "x", targets.get(other))
        for other in ("loop", PLAIN, VECTORIZED, "vmap")
        if other in timings
    ]
