"""What cannot work says so, and nothing aborts the interpreter."""

import functools
import gc
import json
import signal
import subprocess
import sys
import sysconfig
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import neargpu
from testbed.effort import turns
from testbed.machine import NEARGPU
from testbed.patience import HANG_S


def test_a_shape_error_is_raised_at_its_line_and_harms_nothing(cuda):
    x = torch.ones(2, 3, device="cuda")
    for wrong in (lambda: x @ x, lambda: x.add_(x.T), lambda: torch.cat([x, x.T]), lambda: x.long().add_(0.5)):
        with pytest.raises(RuntimeError) as raised:
            wrong()
        assert isinstance(raised.value, neargpu.Error)
    assert x.sum().item() == 6


def test_linear_algebra_fails_with_pytorchs_own_type_at_its_line(cuda):
    with pytest.raises(torch.linalg.LinAlgError):
        torch.linalg.cholesky(-torch.eye(2, device="cuda"))


def fail_late():
    """Only the kernel looks at this number, once a call of its kind has been right."""
    x = torch.ones(2, 2, device="cuda")
    return [x.renorm(power, 0, 1.0) for power in (2.0, -2.0)][1]


def test_a_late_error_names_its_operation_and_what_it_touched_is_never_read(cuda):
    kept, touched = torch.ones(2, device="cuda"), torch.zeros(2, device="cuda")
    touched += fail_late().float()[0]
    for read in (kept.cpu, touched.cpu, touched[:1].sum().item):
        with pytest.raises(RuntimeError, match=r"renorm of \(2, 2\) failed on lender"):
            read()
    assert kept.tolist() == [1, 1]
    touched[:1].copy_(kept[:1])
    with pytest.raises(RuntimeError, match="renorm"):
        touched.cpu()
    assert touched.copy_(torch.tensor([4.0, 5.0])).tolist() == [4, 5]  # as load_state_dict does


def test_a_late_refusal_leaves_its_target_alone_and_is_raised_in_each_thread_that_could_miss_it(cuda):
    x, other = torch.ones(2, 2, device="cuda"), torch.ones(3, 3, device="cuda")
    for power in (2.0, -2.0):
        x.renorm_(power, 0, 9.0)
        other.renorm_(power, 0, 9.0)
    with ThreadPoolExecutor(1) as thread:
        for wait in (lambda: thread.submit(x.cpu).result(), x.cpu):
            for shape in ("2, 2", "3, 3"):
                with pytest.raises(RuntimeError, match=rf"renorm_ of \({shape}\)"):
                    wait()
            assert wait().tolist() == [[1, 1], [1, 1]]
    assert other.sum().item() == 9


def test_a_late_error_goes_to_the_thread_that_caused_it(cuda):
    fail_late()
    seen = []
    thread = threading.Thread(target=lambda: seen.append(torch.ones(1, device="cuda").item()))
    thread.start()
    thread.join()
    assert seen == [1]
    with pytest.raises(RuntimeError, match="renorm"):
        torch.cuda.synchronize()


def test_sync_pins_a_late_error_to_its_line(borrower, script):
    path = script("""\
        import torch
        x = [torch.ones(2, 2, device="cuda").renorm(power, 0, 1.0) for power in (2.0, -2.0)]
        print(x)
    """)
    assert 'job.py", line 2' in borrower.attempt("run", "--sync", path).stderr


@pytest.mark.parametrize(
    ("attempt", "says"),
    [
        (lambda x: x.to_sparse().normal_(), "normal_.*to_dense"),
        (lambda x: torch.quantize_per_tensor(x, 1, 0, torch.qint8), "quantize_per_tensor.*on the CPU"),
        (lambda x: torch.from_file("/etc/passwd", size=1, device="cuda"), "from_file"),
        (lambda x: torch.choose_qparams_optimized(x.view(-1), 4, 4, 0.1, 4), "choose_qparams_optimized"),
        (lambda x: torch.cuda.CUDAGraph(), "CUDAGraph.*Call the model directly"),
        (lambda x: torch.cuda.temperature(), "only its load and its memory"),
        (lambda x: torch.cuda.current_stream().cuda_stream, "kernels of its own"),
        (lambda x: x.__dlpack__(), r"\.cpu\(\)"),
        (lambda x: x.__cuda_array_interface__, r"\.cpu\(\)"),
        (lambda x: torch.multiprocessing.reductions.reduce_tensor(x), r"tensor\.cpu\(\)"),
    ],
)
def test_what_cannot_work_is_named_with_the_next_step(cuda, attempt, says):
    with pytest.raises(neargpu.Unsupported, match=says):
        attempt(torch.ones(2, 2, device="cuda"))


def test_this_machines_own_gpus_are_out_of_reach(cuda):
    assert not (torch.backends.mps.is_available() or torch.mps.is_available() or torch.xpu.is_available())
    assert not hasattr(torch.ones(1, device="cuda"), "__cuda_array_interface__")
    with pytest.raises(neargpu.Unsupported, match=r'own mps device.*"cuda"'):
        torch.empty(1, device="mps")


EXTENSION = """
#include <Python.h>
const char *imports = "cudaLaunchKernel";
static PyObject *scale(PyObject *self, PyObject *x) { Py_RETURN_NONE; }
static PyMethodDef methods[] = {{"scale", scale, METH_O, "scale(arg0: torch.Tensor) -> None"}, {0}};
static PyModuleDef module = {PyModuleDef_HEAD_INIT, "fast_kernels", 0, -1, methods};
PyMODINIT_FUNC PyInit_fast_kernels(void) { return PyModule_Create(&module); }
"""


@pytest.mark.skipif(sys.platform != "linux", reason="builds an extension with cc")
def test_a_cuda_extension_never_gets_a_made_up_pointer(cuda, script, monkeypatch):
    source = script(EXTENSION, "fast_kernels.c")
    build = ["cc", "-shared", "-fPIC", "-I", sysconfig.get_path("include"), source, "-o", source.with_suffix(".so")]
    subprocess.run(build, check=True)
    monkeypatch.syspath_prepend(source.parent)
    import fast_kernels

    assert fast_kernels.scale(torch.ones(1)) is None
    with pytest.raises(neargpu.Unsupported, match=r"fast_kernels\.scale is a compiled CUDA extension"):
        fast_kernels.scale(torch.ones(1, device="cuda"))


@pytest.mark.skipif(sys.platform != "linux", reason="needs Triton")
def test_a_triton_kernel_is_named(borrower, script):
    path = script("""
        import os, torch, triton
        assert os.environ["USE_HUB_KERNELS"] == "NO"

        @triton.jit
        def add_one(x):
            pass

        add_one[(1,)](torch.ones(1, device="cuda"))
    """)
    assert "The Triton kernel add_one cannot run on a borrowed GPU" in borrower.attempt("run", path).stderr


@pytest.mark.parametrize("where", ["tensor hook", "node hook", "function", "unpack hook", "nested"])
def test_an_exception_in_the_backward_pass_is_raised_as_itself(cuda, where, request):
    request.addfinalizer(functools.partial(gc.set_threshold, *gc.get_threshold()))
    gc.set_threshold(3, 1000)  # so that one is due at the worst moment

    def fail(*_):
        raise KeyError(where)

    class Failing(torch.autograd.Function):
        forward, backward = staticmethod(lambda ctx, x: x * 1), staticmethod(fail)

    def hooked(x):
        if (y := x * 2).requires_grad:
            y.register_hook(fail)
        return y

    for _ in range(40):  # more than the guard keeps in reserve
        x = torch.ones(2, device="cuda", requires_grad=True)
        with torch.autograd.graph.saved_tensors_hooks(lambda x: x, fail if where == "unpack hook" else lambda x: x):
            y = {
                "tensor hook": hooked,
                "function": Failing.apply,
                "nested": lambda x: torch.utils.checkpoint.checkpoint(hooked, x, use_reentrant=True),
            }.get(where, torch.sin)(x)
        if where == "node hook":
            y.grad_fn.register_hook(fail)
        with pytest.raises(KeyError, match=where):
            torch.autograd.Variable._execution_engine.run_backward((y,), (x.detach(),), False, False, (), True, True)
    assert gc.isenabled()


@pytest.mark.skipif(sys.platform == "win32", reason="needs Unix signals")
def test_ctrl_c_at_any_point_of_a_training_step_is_an_ordinary_exception(borrower, script):
    path = script("""
        import random, signal, sys, timeit, torch
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        assert signal.getsignal(signal.SIGINT) is signal.getsignal(signal.SIGALRM) is signal.default_int_handler
        model = torch.nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).cuda()
        model.linear1.weight.register_hook(lambda gradient: gradient * 1)
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        marks = torch.arange(1000.0, device="cuda")

        def step():
            model(torch.randn(2, 5, 8).cuda()).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            marks.sum().item()

        step()
        step_s = timeit.timeit(step, number=5) / 5
        random.seed(0)
        for turn in range(int(sys.argv[1])):
            try:
                signal.setitimer(signal.ITIMER_REAL, random.uniform(0.0001, 1.5 * step_s))
                for _ in range(2000):
                    step()
                raise SystemExit("an interrupt was lost")
            except KeyboardInterrupt:
                torch.set_grad_enabled(True)  # PyTorch's own contexts can be left half way
            assert marks[turn].item() == turn  # and not the answer to the interrupted wait
        print("ready", flush=True)
        while True:
            step()
    """)
    program = borrower.spawn(*NEARGPU, "run", path, str(turns(150, 400)))
    assert program.stdout.readline() == "ready\n", program.stderr.read()
    program.send_signal(signal.SIGINT)
    assert program.wait(HANG_S) == -signal.SIGINT and "KeyboardInterrupt" in program.stderr.read()


def test_a_loop_that_halves_its_batch_carries_on_and_trains_as_if_it_had_never_failed(machine, script, borrower):
    lender, laptop = machine("den"), machine("laptop")
    laptop.attach_to(lender, borrower.device)
    limit = 200 << 20 if borrower.device == "cpu" else 1200 << 20  # a GPU's context counts too
    lender.cli("share", borrower.device, "--memory", str(limit))
    path = script("""
        import gc, json, torch
        gc.disable()  # what a failed step held must go with its exception

        def train(batch):
            torch.manual_seed(0)
            layers = torch.nn.Linear(16, 2048), torch.nn.GELU(), torch.nn.Linear(2048, 1)
            model, batches = torch.nn.Sequential(*layers).cuda(), []
            optimizer = torch.optim.AdamW(model.parameters())
            while len(batches) < 3:
                try:
                    optimizer.zero_grad()
                    model(torch.ones(batch, 16, device="cuda")).square().mean().backward()
                    optimizer.step()
                    batches.append(batch)
                except torch.OutOfMemoryError as error:
                    assert str(error).startswith("CUDA out of memory.") and "den" in str(error)
                    batch //= 2
            return batches, model[0].weight.sum().item()

        batches, weights = train(1 << 17)
        print(json.dumps([batches, weights == train(batches[0])[1], torch.cuda.mem_get_info()[1]]))
        try:
            torch.ones(torch.cuda.mem_get_info()[1] // 3).cuda()
        except torch.OutOfMemoryError:
            print(torch.ones(1).cuda().item())
    """)
    summary, after_upload = laptop.cli("run", path, env={"PYTHONPATH": borrower.variables["PYTHONPATH"]}).splitlines()
    batches, same_weights, total = json.loads(summary)
    assert 1024 <= batches[0] == batches[-1] <= 8192 * (limit // (200 << 20))
    assert same_weights and total == limit and after_upload == "1.0"


def test_more_than_the_device_has_is_out_of_memory_at_its_line(cuda):
    with pytest.raises(torch.OutOfMemoryError) as raised:
        torch.empty(1 << 39, dtype=torch.uint8, device="cuda")
    assert isinstance(raised.value, neargpu.OutOfMemory) and torch.ones(1, device="cuda").item() == 1


@pytest.mark.gpu
def test_an_index_out_of_range_on_a_real_gpu_ends_the_lease_with_its_cause(machine, script):
    borrower = machine("laptop")
    borrower.attach_to(machine("den"), "cuda:0")
    source = "import torch; torch.ones(2).cuda()[torch.tensor([9]).cuda()].cpu()"
    assert "cannot be cleared" in borrower.attempt("run", script(source)).stderr
