"""Fuzzes the worker's core under AddressSanitizer: `python -m testbed.fuzz.core [ROUNDS]`. It needs g++.

First, well-formed calls with hostile handles, offsets and numbers go to a session with the core and to one without,
which must agree in every value, failure and byte counted. Then the core alone gets damaged batches and templates.
"""

import contextlib
import functools
import os
import random
import subprocess
import sys
import warnings
from pathlib import Path
from typing import Any

import torch

from neargpu.cores.builds import WORKER, Core, compiler
from neargpu.errors import ProtocolError
from neargpu.protocol.codec import encode
from neargpu.protocol.devices import Device
from neargpu.protocol.lease import Call, Command, Define, Fetch, Free, Spec, Synchronize, Upload, join_commands
from neargpu.protocol.ops.graphs import Constant, Graph, Step
from neargpu.protocol.ops.tensors import CONSTANT, HOST, LIST, NUMBER, TENSOR
from neargpu.worker.permit import Permit
from neargpu.worker.session import Session
from neargpu.worker.start import start_engine

from ..environments import CORES
from ..workers import lone_budget

_WHOLE, _PART = Spec("float32", (4, 4), (4, 1)), Spec("float32", (2, 2), (2, 1))
_ODD_NUMBERS = [-4, 1, 3, 4, 44, 48, 52, 64, 2**31, 2**62, 2**63 - 1, -(2**63), 2**64 - 1, 0.5, float("inf"), True]
_SETTINGS = ["float32", False, False, *[True] * 4, False, [LIST], True, False, False, False]
_SETTINGS += [[LIST, True, True], [LIST, True, True], "none", "tf32", "tf32"]


def _tensor(shape: tuple[int, ...] = (2, 2), strides: tuple[int, ...] = (4, 1), dtype: str = "float32") -> list[Any]:
    return [TENSOR, dtype, [*shape], [*strides], 0]


def _define(name: str, args: list[Any], results: list[Spec], written: int = 0, **kwargs: Any) -> Define:
    return Define(0, "torch", name, args, kwargs, results, [0] * written)


def _templates() -> list[tuple[Define, int, list[Any]]]:
    """Return each with how many inputs it takes, and numbers that suit it."""
    small, whole = _tensor(), _tensor((4, 4))
    product = _define("mm", [whole, whole], [_WHOLE])
    parts = [_define("device.settings", _SETTINGS, []), product, Constant(_WHOLE, bytes(64))]
    steps = [Step(0, [], []), Step(2, [], []), Step(1, [0, 0], [0, 0]), Step(1, [1, 2], [0, 0])]
    forward = encode(Graph(1, 0, parts, steps, [3], [2]))
    backward = encode(Graph(0, 1, parts, [steps[0], steps[2]], [1], []))
    return [
        (_define("storage.new", [], [_WHOLE]), 0, []),
        (product, 2, [0, 0]),
        (_define("add.Tensor", [small, small], [_PART], alpha=[NUMBER]), 2, [4, 8, 2]),
        (_define("mul.Tensor", [whole, [HOST, "float64", []]], [_WHOLE]), 1, [0, 0.5]),
        (_define("add_.Tensor", [small, [NUMBER]], [], 1), 1, [20, 1.5]),
        (_define("zero_", [whole], [], 1), 1, [0]),
        (_define("cat", [[LIST, _tensor((2, 4)), _tensor((0, 4)), _tensor((2, 4))]], [_WHOLE]), 2, [0, 32]),
        (_define("_to_copy", [_tensor(dtype="uint8")], [_PART], dtype=[CONSTANT, "float32"]), 1, [3]),
        (_define("index_select", [whole, 0, _tensor((4,), (1,), "int64")], [_WHOLE]), 2, [0, 0]),
        (_define("_foreach_neg", [[LIST, small, small]], [_PART, _PART]), 2, [0, 4]),
        (_define("graph.run", [forward], [_WHOLE, Spec("uint8", (1,), (1,))]), 1, [False]),
        (_define("graph.run", [backward], [_WHOLE]), 1, [True]),
    ]


class Fuzzer:
    def __init__(self, core: Path, seed: int) -> None:
        start = functools.partial(start_engine, Permit("den"), Device(id="cpu", name="CPU", kind="cpu"))
        self.compiled = Session(functools.partial(start, core=str(core)), "den", lone_budget(2**24))
        self.plain = Session(start, "den", lone_budget(2**24))
        self.core = self.compiled.engine("torch").core
        self._random, self._templates, self._next = random.Random(seed), _templates(), 10
        for slot, (define, _, _) in enumerate(self._templates):
            define.slot = slot

    def _batch(self) -> tuple[list[Command], list[int]]:
        """Return commands, and every handle that they may make."""
        chance, first = self._random, self._next
        commands: list[Command] = [Upload(first, "torch", _WHOLE, torch.eye(4).numpy().tobytes())]
        commands += [define for define, _, _ in self._templates if chance.random() < 0.02 or first == 10]
        made, self._next = [first], first + 1
        for _ in range(12):
            define, count, usual = chance.choice(self._templates)
            numbers = [chance.choice(_ODD_NUMBERS) if chance.random() < 0.04 else each for each in usual]
            frees = tuple(chance.choices(made, k=chance.random() < 0.1))
            commands.append(Call(define.slot, chance.choices(made, k=count), numbers, self._next, frees))
            made += range(self._next, self._next + len(define.results or ()))
            self._next += 2
        return commands, made

    def compare(self) -> int:
        """Return how many handles the core was left with."""
        (commands, made), seen = self._batch(), []
        for session in (self.compiled, self.plain):
            session.execute_encoded(join_commands([*map(encode, commands)]))
            held, used, failures = self.core.count if self.core else 0, session.budget.used, []
            while failure := session.answer(1, Synchronize())[0].failure:
                failures.append(failure.message.partition(" ")[0])
            replies = [session.answer(1, Fetch(handle, "torch"))[0] for handle in made]
            failed = [*dict.fromkeys(failures)]  # a refusal is repeated if its words differ, as the core's may
            seen.append((held, (used, failed, [(reply.data, reply.failure is None) for reply in replies])))
            session.execute_encoded(join_commands([encode(Free(made))]))
            assert session.budget.used == 0, commands
        assert seen[0][1] == seen[1][1], (commands, seen)
        return seen[0][0]

    def _damaged(self, data: bytes) -> bytes:
        chance, changed = self._random, bytearray(data)
        for _ in range(chance.randint(1, 3)):
            at = chance.randrange(len(changed) + 1)
            other = chance.choice(
                [chance.randbytes(1), encode(chance.choice(_ODD_NUMBERS)), b"\xdd\x7f\xff\xff\xff", b""]
            )
            changed[at : at + chance.choice([0, 1, 1, 1, 9, len(data)])] = other
        return bytes(changed)

    def damage(self) -> None:
        """The core also gets templates that Python has not checked, which never happens in a worker."""
        assert self.core is not None
        (commands, made), define = self._batch(), self._random.choice(self._templates)[0]
        batch = join_commands([*map(encode, commands)])
        self.core.define(define.slot, self._damaged(encode(define)), 0, False)
        for data in (batch, self._damaged(batch)):
            with contextlib.suppress(ProtocolError):
                self.compiled.execute_encoded(data)
        self.core.define(define.slot, encode(define), 0, False)
        self.compiled.execute([Free(made)])


def _under_the_sanitizer(rounds: str) -> int:
    core = Core(WORKER, str(torch.__version__), torch.__path__[0], Path())
    build = CORES / f"sanitized-{core.file_name}"
    if not core.build(build, "-fsanitize=address", "-O1"):
        sys.exit(f"The core could not be built. {build.with_suffix('.failed')} says why.")
    asked = ([compiler() or "g++", f"-print-file-name={name}"] for name in ("libasan.so", "libstdc++.so"))
    variables = {
        "LD_PRELOAD": " ".join(subprocess.check_output(each, text=True).strip() for each in asked),
        "ASAN_OPTIONS": "detect_leaks=0:allocator_may_return_null=1:max_allocation_size_mb=256",
        "PYTHONMALLOC": "malloc",  # so that it knows where a batch ends
        "OMP_NUM_THREADS": "1",
    }
    return subprocess.run([sys.executable, "-m", __spec__.name, rounds, build], env=os.environ | variables).returncode


def main() -> None:
    rounds = sys.argv[1] if sys.argv[1:] else "50000"
    if not sys.argv[2:]:
        sys.exit(_under_the_sanitizer(rounds))
    warnings.simplefilter("ignore")
    fuzzer = Fuzzer(Path(sys.argv[2]), seed=0)
    held = sum(fuzzer.compare() for _ in range(int(rounds)))
    for _ in range(int(rounds)):
        fuzzer.damage()
    print(f"{int(rounds):,} batches agreed, with {held:,} results from the core. As many damaged ones did no harm.")


if __name__ == "__main__":
    main()
