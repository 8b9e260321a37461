"""The system calls that a worker can make. None opens a connection, starts a program or touches another process.

It is an allowlist, so a call that a later kernel adds is refused. Landlock does not cover UDP, Unix sockets, or a
file's mode and times, and an older one covers less, so those are all refused here.
"""

import errno
import os
from collections.abc import Iterator
from types import ModuleType

from ...protocol.limits import MAX_WORKER_DESCRIPTORS
from ...protocol.terms import MPS
from ...protocol.worker_ipc import Confinement
from .access import Access

_ANY_ARGUMENTS = """
read readv pread64 preadv write writev pwrite64 pwritev lseek close close_range dup dup2 dup3 fsync fdatasync ftruncate
stat lstat fstat newfstatat statx statfs fstatfs access faccessat faccessat2 readlink readlinkat getdents64 getcwd
fadvise64 rename renameat renameat2 unlink unlinkat rmdir
brk mmap munmap mremap mprotect madvise mincore msync mlock munlock mbind get_mempolicy set_mempolicy membarrier
futex futex_waitv set_robust_list set_tid_address rseq arch_prctl exit exit_group restart_syscall
rt_sigaction rt_sigprocmask rt_sigreturn rt_sigpending rt_sigtimedwait rt_sigsuspend sigaltstack
sched_yield sched_getaffinity sched_getparam sched_getscheduler sched_get_priority_max sched_get_priority_min getcpu
clock_gettime clock_getres clock_nanosleep nanosleep gettimeofday time times getrusage getpriority getrlimit
poll ppoll select pselect6 epoll_create1 epoll_ctl epoll_wait epoll_pwait eventfd2 pipe pipe2
timerfd_create timerfd_settime timerfd_gettime
getpid gettid getppid getuid geteuid getgid getegid getresuid getresgid getgroups capget uname sysinfo getrandom
recvfrom recvmsg shutdown getsockname getpeername getsockopt
""".split()

# Linux's numbers, which are the same on x86-64 and ARM. Python has no names for them on other systems.
_ALL, _INT = 2**64 - 1, 2**32 - 1
_ACCESS_MODE, _WRITE_ONLY, _READ_WRITE, _TRUNCATE = 3, 1, 2, 0o1000
_THREAD, _FAST_OPEN = 0x10000, 0x20000000
_UNIX, _INTERNET, _STREAM, _SEQPACKET, _SOCKET_TYPE, _SOCKET_LEVEL, _TCP_LEVEL = 1, 2, 1, 5, 0xF, 1, 6
_DESCRIPTOR_BITS = [1 << at for at in range(MAX_WORKER_DESCRIPTORS.bit_length())]  # any descriptor but 0 has one
_DESCRIPTOR_COMMANDS = (0, 1, 2, 3, 4, 1030, 1033, 1034)  # copy, flags and seals. F_SETOWN would signal others
_LOCK_COMMANDS = (5, 6, 7)
_PLAIN_IOCTLS = (0x5401, 0x541B, 0x5421, 0x5450, 0x5451)  # TCGETS, FIONREAD, FIONBIO, FIONCLEX, FIOCLEX
_DRIVER_IOCTLS = b"\0FGKd"  # the type byte: NVIDIA's unified memory and its driver, WSL, AMD, DRM
_OWN_SETTINGS = (3, 15, 16, 23, 51, 0x53564D41)  # dumpable, thread names, capabilities, SVE length, mapping names

Rule = tuple[str, dict[int, tuple[int, int]]]
"""A call, and for each argument that matters, a mask and the value under it."""


def _conditional() -> Iterator[Rule]:
    yield "clone", {0: (_THREAD, _THREAD)}
    yield "sendto", {4: (_ALL, 0)}
    yield "prlimit64", {2: (_ALL, 0)}  # it may read its limits
    yield "sched_setaffinity", {0: (_INT, 0)}
    for call in ("kill", "tgkill"):
        yield call, {0: (_INT, os.getpid())}
    for call, flags in (("open", 1), ("openat", 2)):  # before Linux 6.2, Landlock lets a reader truncate
        yield call, {flags: (_TRUNCATE, 0)}
        yield from ((call, {flags: (_ACCESS_MODE, mode)}) for mode in (_WRITE_ONLY, _READ_WRITE))
    for call, mode in (("mkdir", 1), ("mkdirat", 2)):  # the node must be able to measure and empty what it makes
        yield call, {mode: (0o700, 0o700)}
    yield from (("fcntl", {1: (_INT, command)}) for command in _DESCRIPTOR_COMMANDS)
    yield from (("ioctl", {1: (_INT, request)}) for request in _PLAIN_IOCTLS)
    yield from (("prctl", {0: (_INT, option)}) for option in _OWN_SETTINGS)


def _for_drivers() -> Iterator[Rule]:
    yield from (("ioctl", {1: (0xFF00, kind << 8)}) for kind in _DRIVER_IOCTLS)
    # CUDA does not start unless it can listen on a Unix socket. With no `accept`, nothing ever comes of it.
    for call in ("socket", "socketpair"):
        yield call, {0: (_INT, _UNIX), 1: (_SOCKET_TYPE, _SEQPACKET)}
    yield "setsockopt", {1: (_INT, _SOCKET_LEVEL)}
    yield from ((call, {0: (bit, bit)}) for call in ("bind", "listen") for bit in _DESCRIPTOR_BITS)
    yield "memfd_create", {}


def _for_kernel_caches() -> Iterator[Rule]:
    yield from (("fcntl", {1: (_INT, command)}) for command in _LOCK_COMMANDS)
    yield "flock", {}


def _for_a_server(gpu: bool) -> tuple[list[Rule], list[Rule]]:
    """Return what is allowed, and what is skipped and answered with 0.

    Its listening socket is descriptor 0, which is a Unix socket of the node's. It takes that for the one that it has
    asked for, so it runs unchanged and opens no port.
    """
    given = {0: (_INT, 0)}
    skipped: list[Rule] = [("socket", {0: (_INT, _INTERNET), 1: (_SOCKET_TYPE, _STREAM)})]
    skipped += [("bind", given), ("listen", given), ("setsockopt", {1: (_INT, _TCP_LEVEL)} if gpu else {})]
    return [("execve", {}), ("accept", given), ("accept4", given)], skipped


def restrict_calls(seccomp: ModuleType, confinement: Confinement, needs: Access) -> None:
    rules: list[Rule] = [*((call, {}) for call in _ANY_ARGUMENTS), *_conditional()]
    rules += _for_drivers() if needs.gpu else ()
    rules += _for_kernel_caches() if needs.gpu or needs.vulkan else ()
    # Told that these do not exist, the C library falls back on calls whose flags a filter can see.
    refusals = dict.fromkeys(("clone3", "openat2"), errno.ENOSYS)
    if MPS in confinement.gaps:
        rules += [("connect", {}), ("sendmsg", {2: (_FAST_OPEN, 0)})]
    else:
        refusals["connect"] = errno.ENOENT  # which is what CUDA expects when it looks for MPS
    calls = seccomp.SyscallFilter(seccomp.ERRNO(errno.EPERM))
    allowed, skipped = _for_a_server(needs.gpu) if needs.program else ([], [])
    actions = [(seccomp.ALLOW, rule) for rule in (*rules, *allowed)] + [(seccomp.ERRNO(0), rule) for rule in skipped]
    actions += [(seccomp.ERRNO(code), (call, {})) for call, code in refusals.items()]
    for action, (call, arguments) in actions:
        if (number := seccomp.resolve_syscall(seccomp.Arch.NATIVE, call)) >= 0:  # else this processor lacks it
            tests = [seccomp.Arg(at, seccomp.MASKED_EQ, mask, value) for at, (mask, value) in arguments.items()]
            calls.add_rule(action, number, *tests)
    calls.load()
