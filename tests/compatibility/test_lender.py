"""Today's node, on an earlier release's home, serves the bytes of that release's borrower."""

import base64
import contextlib
import hashlib
import importlib.util
import json

import msgspec
import pytest

from neargpu.api import actions
from neargpu.store.pairings import Pairings
from testbed.machine import until
from testbed.wire import stranger
from tests.compatibility.scenes import GPU, PORT, WEIGHTS, keys_of
from tests.compatibility.wire import (
    CHUNK,
    END,
    LEASE_HEADER,
    REPLY,
    Side,
    handshake,
    read_frame,
    read_head,
    read_message,
    unpack,
)

FIGURES = {"cuda", "bfloat16", "figures", "free", "total", "held"}  # in the answers about a device


def sides(connection):
    return Side(connection, "borrower"), Side(connection, "lender")


@contextlib.contextmanager
def connected(head):
    """Yield a function that sends, the stream of answers, and the head of the response."""
    with stranger(PORT) as connection, connection.makefile("rb") as stream:
        connection.settimeout(120)
        connection.sendall(head)
        yield connection.sendall, stream, read_head(stream)


def same_keys(now, recorded):
    return keys_of(recorded).keys() <= keys_of(now).keys()


def test_nodes_take_up_their_homes(samples, den, laptop):
    status, (lender,) = den.at_start, Pairings.load(laptop.home).lenders
    assert (status.id, status.port, status.missing) == (lender.id, PORT, [GPU])
    assert [(each.id, each.memory_limit, each.terms.leases) for each in status.shared] == [("cpu", 2**31, 3)]
    assert [(each.name, each.role, each.kernels) for each in status.pairings] == [("Zoë's laptop", "borrower", True)]
    assert (WEIGHTS.nbytes, 1) in [(each.size, each.arrays) for each in den.ask(actions.GetCache())]
    oldest = json.loads((samples / "den/loans.old.jsonl").read_bytes().strip().splitlines()[0])
    assert den.ask(actions.GetLoans())[-1].lease == oldest["lease"]
    laptop.start()
    (attached,) = until(lambda: [each for each in laptop.ask(actions.GetStatus(settled=True)).attached if each.online])
    assert (attached.alias, attached.peer, attached.device) == ("cuda:0", "den-pc", "cpu")
    assert laptop.peer("den-pc").checks[0].failure == "multiplied two matrices wrongly"
    with laptop.borrow() as gpu:
        assert gpu.xp.arange(4).sum() == 6


def test_probes(den, wire):
    borrower, lender = sides(wire["probe"])
    with connected(borrower.head) as (send, stream, _):
        send(borrower.body)
        now = [unpack(read_message(stream).payload) for _ in lender.messages]
    assert all(map(same_keys, now, (unpack(each.payload) for each in lender.messages)))
    greeting, unpaired, echo, paired = now
    assert greeting["versions"]["oldest"] <= unpack(lender.messages[0].payload)["versions"]["newest"]
    assert (greeting["name"], echo["type"], unpaired["paired"], paired["paired"]) == ("den-pc", "Echo", False, True)
    assert [(each["id"], each["uuid"]) for each in unpaired["devices"] + paired["devices"]] == [
        ("cpu", None),
        ("cpu", "cpu"),
    ]
    assert paired["addresses"] == [["127.0.0.1", PORT]]


def hashed(*fields):
    return hashlib.sha256(b"".join(len(field).to_bytes(4, "big") + field for field in fields)).digest()


def forget(wire, token):
    """Send the recorded Forget about another token, and return whether the lender still knows that."""
    borrower, _ = sides(wire["forget"])
    payload = borrower.messages[0].payload
    payload = payload.replace(unpack(payload)["token"], token)
    with connected(borrower.head) as (send, stream, _):
        send(bytes([0x82, 0x80 | len(payload)]) + bytes(4) + payload)
        return [unpack(read_message(stream).payload) for _ in ("Greeting", "Offer")][1]["paired"]


def token_hashes(den):
    return [each.token_hash for each in Pairings.load(den.home).borrowers]


def test_pairing_by_code_and_forgetting(den, laptop, wire):
    borrower, lender = sides(wire["pairing"])
    hello, nonce, confirm, acknowledge = borrower.messages
    fingerprint = bytes.fromhex(Pairings.load(laptop.home).lenders[0].fingerprint)

    def code(commit, reveal):
        both = str(commit["version"]).encode(), fingerprint, "Zoë's laptop".encode(), commit["name"].encode()
        assert commit["commitment"] == hashed(b"commit", *both, reveal["nonce"])
        number = hashed(b"code", *both, unpack(nonce.payload)["nonce"], reveal["nonce"])
        return f"{int.from_bytes(number, 'big') % 10**6:06}"

    recorded = [unpack(each.payload) for each in lender.messages]
    assert code(*recorded[:2]) == wire["code"]
    with connected(borrower.head) as (send, stream, _):

        def answer_to(message):
            send(message.raw)
            return unpack(read_message(stream).payload)

        commit, reveal = answer_to(hello), answer_to(nonce)
        den.ask(actions.AnswerRequest(den.ask(actions.GetRequests())[-1].id, code(commit, reveal)))
        grant, done = answer_to(confirm), answer_to(acknowledge)
    assert commit["version"] == recorded[0]["version"]
    assert [each["type"] for each in (commit, reveal, grant, done)] == [each["type"] for each in recorded]
    assert hashlib.sha256(grant["token"]).hexdigest() in token_hashes(den)
    assert not forget(wire, grant["token"]) and len(token_hashes(den)) == 1


def test_pairing_by_invitation(den, wire):
    borrower, _ = sides(wire["invitation"])
    with connected(borrower.head) as (send, stream, _):
        send(borrower.messages[0].raw)
        abort = unpack(read_message(stream).payload)
    assert (abort["type"], abort["failure"]["kind"]) == ("Abort", "PairingFailed")
    assert "already been used" in abort["failure"]["message"]
    with Pairings.edit(den.home) as pairings:
        next(each for each in pairings.invitations if each.used).used = False
    with connected(borrower.head) as (send, stream, _):
        send(b"".join(message.raw for message in borrower.messages))
        grant, done = (unpack(read_message(stream).payload) for _ in range(2))
    assert (grant["name"], done["type"]) == ("den-pc", "Done")
    assert hashlib.sha256(grant["token"]).hexdigest() in token_hashes(den)
    forget(wire, grant["token"])


def replay(borrower, lender, send, stream):
    """Send each frame once what it acknowledges has come, and compare the answers with the recorded ones."""
    recorded, answers = [frame for frame in lender.frames if frame.kind in (REPLY, CHUNK)], []

    def await_frames(count):
        while len(answers) < count:
            frame = read_frame(stream)
            assert frame.kind != END, frame.payload
            answers.extend([frame] * (frame.kind in (REPLY, CHUNK)))

    for frame in borrower.frames:
        await_frames(len(recorded) if frame.kind == END else frame.ack)
        send(bytes(frame))
    await_frames(len(recorded))
    assert [*map(meaning, answers)] == [*map(meaning, recorded)]


def meaning(frame):
    """Leave out the durations, an error's words, and figures that depend on the machine."""
    if frame.kind == CHUNK:
        return frame.number, frame.payload
    request, failure, results, sequence, data, _, _, _, _, value, *_ = unpack(frame.payload)
    failure = failure and (failure["kind"], failure["familiar"])
    value = {key: type(value[key]) for key in value.keys() & FIGURES} if isinstance(value, dict) else value
    return frame.number, request, failure, results, sequence, data, value


@pytest.mark.parametrize("engine", ["arrays", "torch"])
def test_a_lease_gives_the_recorded_results(den, wire, engine):
    """PyTorch's weights come from the recorded upload cache."""
    if engine == "torch" and not importlib.util.find_spec("torch"):
        pytest.skip("needs PyTorch")
    borrower, lender = sides(wire[engine])
    with connected(borrower.head) as (send, stream, head):
        assert head.startswith(b"HTTP/1.1 101 ")
        now, recorded = handshake(head), handshake(lender.head)
        assert same_keys(now, recorded) and all(now[key] == recorded[key] for key in ("version", "features"))
        replay(borrower, lender, send, stream)


def test_a_lease_is_refused_resumed_and_ended(den, wire):
    borrower, lender = sides(wire["refused"])
    with connected(borrower.head) as (_, stream, head):
        length = int(head.lower().partition(b"content-length: ")[2].split()[0])
        assert head.split()[1] == lender.head.split()[1] == b"409"
        assert unpack(stream.read(length))["kind"] == unpack(lender.body)["kind"]
    first, (borrower, lender) = Side(wire["arrays"], "borrower"), sides(wire["resumed"])
    with connected(first.head) as (_, _, head):
        opened, asked = handshake(head), handshake(borrower.head)
        asked["resume"] |= {"lease": opened["lease"], "secret": opened["secret"]}
        resuming = LEASE_HEADER.sub(base64.b64encode(msgspec.msgpack.encode(asked)), borrower.head)
        with connected(resuming) as (send, stream, head):
            assert handshake(head)["lease"] == opened["lease"]
            replay(borrower, lender, send, stream)
            den.ask(actions.EndLease(opened["lease"]))
            end = next(frame for frame in iter(lambda: read_frame(stream), None) if frame.kind == END)
    assert unpack(end.payload)["kind"] == unpack(lender.frames[-1].payload)["kind"]
