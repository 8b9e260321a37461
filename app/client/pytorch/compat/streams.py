"""Streams and events. The lender runs a device's calls in the order given, which honours any use of streams."""

import itertools
import threading
from typing import Any, Self, cast

import torch

from ....errors import BadInput, Unsupported, blended
from ....protocol.ops.tensors import Service
from ...lease.lease import Held
from .. import internals, patches
from ..dispatch.devices import Devices
from ..dispatch.refusals import PLAIN_PATH
from ..dispatch.remote_device import RemoteDevice
from ..dispatch.stand_in import stand_in

NO_RAW_STREAM = (
    "This code asks for a raw CUDA stream to launch kernels of its own, which cannot run on a borrowed GPU. "
    + PLAIN_PATH
)

_next_id = itertools.count(1).__next__


class _Chosen(threading.local):
    def __init__(self) -> None:
        self.by_device: dict[int, Stream] = {}
        self.entered: list[Any] = []


_chosen = _Chosen()


class Stream(torch.Stream):
    devices: Devices
    priority = 0

    def __new__(cls, device: Any = None, priority: int = 0, stream_id: int | None = None, **given: Any) -> Self:
        index = cls.devices.checked(given.get("device_index", internals.device_index(device)))
        number = _next_id() if stream_id is None else stream_id
        stream: Self = super().__new__(
            cls, stream_id=number, device_index=index, device_type=int(internals.DEVICE_TYPE)
        )
        stream.priority = priority
        return stream

    @classmethod
    def priority_range(cls) -> tuple[int, int]:
        return 0, 0

    @property
    def cuda_stream(self) -> int:
        raise blended(Unsupported, "AttributeError", NO_RAW_STREAM)

    def wait_event(self, event: Any) -> None:
        """Work is in order on one device, and a copy between two waits for its source."""

    def wait_stream(self, stream: Any) -> None:
        """As for an event."""

    def record_event(self, event: Any = None) -> Any:
        event = event or Event()
        event.record(self)
        return event

    def synchronize(self) -> None:
        self.devices.remote(self.device_index).synchronize()

    def query(self) -> bool:
        self.synchronize()
        return True

    def is_capturing(self) -> bool:
        return False

    def __enter__(self) -> Self:
        _chosen.entered.append(torch.cuda.stream(cast(Any, self)))
        _chosen.entered[-1].__enter__()
        return self

    def __exit__(self, *details: object) -> None:
        _chosen.entered.pop().__exit__(*details)


class Event(torch.Event):
    """It is recorded on the lender, so it times the device and not the link."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        event: Self = super().__new__(cls, "cpu")
        return event

    def __init__(
        self, enable_timing: bool = False, blocking: bool = False, interprocess: bool = False, **_: Any
    ) -> None:
        self._timing = enable_timing
        self.remote: RemoteDevice | None = None
        self.held: Held | None = None

    @property
    def device(self) -> torch.device | None:  # type: ignore[override]
        return self.remote.device if self.remote else None

    def record(self, stream: Any = None) -> None:
        self.remote = Stream.devices.remote(stream and stream.device_index)
        self.held = self.remote.services.hold(Service.EVENT_RECORD) if self._timing else None

    def wait(self, stream: Any = None) -> None:
        """As for Stream.wait_event."""

    def synchronize(self) -> None:
        if self.remote is not None:
            self.remote.synchronize()

    def query(self) -> bool:
        self.synchronize()
        return True

    def elapsed_time(self, end: "Event") -> float:  # type: ignore[override]
        if self.remote is None or self.remote is not end.remote or self.held is None or end.held is None:
            message = "Both events must be made with enable_timing=True and recorded on one device. Do that first."
            raise blended(BadInput, "RuntimeError", message)
        return self.remote.services.ask(Service.EVENT_MILLISECONDS, float, self.held, end.held)


def _default_stream(device: Any = None) -> Stream:
    return Stream(device, stream_id=0)


def _current_stream(device: Any = None) -> Stream:
    return _chosen.by_device.get(internals.device_index(device)) or _default_stream(device)


def _set_stream(stream: Any) -> None:
    if stream is not None:
        _chosen.by_device[stream.device_index] = Stream(stream.device_index, stream_id=stream.stream_id)
        Stream.devices.current.index = stream.device_index


def _no_raw_stream(index: int) -> int:
    raise Unsupported(NO_RAW_STREAM)


def install(devices: Devices) -> None:
    Stream.devices = devices
    patches.replace_all(
        {
            "cuda.Stream": Stream,
            "cuda.Event": Event,
            "cuda.current_stream _C._accelerator_getStream": _current_stream,
            "cuda.default_stream": _default_stream,
            "cuda.set_stream _C._accelerator_setStream": _set_stream,
            "_C._cuda_getCurrentRawStream": _no_raw_stream,
        }
    )
    stand_in("Event", lambda device=None, **options: Event(**options), "cuda")
