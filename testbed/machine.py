"""One user on one host, driven as a person would: through the command line, with real processes."""

import contextlib
import json
import os
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, ClassVar, TypeVar

import psutil

import neargpu
from neargpu.api import actions, records
from neargpu.control.client import Control
from neargpu.protocol.addresses import Address
from neargpu.protocol.terms import GAPS
from neargpu.store.pairings import Pairings

from .environments import CORES
from .forks import NEARGPU, Forks
from .patience import HANG_S, Patience

T = TypeVar("T")

_NAMES = ("lender", "laptop")


def until(condition: Callable[[], T | None], timeout: float | None = None) -> T:
    """Return the first true value of `condition`. Wait 20 s, or longer on a busy machine, or just for `timeout`."""
    patience = Patience(20) if timeout is None else Patience(timeout, by_the_clock=True)
    while not (value := condition()):
        time.sleep(patience.pause_s(value))
    return value


class Machine:
    """Without `inside`, which enters a host's namespace, the machine is confined to loopback."""

    address = "127.0.0.1"
    forks: ClassVar[Forks | None] = None  # the tests set it; benchmarks measure real starts

    def __init__(self, name: str, home: Path, inside: Callable[[], AbstractContextManager[None]] | None = None) -> None:
        self.name = name
        self.home = home
        self.inside = inside or contextlib.nullcontext
        self.node: subprocess.Popen[str] | None = None
        self.variables = {"NEARGPU_HOME": str(home), "NEARGPU_INTERFACE": "" if inside else "127.0.0.1"}
        self.log = home.with_suffix(".log")
        self._processes: list[subprocess.Popen[str]] = []

    def spawn(self, *command: str | Path, **options: Any) -> subprocess.Popen[str]:
        inherited = {name: value for name, value in os.environ.items() if name not in ("VIRTUAL_ENV", "CONDA_PREFIX")}
        inherited.setdefault("NEARGPU_CORES", str(CORES))  # or each new home would compile its own, beside a benchmark
        options["env"] = inherited | self.variables | options.get("env", {})
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        popen = self.forks.popen if self.forks else subprocess.Popen
        with self.inside():
            process: subprocess.Popen[str] = popen(command, encoding="utf-8", **pipes | options)
        self._processes.append(process)
        return process

    def attempt(self, *arguments: str | Path, typed: str = "", **options: Any) -> subprocess.CompletedProcess[str]:
        process = self.spawn(*NEARGPU, *arguments, **options)
        out, errors = process.communicate(typed, timeout=HANG_S)
        return subprocess.CompletedProcess(arguments, process.returncode, out, errors)

    def cli(self, *arguments: str | Path, **options: Any) -> str:
        result = self.attempt(*arguments, **options)
        if result.returncode:
            raise RuntimeError(f"neargpu {arguments} on {self.name} gave {result.returncode}: {result.stderr}")
        return result.stdout

    def json(self, command: str) -> Any:
        return json.loads(self.cli(command, "--json"))

    def ask(self, action: actions.Action[T]) -> T:
        with self.inside():
            return Control(self.home)(action)

    def running(self) -> bool:
        with self.inside():
            return Control(self.home).running()

    def start(self, *options: str, **how: Any) -> "Machine":
        self.log.parent.mkdir(parents=True, exist_ok=True)
        with self.log.open("a") as log:
            command = [*NEARGPU, "serve", f"--name={self.name}", *options]
            node = self.node = self.spawn(*command, stdout=log, stderr=log, **how)
        until(lambda: self.running() or node.poll() is not None)
        if node.poll() is not None:
            raise RuntimeError(self.log.read_text())
        return self

    def stop(self) -> None:
        with self.inside():
            Control(self.home).stop()
        if self.node is not None:
            self.node.wait(HANG_S)

    def peer(self, name: str) -> records.Peer | None:
        return next((peer for peer in self.ask(actions.GetSnapshot()).peers if peer.name == name), None)

    def pair_with(self, lender: "Machine") -> None:
        exchange = self.ask(actions.StartPairing(lender.ask(actions.Invite())))
        until(lambda: self.ask(actions.GetPairing(exchange.id)).state == "paired")

    def attach_to(self, lender: "Machine", device: str = "cpu") -> None:
        lender.ask(actions.Share(device, agree=[*GAPS]))
        self.pair_with(lender)
        self.ask(actions.Attach(f"{lender.ask(actions.GetStatus()).id}/{device}"))

    def reach_lender_at(self, address: Address) -> None:
        """Send this machine's programs through a proxy. Its node is stopped, or it would find the direct way."""
        self.stop()
        with Pairings.edit(self.home) as pairings:
            pairings.lenders[0].addresses = [address]

    @contextlib.contextmanager
    def borrow(self, target: str | None = None, **options: Any) -> Iterator[neargpu.Gpu]:
        """Borrow in this very process, as a program on this machine."""
        with self.inside():
            with self._as_its_user():
                gpu = neargpu.borrow(target, **options)
            with gpu:
                yield gpu

    def activate(self) -> None:
        """Make "cuda" mean this machine's attached device in this very process, for good."""
        import torch

        with self._as_its_user():
            neargpu.activate()
            torch.cuda.init()

    @contextlib.contextmanager
    def _as_its_user(self) -> Iterator[None]:
        before = os.environ.copy()
        os.environ.update(self.variables)
        try:
            yield
        finally:
            os.environ.clear()
            os.environ.update(before)

    def close(self) -> None:
        for process in self._processes:
            if process.poll() is None:
                psutil.Process(process.pid).resume()
                process.terminate()
        with contextlib.suppress(neargpu.Error):
            self.stop()  # a node that some command started
        for process in self._processes:
            with process, contextlib.suppress(subprocess.TimeoutExpired):
                try:
                    process.wait(10)
                finally:
                    process.kill()


@contextlib.contextmanager
def attached_pair(folder: Path, device: str) -> Iterator[tuple[Machine, Machine]]:
    """Start a lender and a borrower on loopback."""
    with contextlib.ExitStack() as stack:
        lender, laptop = (stack.enter_context(contextlib.closing(Machine(name, folder / name))) for name in _NAMES)
        laptop.start().attach_to(lender.start("--port", "0"), device)
        yield lender, laptop
