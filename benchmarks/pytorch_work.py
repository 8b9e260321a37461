"""The PyTorch steps that benchmarks/speed.py times: natively, under `neargpu run`, and on rgpu's device.

Each line of input names a step and a count. Each line of output is JSON: the seconds, waits and calls of one step, the
bytes sent so far, and the results.
"""

import functools
import itertools
import json
import os
import sys
import time
from collections.abc import Callable
from typing import Any

import torch
import transformers

DEVICE = sys.argv[1]
if DEVICE == "rgpu":
    import rgpu  # noqa: F401
BORROWED = "NEARGPU_ACTIVE" in os.environ
PROMPT = [464, 5103, 287, 262, 1306, 2119, 318, 21696, 11, 523]
TOKENS = 32

Step = Callable[[], Any]


def gpt2(tiny: bool, layers: int = 6) -> Any:
    torch.manual_seed(0)
    # Without dropout, so that the two runs can be compared.
    options = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
    if tiny:
        config = transformers.GPT2Config(n_layer=layers, n_embd=32, n_head=4, vocab_size=512, **options)
        model = transformers.GPT2LMHeadModel(config)
    elif "RANDOM_WEIGHTS" in os.environ:  # distilgpt2's shape, for a machine that cannot download it
        model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=6, **options))
    else:
        model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2", **options)
    model.to(DEVICE).tie_weights()  # a move to rgpu's device unties them
    return model


def generation(tiny: bool, growing: bool = False) -> Step:
    model, longer = gpt2(tiny).eval(), itertools.count(0, TOKENS * growing)

    def step() -> list[int]:
        prompt = torch.tensor([PROMPT + [1] * next(longer)]).remainder(model.config.vocab_size).to(DEVICE)
        lengths = {"max_new_tokens": TOKENS, "min_new_tokens": TOKENS}
        tokens = model.generate(prompt, attention_mask=torch.ones_like(prompt), do_sample=False, **lengths)
        return list(tokens[0].tolist())

    return step


def training(tiny: bool, layers: int = 6, changing: bool = False, compiled: bool = False) -> Step:
    model = gpt2(tiny, layers).train()
    forward = torch.compile(model) if compiled and BORROWED else model
    optimizer, seeded = torch.optim.AdamW(model.parameters(), 1e-4, foreach=True), torch.Generator().manual_seed(0)

    def step() -> float:
        length = int(torch.randint(4, 200, (), generator=seeded)) if changing else 16 if tiny else 64
        batch = torch.randint(model.config.vocab_size, (2, length), generator=seeded).to(DEVICE)
        loss = forward(batch, labels=batch).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return float(loss.item())

    return step


def resnet(tiny: bool, compiled: bool = False) -> Step:
    torch.manual_seed(0)
    widths = {"embedding_size": 4, "hidden_sizes": [16, 16, 32, 32]} if tiny else {}
    config, batch = transformers.ResNetConfig(num_labels=10, **widths), (1, 3, 32, 32) if tiny else (8, 3, 224, 224)
    model, seeded = (
        transformers.ResNetForImageClassification(config).eval().to(DEVICE),
        torch.Generator().manual_seed(0),
    )
    model = torch.compile(model) if compiled and BORROWED else model

    @torch.no_grad()
    def step() -> float:
        return float(model(torch.randn(batch, generator=seeded).to(DEVICE)).logits.abs().sum().item())

    return step


def llama() -> Step:
    """The hollow GPU gives no values, so this loop reads each token and does not go by it."""
    sizes = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "num_key_value_heads": 8}
    with torch.device(DEVICE):
        config = transformers.LlamaConfig(vocab_size=128_256, tie_word_embeddings=True, **sizes)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()

    @torch.no_grad()
    def step() -> None:
        tokens, cache = torch.tensor([PROMPT]).to(DEVICE), transformers.DynamicCache()
        for _ in range(TOKENS):
            tokens = model(tokens, past_key_values=cache, logits_to_keep=1).logits.argmax(-1)
            tokens.item()

    return step


def wide_training(kind: str) -> Step:
    with torch.device(DEVICE):
        if kind == "gpt2":
            model = transformers.GPT2LMHeadModel(transformers.GPT2Config(use_cache=False))
            inputs = labels = torch.zeros(4, 1024, dtype=torch.long)
        else:
            model = transformers.ResNetForImageClassification(transformers.ResNetConfig(num_labels=1000))
            inputs, labels = torch.zeros(64, 3, 224, 224), torch.zeros(64, dtype=torch.long)
    optimizer = torch.optim.AdamW(model.train().parameters(), fused=True)

    def step() -> None:
        with torch.autocast(DEVICE, torch.bfloat16):
            loss = model(inputs, labels=labels).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        loss.item()

    return step


def chain(live: int, size: int) -> Step:
    """A thousand small operations, beside tensors that only stay alive."""
    held = [torch.ones(size, device=DEVICE) for _ in range(live)]

    def step() -> float:
        x = held[0]
        for at in range(1000):
            x = x + held[at * (live // 1000)]
        return float(x[0])

    return step


STEPS: dict[str, Callable[[], Step]] = {
    "generation": lambda: generation(tiny=False),
    "training": lambda: training(tiny=False),
    "tiny generation": lambda: generation(tiny=True),
    "new generation": lambda: generation(tiny=True, growing=True),
    "llama generation": llama,
    "wide gpt2": lambda: wide_training("gpt2"),
    "wide resnet": lambda: wide_training("resnet"),
    "resnet": lambda: resnet(tiny=False),
    "tiny resnet": lambda: resnet(tiny=True),
    "tiny training": lambda: training(tiny=True),
    "compiled resnet": lambda: resnet(tiny=True, compiled=True),
    "compiled training": lambda: training(tiny=True, compiled=True),
    "changing": lambda: training(tiny=True, layers=1, changing=True),
    "few tensors": lambda: chain(live=10_000, size=16),
    "many tensors": lambda: chain(live=100_000, size=16),
    "large tensors": lambda: chain(live=10_000, size=160),
}


def counts() -> tuple[int, int, int]:
    neargpu = sys.modules.get("neargpu")
    return ((now := neargpu.report()).waits, now.ops, now.bytes_up) if neargpu else (0, 0, 0)


def main() -> None:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    prepared = functools.lru_cache(1)(lambda name: STEPS[name]())
    for line in sys.stdin:
        name, count = json.loads(line)
        step = prepared(name)
        before, cpu_s, started = counts(), time.process_time(), time.perf_counter()
        results = [step() for _ in range(count)]
        seconds, units = time.perf_counter() - started, count * (TOKENS if "generation" in name else 1)
        cpu_s = (time.process_time() - cpu_s) / units
        waits, calls, _ = ((after - earlier) / units for after, earlier in zip(counts(), before, strict=True))
        figures = {"seconds": seconds / units, "units": units, "waits": waits, "calls": calls, "sent": counts()[2]}
        print(json.dumps(figures | {"cpu": cpu_s, "results": results}), flush=True)


if __name__ == "__main__":
    main()
