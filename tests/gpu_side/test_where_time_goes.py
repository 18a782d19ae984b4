"""Profiler ranges, the timeline and the progress bar."""

import collections
import contextlib
import itertools
import json
import os
import re
import select

import pytest
import torch
from mishaps import until

import lossfleet
from lossfleet.gpu_side.client.reports import progress
from lossfleet.gpu_side.client.reports.timeline import Slice, write_trace


def test_profiler_shows_named_ranges(fleet):
    x = torch.randn(4, 3, requires_grad=True)
    with torch.profiler.profile() as profile:
        fleet.layer(torch.sin)(x).sum().backward()
    names = [event.name for event in profile.events() if event.name.startswith("lossfleet.")]
    assert names == [f"lossfleet.{name}" for name in ("submit", "wait", "assemble", "backward")]


def tracks_in(path):
    """The slices of each (process, thread), in order."""
    events = json.loads(path.read_text())["traceEvents"]
    named = [event for event in events if event["ph"] == "M"]
    processes = {e["pid"]: e["args"]["name"] for e in named if e["name"] == "process_name"}
    threads = {e["tid"]: e["args"]["name"] for e in named if e["name"] == "thread_name"}
    tracks = collections.defaultdict(list)
    for event in events:
        if event["ph"] == "X":
            assert event["ts"] >= 0 and event["dur"] >= 0
            tracks[processes[event["pid"]], threads[event["tid"]]].append(event)
    return tracks


def meet(x, folder):
    (folder / str(os.getpid())).touch()
    until(lambda: len(os.listdir(folder)) == 2)
    return x.sin()


@pytest.mark.parametrize("kind", ["local", "remote"])
def test_trace_has_the_trainer_and_each_worker(request, kind, tmp_path, tmp_path_factory):
    fleet, path = request.getfixturevalue(kind), tmp_path / "trace.json"
    x = torch.randn(40, 3, requires_grad=True)
    fleet.map(abs, [1])
    with fleet.trace(path):
        fleet.layer(meet)(x, folder=tmp_path_factory.mktemp("met")).sum().backward()
    tracks = tracks_in(path)
    trainer = {event["name"] for event in tracks.pop(("trainer", "MainThread"))}
    assert trainer == {"submit meet", "wait for meet", "assemble"}
    assert len(tracks) == 2
    chunks = [event["args"] for track in tracks.values() for event in track]
    for order in (0, 1):
        spans = [range(each["start"], each["stop"]) for each in chunks if each["order"] == order]
        assert sorted(itertools.chain(*spans)) == list(range(40))


def test_slices_of_one_worker_never_overlap(tmp_path):
    times = [(0.0, 3.0), (2.0, 3.1), (1.5, 3.2), (5.0, 6.0)]
    write_trace(tmp_path / "trace.json", [Slice("node", "worker", "fn", *at, {}) for at in times])
    (track,) = tracks_in(tmp_path / "trace.json").values()
    assert [each["dur"] for each in track] == [3e6, 1.1e6, 1.7e6, 1e6]
    assert all(a["ts"] + a["dur"] <= b["ts"] for a, b in itertools.pairwise(track))


def test_trace_is_written_when_the_call_fails(fleet, tmp_path):
    with pytest.raises(lossfleet.SampleError), fleet.trace(tmp_path / "trace.json"):
        fleet.map(lambda x: 1 / x, [0])
    assert ("trainer", "MainThread") in tracks_in(tmp_path / "trace.json")


def test_trace_to_a_missing_folder_fails_before_the_work(local, tmp_path):
    with pytest.raises(FileNotFoundError), local.trace(tmp_path / "missing" / "trace.json"):
        pytest.fail("the work began")


@pytest.fixture
def shown(local, tmp_path, monkeypatch):
    """What reaches stderr while a call of one stuck sample is awaited for some seconds."""
    monkeypatch.setenv("TERM", "xterm")
    for name in ("LOSSFLEET_PROGRESS", "TTY_COMPATIBLE", "TTY_INTERACTIVE"):
        monkeypatch.delenv(name, raising=False)

    def stuck(gate):
        until(gate.exists)

    def shown(seconds, connect=os.openpty):
        reading, writing = connect()
        with open(reading, "rb", 0) as screen, open(writing, "w") as stderr:
            pending = local.task(stuck).submit([tmp_path / "gate"])
            with contextlib.redirect_stderr(stderr), pytest.raises(TimeoutError):
                pending.result(seconds)
            (tmp_path / "gate").touch()
            assert pending.result() == [None]
            print("the end", end="", file=stderr, flush=True)
            text = b""
            while not text.endswith(b"the end") and select.select([screen], [], [], 60)[0]:
                text += screen.read(4096)
        return text.decode().removesuffix("the end")

    return shown


@pytest.mark.slow
def test_bar_appears_on_a_terminal_after_ten_seconds(shown):
    assert re.search(r"lossfleet: stuck .*0/1", shown(11))


def test_short_call_shows_nothing(shown):
    assert shown(0.3) == ""


def test_bar_gives_the_cursor_back(shown, monkeypatch):
    monkeypatch.setattr(progress, "QUIET_SECONDS", 0)
    hidden, _, rest = shown(0.5).partition("lossfleet: stuck")
    assert "\x1b[?25l" in hidden and "\x1b[?25h" in rest


def test_bar_can_be_turned_off(shown, monkeypatch):
    monkeypatch.setattr(progress, "QUIET_SECONDS", 0)
    monkeypatch.setenv("LOSSFLEET_PROGRESS", "0")
    assert shown(0.3) == ""


def test_no_bar_is_written_to_a_log(shown, monkeypatch):
    monkeypatch.setattr(progress, "QUIET_SECONDS", 0)
    assert shown(0.3, os.pipe) == ""
