"""A model that takes one sample at a time, trained with Adam and a scheduler on all the cores.

Synthetic task: predict the value of a nested expression such as ("max", 3, ("min", 7, 5)). The
network follows the shape of each tree, so there is no batch to vectorise over.
"""

import random

import torch
from torch import nn

import lossfleet

OPERATIONS = {"min": min, "max": max, "mean": lambda a, b: (a + b) / 2}


class TreeNetwork(nn.Module):
    def __init__(self, width=16):
        super().__init__()
        self.digits = nn.Parameter(0.1 * torch.randn(10, width))
        self.operations = nn.ModuleDict({name: nn.Linear(2 * width, width) for name in OPERATIONS})
        self.head = nn.Linear(width, 1)

    def encode(self, tree):
        if isinstance(tree, int):
            return self.digits[tree]
        name, left, right = tree
        return self.operations[name](torch.cat([self.encode(left), self.encode(right)])).tanh()

    def forward(self, tree):
        return 4.5 + 4.5 * self.head(self.encode(tree))[0]


def squared_error(tree, value, model):
    return (model(tree) - value) ** 2


def random_expression(rng, depth):
    """Return a tree and its value."""
    if depth == 0:
        digit = rng.randrange(10)
        return digit, digit
    name = rng.choice(list(OPERATIONS))
    (left, a), (right, b) = (random_expression(rng, rng.randrange(depth)) for _ in range(2))
    return (name, left, right), OPERATIONS[name](a, b)


def make_batch(rng, count):
    """Return a list of trees and a list of their values."""
    trees, values = zip(*(random_expression(rng, depth=3) for _ in range(count)), strict=True)
    return list(trees), list(values)


def train(model, criterion, batches):
    optimizer = torch.optim.Adam(model.parameters())
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.02, total_steps=len(batches))
    for trees, values in batches:
        optimizer.zero_grad()
        criterion(trees, values, model=model).backward()
        optimizer.step()
        scheduler.step()


def main(fleet, steps=150):
    """Train, and return the held-out mean squared error before and after."""
    torch.manual_seed(0)
    rng = random.Random(0)
    model, held_out = TreeNetwork(), make_batch(rng, 200)
    criterion = fleet.loss(squared_error)

    with torch.no_grad():
        before = criterion(*held_out, model=model).item()
    train(model, criterion, [make_batch(rng, 16) for _ in range(steps)])
    with torch.no_grad():
        after = criterion(*held_out, model=model).item()
    print(f"Held-out mean squared error: {before:.2f} before training, {after:.2f} after")
    return before, after


if __name__ == "__main__":
    with lossfleet.Fleet() as fleet:
        main(fleet)
