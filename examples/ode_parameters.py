"""Recover the parameters of an ODE through SciPy's solver, which has no gradient.

The fleet estimates the gradient from values alone, and spreads the evaluations over all workers
although the batch has one sample. `FiniteDifferences` takes more of them for every parameter;
`SPSA` takes a fixed number, and gives a noisier gradient.

Synthetic task: find the four rates of a Lotka-Volterra predator-prey system from three short runs.
"""

import numpy as np
import torch
from scipy.integrate import odeint

import lossfleet

TRUE_RATES = (1.5, 1.0, 3.0, 0.8)
FIRST_GUESS = (1.0, 1.5, 2.0, 1.2)
STARTS = ((8.0, 1.0), (1.0, 4.0), (1.0, 0.5))  # prey, predators
TIMES = np.linspace(0, 0.5, 11)


def lotka_volterra(state, _time, birth, predation, death, growth):
    prey, predators = state
    return prey * (birth - predation * predators), predators * (growth * prey - death)


def simulate(rates):
    # A difference of two runs magnifies the solver's error, so the tolerances are tight.
    options = {"args": tuple(rates), "rtol": 1e-9, "atol": 1e-9}
    return np.stack([odeint(lotka_volterra, start, TIMES, **options) for start in STARTS], axis=-1)


def misfit(log_rates, observed):
    """The loss of one sample. Logarithms keep the rates positive."""
    return np.mean(np.log(simulate(np.exp(log_rates)) / observed) ** 2)


def fit(fleet, estimator, steps):
    criterion = fleet.loss(misfit, grad=estimator, numpy=True)
    observed = simulate(TRUE_RATES)[None]
    log_rates = torch.tensor([FIRST_GUESS], dtype=torch.float64).log().requires_grad_()
    # Short memories: the first gradients are far larger than the last, and would stall Adam.
    optimizer = torch.optim.Adam([log_rates], lr=0.05, betas=(0.7, 0.8))
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    for _ in range(steps):
        optimizer.zero_grad()
        criterion(log_rates, observed).backward()
        optimizer.step()
        scheduler.step()
    return log_rates.detach().exp()[0].tolist()


def main(fleet, steps=100):
    """Return the rates that each estimator finds."""
    torch.manual_seed(0)
    found = {
        "FiniteDifferences": fit(fleet, lossfleet.FiniteDifferences(), steps),
        "SPSA": fit(fleet, lossfleet.SPSA(), steps),
    }
    for name, rates in {"first guess": FIRST_GUESS, **found, "true rates": TRUE_RATES}.items():
        print(f"{name:18}", *(f"{rate:6.3f}" for rate in rates))
    return found


if __name__ == "__main__":
    with lossfleet.Fleet() as fleet:
        main(fleet)
