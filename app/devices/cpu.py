"""The CPU as a device, so that NearGPU can be tried on any machine. Its name always says what it is."""

import time

import psutil

from ..protocol.devices import Device

_STALE_S = 10.0


class Cpu:
    def __init__(self) -> None:
        cores = psutil.cpu_count()
        self._name = f"CPU ({cores} core{'' if cores == 1 else 's'})" if cores else "CPU"
        self._last: tuple[float, float, float] | None = None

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

    def _load(self) -> float | None:
        """Return the load since the last reading, if that was recent."""
        times = psutil.cpu_times()
        now, idle = time.monotonic(), times.idle + getattr(times, "iowait", 0.0)
        total = sum(times) - getattr(times, "guest", 0.0) - getattr(times, "guest_nice", 0.0)  # also in user time
        last, self._last = self._last, (now, idle, total)
        if last is None or now - last[0] > _STALE_S or total <= last[2]:
            return None
        return round(100 * min(1.0, max(0.0, 1 - (idle - last[1]) / (total - last[2]))), 1)
