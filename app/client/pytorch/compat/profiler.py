"""Gives `torch.profiler` the device's time. It traces only the CPU, and each mark in the trace becomes a kernel."""

import bisect
import copy
import json
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch.autograd import DeviceType, ProfilerActivity, ProfilerState
from torch.autograd.profiler_util import Interval

from .. import patches
from ..dispatch.library import PROFILING, pause
from ..dispatch.timing import read_mark, timing

_PROFILE = "autograd.profiler.profile"


def _on_the_cpu_alone(make: Callable[..., None]) -> Callable[..., None]:
    def init(profile: Any, *args: Any, **options: Any) -> None:
        make(profile, *args, **options | {"use_cpu": True} if options.get("use_device") == "cuda" else options)
        if profile.enabled and profile.use_device == "cuda":
            profile.kineto_activities, profile.profiler_kind = {ProfilerActivity.CPU}, ProfilerState.KINETO

    return init


def _switching(step: Callable[..., Any], on: bool) -> Callable[..., Any]:
    def switch(profile: Any, *args: Any) -> Any:
        timing.on = on and profile.use_device == "cuda"
        pause(PROFILING, timing.on)
        return step(profile, *args)

    return switch


def _caller(mark: Any, calls: list[Any]) -> Any:
    """Return the innermost of a thread's events that holds a mark. They are in order of their start."""
    at = bisect.bisect_right(calls, mark.time_range.start, key=lambda call: call.time_range.start)
    return next((calls[i] for i in reversed(range(at)) if calls[i].time_range.end >= mark.time_range.end), None)


def _with_kernels(parse: Callable[..., list[Any]]) -> Callable[..., list[Any]]:
    def parsed(profile: Any, *args: Any, **options: Any) -> list[Any]:
        events, kept, by_thread = parse(profile, *args, **options), [], defaultdict(list)
        for event in events:
            if (timed := read_mark(event.name)) is None:
                kept.append(event)
                by_thread[event.thread].append(event)
                continue
            kernel, end = copy.copy(event), event.time_range.start
            kernel.name = kernel.trace_name = f"{timed.operation} on the lender"
            kernel.device_type, kernel.device_index = DeviceType.CUDA, timed.device
            kernel.time_range = Interval(end - timed.microseconds, end)
            kept.append(kernel)
            if caller := _caller(event, by_thread[event.thread]):
                caller.append_kernel(kernel.name, timed.device, timed.microseconds)
        return kept

    return parsed


def _with_device_rows(export: Callable[..., Any]) -> Callable[..., None]:
    def exported(profile: Any, path: Any, *args: Any, **options: Any) -> None:
        export(profile, path, *args, **options)
        if profile.use_device != "cuda" or Path(path).suffix in (".gz", ".zst"):
            return
        trace = json.loads(Path(path).read_bytes())
        for event in trace["traceEvents"]:
            if timed := read_mark(str(event.get("name"))):
                event |= {"name": f"{timed.operation} on the lender", "cat": "kernel", "args": {"device": timed.device}}
                event |= {"pid": f"cuda:{timed.device}", "tid": 0}
                event |= {"ts": event["ts"] - timed.microseconds, "dur": timed.microseconds}
        Path(path).write_text(json.dumps(trace), "utf-8")

    return exported


def install() -> None:
    patches.wrap("autograd._supported_activities", lambda listed: lambda: listed() | {ProfilerActivity.CUDA})
    patches.wrap(f"{_PROFILE}.__init__", _on_the_cpu_alone)
    patches.wrap(f"{_PROFILE}._start_trace", lambda start: _switching(start, True))
    patches.wrap(f"{_PROFILE}.__exit__", lambda stop: _switching(stop, False))
    patches.wrap(f"{_PROFILE}._parse_kineto_results", _with_kernels)
    patches.wrap(f"{_PROFILE}.export_chrome_trace", _with_device_rows)
