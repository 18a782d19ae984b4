"""Set prediction: each image's predictions are matched with its targets, and then scored.

This is how DETR (Carion et al., 2020) trains. The loss's terms come back for the log with has_aux.
These matchings are tiny, to keep the run short; a fleet pays off once they outlast a round trip.

Synthetic task: a 12 x 12 image shows one to three spots. The model fills six slots, each with a
position and a logit that says whether the slot holds a spot.
"""

import numpy as np
import torch
import torch.nn.functional as F
from scipy import special
from scipy.optimize import linear_sum_assignment
from torch import nn

import lossfleet

SIZE = 12
SLOTS = 6


def match(slots, spots):
    """Return, for one image, the slot that the Hungarian method gives to each spot."""
    distances = np.abs(spots[:, None] - slots[None, :, :2]).sum(-1)
    return linear_sum_assignment(distances - 0.1 * special.expit(slots[:, 2]))[1]


def set_loss(slots, spots):
    """Pull each matched slot to its spot, and teach every slot whether it was matched."""
    chosen = torch.from_numpy(match(slots.detach().numpy(), spots.numpy()))
    matched = torch.zeros(SLOTS).index_fill(0, chosen, 1)
    position = F.l1_loss(slots[chosen, :2], spots, reduction="sum")
    presence = F.binary_cross_entropy_with_logits(slots[:, 2], matched, reduction="sum")
    return position + 0.1 * presence, {"position": position, "presence": presence}


def make_model():
    hidden = [nn.Linear(SIZE * SIZE, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU()]
    return nn.Sequential(*hidden, nn.Linear(128, SLOTS * 3), nn.Unflatten(1, (SLOTS, 3)))


def make_images(count):
    """Return flat images, and for each a tensor of its spots' positions in [-1, 1]."""
    pixels = torch.cartesian_prod(*[torch.linspace(-1, 1, SIZE)] * 2)
    spots = [2 * torch.rand(n, 2) - 1 for n in torch.randint(1, 4, (count,)).tolist()]
    images = [torch.exp(-20 * torch.cdist(points, pixels) ** 2).sum(0) for points in spots]
    return torch.stack(images), spots


def misses(slots, spots):
    """Return the distance from each spot to the nearest slot that claims one."""
    surest = slots[slots[:, 2].topk(len(spots)).indices, :2]
    return torch.cdist(spots, surest).amin(1)


def miss_distance(fleet, model, images, spots):
    """Return the mean miss in pixels. It needs no gradient, so it is a task."""
    return torch.cat(fleet.map(misses, model(images), spots)).mean().item() * (SIZE - 1) / 2


def main(fleet, steps=300):
    """Train, and return the held-out miss distance before and after."""
    torch.manual_seed(0)
    model, held_out = make_model(), make_images(200)
    criterion = fleet.loss(set_loss, has_aux=True)
    before = miss_distance(fleet, model, *held_out)

    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    for step in range(steps):
        images, spots = make_images(32)
        loss, terms = criterion(model(images), spots)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        scheduler.step()
        if step % 100 == 0:
            print(f"Step {step}:", *(f"{name} {each.mean():.2f}" for name, each in terms.items()))

    after = miss_distance(fleet, model, *held_out)
    print(f"Held-out spots are missed by {before:.1f} pixels before training, {after:.1f} after")
    return before, after


if __name__ == "__main__":
    # The trainer's idle OpenMP threads would spin on the cores that the workers need.
    torch.set_num_threads(1)
    with lossfleet.Fleet() as fleet:
        main(fleet)
