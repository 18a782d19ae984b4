"""What a replay gives, and where it stops."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from taping import assert_replays, assert_same, calls_in, leaves, record, replay, replayer_of
from torch import nn, tensor
from torch.nn.utils.rnn import pack_padded_sequence

from lossfleet.loss_workers.tape import Obstacle, Recorder, Replayer, Tape
from lossfleet.loss_workers.tape.recording import call_passes


class Clip(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(ctx, grad):
        (x,) = ctx.saved_tensors
        return grad * 2 * x if x.max() < 5 else grad


def packed_total(x):
    lengths = torch.stack([x[0].long() + 1, tensor(1)])
    return pack_padded_sequence(torch.outer(x, x[:2])[..., None], lengths).data.sum()


# A function; inputs to record, to replay, and to stop at; and the cause.
GUARDED = [
    (lambda x: x * 2 if x.sum() > 0 else x, [1.0, 2.0], [3.0, 1.0], [-3.0, 1.0], "another branch"),
    (lambda x: x * x[0].item(), [1.0, 2.0], [1.0, 5.0], [2.0, 2.0], "Python number"),
    (lambda x: 1 / (x * x[0].item()), [0.0, 2.0], [0.0, 5.0], [-0.0, 2.0], "Python number"),
    (lambda x: x[: int(x[0])], [1.0, 2.0], [1.0, 5.0], [2.0, 2.0], "Python number"),
    (lambda x: x[x > 0], [1.0, -2.0], [-1.0, 5.0], [2.0, 2.0], "from index"),
    (lambda x: x.nonzero(), [1.0, 0.0], [0.0, 5.0], [2.0, 2.0], "from nonzero"),
    (lambda x: x * x.equal(x.flip(0)), [1.0, 0.0], [0.0, 5.0], [2.0, 2.0], "from equal"),
    (Clip.apply, [1.0, 2.0], [3.0, 1.0], [9.0, 1.0], "another branch"),
    (lambda i: torch.arange(3.0)[i], [0, 1], [-3, 2], [0, 3], "out of range"),
    (lambda i: torch.arange(3.0)[i[0]], [0, 1], [-3, 2], [-4, 0], "out of range"),
    (lambda i: (torch.ones(3)[i], i)[1], [0, 1], [2, 2], [0, 3], "out of range"),
    (lambda i: torch.arange(9000.0)[i], [0, 1], [8999, 2], [0, 9000], "from index"),
    (lambda i: torch.arange(3.0).gather(0, i), [0, 1], [2, 2], [0, -1], "out of range"),
    (lambda i: F.cross_entropy(torch.eye(2), i), [0, 1], [-100, 0], [0, 2], "out of range"),
    (lambda i: F.one_hot(i, 3), [0, 1], [2, 2], [0, 3], "out of range"),
    (lambda i: 6 // i, [1, 2], [-4, 5], [0, 1], "by zero"),
    (lambda i: i * i, [1, 2], [2**26, 5], [2**27, 1], "2**53"),
    (lambda i: i + 0, [1, 2], [2**53 - 1, 5], [2**53 + 1, 1], "2**53"),
    (lambda x: x.long(), [1.0, 2.0], [-1.5, 2.5], [np.nan, 1.0], "2**53"),
    (lambda i: torch.arange(5).tensor_split(i)[0], [1, 2], [1, 2], [2, 3], "Python number"),
    (packed_total, [1.0, 2.0, 3.0], [1.5, 4.0, 3.0], [2.0, 2.0, 3.0], "Python number"),
    (lambda x: torch.linalg.cholesky(x.diag()), [1.0, 2.0], [1e-9, 1e9], [1.0, -1.0], "singular"),
    (lambda x: x.diag().inverse(), [1.0, 2.0], [1e-9, 1e9], [1.0, 0.0], "singular"),
]


@pytest.mark.parametrize(("fn", "recorded", "alike", "different", "cause"), GUARDED)
def test_a_replay_stops_where_the_sample_goes_another_way(fn, recorded, alike, different, cause):
    replayer = replayer_of(fn, tensor(recorded))
    stop = replay(replayer, tensor(different))
    assert isinstance(stop, Obstacle) and cause in stop.cause
    assert stop.file == __file__ or cause == "2**53"
    assert_replays(replayer, fn, tensor(alike))


def test_a_stop_names_the_branch_that_went_otherwise():
    def branches(x):
        assert x[0] > 0
        assert x[1] > 0
        return x

    replayer, first = replayer_of(branches, torch.ones(2)), branches.__code__.co_firstlineno
    assert replay(replayer, tensor([-1.0, 1.0])).line == first + 1
    assert replay(replayer, tensor([1.0, -1.0])).line == first + 2


def test_large_integers_of_the_recorded_sample_stay_in_torch():
    def hashed(i):
        return (i * 6364136223846793005 + 1) % 7, i + 2**60

    assert_replays(replayer_of(hashed, tensor([5, 2**60])), hashed, tensor([2**62 + 1, 3]))


@pytest.mark.parametrize("width", [4, 32, 200])
def test_shared_weights_are_inputs_and_get_gradients(width):
    network = nn.Sequential(
        nn.Linear(3, width), nn.Tanh(), nn.Linear(width, width), nn.GELU(), nn.LayerNorm(width)
    )
    cell = nn.GRUCell(width, 3)
    shared = [*network.parameters(), *cell.parameters()]

    def rollout(controls):
        state = torch.zeros(3)
        for control in controls:
            state = cell(network(state + control), state)
        return state.square().sum()

    replayer = replayer_of(rollout, torch.rand(4, 3), shared=shared)
    for _ in range(2):
        for parameter in shared:
            parameter.data.mul_(0.9)
        assert_replays(replayer, rollout, torch.rand(4, 3), shared=shared)


def test_every_in_place_form_is_an_operator():
    for form in call_passes._IN_PLACE_FORMS.values():
        name, overload = form.split(".")
        assert overload in getattr(torch.ops.aten, name).overloads()


def test_draws_are_those_of_the_plain_run():
    def noisy(x):
        torch.rand(2)
        return F.dropout(x, 0.5) + torch.randn_like(x)

    x = torch.rand(6)
    tape = record(noisy, x)
    torch.manual_seed(3)
    arrays, after = replay(Replayer(tape), x), torch.rand(1)
    torch.manual_seed(3)
    assert_same(arrays[:1], [noisy(x)])
    assert after == torch.rand(1)
    assert tape.draws and not record(torch.sin, x).draws


def test_inference_mode_leaves_no_operator_whole():
    def fn(x):
        return F.linear(x.T.reshape(2, 3), x.double().float()).square() if x.sum() > 0 else x

    with torch.inference_mode():
        tape = record(fn, torch.rand(2, 3))
        assert calls_in(tape) == []
        assert_replays(Replayer(tape), fn, torch.rand(2, 3))


def test_a_layer_replays_in_both_directions():
    def layer(x):
        return x.cumsum(0).tanh().sort().values

    (x,), cotangent = leaves([torch.rand(5)]), torch.ones(5)
    recorder = Recorder([x])
    with recorder:
        output = layer(x)
    forward = recorder.tape([output])
    recorder.add_inputs([cotangent])
    with recorder:
        gradients = torch.autograd.grad(output, x, cotangent)
    backward = recorder.tape(gradients)

    (x,), cotangent = leaves([torch.randn(5)]), torch.randn(5)
    assert_same(replay(Replayer(forward), x), [layer(x)])
    assert_same(
        replay(Replayer(backward), x, cotangent), torch.autograd.grad(layer(x), x, cotangent)
    )


LAYOUTS = [
    lambda base: [base[1], base[2]],
    lambda base: [base.T[:, :3], base[:3].T],
    lambda base: [base[::2, 1], base[0, :2]],
    lambda base: [base[0, :1].expand(4), base[1].clone()],
    lambda base: [base[:0], base[:0].clone()],
]


@pytest.mark.parametrize("lay_out", LAYOUTS)
def test_inputs_may_be_views_of_one_tensor_and_are_never_written(lay_out):
    def fn(x, y):
        y += 1
        return x * y, x.sort(0).values

    inputs = lay_out(torch.rand(4, 4))
    recorder = Recorder(inputs)
    with recorder:
        outputs = fn(*inputs)
    base = torch.rand(4, 4)
    arrays = [np.array(each.numpy(), order="F") for each in lay_out(base)]
    for array in arrays:
        array.flags.writeable = False
    assert_same(Replayer(recorder.tape(outputs)).run(arrays), fn(*lay_out(base)))


def test_an_input_recorded_as_expanded_must_be_so_again():
    x = torch.ones(1).expand(3)
    recorder = Recorder([x])
    with recorder:
        total = x.sum()
    assert "overlap" in replay(Replayer(recorder.tape([total])), torch.rand(3)).cause


def test_results_outlive_the_next_replay():
    replayer = replayer_of(lambda x: (x, x.sin(), x.sort().values), torch.rand(3))
    x = np.float32([3, 1, 2])
    first = replayer.run([x])
    kept = [array.copy() for array in first]
    x[:] = 0
    replayer.run([x])
    assert all((array == copy).all() for array, copy in zip(first, kept, strict=True))


@pytest.mark.parametrize("arrays", [[], [np.zeros(4, np.float32)], [np.zeros(3)]])
def test_other_arrays_than_were_recorded_raise(arrays):
    with pytest.raises(ValueError, match="the tape"):
        replayer_of(torch.sin, torch.rand(3)).run(arrays)


def test_a_loop_over_elements_is_linear_and_reuses_its_registers():
    def loop(x):
        level = torch.zeros(())
        for day in range(len(x)):
            level = 0.5 * level + x[day]
        return level

    short, long = record(loop, torch.rand(50)), record(loop, torch.rand(200))
    assert calls_in(long) == [] and len(long.program) < 4.2 * len(short.program)
    # One for each element and one for its gradient.
    assert long.register_count < 2 * 200 + 10


def test_dead_and_repeated_instructions_are_dropped():
    def wasteful(i):
        i.cos()
        return i.sin() + i.sin() * torch.ones(5).exp().log().round()

    def lean(i):
        sine = i.sin()
        return sine + sine

    i = torch.arange(5)
    assert len(record(wasteful, i).program) == len(record(lean, i).program)


def test_a_saved_tape_is_mapped_and_holds_constants_and_arguments(tmp_path):
    table = np.random.rand(5000)

    def fn(x):
        spectrum = torch.fft.fft(x.to(torch.float16).float()) * 1j
        return spectrum.abs(), F.gelu(x, approximate="tanh"), torch.from_numpy(table).sum() * x

    recorded = record(fn, torch.rand(4))
    assert "gelu.default" in calls_in(recorded)
    recorded.save(tmp_path / "tape")
    tape = Tape.load(tmp_path / "tape")
    assert not tape.program.flags.writeable and not tape.program.flags.owndata
    assert_replays(Replayer(tape), fn, torch.rand(4))


@pytest.mark.parametrize("keep", [0, 5, 40, -70])
def test_a_truncated_file_is_no_tape(tmp_path, keep):
    path = tmp_path / "tape"
    record(torch.sin, torch.rand(30)).save(path)
    path.write_bytes(path.read_bytes()[:keep])
    with pytest.raises(ValueError, match="not a whole tape"):
        Tape.load(path)
