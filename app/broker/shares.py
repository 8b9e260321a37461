"""What the owner has decided: which devices are lent, on which terms, and with which gaps in the sandbox."""

import contextlib
from pathlib import Path

import msgspec
import psutil

from ..api.actions import Share
from ..errors import BadInput
from ..protocol.devices import Device
from ..protocol.terms import (
    Sandbox,
    Terms,
    parse_away,
    parse_compute,
    parse_idle,
    parse_leases,
    parse_limit,
)
from ..protocol.times import parse_hours
from ..sizes import format_size
from ..store.choices import Choices, StoredShare
from .budget import context_bytes


def _lives(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def asked_terms(asked: Share, device: Device) -> Terms:
    """Change the device's present terms as asked."""
    terms = msgspec.structs.replace(device.terms or Terms())
    if asked.memory is not None:
        terms.memory_limit = parse_limit(asked.memory, device.memory_total)
        if terms.memory_limit is not None and terms.memory_limit <= (context := context_bytes(device)):
            raise BadInput(f"A program's GPU context alone takes about {format_size(context)}. Lend more than that.")
    if asked.host_memory is not None:
        terms.host_memory_limit = parse_limit(asked.host_memory, psutil.virtual_memory().total)
        if terms.host_memory_limit is not None and not device.is_gpu:
            raise BadInput(
                f"{device.name if device.software else 'The CPU'} has only main memory. Set its limit with --memory."
            )
    if asked.leases is not None:
        terms.leases = parse_leases(asked.leases)
    if asked.compute is not None:
        terms.compute_percent = parse_compute(asked.compute)
        if terms.compute_percent is not None and not device.mps:
            raise BadInput("Only NVIDIA's MPS can limit a share of the cores. Start its daemon, or leave that out.")
    if asked.pause_for_owner is not None:
        terms.pause_for_owner = asked.pause_for_owner
    if asked.away is not None:
        terms.away_s = parse_away(asked.away)
    if asked.idle is not None:
        terms.idle_s = parse_idle(asked.idle)
    if asked.hours is not None:
        terms.hours = parse_hours(asked.hours)
    if asked.group is not None:
        terms.group = asked.group
    return terms


class Shares:
    """Devices go by UUID."""

    def __init__(self, home: Path) -> None:
        choices = Choices.load(home)
        self.terms = {share.uuid: share.terms for share in choices.shares}
        self.closing: dict[str, float] = {}  # when each is taken back at the latest. It does not return at a restart
        self._home = home
        self._agreed = choices.agreed_gaps
        self._ties: dict[str, psutil.Process] = {}

    def judged(self, uuid: str, sandbox: Sandbox, agreeing: list[str] | None = None) -> Sandbox:
        agreed = {*self._agreed.get(uuid, ()), *(agreeing or ())}
        return msgspec.structs.replace(sandbox, agreed=agreed >= set(sandbox.gaps))

    def add(self, uuid: str, terms: Terms, gaps: list[str], tie: psutil.Process | None) -> None:
        """Only the gaps that are there now stay agreed, so one that was mended is asked about if it comes back."""
        agreed = {key: value for key, value in (self._agreed | {uuid: gaps}).items() if value}
        self._store(self._lasting | {uuid: terms}, agreed)
        self.closing.pop(uuid, None)
        self.terms[uuid], self._agreed = terms, agreed
        if tie is not None:
            self._ties[uuid] = tie

    def remove(self, uuid: str | None) -> None:
        """None is all of them. It holds at once, and after a restart once `save` has worked."""
        for table in (self.terms, self._ties, self.closing):
            for key in [key for key in table if uuid in (None, key)]:
                del table[key]

    @property
    def _lasting(self) -> dict[str, Terms]:
        return {uuid: terms for uuid, terms in self.terms.items() if uuid not in self.closing}

    def save(self) -> None:
        self._store(self._lasting, self._agreed)

    def abandoned(self) -> list[str]:
        """List those whose window has died."""
        return [uuid for uuid, process in self._ties.items() if not _lives(process)]

    def _store(self, terms: dict[str, Terms], agreed: dict[str, list[str]]) -> None:
        with Choices.edit(self._home) as choices:
            choices.shares = [StoredShare(uuid, each) for uuid, each in terms.items()]
            choices.agreed_gaps = agreed
