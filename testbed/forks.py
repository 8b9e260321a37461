"""Starts `neargpu` by forking a process that has its imports behind it, since those are most of what a start costs.

The fork is a child of the caller, in the caller's network namespace, with its own streams, folder and variables. Only
Linux can arrange that. This file is also the program of the process that is forked.
"""

import atexit
import ctypes
import gc
import importlib
import inspect
import json
import os
import runpy
import socket
import subprocess
import sys
import threading
from collections.abc import Sequence
from typing import Any, NoReturn

NEARGPU = [sys.executable, "-P", "-m", "neargpu"]

_ADOPT_ORPHANS, _NEW_NETWORK = 36, 0x40000000
_NETWORK = "/proc/thread-self/ns/net"
_READ_AT_START = ("PYTHON", "LD_", "LC_", "LANG", "SSL_")  # variables that a fork would be too late for
_UNDERSTOOD = {"stdin", "stdout", "stderr", "encoding", "env", "cwd"}
_MESSAGE_BYTES = 2**18


class Forks:
    """Close it when done."""

    def __init__(self) -> None:
        self._variables = dict(os.environ)
        self._originals: dict[str, tuple[socket.socket, subprocess.Popen[bytes]]] = {}
        self._lock = threading.Lock()

    def popen(self, command: Sequence[Any], **options: Any) -> "subprocess.Popen[str]":
        """As `subprocess.Popen`, which also starts whatever a fork cannot stand for."""
        ours = list(command[: len(NEARGPU)]) == NEARGPU
        usual = _read_at_start(options["env"]) == _read_at_start(self._variables)
        if ours and usual and options.keys() <= _UNDERSTOOD:
            return _Fork(self, command, **options)
        return subprocess.Popen(command, **options)

    def fork(self, arguments: list[str], variables: dict[str, str], folder: str, streams: list[int]) -> int:
        kind = "serve" if arguments[:1] == ["serve"] else "command"  # the window knows a node by that word
        libc, request = ctypes.CDLL(None), json.dumps([arguments, variables, folder]).encode()
        with self._lock, open(_NETWORK, "rb") as network:  # noqa: PTH123
            if kind not in self._originals:
                self._originals[kind] = _start_original(kind, self._variables)
            link, original = self._originals[kind]
            libc.prctl(_ADOPT_ORPHANS, 1, 0, 0, 0)
            try:
                socket.send_fds(link, [request], [*streams, network.fileno()])
                pid, adopted = link.recv(16), link.recv(16)
            finally:
                libc.prctl(_ADOPT_ORPHANS, 0, 0, 0, 0)
        if not adopted:
            raise RuntimeError(original.communicate()[1].decode())
        return int(pid)

    def close(self) -> None:
        for link, original in self._originals.values():
            link.close()
            original.kill()
            original.communicate()


class _Fork(subprocess.Popen):  # type: ignore[type-arg]
    def __init__(self, forks: Forks, command: Sequence[Any], **options: Any) -> None:
        self._forks = forks
        super().__init__(command, **options)

    def _execute_child(self, *arguments: Any) -> None:
        given = inspect.signature(super()._execute_child).bind(*arguments).arguments
        ends = [given[name] for name in ("p2cread", "p2cwrite", "c2pread", "c2pwrite", "errread", "errwrite")]
        streams = [own if end == -1 else end for own, end in enumerate((ends[0], ends[3], ends[5]))]
        words = [os.fspath(word) for word in given["args"][len(NEARGPU) :]]
        variables = {name: os.fspath(value) for name, value in given["env"].items()}
        self.pid = self._forks.fork(words, variables, os.path.abspath(given["cwd"] or "."), streams)  # noqa: PTH100
        self._child_created = True
        self._close_pipe_fds(*ends)


def _read_at_start(variables: dict[str, str]) -> dict[str, str]:
    return {name: value for name, value in variables.items() if name.startswith(_READ_AT_START)}


def _start_original(kind: str, variables: dict[str, str]) -> tuple[socket.socket, subprocess.Popen[bytes]]:
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    with theirs:
        command, pipe = [sys.executable, "-P", __file__, kind, str(theirs.fileno())], subprocess.PIPE
        streams = {"stdin": pipe, "stdout": pipe, "stderr": pipe}
        return ours, subprocess.Popen(command, env=variables, pass_fds=[theirs.fileno()], **streams)


def _await_fork(link: socket.socket) -> tuple[bytes, list[int]]:
    """Return only in a fork. Its parent leaves at once, so that the caller adopts it."""
    while True:
        request, descriptors, _, _ = socket.recv_fds(link, _MESSAGE_BYTES, 4)
        if not request:
            os._exit(0)
        if not (parent := os.fork()):
            if not (pid := os.fork()):
                return request, descriptors
            link.send(b"%d" % pid)
            os._exit(0)
        for descriptor in descriptors:
            os.close(descriptor)
        os.waitpid(parent, 0)
        link.send(b"adopted")


def _leave(code: int) -> NoReturn:
    """End as Python does, but for taking the modules apart, which would cost more than all that a command did."""
    threading._shutdown()
    atexit._run_exitfuncs()
    gc.collect()  # so that a task whose error nobody retrieved says so
    for stream in (sys.stdout, sys.stderr):
        stream.flush()
    os._exit(code)


def _main(kind: str, descriptor: str) -> None:
    gc.disable()
    importlib.import_module("neargpu.cli.main")
    if kind == "serve":  # another command gets no more modules than it would have loaded by itself
        importlib.import_module("neargpu.node.node")
    gc.freeze()
    gc.enable()
    with socket.socket(fileno=int(descriptor)) as link:
        request, (*streams, network) = _await_fork(link)
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
    if not os.path.samestat(os.fstat(network), os.stat(_NETWORK)) and ctypes.CDLL(None).setns(network, _NEW_NETWORK):  # noqa: PTH116
        sys.exit("The fork could not enter its network namespace.")
    for each in (*streams, network):
        os.close(each)
    sys.argv[1:], variables, folder = json.loads(request)
    os.environ.clear()
    os.environ.update(variables)
    os.chdir(folder)
    try:
        runpy.run_module("neargpu", run_name="__main__", alter_sys=True)
    except SystemExit as leaving:
        if isinstance(leaving.code, int) and "PySide6" not in sys.modules:  # Qt can crash as it is taken down
            _leave(leaving.code)
        raise


if __name__ == "__main__":
    _main(*sys.argv[1:])
