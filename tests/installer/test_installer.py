"""The installer's own parts, which need no installation."""

import io
import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

from installer import install
from installer.install import Environment, Failure, Receipt
from neargpu.cli.main import app
from neargpu.store.window import claim_window

posix = pytest.mark.skipif(sys.platform == "win32", reason="needs a POSIX shell")


def replace(path, text):
    path.unlink()
    path.write_text(text)


def test_an_upgrade_is_kept_whole_or_undone_whole_even_if_it_is_killed(tmp_path):
    environment = Environment(tmp_path / "env")
    with pytest.raises(Failure), environment.undone_on_failure():
        environment.folder.mkdir()
        raise Failure
    assert not any(tmp_path.iterdir())

    environment.folder.mkdir()
    module, users_own = environment.folder / "module", environment.folder / "scipy"
    module.write_text("first")
    users_own.touch()
    with environment.undone_on_failure():
        replace(module, "second")
    with pytest.raises(KeyboardInterrupt), environment.undone_on_failure():
        replace(module, "third")
        raise KeyboardInterrupt
    assert module.read_text() == "second"

    killed = environment.undone_on_failure()
    killed.__enter__()
    replace(module, "fourth")
    Environment(environment.folder).recover()
    assert module.read_text() == "second" and users_own.exists() and [*tmp_path.iterdir()] == [environment.folder]
    killed.__exit__(None, None, None)


@pytest.mark.parametrize(
    ("content", "says"), [('{"version": 2, "more": 1}', "newer installer"), ("{", "damaged"), ("[]", "damaged")]
)
def test_a_receipt_that_cannot_be_read_is_reported(tmp_path, content, says):
    (tmp_path / "install.json").write_text(content)
    with pytest.raises(Failure, match=says):
        Receipt.load(tmp_path / "install.json")


def test_a_source_that_is_not_neargpu_is_refused(tmp_path):
    with pytest.raises(Failure, match="There is no folder"):
        install._checkout(str(tmp_path / "nowhere"), None, tmp_path)
    with pytest.raises(Failure, match="not a checkout of NearGPU"):
        install.copy_sources(tmp_path, tmp_path / "copy")


def test_nothing_is_replaced_under_an_open_window_nor_unforced_under_a_borrower(tmp_path, monkeypatch):
    monkeypatch.setenv("NEARGPU_HOME", str(tmp_path))
    environment = Environment(tmp_path)
    environment.neargpu = lambda what, *arguments: CliRunner().invoke(app, arguments).stdout
    with claim_window(tmp_path), pytest.raises(Failure, match="window is open"):
        install._running(environment, force=True)
    state = install._running(environment, force=False)
    assert not state["node"]
    environment.ask = lambda *_: state | {"leases": 1}
    with pytest.raises(Failure, match="--force"):
        install._running(environment, force=False)
    assert install._running(environment, force=True)


@posix
def test_somebody_elses_command_is_left_alone(home):
    theirs = home / ".local/bin/neargpu"
    theirs.parent.mkdir(parents=True)
    theirs.write_text("from pipx")
    files, advice = install._add_command(Environment(home / "env"))
    assert files == [] and "left alone" in advice and theirs.read_text() == "from pipx"


@posix
def test_a_python_that_will_not_do_is_explained(tmp_path):
    script, variables = Path(install.__file__).with_suffix(".sh"), os.environ | {"PYTHON": shutil.which("false")}
    result = subprocess.run(["sh", script], env=variables, capture_output=True, text=True)
    assert result.returncode == 1 and "not a 64-bit Python 3.11 or later" in result.stderr


@posix
def test_a_python_is_fetched_where_none_suits_and_a_wrong_download_is_never_unpacked(home):
    for name in ("dirname", "mkdir", "mktemp", "rm", "cut", "sha256sum", "shasum"):
        if program := shutil.which(name, path=os.defpath):
            (home / "bin" / name).symlink_to(program)
    other = "aarch64" if platform.machine() == "x86_64" else "x86_64"  # so that no Python of this machine's suits
    stand_ins = {
        "uname": f"case $1 in -s) echo Linux;; *) echo {other};; esac",
        "curl": f'echo "$5" > {home}/asked; echo forged > "$4"',
        "tar": f"echo > {home}/unpacked",
    }
    for name, script in stand_ins.items():
        (home / "bin" / name).write_text(f"#!/bin/sh\n{script}\n")
        (home / "bin" / name).chmod(0o755)
    (home / "bin/python3").symlink_to(sys.executable)
    variables = {"HOME": str(home), "PATH": str(home / "bin"), "NEARGPU_CONDA_CHANNEL": "file:///mirror"}
    script = Path(install.__file__).with_suffix(".sh")
    result = subprocess.run(["/bin/sh", script], env=variables, capture_output=True, text=True)
    assert result.returncode == 1 and "wrong checksum" in result.stderr, result
    assert (home / "asked").read_text().startswith("file:///mirror/linux-") and not (home / "unpacked").exists()
    assert not any((home / ".local/lib/neargpu").iterdir())


def test_an_environment_is_made_anew_only_for_another_python_that_the_user_names(tmp_path, monkeypatch):
    environment = Environment(tmp_path)
    environment.python = Path(sys.executable)
    monkeypatch.setenv("PYTHON", sys.executable)
    assert environment.works()
    monkeypatch.setattr(sys, "base_prefix", str(tmp_path))
    assert not environment.works()
    monkeypatch.delenv("PYTHON")
    assert environment.works()


def test_the_microsoft_stores_python_is_refused_before_anything_is_made(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "base_prefix", str(tmp_path / "WindowsApps/PythonSoftwareFoundation.Python.3.13"))
    monkeypatch.setattr(sys, "argv", ["install"])
    with pytest.raises(Failure, match="Microsoft Store"):
        install._perform(install._arguments(), tmp_path / "root")
    assert not any(tmp_path.iterdir())


SLOW_PIP = """
import pathlib, sys, time
def wait_for(name):
    while not pathlib.Path(sys.argv[1], name).exists():
        time.sleep(0.01)
print("Collecting torch\\n  Downloading torch-2.16.0-none.whl.metadata (3 kB)")
print("Downloading https://example.org/torch-2.16.0-none.whl (200 MB)\\nProgress 50 of 200")
wait_for("25%")
print("Progress 200 of 200\\nInstalling collected packages: torch")
wait_for("Still")
sys.exit("ERROR: no space left")
"""


def test_a_slow_step_keeps_speaking_and_a_failure_gives_its_cause(tmp_path, monkeypatch):
    def say(text):
        said.append(text.strip())
        if text.strip() == "25%" or "Unpacking" in said:
            (tmp_path / text.split()[0]).touch()

    said = []
    monkeypatch.setattr(install, "say", say)
    monkeypatch.setattr(install, "_QUIET_S", 0.05)
    with pytest.raises(Failure, match=r"(?s)Installing failed:.*no space left$"):
        install.follow("Installing", sys.executable, "-c", SLOW_PIP, tmp_path)
    news = [*dict.fromkeys(text for text in said if not text.startswith("Still"))]
    assert news == ["Downloading torch (200 MB)", "25%", "Unpacking"]


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.mark.parametrize(("typed", "wanted"), [("\n", True), ("chat\n No \n", False), ("", True)])
def test_a_first_installation_asks_whether_pytorch_is_wanted(monkeypatch, typed, wanted):
    monkeypatch.setattr(sys, "stdin", Terminal(typed))
    monkeypatch.setattr(sys, "stdout", Terminal())
    assert not install._wants_engines(False, Receipt())
    assert not install._wants_engines(None, Receipt(source="checkout", engines=False))
    assert sys.stdout.getvalue() == ""
    assert install._wants_engines(None, Receipt()) is wanted and "PyTorch" in sys.stdout.getvalue()
