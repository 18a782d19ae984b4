"""Hundreds of addresses under the usual limit of 1,024 descriptors."""

import contextlib
import platform
import threading

import pytest
import scripts
import zmq
from cluster import refusing

from lossfleet.protocol import messages
from lossfleet.protocol.network import addresses, keys, sockets

pytestmark = pytest.mark.slow

TRAINER = """
import resource, sys, time, lossfleet
resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
folder, key_file, workers = sys.argv[1:]
fleet = lossfleet.connect(f"dir:{folder}", key_file=key_file)
while fleet.workers < int(workers):
    time.sleep(0.1)
print(fleet.workers)
"""


def train(folder, key_file, workers, more=""):
    return scripts.output(TRAINER + more, folder, key_file, workers).split()


@pytest.fixture
def stack():
    with contextlib.ExitStack() as stack:
        yield stack


def test_a_node_is_found_among_400_stale_announcements(node, key_file, tmp_path, stack):
    # The oldest, so that it is tried last.
    addresses.announce(tmp_path, addresses.parse(node.address))
    for _ in range(400):
        addresses.announce(tmp_path, addresses.parse(stack.enter_context(refusing())))
    assert train(tmp_path, key_file, 2, "print(*fleet.map(abs, [-7]))") == ["2", "7"]


def test_one_trainer_reaches_200_nodes(key_file, tmp_path, stack):
    """One socket on 200 ports stands in for them, with another name in each roster."""

    def answer():
        while not over.is_set():
            readable, *_ = zmq.select([zap, port], [], [], 0.02)
            if zap in readable:
                sockets.answer_zap(zap, key)
            if port in readable:
                route = port.recv_multipart()[0]
                roster = messages.Roster(
                    route.hex(), 1, platform.python_version(), "", False, 0, {}
                )
                sockets.send(port, roster, route)

    context, key, over = stack.enter_context(zmq.Context()), keys.read(key_file), threading.Event()
    zap = stack.enter_context(sockets.open_socket(context, zmq.REP))
    port = stack.enter_context(sockets.open_socket(context, zmq.ROUTER))
    zap.bind(sockets.ZAP_ENDPOINT)
    sockets.secure_server(port, key)
    for _ in range(200):
        number = port.bind_to_random_port("tcp://127.0.0.1")
        addresses.announce(tmp_path, addresses.Address("127.0.0.1", number))
    (thread := threading.Thread(target=answer)).start()
    stack.callback(thread.join)
    stack.callback(over.set)
    room = "files = [open(key_file) for _ in range(180)]"
    assert train(tmp_path, key_file, 200, room) == ["200"]
