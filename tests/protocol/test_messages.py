"""Bad messages: the decoder succeeds or raises its own error, and a fleet outlives them."""

import dataclasses
import math
import random
import struct
import typing

import msgpack
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from mishaps import (
    assert_same_training,
    cost_of,
    in_a_loop,
    once,
    put,
    replying,
    signal_of,
    train,
)

from lossfleet import FleetError
from lossfleet.protocol import codec, messages, sockets, work
from lossfleet.protocol.errors import ProtocolError, VersionError
from lossfleet.protocol.memory import Space
from lossfleet.protocol.messages import CRASH, GONE, Chunk, Done, Lost

RESULTS = work.Results(
    rows={"r0": np.ones((2, 300), np.float32)},
    singles={0: {"s0": np.arange(3)}},
    sums={"w0": np.ones(5000)},
    outputs=[1.0, 2j, np.float32(3), 1 << 70],
    failures=[[1, work.RAISED, "text"]],
    warnings=[["UserWarning", "text", "file", 1]],
)
BODY = codec.encode(work.as_list(RESULTS))
VALID = [
    messages.Hello(True),
    messages.Roster("name", 2, "3.11.0", "2.13.0", False, 0, {"busy": 1}),
    messages.Refused("cause"),
    Chunk(1, 2, [2, 3], {3: BODY}, [4], BODY),
    messages.Drop([1, 2]),
    messages.Cancel(1),
    Done(1, 2, 3, 0.5, BODY),
    Lost(1, 2, 3, CRASH, "SIGSEGV"),
    messages.Ready(1),
    messages.Forked(1, 2),
    messages.Kill(1),
    messages.Fatal("cause"),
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


@pytest.mark.parametrize("shared", [False, True])
def test_mutated_reply_is_read_or_refused(shared):
    space = Space(np.zeros(1 << 16, np.uint8)) if shared else None
    frames = codec.encode(work.as_list(dataclasses.replace(RESULTS, singles={})), space)
    seen = outcomes(lambda frames: work.read_results(codec.decode(frames, space)), frames)
    assert seen == {ProtocolError, work.Results}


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
    field = data.draw(st.sampled_from(dataclasses.fields(message)))
    try:
        found = messages.decode(
            messages.encode(dataclasses.replace(message, **{field.name: value}))
        )
    except ProtocolError:
        return
    assert type(getattr(found, field.name)) is type(getattr(message, field.name))


@pytest.mark.parametrize(
    "message",
    [
        Done(1, 1, 10**400, 0.5, []),
        Done(1, 1, -1, 0.5, []),
        Done(1, 1, 1, math.nan, []),
        Lost(1, 1, 1, "boredom", ""),
        dataclasses.replace(VALID[1], workers=10**400),
    ],
    ids=range(5),
)
def test_value_out_of_range_is_refused(message):
    with pytest.raises(ProtocolError, match="out of range"):
        messages.decode(messages.encode(message))


def test_other_version_is_refused_whatever_follows_it():
    with pytest.raises(VersionError, match=f"version 99, and this side {messages.VERSION}"):
        messages.decode([b"\x93\x63\xc1"])


@pytest.mark.parametrize(
    ("place", "position", "length", "cause"),
    [
        (0, 0, 1 << 40, "needs"),
        (1, 1, 1 << 40, "needs"),
        (1, 1, 9, "needs"),
        (1, 7, 8, "cut or malformed"),
        (2, 0, 1 << 40, "outside"),
        (2, 60, 8, "outside"),
        (2, (1 << 64) - 1, 8, "outside"),
    ],
)
def test_declared_shape_and_offset_are_checked_against_the_bytes(place, position, length, cause):
    descriptor = struct.pack("<BBBQ3sQ", place, 3, 1, position, b"|u1", length)
    frames = [msgpack.packb(msgpack.ExtType(0, descriptor)), bytes(8)]
    with pytest.raises(ProtocolError, match=cause):
        codec.decode(frames, Space(np.zeros(64, np.uint8)))


@pytest.fixture(params=["local", "remote"])
def fleet(request):
    return request.getfixturevalue(request.param)


DAMAGE = {
    "truncated": (lambda header: header[: len(header) // 2], "cut or malformed"),
    "oversize": (lambda header: header + bytes(1 << 20), "cut or malformed"),
    "empty": (lambda header: b"", "protocol version"),
    "of another version": (lambda header: header[:1] + b"\x63" + header[2:], "version 99"),
}


def put_damaged(socket, message, name, *route):
    header, *rest = raw(messages.encode(message))
    socket.send_multipart([*route, DAMAGE[name][0](header), *rest])


def assert_trains(fleet, **mishap):
    assert_same_training(train(fleet.layer(signal_of), **mishap), train(in_a_loop(signal_of)))


@pytest.mark.parametrize("name", DAMAGE)
def test_damaged_reply_is_dropped_with_its_cause_and_run_again(fleet, tmp_path, caplog, name):
    action = replying(lambda socket, done: put_damaged(socket, done, name))
    assert_trains(fleet, backward=once(tmp_path / "struck", action))
    assert any("retrying" in line and DAMAGE[name][1] in line for line in caplog.messages)


@pytest.mark.parametrize("name", DAMAGE)
def test_damaged_chunk_is_refused_with_its_cause_and_sent_again(fleet, monkeypatch, caplog, name):
    def send(socket, message, *route):
        if not isinstance(message, Chunk):
            return real(socket, message, *route)
        monkeypatch.undo()
        put_damaged(socket, message, name, *route)
        return True

    real = sockets.send
    monkeypatch.setattr(sockets, "send", send)
    assert_trains(fleet)
    assert any("retrying" in line and DAMAGE[name][1] in line for line in caplog.messages)


def twice(socket, done):
    put(socket, done)
    put(socket, done)


def again_before_the_next(socket, done):
    put(socket, done)
    replying(lambda socket, following: (put(socket, done), put(socket, following)))()


def after_strangers(socket, done):
    put(socket, dataclasses.replace(done, id=done.id + 10**6, body=[]))
    put(socket, dataclasses.replace(done, worker=1, body=[]))
    put(socket, Lost(done.id, done.worker, 0, GONE, "a rumour"))
    put(socket, messages.Ready(done.worker))
    put(socket, done)


@pytest.mark.parametrize("replacement", [twice, again_before_the_next, after_strangers])
def test_repeated_late_or_stray_reply_counts_for_nothing(fleet, replacement):
    found = train(fleet.loss(cost_of, reduction="none"), forward=replying(replacement))
    assert_same_training(found, train(in_a_loop(cost_of)))
    assert_trains(fleet)


def with_body(**fields):
    return lambda done: {"body": codec.encode(work.as_list(work.Results(**fields)))}


def changed(change):
    return replying(lambda socket, done: put(socket, dataclasses.replace(done, **change(done))))


def test_reply_that_leaves_samples_out_is_run_again(fleet, tmp_path):
    action = changed(lambda done: {"samples": 0, **with_body()(done)})
    assert_trains(fleet, backward=once(tmp_path / "struck", action))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda done: {"body": []}, "cut or malformed"),
        (lambda done: {"body": [bytes(done.body[0])[:-1]]}, "cut or malformed"),
        (lambda done: {"body": codec.encode([1, 2])}, "fields"),
        (with_body(failures=[[-1, work.RAISED, ""]]), "not in its chunk"),
        (with_body(sums={"w0": "text"}), "reply"),
        (with_body(rows={"r0": np.ones((1, 1))}), "shape"),
    ],
    ids=["no body", "cut body", "other fields", "stray failure", "no array", "broadcast shape"],
)
def test_reply_with_wrong_contents_fails_its_call_alone(fleet, change, cause):
    with pytest.raises(FleetError, match=cause):
        train(fleet.layer(signal_of), backward=changed(change))
    assert_trains(fleet)
