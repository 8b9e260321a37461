"""What each system offers for keeping a worker within bounds, beside its sandbox. Only Linux has them all."""

import contextlib
import ctypes
import os
import signal
import sys
from pathlib import Path
from typing import NamedTuple

from ..protocol.limits import MAX_WORKER_DESCRIPTORS
from . import on_end_of_input


class HostMemory(NamedTuple):
    used: int  # resident or swapped, and not backed by a file
    mapped: int  # as `cap_host_memory` counts it: used or not


if sys.platform == "linux":
    import resource

    _PARENT_DEATH_SIGNAL, _NO_NEW_PRIVILEGES, _CAPABILITIES_V3, _PAST_FILE_MODES = 1, 38, 0x20080522, 0b110

    def die_with_parent() -> None:
        """Have the kernel end this process with the thread that started it, even in mid-call or frozen."""
        if ctypes.CDLL(None, use_errno=True).prctl(_PARENT_DEATH_SIGNAL, ctypes.c_ulong(signal.SIGKILL)):
            raise OSError(ctypes.get_errno(), "cannot tie the worker to its node")

    def die_with_parent_after_exec() -> None:
        die_with_parent()
        # Or root would get its capabilities back from `exec`, and lose that tie with them.
        ctypes.CDLL(None).prctl(_NO_NEW_PRIVILEGES, *map(ctypes.c_ulong, (1, 0, 0, 0)))

    def give_up_privileges(largest_file: int) -> None:
        """Leave no core dump of a borrower's data, be the first to go when memory runs out, and stop being root."""
        limits = {
            resource.RLIMIT_CORE: 0,
            resource.RLIMIT_FSIZE: largest_file,
            resource.RLIMIT_NOFILE: MAX_WORKER_DESCRIPTORS,
        }
        for which, most in limits.items():
            hard = resource.getrlimit(which)[1]
            resource.setrlimit(which, (most if hard < 0 else min(most, hard),) * 2)
        with contextlib.suppress(OSError):
            Path("/proc/self/oom_score_adj").write_text("1000")
        # Root may need those two to read its own environment. Landlock holds whatever the file modes say.
        libc, header, sets = ctypes.CDLL(None), (ctypes.c_uint32 * 2)(_CAPABILITIES_V3, 0), (ctypes.c_uint32 * 6)()
        libc.capget(header, sets)
        kept = sets[0] & _PAST_FILE_MODES
        if libc.capset(header, (ctypes.c_uint32 * 6)(kept, kept)):
            raise OSError("cannot drop root's capabilities")

    def host_memory(pid: int) -> HostMemory | None:
        lines = Path(f"/proc/{pid}/status").read_bytes().splitlines()
        sizes = {line.partition(b":")[0]: int(line.split()[1]) * 1024 for line in lines[1:] if line.endswith(b" kB")}
        if b"RssAnon" not in sizes:
            return None
        return HostMemory(sizes[b"RssAnon"] + sizes[b"RssShmem"] + sizes[b"VmSwap"], sizes[b"VmData"])

    def cap_host_memory(pid: int, size: int) -> None:
        """Make a process's allocations fail past `size`. A cap on its address space would break GPU drivers."""
        hard = resource.prlimit(pid, resource.RLIMIT_DATA)[1]
        resource.prlimit(pid, resource.RLIMIT_DATA, (size if hard < 0 else min(size, hard), hard))

else:

    def die_with_parent() -> None:
        if sys.platform != "win32":  # where the parent's Job Object sees to it
            on_end_of_input(lambda: os._exit(1))

    def die_with_parent_after_exec() -> None:
        """No thread outlasts `exec`, so a process watches for the end of standard input."""
        if sys.platform != "win32" and not os.fork():
            os.closerange(1, 3)
            sys.stdin.buffer.read()
            os.killpg(0, signal.SIGKILL)

    def give_up_privileges(largest_file: int) -> None:
        pass

    def host_memory(pid: int) -> HostMemory | None:
        return None

    def cap_host_memory(pid: int, size: int) -> None:
        pass
