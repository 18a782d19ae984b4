"""Only the key's holders get to run anything, and under --only just the names given."""

import logging
import os
import traceback
import typing

import pytest
import torch
import zmq
from cluster import command, report
from nodes import serving

import lossfleet
from lossfleet.protocol import messages
from lossfleet.protocol.network import keys, sockets


@pytest.fixture
def other_key(tmp_path):
    keys.create(tmp_path / "other")
    return tmp_path / "other"


def greet(node, **options):
    """Says hello from a bare socket. Returns the answer, or None if the node hangs up."""
    with zmq.Context() as context, sockets.open_socket(context, zmq.DEALER) as socket:
        for name, value in options.items():
            setattr(socket, name, value)
        with socket.get_monitor_socket(zmq.EVENT_DISCONNECTED) as monitor:
            socket.connect(f"tcp://{node.address}")
            sockets.send(socket, messages.Hello(trainer=False))
            readable, *_ = zmq.select([socket, monitor], [], [], 60)
            socket.disable_monitor()
            assert readable
            return messages.decode(sockets.receive(socket)) if socket.poll(0) else None


def test_a_missing_key_is_an_error_that_names_the_node_and_the_file(node, tmp_path):
    with pytest.raises(lossfleet.AuthenticationError, match=f"{node.address}.*no key file at"):
        lossfleet.connect(node.address, key_file=tmp_path / "missing")


def test_a_node_with_another_key_is_refused_without_waiting(node, remote, other_key):
    with pytest.raises(lossfleet.AuthenticationError, match=f"{node.address}.*key in {other_key}"):
        lossfleet.connect(node.address, key_file=other_key, wait=float("inf"))
    assert remote.map(abs, [-1]) == [1]


def test_status_with_a_wrong_key_learns_nothing(node, other_key):
    entry = report(node.address, other_key)
    assert entry.keys() == {"address", "error"}
    assert "key" in entry["error"]


def test_there_is_no_plain_mode(node):
    assert greet(node) is None


def test_knowing_the_nodes_public_key_is_not_enough(node, key_file, other_key):
    def greet_as(client):
        return greet(
            node,
            curve_serverkey=keys.read(key_file).node_public,
            curve_publickey=keys.read(client).trainer_public,
            curve_secretkey=keys.read(client).trainer_secret,
        )

    assert greet_as(other_key) is None
    assert greet_as(key_file).workers == 2


@pytest.mark.slow
def test_keys_never_reach_logs(key_file, other_key, caplog, capfd):
    caplog.set_level(logging.DEBUG)
    with serving("--workers", 1, "--key-file", key_file) as node:
        with pytest.raises(lossfleet.AuthenticationError) as refusal:
            lossfleet.connect(node.address, key_file=other_key)
        with lossfleet.connect(node.address, key_file=key_file, retries=1) as fleet:
            with pytest.raises(lossfleet.WorkerCrashError) as crash:
                fleet.map(os._exit, [1])
            shown = [node.line, repr(fleet), repr(fleet.stats()), repr(keys.read(key_file))]
            shown += fleet.map(lambda _: repr(dict(os.environ)), [0])
        shown.append(command("status", node.address, "--key-file", key_file, "--json").output)
    shown += traceback.format_exception(refusal.value) + traceback.format_exception(crash.value)
    text = "".join([*shown, caplog.text, *capfd.readouterr()])
    assert "restarting a worker" in text
    for path in (key_file, other_key):
        key = keys.read(path)
        secrets = [path.read_text()[16:48], key.node_secret.decode(), key.trainer_secret.decode()]
        assert not [secret for secret in secrets if secret in text]


class Leaves:
    """Unpickling one makes a folder."""

    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


LISTED = "torch.nn.functional:huber_loss"


@pytest.fixture(scope="module")
def restricted(key_file):
    only = "--only", LISTED, "--only", "builtins:len"
    with (
        serving("--workers", 1, "--key-file", key_file, *only) as node,
        lossfleet.connect(node.address, key_file=key_file) as fleet,
    ):
        yield fleet


@pytest.mark.slow
def test_only_runs_a_listed_name(restricted):
    pred, target = torch.randn(4, 3, requires_grad=True), torch.randn(4, 3)
    loss = restricted.loss(LISTED)(pred, target, delta=0.5)
    expected = torch.nn.functional.huber_loss(pred, target, delta=0.5)
    torch.testing.assert_close(loss, expected)
    torch.testing.assert_close(*(torch.autograd.grad(each, pred) for each in (loss, expected)))


class Pair(typing.NamedTuple):
    """Each version of Python gives such a class other attributes."""

    first: torch.Tensor
    second: float = 0.0


@pytest.mark.slow
def test_only_takes_a_typed_named_tuple(restricted):
    pairs = Pair(torch.ones(2), torch.zeros(2))
    assert restricted.map("builtins:len", pairs) == [2, 2]
    assert restricted.map("builtins:len", [Pair(torch.ones(3))]) == [2]


@pytest.mark.slow
@pytest.mark.parametrize(
    "call",
    [
        lambda fleet, x, path: fleet.map("os:mkdir", [path]),
        lambda fleet, x, path: fleet.map(os.mkdir, [path]),
        lambda fleet, x, path: fleet.map(lambda _: os.mkdir(path), x),
        lambda fleet, x, path: fleet.map(LISTED, x, [Leaves(path)]),
        lambda fleet, x, path: fleet.map(LISTED, x, x, delta=Leaves(path)),
        lambda fleet, x, path: fleet.map(LISTED, x, x, delta=fleet.share(Leaves(path))),
        lambda fleet, x, path: fleet.map(LISTED, x, x, a=fleet.per_worker("os:getpid")),
        lambda fleet, x, path: fleet.layer(LISTED, grad="os:getpid")(x, x),
    ],
    ids=["name", "function", "lambda", "item", "keyword", "shared", "factory", "vjp"],
)
def test_only_runs_and_unpickles_nothing_else(call, restricted, tmp_path):
    with pytest.raises(lossfleet.SampleError, match="--only"):
        call(restricted, torch.ones(1, 2), str(tmp_path / "trace"))
    assert not (tmp_path / "trace").exists()
    assert restricted.map(LISTED, torch.ones(1, 2), torch.ones(1, 2)) == [0]
