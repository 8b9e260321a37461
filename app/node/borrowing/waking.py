"""Wakes a paired lender, and waits until it answers."""

import asyncio
import time

from ...discovery.neighbourhood import Neighbour, Neighbourhood
from ...errors import Unreachable
from ...link.waking import not_woken, send_wake_up
from ...protocol.limits import CONNECT_S, WAKE_S
from ...store.pairings import Lender
from .peers import unreachable

_AGAIN_S = 1.0


async def wake(neighbourhood: Neighbourhood, lender: Lender) -> Neighbour:
    deadline = time.monotonic() + WAKE_S
    while True:
        asked_at = time.monotonic()
        sent = await asyncio.to_thread(send_wake_up, lender)
        await neighbourhood.settle(_AGAIN_S if sent else CONNECT_S + 0.5)
        found = next((each for each in neighbourhood.neighbours() if each.fingerprint == lender.fingerprint), None)
        if found is not None and found.route:
            return found
        if found is not None and any(route.fault == "refused" for route in found.routes) and not sent:
            raise unreachable(found)
        if not lender.hardware:
            advice = "That needs NearGPU there to be up to date, and to have been seen sharing since."
            raise Unreachable(f"{lender.name} does not answer, and has not said how it can be woken", advice)
        if found is None or not sent:
            raise Unreachable(f"{lender.name} was last seen on another network than this machine's", "Join that one.")
        if time.monotonic() > deadline:
            raise not_woken(lender.name) if found.asleep else unreachable(found)
        await asyncio.sleep(asked_at + _AGAIN_S - time.monotonic())
