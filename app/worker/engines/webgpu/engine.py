"""The WebGPU engine: `gpu.xp` in float32, int32 and bool on any Vulkan, Metal or DirectX 12 GPU, and WGSL kernels."""

import math
from collections.abc import Hashable, Iterator
from typing import Any

import numpy as np

from ....errors import Unsupported
from ....protocol.lease import Define, Spec
from ....protocol.limits import CHUNK_BYTES, MAX_RESULTS
from ....protocol.ops.arguments import ARRAY, DTYPE, filler
from ....protocol.ops.arrays import bytes_of, size_of
from ....protocol.ops.operations import OPERATIONS
from ....protocol.ops.webgpu import COMPILE, DTYPES, LAUNCH, TOTALS, check_operation, check_shape, kind_of
from ...budget import Budget
from ...engine import Engine, Prepared, Run
from ...permit import Permit
from . import creation, products, reductions
from .fusion import Fusion
from .kernels import Kernels
from .operations import FUNCTIONS
from .pool import WORD, Pool
from .queue import Queue
from .views import View

_MARKS_OF_ARRAYS = ("@", "!", "*")


class Held:
    """An array behind a handle. Its death tells the fusion that nobody will ask for that result."""

    __slots__ = ("_fusion", "shape", "storage", "view")

    def __init__(self, fusion: Fusion, view: View) -> None:
        assert view.storage is not None
        fusion.hold(view.storage)
        self._fusion, self.view, self.shape, self.storage = fusion, view, view.shape, view.storage

    def __del__(self) -> None:
        if hasattr(self, "storage"):
            self._fusion.release(self.storage)


def _opened(inputs: list[Any]) -> list[Any]:
    return [each.view if type(each) is Held else each for each in inputs]


def _held(value: Any) -> Held:
    if type(value) is not Held:
        raise Unsupported("It is not an array of the WebGPU engine.")
    return value


def _exact_kind(spec: Spec) -> str:
    if spec.dtype not in DTYPES.values():
        raise Unsupported(f"The WebGPU engine holds only {', '.join(DTYPES.values())}.")
    return spec.dtype[0]


def _arguments(define: Define) -> tuple[list[Any], dict[str, Any]]:
    """Check a template's arguments against the allowlist, and put each dtype as its kind."""
    operation, kwargs = OPERATIONS[define.operation], define.kwargs
    operation.check(define.args, kwargs)
    if operation.name in TOTALS and kwargs.get("dtype") == [DTYPE, "int64"]:  # which is their default
        kwargs = {name: value for name, value in kwargs.items() if name != "dtype"}

    def checked(name: str, argument: Any) -> Any:
        if operation.marks[name] in _MARKS_OF_ARRAYS and argument != [ARRAY]:
            raise Unsupported(f"Its argument {name} must be an array.")
        return kind_of(argument[1]) if name == "dtype" and operation.name != "view" else argument

    names = [*operation.required, *operation.required[-1:] * len(define.args)]
    return [*map(checked, names, define.args)], {name: checked(name, value) for name, value in kwargs.items()}


class WebGpuEngine(Engine):
    def __init__(self, queue: Queue, budget: Budget, permit: Permit) -> None:
        self.queue = queue
        self.fusion = Fusion(queue, Pool(queue, budget))
        self._kernels = Kernels(self.fusion, permit)

    def prepare(self, define: Define) -> Prepared:
        if define.operation in (COMPILE, LAUNCH):
            call = self._kernels.prepare(define)
            return Prepared(lambda inputs, numbers: call(_opened(inputs), numbers), 0, checks_first=True)
        check_operation(define.operation, define.kwargs)
        call = self._bind(define)
        if define.operation == "random.state":
            return Prepared(call, 0)
        fusion, specs = self.fusion, define.results
        expected = [(_exact_kind(spec), spec.shape) for spec in specs or ()]
        for _, shape in expected:
            check_shape(shape, math.prod(shape))

        def run(inputs: list[Any], numbers: list[Any]) -> Any:
            result = call(inputs, numbers)
            if type(result) is View and [(result.kind, result.shape)] == expected:  # the usual call, kept short
                return Held(fusion, result)
            views = [result] if isinstance(result, View) else list(result or ())
            if specs is not None:  # the program has already acted on its prediction
                if (found := [view.shape for view in views]) != [shape for _, shape in expected]:
                    raise Unsupported(f"Its results have shapes {found[:4]}, which the borrower did not predict.")
                views = [fusion.cast(view, kind) for view, (kind, _) in zip(views, expected, strict=True)]
            if len(views) > MAX_RESULTS:
                raise Unsupported(f"It returns more than {MAX_RESULTS:,} arrays. Split the work.")
            for view in views:
                check_shape(view.shape, view.size)
            held = tuple(Held(fusion, view) for view in views)
            return held[0] if isinstance(result, View) else held

        viewing = OPERATIONS[define.operation].family == "view" or define.operation == "diag"
        needs = 0 if viewing else WORD * sum(math.prod(shape) for _, shape in expected)
        return Prepared(run, needs, checks_first=True)

    def _bind(self, define: Define) -> Run:
        function, fusion, (args, kwargs) = FUNCTIONS[define.operation], self.fusion, _arguments(define)
        fill, count = filler([*args, *kwargs.values()]), len(args)
        if not kwargs:
            return lambda inputs, numbers: function(fusion, *fill(_opened(inputs), numbers))

        def call(inputs: list[Any], numbers: list[Any]) -> Any:
            values = fill(_opened(inputs), numbers)
            options = dict(zip(kwargs, values[count:], strict=True))
            out = options.pop("out", None)
            result = function(fusion, *values[:count], **options)
            return result if out is None else fusion.assign(out, result)

        return call

    def size_of(self, spec: Spec) -> int:
        return size_of(spec)

    def allocate(self, spec: Spec) -> Held:
        return Held(self.fusion, self.fusion.allocate(_exact_kind(spec), spec.shape))

    def write(self, array: Any, offset: int, data: bytes | memoryview) -> None:
        self.fusion.transfers.write(array.view, offset, data)

    def read(self, array: Any, part: tuple[int, int] | None) -> Iterator[memoryview]:
        for piece in self.fusion.transfers.pieces(self.fusion.computed(_held(array).view)):
            data = bytes_of(piece)
            yield from (data[at : at + CHUNK_BYTES] for at in range(0, len(data), CHUNK_BYTES))

    def describe(self, array: Any) -> Spec:
        return Spec(DTYPES[array.view.kind], array.shape) if type(array) is Held else Spec("bool", ())

    def strides(self, array: Any) -> tuple[int, ...]:
        """Return the strides as NumPy would have them, whose bool is one byte."""
        view = _held(array).view
        return tuple(step * (1 if view.kind == "b" else WORD) for step in view.strides)

    def storage(self, value: Any) -> tuple[Hashable, int]:
        return ((type(self), value.storage.serial), value.storage.nbytes) if type(value) is Held else (id(value), 0)

    def computes(self) -> bool:
        fusion = self.fusion
        ones = creation.filled(1, fusion, (64, 64))
        total = reductions.reduce("add", fusion, fusion.apply("add", products.matmul(fusion, ones, ones), ones))
        return bool(fusion.download(total) == np.float32(65 * 64 * 64))

    def mark(self, busy: bool) -> None:
        if not busy:
            self.queue.submit()

    def synchronize(self) -> float | None:
        self.fusion.settle()
        self.queue.wait()
        return self.queue.busy_s
