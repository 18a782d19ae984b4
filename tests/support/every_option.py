"""The model in saved/release_0_2.pt, and the functions that the file names. They must stay."""

import torch
from torch import nn

import lossfleet


def wave(x):
    return x.cumsum(0).sin(), {"peak": x.detach().max()}


def product(x, y):
    return x * y


def product_vjp(grad_output, output, x, y):
    return grad_output * y, grad_output * x


def root(x):
    return x.sqrt().sum(), x.numel()


def energy(x):
    return x.square().sum()


def distance(x, y):
    """With its gradient by `y`."""
    return ((x - y) ** 2).sum(), 2 * (y - x)


def cubes(x):
    return float((x**3).sum())


def inverse(x):
    return type(x).__name__, 1 / x.item()


def model_of(fleet):
    """Between them, its calls change every option of release 0.2 from its default."""
    spsa, differences = lossfleet.SPSA(eps=0.5, draws=3), lossfleet.FiniteDifferences(eps=0.25)
    model = nn.ModuleDict(
        {
            "wave": fleet.layer(wave, batch_dims=2, vectorize=True, has_aux=True, timeout=60),
            "product": fleet.layer(
                product, grad=product_vjp, argnums=(0, 1), numpy=True, stack=False
            ),
            "log": fleet.layer(torch.log, check_finite=True),
            "root": fleet.loss(
                root, reduction="none", on_error="skip", check_finite=True, has_aux=True
            ),
            "energy": fleet.loss(energy, vectorize=True, timeout=60),
            "distance": fleet.loss(
                distance, reduction="sum", grad="returned", argnums=1, numpy=True
            ),
            "spsa": fleet.loss(cubes, reduction="sum", grad=spsa, numpy=True),
            "differences": fleet.loss(cubes, reduction="sum", grad=differences),
        }
    )
    model.inverse = fleet.task(inverse, numpy=True, timeout=60, on_error="skip")
    return model
