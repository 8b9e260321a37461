"""The overhead report: one record for the panel, `gpu.report()`, the summary and `--report`."""

from collections.abc import Iterable, Iterator
from typing import Any

import msgspec

from ..errors import BadInput
from ..sizes import format_size
from ..text import counted

REPORT_VERSION = 1

_OPENING_TRIPS = 4  # TCP, TLS, the request and the first heartbeat


class Parts(msgspec.Struct):
    """The borrower's wall clock, in parts that add up to it."""

    startup: float = 0.0
    script: float = 0.0
    dispatch: float = 0.0
    transfer: float = 0.0
    network: float = 0.0
    lender: float = 0.0
    device: float = 0.0
    outage: float = 0.0

    def __getitem__(self, part: str) -> float:
        return dict(self.items())[part]

    def __iter__(self) -> Iterator[str]:
        return iter(self.__struct_fields__)

    def keys(self) -> list[str]:
        return list(self)

    def items(self) -> list[tuple[str, float]]:
        return list(msgspec.structs.asdict(self).items())

    def values(self) -> list[float]:
        return list(msgspec.structs.astuple(self))


MEANINGS = {
    "startup": "opening the lease",
    "script": "the program's own code",
    "dispatch": "turning calls into messages",
    "transfer": "array bytes crossing the link",
    "network": "round trips",
    "lender": "the lender handling calls",
    "device": "the device computing",
    "outage": "the link being down",
}


class WaitSite(msgspec.Struct):
    site: str  # file:line
    waits: int
    seconds: float


class LocalOperator(msgspec.Struct):
    """An operator that the lender cannot run, and that ran on the borrower."""

    name: str
    calls: int
    seconds: float  # with its copies both ways, which are also in the report's parts


def cores_of_all(each: Iterable[dict[str, bool]]) -> dict[str, bool]:
    found: dict[str, bool] = {}
    for cores in each:
        found |= {side: used and found.get(side, True) for side, used in cores.items()}
    return found


class PlainData(msgspec.Struct):
    """A report that a program can also read by key, as a dict, or as JSON."""

    def __getitem__(self, key: str) -> Any:
        return self.to_dict()[key]

    def __iter__(self) -> Iterator[str]:
        # Without this, `in` and `for` would index by number.
        return iter(self.__struct_fields__)

    def to_dict(self) -> dict[str, Any]:
        record: dict[str, Any] = msgspec.to_builtins(self)
        return record

    def to_json(self) -> str:
        return msgspec.json.format(msgspec.json.encode(self)).decode()


class Report(PlainData, kw_only=True):
    version: int = REPORT_VERSION
    devices: list[str]  # each as "NAME on PEER"
    wall_s: float
    seconds: Parts
    overhead: float  # all but script and device, over wall_s: an upper bound, since dispatch overlaps device work
    device_busy_s: float
    ops: int
    waits: int
    bytes_up: int
    bytes_down: int
    bytes_cached: int = 0  # not sent, since the lender had them
    bytes_behind: int = 0  # of bytes_up: sent while the device had work to do
    round_trip_s: float | None = None  # a recent one
    wait_sites: list[WaitSite]
    local_operators: list[LocalOperator] = msgspec.field(default_factory=list)
    cores: dict[str, bool] = msgspec.field(default_factory=dict)  # whether the "borrower" and the "lender" used theirs

    def predict(self, round_trip_s: float, up_bytes_per_s: float, down_bytes_per_s: float | None = None) -> float:
        """Return the seconds that the same run would take over another link.

        The program, its calls and the device cost what they did. Each wait costs a round trip, and each byte its
        share of the link. An upload that goes while the device has work to do hides behind that work.
        """
        if not (round_trip_s >= 0 and up_bytes_per_s > 0 and (down_bytes_per_s or 0) >= 0):
            raise BadInput("That is no link. Give a round trip of 0 or more, and speeds above 0.")
        parts, up_s = self.seconds, self.bytes_up / up_bytes_per_s
        transfer_s = up_s + self.bytes_down / (down_bytes_per_s or up_bytes_per_s)
        behind = self.bytes_behind / ((self.bytes_up + self.bytes_down) or 1)
        hideable_s = min(parts.device + parts.lender + behind * parts.transfer, self.device_busy_s)
        hidden_before_s, hidden_s = (min(behind * seconds, hideable_s) for seconds in (parts.transfer, transfer_s))
        opening_s = len(self.devices) * _OPENING_TRIPS * (round_trip_s - (self.round_trip_s or 0.0))
        unchanged_s = self.wall_s - parts.network - parts.transfer + hidden_before_s
        return unchanged_s + max(opening_s, -parts.startup) + self.waits * round_trip_s + transfer_s - hidden_s

    def __str__(self) -> str:
        lines = [
            f"NearGPU: {self.wall_s:.2f} s with {', '.join(self.devices) or 'no device'}; "
            f"overhead at most {self.overhead:.0%}"
        ]
        lines += [
            f"  {part:<9}{seconds:9.3f} s {seconds / (self.wall_s or 1):5.0%}  {MEANINGS[part]}"
            for part, seconds in self.seconds.items()
            if seconds or part != "outage"
        ]
        cached = f" ({format_size(self.bytes_cached)} more from its cache)" if self.bytes_cached else ""
        lines.append(
            f"  {counted(self.ops, 'call')}, {counted(self.waits, 'wait')}, {format_size(self.bytes_up)} up{cached}, "
            f"{format_size(self.bytes_down)} down; the device was busy for {self.device_busy_s:.3f} s"
        )
        lines += [f"  waited {site.seconds:.3f} s at {site.site} ({site.waits:,}x)" for site in self.wait_sites[:3]]
        for each in self.local_operators[:3]:
            lines.append(f"  {each.name} ran on this machine for {each.seconds:.3f} s ({each.calls:,}x)")
        if slow := " or the ".join(side for side, used in self.cores.items() if not used):
            lines.append(f"  no compiled core on the {slow}, so calls cost more; `neargpu doctor` there says why")
        return "\n".join(lines)
