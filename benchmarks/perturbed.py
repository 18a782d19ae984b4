"""`Perturbed` beside PyEPO's process pool, on the same solver and draws: time, and noise.

PyEPO is in no extra. Without it (``pip install pyepo``), only lossfleet's figures are measured.
"""

import importlib.util
import statistics
import time
from collections.abc import Callable, Iterator

import decision_focused
import numpy as np
import shortest_path
import torch

import lossfleet

from .race import summarise
from .results import LEVEL, Figure, Options, Result

NAMES = ("perturbed-python", "perturbed-highs")
DESCRIPTIONS = {
    "perturbed-python": "a shortest path over 40 roads in plain Python",
    "perturbed-highs": "the same as a linear program in HiGHS",
}
SIGMA, DRAWS, ROADS = 0.5, 16, len(shortest_path.ROADS)
SAMPLES_A_WORKER = 4

Layer = Callable[[torch.Tensor], torch.Tensor]


class Solver:
    """The solver of one workload. Each process of either contender builds one."""

    def __init__(self, name: str) -> None:
        self._highs = decision_focused.build_solver() if name == "perturbed-highs" else None

    def __call__(self, costs: np.ndarray) -> np.ndarray:
        if self._highs:
            return decision_focused.cheapest_route(costs, self._highs)
        return shortest_path.shortest_route(costs)


def lossfleet_layer(fleet: "lossfleet.Fleet", name: str) -> Layer:
    solver = fleet.per_worker(lambda: Solver(name))
    estimator = lossfleet.Perturbed(SIGMA, DRAWS)
    layer = fleet.layer(lambda costs, solver: solver(costs), numpy=True, grad=estimator)
    return lambda costs: layer(costs, solver=solver)


def pyepo_layer(name: str, workers: int) -> Layer:
    from pyepo.func import perturbedOpt
    from pyepo.model.opt import optModel

    class Model(optModel):
        def _getModel(self):
            return Solver(name), list(range(ROADS))

        def setObj(self, costs):
            self.costs = costs

        def solve(self):
            return self._model(self.costs), 0.0

    return perturbedOpt(Model(), n_samples=DRAWS, sigma=SIGMA, processes=workers)


def race(layers: dict[str, Layer], samples: int, laps: int) -> tuple[dict, dict[str, float]]:
    """For each contender, its steps' seconds, and the variance of its gradient over those steps."""
    costs, weights = torch.rand(samples, ROADS).requires_grad_(), torch.rand(samples, ROADS)
    seconds, gradients = ({contender: [] for contender in layers} for _ in range(2))
    for lap in range(-2, laps):
        for contender, layer in layers.items():
            began = time.perf_counter()
            (gradient,) = torch.autograd.grad(layer(costs), costs, weights)
            if lap >= 0:
                seconds[contender].append(time.perf_counter() - began)
                gradients[contender].append(gradient)
    noise = {name: float(torch.stack(each).var(0).mean()) for name, each in gradients.items()}
    return seconds, noise


def run(names: list[str], options: Options) -> Iterator[Result]:
    if "lossfleet" not in options.contenders:
        return
    samples = SAMPLES_A_WORKER * options.workers
    for name in names:
        # PyEPO forks its pool, so it goes first: the fleet has threads.
        layers = {}
        if importlib.util.find_spec("pyepo"):
            layers["pyepo"] = pyepo_layer(name, options.workers)
        with lossfleet.Fleet(options.workers) as fleet:
            layers["lossfleet"] = lossfleet_layer(fleet, name)
            seconds, noise = race(layers, samples, max(2, options.laps(300)))
        speed = variance = None
        if "pyepo" in layers:
            speed = statistics.median(seconds["pyepo"]) / statistics.median(seconds["lossfleet"])
            variance = noise["lossfleet"] / noise["pyepo"]
        # The variance of so many steps is itself known only to a few percent.
        figures = [
            Figure("speed over PyEPO's pool", speed, "x", at_least=LEVEL),
            Figure("the gradient's variance over PyEPO's", variance, "x", at_most=1.05),
        ]
        description = f"{DESCRIPTIONS[name]}; {SAMPLES_A_WORKER} samples a worker, {DRAWS} draws"
        timings = {contender: summarise(each) for contender, each in seconds.items()}
        yield Result(name, description, figures, timings)
