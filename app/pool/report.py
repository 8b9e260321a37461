"""What each of a pool's devices has done."""

import msgspec

from ..api.report import PlainData, Report
from ..client.lease.meter import combine
from ..sizes import format_size
from ..store.targets import alias
from ..text import counted
from .membership import Member

POOL_REPORT_VERSION = 1


class DeviceReport(msgspec.Struct, kw_only=True):
    alias: str  # as in "cuda:0"
    peer: str
    device: str | None  # its name, if it has ever joined
    present: bool
    tasks: int  # that it finished, repeats included
    share: float  # of those of all devices
    busy_s: float  # in tasks, finished or not
    lost: int  # how often it left without being asked to
    report: Report  # of its leases

    @classmethod
    def of(cls, member: Member, all_tasks: int) -> "DeviceReport":
        memberships = [*member.memberships]
        tasks = sum(membership.done for membership in memberships)
        meters = [membership.lease.meter for membership in memberships]
        return cls(
            alias=alias(member.index),
            peer=member.target[0].name,
            device=memberships[-1].gpu.device.name if memberships else None,
            present=member.present is not None,
            tasks=tasks,
            share=tasks / max(all_tasks, tasks, 1),
            busy_s=sum(membership.busy_s for membership in memberships),
            lost=member.lost,
            report=combine(meters, sum(meter.report().wall_s for meter in meters)),
        )

    def __str__(self) -> str:
        if self.device is None:
            return f"{self.alias:<8}{self.peer} has not joined"
        moved = f"{format_size(self.report.bytes_up)} up, {format_size(self.report.bytes_down)} down"
        lost = f", lost {counted(self.lost, 'time')}" if self.lost else ""
        return (
            f"{self.alias:<8}{counted(self.tasks, 'task'):>12} {self.share:5.0%} {self.busy_s:9.2f} s  "
            f"{self.device} on {self.peer}: {moved}{lost}"
        )


class PoolReport(PlainData, kw_only=True):
    version: int = POOL_REPORT_VERSION
    wall_s: float
    tasks: int  # given to the pool
    ended: int  # of those: done, failed or cancelled
    failed: int
    repeated: int  # on a second lender, and compared
    unrepeated: int  # chosen for that, with no second lender at hand
    devices: list[DeviceReport]

    def __str__(self) -> str:
        counts = {
            "failed": self.failed,
            "repeated": self.repeated,
            "not repeated, for want of a lender": self.unrepeated,
        }
        notes = "".join(f", {count:,} {what}" for what, count in counts.items() if count)
        head = f"NearGPU pool: {self.ended:,} of {counted(self.tasks, 'task')} ended in {self.wall_s:.2f} s{notes}"
        return "\n  ".join([head, *map(str, self.devices)])
