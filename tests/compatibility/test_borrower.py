"""Today's borrower understands the bytes of each release's lender, and still says what that lender understands."""

import contextlib
import secrets
import shutil
import socket
from concurrent.futures import ThreadPoolExecutor

import msgspec
import numpy as np
import pytest
from zeroconf.asyncio import AsyncServiceInfo

import neargpu
from neargpu.client.gpu import lease_of
from neargpu.discovery import mdns
from neargpu.protocol import lease, pairing, probes
from neargpu.protocol.addresses import Address
from neargpu.protocol.codec import encode
from neargpu.protocol.ops import tensors
from neargpu.protocol.uploads import hint_of
from neargpu.store.identity import load_identity
from neargpu.store.pairings import Pairings
from testbed.machine import Machine
from tests.compatibility.scenes import PORT, WEIGHTS, compute_with_arrays
from tests.compatibility.wire import (
    ACK,
    CALLS,
    CHUNK,
    END,
    LEASE_HEADER,
    PING,
    REPLY,
    REQUEST,
    Frame,
    Side,
    handshake,
    read_frame,
    read_head,
    unpack,
)


def play_the_lender(listener, tls, lender):
    """Answer each request with the next recorded reply and its chunks. Return the borrower's request."""
    opens = lender.head.startswith(b"HTTP/1.1 101")
    answers, received = [frame for frame in lender.frames if frame.kind != ACK] if opens else [], 0
    with tls.wrap_socket(listener.accept()[0], server_side=True) as connection, connection.makefile("rb") as stream:
        head = read_head(stream)
        connection.sendall(lender.head if opens else lender.head + lender.body)
        while (frame := read_frame(stream)) and frame.kind != END:
            received = max(received, frame.number)
            if frame.kind == PING:
                connection.sendall(bytes(Frame(ACK, 0, received, 0, b"")))
            elif frame.kind == REQUEST:
                connection.sendall(bytes(answers.pop(0)._replace(ack=received)))
                while answers and answers[0].kind == CHUNK:
                    connection.sendall(bytes(answers.pop(0)._replace(ack=received)))
    return head


@pytest.fixture
def recorded_lender(samples, wire, tmp_path):
    @contextlib.contextmanager
    def serving(name):
        laptop = Machine("laptop", shutil.copytree(samples / "laptop", tmp_path / name / "laptop"))
        tls = load_identity(shutil.copytree(samples / "den", tmp_path / name / "den")).tls
        lender = Side(wire[name], "lender")
        with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor(1) as thread:
            listener.settimeout(120)
            with Pairings.edit(laptop.home) as pairings:
                pairings.lenders[0].addresses = [Address(*listener.getsockname())]
            yield laptop, thread.submit(play_the_lender, listener, tls, lender)

    return serving


def test_a_program_gets_the_right_arrays_and_errors(recorded_lender, wire):
    with recorded_lender("arrays") as (laptop, played), laptop.borrow(grace=5) as gpu:
        assert (gpu.peer, gpu.device.id, gpu.device.memory_limit) == ("den-pc", "cpu", 2**31)
        compute_with_arrays(gpu)
        lease_of(gpu).close(finish=False)  # the recording has no more answers
    head, recorded = played.result(), Side(wire["arrays"], "borrower").head
    assert {*LEASE_HEADER.sub(b"", recorded).splitlines()} <= {*LEASE_HEADER.sub(b"", head).splitlines()}
    assert handshake(head)["versions"]["oldest"] <= handshake(recorded)["versions"]["newest"]


def test_a_program_hears_why_it_is_refused_or_ended(recorded_lender):
    with (
        recorded_lender("refused") as (laptop, _),
        pytest.raises(neargpu.NotShared, match="It shares: cpu"),
        laptop.borrow(),
    ):
        pass
    with recorded_lender("resumed") as (laptop, _), laptop.borrow(grace=5) as gpu:
        assert gpu.memory_used() == 0
        with pytest.raises(neargpu.LenderLost, match="The owner of den-pc ended") as raised:
            gpu.synchronize()
    assert type(raised.value).__name__ == "EndedByOwner"


def test_the_replies_of_the_torch_engine(wire):
    replies = [lease.decode_reply(each.payload) for each in Side(wire["torch"], "lender").frames if each.kind == REPLY]
    properties, room, hints, recalled, product, gradient, failed = replies
    assert msgspec.convert(properties.value, tensors.Properties).figures["total_memory"] == 2**31
    assert msgspec.convert(room.value, tensors.Memory).total == 2**31
    assert hints.value == hint_of(memoryview(WEIGHTS).cast("B")) and recalled.value is True
    x = np.arange(256, dtype="<f4").reshape(2, 128)
    assert (product.data, gradient.data) == ((x @ WEIGHTS.T).tobytes(), x.sum(axis=0).tobytes())
    assert isinstance(error := failed.failure.error(), IndexError) and isinstance(error, neargpu.OperationFailed)


@pytest.mark.parametrize("way", ["pairing", "invitation"])
def test_pairing_gives_the_recorded_messages_code_and_token(samples, wire, way, monkeypatch, holds):
    recorded = [unpack(each.payload) for each in Side(wire[way], "borrower").messages]
    (lender,) = Pairings.load(samples / "laptop").lenders
    monkeypatch.setattr(secrets, "token_bytes", lambda count: recorded[1].get("nonce"))
    side = pairing.BorrowerSide("Zoë's laptop", lender.fingerprint, recorded[0]["invitation"])
    said = [side.hello]
    for message in Side(wire[way], "lender").messages:
        answer = side.receive(received := pairing.decode_message(message.payload))
        said.append(side.confirm() if isinstance(received, pairing.Reveal) else answer)
    assert side.hello.versions.oldest <= recorded[0].pop("versions")["newest"]
    holds(unpack(encode(said)), recorded)
    assert (side.trusted, side.lender_name) == (True, "den-pc")
    assert way == "invitation" or (side.code, side.token) == (wire["code"], lender.token)


def test_the_offer_and_the_announcement(samples, wire):
    greeting, unpaired, _, paired = (each.payload for each in Side(wire["probe"], "lender").messages)
    assert probes.decode_greeting(greeting).name == "den-pc"
    unpaired, paired = probes.decode_offer(unpaired), probes.decode_offer(paired)
    assert (unpaired.paired, paired.paired, paired.addresses) == (False, True, [Address("127.0.0.1", PORT)])
    assert [(each.uuid, each.engines, each.memory_limit) for each in paired.devices] == [
        ("cpu", ["arrays", "torch"], 2**31)
    ]
    name, text = wire["announcement"]["name"], bytes.fromhex(wire["announcement"]["text"])
    recorded = AsyncServiceInfo(mdns.SERVICE, name, PORT, properties=text, parsed_addresses=["127.0.0.1"])
    heard, (lender,) = mdns._announcement(name, recorded), Pairings.load(samples / "laptop").lenders
    assert (heard.id, heard.name, heard.platform, [*heard.addresses]) == (
        lender.id,
        "den-pc",
        "linux",
        lender.addresses,
    )
    assert recorded.properties.keys() <= mdns._service_info(lender.id, "den-pc", PORT, ["127.0.0.1"]).properties.keys()


def test_every_message_is_still_written_as_it_was(wire, holds):
    """A field that is only read under its old name, or in its old place, would pass the other tests."""
    decoders = {CALLS: lease.decode_commands, REQUEST: lease.decode_request, REPLY: lease.decode_reply}
    messages = [(probes.decode_question, each.payload) for each in Side(wire["probe"], "borrower").messages]
    messages += [(probes.decode_question, Side(wire["forget"], "borrower").messages[0].payload)]
    for name in ("arrays", "torch", "resumed"):
        for who, shape in (("borrower", lease.Open), ("lender", lease.Opened)):
            side = Side(wire[name], who)
            header = lease.from_header(LEASE_HEADER.search(side.head)[0].decode(), shape)
            holds(unpack(encode(header)), handshake(side.head))
            messages += [(decoders[frame.kind], frame.payload) for frame in side.frames if frame.kind in decoders]
    for decode, payload in messages:
        holds(unpack(encode(decode(payload))), unpack(payload))
