"""Joins two hosts by a link that delays each packet, for any protocol and port. Not every kernel has netem."""

import fcntl
import os
import select
import struct
import sys
import time
from collections import deque
from pathlib import Path

from .lan import Host

INTERFACE = "air0"
_SET_INTERFACE, _BARE_TUNNEL = 0x400454CA, 0x1001


def join(first: Host, second: Host, round_trip_s: float) -> None:
    """The hosts must not be plugged in elsewhere."""
    ends = []
    for host in (first, second):
        with host.inside():
            ends.append(os.open("/dev/net/tun", os.O_RDWR | os.O_NONBLOCK))
            fcntl.ioctl(ends[-1], _SET_INTERFACE, struct.pack("16sH22x", INTERFACE.encode(), _BARE_TUNNEL))
        # Large packets, so that Python keeps up.
        host.namespace.run(f"ip address add {host.address}/24 dev {INTERFACE}", f"ip link set {INTERFACE} up mtu 9000")
    arguments = [str(round_trip_s / 2), *map(str, ends)]
    first.spawn(sys.executable, "-m", __name__, *arguments, cwd=Path(__file__).parents[1], pass_fds=ends)
    for end in ends:
        os.close(end)


def _carry(delay_s: float, first: int, second: int) -> None:
    in_flight: deque[tuple[float, int, bytes]] = deque()
    while True:
        wait_s = max(0.0, in_flight[0][0] - time.perf_counter()) if in_flight else None
        for end in select.select([first, second], [], [], wait_s)[0]:
            in_flight.append((time.perf_counter() + delay_s, first + second - end, os.read(end, 65536)))
        while in_flight and in_flight[0][0] <= time.perf_counter():
            os.write(*in_flight.popleft()[1:])


if __name__ == "__main__":
    _carry(float(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]))
