"""Operators that a library defines for itself, and libraries that look for native CUDA code."""

import itertools
import sys

import pytest
import torch

import neargpu

NAMES = (f"outside_{number}" for number in itertools.count())


@pytest.fixture
def define(cuda):
    library = torch.library.Library(next(NAMES), "DEF")

    def define(schema, **kernels):
        library.define(f"work{schema}")
        for key, kernel in kernels.items():
            library.impl("work", kernel, key)
        return getattr(torch.ops, library.ns).work

    return define


def test_a_kernel_in_python_for_cuda_runs_on_the_device(define):
    triple = define("(Tensor x) -> Tensor", CPU=lambda x: x * 0, CUDA=lambda x: x * 3)
    down = neargpu.report().bytes_down
    result = triple(torch.ones(2, device="cuda"))
    assert neargpu.report().bytes_down == down and result.is_cuda and result.tolist() == [3, 3]


def test_one_with_only_a_cpu_kernel_runs_here_with_one_notice_and_shows_in_the_report(define, capsys):
    work = define("(Tensor[] xs, *, Tensor? more) -> (Tensor, int)", CPU=lambda xs, *, more: (sum(xs) + more, len(xs)))
    x = torch.arange(2.0, device="cuda")
    for _ in range(3):
        total, count = work([x, x], more=x)
    assert (total.is_cuda, total.tolist(), count) == (True, [0, 3], 2)
    name = work.default.name()
    assert capsys.readouterr().err.count(f"The lender cannot run {name}") == 1
    (local,) = (each for each in neargpu.report().local_operators if each.name == name)
    assert local.calls == 3 and 0 < local.seconds < neargpu.report().wall_s


@pytest.mark.parametrize("schema", ["(Tensor(a!) x, Tensor y) -> Tensor(a!)", "(Tensor x, Tensor y) -> Tensor"])
def test_what_it_writes_here_reaches_the_device_even_if_its_schema_does_not_say_so(define, schema):
    def add_into(x, y):
        x.numpy()[:] += y.numpy()
        return x

    whole, y = torch.zeros(4, device="cuda"), torch.ones(2, device="cuda")
    define(schema, CPU=add_into)(whole[::2], y).mul_(2)
    assert (whole.tolist(), y.tolist()) == ([2, 0, 2, 0], [1, 1])


def test_one_that_can_run_nowhere_is_named(define):
    with pytest.raises(neargpu.Unsupported, match=r"::work is compiled code for CUDA alone.*plain PyTorch path"):
        define("(Tensor x) -> Tensor")(torch.ones(1, device="cuda"))


LOOKS_FOR_TRITON = """
    import importlib.util, sys, torch
    try:
        import fast_path
    except ImportError:
        fast_path = None
    print(importlib.util.find_spec("triton"), fast_path, torch.compile(lambda x: x.sin() * 0 + 1)(torch.ones(1)).item())
    import triton
    print(triton.__name__)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs Triton")
def test_triton_is_missing_for_code_that_can_do_without_it(borrower, script):
    script("import triton.language", "fast_path.py")
    assert borrower.cli("run", script(LOOKS_FOR_TRITON)).split() == ["None", "None", "1.0", "triton"]


OLDER_LENDER = """
import sys
if "neargpu.worker" in sys.orig_argv:
    from neargpu.environments.startup.neargpu_imports import after_whole_import

    def age():
        import torch
        services = sys.modules["neargpu.worker.engines.pytorch.services"]
        torch.__version__, listed = "2.10.99", services.operators_for
        services.operators_for = lambda kind: [name for name in listed(kind) if not name.startswith(("erf", "sort"))]

    after_whole_import("neargpu.worker.engines.pytorch.services", age)
"""


def test_an_operator_that_the_lenders_version_lacks_runs_here(machine, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(OLDER_LENDER)
    den, laptop = machine("den", start=False), machine("laptop")
    den.variables["PYTHONPATH"] = str(tmp_path)
    laptop.attach_to(den.start("--port", "0"))
    program = """if True:
        import neargpu, torch
        host = torch.tensor([2.0, -1.0, 0.5])
        x = host.cuda()
        assert x.erf().is_cuda and x.erf().cpu().equal(host.erf()) and (x + 1).erf_().cpu().equal((host + 1).erf())
        assert [each.tolist() for each in x.sort()] == [[-1, 0.5, 2], [1, 2, 0]]
        print(sorted(each.name for each in neargpu.report().local_operators))
    """
    assert laptop.cli("run", "-c", program) == "['aten::erf', 'aten::erf_', 'aten::sort']\n"
