"""What a broker and its workers say to each other, besides a lease's frames."""

import struct
from typing import NamedTuple

import msgspec

from .devices import Device

WORK, MEMORY = b"w", b"m"  # a worker's two connections. Each starts with the secret, and then one of these

SOFTWARE = "software"  # as a worker's kind: it loads WebGPU, and gets no GPU

UPLOADS = "uploads"  # the upload cache, within the scratch folder


class Confinement(msgspec.Struct):
    gaps: list[str]  # the only layers that may be left out
    scratch: str  # the one folder that the worker may write in
    private: list[str]  # no folder that holds one of these is readable
    libraries: list[str]  # where the node has the sandbox's libraries, which the worker's environment may lack
    largest_file: int
    mps_pipes: str | None = None
    core: str | None = None  # the build of the worker's core, which it may read


class Assignment(msgspec.Struct):
    """What the broker tells a new worker, on its standard input."""

    port: int  # on loopback
    secret: bytes
    kind: str  # of its device, or SOFTWARE
    confinement: Confinement
    libraries_of: list[str]  # engines whose libraries it loads while it waits. That touches no device


class Program(msgspec.Struct):
    """One that a confined process becomes."""

    command: list[str]
    reads: list[str]  # a model's files
    port: int | None = None  # on which it really listens


class Launch(msgspec.Struct):
    confinement: Confinement
    kind: str
    program: Program


NO_LAYER = 78  # the exit code of a launch that cannot confine itself


class Start(msgspec.Struct):
    """What turns a worker to a lease. A spare one may wait days for it, on its second connection."""

    lender: str
    device: Device
    engines: list[str]  # to start at once
    cache_size: int
    probe: bool = False  # make each of those engines compute, too
    failed: list[str] = []  # engines that have failed that probe, and never start


class Adapter(msgspec.Struct):
    """A GPU as WebGPU sees it."""

    key: str  # the same after a restart
    name: str
    vendor: int  # its PCI id
    uuid: str  # in hexadecimal; empty where the system does not say
    software: bool
    memory: int | None
    twinned: bool  # another GPU has the same key


class Engines(msgspec.Struct):
    """What a probe of the worker's interpreter prints: for each kind of device, its engines or why it has none."""

    usable: dict[str, list[str]]
    problems: dict[str, str]
    devices: list[Device] = []  # GPUs that only PyTorch can see
    adapters: list[Adapter] = []
    webgpu_problem: str | None = None  # why none of them has the engine
    torch: tuple[str, str] | None = None  # its version and its folder
    llama: dict[str, str] | None = None  # the GPUs that llama-server lists, if there is one. The node fills it in
    llama_problem: str | None = None


UNLIMITED = 2**62

CLAIM = GRANT = struct.Struct("<QQQ")


class Claim(NamedTuple):
    needs: int  # bytes in all
    wants: int  # a little more, to spare it asking again
    peak: int  # the most that its allocators have held since its last claim


class Grant(NamedTuple):
    granted: int  # set aside for it, or UNLIMITED if it need not ask. A claim that was refused leaves it as it was
    allowed: int  # the most that it could have had, beside the other leases
    limit: int  # the share's
