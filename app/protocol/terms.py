"""The terms on which an owner lends a device, and what the sandbox around its workers holds."""

import re
from typing import Annotated

import msgspec

from ..errors import BadInput
from ..sizes import format_size, parse_size
from ..text import folded, plain_text, typed
from .limits import DEFAULT_AWAY_S, DEFAULT_IDLE_S, DEFAULT_LEASES, MAX_LEASES
from .times import Span, format_duration, format_hours, parse_duration

Size = Annotated[int, msgspec.Meta(gt=0, le=2**60)]


class Terms(msgspec.Struct, kw_only=True):
    """The limits that an owner sets. Each is on all of a share's leases together."""

    memory_limit: Size | None = None
    host_memory_limit: Size | None = None  # of a GPU's workers. None is half of the machine's
    leases: Annotated[int, msgspec.Meta(ge=1, le=MAX_LEASES)] = DEFAULT_LEASES
    compute_percent: Annotated[int, msgspec.Meta(ge=1, le=100)] | None = None  # for each lease; only MPS can hold it
    pause_for_owner: bool = False
    server: str | None = None  # the address of a model server of the owner's that is lent too
    server_models: list[str] = []
    away_s: int = DEFAULT_AWAY_S  # for which a lease is kept when its borrower has vanished
    idle_s: int | None = DEFAULT_IDLE_S  # after which a lease makes way for someone who waits. None is never
    hours: list[Span] = []  # empty for all the time
    group: bool = True  # members of this machine's groups may borrow it

    def __str__(self) -> str:
        parts = {
            f"up to {format_size(self.memory_limit or 0)}": self.memory_limit,
            f"{format_size(self.host_memory_limit or 0)} of main memory": self.host_memory_limit,
            f"{self.leases} program{'s' if self.leases > 1 else ''} at a time": True,
            f"{self.compute_percent}% of the cores each": self.compute_percent,
            "paused while you use it": self.pause_for_owner,
            f"a vanished borrower's work kept for {format_duration(self.away_s)}": self.away_s != DEFAULT_AWAY_S,
            f"idle for up to {format_duration(self.idle_s or 0)}": self.idle_s not in (DEFAULT_IDLE_S, None),
            "idle programs stay": self.idle_s is None,
            f"only {format_hours(self.hours)}": self.hours,
            "not for groups": not self.group,
            f"and {', '.join(self.server_models)} from your own server": self.server,
        }
        return ", ".join(words for words, applies in parts.items() if applies)


def _lifts(text: str) -> bool:
    return folded(text) in ("", "none", "no limit", "default")


def parse_limit(text: str, total: int | None) -> int | None:
    return None if _lifts(text) else parse_size(text, total)


def _whole(text: str, most: int, what: str) -> int:
    digits = folded(text).removesuffix("%" if most == 100 else "").strip()
    if not (digits.isdecimal() and len(digits) < 9 and 1 <= int(digits) <= most):
        raise BadInput(f"{plain_text(text)!r} is not {what}. Give a whole number from 1 to {most}.")
    return int(digits)


def parse_leases(text: str) -> int:
    return DEFAULT_LEASES if folded(text) in ("", "default") else _whole(text, MAX_LEASES, "a number of programs")


def parse_compute(text: str) -> int | None:
    return None if _lifts(text) else _whole(text, 100, "a percentage of the GPU's cores")


def parse_away(text: str) -> int:
    named = {"": DEFAULT_AWAY_S, "default": DEFAULT_AWAY_S, "none": 0, "off": 0}
    return named[folded(text)] if folded(text) in named else parse_duration(text)


def parse_idle(text: str) -> int | None:
    named = {"": DEFAULT_IDLE_S, "default": DEFAULT_IDLE_S} | dict.fromkeys(("none", "off", "never", "no limit"))
    if (seconds := named[folded(text)] if folded(text) in named else parse_duration(text)) == 0:
        raise BadInput("No program could stay for no time at all. Give a time such as 15m, or never.")
    return seconds


def parse_server(text: str) -> str | None:
    """Return a server's address without its /v1."""
    if folded(text) in ("", "none", "off"):
        return None
    words = {"ollama": "127.0.0.1:11434"}.get(folded(text), typed(text))
    match = re.fullmatch(r"(https?://)?([\w.-]+|\[[0-9a-f:]+\])?(:\d{1,5})?((?:/[\w.-]+)*?)(?:/v1)?/?", words, re.I)
    if not (match and (match[2] or match[3])) or any(
        int(port) > 65535 for port in re.findall(r"(?:^|:)(\d+)(?:/|$)", words)
    ):
        raise BadInput(f"{plain_text(text)!r} is not a server's address. Write it like localhost:11434, or none.")
    host = f"127.0.0.1:{match[2]}" if (match[2] or "").isdecimal() else f"{match[2] or '127.0.0.1'}{match[3] or ''}"
    return f"{(match[1] or 'http://').lower()}{host}{match[4]}"


# What a sandbox can lack: Landlock, seccomp, or the part of each that MPS needs open.
FILES, CALLS, MPS = "files", "calls", "mps"
GAPS = (FILES, CALLS, MPS)
OWN_SERVER = "server"  # agreed to like a gap, each time that another server is named
OWN_SERVER_RISK = (
    "Your own server runs outside NearGPU's sandbox and memory limit. Borrowers can only run the models that you "
    "choose, but a hostile one who finds a fault in that server could do all that it can."
)

_KEPT_FROM = {FILES: "your files and keys", CALLS: "the network and other programs"}
_EXPOSES = {
    FILES: "read and change your files and keys",
    CALLS: "reach the network and your other programs",
    MPS: "reach local sockets and shared memory, and crash other programs that use MPS",
}


class Sandbox(msgspec.Struct):
    """What trying a device under the sandbox showed."""

    gaps: list[str] = []
    cause: str | None = None
    agreed: bool = True  # the owner has accepted every gap

    def __str__(self) -> str:
        held = ", ".join(words for layer, words in _KEPT_FROM.items() if layer not in self.gaps)
        holds = f"Borrowed work is kept from {held}." if held else "Borrowed work has no sandbox."
        if not self.gaps:
            return holds
        exposed = ", and ".join(_EXPOSES[gap] for gap in self.gaps)
        return f"{holds} {self.cause}, so a hostile borrower who finds a fault in an engine could {exposed}."
