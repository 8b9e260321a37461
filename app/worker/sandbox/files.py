"""The files that a worker can open: code and facts about the hardware, its GPU, and one scratch folder."""

import contextlib
import glob
import importlib.util
import os
import site
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import ModuleType

from ...protocol.terms import MPS
from ...protocol.worker_ipc import Confinement
from .access import Access

_SYSTEM = """
/lib /lib64 /usr/lib /usr/lib64 /usr/local/lib /usr/local/lib64 /nix/store /gnu/store /etc/ld.so.cache /etc/localtime
/dev/urandom /dev/random /proc/self /proc/cpuinfo /proc/meminfo /proc/stat /proc/version /proc/filesystems /proc/sys/vm
/sys/devices/system/cpu /sys/devices/system/node /sys/kernel/mm
""".split()
_DRIVERS = """
/usr/include /usr/local/cuda* /opt/cuda /opt/rocm* /opt/amdgpu /opt/intel /run/opengl-driver /etc/nvidia /etc/OpenCL
/usr/share/nvidia /usr/share/libdrm /proc/driver/nvidia* /proc/devices /proc/modules
/sys/bus/pci /sys/class/drm /sys/class/kfd /sys/dev/char /sys/devices /sys/module
""".split()
_VULKAN = """
/etc/vulkan /etc/xdg/vulkan /usr/share/vulkan /usr/local/share/vulkan /etc/drirc /usr/share/drirc.d
/etc/glvnd /usr/share/glvnd /usr/share/egl
""".split()
_VULKAN_VARIABLES = ("VK_DRIVER_FILES", "VK_ICD_FILENAMES", "VK_ADD_DRIVER_FILES")
_DEVICES = "/dev/nvidia* /dev/dxg /dev/kfd /dev/dri/renderD*".split()
_THREAD_NAMES = "/proc/self/task"  # CUDA does not start unless it can name its threads there
_LOADERS = ["/lib*/ld-linux*", "/nix/store/*-glibc-*/lib/ld-linux*"]
_PREFIX = ("lib", "lib64", "targets")
_PACKAGES = ("numpy", "msgspec", "torch", "torchvision", "cupy", "wgpu")


def _code() -> Iterator[str]:
    """Yield the folders of code that a worker needs. Others on Python's path, such as a project, are the owner's."""
    yield str(Path(__file__).parents[2])
    yield from (sysconfig.get_path(name) for name in ("stdlib", "platstdlib"))
    yield from (*site.getsitepackages(), site.getusersitepackages())
    yield from (entry for entry in sys.path if Path(entry).name in ("site-packages", "dist-packages"))
    for name in _PACKAGES:
        if (spec := importlib.util.find_spec(name)) and spec.origin:
            yield str(Path(spec.origin).parents[1])  # its own libraries and dependencies lie beside it
    for prefix in filter(None, (sys.prefix, sys.base_prefix, os.environ.get("CONDA_PREFIX"))):
        yield from (f"{prefix}/{part}" for part in ("lib", "lib64", "include", "targets", "conda-meta"))
    yield from os.environ.get("LD_LIBRARY_PATH", "").split(":")
    for listing in Path("/etc/ld.so.conf.d").glob("*.conf"):
        with contextlib.suppress(OSError, ValueError):
            yield from map(str.strip, listing.read_text().splitlines())


def _libraries_of(program: Path) -> list[str]:
    """Only the libraries beside it, since its folder may be the owner's downloads."""
    return [*map(str, program.parent.glob("*.so*")), *(f"{program.parents[1]}/{part}" for part in _PREFIX)]


def _present(names: Iterable[str], private: list[str]) -> set[Path]:
    paths = {Path(os.path.realpath(name)) for name in names if name.startswith("/")}
    for hidden in (Path(os.path.realpath(name)) for name in private):
        paths -= {hidden, *hidden.parents}
    return {path for path in paths if os.access(path, os.F_OK)}


def _matching(patterns: Iterable[str]) -> list[str]:
    return [name for pattern in patterns for name in glob.glob(pattern)]  # noqa: PTH207


def restrict_files(landlock: ModuleType, confinement: Confinement, needs: Access) -> None:
    access, rules = landlock.AccessFs, landlock.Landlock(strict=False)  # what an older Landlock lacks, seccomp denies
    read = access.READ_FILE
    write = read | access.WRITE_FILE | access.TRUNCATE
    change = write | access.MAKE_REG | access.MAKE_DIR | access.REMOVE_FILE | access.REMOVE_DIR | access.REFER
    grants = {
        read: [*_code(), *_SYSTEM, confinement.core or ""],
        write: ["/dev/null", "/dev/zero"],
        change: [confinement.scratch],
    }
    if needs.vulkan:
        chosen = (entry for name in _VULKAN_VARIABLES for entry in os.environ.get(name, "").split(":"))
        grants[read] += [*_matching(_VULKAN), *chosen]
        grants[access.READ_DIR] = ["/dev/dri"] if needs.gpu else []  # Mesa lists it. Its screens' nodes stay shut
    if needs.gpu:
        toolkits = [os.environ.get(name, "") for name in ("CUDA_PATH", "CUDA_HOME", "ROCM_PATH")]
        grants[read] += [*_matching(_DRIVERS), *toolkits, needs.headers]
        grants[write].append(_THREAD_NAMES)
        grants[write | access.IOCTL_DEV] = _matching(_DEVICES)
    if needs.program:
        program = Path(needs.program.command[0])
        grants[read] += [*_libraries_of(program), *needs.program.reads]
        grants[read | access.EXECUTE] = [str(program), *_matching(_LOADERS)]
        grants.setdefault(access.READ_DIR, []).append(str(program.parent))  # where llama.cpp looks for its back ends
    if MPS in confinement.gaps:
        grants[change] += ["/dev/shm", confinement.mps_pipes or ""]
    # A rule is on an inode, and the kernel makes these afresh unless they are held open.
    for folder in ("/proc/self", _THREAD_NAMES):
        os.set_inheritable(os.open(folder, os.O_RDONLY), True)
    for rights, names in grants.items():
        for path in _present(names, confinement.private):
            rules.add_path_rule(path, access=rights | access.READ_DIR if path.is_dir() else rights)
    if needs.program and needs.program.port:
        rules.add_net_rule(needs.program.port, access=landlock.AccessNet.BIND_TCP)
    rules.apply()
