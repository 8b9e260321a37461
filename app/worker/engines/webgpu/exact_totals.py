"""Correctly rounded sums and matrix products, on the accumulators of exact_totals.wgsl.

The wide accumulator takes any terms. A matrix product first tries the narrow one, which is many times quicker, and
leaves to the wide one the results that it marks as undecided.
"""

import itertools
import math

from .exact_shaders import ARITHMETIC, ExactShader, wgsl
from .fusion import Fusion
from .views import View, common_shape

# These keep a thread far below the 65,535 turns at which lavapipe ends its loops, and every limb within 32 bits.
MOST_TERMS = 4096  # that one thread adds to a wide accumulator
MOST_MERGED = 64  # wide accumulators that one thread adds up
MOST_NARROW_TERMS = 16_384

FEWEST_TERMS = 256  # that are worth a thread of their own
BUSY_THREADS = 16_384  # enough to fill a GPU. Their partial totals take 2.4 MB
FEWEST_NARROW_TERMS = 2**16  # in a whole product, to be worth three more dispatches

_LIMBS = 36
_PARTIAL = _LIMBS + 1  # words in a stored accumulator, whose last holds its infinities
_TILE = 2, 4  # rows and columns that one thread has narrow accumulators for, which take 64 registers
_LIBRARY = f"{ARITHMETIC}const LIMBS = {_LIMBS};\n{wgsl('exact_totals.wgsl')}"


def total(fusion: Fusion, x: View) -> View:
    """Sum along the last axis."""
    fusion.computed(x)
    result = fusion.allocate("f", x.shape[:-1])
    _Wide(fusion, result, [x], only_undecided=False).fill()
    return result


def product(fusion: Fusion, a: View, b: View) -> View:
    batch = common_shape([a.shape[:-2], b.shape[:-2]])
    rows, columns = fusion.computed(a), fusion.computed(b).permuted([*range(b.ndim - 2), b.ndim - 1, b.ndim - 2])
    result, depth = fusion.allocate("f", (*batch, a.shape[-2], b.shape[-1])), a.shape[-1]
    narrow = min(result.shape[-2:]) > 1 and depth <= MOST_NARROW_TERMS and result.size * depth >= FEWEST_NARROW_TERMS
    if narrow:
        _fill_narrow(fusion, result, rows, columns)
    _Wide(fusion, result, [rows.with_axis(a.ndim - 1), columns.with_axis(b.ndim - 2)], only_undecided=narrow).fill()
    return result


def _starts(view: View, axes: int = 1) -> View:
    """Return the first element of each line, or of each matrix."""
    return view.laid_out(view.shape[:-axes], view.strides[:-axes])


def _element(shader: ExactShader, lines: View) -> str:
    """Return code that reads element `at` of a task's line."""
    return f"{shader.words(lines)}[{shader.address(_starts(lines))} + at * {shader.parameter(lines.strides[-1])}]"


class _Wide:
    """Sums the products of one or two factors along their last axis. Their other axes broadcast to the result's.

    Several threads share a long line. They store partial totals, which further passes merge until one is left to round.
    """

    def __init__(self, fusion: Fusion, result: View, factors: list[View], only_undecided: bool) -> None:
        self._fusion = fusion
        self._result = result
        self._factors = factors
        self._only_undecided = only_undecided
        self._depth = factors[0].shape[-1]

    def fill(self) -> None:
        if not (size := self._result.size):
            return
        parts = max(1, -(-self._depth // MOST_TERMS), min(self._depth // FEWEST_TERMS, BUSY_THREADS // size))
        step = size if parts == 1 else max(1, BUSY_THREADS // parts)
        for start in range(0, size, step):
            outputs = range(start, min(size, start + step))
            partials = self._add(outputs, parts)
            while partials is not self._result:
                partials = self._merge(outputs, partials)

    def _target(self, outputs: range, parts: int) -> View:
        return self._result if parts == 1 else self._fusion.allocate("i", (len(outputs), parts, _PARTIAL))

    def _add(self, outputs: range, parts: int) -> View:
        target = self._target(outputs, parts)
        shader = ExactShader(self._result.shape, target, _LIBRARY)
        values = [_element(shader, each) for each in self._factors]
        lines = [
            shader.locate("output"),
            f"for (var at = part; at < {shader.parameter(self._depth)}; at += parts) {{",
            f"add_product({', '.join([*values, 'ONE'][:2])});",
            "}",
        ]
        self._run(shader, outputs, parts, self._depth // parts, lines)
        return target

    def _merge(self, outputs: range, partials: View) -> View:
        count = partials.shape[1]
        target = self._target(outputs, parts := -(-count // MOST_MERGED))
        shader = ExactShader((), target, _LIBRARY)
        stored = shader.words(partials)
        lines = [
            f"let count = {shader.parameter(count)};",
            "use_every_limb();",
            "for (var at = part; at < count; at += parts) {",
            f"let start = (task / parts * count + at) * {_PARTIAL}u;",
            f"for (var limb = 0u; limb < {_LIMBS}u; limb++) {{ limbs[limb] += i32({stored}[start + limb]); }}",
            f"infinities |= {stored}[start + {_LIMBS}u];",
            "}",
        ]
        self._run(shader, outputs, parts, count // parts * _LIMBS, lines)
        return target

    def _run(self, shader: ExactShader, outputs: range, parts: int, work: int, lines: list[str]) -> None:
        """Run lines that fill the accumulator for one `part` of an `output`, and then round it or store it."""
        opening = [
            f"let parts = {shader.parameter(parts)};",
            f"let output = {shader.parameter(outputs.start)} + task / parts; let part = task % parts;",
        ]
        if self._only_undecided:
            opening.append(f"if {shader.words(self._result)}[output] != UNDECIDED {{ return; }}")
        storing = [
            "use_every_limb(); carry(16u, 1);",
            f"for (var limb = 0u; limb < {_LIMBS}u; limb++) {{ b0[task * {_PARTIAL}u + limb] = u32(limbs[limb]); }}",
            f"b0[task * {_PARTIAL}u + {_LIMBS}u] = infinities;",
        ]
        closing = ["b0[output] = rounded_total();"] if parts == 1 else storing
        shader.run_tasks(self._fusion.queue, len(outputs) * parts, work + _LIMBS, *opening, *lines, *closing)


def _units(fusion: Fusion, lines: View) -> View:
    """Find the unit in which each line is whole numbers, or that it is too wide for the narrow accumulator."""
    units, depth = fusion.allocate("i", lines.shape[:-1]), lines.shape[-1]
    shader = ExactShader(units.shape, units, _LIBRARY)
    value = _element(shader, lines)
    shader.run_tasks(
        fusion.queue,
        units.size,
        depth,
        shader.locate("task"),
        "var span = NO_SPAN;",
        f"for (var at = 0u; at < {shader.parameter(depth)}; at++) {{ span = spanning(span, {value}); }}",
        "b0[task] = u32(unit_of(span));",
    )
    return units


def _fill_narrow(fusion: Fusion, result: View, rows: View, columns: View) -> None:
    """Fill a product with the narrow accumulator, a tile to a thread, so that an element is cut into digits once."""
    batch = result.shape[:-2]
    depth, (tall, wide) = rows.shape[-1], _TILE
    down, across = -(-result.shape[-2] // tall), -(-result.shape[-1] // wide)
    shader = ExactShader(batch, result, _LIBRARY)
    sizes = {"depth": depth, "down": down, "across": across, "rows": result.shape[-2], "columns": result.shape[-1]}
    opening = [f"let {name} = {shader.parameter(size)};" for name, size in sizes.items()]
    opening.append(f"let batch = task / across / down; let top = task / across % down * {tall}u;")
    opening.append(f"let left = task % across * {wide}u;")
    preparing, loading = [], []
    for side, lines, first, count in (("row", rows, "top", tall), ("column", columns, "left", wide)):
        units = _units(fusion, lines)
        origin, first_unit = shader.address(_starts(lines, 2)), shader.address(_starts(units))
        outer, inner = map(shader.parameter, lines.strides[-2:])
        preparing.append(f"var {side}_units: array<i32, {count}>;")
        for at in range(count):
            line, unit = f"{side}{at}", f"{side}_units[{at}]"
            preparing.append(f"let {line} = min({first} + {at}u, {side}s - 1u);")
            preparing.append(f"let {line}_unit = i32({shader.words(units)}[{first_unit} + {line}]);")
            preparing.append(f"{unit} = {line}_unit;")
            element = f"{shader.words(lines)}[{origin} + {line} * {outer} + at * {inner}]"
            loading.append(f"let {line}_digits = digits_of({element}, {line}_unit);")
    cells = {f"total{y}_{x}": (y, x) for y, x in itertools.product(range(tall), range(wide))}
    shader.run_tasks(
        fusion.queue,
        math.prod(batch) * down * across,
        len(cells) * (depth // 4 + _LIMBS),
        *opening,
        shader.locate("batch"),
        *preparing,
        *(f"var {cell} = Narrow();" for cell in cells),
        "for (var start = 0u; start < depth; start += 16u) {",
        "for (var at = start; at < min(start + 16u, depth); at++) {",
        *loading,
        *(f"{cell} = with_product({cell}, row{y}_digits, column{x}_digits);" for cell, (y, x) in cells.items()),
        "}",
        *(f"{cell} = relieved({cell});" for cell in cells),
        "}",
        f"var totals = array({', '.join(cells)});",
        f"for (var cell = 0u; cell < {len(cells)}u; cell++) {{",
        f"let y = cell / {wide}u; let x = cell % {wide}u;",
        "if (top + y < rows) & (left + x < columns) {",
        "let output = (batch * rows + top + y) * columns + left + x;",
        "b0[output] = rounded_narrow(totals[cell], row_units[y], column_units[x]);",
        "}}",
    )
