"""Train through a shortest-path solver with `Perturbed`: no gradient is written by hand.

The solver's route jumps as its costs move, so its true gradient is zero. `Perturbed` solves a few
noisy copies of each problem, and their mean route does have a gradient.

Synthetic task: cross a 5 x 5 grid eastward and southward by the cheapest route. The costs of its 40
roads are a hidden, steep function of five features of the day. A linear model cannot fit them, but
can still choose good routes, if it is trained to. The baseline works in two stages: it fits the
same model to the costs by least squares, and then solves.
"""

import numpy as np
import torch
from torch import nn

import lossfleet

SIDE = 5
FEATURES = 5
# Sorted by their start, so every road into a corner comes before those that leave it.
ROADS = [(n, n + 1) for n in range(SIDE**2) if (n + 1) % SIDE]
ROADS = sorted(ROADS + [(n, n + SIDE) for n in range(SIDE**2 - SIDE)])
TRAINING_DAYS, HELD_OUT_DAYS = 1000, 500


def shortest_route(costs):
    """Return True for each road on the cheapest route from the first corner to the last."""
    distance, last_road = {0: 0.0}, {}
    for road, ((start, end), cost) in enumerate(zip(ROADS, costs.tolist(), strict=True)):
        if end not in distance or distance[start] + cost < distance[end]:
            distance[end], last_road[end] = distance[start] + cost, road
    route, corner = np.zeros(len(ROADS), bool), SIDE**2 - 1
    while corner:
        route[last_road[corner]] = True
        corner = ROADS[last_road[corner]][0]
    return route


def make_days(count):
    """Return each day's features and its true road costs."""
    features = torch.randn(count, FEATURES)
    costs = torch.exp(0.5 * features @ torch.randn(FEATURES, len(ROADS)))
    return features, costs * (0.8 + 0.4 * torch.rand_like(costs))


def regret(fleet, believed, actual):
    """Return how much more the routes for the believed costs cost than the best, as a share."""
    solve, actual = fleet.task(shortest_route, numpy=True), actual.numpy()
    paid, least = (actual[np.stack(solve(costs))].sum() for costs in (believed, actual))
    return float(paid / least - 1)


def fit_in_two_stages(features, costs):
    model = nn.Linear(FEATURES, len(ROADS)).requires_grad_(False)
    solution = torch.linalg.lstsq(nn.functional.pad(features, (0, 1), value=1), costs).solution
    model.weight[:], model.bias[:] = solution[:-1].T, solution[-1]
    return model


def train_end_to_end(fleet, features, costs, steps):
    model = nn.Linear(FEATURES, len(ROADS))
    route = fleet.layer(shortest_route, numpy=True, grad=lossfleet.Perturbed(1.0, draws=8))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.05)
    for days in torch.randint(len(features), (steps, 32)):
        optimizer.zero_grad()
        paid = (route(model(features[days])) * costs[days]).sum(1)
        # The logarithm keeps the few very costly days from deciding each step.
        paid.log().mean().backward()
        optimizer.step()
    return model


def main(fleet, steps=100):
    """Return the held-out regret in two stages, and end to end."""
    torch.manual_seed(0)
    sizes = [TRAINING_DAYS, HELD_OUT_DAYS]
    features, costs = (each.split(sizes) for each in make_days(sum(sizes)))
    models = [
        fit_in_two_stages(features[0], costs[0]),
        train_end_to_end(fleet, features[0], costs[0], steps),
    ]
    with torch.no_grad():
        two_stage, end_to_end = (regret(fleet, model(features[1]), costs[1]) for model in models)
    print(f"Held-out regret: {two_stage:.1%} in two stages, {end_to_end:.1%} end to end")
    return two_stage, end_to_end


if __name__ == "__main__":
    with lossfleet.Fleet() as fleet:
        main(fleet)
