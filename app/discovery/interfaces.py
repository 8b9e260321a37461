"""This machine's addresses, listed without sending anything."""

import ipaddress
import os
import socket

import psutil

from ..protocol.errors import SetupError
from ..protocol.text import typed

_VIRTUAL = ("docker", "br-", "veth", "virbr", "vmnet", "vboxnet", "tun", "tap", "utun", "wg", "tailscale", "zt")


def confinement() -> str | None:
    """Return the one address that NEARGPU_INTERFACE confines listening and mDNS to."""
    text = typed(os.environ.get("NEARGPU_INTERFACE", ""))
    try:
        return str(ipaddress.ip_address(text.strip("[]"))) if text else None
    except ValueError:
        raise SetupError(
            f"NEARGPU_INTERFACE is {text!r}, which is not an IP address. Set it to one of this machine's "
            f"({', '.join(interfaces())}), or unset it."
        ) from None


def interfaces() -> dict[str, str]:
    """Map each usable address to its interface. A LAN's come before those of VPNs and containers, IPv4 first."""
    states = psutil.net_if_stats()
    found = [
        (ipaddress.ip_address(entry.address), name)
        for name, entries in psutil.net_if_addrs().items()
        for entry in entries
        if entry.family in (socket.AF_INET, socket.AF_INET6) and (name not in states or states[name].isup)
    ]
    found.sort(key=lambda item: (item[0].is_loopback, item[1].lower().startswith(_VIRTUAL), item[0].version))
    # A link-local IPv6 address means nothing without the other machine's name for the link.
    return {str(ip): name for ip, name in found if ip.version == 4 or not ip.is_link_local}


def own_addresses() -> list[str]:
    """Return the addresses to offer to neighbours: all of them, since we cannot know which they can reach."""
    if confined := confinement():
        return [confined]
    return [host for host in interfaces() if not is_loopback(host)] or ["127.0.0.1"]


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
