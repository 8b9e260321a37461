"""Wakes a paired lender over the LAN, with a magic packet."""

import contextlib
import socket
import ssl
import sys
import time
from ipaddress import ip_address, ip_network
from pathlib import Path

from ..errors import Unreachable
from ..protocol.addresses import Address
from ..protocol.limits import WAKE_S
from ..store.pairings import Lender, Pairings
from .dial import Refused, dial
from .news import say

_PORT = 9
_AGAIN_S = 0.5


def send_wake_up(lender: Lender) -> bool:
    """Broadcast on each of this machine's networks that the lender was last seen on. Return whether there is one."""
    sent = False
    for host in dict.fromkeys(address.host for address in lender.addresses if lender.hardware):
        with contextlib.suppress(OSError, UnicodeError):
            family, kind, _, _, where = socket.getaddrinfo(host, _PORT, type=socket.SOCK_DGRAM)[0]
            with socket.socket(family, kind) as asking, socket.socket(family, kind) as sending:
                asking.setsockopt(socket.SOL_SOCKET, socket.SO_DONTROUTE, 1)  # on another network it is nobody's
                asking.connect(where)  # which sends nothing, and finds our address on that network
                if sys.platform == "win32" and not _is_near(asking.getsockname()[0], where[0]):
                    continue
                sending.bind((asking.getsockname()[0], 0, *where[2:]))
                sending.setsockopt(socket.SOL_SOCKET, socket.SO_BROADCAST, 1)
                everyone = "255.255.255.255" if family == socket.AF_INET else "ff02::1"
                for hardware in lender.hardware:
                    sending.sendto(b"\xff" * 6 + bytes.fromhex(hardware) * 16, (everyone, *where[1:]))
                sent = True
    return sent


def _is_near(own: str, other: object) -> bool:
    """Guess whether two addresses are on one network, for Windows, which ignores SO_DONTROUTE."""
    return ip_address(str(other)) in ip_network((own, 64 if ":" in own else 16), strict=False)


def not_woken(name: str) -> Unreachable:
    return Unreachable(
        f"{name} does not answer, and did not wake within {WAKE_S:.0f} s",
        "Check that it is on this network, and that Wake-on-LAN is on in its firmware and its network settings.",
    )


def dial_or_wake(home: Path, lender: Lender) -> tuple[ssl.SSLSocket, Address]:
    try:
        return dial(lender)
    except Unreachable as error:
        if isinstance(error, Refused) or not send_wake_up(lender):
            raise
        latest: Unreachable = error
    say(f"{lender.name} does not answer; waking it, for up to {WAKE_S:.0f} s.")
    deadline = time.monotonic() + WAKE_S
    while time.monotonic() < deadline:
        time.sleep(_AGAIN_S)
        lender = Pairings.load(home).lender(lender.fingerprint) or lender  # it may wake with another address
        try:
            return dial(lender)
        except Unreachable as error:
            latest = error
            send_wake_up(lender)
    raise latest if isinstance(latest, Refused) else not_woken(lender.name)
