"""Runs shaders on buffers. A submission costs far more than a dispatch, so dispatches gather until `submit`.

Every shader has the same kind of interface: group 0 holds its buffers and its uniforms, in order. The uniforms of a
whole submission travel in one buffer, so a bind group depends only on its buffers and can be used again.
"""

import functools
import struct
from collections.abc import Sequence
from time import perf_counter
from typing import Any, NamedTuple

import wgpu
import wgpu.backends.wgpu_native  # takes most of a second, which a spare worker spends before its lease

from ....protocol.ops.webgpu import READ, UNIFORM, WRITE
from ...engine import DeviceFault
from .internals import take_over_polling, wait_for

MAX_PIPELINES = 512  # of the engine's own shaders
MAX_BIND_GROUPS = 1024
MAX_DISPATCHES = 256  # in one submission
# Of one submission, in workgroups that handle an element a thread. A driver resets a GPU that one holds for seconds.
MAX_LOAD = 2**22
MAX_IN_FLIGHT = 64  # submissions, before the worker waits for the device
MAX_STAGED_BYTES = 32 * 2**20  # of uploads that the device has not taken yet
STAGING_BYTES = 4 * 2**20  # read back at a time

_UNIFORM_BYTES, _ALIGNMENT = 8192, 256  # the most that one binding shows; WebGPU's coarsest step between two
_ALL_UNIFORM_BYTES = 128 * 1024
_MOST_GROUPS = 65_535  # along one axis
_BLOCKED_S = 0.0005  # a longer wait means that the device was still at work

_USAGE = wgpu.BufferUsage
_BINDINGS: dict[str, dict[str, Any]] = {
    READ: {"type": "read-only-storage"},
    WRITE: {"type": "storage"},
    UNIFORM: {"type": "uniform", "has_dynamic_offset": True},
}

Buffer = Any
Grid = tuple[int, int, int]
GpuError: type[Exception] = wgpu.GPUError


class Pipeline(NamedTuple):
    native: Any
    layout: Any
    bindings: str  # a letter for each


def grid_of(groups: int) -> Grid:
    """Lay a number of workgroups over two axes. The last row may have a few too many."""
    rows = -(-groups // _MOST_GROUPS)
    return -(-groups // rows), rows, 1


class Queue:
    def __init__(self, adapter: Any) -> None:
        self._device = device = adapter.request_device_sync()
        take_over_polling(device)
        limits = device.limits
        self.largest: int = min(limits["max-storage-buffer-binding-size"], limits["max-buffer-size"]) // 4 * 4
        self.most_groups: int = limits["max-compute-workgroups-per-dimension"]
        self.stops_loops: bool = adapter.info["device"].startswith("llvmpipe")
        self.busy_s = 0.0
        self.dispatches = self.submissions = 0
        usage = _USAGE.UNIFORM | _USAGE.COPY_DST
        self._uniforms = device.create_buffer(size=_ALL_UNIFORM_BYTES + 16 * _UNIFORM_BYTES, usage=usage)
        self._staging = device.create_buffer(size=STAGING_BYTES, usage=_USAGE.MAP_READ | _USAGE.COPY_DST)
        self.pipeline = functools.lru_cache(MAX_PIPELINES)(self._compile_own)
        self._groups: dict[tuple[Any, ...], Any] = {}
        self._recorded: list[tuple[Any, Any, list[int], Grid]] = []
        self._words = bytearray()
        self._touched: set[Buffer] = set()  # by what is recorded
        self._staged = self._in_flight = self._load = 0
        self._busy_since = 0.0

    def create_buffer(self, size: int) -> Buffer:
        """Make a storage buffer, which WebGPU fills with zeros."""
        return self._device.create_buffer(size=size, usage=_USAGE.STORAGE | _USAGE.COPY_SRC | _USAGE.COPY_DST)

    def destroy(self, buffers: Sequence[Buffer]) -> None:
        """Destroy buffers, and return once their memory is free."""
        self.wait()
        self._groups.clear()
        for buffer in buffers:
            buffer.destroy()

    def compile(self, source: str, entry: str, bindings: str) -> Pipeline:
        device = self._device
        entries = [
            {"binding": at, "visibility": wgpu.ShaderStage.COMPUTE, "buffer": _BINDINGS[binding]}
            for at, binding in enumerate(bindings)
        ]
        stage = {"module": device.create_shader_module(code=source), "entry_point": entry}
        layout = device.create_bind_group_layout(entries=entries)
        whole = device.create_pipeline_layout(bind_group_layouts=[layout])
        return Pipeline(device.create_compute_pipeline(layout=whole, compute=stage), layout, bindings)

    def _compile_own(self, source: str, bindings: str, library: str) -> Pipeline:
        return self.compile(library + source, "main", bindings)

    def dispatch(
        self, pipeline: Pipeline, buffers: list[Buffer], uniforms: list[list[int]], grid: Grid, turns: int = 1
    ) -> None:
        """Record a dispatch, with unsigned 32-bit words for each uniform. `turns` is how long each thread loops."""
        group, words, offsets = self._group(pipeline, buffers), self._words, []
        for uniform in uniforms:
            offsets.append(len(words))
            words += struct.pack(f"<{len(uniform)}I{-4 * len(uniform) % _ALIGNMENT}x", *uniform)
        self._recorded.append((pipeline.native, group, offsets, grid))
        self._touched.update(buffers)
        self.dispatches += 1
        self._load += grid[0] * grid[1] * grid[2] * turns
        if len(self._recorded) >= MAX_DISPATCHES or self._load >= MAX_LOAD or len(words) >= _ALL_UNIFORM_BYTES:
            self.submit()

    def rehearse(self, pipeline: Pipeline, buffers: list[Buffer]) -> None:
        """Raise what wgpu would say of such a dispatch. It says so only of a whole submission, and drops all of it."""
        offsets = [0] * pipeline.bindings.count(UNIFORM)
        self._encode([(pipeline.native, self._group(pipeline, buffers), offsets, (1, 1, 1))]).finish()

    def _group(self, pipeline: Pipeline, buffers: list[Buffer]) -> Any:
        key = pipeline.layout, *buffers
        if (group := self._groups.get(key)) is None:
            if len(self._groups) >= MAX_BIND_GROUPS:
                self._groups.clear()
            window, rest = {"buffer": self._uniforms, "size": _UNIFORM_BYTES}, iter(buffers)
            entries = [
                {"binding": at, "resource": window if binding == UNIFORM else next(rest)}
                for at, binding in enumerate(pipeline.bindings)
            ]
            group = self._groups[key] = self._device.create_bind_group(layout=pipeline.layout, entries=entries)
        return group

    def _encode(self, recorded: list[tuple[Any, Any, list[int], Grid]]) -> Any:
        encoder, current = self._device.create_command_encoder(), None
        if recorded:
            computing = encoder.begin_compute_pass()
            for native, group, offsets, grid in recorded:
                if native is not current:
                    computing.set_pipeline(current := native)
                computing.set_bind_group(0, group, offsets)
                computing.dispatch_workgroups(*grid)
            computing.end()
        return encoder

    def submit(self) -> None:
        if self._recorded:
            self._submit()
            if self._in_flight >= MAX_IN_FLIGHT:
                self.wait()

    def _submit(self, read: tuple[Buffer, int, int] | None = None) -> None:
        try:
            if self._words:
                self._device.queue.write_buffer(self._uniforms, 0, self._words)
            encoder = self._encode(self._recorded)
            if read is not None:
                encoder.copy_buffer_to_buffer(read[0], read[1], self._staging, 0, read[2])
            commands, started = encoder.finish(), perf_counter()
            self._device.queue.submit([commands])
            self._busy_since = self._count_busy(started) or started
        except GpuError as error:  # any array may now hold stale numbers
            cause = " ".join(str(error).split())[:300]
            raise DeviceFault(f"The device refused its work ({cause}). Borrow again.") from None
        self._recorded, self._words, self._load = [], bytearray(), 0
        self._touched.clear()
        self._in_flight += 1
        self.submissions += 1

    def wait(self) -> None:
        if self._recorded or self._staged:
            self._submit()
        if self._in_flight:
            started = perf_counter()
            wait_for(self._device)
            self._count_busy(started)
        self._staged = self._in_flight = 0

    def _count_busy(self, started: float) -> float | None:
        """Count the device as busy until now if the call had to wait for it, and in that case return now."""
        if not self._in_flight or (now := perf_counter()) - started <= _BLOCKED_S:
            return None
        self.busy_s += now - self._busy_since
        return now

    def write(self, buffer: Buffer, offset: int, data: Any) -> None:
        if buffer in self._touched:  # a write goes ahead of all that is not yet submitted
            self.submit()
        self._device.queue.write_buffer(buffer, offset, data)
        self._staged += max(memoryview(data).nbytes, _UNIFORM_BYTES)
        if self._staged >= MAX_STAGED_BYTES:
            self.wait()

    def read(self, buffer: Buffer, offset: int, size: int) -> memoryview:
        """Wait, and return at most STAGING_BYTES."""
        self._submit((buffer, offset, size))
        self._staged, mapping = 0, self._staging.map_async("READ_NOSYNC", 0, size)
        self.wait()
        mapping.sync_wait()
        try:
            data: memoryview = self._staging.read_mapped()
        finally:
            self._staging.unmap()
        return data
