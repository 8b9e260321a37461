"""Runs each library's program natively on the CPU and then through a lease, and compares what they print.

The first run installs the libraries' newest versions, some 8 GB, in .ci/cache/libraries.
"""

import argparse
import contextlib
import json
import math
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from neargpu.api.actions import ChangePreferences

from .. import environments
from ..hollow.lender import fit_card
from ..machine import NEARGPU, Machine
from ..namespaces import leave_the_network

_LIMIT_S = 300
_TOLERANCE = 1e-4  # relative
_QUIET = {
    **dict.fromkeys(("HF_HUB_OFFLINE", "HF_HUB_DISABLE_TELEMETRY", "YOLO_OFFLINE", "OMP_NUM_THREADS"), "1"),
    "KERAS_BACKEND": "torch",
}


class Check(NamedTuple):
    file: str  # in programs/, which has a function of the check's name
    packages: str
    ranks: int = 0  # under torchrun
    by_values: bool = False  # it goes on by what the device computes, and so stops part-way on the hollow GPU


CHECKS = {
    "ultralytics": Check("vision", "ultralytics", by_values=True),
    "detector": Check("vision", "torchvision"),
    "timm": Check("vision", "timm"),
    "diffusers": Check("vision", "diffusers"),
    "kornia": Check("vision", "kornia"),
    "monai": Check("vision", "monai"),
    "open_clip": Check("vision", "open_clip_torch"),
    "qlora": Check("language", "trl peft bitsandbytes"),
    "experts": Check("language", "transformers"),
    "sentences": Check("language", "sentence-transformers"),
    "whisper": Check("language", "openai-whisper", by_values=True),
    "accelerate": Check("training", "accelerate", ranks=1),
    "lightning": Check("training", "lightning"),
    "fastai": Check("training", "fastai"),
    "keras": Check("training", "keras"),
    "geometric": Check("training", "torch_geometric", by_values=True),
    "baselines": Check("training", "stable-baselines3"),
    "gpytorch": Check("training", "gpytorch"),
    "onnx": Check("training", "onnx onnxruntime"),
}


def _printed(machine: Machine, folder: Path, *command: str | Path) -> list[float] | str:
    """Return a program's numbers, or why it gave none."""
    variables = _QUIET | {"YOLO_CONFIG_DIR": str(folder), "KERAS_HOME": str(folder)}
    process = machine.spawn(*command, cwd=folder, env=variables)
    try:
        _, errors = process.communicate(timeout=_LIMIT_S)
    except subprocess.TimeoutExpired:
        process.kill()
        return "it did not end"
    if process.returncode:
        return errors.partition("\nNearGPU: ")[0][-3000:]
    return [float(each) for each in json.loads((folder / "numbers.json").read_text())]


def _difference(wanted: list[float], got: list[float]) -> float:
    if not wanted or len(wanted) != len(got) or not all(map(math.isfinite, wanted + got)):
        return math.inf
    return max(abs(one - other) / max(abs(one), 1e-3) for one, other in zip(wanted, got, strict=True))


def _check(name: str, laptop: Machine, python: Path, folder: Path, hollow: bool) -> tuple[bool, str]:
    check, report = CHECKS[name], folder / "report.json"
    if hollow and check.by_values:
        return True, "not tried, since it needs values"
    launcher = ["-m", "torch.distributed.run", f"--nproc-per-node={check.ranks}"] if check.ranks else []
    program = [python, *launcher, "run.py", check.file, name]
    wanted = [] if hollow else _printed(laptop, folder, *program, "cpu")
    if isinstance(wanted, str):
        return False, f"fails without NearGPU too:\n{wanted}"
    got = _printed(laptop, folder, *NEARGPU, "run", "--report", report, *program, "cuda")
    if isinstance(got, str):
        return False, f"FAILS:\n{got}"
    figures = json.loads(report.read_text())
    here = ", ".join(each["name"] for each in figures["local_operators"])
    cost = f"{figures['ops']:,} calls, {figures['waits']:,} waits{here and f'; on this machine: {here}'}"
    if hollow:
        return figures["ops"] > 0, f"runs; {cost}"
    agrees = (difference := _difference(wanted, got)) <= _TOLERANCE and figures["ops"] > 0
    return agrees, f"{'agrees' if agrees else f'DIFFERS, {got} for {wanted},'} within {difference:.0e}; {cost}"


def _versions(python: Path, packages: str) -> str:
    program = "import sys, importlib.metadata as m; print(*(f'{p} {m.version(p)}' for p in sys.argv[1:]), sep=', ')"
    return subprocess.check_output([python, "-c", program, *packages.split()], text=True).strip()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"default: all of {', '.join(CHECKS)}")
    parser.add_argument("--python", type=Path, help="an interpreter that has the libraries already")
    parser.add_argument("--hollow", action="store_true", help="lend the hollow GPU, and check only that each runs")
    options = parser.parse_args()
    if unknown := set(options.names) - set(CHECKS):
        parser.error(f"there is no check called {', '.join(unknown)}")
    packages = " ".join(check.packages for check in CHECKS.values()).split()
    python = (options.python or environments.python_of(environments.libraries_environment(packages))).absolute()
    print(_versions(python, "torch"), flush=True)
    passed = []
    environments.use_cores(python)
    with tempfile.TemporaryDirectory() as name, contextlib.ExitStack() as stack:
        den, laptop = (stack.enter_context(contextlib.closing(Machine(n, Path(name, n)))) for n in ("den", "laptop"))
        den.variables |= _QUIET
        if options.hollow:
            fit_card(den, python, blank=True)
        leave_the_network()
        den.start("--port", "0").ask(ChangePreferences(worker_python=str(python)))
        laptop.start().attach_to(den, "cuda:0" if options.hollow else "cpu")
        for each in options.names or CHECKS:
            folder = shutil.copytree(Path(__file__).with_name("programs"), Path(name, "programs", each))
            good, outcome = _check(each, laptop, python, folder, options.hollow)
            print(f"{each} ({_versions(python, CHECKS[each].packages)}): {outcome}", flush=True)
            passed.append(good)
    sys.exit(not all(passed))


main()
