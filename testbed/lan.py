"""A LAN on one computer: a namespace for each host, joined by bridges in a namespace of their own."""

import itertools
from pathlib import Path

from .machine import Machine
from .namespaces import Namespace

SUBNET = "10.77.0"


class Host(Machine):
    def __init__(self, name: str, home: Path, address: str) -> None:
        self.namespace = Namespace()
        self.address = address
        super().__init__(name, home, self.namespace.inside)

    def shape(self, rate: str, interface: str = "eth0", burst: str = "256kb") -> None:
        """Limit what this host sends, to a rate such as 100mbit."""
        self.namespace.run(f"tc qdisc replace dev {interface} root tbf rate {rate} burst {burst} latency 20ms")

    def drop(self, match: str) -> None:
        """Drop arriving packets, as a firewall does."""
        self.namespace.run(
            "nft add table inet wall",
            "nft add chain inet wall in { type filter hook input priority 0 ; }",
            f"nft add rule inet wall in {match} drop",
        )

    def drop_nothing(self) -> None:
        self.namespace.run("nft flush ruleset")


class Lan:
    def __init__(self, folder: Path) -> None:
        self.hosts: list[Host] = []
        self._folder = folder
        self._switch = Namespace()
        self._bridges: set[str] = set()
        self._ports = itertools.count()

    def host(self, name: str, plugged: bool = True) -> Host:
        host = Host(name, self._folder / f"host{len(self.hosts)}", f"{SUBNET}.{len(self.hosts) + 1}")
        self.hosts.append(host)
        if plugged:
            self.plug(host, "eth0", host.address)
        return host

    def plug(self, host: Host, interface: str, address: str | None, bridge: str = "lan") -> None:
        if bridge not in self._bridges:
            self._bridges.add(bridge)
            self._switch.run(f"ip link add name {bridge} up type bridge mcast_snooping 0")
        port = f"port{next(self._ports)}"
        self._switch.run(
            f"ip link add name {port} up master {bridge} type veth peer name {interface} netns {host.namespace.path}"
        )
        if address is not None:  # or it has only its link-local one
            host.namespace.run(f"ip address add {address}/24 dev {interface}")
        host.namespace.run(f"ip link set {interface} up")

    def close(self) -> None:
        for host in self.hosts:
            host.close()
            host.namespace.close()
        self._switch.close()
