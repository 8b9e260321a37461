"""Reads the ways in which people name a peer: addresses, names, ids and targets."""

import hashlib
import ipaddress
import re
from collections.abc import Iterable
from typing import Annotated, Protocol, TypeVar

import msgspec

from ..errors import BadInput, UnknownPeer
from ..text import folded, typed
from .limits import DEFAULT_PORT

_HOST_NAME = re.compile(r"(?!-)[\w-]{1,63}(\.(?!-)[\w-]{1,63})*")
_SCHEME = re.compile(r"^[a-zA-Z]+://")
_SHORTEST_ID = 6


class Address(msgspec.Struct, frozen=True, array_like=True):
    host: Annotated[str, msgspec.Meta(pattern=r"^[\w.:%-]+\Z", max_length=253)]  # peers send them, and people see them
    port: Annotated[int, msgspec.Meta(ge=1, le=65535)] = DEFAULT_PORT

    def __str__(self) -> str:
        if self.port == DEFAULT_PORT:
            return self.host
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def is_link_local(host: str) -> bool:
    """Whether it is an IPv6 address that means something only with the name of an interface."""
    return host.lower().startswith("fe80:")


def on_link(address: Address, interface: str) -> Address:
    """Give a link-local address this machine's name for its link. An empty one takes the name off."""
    if not is_link_local(address.host):
        return address
    return Address(address.host.partition("%")[0] + f"%{interface}" * bool(interface), address.port)


def parse_address(text: str) -> Address:
    """Accept a host name, IPv4 or IPv6, with or without a port, brackets or a pasted URL's trimmings."""
    rest = _SCHEME.sub("", typed(text)).rstrip("/")
    if bracketed := re.fullmatch(r"\[(.+)\](?::(.*))?", rest):
        host, port = bracketed.groups()
    elif rest.count(":") == 1:
        host, port = (part.strip() for part in rest.split(":"))
    else:
        host, port = rest, None
    if port is not None and not (re.fullmatch(r"[0-9]{1,5}", port) and 0 < int(port) < 65536):
        raise BadInput(f"{port!r} in {text!r} is not a port. Give a number from 1 to 65535, or leave it out.")
    canonical = _canonical_host(host.rstrip("."))
    if canonical is None:
        raise BadInput(f"{text!r} is not an address. Write it like den-pc.local, 192.168.1.40 or [fd00::4]:24816.")
    return Address(canonical, int(port) if port else DEFAULT_PORT)


def address_or_none(text: str) -> Address | None:
    try:
        return parse_address(text)
    except BadInput:
        return None


def _canonical_host(host: str) -> str | None:
    try:
        if re.fullmatch(r"[0-9.]+", host):
            # Routers show 192.168.001.040, which a resolver would read as octal.
            return str(ipaddress.IPv4Address(".".join(str(int(part)) for part in host.split("."))))
        if ":" in host:
            return str(ipaddress.IPv6Address(host))
        return host.lower().encode("idna").decode() if len(host) < 254 and _HOST_NAME.fullmatch(host) else None
    except ValueError:
        return None


def fingerprint_of(certificate: bytes) -> str:
    """Return a lender's identity: the SHA-256 of its certificate in DER form."""
    return hashlib.sha256(certificate).hexdigest()


def peer_id(fingerprint: str) -> str:
    """Return the short form that people see. Trust always rests on the whole fingerprint."""
    return fingerprint[:16]


def unreserved(name: str, fingerprint: str) -> str:
    """Keep a lender that the user has not named in a command from taking over a target such as `local`."""
    reserved = re.fullmatch(r"(local|any|cuda)([:/].*)?", folded(name))
    return f"{peer_id(fingerprint)[:_SHORTEST_ID]}-{name}" if reserved else name


def split_target(text: str) -> tuple[str, str | None]:
    """Split PEER or PEER/DEVICE."""
    peer, slash, device = _SCHEME.sub("", typed(text)).rstrip("/").rpartition("/")
    return (peer.strip(), device.strip()) if slash else (device, None)


class Named(Protocol):
    @property
    def id(self) -> str: ...
    @property
    def name(self) -> str: ...
    @property
    def addresses(self) -> list[Address]: ...


N = TypeVar("N", bound=Named)


def matching(peers: Iterable[N], text: str) -> list[N]:
    """Return the peers that a name, id or address fits. No name can shadow a whole id or an IP address."""
    word, address, peers = folded(text), address_or_none(text), list(peers)
    if address is not None and (":" in address.host or address.host.replace(".", "").isdigit()):
        return [peer for peer in peers if address in peer.addresses]
    return [peer for peer in peers if peer.id == word] or [
        peer
        for peer in peers
        if folded(peer.name) == word
        or address in peer.addresses
        or (len(word) >= _SHORTEST_ID and peer.id.startswith(word))
    ]


def ambiguous(text: str, choices: Iterable[str]) -> UnknownPeer:
    return UnknownPeer(f"{text!r} fits more than one peer: {'; '.join(choices)}. Name the one you mean by its id.")
