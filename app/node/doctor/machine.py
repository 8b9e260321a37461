"""Examines this machine: its network, why its list of neighbours might be empty, and what it lends."""

import asyncio
import dataclasses
import sys
from collections.abc import Iterator

from ...api.formatting import MISSING_GPU
from ...api.records import Finding, Status
from ...cores.builds import BORROWER, Core
from ...discovery.interfaces import Network, confinement, interfaces, is_loopback, is_virtual
from ...discovery.neighbourhood import Neighbourhood
from ...protocol.devices import WEBGPU, Device
from ...protocol.ops.webgpu import REQUIREMENT
from ...system import LOCAL_NETWORK_ADVICE, pip_command
from ...system.firewall import MDNS_PORT, own_firewall_command, unblocking_command
from ...system.wsl import behind_wsl_nat
from ..borrowing.peers import unreachable


async def examine_machine(
    neighbourhood: Neighbourhood, network: Network, status: Status, devices: list[Device], core: Core | None
) -> list[Finding]:
    await neighbourhood.settle()
    found = list(_network(network, await asyncio.to_thread(interfaces)))
    found += await asyncio.to_thread(lambda: list(_windows()))
    return [*found, *_neighbours(neighbourhood), *_devices(devices), *_cores(core), *_sharing(status)]


def _network(network: Network, names: dict[str, str]) -> Iterator[Finding]:
    hosts = [host for host in network.addresses() if not is_loopback(host)]
    if (confined := confinement()) and (not hosts or confined not in names):
        text = f"NEARGPU_INTERFACE confines NearGPU to {confined}, which no other machine can reach. Unset it."
        yield Finding("confined", "problem", text)
    elif not hosts and network.chosen:
        text = f"NearGPU is set to use only {', '.join(network.chosen)}, with no network there. Change the settings."
        yield Finding("confined", "problem", text)
    elif not hosts:
        yield Finding("no-network", "problem", "This machine is not on a network. Plug in a cable, or join the Wi-Fi.")
    else:
        listed = ", ".join(f"{host} ({names.get(host, 'gone')})" for host in hosts)
        yield Finding("network", "ok", f"This machine is at {listed}.")
        if all(is_virtual(names.get(host, "")) for host in hosts):
            text = "These are VPN or container networks, which seldom carry discovery. Add neighbours by address."
            yield Finding("virtual-network", "hint", text)


def _windows() -> Iterator[Finding]:
    if command := unblocking_command():
        text = (
            "Windows' firewall has a rule that blocks NearGPU's Python, as it makes when its question is declined. No "
            "other rule can override that. Run this in an administrator's terminal, and then `neargpu firewall`:"
        )
        yield Finding("program-blocked", "problem", text, command)
    if behind_wsl_nat():
        text = (
            "This is WSL on a network of its own, so neighbours cannot find or reach it, and it can borrow only by "
            "address. Install NearGPU on Windows itself, or on Windows 11 put networkingMode=mirrored under [wsl2] in "
            "your .wslconfig, and run this in Windows:"
        )
        yield Finding("wsl-nat", "problem", text, "wsl --shutdown")


def _neighbours(neighbourhood: Neighbourhood) -> Iterator[Finding]:
    if fault := neighbourhood.mdns.fault:
        yield Finding("no-discovery", "problem", f"Discovery cannot start ({fault}). Add neighbours by address.")
    neighbours = neighbourhood.neighbours()
    for neighbour in neighbours:
        if not neighbour.route:
            yield Finding("neighbour", "hint", str(unreachable(neighbour)))
    if online := [neighbour.name for neighbour in neighbours if neighbour.route]:
        more = f" and {len(online) - 5} more" if len(online) > 5 else ""
        yield Finding("neighbours", "ok", f"Sharing nearby: {', '.join(online[:5])}{more}.")
        return
    causes = {
        "maybe-not-sharing": "Nobody nearby is sharing, as far as this machine can see. The likeliest cause: "
        "a machine is listed only while it shares, so open NearGPU on the other one and click Share.",
        "maybe-other-network": "The two may be on different networks. Compare the addresses at the top of their "
        "windows: on one LAN they usually differ only in the last number.",
        "maybe-multicast": "Guest Wi-Fi, VLANs and VPNs block discovery. Check the other machine by its address.",
    }
    if sys.platform == "darwin":
        causes["maybe-permission"] = LOCAL_NETWORK_ADVICE
    yield from (Finding(code, "hint", text) for code, text in causes.items())
    text = "This machine's firewall may drop announcements. To let them in, run this here:"
    yield Finding("maybe-firewall", "hint", text, own_firewall_command(MDNS_PORT, "udp"))


def _devices(devices: list[Device]) -> Iterator[Finding]:
    for device in devices:
        if device.problem and device.kind == "cpu" and device.engines:
            yield Finding("driver-missing", "problem", f"{device.problem}.")
        elif device.problem:
            advice = " Click Install on its card, or run:" if device.installable else ""
            command = f"neargpu install {device.id}" if device.installable else None
            yield Finding("engine-missing", "problem", f"{device.name}: {device.problem}.{advice}", command)
        elif device.kind != "cpu":
            yield Finding("device", "ok", f"{device.name} can run {' and '.join(device.libraries(device.engines))}.")
            if WEBGPU in device.installable:
                text = f"{device.name} lacks the WebGPU engine. To add it, click Install on its card, or run:"
                yield Finding("webgpu-missing", "hint", text, f"neargpu install {device.id}")
        elif not any(each.is_gpu for each in devices):
            yield Finding("device", "ok", "No GPU was found here, so only the CPU can be lent. Borrowing needs none.")
            if sys.platform != "linux":  # where Vulkan would have shown it
                text = "A GPU that only Metal or DirectX 12 drives shows once the WebGPU engine is installed:"
                yield Finding("webgpu-missing", "hint", text, pip_command(REQUIREMENT))


def _cores(worker: Core | None) -> Iterator[Finding]:
    """Only a program knows which PyTorch it has. This goes by the workers', which is usually the same."""
    if worker is None:
        return
    for core, use in ((dataclasses.replace(worker, name=BORROWER), "Borrowing"), (worker, "Lending")):
        subject = f"{use} with PyTorch {core.torch}"
        if core.built():
            yield Finding("core", "ok", f"{subject} uses the compiled core.")
        elif why := core.obstacle():
            yield Finding("no-core", "hint", f"{subject} costs more a call, without the compiled core: {why}.")
        else:
            yield Finding("core", "ok", f"{subject} gets its compiled core within a minute of its first use.")


def _sharing(status: Status) -> Iterator[Finding]:
    if status.identity_problem and status.identity_problem != status.problem:
        yield Finding("copied-home", "problem", status.identity_problem)
    if status.missing:
        yield Finding("driver-missing", "problem", MISSING_GPU)
    if status.problem:
        yield Finding("not-listening", "problem", status.problem)
    elif status.port is None:
        yield Finding("sharing", "ok", "This machine shares nothing, so others do not see it.")
    elif not (status.shared or status.missing):
        yield Finding(
            "sharing", "ok", f"This machine shares nothing. As a group's admin it listens on port {status.port}."
        )
    elif status.shared:
        for device in status.shared:
            if device.sandbox and not device.sandbox.agreed:
                text = (
                    f"{device.name} is not on offer. {device.sandbox} To agree to that, click its card's link, or run:"
                )
                yield Finding("sandbox-gap", "problem", text, f"neargpu share {device.id}")
        names = ", ".join(device.name for device in status.shared)
        yield Finding("sharing", "ok", f"Sharing {names} on TCP port {status.port}.")
        text = "If neighbours cannot reach this machine, its firewall may be in the way. Run this here:"
        yield Finding("maybe-port-blocked", "hint", text, own_firewall_command(status.port, "tcp"))
