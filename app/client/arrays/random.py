"""`gpu.xp.random`. The numbers are drawn on the device, so a seed repeats on one kind of device only."""

import itertools
import math
import operator
import os
import warnings
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np

from ...errors import BadInput, Unsupported, blended, familiar_type
from ...protocol.ops.arrays import as_shape
from ...protocol.ops.operations import OPERATIONS
from .array import Array
from .dispatch import Dispatcher
from .place import Place

_APART = 0x9E3779B9
_SEED_MASK = 0x43755079  # or a CPU lender, which draws with NumPy, would repeat the host's numbers for the same seed
_SPECIAL = ("state", "randint", "choice", "permutation", "random_sample")
DISTRIBUTIONS = [
    name.removeprefix("random.")
    for name, operation in OPERATIONS.items()
    if operation.family == "random" and name.removeprefix("random.") not in _SPECIAL
]


def _as_word(seed: Any) -> int:
    seed = seed.tolist() if isinstance(seed, Array) else seed
    small = isinstance(seed, int | np.integer) and 0 <= seed < 2**32
    try:
        sequence = seed if isinstance(seed, np.random.SeedSequence) else np.random.SeedSequence(seed)
    except (ValueError, TypeError) as error:
        message = f"{seed!r} is not a seed. Give a whole number that is not negative, or a list of them."
        raise blended(BadInput, familiar_type(error), message) from None
    return int(seed if small else sequence.generate_state(1)[0]) ^ _SEED_MASK


class _Source:
    """What the two styles of NumPy's interface have in common."""

    def __init__(self, place: Place, xp: Any, seed: Any) -> None:
        self._place, self._xp = place, xp
        self._reseed(seed)

    def _reseed(self, seed: Any) -> None:
        self._seed = _as_word(seed)
        self._devices = itertools.count()  # not `len(_states)`, which a pool's threads could read alike
        self._states: dict[Dispatcher, Array] = {}  # made at each device's first draw

    def __reduce__(self) -> NoReturn:
        message = "A random generator's state is on the lender, and cannot be copied. Make another from a seed."
        raise blended(Unsupported, "TypeError", message)

    def _draw(self, name: str, *args: Any, **kwargs: Any) -> Array:
        dispatcher, states = self._place.of(args), self._states
        if dispatcher not in states:  # a second device must not repeat the first one's numbers
            with dispatcher.lease.exclusive:  # or two threads could each make the state
                if dispatcher not in states:
                    seed = (self._seed + next(self._devices) * _APART) % 2**32
                    states[dispatcher] = dispatcher.call("random.state", seed)
        drawn: Array = dispatcher.run(OPERATIONS[f"random.{name}"], (states[dispatcher], *args), kwargs)
        return drawn

    def _integers(self, low: int, high: int | None, size: Any, dtype: Any, endpoint: bool) -> Array:
        bounds = (0, low) if high is None else (low, high)
        if any(isinstance(each, list | tuple) or getattr(each, "ndim", 0) for each in bounds):
            raise blended(Unsupported, "TypeError", "Random integers take one low and one high. Draw for each pair.")
        low, high = map(int, bounds)  # as NumPy and CuPy do, for a bound such as 1e6
        dtype = self._place.current().default(np.int64) if dtype is None else dtype
        return self._draw("randint", low, high + endpoint, () if size is None else size, dtype)

    def _as(self, drawn: Array, dtype: Any) -> Array:
        """Convert a draw to its dtype. An engine that has no float64 draws float32, which must not pass for it."""
        if dtype is None and drawn.dtype.kind != "f":
            return drawn
        return drawn.astype(drawn._dispatcher.default(float) if dtype is None else dtype, copy=False)

    def random(self, size: Any = None, dtype: Any = None, out: Array | None = None) -> Array:
        if out is not None:
            out[...] = self.random(out.shape, out.dtype)
            return out
        drawn = self._draw("random_sample", size)
        if dtype is None or np.dtype(dtype) == drawn.dtype:
            return self._as(drawn, dtype)
        # Rounding could otherwise give exactly 1.
        return drawn.clip(None, 1 - float(np.finfo(dtype).epsneg)).astype(dtype)

    def choice(self, a: Any, size: Any = None, replace: bool = True, p: Any = None) -> Array:
        population = None if isinstance(a, int | np.integer) else self._place.array(a)
        shape = _shape(size)
        count = operator.index(a) if population is None else len(population)
        weights = None if p is None else self._place.array(p)
        picks = self._draw("choice", count, (math.prod(shape),), replace, weights).reshape(shape)
        return picks if population is None else population[picks]

    def permutation(self, x: Any) -> Array:
        if isinstance(x, int | np.integer):
            return self._draw("permutation", x)
        array = self._place.array(x)
        return array[self._draw("permutation", len(array))]

    def shuffle(self, x: Array) -> None:
        x[...] = self.permutation(x)

    def dirichlet(self, alpha: Any, size: Any = None) -> Any:
        alpha = self._place.array(alpha, float)
        drawn: Any = self._draw("standard_gamma", alpha, (*_shape(size), len(alpha)))
        return drawn / drawn.sum(-1, keepdims=True)

    def multinomial(self, n: int, pvals: Any, size: Any = None) -> Any:
        """Draw each count as a binomial, given those before it."""
        chances, left, counts = self._xp.asnumpy(pvals).astype(float), self._xp.full(_shape(size), n), []
        if chances[:-1].sum() > 1 + 1e-6:
            raise BadInput("The probabilities add up to more than 1. Divide them by their sum.")
        for chance, rest in zip(chances[:-1].tolist(), (1 - chances.cumsum() + chances).tolist(), strict=False):
            counts.append(self._draw("binomial", left, min(1.0, chance / rest) if rest > 0 else 0.0, left.shape))
            left = left - counts[-1]
        return self._xp.stack([*counts, left], -1)

    def multivariate_normal(
        self,
        mean: Any,
        cov: Any,
        size: Any = None,
        check_valid: str = "warn",
        tol: float = 1e-8,
        method: str | None = None,
        dtype: Any = float,
    ) -> Any:
        """Draw by eigenvalues, whichever method is named, since those also serve a singular covariance."""
        mean, cov = self._place.array(mean), self._place.array(cov, float)
        variances, axes = self._xp.linalg.eigh(cov)
        if check_valid != "ignore" and not self._xp.allclose((axes * variances.clip(0)) @ axes.T, cov, tol, tol):
            if check_valid == "raise":
                raise BadInput("The covariance is not symmetric and positive semidefinite.")
            warnings.warn("The covariance is not symmetric and positive semidefinite.", RuntimeWarning, stacklevel=2)
        drawn = self._draw("standard_normal", (*_shape(size), len(mean)))
        return (drawn @ (axes * self._xp.sqrt(variances.clip(0))).T + mean).astype(dtype, copy=False)


def _shape(size: Any) -> tuple[int, ...]:
    return () if size is None else as_shape(size)


def _distribution(name: str) -> Callable[..., Array]:
    ordered = len(OPERATIONS[f"random.{name}"].ordered) - 1

    def draw(self: _Source, *args: Any, dtype: Any = None, out: Array | None = None, **kwargs: Any) -> Array:
        if len(args) == ordered + 1:
            args, dtype = args[:-1], args[-1]
        if out is not None:
            out[...] = self._draw(name, *args, **kwargs if len(args) == ordered else kwargs | {"size": out.shape})
            return out
        return self._as(self._draw(name, *args, **kwargs), dtype)

    draw.__name__ = name
    return draw


for _name in DISTRIBUTIONS:
    setattr(_Source, _name, _distribution(_name))


class RandomState(_Source):
    def seed(self, seed: Any = None) -> None:
        if self._place.confined():
            dispatcher = self._place.current()
            self._states[dispatcher] = dispatcher.call("random.state", _as_word(seed))
        else:
            self._reseed(seed)

    def random_sample(self, size: Any = None, dtype: Any = None) -> Array:
        return self.random(size, dtype)

    ranf = sample = random_sample

    def rand(self, *shape: int, dtype: Any = None) -> Array:
        return self.random(shape, dtype)

    def randn(self, *shape: int, dtype: Any = None) -> Array:
        return self._as(self._draw("standard_normal", shape), dtype)

    def randint(self, low: int, high: int | None = None, size: Any = None, dtype: Any = None) -> Array:
        return self._integers(low, high, size, dtype, endpoint=False)


class Generator(_Source):
    def integers(
        self, low: int, high: int | None = None, size: Any = None, dtype: Any = None, endpoint: bool = False
    ) -> Array:
        return self._integers(low, high, size, dtype, endpoint)


class BitGenerator:
    """Carries only a seed. The device draws with its own default algorithm, whichever is named."""

    def __init__(self, seed: Any = None, **options: Any) -> None:
        self._seed = seed
        self._first_user: _Source | None = None  # whose stream any later one carries on


def random_members(place: Place, xp: Any) -> dict[str, Any]:
    def bound(kind: type[_Source]) -> Any:
        def start(self: _Source, seed: Any = None) -> None:
            kind.__init__(self, place, xp, seed._seed if isinstance(seed, BitGenerator) else seed)
            if isinstance(seed, BitGenerator):
                seed._first_user = first = seed._first_user or self
                self._seed, self._states = first._seed, first._states

        return type(kind.__name__, (kind,), {"__init__": start})

    state, generator = bound(RandomState), bound(Generator)
    by_process: dict[int, Any] = {}  # so that forked workers do not all draw the same numbers

    def shared() -> Any:
        if (pid := os.getpid()) not in by_process:
            seed = os.environ.get("CUPY_SEED")
            by_process.setdefault(pid, state(int(seed) if seed else None))
        return by_process[pid]

    def through(name: str) -> Callable[..., Any]:
        return lambda *args, **kwargs: getattr(shared(), name)(*args, **kwargs)

    return {
        **{name: through(name) for name in dir(RandomState) if not name.startswith("_")},
        **dict.fromkeys(("BitGenerator", "XORWOW", "MRG32k3a", "Philox4x3210"), BitGenerator),
        "RandomState": state,
        "Generator": generator,
        "default_rng": lambda seed=None: seed if isinstance(seed, Generator) else generator(seed),
        "get_random_state": shared,
        "set_random_state": lambda rs: by_process.update({os.getpid(): rs}),
    }
