"""Connects to a paired lender: finds an address that answers, checks the pin, and upgrades to a lease."""

import contextlib
import http.client
import io
import logging
import queue
import socket
import ssl
import threading
from collections.abc import Callable
from typing import Any, cast

from ..errors import Error, IdentityChanged, ProtocolError, SetupError, Unreachable, VersionMismatch
from ..protocol.addresses import Address, fingerprint_of
from ..protocol.lease import HEADER, PATH, UPGRADE, Open, Opened, decode_failure, from_header, to_header
from ..protocol.limits import CONNECT_S, MAX_MESSAGE
from ..protocol.version import VERSIONS, Versions, agree
from ..store.local import LOCAL
from ..store.pairings import Lender, identity_changed
from ..system import LOCAL_NETWORK_ADVICE, may_be_denied
from .clock import awake_s

TICK_S = 0.2  # the longest that one socket call blocks, since on Windows Ctrl-C waits for it
_HEAD_START_S = 0.25  # that each address has on the next, so that the fastest path wins if it works
_HEADERS_BYTES = 1024

log = logging.getLogger(__name__)


class Refused(Unreachable):
    """The lender's machine is there, and nothing listens on the port."""


def clear_tls_errors() -> None:
    """OpenSSL can keep a broken connection's error for the thread, and Python then raises it on healthy ones.

    Making a TLS object is the only way that the ssl module offers to empty that queue.
    """
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.wrap_bio(ssl.MemoryBIO(), ssl.MemoryBIO(), server_hostname="neargpu")


def _connect(lender: Lender, address: Address) -> ssl.SSLSocket:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    # The pin below takes the place of names and authorities.
    context.check_hostname = False
    context.verify_mode = ssl.CERT_NONE
    with socket.create_connection((address.host, address.port), CONNECT_S) as plain:
        plain.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection = context.wrap_socket(plain)
    if fingerprint_of(connection.getpeercert(binary_form=True) or b"") != lender.fingerprint:
        connection.close()
        raise identity_changed(lender, address)
    return connection


def dial(lender: Lender, last_used: Address | None = None) -> tuple[ssl.SSLSocket, Address]:
    """Return the first connection on which the lender shows its pinned certificate. Nothing has been sent on it."""
    clear_tls_errors()
    outcomes: queue.SimpleQueue[tuple[Address, ssl.SSLSocket | Exception]] = queue.SimpleQueue()
    first = threading.Lock()

    def attempt(address: Address) -> None:
        try:
            connection = _connect(lender, address)
        except (OSError, UnicodeError, Error) as error:
            outcomes.put((address, error))
            return
        if first.acquire(blocking=False):
            outcomes.put((address, connection))
        else:
            connection.close()

    addresses = list(dict.fromkeys([*lender.addresses, *([last_used] if last_used else [])]))
    waiting, failures = list(addresses), dict[Address, Exception]()
    deadline = awake_s() + 2 * CONNECT_S + _HEAD_START_S * len(waiting)
    while len(failures) < len(addresses) and awake_s() < deadline:
        if waiting:
            threading.Thread(target=attempt, args=(waiting.pop(0),), daemon=True).start()
        try:
            address, outcome = outcomes.get(timeout=_HEAD_START_S)
        except queue.Empty:
            continue
        if isinstance(outcome, ssl.SSLSocket):
            return outcome, address
        failures[address] = outcome
        log.debug("Dialling %s at %s failed. %s", lender.name, address, outcome)
    # Only the latest address speaks for the lender. The others may have passed to other machines long ago.
    raise _explain(lender, failures.get(last_used or addresses[0]) if addresses else None)


def _explain(lender: Lender, failure: Exception | None) -> Error:
    if lender.name == LOCAL and [address.host for address in lender.addresses] == ["127.0.0.1"]:
        return Refused("This machine's own GPU is reached through its node, which has stopped. Run `neargpu status`.")
    if isinstance(failure, ConnectionRefusedError):
        return Refused(f"{lender.name} is not sharing anything. Ask its owner to click Share, or run `neargpu share`.")
    if isinstance(failure, IdentityChanged):
        return failure
    return Unreachable(
        f"{lender.name} does not answer at {', '.join(map(str, lender.addresses))}. Check that it is awake and on "
        "this network. If its address has changed, the window or `neargpu peers` finds it again."
        + f" {LOCAL_NETWORK_ADVICE}"
        * may_be_denied(failure)
    )


class _Answer(io.RawIOBase):
    """A lender's HTTP response, which may not be longer or slower than any real one."""

    def __init__(self, connection: ssl.SSLSocket, timeout: float, wanted: Callable[[], bool]) -> None:
        self._connection, self._deadline, self._left = connection, awake_s() + timeout, MAX_MESSAGE + _HEADERS_BYTES
        self._wanted = wanted
        connection.settimeout(TICK_S)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while self._left > 0 and awake_s() < self._deadline and self._wanted():
            with contextlib.suppress(TimeoutError):
                count = self._connection.recv_into(buffer)
                self._left -= count
                return count
        raise TimeoutError("no answer in time" if self._left > 0 else "too long an answer")

    def makefile(self, mode: str) -> io.BufferedReader:
        return io.BufferedReader(self)


def ask(
    connection: ssl.SSLSocket,
    lender: Lender,
    path: str,
    headers: dict[str, str],
    timeout: float,
    wanted: Callable[[], bool] = lambda: True,
) -> tuple[str, bytes]:
    """Return the answer's lease header and body. Raises OSError if the connection fails, or the lender's refusal."""
    connection.settimeout(timeout)
    headers = {"Host": "neargpu", "Authorization": f"Bearer {lender.token.hex()}", **headers}
    lines = [f"GET {path} HTTP/1.1", *(f"{name}: {value}" for name, value in headers.items()), "", ""]
    connection.sendall("\r\n".join(lines).encode())
    # The lender sends nothing more before we do, so reading ahead here loses nothing.
    with http.client.HTTPResponse(cast(socket.socket, _Answer(connection, timeout, wanted))) as response:
        try:
            response.begin()
            body = b"" if response.status == http.HTTPStatus.SWITCHING_PROTOCOLS else response.read(MAX_MESSAGE)
        except (http.client.HTTPException, ValueError) as error:
            raise ConnectionError(str(error)) from None
    if response.status == http.HTTPStatus.INTERNAL_SERVER_ERROR:
        raise SetupError(f"NearGPU on {lender.name} met an error of its own. Its owner should run `neargpu doctor`.")
    if response.status == http.HTTPStatus.NOT_FOUND:
        raise VersionMismatch(f"NearGPU on {lender.name} is too old for this. Update NearGPU on {lender.name}.")
    if response.status not in (http.HTTPStatus.SWITCHING_PROTOCOLS, http.HTTPStatus.OK):
        raise decode_failure(body).error()
    return response.getheader(HEADER, ""), body


def upgrade(connection: ssl.SSLSocket, lender: Lender, request: Open, timeout: float) -> Opened:
    """Ask for a lease on a dialled connection."""
    headers = {"Connection": "Upgrade", "Upgrade": UPGRADE, HEADER: to_header(request)}
    opened = from_header(ask(connection, lender, PATH, headers, timeout)[0], Opened)
    agree(VERSIONS, Versions(opened.version, opened.version), "this machine", lender.name)
    if request.resume and opened.lease != request.resume.lease:
        raise ProtocolError(f"{lender.name} resumed another lease than the one asked for.")
    return opened
