"""Damaged input, to each parser alone and to a running node."""

import base64
import contextlib
import socket

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from neargpu.api import actions
from neargpu.protocol.frames import END, pack
from neargpu.protocol.lease import HEADER, Open
from neargpu.protocol.version import VERSIONS
from neargpu.store.pairings import Pairings
from testbed.fuzz.parsers import PARSERS, announcing, damaged, parse
from testbed.machine import until
from testbed.wire import open_lease, stranger, websocket_message, websocket_request


@pytest.mark.parametrize("name", PARSERS)
@settings(max_examples=400)
@given(data=st.data())
def test_a_parser_raises_only_our_errors_and_passes_on_only_plain_text(name, data):
    parse(name, data.draw(damaged(name) | st.binary(max_size=40)))


def test_a_node_outlasts_damaged_requests_messages_frames_and_announcements(pair, isolated):
    den, laptop = pair
    port, token = den.ask(actions.GetStatus()).port, Pairings.load(laptop.home).lenders[0].token.hex()
    den.ask(actions.Share("cpu", leases="64"))

    def say(connection, *parts, answered=True):
        with connection, contextlib.suppress(OSError):
            for part in parts:
                connection.sendall(part)
                if answered:
                    connection.recv(65536)

    @settings(max_examples=60)
    @given(st.data())
    def as_a_stranger(data):
        header = base64.b64encode(data.draw(damaged("handshake"))).decode()
        headers = f"Host: a\r\nAuthorization: Bearer {token}\r\n{HEADER}: {header}\r\n\r\n"
        for path in ("/lease", "/queue"):
            say(stranger(port), f"GET {path} HTTP/1.1\r\n{headers}".encode())
        broken, at = bytearray(websocket_request("/probe")), data.draw(st.integers(0, 140))
        broken[at : at + 1] = data.draw(st.binary(max_size=3))
        say(stranger(port), bytes(broken) + data.draw(st.binary(max_size=20)), answered=False)
        for path, name in (("/probe", "probes"), ("/probe", "groups"), ("/pair", "pairing")):
            messages = b"".join(map(websocket_message, data.draw(damaged(name)).split(b"\xc1")))
            say(stranger(port), websocket_request(path), messages + b"\x88\x80" + bytes(4))
        multicast.sendto(data.draw(damaged("announcement")), ("224.0.0.251", 5353))

    @settings(max_examples=15)
    @given(damaged("frames"))
    def as_a_borrower(frames):
        say(open_lease(laptop, Open(VERSIONS, [], grace_s=0))[0], frames + pack(END), answered=False)

    with laptop.borrow() as gpu, socket.socket(type=socket.SOCK_DGRAM) as multicast:
        multicast.setsockopt(socket.IPPROTO_IP, socket.IP_MULTICAST_IF, socket.inet_aton("127.0.0.1"))
        as_a_stranger()
        as_a_borrower()
        multicast.sendto(announcing("cd" * 8, port), ("224.0.0.251", 5353))
        assert gpu.xp.ones(2).sum() == 2
        until(lambda: len(den.ask(actions.GetStatus()).leases) == 1)
    assert [each.name for each in den.ask(actions.GetStatus()).pairings] == [laptop.name]
    assert laptop.peer(den.name).online
