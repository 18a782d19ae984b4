"""What the tests of many machines share: the command, held samples, stand-ins and namespaces."""

import contextlib
import functools
import os
import platform
import socket
import subprocess
import sys
import threading

import pytest
import zmq
from click.testing import CliRunner
from mishaps import until

from lossfleet.loss_workers.cli import main
from lossfleet.loss_workers.node import status
from lossfleet.protocol import messages
from lossfleet.protocol.network import addresses, keys, sockets

_INSIDE = "LOSSFLEET_TEST_ISOLATED"
# Its own network, mounts, host name and processes. All of them end with it.
_UNSHARE = ["unshare", "-rnmupf", "--kill-child", "--mount-proc"]


def command(*arguments):
    """Runs `lossfleet` in this process, where it must not get as far as serving."""
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


def report(address, key_file):
    (entry,) = status.survey([addresses.parse(address)], keys.read(key_file))
    return entry


def named(name):
    """The environment of a node whose samples can tell where they run."""
    return {**os.environ, "NODE_NAME": name}


def where(_=None):
    return os.environ.get("NODE_NAME", "shared")


def hold(folder):
    """Leaves its node's name in the folder, then waits for a file called `go`."""
    (folder / where()).touch()
    until((folder / "go").exists, seconds=150)
    return where()


@contextlib.contextmanager
def refusing():
    """An address that is ours, and where nothing listens."""
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{reserved.getsockname()[1]}"


@contextlib.contextmanager
def stand_in(key_file, version=messages.VERSION, **fields):
    """The address of something that holds the key, and answers every message with a roster."""
    roster = messages.Roster(os.urandom(8).hex(), 1, platform.python_version(), "2", False, 0, {})
    reply = bytearray(messages.encode(roster._replace(**fields))[0])
    reply[1] = version
    key, stop = keys.read(key_file), threading.Event()

    def answer():
        while not stop.is_set():
            readable, *_ = zmq.select([zap, port], [], [], 0.02)
            if zap in readable:
                sockets.answer_zap(zap, key)
            if port in readable:
                port.send_multipart([port.recv_multipart()[0], reply])

    with zmq.Context() as context, context.socket(zmq.REP) as zap:
        zap.bind(sockets.ZAP_ENDPOINT)
        with context.socket(zmq.ROUTER) as port:
            port.linger = 0
            sockets.secure_server(port, key)
            number = port.bind_to_random_port("tcp://127.0.0.1")
            thread = threading.Thread(target=answer)
            thread.start()
            try:
                yield f"127.0.0.1:{number}"
            finally:
                stop.set()
                thread.join()


def run(*words):
    subprocess.run(list(map(str, words)), check=True)


@functools.cache
def _can_isolate():
    try:
        probe = subprocess.run([*_UNSHARE, "ip", "link", "set", "lo", "up"], capture_output=True)
    except FileNotFoundError:
        return False
    return probe.returncode == 0


def isolated(test):
    """Runs the test in a new pytest, in namespaces whose only network is loopback."""
    if os.environ.get(_INSIDE):
        return pytest.mark.timeout(400)(test)

    def outside(request, tmp_path):
        if not _can_isolate():
            pytest.skip("needs network namespaces")
        # The shell stays, as the process that reaps orphans.
        shell = ["sh", "-c", 'ip link set lo up && "$@"; exit $?', "sh"]
        inner = [sys.executable, "-m", "pytest", "-p", "no:cacheprovider", request.node.nodeid]
        done = subprocess.run(
            [*_UNSHARE, *shell, *inner, "-rs", f"--basetemp={tmp_path}"],
            cwd=request.config.rootpath,
            env={**os.environ, _INSIDE: "1"},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        assert done.returncode == 0, done.stdout
        if "1 passed" not in done.stdout:
            pytest.skip(done.stdout)

    return pytest.mark.slow(pytest.mark.timeout(450)(outside))


def own_names(folder):
    """For an isolated test: the hosts file that every name is now looked up in."""
    assert os.environ.get(_INSIDE)
    os.environ["RESOLV_MULTI"] = "on"
    for name, text in {"hosts": "127.0.0.1 localhost\n", "nsswitch.conf": "hosts: files\n"}.items():
        (folder / name).write_text(text)
        run("mount", "--bind", folder / name, f"/etc/{name}")
    return folder / "hosts"
