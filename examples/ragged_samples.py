"""Samples of different shapes, a model with several outputs, and errors summed over the samples.

Synthetic task: learn a pair potential from the energies and forces of clusters of 3 to 12 atoms,
labelled by a Morse potential. The model runs on the workers, and its gradients are summed there.
"""

import torch
from torch import nn

import lossfleet


def morse(distances):
    return (1 - torch.exp(1.2 - distances)) ** 2 - 1


def make_potential():
    return nn.Sequential(nn.Linear(1, 32), nn.Tanh(), nn.Linear(32, 1))


@torch.enable_grad()  # Forces are a gradient, so they need autograd during evaluation too.
def energy_and_forces(positions, potential):
    positions = positions.detach().requires_grad_()
    i, j = torch.triu_indices(len(positions), len(positions), offset=1)
    energy = potential((positions[i] - positions[j]).norm(dim=1, keepdim=True)).sum()
    (slope,) = torch.autograd.grad(energy, positions, create_graph=True)
    return energy, -slope


def cluster_error(cluster, model):
    """The loss of one sample: squared errors of the energy and the forces, per atom."""
    energy, forces = energy_and_forces(cluster["positions"], model)
    energy_error = ((energy - cluster["energy"]) / len(forces)) ** 2
    return energy_error + (forces - cluster["forces"]).square().sum(1).mean()


def make_clusters(count):
    sites = torch.cartesian_prod(*[torch.arange(3.0)] * 3)
    clusters = []
    for atoms in torch.randint(3, 13, (count,)).tolist():
        positions = sites[torch.randperm(len(sites))[:atoms]] + 0.1 * torch.randn(atoms, 3)
        energy, forces = (label.detach() for label in energy_and_forces(positions, morse))
        clusters.append({"positions": positions, "energy": energy, "forces": forces})
    return clusters


def train(model, criterion, batches):
    optimizer = torch.optim.Adam(model.parameters(), lr=0.05)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, len(batches))
    for clusters in batches:
        optimizer.zero_grad()
        criterion(clusters, model=model).backward()
        optimizer.step()
        scheduler.step()


def main(fleet, steps=100):
    """Train, and return the held-out error before and after."""
    torch.manual_seed(0)
    model, held_out = make_potential(), make_clusters(50)
    criterion = fleet.loss(cluster_error, reduction="sum")

    with torch.no_grad():
        before = criterion(held_out, model=model).item()
    train(model, criterion, [make_clusters(8) for _ in range(steps)])
    with torch.no_grad():
        after = criterion(held_out, model=model).item()
    print(f"Summed error of 50 held-out clusters: {before:.2f} before training, {after:.2f} after")
    return before, after


if __name__ == "__main__":
    with lossfleet.Fleet() as fleet:
        main(fleet)
