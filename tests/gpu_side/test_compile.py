"""A fleet's call is one graph break to torch.compile, and changes no result."""

import copy
import shutil

import pytest
import torch
import torch._inductor.config
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.testing import assert_close

import lossfleet

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def wave(x, gain=1.0):
    return (gain * x).cumsum(0).sin()


def energy(x, gain=1.0):
    return wave(x, gain).square().sum()


class Network(nn.Module):
    def __init__(self, middle):
        super().__init__()
        self.first, self.middle, self.last = nn.Linear(4, 4), middle, nn.Linear(4, 1)

    def forward(self, x):
        return self.last(self.middle(self.first(x))).square().mean()


def train(model, batches):
    optimizer, losses = torch.optim.SGD(model.parameters(), 0.1), []
    for batch in batches:
        optimizer.zero_grad()
        losses.append(model(batch))
        losses[-1].backward()
        optimizer.step()
    return losses, list(model.parameters())


def test_compiled_model_trains_in_two_graphs_that_are_never_recompiled(fleet):
    plain, batches = Network(nn.Linear(4, 4)), torch.randn(4, 5, 4)
    ours, counter = copy.deepcopy(plain), CompileCounterWithBackend("aot_eager")
    ours.middle = fleet.layer(ours.middle)
    with torch._dynamo.config.patch(error_on_recompile=True):
        found = train(torch.compile(ours, backend=counter), batches)
    assert counter.frame_count == 2
    assert_close(found, train(plain, batches))


@pytest.mark.parametrize("kind", ["loss", "layer", "task", "map", "submit"])
def test_call_is_one_graph_break(local, kind):
    call = {
        "loss": local.loss(energy, reduction="none"),
        "layer": local.layer(wave),
        "task": local.task(energy),
        "map": lambda x: local.map(energy, x),
        "submit": lambda x, layer=local.layer(wave): layer.submit(x).result(),  # noqa: B008
    }[kind]
    explained = torch._dynamo.explain(lambda x: call(x.exp())[0].cos())
    assert explained(torch.randn(3, 4)).graph_break_count == 1


def test_calls_of_several_forms_recompile_nothing(local):
    criterion, layer = local.loss(energy), local.layer(wave)

    @torch.compile(backend="eager")
    def step(x, gain):
        hidden = layer(x.exp(), gain=gain)
        pending = layer.submit(hidden)
        return criterion(list(hidden)) + criterion(pending.result(), gain=gain)

    with torch._dynamo.config.patch(error_on_recompile=True):
        for x, gain in zip(torch.randn(3, 5, 4), torch.randn(3), strict=True):
            hidden = [wave(each.exp(), gain) for each in x]
            expected = sum(energy(each) + energy(wave(each), gain) for each in hidden) / 5
            assert_close(step(x, gain), expected)


def test_compiled_loss_takes_batches_of_any_size(local):
    criterion = torch.compile(local.loss(energy), backend="eager")
    with torch._dynamo.config.patch(error_on_recompile=True):
        for size in (2, 3, 5):
            batch = [torch.randn(length + 1) for length in range(size)]
            assert_close(criterion(batch, gain=size), sum(energy(x, size) for x in batch) / size)


def test_fullgraph_says_why_not(local):
    model = torch.compile(Network(local.layer(wave)), backend="eager", fullgraph=True)
    with pytest.raises(torch._dynamo.exc.Unsupported, match=r"other processes.*Drop fullgraph"):
        model(torch.randn(5, 4))


@pytest.mark.parametrize("in_place", [False, True])
def test_compiled_model_can_be_a_keyword(local, in_place):
    plain, x = nn.Sequential(nn.Linear(4, 4), nn.Tanh()), torch.randn(5, 4)
    model = copy.deepcopy(plain)
    if in_place:
        model.compile(backend="eager")
    else:
        model = torch.compile(model, backend="eager")
    local.loss(lambda x, model: energy(model(x)))(x, model=model).backward()
    (sum(map(energy, plain(x))) / 5).backward()
    assert_close(*([each.grad for each in side.parameters()] for side in (model, plain)))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("trace", [torch.jit.trace, torch.export.export])
def test_tracing_is_refused_rather_than_keeping_one_result(local, trace):
    with pytest.raises(lossfleet.FleetError, match="cannot be traced or exported"):
        trace(Network(local.layer(wave)), (torch.randn(5, 4),))


@pytest.mark.integration
@pytest.mark.skipif(not shutil.which("g++"), reason="the default backend needs a C++ compiler")
def test_default_backend_gives_the_same_training(local):
    plain, batches = Network(nn.Softmax(-1)), torch.randn(2, 5, 4)
    ours = copy.deepcopy(plain)
    ours.middle = local.layer(ours.middle)
    # Probing for vector instructions, a pool of compilers and their headers cost most of the time.
    plainly = {"cpp.vec_isa_ok": False, "compile_threads": 1, "cpp_cache_precompile_headers": False}
    with torch._inductor.config.patch(plainly):
        assert_close(train(torch.compile(ours), batches), train(plain, batches))
