"""A run that a tape could get wrong is refused with its line, and still runs to its end."""

import collections
import logging
import random
import socket
import subprocess
import sys
import threading
import warnings

import numpy as np
import pytest
import torch
import xxhash
from taping import assert_replays, record, replayer_of
from torch.utils.dlpack import to_dlpack

from lossfleet.loss_workers.tape import Obstacle, Recorder

WEIGHT = torch.ones(3)
ELSEWHERE = torch.ones(3)
OWN_RANDOM, OWN_GENERATOR = random.Random(0), torch.Generator()
NORM = torch.nn.BatchNorm1d(1, affine=False)
LIBRARY = torch.library.Library("taping", "DEF")
LIBRARY.define("twice(Tensor x) -> Tensor")
LIBRARY.impl("twice", lambda x: x * 2, "CPU")


class Wrapped(torch.Tensor):
    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return torch.zeros(3)


WRAPPED = torch.zeros(3).as_subclass(Wrapped)


def read_a_file(_):
    with open(__file__) as file:
        return file.read(1)


def use_a_socket(_):
    for end in socket.socketpair():
        end.close()


def write_through_numpy(x):
    torch.from_numpy(np.zeros(3, np.float32)).add_(x)


def change_an_array_later(x):
    array = np.zeros(3)
    tensor = torch.from_numpy(array)
    array[0] = 1
    return tensor + x


def catch_an_error(x):
    try:
        torch.linalg.cholesky(-x.diag())
    except torch.linalg.LinAlgError:
        return


def read_a_stale_view(x):
    view = x[x.argmax()]
    x.add_(1)
    return view + 1


def write_a_view_back_elsewhere(x):
    place = x.argmax()
    view = x[place].add_(1)
    place -= 1
    x[place] = view


def rebind_data(_):
    WEIGHT.data = torch.ones(3)


REFUSED = [
    (lambda x: x.numpy(), ".numpy()"),
    (lambda x: x.tolist(), ".tolist()"),
    (lambda x: list(map(torch.Tensor.tolist, [x])), ".tolist()"),
    (lambda x: torch.tensordot(x, x, torch.tensor([[0], [0]])), ".tolist()"),
    (lambda x: x.data_ptr(), "data_ptr"),
    (lambda x: x.untyped_storage(), "storage"),
    (lambda x: np.asarray(x), "NumPy array"),
    (lambda x: np.exp(x), "NumPy array"),
    (lambda x: np.from_dlpack(x), "DLPack"),
    (lambda x: to_dlpack(x), "DLPack"),
    (lambda x: f"{x[0]:.2f}", "formats"),
    (lambda x: str(x), "formats"),
    (lambda x: x.apply_(abs), "apply_"),
    (lambda x: torch.tensor([x[0], x[1]]), "torch.stack"),
    (lambda x: torch.as_tensor(data=[[x[0]]]), "torch.stack"),
    (lambda x: torch.Tensor([x[0], x[1]]), "torch.stack"),
    (lambda x: x.new_tensor([x[0]]), "torch.stack"),
    (lambda x: x[:, None][[x.argmax(), x.argmin()], 0], "torch.stack"),
    (lambda x: xxhash.xxh3_64_digest(b""), "native code"),
    (lambda x: x + ELSEWHERE, "not given"),
    (lambda x: x + torch.frombuffer(bytearray(12), dtype=torch.float32), "not given"),
    (lambda x: WEIGHT[:1].mul_(1), "shared"),
    (lambda x: WEIGHT.fmod_(2), "shared"),
    (lambda x: WEIGHT.squeeze_(), "shared"),
    (rebind_data, "shared"),
    (
        lambda x: torch.batch_norm(
            x[:, None], None, None, *list(NORM.buffers())[:2], True, 0.1, 0.1, False
        ),
        "shared",
    ),
    (lambda x: torch.ops.taping.twice(x), "taping::twice"),
    (lambda x: x + WRAPPED, "Wrapped"),
    (lambda x: x.to_sparse(), "sparse"),
    (lambda x: torch.add(x, x, out=torch.empty(0)), "out="),
    (lambda x: torch.tensor(np.random.rand(3)), "NumPy's generator"),
    (lambda x: random.random(), "random"),
    (lambda x: OWN_RANDOM.gauss(0, 1), "random"),
    (lambda x: np.random.default_rng(), "random bytes"),
    (lambda x: torch.rand(3, generator=OWN_GENERATOR), "generator of its own"),
    (lambda x: torch.default_generator.manual_seed(1), "generators"),
    (read_a_file, "file"),
    (use_a_socket, "socket"),
    (lambda x: subprocess.run(["true"], check=True), "process"),
    (lambda x: threading.Thread(target=int).start(), "thread"),
    (write_through_numpy, "NumPy array"),
    (change_an_array_later, "changes a NumPy array"),
    (catch_an_error, "gets an error"),
    (lambda x: x[x.argmax()].add_(1) + x, "writes into that view"),
    (write_a_view_back_elsewhere, "writes into that view"),
    (lambda x: WEIGHT[x.argmax()].add_(1), "shared"),
    (lambda x: torch.tensor(collections.deque([x[0]])), "torch.stack"),
    (read_a_stale_view, "while that view lives"),
]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("action", "cause"), REFUSED)
def test_a_refusal_names_its_line_and_lets_fn_finish(action, cause):
    x = torch.tensor([1.0, 3.0, 2.0])
    recorder = Recorder([x], [WEIGHT, *NORM.buffers()])
    with recorder:
        action(x)
        value = torch.ones(2).sum()
    obstacle = recorder.tape([value])
    assert value == 2
    assert cause in obstacle.cause
    assert obstacle.file == __file__
    assert obstacle.line in {line for _, _, line in action.__code__.co_lines()}
    assert sys.getprofile() is None


@pytest.mark.parametrize(
    "read", [lambda g: g.numpy()[0], lambda g: g.tolist()[0], lambda g: torch.tensor([g[0]])]
)
def test_a_backward_that_reads_memory_is_refused(read):
    class Scale(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x * 2

        @staticmethod
        def backward(ctx, grad):
            return grad * read(grad)

    obstacle = record(Scale.apply, torch.rand(3))
    assert obstacle.line == read.__code__.co_firstlineno


def test_a_draw_from_numpy_that_becomes_a_number_is_refused():
    assert "NumPy's generator" in record(lambda x: x * np.random.rand(), torch.rand(3)).cause


def test_an_error_of_fn_passes_and_leaves_no_tape():
    recorder = Recorder([])
    with pytest.raises(KeyError), recorder:
        raise KeyError
    assert recorder.tape([]) == Obstacle("raises KeyError")
    assert torch.ones(2).tolist() == [1, 1] and sys.getprofile() is None


def test_a_sample_that_is_too_long_is_refused():
    def long(x):
        for _ in range(100):
            x = x.sin()
        return x

    assert "too long" in record(long, torch.rand(50), max_bytes=50_000).cause


def test_imports_warnings_logs_and_prints_are_no_obstacle(tmp_path, monkeypatch):
    (tmp_path / "imported_late.py").write_text("SCALE = 2")
    monkeypatch.syspath_prepend(tmp_path)

    def chatty(x):
        from imported_late import SCALE

        warnings.warn("careful", stacklevel=1)
        logging.getLogger("taping").error("noted")
        print("working")
        return x * SCALE * torch.from_numpy(np.linspace(0, 1, 3))

    with pytest.warns(UserWarning, match="careful"):
        assert_replays(replayer_of(chatty, torch.rand(3)), chatty, torch.rand(3))
