"""Sets up what the tests need, runs them with the linters, and says what could not run on this machine.

    tests/run                     everything
    tests/run tests/cli -k pair   some tests; any other argument is pytest's
    tests/run --torch 2.10        the PyTorch tests on that version; 2.10:2.16 borrows with one and lends with the other
    tests/run --torch all         each supported version, and the oldest and the newest mixed both ways

It installs into .venv and .ci/cache, and nothing into the system.
"""

import argparse
import contextlib
import os
import shutil
import signal
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

from . import environments, hollow
from .environments import CACHE, MAIN, NEWEST, ROOT, TORCH_VERSIONS, python_of, torch_environment, torch_folder
from .models import NO_CHAT

_LOGS = CACHE / "logs"
_PACKAGES = ROOT / "testbed" / "debian-packages.txt"
_PROGRAMS = [
    f"tests/client/pytorch/test_{name}.py"
    for name in (
        "distributed",
        "errors",
        "lender_returns",
        "libraries",
        "outside_libraries",
        "processes",
        "saving",
        "versions",
    )
]
_IN_PROCESS = ["tests/client/pytorch", *(f"--ignore={path}" for path in _PROGRAMS)]
_QUICK_SLICE = [f"tests/client/pytorch/test_{name}.py" for name in ("training", "cuda_functions")]
_WITHOUT_CORES = [  # all but the slowest
    *_IN_PROCESS,
    *(
        f"--ignore=tests/client/pytorch/test_{name}.py"
        for name in ("cores", "compile", "cuda_functions", "interchange")
    ),
]

# Some run side by side, since much of their time is spent waiting. Each has a network namespace of its own.
_SIDE_BY_SIDE = 2 * (os.cpu_count() or 1) + 1
_PARTS = {  # the longest start first
    "lan": ["tests/lan", "tests/models"],
    "window-and-fuzz": ["tests/ui", "tests/fuzz"],
    "room": ["tests/room"],
    "pytorch-programs": _PROGRAMS,
    "pytorch": _IN_PROCESS,
    "node": ["tests/broker", "tests/node", "tests/cli"],
    "hollow": ["tests/hollow"],
    "engines": ["tests/worker/engines", "tests/exact", "tests/client/checks", "tests/client/kernels"],
    "pool": ["tests/pool"],
}


class Part(NamedTuple):
    name: str
    commands: list[list[str | Path]]
    variables: dict[str, str]

    @property
    def log(self) -> Path:
        return _LOGS / f"{self.name}.log"


def _pytest(name: str, arguments: list[str], folder: Path = MAIN, marked: str = "not calm", **variables: str) -> Part:
    options = ["-q", "-p", "no:cacheprovider", "-m", f"({marked}) and not gpu", f"--junitxml={_LOGS / name}.xml"]
    if environments.is_ready(environments.OTHER):
        variables["NEARGPU_TEST_OTHER_PYTHON"] = str(environments.OTHER)
    return Part(name, [[python_of(folder), "-m", "pytest", *options, *arguments]], variables)


def _lint() -> Part:
    tools, source = (
        python_of(MAIN).parent,
        ["app", "installer/install.py", "installer/package.py", "installer/windows.py"],
    )
    ruff: list[list[str | Path]] = [[tools / "ruff", "check", "."], [tools / "ruff", "format", "--check", "."]]
    mypy = [tools / "mypy", "--strict", "--cache-dir", os.devnull, *source, "--platform"]
    return Part(
        "lint", [*ruff, *([*mypy, each] for each in ("linux", "win32", "darwin")), [tools / "lint-imports"]], {}
    )


def _everything() -> Iterator[list[Part]]:
    """Yield groups of parts. A group has the machine to itself."""
    rest = [f"--ignore={path}" for paths in _PARTS.values() for path in paths if not path.startswith("-")]
    parts = [_pytest(name, arguments) for name, arguments in ({"rest": rest} | _PARTS).items()]
    parts += [_lint(), _pytest("pytorch-in-python", _WITHOUT_CORES, NEARGPU_CORES="off")]
    if environments.is_ready(torch_folder(NEWEST)):
        parts.append(_pytest(f"pytorch-{NEWEST}", _QUICK_SLICE, torch_folder(NEWEST)))
    yield parts
    calm = [path for path in sorted(ROOT.glob("tests/**/test_*.py")) if "mark.calm" in path.read_text("utf-8")]
    yield [_pytest("calm", [*map(str, calm)], marked="calm")]  # they compare times


def _on_versions(choices: list[str], python: str | None, arguments: list[str]) -> Iterator[list[Part]]:
    for choice in choices:
        borrower, lender = (torch_environment(version, python) for version in (choice.split(":") * 2)[:2])
        for folder in (borrower, lender):
            environments.cores(python_of(folder))
        lending = {"NEARGPU_TEST_LENDER_PYTHON": str(python_of(lender))} if lender != borrower else {}
        halves = {"": arguments} if arguments else {"": _IN_PROCESS, "-programs": _PROGRAMS}
        name = f"pytorch-{choice.replace(':', '-from-')}"
        yield [_pytest(name + half, paths, borrower, "calm or not calm", **lending) for half, paths in halves.items()]


def _set_up(for_everything: bool) -> list[str]:
    """Return what could not be set up, and why."""
    environments.cores(python_of(environments.main_environment()))

    def cuda() -> None:
        python = python_of(torch_environment(NEWEST))
        environments.cores(python)
        if not hollow.unsupported():
            for package, release in environments.OUTSIDE_LIBRARIES.items():
                environments.unpacked(package, release)
            hollow.build_cuda(str(python))

    def models() -> None:
        downloaded = subprocess.check_output([python_of(MAIN), "-m", "testbed.models"], cwd=ROOT, text=True)
        if for_everything:
            environments.gguf_models(downloaded.split())
            for folder in (environments.LLAMA, environments.OLLAMA):
                environments.from_conda(folder)

    steps: dict[str, Callable[[], object]] = {"the models": models}
    if for_everything:
        steps |= {f"PyTorch {NEWEST}, for the hollow GPU": cuda, "a second Python": environments.other_python}
    with ThreadPoolExecutor() as threads:
        failures = {what: threads.submit(step) for what, step in steps.items()}
    return [f"Setting up {what} failed: {error}" for what, each in failures.items() if (error := each.exception())]


def _run(parts: list[Part]) -> list[Part]:
    """Return those that failed."""
    running: list[subprocess.Popen[bytes]] = []
    stopping = False

    def passes(part: Part) -> bool:
        started, codes = time.monotonic(), []
        with part.log.open("wb") as log:
            for command in part.commands:
                if stopping:
                    return False
                # Linux shares the cores out by session, and each worker has one. So each part gets one too.
                how = {"cwd": ROOT, "env": variables | part.variables, "start_new_session": True}
                output = None if len(parts) == 1 and part.name == "chosen" else log
                running.append(process := subprocess.Popen(command, stdout=output, stderr=output, **how))
                codes.append(process.wait())
        print(f"{'FAILED' if any(codes) else 'passed'}: {part.name}, in {time.monotonic() - started:.0f} s", flush=True)
        return not any(codes)

    variables = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    if len(parts) > 1:
        variables.setdefault("OMP_NUM_THREADS", "1")  # PyTorch's threads would spin for a core that another part has
        variables["NEARGPU_TEST_CROWDED"] = "1"
    with ThreadPoolExecutor(_SIDE_BY_SIDE) as threads:
        try:
            return [part for part, passed in zip(parts, threads.map(passes, parts), strict=True) if not passed]
        finally:
            stopping = True
            for process in running:
                if process.poll() is None:
                    with contextlib.suppress(ProcessLookupError):
                        process.send_signal(signal.SIGINT) if os.name != "nt" else process.terminate()


def _outcomes() -> tuple[Counter[str], Counter[str]]:
    """Count the tests by outcome, and those that were skipped by their reason."""
    outcomes, reasons = Counter[str](), Counter[str]()
    for case in (case for path in _LOGS.glob("*.xml") for case in ElementTree.parse(path).iter("testcase")):
        if (skipped := case.find("skipped")) is not None:
            reasons[(skipped.text or "").rpartition(": ")[2].strip("')") or skipped.get("message", "")] += 1
        failed = case.find("failure") is not None or case.find("error") is not None
        outcomes["failed" if failed else "passed" if skipped is None else "skipped"] += 1
    return outcomes, reasons


def _missing_packages() -> list[str]:
    wanted = _PACKAGES.read_text().split() if shutil.which("dpkg") else []
    return [name for name in wanted if subprocess.run(["dpkg", "-s", name], capture_output=True).returncode]


def _version_choice(text: str) -> list[str]:
    oldest = TORCH_VERSIONS[0]
    if text == "all":
        return [*TORCH_VERSIONS, f"{oldest}:{NEWEST}", f"{NEWEST}:{oldest}"]
    if text.count(":") > 1 or not set(text.split(":")) <= set(TORCH_VERSIONS):
        raise argparse.ArgumentTypeError(f"give all, one of {', '.join(TORCH_VERSIONS)}, or two with a colon between")
    return [text]


def main() -> None:
    parser = argparse.ArgumentParser(
        "tests/run", description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("--torch", type=_version_choice, action="extend", default=[], metavar="VERSION")
    parser.add_argument("--python", metavar="PATH", help="the Python under --torch's environments")
    parser.add_argument("--setup", action="store_true", help="set up, and run nothing")
    parser.add_argument("--strict", action="store_true", help="fail if this machine lacks anything but a real GPU")
    options, arguments = parser.parse_known_args()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    try:
        lacking = _set_up(for_everything=not options.torch)
        if options.setup:
            sys.exit("\n".join(lacking) or None)
        shutil.rmtree(_LOGS, ignore_errors=True)
        _LOGS.mkdir()
        if options.torch:
            groups = _on_versions(options.torch, options.python, arguments)
        else:
            groups = iter([[_pytest("chosen", arguments, marked="calm or not calm")]]) if arguments else _everything()
        print(f"Running. The logs are in {_LOGS.relative_to(ROOT)}.", flush=True)
        failed = [part for group in groups for part in _run(group)]
    except subprocess.CalledProcessError as error:
        sys.exit(f"Setting up failed: {error} Check the network and the free disk space, and try again.")
    except KeyboardInterrupt:
        sys.exit(130)
    for part in failed:
        print(f"\n== {part.name}\n{part.log.read_text('utf-8', 'replace')}")
    outcomes, reasons = _outcomes()
    print("\nNot run on this machine:\n  the tests that need a real GPU, which .ci/gpu runs")
    for line in [*(f"{count} tests: {reason}" for reason, count in reasons.most_common()), *lacking]:
        print(f"  {line}")
    if reasons and (packages := _missing_packages()):
        print(f"Some of those need: sudo apt install --no-install-recommends {' '.join(packages)}")
    print(f"\n{outcomes['passed']} passed, {outcomes['failed']} failed, {outcomes['skipped']} skipped")
    sys.exit(bool(failed or (options.strict and (reasons.keys() - {NO_CHAT} or lacking))))


if __name__ == "__main__":
    main()
