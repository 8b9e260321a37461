"""A borrowed device's load and memory, as this machine's node last heard them. It opens no lease."""

import functools
import os
import time

from ...api.actions import GetPeers, GetSnapshot
from ...api.records import Peer
from ...control.client import Control
from ...environments.variables import ACTIVE
from ...errors import Error
from ...link.choosing import resolve
from ...protocol.devices import Device, find_device
from ...store.choices import Choices
from ...store.files import home
from ...store.targets import Target, attached_devices

_KEPT_S = 0.5  # monitors ask for one field at a time
_ANSWER_S = 2.0


def active_targets() -> list[Target]:
    """Return what `cuda:0`, `cuda:1`, … stand for."""
    named = os.environ.get(ACTIVE, "").strip().splitlines()
    return [resolve(home(), target) for target in named] or attached_devices(home())


def device_figures(target: Target, peers: list[Peer] | None = None) -> Device:
    """Return a device with its latest figures. They are None if its lender or this machine's node does not answer."""
    lender, wanted = target
    for peer in _recent_peers(time.monotonic() // _KEPT_S) if peers is None else peers:
        if peer.id == lender.id and peer.paired and peer.online and (device := find_device(peer.devices, wanted)):
            return device
    for each in Choices.load(home()).attachments:
        if (each.fingerprint, each.uuid) == (lender.fingerprint, wanted):
            return Device(id=each.device, name=each.name, kind=each.device.partition(":")[0], uuid=each.uuid)
    return Device(id=wanted or "", name="Unknown device", kind="")


def fresh_peers() -> list[Peer]:
    """Wait for a new round of probes."""
    try:
        return Control()(GetPeers())
    except Error:
        return []


@functools.lru_cache(maxsize=1)
def _recent_peers(moment: float) -> list[Peer]:
    try:
        return Control()(GetSnapshot(), _ANSWER_S).peers
    except Error:
        return []
