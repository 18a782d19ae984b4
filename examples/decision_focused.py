"""Decision-focused learning: train a cost model through a HiGHS solver, on the routes it chooses.

A HiGHS model cannot be pickled, so each worker builds its own, once, through `per_worker`. A
solver's true gradient is zero almost everywhere; the layer uses the black-box gradient of
Vlastelica et al. (2020), which takes a second solve.

Synthetic task: cross a 5 x 5 grid by the cheapest route. The costs of its 40 roads are a hidden,
noisy function of five features of the day, and the model sees only the features.
"""

import highspy
import numpy as np
import torch
from torch import nn

import lossfleet

SIDE = 5
FEATURES = 5
ROADS = [(n, n + 1) for n in range(SIDE**2) if (n + 1) % SIDE]  # eastward
ROADS += [(n, n + SIDE) for n in range(SIDE**2 - SIDE)]  # southward
NUDGE = 16.0  # how far the backward pass moves the costs, per unit of gradient


def build_solver():
    """Return a linear program that sends one unit of flow from the first corner to the last."""
    solver = highspy.Highs()
    solver.setOptionValue("output_flag", False)
    solver.setOptionValue("threads", 1)
    flows = [solver.addVariable(lb=0, ub=1) for _ in ROADS]
    for node in range(SIDE**2 - 1):
        leaving = sum(f for f, (start, _) in zip(flows, ROADS, strict=True) if start == node)
        arriving = sum(f for f, (_, end) in zip(flows, ROADS, strict=True) if end == node)
        solver.addConstr(leaving - arriving == (1 if node == 0 else 0))
    return solver


def cheapest_route(costs, solver):
    """Return 1 for each road on the cheapest route, and 0 for the others."""
    solver.changeColsCost(len(costs), np.arange(len(costs)), costs)
    solver.run()
    if solver.getModelStatus() != highspy.HighsModelStatus.kOptimal:
        raise RuntimeError(f"HiGHS found no route: {solver.getModelStatus()}")
    return np.round(solver.getSolution().col_value).astype(costs.dtype)


def route_vjp(grad_output, route, costs, solver):
    return (cheapest_route(costs + NUDGE * grad_output, solver) - route) / NUDGE


def make_days(count):
    """Return each day's features and its true road costs."""
    features = torch.randn(count, FEATURES)
    costs = torch.exp(0.3 * features @ torch.randn(FEATURES, len(ROADS)))
    return features, costs * (0.9 + 0.2 * torch.rand_like(costs))


def main(fleet, steps=50):
    """Train, and return the held-out regret before and after, as a share of the best cost."""
    torch.manual_seed(0)
    features, costs = make_days(1100)  # the last 100 are held out
    model = nn.Linear(FEATURES, len(ROADS))
    solver = fleet.per_worker(build_solver)
    route = fleet.layer(cheapest_route, grad=route_vjp, numpy=True)

    def cost_paid(believed, actual):
        return (route(believed, solver=solver) * actual).sum(1).mean()

    @torch.no_grad()
    def regret():
        actual = costs[1000:]
        return (cost_paid(model(features[1000:]), actual) / cost_paid(actual, actual)).item() - 1

    before = regret()
    optimizer = torch.optim.Adam(model.parameters(), lr=0.03)
    for days in torch.randint(1000, (steps, 32)):
        optimizer.zero_grad()
        cost_paid(model(features[days]), costs[days]).backward()
        optimizer.step()

    after = regret()
    print(f"Held-out routes cost {before:.0%} over the best before training, {after:.0%} after")
    return before, after


if __name__ == "__main__":
    with lossfleet.Fleet() as fleet:
        main(fleet)
