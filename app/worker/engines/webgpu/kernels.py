"""Compiles and launches a borrower's WGSL kernels, for as long as the owner allows them."""

import re
import weakref
from dataclasses import dataclass, field
from typing import Any

from ....errors import CompileException, OperationFailed, OutOfMemory, Unsupported
from ....protocol.lease import Define
from ....protocol.ops.webgpu import COMPILE, READ, UNIFORM, UNIFORM_WORDS, WRITE
from ....protocol.ops.wgsl import without_comments
from ...engine import Run
from ...permit import Permit
from .fusion import Fusion
from .pool import WORD
from .queue import GpuError, Pipeline
from .views import View

MAX_KERNELS = 256  # that the program holds at a time
MAX_BINDINGS = 16
_REMEMBERED = 32  # kernels that it has let go of, and sets of sizes that each has been launched with

_PLACE = re.compile(r"┌─ \w*:(\d+):(\d+)")
_LOOP = re.compile(r"\b(?:for|while|loop)\b")

# lavapipe gives a thread 65,535 turns for all of its loops. After that each loop runs once, and nothing says so.
_CHECK = "neargpu_check_loops();"
_CHECKER = """
@group(0) @binding({binding}) var<storage, read_write> neargpu_loops: array<u32>;
fn neargpu_check_loops() {{
    var state = 1u;
    loop {{
        state = state * 3u + 1u;
        if state >= neargpu_loops[1] {{ break; }}
    }}
    if state < neargpu_loops[1] {{ neargpu_loops[0] = 1u; }}
}}
"""
_UNTRIPPED = (0).to_bytes(WORD, "little") + (13).to_bytes(WORD, "little")  # which that loop reaches in two turns


@dataclass(eq=False)
class Kernel:
    pipeline: Pipeline
    bindings: str
    guarded: bool
    rehearsed: set[tuple[int, ...]] = field(default_factory=set)


def _explained(error: Exception, source: str) -> str:
    """Put wgpu's drawing of an error on one line."""
    error.__traceback__ = None  # wgpu leaves it in a cycle, which would hold the call's arrays
    text = str(error).partition("Caused by:")[2].strip().partition("\n")[2] or str(error)
    place = _PLACE.search(text)
    summary = re.sub(r"^Shader ('' )?\w+ error: ", "", " ".join(text.partition("┌─")[0].split()))
    if place is None:
        return summary[:600]
    notes = [note.strip() for note in re.findall(r"(?m)(?:\^ |^\s*= )(.+)$", text) if note.strip() not in summary]
    line = "".join(source.split("\n")[int(place[1]) - 1 :][:1]).strip()
    return f"line {place[1]}, column {place[2]}: {'; '.join([summary, *notes])[:600]}, in `{line[:200]}`"


def _guarded(source: str, entry: str, binding: int) -> str | None:
    """Have the entry point check, at each of its ends, that loops still run. None if the kernel has no loop."""
    code = without_comments(source)
    head = re.search(rf"\bfn\s+{re.escape(entry)}\b[^{{]*", code)
    if head is None or not _LOOP.search(code):
        return None
    depth, end = 0, len(code)
    for brace in re.compile(r"[{}]").finditer(code, head.end()):
        depth += 1 if brace[0] == "{" else -1
        if not depth:
            end = brace.start()
            break
    body = re.sub(r"\breturn\b", f"{_CHECK} return", code[head.end() + 1 : end])
    return f"{code[: head.end()]}{{ {{{body}}} {_CHECK} {code[end:]}{_CHECKER.format(binding=binding)}"


class Kernels:
    def __init__(self, fusion: Fusion, permit: Permit) -> None:
        self._fusion = fusion
        self._queue = fusion.queue
        self._permit = permit
        self._living: weakref.WeakValueDictionary[tuple[str, str, str], Kernel] = weakref.WeakValueDictionary()
        self._recent: list[Kernel] = []
        self._loops = self._queue.create_buffer(len(_UNTRIPPED))
        self._queue.write(self._loops, 0, _UNTRIPPED)

    def prepare(self, define: Define) -> Run:
        if define.operation != COMPILE:
            return self._launch
        if [*map(type, define.args)] != [str] * 3:
            raise Unsupported("It takes a source, an entry point and the roles of its bindings.")
        source, entry, bindings = define.args
        if len(bindings) > MAX_BINDINGS or set(bindings) - {READ, WRITE, UNIFORM}:
            raise Unsupported(f"A kernel takes at most {MAX_BINDINGS} arrays and uniforms.")
        return lambda inputs, numbers: self._compile(source, entry, bindings)

    def _compile(self, source: str, entry: str, bindings: str) -> Kernel:
        self._permit.check_kernels()
        if kernel := self._living.get((source, entry, bindings)):
            return kernel
        if len(self._living) >= MAX_KERNELS:
            raise OutOfMemory(f"A lease holds at most {MAX_KERNELS} kernels. Drop some.")
        try:
            pipeline = self._queue.compile(source, entry, bindings)
            guarded = _guarded(source, entry, len(bindings)) if self._queue.stops_loops else None
            if guarded is not None:
                pipeline = self._queue.compile(guarded, entry, bindings + WRITE)
        except GpuError as error:
            raise CompileException(_explained(error, source)) from None
        kernel = self._living[source, entry, bindings] = Kernel(pipeline, bindings, guarded is not None)
        self._recent = [*self._recent[1 - _REMEMBERED :], kernel]
        return kernel

    def _launch(self, inputs: list[Any], numbers: list[Any]) -> tuple[()]:
        self._permit.check_kernels()
        kernel, *arrays = inputs
        if type(kernel) is not Kernel or not all(type(each) is View and each.size for each in arrays):
            raise Unsupported("It takes a kernel, and then arrays that are not empty.")
        roles, uniforms = kernel.bindings.replace(UNIFORM, ""), kernel.bindings.count(UNIFORM)
        words = all(type(each) is int and 0 <= each < 2**32 for each in numbers)
        if len(arrays) != len(roles) or len(numbers) != 3 + UNIFORM_WORDS * uniforms or not words:
            raise Unsupported("Its arguments do not fit its bindings.")
        if max(numbers[:3]) > self._queue.most_groups:
            raise Unsupported(f"It takes at most {self._queue.most_groups:,} workgroups along an axis. Use two axes.")
        if all(numbers[:3]):
            bound = self._bound(arrays, roles)
            written = [(array, used) for array, used, role in zip(arrays, bound, roles, strict=True) if role == WRITE]
            storages, fusion = [array.storage for array, _ in written], self._fusion
            befores = [
                fusion.computed(fusion.copy(used)) if array.storage in storages[:at] else None
                for at, (array, used) in enumerate(written)
            ]
            self._dispatch(kernel, bound, numbers)
            for (array, used), before in zip(written, befores, strict=True):
                if before is not None:
                    self._merge(array, used, before)
                elif used is not array:
                    fusion.assign(array, used)
        return ()

    def _merge(self, array: View, used: View, before: View) -> None:
        """Write back only what changed in a copy. The rest of it would undo what an earlier binding wrote."""
        fusion = self._fusion
        target, now, then = (each._replace(kind=each.kind.replace("f", "i")) for each in (array, used, before))
        fusion.assign(target, fusion.where(fusion.apply("equal", now, then), target, now))

    def _bound(self, arrays: list[View], roles: str) -> list[View]:
        """Return what to bind for each array: itself if it is a whole buffer that no other writes, else a copy."""
        fusion, bound = self._fusion, []
        writers: dict[Any, int] = {}
        for at, (array, role) in enumerate(zip(arrays, roles, strict=True)):
            if role == WRITE:
                writers.setdefault(fusion.writable(array), at)
        for at, array in enumerate(arrays):
            whole = array.storage and array.contiguous and WORD * array.size == array.storage.nbytes
            bound.append(
                fusion.computed(array if whole and writers.get(array.storage, at) == at else fusion.copy(array))
            )
        return bound

    def _dispatch(self, kernel: Kernel, arrays: list[View], numbers: list[int]) -> None:
        queue = self._queue
        buffers = [array.storage.buffer for array in arrays if array.storage] + (
            [self._loops] if kernel.guarded else []
        )
        if (sizes := tuple(array.size for array in arrays)) not in kernel.rehearsed:
            try:
                queue.rehearse(kernel.pipeline, buffers)
            except GpuError as error:
                raise OperationFailed(_explained(error, "")) from None
            kernel.rehearsed = {sizes, *(kernel.rehearsed if len(kernel.rehearsed) < _REMEMBERED else ())}
        uniforms = [numbers[at : at + UNIFORM_WORDS] for at in range(3, len(numbers), UNIFORM_WORDS)]
        queue.dispatch(kernel.pipeline, buffers, uniforms, (numbers[0], numbers[1], numbers[2]))
        if kernel.guarded and any(queue.read(self._loops, 0, WORD)):
            queue.write(self._loops, 0, _UNTRIPPED)
            raise Unsupported(
                "This software adapter stops a thread's loops after 65,535 turns in all, and the kernel reached that. "
                "Share the work among more threads, or among several launches."
            )
