"""Holds every exact operation of a device to this machine's own answer, bit for bit."""

from typing import Any

import numpy as np

from ... import exact
from ..exact.record import accuse
from ..gpu import Gpu, lease_of

Floats = np.ndarray[Any, np.dtype[np.float32]]

# Zero and the subnormals' ends; the least normal; half a unit of 1; around 1; ties; where exp and tanh change their
# recipes, overflow and underflow; the greatest; infinity; and a quiet and a signalling NaN.
_EDGE_BITS = """
00000000 00000001 007FFFFF 00800000 33800000 3F7FFFFF 3F800000 3F800001 40400000 4B800000 4B800001
32800000 39800000 41200000 42B17217 42B17218 42CFF1B5 7F7FFFFF 7F800000 7FC00000 7F800001
"""
_POSITIVE_EDGES = np.array([int(bits, 16) for bits in _EDGE_BITS.split()], np.uint32)
_EDGES = np.concatenate([_POSITIVE_EDGES, _POSITIVE_EDGES | 1 << 31]).view(np.float32)

SIDE = 16  # of each of the random matrices


def _random(side: int) -> Floats:
    """Return rows of any bits at all, of edges, and of numbers whose sums round and cancel with no overflow."""
    random, shape = np.random.default_rng(), (side, side)
    bits = random.integers(0, 2**32, shape, np.uint32).view(np.float32)
    usual = random.standard_normal(shape, np.float32) * 8
    wide = np.ldexp(usual, random.integers(-70, 50, shape, np.int32))
    wide[:, -1] = -wide[:, 0]
    return np.concatenate([bits, random.choice(_EDGES, shape), usual, wide])


def questions(side: int, edges: Floats) -> dict[str, tuple[Floats, ...]]:
    """Return the operands for each operation."""
    first, second = _random(side), _random(side)
    x = np.concatenate([np.repeat(edges, len(edges)), first.ravel()])
    y = np.concatenate([np.tile(edges, len(edges)), second.ravel()])
    return {
        **dict.fromkeys(("add", "subtract", "multiply", "divide", "maximum"), (x, y)),
        **dict.fromkeys(("sqrt", "exp", "tanh"), (y,)),
        **dict.fromkeys(("sum", "max"), (first,)),
        "matmul": (first, second.T.copy()),
    }


def check_known_answers(gpu: Gpu, side: int = SIDE, edges: Floats = _EDGES) -> int:
    """Return how many results were compared, or raise CheckFailed."""
    asked = questions(side, edges)
    distinct = {id(operand): operand for operands in asked.values() for operand in operands}
    there = {key: gpu.exact.asarray(operand) for key, operand in distinct.items()}

    def apply(namespace: Any, name: str, *operands: Any) -> Any:
        return getattr(namespace, name)(*operands, *[-1] * (name in ("sum", "max")))

    # All are sent first, so that the lender computes while this machine does.
    results = {name: apply(gpu.exact, name, *(there[id(each)] for each in asked[name])) for name in asked}
    expected = {name: apply(exact, name, *asked[name]).get() for name in asked}
    for name, result in results.items():
        if result.get().tobytes() != expected[name].tobytes():
            raise accuse(lease_of(gpu), f"gave a wrong answer for exact.{name}")
    return sum(each.size for each in expected.values())
