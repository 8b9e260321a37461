"""Streams and events. The lender runs a device's calls in the order given, which honours any use of streams."""

import threading
from collections.abc import Callable
from typing import Any, NoReturn, Self

from ...protocol.ops import services
from ..lease.lease import Held
from .devices import CUDARuntimeError, Devices, lacking


class _Chosen(threading.local):
    def __init__(self) -> None:
        self.by_device: dict[int, Stream] = {}
        self.before: list[tuple[int, Stream]] = []


_chosen = _Chosen()


class Event:
    """Marks a moment on the lender, so that it times the device and not the link."""

    _devices: Devices

    def __init__(self, block: bool = False, disable_timing: bool = False, interprocess: bool = False) -> None:
        self._timing = not disable_timing
        self._index: int | None = None
        self._held: Held | None = None

    def record(self, stream: "Stream | None" = None) -> None:
        self._index = self._devices.current.index if stream is None else stream._index
        self._held = self._devices.dispatcher(self._index).services.hold(services.EVENT) if self._timing else None

    def synchronize(self) -> None:
        if self._index is not None:
            self._devices.synchronize(self._index)

    @property
    def done(self) -> bool:
        self.synchronize()
        return True

    def __getattr__(self, name: str) -> NoReturn:
        raise lacking(f"cupy.cuda.Event.{name}")


def get_elapsed_time(start_event: Event, end_event: Event) -> float:
    start, end, index = start_event._held, end_event._held, start_event._index
    if start is None or end is None or index is None or index != end_event._index:
        raise CUDARuntimeError("Both events must have timing, and be recorded on one device. Record them first.")
    return start_event._devices.dispatcher(index).services.ask(services.MILLISECONDS, float, start, end)


class Stream:
    _devices: Devices
    null: "Stream"
    ptds: "Stream"
    _event: type[Event]

    def __init__(
        self, null: bool = False, non_blocking: bool = False, ptds: bool = False, priority: int | None = None
    ) -> None:
        self.device_id = -1 if null or ptds else self._devices.current.index
        self.is_non_blocking, self.priority = non_blocking, priority or 0

    @property
    def _index(self) -> int:
        return self._devices.current.index if self.device_id < 0 else self.device_id

    @classmethod
    def _current(cls, device_id: int = -1) -> "Stream":
        return _chosen.by_device.get(cls._devices.current.index if device_id < 0 else device_id, cls.null)

    def use(self) -> Self:
        _chosen.by_device[self._index] = self
        return self

    def __enter__(self) -> Self:
        _chosen.before.append((self._index, self._current(self._index)))
        return self.use()

    def __exit__(self, *details: object) -> None:
        index, stream = _chosen.before.pop()
        _chosen.by_device[index] = stream

    def synchronize(self) -> None:
        self._devices.synchronize(self._index)

    @property
    def done(self) -> bool:
        self.synchronize()
        return True

    def record(self, event: Event | None = None) -> Event:
        event = event or self._event()
        event.record(self)
        return event

    def wait_event(self, event: Event) -> None:
        """Do nothing: work is in order on one device, and a copy between two waits for its source."""

    def launch_host_func(self, callback: Callable[[Any], object], arg: Any) -> None:
        self.synchronize()
        callback(arg)

    def add_callback(self, callback: Callable[[Any, int, Any], object], arg: Any) -> None:
        self.synchronize()
        callback(self, 0, arg)

    def is_capturing(self) -> bool:
        return False

    def __getattr__(self, name: str) -> NoReturn:
        raise lacking(f"cupy.cuda.Stream.{name}")

    def __repr__(self) -> str:
        return f"<Stream (device {self.device_id})>"


def stream_classes(devices: Devices) -> tuple[type[Stream], type[Event]]:
    event: type[Event] = type("Event", (Event,), {"_devices": devices})
    stream: type[Stream] = type("Stream", (Stream,), {"_devices": devices, "_event": event})
    stream.null, stream.ptds = stream(null=True), stream(ptds=True)
    return stream, event
