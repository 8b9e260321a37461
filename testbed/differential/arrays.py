"""The lines of random array programs, for NumPy and for CuPy's stand-in.

They keep off what docs/arrays.md lists as following CuPy: no array is without dimensions, none that NumPy makes
read-only is written to, and no index on the device is out of range. Nor do they rest on NumPy's quirks, such as what
`place` makes of values that it is overwriting.
"""

import contextlib
import importlib
import random
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from .programs import Names, Value

_BLANKS = {
    "t": [repr(name) for name in "float64 float32 float16 int64 int32 int8 uint8 uint64 bool complex64".split()],
    "s": ["(4, 4)", "(4, 4)", "(4, 4)", "(4,)", "(2, 4)", "(4, 1)", "(2, 4, 4)", "(0, 4)"],
    "n": ["2", "3", "-1", "1", "0", "0.5", "-1.5", "True", "300", "2**40", "2**63", "float('nan')", "1e40", "1j"],
    "d": ["0", "0", "1", "-1", "-1", "2"],
    "k": ["0", "1", "2", "3", "5"],
    "r": [":2", "1:", ":-1", "::2", "::-1", ":1", ":, 1", ":, :2", "1:3, 1:3", "..., None", "None", "7:8"],
    "l": ["[0]", "[1, 0]", "[-1, 2]", "[3, 9]", "[]", "[True, False, True, False]"],
    "u": "abs negative sqrt exp floor sign logical_not invert square isnan".split(),
    "b": "add subtract multiply divide floor_divide remainder maximum less bitwise_and left_shift arctan2".split(),
    "i": ["+=", "-=", "*=", "/=", "//=", "%=", "&=", ">>="],
    "o": "sum mean max argmin prod std any".split(),
}
_OPENING = """
{new} = make({s}, {t})
{new} = make((4, 4), {t})
{new} = make((4, 4), {t})
"""
_VIEWS = """
{new} = {x}[{r}]
{new} = {x}[{r}]
{new} = {x}.T
{new} = {x}.reshape({s})
{new} = {x}.ravel()
{new} = xp.flip({x}, {d})
{new} = {x}.swapaxes({d}, {d1})
{new} = {x}.real
{new} = xp.ascontiguousarray({x})
{new} = {x}.astype({t}, copy=False)
read({x})
"""
_NEW = """
{new} = make({s}, {t})
{new} = {x}.astype({t})
{new} = {x}.copy()
{new} = xp.broadcast_to({x}, {s}).copy()
{new} = xp.{u}({x})
{new} = xp.{b}({x}, {y})
{new} = xp.{b}({x}, {n})
{new} = xp.{b}({n}, {x})
{new} = xp.power({x}, {n})
{new} = {x}.{o}({d}, keepdims=True)
{new} = {x}.cumsum({d})
{new} = xp.sort({x}, {d})
{new} = xp.partition({x}, {k}, {d})[..., :0]
{new} = xp.atleast_2d({x}) @ {y}
{new} = xp.concatenate([{x}, {y}], {d})
{new} = xp.where({y} != 0, {x}, {n})
{new} = {x}.clip({n}, {n1})
{new} = {x}[{y} != 0]
{new} = {x}[{l}]
{new} = {x}[[0.5]]
{new} = {x}[..., {l}]
{new} = {x}[at({x})]
{new} = {x}.take({l}, {d})
{new} = xp.roll({x}, {k}, {d})
{new} = xp.full({s}, {n}, {t})
{new} = xp.full_like({x}, {n})
{new} = xp.diff({x}, axis={d})
{new} = xp.pad({x}, 1)
"""
_IN_PLACE = """
{x} {i} {y}
{x} {i} {n}
{x} {i} {n}
xp.power({x}, {n}, out={x})
{x}[{r}] {i} {y}[{r1}]
{x}[{r}] = {n}
{x}[{r}] = {x}[{r1}]
{x}[{r}] = {y}[{r}]
{x}[{l}] = {n}
{x}[{l}] = {y}[:2]
{x}[at({x})] = {y}[:2]
{x}[{y} != 0] = {n}
{x}[{y} != 0] = {z}.ravel()[:3]
{x}.fill({n})
{x}.sort({d})
{x}.put([{k}], {n})
xp.{u}({y}, out={x})
xp.{b}({y}, {z}, out={x})
xp.{b}({y}, {n}, out={x})
xp.cumsum({y}, 0, out={x}) if {x}.shape == {y}.shape else None
xp.matmul({y}, {z}, out={x}) if {x}.shape == {y}.shape == {z}.shape == (4, 4) else None
xp.copyto({x}, {y})
xp.copyto({x}, {n}, where={y} != 0)
xp.putmask({x}, {y} != 0, {n})
xp.putmask({x}, {y} != 0, {y1}.copy())
xp.place({x}, {y} != 0, {z}.copy())
xp.fill_diagonal({x}, {n})
xp.add.at({x}, at({x}), {n})
xp.bitwise_or.at({x}, at({x}), {y}[:2])
"""


def _lines(text: str) -> list[str]:
    return text.strip().splitlines()


def blanks() -> dict[str, Sequence[str]]:
    return dict(_BLANKS)


def opening() -> Sequence[str]:
    return _lines(_OPENING)


def choose(chance: random.Random) -> str:
    return chance.choice(_lines(*chance.choices([_VIEWS, _NEW, _IN_PLACE], [20, 35, 45])))


@contextlib.contextmanager
def start(borrowed: bool) -> Iterator[Names]:
    xp, host = importlib.import_module("cupy" if borrowed else "numpy"), np.random.RandomState()

    def make(shape: tuple[int, ...], dtype: str) -> Any:
        return xp.asarray((host.randint(0, 24, shape) / 4 - 2 * (dtype[0] != "u")).astype(dtype))

    yield {"xp": xp, "make": make, "seed": host.seed, "at": lambda array: xp.arange(len(array))[::-1][:2]}


def read(array: Any) -> list[Value]:
    return [Value(f"{array.dtype} {array.shape}", str(array.tolist()))]


def settle() -> None:
    importlib.import_module("cupy").cuda.Device().synchronize()
