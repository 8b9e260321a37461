"""A lender that holds the right certificate, and then says anything. The program gets an error that it can catch."""

import contextlib
import itertools
import socket
import threading

import pytest

import neargpu
from neargpu.errors import Failure
from neargpu.protocol.addresses import Address
from neargpu.protocol.codec import encode
from neargpu.protocol.devices import Device
from neargpu.protocol.frames import ACK, CHUNK, END, PING, REPLY, REQUEST, FrameReader, pack
from neargpu.protocol.lease import HEADER, Opened, Reply, Spec, to_header
from neargpu.store.identity import load_identity
from neargpu.store.pairings import Lender, Pairings

OPENED = to_header(Opened(1, ["resume"], "lease", b"secret", 0, Device(id="cpu", name="\x1b[2JCPU", kind="cpu")))
WELCOME = f"HTTP/1.1 101 OK\r\n{HEADER}: {OPENED}\r\n\r\n".encode()


def reply(**fields):
    return pack(REPLY, 1, payload=encode(Reply(1, **fields)))


@pytest.fixture
def borrow_from(tmp_path, monkeypatch):
    """The lender sends `welcome`, answers heartbeats if it is to, and meets a request with `answer`."""
    identity, listener = load_identity(tmp_path / "den"), socket.create_server(("127.0.0.1", 0))
    lender = Lender(identity.fingerprint, "den", b"token", [Address("127.0.0.1", listener.getsockname()[1])])
    Pairings(lenders=[lender]).save(tmp_path)
    monkeypatch.setenv("NEARGPU_HOME", str(tmp_path))

    def serve(connection, welcome, answer):
        with contextlib.suppress(OSError), identity.tls.wrap_socket(connection, server_side=True) as link:
            link.recv(65536)
            for part in welcome:
                link.sendall(part)
            reader = FrameReader()
            while answer is not None and (count := link.recv_into(reader.space())):
                reader.filled(count)
                while frame := reader.take():
                    link.sendall({PING: pack(ACK), REQUEST: answer}.get(frame[0], b""))

    def accept(*script):
        with contextlib.suppress(OSError):
            while True:
                threading.Thread(target=serve, args=(listener.accept()[0], *script), daemon=True).start()

    def borrow(answer, welcome=(WELCOME,)):
        threading.Thread(target=accept, args=(welcome, answer), daemon=True).start()
        return neargpu.borrow("den", grace=0)

    with listener:
        yield borrow
        with contextlib.suppress(OSError):
            listener.shutdown(socket.SHUT_RDWR)


@pytest.mark.parametrize(
    ("answer", "says"),
    [
        (b"\xff" * 29, "not part of the protocol"),
        (pack(ACK, 0, 99), "acknowledged before it was sent"),
        (pack(REPLY, 7), "out of turn"),
        (pack(REPLY, 1, payload=b"\x91" * 100_000), "malformed"),
        (reply(device_s=float("nan")), "malformed"),
        (reply(data=bytes(17)), "does not fit"),
        (reply(data=bytes(8)), "does not fit"),
        (reply() + pack(CHUNK, 2, payload=bytes(4096)), "does not fit"),
        (reply() + pack(CHUNK, 2), "does not fit"),
        (reply(failure=Failure("SystemExit", "\x1b]0;owned\x07" + "x" * 500_000, "KeyboardInterrupt")), "owned"),
        (pack(END, payload=b"\xc1"), "malformed"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_answer_is_an_error_and_never_data(borrow_from, answer, says):
    with pytest.raises(neargpu.Error, match=says) as raised, borrow_from(answer) as gpu:
        assert gpu.device.name == "[2JCPU"
        gpu.xp.ones(2).get()
    assert len(str(raised.value)) <= 2000 and "\x1b" not in str(raised.value)


@pytest.mark.parametrize(
    "results",
    [None, [Spec("object", (2,))], [Spec("int64", (2**62, 2**62))], [Spec("int64", (2**50,))], [Spec("int64", ())] * 3],
    ids=["none", "objects", "overflowing", "a petabyte", "too many"],
)
def test_results_that_cannot_be_are_refused(borrow_from, results):
    with pytest.raises(neargpu.Error), borrow_from(reply(results=results)) as gpu:
        gpu.xp.flatnonzero(gpu.xp.ones(2)).get()


@pytest.mark.parametrize(
    ("welcome", "says"),
    [
        (itertools.repeat(b"HTTP/1.1 100 Continue\r\n\r\n"), "hung up while opening"),
        (itertools.chain([b"HTTP/1.1 409 No\r\n\r\n"], itertools.repeat(bytes(4096))), "malformed|too long"),
        ([b"HTTP/1.1 409 No\r\nTransfer-Encoding: chunked\r\n\r\n-5\r\n"], "hung up|malformed"),
        ([b"HTTP/1.1 101 OK\r\n\r\n"], "handshake is malformed"),
        ([WELCOME], "says nothing on it"),
    ],
    ids=["endless headers", "endless body", "bad chunks", "no handshake", "drops each connection"],
)
def test_a_bad_welcome_ends_in_an_error(borrow_from, welcome, says):
    with pytest.raises(neargpu.Error, match=says):
        borrow_from(None, welcome)
