"""Bad messages: the decoder succeeds or raises its own error, and a fleet outlives them."""

import math
import random
import typing

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from mishaps import assert_same_training, cost_of, in_a_loop, signal_of, train

from lossfleet import FleetError
from lossfleet.loss_workers.node.group_size import group_size
from lossfleet.protocol import codec, messages, records, work
from lossfleet.protocol.cost import Cost
from lossfleet.protocol.errors import ProtocolError, VersionError
from lossfleet.protocol.machine.memory import TRAINER, Arena
from lossfleet.protocol.messages import CRASH, NOWHERE, RAISED, Begun, ChunkMessage, Reply
from lossfleet.protocol.network import sockets

SMALL, LARGE = np.arange(9, dtype=np.uint8), np.ones(40_000, np.uint8)
ROSTER = messages.Roster("name", 2, "3.11.0", "2.13.0", False, 0, {"busy": 1})
PLAN = messages.NodePlan(
    units=8, block=2, marks=2, sum_edges=[0, 8, 12], sum_wide=1, retries=2, skip=False,
    timeout=0.0,
)  # fmt: skip
CHUNK = ChunkMessage(
    id=1, request=2, plan=codec.pack(PLAN), start=4, stop=8, body=[3, 1 << 70, [[5]], 0],
    inputs=[SMALL, LARGE, SMALL[:0]], inputs_at=[], needs=[3, 5], parts={3: SMALL}, drops=[4],
    rows_size=128, results_size=4096, results_at=NOWHERE, sum_at=NOWHERE, cost=[4.0, 0.5, 0.1],
    omit=[6], first=[], together=0, graphs=0, follows=0, trace=False, more=True,
)  # fmt: skip
REPLY = Reply(
    id=1, results=[LARGE], recorded=32, records=[SMALL], sum=[[0, SMALL]],
    failures=[[5, CRASH, "SIGSEGV"]], retries=[[4, 6, "SIGSEGV"]], ran=4, seconds=0.5, squares=0.1,
    held=0.6, groups=[[1, 4, 8, -0.5, 0.0]], released=[1],
)  # fmt: skip
VALID = [
    messages.Hello(True),
    ROSTER,
    messages.Refused("cause"),
    CHUNK,
    Begun(1),
    messages.Awaited(1, 2.5, messages.FOR_A_SAMPLE, 4),
    REPLY,
    messages.Drop([1, 2]),
    messages.Cancel(1),
]
each_message = pytest.mark.parametrize("message", VALID, ids=lambda each: type(each).__name__)


def raw(frames):
    return [bytes(frame) for frame in frames]


def mutated(frames, generator):
    frames = list(map(bytearray, raw(frames)))
    for _ in range(generator.randint(1, 3)):
        frame = generator.choice([frames[0], *frames])
        at = generator.randint(0, len(frame))
        match generator.randrange(6):
            case 0:
                del frame[at:]
            case 1:
                frame[at:at] = generator.randbytes(generator.randint(1, 9))
            case 2:
                frame[at : at + 8] = b"\xff" * 8
            case 3:
                frames[1:] = generator.choices(frames, k=generator.randint(0, 3))
            case _:
                frame[at : at + 1] = generator.randbytes(1)
    return raw(frames)


def outcomes(read, frames):
    generator, seen = random.Random(0), set()
    for _ in range(1500):
        try:
            seen.add(type(read(mutated(frames, generator))))
        except ProtocolError:
            seen.add(ProtocolError)
    return seen


def test_every_kind_of_message_has_an_example():
    assert set(map(type, VALID)) == set(typing.get_args(messages.Message))


@each_message
def test_message_comes_back_as_it_was_sent(message):
    frames = raw(messages.encode(message))
    assert raw(messages.encode(messages.decode(frames))) == frames


@each_message
def test_mutated_message_is_read_or_refused(message):
    seen = outcomes(messages.decode, messages.encode(message))
    assert ProtocolError in seen
    assert seen <= {ProtocolError, *map(type, VALID)}


def test_mutated_chunk_in_shared_memory_is_read_or_refused():
    arena = Arena(TRAINER)
    chunk = CHUNK._replace(inputs=[arena.allocate(5000)[0] for _ in range(4)])
    seen = outcomes(lambda frames: messages.decode(frames, arena), messages.encode(chunk, arena))
    assert seen == {ProtocolError, ChunkMessage}


def test_message_with_very_many_small_arrays_keeps_to_the_cap():
    chunk = CHUNK._replace(parts=dict.fromkeys(range(30_000), SMALL))
    frames = raw(messages.encode(chunk))
    assert max(map(len, frames)) <= codec.FRAME_BYTES
    assert raw(messages.encode(messages.decode(frames))) == frames


@each_message
def test_message_cut_anywhere_is_refused(message):
    header, *rest = raw(messages.encode(message))
    for length in range(len(header)):
        with pytest.raises(ProtocolError):
            messages.decode([header[:length], *rest])


anything = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.binary(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.integers(), inner, max_size=3),
    max_leaves=4,
)


@settings(max_examples=150)
@given(st.sampled_from(VALID), st.data(), anything)
def test_field_of_any_value_is_refused_or_of_its_declared_type(message, data, value):
    field = data.draw(st.sampled_from(message._fields))
    try:
        found = messages.decode(messages.encode(message._replace(**{field: value})))
    except ProtocolError:
        return
    assert type(getattr(found, field)) is type(getattr(message, field))


@pytest.mark.parametrize(
    ("message", "field", "value"),
    [
        (ROSTER, "workers", 1 << 2000),
        (REPLY, "ran", 1 << 2000),
        (REPLY, "ran", -1),
        (REPLY, "recorded", -1),
        (REPLY, "seconds", math.nan),
        (REPLY, "squares", -1.0),
        (REPLY, "results", [np.zeros(3)]),
        (REPLY, "results", [np.zeros(3, bool)]),
        (REPLY, "sum", [[0, np.zeros((2, 2))]]),
        (REPLY, "failures", [[1, CRASH]]),
        (CHUNK, "stop", 4),
        (CHUNK, "stop", 9),
        (CHUNK, "rows_size", 7),
        (CHUNK, "needs", ["text"]),
        (CHUNK, "parts", {1: b"bytes"}),
        (CHUNK, "inputs_at", [0.5, 8]),
        (CHUNK, "plan", codec.pack(PLAN._replace(block=-1))),
        (CHUNK, "together", -1),
        (CHUNK, "plan", codec.pack(PLAN._replace(timeout=math.nan))),
        (CHUNK, "plan", codec.pack(PLAN[:-1])),
        (CHUNK, "cost", [1.0, 0.0, 0.0]),
        (CHUNK, "cost", [1.0, math.nan, 0.0]),
        (CHUNK, "cost", [1.0, 1e-200, 0.0]),
    ],
    ids=lambda each: each if type(each) is str else type(each).__name__,
)
def test_value_out_of_range_is_refused(message, field, value):
    with pytest.raises(ProtocolError, match="out of range"):
        messages.decode(messages.encode(message._replace(**{field: value})))


@settings(max_examples=300)
@given(st.lists(st.floats(min_value=0) | st.floats(), min_size=3, max_size=3))
def test_any_cost_that_is_accepted_can_size_a_group(cost):
    try:
        chunk = messages.decode(messages.encode(CHUNK._replace(cost=cost)))
    except ProtocolError:
        return
    assert 1 <= group_size(Cost(*chunk.cost), 100, 4) <= 25


def test_other_version_is_refused_whatever_follows_it():
    with pytest.raises(VersionError, match=f"version 99, and this side {messages.VERSION}"):
        messages.decode([b"\x93\x63\xc1"])


@pytest.fixture(params=["local", "remote"])
def fleet(request):
    return request.getfixturevalue(request.param)


DAMAGE = {
    "truncated": (lambda header: header[: len(header) // 2], "cut or malformed"),
    "oversize": (lambda header: header + bytes(1 << 20), "cut or malformed"),
    "empty": (lambda header: b"", "protocol version"),
    "of another version": (lambda header: header[:1] + b"\x63" + header[2:], "version 99"),
}


def damaged(message, name):
    header, *rest = raw(messages.encode(message))
    return [DAMAGE[name][0](header), *rest]


@pytest.fixture
def replace_reply(monkeypatch):
    """Takes a function that makes the messages or frames which stand in for the next reply."""
    real, replacements = sockets.waiting, []

    def waiting(socket):
        for frames in real(socket):
            if replacements and type(reply := messages.decode(frames)) is Reply:
                for each in replacements.pop(0)(reply):
                    yield each if type(each) is list else raw(messages.encode(each))
            else:
                yield frames

    monkeypatch.setattr(sockets, "waiting", waiting)
    yield replacements.append
    assert not replacements, "no reply was replaced"


def assert_trains(fleet, **options):
    assert_same_training(train(fleet.layer(signal_of), **options), train(in_a_loop(signal_of)))


@pytest.mark.parametrize("name", DAMAGE)
def test_damaged_reply_is_dropped_with_its_cause_and_run_again(fleet, replace_reply, caplog, name):
    assert_trains(fleet, between=lambda: replace_reply(lambda reply: [damaged(reply, name)]))
    assert any("retrying" in line and DAMAGE[name][1] in line for line in caplog.messages)


@pytest.mark.parametrize("name", DAMAGE)
def test_damaged_chunk_is_refused_with_its_cause_and_sent_again(fleet, monkeypatch, caplog, name):
    def send(socket, message, *arguments, **keywords):
        if not isinstance(message, ChunkMessage):
            return real(socket, message, *arguments, **keywords)
        monkeypatch.undo()
        socket.send_multipart(damaged(message, name))
        return True

    real = sockets.send
    monkeypatch.setattr(sockets, "send", send)
    assert_trains(fleet)
    assert any("retrying" in line and DAMAGE[name][1] in line for line in caplog.messages)


def twice(replace_reply):
    replace_reply(lambda reply: [reply, reply])


def again_before_the_next(replace_reply):
    def first(reply):
        replace_reply(lambda following: [reply, following])
        return [reply]

    replace_reply(first)


def after_strangers(replace_reply):
    stranger = REPLY._replace(id=10**9, released=[10**9])
    replace_reply(lambda reply: [stranger, Begun(10**9), messages.Drop([10**9]), reply])


@pytest.mark.parametrize("arrange", [twice, again_before_the_next, after_strangers])
def test_repeated_late_or_stray_reply_counts_for_nothing(fleet, replace_reply, arrange):
    arrange(replace_reply)
    assert_same_training(train(fleet.loss(cost_of, reduction="none")), train(in_a_loop(cost_of)))
    assert_trains(fleet)


def record(*value):
    return {"records": [np.frombuffer(b"".join(records.Packer().pack(value)), np.uint8)]}


def unmarked(reply, count):
    """The first mark is the first sample's own, and the second that of its row."""
    results = reply.results[0].copy()
    results[2 - count : 2] = 0
    return {"results": [results]}


BOTH = ["local", "remote"]
BROADCAST = {work.GRADIENTS: {"r0": np.ones((1, 1))}}
# A local node's results are not in its reply, so only a remote one can get them wrong.
WRONG = {
    "no results": (["remote"], lambda reply, start: {"results": []}, "cannot be used"),
    "cut results": (["remote"], lambda reply, start: {"results": [reply.results[0][:100]]}, "cut"),
    "sample left out": (["remote"], lambda reply, start: unmarked(reply, 2), "leaves samples out"),
    "broadcast shape": (
        ["remote"],
        lambda reply, start: unmarked(reply, 1) | record(start, BROADCAST),
        "shape",
    ),
    "stray sum": (["remote"], lambda reply, start: {"sum": [[1 << 40, SMALL]]}, "cannot be used"),
    "cut record": (BOTH, lambda reply, start: {"records": [SMALL]}, "cut or malformed"),
    "other fields": (BOTH, lambda reply, start: record(start, 2), "cannot be used"),
    "stray record": (
        BOTH,
        lambda reply, start: record(-1, {work.FAILURE: [RAISED, "", None]}),
        "not in its",
    ),
    "stray failure": (
        BOTH,
        lambda reply, start: {"failures": [[-1, CRASH, ""]]},
        "not in its chunk",
    ),
}


@pytest.mark.parametrize(
    ("fleet", "change", "cause"),
    [
        pytest.param(kind, change, cause, id=f"{kind}-{name}")
        for name, (kinds, change, cause) in WRONG.items()
        for kind in kinds
    ],
    indirect=["fleet"],
)
def test_reply_with_wrong_contents_fails_its_call_alone(
    fleet, replace_reply, monkeypatch, change, cause
):
    def send(socket, message, *arguments, **keywords):
        if isinstance(message, ChunkMessage):
            starts[message.id] = message.start
        return real(socket, message, *arguments, **keywords)

    def replacement(reply):
        return [reply._replace(**change(reply, starts[reply.id]))]

    real, starts = sockets.send, {}
    monkeypatch.setattr(sockets, "send", send)
    with pytest.raises(FleetError, match=cause):
        train(fleet.layer(signal_of), between=lambda: replace_reply(replacement))
    assert_trains(fleet)
