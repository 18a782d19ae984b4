"""lossfleet.check takes every kind of batch, and still names the sample with a wrong gradient."""

import collections
import dataclasses
import threading

import pytest
import torch
from plain import leaf
from torch import nn

from lossfleet import SampleError, check

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@dataclasses.dataclass
class Fields:
    x: torch.Tensor
    mask: None = None


class Noisy(torch.utils.data.Dataset):
    """It cannot travel, and gives other samples each time."""

    def __init__(self, x):
        self.x, self.lock = x, threading.Lock()

    def __len__(self):
        return len(self.x)

    def __getitem__(self, at):
        return self.x[at], torch.rand(())


def tensordict(x):
    return pytest.importorskip("tensordict").TensorDict({"x": x}, batch_size=x.shape[:2])


def graphs(x):
    data = pytest.importorskip("torch_geometric.data")
    return data.Batch.from_data_list([data.Data(x=each) for each in x])


def series(x):
    return pytest.importorskip("pandas").Series([[each] for each in x], index=[7, 5, 3])


def jagged(x):
    return torch.nested.as_nested_tensor([x[0], x[1, :1], x[2]], layout=torch.jagged)


def slow(*case):
    return pytest.param(*case, marks=pytest.mark.slow)


# How to make the batch of a tensor, and how to find that in one sample.
@pytest.mark.parametrize(
    ("make", "read"),
    [
        (collections.deque, lambda sample: sample),
        (Fields, lambda sample: sample.x),
        (lambda x: {"x": x, "mask": None}, lambda sample: sample["x"]),
        (torch.utils.data.TensorDataset, lambda sample: sample[0]),
        (Noisy, lambda sample: sample[0] * sample[1]),
        (lambda x: nn.ModuleList(nn.Linear(2, 2).double() for _ in x), lambda each: each.weight),
        slow(jagged, lambda sample: sample),
        slow(series, lambda sample: sample[0]),
        slow(tensordict, lambda sample: sample["x"]),
        slow(graphs, lambda sample: sample.x),
    ],
)
def test_right_backward_passes_and_a_wrong_one_is_traced(local, make, read):
    class Square(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, factor):
            ctx.slope = factor * x
            return x**2

        @staticmethod
        def backward(ctx, gradient):
            return gradient * ctx.slope, None

    criterion = local.loss(lambda sample, factor: Square.apply(read(sample), factor).sum())
    batch = make(leaf(3, 4, 2))
    report = check(criterion, batch, [2, 2, 2])
    assert (report.samples, report.changed) == (3, ()) and report.gradient_error < 1e-4
    with pytest.raises(SampleError, match="sample 1's gradient is wrong"):
        check(criterion, batch, [2, 3, 2])
