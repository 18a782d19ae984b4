"""A CPU-only layer that takes one batch at a time: run four batches at once, then take one step.

The layer smooths features over the graph of similar images in a batch, with SciPy's sparse solver.
It ties the images of a batch together, so here one sample of the fleet is one whole batch.

Data: handwritten digits by E. Alpaydin and C. Kaynak (1998), from the UCI Machine Learning
Repository, as scikit-learn ships them.
"""

import numpy as np
import torch
import torch.nn.functional as F
from scipy import sparse
from scipy.sparse.csgraph import laplacian
from scipy.sparse.linalg import splu
from scipy.spatial import KDTree
from sklearn.datasets import load_digits
from torch import nn

import lossfleet


class GraphSmoothing(torch.autograd.Function):
    """Solves (I + L) y = features, where L links each image with its three nearest neighbours."""

    @staticmethod
    def forward(ctx, features, images):
        count, points = len(images), images.numpy()
        nearest = KDTree(points).query(points, k=4)[1][:, 1:]
        rows = np.arange(count).repeat(3)
        links = sparse.csc_array((np.full(len(rows), 0.1), (rows, nearest.ravel())), (count, count))
        ctx.system = splu((sparse.eye_array(count) + laplacian(links + links.T)).tocsc())
        return features.new_tensor(ctx.system.solve(features.detach().numpy()))

    @staticmethod
    def backward(ctx, grad_output):
        # The matrix is symmetric, so backward is the same solve.
        return grad_output.new_tensor(ctx.system.solve(grad_output.numpy())), None


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(64, 32), nn.ReLU())
        self.head = nn.Linear(32, 10)

    def forward(self, images):
        return self.head(GraphSmoothing.apply(self.encoder(images), images))


def batch_loss(batch, model):
    images, labels = batch
    return F.cross_entropy(model(images), labels)


def load_images():
    images, labels = load_digits(return_X_y=True)
    return torch.tensor(images / 16, dtype=torch.float32), torch.tensor(labels)


def draw_batches(images, labels):
    """Return the four batches of one step."""
    return [(images[rows], labels[rows]) for rows in torch.randperm(len(images))[:512].chunk(4)]


def train(model, criterion, groups):
    optimizer = torch.optim.Adam(model.parameters(), lr=0.03)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, step_size=15, gamma=0.7)
    for batches in groups:
        optimizer.zero_grad()
        criterion(batches, model=model).backward()
        optimizer.step()
        scheduler.step()


@torch.no_grad()
def accuracy(model, images, labels):
    return (model(images).argmax(1) == labels).float().mean().item()


def main(fleet, steps=50):
    """Train, and return the held-out accuracy before and after."""
    torch.manual_seed(0)
    images, labels = load_images()
    seen, held_out = (images[:1400], labels[:1400]), (images[1400:], labels[1400:])
    model = Classifier()

    before = accuracy(model, *held_out)
    train(model, fleet.loss(batch_loss), [draw_batches(*seen) for _ in range(steps)])
    after = accuracy(model, *held_out)
    print(f"Held-out accuracy: {before:.0%} before training, {after:.0%} after")
    return before, after


if __name__ == "__main__":
    with lossfleet.Fleet() as fleet:
        main(fleet)
