"""Activation, child processes, several devices, and versions."""

import json
import sys

import pytest
import torch

CPU_WORK = """
    import hashlib, sys, torch
    from torch import nn

    torch.manual_seed(0)
    with torch.device("meta"):
        results = [torch.tensor([float(make([1.0]).is_meta)], device="cpu") for make in (torch.tensor, torch.asarray)]
    x, padding = torch.randn(2, 5, 8), torch.tensor([[False] * 5, [False] * 3 + [True] * 2])
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 2)
    recurrent = nn.LSTM(8, 4)
    with torch.autocast("cpu"):
        encoder(x).sum().backward()
    recurrent(x)[0].sum().backward()
    torch.optim.AdamW([*encoder.parameters(), *recurrent.parameters()]).step()
    with torch.no_grad():
        results += [encoder.eval()(x, src_key_padding_mask=padding), recurrent(x)[0]]
        results += [torch.jit._script.script(encoder)(x)]
    results += [torch.rand(3), torch.randperm(9, generator=torch.Generator().manual_seed(1))]
    print(hashlib.sha256(b"".join(each.detach().numpy().tobytes() for each in results)).hexdigest())
"""

REPEATED = """
    import hashlib, subprocess, sys
    child = None if sys.argv[1:] else subprocess.Popen([sys.executable, __file__, "child"], stdout=subprocess.PIPE)
    import torch
    from torch import nn

    assert torch.backends.cudnn.deterministic and not torch.backends.cudnn.benchmark
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(1, 4, 3), nn.Dropout(), nn.Flatten(), nn.Linear(144, 2)).cuda()
    model(torch.randn(4, 1, 8, 8, device="cuda")).square().sum().backward()
    print(hashlib.sha256(b"".join(each.grad.cpu().numpy().tobytes() for each in model.parameters())).hexdigest())

    values, where = torch.ones(2, device="cuda"), torch.zeros(2, dtype=torch.long, device="cuda")
    try:
        values.put(where, values).cpu()
    except RuntimeError as error:
        print(str(error)[:200])
    torch.use_deterministic_algorithms(False)
    print(values.put(where, values).tolist())
    if child:
        print("child", child.communicate()[0].decode(), sep="\\n", end="")
"""


def test_deterministic_reaches_the_lender_from_a_program_and_its_child_which_get_the_same_bits(borrower, script):
    parent, child = borrower.cli("run", "--deterministic", script(REPEATED)).split("child\n")
    _, refusal, afterwards = parent.splitlines()
    assert f"failed on {borrower.lender.name}" in refusal and "deterministic implementation" in refusal
    assert parent == child and afterwards == "[1.0, 1.0]"


@pytest.fixture(scope="module")
def two_devices(lasting_machine, borrower):
    """One is the shared lender's, and the other a CPU with a limit that tells it apart."""
    small, laptop = lasting_machine("small"), lasting_machine("both")
    laptop.variables |= {"OMP_NUM_THREADS": "1"}
    laptop.attach_to(borrower.lender, borrower.device)
    laptop.attach_to(small)
    small.cli("share", "cpu", "--memory", "64M")
    laptop.variables["PYTHONPATH"] = borrower.variables["PYTHONPATH"]
    laptop.small = small
    return laptop


def test_activating_changes_no_result_on_the_cpu_and_opens_no_lease(two_devices, script, natively):
    path = script(CPU_WORK)
    done = two_devices.attempt("run", path)
    assert done.stdout == natively(path) and "did not use a borrowed device" in done.stderr, done.stderr


def test_several_devices_with_copies_and_gradients_between_them(two_devices, script):
    path = script("""
        import io, threading, torch
        assert torch.cuda.device_count() == 2
        assert torch.cuda.mem_get_info(1)[1] == 64 << 20 < torch.cuda.mem_get_info(0)[1]
        first, second = torch.nn.Linear(3, 3).to("cuda:0"), torch.nn.Linear(3, 1).cuda(1)
        x = torch.randn(2, 3)
        second(first(x.cuda()).to("cuda:1")).sum().backward()
        torch.testing.assert_close(first.bias.grad.cpu(), 2 * second.weight[0].detach().cpu())
        torch.optim.Adam([*first.parameters(), *second.parameters()]).step()

        with torch.cuda.device(1):
            made = [torch.ones(1, device="cuda"), torch.ones(1).cuda(), torch.ones(1).to("cuda")]
            made += [torch.tensor([1], device="cuda"), torch.empty(2, 3, device="cuda").T, first.bias.to("cuda")]
            made += [torch.cuda.FloatTensor(1)]
            with torch.device("cuda"):
                made.append(torch.tensor([1]))
            other = threading.Thread(target=lambda: made.append(torch.ones(1, device="cuda")))
            other.start(), other.join()
        assert [each.device.index for each in made] == [1] * 8 + [0], made
        beside = made[0].new_tensor([1]), made[0].new(2), made[0].new([1.0]), torch.nn.LazyLinear(1).cuda(1).weight
        assert [each.device.index for each in beside] == [1] * 4

        torch.manual_seed(3)
        draws = [torch.rand(2, device="cuda:1").tolist(), torch.rand(2, device="cuda:0").tolist()]
        torch.manual_seed(3)
        assert draws[::-1] == [torch.rand(2, device="cuda:0").tolist(), torch.rand(2, device="cuda:1").tolist()]

        first.zero_grad()
        torch.nn.DataParallel(first)(torch.cat([x, x + 1])).square().sum().backward()
        parallel, first.weight.grad = first.weight.grad, None
        first(torch.cat([x, x + 1]).cuda()).square().sum().backward()
        torch.testing.assert_close(parallel, first.weight.grad)

        file = io.BytesIO()
        torch.save(made[0], file)
        assert torch.load(io.BytesIO(file.getvalue())).device.index == 1
        made[0].copy_(made[-1] * 5)
        print(made[0])
        made[0] + made[-1]
    """)
    done = two_devices.attempt("run", path)
    assert done.stdout == "tensor([5.], device='cuda:1')\n", done.stderr
    assert "two devices, cuda:1 and cuda:0" in done.stderr and f"on {two_devices.small.name}" in done.stderr


def test_on_chooses_the_one_device(two_devices):
    source = "import torch; print(torch.cuda.device_count(), torch.cuda.mem_get_info()[1] >> 20)"
    assert two_devices.cli("run", "--on", two_devices.small.name, "-c", source) == "1 64\n"


def test_loader_workers_and_child_processes(borrower, script):
    path = script("""
        import multiprocessing, subprocess, sys
        import neargpu
        neargpu.activate()
        assert "torch" not in sys.modules or __name__ != "__main__"  # ComfyUI warns otherwise
        import torch

        def compute(value):
            try:
                return (torch.full((2,), value, device="cuda") * 2).tolist()
            except RuntimeError as error:
                return str(error)

        if __name__ == "__main__":
            total = torch.zeros((), device="cuda")
            methods = [each for each in ("fork", "spawn") if each in multiprocessing.get_all_start_methods()]
            for method in methods:
                total += 1  # still queued when the process forks
                options = {"num_workers": 1, "pin_memory": True, "multiprocessing_context": method}
                for batch in torch.utils.data.DataLoader(torch.arange(8.0), 4, **options):
                    assert batch.is_pinned()
                    total += batch.to("cuda", non_blocking=True).sum()
                with multiprocessing.get_context(method).Pool(1) as pool:
                    print(pool.apply(compute, [3]), flush=True)
            assert total.item() == 29 * len(methods)
            subprocess.run([sys.executable, "-c", "import torch; print(torch.ones(1).cuda())"], check=True)
    """)
    out, errors = borrower.spawn(sys.executable, path).communicate()
    *forked, spawned, child = out.splitlines() or [errors]
    assert (spawned, child) == ("[6, 6]", "tensor([1.], device='cuda:0')"), errors
    assert all("forked process" in line and "spawn" in line for line in forked)


def test_exit_is_clean_with_graphs_threads_and_work_left_over(borrower, script):
    path = script("""
        import atexit, sys, torch
        from torch.utils.data import DataLoader

        if __name__ == "__main__":
            model = torch.nn.GRU(4, 4).cuda()
            atexit.register(lambda: print(loss.isfinite().item()))
            batches = iter(DataLoader(torch.ones(64, 4), 4, num_workers=1, pin_memory=True))
            loss = model(next(batches).cuda())[0].sum()
            loss.backward(retain_graph=True)
            cycle = [loss, torch.cuda.Event(enable_timing=True), torch.Generator("cuda")]
            cycle.append(cycle)
            sys.exit(3)
    """)
    done = borrower.attempt("run", path, env={"PYTHONPATH": ""})  # which makes it end with every collection
    assert (done.returncode, done.stdout) == (3, "True\n") and "Error" not in done.stderr, done.stderr


def other_torch(folder, version):
    """A package that stands first on the path, and has nothing but a version."""
    (folder / "torch").mkdir(parents=True)
    for name in ("__init__.py", "version.py"):
        (folder / "torch" / name).write_text(f"__version__ = {version!r}\n")
    return {"PYTHONPATH": str(folder)}


@pytest.mark.parametrize("version", ["2.9.1+cu128", "1.13.0a0+git1234"])
def test_a_borrower_with_too_old_a_torch_is_told_what_to_install(borrower, tmp_path, version):
    done = borrower.attempt("run", "-c", "import torch", env=other_torch(tmp_path, version))
    assert done.returncode == 1 and done.stderr.count("\n") == 1
    assert f"PyTorch {version}, and NearGPU works with 2.10 to 2.16" in done.stderr and "pip install" in done.stderr


@pytest.mark.usefixtures("arrays_too")
def test_a_lender_with_an_unsupported_torch_is_refused_at_the_start_naming_both(machine, tmp_path):
    lender, laptop = machine("den", start=False), machine("laptop")
    lender.variables |= other_torch(tmp_path / "old", "2.4.1")
    laptop.attach_to(lender.start("--port", "0"))
    assert lender.json("gpus")[-1]["engines"] == ["arrays"]
    done = laptop.attempt("run", "-c", "import torch; torch.ones(1).cuda()")
    assert done.returncode == 1 and "Traceback" not in done.stderr
    assert all(part in done.stderr for part in (lender.name, "2.4.1", torch.__version__, "pip install")), done.stderr


def test_the_engine_is_listed_among_the_lenders_devices(borrower):
    (peer,) = [peer for peer in json.loads(borrower.cli("peers", "--json")) if peer["name"] == borrower.lender.name]
    assert "torch" in peer["devices"][0]["engines"]


def test_activating_with_nothing_attached_says_what_to_do(machine):
    program = machine("alone", start=False).spawn(sys.executable, "-c", "import neargpu; neargpu.activate()")
    assert "No GPU is attached" in program.communicate()[1]
