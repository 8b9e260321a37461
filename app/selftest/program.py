"""Runs one side's checks in the Python that has the engines, and writes a line of JSON for each to a file."""

import platform
import statistics
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from importlib import import_module
from pathlib import Path
from typing import Any

import msgspec

from ..protocol.devices import TORCH, WEBGPU
from .records import BORROWED, CPU, DIRECT, Begun, Check, Record, Result

_TIMED_S, _FEWEST_STEPS, _WARM_UP = 0.7, 3, 2

Noting = Callable[[Any], Result]


class Orders(msgspec.Struct):
    sides: dict[str, str]  # each with PyTorch's name for its device
    engines: list[str]
    on_gpu: bool
    memory: bool  # only run out of memory
    path: str


def _checks(orders: Orders, side: str) -> Iterator[tuple[Check, Noting]]:
    device = orders.sides[side]
    for engine in orders.engines:
        if side == DIRECT and engine == WEBGPU:  # only NearGPU runs array code there
            continue
        module = import_module(".torch_checks" if engine == TORCH else ".array_checks", __package__)
        if orders.memory:
            yield module.memory_check(device, side == DIRECT), module.noted
        else:
            options = {"webgpu": True} if engine == WEBGPU else {}
            yield from ((check, module.noted) for check in module.checks(device, orders.on_gpu, **options))


def _seconds(step: Callable[[], object]) -> float:
    times: list[float] = []
    while len(times) < _WARM_UP + _FEWEST_STEPS or sum(times[_WARM_UP:]) < _TIMED_S:
        started = time.perf_counter()
        step()
        times.append(time.perf_counter() - started)
    return statistics.median(times[_WARM_UP:])


def _record(side: str, check: Check, noted: Noting) -> Record:
    record = Record(side, check.title, check.tolerance)
    try:
        record.results = [Result(each) if isinstance(each, str) else noted(each) for each in check.results()]
        if check.timed is not None and side != CPU:
            record.seconds = _seconds(check.timed())
    except Exception as error:
        record.error = f"{type(error).__name__}: {error}"
    return record


def _software(orders: Orders) -> dict[str, str]:
    libraries = {"PyTorch": "torch", "NumPy": "numpy"} | ({} if BORROWED in orders.sides else {"CuPy": "cupy"})
    found = {title: str(sys.modules[name].__version__) for title, name in libraries.items() if name in sys.modules}
    return found | {"Python of the engines": platform.python_version()}


def main() -> None:
    warnings.simplefilter("ignore")
    orders = msgspec.json.decode(sys.argv[1], type=Orders)
    checks = [(side, *each) for side in orders.sides for each in _checks(orders, side)]
    with Path(orders.path).open("wb", buffering=0) as lines:
        lines.write(
            msgspec.json.encode(Begun([(side, check.title) for side, check, _ in checks], _software(orders))) + b"\n"
        )
        for each in checks:
            lines.write(msgspec.json.encode(_record(*each)) + b"\n")


if __name__ == "__main__":
    main()
