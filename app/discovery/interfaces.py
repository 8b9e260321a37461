"""This machine's addresses, listed without sending anything."""

import contextlib
import ipaddress
import os
import re
import socket
import sys
import time
from dataclasses import dataclass, field

import ifaddr
import psutil

from ..errors import SetupError
from ..protocol.limits import MAX_ADDRESSES
from ..text import folded, typed

_VIRTUAL = ("docker", "br-", "veth", "virbr", "vmnet", "vboxnet", "tun", "tap", "utun", "wg", "tailscale", "zt")
_VIRTUAL_ON_MACOS = ("awdl", "llw", "anpi")  # for AirDrop and Apple's own chips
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
    """Map each usable address to its interface. A LAN's come before those of VPNs and containers, IPv4 first.

    A link-local IPv6 address is listed only for an interface that has no other, such as a cable with no router.
    """
    states = psutil.net_if_stats()
    found = [
        (ipaddress.ip_address(entry.address), name)
        for name, entries in psutil.net_if_addrs().items()
        for entry in entries
        if entry.family in (socket.AF_INET, socket.AF_INET6) and (name not in states or states[name].isup)
    ]
    found.sort(key=lambda item: (item[0].is_loopback, is_virtual(item[1]), item[0].version))
    usual = {str(ip): name for ip, name in found if ip.version == 4 or not ip.is_link_local}
    bare = {name for _, name in found if name not in usual.values() and not is_virtual(name)}
    local = {_with_link(str(ip), name): name for ip, name in found if name in bare}
    return usual | {host: name for host, name in local.items() if _is_ready(host)}


def _is_ready(host: str) -> bool:
    """A new address is listed a second or two before it can be used."""
    with contextlib.suppress(OSError), socket.socket(socket.AF_INET6, socket.SOCK_DGRAM) as trial:
        trial.bind((host.partition("%")[0], 0, 0, link_number(host)))
        return True
    return False


def _with_link(host: str, interface: str) -> str:
    """Windows names a link by its number, and psutil leaves that out."""
    if sys.platform == "win32":
        links = (each.index for each in ifaddr.get_adapters() if host in [ip.ip[0] for ip in each.ips])
        return f"{host}%{next(links, 0)}"
    return f"{host.partition('%')[0]}%{interface}"


def link_number(host: str) -> int:
    link = host.partition("%")[2]
    return int(link) if link.isdecimal() else socket.if_nametoindex(link)


def hardware_addresses(hosts: list[str]) -> list[str]:
    """Return the MAC addresses of the real interfaces that have these addresses."""
    names = {name for host, name in interfaces().items() if host in hosts and not is_virtual(name)}
    entries = [entry for name, each in psutil.net_if_addrs().items() if name in names for entry in each]
    found = [re.sub("[:-]", "", entry.address.lower()) for entry in entries if entry.family == psutil.AF_LINK]
    return [each for each in found if re.fullmatch("[0-9a-f]{12}", each) and int(each, 16)][:MAX_ADDRESSES]


def is_virtual(interface: str) -> bool:
    return interface.lower().startswith(_VIRTUAL + _VIRTUAL_ON_MACOS + _VIRTUAL_ON_WINDOWS)


@dataclass
class Network:
    """Where this node listens, announces itself and looks for others."""

    chosen: list[str]  # interfaces, by name; empty for all
    problem: str | None = None  # as of the latest listing
    hardware: list[str] = field(default_factory=list)  # likewise
    _latest: tuple[float, list[str]] = (0.0, [])

    @property
    def everywhere(self) -> bool:
        return not (self.chosen or confinement())

    def addresses(self) -> list[str]:
        """Return every address that is allowed, since we cannot know which a neighbour can reach."""
        if confined := confinement():
            return self._noted([confined])
        chosen = {*map(folded, self.chosen)}  # the settings may have been typed
        hosts = [
            host for host, name in interfaces().items() if (folded(name) in chosen if chosen else not is_loopback(host))
        ]
        down = f"None of the chosen networks ({', '.join(self.chosen)}) is connected. Choose another in the settings."
        self.problem = down if self.chosen and not hosts else None
        return self._noted(hosts or ["127.0.0.1"])

    def _noted(self, hosts: list[str]) -> list[str]:
        if hosts != self._latest[1]:
            self.hardware = hardware_addresses(hosts)
        self._latest = time.monotonic(), hosts
        return hosts

    def recent_addresses(self) -> list[str]:
        """Return the latest listing if it is recent. mDNS keeps it fresh, and listing takes a millisecond."""
        at, hosts = self._latest
        return hosts if hosts and time.monotonic() - at < _RECENT_S else self.addresses()


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
