"""bench, export, install and settings."""

import json
import socket

import pytest

from neargpu.api import actions


@pytest.mark.calm
def test_bench_measures_everything_within_the_owners_limit(pair):
    den, laptop = pair
    den.ask(actions.Share("cpu", "8M"))
    figures = json.loads(laptop.cli("bench", "--json"))
    unknown = {name for name, value in figures.items() if value is None}
    assert unknown == {"no_known_answers", "doubt", "failure", "warning"}
    assert figures["challenge_size"] <= figures["matmul_size"] == 512
    assert laptop.peer(den.name).checks[0].flops == figures["checked_flops"]
    assert figures["wait_median_ms"] <= figures["wait_p99_ms"]
    assert laptop.ask(actions.GetSnapshot()).trials[0].up_bytes_per_s == figures["up_bytes_per_s"]


def test_export_writes_the_latest_report_and_explains_a_bad_path(pair, tmp_path):
    den, laptop = pair
    with laptop.borrow() as gpu:
        gpu.xp.ones(3).get()
    den.ask(actions.Unshare())
    laptop.cli("export", tmp_path / "f.JSON")
    record = json.loads((tmp_path / "f.JSON").read_text())
    assert (record["version"], record["device"], record["report"]["bytes_down"]) == (1, "cpu", 24)
    result = laptop.attempt("export", tmp_path / "no" / "f.csv")
    assert result.returncode == 1 and "Choose a folder that exists" in result.stderr


def test_a_gpu_with_no_engine_is_never_swapped_for_the_cpu_and_install_mends_it(bare_gpu, index):
    result = bare_gpu.attempt("share")
    assert result.returncode == 1 and "neargpu install" in result.stderr and not bare_gpu.json("status")["shared"]
    assert "neargpu install cuda:0" in bare_gpu.attempt("doctor").stdout
    assert "nothing that NearGPU can install" in bare_gpu.attempt("install", "cpu", "--only", "PyTorch").stderr
    index.offer()
    assert "can now run CuPy" in bare_gpu.cli("install")
    bare_gpu.stop()
    assert bare_gpu.start().json("gpus")[0]["engines"] == ["arrays"]


def test_a_setting_that_cannot_be_made_changes_none(machine):
    den = machine("den")
    before = (den.home / "settings.json").read_text()
    with socket.create_server(("127.0.0.1", 0)) as taken:
        refusals = [
            ("--port", str(taken.getsockname()[1]), "another program is using it"),
            ("--port", "70000", "not a port"),
            ("--interfaces", "eth9", "This machine has: "),
            ("--worker-python", "/nowhere", "no Python at"),
        ]
        for option, value, says in refusals:
            result = den.attempt("settings", "--name", "attic", option, value)
            assert result.returncode == 1 and says in result.stderr
    assert (den.home / "settings.json").read_text() == before and den.json("settings")["name"] == den.name


def test_a_command_that_brings_sharing_back_says_so(machine):
    den = machine("den")
    den.ask(actions.Share("cpu"))
    den.stop()
    assert "is sharing as before" in den.attempt("gpus").stderr
    assert den.attempt("gpus").stderr == ""


def test_an_engine_that_cannot_be_installed_does_not_hold_back_another(bare_gpu, index):
    index.offer()
    index.wheels = {name: wheel for name, wheel in index.wheels.items() if not name.startswith("torch")}
    said = bare_gpu.cli("install")
    assert "Installing PyTorch failed: No matching distribution" in said and "can now run CuPy" in said
