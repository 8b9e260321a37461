"""Sorts a snapshot into the neighbours' devices, each with all that is known about it."""

from dataclasses import dataclass

from ..api.records import Activity, Attached, Checked, Peer, Sample, Snapshot, Trial
from ..protocol.devices import Device
from ..text import folded, quoted


@dataclass(frozen=True)
class Nearby:
    """One card under Nearby: a neighbour's device, or a neighbour that offers none just now."""

    peer: Peer
    device_id: str
    device: Device | None
    attached: Attached | None
    samples: list[Sample]
    activity: Activity | None
    trial: Trial | None
    ambiguous: bool  # another neighbour has the same name
    partners: int  # how many other devices its program uses

    @property
    def key(self) -> str:
        """The card's identity, which is also the target that names it to the node."""
        return f"{self.peer.id or self.peer.address}/{self.device_id}"

    @property
    def title(self) -> str:
        return self.device.name if self.device else self.attached.name if self.attached else self.peer.name

    @property
    def label(self) -> str:
        return self.title if self.title == self.peer.name else f"{self.title} on {self.peer.name}"

    @property
    def usable(self) -> bool:
        return self.device is not None and self.peer.paired

    @property
    def held_up(self) -> str | None:
        """Why this machine's programs are waiting, or would."""
        if self.activity and self.activity.state == "reconnecting":
            return f"Reconnecting to {self.peer.name}. {self.activity.program} waits, and goes on when it is back."
        return f"Paused while the owner of {self.peer.name} uses it." if self.device and self.device.paused else None

    @property
    def checked(self) -> Checked | None:
        if self.device is not None:
            return self.peer.checked(self.device)
        absent = [each for each in self.peer.checks if self.device_id in (each.device, "")]
        return max(absent, key=lambda each: (each.failed or 0, bool(each.doubt)), default=None)

    @property
    def standing(self) -> tuple[object, ...]:
        """All that its card shows, apart from the figures."""
        peer = self.peer
        return self.label, peer.problem, peer.paired, self.attached, self.device is None, self.held_up, self.checked

    @property
    def typed_target(self) -> str:
        """The target for a command that someone will paste."""
        name = self.peer.name
        risky = self.ambiguous or "/" in name or folded(name).strip("0123456789.:") == ""  # it reads as an address
        return self.key if risky else quoted(f"{name}/{self.device_id}", self.key)


def _partners(snapshot: Snapshot, activity: Activity | None) -> int:
    if activity is None or activity.pid is None:
        return 0
    return sum(
        each is not activity and each.pid == activity.pid and bool(each.running) == bool(activity.running)
        for each in snapshot.activity
    )


def list_nearby(snapshot: Snapshot) -> list[Nearby]:
    found = []
    names = [folded(peer.name) for peer in snapshot.peers]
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
                partners=_partners(snapshot, activity.get(key)),
            )
            for key in [*(devices | attached)] or [*activity] or [""]
        ]
    return sorted(found, key=lambda each: (each.attached is None, not each.peer.online, not each.peer.paired))
