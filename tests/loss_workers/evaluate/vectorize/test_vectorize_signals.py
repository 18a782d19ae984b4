"""What cannot give the loop's answer for a whole group raises a signal, and leaves no trace."""

import contextlib
import copy
import random
import types

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from groups import assert_matches_loop, regrouping, seed, together
from torch import nn
from torch.utils.checkpoint import checkpoint

from lossfleet.loss_workers.evaluate.vectorize import CannotVectorize, SamplesDisagree, Signal


@pytest.fixture
def x():
    return torch.tensor([[1.0, 2, 3], [-1, 2, 3], [1, 5, 4], [-1, 7, 6]], requires_grad=True)


def assert_names(signal, fn, offset=0):
    assert (signal.file, signal.line) == (__file__, fn.__code__.co_firstlineno + offset)


DISAGREEMENTS = [
    lambda x: x if x[0] > 0 else -x,
    lambda x: x * x[0].item(),
    lambda x: x * float(x[0].detach()),
    lambda x: x * int(x[0]),
    lambda x: x * [1, 2, 3][x[0].long()],
    lambda x: x * x[:1].tolist()[0],
    lambda x: x[: x[0].long()].sum(),
    lambda x: x[x > 0].sum(),
    lambda x: x * len(torch.arange(x[0].long() + 2)),
    lambda x: x * len(f"{x[0]:.1f}"),
    lambda x: x * len(str(x[0].detach())),
    lambda x: x * (1 in x),
    lambda x: x * torch.equal(x[0], torch.ones(())),
    lambda x: x.atan2(torch.tensor((x[0] * 0).item())),
]


@pytest.mark.parametrize("fn", DISAGREEMENTS)
def test_disagreement_gives_the_groups_and_the_line(fn, x):
    with pytest.raises(SamplesDisagree) as caught:
        together(fn, x)
    assert caught.value.groups == [[0, 2], [1, 3]]
    assert_names(caught.value, fn)
    assert_matches_loop(fn, x, way=regrouping)


def test_an_error_in_some_samples_sets_them_apart(x):
    def fn(x):
        try:
            return torch.linalg.cholesky(x.diag())
        except torch.linalg.LinAlgError:
            return x.diag()

    with pytest.raises(SamplesDisagree) as caught:
        together(fn, x)
    assert caught.value.groups == [[0, 2], [1, 3]]


class NoRule(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x * 2)


class NoRuleWithContext(torch.autograd.Function):
    forward = staticmethod(lambda x: x * 2)
    setup_context = staticmethod(lambda ctx, inputs, output: None)


OBSTACLES = [
    lambda x: x.detach().numpy(),
    lambda x: np.asarray(x.detach()),
    lambda x: NoRule.apply(x),
    lambda x: NoRuleWithContext.apply(x),
    lambda x: torch.autograd.grad(x.sum(), x),
    lambda x: x.sum().backward(),
    lambda x: x.register_hook(lambda gradient: gradient * torch.rand(3)),
    lambda x: x.detach().requires_grad_(),
    lambda x: setattr(x.detach(), "requires_grad", True),
    lambda x: torch.func.grad(torch.sum)(x),
    lambda x: copy.deepcopy(x.detach()),
    lambda x: torch.rand(3, generator=torch.Generator()),
    lambda x: torch.from_numpy(np.zeros(3)).add_(x),
    lambda x: torch.as_tensor(np.zeros(3)).add_(x),
    lambda x: torch.add(x.detach(), 1, out=torch.empty(0)),
    lambda x: [table := torch.zeros(3), table.detach(), table.add_(x)],
    lambda x: [x[x.argmax()][None].mul_(2), x],
    lambda x: [x[x.argmax()], x.zero_()],
    lambda x: checkpoint(torch.sin, x, use_reentrant=False),
    lambda x: [table := torch.zeros(3), nn.Parameter(table), table.add_(x)],
    lambda x: (torch.eye(3) @ x).is_contiguous(),
    lambda x: [y := torch.eye(3) @ x, y.contiguous().add_(1)],
    lambda x: x[7],
]


@pytest.mark.parametrize("fn", OBSTACLES)
def test_an_obstacle_is_named_with_its_line(fn, x):
    with pytest.raises(CannotVectorize) as caught:
        together(fn, x)
    assert_names(caught.value, fn)


@pytest.mark.parametrize("kind", [Exception, BaseException])
@pytest.mark.parametrize("step", [DISAGREEMENTS[0], *OBSTACLES[:5]])
def test_fn_cannot_swallow_a_signal(step, kind, x):
    def fn(x):
        with contextlib.suppress(kind), torch.no_grad():
            step(x)
        return x.sum()

    with pytest.raises(Signal) as caught:
        together(fn, x)
    assert_names(caught.value, step)
    assert torch.is_grad_enabled()


def test_an_error_in_fn_is_the_signals_cause(x):
    def fn(x):
        raise KeyError("missing")

    with pytest.raises(CannotVectorize, match="missing") as caught:
        together(fn, x)
    assert isinstance(caught.value.__cause__, KeyError)
    assert_names(caught.value, fn, offset=1)


def test_an_interrupt_passes_and_leaves_torch_as_it_was(x):
    def fn(x):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        together(fn, x)
    assert torch.equal(NoRule.apply(x), 2 * x)
    assert torch._C._functorch._is_vmap_fallback_enabled()


def test_an_object_that_may_hide_a_tensor_is_not_returned(x):
    with pytest.raises(CannotVectorize, match="SimpleNamespace"):
        together(lambda x: types.SimpleNamespace(value=x), x)


def forked(x):
    with torch.random.fork_rng():
        x = x + torch.rand(3)
    return x + torch.rand(3)


DRAWS = [
    lambda x: x * np.random.rand(),
    lambda x: x * random.random(),
    lambda x: x * np.random.randn() * torch.rand(3),
    lambda x: x * torch.rand(3) * random.gauss(0, 1),
    lambda x: [torch.default_generator.manual_seed(1), x * torch.rand(3)][1],
    forked,
]


@pytest.mark.parametrize("fn", DRAWS)
def test_one_draw_never_serves_all_samples(fn, x):
    with pytest.raises(CannotVectorize, match="generator") as caught:
        together(fn, x)
    assert_names(caught.value, fn, offset=3 if fn is forked else 0)


def test_a_draw_by_numba_is_noticed(x):
    numba = pytest.importorskip("numba")._helperlib
    with pytest.raises(CannotVectorize, match="numba"):
        together(lambda x: numba.rnd_seed(numba.rnd_get_np_state_ptr(), 12345), x)


@pytest.mark.parametrize("draw", [np.random.rand, lambda: torch.rand(())])
def test_a_draw_in_backward_fails_the_backward(draw, x):
    class Noisy(torch.autograd.Function):
        generate_vmap_rule = True
        forward = staticmethod(lambda x: x * 2)
        setup_context = staticmethod(lambda ctx, inputs, output: None)
        backward = staticmethod(lambda ctx, gradient: gradient * draw())

    result = together(Noisy.apply, x)
    with pytest.raises((CannotVectorize, RuntimeError), match=r"generator|random"):
        result.sum().backward()


WRITES = [
    lambda x, m: m(x.expand(2, 3)),
    lambda x, m: F.batch_norm(x.expand(2, 3), m.running_mean, m.running_var, training=True),
    lambda x, m: F.batch_norm(torch.eye(3), m.running_mean, m.running_var, training=True),
    lambda x, m: F.instance_norm(x.expand(1, 3, 3), m.running_mean, m.running_var),
    lambda x, m: torch.batch_norm(
        x.expand(2, 3), None, None, m.running_mean, m.running_var, True, 0.1, 1e-5, False
    ),
    lambda x, m: F.embedding(x.argmax(), m.running_var[:, None], max_norm=0.5),
    lambda x, m: m.running_mean.add_(1),
    lambda x, m: m.running_mean[1:].copy_(x[1:]),
    lambda x, m: m.running_mean.__setitem__(0, 1),
    lambda x, m: m.running_mean.float().contiguous().normal_(),
    lambda x, m: m.weight.data.mul_(2),
    lambda x, m: m.weight.detach().zero_(),
    lambda x, m: setattr(m.weight, "data", torch.zeros(3)),
    lambda x, m: torch.ones(3, out=m.running_mean),
    lambda x, m: F.hardtanh(m.running_var, 2, 3, True),
    lambda x, m: torch.ops.aten.add_.Tensor(m.running_mean, 1),
    lambda x, m: torch.broadcast_tensors(m.running_mean, x)[0].add_(1),
    lambda x, m: m.running_mean.view_as(x).add_(1),
]


@pytest.mark.parametrize("write", WRITES)
def test_a_write_into_a_shared_tensor_happens_for_the_last_sample_only(write, x):
    module, expected = nn.BatchNorm1d(3), nn.BatchNorm1d(3)
    with pytest.raises(CannotVectorize):
        together(lambda x: write(x, module), x)
    seed(len(x) - 1)
    write(x[-1].clone(), expected)
    torch.testing.assert_close(module.state_dict(), expected.state_dict())
