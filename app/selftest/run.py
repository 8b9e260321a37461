"""The self-test from start to end. Its programs run one after another, so that none slows another down."""

import contextlib
import platform
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Generator, Iterator

import msgspec

from ..api.actions import GetGpus, Share
from ..api.selftest import Progress, SelfTest
from ..control.client import SHARE_S, Control
from ..control.loopback import attach, two_nodes
from ..environments.interpreters import environment_for, find_python
from ..environments.variables import ACTIVE, DETERMINISTIC, REPORT, SYNC, TARGET
from ..errors import BadInput, Error, SetupError
from ..protocol.devices import ARRAYS, TORCH, Device, find_device
from ..protocol.terms import GAPS
from ..store.files import home
from ..store.settings import Settings
from .judging import judge
from .privacy import anonymous
from .program import Orders
from .records import BORROWED, CPU, DIRECT, LIMIT_BYTES, Begun, Record

_PROGRAM_S = 300.0  # a first start on a GPU compiles its kernels
_CAN_BE_LIMITED = ("cuda", "rocm", "xpu")  # directly, by their allocators


class _Run:
    def __init__(self, found: SelfTest, device: Device, lender: Control, borrower: Control) -> None:
        self._found, self._device, self._lender, self._borrower = found, device, lender, borrower
        chosen = Settings.load(lender.home).worker_python
        self._python = find_python(chosen) if chosen else sys.executable
        self._records: dict[str, dict[str, Record]] = defaultdict(dict)  # by title, and then by side

    def steps(self) -> Iterator[tuple[str, float]]:
        device = self._device
        place = {"cpu": "cpu", "cuda": "cuda:0", "webgpu": "cpu"}.get(device.kind, device.id.replace("rocm", "cuda"))
        yield "Computing directly, and on the CPU", 0.15
        self._run({DIRECT: place, CPU: "cpu"})
        yield "Computing through a lease", 0.5
        self._run({BORROWED: "cuda"})
        self._judge()
        yield "Running out of memory", 0.85
        if device.kind in _CAN_BE_LIMITED:
            self._run({DIRECT: place}, memory=True)
        limit = min(LIMIT_BYTES, device.memory_total or LIMIT_BYTES)
        self._lender(Share(device.id, str(limit), agree=[*GAPS]), SHARE_S)
        self._run({BORROWED: "cuda"}, memory=True)
        self._judge()

    def _judge(self) -> None:
        self._found.rows += [judge(title, sides) for title, sides in self._records.items() if BORROWED in sides]
        self._records.clear()

    def _variables(self, borrowing: bool) -> dict[str, str]:
        variables = environment_for(self._python, self._lender.home) | {"NEARGPU_HOME": str(self._borrower.home)}
        for name in (TARGET, SYNC, DETERMINISTIC, REPORT):
            variables.pop(name, None)
        variables["TORCH_DISABLE_NATIVE_JIT"] = "1"  # as in a worker
        if borrowing:
            variables[ACTIVE] = " "
        elif self._device.kind == "cuda":
            variables["CUDA_VISIBLE_DEVICES"] = self._device.uuid or ""
        return variables

    def _run(self, sides: dict[str, str], memory: bool = False) -> None:
        """Run the checks of `sides` in a program. One that it did not live to record fails, with its last words."""
        device, path = self._device, self._borrower.home / "records"
        engines = [each for each in (TORCH, device.engine_for(ARRAYS)) if each in device.engines]
        path.write_bytes(b"")
        orders = msgspec.json.encode(Orders(sides, engines, device.is_gpu, memory, str(path))).decode()
        command = [self._python, "-P", "-m", "neargpu.selftest.program", orders]
        try:
            ended = subprocess.run(
                command,
                env=self._variables(BORROWED in sides),
                stdin=subprocess.DEVNULL,
                capture_output=True,
                timeout=_PROGRAM_S,
            )
            last_words = ended.stderr.decode(errors="replace").strip().rpartition("\n")[2]
            cause = f"The program stopped with exit code {ended.returncode}. {last_words}"
        except subprocess.TimeoutExpired:
            cause = f"The program did not finish within {_PROGRAM_S:.0f} s."
        if not (lines := path.read_bytes().split(b"\n")[:-1]):
            raise SetupError(cause)
        begun = msgspec.json.decode(lines[0], type=Begun)
        self._found.software |= begun.software
        records = [msgspec.json.decode(line, type=Record) for line in lines[1:]]
        records += [Record(side, title, 0, error=cause) for side, title in begun.checks[len(records) :]]
        for record in records:
            self._records[record.title][record.side] = record


def _steps(found: SelfTest, wanted: str | None) -> Generator[tuple[str, float], None, None]:
    yield "Looking for devices", 0.0
    with two_nodes("selftest") as (lender, borrower):
        devices = lender(GetGpus())
        if (device := find_device(devices, wanted)) is None:
            raise BadInput(
                f"There is no device {wanted!r}. This machine has: {', '.join(each.id for each in devices)}."
            )
        found.device, found.kind, found.memory_total = device.name, device.kind, device.memory_total
        yield f"Trying {device.name} under the sandbox", 0.05
        device = lender(Share(device.id, agree=[*GAPS]), SHARE_S)  # to ourselves alone
        found.sandbox, found.problem = str(device.sandbox), device.problem
        attach(borrower, lender)
        yield from _Run(found, device, lender, borrower).steps()


def self_test(wanted: str | None, version: str) -> Iterator[Progress]:
    """Run the self-test, yielding its progress and last its outcome. No text names this machine or its user."""
    started, names = time.monotonic(), [Settings.load(home()).shown_name]
    system = f"{platform.system()} {platform.release()} {platform.machine()}"
    found = SelfTest(software={"NearGPU": version, "System": system, "Python": platform.python_version()})

    def told(step: str, share: float) -> Progress:
        def clean(text: str | None) -> str | None:
            return text and anonymous(text, names)

        found.sandbox, found.problem, found.failure = map(clean, (found.sandbox, found.problem, found.failure))
        for row in found.rows:
            row.detail = clean(row.detail)
        return Progress(step, share, found)

    try:
        with contextlib.closing(_steps(found, wanted)) as steps:
            for step in steps:
                yield told(*step)
    except BadInput:
        raise
    except Error as error:
        found.failure = str(error)
    found.seconds = round(time.monotonic() - started, 1)
    yield told("Done", 1.0)
