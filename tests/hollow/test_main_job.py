"""Share, pair, attach and train, with the real CUDA builds on the lender and PyTorch's CPU wheel on the borrower."""

import json
import re
import sys

import pytest

from neargpu.api import actions
from testbed.environments import ROOT
from testbed.hollow import NAME
from testbed.machine import until
from testbed.models import is_cached

EXAMPLES = ROOT / "examples"

TRAINER = """
    import json, tempfile, torch, transformers as hf, neargpu
    name = "distilbert/distilgpt2"
    rows = [{"input_ids": ids, "labels": ids} for ids in torch.randint(1000, (8, 16)).tolist()]
    with tempfile.TemporaryDirectory() as folder:
        how = {"max_steps": 2, "per_device_train_batch_size": 4, "save_strategy": "no", "disable_tqdm": True}
        model = hf.AutoModelForCausalLM.from_pretrained(name, n_layer=1)
        trainer = hf.Trainer(model, hf.TrainingArguments(folder, bf16=True, tf32=True, **how), train_dataset=rows)
        steps = trainer.train().global_step
    print(json.dumps([steps, str(model.device), torch.cuda.get_device_name(), neargpu.report().ops]))
"""


def launches(bench, run):
    with bench.card.traced() as launched:
        printed = bench.output(run())
    return printed, launched


def test_the_command_runs_a_lender_that_shares_the_card_under_the_whole_sandbox(machine, cuda_python):
    den, laptop = machine("den", start=False), machine("laptop")
    command = [cuda_python, "-m", "testbed.hollow", "--memory", "6", "neargpu", "serve", "--port", "0"]
    with den.log.open("w") as log:
        den.node = den.spawn(*command, cwd=ROOT, stdout=log, stderr=log)
    until(den.running)
    assert "kept from your files and keys, the network and other programs" in den.cli("share")
    laptop.cli("attach", den.cli("invite").strip())
    (device,) = den.ask(actions.GetStatus()).shared
    assert (device.id, device.name, device.engines, device.memory_total) == (
        "cuda:0",
        NAME,
        ["arrays", "torch"],
        6 << 30,
    )
    with laptop.borrow() as gpu:
        assert gpu.xp.asarray([1.5, 2.5]).get().tolist() == [1.5, 2.5]  # copies are real
        assert gpu.xp.ones(2).sum().item() != 2  # and kernels are not
    den.stop()
    assert den.node.returncode == 0


def test_the_command_says_what_a_python_lacks(machine, hollow):
    done = machine("den", start=False).spawn(sys.executable, "-m", "testbed.hollow", "true", cwd=ROOT)
    if "+cpu" in pytest.importorskip("torch").__version__:
        assert "has no CUDA build of PyTorch" in done.communicate()[1] and done.returncode == 1
    else:
        assert done.wait() == 0


def test_the_training_example_runs_on_cudnn(bench):
    printed, launched = launches(bench, lambda: bench.borrowing(EXAMPLES / "train.py", cpu_wheel=True))
    assert re.fullmatch(r"(Epoch \d: .* right\n){3}", printed)
    assert launched["cudnnBackendExecute"] >= 2 * 96 and any("BatchNormalizationBackward" in name for name in launched)


def test_a_trainer_takes_its_steps(bench):
    pytest.importorskip("accelerate")
    if not is_cached("distilbert/distilgpt2"):
        pytest.skip("needs the models that `python -m testbed.models` downloads")
    printed, launched = launches(bench, lambda: bench.borrowing(bench.script(TRAINER), cpu_wheel=True))
    steps, place, name, calls = json.loads(printed.splitlines()[-1])
    assert (steps, place, name) == (2, "cuda:0", NAME) and calls > 200
    assert any("FusedAdam" in kernel for kernel in launched) and any(
        re.search("flash|fmha", kernel) for kernel in launched
    )


@pytest.mark.parametrize(
    ("example", "says", "kernel"),
    [
        (["kmeans.py", "2000"], "2,000 points in 8 clusters", "cublas"),
        (["fft_filter.py"], "Signal to noise", "cufftXtExec"),
        (["stencil.py", "64", "10"], "After 10 steps", "diffuse"),
        (["conjugate_gradient.py"], "Largest difference", "cupy_sqrt"),
    ],
)
def test_the_cupy_examples_run(bench, example, says, kernel):
    bench.den.ask(actions.PermitKernels(bench.laptop.name, True))
    script, *arguments = example
    printed, launched = launches(bench, lambda: bench.borrowing(EXAMPLES / script, *arguments, cpu_wheel=True))
    assert says in printed and any(kernel in name for name in launched), launched
