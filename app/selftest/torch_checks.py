"""The self-test's PyTorch programs. Every input is drawn on the CPU, so each side computes from the same numbers."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from .records import LIMIT_BYTES, MOST_VALUES, OUT_OF_MEMORY, Check, Result

_WORDS, _WIDTH, _HEADS = 512, 256, 4

Model = Callable[[int], tuple[nn.Module, Any, Any]]
"""Makes a model, and inputs and labels for a batch of a size."""


class _Transformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding, self.head = nn.Embedding(_WORDS, _WIDTH), nn.Linear(_WIDTH, _WORDS)
        parts = [[nn.LayerNorm(_WIDTH), nn.Linear(_WIDTH, 3 * _WIDTH), nn.Linear(_WIDTH, _WIDTH)] for _ in range(4)]
        self.blocks: Any = nn.ModuleList(map(nn.ModuleList, parts))

    def forward(self, tokens: Any, cache: dict[int, Any] | None = None) -> Any:
        hidden = self.embedding(tokens)
        for at, (norm, project, mix) in enumerate(self.blocks):
            heads = project(norm(hidden)).unflatten(2, (3, _HEADS, -1)).permute(2, 0, 3, 1, 4)
            past = heads[1:]
            if cache is not None:
                past = cache[at] = torch.cat([cache[at], past], 3) if at in cache else past
            attended = F.scaled_dot_product_attention(heads[0], past[0], past[1], is_causal=cache is None)
            hidden = hidden + F.gelu(mix(attended.transpose(1, 2).flatten(2)))
        return self.head(hidden).mT


class _Recurrent(nn.LSTM):
    def forward(self, steps: Any) -> Any:  # type: ignore[override]
        return super().forward(steps)[0][:, -1]


def _transformer(batch: int) -> tuple[nn.Module, Any, Any]:
    tokens = torch.randint(_WORDS, (batch, 129))
    return _Transformer(), tokens[:, :-1], tokens[:, 1:]


def _convolutional(batch: int) -> tuple[nn.Module, Any, Any]:
    layers = [nn.Conv2d(3, 32, 3, padding=1, bias=False), nn.BatchNorm2d(32), nn.SiLU(), nn.AvgPool2d(2)]
    layers += [nn.Conv2d(32, 64, 3, padding=1), nn.GroupNorm(8, 64), nn.SiLU(), nn.Conv2d(64, 64, 3, groups=64)]
    model: Any = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10))
    return model.to(memory_format=torch.channels_last), torch.randn(batch, 3, 64, 64), torch.randint(10, (batch,))


def _recurrent(batch: int) -> tuple[nn.Module, Any, Any]:
    return _Recurrent(64, 128, 2, batch_first=True), torch.randn(batch, 64, 64), torch.randint(128, (batch,))


def _training(place: Any, make: Model, batch: int, low: Any = None) -> Callable[[], list[Any]]:
    """Return a step, which gives its scores, its loss and the first weight's gradient."""
    torch.manual_seed(0)
    model, inputs, labels = (each.to(place) for each in list[Any](make(batch)))
    optimizer, first = torch.optim.AdamW(model.parameters(), 1e-4), next(model.parameters())
    # Apple's GPUs have no float64, which the scaler uses.
    scaler = torch.amp.GradScaler(place.type, 256.0, enabled=low is torch.float16 and not torch.backends.mps.is_built())

    def step() -> list[Any]:
        optimizer.zero_grad()
        with torch.autocast(place.type, low) if low else contextlib.nullcontext():
            scores = model(inputs)
        loss = F.cross_entropy(scores.float(), labels)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        return [scores, loss.cpu(), first.grad]

    return step


def _decoding(place: Any) -> Callable[[], list[Any]]:
    torch.manual_seed(0)
    model, tokens = _Transformer().to(place), torch.randint(_WORDS, (1, 16)).to(place)

    def step() -> list[Any]:
        cache: dict[int, Any] = {}
        with torch.inference_mode():
            return [model(token, cache).cpu() for token in tokens.split(1, dim=1)]

    return step


def _linear_algebra(x: Any, y: Any) -> list[Any]:
    square = x.mT @ x + torch.eye(x.shape[1], device=x.device)
    return [x @ y.mT, torch.einsum("ij,kj->ki", x, y), torch.linalg.cholesky(square), torch.linalg.inv(square)]


_OPERATORS: dict[str, Callable[[Any, Any], list[Any]]] = {
    "Elementwise operators": lambda x, y: [x * y + 1, x.exp(), x.mT.tanh(), torch.where(x > y, x, 0.5), x.int() // 2],
    "Reductions": lambda x, y: [x.sum(0), x.var(1), x.amax(), x.argmin(1), x.cumsum(1), x.softmax(0), x.norm(dim=1)],
    "Indexing": lambda x, y: [x[x > y], x[[3, 1], 2:9], x.gather(1, y.argmax(1, True)), x.flip(0), x.mT.tril()],
    "Sorting": lambda x, y: [
        *x.sort(1),
        *x.topk(5),
        x.median(),
        x.round().unique(),
        torch.searchsorted(x.sort()[0], y),
    ],
    "Linear algebra": _linear_algebra,
    "Fourier transforms": lambda x, y: [torch.fft.rfft(x), torch.fft.fft2(x), torch.fft.irfft(torch.fft.rfft(y))],
}


def _operators(place: Any, work: Callable[[Any, Any], list[Any]]) -> list[Any]:
    torch.manual_seed(0)
    return work(*(3 * torch.randn(2, 96, 64)).to(place))


def _random_numbers(place: Any) -> list[Any]:
    """Draw random numbers. Each kind of device has its own, so the CPU can vouch only for their moments."""

    def draw() -> Any:
        torch.manual_seed(1)
        return F.dropout(torch.randn(2**18, device=place) + 1, 0.25)

    drawn = draw()
    return [torch.stack([drawn.mean(), drawn.std()]), f"a seed repeats: {drawn.cpu().equal(draw().cpu())}"]


def _out_of_memory(place: Any, direct: bool) -> list[str]:
    if direct:
        module = torch.get_device_module(place.type)
        module.set_per_process_memory_fraction(min(1.0, LIMIT_BYTES / module.mem_get_info(place)[1]), place)
    kept, outcome = torch.arange(8).to(place), "no error"
    try:
        torch.ones(LIMIT_BYTES + 2**28, dtype=torch.uint8, device=place)
    except torch.OutOfMemoryError:
        outcome = OUT_OF_MEMORY[0]
    return [outcome, OUT_OF_MEMORY[1] if kept.tolist() == [*range(8)] else "the earlier data lost"]


def checks(device: str, large: bool) -> list[Check]:
    """List the checks. A `large` batch is timed on a GPU, whose time would otherwise be all launches."""
    place = torch.device(device)
    torch.backends.cudnn.allow_tf32 = False  # or convolutions would keep only three digits

    def model(title: str, make: Model, low: Any = None) -> Check:
        def results() -> list[Any]:
            step = _training(place, make, 2, low)
            return [*step(), step()[1]]  # the second loss follows from the optimizer's step

        timed = functools.partial(_training, place, make, 64 if large else 4, low) if large or not low else None
        return Check(title, results, 5e-2 if low else 5e-3, timed)

    return [
        model("Training a transformer", _transformer),
        model("Training a convolutional network", _convolutional),
        model("Training an LSTM", _recurrent),
        Check("Decoding token by token", lambda: _decoding(place)(), 5e-3, functools.partial(_decoding, place)),
        model("Autocast to float16", _transformer, torch.float16),
        model("Autocast to bfloat16", _transformer, torch.bfloat16),
        *(Check(title, functools.partial(_operators, place, work)) for title, work in _OPERATORS.items()),
        Check("Random numbers", functools.partial(_random_numbers, place), 3e-2),
    ]


def memory_check(device: str, direct: bool) -> Check:
    return Check("Out of memory in PyTorch", functools.partial(_out_of_memory, torch.device(device), direct))


def noted(tensor: Any) -> Result:
    values = tensor.detach().cpu().to(torch.complex128).numpy().tobytes() if tensor.numel() < MOST_VALUES else b""
    strides = tuple(stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if size > 1)
    exact = not (tensor.is_floating_point() or tensor.is_complex())
    return Result(f"{tensor.dtype} {[*tensor.shape]}", strides, values, exact)
