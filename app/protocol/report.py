"""The overhead report: one record for the panel, `gpu.report()`, the summary and `--report`."""

from typing import Any

import msgspec

from .sizes import format_size

REPORT_VERSION = 1


class Parts(msgspec.Struct):
    """The borrower's wall clock, in parts that add up to it."""

    startup: float = 0.0
    script: float = 0.0
    dispatch: float = 0.0
    transfer: float = 0.0
    network: float = 0.0
    lender: float = 0.0
    device: float = 0.0

    def __getitem__(self, part: str) -> float:
        return dict(self.items())[part]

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
}


class WaitSite(msgspec.Struct):
    site: str  # file:line
    waits: int
    seconds: float


class Report(msgspec.Struct, kw_only=True):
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
    bytes_cached: int = 0
    wait_sites: list[WaitSite]

    def __getitem__(self, key: str) -> Any:
        return self.to_dict()[key]

    def to_dict(self) -> dict[str, Any]:
        record: dict[str, Any] = msgspec.to_builtins(self)
        return record

    def to_json(self) -> str:
        return msgspec.json.format(msgspec.json.encode(self)).decode()

    def __str__(self) -> str:
        lines = [
            f"NearGPU: {self.wall_s:.2f} s with {', '.join(self.devices) or 'no device'}; "
            f"overhead at most {self.overhead:.0%}"
        ]
        lines += [
            f"  {part:<9}{seconds:9.3f} s {seconds / (self.wall_s or 1):5.0%}  {MEANINGS[part]}"
            for part, seconds in self.seconds.items()
        ]
        lines.append(
            f"  {self.ops:,} calls, {self.waits:,} waits, {format_size(self.bytes_up)} up, "
            f"{format_size(self.bytes_down)} down; the device was busy for {self.device_busy_s:.3f} s"
        )
        lines += [f"  waited {site.seconds:.3f} s at {site.site} ({site.waits:,}x)" for site in self.wait_sites[:3]]
        return "\n".join(lines)
