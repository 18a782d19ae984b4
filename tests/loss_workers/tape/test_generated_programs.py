"""Seeded random programs, with views, writes, branches and wide operations, against plain torch."""

import random

import pytest
import torch
from taping import assert_same, leaves, record, replay, with_gradients

from lossfleet.loss_workers.tape import Obstacle, Replayer, Tape

# Each keeps the shape (n, n). The variables p, q and r may be the same tensor, or views of one.
STATEMENTS = [
    "{p} = ({q} * {r}).tanh()",
    "{p} = {q} - 0.5 * {r}",
    "{p} = ({q} @ {r} / n).sin()",
    "{p} = ({q} @ weight.T / n + weight[0]).tanh()",
    "{p} = {q} + torch.outer({r}[0], {q}[1]).cos()",
    "{p} = {q} / n + {r} @ {q} / n",
    "{p} = ({q} + 0).T + ({r} @ weight.tanh()).T",
    "{p} = -(({q} * {q} + 1).log() ** 2 + 1).sqrt() / {r}.sigmoid().exp()",
    "{p} = {q}.T",
    "{p} = {q}",
    "{p} = {q}.clone()",
    "{p} = {q}.flip(0).roll(1, 1)",
    "{p} = {q}.softmax(1) + {r}.logsumexp(0)",
    "{p} = torch.where({q} > 0.1, {q}, {r}.detach())",
    "{p} = {q}.sort(dim=1, stable=True).values",
    "{p} = torch.fft.ifft(torch.fft.fft({q}) * 0.5j).imag",
    "{p} = {q} * torch.rand(n, n, dtype=torch.float64)",
    "{p} = {q} + {r}[label]",
    "{p} = {q} + {r}[labels].sum(0)",
    "{p} = {q} + {r}[0, label] * {r}.max()",
    "{p} = {q} + sum({r}[t, t] for t in range(3))",
    "{p} = torch.stack([{q}[0], *{r}[1:]])",
    "{p} = torch.cat([{q}[:, 1:], {r}[:, :1]], 1)",
    "{p} = {q} if {r}[0, 0] > -1 else -{q}",
    "{p} = {q} + ({r} > 0.1).int().sum(0) / n",
    "{p} = {q}.view(torch.int64).view(torch.float64).clone() + {r}",
    "{p} = torch.zeros_like({q}); {p}[1] = 2.0",
    "{p}[0, 1] = {q}[2, 2] + 1",
    "{p}[1] = {q}[:, 2] + 0",
    "{p}[:, label] = {q}[0] + 0",
    "{p}[label, 1:] += {q}[0, 1:] + 0",
    "{p}[1:] += 1",
    "{p} += {q} + 0",
    "{p}.diagonal().zero_()",
    "{p}[{q} > 0.5] = 0.25",
    "{p}.view(torch.int64)[0] = 0",
]


def generate(seed, size):
    """A program that plain torch accepts: autograd forbids some writes."""
    choices = random.Random(seed)
    lines = []
    while len(lines) < 10:
        names = {slot: choices.choice("abc") for slot in "pqr"}
        candidate = [*lines, choices.choice(STATEMENTS).format(**names)]
        try:
            weight, inputs = draw(size)
            with_gradients(build(candidate, weight), leaves(inputs), [weight])
            lines = candidate
        except RuntimeError:
            continue
    return lines


def build(lines, weight):
    body = "\n    ".join(["n = len(a); c = a + b", *lines, "return a, b[0], c.sum()"])
    namespace = {"torch": torch, "weight": weight}
    exec(f"def program(a, b, label, labels):\n    {body}", namespace)
    return namespace["program"]


def draw(size):
    weight, a, b = torch.randn(3, size, size, dtype=torch.float64).unbind()
    return weight.clone().requires_grad_(), [a, b, torch.randint(3, ()), torch.randint(3, (2,))]


# With 3 all is scalars, with 70 most is wide, and 17 crosses between the two.
@pytest.mark.parametrize(("size", "count"), [(3, 40), (17, 30), (70, 15)])
def test_generated_programs_replay_as_they_run(size, count, tmp_path):
    replays = 0
    for seed in range(count):
        lines = generate(seed * 100 + size, size)
        weight, inputs = draw(size)
        tape = record(build(lines, weight), *inputs, shared=[weight])
        assert not isinstance(tape, Obstacle), (str(tape), lines)
        tape.save(tmp_path / str(seed))
        replayer = Replayer(Tape.load(tmp_path / str(seed)))
        for attempt in range(3):
            weight, inputs = draw(size)
            torch.manual_seed(attempt)
            arrays = replay(replayer, *inputs, weight)
            if isinstance(arrays, Obstacle):
                assert "another branch" in arrays.cause and " if " in "".join(lines)
                continue
            torch.manual_seed(attempt)
            expected = with_gradients(build(lines, weight), leaves(inputs), [weight])
            assert_same(arrays, expected, "\n".join(lines))
            replays += 1
    assert replays > 2 * count
