"""Linux network namespaces, with or without root."""

import contextlib
import ctypes
import fcntl
import os
import socket
import struct
import subprocess
from collections.abc import Iterator
from pathlib import Path

_NEW_NETWORK, _NEW_USER = 0x40000000, 0x10000000
_SET_FLAGS, _UP = 0x8914, 0x1
_CURRENT = "/proc/thread-self/ns/net"

_libc = ctypes.CDLL(None, use_errno=True)


def _checked(result: int) -> None:
    if result:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def _raise_loopback() -> None:
    with socket.socket() as any_socket:
        fcntl.ioctl(any_socket, _SET_FLAGS, struct.pack("16sH22x", b"lo", _UP))


def leave_the_network() -> None:
    """Move this process, which must have one thread, and all that it starts to a network with only loopback."""
    user, group = os.getuid(), os.getgid()
    if _libc.unshare(_NEW_NETWORK):
        _checked(_libc.unshare(_NEW_USER | _NEW_NETWORK))
        for name, text in (("setgroups", "deny"), ("uid_map", f"0 {user} 1"), ("gid_map", f"0 {group} 1")):
            Path("/proc/self", name).write_text(text)
    _raise_loopback()
    os.environ["PATH"] += ":/usr/sbin:/sbin"


class Namespace:
    def __init__(self) -> None:
        with _returning():
            _checked(_libc.unshare(_NEW_NETWORK))
            _raise_loopback()
            self._descriptor = os.open(_CURRENT, os.O_RDONLY)
        self.path = f"/proc/{os.getpid()}/fd/{self._descriptor}"

    @contextlib.contextmanager
    def inside(self) -> Iterator[None]:
        """Sockets, threads and processes that this thread makes meanwhile belong to the namespace."""
        with _returning():
            _checked(_libc.setns(self._descriptor, _NEW_NETWORK))
            yield

    def run(self, *commands: str) -> None:
        with self.inside():
            for command in commands:
                subprocess.run(command.split(), check=True)

    def close(self) -> None:
        os.close(self._descriptor)


@contextlib.contextmanager
def _returning() -> Iterator[None]:
    origin = os.open(_CURRENT, os.O_RDONLY)
    try:
        yield
    finally:
        _checked(_libc.setns(origin, _NEW_NETWORK))
        os.close(origin)
