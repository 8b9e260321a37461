"""Installs NearGPU for real in each way, and uses it: `python -m installer.check [WAY]...`.

The ways are wheel, git, installer, bare (with no Python), release (over the released commit) and package.

It takes the last commit, and needs the package index, git, Xvfb and xdotool; `package` needs Debian or Ubuntu. Each way
takes minutes. Everything happens in a temporary home, on loopback, and the engines are the test bed's stand-ins.
"""

import contextlib
import json
import os
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Callable
from pathlib import Path

from neargpu.api import actions
from testbed.hollow import Card
from testbed.machine import Machine, until
from testbed.packages import Index
from testbed.vulkan import LAVAPIPE

from .install import Environment, Failure, build_wheel, run, say

_CHECKOUT = Path(__file__).resolve().parents[1]
_RELEASE = "4cfe33b"
_PROGRAM = "import cupy\nprint('sum', cupy.arange(5).sum())\n"


def _expect(holds: object, what: str) -> None:
    if not holds:
        raise Failure(f"It is not so that {what}.")
    say(f"  {what}")


class Account(Machine):
    """A user whose project has an app.py of its own."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder / "Zoë's home"
        super().__init__("zoe", self.folder / "state")
        self.command: list[str | Path] = []
        self.folder.mkdir()
        (self.folder / "app.py").write_text(_PROGRAM)
        self.variables |= {"HOME": str(self.folder), "XDG_DATA_HOME": "", "XDG_CONFIG_HOME": "", "PYTHONPATH": ""}

    def do(self, *command: str | Path) -> str:
        process = self.spawn(*command, cwd=self.folder)
        out, errors = process.communicate()
        if process.returncode:
            raise Failure(f"{command} gave {process.returncode}:\n{out}{errors}")
        return out

    def neargpu(self, *arguments: str) -> str:
        return self.do(*self.command, *arguments)

    def try_demo_and_window(self) -> None:
        _expect("Solved" in self.neargpu("demo", "--headless"), "the demo runs")
        screen = self.spawn("Xvfb", "-displayfd", "1", "-nolisten", "tcp", "-noreset")
        assert screen.stdout is not None
        self.variables |= {"DISPLAY": f":{screen.stdout.readline().strip()}", "QT_QPA_PLATFORM": "xcb"}
        window = self.spawn(*self.command, cwd=self.folder)
        self.do("timeout", "120", "xdotool", "search", "--sync", "--onlyvisible", "--name", "NearGPU")
        until(self.running, 60)
        window.terminate()
        _expect(window.wait(60) == 0, "the window opens and closes")

    def show_a_gpu(self, environment: Path, index: Index) -> None:
        (packages,) = environment.glob("lib/*/site-packages")
        card = Card.make(environment.parent / "card")
        (packages / "card.pth").write_text(f"import sys; sys.path.insert(0, {str(card.folder)!a})")
        index.offer()
        self.variables |= index.variables

    def try_lending(self, borrower: Machine) -> None:
        self.neargpu("share", "cuda:0", "--port", "0", "--agree")
        invitation = self.neargpu("invite").strip()
        self.do("env", f"NEARGPU_HOME={borrower.home}", *self.command, "attach", invitation)
        self.try_borrowing(borrower)

    def try_borrowing(self, borrower: Machine) -> None:
        said = self.do("env", f"NEARGPU_HOME={borrower.home}", *self.command, "run", "app.py")
        _expect(said == "sum 10\n", "`neargpu run app.py` computes with the engine that was added")


def _with_pip(account: Account, requirement: Callable[[Environment], str | Path]) -> None:
    environment = Environment(account.folder.with_name("env"))
    environment.create()
    environment.pip("Installing", "install", requirement(environment))
    account.command = [environment.python.with_name("neargpu")]
    account.try_demo_and_window()


def wheel(account: Account, borrower: Machine, clone: Path) -> None:
    _with_pip(account, lambda environment: build_wheel(environment, clone, clone.parent))


def git(account: Account, borrower: Machine, clone: Path) -> None:
    _with_pip(account, lambda _: f"git+{clone.as_uri()}")


def installer(account: Account, borrower: Machine, clone: Path) -> None:
    root = account.folder / ".local/lib/neargpu"
    account.do("sh", clone / "installer/install.sh", clone.as_uri(), "--no-engines")
    account.command = [account.folder / ".local/bin/neargpu"]
    account.try_demo_and_window()

    Environment(root / "env").pip("Fetching setuptools", "download", "--dest", clone.parent, "setuptools")
    with Index() as index:
        index.wheels |= {file.name: file.read_bytes() for file in clone.parent.glob("setuptools-*.whl")}
        account.show_a_gpu(root / "env", index)
        account.do("sh", root / "install.sh", "--engines")
        _expect("arrays" in json.loads(account.neargpu("gpus", "--json"))[0]["engines"], "it adds the GPU's engine")
        account.try_lending(borrower)

        account.neargpu("settings", "--port", str((before := account.ask(actions.GetStatus())).port))
        version = clone / "app/__init__.py"
        version.write_text(version.read_text().replace('__version__ = "', '__version__ = "9'))
        run("Committing", "git", "-C", clone, "-c", "user.name=check", "-c", "user.email=", "commit", "-am", "Upgrade")
        account.do("sh", root / "install.sh", "--no-engines")
    after = account.ask(actions.GetStatus(settled=True))
    _expect(account.neargpu("--version").startswith("neargpu 9"), "running it again upgrades")
    _expect(after.pid != before.pid and after.pairings == before.pairings, "the node is back, with its pairing")
    account.try_borrowing(borrower)
    borrower.stop()
    account.do("sh", root / "install.sh", "--uninstall")
    _expect(not (root.exists() or account.running() or any(account.home.glob("engines/*"))), "it uninstalls")


def bare(account: Account, borrower: Machine, clone: Path) -> None:
    (tools := clone.with_name("tools")).mkdir()
    for program in Path("/usr/bin").iterdir():
        if not program.name.startswith(("python", "git", "pip")):
            (tools / program.name).symlink_to(program)
    root, account.variables["PATH"] = account.folder / ".local/lib/neargpu", str(tools)
    account.do("sh", clone / "installer/install.sh", "--no-engines")
    _expect((root / "env/bin/python").resolve().is_relative_to(root / "python"), "it brings a Python of its own")
    _expect(not any(root.glob("env/lib/*/site-packages/torch*")), "for chat alone it has no PyTorch")
    account.command = [account.folder / ".local/bin/neargpu"]
    account.try_demo_and_window()
    account.do("sh", root / "install.sh", "--uninstall")
    _expect(not root.exists(), "it uninstalls, with that Python")


def release(account: Account, borrower: Machine, clone: Path) -> None:
    """The examples take PyTorch and their other libraries from this environment, and the tests' models."""

    def as_borrower(*arguments: str | Path) -> str:
        return account.do("env", f"NEARGPU_HOME={borrower.home}", *account.command, *arguments)

    def stored() -> list[object]:
        mine, theirs = (json.loads(each("status", "--json")) for each in (account.neargpu, as_borrower))
        shares, engines = ([each[key] for each in mine["shared"]] for key in ("uuid", "engines"))
        attached = [(each["peer"], each["device"]) for each in theirs["attached"]]
        pairings = [(each["id"], each["role"]) for side in (mine, theirs) for each in side["pairings"]]
        return [mine["id"], pairings, shares, attached, engines, [*account.home.glob("engines/*")]]

    root, old = account.folder / ".local/lib/neargpu", clone.with_name("release")
    run("Checking out the release", "git", "-C", clone, "worktree", "add", old, _RELEASE)
    account.do("env", f"PYTHON={sys.executable}", "sh", old / "installer/install.sh", "--no-engines")
    account.command = [account.folder / ".local/bin/neargpu"]
    with Index() as index:
        account.show_a_gpu(root / "env", index)
        account.neargpu("install", "cuda:0")
        account.neargpu("quit")
    account.variables = {name: value for name, value in account.variables.items() if name not in index.variables}
    account.try_lending(borrower)
    account.neargpu("settings", "--port", str(json.loads(account.neargpu("status", "--json"))["port"]))
    before = stored()
    as_borrower("quit")
    account.do("sh", clone / "installer/install.sh")
    _expect("chat" in account.neargpu("--help"), "the installer upgrades it")
    _expect(all(before) and stored() == before, "its pairing, share, attachment and engines are as they were")
    account.try_borrowing(borrower)

    account.neargpu("settings", "--worker-python", str(root / "env/bin/python"))  # the engines' PyTorch is a stand-in
    (packages,) = root.glob("env/lib/*/site-packages")
    (packages / "card.pth").unlink()
    (packages / "tests.pth").write_text(sysconfig.get_path("purelib"))
    account.variables |= LAVAPIPE or {}
    account.variables |= {"HF_HOME": os.environ.get("HF_HOME", str(Path.home() / ".cache/huggingface"))}
    account.variables |= {"HF_HUB_OFFLINE": "1"}
    account.neargpu("quit")
    status = json.loads(account.neargpu("status", "--json"))
    account.neargpu("allow", status["pairings"][0]["id"], "kernels")
    for example in sorted(old.glob("examples/*.py")):
        if example.name != "stencil.py":  # whose kernels need CUDA
            device = "webgpu:0" if example.name == "coral.py" else "cpu"
            account.neargpu("share", device, "--agree")
            as_borrower("detach")
            as_borrower("attach", f"{status['id']}/{device}")
            _expect(as_borrower("run", example), f"the release's {example.name} runs")


def package(account: Account, borrower: Machine, clone: Path) -> None:
    subprocess.run(["/usr/bin/python3", "-m", "installer.package", "--torch", "2.13"], cwd=clone, check=True)
    tree = clone.with_name("tree")
    run("Unpacking", "dpkg-deb", "--extract", next(clone.glob("dist/*.deb")), tree)
    account.command = [tree / "opt/neargpu/bin/python", "-P", "-m", "neargpu"]
    account.try_demo_and_window()
    with Index() as index:
        account.show_a_gpu(tree / "opt/neargpu", index)
        _expect("can now run CuPy" in account.neargpu("install"), "an engine can be added")
    account.try_lending(borrower)


def main() -> None:
    ways = {way.__name__: way for way in (wheel, git, installer, bare, release, package)}
    if unknown := set(sys.argv[1:]) - set(ways):
        sys.exit(f"There is no check {min(unknown)!r}. Choose among: {', '.join(ways)}.")
    for name in sys.argv[1:] or ways:
        say(name)
        with contextlib.ExitStack() as stack:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            account = stack.enter_context(contextlib.closing(Account(folder)))
            borrower = stack.enter_context(contextlib.closing(Machine("laptop", folder / "laptop")))
            try:
                run("Cloning", "git", "clone", _CHECKOUT, folder / "clone")
                ways[name](account, borrower, folder / "clone")
            except Failure as failure:
                sys.exit(str(failure))


if __name__ == "__main__":
    main()
