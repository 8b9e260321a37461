"""Recursive filters that carry a state from one block of a signal to the next.

CuPy's state is the latest inputs and then the latest outputs, where SciPy's is something else of another length. These
functions keep CuPy's on every lender, by asking it only to filter from rest.
"""

import functools
from typing import Any

from ...errors import BadInput
from . import shapes
from .creation import Functions


class Filtering(Functions):
    def _vectors(self, *values: Any) -> list[Any]:
        return [self._xp.atleast_1d(self._place.array(each)) for each in values]

    def lfilter(self, b: Any, a: Any, x: Any, axis: int = -1, zi: Any = None) -> Any:
        xp, from_rest, (b, a) = self._xp, functools.partial(self._call, "scipy.signal.lfilter"), self._vectors(b, a)
        if zi is None:
            return from_rest(b, a, x, axis)
        inputs, outputs = len(b) - 1, len(a) - 1
        if zi.shape != (wanted := shapes.replaced(x.shape, axis, inputs + outputs)):
            raise BadInput(
                f"zi has shape {zi.shape}, and this filter's state has {wanted}: as in CuPy, its latest {inputs} "
                f"inputs and then its latest {outputs} outputs. Make it with lfilter_zi or lfiltic."
            )
        dtype = xp.result_type(b, a, x, zi, 1.0)
        x, zi, one = xp.moveaxis(x, axis, -1), xp.moveaxis(zi, axis, -1).astype(dtype), xp.ones_like(a, shape=1)
        given, earlier = xp.concatenate([zi[..., :inputs], x], -1), zi[..., inputs:]
        driven = from_rest(b, one, given)[..., inputs:]
        if outputs:  # what the earlier outputs still feed back
            echo = from_rest(a, one, xp.concatenate([earlier, xp.zeros_like(earlier)], -1))[..., outputs:]
            driven[..., :outputs] -= echo[..., : x.shape[-1]]
        y, length = from_rest(one, a, driven), x.shape[-1]
        state = xp.concatenate([given[..., length:], xp.concatenate([earlier, y], -1)[..., length:]], -1)
        return xp.moveaxis(y, -1, axis), xp.moveaxis(state, -1, axis)

    def sosfilt(self, sos: Any, x: Any, axis: int = -1, zi: Any = None) -> Any:
        if zi is None:
            return self._call("scipy.signal.sosfilt", sos, x, axis)
        if zi.shape != (wanted := (len(sos), *shapes.replaced(x.shape, axis, 4))):
            raise BadInput(f"zi has shape {zi.shape}, and as in CuPy this filter's state has {wanted}. See sosfilt_zi.")
        states = []
        for section, before in zip(sos, zi, strict=True):
            x, after = self.lfilter(section[:3], section[3:], x, axis, before)
            states.append(after)
        return x, self._xp.stack(states)

    def lfiltic(self, b: Any, a: Any, y: Any, x: Any = None) -> Any:
        parts = []
        for coefficients, past in zip(self._vectors(b, a), (x, y), strict=True):
            part = self._xp.zeros_like(coefficients[1:], float)
            if past is not None:
                past = self._place.array(past)[: len(part)]
                part = self._xp.concatenate([past, part[len(past) :]])
            parts.append(part[::-1])
        return self._xp.concatenate(parts)

    def lfilter_zi(self, b: Any, a: Any) -> Any:
        """Return the state after an input that has always been 1."""
        b, a = self._vectors(b, a)
        return self._xp.concatenate([self._xp.ones_like(b[1:]), self._xp.ones_like(a[1:]) * (b.sum() / a.sum())])

    def sosfilt_zi(self, sos: Any) -> Any:
        levels = (sos[:, :3].sum(1) / sos[:, 3:].sum(1)).cumprod()
        given = self._xp.concatenate([self._xp.ones_like(levels[:1]), levels[:-1]])
        return self._xp.stack([given, given, levels, levels], 1)
