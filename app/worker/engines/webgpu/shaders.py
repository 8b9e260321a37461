"""Writes the engine's shaders and dispatches them. Shapes, strides and numbers are parameters, never part of the text.

lavapipe silently ends a thread's loops after 65,535 turns in all, so no shader here comes near that: a reduction takes
several passes, and a long product several dispatches.
"""

import itertools
import math
from pathlib import Path

from ....protocol.ops.webgpu import READ, UNIFORM, WRITE
from .queue import Queue, grid_of
from .views import Number, Shape, Storage, View, collapsed

LIBRARY = Path(__file__).with_name("library.wgsl").read_text("utf-8")

MAX_BUFFERS = 8  # in one shader: what WebGPU promises
STEPS = 128  # elements that one thread reduces
TILE, DEPTH = 64, 16  # a workgroup's part of a product, and how much of the inner axis it loads at a time
MOST_DEPTH = 8192  # of a product in one dispatch

THREADS = 256
_MASK = 0xFFFFFFFF
_TYPES = {"f": "f32", "i": "i32"}
DECODE = {"f": "bitcast<f32>({0})", "i": "i32({0})", "b": "({0} != 0u)"}
_ENCODE = {"f": "bits({0})", "i": "u32({0})", "b": "u32({0})"}

_FRAME = """
{declarations}
@compute @workgroup_size({threads})
fn main(@builtin(workgroup_id) place: vec3u, @builtin(num_workgroups) grid: vec3u,
        @builtin(local_invocation_index) lane: u32) {{
zero = p[0][0];
let team = place.y * grid.x + place.x;
let thread = team * {threads}u + lane;
{body}
}}
"""


class Shader:
    """One shader in the making. Each array's address is `a0`, `a1`… and each value `v0`, `v1`…"""

    def __init__(self, shape: Shape, target: Storage) -> None:
        self.shape = shape
        self.buffers = {target: 0}
        self.steps: list[str] = []
        self.inlined: list[Storage] = []
        self._words = [0]
        self._addresses: dict[tuple[Shape, int], int] = {}
        self._values: dict[View, str] = {}

    def parameter(self, value: int) -> str:
        row, column = divmod(len(self._words), 4)
        self._words.append(value & _MASK)
        return f"p[{row}][{column}]"

    def buffer(self, storage: Storage) -> str:
        return f"b{self.buffers.setdefault(storage, len(self.buffers))}"

    def address(self, view: View) -> str:
        return f"a{self._addresses.setdefault((view.spread(self.shape).strides, view.offset), len(self._addresses))}"

    def value(self, operand: View | Number | Storage) -> str:
        """Add the steps that compute an operand, and return its name."""
        if isinstance(operand, Storage):
            return self.buffer(operand)
        if isinstance(operand, Number):
            return self._step(DECODE[operand.kind].format(self.parameter(operand.bits)))
        if (name := self._values.get(operand)) is None:
            storage = operand.storage
            if storage is None:
                code = f"i32({self.address(operand)})"
            elif (recipe := storage.recipe) is None:
                code = DECODE[operand.kind].format(f"{self.buffer(storage)}[{self.address(operand)}]")
            else:
                code = recipe.code.format(*map(self.value, recipe.operands))
                # Rounded as if it had been stored, so that fusing changes no result.
                code = f"keep({code})" if recipe.kind == "f" else code
                self.inlined.append(storage)
            name = self._values[operand] = self._step(code)
        return name

    def word(self, operand: View | Number) -> str:
        """Return an operand as it is stored. A float that is only copied is never an f32, which a GPU may flush."""
        if operand.kind == "f" and isinstance(operand, Number):
            return self.parameter(operand.bits)
        if operand.kind == "f" and isinstance(operand, View) and (storage := operand.storage):
            if (recipe := storage.recipe) is None:
                return f"{self.buffer(storage)}[{self.address(operand)}]"
            if recipe.code == "{0}" and not isinstance(copied := recipe.operands[0], Storage):
                self.inlined.append(storage)
                return self.word(copied)
        return _ENCODE[operand.kind].format(self.value(operand))

    def _step(self, code: str) -> str:
        self.steps.append(f"let v{len(self.steps)} = {code};")
        return f"v{len(self.steps) - 1}"

    def permute(self, order: Shape) -> None:
        """Reorder the axes, once every value has been added."""
        self.shape = tuple(self.shape[axis] for axis in order)
        self._addresses = {
            (tuple(strides[axis] for axis in order), offset): at for (strides, offset), at in self._addresses.items()
        }

    def locate(self, index: str, axes: slice = slice(None), name: str = "a", start: str | None = None) -> str:
        """Return code that finds each address from a flat index over some axes, past `start` or the array's own."""
        lengths, layouts = collapsed(self.shape[axes], tuple(strides[axes] for strides, _ in self._addresses))
        lines, places = [], []
        for axis in range(len(lengths) - 1, 0, -1):
            length, rest = self.parameter(lengths[axis]), f"{name}_rest{axis}"
            lines.append(f"let {rest} = {index} / {length}; let {name}_at{axis} = {index} - {rest} * {length};")
            places.append(f"{name}_at{axis}")
            index = rest
        places = [index, *reversed(places)]
        for at, ((_, offset), strides) in enumerate(zip(self._addresses, layouts, strict=False)):
            terms = [f"{place} * {self.parameter(stride)}" for place, stride in zip(places, strides, strict=True)]
            lines.append(
                f"let {name}{at} = {f'{start}{at}' if start else self.parameter(offset)} + {' + '.join(terms)};"
            )
        return "\n".join(lines)

    def run(self, queue: Queue, body: str, groups: int, shared: str = "", turns: int = 1) -> None:
        count = len(self.buffers)
        declarations = [
            "@group(0) @binding(0) var<storage, read_write> b0: array<u32>;",
            *(f"@group(0) @binding({at}) var<storage, read> b{at}: array<u32>;" for at in range(1, count)),
            f"@group(0) @binding({count}) var<uniform> p: array<vec4u, {-(-len(self._words) // 4)}>;",
            shared,
        ]
        source = _FRAME.format(declarations="\n".join(declarations), threads=THREADS, body=body)
        pipeline = queue.pipeline(source, WRITE + READ * (count - 1) + UNIFORM, LIBRARY)
        queue.dispatch(pipeline, [storage.buffer for storage in self.buffers], [self._words], grid_of(groups), turns)
        for storage in self.inlined:
            storage.inlined = True


def _run_each(queue: Queue, shader: Shader, count: int, *lines: str, turns: int = 1) -> None:
    body = "\n".join([f"if thread >= {shader.parameter(count)} {{ return; }}", *lines])
    shader.run(queue, body, -(-count // THREADS), turns=turns)


def store(queue: Queue, into: Storage, places: View, source: View | Number) -> None:
    """Write each element of `source` at the address that `places` gives for it."""
    shader = Shader(places.shape, into)
    value = shader.word(source)
    place = shader.address(places) if places.storage is None else shader.value(places)
    _run_each(queue, shader, places.size, shader.locate("thread"), *shader.steps, f"b0[{place}] = {value};")


def pack(queue: Queue, into: Storage, source: View, start: int, count: int) -> None:
    """Copy a run of elements, counted in C order."""
    shader = Shader(source.shape, into)
    value = shader.word(source)
    index, where = f"let index = thread + {shader.parameter(start)};", shader.locate("index")
    _run_each(queue, shader, count, index, where, *shader.steps, f"b0[thread] = {value};")


def lanes_and_parts(length: int, innermost: bool) -> tuple[int, int]:
    """Return how many threads take turns along a reduced axis, to read neighbours, and how many it has in all."""
    lanes = 16 if innermost and length >= 16 * STEPS else 1
    return lanes, -(-length // (lanes * STEPS)) * lanes


def reduce(
    queue: Queue, into: Storage, source: View, order: Shape, kept: int, innermost: bool, code: str, neutral: Number
) -> None:
    """Reduce all but the first `kept` axes of `order`, as far as one partial result for each thread.

    The partial results of one output are neighbours if the reduced axes are `innermost`, and else the outputs are.
    """
    shader = Shader(source.shape, into)
    value = shader.value(source)
    shader.permute(order)
    outputs, length = math.prod(shader.shape[:kept]), math.prod(shader.shape[kept:])
    lanes, parts = lanes_and_parts(length, innermost)
    minor, lanes_name = shader.parameter(parts if innermost else outputs), shader.parameter(lanes)
    output, part = ("major", "minor") if innermost else ("minor", "major")
    kind = source.kind
    _run_each(
        queue,
        shader,
        outputs * parts,
        f"let major = thread / {minor}; let minor = thread - major * {minor};",
        shader.locate(output, slice(kept), "first"),
        f"let run = {part} / {lanes_name} * {lanes_name};",
        f"let start = run * {STEPS}u + {part} - run;",
        f"let stop = min((run + {lanes_name}) * {STEPS}u, {shader.parameter(length)});",
        f"var total = {DECODE[kind].format(shader.parameter(neutral.bits))};",
        f"for (var index = start; index < stop; index += {lanes_name}) {{",
        shader.locate("index", slice(kept, None), "a", "first"),
        *shader.steps,
        f"total = {code.format('total', value)};",
        "}",
        f"b0[thread] = {_ENCODE[kind].format('total')};",
        turns=min(length, STEPS),
    )


def multiply(queue: Queue, into: Storage, a: View, b: View, adding: bool) -> None:
    """Multiply matrices with the same batch axes. Each thread has 4 by 4 of its workgroup's tile, in registers."""
    assert a.storage is not None and b.storage is not None
    (*batch, rows, depth), columns, kind = a.shape, b.shape[-1], a.kind
    shader, scalar = Shader(tuple(batch), into), _TYPES[kind]
    origins = [shader.address(each.laid_out(shader.shape, each.strides[:-2])) for each in (a, b)]
    down, across = -(-rows // TILE), -(-columns // TILE)
    sizes = {"rows": rows, "columns": columns, "depth": depth, "down": down, "across": across}
    sizes["teams"] = teams = math.prod(batch) * down * across
    lines = [f"let {name} = {shader.parameter(size)};" for name, size in sizes.items()]
    lines += [
        "if team >= teams { return; }",
        "let band = team / across; let batch = band / down;",
        f"let top = (band - batch * down) * {TILE}u; let left = (team - band * across) * {TILE}u;",
        "let x = lane & 15u; let y = lane >> 4u;",
        shader.locate("batch"),
        *(f"var sum{row} = vec4<{scalar}>();" for row in range(4)),
        f"for (var base = 0u; base < depth; base += {DEPTH}u) {{",
    ]
    sides = (
        ("tall", a.storage, origins[0], a.strides[-2:], "top + 4u * y", "rows", "x", "x * 16u + y"),
        ("wide", b.storage, origins[1], b.strides[:-3:-1], "left + 4u * x", "columns", "y", "lane"),
    )
    for tile, storage, origin, strides, first, edge, inner, slot in sides:
        outer_step, inner_step = map(shader.parameter, strides)
        cells = [f"{shader.buffer(storage)}[at + {cell}u * {outer_step}]" for cell in range(4)]
        lines += [
            f"{{ let first = {first}; let inner = base + {inner};",
            f"let at = {origin} + first * {outer_step} + inner * {inner_step};",
            f"let inside = (first + vec4u(0u, 1u, 2u, 3u) < vec4u({edge})) & vec4<bool>(inner < depth);",
            f"{tile}[{slot}] = bitcast<vec4<{scalar}>>(select(vec4u(), vec4u({', '.join(cells)}), inside)); }}",
        ]
    lines += [
        "workgroupBarrier();",
        f"for (var inner = 0u; inner < {DEPTH * 16}u; inner += 16u) {{",
        "let factors = tall[inner + y]; let row = wide[inner + x];",
        *(f"sum{row} += factors[{row}] * row;" for row in range(4)),
        "}",
        "workgroupBarrier();",
        "}",
        "let corner = (batch * rows + top + 4u * y) * columns + left + 4u * x;",
    ]
    for row, column in itertools.product(range(4), repeat=2):
        place = f"b0[corner + {row}u * columns + {column}u]"
        total = f"sum{row}[{column}]" + (f" + {DECODE[kind].format(place)}" if adding else "")
        inside = f"(top + 4u * y + {row}u < rows) & (left + 4u * x + {column}u < columns)"
        lines.append(f"if {inside} {{ {place} = {_ENCODE[kind].format(total)}; }}")
    shared = "".join(f"var<workgroup> {tile}: array<vec4<{scalar}>, {THREADS}>;\n" for tile in ("tall", "wide"))
    shader.run(queue, "\n".join(lines), teams, shared, depth)
