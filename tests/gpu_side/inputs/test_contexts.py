"""Torch's state around a call follows the trainer, or warns where it could change the result."""

import contextlib

import pytest
import torch
from plain import assert_same, leaf, loop
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def register_doubling():
    return nn.modules.module.register_module_forward_hook(lambda _, __, output: 2 * output)


@pytest.mark.parametrize("kind", ["local", "remote"])
def test_a_global_module_hook_warns_only_if_fn_calls_a_module(request, kind):
    fleet, x = request.getfixturevalue(kind), leaf(4, 3)
    calls_a_module = fleet.task(lambda row: nn.Tanh()(row))
    with register_doubling():
        fleet.map(torch.tanh, x)
        with pytest.warns(UserWarning, match="global module hooks"):
            calls_a_module(x)
    calls_a_module(x)


def test_a_global_module_hook_that_the_workers_have_too_does_not_warn(inline):
    x = leaf(4, 3).detach()
    with register_doubling():
        torch.testing.assert_close(inline.map(nn.Tanh(), x), list(2 * x.tanh()))


class SeesFunctions(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        return func(*args, **kwargs or {})


class SeesOperators(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return func(*args, **kwargs or {})


def rounding_hooks():
    return torch.autograd.graph.saved_tensors_hooks(lambda x: x.half(), lambda x: x.double())


@pytest.mark.parametrize(
    ("context", "words"),
    [
        (SeesFunctions, "SeesFunctions is active"),
        (SeesOperators, "SeesOperators is active"),
        (rounding_hooks, "saved_tensors_hooks are active"),
    ],
)
def test_the_users_own_context_warns_once_if_fn_gets_tensors(local, context, words):
    x, criterion = leaf(4, 3), local.loss(lambda row, words=words: row.square().sum())
    with context():
        assert local.map(abs, [-1]) == [1]
        assert local.task(len, numpy=True)(x) == [3] * 4
        with pytest.warns(UserWarning, match=words):
            criterion(x)
        criterion(x)


@pytest.mark.parametrize(
    "context",
    [
        lambda: torch.device("cpu"),
        lambda: FlopCounterMode(display=False),
        torch.autograd.graph.save_on_cpu,
        torch.autograd.profiler.profile,
        torch.autograd.graph.allow_mutation_on_saved_tensors,
    ],
    ids=["default device", "flop counter", "save_on_cpu", "profiler", "allow_mutation"],
)
def test_torchs_own_contexts_are_quiet(local, context):
    net, x = nn.Linear(3, 2).double(), leaf(4, 3)
    with context():
        local.layer(net)(x).sum().backward()
    assert_same(x.grad * x, net.weight.detach().sum(0) * x, [x])


def test_checkpointing_is_quiet(local):
    net, x = nn.Linear(3, 2).double(), leaf(4, 3)
    assert_same(checkpoint(local.layer(net), x, use_reentrant=False), net(x), [x, net.weight])


@contextlib.contextmanager
def switched_off(switch):
    switch(False)
    try:
        yield
    finally:
        switch(True)


def test_distributions_validate_as_the_trainers_do(fleet):
    def fn(logit):
        return torch.distributions.Bernoulli(logits=logit).log_prob(logit.detach().sigmoid())

    x = leaf(4)
    with switched_off(torch.distributions.Distribution.set_default_validate_args):
        assert_same(fleet.layer(fn)(x), loop(fn, x), [x])
    with pytest.raises(Exception, match="within the support"):
        fleet.layer(fn)(x)


def test_the_choice_of_attentions_kernel_follows(fleet):
    def switches(_):
        return torch.backends.mha.get_fastpath_enabled(), torch.backends.cuda.flash_sdp_enabled()

    with sdpa_kernel(SDPBackend.MATH), switched_off(torch.backends.mha.set_fastpath_enabled):
        assert fleet.map(switches, range(4)) == [(False, False)] * 4
    assert fleet.map(switches, range(4)) == [(True, True)] * 4
