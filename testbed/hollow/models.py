"""The sweep's cases that are whole layers and small models, in the forms for which CUDA has paths of its own."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._pytree import tree_leaves

from .observe import Case

HALF, BRAIN, FLOAT = torch.float16, torch.bfloat16, torch.float32
aten = torch.ops.aten

_PROGRAMS: list[tuple[Callable[..., Any], dict[str, list[Any]]]] = []


def _for_each(**choices: list[Any]) -> Callable[[Callable[..., Any]], None]:
    return lambda program: _PROGRAMS.append((program, choices))


def _cases(program: Callable[..., Any], choices: dict[str, list[Any]]) -> Iterator[Case]:
    for values in itertools.product(*choices.values()):
        chosen = dict(zip(choices, values, strict=True))
        name = " ".join(f"{key}={value}" for key, value in chosen.items()).replace("torch.", "")
        yield name, functools.partial(program, **chosen)


def groups() -> dict[str, Callable[[], Iterator[Case]]]:
    return {program.__name__: functools.partial(_cases, program, choices) for program, choices in _PROGRAMS}


def _input(*shape: int, dtype: Any = FLOAT) -> Any:
    return torch.zeros(shape, device="cuda", dtype=dtype, requires_grad=True)


def _with_gradients(results: Any, *inputs: Any) -> Any:
    outputs = [each for each in tree_leaves(results) if getattr(each, "requires_grad", False)]
    return results, torch.autograd.grad(outputs, inputs, [*map(torch.ones_like, outputs)], allow_unused=True)


def _autocast(dtype: Any) -> Any:
    return torch.autocast("cuda", dtype or HALF, enabled=dtype is not None)


def _language_model(family: str) -> Any:
    import transformers as hf

    sizes = {"vocab_size": 96, "hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 4}
    if family == "gpt2":
        return hf.GPT2LMHeadModel(hf.GPT2Config(**sizes, bos_token_id=1, eos_token_id=2)).cuda()
    if family == "llama":
        return hf.LlamaForCausalLM(hf.LlamaConfig(**sizes, intermediate_size=96, num_key_value_heads=2)).cuda()
    return hf.BertForMaskedLM(hf.BertConfig(**sizes, intermediate_size=96)).cuda()


@_for_each(family=["gpt2", "llama", "bert"], low=[None, HALF, BRAIN])
def training(family: str, low: Any) -> Any:
    model, tokens = _language_model(family), torch.randint(96, (2, 12)).cuda()
    optimizer, scaler = torch.optim.AdamW(model.parameters(), fused=low is BRAIN or None), torch.amp.GradScaler()
    with _autocast(low):
        output = model(tokens, attention_mask=torch.ones_like(tokens), labels=tokens)
    scaler.scale(output.loss).backward()
    scaler.unscale_(optimizer)
    length = nn.utils.clip_grad_norm_(model.parameters(), 1)
    scaler.step(optimizer)
    scaler.update()
    return output.loss, output.logits, length, [weight.grad for weight in model.parameters()]


@_for_each(family=["gpt2", "llama"], dtype=[FLOAT, HALF, BRAIN])
def decoding(family: str, dtype: Any) -> Any:
    model, tokens, cache, seen = _language_model(family).to(dtype).eval(), torch.ones(2, 5).long().cuda(), None, []
    with torch.inference_mode():
        for _ in range(3):
            output = model(tokens, past_key_values=cache, use_cache=True)
            tokens, cache = output.logits[:, -1:].argmax(2), output.past_key_values
            seen.append(output.logits)
    return seen


@_for_each(name=["Adam", "AdamW", "SGD", "Adagrad"], way=["fused", "foreach", "capturable"], rate=["number", "tensor"])
def optimizers(name: str, way: str, rate: str) -> Any:
    weights, scaler = [_input(3, 5), _input(5)], torch.amp.GradScaler()
    optimizer = getattr(torch.optim, name)(weights, 0.1, **{way: True}, **{"momentum": 0.5} if name == "SGD" else {})
    if rate == "tensor":
        optimizer.param_groups[0]["lr"] = torch.tensor(0.1).cuda()
    for _ in range(2):
        scaler.scale(weights[0].sum() * weights[1].sum()).backward()
        scaler.step(optimizer)
        scaler.update()
    return [*optimizer.state.values()]


def _heads(order: str, heads: int, length: int, width: int, dtype: Any) -> Any:
    if order == "packed":
        return _input(2, length, 3, heads, width, dtype=dtype).permute(2, 0, 3, 1, 4)[0]
    if order == "transposed":
        return _input(2, length, heads, width, dtype=dtype).transpose(1, 2)
    return _input(2, heads, length, width, dtype=dtype)


@_for_each(
    dtype=[FLOAT, HALF],
    order=["plain", "transposed", "packed"],
    mask=[None, "causal", "bool", "learnt"],
    shape=["square", "one query", "grouped", "narrow values", "odd width"],
)
def attention(dtype: Any, order: str, mask: str | None, shape: str) -> Any:
    length, heads, width = 1 if shape == "one query" else 11, 2 if shape == "grouped" else 4, 32
    width = 20 if shape == "odd width" else width
    query, key = _heads(order, 4, length, width, dtype), _heads(order, heads, 11, width, dtype)
    value, bias = _heads(order, heads, 11, 16 if shape == "narrow values" else width, dtype), _input(2, 1, length, 11)
    given = {"bool": bias > 0, "learnt": bias.to(dtype)}.get(mask or "")
    result = F.scaled_dot_product_attention(query, key, value, given, 0.1, mask == "causal", enable_gqa=heads < 4)
    return _with_gradients(result, query, key, value, bias)


@_for_each(
    kernel=["MATH", "FLASH_ATTENTION", "EFFICIENT_ATTENTION", "CUDNN_ATTENTION"],
    order=["plain", "transposed", "packed"],
    gradients=[True, False],
)
def attention_kernels(kernel: str, order: str, gradients: bool) -> Any:
    inputs = [_heads(order, 4, 16, 32, HALF) for _ in range(3)]
    with sdpa_kernel(getattr(SDPBackend, kernel)), torch.set_grad_enabled(gradients):
        result = F.scaled_dot_product_attention(*inputs)
    return _with_gradients(result, *inputs) if gradients else result


@_for_each(kernel=["flash", "efficient", "cudnn"], dropout=[0.0, 0.1], order=["plain", "transposed"])
def attention_operators(kernel: str, dropout: float, order: str) -> Any:
    inputs = [_heads(order, 4, 16, 32, HALF) for _ in range(3)]
    options = () if kernel == "flash" else (None, True)
    results = getattr(aten, f"_scaled_dot_product_{kernel}_attention")(*inputs, *options, dropout)
    return _with_gradients(results[:2], *inputs)


@_for_each(kernel=["flash", "efficient", "varlen_attn"], dtype=[HALF, BRAIN])
def attention_over_packed_sequences(kernel: str, dtype: Any) -> Any:
    inputs, starts = [_input(24, 4, 32, dtype=dtype) for _ in range(3)], torch.tensor([0, 8, 24]).int().cuda()
    if kernel == "varlen_attn":
        from torch.nn.attention.varlen import varlen_attn

        return _with_gradients(varlen_attn(*inputs, starts, starts, 16, 16), *inputs)
    if kernel == "flash":
        results = aten._flash_attention_forward(*inputs, starts, starts, 16, 16, 0.0, True, False)
    else:
        batch = [each[None] for each in inputs]
        results = aten._efficient_attention_forward(*batch, None, starts, starts, 16, 16, 0.1, 0, True)
    return _with_gradients(results[:2], *inputs)


@_for_each(tiles=[2, 8])
def four_bit_weights(tiles: int) -> Any:
    packed = aten._convert_weight_to_int4pack(torch.zeros(64, 128, dtype=torch.uint8).cuda(), tiles)
    scales, source = torch.ones(8, 64, 2, dtype=BRAIN).cuda(), torch.ones(3, 256, dtype=BRAIN).cuda()
    return packed, aten._weight_int4pack_mm(source, packed, 32, scales)


@_for_each(low=[None, HALF], last=[False, True], training=[True, False], groups=[1, 8], volumes=[False, True])
def images(low: Any, last: bool, training: bool, groups: int, volumes: bool) -> Any:
    def layer(name: str, *args: Any, **kwargs: Any) -> Any:
        return getattr(nn, f"{name}{2 + volumes}d")(*args, **kwargs)

    layers = [layer("Conv", 8, 8, 3, groups=groups), layer("BatchNorm", 8), nn.ReLU(), layer("MaxPool", 2)]
    layers += [nn.GroupNorm(2, 8), layer("ConvTranspose", 8, 8, 2), nn.Upsample(scale_factor=2), layer("AvgPool", 2)]
    layers += [layer("ReflectionPad", 1), layer("Conv", 8, 8, 1), layer("InstanceNorm", 8), layer("AdaptiveAvgPool", 2)]
    order = (torch.channels_last, torch.channels_last_3d)[volumes] if last else torch.contiguous_format
    model = nn.Sequential(*layers).train(training).to("cuda", memory_format=order)
    stages = [_input(2, 8, *[10] * (2 + volumes))]
    with _autocast(low):
        for each in model:
            stages.append(each(stages[-1]))
    return stages, _with_gradients(stages[-1], *stages[:-1], *model.parameters())


_ON_IMAGES: dict[str, Callable[[Any], Any]] = {
    "group_norm": lambda x: F.group_norm(x, 2, x.new_ones(8), x.new_ones(8)),
    "layer_norm": lambda x: F.layer_norm(x, (6,)),
    "rms_norm": lambda x: F.rms_norm(x, (6,)),
    "instance_norm": F.instance_norm,
    "batch_norm": lambda x: F.batch_norm(x, None, None, training=True),
    "bilinear": lambda x: F.interpolate(x, scale_factor=2, mode="bilinear"),
    "bicubic": lambda x: F.interpolate(x, scale_factor=2, mode="bicubic"),
    "antialiased": lambda x: F.interpolate(x, scale_factor=0.5, mode="bilinear", antialias=True),
    "nearest": lambda x: F.interpolate(x, scale_factor=2),
    "pixel_shuffle": lambda x: F.pixel_shuffle(x, 2),
    "pixel_unshuffle": lambda x: F.pixel_unshuffle(x, 2),
    "channel_shuffle": lambda x: F.channel_shuffle(x, 2),
    "constant_pad": lambda x: F.pad(x, (1, 1, 1, 1)),
    "reflect_pad": lambda x: F.pad(x, (1, 1, 1, 1), "reflect"),
    "replicate_pad": lambda x: F.pad(x, (1, 1, 1, 1), "replicate"),
    "max_pool": lambda x: F.max_pool2d(x, 2),
    "avg_pool": lambda x: F.avg_pool2d(x, 2),
    "adaptive_max_pool": lambda x: F.adaptive_max_pool2d(x, 2),
    "adaptive_avg_pool": lambda x: F.adaptive_avg_pool2d(x, 2),
    "grid_sample": lambda x: F.grid_sample(x, x.new_zeros(2, 3, 3, 2), align_corners=True),
    "prelu": lambda x: F.prelu(x, x.new_ones(8)),
    "dropout": F.dropout,
    "softmax": lambda x: x.softmax(1),
    "log_softmax": lambda x: x.log_softmax(1),
    "logsigmoid": F.logsigmoid,
    "rrelu": F.rrelu,
    "glu": lambda x: F.glu(x, 1),
    "cat": lambda x: torch.cat([x, x], 1),
    "cumsum": lambda x: x.cumsum(1),
    "sort": lambda x: x.sort(1),
    "flip": lambda x: x.flip(2),
    "roll": lambda x: x.roll(1, 2),
    "index": lambda x: x[:, [0, 2]],
    "mean": lambda x: x.mean(2, keepdim=True),
    "where": lambda x: torch.where(x > 0, x, 0),
    "masked_fill": lambda x: x.masked_fill(x > 0, 0),
    "tril": torch.tril,
    "fft2": lambda x: torch.fft.rfft2(x.float()),
}


@_for_each(name=[*_ON_IMAGES], dtype=[FLOAT, HALF], order=["channels last", "transposed"])
def layouts(name: str, dtype: Any, order: str) -> Any:
    source = _input(2, 6, 6, 8, dtype=dtype).permute(0, 3, 1, 2) if order == "channels last" else None
    source = _input(2, 8, 6, 6, dtype=dtype).mT if source is None else source
    return _with_gradients(_ON_IMAGES[name](source), source)


@_for_each(
    name=["LSTM", "GRU", "RNN"],
    dtype=[FLOAT, BRAIN],
    low=[None, HALF, BRAIN],
    form=["batch first", "packed", "projected"],
    cudnn=[True, False],
)
def recurrent(name: str, dtype: Any, low: Any, form: str, cudnn: bool) -> Any:
    options = {"proj_size": 4, "bias": False} if form == "projected" and name == "LSTM" else {}
    model = getattr(nn, name)(8, 16, 2, batch_first=form != "projected", dropout=0.1, bidirectional=True, **options)
    model, source = model.to("cuda", dtype), _input(2, 3, 8, dtype=dtype)
    with _autocast(low), torch.backends.cudnn.flags(enabled=cudnn):
        output, state = model(nn.utils.rnn.pack_padded_sequence(source, [3, 2], True) if form == "packed" else source)
    places = [(weight.storage_offset(), weight.untyped_storage().nbytes()) for weight in model.parameters()]
    return places, _with_gradients((output.data if form == "packed" else output, state), source, *model.parameters())


@_for_each(name=["LSTMCell", "GRUCell", "RNNCell"], low=[None, HALF, BRAIN])
def cells(name: str, low: Any) -> Any:
    with _autocast(low):
        return _with_gradients(getattr(nn, name)(8, 16).cuda()(source := _input(2, 8)), source)


@_for_each(
    name=["LayerNorm", "RMSNorm", "BatchNorm1d", "InstanceNorm1d"],
    weights=[FLOAT, HALF],
    dtype=[FLOAT, HALF],
    low=[None, HALF],
)
def norms(name: str, weights: Any, dtype: Any, low: Any) -> Any:
    layer, source = getattr(nn, name)(8).to("cuda", weights), _input(2, 8, 8, dtype=dtype)
    with _autocast(low):
        return _with_gradients(layer(source), source, *layer.parameters())


@_for_each(name=["softmax", "log_softmax", "sum", "cumsum", "mean", "prod"], dtype=[HALF, BRAIN])
def widening(name: str, dtype: Any) -> Any:
    return _with_gradients(getattr(torch, name)(source := _input(4, 8, dtype=dtype), 1, dtype=FLOAT), source)


@_for_each(name=["fft", "rfft", "irfft", "fft2", "rfftn", "ihfft", "hfft2"], dtype=[HALF, BRAIN], size=[8, 6])
def fourier(name: str, dtype: Any, size: int) -> Any:
    source = _input(4, size + (name in ("irfft", "hfft2")), dtype=dtype)
    return _with_gradients(getattr(torch.fft, name)(source), source)


@_for_each(mode=["enable_grad", "no_grad", "inference_mode"], bias=[True, False], frozen=[True, False])
def linear_on_a_transposed_input(mode: str, bias: bool, frozen: bool) -> Any:
    """The launches are part of the result, since a batched product would be right too, and much slower."""
    layer, source = nn.Linear(8, 16, bias).cuda().requires_grad_(not frozen), torch.ones(5, 3, 8).cuda().transpose(0, 1)
    with getattr(torch, mode)():
        return layer(source)


@_for_each(training=[True, False], low=[None, HALF], padded=[False, True])
def encoders(training: bool, low: Any, padded: bool) -> Any:
    model = nn.TransformerEncoder(
        nn.TransformerEncoderLayer(32, 4, 48, batch_first=True), 1, enable_nested_tensor=False
    )
    with torch.set_grad_enabled(training), _autocast(low):
        padding = torch.zeros(2, 6).bool().cuda() if padded else None
        return model.cuda().train(training)(_input(2, 6, 32), src_key_padding_mask=padding)


@_for_each(name=["Embedding", "EmbeddingBag"], dtype=[FLOAT, HALF], count=[8, 4000], longest=[None, 1.0])
def embeddings(name: str, dtype: Any, count: int, longest: float | None) -> Any:
    layer = getattr(nn, name)(16, 8, max_norm=longest, padding_idx=0).to("cuda", dtype)
    return _with_gradients(layer(torch.randint(16, (2, count)).cuda()), layer.weight)


@_for_each(lengths=["list", "cpu", "cuda"], targets=["cpu", "cuda"], dtype=[torch.int32, torch.int64], low=[None, HALF])
def ctc_loss(lengths: str, targets: str, dtype: Any, low: Any) -> Any:
    counts = [each if lengths == "list" else torch.tensor(each, dtype=dtype).to(lengths) for each in ([9, 9], [3, 2])]
    source, labels = _input(9, 2, 5, dtype=low or FLOAT), torch.ones(5, dtype=dtype).to(targets)
    with _autocast(low):
        return _with_gradients(F.ctc_loss(source.log_softmax(2), labels, *counts), source)


@_for_each(reentrant=[True, False], low=[None, BRAIN])
def checkpointing(reentrant: bool, low: Any) -> Any:
    from torch.utils.checkpoint import checkpoint

    model, source = nn.TransformerEncoderLayer(32, 4, 48, batch_first=True).cuda(), _input(2, 6, 32)
    with _autocast(low):
        checkpoint(model, source, use_reentrant=reentrant).sum().backward()
    return source.grad


@_for_each(low=[None, HALF])
def compiled(low: Any) -> Any:
    """Only a lease compiles it, since direct use would need Triton."""
    model = nn.TransformerEncoderLayer(32, 4, 48, batch_first=True).cuda()
    run = torch.compile(model) if torch._C._get_privateuse1_backend_name() == "CUDA" else model
    for _ in range(4):
        with _autocast(low):
            results = _with_gradients(run(_input(2, 6, 32)), *model.parameters())
    return results


@_for_each(draw=["rand_like", "dropout", "bernoulli", "randperm", "attention"])
def random_state(draw: str) -> Any:
    """The state counts what has been drawn, so a seed repeats a local run only if it is the same."""
    source, own = torch.zeros(2, 4, 600, 64, device="cuda"), torch.Generator("cuda").manual_seed(3)
    torch.manual_seed(7)
    if draw == "attention":
        F.scaled_dot_product_attention(source, source, source, dropout_p=0.1)
    elif draw == "randperm":
        torch.randperm(9, device="cuda")
    else:
        getattr(F if draw == "dropout" else torch, draw)(source)
    torch.randn(4, device="cuda", generator=own)
    return str(torch.cuda.get_rng_state().tolist()), str(own.get_state().tolist()), own.get_offset()


@_for_each()
def properties() -> Any:
    facts = torch.cuda.get_device_properties(0)
    return [f"{name} {getattr(facts, name, None)}" for name in _PROPERTIES], torch.cuda.is_bf16_supported()


_PROPERTIES = """
name major minor total_memory multi_processor_count max_threads_per_multi_processor max_threads_per_block warp_size uuid
is_integrated is_multi_gpu_board regs_per_multiprocessor shared_memory_per_block shared_memory_per_block_optin
shared_memory_per_multiprocessor L2_cache_size clock_rate memory_clock_rate memory_bus_width pci_bus_id gcnArchName
""".split()
