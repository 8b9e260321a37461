"""Books where a lease's time goes, for the overhead report.

Everything is booked under the lease's lock, so waits that overlap count once. Durations from the lender are only
ever subtracted from durations measured here: the two clocks are never compared.
"""

import contextlib
import os
import statistics
import sys
from collections import Counter, deque
from collections.abc import Callable, Sequence
from pathlib import Path
from time import perf_counter
from types import FrameType

import msgspec

from ...api.report import LocalOperator, Parts, Report, WaitSite, cores_of_all
from ...protocol.lease import Reply
from ...protocol.limits import INLINE_BYTES

_PACKAGE = str(Path(__file__).parents[1])
_POOL = str(Path(__file__).parents[2] / "pool") + os.sep
_LIBRARIES = (_PACKAGE, os.path.dirname(os.__file__) + os.sep, "<frozen")  # noqa: PTH120
_MAX_SITES = 1000
_SITES_SHOWN = 10


# Not a class attribute: setting one of those empties the interpreter's caches for the class, at every call.
inside_any = [0.0]


def inside_any_s() -> float:
    """Return the seconds during which any thread of this process was inside any lease."""
    return inside_any[0]


class Meter:
    def __init__(self, started: float) -> None:
        self.device_label = ""
        self.ops = 0
        self.moves = 0  # those of the calls that only bring data or convert it
        self.waits = 0
        self.bytes_up = 0
        self.bytes_down = 0
        self.bytes_cached = 0
        self.bytes_behind = 0  # sent while the device had work to do
        self._work_at_reply = 0
        self.inside_s = 0.0  # in NearGPU, blocked or not
        self.blocked = Parts()
        self.entered: float | None = None  # when the call that is under way began
        self.left = self._started = started  # when the last one ended
        self._ended: float | None = None
        self.inside_any_at_entry = 0.0
        self.round_trips: deque[float] = deque(maxlen=15)
        self._bytes_at_reply = 0
        self._device_at_reply_s = 0.0
        self.device_busy_s = 0.0
        self._stalled_s = 0.0
        self._outage_s, self._outage_ended = 0.0, 0.0  # that no booking has taken off its own time yet
        self._outage_at_entry_s = 0.0
        self.sites: dict[tuple[str, int], list[float]] = {}
        self.cores: dict[str, bool] = {}  # whether each side's is in use, once PyTorch is
        self.unbooked_calls: Callable[[], int] = int  # that compiled code has sent since the lease was last entered
        self.local: dict[str, tuple[int, float]] = {}  # calls and seconds, by operator

    def enter(self) -> None:
        self.inside_any_at_entry = inside_any[0]
        self.entered = perf_counter()

    def leave(self) -> None:
        if (entered := self.entered) is not None:
            self.left = left = perf_counter()
            elapsed = left - entered
            self.inside_s += elapsed
            self.entered = None
            # What other leases booked meanwhile overlaps this call.
            if self.inside_any_at_entry + elapsed > inside_any[0]:
                inside_any[0] = self.inside_any_at_entry + elapsed

    def opened(self, device_label: str, round_trip_s: float) -> None:
        self.device_label = device_label
        self.round_trips.append(round_trip_s)
        self.leave()
        self.blocked.startup = self.inside_s

    def stop(self) -> None:
        self._ended = self._ended or perf_counter()

    @property
    def round_trip_s(self) -> float:
        return statistics.median(self.round_trips)

    def note_upload(self, size: int) -> None:
        if self.ops - self.moves > self._work_at_reply:
            self.bytes_behind += size

    def book_outage(self, seconds: float) -> None:
        """Book as much of an outage that has just ended as the present call has waited through."""
        if (entered := self.entered) is not None:
            now = perf_counter()
            seconds = min(seconds, now - entered)
            if self._outage_ended <= entered:
                self._outage_at_entry_s = self.blocked.outage
            self.blocked.outage += seconds
            self._outage_s = seconds + self._outage_s * (self._outage_ended > entered)
            self._outage_ended = now

    @property
    def settled_outage_s(self) -> float:
        """Without that of the call that is under way, whose time is not counted yet."""
        entered = self.entered
        return self.blocked.outage if entered is None or self._outage_ended <= entered else self._outage_at_entry_s

    def _take_outage(self, seconds: float) -> float:
        """Return how much of the latest `seconds` is booked as an outage."""
        outage_s, self._outage_s = self._outage_s, 0.0
        return max(0.0, min(outage_s, seconds - (perf_counter() - self._outage_ended)))

    def book_sending(self, seconds: float, stalled_s: float) -> None:
        """Book time spent pushing bytes out. `stalled_s` of it passed because the worker was not taking them."""
        if self._outage_s:
            seconds -= self._take_outage(seconds)
        stalled_s = min(max(stalled_s, 0.0), seconds)
        self.blocked.transfer += seconds - stalled_s
        # The next reply tells how much of this was the device's doing.
        self.blocked.lender += stalled_s
        self._stalled_s += stalled_s

    def book_wait(self, seconds: float, held_s: float, download_s: float, reply: Reply) -> None:
        """Book a wait: `seconds` until its reply, `held_s` of them on the lender, then `download_s` for chunks."""
        blocked = self.blocked
        held_s = min(held_s, seconds)
        if self._outage_s:
            outage_s = self._take_outage(seconds + download_s)
            in_download_s = min(outage_s, download_s)
            in_wait_s = min(outage_s - in_download_s, seconds - held_s)
            blocked.outage -= outage_s - in_download_s - in_wait_s  # the lender was still working, so it cost nothing
            seconds, download_s = seconds - in_wait_s, download_s - in_download_s
        device_s = min(reply.device_s, held_s)
        unseen_s = max(0.0, min(self._stalled_s, reply.device_total_s - self._device_at_reply_s - device_s))
        blocked.device += device_s + unseen_s
        blocked.lender += held_s - device_s - unseen_s
        self._stalled_s, self._device_at_reply_s = 0.0, reply.device_total_s
        self.device_busy_s = max(self.device_busy_s, reply.busy_total_s)

        link_s = network_s = seconds - held_s
        if self.bytes_up - self._bytes_at_reply + len(reply.data or b"") > INLINE_BYTES // 4:
            # The request may have queued behind array bytes. Only a usual round trip is the network's part.
            network_s = min(link_s, self.round_trip_s)
        else:
            self.round_trips.append(link_s)
        self._bytes_at_reply = self.bytes_up
        blocked.network += network_s
        blocked.transfer += link_s - network_s + download_s
        self.waits += 1
        self._work_at_reply = self.ops - self.moves
        self._book_site(seconds + download_s)

    def _book_site(self, seconds: float) -> None:
        frame: FrameType | None = sys._getframe(3)  # noqa: SLF001
        key = _PACKAGE, 0
        while frame is not None and not (file := frame.f_code.co_filename).startswith(_POOL):
            own = not (file.startswith(_LIBRARIES) or "-packages" in file)
            if own or (key[0] == _PACKAGE and not file.startswith(_PACKAGE)):  # a library's line, if there is no other
                key = file, frame.f_lineno
            frame = None if own else frame.f_back
        if site := self.sites.get(key):
            site[0] += 1
            site[1] += seconds
        elif len(self.sites) < _MAX_SITES and not key[0].startswith(_PACKAGE):
            self.sites[key] = [1, seconds]

    def report(self) -> Report:
        """Safe to call from any thread. A call that is under way is left out, since its parts are not known yet."""
        return combine([self], (self._ended or self.entered or perf_counter()) - self._started)


def combine(meters: Sequence[Meter], wall_s: float, inside_s: float | None = None) -> Report:
    """Report on several leases. `inside_s` is the time inside any of them, where threads made them overlap."""
    seconds = Counter[str]()
    sites: dict[str, WaitSite] = {}
    local: dict[str, LocalOperator] = {}
    for meter in meters:
        for name, (calls, local_s) in meter.local.copy().items():
            operator = local.setdefault(name, LocalOperator(name, 0, 0.0))
            operator.calls += calls
            operator.seconds += local_s
        blocked = msgspec.structs.asdict(meter.blocked) | {"outage": meter.settled_outage_s}
        seconds.update(blocked | {"dispatch": max(0.0, meter.inside_s - sum(blocked.values()))})
        for (file, line), (waits, waited_s) in meter.sites.copy().items():
            site = sites.setdefault(f"{file}:{line}", WaitSite(f"{_shortened(file)}:{line}", 0, 0.0))
            site.waits += int(waits)
            site.seconds += waited_s
    trips = [statistics.median(copy) for meter in meters if (copy := meter.round_trips.copy())]
    booked_s = float(sum(seconds.values()))
    inside_s = min(booked_s, wall_s, booked_s if inside_s is None else inside_s)
    parts = Parts(**{part: value * inside_s / booked_s for part, value in seconds.items() if value > 0})
    parts.script = wall_s - inside_s
    return Report(
        devices=list(dict.fromkeys(meter.device_label for meter in meters)),
        wall_s=wall_s,
        seconds=parts,
        overhead=max(0.0, inside_s - parts.device) / wall_s if wall_s > 0 else 0.0,
        device_busy_s=sum(meter.device_busy_s for meter in meters),
        ops=sum(meter.ops + meter.unbooked_calls() for meter in meters),
        waits=sum(meter.waits for meter in meters),
        bytes_up=sum(meter.bytes_up for meter in meters),
        bytes_down=sum(meter.bytes_down for meter in meters),
        bytes_cached=sum(meter.bytes_cached for meter in meters),
        bytes_behind=sum(meter.bytes_behind for meter in meters),
        round_trip_s=statistics.fmean(trips) if trips else None,
        wait_sites=sorted(sites.values(), key=lambda site: -site.seconds)[:_SITES_SHOWN],
        local_operators=sorted(local.values(), key=lambda each: -each.seconds)[:_SITES_SHOWN],
        cores=cores_of_all(meter.cores for meter in meters),
    )


def _shortened(file: str) -> str:
    with contextlib.suppress(ValueError, OSError):
        file = str(Path(file).relative_to(Path.cwd()))
    return file.encode(errors="replace").decode()  # a path need not be valid Unicode, and JSON must
