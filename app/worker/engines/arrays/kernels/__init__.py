"""Compiles and launches a borrower's CUDA kernels, while the owner allows it."""

import contextlib
import io
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any, get_type_hints

import msgspec

from .....errors import CompileException, OperationFailed, Unsupported
from .....protocol.codec import encode
from .....protocol.lease import Define, Spec
from .....protocol.limits import MAX_KERNEL_BYTES, MAX_KERNELS
from .....protocol.ops import kernels as wire
from .....protocol.ops.arrays import size_of, wire_dtype
from .....sizes import format_size
from ....engine import Answer, Prepared, Run
from ....permit import Permit
from ..backend import Backend
from .arguments import binder
from .build import Plan, plan


@dataclass
class _Kernel:
    source: wire.Source
    plan: Plan
    cupy: Any  # its RawModule, ElementwiseKernel or ReductionKernel
    functions: dict[str, Any] = field(default_factory=dict)
    warnings: str | None = None
    errors: str = ""


class Kernels:
    def __init__(self, backend: Backend, permit: Permit) -> None:
        self._xp: Any = None if type(backend) is Backend else backend.xp
        self._permit = permit
        self._kernels: dict[int, _Kernel] = {}
        self._compiled: set[Hashable] = set()  # CuPy never unloads what it has compiled
        self._operations: dict[str, Callable[..., Run]] = {
            wire.ADD: self._add,
            wire.COMPILE: self._compile,
            wire.LOAD: self._load,
            wire.LAUNCH: self._launch,
            wire.MAP: self._map,
            wire.REDUCE: self._reduce,
            wire.LOG: self._log,
        }

    def prepare(self, define: Define) -> Prepared:
        """Prepare a kernel's operation. The grant is checked as it runs, or a refusal would last with the template."""
        lender, check = self._permit.lender, self._permit.check_kernels
        if self._xp is None:
            raise wire.needs_cuda(lender)
        operation = self._operations.get(define.operation.partition(" ")[0])
        if operation is None:
            raise Unsupported(f"There is no such operation. Update NearGPU on {lender}.")
        # An operation's annotations, after the results that it is to make, say what its arguments must be.
        _, *types, _ = get_type_hints(operation, include_extras=True).values()
        results = define.results or []
        run = operation(results, *(msgspec.convert(*pair) for pair in zip(define.args, types, strict=True)))

        def permitted(inputs: list[Any], numbers: list[Any]) -> Any:
            check()
            return run(inputs, numbers)

        return Prepared(permitted, sum(map(size_of, results)), checks_first=True)

    def _add(self, results: list[Spec], number: int, source: wire.Source) -> Run:
        if len(encode(source)) > MAX_KERNEL_BYTES:
            raise Unsupported(f"A kernel's source may take {format_size(MAX_KERNEL_BYTES)}. Split it.")

        def run(inputs: list[Any], numbers: list[Any]) -> None:
            if number in self._kernels and self._kernels[number].source != source:
                raise OperationFailed(f"There is already a kernel {number}.")
            if number not in self._kernels:
                planned = plan(source)
                self._count(number)
                made = getattr(self._xp, planned.kind)(**planned.arguments)  # which compiles nothing yet
                self._kernels[number] = _Kernel(source, planned, made)

        return run

    def _compile(self, results: list[Spec], number: int, logged: bool) -> Run:
        def run(inputs: list[Any], numbers: list[Any]) -> Answer:
            kernel = self._find(number, wire.Module)
            with self._compiling(kernel):
                if not logged:
                    kernel.cupy.compile()
                elif kernel.warnings is None:  # only once, since CuPy loads the module anew for each stream
                    kernel.cupy.compile(log_stream=(log := io.StringIO()))
                    kernel.warnings = kernel.plan.listing.translate(log.getvalue(), kernel.plan.arguments["code"])
            return Answer(kernel.warnings or "")

        return run

    def _load(self, results: list[Spec], number: int, name: str, changes: dict[str, int]) -> Run:
        if not set(changes) <= set(wire.SETTABLE):
            raise Unsupported(f"Only {' and '.join(wire.SETTABLE)} can be set.")

        def run(inputs: list[Any], numbers: list[Any]) -> Answer:
            function = self._function(number, name)
            for attribute, value in changes.items():
                setattr(function, attribute, value)
            return Answer(function.attributes)

        return run

    def _launch(self, results: list[Spec], number: int, name: str, forms: list[wire.Form]) -> Run:
        bind = binder(forms, self._xp.ndarray)

        def run(inputs: list[Any], numbers: list[Any]) -> None:
            grid, block, arguments = tuple(numbers[:3]), tuple(numbers[3:6]), tuple(bind(inputs, numbers[7:]))
            self._function(number, name)(grid, block, arguments, shared_mem=numbers[6])

        return run

    def _map(self, results: list[Spec], number: int, forms: list[wire.Form], size: int | None, block_size: int) -> Run:
        def options(source: wire.Generated) -> dict[str, Any]:
            # CuPy refuses a size beside an output that is not raw. Such a result has that size, and so says it.
            sized = size is not None and (not results or all(each.raw for each in source.out_params))
            return {"block_size": block_size, "size": size} if sized else {"block_size": block_size}

        return self._generated(results, number, wire.Elementwise, forms, options)

    def _reduce(self, results: list[Spec], number: int, forms: list[wire.Form], axes: list[int], keep: bool) -> Run:
        options = {"axis": tuple(axes), "keepdims": keep}
        return self._generated(results, number, wire.Reduction, forms, lambda _: options)

    def _generated(
        self,
        results: list[Spec],
        number: int,
        kind: type[wire.Generated],
        forms: list[wire.Form],
        options: Callable[[Any], dict[str, Any]],
    ) -> Run:
        """Prepare a generated kernel. Its results go in as outputs, so CuPy holds them to its shapes and dtypes."""
        bind, made = binder(forms, self._xp.ndarray), [(spec.shape, wire_dtype(spec.dtype)) for spec in results]
        scalars = tuple(forms)

        def run(inputs: list[Any], numbers: list[Any]) -> tuple[Any, ...]:
            kernel, arguments = self._find(number, kind), bind(inputs, numbers)
            if len(forms) + len(made) != kernel.cupy.nargs:  # or CuPy would make the outputs, and not zero them
                raise Unsupported(f"It takes {kernel.cupy.nargs} arguments with its outputs.")
            outputs = tuple(self._xp.zeros(shape, dtype) for shape, dtype in made)
            layouts = ((each.dtype, each.ndim, each.flags.c_contiguous) for each in (*inputs, *outputs))
            self._count((number, scalars, *layouts))
            with self._compiling(kernel):
                kernel.cupy(*arguments, *outputs, **options(kernel.source))
            return outputs

        return run

    def _log(self, results: list[Spec], number: int) -> Run:
        return lambda inputs, numbers: Answer(self._find(number, object).errors)

    def _find(self, number: int, kind: type) -> _Kernel:
        kernel = self._kernels.get(number)
        if kernel is None or not isinstance(kernel.source, kind):
            raise OperationFailed(f"There is no kernel {number} of that kind.")
        return kernel

    def _function(self, number: int, name: str) -> Any:
        kernel = self._find(number, wire.Module)
        if name not in kernel.functions:
            with self._compiling(kernel):
                try:
                    kernel.functions[name] = kernel.cupy.get_function(name)
                except self._xp.cuda.driver.CUDADriverError as error:
                    if "NOT_FOUND" in str(error):
                        error.add_note('Declare it `extern "C" __global__`, or list it in name_expressions.')
                    raise
        return kernel.functions[name]

    def _count(self, compiled: Hashable) -> None:
        if compiled not in self._compiled and len(self._compiled) >= MAX_KERNELS:
            raise Unsupported(
                f"A lease compiles at most {MAX_KERNELS:,} kernels. Pass what varies as an argument, or borrow again."
            )
        self._compiled.add(compiled)

    @contextlib.contextmanager
    def _compiling(self, kernel: _Kernel) -> Iterator[None]:
        try:
            yield
        except self._xp.cuda.compiler.CompileException as error:
            kernel.errors = kernel.plan.listing.translate(str(error), error.source)
            first = next((line for line in kernel.errors.splitlines() if "error" in line), kernel.errors)
            raise CompileException(f"It does not compile: {first}") from None
