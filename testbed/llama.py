"""Lenders that have llama.cpp, and the same server used directly, to compare with."""

import contextlib
import json
import urllib.request
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from neargpu.api import actions
from neargpu.api.models import AddedModel, Endpoint

from .environments import LLAMA
from .machine import Machine, until

M = TypeVar("M", bound=Machine)

SERVER = LLAMA / "bin" / "llama-server"
ONE_THREAD = {"OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"}  # several would spin on a busy machine

_described: dict[tuple[Path, int], AddedModel] = {}


def lending_models(machine: M, server: Path = SERVER, **settings: Any) -> M:
    """Start a node that has llama.cpp."""
    machine.home.mkdir(parents=True, exist_ok=True)
    (machine.home / "settings.json").write_text(json.dumps({"llama_server": str(server), **settings}))
    machine.variables |= ONE_THREAD
    machine.start("--port", "0")
    return machine


def add_model(machine: Machine, path: Path, name: str | None = None, **choices: Any) -> AddedModel:
    """Do what `neargpu models add` does, reading each file only once."""
    from neargpu.models import reading, sources

    if (key := (path, path.stat().st_mtime_ns)) not in _described:
        found = sources.find(str(path), lambda _: None)
        _described[key] = reading.describe(found, found.name, lambda _: None)
    machine.ask(
        actions.AddModel(
            model := msgspec.structs.replace(_described[key], name=name or _described[key].name, **choices)
        )
    )
    return model


def endpoint_of(machine: Machine) -> Endpoint:
    return machine.ask(actions.SetEndpoint())


@contextlib.contextmanager
def direct_server(machine: Machine, model: Path, *options: str, port: int = 8080) -> Iterator[str]:
    """Yield its address."""
    command = SERVER, "-m", model, "-t", "1", "-np", "1", "--offline", "--no-mmap", "--cache-ram", "0", *options
    with machine.home.with_suffix(".llama").open("a") as log:
        where = "--host", machine.address, "--port", str(port)
        server = machine.spawn(*command, *where, stdout=log, stderr=log, env=ONE_THREAD)

    def answers() -> bool:
        with contextlib.suppress(OSError), machine.inside(), urllib.request.urlopen(f"{address}/health"):
            return True
        return False

    address = f"http://{machine.address}:{port}"
    try:
        until(answers)
        yield address
    finally:
        server.kill()
        server.wait()
