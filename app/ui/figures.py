"""Puts measured figures into words. What is unknown says so."""

from ..protocol.devices import Device

UNKNOWN = "–"


def milliseconds(value: float | None) -> str:
    return UNKNOWN if value is None else f"{value:.{2 if value < 1 else 1 if value < 100 else 0}f} ms"


def megabytes(per_second: float) -> str:
    value = per_second / 1e6
    return f"{value:,.{1 if 0 < value < 10 else 0}f}"


def duration(seconds: float) -> str:
    if seconds < 60:
        return f"{seconds:.0f} s"
    return f"{seconds // 60:.0f} min" if seconds < 7200 else f"{seconds // 3600:.0f} h"


def memory(device: Device) -> tuple[float | None, str]:
    """Return the share of memory in use, and the words for it."""
    if not device.memory_total or device.memory_free is None:
        return None, "memory unknown"
    used = max(0, device.memory_total - device.memory_free)
    return used / device.memory_total, f"{used / 2**30:.1f} of {device.memory_total / 2**30:.3g} GB used"


def load(device: Device) -> str:
    if device.utilization is None:
        return "load unknown"
    return f"{device.utilization:.0f}% busy" if device.utilization >= 0.5 else "idle"


def joined(*parts: str | None) -> str:
    return " · ".join(part for part in parts if part)
