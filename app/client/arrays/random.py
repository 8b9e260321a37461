"""`gpu.xp.random`. The numbers are drawn on the device, so a seed repeats on one kind of device only."""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from ...protocol.operations import OPERATIONS
from .array import Array
from .dispatch import Dispatcher
from .shapes import as_shape

_SPECIAL = ("state", "randint", "choice", "permutation", "random_sample")
DISTRIBUTIONS = [
    name.removeprefix("random.")
    for name, operation in OPERATIONS.items()
    if operation.family == "random" and name.removeprefix("random.") not in _SPECIAL
]


class _Source:
    """What the two styles of NumPy's interface have in common."""

    def __init__(self, dispatcher: Dispatcher, seed: Any) -> None:
        self._dispatcher = dispatcher
        self._reseed(seed)

    def _reseed(self, seed: Any) -> None:
        small = isinstance(seed, int | np.integer) and 0 <= seed < 2**32
        sequence = seed if isinstance(seed, np.random.SeedSequence) else np.random.SeedSequence(seed)
        self._seed = int(seed if small else sequence.generate_state(1)[0])
        self._state: Array | None = None  # made at the first draw

    def _draw(self, name: str, *args: Any, **kwargs: Any) -> Array:
        def draw() -> Any:  # in one turn of the lease, or two threads could each make the state
            if self._state is None:
                self._state = self._dispatcher.run_named("random.state", self._seed)
            return self._dispatcher.run(OPERATIONS[f"random.{name}"], (self._state, *args), kwargs)

        drawn: Array = self._dispatcher.lease.within(draw)
        return drawn

    def _on_device(self, value: Any) -> Array:
        return self._dispatcher.lease.within(self._dispatcher.convert, value, None)

    def _integers(self, low: int, high: int | None, size: Any, dtype: Any, endpoint: bool) -> Array:
        low, high = map(operator.index, (0, low) if high is None else (low, high))
        return self._draw("randint", low, high + endpoint, () if size is None else size, dtype)

    def random(self, size: Any = None, dtype: Any = float) -> Array:
        drawn = self._draw("random_sample", size)
        if np.dtype(dtype) == drawn.dtype:
            return drawn
        # Rounding could otherwise give exactly 1.
        return drawn.clip(None, 1 - float(np.finfo(dtype).epsneg)).astype(dtype)

    def choice(self, a: Any, size: Any = None, replace: bool = True, p: Any = None) -> Array:
        population = None if isinstance(a, int | np.integer) else self._on_device(a)
        shape = () if size is None else as_shape(size)
        count = operator.index(a) if population is None else len(population)
        weights = None if p is None else self._on_device(p)
        picks = self._draw("choice", count, (math.prod(shape),), replace, weights).reshape(shape)
        return picks if population is None else population[picks]

    def permutation(self, x: Any) -> Array:
        if isinstance(x, int | np.integer):
            return self._draw("permutation", x)
        array = self._on_device(x)
        return array[self._draw("permutation", len(array))]

    def shuffle(self, x: Array) -> None:
        x[...] = self.permutation(x)


def _distribution(name: str) -> Callable[..., Array]:
    def draw(self: _Source, *args: Any, dtype: Any = None, **kwargs: Any) -> Array:
        drawn = self._draw(name, *args, **kwargs)
        return drawn if dtype is None else drawn.astype(dtype, copy=False)

    draw.__name__ = name
    return draw


for _name in DISTRIBUTIONS:
    setattr(_Source, _name, _distribution(_name))


class RandomState(_Source):
    def seed(self, seed: Any = None) -> None:
        self._reseed(seed)

    def random_sample(self, size: Any = None, dtype: Any = float) -> Array:
        return self.random(size, dtype)

    def rand(self, *shape: int, dtype: Any = float) -> Array:
        return self.random(shape, dtype)

    def randn(self, *shape: int, dtype: Any = float) -> Array:
        return self._draw("standard_normal", shape).astype(dtype, copy=False)

    def randint(self, low: int, high: int | None = None, size: Any = None, dtype: Any = np.int64) -> Array:
        return self._integers(low, high, size, dtype, endpoint=False)


class Generator(_Source):
    def integers(
        self, low: int, high: int | None = None, size: Any = None, dtype: Any = np.int64, endpoint: bool = False
    ) -> Array:
        return self._integers(low, high, size, dtype, endpoint)


def random_members(dispatcher: Dispatcher) -> dict[str, Any]:
    shared = RandomState(dispatcher, None)
    return {
        **{name: getattr(shared, name) for name in dir(shared) if not name.startswith("_")},
        "RandomState": lambda seed=None: RandomState(dispatcher, seed),
        "default_rng": lambda seed=None: seed if isinstance(seed, Generator) else Generator(dispatcher, seed),
    }
