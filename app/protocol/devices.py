"""How a device is described, to its owner and to neighbours."""

from collections.abc import Iterable
from typing import Annotated, TypeVar

import msgspec

from ..text import folded, plain_text
from .limits import MAX_LISTED, MAX_SERVER_MODELS
from .terms import Sandbox, Terms

Count = Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]

ARRAYS, TORCH, WEBGPU = "arrays", "torch", "webgpu"  # the engines that run in a worker
LLAMA = "llama"  # the engine for language models
SERVER = "server"  # asked for in place of an engine: the owner's own model server


class User(msgspec.Struct):
    """A program that is on a device, or waits for it."""

    peer: str
    program: str
    away: bool = False  # its machine has vanished, so it gives way

    def __post_init__(self) -> None:
        self.peer, self.program = plain_text(self.peer), plain_text(self.program, 40)


class Room(msgspec.Struct, kw_only=True):
    """What a shared device has for one more program."""

    places: Count
    free_places: Count
    memory: Count | None  # within the owner's limit, and not promised to another
    most_memory: Count | None = None  # that one program could ever have
    waiting: Count
    users: Annotated[list[User], msgspec.Meta(max_length=MAX_LISTED)]
    queue: Annotated[list[User], msgspec.Meta(max_length=MAX_LISTED)]  # the first of those that wait, in turn
    closed: str | None = None  # why nobody is let in now

    def __post_init__(self) -> None:
        self.closed = self.closed and plain_text(self.closed, 200)


class Device(msgspec.Struct, kw_only=True):
    """One GPU, or the CPU. What is unknown is None, never 0. Sizes are bytes."""

    id: str  # cuda:0, webgpu:0, cpu; cuda:0.1 for a MIG instance
    name: str
    kind: str  # cuda, rocm, mps, xpu, cpu; webgpu where only WebGPU reaches it
    memory_total: Count | None = None
    memory_free: Count | None = None
    utilization: Annotated[float, msgspec.Meta(ge=0, le=100)] | None = None  # per cent
    engines: Annotated[list[str], msgspec.Meta(max_length=8)] = []
    uuid: str | None = None  # what shares and attachments store; withheld from unpaired neighbours
    temperature: int | None = None  # degrees Celsius; for the owner only
    memory_limit: Count | None = None  # set by the owner of a shared device
    problem: str | None = None  # why it lacks an engine, or why a GPU is not listed; for the owner only
    installable: Annotated[list[str], msgspec.Meta(max_length=8)] = []  # missing engines that NearGPU can install
    paused: bool = False  # its owner is using it, and has asked to come first
    software: bool = False  # a WebGPU adapter that computes on the CPU
    adapter: str | None = None  # which GPU it is to WebGPU; withheld like the UUID
    models: Annotated[list[str], msgspec.Meta(max_length=MAX_SERVER_MODELS)] = []  # of the owner's server; likewise
    has_room: bool | None = None  # of a shared device: whether a program could start now
    room: Room | None = None  # withheld like the UUID
    # For the owner only:
    terms: Terms | None = None  # of a shared device
    sandbox: Sandbox | None = None  # once it has been tried under one
    mps: bool = False  # NVIDIA's Multi-Process Service is running

    def __post_init__(self) -> None:
        self.id, self.name, self.kind = plain_text(self.id), plain_text(self.name), plain_text(self.kind)
        self.uuid = self.uuid and plain_text(self.uuid, 200)
        self.engines = [plain_text(engine) for engine in self.engines]
        self.models = [plain_text(model, 200) for model in self.models]

    def offered(self, paired: bool) -> "Device":
        """Return what a neighbour may know."""
        public = ("id", "name", "kind", "memory_total", "memory_free", "utilization", "engines", "memory_limit")
        names = (*public, "software", "has_room", *(("uuid", "adapter", "paused", "models", "room") if paired else ()))
        return Device(**{name: getattr(self, name) for name in names})

    @property
    def is_gpu(self) -> bool:
        return self.kind != "cpu" and not self.software

    def engine_for(self, wanted: str) -> str:
        """Return the engine that serves in place of `wanted`: arrays go to WebGPU where they have none of their own."""
        return WEBGPU if wanted == ARRAYS and ARRAYS not in self.engines and WEBGPU in self.engines else wanted

    @property
    def rank(self) -> tuple[bool, bool, int]:
        """Prefer a GPU that its maker's libraries drive, then any GPU, then the CPU to software; then more memory."""
        return self.is_gpu, self.kind != WEBGPU, self.memory_total or 0

    def runs(self, engine: str) -> bool:
        return self.engine_for(engine) in self.engines

    @property
    def memory_used(self) -> int | None:
        if not self.memory_total or self.memory_free is None:
            return None
        return max(0, self.memory_total - self.memory_free)

    def libraries(self, engines: Iterable[str]) -> list[str]:
        """Name engines as people know them."""
        names = {TORCH: "PyTorch", ARRAYS: "CuPy" if self.kind == "cuda" else "NumPy", WEBGPU: "WebGPU"}
        names[LLAMA] = "llama.cpp"
        return [names.get(engine, engine) for engine in sorted(engines, key=lambda each: (each != TORCH, each))]


D = TypeVar("D", bound=Device)


def best_device(devices: Iterable[D]) -> D | None:
    return max(devices, key=lambda each: each.rank, default=None)


def find_device(devices: Iterable[D], wanted: str | None) -> D | None:
    """Find a device by id, UUID or number (`CUDA:0`, `0`), or the best one of a kind (`cuda`, `gpu`) or of all."""
    if wanted is None:
        return best_device(devices)
    word = folded(wanted).replace(" ", "")
    return best_device(device for device in devices if word in _spellings(device))


def _spellings(device: Device) -> set[str]:
    words = {device.id, device.id.replace(":", ""), device.kind, folded(device.uuid or device.id)}
    if device.is_gpu:
        number = device.id.partition(":")[2]
        words |= {"gpu", number, f"gpu:{number}", f"gpu{number}"}
    return words
