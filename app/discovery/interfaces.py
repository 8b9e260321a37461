"""This machine's addresses, listed without sending anything."""

import ipaddress
import os
import socket
import time
from dataclasses import dataclass

import psutil

from ..errors import SetupError
from ..text import folded, typed

_VIRTUAL = ("docker", "br-", "veth", "virbr", "vmnet", "vboxnet", "tun", "tap", "utun", "wg", "tailscale", "zt")
_VIRTUAL_ON_WINDOWS = ("vmware", "virtualbox", "zerotier", "openvpn")  # and vEthernet, as above
_RECENT_S = 2.5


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
    found.sort(key=lambda item: (item[0].is_loopback, is_virtual(item[1]), item[0].version))
    # A link-local IPv6 address means nothing without the other machine's name for the link.
    return {str(ip): name for ip, name in found if ip.version == 4 or not ip.is_link_local}


def is_virtual(interface: str) -> bool:
    return interface.lower().startswith(_VIRTUAL + _VIRTUAL_ON_WINDOWS)


@dataclass
class Network:
    """Where this node listens, announces itself and looks for others."""

    chosen: list[str]  # interfaces, by name; empty for all
    problem: str | None = None  # as of the latest listing
    _latest: tuple[float, list[str]] = (0.0, [])

    @property
    def everywhere(self) -> bool:
        return not (self.chosen or confinement())

    def addresses(self) -> list[str]:
        """Return every address that is allowed, since we cannot know which a neighbour can reach."""
        if confined := confinement():
            return [confined]
        chosen = {*map(folded, self.chosen)}  # the settings may have been typed
        hosts = [
            host for host, name in interfaces().items() if (folded(name) in chosen if chosen else not is_loopback(host))
        ]
        down = f"None of the chosen networks ({', '.join(self.chosen)}) is connected. Choose another in the settings."
        self.problem = down if self.chosen and not hosts else None
        self._latest = time.monotonic(), hosts or ["127.0.0.1"]
        return self._latest[1]

    def recent_addresses(self) -> list[str]:
        """Return the latest listing if it is recent. mDNS keeps it fresh, and listing takes a millisecond."""
        at, hosts = self._latest
        return hosts if hosts and time.monotonic() - at < _RECENT_S else self.addresses()


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
