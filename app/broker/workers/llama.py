"""llama.cpp's server: what one build of it offers, and the only commands that it is ever given."""

import os
import re
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

from ...errors import BadInput
from ...protocol.limits import MAX_STREAMS, WORKER_START_S
from ...protocol.models import ALIAS, Load
from ...system import expanded
from ...text import plain_text

_LISTED = re.compile(r"^\s+([A-Za-z]+\d*): (.+) \((\d+) MiB, \d+ MiB free\)\s*$", re.MULTILINE)
_ESTIMATED = re.compile(r"(\w+) (\d+) (\d+) (\d+)")  # a device, and MiB of weights, context and scratch
_FOLDERS = ("", "bin", "Library/bin", "build/bin")

# Each is given in the first spelling that a build knows, if it knows any.
_NO_MAPPING = (["--load-mode", "none"], ["--no-mmap"])  # a mapped file would escape the memory limit
_ALWAYS = (
    _NO_MAPPING,
    (["--offline"],),
    (["--no-ui"], ["--no-webui"]),
    (["--no-slots"],),
    (["--cache-ram", "0"],),
    (["--fit", "off"],),
    (["--jinja"],),
)


def listed_devices(output: str) -> dict[str, str]:
    return {key: name for key, name, _ in _LISTED.findall(output)}


def estimated_bytes(lines: list[str], on_gpu: bool) -> int | None:
    """Read llama-fit-params' answer."""
    rows = [row for line in lines if (row := _ESTIMATED.fullmatch(line)) and not (on_gpu and row[1] == "Host")]
    return sum(int(size) for row in rows for size in row.groups()[1:]) * 2**20 or None


def _output(program: str, option: str) -> str:
    try:
        done = subprocess.run([program, option], stdin=subprocess.DEVNULL, capture_output=True, timeout=WORKER_START_S)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise BadInput(f"{program} does not start ({error}). Name a llama-server that does.") from None
    output = (done.stderr + done.stdout).decode(errors="replace")
    if done.returncode:
        said = plain_text(output.strip().rpartition("\n")[2], 300)
        raise BadInput(f"{program} fails on {option} ({said}). Name a recent llama-server that starts.")
    return output


@dataclass(frozen=True)
class Llama:
    server: str
    options: frozenset[str]
    devices: dict[str, str]  # the name of each GPU, by llama.cpp's own id for it
    memory: dict[str, int]  # of each, in bytes
    estimator: str | None  # llama-fit-params

    @classmethod
    def examine(cls, setting: str) -> "Llama":
        """Take the program, or a folder that has it."""
        given = expanded(setting.strip().strip("\"'"))
        folders = os.pathsep.join(str(given / each) for each in _FOLDERS)
        if (found := shutil.which("llama-server", path=folders) or shutil.which(given)) is None:
            raise BadInput(f"There is no llama-server at {given}. Give its path, or run `neargpu install`.")
        server = Path(found).resolve()
        options = frozenset(re.findall(r"--[a-z-]+", _output(str(server), "--help")))
        if not {"--threads-http", "--list-devices"} <= options or all(each[0] not in options for each in _NO_MAPPING):
            raise BadInput(f"{server} is not a llama-server that NearGPU knows. Run `neargpu install` for one.")
        listing = _output(str(server), "--list-devices")
        memory = {key: int(size) * 2**20 for key, _, size in _LISTED.findall(listing)}
        return cls(
            str(server), options, listed_devices(listing), memory, shutil.which("llama-fit-params", path=server.parent)
        )

    def _for_the_model(self, path: Path, load: Load, context: int, device: str | None) -> list[str]:
        batch = ["-b", str(context), "-ub", str(context)] * load.embeddings  # a text to embed must fit in one
        placing = ["-dev", device, "-ngl", "999"] if device else ["-dev", "none", "-ngl", "0"]
        return ["-m", f"./{path.name}", "-c", str(context * load.slots), "-np", str(load.slots), *batch, *placing]

    def estimating(self, path: Path, load: Load, context: int, device: str | None) -> list[str] | None:
        command = [self.estimator or "", *self._for_the_model(path, load, context, device), "--fit-print", "on"]
        return command if self.estimator else None

    def serving(self, path: Path, load: Load, context: int, device: str | None, port: int) -> list[str]:
        command = [self.server, *self._for_the_model(path, load, context, device), "--alias", ALIAS]
        for spellings in _ALWAYS:
            command += next((each for each in spellings if each[0] in self.options), [])
        if load.embeddings:
            command += ["--embeddings", *["--pooling", "mean"] * (not load.pools)]
        if (threads := os.environ.get("OMP_NUM_THREADS", "")).isdecimal():
            command += ["-t", threads]
        return [*command, "--threads-http", str(MAX_STREAMS + 2), "--host", "127.0.0.1", "--port", str(port)]
