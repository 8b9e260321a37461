import struct

import pytest
from hypothesis import given
from hypothesis import strategies as st

from neargpu.errors import ProtocolError
from neargpu.protocol.codec import encode
from neargpu.protocol.frames import CALLS, CHUNK, END, HEADER_BYTES, FrameReader, Outbox, pack
from neargpu.protocol.lease import Call, Fetch, Free, Request, decode_commands, decode_request, join_request
from neargpu.protocol.limits import MAX_PAYLOAD, WINDOW_BYTES

WORD = st.integers(0, 2**64 - 1)
PAYLOADS = st.binary(max_size=64) | st.builds(
    lambda size, seed: (seed * size)[:size],
    st.sampled_from([MAX_PAYLOAD, MAX_PAYLOAD - 1, MAX_PAYLOAD // 2 + 1, 70_000]),
    st.binary(min_size=3, max_size=3),
)
FRAMES = st.tuples(st.integers(CALLS, END), WORD, WORD, WORD, PAYLOADS)


def read(stream, sizes):
    reader, frames, stream, turn = FrameReader(), [], memoryview(stream), 0
    while stream:
        space = reader.space()
        count = min(len(space), len(stream), sizes[turn % len(sizes)])
        assert count
        space[:count], stream, turn = stream[:count], stream[count:], turn + 1
        reader.filled(count)
        while frame := reader.take():
            frames.append((*frame[:4], bytes(frame[4])))
    return frames


@given(st.lists(FRAMES, max_size=10), st.lists(st.integers(1, 40), max_size=20), st.integers(20_000, 3 * MAX_PAYLOAD))
def test_frames_survive_any_way_of_cutting_the_stream(frames, small_reads, large_read):
    assert read(b"".join(pack(*frame) for frame in frames), [*small_reads, large_read]) == frames


@given(FRAMES, st.data())
def test_half_a_frame_is_never_delivered(frame, data):
    whole = pack(*frame)
    assert read(whole[: data.draw(st.integers(0, len(whole) - 1))], [MAX_PAYLOAD]) == []


@given(st.integers(0, 255), st.integers(0, 2**32 - 1))
def test_a_header_is_refused_unless_its_kind_and_length_are_allowed(kind, length):
    header = struct.pack("<BI", kind, length).ljust(HEADER_BYTES, b"\0")
    if CALLS <= kind <= END and length <= MAX_PAYLOAD:
        assert len(read(header, [99])) == (length == 0)
    else:
        with pytest.raises(ProtocolError):
            read(header, [99])


@given(st.lists(st.tuples(st.sampled_from(["send", "deliver", "acknowledge", "cut"]), st.binary(max_size=9))))
def test_replay_after_any_cuts_delivers_each_frame_once_and_in_order(steps):
    outbox, wire, sent, received = Outbox(), [], [], []
    for step, payload in [*steps, ("cut", b""), *[("deliver", b"")] * len(steps)]:
        if step == "send":
            sent.append(payload)
            wire.append(outbox.add(CHUNK, 0, 0, payload))
        elif step == "deliver" and wire:
            ((_, number, _, _, data),) = read(wire.pop(0), [99])
            assert number == len(received) + 1
            received.append(data)
        elif step == "acknowledge":
            outbox.acknowledge(len(received))
        elif step == "cut":
            outbox.check_resume(len(received))
            wire = [outbox.frames[number] for number in range(len(received) + 1, outbox.last + 1)]
        assert outbox.room == WINDOW_BYTES - sum(map(len, outbox.frames.values()))
    assert received == sent


def test_the_outbox_refuses_numbers_that_it_cannot_honour():
    outbox = Outbox()
    for _ in range(3):
        outbox.add(CALLS, 0, 0, b"x")
    outbox.acknowledge(2)
    for impossible in (lambda: outbox.acknowledge(4), lambda: outbox.check_resume(1), lambda: outbox.check_resume(4)):
        with pytest.raises(ProtocolError):
            impossible()


@given(st.integers(0, 2**63), st.lists(st.builds(Free, st.lists(st.integers(0, 2**40), max_size=3)), max_size=40))
def test_a_request_joined_from_parts_is_an_ordinary_message(request_id, commands):
    commands, question = [*commands, Call(1, [2], [1.0, True, 1], 3)], Fetch(3, "arrays")
    decoded = decode_request(join_request(request_id, [encode(each) for each in commands], encode(question)))
    assert decoded == Request(request_id, commands, question)
    assert [type(number) for number in decoded.commands[-1].numbers] == [float, bool, int]


@pytest.mark.parametrize(
    "payload", [b"", b"\xc1", b"\x91\x91\x63", b"\x91\x97\x00\x00\xa0\xa0" + b"\x91" * 200_000], ids=len
)
def test_malformed_commands_raise_a_protocol_error(payload):
    with pytest.raises(ProtocolError):
        decode_commands(payload)
