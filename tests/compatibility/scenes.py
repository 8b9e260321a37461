"""What is done both when a release's samples are recorded and when they are tested."""

import json
from pathlib import Path

import numpy as np
import pytest
from typer.testing import CliRunner

import neargpu
from neargpu.api import actions, records
from neargpu.cli.main import app
from neargpu.protocol.addresses import Address
from neargpu.protocol.invitation import Invitation
from neargpu.protocol.terms import Terms
from neargpu.store.pairings import Pairings

RELEASES = sorted(Path(__file__).parent.glob("[0-9]*"))
PORT = 24901
TERMS = Terms(memory_limit=8 * 2**30, host_memory_limit=4 * 2**30, leases=2, compute_percent=50, pause_for_owner=True)
GPU = "GPU-00000000-0000-0000-0000-000000000000"  # shared once, and since taken out of the machine
WEIGHTS = np.arange(128 * 128, dtype="<f4").reshape(128, 128) % 7  # just large enough for the upload cache


def compute_with_arrays(gpu):
    """Whole numbers give the same bits on every machine."""
    small, large = np.arange(6, dtype="float32").reshape(2, 3), np.arange(1100, dtype="int32")
    a, b = gpu.xp.asarray(small), gpu.xp.asarray(large)
    assert (a @ a.T * 2 + 1).get().tolist() == (small @ small.T * 2 + 1).tolist()
    assert b[::-1].get().tolist() == large[::-1].tolist()
    assert a[:, 1:].sum(axis=0, dtype="float64").get().tolist() == [5, 7]
    assert gpu.xp.unique(b % 3).get().tolist() == [0, 1, 2]
    del a, b
    with pytest.raises(ValueError, match="broadcast") as raised:
        gpu.xp.arange(3).repeat(gpu.xp.arange(2)).get()
    assert isinstance(raised.value, neargpu.OperationFailed)
    assert gpu.exact.matmul(small, small.T).get().tolist() == [[5, 14], [14, 50]]


def keys_of(value, path=""):
    """Map the path of each value to its type."""
    found = {path: "number" if type(value) in (int, float) else None if value is None else type(value).__name__}
    if isinstance(value, dict) and path not in (".available", ".packages"):  # whose keys depend on the machine
        parts = [keys_of(each, f"{path}.{key}") for key, each in value.items()]
    else:
        parts = [keys_of(each, f"{path}[]") for each in value] if isinstance(value, list) else []
    for part in parts:
        found |= {key: kind or found.get(key) for key, kind in part.items()}
    return found


def command(machine, *words):
    result = CliRunner().invoke(app, [*map(str, words)], env=machine.variables, catch_exceptions=False)
    assert result.stdout, result.output
    return result.stdout


def json_keys(den, laptop, report, folder):
    """Give each list in the commands' output an entry. The exports are left in `folder`."""
    fingerprint = bytes.fromhex(Pairings.load(laptop.home).lenders[0].fingerprint)
    laptop.ask(actions.StartPairing(str(Invitation(fingerprint, bytes(16), [Address("127.0.0.1", PORT)]))))
    asked = {
        den: ["gpus", "status", "requests", "log", "cache", "settings", "autostart", "setup state", "setup check"],
        laptop: ["peers", "status", "doctor", "bench", "predict"],
    }
    options = {"bench": ["--report", report], "predict": [report, "--ms", 1, "--mbit", 100]}
    with laptop.borrow() as gpu:
        gpu.xp.ones(1).get()
        where, printed = ("pooled", fingerprint.hex()[:16], "cpu"), {}
        pooled = actions.PostFigures(
            *where, "sweep.py", True, gpu.report(), pool=records.PoolShare("pool", 2, 0.5, 5, 3)
        )
        for machine, names in asked.items():
            for name in names:
                laptop.ask(pooled)
                words = *name.split(), *options.get(name, ()), *["--json"] * ("setup" not in name)
                printed[f"{name} on {machine.home.name}"] = command(machine, *words)
        for name in ("export.json", "export.csv"):
            laptop.ask(pooled)
            command(laptop, "export", folder / name)
    printed["export"] = (folder / "export.json").read_text("utf-8")
    return {name: keys_of(json.loads(text)) for name, text in printed.items()}
