"""Sorts a snapshot into the neighbours' devices, each with all that is known about it."""

import os.path
import re
from dataclasses import dataclass
from typing import NamedTuple

from ..api import formatting
from ..api.records import Activity, Attached, Checked, Peer, Sample, Snapshot, Trial
from ..protocol.devices import Device
from ..text import folded, quoted

_ENDS = 6  # characters at each end of a name that show however much it is shortened
_LONG = 16


class State(NamedTuple):
    word: str
    tone: str = ""
    meaning: str | None = None  # for one that keeps this machine from using it


@dataclass(frozen=True)
class Nearby:
    """One line under Nearby: a neighbour's device, or a neighbour that offers none just now."""

    peer: Peer
    device_id: str
    device: Device | None
    attached: Attached | None
    samples: list[Sample]
    activity: Activity | None
    trial: Trial | None
    ambiguous: bool  # another neighbour has the same name
    common: int  # characters at the start of its machine's name that others have too, if those would crowd out the rest
    partners: int  # how many other devices its program uses

    @property
    def key(self) -> str:
        """The line's identity, which is also the target that names it to the node."""
        return f"{self.peer.id or self.peer.address}/{self.device_id}"

    @property
    def title(self) -> str:
        """The device's name, with its number if its machine has two of a kind. Empty if there is no device."""
        name = self.device.name if self.device else self.attached.name if self.attached else ""
        return formatting.numbered(name, self.device_id, self.peer.devices)

    @property
    def owner(self) -> str:
        return f"{self.peer.name} ({self.peer.id[:4]})" if self.ambiguous and self.peer.id else self.peer.name

    @property
    def short_owner(self) -> str:
        return "…" * bool(self.common) + self.owner[self.common :]

    @property
    def label(self) -> str:
        return f"{self.title} on {self.owner}" if self.title else self.owner

    @property
    def free(self) -> bool:
        return self.device is not None and self.device.has_room is not False and not self.device.paused

    @property
    def state(self) -> State:
        """The one answer to whether it can be used now."""
        peer, device, work = self.peer, self.device, self.activity
        if work and work.state == "reconnecting":
            left = f"for {formatting.duration(work.left_s)} more" if work.left_s is not None else "a little longer"
            waits = f"{work.program} waits {left}, and loses its work there if the link is not back by then."
            return State("Reconnecting", "amber", f"The link to {peer.name} is down. {waits}")
        if peer.unpaired:
            return State("Unpaired", "amber", f"The owner of {peer.name} has unpaired this computer. Ask them why.")
        if peer.asleep:
            return State("Asleep", "", f"{peer.name} is asleep, or off. Click Wake.")
        if peer.unshared or (device is None and peer.online):
            return State("Not shared", "", f"{peer.name} is not sharing this now. Ask its owner to click Share.")
        if device is None:
            return State("No answer", "amber", peer.problem)
        if device.paused:
            return State("Paused", "amber", f"Paused while the owner of {peer.name} uses it.")
        if device.room and device.room.closed:
            return State("Closed", "amber", f"Nobody new is let in, because {device.room.closed}.")
        if not self.free:
            return State("Full", "amber", "It has all the programs, or the memory, that its owner allows.")
        return State("Free", "green")

    @property
    def users(self) -> str:
        if not (room := self.device and self.device.room):
            return ""
        names = dict.fromkeys(each.peer for each in room.users)
        return ", ".join([*names, *[f"{room.waiting} waiting"] * bool(room.waiting)]) or "nobody"

    @property
    def usable(self) -> bool:
        return self.device is not None and self.peer.paired

    @property
    def checked(self) -> Checked | None:
        if self.device is not None:
            return self.peer.checked(self.device)
        absent = [each for each in self.peer.checks if self.device_id in (each.device, "")]
        return max(absent, key=lambda each: (each.failed or 0, bool(each.doubt)), default=None)

    @property
    def standing(self) -> tuple[object, ...]:
        """All that its line shows, apart from the figures."""
        return self.label, self.state, self.peer.paired, self.attached, self.checked

    @property
    def readable_target(self) -> str:
        name = self.peer.name
        risky = self.ambiguous or "/" in name or folded(name).strip("0123456789.:") == ""  # it reads as an address
        return self.key if risky else f"{name}/{self.device_id}"

    @property
    def typed_target(self) -> str:
        """The target for a command that someone will paste."""
        return quoted(self.readable_target, self.key)


def _partners(snapshot: Snapshot, activity: Activity | None) -> int:
    if activity is None or activity.pid is None or activity.whole_run:
        return 0
    return sum(
        each is not activity and each.pid == activity.pid and bool(each.running) == bool(activity.running)
        for each in snapshot.activity
    )


def _common_start(name: str, names: set[str]) -> int:
    """Return where the word begins in which a long name first differs from one that starts and ends as it does."""
    if len(name) <= _LONG:
        return 0
    alike = [each for each in names - {name} if each.startswith(name[:_ENDS]) and each.endswith(name[-_ENDS:])]
    same = max((os.path.commonprefix([name, each]) for each in alike), key=len, default="")  # noqa: RUF071 (no paths)
    return len(re.sub(r"[^\W_]{0,3}$", "", same))


def _in_counting_order(name: str) -> str:
    return re.sub(r"\d+", lambda digits: digits[0].zfill(8), folded(name))


def list_nearby(snapshot: Snapshot) -> list[Nearby]:
    found = []
    names = [folded(peer.name) for peer in snapshot.peers]
    shown = {peer.name for peer in snapshot.peers}
    for peer, name in zip(snapshot.peers, names, strict=True):
        devices = {device.id: device for device in peer.devices}
        attached = {each.device: each for each in snapshot.status.attached if each.peer_id == peer.id}
        activity = {each.device: each for each in snapshot.activity if each.peer_id == peer.id}
        trials = {each.device: each for each in reversed(snapshot.trials) if each.peer_id == peer.id}
        found += [
            Nearby(
                peer=peer,
                device_id=key,
                device=devices.get(key),
                attached=attached.get(key),
                samples=snapshot.samples.get(f"{peer.id}/{key}", []),
                activity=activity.get(key),
                trial=trials.get(key),
                ambiguous=names.count(name) > 1,
                common=_common_start(peer.name, shown),
                partners=_partners(snapshot, activity.get(key)),
            )
            for key in [*(devices | attached)] or [*activity] or [""]
        ]
    return sorted(found, key=lambda each: (not each.peer.paired, _in_counting_order(each.peer.name), each.key))
