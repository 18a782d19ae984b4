"""Every sample starts from the same shared tensors, however many or large they are."""

import copy

import pytest
import torch
from plain import assert_same, leaf, loop
from torch import nn
from torch.testing import assert_close

import lossfleet

HEADS, LATE = 80, 70
pytestmark = pytest.mark.filterwarnings("ignore:fn (changed shared buffers|wrote into a value)")


@pytest.fixture(scope="module")
def portable():
    """One worker, so long groups; with no page map, and no compiler imported by another test."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LOSSFLEET_PORTABLE", "1")
        with lossfleet.Fleet(1) as fleet:
            fleet.map(abs, [0])
            yield fleet


@pytest.mark.parametrize("megabytes", [0.001, 2, 20])
@pytest.mark.parametrize("kind", ["loss", "layer"])
def test_a_write_into_a_constant_is_undone_without_a_page_map(portable, megabytes, kind):
    def fn(x, table):
        table.numpy()[-3:] += x.detach().numpy()
        return (x * table[-3:]).sum()

    x, table = leaf(6, 3), portable.share(torch.zeros(int(megabytes * 2**17)).double())
    with pytest.warns(UserWarning, match="fn wrote into a value from fleet.share"):
        ours = getattr(portable, kind)(fn)(x, table=table)
    assert_same(ours.mean(), (x * x.detach()).sum(1).mean(), [x])


class Head(nn.Linear):
    def __init__(self):
        super().__init__(3, 1, dtype=torch.float64)
        self.register_buffer("scale", torch.ones(1).double())

    def forward(self, x):
        return (super().forward(x) * self.scale).sum()


def watched_tensors():
    from lossfleet.loss_workers.evaluate.gradients.observer import OBSERVER

    return sum(len(each.tensors) for each in OBSERVER.sample.chunk.loaded.watch.in_reach)


def test_a_sample_that_uses_one_of_many_modules_has_only_that_one_looked_at(portable):
    def fn(x, at, heads):
        return heads[at](x), watched_tensors()

    heads, x = nn.ModuleList(Head() for _ in range(HEADS)), leaf(HEADS, 3)
    criterion = portable.loss(fn, has_aux=True)
    for _ in range(3):
        ours, watched = criterion(x, range(HEADS), heads=heads)
    assert watched.median() == 3
    assert_same(ours, loop(lambda head, x: head(x), heads, x).mean(), [x, *heads.parameters()])


def run_with(fleet, action, **shared):
    """One late sample of a long group does that to the head that the next one uses."""

    def fn(x, at, acts, heads, **shared):
        extra = action(heads[at + 1], **shared) if acts and at == LATE else None
        return heads[at](x) + (extra if torch.is_tensor(extra) else 0)

    heads, x = shared["heads"], leaf(HEADS, 3)
    criterion = fleet.loss(fn)
    for acts in (False, False, True):
        ours = criterion(x, range(HEADS), acts=acts, **shared)
    return ours, loop(lambda head, x: head(x), heads, x).mean()


HARMLESS = {
    "rebinds a buffer": lambda head: setattr(head, "scale", head.scale + 1),
    "swaps a buffer's memory": lambda head: setattr(head.scale, "data", head.scale + 1),
    "writes a buffer": lambda head: head.scale.add_(1).tolist(),
    "freezes": lambda head: head.requires_grad_(False),
    "copies": lambda head: copy.deepcopy(head).state_dict(),
    "calls backward": lambda head: head.weight.sum().backward() or head.weight.grad.tolist(),
}


@pytest.mark.parametrize("name", HARMLESS)
def test_what_a_sample_does_to_another_module_is_undone(portable, name):
    heads = nn.ModuleList(Head() for _ in range(HEADS))
    ours, plain = run_with(portable, HARMLESS[name], heads=heads)
    assert_same(ours, plain, list(heads.parameters()))


@pytest.mark.parametrize("through", ["module", "list"])
def test_a_change_in_an_unused_modules_parameter_names_its_sample(portable, through):
    def swap(head, held):
        weight = held[0] if held else head.weight
        weight.data = weight.data + 1

    heads = nn.ModuleList(Head() for _ in range(HEADS))
    held = [heads[3].weight] if through == "list" else []
    with pytest.raises(lossfleet.SampleError, match=f"sample {LATE} .*changed a shared parameter"):
        run_with(portable, swap, heads=heads, held=held)


def test_tensors_reached_past_their_modules_get_their_gradients(portable):
    def fn(x, at, heads, held):
        if "kernel" not in cache:
            cache["kernel"], cache["bias"] = heads[5].weight.exp(), heads[6].bias
        return heads[at](x) * (cache["kernel"].sum() + cache["bias"].sum() + held.sum())

    heads, x, cache = nn.ModuleList(Head() for _ in range(HEADS)), leaf(HEADS, 3), {}
    shared, criterion = {"heads": heads, "held": heads[7].bias}, portable.loss(fn)
    for _ in range(3):
        ours = criterion(x, range(HEADS), **shared)
    plain = loop(fn, x, range(HEADS), **shared).mean()
    assert_close(*(torch.autograd.grad(each, list(heads.parameters())) for each in (ours, plain)))
