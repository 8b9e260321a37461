"""How a borrower describes a CUDA kernel, and the operations that compile and launch one.

The first argument of each operation is the number under which ADD sent the kernel's source. An operation's name may be
followed by a space and the kernel's, which then shows in errors.
"""

from typing import Annotated, Final

import msgspec

from ...errors import Unsupported
from ..limits import MAX_KERNEL_ARGUMENT_BYTES

ADD: Final = "kernel.add"  # source
COMPILE: Final = "kernel.compile"  # whether to keep the log. Answered with the log
LOAD: Final = "kernel.load"  # function, attributes to set. Answered with its attributes
LAUNCH: Final = "kernel.launch"  # function, forms. The call's numbers start with the grid, the block and shared memory
MAP: Final = "kernel.map"  # forms, size, block size
REDUCE: Final = "kernel.reduce"  # forms, axes, keepdims
LOG: Final = "kernel.log"  # Answered with what the compiler said when the kernel last failed

SETTABLE = ("max_dynamic_shared_size_bytes", "preferred_shared_memory_carveout")
ATTRIBUTES = (
    *"max_threads_per_block shared_size_bytes const_size_bytes local_size_bytes num_regs".split(),
    *"ptx_version binary_version cache_mode_ca".split(),
    *SETTABLE,
)

IDENTIFIER: Final = r"^[A-Za-z_][A-Za-z0-9_]*\Z"
Name = Annotated[str, msgspec.Meta(pattern=IDENTIFIER)]

ON_DEVICE: Final = "array"
Form = str | Annotated[int, msgspec.Meta(ge=1, le=MAX_KERNEL_ARGUMENT_BYTES)] | None
"""What an argument is. ON_DEVICE takes the call's next input, and None is a null pointer. A dtype's name takes its next
number, or two if complex. A count of bytes is a struct, which takes a little-endian number for every eight."""


class Parameter(msgspec.Struct, frozen=True, array_like=True):
    """One of an elementwise or reduction kernel."""

    name: Name
    type: Name  # a dtype's name, or one letter that stands for the dtype of an argument
    raw: bool  # the kernel indexes it by itself
    is_const: bool


class _Source(msgspec.Struct, frozen=True, cache_hash=True, kw_only=True):
    options: tuple[str, ...]


class Module(_Source, frozen=True, tag="module"):
    code: str
    name_expressions: tuple[str, ...]
    translate_cucomplex: bool
    enable_cooperative_groups: bool


class Generated(_Source, frozen=True):
    """Pieces of code, round which CuPy writes a kernel for each combination of argument types."""

    name: Name
    in_params: tuple[Parameter, ...]
    out_params: tuple[Parameter, ...]
    reduce_dims: bool
    preamble: str


class Elementwise(Generated, frozen=True, tag="elementwise"):
    operation: str
    loop_prep: str
    after_loop: str


class Reduction(Generated, frozen=True, tag="reduction"):
    map_expr: str
    reduce_expr: str
    post_map_expr: str
    identity: str
    reduce_type: str  # empty for the type of the first output


Source = Module | Elementwise | Reduction


def needs_cuda(lender: str) -> Unsupported:
    return Unsupported(
        f"CUDA kernels need an NVIDIA GPU with CuPy, and the device borrowed from {lender} is not one. "
        "Attach one with `neargpu attach`, or write this step with array operations."
    )
