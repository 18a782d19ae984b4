"""The `lossfleet` command, and what it shows of a node."""

import json
import os
import re
import signal
import subprocess
import sys
import urllib.request

import psutil
import pytest
from cluster import command, refusing, report, stand_in
from mishaps import until
from nodes import serving
from prometheus_client.parser import text_string_to_metric_families

import lossfleet
from lossfleet.protocol.network import keys

LOSSFLEET = [sys.executable, "-m", "lossfleet"]


@pytest.fixture(autouse=True)
def own_signal_handlers():
    """`serve` sets its own before it binds."""
    before = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    yield
    for number, handler in before.items():
        signal.signal(number, handler)


@pytest.mark.parametrize("arguments", ["--help", "serve --help", "status {0} --key-file {1}"])
def test_help_and_status_load_no_torch(arguments, node, key_file):
    words = [word.format(node.address, key_file) for word in arguments.split()]
    environment = {**os.environ, "PYTHONPROFILEIMPORTTIME": "1"}
    done = subprocess.run([*LOSSFLEET, *words], env=environment, capture_output=True, text=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert (done.returncode, "click" in imported, "torch" in imported) == (0, True, False)


def test_keygen_writes_a_private_key_and_never_overwrites_it(tmp_path):
    path = tmp_path / "new" / "key"
    first, text = command("keygen", path), path.read_text()
    assert (first.exit_code, path.stat().st_mode & 0o777) == (0, 0o600)
    assert text.strip() not in first.output
    second = command("keygen", path)
    assert (second.exit_code, path.read_text()) == (1, text)
    assert "never overwritten" in second.output


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--listen {taken}", "cannot listen on {taken}: Address already in use"),
        ("--listen http://localhost:0", "speaks TCP, not http"),
        ("--listen localhost:99999", "port must be"),
        ("--only my_losses.dtw", "package.module:name"),
        ("--key-file {folder}/missing", "no key file at {folder}/missing"),
        ("--key-file {folder}", "cannot be read"),
        ("--announce dir:", "names no folder"),
        ("--announce {key}", "cannot announce in {key}: "),
        ("--metrics {taken}", "cannot serve metrics on {taken}: Address already in use"),
    ],
)
def test_serve_explains_a_bad_option_in_one_line(options, cause, node, key_file, tmp_path):
    values = {"taken": node.address, "folder": tmp_path, "key": key_file}
    good = ["--listen", "127.0.0.1:0", "--workers", 1, "--key-file", key_file]
    done = command("serve", *good, *(word.format(**values) for word in options.split()))
    assert (done.exit_code, done.output.count("\n")) == (1, 1)
    assert cause.format(**values) in done.output


def test_status_and_stats_count_a_calls_samples(node, remote, key_file):
    def counts():
        done = command("status", node.address, "--key-file", key_file, "--json")
        (entry,) = json.loads(done.output)
        assert (done.exit_code, entry["address"], entry["error"]) == (0, node.address, None)
        return entry["samples"], remote.stats()["nodes"][node.address]["samples"]

    until(lambda: not report(node.address, key_file)["busy"])
    before = counts()
    remote.map(abs, range(7))
    assert counts() == (before[0] + 7, before[1] + 7)
    assert report(node.address, key_file)["samples_per_second"] > 0


def test_status_fails_if_one_node_does_not_answer(key_file, tmp_path):
    with stand_in(key_file, report={"workers": 5, "restarts": 3}) as up, refusing() as down:
        done = command("status", up, down, f"dir:{tmp_path}", "--key-file", key_file)
    rows = {line.split()[0]: line.split()[1:] for line in done.output.splitlines()}
    assert done.exit_code == 1
    assert dict(zip(rows["node"], rows[up], strict=True)).items() >= {
        ("workers", "5"),
        ("restarts", "3"),
        ("state", "up"),
    }
    assert rows[down][-1] == "down"
    assert f"{down}: connection refused" in done.output
    assert "no node is announced there" in done.output


def test_status_shows_markup_and_escape_codes_as_text(key_file, tmp_path):
    text = "[bold]x\x1b[2J"
    with stand_in(key_file, node=text, report={"workers": text, "address": text}) as address:
        done = command("status", address, f"dir:{tmp_path}/{text}", "--key-file", key_file)
        (entry,) = json.loads(command("status", address, "--key-file", key_file, "--json").output)
    assert r"[bold]x\x1b[2J" in done.output
    assert "\x1b" not in done.output
    assert (entry["node"], entry["address"], entry.get("workers")) == (text, address, None)


def test_status_watches_until_ctrl_c(node, key_file):
    words = ["status", node.address, "--key-file", key_file, "--json", "--watch"]
    with subprocess.Popen([*LOSSFLEET, *words], stdout=subprocess.PIPE) as process:
        try:
            first, second = (json.loads(process.stdout.readline())[0] for _ in range(2))
            process.send_signal(signal.SIGINT)
            assert process.wait(30) == 0
        finally:
            process.kill()
    assert second["uptime_seconds"] > first["uptime_seconds"]


def test_a_node_opens_one_port_unless_metrics_are_asked_for(node):
    family = [psutil.Process(node.process.pid), *psutil.Process(node.process.pid).children(True)]
    ports = [each for process in family for each in process.net_connections("tcp")]
    listening = [f"{each.laddr.ip}:{each.laddr.port}" for each in ports if each.status == "LISTEN"]
    assert listening == [node.address]


@pytest.mark.slow
@pytest.mark.parametrize("portable", ["0", "1"])
def test_a_shared_home_needs_no_key_set_up(portable, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("LOSSFLEET_PORTABLE", portable)
    monkeypatch.delenv("XDG_CONFIG_HOME")
    with serving("--workers", 1, "--announce", "~/nodes") as node:
        monkeypatch.setenv("LOSSFLEET_ADDRESS", "dir:~/nodes")
        with lossfleet.connect() as fleet:
            assert fleet.map(abs, [-3]) == [3]
        assert command("status").exit_code == 0
        node.process.terminate()
        assert (node.process.wait(60), node.process.stdout.read()) == (0, "")
    assert keys.default_path().is_relative_to(tmp_path)
    assert keys.default_path().stat().st_mode & 0o777 == 0o600


@pytest.mark.slow
def test_metrics_count_samples_and_restarts_and_hold_no_text(key_file):
    options = ["--workers", 1, "--key-file", key_file, "--metrics", "127.0.0.1:0"]
    with serving(*options) as node, lossfleet.connect(node.address, key_file=key_file) as fleet:
        with pytest.raises(lossfleet.WorkerCrashError):
            fleet.map(os._exit, [1])
        with pytest.warns(UserWarning, match="skipped 2 of 5"):
            fleet.task(lambda n: 1 / n, on_error="skip")([1, 0, 2, 0, 3])
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        page = direct.open(re.search(r"http://\S+", node.line)[0]).read().decode()
        assert fleet.stats()["nodes"][node.address]["restarts"] == 3
    samples = [each for family in text_string_to_metric_families(page) for each in family.samples]
    values = {each.name.removeprefix("lossfleet_"): each.value for each in samples}
    expected = {"samples_total": 5, "restarts_total": 3, "workers": 1, "trainers": 1, "busy": 0}
    assert values.items() >= expected.items()
    assert values["skipped_total"] == 2
    assert not any(each.labels for each in samples)
