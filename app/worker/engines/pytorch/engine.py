"""The PyTorch engine."""

import contextlib
import ctypes
import functools
import math
from collections.abc import Callable, Hashable, Iterator
from typing import Any, cast

import torch

from ....errors import OperationFailed, ProtocolError, Unsupported
from ....protocol.devices import Device
from ....protocol.lease import Define, Spec
from ....protocol.limits import CHUNK_BYTES, MAX_RESULTS
from ....protocol.ops.graphs import RUN, Constant, decode_graph
from ....protocol.ops.tensors import NOTHING, Service, Usage, is_dense, span
from ....protocol.ops.torch_operations import allowed, refusal
from ...engine import Answer, Engine, Prepared, Run
from ...handles import Handles
from . import tapes
from .binding import Binding
from .core import TorchCore
from .devices import open_device
from .graphs import prepare_graph
from .operators import Operator
from .services import services
from .stored import Layout, Single, Stored, dtype_named, keep

_TOKEN = Layout(torch.uint8, (1,), (1,))
_IN_GRAPHS = (Service.STORAGE_NEW, Service.TAPE_BACKWARD, Service.DEVICE_SETTINGS)  # besides ATen's operators
_READ_BYTES = 16 * CHUNK_BYTES  # taken off a GPU at a time


class TorchEngine(Engine):
    def __init__(self, device: Device, handles: Handles, lender: str) -> None:
        torch.set_grad_enabled(False)
        torch.autograd.set_multithreading_enabled(False)
        self._device = open_device(device, handles)
        self._place = self._device.place
        self._services = services(self._device, lambda: self.core is not None)
        self._handles = handles
        self._lender = lender

    def load_core(self, path: str) -> None:
        with contextlib.suppress(OSError):  # it is damaged, or this PyTorch was compiled otherwise
            self.core = TorchCore(path, self._place, self._handles)

    def prepare(self, define: Define) -> Prepared:
        if define.operation == RUN:
            return prepare_graph(decode_graph(*define.args), self._prepare_step, self._token, self._handles)
        binding = Binding(define.args, define.kwargs, self._place)
        if service := self._services.get(define.operation):
            return Prepared(lambda inputs, numbers: service(*binding.args(inputs, numbers)), 0)
        if define.operation == Service.STORAGE_GROW:
            return Prepared(lambda inputs, numbers: self._grow(inputs[0], numbers[1]), 0)
        layouts = None if define.results is None else [_layout(spec) for spec in define.results]
        self._check_dtypes(layouts or [])
        needs = sum(layout.nbytes for layout in layouts or () if layout)
        if define.operation == Service.STORAGE_NEW:
            return Prepared(self._storing(lambda *_: self._zeros(*layouts or ()), layouts), needs, plain=True)
        if define.operation == Service.TAPE_BACKWARD:
            return Prepared(self._backward(binding, layouts), needs)
        if define.operation == Service.TAPE_SET_DATA:
            return Prepared(functools.partial(_set_data, binding), 0)
        operator = Operator(define, self._place, self._lender)
        if any(binding.leaves):
            return Prepared(self._forward(operator.function, binding, layouts), needs)
        call, plain = operator.bind(binding), operator.plain and not (operator.returns_inputs and layouts)
        if operator.returns_inputs or layouts == []:
            overwrites = _overwriting(define)
            return Prepared(
                lambda inputs, numbers: (call(inputs, numbers), ())[1], 0, overwrites, operator.checks_first, plain
            )
        return Prepared(self._storing(call, layouts), needs, None, operator.checks_first, plain)

    def _check_dtypes(self, layouts: list[Layout | None]) -> None:
        """Libraries avoid these only where they see such a device, and the borrower's see "cuda"."""
        for layout in filter(None, layouts):
            if layout.dtype in self._device.lacks:
                raise Unsupported(
                    f"The Apple GPU on {self._lender} has no {layout.dtype}. Use 32 bits, or do this step on the CPU. "
                    "PyTorch's GradScaler needs float64 too: use autocast with bfloat16, which needs no scaler."
                )

    def _prepare_step(self, template: Define | Constant) -> Prepared:
        if isinstance(template, Constant):
            if len(template.data) != self.size_of(template.spec):
                raise ProtocolError("A constant's bytes do not fit its shape.")
            stored = self.allocate(template.spec)
            self.write(stored, 0, template.data)
            layout, nbytes = stored.layout, stored.nbytes
            return Prepared(lambda *_: keep(stored.view.clone(), layout, nbytes, self._place), 0, plain=True)
        if template.operation not in _IN_GRAPHS and not allowed(template.operation):
            raise refusal(f"{template.operation[:80]} is not an operation that {self._lender} runs in a graph.")
        return self.prepare(template)

    def _token(self) -> Stored:
        """Nothing computes with its byte, so that costs the device no block and no launch."""
        return Stored(torch.zeros(1, dtype=torch.uint8), _TOKEN, 1)

    def _storing(self, call: Run, layouts: list[Layout | None] | None) -> Run:
        if layouts is not None and len(layouts) == 1 and (layout := layouts[0]):
            return Single(call, layout, layout.nbytes, self._place).run

        def run(inputs: list[Any], numbers: list[Any]) -> Any:
            result = call(inputs, numbers)
            if isinstance(result, bool):
                return Answer(result)
            return self._keep_all([result] if isinstance(result, torch.Tensor) else result or [], layouts)

        return run

    def _keep_all(self, results: list[Any], layouts: list[Layout | None] | None) -> tuple[Stored | None, ...]:
        if layouts is None:
            if len(results) > MAX_RESULTS:
                raise Unsupported(f"It returns more than {MAX_RESULTS:,} tensors. Split the work.")
            layouts = [None if result is None else Layout.natural(result) for result in results]
        return tuple(
            layout and keep(result, layout, layout.nbytes, self._place)
            for result, layout in zip(results, layouts, strict=True)
        )

    def _forward(self, function: Callable[..., Any], binding: Binding, layouts: list[Layout | None] | None) -> Run:
        def run(inputs: list[Any], numbers: list[Any]) -> Any:
            kwargs = binding.kwargs(inputs, numbers)
            args = binding.args(inputs, numbers)
            return self._keep_taped(
                *tapes.forward(lambda *args: function(*args, **kwargs), args, binding.leaves), layouts
            )

        return run

    def _backward(self, binding: Binding, layouts: list[Layout | None] | None) -> Run:
        def run(inputs: list[Any], numbers: list[Any]) -> Any:
            _, gradients = binding.args(inputs, numbers)
            found, tape = tapes.backward(_tape_of(inputs[0]), gradients, binding.leaves)
            return self._keep_taped(found, tape, layouts) if binding.leaves[0] else self._keep_all(found, layouts)

        return run

    def _keep_taped(
        self, outputs: list[torch.Tensor], tape: tapes.Tape, layouts: list[Layout | None] | None
    ) -> tuple[Stored | None, ...]:
        """The last result is the token that holds the tape."""
        token = self._token()
        results = self._keep_all(outputs, layouts and layouts[:-1])
        token.tape, token.charged = tape, 1 + tape.unseen_bytes()
        return *results, token

    def _zeros(self, layout: Any) -> Any:
        return torch.empty_strided(layout.shape, layout.strides, dtype=layout.dtype, device=self._place).zero_()

    def _grow(self, stored: Stored, nbytes: int) -> Stored:
        """Enlarge a storage under all of its views."""
        if nbytes > stored.nbytes:
            if stored.shared is not None:
                raise Unsupported("A tensor cannot grow while an array has its memory. Clone it first.")
            self._handles.check_room(nbytes - stored.nbytes)
            stored.base.untyped_storage().resize_(nbytes)
            stored.part(stored.nbytes, nbytes - stored.nbytes).zero_()
            stored.nbytes = stored.charged = nbytes
        return stored

    def check_view(self, stored: Any, spec: Spec, offset: int) -> None:
        """Raise unless such a view has elements, and lies within a storage."""
        size = dtype_named(spec.dtype).itemsize
        if type(stored) is not Stored or stored.tape is not None or len(spec.shape) != len(spec.strides):
            raise OperationFailed("It takes a tensor.")
        if offset < 0 or offset % size or not 0 < span(spec.shape, spec.strides) * size <= stored.nbytes - offset:
            raise OperationFailed("The view does not lie within its tensor.")

    def share(self, stored: Stored | None, flat: Any) -> Stored:
        """Put a storage, or a new one, on an array of bytes. No operator can then resize it from under the array."""
        tensor = torch.from_dlpack(flat)
        cast(Any, tensor.untyped_storage()).has_handle = True
        layout = Layout(torch.uint8, (len(tensor),), (1,))
        stored = stored or Stored(tensor, layout, len(tensor))
        stored.base, stored.view, stored.layout, stored.offset, stored.shared = tensor, tensor, layout, 0, flat
        return stored

    def size_of(self, spec: Spec) -> int:
        return int(math.prod(spec.shape) * dtype_named(spec.dtype).itemsize)

    def allocate(self, spec: Spec) -> Stored:
        layout = Layout.predicted(spec)
        self._check_dtypes([layout])
        tensor = torch.empty_strided(layout.shape, layout.strides, dtype=layout.dtype, device=self._place)
        return keep(tensor, layout, layout.nbytes, self._place)

    def write(self, array: Stored, offset: int, data: bytes | memoryview) -> None:
        if not data:
            return
        source = torch.frombuffer(data, dtype=torch.uint8)
        array.part(offset, len(data)).copy_(source)  # it blocks, so the frame's buffer can be reused

    def read(self, array: Stored, part: tuple[int, int] | None) -> Iterator[memoryview]:
        start, count = part or (0, array.nbytes)
        for block in array.part(start, count).split(_READ_BYTES):
            host = block.cpu()
            # Not through NumPy, after which PyTorch never lets a storage grow.
            data = memoryview((ctypes.c_char * len(host)).from_address(host.data_ptr())).cast("B")
            for at in range(0, len(data), CHUNK_BYTES):
                yield data[at : at + CHUNK_BYTES]

    def describe(self, array: Stored | None) -> Spec:
        return NOTHING if array is None else array.layout.spec

    def storage(self, value: Any) -> tuple[Hashable, int]:
        return id(value), value.charged if type(value) is Stored else 0

    def computes(self) -> bool:
        ones = torch.ones(1, 1, 8, 8, device=self._place)
        product, convolved = ones @ ones, torch.nn.functional.conv2d(ones, ones[..., :3, :3])  # cuBLAS and cuDNN
        compiled = torch.special.i1(ones - 1) if self._place.type == "cuda" else ones - 1  # by NVRTC, on first use
        outer = torch.bmm(ones[0, :, :, :1], ones[0, :, :1])  # which PyTorch gives to Triton, if it may
        return [each.sum().item() for each in (product, convolved, compiled, outer)] == [8 * 64, 9 * 36, 0, 64]

    def usage(self) -> Usage | None:
        return self._device.usage()

    def is_out_of_memory(self, error: Exception) -> bool:
        return isinstance(error, torch.OutOfMemoryError) or super().is_out_of_memory(error)

    def mark(self, busy: bool) -> None:
        self._device.mark(busy)

    def synchronize(self) -> float | None:
        return self._device.synchronize()


def _tape_of(token: Stored) -> tapes.Tape:
    if type(token.tape) is not tapes.Tape:
        raise OperationFailed("Its forward pass is no longer there.")
    return token.tape


def _set_data(binding: Binding, inputs: list[Any], numbers: list[Any]) -> None:
    _, position, data = binding.args(inputs, numbers)
    _tape_of(inputs[0]).inputs[position].data = data


def _overwriting(define: Define) -> Callable[[Stored], bool] | None:
    if define.operation.partition(".")[0] not in ("copy_", "fill_", "zero_"):
        return None
    _, dtype, shape, strides, _ = define.args[0]
    nbytes = math.prod(shape) * dtype_named(dtype).itemsize
    if not (nbytes and is_dense(shape, strides)):
        return None
    return lambda stored: stored.nbytes == nbytes and stored.shared is None  # an array may have more


def _layout(spec: Spec) -> Layout | None:
    return Layout.predicted(spec) if spec.dtype else None
