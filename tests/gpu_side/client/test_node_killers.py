"""A sample that takes its whole node down, as one that runs out of memory does in Kubernetes."""

import time

import psutil
import pytest
import torch

import lossfleet

pytestmark = pytest.mark.slow


def fatal_at_5(x, index, weight):
    if index == 5:
        time.sleep(0.1)
        node = psutil.Process().parent().parent()
        assert "lossfleet.loss_workers.node.local" in " ".join(node.cmdline())
        node.kill()
        time.sleep(60)
    return (x * weight).sin().sum()


def test_the_sample_is_skipped_after_three_nodes_and_the_others_count_once():
    x, weight = torch.randn(8, 3, requires_grad=True), torch.randn(3, requires_grad=True)
    words = "sample 5 seems to kill its whole node.*preempted"
    with lossfleet.Fleet(2) as fleet, pytest.warns(UserWarning, match=words):
        loss = fleet.loss(fatal_at_5, on_error="skip")(x, range(8), weight=weight)
    expected = (x[torch.arange(8) != 5] * weight).sin().sum(1).mean()
    found = [(each, torch.autograd.grad(each, [x, weight])) for each in (loss, expected)]
    torch.testing.assert_close(*found)
