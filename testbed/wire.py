"""Speaks to a node below the client's level, to say what our own client never would."""

import socket
import ssl
from collections.abc import Iterable

import msgspec

from neargpu.client.lease.commands import metered
from neargpu.client.lease.lease import Lease
from neargpu.link.dial import dial, upgrade
from neargpu.protocol.frames import END, FrameReader
from neargpu.protocol.lease import Command, Open, Opened, Question, Reply, decode_failure
from neargpu.store.pairings import Pairings

from .machine import Machine

_ANYONE = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
_ANYONE.check_hostname, _ANYONE.verify_mode = False, ssl.CERT_NONE
_UPGRADE = "Upgrade: websocket\r\nConnection: Upgrade\r\nSec-WebSocket-Version: 13\r\nSec-WebSocket-Key: " + "A" * 22


def stranger(port: int, source: str = "127.0.0.1") -> ssl.SSLSocket:
    return _ANYONE.wrap_socket(socket.create_connection(("127.0.0.1", port), 20, (source, 0)))


def websocket_request(path: str) -> bytes:
    return f"GET {path} HTTP/1.1\r\nHost: neargpu\r\n{_UPGRADE}==\r\n\r\n".encode()


def websocket_message(payload: bytes) -> bytes:
    """Binary, with a mask of zeros."""
    return b"\x82\xff" + len(payload).to_bytes(8, "big") + bytes(4) + payload


def open_lease(laptop: Machine, request: Open, **changes: object) -> tuple[ssl.SSLSocket, Opened]:
    lender = msgspec.structs.replace(Pairings.load(laptop.home).lenders[0], **changes)
    connection, _ = dial(lender)
    try:
        opened = upgrade(connection, lender, request, 30)
    except BaseException:
        connection.close()
        raise
    connection.settimeout(30)
    return connection, opened


def reason_for_ending(connection: ssl.SSLSocket) -> Exception:
    reader = FrameReader()
    while True:
        while frame := reader.take():
            if frame[0] == END:
                return decode_failure(frame[4]).error()
        if not (count := connection.recv_into(reader.space())):
            raise ConnectionError("closed with no reason")
        reader.filled(count)


@metered
def exchange(lease: Lease, commands: Iterable[Command], question: Question | None = None) -> Reply | None:
    """Send commands on a real lease, as no front end would write them."""
    for command in commands:
        lease._send(command)
    return question and lease._ask(question)
