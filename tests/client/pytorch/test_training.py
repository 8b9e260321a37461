"""Autograd, whole layers, optimizers, mixed precision and torch.compile, each against the same code on the CPU."""

import copy
import json

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import neargpu
from neargpu.client.lease.lease import Lease
from neargpu.protocol.ops.tensors import CPU_SEED_MASK

pytestmark = pytest.mark.usefixtures("cuda")


def same(work, *tensors, **tolerance):
    """`work` takes a device and copies of the tensors on it."""

    def on(device):
        torch.manual_seed(0)
        torch.cuda.manual_seed(CPU_SEED_MASK)  # a CPU lender then draws what the host does
        return work(
            device, *(each.detach().to(device, copy=True).requires_grad_(each.requires_grad) for each in tensors)
        )

    assert_close(on("cuda"), on("cpu"), check_device=False, **tolerance or {"rtol": 2e-3, "atol": 2e-3})


@pytest.fixture
def sent(monkeypatch):
    """The operators of the templates that are defined during a test."""
    names, define = [], Lease.define
    monkeypatch.setattr(
        Lease, "define", lambda lease, *args: names.append(args[0].define.operation) or define(lease, *args)
    )
    return names


class Attention(nn.Module):
    def forward(self, x):
        return F.scaled_dot_product_attention(x, x * 2, x + 1, is_causal=True)


class Packed(nn.LSTM):
    def forward(self, x):
        packed = nn.utils.rnn.pack_padded_sequence(x, [2, 5, 3], enforce_sorted=False)
        return nn.utils.rnn.pad_packed_sequence(super().forward(packed)[0])[0]


LAYERS = {
    "scaled_dot_product_attention": (Attention, (2, 3, 5, 8)),
    "convolution": (lambda: nn.Conv2d(3, 7, 3), (2, 3, 9, 9)),
    "batch_norm": (lambda: nn.BatchNorm2d(7), (2, 7, 3, 3)),
    "native_layer_norm": (lambda: nn.LayerNorm(7), (3, 7)),
    "native_group_norm": (lambda: nn.GroupNorm(2, 6), (3, 6, 5)),
    "rms_norm": (lambda: nn.RMSNorm(7), (3, 7)),
    "lstm.input": (lambda: nn.LSTM(7, 6, 2, batch_first=True, bidirectional=True, proj_size=3), (2, 5, 7)),
    "lstm.data": (lambda: Packed(7, 4), (5, 3, 7)),
    "gru.input": (lambda: nn.GRU(7, 4), (5, 2, 7)),
    "rnn_tanh.input": (lambda: nn.RNN(7, 4), (5, 2, 7)),
    "lstm_cell": (lambda: nn.LSTMCell(7, 4), (2, 7)),
    "gru_cell": (lambda: nn.GRUCell(7, 4), (2, 7)),
}


def first(result):
    return result[0] if isinstance(result, tuple) else result


@pytest.mark.parametrize("operator", LAYERS)
def test_layers_reach_the_lender_whole_forward_and_backward(operator, sent):
    make, shape = LAYERS[operator]

    def work(device, x):
        layer = make().to(device)
        result = first(layer(x))
        result.sin().sum().backward()
        return result, x.grad, [each.grad for each in layer.parameters()], list(layer.buffers())

    same(work, torch.randn(shape, requires_grad=True))
    fused = {
        "batch_norm": ("_batch_norm_with_update", "batch_norm_backward"),
        "scaled_dot_product_attention": (flash := "_scaled_dot_product_flash_attention_for_cpu", f"{flash}_backward"),
    }
    ways = (operator, "tape.backward"), (operator, f"{operator}_backward"), fused.get(operator, (None, None))
    assert any(forward in sent and backward in sent for forward, backward in ways)
    assert not {"mm", "addmm", "bmm", "_softmax", "rsqrt", "tanh", "sigmoid"} & set(sent)


@pytest.mark.parametrize(
    "operator", ["batch_norm", "rms_norm", "convolution", "gru.input", "scaled_dot_product_attention"]
)
def test_double_backward(operator):
    make, shape = LAYERS[operator]

    def work(device, x):
        layer = make().to(device)
        # The fused kernels have no second derivative on any device.
        with nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH), torch.backends.cudnn.flags(enabled=False):
            (slope,) = torch.autograd.grad(first(layer(x)).sin().sum(), x, create_graph=True)
            slope.square().sum().backward()
        return x.grad, [each.grad for each in layer.parameters()]

    same(work, torch.randn(shape, requires_grad=True), rtol=2e-2, atol=2e-2)


def test_torch_func_and_forward_mode_see_through_whole_layers():
    def work(device, x):
        def energy(x):
            return F.rms_norm(Attention()(x), (8,)).sin().sum()

        with nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH):
            return torch.func.vmap(torch.func.grad(energy))(x), torch.func.jvp(energy, (x,), (x,))

    same(work, torch.randn(2, 3, 5, 8))


def test_changing_what_a_whole_layer_saved_is_noticed():
    x = torch.randn(1, 2, 3, 8, device="cuda", requires_grad=True)
    result = Attention()(x).relu_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.sum().backward()
    saved = x * 1
    result = saved.sin()
    torch._foreach_mul_([saved], 2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.sum().backward()


@pytest.mark.parametrize("operator", LAYERS)
def test_data_that_is_replaced_before_backward_is_followed_where_pytorch_follows_it(operator, on_cpu_lender):
    make, shape = LAYERS[operator]
    layer = make().eval() if operator == "batch_norm" else make()

    def work(device, x):
        moved = copy.deepcopy(layer).to(device)
        loss = first(moved(x)).square().sum()
        for tensor in (x, *moved.parameters(), *moved.buffers()):
            tensor.data = tensor.data * 2
        return torch.autograd.grad(loss, [x, *moved.parameters()])

    if on_cpu_lender or not isinstance(layer, nn.RNNBase | nn.RNNCellBase):  # whose kernels on CUDA save other tensors
        same(work, torch.randn(shape, requires_grad=True))


def test_hooks_and_custom_functions():
    class Doubled(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x * 2)
        backward = staticmethod(lambda ctx, gradient: gradient * 2)

    def work(device, x):
        seen, layer = [], nn.Linear(3, 3).to(device)
        layer.register_full_backward_hook(lambda _, inputs, outputs: seen.append(inputs[0].clone()))
        x.register_hook(lambda gradient: gradient.clamp(max=0.1))
        x.register_post_accumulate_grad_hook(lambda x: seen.append(x.grad.sum()))
        Doubled.apply(layer(x)).cpu().square().sum().backward()
        return seen, x.grad

    same(work, torch.randn(2, 3, requires_grad=True))


@pytest.mark.parametrize("way", ["reentrant", "non-reentrant", "on the cpu"])
def test_checkpointing_gives_the_gradients_of_a_plain_run_with_dropout(way):
    block = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.3, batch_first=True).cuda()
    x = torch.randn(2, 5, 8, device="cuda", requires_grad=True)

    def gradient(run):
        torch.manual_seed(1)
        x.grad = None
        run().square().sum().backward()
        return x.grad

    def offloaded():
        with torch.autograd.graph.save_on_cpu(pin_memory=True):
            return block(x)

    saving = offloaded if way == "on the cpu" else lambda: checkpoint(block, x, use_reentrant=way == "reentrant")
    assert_close(gradient(saving), gradient(lambda: block(x)))


@pytest.mark.parametrize("operator", ["rms_norm", "batch_norm"])
def test_hooks_that_copy_saved_tensors_protect_them_from_later_changes(operator):
    make, shape = LAYERS[operator]

    def work(device, x):
        layer = make().to(device)
        with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda saved: saved):
            hidden = x * 1
            hidden += layer(hidden)
        return torch.autograd.grad(hidden.sin().sum(), x), list(layer.buffers())

    same(work, torch.randn(shape, requires_grad=True))


@pytest.mark.parametrize("operator", ["scaled_dot_product_attention", "batch_norm", "lstm.input", "gru.input"])
def test_batched_gradients_and_dispatch_modes_take_layers_apart(operator):
    make, shape = LAYERS[operator]

    def work(device, x):
        layer = make().to(device)
        with nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH), torch.backends.mkldnn.flags(enabled=False):
            jacobian = torch.autograd.functional.jacobian(lambda x: first(layer(x)).sin().sum(0), x, vectorize=True)
            with FlopCounterMode(display=False):
                return jacobian, first(layer(x)), list(layer.buffers())

    same(work, torch.randn(shape))


def test_channels_last_survives_convolution_and_group_norm():
    def work(device, x):
        result = nn.Conv2d(4, 4, 3).to(device)(x.contiguous(memory_format=torch.channels_last))
        normal = nn.GroupNorm(2, 4).to(device)(result)
        return result.permute(0, 2, 3, 1).view(-1, 4), normal, torch.autograd.grad(normal.sin().sum(), x)

    same(work, torch.randn(2, 4, 6, 6, requires_grad=True))


def test_lazy_modules_move_both_ways():
    assert nn.LazyLinear(2).cuda().cpu().cuda()(torch.ones(3, device="cuda")).shape == (2,)


MODES = [torch.enable_grad, torch.no_grad, torch.inference_mode]


@pytest.mark.parametrize("earlier", MODES)
@pytest.mark.parametrize("later", MODES)
def test_autocast_keeps_a_cast_weight_just_when_pytorch_does(earlier, later):
    def seen(device):
        weight, x = torch.ones(1, 1, device=device, requires_grad=True), torch.ones(1, 1, device=device)
        with torch.autocast(device, torch.bfloat16):
            with earlier():
                x @ weight
            weight.data.fill_(2)
            with later():
                return (result := x @ weight).item(), result.requires_grad

    expected = 2 if torch.inference_mode in (earlier, later) else 1, later is torch.enable_grad
    assert seen("cuda") == seen("cpu")
    assert torch.__version__ < "2.13" or seen("cuda") == expected  # 2.10 itself keeps old weights in inference mode


def test_autocast_keeps_no_copies_of_a_transposed_weight():
    weight, x = nn.Parameter(torch.ones(256, 256, device="cuda")), torch.ones(256, device="cuda")
    with torch.no_grad(), torch.autocast("cuda"):
        x @ weight.T
        before = torch.cuda.memory_allocated()
        for _ in range(20):
            x @ weight.T
        assert torch.cuda.memory_allocated() <= before


def test_a_tapes_memory_is_counted_and_goes_with_its_graph():
    x = torch.randn(1, 1, 512, 8, device="cuda", requires_grad=True)
    before = torch.cuda.memory_allocated()
    with nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH):
        loss = Attention()(x).sum()
    assert torch.cuda.memory_allocated() > before + 512 * 512 * 4
    loss.backward()
    assert torch.cuda.memory_allocated() < before + 512 * 512


def test_a_padded_transformer_in_inference_gives_what_its_nested_path_does():
    padding = torch.tensor([[False] * 5, [False] * 3 + [True] * 2])

    def work(device, x, padding):
        layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
        with torch.no_grad():
            encoder = nn.TransformerEncoder(layer, 2, nn.LayerNorm(8)).to(device).eval()
            return encoder(x, src_key_padding_mask=padding), torch.jit._script.script(encoder)(x)

    same(work, torch.randn(2, 5, 8), padding)


OPTIMIZERS = [
    *((name, {"foreach": True}) for name in "Adadelta Adafactor Adagrad Adam AdamW Adamax ASGD NAdam RAdam".split()),
    *((name, {"foreach": True}) for name in ("RMSprop", "Rprop", "SGD")),
    *((name, {"fused": True}) for name in ("Adam", "AdamW", "SGD")),
    ("Adam", {"foreach": False}),
    ("LBFGS", {"max_iter": 2}),
]


@pytest.mark.parametrize(("name", "options"), OPTIMIZERS, ids=str)
def test_optimizers(name, options):
    def work(device, x):
        model = nn.Linear(3, 2).to(device)
        optimizer = getattr(torch.optim, name)(model.parameters(), lr=0.05, **options)

        def loss():
            optimizer.zero_grad()
            value = model(x).square().mean()
            value.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            return value

        for _ in range(3):
            optimizer.step(loss)
            optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
        return list(model.parameters())

    same(work, torch.randn(4, 3))


@pytest.mark.parametrize("options", [{"foreach": True}, {"fused": True}], ids=str)
def test_an_optimizer_with_thousands_of_parameters(options):
    def work(device, values):
        parameters = [nn.Parameter(value.clone()) for value in values]
        for parameter in parameters:
            parameter.grad = parameter.detach().sin()
        torch.optim.AdamW(parameters, lr=0.1, **options).step()
        return torch.stack(parameters)

    same(work, torch.randn(1300, 2))


def test_a_training_step_waits_once():
    model = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).cuda()
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(3):
        before = neargpu.report().waits
        loss = model(torch.randn(2, 5, 8).cuda()).square().mean()
        loss.backward()
        optimizer.step()
        loss.item()
    assert neargpu.report().waits == before + 1


@pytest.mark.parametrize("fused", [False, True])
def test_grad_scaler_skips_an_overflow_and_then_trains(fused):
    model, scaler = nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4), nn.Linear(4, 1)).cuda(), torch.amp.GradScaler()
    optimizer, x = torch.optim.Adam(model.parameters(), 0.02, fused=fused), torch.randn(16, 4, device="cuda")
    losses = []
    for _ in range(25):
        optimizer.zero_grad()
        with torch.autocast("cuda"):
            result = model(x)
            loss = F.mse_loss(result, x[:, :1] + 5)
            assert torch.is_autocast_enabled() and (result.dtype, loss.dtype) == (torch.float16, torch.float32)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        losses.append(loss.item())
    assert losses[0] == losses[1] > losses[-1] and scaler.get_scale() < 65536 and not torch.is_autocast_enabled()


def test_half_precision_norms_run_both_ways():
    def work(device, x):
        result = F.group_norm(F.layer_norm(x, (8,)), 2)
        return result, torch.autograd.grad(result, x, x.detach())

    same(work, torch.randn(3, 4, 8, dtype=torch.float16, requires_grad=True), rtol=2e-2, atol=2e-2)


AUTOCAST_PROBE = """
    import json, sys, torch
    from torch._subclasses import FakeTensorMode
    from torch.utils._python_dispatch import TorchDispatchMode

    class Reached(Exception):
        pass

    class Stop(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            if operator in (torch.ops.aten.to.dtype, torch.ops.aten._to_copy.default):
                return stand_in(args[1] if len(args) > 1 else kwargs["dtype"])
            given = torch.utils._pytree.tree_leaves([args, kwargs])
            raise Reached(str(operator), [str(getattr(each, "dtype", each)) for each in given if is_typed(each)])

    class Probe(torch.Tensor):
        __torch_function__ = torch._C._disabled_torch_function_impl
        __torch_dispatch__ = classmethod(Stop.__torch_dispatch__)

    is_typed = lambda value: isinstance(value, torch.Tensor | torch.dtype)
    stand_in = lambda dtype: torch.Tensor._make_wrapper_subclass(Probe, (2,), dtype=dtype, device="cuda:0")
    PLAIN = {"int": 1, "float": 1.0, "bool": False, "str": "a", "number": 2}

    def argument(kind, dtypes):
        if "Tensor" in kind:
            return [stand_in(next(dtypes))] if "List" in kind else stand_in(next(dtypes))
        return None if "Optional" in kind else [1] if "List" in kind else PLAIN[kind]

    torch.cuda._lazy_init = lambda: None
    torch.set_autocast_enabled("cuda", True)
    policy, has_kernel = {}, torch._C._dispatch_has_kernel_for_dispatch_key
    for full in sorted(torch._C._dispatch_get_all_op_names()):
        unreachable = "name" in full.lower() or full == "aten::_cudnn_rnn"  # named tensors, and cuDNN's own
        if "aten::" in full and not unreachable and has_kernel(full, "AutocastCUDA"):
            base, _, variant = full[6:].partition(".")
            operator = getattr(getattr(torch.ops.aten, base), variant or "default")
            for first, rest in (("half", "half"), ("half", "float"), ("float", "float"), ("double", "long")):
                dtypes = iter([getattr(torch, first), *[getattr(torch, rest)] * 9])
                needed = [each for each in operator._schema.arguments if not each.has_default_value()]
                with torch.inference_mode():
                    try:
                        operator(*[argument(str(each.type), dtypes) for each in needed])
                    except Reached as reached:
                        policy[f"{full} {first} {rest}"] = reached.args
                    except RuntimeError as error:
                        policy[f"{full} {first} {rest}"] = "unsafe to autocast" in str(error) or str(error)
    print(json.dumps(policy))
"""


def test_autocast_follows_the_policy_of_pytorchs_own_cuda_kernels(borrower, script, natively):
    path = script(AUTOCAST_PROBE)
    expected = json.loads(natively(path))
    assert expected["aten::mm float float"] == ["aten.mm.default", ["torch.float16"] * 2] and len(expected) > 400
    assert json.loads(borrower.cli("run", path)) == expected


@pytest.mark.parametrize("backend", ["inductor", "aot_eager"])
def test_a_compiled_model_trains_as_the_plain_one_does(backend):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.linear, self.norm = nn.Linear(8, 8), nn.BatchNorm2d(2)

        def forward(self, x):
            x = Attention()(self.norm(self.linear(x))) + torch.arange(8, device=x.device)
            if x.sum().item() > 0:  # breaks the graph
                x = x.cpu().sin().to(x.device)
            with torch.autocast(x.device.type, torch.bfloat16):
                return self.linear(x).float() * x.is_cuda

    torch.compiler.reset()
    plain = Model().cuda()
    twin = copy.deepcopy(plain)
    compiled = torch.compile(twin, backend=backend)
    for batch in (2, 2, 3):
        x = torch.randn(batch, 2, 5, 8, device="cuda")
        for model in (plain, compiled):
            model(x).square().mean().backward()
    assert plain.linear.weight.grad.any()
    assert_close(twin.state_dict(), plain.state_dict())
    assert_close(twin.linear.weight.grad, plain.linear.weight.grad, rtol=2e-2, atol=2e-2)


def test_a_custom_op_written_in_python_runs():
    @torch.library.custom_op("neargpu_test::triple", mutates_args=(), device_types="cuda")
    def triple(x: torch.Tensor) -> torch.Tensor:
        return x * 3

    assert triple(torch.ones(2, device="cuda")).tolist() == [3, 3]
