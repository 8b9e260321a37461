"""A borrower's WGSL kernels: the grant, the calling convention, and their errors."""

import re
from pathlib import Path

import numpy as np
import pytest

import neargpu
from neargpu.api.actions import PermitKernels
from neargpu.protocol.ops.wgsl import bindings_of, without_comments
from testbed.machine import until
from tests.test_manual import run_examples

AXPY = """
/* y += a * x + shift /* nested */ @group(0) @binding(7) var<uniform> unreal: f32; */
@group(0) @binding(0) var<storage, read> x: array<f32>;
@binding(2) @group(0) var<uniform> a: f32;  // numbered out of order
@group(0) @binding(1) var<storage, read_write> y: array<f32>;
@group(0) @binding(3) var<uniform> shift: vec2<i32>;

@compute @workgroup_size(64)
fn axpy(@builtin(global_invocation_id) at: vec3u) {
    if at.x < arrayLength(&y) { y[at.x] += a * x[at.x] + f32(shift.x - shift.y); }
}
"""
COUNT = """
@group(0) @binding(0) var<storage, read_write> total: array<u32>;
@group(0) @binding(1) var<uniform> turns: u32;
fn count() -> u32 {
    var sum = 0u;
    for (var turn = 0u; turn < turns; turn++) { sum += turn & 1u; }
    return sum;
}
@compute @workgroup_size(1)
fn main() {
    total[0] = count();  // }
    if turns % 2u == 1u { return; }
    total[0] += 1u;
}
"""


def test_launches_do_not_wait_and_keep_their_order_among_array_operations(lease, xp):
    axpy, x, y = lease.wgsl(AXPY, "axpy"), xp.arange(100.0) * 2, xp.zeros(100)
    before, waits = y + 1, lease.report().waits
    for step in range(600):
        axpy(2, x, y, 0.5, (step, 1))
    after = y - x
    assert lease.report().waits == waits
    assert np.array_equal(after.get(), 598 * np.arange(100) + sum(range(600)) - 600)
    assert before.tolist() == [1] * 100


def test_views_and_an_array_given_twice_are_bound_as_copies(lease, xp):
    axpy, grid = lease.wgsl(AXPY, "axpy"), xp.arange(12.0).reshape(3, 4)
    axpy(1, grid[0, 1:], grid[:, 2], 10, (0, 0))
    axpy(1, grid, grid, 1, (0, 0))
    expected = np.arange(12.0).reshape(3, 4)
    expected[:, 2] += 10 * expected[0, 1:]
    assert np.array_equal(grid.get(), 2 * expected)


def test_an_array_in_two_writable_bindings_keeps_what_each_wrote(lease, xp):
    source = """
    @group(0) @binding(0) var<storage, read_write> first: array<f32>;
    @group(0) @binding(1) var<storage, read_write> second: array<f32>;
    @compute @workgroup_size(1) fn main() { first[0] = second[1] + 10.0; second[2] = -second[2]; }
    """
    kernel, whole, parts = lease.wgsl(source), xp.arange(4.0), xp.arange(5.0)
    kernel(1, whole, whole)
    kernel(1, parts[1:], parts[:4])
    assert (whole.tolist(), parts.tolist()) == ([11, 1, -2, 3], [0, 11, -2, 3, 4])


def test_without_the_grant_the_borrower_is_told_what_to_ask_for(lease, xp, webgpu_laptop):
    axpy, x, y = lease.wgsl(AXPY, "axpy"), xp.ones(4), xp.ones(4)

    def refusal():
        try:
            lease.wgsl(AXPY, "axpy")
        except neargpu.NotAllowed as error:
            return error

    webgpu_laptop.lender.ask(PermitKernels(webgpu_laptop.name, False))
    try:
        assert f"neargpu allow {webgpu_laptop.name} kernels" in str(until(refusal))
        with pytest.raises(neargpu.NotAllowed):  # and not the compiler's opinion of it
            lease.wgsl("this is not WGSL")
        axpy(1, x, y, 1, (0, 0))
        with pytest.raises(neargpu.NotAllowed):
            y.get()
        assert (x + 1).tolist() == [2] * 4
    finally:
        webgpu_laptop.lender.ask(PermitKernels(webgpu_laptop.name, True))
    until(lambda: not refusal())
    axpy(1, x, x, 1, (0, 0))
    assert x.tolist() == [2] * 4


@pytest.mark.parametrize(
    ("old", "new", "says"),
    [
        ("a * x[at.x]", "a * ;", r"line 10, column \d+: expected expression.*in `if at.x <"),
        ("y[at.x] +=", "x[at.x] +=", "line 10, column .*writing to this location is not permitted"),
        ("fn axpy", "fn other", "entry point 'axpy'"),
        ("size(64)", "size(100000)", "workgroup size|Workgroup size"),
    ],
)
def test_a_compiler_error_comes_back_with_its_line(lease, old, new, says):
    with pytest.raises(neargpu.CompileException, match=says):
        lease.wgsl(AXPY.replace(old, new), "axpy")
    lease.synchronize()


def test_a_wrong_call_is_refused_at_its_line(lease, xp):
    axpy, x = lease.wgsl(AXPY, "axpy"), xp.ones(4)
    for arguments, says in [
        ((1, x), r"axpy\(workgroups, x, y, a, shift\)"),
        ((70_000, x, x, 1, (0, 0)), "workgroups"),
        ((1.5, x, x, 1, (0, 0)), "workgroups"),
        ((1, np.ones(4), x, 1, (0, 0)), "`x` takes an array"),
        ((1, x, xp.arange(4), 1, (0, 0)), "`y` holds f32"),
        ((1, x[:0], x, 1, (0, 0)), "empty"),
        ((1, x, x, x[0], (0, 0)), "`a` takes a number"),
        ((1, x, x, 1, (0.5, 0)), "`shift` takes 2 numbers"),
        ((1, x, x, 1, (2**31, 0)), "`shift` takes 2 numbers"),
    ]:
        with pytest.raises(neargpu.BadInput, match=says):
            axpy(*arguments)
    assert x.tolist() == [1] * 4


def test_an_array_too_small_for_its_binding_fails_alone(lease, xp):
    fixed = lease.wgsl(AXPY.replace("x: array<f32>", "x: array<f32, 64>"), "axpy")
    product, y = xp.ones((8, 8)) @ xp.ones((8, 8)), xp.ones(4)
    fixed(1, xp.ones(4), y, 1, (0, 0))
    with pytest.raises(neargpu.OperationFailed, match="256"):
        y.get()
    assert (product.get() == 8).all()


def test_a_loop_that_lavapipe_would_cut_short_is_refused(lease, xp):
    count = lease.wgsl(COUNT)
    for turns in (100_000, 100_001):
        total = xp.zeros(1, "int32")
        count(1, total, turns)
        with pytest.raises(neargpu.Unsupported, match="65,535"):
            total.get()
    count(1, total := xp.zeros(1, "int32"), 60_000)
    assert total.item() == 30_001


@pytest.mark.parametrize(
    ("declaration", "says"),
    [
        ("@group(1) @binding(0) var<uniform> a: f32;", r"`a`, on line 2 .*@group\(0\)"),
        ("@group(0) @binding(0) var picture: texture_2d<f32>;", "var<storage> or var<uniform>"),
        ("@group(0) @binding(1) var<uniform> a: f32;", r"no @binding\(0\)"),
        ("@group(0) @binding(0) var<uniform> a: Settings;", "or a vector of them"),
    ],
)
def test_a_binding_that_cannot_be_called_is_named(declaration, says):
    with pytest.raises(neargpu.BadInput, match=says):
        bindings_of(f"// first\n{declaration}")


def test_comments_become_spaces():
    assert without_comments("a/* b /* c */\n// */d // e /*\nf//") == "a            \n     d        \nf  "


def test_the_example_agrees_with_numpy(lease, webgpu_laptop):
    *picture, verdict = webgpu_laptop.cli("run", Path(__file__).parents[4] / "examples" / "coral.py").splitlines()
    assert float(verdict.rpartition(" ")[2]) < 1e-5
    assert len(picture) == 16 and {" ", "o"} <= set("".join(picture))


def test_the_manuals_examples(lease, webgpu_laptop, tmp_path):
    printed = run_examples("webgpu.md", webgpu_laptop, tmp_path)
    assert float(re.search(r"\d\.\d+", printed)[0]) == pytest.approx(np.pi**0.5, rel=1e-3)
