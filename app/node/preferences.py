"""Shows the settings, and changes them on a running node. A change that cannot be made changes nothing."""

import asyncio
from pathlib import Path

import msgspec

from ..api.actions import ChangePreferences
from ..api.records import Preferences
from ..broker.sharing import Sharing
from ..discovery.interfaces import confinement, interfaces
from ..errors import BadInput
from ..protocol.limits import DEFAULT_PORT
from ..store.settings import Settings, parse_cache_size
from ..text import folded, plain_text, typed


def _available() -> dict[str, list[str]]:
    found: dict[str, list[str]] = {}
    for host, name in interfaces().items():
        found.setdefault(name, []).append(host)
    return found


def shown(settings: Settings) -> Preferences:
    return Preferences(
        name=settings.shown_name,
        port=settings.port,
        interfaces=settings.interfaces,
        worker_python=settings.worker_python,
        llama_server=settings.llama_server,
        available=_available(),
        confined_to=confinement(),
        cache_size=settings.cache_size,
    )


def _port(text: str) -> int:
    digits = typed(text) or str(DEFAULT_PORT)
    if not (digits.isdecimal() and len(digits) < 10 and int(digits) <= 65535):
        raise BadInput(f"{plain_text(text)!r} is not a port. Give a number from 1024 to 65535, such as {DEFAULT_PORT}.")
    return int(digits)


def _interfaces(names: list[str], stored: list[str]) -> list[str]:
    """One that is stored may be unplugged just now."""
    available = _available()
    known = {folded(name): name for name in [*stored, *available]}
    known |= {host: name for name, hosts in available.items() for host in hosts}
    for name in names:
        if folded(name) not in known:
            raise BadInput(f"There is no interface {plain_text(name)!r}. This machine has: {', '.join(available)}.")
    return list(dict.fromkeys(known[folded(name)] for name in names))


async def change(home: Path, settings: Settings, sharing: Sharing, asked: ChangePreferences) -> Preferences:
    changes: dict[str, object] = {}
    if asked.name is not None and plain_text(asked.name) != settings.shown_name:
        changes["name"] = plain_text(asked.name) or None
    if asked.port is not None:
        changes["port"] = _port(asked.port)
    if asked.interfaces is not None:
        changes["interfaces"] = await asyncio.to_thread(_interfaces, asked.interfaces, settings.interfaces)
    if asked.cache_size is not None:
        changes["cache_size"] = parse_cache_size(asked.cache_size)
    tried = None
    paths = {"worker_python": asked.worker_python, "llama_server": asked.llama_server}
    given = {name: path.strip() or None for name, path in paths.items() if path is not None}
    if new := {name: path for name, path in given.items() if path != getattr(settings, name)}:
        tried = await sharing.engine_manager.try_settings(msgspec.structs.replace(settings, **new))
        found = {"worker_python": tried[0].python, "llama_server": tried[0].llama and tried[0].llama.server}
        changes |= {name: path and found[name] for name, path in new.items()}

    def store() -> None:
        msgspec.structs.replace(Settings.load(home), **changes).save(home)
        for key, value in changes.items():
            setattr(settings, key, value)
        if tried is not None:
            sharing.engine_manager.use(*tried)

    await sharing.reconfigure(msgspec.structs.replace(settings, **changes), store)
    if asked.cache_size is not None:
        await sharing.caches.trim()
    return shown(settings)
