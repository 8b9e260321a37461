import socket
import subprocess
import sys

import psutil


def test_the_suite_has_no_interface_but_loopback(isolated):
    up = [name for name, state in psutil.net_if_stats().items() if state.isup]
    assert up == ["lo"]
    assert {entry.address for entry in psutil.net_if_addrs()["lo"] if entry.family == socket.AF_INET} == {"127.0.0.1"}


def loaded_by(statement):
    code = f"{statement}; import sys; print(*sys.modules)"
    return set(subprocess.check_output([sys.executable, "-P", "-c", code], text=True).split())


def test_a_borrowing_program_loads_nothing_heavy():
    loaded = loaded_by("import neargpu; neargpu.borrow")
    assert "neargpu.client.lease.lease" in loaded
    assert not loaded & {"PySide6", "aiohttp", "torch", "dask", "cupy", "zeroconf", "cryptography", "psutil"}


def test_the_node_loads_no_engine_and_no_qt():
    assert not loaded_by("import neargpu.cli.main, neargpu.node.node") & {"PySide6", "torch", "cupy", "numpy"}
