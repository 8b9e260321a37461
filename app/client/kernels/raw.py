"""`RawKernel` and `RawModule`: whole CUDA programs, launched on a grid that the caller chooses."""

import functools
import math
import operator
import re
from collections.abc import Iterable
from typing import Any, ClassVar, NoReturn, TextIO

import numpy as np

from ...errors import Unsupported
from ...protocol.limits import MAX_KERNEL_ARGUMENT_BYTES
from ...protocol.ops import kernels as wire
from ...protocol.ops.arrays import DTYPES
from ..arrays.array import Array, mistake
from .base import Compiled, not_an_argument, numbers_of, text, texts, whole
from .remote import Launch, remote_of

_NAMES = {dtype: name for name, dtype in DTYPES.items()}  # `dtype.name` takes microseconds
_PYTHON_TYPES = {bool: DTYPES["bool"], int: DTYPES["int64"], float: DTYPES["float64"], complex: DTYPES["complex128"]}
_COMMENT = re.compile(r"//[^\n]*|/\*.*?\*/", re.DOTALL)
_READ_ONLY = re.compile(r"\s*(?:const\s[\w\s:]*|[\w\s:]+\sconst\s*)\*[\w\s]*")


def _module(
    code: str, options: Iterable[str], backend: str, jitify: object, expressions: Iterable[str], *switches: bool
) -> wire.Module:
    if backend != "nvrtc":
        raise Unsupported(f"A lender compiles only with NVRTC, not with backend={backend!r}. Leave it out.")
    if jitify:
        raise Unsupported("A lender does not compile with jitify, which searches its disk for headers. Leave it out.")
    names = texts("name_expressions", expressions)
    return wire.Module(text("code", code), names, *map(bool, switches), options=texts("options", options))


def _dimensions(what: str, lengths: Any) -> list[int]:
    if not isinstance(lengths, tuple | list) or not 0 < len(lengths) <= 3:
        raise mistake(TypeError, f"A kernel's {what} must be a tuple of one to three integers, not {lengths!r}.")
    return [max(1, whole(what, length)) for length in lengths] + [1] * (3 - len(lengths))


def _form(value: Any, numbers: list[Any]) -> wire.Form:
    """Describe an argument that goes by value, and add it to `numbers`."""
    if value is None:
        return None
    if (dtype := _PYTHON_TYPES.get(type(value))) is not None:
        dtype = DTYPES["uint64"] if type(value) is int and value >= 2**63 else dtype
        numbers += numbers_of(value, dtype)
        return _NAMES[dtype]
    if not isinstance(value, np.generic | np.ndarray) or value.size != 1 or value.dtype.hasobject:
        raise not_an_argument(value)
    if name := _NAMES.get(value.dtype):
        number = value.item()
        numbers += (number.real, number.imag) if type(number) is complex else (number,)
        return name
    data = value.tobytes()
    if value.dtype.kind != "V" or not 0 < len(data) <= MAX_KERNEL_ARGUMENT_BYTES:
        raise mistake(TypeError, f"A kernel cannot take a {value.dtype} by value. Pass an array on the device.")
    numbers += (int.from_bytes(data[at : at + 8], "little") for at in range(0, len(data), 8))
    return len(data)


@functools.lru_cache(maxsize=1024)
def _written(source: wire.Module, name: str, forms: tuple[wire.Form, ...]) -> tuple[int, ...]:
    """Return which of a launch's arrays it may change: all but those that are plainly declared const."""
    heading = rf"__global__\b[^;{{]*?\b{re.escape(name.partition('<')[0].strip())}\s*\(([^()]*)\)"
    found = re.findall(heading, _COMMENT.sub(" ", source.code))
    declared = found[0].split(",") if len(found) == 1 else []
    if len(declared) != len(forms):
        declared = [""] * len(forms)
    arrays = [each for each, form in zip(declared, forms, strict=True) if form == wire.ON_DEVICE]
    return tuple(at for at, each in enumerate(arrays) if not _READ_ONLY.fullmatch(each))


class _Raw(Compiled):
    _source: wire.Module
    backend = "nvrtc"
    code = property(operator.attrgetter("_source.code"))
    options = property(operator.attrgetter("_source.options"))
    enable_cooperative_groups = property(operator.attrgetter("_source.enable_cooperative_groups"))

    def compile(self, log_stream: TextIO | None = None) -> None:
        """Compile now, on the current device. The compiler's warnings go to `log_stream`."""
        log = remote_of(self._dispatcher([])).compile(self._source, log_stream is not None)
        if log_stream is not None and log:
            log_stream.write(f"{log}\n")


class RawKernel(_Raw):
    def __init__(
        self,
        code: str,
        name: str,
        options: Iterable[str] = (),
        backend: str = "nvrtc",
        *,
        translate_cucomplex: bool = False,
        enable_cooperative_groups: bool = False,
        jitify: bool | None = None,
    ) -> None:
        self._source = _module(code, options, backend, jitify, (), translate_cucomplex, enable_cooperative_groups)
        self.name = self.__name__ = text("name", name)

    def __call__(self, grid: Any, block: Any, args: Iterable[Any], *, shared_mem: int = 0, stream: Any = None) -> None:
        """Launch the kernel. A lease runs its calls in order, which every `stream` allows."""
        numbers = [*_dimensions("grid", grid), *_dimensions("block", block), whole("shared_mem", shared_mem)]
        if isinstance(args, Array) or not isinstance(args, Iterable):
            raise mistake(TypeError, f"The arguments of {self.name} must be a tuple. For one, write (a,).")
        values = list(args)
        arrays = [value for value in values if isinstance(value, Array)]
        forms = tuple([wire.ON_DEVICE if isinstance(value, Array) else _form(value, numbers) for value in values])
        dispatcher = self._dispatcher(arrays)
        remote, source, name = remote_of(dispatcher), self._source, self.name
        most = remote.function(source, name)["max_threads_per_block"]
        if (threads := math.prod(numbers[3:6])) > most:
            lender = remote.lease.lender.name
            raise mistake(
                RuntimeError, f"A block of {name} takes {most} threads on {lender}, not {threads}. Use fewer."
            )
        launch = Launch(f"{wire.LAUNCH} {name}", (name, forms), (), _written(source, name, forms))
        remote.launch(dispatcher, source, launch, arrays, numbers)

    def _load(self, changes: dict[str, int] | None = None) -> dict[str, int]:
        return remote_of(self._dispatcher([])).function(self._source, self.name, changes)

    @property
    def attributes(self) -> dict[str, int]:
        """Return the attributes of the kernel as compiled for the current device."""
        return dict(self._load())


def _attribute(name: str) -> property:
    def change(self: RawKernel, value: int) -> None:
        self._load({name: whole(name, value)})

    return property(lambda self: self._load()[name], change if name in wire.SETTABLE else None)


for _name in wire.ATTRIBUTES:
    setattr(RawKernel, _name, _attribute(_name))


class RawModule(_Raw):
    _kernel_class: ClassVar[type[RawKernel]]

    def __init__(
        self,
        *,
        code: str | None = None,
        path: str | None = None,
        options: Iterable[str] = (),
        backend: str = "nvrtc",
        translate_cucomplex: bool = False,
        enable_cooperative_groups: bool = False,
        name_expressions: Iterable[str] | None = None,
        jitify: bool | None = None,
    ) -> None:
        if path is not None:
            raise Unsupported("A lender loads no cubin or PTX, so RawModule takes no path. Give it the source as code.")
        if code is None:
            raise mistake(TypeError, "RawModule needs its source as code.")
        switches = translate_cucomplex, enable_cooperative_groups
        self._source = _module(code, options, backend, jitify, name_expressions or (), *switches)
        self.name_expressions = self._source.name_expressions or None

    def get_function(self, name: str) -> RawKernel:
        """Return one of its kernels. As in CuPy, this compiles the module for the current device."""
        kernel = self._kernel_class(self._source.code, name)
        kernel._source = self._source
        kernel._load()
        return kernel

    def get_global(self, name: str) -> NoReturn:
        raise Unsupported(
            f"RawModule.get_global is not available on a borrowed device. Pass {name} to the kernel as an array."
        )
