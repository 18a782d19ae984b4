"""What runs together gives the plain loop's values and gradients."""

import collections
import functools
import importlib.util
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from groups import assert_matches_loop, gradients, loop, seed, together
from torch import distributions, nn

from lossfleet.loss_workers.evaluate.vectorize import run_together

pytestmark = pytest.mark.filterwarnings("error", "ignore:where received a uint8")
W = torch.linspace(-1, 1, 9).view(3, 3).clone().requires_grad_()


@pytest.fixture
def x():
    return torch.randn(4, 3, 3, requires_grad=True)


@pytest.fixture
def labels():
    return torch.tensor([2, 0, 1, 2])


FACTORIES = {
    "zeros": lambda x: torch.zeros(3, 3),
    "full": lambda x: torch.full((3, 3), 2.0),
    "empty": lambda x: torch.empty(3, 3).fill_(1),
    "tensor": lambda x: torch.tensor([[1.0, 2, 3]] * 3),
    "as_tensor": lambda x: torch.as_tensor([[1.0, 2, 3]] * 3),
    "eye": lambda x: torch.eye(3),
    "arange": lambda x: torch.arange(12.0)[3:].view(3, 3),
    "transposed": lambda x: torch.arange(9.0).view(3, 3).T * 2,
    "like the sample": torch.ones_like,
    "like a shared tensor": lambda x: torch.ones_like(W),
    "new of the sample": lambda x: x.new_zeros(3, 3),
    "new_tensor": lambda x: x.new_tensor([[1.0, 2, 3]] * 3),
    "new of a shared tensor": lambda x: W.new_ones(3, 3),
    "clone of a shared tensor": lambda x: W.clone(),
    "result of a shared tensor": lambda x: W @ W,
    "random": lambda x: torch.rand(3, 3),
    "the sample": lambda x: x * 1,
}


@pytest.mark.parametrize("factory", FACTORIES)
def test_a_table_and_its_views_see_every_write(factory, x, labels):
    def fn(x, label):
        table = FACTORIES[factory](x)
        row, column, flipped = table[0], table[:, 1], table.T
        table[2, 2] = 5
        column += x[1].detach()
        row[1] = x[0, 0]
        table[1][2] *= 3
        table.diagonal().add_(x[2])
        table[label, 0] = x[1, 1]
        table[label] += x[0]
        table.index_put_((torch.tensor([0, 0]), torch.tensor([1, 1])), x[0, :2], accumulate=True)
        return table, row, column, flipped

    assert_matches_loop(fn, x, labels, shared=[W])


def integer_table(x, label):
    counts, best = torch.zeros(3, dtype=torch.long), torch.empty(3, dtype=torch.long)
    for i, row in enumerate(x):
        best[i] = row.argmax()
        counts[best[i]] += 1
    return counts, x.gather(1, best[:, None])


def write_through_a_selection(x, label):
    row = x[label]
    row.mul_(2)
    before = row + x
    del row
    x[label, 1:] -= 1
    return before, x


def out_argument(x, label):
    table = torch.zeros(2, 3)
    torch.add(x[0].detach(), 1, out=table[1])
    return table * x[1]


def agreeing_values(x, label):
    n = (label >= 0).sum() + 1
    assert x.isfinite().all() and x.abs().sum() > 0
    table = torch.zeros(n + 1)
    table[:n] += x[0, :n]
    table[n] = x[1, 1]
    x[n].mul_(2)
    steps = [x[i] * float(n) * n.item() for i in range(n)]
    return table, steps, x.narrow(0, 0, n), int(n), (n * torch.ones(2)).tolist(), len(x[:n])


def write_without_grad(x, label):
    table = W * 2
    with torch.no_grad():
        table[0] = x[0]
    return table * x


def masks(x, label):
    upper = torch.ones(3, 3, dtype=torch.bool).triu()
    table = torch.zeros(3, 3)
    table[x > 0] = 2.0
    table[upper] += x[upper]
    return table, x[x >= x.median()], torch.nonzero(x == x.max())


def mixed_precision(x, label):
    single, double = x[0, 0], x[0, 1].double()
    return [
        single * torch.tensor(2, dtype=torch.double),
        double * x,
        torch.where(x > 0, double, x),
        torch.maximum(x, double),
        x.clamp(min=double),
        label + torch.ones(3, dtype=torch.int8),
        x.half() == single,
    ]


def autocast(x, label):
    with torch.autocast("cpu"):
        return x.detach() @ W[0].detach(), x.detach() @ W.detach()


CASES = [
    integer_table,
    write_through_a_selection,
    out_argument,
    agreeing_values,
    write_without_grad,
    masks,
    mixed_precision,
    autocast,
    lambda x, label: torch.stack([x, x])[label % 2, :, [0, 2]],
    lambda x, label: F.cross_entropy(x[0], label) + x[label, label],
    lambda x, label: torch.tensor([x[0, 0].detach(), 1.0]) * x[0, 1],
    lambda x, label: x * [x.requires_grad, x.detach().requires_grad, x.is_leaf].count(True),
    lambda x, label: x.data * x,
    lambda x, label: W.index_fill(-1, label[None], x[0, 0]),
    lambda x, label: W.clone().index_fill_(-1, label[None], x[0, 0]),
    lambda x, label: F.group_norm(x[None], 1, x[0], x[1]),
    lambda x, label: (x[0, 0].roll(1), x.roll(1), x.select_scatter(x[0] * 2, -1, -1)),
    lambda x, label: F.embedding(torch.stack([label, label * 0]), x, padding_idx=0),
    lambda x, label: F.embedding(label.repeat(2), W, scale_grad_by_freq=True),
    lambda x, label: torch.embedding(W, label.repeat(2), -1, True),
    lambda x, label: F.embedding(label, W, padding_idx=0),
    lambda x, label: torch.histc(x.detach(), 4),
    lambda x, label: (W @ W, torch.ones(2)),
    lambda x, label: F.batch_norm(x, None, None, training=True),
    lambda x, label: F.relu(torch.ones(3, 3).copy_(x), inplace=True),
]


@pytest.mark.parametrize("fn", CASES)
def test_values_and_gradients_are_the_loops(fn, x, labels):
    assert_matches_loop(fn, x, labels, shared=[W])


@pytest.mark.parametrize("reduce", [torch.max, torch.Tensor.min, torch.median, torch.nanmedian])
def test_equal_elements_share_a_gradient_as_in_the_loop(reduce):
    x = torch.randint(2, (4, 3, 3)).float().requires_grad_()
    assert_matches_loop(lambda x: (reduce(x), reduce(x, 0).values, reduce(x.detach())), x)


MODULES = {
    "layers": lambda: nn.Sequential(nn.Linear(3, 4), nn.LayerNorm(4), nn.Dropout(), nn.GELU()),
    "batch norm in eval mode": lambda: nn.BatchNorm1d(3).eval(),
    "convolution": lambda: nn.Conv1d(3, 2, 2),
    "weight norm": lambda: nn.utils.parametrizations.weight_norm(nn.Linear(3, 3)),
    "lstm": lambda: nn.LSTM(3, 2, num_layers=2, dropout=0.5),
    "gru cell": lambda: nn.GRUCell(3, 2),
    "transformer": lambda: nn.TransformerEncoderLayer(3, 1, 4),
}


@pytest.mark.parametrize("name", MODULES)
def test_shared_modules_get_the_loops_gradients(name, x):
    module = MODULES[name]().double()
    assert_matches_loop(module, x.double(), shared=list(module.parameters()))


DRAWS = [
    lambda x: F.dropout(x, 0.5),
    lambda x: F.dropout(x.T * 1, 0.5, inplace=True),
    lambda x: F.dropout(W, 0.5),
    lambda x: torch.rand(20) + torch.randn(20) + torch.randint(9, (20,)),
    lambda x: torch.randn_like(x),
    lambda x: torch.randn_like(torch.randn_like(x.T)),
    lambda x: torch.multinomial(x.abs(), 2),
    lambda x: x[torch.randperm(3)],
    lambda x: torch.empty(5).normal_(),
    lambda x: torch.zeros(4, 5)[1].uniform_(),
    lambda x: nn.init.normal_(torch.empty(5)),
    lambda x: x.detach().exponential_(),
    lambda x: F.rrelu(x, training=True),
    lambda x: distributions.Normal(x, 1.0).rsample(),
    lambda x: distributions.Gamma(x.abs(), 1.0).rsample(),
    lambda x: distributions.Categorical(logits=x).sample((5,)),
    lambda x: distributions.Poisson(x.abs() * 9).sample(),
]


@pytest.mark.parametrize("draw", DRAWS)
def test_each_sample_gets_the_draws_that_it_gets_alone(draw, x):
    def fn(x):
        return draw(x), torch.randn(1), draw(x), torch.randn(1)

    torch.testing.assert_close(together(fn, x), loop(fn, x), rtol=0, atol=0)


def test_a_group_needs_no_tensors():
    got = run_together(lambda _: torch.rand(2), [], 3, seed)[0]
    assert torch.equal(got, loop(lambda _: torch.rand(2), torch.zeros(3)))


def test_the_result_keeps_its_structure(x):
    Pair = collections.namedtuple("Pair", "total name")
    got = together(lambda x: {"a": Pair(x.sum(), "text"), "b": [x.max(0), None, x.shape]}, x)
    assert type(got["a"]) is Pair and got["a"].name == "text"
    assert torch.equal(got["b"][0].indices, x.argmax(1))
    assert got["b"][1:] == [None, (3, 3)]


def test_second_derivatives_are_right():
    def fn(x):
        table = torch.ones(3, dtype=torch.double)
        view = table[1:]
        view += x[x > -9].sin()
        return (table * F.dropout(table)).sum()

    x = torch.randn(3, 2, dtype=torch.double, requires_grad=True)
    assert torch.autograd.gradgradcheck(lambda x: together(fn, x), x)


def test_a_nan_stays_in_its_sample(x):
    def fn(x):
        table = W.clone()
        table[0] += (W @ x).softmax(0)[0]
        return (table @ x).logsumexp((0, 1))

    with torch.no_grad():
        x[1, 0, 0] = torch.nan
    (gradient,) = gradients(together(fn, x), [x])
    assert gradient.isnan().flatten(1).any(1).tolist() == [False, True, False, False]
    assert_matches_loop(fn, x)


def test_a_custom_function_with_a_rule_runs_together(x):
    class Doubled(torch.autograd.Function):
        generate_vmap_rule = True
        forward = staticmethod(lambda x: x.round())
        setup_context = staticmethod(lambda ctx, inputs, output: None)
        backward = staticmethod(lambda ctx, gradient: 2 * gradient)

    assert_matches_loop(lambda x: Doubled.apply(x) * x, x)


def test_tensors_that_fn_keeps_stay_usable(x):
    constant, kept = functools.cache(lambda: torch.arange(3.0)), []

    def fn(x):
        kept.append(x * constant())
        return kept[-1]

    together(fn, x)
    assert torch.equal(kept[0], x[-1] * torch.arange(3.0))
    assert_matches_loop(fn, x[:2])


def test_side_effects_happen_once_a_group(x, capsys):
    together(lambda x: print(x.shape, (x * 0).abs().sum().detach()), x)
    assert capsys.readouterr().out == "torch.Size([3, 3]) tensor(0.)\n"


@pytest.mark.parametrize("name", ["rotations", "kalman", "soft_dtw", "ode", "crf"])
def test_the_benchmarks_sequential_losses_run_together(name):
    path = Path(__file__).parents[4] / "benchmarks" / "sequential_losses.py"
    spec = importlib.util.spec_from_file_location(path.stem, path)
    spec.loader.exec_module(losses := importlib.util.module_from_spec(spec))
    fn, batch, keywords = losses.problems(3, steps=8)[name]
    shared = list(keywords["crf"].parameters() if name == "crf" else keywords.values())
    fn = functools.partial(fn, **keywords)
    assert_matches_loop(fn, *batch, shared=shared, rtol=1e-4, atol=1e-4)
