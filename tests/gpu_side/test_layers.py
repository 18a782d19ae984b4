import gc
import os
import sys
import time

import numpy as np
import pytest
import torch
from plain import assert_same, leaf, loop
from torch.autograd import gradcheck, gradgradcheck
from torch.nn.utils.rnn import pack_sequence
from torch.testing import assert_close

from lossfleet import FleetError, SampleError


def recur(signal, decay=0.5):
    states = [signal[0]]
    for value in signal[1:]:
        states.append(torch.tanh(decay * states[-1] + value))
    return torch.stack(states)


class Exp(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        result = torch.from_numpy(np.exp(x.detach().numpy()))
        ctx.save_for_backward(result)
        return result

    @staticmethod
    def backward(ctx, weight):
        return weight * ctx.saved_tensors[0]


def exp_vjp(weight, output, x):
    return weight * output


@pytest.mark.parametrize("shape", [(5, 4), (3, 4, 9000)])
def test_a_layer_in_mid_network_matches_the_plain_loop(fleet, shape):
    x, decay = leaf(*shape), leaf()
    ours = fleet.layer(recur)(x.sin(), decay=decay).relu_()
    assert_same(ours, loop(recur, x.sin(), decay=decay).relu(), [x, decay])


def test_batch_dims_runs_a_custom_function_over_every_slice(fleet):
    x, gains = leaf(3, 2, 4), [[1, 2], [3, 4], [5, 6]]
    ours = fleet.layer(lambda x, gain: Exp.apply(x) * gain, batch_dims=2)(x, gains)
    assert_same(ours, x.exp() * torch.tensor(gains)[..., None], [x])


def test_structured_integer_and_unused_outputs(fleet):
    def fn(x):
        return {"best": x.max(0), "pair": (x.cos(), x.detach()), "count": len(x), "none": None}

    x = leaf(4, 3)
    ours = fleet.layer(fn)(x)
    assert ours.pop("none") is None
    assert_close(ours.pop("count"), torch.tensor([3] * 4))
    assert_same(
        (ours["best"].values, ours["best"].indices, ours["pair"]),
        (*x.max(1), (x.cos(), x.detach())),
        [x],
    )
    assert_same(ours["pair"][0], x.cos(), [x])


@pytest.mark.parametrize("lengths", [(5, 3, 3, 1), (2, 5, 1, 4)])
def test_packed_sequences_come_in_their_original_order(fleet, lengths):
    sequences = [leaf(n, 2) for n in lengths]
    packed = pack_sequence(sequences, enforce_sorted=lengths[0] == 5)
    assert_same(fleet.layer(recur, stack=False)(packed), list(map(recur, sequences)), sequences)


def test_unstacked_samples_that_nothing_uses_get_no_gradient(fleet):
    sequences = [leaf(n) for n in (2, 3, 4)]
    assert_same(fleet.layer(recur, stack=False)(sequences)[1], recur(sequences[1]), sequences)


def test_outputs_that_differ_in_dtype_or_key_order_still_stack(fleet):
    def fn(x, odd):
        return {"b": x.float(), "a": 2 * x} if odd else {"a": 2 * x, "b": x}

    x = leaf(4, 2)
    plain = {"a": 2 * x, "b": torch.stack([x[0], x[1].float(), x[2], x[3].float()])}
    assert_same(fleet.layer(fn)(x, [0, 1, 0, 1]), plain, [x])


def test_outputs_that_cannot_be_stacked_name_both_samples(fleet):
    with pytest.raises(
        SampleError, match=r"sample 0 gave shape \(2,\), but sample 2 .*stack=False"
    ):
        fleet.layer(torch.sin)([leaf(2), leaf(2), leaf(3)])


@pytest.mark.parametrize("half", [torch.float16, torch.bfloat16])
def test_outputs_go_back_to_the_inputs_half_type(fleet, half):
    x = leaf(3, 4, dtype=half)
    assert_same(fleet.layer(recur)(x), loop(recur, x.float()).to(half), [x])


def test_an_empty_batch_cannot_be_stacked(local):
    assert local.layer(recur, stack=False)(leaf(0, 3)) == []
    with pytest.raises(ValueError, match="stack=False"):
        local.layer(recur)(leaf(0, 3))


def test_a_vjp_differentiates_numpy_code(fleet):
    def fn(x, y, scale):
        x *= scale
        return x * y, np.argmax(x)

    def vjp(weights, output, x, y, scale):
        assert isinstance(weights[0], np.ndarray) and output[1] == np.argmax(x)
        return weights[0] * x * scale, weights[0] * y * scale

    x, y = leaf(4, 3), leaf(4, 3)
    ours = fleet.layer(fn, grad=vjp, argnums=(1, 0), numpy=True)(x, y, scale=2.0)
    assert_same(ours, (2 * x * y, x.argmax(1)), [x, y])


def test_a_vjp_may_be_nonlinear_in_grad_output(fleet):
    x, weights = leaf(4, 3), leaf(4, 3).detach()
    fleet.layer(torch.sign, grad=lambda weight, output, x: weight**3)(x).backward(weights)
    assert_close(x.grad, weights**3)


def test_a_vjp_of_the_wrong_shape_names_the_sample(fleet):
    layer = fleet.layer(lambda x, i: x, grad=lambda weight, _, x, i: weight[: 1 if i == 2 else 3])
    with pytest.raises(SampleError, match=r"sample 2 failed in backward.*the vjp.*shape \(3,\)"):
        layer(leaf(4, 3), range(4)).sum().backward()


def test_one_layer_may_run_several_times_before_backward(fleet):
    x, decay, layer = leaf(4, 3), leaf(), fleet.layer(recur)
    ours, plain = x, x
    for step in range(1, 4):
        ours, plain = layer(ours, decay=decay / step), loop(recur, plain, decay=decay / step)
    assert_same(ours, plain, [x, decay])


def test_backward_uses_the_kept_graph(fleet, tmp_path):
    def noted(x):
        with open(tmp_path / "runs", "a") as file:
            file.write(".")
        return x * torch.rand(3)

    x = leaf(5, 3)
    output = fleet.layer(noted)(x)
    output.sum().backward(retain_graph=True)
    output.sum().backward()
    assert_close(x.grad, 2 * (output / x))
    assert (tmp_path / "runs").read_text() == "." * 5


class Witness(torch.autograd.Function):
    """Leaves a file for as long as its graph lives."""

    @staticmethod
    def forward(ctx, x, folder):
        import tempfile

        ctx.file = tempfile.NamedTemporaryFile(dir=folder)  # noqa: SIM115
        return x.clone()

    @staticmethod
    def backward(ctx, weight):
        return weight, None


@pytest.mark.parametrize("ending", ["backward", "dropped"])
def test_workers_drop_their_graphs_with_the_trainers(fleet, tmp_path, ending):
    gc.disable()
    try:
        output = fleet.layer(lambda x: Witness.apply(x, tmp_path))(leaf(4, 3))
        assert len(os.listdir(tmp_path)) == 4
        if ending == "backward":
            output.sum().backward()
        else:
            del output
        deadline = time.monotonic() + 20
        while os.listdir(tmp_path) and time.monotonic() < deadline:
            time.sleep(0.01)
        assert not os.listdir(tmp_path)
    finally:
        gc.enable()


def test_a_recomputed_output_that_differs_raises(fleet):
    # A loss keeps no graph, so its second derivative has to run the samples again.
    x = leaf(3, 2)
    loss = fleet.loss(lambda x: (x * (time.time_ns() % 1_000_003)).square().sum())(x)
    (gradient,) = torch.autograd.grad(loss, x, create_graph=True)
    with pytest.raises(SampleError, match="had to run again for backward, and gave another output"):
        gradient.sum().backward()


def test_a_cut_layer_warns(local):
    with pytest.warns(UserWarning, match="a vjp as grad"):
        assert not local.layer(lambda x: x.detach().numpy())(leaf(2, 2)).requires_grad


def test_a_result_that_is_no_tensor_names_its_type(local):
    with pytest.raises(SampleError, match="type module; a layer must return"):
        local.layer(lambda x: sys)(leaf(2, 2))


@pytest.mark.parametrize("kind", ["layer", "ragged", "mean", "none"])
def test_first_and_second_derivatives_pass_gradcheck(fleet, kind):
    def fn(x, decay):
        return recur(x, decay) if kind in ("layer", "ragged") else recur(x, decay).square().sum()

    options = {"layer": {}, "ragged": {"stack": False}}.get(kind)
    call = fleet.loss(fn, reduction=kind) if options is None else fleet.layer(fn, **options)

    def run(x, decay):
        if kind == "ragged":
            return tuple(call([x[0], x[1, :2]], decay=decay))
        return call(x, decay=decay)

    assert gradcheck(run, (leaf(2, 3), leaf()))
    assert gradgradcheck(run, (leaf(2, 3), leaf()))


@pytest.mark.parametrize("kind", ["loss", "layer"])
def test_a_gradient_penalty_and_a_third_derivative_match_the_plain_loop(fleet, kind):
    model, x = torch.nn.Linear(3, 3).double(), leaf(4, 3)

    def score(row):
        return model(row).tanh().prod()

    def penalised(value):
        for _ in range(2):
            gradients = torch.autograd.grad(value, [x, model.weight], create_graph=True)
            value = value + sum(gradient.square().sum() for gradient in gradients)
        return value

    ours = penalised(getattr(fleet, kind)(score)(x).mean())
    assert_same(ours, penalised(loop(score, x).mean()), [x, *model.parameters()])


def test_a_hand_written_gradient_cannot_be_differentiated_again(fleet):
    x = leaf(3, 2)
    returned = fleet.loss(lambda x: (x.exp().sum(), x.exp()), grad="returned", reduction="sum")
    for output in (returned(x), fleet.layer(torch.exp, grad=exp_vjp)(x).sum()):
        (gradient,) = torch.autograd.grad(output, x, create_graph=True)
        assert_close(gradient, x.exp())
        with pytest.raises(FleetError, match="cannot be differentiated again"):
            gradient.sum().backward()
