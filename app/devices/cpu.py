"""The CPU as a device, so that NearGPU can be tried on any machine. Its name always says what it is."""

import contextlib
import time
from typing import NamedTuple

import psutil

from ..protocol.devices import Device

_STALE_S = 10.0
_GLANCE_S = 0.1


class _Sample(NamedTuple):
    at: float
    idle_s: float
    total_s: float


def _sample() -> _Sample:
    times = psutil.cpu_times()
    guests = getattr(times, "guest", 0.0) + getattr(times, "guest_nice", 0.0)  # also counted in user time
    return _Sample(time.monotonic(), times.idle + getattr(times, "iowait", 0.0), sum(times) - guests)


class Cpu:
    def __init__(self) -> None:
        cores = psutil.cpu_count()
        self._name = f"CPU ({cores} core{'' if cores == 1 else 's'})" if cores else "CPU"
        self._last: _Sample | None = None
        self._beside: tuple[_Sample, dict[int, float]] | None = None

    def read(self) -> Device:
        memory = psutil.virtual_memory()
        return Device(
            id="cpu",
            name=self._name,
            kind="cpu",
            uuid="cpu",
            memory_total=memory.total,
            memory_free=memory.available,
            utilization=self._load(),
        )

    def load_beside(self, ours: list[psutil.Process]) -> float:
        """Return the load of all other programs since the last call, in per cent."""
        used = {}
        for process in ours:
            with contextlib.suppress(psutil.Error):
                used[process.pid] = sum(process.cpu_times()[:2])
        now = _sample()
        (before, earlier), self._beside = self._beside or (now, used), (now, used)
        total = now.total_s - before.total_s
        if total <= 0 or now.at - before.at > _STALE_S or earlier.keys() - used.keys():  # one has left with its time
            return 0.0
        own = sum(seconds - earlier.get(pid, 0.0) for pid, seconds in used.items())
        return 100 * (total - (now.idle_s - before.idle_s) - own) / total

    def _load(self) -> float | None:
        """Return the load since the last reading, or over a short glance if that was long ago."""
        if self._last is None or time.monotonic() - self._last.at > _STALE_S:
            self._last = _sample()
            time.sleep(_GLANCE_S)
        before, self._last = self._last, _sample()
        total = self._last.total_s - before.total_s
        if total <= 0:
            return None
        return round(100 * min(1.0, max(0.0, 1 - (self._last.idle_s - before.idle_s) / total)), 1)
