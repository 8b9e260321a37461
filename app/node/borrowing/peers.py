"""Describes neighbours to the user, says why one cannot be used, and finds the one that the user means."""

import time

from ...api.records import Peer
from ...discovery.neighbourhood import Neighbour, Neighbourhood
from ...errors import Busy, Error, UnknownPeer, Unreachable
from ...protocol.addresses import Address, address_or_none, ambiguous, matching
from ...protocol.limits import CONNECT_S
from ...store.pairings import identity_changed
from ...system import LOCAL_NETWORK_ADVICE
from ...system.firewall import firewall_command
from ...text import folded, plain_text, quoted

_SEARCH_S = 2.5  # for a name that has only just been announced


def describe(neighbour: Neighbour, remembered: list[Address]) -> Peer:
    route = neighbour.route
    shown = route or next(iter(neighbour.routes), None)
    latency = route.latency_ms() if route else None
    return Peer(
        id=neighbour.id or None,
        name=neighbour.name,
        address=str(shown.address) if shown else None,
        online=route is not None,
        paired=neighbour.paired,
        rtt_ms=latency[0] if latency else None,
        rtt_p99_ms=latency[1] if latency else None,
        interface=route.interface if route else None,
        devices=route.offer.devices if route else [],
        problem=_twin_warning(neighbour) if route else str(unreachable(neighbour)),
        remembered=[str(address) for address in neighbour.addresses if address in remembered],
        asleep=neighbour.asleep,
        by_group=bool(neighbour.lender and neighbour.lender.by_group),
        unpaired=bool(neighbour.lender and route and not neighbour.paired),
        unshared=not route.offer.devices if route else _shares_nothing(neighbour),
    )


def _shares_nothing(neighbour: Neighbour) -> bool:
    return not neighbour.announcement and any(route.fault == "refused" for route in neighbour.routes)


def _twin_warning(neighbour: Neighbour) -> str | None:
    if (route := neighbour.route) is None or (twin := neighbour.twin) is None:
        return None
    return (
        f"Two machines answer as {neighbour.name}, so one's home is a copy. Work goes to {route.address}, and not to "
        f"{twin.address}. Ask the owner to run `neargpu identity --new` on the copy."
    )


def crowded(name: str) -> Busy:
    return Busy(f"{name} has too many connections, or too many from this address. Try again later.")


def unreachable(neighbour: Neighbour) -> Error:
    """Return why a neighbour that has no route cannot be used."""
    name, routes = neighbour.name, neighbour.routes
    for route in routes:
        if route.mismatch and route.fault == "not neargpu":
            return route.mismatch
    if any(route.fault == "busy" for route in routes):
        return crowded(name)
    if any(route.maybe_denied for route in routes):
        wake = f" If it is asleep, run `neargpu wake {quoted(name, neighbour.id)}`." * neighbour.asleep
        return Unreachable(f"There is no route to {name}.{wake} {LOCAL_NETWORK_ADVICE}")
    if announcement := neighbour.announcement:
        port = announcement.addresses[0].port
        return Unreachable(
            f"{name} is announced, but its port {port} does not answer, so a firewall is probably in the way. "
            f"On {name}, run: {firewall_command(announcement.platform, port)}"
        )
    for route in routes:
        if neighbour.lender and route.online and folded(route.name) == folded(name):
            return identity_changed(neighbour.lender, route.address)
    if neighbour.asleep:
        advice = f"Wake it with `neargpu wake {quoted(name, neighbour.id)}`, or check that it is on this network."
        return Unreachable(f"{name} does not answer, and is probably asleep. {advice}")
    faults = {route.fault for route in routes}
    if _shares_nothing(neighbour):
        return Unreachable(f"{name} is not sharing anything. Ask its owner to click Share, or run `neargpu share`.")
    if faults == {"no such host"}:
        return Unreachable(f"There is no machine called {routes[0].address.host}. Check the name, or use its address.")
    if faults == {"not neargpu"}:
        return Unreachable(f"Something other than NearGPU answers at {routes[0].address}. Check the port.")
    return Unreachable(f"{name} does not answer. Check that it is awake, on this network, and not behind a firewall.")


async def find(neighbourhood: Neighbourhood, text: str) -> tuple[Neighbour, Address | None]:
    """Return the online neighbour that a name, id or address means, and the address if it was new to us."""
    await neighbourhood.settle()
    address = address_or_none(text)
    plain_name = address is None or (address == Address(address.host) and not set(address.host) & set(".:"))
    deadline = time.monotonic() + (_SEARCH_S if plain_name and folded(text) != "localhost" else 0)
    while not (found := matching(neighbourhood.neighbours(), text)) and time.monotonic() < deadline:
        await neighbourhood.news(0.1)
    if found or address is None:
        return _only(text, found, neighbourhood), None
    (route,) = await neighbourhood.visit([address], CONNECT_S + 0.5)
    found = [neighbour for neighbour in neighbourhood.neighbours() if route in neighbour.routes]
    if found and found[0].route:
        return _only(text, found, neighbourhood), address
    neighbourhood.leave([address])
    if plain_name and route.fault in ("no such host", None):
        raise _unknown(text, neighbourhood)
    if neighbourhood.is_own(route):
        raise UnknownPeer(f"{address} is this machine. Name a neighbour.")
    raise unreachable(Neighbour(routes=[route]))


def _only(text: str, found: list[Neighbour], neighbourhood: Neighbourhood) -> Neighbour:
    if not found:
        raise _unknown(text, neighbourhood)
    online = [neighbour for neighbour in found if neighbour.route]
    if len(online) == 1 and online[0].lender is None and text != online[0].id:
        for other in neighbourhood.neighbours():
            if other.lender and not other.route and folded(other.name) == folded(online[0].name):
                raise identity_changed(other.lender, online[0].addresses[0])
    if len(found) > 1:
        raise ambiguous(text, (f"{each.name} ({each.id}) at {each.routes[0].address}" for each in found if each.routes))
    if not found[0].route:
        raise unreachable(found[0])
    return found[0]


def _unknown(text: str, neighbourhood: Neighbourhood) -> UnknownPeer:
    nearby = ", ".join(neighbour.name for neighbour in neighbourhood.neighbours() if neighbour.route) or "nobody"
    return UnknownPeer(
        f"No peer is called {plain_text(text)!r} (nearby: {nearby}). Check that it is sharing, or give its address: "
        "the top of its window shows it, as does `neargpu status` there."
    )
