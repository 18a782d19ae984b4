"""What `connect` waits for, what it gives up on, and what it says."""

import platform
import socketserver
import threading

import msgpack
import pytest
import zmq
from cluster import refusing, report, stand_in
from mishaps import until

import lossfleet
from lossfleet.gpu_side.client.links.discovery import Found
from lossfleet.gpu_side.client.links.reconnect import Outages
from lossfleet.protocol import messages
from lossfleet.protocol.network import addresses, keys, sockets
from lossfleet.protocol.network.addresses import Address

FOREVER = float("inf")


def test_no_node_is_awaited_aloud_and_then_named(key_file, tmp_path, capsys):
    with refusing() as address, pytest.raises(lossfleet.ConnectError) as caught:
        lossfleet.connect(address, f"dir:{tmp_path}/typo", key_file=key_file, wait=2.8)
    assert caught.match(f"within 2.8 seconds. {address}: connection refused.*no such folder")
    (line,) = capsys.readouterr().err.splitlines()
    assert "waiting up to 2.8 seconds" in line
    assert address in line


def test_another_kind_of_server_is_not_blamed_on_the_key(key_file):
    class Web(socketserver.BaseRequestHandler):
        def handle(self):
            self.request.recv(64)
            self.request.sendall(b"HTTP/1.1 400 Bad Request\r\n\r\n")

    with socketserver.TCPServer(("127.0.0.1", 0), Web) as server:
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        with pytest.raises(lossfleet.ConnectError, match="not a lossfleet node"):
            lossfleet.connect(str(Address(*server.server_address)), key_file=key_file, wait=1.5)
        server.shutdown()


def test_another_python_is_an_error_with_both_versions(key_file):
    with (
        stand_in(key_file, python="3.99.1") as address,
        pytest.raises(lossfleet.ConnectError) as caught,
    ):
        lossfleet.connect(address, key_file=key_file, wait=FOREVER)
    assert caught.match(f"{address}.*3.99.1.*{platform.python_version()}")


def test_python_may_differ_where_no_code_travels(key_file):
    with (
        stand_in(key_file, python="3.99.1", restricted=True) as address,
        lossfleet.connect(address, key_file=key_file) as fleet,
    ):
        assert fleet.workers == 1


def test_another_protocol_is_an_error_with_both_versions(key_file):
    versions = f"protocol version 99 and this side version {messages.VERSION}"
    with stand_in(key_file, version=99) as address:
        with pytest.raises(lossfleet.ConnectError, match=f"{address}.*{versions}"):
            lossfleet.connect(address, key_file=key_file, wait=FOREVER)
        assert versions in report(address, key_file)["error"]


def test_a_node_answers_another_protocol_in_its_own_and_serves_on(node, remote, key_file):
    with zmq.Context() as context, sockets.open_socket(context, zmq.DEALER) as socket:
        sockets.secure_client(socket, keys.read(key_file))
        socket.connect(f"tcp://{node.address}")
        socket.send(msgpack.packb([99, "Hello", []]))
        refusal = messages.decode(sockets.receive(socket))
    assert f"version 99, and this side {messages.VERSION}" in refusal.cause
    assert remote.map(abs, [-1]) == [1]


def test_an_unusable_node_among_good_ones_is_logged_and_left_out(node, key_file, caplog):
    with (
        stand_in(key_file, python="3.99.1") as odd,
        lossfleet.connect(odd, node.address, key_file=key_file) as fleet,
    ):
        assert (fleet.map(abs, range(-4, 0)), fleet.workers) == ([4, 3, 2, 1], 2)
        until(lambda: f"{odd} cannot be used" in caplog.text)


def test_stale_announcements_do_no_harm(node, key_file, tmp_path, monkeypatch):
    """One is refused, and one has a name whose look-up never ends."""
    over, resolve = threading.Event(), addresses.resolve

    def look_up(address):
        if address.host != "0.gone":
            return resolve(address)
        over.wait()
        raise ValueError("it does not resolve")

    monkeypatch.setattr(addresses, "resolve", look_up)
    with refusing() as dead:
        for text in ("0.gone", dead, node.address):
            addresses.announce(tmp_path, addresses.parse(text))
        try:
            with lossfleet.connect(f"dir:{tmp_path}", key_file=key_file) as fleet:
                assert (fleet.map(abs, [-1]), fleet.stats()["retries"]) == ([1], 0)
        finally:
            over.set()


@pytest.mark.parametrize(
    ("other", "listing", "gives_up"),
    [("::1", False, True), ("10.0.0.2", False, False), ("::1", True, False)],
    ids=["the same machine", "another record", "a folder"],
)
def test_a_wrong_key_ends_the_wait_only_if_no_other_node_may_come(other, listing, gives_up):
    outages, wrong = Outages(wait=30), Address("10.0.0.1", 1)
    found = [Found("nodes", [wrong, Address(other, 1)], "", listing)]
    outages.note(wrong, lossfleet.AuthenticationError("key"), 0.0)
    assert outages.alone(found, 0.0) is None
    outages.note(wrong, lossfleet.AuthenticationError("key"), 0.1)
    assert (outages.alone(found, 0.1) is not None) == gives_up
    assert type(outages.alone(found, 31.0)) is lossfleet.AuthenticationError


@pytest.mark.parametrize(("count", "most"), [(1, 40), (200, 2600)])
def test_dead_endpoints_are_tried_less_often_until_a_node_is_needed(count, most):
    outages, tried = Outages(wait=30), []
    dead = {Address("10.0.0.1", port) for port in range(count)}
    for now in (tick / 10 for tick in range(600)):
        for endpoint in outages.due(dead, now):
            tried.append(now)
            outages.note(endpoint, lossfleet.ConnectError("refused"), now)
    assert len(tried) < most
    assert tried[-1] > 39
    outages.alone([Found("nodes", list(dead), "", True)], 60.0)
    assert outages.due(dead, 60.0) == dead
