"""Defines what the worker asks of an engine. Handles, poison, the memory limit and timing are the session's."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator
from time import perf_counter
from typing import Any, NamedTuple

from ..errors import Unsupported, blended
from ..protocol.lease import Define, Spec
from ..protocol.ops.services import Properties

Run = Callable[[list[Any], list[Any]], Any]
"""Takes a call's inputs and numbers. Returns a value, a tuple of values, or an Answer."""

# How PyTorch says it on the CPU and on Windows, how CUDA and Apple's GPUs do, and how cuBLAS, cuFFT and cuSOLVER do.
_NO_ROOM = ("can't allocate memory", "not enough memory", "out of memory", "_ALLOC_FAILED")


class DeviceFault(BaseException):
    """The device has failed in a way that lasts as long as the process. No handler of a call's errors catches it."""


class Answer(NamedTuple):
    """Plain data for the reply, in place of results."""

    value: Any


class Prepared(NamedTuple):
    """A template, ready to run."""

    run: Run
    needs: int  # bytes that the results are sure to take
    overwrites: Callable[[Any], bool] | None = None  # whether it replaces all that is in its first input's storage
    checks_first: bool = False  # so that if it raises an error, it has written nothing
    plain: bool = False  # once it has run, it needs no check but the core's
    first: Callable[[], object] | None = None  # what must come before each of its calls in the core


class Core(ABC):
    """Compiled code that runs an engine's plain calls, and holds the handles that those use."""

    @property
    @abstractmethod
    def count(self) -> int:
        """How many handles it holds."""

    @abstractmethod
    def define(self, slot: int, encoded: bytes, needs: int, prepared: bool) -> bool:
        """Put a Define in a slot, or empty that. Return whether it can run it."""

    @abstractmethod
    def run(self, data: bytes, start: int, left: int, resumed: bool) -> tuple[int, int, int, Exception | None]:
        """Run a batch's commands. Return where the one lies that stopped it, how many are left, and what it raised."""

    @abstractmethod
    def give(self, handle: int, value: Any) -> int | None:
        """Return the bytes that it now holds for the handle, or None if it cannot hold such a value."""

    @abstractmethod
    def take(self, handle: int) -> tuple[Any, int] | None:
        """Return a handle's value and its bytes, if it has them."""

    @abstractmethod
    def free(self, handle: int) -> int: ...


class Engine(ABC):
    core: Core | None = None

    def load_core(self, path: str) -> None:  # noqa: B027
        """Use that build, if it is this engine's."""

    @abstractmethod
    def prepare(self, define: Define) -> Prepared:
        """Check a template against the allowlist. What it runs returns exactly the results that it declares."""

    @abstractmethod
    def size_of(self, spec: Spec) -> int: ...

    @abstractmethod
    def allocate(self, spec: Spec) -> Any:
        """Make a C-contiguous array. It is never readable before `write` has filled it."""

    @abstractmethod
    def write(self, array: Any, offset: int, data: bytes | memoryview) -> None: ...

    @abstractmethod
    def read(self, array: Any, part: tuple[int, int] | None) -> Iterator[memoryview]:
        """Yield the array's bytes in C order, or part of a storage's, at most a chunk at a time."""

    @abstractmethod
    def describe(self, array: Any) -> Spec: ...

    @abstractmethod
    def storage(self, value: Any) -> tuple[Hashable, int]:
        """Return what a value has in common with its views, and how many bytes that holds."""

    @abstractmethod
    def computes(self) -> bool:
        """Do a little of each kind of work that loads a library or compiles a kernel, and check the results."""

    def usage(self) -> Any:
        """Return what the call that is being waited for took of the device's memory, if the borrower has asked."""
        return None

    def record(self) -> Any:
        """Return a mark of the moment at which the work so far is done."""
        self.synchronize()
        return perf_counter()

    def milliseconds(self, start: Any, end: Any) -> float:
        return float(end - start) * 1000

    def room(self) -> tuple[int | None, int | None]:
        """Return the device's free and total memory, where they are known."""
        return None, None

    def properties(self) -> Properties:
        return Properties()

    def strides(self, array: Any) -> tuple[int, ...]:
        raise blended(Unsupported, "AttributeError", "This engine does not show how an array lies in memory.")

    def is_out_of_memory(self, error: Exception) -> bool:
        return isinstance(error, MemoryError) or any(text in str(error) for text in _NO_ROOM)

    @abstractmethod
    def mark(self, busy: bool) -> None:
        """Note that a stretch of work starts or ends, for a device that computes behind the worker's back."""

    @abstractmethod
    def synchronize(self) -> float | None:
        """Wait for the device. Return its total busy seconds, or None if it computes only during calls."""
