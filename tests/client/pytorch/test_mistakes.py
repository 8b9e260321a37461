"""A call that PyTorch refuses is refused at its line, and leaves the data alone."""

import os

import pytest
import torch

import neargpu
from testbed.differential.__main__ import run
from testbed.effort import turns

pytestmark = pytest.mark.usefixtures("cuda")

MISTAKES = [
    (torch.uint8, "x.mul_(1 / 255)"),
    (torch.int64, "x[0].add_(0.5)"),
    (torch.int64, "x.T.div_(2)"),
    (torch.int32, "x.sqrt_()"),
    (torch.bool, "x.sub_(x.clone())"),
    (torch.bool, "x.T.neg()"),
    (torch.float32, "x.bitwise_and_(x.clone())"),
    (torch.float32, "x[[0]] = x[:1].double()"),
    (torch.float32, "x.index_add_(0, at, x[:2].double())"),
    (torch.float32, "x.index_copy_(0, at, x[:2].half())"),
    (torch.float32, "x.scatter_(0, at[None], x.double())"),
    (torch.float32, "x.masked_scatter_(x > 0, x.double())"),
    (torch.float32, "x.addmm_(x.double(), x.double())"),
    (torch.float32, "x @ x.double()"),
    (torch.float32, "x[1:] = x[:-1]"),
    (torch.float32, "x[1:] += x[:-1]"),
    (torch.float32, "torch.add(x[:-1], 1, out=x[1:])"),
    (torch.float32, "x.index_add_(0, at, x[:2])"),
    (torch.float32, "x[:1].expand(4, 4).add_(1)"),
    (torch.float16, "x.masked_fill_(x < 0, -1e9)"),
    (torch.float16, "x.masked_fill(x < 0, -1e9)"),
    (torch.int8, "x.fill_(300)"),
    (torch.int8, "x.index_fill_(0, at, 300)"),
    (torch.int32, "x.fill_(float('nan'))"),
    (torch.int8, "x[1] = 70000"),
    (torch.int64, "x.pow_(-1)"),
    (torch.int64, "x.uniform_()"),
    (torch.int64, "x.softmax(0)"),
    (torch.float32, "x.bernoulli_(1.5)"),
    (torch.float32, "x.normal_(0, -1.0)"),
    (torch.float32, "x[x > 1] = x[0].clone()"),
    (torch.float32, "x[0].lt_(x.clone())"),
    (torch.float32, "x.index_add_(0, at, x[:3].clone())"),
    (torch.float32, "torch.add(x, row := x[0].clone(), out=row)"),
    (torch.int64, "torch._foreach_mul_([x], 0.5)"),
]


def values(dtype, device):
    return torch.arange(16, device=device).view(4, 4).to(dtype)


@pytest.mark.parametrize(("dtype", "mistake"), MISTAKES, ids=[mistake for _, mistake in MISTAKES])
def test_a_mistake_is_raised_at_its_line_each_time_and_harms_nothing(dtype, mistake):
    for device in ("cpu", "cuda", "cuda"):
        x = values(dtype, device)
        with pytest.raises(RuntimeError):
            exec(mistake, {"torch": torch, "x": x, "at": torch.arange(2, device=device)})
        assert x.tolist() == values(dtype, "cpu").tolist()


def test_a_call_that_was_right_is_refused_when_only_its_number_or_its_offset_changes():
    x = values(torch.float16, "cuda")
    for right, wrong in [
        (lambda: x[:2].copy_(x[2:]), lambda: x[:2].copy_(x[1:3])),
        (lambda: x.masked_fill_(x > 9, -1.0), lambda: x.masked_fill_(x > 0, -1e9)),
    ]:
        right()
        before = x.tolist()
        with pytest.raises(RuntimeError):
            wrong()
        assert x.tolist() == before


def test_calls_that_only_resemble_mistakes_do_not_wait():
    def work(x):
        x.mul_(x).masked_fill_(x > 200, -torch.inf).masked_fill_(x < 0, torch.finfo(x.dtype).min)
        x[:2] = x[2:]
        x[:, 0] += x[:, 1]
        x[:1].expand(4, 4).fill_(3)
        return x

    work(values(torch.float16, "cuda")).cpu()
    x, before = values(torch.float16, "cuda"), neargpu.report().waits
    work(x)
    assert neargpu.report().waits == before and torch.equal(x.cpu(), work(values(torch.float16, "cpu")))


@pytest.mark.timeout(900)
def test_random_programs_give_pytorchs_values_and_fail_at_its_lines(borrower, on_cpu_lender):
    if not on_cpu_lender or os.environ.get("NEARGPU_TEST_LENDER_PYTHON"):
        pytest.skip("needs this very PyTorch's CPU kernels on the lender, to compare bit for bit")
    same, printed = run(borrower, "tensors", 0, count := turns(120, 2000))
    assert same and f"0 of {count:,} programs differ" in printed, printed
