"""Generates small torch programs, written for one sample, that are hard to vectorize."""

import torch
from groups import gradients, loop

# Matrices are 3 by 3, and vectors have 3 elements. {m}, {v} and {s} stand for any matrix, vector
# and scalar, {a} and {u} for a matrix and a vector that may be written into, {i} for an index.
MATRICES = """x.clone(); W.clone(); W * 2; torch.zeros(3, 3).double(); torch.eye(3).double()
    torch.full_like({m}, 0.5); {m}.new_ones(3, 3); {a}.T; {a}.contiguous(); {a}.reshape(3, 3)
    {a}.flatten().view(3, 3); {m} @ {m}; {m} + {v}; {m} * {s}; {m}.sin(); {m}.detach().clone()
    torch.where({m} > 0.1, {m}, {s}); torch.outer({v}, {v}); torch.stack([{v}, {v}, {v}])
    torch.nn.functional.dropout({m}); torch.randn_like({m}); {m}[order]; {m}.cumsum(1); {m}.tril()
    {m}.float() * {s}.round() + W * 0"""
VECTORS = """{a}[{i}]; {a}[:, {i}]; {a}.diagonal(); {a}.unbind()[1].clone(); {m}.sum(0); {m} @ {v}
    torch.arange(3.0).double(); {m}.logsumexp(1); {m}[order, {i}]; {m}[order, order]; {v}.flip(0)
    {u}[:]; torch.rand(3).double(); torch.cat([{v}[:n], {v}[n:]])"""
SCALARS = """{m}[{i}, {i}] * 1; {v}.mean(); {v}[:n].sum(); torch.tensor(0.3).double()
    {v}[{v} > 0.1].sum(); {s} * int({v}.sum() > 0.1); {v} @ {v}"""
WRITES = """{a}[{i}] = {v} * 1; {a}[{i}, {i}] = {s} * 1; {a}[:, {i}] = 0.7; {u}[{i}] += {s} * 1
    {u}.add_({v} * 1); {a}.mul_(0.5); {a}.copy_({m} * 1); {a}[order] = {m} * 1; {u}.normal_()
    {a}[{m} > 0.1] = 0.2; {u}[:n] = {s} * 1; {a}.masked_fill_({m} > 0.1, -0.4); {u}.zero_()
    {u}.index_add_(0, order, {v} * 1); {u}.scatter_(0, order, {v} * 1); {a}[order, {i}] = {v} * 1
    {a}.index_put_((order, order), {v} * 1, accumulate=True); {a}.clamp_(max=0.6)
    {a}[{i}, order] = {s} * 1; {a}[:, order] = {v} * 1; {a}[None, ..., {i}] = {v} * 1"""


class Names(dict):
    def __init__(self, rng):
        self.rng = rng

    def __missing__(self, kind):
        names = {
            "a": ["m0", "m1", "m2"],
            "m": ["m0", "m1", "m2", "x", "W"],
            "u": ["v0", "v1"],
            "v": ["v0", "v1", "x[0]", "W[1]"],
            "s": ["s0", "s1"],
            "i": ["0", "1", "-1", "n", "label"],
        }
        return self.rng.choice(names[kind])


def program(rng):
    def pick(templates):
        return rng.choice(templates.replace("\n", ";").split(";")).strip()

    lines = [
        "m0, m1, m2 = torch.ones(3, 3).double(), W * 1, x * 1",
        "v0, v1, s0, s1 = m0[1], torch.zeros(3).double(), x.sum(), W.sum()",
    ]
    for _ in range(rng.randint(4, 14)):
        name, values = rng.choice([("{a}", MATRICES), ("{u}", VECTORS), ("{s}", SCALARS)])
        line = pick(WRITES) if rng.random() < 0.45 else f"{name} = {pick(values)}"
        lines.append(rng.choice(["if {v}.sum() > 0.1: ", *[""] * 9]) + line)
    lines.append("return torch.cat([t.flatten() for t in (m0, m1, m2, v0, v1, s0, s1)])")
    return "\n    ".join(["def fn(x, label, n, order):", *lines]).format_map(Names(rng))


def compiled(source, seed, samples):
    """The function, a batch and the tensor that it captures; or None if the loop fails on them."""
    torch.default_generator.manual_seed(seed)
    x = torch.randn(samples, 3, 3, dtype=torch.double, requires_grad=True)
    W = torch.randn(3, 3, dtype=torch.double, requires_grad=True)
    orders = torch.rand(samples, 3).argsort()
    batch = x, torch.randint(3, (samples,)), torch.full((samples,), 2), orders
    exec(source, scope := {"torch": torch, "W": W})
    try:
        gradients(loop(scope["fn"], *batch), [x, W])
    except (RuntimeError, IndexError):
        return None  # Its shapes do not fit, or it overwrites what its backward needs.
    return scope["fn"], batch, W
