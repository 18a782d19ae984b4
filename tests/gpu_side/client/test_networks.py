"""Names, IPv6 and cut links, each in a network of its own."""

import socket

import pytest
from cluster import command, hold, isolated, named, own_names, run, where
from mishaps import until
from nodes import serving

import lossfleet


@isolated
def test_a_name_means_all_its_records_and_is_looked_up_again(key_file, tmp_path):
    hosts, options = own_names(tmp_path), ["--workers", 1, "--key-file", key_file]
    with pytest.raises(lossfleet.ConnectError, match="the name workers does not resolve"):
        lossfleet.connect("workers", key_file=key_file, wait=0)
    for words in (["status", "workers"], ["serve", "--listen", "workers"]):
        assert "the name workers does not resolve" in command(*words, "--key-file", key_file).output
    with serving(*options, listen="127.0.0.2"), serving(*options, listen="127.0.0.3"):
        hosts.write_text("127.0.0.2 workers\n")
        with lossfleet.connect("Workers", key_file=key_file) as fleet:
            assert (fleet.map(abs, [-1]), fleet.workers) == ([1], 1)
            hosts.write_text("127.0.0.9 workers\n127.0.0.2 workers\n127.0.0.3 workers\n")
            until(lambda: fleet.workers == 2)
            assert fleet.map(abs, range(-8, 0)) == list(range(8, 0, -1))
            nodes = fleet.stats()["nodes"]
        used = {address for address, counts in nodes.items() if counts["samples"]}
        assert used == {"127.0.0.2:7450", "127.0.0.3:7450"}
        done = command("status", "workers", "--key-file", key_file)
        states = [line.split()[-1] for line in done.output.splitlines()[1:4]]
        assert (done.exit_code, sorted(states)) == (1, ["down", "up", "up"])


@isolated
def test_ipv6_works_and_a_node_on_every_interface_announces_its_host_name(key_file, tmp_path):
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("needs IPv6")
    own_names(tmp_path).write_text("::1 cpu1\n127.0.0.1 cpu1\n")
    socket.sethostname("cpu1")
    folder = tmp_path / "nodes"
    with serving("--workers", 1, "--key-file", key_file, "--announce", folder, listen="[::]"):
        assert [file.name for file in folder.iterdir()] == ["cpu1:7450.node"]
        for address in ("[::1]:7450", f"dir:{folder}"):
            with lossfleet.connect(address, key_file=key_file) as fleet:
                assert (fleet.map(abs, [-1]), fleet.workers) == ([1], 1)
            assert command("status", address, "--key-file", key_file).exit_code == 0


@isolated
def test_a_cut_link_is_noticed_and_the_node_rejoins_when_it_is_mended(key_file, tmp_path):
    options = "--workers", 1, "--key-file", key_file
    with (
        serving(*options, env=named("near")) as near,
        serving(*options, env=named("far"), listen="127.0.0.2:0") as far,
        lossfleet.connect(near.address, far.address, key_file=key_file) as fleet,
    ):
        until(lambda: fleet.workers == 2)
        pending = fleet.task(hold).submit([tmp_path] * 8)
        until((tmp_path / "far").exists)
        # Packets vanish both ways, and neither side gets a reset.
        run("ip", "rule", "add", "priority", 9, "table", "local")
        run("ip", "rule", "del", "priority", 0)
        for way in ("from", "to"):
            run("ip", "rule", "add", "priority", 1, way, "127.0.0.2", "blackhole")
        (tmp_path / "go").touch()
        until(lambda: fleet.workers == 1, seconds=20)
        assert pending.result(60) == ["near"] * 8
        for _ in range(2):
            run("ip", "rule", "del", "priority", 1)
        until(lambda: fleet.workers == 2)
        until(lambda: "far" in fleet.map(where, range(8)))
