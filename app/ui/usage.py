"""Remembers how this machine's devices have been used lately, by their owner and by each borrower."""

from collections import defaultdict, deque
from collections.abc import Callable
from typing import NamedTuple

from ..api.records import Lease, Snapshot
from ..protocol.devices import Device

SPAN_S = 120
MINE, UNTOLD, OTHERS = "mine", "not known whose", "other borrowers"

_NAMED = 4  # borrowers with a colour of their own
_RATE_S = 2.0
_STARTING_S = 6.0  # in which a new lease has not been measured, so the lines are drawn through


class Reading(NamedTuple):
    time: float
    device: Device
    leases: list[Lease]


def memory_of(lease: Lease) -> int | None:
    """What the driver or the system has measured, where it can, and else what the program's arrays hold."""
    return lease.memory_used if lease.memory_taken is None else lease.memory_taken


class Usage:
    def __init__(self) -> None:
        self._readings: dict[str, deque[Reading]] = defaultdict(deque)  # by the device's id

    def note(self, snapshot: Snapshot) -> None:
        for device in snapshot.gpus:
            readings = self._readings[device.id]
            leases = [lease for lease in snapshot.status.leases if lease.device == device.id]
            if not any(each.load is None and not each.bytes_moved and each.age_s < _STARTING_S for each in leases):
                readings.append(Reading(snapshot.time, device, leases))
            while readings and not 0 <= snapshot.time - readings[0].time <= SPAN_S:
                readings.popleft()

    def bytes_per_s(self, lease: Lease) -> float | None:
        seen = [
            (at, one.bytes_moved) for at, _, some in self._readings[lease.device] for one in some if one.id == lease.id
        ]
        earlier = [each for each in seen if each[0] <= seen[-1][0] - _RATE_S][-1:] or seen[:-1]
        return (seen[-1][1] - earlier[0][1]) / (seen[-1][0] - earlier[0][0]) if earlier else None

    def ages_s(self, device: Device) -> list[float]:
        readings = self._readings[device.id]
        return [readings[-1].time - each.time for each in readings]

    def load(self, device: Device) -> dict[str, list[float | None]]:
        return self._split(device, lambda each: each.utilization, lambda lease: lease.load, 1)

    def memory_gb(self, device: Device) -> dict[str, list[float | None]]:
        return self._split(device, lambda each: each.memory_used, memory_of, 2**30)

    def _split(
        self,
        device: Device,
        whole_of: Callable[[Device], float | None],
        part_of: Callable[[Lease], float | None],
        unit: int,
    ) -> dict[str, list[float | None]]:
        """Split each reading by person. The rest is the owner's only if every borrower's part is known."""
        readings = self._readings[device.id]
        names = [*dict.fromkeys(_name(lease) for each in readings for lease in each.leases)][:_NAMED]
        splits: list[dict[str, float] | None] = []
        for _, seen, leases in readings:
            if (whole := whole_of(seen)) is None:
                splits.append(None)
                continue
            split = defaultdict[str, float](float)
            for lease in leases:
                split[name if (name := _name(lease)) in names else OTHERS] += part_of(lease) or 0
            lent = sum(split.values())  # which is measured a moment apart from the whole, and so can be more
            split.update({name: part * whole / lent for name, part in split.items()} if lent > whole else {})
            split[MINE if all(part_of(lease) is not None for lease in leases) else UNTOLD] = max(0.0, whole - lent)
            splits.append(split)
        shown = [MINE, *names, *(name for name in (OTHERS, UNTOLD) if any(each and each.get(name) for each in splits))]
        return {name: [None if each is None else each.get(name, 0) / unit for each in splits] for name in shown}


def _name(lease: Lease) -> str:
    return f"{lease.peer} ({lease.peer_id[:4]})" if lease.peer in (MINE, UNTOLD, OTHERS) else lease.peer
