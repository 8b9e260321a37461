"""Times the WebGPU engine, through a lease on loopback, against its own shaders called through wgpu directly.

    python -m benchmarks.webgpu [--device webgpu:0] [--rounds 7]

The direct side replays what an engine in this process dispatched, with every pipeline, bind group and uniform made
beforehand, so it does the least that a program written for wgpu could. Rounds take turns, and each result is checked.
"""

import argparse
import functools
import statistics
import struct
import tempfile
from collections.abc import Callable
from pathlib import Path
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np
import wgpu

from neargpu.api.actions import PermitKernels
from neargpu.protocol.ops.webgpu import UNIFORM
from neargpu.worker.engines.webgpu.adapters import open_adapter
from neargpu.worker.engines.webgpu.engine import WebGpuEngine
from neargpu.worker.engines.webgpu.internals import wait_for
from neargpu.worker.engines.webgpu.operations import FUNCTIONS
from neargpu.worker.engines.webgpu.queue import Pipeline, Queue
from neargpu.worker.permit import Permit
from testbed.machine import attached_pair
from testbed.workers import lone_budget

from .table import judged, print_table

TARGET = 1.2
_KERNEL = """
@group(0) @binding(0) var<storage, read> x: array<f32>;
@group(0) @binding(1) var<storage, read_write> y: array<f32>;
@compute @workgroup_size(256)
fn main(@builtin(global_invocation_id) at: vec3u) { y[at.x] = sqrt(abs(x[at.x])) + 1.0; }
"""

Way = Callable[[int], tuple[float, Any]]  # runs so many steps, and returns their seconds and their result


def _chain(xp: Any, x: Any, y: Any) -> Any:
    gap = xp.subtract(xp.multiply(x, 1.5), y)
    return xp.add(xp.divide(xp.maximum(gap, 0.0), xp.add(xp.multiply(y, y), 1.0)), xp.multiply(x, 0.25))


def _distances(xp: Any, x: Any, y: Any) -> Any:
    return xp.sum(xp.square(xp.subtract(x, y)), axis=1)


class Work(NamedTuple):
    title: str
    step: Callable[..., Any] | None  # None for the kernel
    shape: tuple[int, ...]
    steps: int
    chain: bool  # also run unfused. Both sides overwrite one array, where otherwise only the direct side does


WORKS = [
    Work("8 elementwise operations on 4M floats", _chain, (2**22,), 3, True),
    Work("the same, NearGPU keeping each result", _chain, (2**22,), 3, False),
    Work("the 8 operations on 256K", _chain, (2**18,), 30, True),
    Work("the 8 operations on 1,024", _chain, (2**10,), 500, True),
    Work("squared distances of 4,096 rows of 1,024", _distances, (4096, 1024), 3, True),
    Work("matmul, 512 by 512", lambda xp, x, y: xp.matmul(x, y), (512, 512), 1, False),
    Work("a WGSL kernel on 1M floats", None, (2**20,), 20, False),
]


class Recorder(Queue):
    def __init__(self, adapter: Any) -> None:
        super().__init__(adapter)
        self.device = self._device
        self.recorded: list[tuple[Any, Any, tuple[int, int, int]]] = []

    def dispatch(
        self, pipeline: Pipeline, buffers: list[Any], uniforms: list[list[int]], grid: Any, turns: int = 1
    ) -> None:
        def uniform(words: list[int]) -> Any:
            data = struct.pack(f"<{len(words)}I{-4 * len(words) % 16}x", *words)
            return self.device.create_buffer_with_data(data=data, usage=wgpu.BufferUsage.UNIFORM)

        resources = enumerate([*buffers, *map(uniform, uniforms)])
        entries = [{"binding": at, "resource": resource} for at, resource in resources]
        group = self.device.create_bind_group(layout=pipeline.layout, entries=entries)
        self.recorded.append((pipeline.native, (0, group, [0] * pipeline.bindings.count(UNIFORM)), grid))

    def destroy(self, buffers: Any) -> None:
        """The recording still needs them."""


class _Functions:
    """The engine's functions under NumPy's names."""

    def __init__(self, engine: WebGpuEngine, fused: bool) -> None:
        self._fusion, self._fused = engine.fusion, fused

    def __getattr__(self, name: str) -> Callable[..., Any]:
        function = functools.partial(FUNCTIONS[name], self._fusion)
        return function if self._fused else lambda *args, **kwargs: self._fusion.computed(function(*args, **kwargs))


def _direct(queue: Recorder, work: Work, hosts: list[Any], fused: bool, batched: bool) -> Way:
    engine, queue.recorded = WebGpuEngine(queue, lone_budget(), Permit("this machine")), []
    x, y = map(engine.fusion.upload, hosts)
    if work.step is None:
        out, pipeline = y, queue.compile(_KERNEL, "main", "rw")
        queue.dispatch(pipeline, [x.storage.buffer, y.storage.buffer], [], (x.size // 256, 1, 1))
    else:
        out = engine.fusion.computed(work.step(_Functions(engine, fused), x, y))
    device, recorded = queue.device, queue.recorded

    def submit(dispatches: list[Any]) -> None:
        encoder = device.create_command_encoder()
        computing = encoder.begin_compute_pass()
        for pipeline, group, grid in dispatches:
            computing.set_pipeline(pipeline)
            computing.set_bind_group(*group)
            computing.dispatch_workgroups(*grid)
        computing.end()
        device.queue.submit([encoder.finish()])

    def run(steps: int) -> tuple[float, Any]:
        started = perf_counter()
        for dispatches in [recorded * steps] if batched else [[each] for each in recorded * steps]:
            submit(dispatches)
        wait_for(device)
        return perf_counter() - started, engine.fusion.download(out)

    return run


def _borrowed(gpu: Any, work: Work, hosts: list[Any]) -> Way:
    xp, (x, y) = gpu.xp, map(gpu.xp.asarray, hosts)
    kernel, out = gpu.wgsl(_KERNEL), work.step(xp, x, y) if work.step else y

    def step() -> Any:
        if work.step is None:
            kernel(x.size // 256, x, out)
        elif work.chain:  # a chain whose result goes nowhere is never computed
            out[...] = work.step(xp, x, y)
        else:
            return work.step(xp, x, y)
        return out

    def run(steps: int) -> tuple[float, Any]:
        gpu.synchronize()
        started = perf_counter()
        results = [step() for _ in range(steps)]
        gpu.synchronize()
        return perf_counter() - started, results[-1].get()

    return run


def _measure(gpu: Any, queue: Recorder, work: Work, rounds: int) -> dict[str, list[float]]:
    hosts = list(np.random.default_rng(0).standard_normal((2, *work.shape), np.float32))
    expected = work.step(np, *hosts) if work.step else np.sqrt(abs(hosts[0])) + 1
    ways = {"direct": _direct(queue, work, hosts, fused=True, batched=True), "engine": _borrowed(gpu, work, hosts)}
    if work.chain:
        ways["unfused"] = _direct(queue, work, hosts, fused=False, batched=True)
        ways["unbatched"] = _direct(queue, work, hosts, fused=False, batched=False)
    times: dict[str, list[float]] = {name: [] for name in ways}
    for _ in range(1 + rounds):
        for name, way in ways.items():
            seconds, found = way(work.steps)
            np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-5 * abs(expected).max(), err_msg=name)
            times[name].append(1000 * seconds / work.steps)
    return {name: each[1:] for name, each in times.items()}  # the first round compiles


def _ratio(times: dict[str, list[float]], over: str, under: str) -> float:
    return statistics.median(a / b for a, b in zip(times[over], times[under], strict=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=(__doc__ or "").partition("\n")[0])
    parser.add_argument("--device", default="webgpu:0", help="as `neargpu gpus` lists it")
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, attached_pair(Path(folder), options.device) as (lender, laptop):
        lender.ask(PermitKernels(laptop.name, True))
        with laptop.borrow(engine="webgpu") as gpu:
            queue = Recorder(open_adapter(gpu.device.adapter))
            print(f"{gpu.device.name}. Milliseconds a step, the median of {options.rounds} rounds.\n")
            found = {work: _measure(gpu, queue, work, options.rounds) for work in WORKS}

    def cells(work: Work, *names: str) -> list[str]:
        return [work.title, *(f"{statistics.median(found[work][name]):.2f}" for name in names)]

    print_table(
        ["step", "wgpu directly", "NearGPU", "ratio"],
        ([*cells(work, "direct", "engine"), judged(_ratio(found[work], "engine", "direct"), TARGET)] for work in WORKS),
    )
    print_table(
        [
            "step",
            "wgpu, a submission for each operation",
            "wgpu, unfused in one submission",
            "NearGPU",
            "gain over each",
        ],
        (
            [
                *cells(work, "unbatched", "unfused", "engine"),
                ", ".join(f"{_ratio(found[work], name, 'engine'):.1f}×" for name in ("unbatched", "unfused")),
            ]
            for work in WORKS
            if work.chain
        ),
    )


if __name__ == "__main__":
    main()
