"""Examines one other machine, and tells apart the ways in which borrowing from it can fail."""

import asyncio
import contextlib
import socket
import sys
import time
from collections.abc import Iterator

from ...api.records import Finding
from ...discovery.interfaces import interfaces, is_loopback
from ...discovery.mdns import Announcement
from ...discovery.neighbourhood import Neighbour, Neighbourhood
from ...discovery.route import Route
from ...protocol.addresses import Address, address_or_none, ambiguous, matching, parse_address
from ...protocol.devices import ARRAYS, TORCH, WEBGPU
from ...protocol.limits import CONNECT_S
from ...store.pairings import Lender, identity_changed
from ...system import LOCAL_NETWORK_ADVICE, answers_arp
from ...system.firewall import firewall_command
from ...text import folded, plain_text, quoted
from ..borrowing.peers import crowded

_ANNOUNCEMENT_S = 2.0
_DISCARD_PORT = 9  # hardly ever open, so a machine that is awake refuses it at once


async def examine_peer(neighbourhood: Neighbourhood, text: str) -> list[Finding]:
    await neighbourhood.settle()
    addresses = _addresses(neighbourhood, text)
    if not addresses:
        return [_no_such_host(plain_text(text))]
    try:
        routes = await neighbourhood.visit(addresses, CONNECT_S + 1.0)
        route = next((route for route in routes if route.online), routes[0])
        if not route.online:
            return [await _unreachable(neighbourhood, route)]
        if neighbourhood.is_own(route):
            return [_own_address(route.address)]
        neighbour = next(each for each in neighbourhood.neighbours() if each.fingerprint == route.fingerprint)
        found = list(_reachable(neighbour, route, _displaced(neighbourhood, route)))
        if not await _announced(neighbourhood, neighbour.id):
            found.insert(1, _not_announced(neighbour, route, route.address in neighbourhood.remembered))
        return found
    finally:
        neighbourhood.leave(addresses)


def _addresses(neighbourhood: Neighbourhood, text: str) -> list[Address]:
    named = [each for each in matching(neighbourhood.neighbours(), text) if each.routes]
    address = address_or_none(text)
    if address and any(route.address == address for each in named for route in each.routes):
        return [address]
    online = [each for each in named if each.route]
    if len(online) > 1:
        raise ambiguous(text, (f"{each.name} ({each.id})" for each in online))
    if named:
        return [route.address for route in (online or named)[0].routes]
    heard = [each for each in neighbourhood.mdns.heard.values() if folded(each.name) == folded(text)]
    if heard:
        return list(heard[-1].addresses)
    is_name = address is None and ":" not in text and any(letter.isalpha() for letter in text)
    return [] if is_name else [parse_address(text)]


def _no_such_host(name: str) -> Finding:
    text = f"No machine called {name} is known. One is listed only while it shares. Give the address in its window."
    return Finding("no-such-host", "problem", text)


def _own_address(address: Address) -> Finding:
    return Finding("own-address", "problem", f"{address} is this machine. Name the other one.")


def _displaced(neighbourhood: Neighbourhood, route: Route) -> Lender | None:
    """Return the absent lender whose name the machine on this route goes by, or failing that whose address it has."""
    neighbours = neighbourhood.neighbours()
    if any(each.lender and each.fingerprint == route.fingerprint for each in neighbours):
        return None
    absent = [each.lender for each in neighbours if each.lender and not each.route]
    namesakes = [lender for lender in absent if folded(lender.name) == folded(route.name)]
    return next(iter(namesakes or [lender for lender in absent if route.address in lender.addresses]), None)


def _reachable(neighbour: Neighbour, route: Route, displaced: Lender | None) -> Iterator[Finding]:
    name, (median_ms, _) = neighbour.name, route.latency_ms() or (0.0, 0.0)
    yield Finding("reachable", "ok", f"{name} answers at {route.address}, in {median_ms:.2f} ms.")
    if displaced is not None:
        yield Finding("identity-changed", "problem", str(identity_changed(displaced, route.address)))
    elif neighbour.paired:
        yield Finding("paired", "ok", f"This machine is paired with {name}.")
    else:
        what = f"{name} has unpaired this machine" if neighbour.lender else f"This machine is not paired with {name}"
        command = f"neargpu pair {quoted(str(route.address), neighbour.id)}"
        yield Finding("not-paired", "problem", f"{what}. Click Attach on its card, or run:", command)
    there = "Its owner should open Troubleshoot, or run `neargpu doctor`."
    for device in route.offer.devices:
        needed = (ARRAYS, TORCH) if device.kind in ("cuda", "cpu") else (WEBGPU if device.kind == WEBGPU else TORCH,)
        if missing := device.libraries(engine for engine in needed if engine not in device.engines):
            text = f"{device.name} on {name} lacks {' and '.join(missing)}, so such programs cannot use it. {there}"
            yield Finding("engine-missing", "problem", text)
        else:
            yield Finding("device", "ok", f"{device.name} runs {' and '.join(device.libraries(device.engines))}.")
    if not route.offer.devices:
        yield Finding("driver-missing", "problem", f"{name} is sharing a GPU that its driver no longer shows. {there}")
    elif not any(device.is_gpu for device in route.offer.devices):
        text = f"{name} shares only its CPU. If it has a GPU, a driver or an engine may be missing. {there}"
        yield Finding("only-cpu", "hint", text)


async def _announced(neighbourhood: Neighbourhood, peer_id: str) -> bool:
    neighbourhood.mdns.ask()
    deadline = time.monotonic() + _ANNOUNCEMENT_S
    while not (heard := [each for each in neighbourhood.mdns.heard.values() if each.id == peer_id]):
        if time.monotonic() > deadline:
            return False
        await neighbourhood.news(0.1)
    return any(await asyncio.gather(*(neighbourhood.mdns.still_announces(each.instance) for each in heard)))


def _not_announced(neighbour: Neighbour, route: Route, remembered: bool) -> Finding:
    text = f"{neighbour.name} is reachable but not announced, so this network or a firewall blocks multicast."
    if remembered or neighbour.lender:
        return Finding("not-announced", "hint", f"{text} That does no harm, since its address is remembered.")
    command = f"neargpu peers --add {quoted(str(route.address), 'ADDRESS')}"
    return Finding("not-announced", "problem", f"{text} Click Add a computer, or run:", command)


async def _unreachable(neighbourhood: Neighbourhood, route: Route) -> Finding:
    address = route.address
    if route.mismatch and route.fault == "not neargpu":
        return Finding("wrong-version", "problem", str(route.mismatch))
    if route.fault == "busy":
        return Finding("crowded", "problem", str(crowded(f"The machine at {address}")))
    if route.maybe_denied:
        text = f"There is no route to {address.host}. Check the address, and that the machine is awake."
        return Finding("maybe-permission", "problem", f"{text} {LOCAL_NETWORK_ADVICE}")
    hosts = await _resolve(address.host)
    if not hosts:
        return _no_such_host(address.host)
    announcement = await _announcement_from(neighbourhood, hosts)
    if announcement and (port := announcement.addresses[0].port) != address.port:
        text = f"{announcement.name} lends on port {port}, not {address.port}. Use {Address(address.host, port)}."
        return Finding("wrong-port", "problem", text)
    if route.fault == "not neargpu":
        return Finding("wrong-port", "problem", f"Something other than NearGPU answers at {address}. Check the port.")
    if announcement:
        text = f"{announcement.name} is sharing, but a firewall blocks its port {address.port}. Run this there:"
        return Finding("port-blocked", "problem", text, firewall_command(announcement.platform, address.port))
    if route.fault == "refused" and not is_loopback(hosts[0]) and hosts[0] in await asyncio.to_thread(interfaces):
        return _own_address(address)
    if route.fault == "refused":
        text = f"The machine at {address} is awake, but is not sharing. Ask its owner to click Share."
        return Finding("not-sharing", "problem", text)
    awake = await _is_awake(hosts[0])
    if awake or await asyncio.to_thread(answers_arp, hosts[0]):  # which this system remembers for a while
        state = "is awake, but" if awake else "was on the network a moment ago. Either it has just gone to sleep, or"
        text = (
            f"The machine at {address.host} {state} a firewall blocks its port {address.port}. If it is sharing, run "
            "this there (on another system than this one, its own Troubleshoot has the command):"
        )
        return Finding("port-blocked", "problem", text, firewall_command(sys.platform, address.port))
    text = f"Nothing answers at {address.host}. Check the address, and that the machine is awake and on this network."
    return Finding("no-answer", "problem", text)


async def _resolve(host: str) -> list[str]:
    try:
        found = await asyncio.get_running_loop().getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        return []
    return sorted({str(entry[4][0]) for entry in found}, key=lambda each: ":" in each)


async def _announcement_from(neighbourhood: Neighbourhood, hosts: list[str]) -> Announcement | None:
    """Return an announcement from these hosts that is repeated when asked for, since a crashed lender's lingers."""
    mdns = neighbourhood.mdns
    heard = [each for each in mdns.heard.values() if any(address.host in hosts for address in each.addresses)]
    alive = await asyncio.gather(*(mdns.still_announces(each.instance) for each in heard))
    return next((each for each, up in zip(heard, alive, strict=True) if up), None)


async def _is_awake(host: str) -> bool:
    with contextlib.suppress(OSError):
        async with asyncio.timeout(CONNECT_S):
            with contextlib.suppress(ConnectionRefusedError):
                (await asyncio.open_connection(host, _DISCARD_PORT))[1].close()
        return True
    return False
