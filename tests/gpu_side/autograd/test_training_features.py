"""Mixed precision, checkpointing and autograd's own features, each against the plain loop."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import lossfleet

HALVES = [torch.float16, torch.bfloat16]


def wave(x):
    return x.cumsum(0).sin()


def energy(x):
    return wave(x).square().sum()


def looped(fn):
    """The plain loop in float32, as autocast runs PyTorch's own losses."""

    def loop(batch):
        with torch.autocast("cpu", enabled=False):
            return torch.stack([fn(x.float()) for x in batch])

    return loop


def gradients(module):
    return [parameter.grad for parameter in module.parameters()]


@pytest.mark.parametrize("dtype", HALVES)
def test_autocast_trains_through_a_layer_and_a_loss(fleet, dtype):
    ours, x = nn.Linear(4, 4), torch.randn(5, 4)
    theirs = copy.deepcopy(ours)
    with torch.autocast("cpu", dtype):
        hidden = fleet.layer(wave)(ours(x))
        loss = fleet.loss(energy)(hidden)
        expected = looped(energy)(looped(wave)(theirs(x)).to(dtype)).mean()
    assert (hidden.dtype, loss.dtype) == (dtype, torch.float32)
    assert_close(loss, expected)
    (loss + expected).backward()
    assert_close(gradients(ours), gradients(theirs), rtol=0.02, atol=0.02)


def test_autocast_does_not_reach_fn(fleet):
    x = torch.randn(3, 4, 4)
    with torch.autocast("cpu", torch.bfloat16):
        squares = fleet.layer(lambda a: a @ a)(x)
    assert_close(squares, x @ x)


@pytest.mark.parametrize(
    "build",
    [
        lambda fleet: fleet.loss(lambda x: 1e-9 * x.sum(), reduction="sum"),
        lambda fleet: fleet.loss(lambda x: 1e-9 * x.sum(), reduction="none"),
        lambda fleet: fleet.loss(
            lambda x: (0.0, torch.full_like(x, 1e-9)), reduction="sum", grad="returned"
        ),
        lambda fleet: fleet.layer(lambda x: 1e-9 * x),
    ],
    ids=["sum", "none", "returned", "layer"],
)
def test_gradient_too_small_for_float16_survives_loss_scaling(fleet, build):
    weight = nn.Parameter(torch.ones(3, 2))
    optimizer, scaler = torch.optim.SGD([weight]), torch.amp.GradScaler("cpu", 2.0**15)
    scaler.scale(build(fleet)(weight.half()).float().sum()).backward()
    scaler.unscale_(optimizer)
    assert_close(weight.grad, torch.full((3, 2), 1e-9), rtol=2e-3, atol=0)


@pytest.mark.parametrize("kind", ["loss", "layer", "estimated layer"])
def test_overflow_makes_the_scaler_skip_the_step(fleet, kind):
    weight = nn.Parameter(torch.ones(3, 2))
    optimizer, scaler = torch.optim.SGD([weight]), torch.amp.GradScaler("cpu", 2.0**20)
    grad = lossfleet.FiniteDifferences() if "estimated" in kind else "autograd"
    call = getattr(fleet, kind.split()[-1])(lambda x: x.square().sum(), grad=grad)
    scaler.scale(call(weight.half()).float().sum()).backward()
    scaler.step(optimizer)
    scaler.update()
    assert scaler.get_scale() == 2.0**19
    assert torch.equal(weight, torch.ones(3, 2))


@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpointing_gives_the_plain_loops_gradients(fleet, reentrant):
    ours, x = nn.Sequential(nn.Linear(4, 4), nn.Tanh()), torch.randn(5, 4, requires_grad=True)
    theirs, y = copy.deepcopy((ours, x))
    block = nn.Sequential(fleet.layer(ours), fleet.layer(wave), fleet.loss(energy))
    checkpoint(lambda x: block(x.exp()).exp(), x, use_reentrant=reentrant).backward()
    looped(energy)(looped(wave)(theirs(y.exp()))).mean().exp().backward()
    assert_close([x.grad, *gradients(ours)], [y.grad, *gradients(theirs)])


@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpointing_replays_a_random_layer(fleet, reentrant):
    x = torch.ones(6, 20, requires_grad=True)
    dropout = fleet.layer(nn.Dropout())
    output = checkpoint(lambda x: dropout(x).square(), x, use_reentrant=reentrant)
    output.sum().backward()
    assert 0 < output.count_nonzero() < output.numel()
    assert_close(x.grad, 2 * output.detach())


def test_checkpointing_gives_the_plain_loops_second_derivative(fleet):
    def curvature(loss_of):
        x = torch.linspace(0, 1, 12).reshape(3, 4).requires_grad_()
        loss = checkpoint(lambda x: loss_of(x.exp()).exp(), x, use_reentrant=False)
        (slope,) = torch.autograd.grad(loss, x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), x)

    expected = curvature(lambda x: looped(energy)(x).mean())
    assert_close(curvature(fleet.loss(energy)), expected, rtol=1e-4, atol=1e-4)


def test_gradients_accumulate_over_calls(fleet):
    ours, batches = nn.Linear(4, 4), torch.randn(3, 5, 4)
    theirs = copy.deepcopy(ours)
    criterion = fleet.loss(lambda x, model: energy(model(x)))
    for batch in batches:
        (criterion(batch, model=ours) / 3).backward()
        (looped(energy)(theirs(batch)).mean() / 3).backward()
    assert_close(gradients(ours), gradients(theirs))


def test_tensor_hooks_run_once_in_the_trainer_with_the_summed_gradient(fleet):
    model, x = nn.Linear(4, 4), torch.randn(5, 4)
    (expected,) = torch.autograd.grad(looped(energy)(model(x)).mean(), model.weight)
    seen = []
    model.weight.register_hook(lambda gradient: 2 * gradient)
    model.weight.register_post_accumulate_grad_hook(lambda weight: seen.append(weight.grad.clone()))
    fleet.loss(lambda x, model: energy(model(x)))(x, model=model).backward()
    assert_close(seen, [2 * expected])


def test_module_hooks_see_and_change_the_whole_batch(fleet):
    x, layer, seen = torch.randn(5, 4, requires_grad=True), fleet.layer(wave), []
    layer.register_forward_pre_hook(lambda _, inputs: inputs[0] + 1)
    layer.register_forward_hook(lambda _, inputs, output: 3 * output)
    layer.register_full_backward_hook(lambda _, grad_input, grad_output: seen.extend(grad_input))
    layer(x).sum().backward()
    (expected,) = torch.autograd.grad(3 * looped(wave)(x + 1).sum(), x)
    assert_close([x.grad, *seen], [expected, expected])


def test_autograd_grad_leaves_every_grad_alone(fleet):
    model, x = nn.Linear(4, 4), torch.randn(5, 4, requires_grad=True)
    weights, inputs = torch.randn(5, 4), [x, model.bias]
    found = torch.autograd.grad(fleet.layer(model)(x), inputs, weights)
    assert_close(found, torch.autograd.grad(model(x), inputs, weights))
    assert [x.grad, *gradients(model)] == [None] * 3


@pytest.mark.parametrize("kind", ["loss", "layer"])
def test_batched_cotangents_give_the_jacobian(fleet, kind):
    x = torch.randn(2, 3)
    call = fleet.layer(wave) if kind == "layer" else fleet.loss(energy, reduction="none")
    expected = torch.autograd.functional.jacobian(looped(call.fn), x)
    assert_close(torch.autograd.functional.jacobian(call, x, vectorize=True), expected)
    output = call(x.requires_grad_())
    basis = torch.eye(output.numel()).reshape(-1, *output.shape)
    (rows,) = torch.vmap(lambda row: torch.autograd.grad(output, x, row))(basis)
    assert_close(rows.reshape(expected.shape), expected)


def test_batched_cotangents_give_the_hessian(fleet):
    x = torch.randn(2, 3, dtype=torch.float64)
    expected = torch.autograd.functional.hessian(lambda x: sum(map(energy, x)) ** 2, x)
    criterion = fleet.loss(energy, reduction="sum")
    found = torch.autograd.functional.hessian(lambda x: criterion(x) ** 2, x, vectorize=True)
    assert_close(found, expected)


def test_output_may_be_changed_in_place(fleet):
    x = torch.randn(5, 4, requires_grad=True)
    loss = fleet.loss(energy, reduction="sum")(fleet.layer(wave)(x).relu_())
    loss *= 2
    expected = 2 * looped(energy)(looped(wave)(x).relu()).sum()
    assert_close(torch.autograd.grad(loss, x), torch.autograd.grad(expected, x))


def test_saved_tensors_may_be_offloaded(fleet):
    x = torch.randn(5, 4, requires_grad=True)
    with torch.autograd.graph.save_on_cpu():
        loss = fleet.loss(energy)(fleet.layer(wave)(x))
    expected = looped(energy)(looped(wave)(x)).mean()
    assert_close(torch.autograd.grad(loss, x), torch.autograd.grad(expected, x))


def test_inference_mode_gives_inference_tensors_and_training_goes_on(fleet):
    model = nn.Linear(4, 4)
    layer = fleet.layer(model)
    with torch.inference_mode():
        x = torch.randn(5, 4)
        output, loss = layer(x), fleet.loss(energy)(x)
        assert_close([output, loss], [model(x), looped(energy)(x).mean()])
    assert output.is_inference() and loss.is_inference()
    layer(x.clone()).sum().backward()
    assert_close(model.bias.grad, torch.full((4,), 5.0))


@pytest.mark.filterwarnings("ignore:Error detected in")
@pytest.mark.parametrize("kind", ["loss", "layer"])
def test_anomaly_mode_names_the_sample_and_the_operation(fleet, kind):
    x = torch.tensor([[1.0], [0.0], [2.0]], requires_grad=True)
    call = getattr(fleet, kind)(lambda x: (0 * x.sqrt()).sum())
    with torch.autograd.set_detect_anomaly(True):
        call(x + 1).sum().backward()
        with pytest.raises(lossfleet.SampleError, match=r"(?s)sample 1 .*SqrtBackward"):
            call(x).sum().backward()
    call(x).sum().backward()
    assert x.grad.isnan().flatten().tolist() == [False, True, False]
