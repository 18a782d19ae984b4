"""A custom autograd Function on every (batch, channel) slice, in the middle of a network.

Synthetic task: half of the noisy traces hide a short chirp at a random time. The convolution in
front of the layer has to learn the chirp's shape, and only the layer's gradient can teach it.
"""

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

import lossfleet

LENGTH = 128
CHANNELS = 4
CHIRP = 2 * torch.sin(torch.linspace(0, 4, 16) ** 2)
DECAY = 0.98


class PeakHold(torch.autograd.Function):
    """y[t] = max(x[t], DECAY * y[t - 1]), for one 1-D slice, in NumPy."""

    @staticmethod
    def forward(ctx, x):
        y = x.detach().numpy().copy()
        ctx.held = np.zeros(len(y), dtype=bool)
        for t in range(1, len(y)):
            if DECAY * y[t - 1] > y[t]:
                y[t], ctx.held[t] = DECAY * y[t - 1], True
        return torch.from_numpy(y)

    @staticmethod
    def backward(ctx, grad_output):
        grad = grad_output.numpy().copy()
        for t in np.flatnonzero(ctx.held)[::-1]:
            grad[t - 1] += DECAY * grad[t]
            grad[t] = 0
        return torch.from_numpy(grad)


class Detector(nn.Module):
    def __init__(self, peak_hold):
        super().__init__()
        self.filters = nn.Conv1d(1, CHANNELS, len(CHIRP), bias=False)
        self.peak_hold = peak_hold
        self.head = nn.Sequential(nn.BatchNorm1d(CHANNELS), nn.Linear(CHANNELS, 2))

    def forward(self, traces):
        envelopes = self.peak_hold(self.filters(traces))  # (batch, channel, time)
        return self.head(envelopes.mean(-1))


def make_traces(count):
    traces, labels = torch.randn(count, 1, LENGTH), torch.randint(2, (count,))
    starts = torch.randint(LENGTH // 2, (count,))
    for trace, label, start in zip(traces, labels, starts, strict=True):
        trace[0, start : start + len(CHIRP)] += label * CHIRP
    return traces, labels


@torch.no_grad()
def accuracy(model, traces, labels):
    return (model.eval()(traces).argmax(1) == labels).float().mean().item()


def main(fleet, steps=60):
    """Train, and return the held-out accuracy before and after."""
    torch.manual_seed(0)
    model = Detector(fleet.layer(PeakHold.apply, batch_dims=2))
    held_out = make_traces(200)
    before = accuracy(model, *held_out)

    optimizer = torch.optim.Adam(model.train().parameters(), lr=0.05)
    for _ in range(steps):
        traces, labels = make_traces(16)
        optimizer.zero_grad()
        F.cross_entropy(model(traces), labels).backward()
        optimizer.step()

    after = accuracy(model, *held_out)
    print(f"Held-out accuracy: {before:.0%} before training, {after:.0%} after")
    return before, after


if __name__ == "__main__":
    with lossfleet.Fleet() as fleet:
        main(fleet)
