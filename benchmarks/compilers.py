"""``compile=True`` beside ``torch.compile`` and a port to JAX's ``scan``, on two short losses.

Those two run in the trainer. ``torch.compile`` takes one sample at a time, since ``torch.vmap``
refuses the reservoir; the port is vectorized over the batch. Each compiles with an empty cache.
"""

import functools
import importlib.util
import os
import shutil
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from .compiled import COMPILE, Warm, sequential
from .contender import Choices, Contender
from .injection import resolve
from .race import launch, race, speed
from .results import Figure, Options, Result
from .workloads import Batch, Workload

_STEPS = {"reservoir": 16, "rotations": 12}  # the reservoir's are 40 days
NAMES = tuple(f"compilers-{name}" for name in _STEPS)
_ROUNDS = 6


class TimedFirstLoad(Contender):
    """Notes how long each workload has taken until its first fast step."""

    def load(self, workload: Workload) -> Choices:
        began = time.perf_counter()
        choices = super().load(workload)
        self.prepare()
        self.run(range(1), {})
        self.seconds = time.perf_counter() - began
        return choices

    def prepare(self) -> None:
        pass

    def seconds_to_load(self) -> float:
        return self.seconds


class Tapes(TimedFirstLoad, Warm):
    """Its time to load includes the steps that run before a recording would pay."""


class TorchCompile(TimedFirstLoad):
    def start(self) -> None:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = self.seat.folder
        self._compiled = functools.cache(lambda name: torch.compile(resolve(name), fullgraph=True))

    def step(self, batch: Batch, **setting: Any) -> None:
        fn = self._compiled(self.workload.function)
        torch.stack(list(map(fn, batch.pred, batch.target))).mean().backward()


class Jax(TimedFirstLoad):
    def prepare(self) -> None:
        import jax

        port = _ports()[self.workload.name]
        self._gradient = jax.jit(jax.value_and_grad(lambda *batch: jax.vmap(port)(*batch).mean()))

    def step(self, batch: Batch, **setting: Any) -> None:
        _, gradient = self._gradient(batch.pred.detach().numpy(), batch.target.numpy())
        batch.pred.grad = torch.from_numpy(np.array(gradient))


def _ports() -> dict[str, Callable[..., Any]]:
    import jax
    import jax.numpy as jnp

    def reservoir(inflow: Any, gauge: Any) -> Any:
        def day(level: Any, today: Any) -> Any:
            level = level + jax.nn.sigmoid(today[0]) - jnp.tanh(level)
            return level, (level - today[1]) ** 2

        return jax.lax.scan(day, jnp.ones(()), (inflow, gauge))[1].mean()

    def rotations(angles: Any, distances: Any) -> Any:
        def place(state: Any, angle: Any) -> Any:
            (a, c), (b, d) = jnp.cos(angle), jnp.sin(angle)
            frame = state[0] @ jnp.array([[a, -b, 0], [b * c, a * c, -d], [b * d, a * d, c]])
            point = state[1] + frame[:, 0]
            return (frame, point), point

        placed = jax.lax.scan(place, (jnp.eye(3), jnp.zeros(3)), angles)[1]
        squares = jnp.square(placed[:, None] - placed[None]).sum(-1)
        return jnp.square(jnp.sqrt(squares + 1e-6) - distances).mean()

    return {"reservoir": reservoir, "rotations": rotations}


def run(names: list[str], options: Options) -> Iterator[Result]:
    if "lossfleet" not in options.contenders:
        return
    kinds: dict[str, type[Contender]] = {"loop": Contender, "lossfleet": Tapes}
    # Even a tiny function takes torch.compile most of a minute.
    if shutil.which("c++") and not options.quick:
        kinds["torch.compile"] = TorchCompile
    if importlib.util.find_spec("jax"):
        kinds["JAX scan"] = Jax
    with launch(kinds, options.workers) as teams:
        for name in names:
            loss = name.removeprefix("compilers-")
            for share in 2, 16:
                plain = sequential(loss, options.size(_STEPS[loss], 4), share * options.workers)
                sides = dict.fromkeys(teams, plain) | {"lossfleet": replace(plain, guards=COMPILE)}
                timings = race(teams, sides, options, _ROUNDS)
                others = [key for key in teams if key != "lossfleet"]
                figures = [Figure(f"speed over {key}", speed(timings, key), "x") for key in others]
                for key in [*teams][1:] if share == 2 else ():
                    with teams[key].turn():
                        [seconds] = teams[key].call("seconds_to_load")
                    figures.append(Figure(f"until the first fast step, {key}", seconds, "s"))
                steps = len(plain.inputs(0).pred[0])
                description = f"{share} samples a worker of {loss}, with {steps} steps"
                yield Result(name + "-16" * (share == 16), description, figures, timings)
