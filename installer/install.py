"""Installs, upgrades or removes NearGPU for the current user. It needs only the standard library.

NearGPU gets an environment of its own, at a path that never changes, since launchers, units and installed engines
point at it. All that needs knowledge of the product is asked of the product, through `neargpu setup`.
It stays one file, since an older installer keeps a copy of just this one and the two scripts that start it.
"""

import argparse
import contextlib
import io
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from collections import deque
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

# All that a wheel is made from. Building from a copy leaves the checkout clean, and ships no stale build/.
SOURCES = ("pyproject.toml", "README.md", "LICENSE", "NOTICE", "app", "resources")

SCRIPTS = ("install.py", "install.sh", "install.ps1")
_FOREIGN = ("PYTHONPATH", "PYTHONHOME", "PIP_USER", "PIP_TARGET", "PIP_PREFIX")  # they would lead pip elsewhere
_MARK = "# Written by NearGPU's installer."
_ANSWERS = {"": True, "y": True, "yes": True, "n": False, "no": False}
_QUIET_S = 5.0  # the longest that a step says nothing
_PIP_NEWS = re.compile(r"(Downloading|Using cached) (?:\S*/)?([^\s/-]+)-\S+\.whl( \(.*\))?$")
_PIP_PROGRESS = re.compile(r"Progress (\d+) of ([1-9]\d*)")


class Failure(Exception):
    """Its text is for the user."""


def say(text: str) -> None:
    print(text, flush=True)


def _start(what: str, command: tuple[str | Path, ...], errors: int, **more: str) -> subprocess.Popen[str]:
    variables = {name: value for name, value in os.environ.items() if name not in _FOREIGN}
    variables |= {"PIP_DISABLE_PIP_VERSION_CHECK": "1", "PYTHONIOENCODING": "utf-8", "PYTHONUNBUFFERED": "1"} | more
    try:
        return subprocess.Popen(
            command, env=variables, stdout=subprocess.PIPE, stderr=errors, encoding="utf-8", errors="replace"
        )
    except OSError as error:
        raise Failure(f"{what} failed: {command[0]} does not start ({error.strerror}).") from None


def _failed(what: str, said: str) -> Failure:
    last_words = said.strip().splitlines()[-12:]
    return Failure("\n  ".join([f"{what} failed{':' if last_words else '.'}", *last_words]))


class _Progress:
    """Speaks for a command that is slow, so that the user never has to wonder whether it has hung."""

    def __init__(self) -> None:
        self.share: float | None = None  # of the present download
        self._started = self._spoke = time.monotonic()
        self._ended = threading.Event()

    def tell(self, text: str) -> None:
        self._spoke = time.monotonic()
        say(f"  {text}")

    def _fill_silences(self) -> None:
        while not self._ended.wait(self._spoke + _QUIET_S - time.monotonic()):
            if (now := time.monotonic()) - self._spoke >= _QUIET_S:
                self.tell(f"{self.share:.0%}" if self.share else f"Still at it, after {now - self._started:.0f} s.")

    def __enter__(self) -> "_Progress":
        threading.Thread(target=self._fill_silences, daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._ended.set()


def run(what: str, *command: str | Path, **variables: str) -> str:
    """Return the command's standard output."""
    with _start(what, command, subprocess.PIPE, **variables) as process, _Progress():
        out, errors = process.communicate()
    if process.returncode:
        raise _failed(what, errors or out)
    return out


def follow(what: str, *command: str | Path, every_line: bool = False, **variables: str) -> None:
    """Run a command, and show as it goes what pip is fetching, or else every line."""
    last: deque[str] = deque(maxlen=1 if every_line else 12)
    with _start(what, command, subprocess.STDOUT, **variables) as process, _Progress() as progress:
        for line in map(str.strip, process.stdout or ()):
            if counts := _PIP_PROGRESS.match(line):
                progress.share = int(counts[1]) / int(counts[2]) % 1
                continue
            last.append(line)
            if every_line:
                progress.tell(line)
            elif news := _PIP_NEWS.match(line):
                progress.tell(f"{news[1]} {news[2]}{news[3] or ''}")
            elif line.startswith("Installing collected"):
                progress.tell("Unpacking")
    if process.returncode:
        raise _failed(what, "\n".join(last))


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def _rename(path: Path, target: Path) -> None:
    for _ in range(50 if sys.platform == "win32" else 0):  # a process that has just ended holds its files a moment more
        with contextlib.suppress(PermissionError):
            path.rename(target)
            return
        time.sleep(0.1)
    path.rename(target)


@dataclass
class Receipt:
    """What the last run chose and made."""

    version: int = 1
    source: str | None = None
    ref: str | None = None
    engines: bool = True
    files: list[str] = field(default_factory=list)  # outside the installation's own folder

    @classmethod
    def load(cls, path: Path) -> "Receipt":
        try:
            stored = json.loads(path.read_bytes())
            if stored["version"] > cls.version:
                raise Failure(f"{path} was written by a newer installer. Use the one in {path.parent}.")
            return cls(**stored)
        except FileNotFoundError:
            return cls()
        except (ValueError, TypeError, KeyError):
            raise Failure(f"{path} is damaged. Delete it, and install again.") from None

    def save(self, path: Path) -> None:
        partial = path.with_suffix(".partial")
        partial.write_text(json.dumps(asdict(self), indent=2) + "\n", "ascii")
        partial.replace(path)


class Environment:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.python = folder / ("Scripts/python.exe" if sys.platform == "win32" else "bin/python")
        self._previous, self._discarded = folder.with_suffix(".previous"), folder.with_suffix(".discarded")

    def works(self) -> bool:
        """It stops working when the Python that it was made from is removed, or replaced by another version.

        Nor will it do if the user has named another Python.
        """
        with contextlib.suppress(Failure):
            asking = "import pip, sys; print(sys.base_prefix, sys.version_info[:2], sep='\\n')"
            prefix, version = run("Trying pip", self.python, "-P", "-c", asking).splitlines()[-2:]
            same = Path(prefix).resolve() == Path(sys.base_prefix).resolve() and version == str(sys.version_info[:2])
            return same or not os.environ.get("PYTHON")
        return False

    def create(self) -> None:
        remove(self.folder)
        run("Making an environment", sys.executable, "-m", "venv", "--without-pip", self.folder)
        self._add_pip()
        run("Updating pip", self.python, "-P", "-m", "pip", "install", "pip>=24.1")  # which can report its progress

    def _add_pip(self) -> None:
        # Debian keeps ensurepip in a package of its own, and may have pip in some other form.
        ways: list[list[str | Path]] = [[self.python, "-P", "-m", "ensurepip"]]
        ways += [[sys.executable, "-P", "-m", "pip", "--python", self.python, "install", "pip"]]
        for wheel in Path("/usr/share/python-wheels").glob("pip-*.whl"):
            ways += [[self.python, wheel / "pip", "install", "--no-index", wheel]]
        for command in ways:
            with contextlib.suppress(Failure):
                run("Adding pip", *command)
                return
        package = "python{}.{}-venv".format(*sys.version_info)
        raise Failure(f"{sys.executable} cannot add pip. On Debian or Ubuntu, run `sudo apt install {package}`.")

    def pip(self, what: str, *arguments: str | Path) -> None:
        follow(what, self.python, "-P", "-m", "pip", "--no-input", *arguments, PIP_PROGRESS_BAR="raw")

    def neargpu(self, what: str, *arguments: str, **variables: str) -> str:
        return run(what, self.python, "-P", "-m", "neargpu", *arguments, **variables)

    def ask(self, what: str, *arguments: str, **variables: str) -> Any:
        return json.loads(self.neargpu(what, *arguments, **variables))

    @contextlib.contextmanager
    def undone_on_failure(self) -> Iterator[None]:
        """The copy is of hard links, which cost nothing, and are safe because pip never writes into an old file."""
        if self.folder.exists():
            with _Progress():
                shutil.copytree(self.folder, self._discarded, symlinks=True, copy_function=_link_or_copy)
            _rename(self._discarded, self._previous)
        try:
            yield
        except BaseException:
            self.discard()
            self.recover()
            say("That did not work, so it has been undone.")
            raise
        if self._previous.exists():
            _rename(self._previous, self._discarded)
            shutil.rmtree(self._discarded, ignore_errors=True)

    def discard(self) -> None:
        """Renaming fails whole if Windows has one of its files in use, where deleting would leave half."""
        if self.folder.exists():
            _rename(self.folder, self._discarded)
            shutil.rmtree(self._discarded, ignore_errors=True)

    def recover(self) -> None:
        """Put back what was there before an upgrade that failed, or that was killed."""
        remove(self._discarded)
        if self._previous.exists():
            self.discard()
            _rename(self._previous, self.folder)


def _link_or_copy(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError:
        shutil.copy2(source, target)


def copy_sources(checkout: Path, target: Path) -> None:
    if missing := [name for name in SOURCES if not (checkout / name).exists()]:
        raise Failure(f"That is not a checkout of NearGPU: it has no {missing[0]}. Give its folder, or its git URL.")
    target.mkdir()
    for name in SOURCES:
        if (checkout / name).is_dir():
            shutil.copytree(checkout / name, target / name, ignore=shutil.ignore_patterns("__pycache__", ".*"))
        else:
            shutil.copyfile(checkout / name, target / name)


def build_wheel(environment: Environment, checkout: Path, scratch: Path) -> Path:
    copy_sources(checkout, scratch / "source")
    environment.pip("Building NearGPU", "wheel", "--no-deps", "--wheel-dir", scratch, scratch / "source")
    return next(scratch.glob("neargpu-*.whl"))


def _checkout(source: str, ref: str | None, scratch: Path) -> Path:
    is_folder = os.path.isdir(source)  # noqa: PTH112 (it never raises, whatever was typed)
    if is_folder and ref is None and not Path(source, "HEAD").is_file():
        return Path(source)
    if not is_folder and (":" not in source or Path(source).is_absolute()):
        raise Failure(f"There is no folder {source}. Give a checkout of NearGPU, or its git URL.")
    if shutil.which("git") is None:
        raise Failure("Installing from a URL needs git. Install it, or unpack NearGPU and give its folder.")
    clone = scratch / "clone"
    run(f"Fetching {source}", "git", "clone", "--quiet", "--", source.removeprefix("git+"), clone)
    if ref is not None:
        run(f"Checking out {ref}", "git", "-C", clone, "checkout", "--quiet", ref, "--")
    return clone


if sys.platform == "win32":
    import ctypes
    import msvcrt
    import winreg

    def _root() -> Path:
        return Path(os.environ["LOCALAPPDATA"], "Programs", "NearGPU")

    def _lock(file: io.BufferedWriter) -> None:
        msvcrt.locking(file.fileno(), msvcrt.LK_NBLCK, 1)

    def _put_on_path(folder: Path, wanted: bool) -> None:
        with winreg.CreateKey(winreg.HKEY_CURRENT_USER, "Environment") as key:
            try:
                before, kind = winreg.QueryValueEx(key, "Path")
            except FileNotFoundError:
                before, kind = "", winreg.REG_EXPAND_SZ
            others = [entry for entry in before.split(";") if entry and Path(entry) != folder]
            winreg.SetValueEx(key, "Path", 0, kind, ";".join(others + [str(folder)] * wanted))
        all_windows, setting_change, unless_hung = 0xFFFF, 0x1A, 2
        ctypes.windll.user32.SendMessageTimeoutW(all_windows, setting_change, 0, "Environment", unless_hung, 2000, None)

    def _add_command(environment: Environment) -> tuple[list[Path], str | None]:
        folder = _root() / "bin"
        folder.mkdir(exist_ok=True)
        shutil.copyfile(environment.python.with_name("neargpu.exe"), folder / "neargpu.exe")
        _put_on_path(folder, True)
        return [], None if shutil.which("neargpu") else "Open a new terminal to use the `neargpu` command."

    def _forget_setup() -> None:
        with contextlib.suppress(FileNotFoundError):
            winreg.DeleteKey(winreg.HKEY_CURRENT_USER, r"Software\Microsoft\Windows\CurrentVersion\Uninstall\NearGPU")

    def _how_to_rerun() -> str:
        return f'powershell -ExecutionPolicy Bypass -File "{_root() / "install.ps1"}"'

else:
    import fcntl

    def _root() -> Path:
        return Path.home() / ".local" / "lib" / "neargpu"

    def _lock(file: io.BufferedWriter) -> None:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)

    def _put_on_path(folder: Path, wanted: bool) -> None:
        """A shell's start-up files are the user's own."""

    def _add_command(environment: Environment) -> tuple[list[Path], str | None]:
        """Return the files that were made, and what the user must know to run it."""
        command = Path.home() / ".local" / "bin" / "neargpu"
        python = shlex.join([str(environment.python), "-P", "-m", "neargpu"])
        if command.is_symlink() or (command.exists() and _MARK.encode() not in command.read_bytes()):
            return [], f"{command} is not this installer's, and was left alone. Delete it and install again."
        command.parent.mkdir(parents=True, exist_ok=True)
        command.write_bytes(os.fsencode(f'#!/bin/sh\n{_MARK}\nexec {python} "$@"\n'))
        command.chmod(0o755)
        if not any(Path(entry).resolve() == command.parent.resolve() for entry in os.get_exec_path()):
            shell = Path(os.environ.get("SHELL", "")).name
            bash_file = "~/.bash_profile" if sys.platform == "darwin" else "~/.bashrc"
            file = {"zsh": "~/.zshrc", "bash": bash_file}.get(shell, "~/.profile")
            line = f"""echo 'export PATH="$HOME/.local/bin:$PATH"' >> {file}"""
            line = "fish_add_path ~/.local/bin" if shell == "fish" else line
            return [command], f"~/.local/bin is not on your PATH. Run this, and open a new terminal:\n  {line}"
        if (found := shutil.which("neargpu")) and not command.samefile(found):
            return [command], f"Another `neargpu`, {found}, comes first on your PATH. This one is {command}."
        return [command], None

    def _forget_setup() -> None:
        """Only Windows keeps a list of what is installed."""

    def _how_to_rerun() -> str:
        return shlex.join(["sh", str(_root() / "install.sh")])


@contextlib.contextmanager
def _alone(root: Path) -> Iterator[None]:
    root.mkdir(parents=True, exist_ok=True)
    with (root / "install.lock").open("ab") as lock:
        try:
            _lock(lock)
        except OSError:
            raise Failure("Another installer of NearGPU is running. Wait for it to end.") from None
        yield


def _running(environment: Environment, force: bool) -> dict[str, Any]:
    """Ask the installed NearGPU what it is doing, and refuse to pull it from under anyone."""
    try:
        state: dict[str, Any] = environment.ask("Asking NearGPU", "setup", "state")
    except Failure:  # there is none, or it is broken
        return {}
    if state["window"]:
        raise Failure("NearGPU's window is open, perhaps in the tray. Quit it, and run this again.")
    if state["leases"] and not force:
        raise Failure("A program is borrowing from this machine. Wait for it to finish, or end it with --force.")
    return state


@contextlib.contextmanager
def _node_stopped(environment: Environment, state: dict[str, Any]) -> Iterator[None]:
    if state.get("node"):
        say("Stopping the node.")
        environment.neargpu("Stopping the node", "quit")
    try:
        yield
    finally:
        if state.get("node"):
            say("Starting the node again.")
            environment.neargpu("Starting the node", "setup", "resume", *["--unit"] * state["unit"])


def _add_engines(environment: Environment, packages: dict[str, list[str]]) -> list[str]:
    """Return what went wrong."""
    problems = []
    for name, arguments in packages.items():
        say(f"Installing {name}.")
        try:
            environment.pip(f"Installing {name}", "install", "--only-binary=:all:", *arguments)
        except Failure as failure:
            problems.append(str(failure))
    was_running, tried = environment.ask("Asking NearGPU", "setup", "state")["node"], set[str]()
    say("Looking for GPUs.")
    try:
        # The node that this starts stays off the network, so that no firewall asks about it in mid-install.
        while gpus := [
            gpu
            for gpu in environment.ask("Looking for GPUs", "gpus", "--json", NEARGPU_INTERFACE="127.0.0.1")
            if gpu["installable"] and gpu["kind"] != "cpu" and gpu["id"] not in tried
        ]:
            tried.add(gpus[0]["id"])
            say(f"Installing the engines that suit the {gpus[0]['name']}.")
            command = environment.python, "-P", "-m", "neargpu", "install", gpus[0]["id"]
            follow("Installing the GPU's engines", *command, every_line=True)
    except Failure as failure:
        problems.append(str(failure))
    finally:
        if not was_running:
            environment.neargpu("Stopping the node", "quit")
    return problems


def _keep_installer(checkout: Path, root: Path) -> None:
    """So that upgrading and removing need no checkout. Each is replaced whole, since a shell may be reading it."""
    for name in SCRIPTS:
        shutil.copyfile(checkout / "installer" / name, root / "partial")
        (root / "partial").replace(root / name)


def install(root: Path, receipt: Receipt, source: str, force: bool) -> list[str]:
    """Return what went wrong with the launcher or the engines. Any other failure leaves things as they were."""
    environment = Environment(root / "env")
    environment.recover()
    usable, problems = environment.works(), list[str]()
    _running(environment, force)
    with tempfile.TemporaryDirectory(prefix="neargpu-", ignore_cleanup_errors=True) as scratch:
        checkout = _checkout(source, receipt.ref, Path(scratch))
        say(f"Building NearGPU from {source}.")
        wheel = build_wheel(environment, checkout, Path(scratch)) if usable else None  # before any node is stopped
        with _node_stopped(environment, _running(environment, force)):
            with environment.undone_on_failure():
                if wheel is None:
                    say("Making an environment, with Python {}.{}.".format(*sys.version_info))
                    environment.create()
                    wheel = build_wheel(environment, checkout, Path(scratch))
                say(f"Installing it and its libraries in {root}. This can take some minutes.")
                # Forced, since a later commit may have the same version number.
                environment.pip("Installing NearGPU", "install", "--force-reinstall", "--no-deps", wheel)
                environment.pip("Installing its libraries", "install", "--prefer-binary", wheel)
                say("Trying it.")
                checked = environment.ask("Trying NearGPU", "setup", "check")
            _keep_installer(checkout, root)
            say("Adding the command and the launcher.")
            files, advice = _add_command(environment)
            try:
                files += environment.ask("Adding a launcher", "setup", "launcher")
            except Failure as failure:
                problems.append(str(failure))
            receipt.files = [*dict.fromkeys([*receipt.files, *map(str, files)])]
            receipt.save(root / "install.json")
            problems += _add_engines(environment, checked["packages"]) if receipt.engines else []
    say(f"\nNearGPU {checked['version']} is installed. Open it from your applications, or run `neargpu`.")
    for line in filter(None, [advice, *_last_words(checked, receipt, root)]):
        say(line)
    return problems


def _last_words(checked: dict[str, Any], receipt: Receipt, root: Path) -> Iterator[str | None]:
    yield checked["window"]
    yield checked.get("pytorch")  # an older NearGPU does not say
    if sys.platform == "win32":
        yield "Windows will ask whether Python may use the network. That is NearGPU: choose Allow."
    if sys.platform == "darwin":
        yield "macOS will ask whether NearGPU may find devices on the local network. Choose Allow."
    if checked["firewall"]:
        yield "If this machine is to lend, `neargpu firewall` prints the rules that let neighbours in."
    if (root / "uninstall.exe").exists():
        yield "To upgrade or to add PyTorch, run a setup program again. To remove NearGPU, use Settings, Apps."
    else:
        more = "" if receipt.engines else "to add PyTorch, add --engines; "
        yield f"To upgrade, run this; {more}to remove NearGPU, add --uninstall:\n  {_how_to_rerun()}"


def uninstall(root: Path, receipt: Receipt, force: bool) -> None:
    environment = Environment(root / "env")
    environment.recover()
    if state := _running(environment, force):
        environment.neargpu("Stopping the node", "quit")
        environment.neargpu("Ending its start at login and boot", "autostart", "--no-login", "--no-boot")
        for engines in Path(state["home"], "engines").glob("*"):  # they are layered on this environment
            if any(engines.glob("[Ll]ib/**/site-packages/neargpu-base.pth")):
                remove(engines)
    for file in map(Path, receipt.files):
        remove(file)
    _put_on_path(root / "bin", False)
    _forget_setup()
    environment.discard()
    say("NearGPU has been removed.")
    if not state:
        say("It no longer ran, so any start at login or boot is still there. docs/install.md says where those are.")
    elif Path(state["home"]).is_dir():
        say(f"Its pairings and settings are still in {state['home']}. Delete that folder to forget them.")


def _source(given: str | None, receipt: Receipt) -> str:
    beside = Path(__file__).resolve().parents[1]
    if given is None:
        given = str(beside) if (beside / "pyproject.toml").is_file() else receipt.source
    if not given:
        raise Failure("Give a checkout of NearGPU, or its git URL.")
    folder = os.path.expanduser(given := given.strip())  # noqa: PTH111
    return os.path.abspath(folder) if os.path.isdir(folder) else given  # noqa: PTH100, PTH112


def _wants_engines(chosen: bool | None, receipt: Receipt) -> bool:
    """A first installation asks, if there is anyone to answer."""
    if chosen is not None:
        return chosen
    if receipt.source or not (sys.stdin and sys.stdin.isatty() and sys.stdout.isatty()):
        return receipt.engines
    say("Running PyTorch programs and lending a GPU need large downloads. Chatting with a model does not.")
    with contextlib.suppress(EOFError):
        question = "Install PyTorch, and the engines for any GPU here? [Y/n] "
        while (answer := input(question).strip().lower()) not in _ANSWERS:
            say("Type y or n, and press Enter.")
        return _ANSWERS[answer]
    return True


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="install", description="Install or upgrade NearGPU for this user.")
    parser.add_argument("source", nargs="?", help="a checkout or a git URL; by default this checkout, or the last one")
    parser.add_argument("--ref", help="the branch, tag or commit to take from git")
    parser.add_argument(
        "--engines", action=argparse.BooleanOptionalAction, help="fetch PyTorch and the GPU's engines; remembered"
    )
    parser.add_argument("--force", action="store_true", help="go ahead even if that ends a borrower's lease")
    parser.add_argument("--uninstall", action="store_true", help="remove it, and keep the pairings and settings")
    return parser.parse_args()


def _perform(asked: argparse.Namespace, root: Path) -> None:
    if asked.uninstall and not root.exists():
        raise Failure(f"This installer has put no NearGPU in {root}, so there is nothing to remove.")
    if Path(sys.prefix).resolve() == (root / "env").resolve():
        raise Failure("This is NearGPU's own Python, which cannot replace itself. Deactivate it, and try again.")
    if "WindowsApps" in Path(sys.base_prefix).parts and not asked.uninstall:
        raise Failure(
            "The Microsoft Store's Python hides what it writes in AppData from other programs, so NearGPU would not "
            "start. Unset PYTHON and run install.ps1, which finds or fetches another, or use the setup program."
        )
    if os.environ.get("SUDO_USER") and Path.home() == Path("/root"):
        raise Failure("Under sudo this would install NearGPU for root. Run it as yourself.")
    with _alone(root):
        receipt, problems = Receipt.load(root / "install.json"), list[str]()
        if asked.uninstall:
            uninstall(root, receipt, asked.force)
        else:
            source = _source(asked.source, receipt)
            receipt.ref = asked.ref or (receipt.ref if asked.source is None and source == receipt.source else None)
            receipt.source, receipt.engines = source, _wants_engines(asked.engines, receipt)
            problems = install(root, receipt, source, asked.force)
    if asked.uninstall:
        shutil.rmtree(root, ignore_errors=True)
    if problems:
        say("\n".join(["", *problems, "NearGPU itself works. To try the rest again, run this again."]))
        sys.exit(3)


def main() -> None:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    try:
        _perform(_arguments(), _root())
    except Failure as failure:
        sys.exit(str(failure))
    except OSError as error:
        sys.exit(f"{error}\nCheck the permissions and the free disk space, and run this again.")
    except KeyboardInterrupt:
        sys.exit("Interrupted. Run this again to finish.")


if __name__ == "__main__":
    main()
