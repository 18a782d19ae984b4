"""Addresses as people give them."""

from pathlib import Path

import pytest

import lossfleet
from lossfleet.protocol.network import addresses
from lossfleet.protocol.network.addresses import Address

A, B = Address("cpu1", 7450), Address("cpu2", 9000)


@pytest.mark.parametrize(
    "text",
    ["cpu1:7450", "CPU1:7450", "tcp://cpu1:7450", "TCP://Cpu1/", " cpu1:7450\r\n", "cpu1:7450/"],
)
def test_spellings_of_one_address_are_equal(text):
    assert addresses.parse_all([text]) == addresses.parse_all(["cpu1"]) == [A]


@pytest.mark.parametrize("text", ["[::1]:7450", "[::1]", "tcp://[0:0::1]:7450/"])
def test_ipv6_addresses_go_in_brackets(text):
    assert list(map(str, addresses.parse_all([text]))) == ["[::1]:7450"]


@pytest.mark.parametrize(
    "given",
    [
        ["cpu1", "cpu2:9000"],
        [["cpu1", "cpu2:9000"]],
        [{"cpu1": 0, "cpu2:9000": 1}.keys()],
        ["cpu1,cpu2:9000"],
        [" cpu1 ,\tcpu2:9000,\n"],
        ["cpu1 cpu2:9000", "CPU1:7450"],
    ],
)
def test_several_addresses_count_once_each(given):
    assert addresses.parse_all(given) == [A, B]


@pytest.mark.parametrize("value", ["cpu1,cpu2:9000", "cpu1 cpu2:9000", "cpu1, cpu2:9000 "])
def test_the_variable_is_read_when_no_address_is_given(value, monkeypatch):
    monkeypatch.setenv("LOSSFLEET_ADDRESS", value)
    assert addresses.parse_all([]) == [A, B]
    assert addresses.parse_all(["cpu1"]) == [A]


@pytest.mark.parametrize("text", ["dir:~/My nodes", "DIR: ~/My nodes/", " dir:~/My nodes "])
def test_folders_keep_their_case_and_spaces(text):
    assert addresses.parse_all([f"{text} cpu2:9000"]) == [Path.home() / "My nodes", B]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("http://cpu1:7450", "speaks TCP, not http"),
        ("cpu1:74500", "port must be a number from 1 to 65535"),
        ("cpu1:0", "port must be"),
        ("cpu1:ssh", "port must be"),
        ("cpu1:", "port must be"),
        ("7450", "has no host"),
        ("::1", "in brackets"),
        ("[cpu1]:7450", "only an IPv6 address"),
        ("/scratch/nodes", "dir:PATH"),
        ("dir:", "names no folder"),
    ],
)
def test_a_bad_address_is_named_with_the_cause(text, cause):
    with pytest.raises(ValueError, match=cause) as caught:
        lossfleet.connect(text)
    assert text in str(caught.value)


def test_no_address_points_to_the_variable():
    with pytest.raises(ValueError, match="LOSSFLEET_ADDRESS"):
        lossfleet.connect()


def test_a_host_and_port_pair_is_refused():
    with pytest.raises(TypeError, match="host:7450"):
        lossfleet.connect(("cpu1", 7450))


def test_announcements_are_read_back_and_other_files_ignored(tmp_path):
    nodes = {A, Address("::1", 80), Address("10.0.0.1", 81)}
    for address in nodes:
        addresses.announce(tmp_path / "new", address)
    for name in ["notes.txt", "not an address.node", ".nfs0001"]:
        (tmp_path / "new" / name).touch()
    assert set(addresses.announced(tmp_path / "new")) == nodes


def test_one_node_under_several_names_counts_once(node, key_file):
    port = addresses.parse(node.address).port
    with lossfleet.connect(f" TCP://LocalHost:{port}/", [node.address], key_file=key_file) as fleet:
        assert fleet.map(abs, [-1, -2]) == [1, 2]
        assert fleet.workers == 2
