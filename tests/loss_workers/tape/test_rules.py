"""Sweeps every rule against torch's own operator, forward and backward, with edge values.

A case is an expression. Its free names are its arguments, and say their shapes.
"""

import functools
import math

import numpy as np
import pytest
import torch
from taping import assert_same, calls_in, leaves, record, replay, with_gradients

from lossfleet.loss_workers.tape import Obstacle, Replayer
from lossfleet.loss_workers.tape.recording.operators import describe
from lossfleet.loss_workers.tape.rules import RULES
from lossfleet.protocol.torch_internals import TorchDispatchMode

SHAPES = {"x": (3, 4), "y": (3, 4), "z": (4,), "s": (), "m": (4, 3), "b": (2, 3, 4)}
# Indices, all below 3.
INDICES = {"i": (3,), "j": (3,), "k": (), "g": (3, 2)}
MATRICES = {"A": (3, 3), "B": (2, 3, 3)}
NAMESPACE = {
    **vars(torch.nn.functional),
    **vars(torch),
    "aten": torch.ops.aten,
    "F": torch.nn.functional,
}

SMALL = [0.0, -0.0, 1.0, -1.0, 0.5, -0.5, 2.0, 2.5, -3.0]
SPECIAL = [math.inf, -math.inf, math.nan]
# These overflow float32. In a sum, the order of the terms would decide whether they do.
EXTREME = [100.0, -100.0, 3e38, -3e38, 1e-30, 1e20]

FUNCTIONS = """exp expm1 log log1p log2 log10 sqrt rsqrt floor ceil round erf sin cos tan asin acos
atan sinh cosh tanh neg abs sgn sign reciprocal sigmoid relu F.silu F.softplus F.leaky_relu
isnan isinf isfinite logical_not"""
ELEMENTWISE = [
    *(f"{name}(x)" for name in FUNCTIONS.split()),
    *(f"x {sign} {other}" for sign in ("==", "!=", "<", "<=", ">", ">=") for other in ("y", "0.5")),
    *(f"x {sign} {other}" for sign in ("+", "-", "*", "/", "**") for other in ("y", "2.5")),
    *(f"x ** {power}" for power in (0, 1, 2, 3, 0.5, -0.5, -1, -2)),
    *(f"{name}(x, y)" for name in ("maximum", "minimum", "atan2", "logaddexp", "rsub")),
    *(f"logical_{name}(x, y)" for name in ("and", "or", "xor")),
    *("lgamma(x.detach())", "2 - x", "2 ** x", "x % 2", "x.detach() % y.detach()", "x * 1e39"),
    *("aten.add.Scalar(x, 1, 2)", "aten.sub.Scalar(x, 1, 2)", "x.mul_(2).sub_(y).tanh_()"),
    *("((x > 0) & (y > 0), (x > 0) | (y > 0), (x > 0) ^ (y > 0), ~(x > 0))", "x == 0.1"),
    *("x.clamp(-1, 1)", "x.clamp(min=y)", "x.clamp(y, y + 1)", "F.softplus(x, 2, 3)"),
    *("(x.clamp_min(0), x.clamp_max(0), x.clamp_min(y), x.clamp_max(y))", "x.clamp(max=0)"),
    *("where(x > 0, x, y)", "where(x > 0, 1.0, y)", "x.masked_fill(y > 0, -math.inf)"),
    *("(x.float(), x.double(), x.bool())", "x.float() + y.double()", "(x > 0) * y"),
]
COMBINING = [
    *(
        f"x.{name}({dims})"
        for name in ("sum", "mean", "prod", "max", "min", "argmax", "argmin", "all", "any")
        for dims in ("", "0", "-1, keepdim=True")
    ),
    *(f"x.{name}({dim})" for name in ("cumsum", "softmax", "log_softmax") for dim in (0, -1)),
    *("x.detach().cumprod(1)", "b.sum((0, 2))", "b.amax((0, -1))", "b.amin(1)", "s.sum(0)"),
    *("b.logsumexp((0, 2), True)", "x.logsumexp(1)", "x.norm()", "x.norm(1, 0)", "x.norm(dim=1)"),
    *("x[:, :1].norm(dim=1)", "s.detach().max(0)", "(x > 0).sum()", "(x > 0).float().mean()"),
    *("((x > 0)._is_all_true(), (x > 0)._is_any_true())", "x.sum(dtype=float64)"),
    *("x @ m", "x @ z", "z @ z", "z @ m", "b @ b.mT", "b @ m", "F.linear(x, y, m[0])"),
    *("addmv(m[0], x, z)", "linalg.cross(m, x.T)", "x.detach().trace()", "outer(z, z)"),
    *("x + z", "x * s", "s.double() * x", "x.add(y, alpha=2)", "x.sub(y, alpha=3)"),
    *("addcmul(x, y, z, value=2)", "addcdiv(x, y, z)", "x.lerp(y, 0.25)", "x.lerp(y, z)"),
    *(f"F.mse_loss(x, y, reduction='{name}')" for name in ("none", "mean", "sum")),
    *(f"F.nll_loss(x, i, reduction='{name}', ignore_index=1)" for name in ("none", "mean", "sum")),
    *("F.cross_entropy(x, i)", "F.cross_entropy(z, k)", "F.nll_loss(z, k, reduction='none')"),
    "x.masked_fill(y > 0, s)",
]
MOVING = [
    *("stack([x, y], -1)", "stack([s, z[0]])", "cat([x, y, m.T], 1)", "cat([z, empty(0)])"),
    *("x[1:, ::2]", "x[-1]", "x[:, 2]", "x.flip(0)", "x.roll(1, 1)", "z.repeat(2, 2)", "x.tril()"),
    *(
        "x.triu(1)",
        "diag_embed(z)",
        "x.diagonal()",
        "F.pad(x, (1, -1), value=2)",
        "x.T.reshape(-1)",
    ),
    *("empty_like(x).copy_(z)", "x.new_empty(2).fill_(s)", "x.zero_()", "x.fill_(3)"),
    "(zeros(2), ones(2), full((2,), 2.5), eye(2), eye(2, 3), x)",
    "(zeros_like(x), ones_like(x), full_like(x, 2), x.new_ones(2), x.new_full((2,), -0.0))",
    "(arange(3), arange(1, 3), arange(0, 1, 0.25), tensor([1.5, -0.0]), x)",
    "(empty_strided((2,), (1,)).zero_(), x)",
    *("x.new_empty_strided((2,), (1,)).zero_()", "(x.T.clone(), z.expand(2, 4).clone())"),
    *("x[i]", "x[i, j]", "x[:, i]", "x[i - 3]", "x[g]", "b[:, i, j]", "b[i % 2, :, j]"),
    *("x[i[:, None], j]", "x[arange(3), i]", "x[[2, 0, 2]]", "x[tensor([True, False, True])]"),
    *(
        "x[k]",
        "x[:, k]",
        "x[k, k]",
        "b[..., k]",
        "b[1, k, None, 1:]",
        "b[:, k][1][k]",
        "b[:, k, i]",
    ),
    *("x.index_put((i,), y)", "x.index_put((i, j), m[0], accumulate=True)", "x.index_put((i,), s)"),
    *("x.index_put((y > 0,), s.detach())", "aten._index_put_impl_(x, [i], y, True)"),
    *("(x.__setitem__(k, z), x)[1]", "(x.__setitem__((1, k), 5), x)[1]"),
    *("(x.__setitem__((slice(None), k), x[:, 3]), x)[1]", "(b.__setitem__((..., k, 1), s), b)[1]"),
    *("x.gather(1, g)", "x.gather(0, g)", "x.gather(0, tensor([[2, 2]]))", "x.scatter(1, g, 2.0)"),
    *("x.detach().scatter(1, g, y.detach())", "x.scatter_add(0, g, y[:, :2])"),
    *("x.index_select(1, i)", "x.index_add(0, i, y)", "F.embedding(g, x.detach())"),
]
INTEGERS = [
    *(
        "i + j * 3 - k",
        "-i",
        "abs(i - j)",
        "(i - 2) // (j + 1)",
        "(i - 2) % (j - 3)",
        "i / (j + 1)",
    ),
    *("i ** 2", "i.sum()", "i.cumsum(0)", "i.max(0)", "i.clamp(1, 2)", "(i - j).sign()", "i < 1.5"),
    *("i.float().sqrt()", "i.exp()", "1 / (i * -1).float()", "(i * 2.5 - 2.25).long()", "i == j"),
    *("((i > 0) + (j > 0), (i > 0) * (j > 0))", "(i + 2**24 + 1).float()", "i + 2**52"),
    *("(i + 2**24 + 1) == tensor(2.0**24)", "where(i > 1, i, -j)", "maximum(i, j)"),
]
SOLVING = [
    *(
        f"linalg.{name}({matrix})"
        for name in ("inv", "det", "slogdet")
        for matrix in ("A", "A.T", "B", "A[:1, :1]")
    ),
    *("linalg.solve(A, x)", "linalg.solve(A.T, m[0])", "linalg.solve(B, b)", "linalg.solve(B, x)"),
    *("linalg.solve(B, b[..., 0])", "linalg.solve(A, b)", "logdet(A @ A.T)"),
    *(f"linalg.cholesky(B @ B.mT, upper={upper})" for upper in (False, True)),
    *(f"cholesky_solve(x, linalg.cholesky(A @ A.T, upper={up}), {up})" for up in (False, True)),
    "linalg.solve_triangular(A.abs() + 1, x, upper=True)",
    "linalg.solve_triangular(B, m, upper=False, left=False, unitriangular=True)",
    "distributions.MultivariateNormal(m[0], A @ A.T).log_prob(m[1])",
]
NETWORKS = [
    *("F.gelu(x)", "F.elu(x, 0.5)", "F.selu(x)", "F.elu(x, inplace=True)", "F.logsigmoid(x)"),
    *(f"F.binary_cross_entropy_with_logits(x, y, reduction='{name}')" for name in ("none", "mean")),
    *("x.var()", "x.var(0, keepdim=True)", "b.std((0, 2), correction=0)", "x.std(0)"),
    *("F.layer_norm(x, (4,), z, y[0], 0.1)", "F.layer_norm(b, (3, 4), eps=0.1)"),
    "F.layer_norm(x.detach(), (4,), z, eps=0.1)",
]
# Torch's own kernels differ from each other in the sign of a zero here.
ANY_ZERO = (
    "elu",
    "logsigmoid",
    "layer_norm",
    "clamp",
    "max",
    "min",
    "@",
    "outer",
    "linear",
    "%",
    "relu",
    "cross",
    "loss",
    "entropy",
    "lerp",
)


def function_of(expression):
    names = compile(expression, "case", "eval").co_names
    arguments = [name for name in names if name in SHAPES | INDICES | MATRICES]
    arguments = [name for name in arguments if f".{name}(" not in expression]
    return eval(
        f"lambda {', '.join(arguments)}: {expression}", {**NAMESPACE, "math": math}
    ), arguments


def draw(random, name, dtype, edges=()):
    if name in INDICES:
        return torch.tensor(random.integers(3, size=INDICES[name]))
    if name in MATRICES:
        # Well conditioned, with rows in any order, so that pivots vary.
        matrix = random.uniform(-0.5, 0.5, MATRICES[name]) + np.diag(random.choice([-2, 2], 3))
        return torch.tensor(random.permutation(matrix, axis=-2), dtype=dtype)
    values = random.normal(size=SHAPES[name])
    if edges:
        share = random.choice([0.2, 1.0])
        values = np.where(
            random.random(values.shape) < share, random.choice(edges, values.shape), values
        )
    return torch.tensor(values, dtype=dtype)


def sweep(expression, edge_sets, draws=8):
    fn, names = function_of(expression)
    random = np.random.default_rng(0)
    for dtype in (torch.float32, torch.float64):
        tape = record(fn, *[draw(random, name, dtype) for name in names])
        assert calls_in(tape) == []
        replayer = Replayer(tape)
        for edges in edge_sets * draws:
            inputs = [draw(random, name, dtype, edges) for name in names]
            arrays, expected = replay(replayer, *inputs), with_gradients(fn, leaves(inputs))
            if ".prod(" in expression and not expected[0].isfinite().all():
                assert "not finite" in arrays.cause
                continue
            assert_same(arrays, expected, f"for {inputs}")
            if not any(word in expression for word in ANY_ZERO):
                value, reference = arrays[0], expected[0].detach().numpy()
                are_zeros = (value == 0) & (reference == 0)
                assert (np.signbit(value) == np.signbit(reference))[are_zeros].all(), inputs


@pytest.mark.parametrize("expression", ELEMENTWISE)
def test_elementwise_rule_matches_torch(expression):
    sweep(expression, [SMALL + SPECIAL, SMALL + SPECIAL + EXTREME])


@pytest.mark.parametrize("expression", COMBINING + MOVING)
def test_rule_matches_torch_with_ties_and_special_values(expression):
    sweep(expression, [SMALL, SMALL + SPECIAL])


@pytest.mark.parametrize("expression", NETWORKS)
def test_rule_of_a_network_matches_torch_and_leaves_infinities_to_it(expression):
    sweep(expression, [(), SMALL, [*SMALL, 100.0, -100.0]])
    fn, names = function_of(expression)
    inputs = [draw(np.random.default_rng(0), name, torch.float32) for name in names]
    replayer = Replayer(record(fn, *inputs))
    for edge in (*SPECIAL, 3e38):
        inputs[0][0, 0] = edge
        assert "not finite" in replay(replayer, *inputs).cause


@pytest.mark.parametrize("expression", INTEGERS + SOLVING)
def test_rule_matches_torch(expression):
    sweep(expression, [()])


@pytest.mark.parametrize("expression", ["x.sum()", "x.mean()", "x.norm()", "x @ x.T"])
def test_float32_overflows_where_torch_does(expression):
    fn, _ = function_of(expression)
    large = torch.full((3, 4), 2e38)
    value = replay(Replayer(record(fn, torch.rand(3, 4))), large)[0]
    assert np.isinf(value).all() and fn(large).isinf().all()


@pytest.mark.parametrize("expression", [each for each in SOLVING if ":1" not in each][:16])
@pytest.mark.parametrize("flaw", ["repeated row", "zero", math.nan, math.inf])
def test_a_matrix_that_cannot_be_solved_is_left_to_torch(expression, flaw):
    replayer, inputs = solver_case(expression)
    matrix = inputs[0].clone()
    matrix[..., 1, :] = {"repeated row": 3 * matrix[..., 0, :], "zero": 0}.get(flaw, flaw)
    stop = replay(replayer, matrix, *inputs[1:])
    assert isinstance(stop, Obstacle) and "singular" in stop.cause


@functools.cache
def solver_case(expression):
    fn, names = function_of(expression)
    inputs = [draw(np.random.default_rng(0), name, torch.float32) for name in names]
    return Replayer(record(fn, *inputs)), inputs


def test_the_sweep_reaches_every_rule():
    reached = set()

    class Spy(TorchDispatchMode):
        @classmethod
        def _should_skip_dynamo(cls):
            return False

        def __torch_dispatch__(self, overload, types, args=(), kwargs=None):
            reached.add(overload)
            return overload(*args, **kwargs or {})

    random = np.random.default_rng(0)
    for expression in ELEMENTWISE + COMBINING + MOVING + INTEGERS + SOLVING + NETWORKS:
        fn, names = function_of(expression)
        inputs = leaves([draw(random, name, torch.float32) for name in names])
        with Spy():
            with_gradients(fn, inputs)
    assert set(RULES) - {describe(overload).pure_name for overload in reached} == set()
