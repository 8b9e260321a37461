"""Under torch.compile a graph goes to the lender once. It must give what eager mode gives, bit for bit."""

import copy
import functools
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import neargpu
from testbed.effort import turns

pytestmark = pytest.mark.usefixtures("cuda")

ROUNDS = 4  # one to try it out, one to record it, and two by id


@pytest.fixture(autouse=True)
def fresh():
    torch.compiler.reset()


def same(found, expected):
    assert_close(found, expected, rtol=0, atol=0, equal_nan=True, check_stride=True)


def calls(work):
    before = neargpu.report().ops
    work()
    return neargpu.report().ops - before


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.norm, self.qkv = nn.Embedding(20, 8), nn.BatchNorm1d(5), nn.Linear(8, 24)
        self.unused, self.head = nn.Linear(8, 8), nn.Linear(8, 20)
        self.head.weight = self.embed.weight

    def forward(self, tokens):
        x = self.norm(self.embed(tokens) * torch.tensor(1.5, device=tokens.device))
        query, key, value = self.qkv(x).unsqueeze(1).chunk(3, -1)
        x = x + functional.dropout(functional.scaled_dot_product_attention(query, key, value, is_causal=True))[:, 0]
        logits = self.head(x)
        return functional.cross_entropy(logits.flatten(0, 1), tokens.flatten()), logits, logits.argmax(-1)


@pytest.mark.parametrize("autocast", [False, True])
def test_training_is_the_same_and_each_pass_is_one_call(autocast):
    def train(model, forward):
        torch.manual_seed(0)
        optimizer, history = torch.optim.SGD(model.parameters(), 0.1), []
        for _ in range(ROUNDS):
            tokens = torch.randint(20, (3, 5)).cuda()
            with torch.autocast("cuda", torch.bfloat16, enabled=autocast):
                counts = [calls(lambda tokens=tokens: history.append(forward(tokens)))]
            counts.append(calls(history[-1][0].backward))
            optimizer.step()
            optimizer.zero_grad()
        return history, model.state_dict(), counts

    plain = Block().cuda()
    twin = copy.deepcopy(plain)
    *expected, eager_counts = train(plain, plain)
    *found, counts = train(twin, torch.compile(twin))
    same(found, expected)
    assert min(eager_counts) > 10 and counts[0] == 1 and counts[1] <= 3  # with the making of the loss's own gradient


def test_two_forward_passes_a_kept_graph_and_a_change_in_place_behave_as_in_eager_mode():
    def scaled(x, weight):
        return (x @ weight).tanh() * x

    compiled, weight = torch.compile(scaled), torch.randn(4, 4, device="cuda", requires_grad=True)
    for _ in range(ROUNDS):
        xs, gradients = [torch.randn(4, 4, device="cuda") for _ in range(2)], []
        for function in (scaled, compiled):
            first, second = (function(x, weight) for x in xs)
            for result in (first, second):  # as a graph does, since the last bit of a kernel follows its inputs' layout
                result.register_hook(torch.Tensor.contiguous)
            total = first.sum() + second.t()[1].sum()
            gradients.append([torch.autograd.grad(total, weight, retain_graph=again) for again in (True, False)])
            with pytest.raises(RuntimeError, match="second time"):
                total.backward()
        same(*gradients)
    result = compiled(xs[0], weight)
    xs[0].add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.sum().backward()


def test_gradients_that_share_memory_accumulate_apart():
    def run(function):
        first, second = (torch.ones(3, device="cuda", requires_grad=True) for _ in range(2))
        given = torch.arange(3.0, device="cuda")
        for _ in range(ROUNDS):
            first.grad = second.grad = None
            function(first, second).backward(given)
            (first * 5).sum().backward()
        return first.grad, second.grad, given

    same(run(torch.compile(lambda a, b: a + b)), run(torch.add))


def checkpointed(compiled, a, b):
    norm = nn.BatchNorm1d(8).cuda()

    def body(a):
        return checkpoint(lambda a: functional.dropout(norm(a), 0.5) * a, a, use_reentrant=False)

    compiled(body)(a).sum().backward()


def penalised(compiled, a, b):
    y = compiled(lambda a, b: (a * b).tanh().sum())(a, b)
    (y + torch.autograd.grad(y, b, create_graph=True)[0].square().sum()).backward()


def with_unused_results(compiled, a, b):
    compiled(lambda a, b: ((a * a).sum(), (a * 0).square().sum().sqrt(), (b * 2).sum()))(a, b)[0].backward()


def with_two_losses(compiled, a, b):
    for loss in compiled(lambda a, b: (a.sin().sum(), b.cos().sum()))(a, b):
        loss.backward()


def with_a_detached_argument(compiled, a, b):
    fake = a.exp()
    compiled(lambda fake, b: (fake.detach() * b).sum())(fake, b).backward()
    fake.sum().backward()


def changed_after_a_layer(compiled, a, b):
    compiled(lambda a, b: functional.rms_norm(a, [8], b[0]))(a, b).relu_().sum().backward()


def with_a_changing_mask(compiled, a, b):
    compiled(lambda a, mask: a[mask] * 2, fullgraph=True)(a, torch.rand(8, 8).cuda() > 0.5).sum().backward()


def with_gradients_turned_on_inside(compiled, a, b):
    def body(a):
        with torch.enable_grad():
            return a.sin().sum()

    with torch.no_grad():
        y = compiled(body)(a)
    y.backward()


def with_data_replaced(compiled, a, b):
    def body(a, b):
        b.data = a.detach() * 3
        return a * 2

    compiled(body)(a, b).sum().backward()


@pytest.mark.parametrize(
    "step",
    [
        *(checkpointed, penalised, with_unused_results, with_two_losses, with_a_detached_argument),
        *(changed_after_a_layer, with_a_changing_mask, with_gradients_turned_on_inside, with_data_replaced),
    ],
)
def test_gradients_are_those_of_eager_mode(step):
    def run(compiled):
        torch.manual_seed(0)
        found = []
        for _ in range(ROUNDS):
            a, b = (torch.randn(8, 8).cuda().requires_grad_() for _ in range(2))
            step(compiled, a, b)
            found += [a.grad, b.grad, b.detach()]
        return found

    same(run(torch.compile), run(lambda function, **_: function))


def test_a_second_derivative_that_comes_late_is_refused_and_never_dropped():
    compiled, x = torch.compile(lambda x: x.tanh().sum()), torch.ones(2, device="cuda", requires_grad=True)
    for _ in range(ROUNDS):
        compiled(x).backward()
    with pytest.raises(NotImplementedError, match="no second derivative"):
        torch.autograd.grad(compiled(x), x, create_graph=True)
    assert torch.autograd.grad(compiled(x), x, create_graph=True)[0].requires_grad


def test_arguments_that_differ_only_in_offset_sharing_or_a_hosts_number_are_not_confused():
    def update(total, part, scale):
        total.add_(part * scale)
        return total[1:], (part + total).t(), torch.empty(0, device="cuda")

    def run(function):
        store, results = torch.arange(36.0, device="cuda").view(4, 3, 3), []
        for first, second, scale in [(0, 1, 2.0), (0, 0, 2.0), (2, 1, 2.0), (0, 1, 3.0)] * ROUNDS:
            version = store._version
            view, *rest = function(store[first], store[second], torch.tensor(scale))
            assert store._version > version
            view.mul_(0.5)
            results += [store.clone(), *rest]
        return results

    same(run(torch.compile(update)), run(update))


def test_changing_lengths_and_settings_stay_right():
    def run_window(x):
        return functional.scaled_dot_product_attention(x, x, x).sum(-1) + torch.arange(x.shape[2], device=x.device)

    compiled = torch.compile(run_window, dynamic=True)
    for length in [3, 4, 5] * ROUNDS:
        x = torch.randn(2, 2, length, 8, device="cuda")
        same(compiled(x), run_window(x))
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
            same(compiled(x), run_window(x))
    assert calls(lambda: compiled(x)) == 1


@torch.library.custom_op("neargpu_test::counted", mutates_args=())
def counted(x: torch.Tensor) -> torch.Tensor:
    counted.times += 1
    return x + counted.times


counted.register_fake(torch.empty_like)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: counted(x * 2),
        lambda x: x * torch.rand(()),
        lambda x: x + torch.rand(3).cuda(),
        lambda x: (x * 2).cpu().sin().cuda(),
        lambda x: torch.linalg.inv(x.diag() + 1),
        lambda x: (y := x * 2, y[1:]),
    ],
    ids=["custom operator", "random on the host", "upload", "download", "waits", "results that share memory"],
)
def test_what_cannot_be_repeated_goes_on_eagerly(function):
    def run(function):
        torch.manual_seed(0)
        counted.times, results = 0, []
        for _ in range(ROUNDS):
            x = torch.rand(3, device="cuda")
            results.append(function(x.requires_grad_(isinstance(function(x), tuple))))
        return results

    same(run(torch.compile(function)), run(function))


def test_a_failure_inside_a_graph_names_its_operation_and_its_memory_is_freed(on_cpu_lender):
    model = nn.Sequential(nn.Embedding(4, 4096), nn.Tanh(), nn.Linear(4096, 1)).cuda()
    compiled, held = torch.compile(model), []
    for _ in range(ROUNDS + 2):
        compiled(torch.ones(64, dtype=torch.int64, device="cuda")).sum().backward()
        held.append(torch.cuda.memory_allocated())
    kept = compiled(torch.ones(64, dtype=torch.int64, device="cuda"))
    assert len(set(held[2:])) == 1 and torch.cuda.memory_allocated() >= held[-1] + 64 * 4096 * 4 and kept.grad_fn
    if on_cpu_lender:
        with pytest.raises(IndexError, match=r"index out of range.*\(in embedding\)"):
            compiled(torch.full((64,), 9, device="cuda")).cpu()


def test_a_gradient_scaler_skips_the_same_steps():
    def train(model, forward):
        torch.manual_seed(0)
        optimizer, scaler = torch.optim.SGD(model.parameters(), 0.1), torch.amp.GradScaler(init_scale=2.0**22)
        for _ in range(10):
            with torch.autocast("cuda", torch.float16):
                loss = forward(torch.randn(3, 4).cuda()).float().square().mean()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
        return model.state_dict(), scaler.get_scale()

    plain = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 2)).cuda()
    twin = copy.deepcopy(plain)
    expected = train(plain, plain)
    same(train(twin, torch.compile(twin)), expected)
    assert 2.0**12 < expected[1] < 2.0**22  # some steps overflowed, and some did not


def test_threads_that_share_a_graph_each_get_their_own_gradients():
    def body(x, weight):
        return ((x @ weight).tanh() * x).sum()

    def gradients(function, x):
        return [torch.autograd.grad(function(x * turn, weight), weight) for turn in range(1, 3 * ROUNDS)]

    weight, xs = torch.randn(4, 4, device="cuda", requires_grad=True), torch.randn(4, 4, 4, device="cuda")
    with ThreadPoolExecutor(len(xs)) as threads:
        found = list(threads.map(functools.partial(gradients, torch.compile(body)), xs))
    same(found, [gradients(body, x) for x in xs])


@pytest.mark.skipif(sys.platform == "win32", reason="needs Unix signals")
def test_ctrl_c_while_a_graph_is_recorded_or_called_leaves_it_right(borrower, script):
    path = script("""
        import random, signal, sys, timeit, torch
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        weight = torch.randn(4, 4, device="cuda", requires_grad=True)

        def body(x):
            return ((x @ weight).tanh() * x).sum()

        def step(function, x):
            return torch.autograd.grad(function(x), weight)[0].tolist()

        compiled = torch.compile(body, dynamic=True)
        step(compiled, torch.randn(99, 4, device="cuda"))
        rounds_s = timeit.timeit(lambda: step(compiled, torch.ones(98, 4, device="cuda")), number=4)
        random.seed(0)
        for rows in range(5, 5 + int(sys.argv[1])):  # each length is tried out and recorded anew
            x = torch.randn(rows, 4, device="cuda")
            expected = step(body, x)
            try:
                for _ in range(5):  # PyTorch's guards swallow one that strikes in them
                    signal.setitimer(signal.ITIMER_REAL, random.uniform(0.0001, rounds_s))
                    while signal.getitimer(signal.ITIMER_REAL)[0]:
                        step(compiled, x)
                raise SystemExit("five interrupts were lost")
            except KeyboardInterrupt:
                torch.set_grad_enabled(True)  # PyTorch's own contexts can be left half way
            assert [step(compiled, x) for _ in range(4)] == [expected] * 4
        print("right")
    """)
    assert borrower.cli("run", path, str(turns(12, 60))).split() == ["right"]


class Shake(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 0.5

    @staticmethod
    def backward(ctx, gradient):
        return gradient * torch.rand(gradient.shape).to(gradient.device)


STRENGTH = torch.tensor(1.0)


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 1

    @staticmethod
    def backward(ctx, gradient):
        return gradient * -STRENGTH


@pytest.mark.parametrize("function", [Shake, Reverse])
def test_a_backward_pass_takes_the_hosts_numbers_afresh_each_time(function):
    def slopes(run):
        torch.manual_seed(0)
        weight, seen = torch.ones(1, device="cuda", requires_grad=True), []
        for step in range(ROUNDS + 2):
            STRENGTH.fill_(1)
            total = run(weight)
            STRENGTH.fill_(step)
            seen += torch.autograd.grad(total, weight)[0].tolist()
        return seen

    def plain(x):
        return function.apply(x).sum()

    assert slopes(torch.compile(plain)) == slopes(plain) and len(set(slopes(plain))) == ROUNDS + 2


def test_a_generator_of_the_device_is_drawn_from_at_every_call():
    generator = torch.Generator("cuda")

    def noisy(x):
        return x * 2 + torch.rand(4, generator=generator, device="cuda") + generator.initial_seed()

    def draws(function):
        generator.manual_seed(3)
        return [function(torch.ones(4, device="cuda")) for _ in range(ROUNDS)]

    same(draws(torch.compile(noisy)), draws(noisy))


@pytest.mark.parametrize("first_swap", range(ROUNDS))
def test_data_that_is_replaced_before_backward_is_followed_or_refused_once(first_swap):
    compiled = torch.compile(lambda x, weight: (x * weight).sum())
    x, weight = (torch.ones(2, device="cuda", requires_grad=True) for _ in range(2))
    gradients = []
    for turn in range(ROUNDS + 2):
        weight.data = torch.ones(2, device="cuda")
        loss = compiled(x, weight)
        if turn >= first_swap:
            weight.data = torch.arange(4.0, device="cuda")[2:]
        try:
            gradients.append(torch.autograd.grad(loss, x)[0].tolist())
        except neargpu.Unsupported as error:
            assert ".data was replaced" in str(error) and turn == first_swap > 0
    assert gradients == [[1, 1]] * first_swap + [[2, 3]] * (ROUNDS + 2 - first_swap - bool(first_swap))
