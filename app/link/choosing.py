"""Asks every paired lender what it has, and ranks the devices for a program that will take any."""

import os
import queue
import threading
import time
from pathlib import Path
from typing import NamedTuple

from ..environments.variables import TURN
from ..errors import Error, NotPaired, NotShared, Unreachable
from ..protocol.addresses import matching
from ..protocol.devices import ARRAYS, TORCH, Device
from ..protocol.lease import OFFER_PATH
from ..protocol.limits import ARRIVAL_S, WAKE_S
from ..protocol.probes import decode_offer
from ..sizes import format_size
from ..store.checks import Checks
from ..store.pairings import Lender, Pairings
from ..store.targets import Target, resolve_target
from ..text import folded
from .dial import TICK_S, Refused, ask, dial
from .news import say
from .waking import send_wake_up

ANY = "any"
_STRAGGLERS_S = 1.0  # for the other lenders to answer, once a device is free


class Choice(NamedTuple):
    lender: Lender
    device: Device

    @property
    def target(self) -> Target:
        return self.lender, self.device.uuid

    def could_fit(self, memory: int) -> bool:
        room = self.device.room
        return room is None or room.most_memory is None or memory <= room.most_memory

    def is_free(self, memory: int) -> bool:
        room = self.device.room
        return bool(self.device.has_room and room and (room.memory is None or memory <= room.memory))


def means_any(home: Path, target: object) -> bool:
    """A lender that is called so keeps its name."""
    return isinstance(target, str) and folded(target) == ANY and not matching(Pairings.load(home).lenders, target)


def given_turn(home: Path) -> tuple[Target, bytes] | None:
    """Return the turn that `neargpu run` has taken for this program."""
    fingerprint, ticket, uuid = [*os.environ.get(TURN, "").split(" ", 2), "", ""][:3]
    lender = Pairings.load(home).lender(fingerprint) if fingerprint else None
    return ((lender, uuid), bytes.fromhex(ticket)) if lender else None


def resolve(home: Path, target: str | None) -> Target:
    """As `resolve_target`. For "any" it is the device that would be taken now, which a lease may yet trade in."""
    if not means_any(home, target):
        return resolve_target(home, target)
    given = given_turn(home)
    return given[0] if given else choices(home, None, 0)[0].target


def trusted_lenders(home: Path) -> list[Lender]:
    """List the paired lenders, less those that have failed a check."""
    checks, lenders = Checks.load(home).lenders, Pairings.load(home).lenders
    if not lenders:
        raise NotPaired("This machine has no lender to choose from", "Run `neargpu pair PEER`, or join a group.")
    if not (trusted := [one for one in lenders if not any(each.failure for each in checks.get(one.fingerprint, []))]):
        raise NotShared("Every paired lender has failed a check", "See `neargpu peers`, or name one with --on.")
    return trusted


def choices(home: Path, engine: str | None, memory: int) -> list[Choice]:
    """List the devices that could serve, the free ones first and the best of those. Lenders are woken if none could.

    With no `engine`, those that have PyTorch are listed if there are any.
    """
    deadline = None
    while True:
        found, faults = _survey(lenders := trusted_lenders(home), engine, memory)
        if found:
            return _ranked(home, found, memory)
        silent = [each for each in lenders if type(faults.get(each.id)) is Unreachable]
        if (woken := [each.name for each in silent if send_wake_up(each)]) and deadline is None:
            say(f"No lender that is awake can serve; waking {', '.join(woken)}, for up to {WAKE_S:.0f} s.")
            deadline = time.monotonic() + WAKE_S
        if deadline is None or time.monotonic() > deadline:
            what = f"a device with {format_size(memory)}" if memory else "a device for this program"
            others = [str(each) for each in faults.values() if not isinstance(each, Refused)]
            raise NotShared(f"No paired lender offers {what}", " ".join([*others[:3], "`neargpu peers` lists them."]))
        time.sleep(TICK_S)


def _survey(lenders: list[Lender], engine: str | None, memory: int) -> tuple[list[Choice], dict[str, Error]]:
    answers: queue.SimpleQueue[tuple[Lender, list[Device] | Error]] = queue.SimpleQueue()
    for lender in lenders:
        threading.Thread(target=lambda each: answers.put((each, _devices_of(each))), args=[lender], daemon=True).start()
    found, faults, heard, enough_at = list[Choice](), dict[str, Error](), 0, float("inf")
    while heard < len(lenders) and time.monotonic() < enough_at:
        try:
            lender, answer = answers.get(timeout=TICK_S)
        except queue.Empty:
            continue
        heard += 1
        if isinstance(answer, Error):
            faults[lender.id] = answer
            continue
        able = [each for each in answer if any(map(each.runs, [engine] if engine else [TORCH, ARRAYS]))]
        found += [choice for each in able if each.uuid and (choice := Choice(lender, each)).could_fit(memory)]
        if any(each.is_free(memory) for each in found):
            enough_at = min(enough_at, time.monotonic() + _STRAGGLERS_S)
    return [each for each in found if engine or each.device.runs(TORCH)] or found, faults


def _devices_of(lender: Lender) -> list[Device] | Error:
    try:
        with dial(lender)[0] as connection:
            offer = decode_offer(ask(connection, lender, OFFER_PATH, {}, ARRIVAL_S)[1])
    except Error as error:
        return error
    except OSError:
        return Refused(f"{lender.name} hung up. Try again.")
    return offer.devices if offer.paired else NotPaired(f"{lender.name} is no longer paired with this machine.")


def _ranked(home: Path, found: list[Choice], memory: int) -> list[Choice]:
    """Among devices of one kind, one that nobody is on comes first. Measured speeds count if all of them have one."""
    checks = Checks.load(home).lenders
    speeds: dict[object, float | None] = {
        (key, each.uuid): each.flops for key, checked in checks.items() for each in checked
    }
    measured = all(speeds.get((lender.fingerprint, device.uuid)) for lender, device in found)

    def rank(choice: Choice) -> tuple[object, ...]:
        (lender, device), room = choice, choice.device.room
        crowd = len(room.users) + room.waiting if room else 0
        speed = speeds[lender.fingerprint, device.uuid] if measured else 0
        return choice.is_free(memory), *device.rank[:2], -crowd, speed, device.rank[2], (room and room.memory) or 0

    return sorted(found, key=rank, reverse=True)
