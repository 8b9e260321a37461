"""The lines of random PyTorch programs. Natively they run on the CPU, so the lender must lend its CPU too.

No index is out of range and no mask selects more than it is given, since CUDA itself reports those late.
A program that compiles takes no second derivative and replaces no `.data`, since both may be refused.
"""

import contextlib
import functools
import random
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F

from .programs import Names, Value

_BLANKS = {
    "t": [f"torch.{name}" for name in "float32 float32 float64 float16 bfloat16 int64 int32 int8 uint8 bool".split()],
    "s": ["(4, 4)", "(4, 4)", "(4, 4)", "(4,)", "(2, 4)", "(4, 1)", "()", "(2, 4, 4)", "(0, 4)"],
    "n": ["2", "3", "-1", "1", "0.5", "-1.5", "True", "300", "-1e9", "70000", "float('nan')", "1e40", "2**40"],
    "p": ["0.3", "0.5", "1.0", "0.0", "1.5", "-0.5"],
    "d": ["0", "0", "1", "-1", "-1", "2"],
    "k": ["0", "1", "2", "3", "5"],
    "r": [":2", "1:", ":-1", "::2", "0", "-1", ":, 1", ":, :2", "1:3, 1:3", "..., None", "None", "7"],
    "u": "abs neg relu sigmoid tanh sqrt exp floor sign logical_not bitwise_not reciprocal".split(),
    "b": "add sub mul div eq lt bitwise_and logical_or copysign atan2".split(),
    "o": "sum mean amax argmax prod std any logsumexp".split(),
    "m": ["torch.no_grad()", "torch.enable_grad()", "torch.inference_mode()"],
    "c": ["dense", "dense", "normed", "counting", "attending"],
}
_OPENING = """
{new} = make({s}, {t})
{new} = make((4, 4), {t})
{new} = make((4, 4), torch.float32)
{new} = make((4, 4), torch.float32).requires_grad_()
"""
_VIEWS = """
{new} = {x}[{r}]
{new} = {x}[{r}]
{new} = {x}.transpose(0, -1)
{new} = {x}.reshape(-1)
{new} = {x}.view({s})
{new} = {x}.expand({s})
{new} = {x}.diagonal()
{new} = {x}.narrow({d}, {k}, {k1})
{new} = {x}.unfold({d}, 2, 1)
{new} = {x}.detach()
{new} = {x}.contiguous()
{new} = {x}.view({t}).view({x}.dtype) if {x}.numel() and {x}.shape[-1:] != (1,) else {x}
"""
_NEW = """
{new} = make({s}, {t})
{new} = {x}.to({t})
{new} = {x}.clone()
{new} = {x}.cpu().to(D, copy=True)
{new} = {x}.{u}()
{new} = {x}.{b}({y})
{new} = {x}.{b}({n})
{new} = {x}.add({y}, alpha={n})
{new} = {x}.pow({n})
{new} = {x} // 3 + {x} % 2
{new} = {x}.{o}({d})
{new} = {x}.cumsum({d})
{new} = {x}.softmax({d})
{new} = {x}.sort(dim={d}, stable=True)[1]
{new} = {x}.topk({k}, {d})[0]
{new} = {x} @ {z}
{new} = {x} @ {y}
{new} = torch.cat([{x}, {y}], {d})
{new} = torch.stack([{x}, {z}], {d})
{new} = torch.where({y} > 0, {x}, {n})
{new} = {x}.masked_fill({y} > 0, {n})
{new} = {x}.clamp({n}, {n1})
{new} = {x}[{y} > 0]
{new} = {x}[at({x}, 0)]
{new} = {x}.index_select({d}, at({x}, {d}))
{new} = {x}.flip({d}).roll({k}).tril()
{new} = torch.full({s}, {n}, dtype={t}, device=D)
{new} = F.pad({x}, (1, {k}), value={n})
{new} = F.layer_norm({x}, (4,), gain)
{new} = F.mse_loss({x}, {y})
{new} = F.dropout({x}, {p})
{new} = F.scaled_dot_product_attention({x}[None, None], {z}[None, None], 2 * {z}[None, None]) if {x}.dim() == 2 else {x}
{new} = F.linear({x}, weight)
{new} = norm({x})
"""
_IN_PLACE = """
{x}.{u}_()
{x}.{b}_({y})
{x}.{b}_({z})
{x}.{b}_({n})
{x}.add_({y}, alpha={n})
{x}.pow_({n})
{x}.addcmul_({z}, {y}, value={n})
{x}.lerp_({y}, {p})
{x}.clamp_({n}, {n1})
{x}.fill_({n})
{x}.zero_()
{x}.copy_({y})
{x}.copy_({y}.cpu().clone())
{x}[{r}] = {n}
{x}[{r}] = {x}[{r1}]
{x}[{r}] += {y}[{r1}]
{x}[{y} > 0] = {n}
{x}[{y} > 0] = {z}[{r}]
{x}[at({x}, 0)] = {y}[:2]
{x}.masked_fill_({y} > 0, {n})
{x}.masked_scatter_({z} > 0, apart({x}, {y}.expand_as({x})))
{x}.index_add_(0, at({x}, 0), apart({x}, {y}[:2]))
{x}.index_copy_(0, at({x}, 0), apart({x}, {y}[:2]))
{x}.index_fill_({d}, at({x}, {d}), {n})
{x}.scatter_(0, at({x}, 0)[None], apart({x}, {y}))
{x}.addmm_({z}, {y})
{x}.cumsum_({d})
{x}.tril_()
{x}.t_()
{x}.unsqueeze_({d})
{x}.uniform_({n}, {n1})
{x}.normal_(0, {p})
{x}.bernoulli_({p})
{x}.random_({k}, {k1})
{x}.exponential_({p})
torch.{b}({y}, {z}, out={x}) if {x}.shape == {y}.shape == {z}.shape else None
torch.mul({y}.detach(), 2, out={x})
torch.mm({z}, {z1}, out={x}) if {x}.shape == {z}.shape == {z1}.shape == (4, 4) else None
torch._foreach_add_([{y}.clone(), {x}], {n})
torch._foreach_mul_([{x}], [{y}])
"""
_GRADIENTS = """
{new} = {x}.detach().clone().requires_grad_()
backward({x}.sum(), True)
backward(({x} * {y}).float().square().mean(), False)
{new} = torch.autograd.grad({x}.sum(), weight, create_graph=not compiling())[0]
weight.data = weight.data if torch.is_inference_mode_enabled() or compiling() else weight.data * 0.5
weight.data.mul_(0.5)
optimizer.step(); optimizer.zero_grad()
norm.train(not norm.training)
modes.enter_context({m})
modes.close()
modes.close()
modes.enter_context(torch.autocast(D, torch.bfloat16))
read({x})
read(weight); read(norm.running_mean)
"""
# CUDA's policy for autocast and the CPU's agree on these.
_UNDER_AUTOCAST = """
{new} = F.linear({x}, weight)
{new} = F.linear({x}.float(), weight).relu()
{new} = {x} @ {y}
{new} = {x}.mul({y})
{new} = {x}[{r}]
weight.data.add_(1)
weight.detach().mul_(0.5)
modes.enter_context({m})
modes.close()
"""
_COMPILED = """
for _ in range(4): {new} = compiled({c})({x}, weight)
for _ in range(4): backward(compiled({c})({x}, weight).float().square().sum(), True)
{new} = compiled({c})({x}, {z})
"""


def dense(x: Any, weight: Any) -> Any:
    return (x @ weight).relu() + x


def normed(x: Any, weight: Any) -> Any:
    return F.layer_norm(x * weight[0], (4,)).mT


def counting(x: Any, weight: Any) -> Any:
    x.add_(1)
    return x[1:] * weight[0, 0]


def attending(x: Any, weight: Any) -> Any:
    heads = (x * weight).reshape(1, 1, -1, 4)
    return F.scaled_dot_product_attention(heads, heads * 2, heads + 1)


def apart(target: Any, source: Any) -> Any:
    """Copy a source whose overlap PyTorch cannot judge, since it has gaps. The result would not be defined."""
    return source if target.numel() and target.is_contiguous() and source.is_contiguous() else source.clone()


def _lines(text: str) -> list[str]:
    return text.strip().splitlines()


def blanks() -> dict[str, Sequence[str]]:
    return dict(_BLANKS)


def opening() -> Sequence[str]:
    return _lines(_OPENING)


def choose(chance: random.Random) -> str:
    if torch.is_autocast_enabled("cpu"):
        return chance.choice(_lines(_UNDER_AUTOCAST))
    kinds = {_VIEWS: 15, _NEW: 27, _IN_PLACE: 35, _GRADIENTS: 22, _COMPILED: 1}
    return chance.choice(_lines(*chance.choices([*kinds], [*kinds.values()])))


@contextlib.contextmanager
def start(borrowed: bool) -> Iterator[Names]:
    device, host = "cuda" if borrowed else "cpu", torch.Generator()

    def make(shape: tuple[int, ...], dtype: Any) -> Any:
        return (torch.randint(0, 24, shape, generator=host) / 4 - 2 * dtype.is_signed).to(dtype).to(device)

    def seed(number: int) -> None:
        host.manual_seed(number)
        torch.manual_seed(number)
        if borrowed:
            torch.cuda.set_rng_state(torch.get_rng_state())
        weight, gain = (make(shape, torch.float32).requires_grad_() for shape in ((4, 4), (4,)))
        optimizer = torch.optim.SGD([weight, gain], 0.01, momentum=0.9, foreach=number % 2 == 0)
        names.update(weight=weight, gain=gain, optimizer=optimizer, norm=torch.nn.BatchNorm1d(4).to(device))

    def at(tensor: Any, dim: int) -> Any:
        return torch.arange(tensor.shape[dim], device=device).flip(0)[:2]

    def backward(loss: Any, again: bool) -> None:
        """How far a pass gets before it fails is not defined, so its gradients are dropped."""
        try:
            loss.backward(retain_graph=again)
        except RuntimeError:
            for tensor in [*names.values(), *names["norm"].parameters()]:
                if isinstance(tensor, torch.Tensor):
                    tensor.grad = None
            raise

    @functools.cache
    def compiled(function: Any) -> Any:
        torch.compiler.reset()
        return torch.compile(function, backend="inductor" if borrowed else "eager")

    def compiling() -> bool:
        return bool(compiled.cache_info().currsize)

    with contextlib.ExitStack() as modes:
        names = {"torch": torch, "F": F, "D": device, "modes": modes}
        names |= {each.__name__: each for each in (make, seed, at, apart, backward, compiled, compiling)}
        names |= {each.__name__: each for each in (dense, normed, counting, attending)}
        yield names


def read(tensor: Any) -> list[Value]:
    strides = [stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if size > 1]
    facts = f"{tensor.dtype} {[*tensor.shape]} {strides if tensor.numel() else []} {tensor.requires_grad}"
    value = Value(facts, str(tensor.tolist()))
    return [value, *(read(tensor.grad) if tensor.is_leaf and tensor.grad is not None else [])]


def settle() -> None:
    torch.cuda.synchronize()
