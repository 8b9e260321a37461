"""TorchScript takes a borrowed device for CUDA, in whichever way a script was made."""

import io
import sys

import pytest
import torch
from torch import nn

pytestmark = [pytest.mark.usefixtures("cuda"), pytest.mark.filterwarnings("ignore:.*torch.jit")]
needs_scripting = pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="PyTorch 2.16 cannot script or trace")

RUNS = 4  # the executor profiles the first, and optimises later ones


def one_more_on_cuda(x):
    return x + 1 if x.is_cuda else x


class Asker:
    def __init__(self):
        pass

    def on_cuda(self, x: torch.Tensor) -> bool:
        return x.is_cuda


class Counting(nn.Module):
    def forward(self, x):
        for _ in range(2):
            if Asker().on_cuda(x) and x.is_cuda and not x.is_cpu:
                x = x + 1
        return one_more_on_cuda(x)


def reloaded(module):
    torch.jit.save(module, file := io.BytesIO())
    return torch.jit.load(io.BytesIO(file.getvalue()))


@pytest.mark.parametrize(
    ("make", "added"),
    [
        pytest.param(lambda: torch.jit.script(one_more_on_cuda), 1, marks=needs_scripting),
        pytest.param(lambda: torch.jit.script(nn.Sequential(Counting(), Counting())), 6, marks=needs_scripting),
        pytest.param(lambda: torch.jit.freeze(torch.jit.script(Counting().eval())), 3, marks=needs_scripting),
        pytest.param(lambda: reloaded(torch.jit.script(Counting())), 3, marks=needs_scripting),
        (lambda: torch.jit.CompilationUnit("def f(x):\n    return x + int(x.is_cuda)\n").f, 1),
    ],
)
def test_is_cuda_is_true_of_a_borrowed_tensor_only(make, added):
    scripted = make()
    for _ in range(RUNS):
        assert [scripted(torch.zeros((), device=place)).item() for place in ("cuda", "cpu")] == [added, 0]


@needs_scripting
def test_a_script_that_was_saved_without_neargpu_is_right_too(script, natively, tmp_path):
    path = script("""
        import sys, torch

        class Counting(torch.nn.Module):
            def forward(self, x):
                return x + 1 if x.is_cuda else x

        torch.jit.script(torch.nn.Sequential(Counting())).save(sys.argv[1])
    """)
    natively(path, tmp_path / "model.pt")
    assert torch.jit.load(tmp_path / "model.pt")(torch.zeros((), device="cuda")).item() == 1


BEFORE_ACTIVATION = """
    import neargpu, torch

    class Counting(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("one", torch.ones(()))

        def forward(self, x, times: int = 1):
            return x + times * self.one if self.one.is_cuda else x

    def loaded(module):
        torch.jit.script(module.eval()).save(PATH)
        return torch.jit.load(PATH)

    def made():
        def counting(x, times: int = 1):
            return x + times if x.is_cuda else x

        return torch.jit.script(counting), loaded(Counting()), loaded(torch.nn.Sequential(Counting(), Counting()))

    PATH = __file__ + ".pt"
    unused, used = made(), made()
    assert [each(torch.zeros(())).item() for each in used for _ in range(3)] == [0] * 9
    neargpu.activate()
    x = torch.zeros((), device="cuda")
    for function, module, nested in unused, used:
        assert [each(torch.zeros(())).item() for each in (function, module, nested)] == [0] * 3
        module.cuda(), nested.cuda()

        @torch.jit.script
        def later(x):
            return function(x, 4)

        for _ in range(3):
            results = function(x), function(x, 2), module(x), module(x, times=3), nested(x), later(x)
            print(*(int(each) for each in results), int(torch.jit.freeze(nested)(x)))
"""


@needs_scripting
def test_a_script_that_was_loaded_or_run_before_activation_is_right_too(borrower, script):
    process = borrower.spawn(sys.executable, script(BEFORE_ACTIVATION))
    printed, errors = process.communicate()
    assert printed.splitlines() == ["1 2 1 3 2 4 2"] * 6, errors


def test_each_way_of_naming_the_gpu_works():
    unit = torch.jit.CompilationUnit('def f(x):\n    return x.to("cuda") + x.cuda() + torch.ones(2, device="cuda")\n')
    assert [unit.f(torch.ones(2)).tolist() for _ in range(RUNS)] == [[3, 3]] * RUNS


def mixed_precision(x):
    with torch.autocast("cuda", dtype=torch.bfloat16):
        product = torch.mm(x, x)
        return product, product.softmax(0)


@needs_scripting
def test_autocast_inside_a_script_casts():
    scripted, x = torch.jit.script(mixed_precision), torch.randn(3, 3, device="cuda")
    for _ in range(RUNS):
        torch.testing.assert_close(scripted(x), mixed_precision(x))


@pytest.mark.parametrize(("low", "width"), [(torch.bfloat16, 16), (torch.float16, 32)])
@needs_scripting
def test_a_script_trains_under_autocast_as_its_module_does(low, width):
    """Modules of the same sizes share a graph, which PyTorch ties to the first dtype that it runs in."""
    model, x = nn.Sequential(nn.Linear(8, width), nn.ReLU(), nn.Linear(width, 4)).cuda(), torch.randn(5, 8).cuda()

    def step(run):
        with torch.autocast("cuda", low):
            scores = run(x)
        return scores, torch.autograd.grad(scores.float().square().mean(), [*model.parameters()])

    scripted = torch.jit.script(model)
    for _ in range(RUNS):
        torch.testing.assert_close(step(scripted), step(model), rtol=2e-2, atol=2e-3)
    assert scripted(x).dtype == torch.float32


class Assigning(torch.nn.Module):
    def forward(self, x):
        y = torch.zeros_like(x)
        y[:, :2] = x[:, 2:] * x.shape[0]
        return y.to(torch.float64) + torch.arange(x.shape[-1]).to(x.device)


TRACED = {
    "convolution": (lambda: torch.nn.Conv2d(4, 4, 3), (1, 4, 6, 6)),
    "transposed": (lambda: torch.nn.ConvTranspose1d(4, 4, 3), (1, 4, 6)),
    "cell": (lambda: torch.nn.GRUCell(4, 4), (2, 4)),
    "recurrent": (lambda: torch.nn.LSTM(4, 4), (3, 2, 4)),
    "attention": (lambda: torch.nn.TransformerEncoderLayer(4, 2, 8), (3, 2, 4)),
    "assignment": (Assigning, (2, 4)),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", TRACED)
@needs_scripting
def test_a_trace_follows_its_input(cuda, name):
    make, shape = TRACED[name]
    layer, x = make().eval(), torch.randn(shape)
    wanted = layer(x * 2)
    traced = torch.jit.trace(layer.cuda(), x.cuda())
    torch.testing.assert_close(traced(x.cuda() * 2), wanted, check_device=False, rtol=1e-3, atol=1e-3)
