"""One hollow card. It is a folder, and every Python that has the folder on its PYTHONPATH shares its memory."""

import contextlib
import ctypes
import mmap
import os
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from .build import build_cuda, build_nvml

NAME, UUID = "Hollow GPU", "GPU-01010101-0101-0101-0101-010101010101"
FAULT = b"device-side assert"  # uploading these bytes breaks a process's context, as an index out of range would

_USERS = 64


class User(ctypes.Structure):
    """`launches` counts kernels, libraries' calls, fills and copies within the device."""

    _fields_ = [(name, ctypes.c_int64) for name in ("pid", "bytes", "load", "launches", "transfers", "waits")]


class State(ctypes.Structure):
    _fields_ = [
        *((name, ctypes.c_int64) for name in ("total", "driver", "tracing")),
        ("users", User * _USERS),
        ("pretended", User * _USERS),
    ]


class Card:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        with (folder / "state").open("r+b") as file:
            self.state = State.from_buffer(mmap.mmap(file.fileno(), 0))

    @classmethod
    def make(cls, folder: Path, python: str | None = None, total: int = 12 << 30, blank: bool = False) -> "Card":
        """With no `python`, whose CUDA libraries are then replaced, only NVML sees the card.

        On a `blank` card every result of PyTorch's is zeros, since its allocator caches nothing, and NVRTC compiles
        nothing. So two runs that branch on a value take the same way, and quickly.
        """
        folder.mkdir(parents=True)
        (folder / "state").write_bytes(State(total=total, driver=13020))
        (folder / "trace").touch()
        (folder / "sitecustomize.py").symlink_to(Path(__file__).with_name("startup.py"))
        (folder / "nvml").symlink_to(build_nvml())
        if python is not None:
            (folder / "cuda").symlink_to(build_cuda(python))
        if blank:
            (folder / "blank").touch()
        return cls(folder)

    @property
    def variables(self) -> dict[str, str]:
        return {"PYTHONPATH": os.pathsep.join(filter(None, [str(self.folder), os.environ.get("PYTHONPATH")]))}

    @property
    def users(self) -> list[User]:
        return [user for user in self.state.users if user.pid and Path(f"/proc/{user.pid}/exe").exists()]

    def pretend(self, processes: dict[int, tuple[int, int]]) -> None:
        """Have NVML report that these processes hold so many bytes, and cause so much load."""
        users = [User(pid, size, load) for pid, (size, load) in processes.items()]
        self.state.pretended = (User * _USERS)(*users)

    def stop_excusing(self) -> None:
        """From now on a lender's trial minds that the sums are wrong, and so refuses to share the card."""
        (self.folder / "strict").touch()

    @contextlib.contextmanager
    def traced(self) -> Iterator[Counter[str]]:
        """Count what all users launch meanwhile, by name. The counter is filled at the end."""
        names = Counter[str]()
        with (self.folder / "trace").open("r+") as trace:
            trace.truncate(0)
            self.state.tracing = True
            try:
                yield names
            finally:
                self.state.tracing = False
                names.update(trace.read().split())
