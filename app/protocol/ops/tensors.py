"""What the two ends of the PyTorch engine agree on: versions, how arguments are written, and the typed answers.

A handle names a storage, never a view. A tensor argument is a layout in the template, and in each call a handle and
a byte offset. As in arguments.py, plain values stand for themselves and all else is a list that starts with a tag.
"""

import math
import re
from collections.abc import Sequence
from typing import Annotated, Final

import msgspec

from ..devices import TORCH, Count
from ..lease import Spec

ENGINE = TORCH

OLDEST, NEWEST = (2, 10), (2, 16)  # as tested. Before 2.10, Python could not give PyTorch a device guard
SUPPORTED = f"{OLDEST[0]}.{OLDEST[1]} to {NEWEST[0]}.{NEWEST[1]}"
REQUIREMENT = f"torch>={OLDEST[0]}.{OLDEST[1]},<{NEWEST[0]}.{NEWEST[1] + 1}"

TENSOR: Final = 0  # dtype, shape, strides, flags. Unless it is empty, it takes a handle and a number: its offset
NUMBER: Final = 1
HOST: Final = 2  # dtype, shape: a small CPU tensor, which takes a number for each real value
LIST: Final = 3  # items
COMPLEX: Final = 4  # real, imaginary
CONSTANT: Final = 5  # the name of a dtype, layout or memory format
HELD: Final = 6  # takes the handle of a generator or an event

CONJUGATE: Final = 1
NEGATIVE: Final = 2
LEAF: Final = 4  # the lender keeps a tape that leads back to this tensor

# A CPU lender has the borrower's own algorithm, so it flips these bits of each seed. Or after `manual_seed`, "cuda"
# would draw the very numbers that the host draws.
CPU_SEED_MASK: Final = 0x6E475055

NOTHING = Spec("", ())  # among results: None, which takes no handle

DTYPES = """
bool uint8 uint16 uint32 uint64 int8 int16 int32 int64 float16 bfloat16 float32 float64 complex32 complex64 complex128
float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz float8_e8m0fnu
""".split()
CONSTANTS = (*DTYPES, "strided", "contiguous_format", "preserve_format", "channels_last", "channels_last_3d")


class Service:
    """What the engine does besides ATen's operators."""

    DEVICE_PROPERTIES = "device.properties"
    DEVICE_SETTINGS = "device.settings"
    MEMORY_ROOM = "memory.room"
    MEMORY_WATCH = "memory.watch"
    MEMORY_STATISTICS = "memory.statistics"
    MEMORY_RESET_PEAK = "memory.reset_peak"
    MEMORY_EMPTY_CACHE = "memory.empty_cache"
    GENERATOR_NEW = "generator.new"
    GENERATOR_SEED = "generator.seed"
    GENERATOR_INITIAL_SEED = "generator.initial_seed"
    GENERATOR_STATE = "generator.state"
    GENERATOR_SET_STATE = "generator.set_state"
    GENERATOR_OFFSET = "generator.offset"
    GENERATOR_SET_OFFSET = "generator.set_offset"
    RECURRENT_PLACES = "recurrent.places"
    RECURRENT_AUTOCAST = "recurrent.autocast"
    ATTENTION_IS_FLASH = "attention.is_flash"
    EVENT_RECORD = "event.record"
    EVENT_MILLISECONDS = "event.milliseconds"
    OPERATORS = "device.operators"
    TORCHVISION_LOAD = "torchvision.load"
    STORAGE_NEW = "storage.new"
    STORAGE_GROW = "storage.grow"
    TAPE_BACKWARD = "tape.backward"
    TAPE_SET_DATA = "tape.set_data"


def _release(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)[:2]))


def is_too_old(version: str) -> bool:
    return _release(version) < OLDEST


def is_untested(version: str) -> bool:
    """Whether a version is newer than any tested. It is used once it has passed a self-check."""
    return _release(version) > NEWEST


def failed_self_check(version: str, cause: object) -> str:
    return f"PyTorch {version} is newer than NearGPU's {SUPPORTED}, and has failed its self-check ({cause})"


def span(shape: Sequence[int], strides: Sequence[int]) -> int:
    """Count the elements from a tensor's first to its last, gaps included."""
    return 0 if 0 in shape else 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


def is_dense(shape: Sequence[int], strides: Sequence[int]) -> bool:
    """Whether a tensor covers its span exactly once, in any order of dimensions."""
    expected = 1
    for stride, size in sorted(zip(strides, shape, strict=True)):
        if size > 1 and stride != expected:
            return not math.prod(shape)
        expected *= size
    return True


class Properties(msgspec.Struct, kw_only=True):
    """The answer to `device.properties`."""

    cuda: str | None = None  # the version that its torch was built for, on an NVIDIA GPU
    bfloat16: bool
    torch: str | None = None  # its version. `device.operators` lists the allowed overloads that it has
    core: bool = False  # whether its worker has the compiled one
    torchvision: bool = False  # it is installed. `torchvision.load` says whether it works
    # Named as in torch.cuda.get_device_properties. A device has only those that its driver reports.
    figures: Annotated[dict[str, bool | int | str], msgspec.Meta(max_length=64)]


class Memory(msgspec.Struct):
    """The answer to `memory.room`, within the owner's limit."""

    free: Count
    total: Count
    held: Count  # by the lease's live tensors
    cached: Count = 0  # by its allocator, for later tensors. It is not part of `free`


class Usage(msgspec.Struct):
    """What a call took of memory, in the reply to one that follows `memory.watch`."""

    taken: Count | None  # all that the call allocated, its results included, where the device's allocator counts
    kept: Count  # by its results, and its tape
    room: Memory


class Settings(msgspec.Struct, array_like=True):
    """PyTorch's global settings that change what a device computes, or how fast."""

    default_dtype: str
    deterministic: bool
    warn_only: bool
    flash_attention: bool
    efficient_attention: bool
    math_attention: bool
    cudnn_attention: bool
    reduced_math_attention: bool
    attention_order: list[int]
    cudnn: bool
    cudnn_benchmark: bool
    cudnn_deterministic: bool
    half_accumulation: bool
    half_reduction: list[bool]  # allowed, and allowed with split-K
    bfloat16_reduction: list[bool]
    matmul_precision: str
    convolution_precision: str
    recurrent_precision: str
