"""Calls of the kernel operations with any arguments. The kernels touch no memory, so a crash would be our fault."""

from typing import Any

from hypothesis import strategies as st

from neargpu.protocol.lease import Call, Command, Define, Spec, Upload
from neargpu.protocol.ops import kernels as wire

from .operations import _INTEGERS, _JUNK, _NUMBERS, FIRST_OUTPUT, Work

_X, _Y = wire.Parameter("x", "T", False, True), wire.Parameter("y", "T", False, False)
_SOURCES = [
    wire.Module('extern "C" __global__ void k(float*, float) {}', (), False, False, options=()),
    wire.Elementwise("k", (_X,), (_Y,), True, "", "", "", "", options=()),
    wire.Reduction("k", (_X,), (_Y,), True, "", "x", "a", "0", "0", "", options=()),
]
_SPEC = Spec("float32", (3,))
# Each operation's arguments and results, as a borrower would send them.
_FITTING: dict[str, tuple[list[Any], list[Spec]]] = {
    wire.ADD: ([0, _SOURCES[0]], []),
    wire.COMPILE: ([0, True], []),
    wire.LOAD: ([0, "k", {}], []),
    wire.LAUNCH: ([0, "k", [wire.ON_DEVICE, "float32"]], []),
    wire.MAP: ([1, [wire.ON_DEVICE], None, 2], [_SPEC]),
    wire.REDUCE: ([2, [wire.ON_DEVICE], [0], False], [Spec("float32", ())]),
    wire.LOG: ([0], []),
}
_FORMS = st.lists(st.sampled_from([wire.ON_DEVICE, "complex64", "uint8", "O"]) | st.none() | _INTEGERS, max_size=3)


@st.composite
def kernel_calls(draw: st.DrawFn) -> Work:
    def usually(fitting: Any, other: st.SearchStrategy[Any]) -> Any:
        return draw(other) if draw(st.integers(0, 5)) == 5 else fitting

    commands: list[Command] = [Upload(1, "arrays", _SPEC, bytes(12))]
    for number, source in enumerate(_SOURCES):
        commands += [Define(0, "arrays", wire.ADD, [number, source], {}, [], []), Call(0, [], [], 0)]
    operation = draw(st.sampled_from([*_FITTING]))
    args, results = _FITTING[operation]
    args = [usually(arg, _FORMS | _JUNK) for arg in args] + usually([], st.lists(_JUNK, max_size=1))
    results = usually(results, st.sampled_from([None, [], [_SPEC, _SPEC], [Spec("", ())], [Spec("int8", (2**62,))]]))
    # The grid stays small, since a launch without end is a valid one.
    numbers = [1] * 6 + usually([0, 1.0], st.lists(_NUMBERS, max_size=4))
    call = Call(0, usually([1], st.lists(st.integers(0, 2), max_size=2)), numbers, FIRST_OUTPUT)
    return [*commands, Define(0, "arrays", operation, args, {}, results, [])], call
