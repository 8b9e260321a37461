"""Trains models of real width on a hollow card, and prints what a step costs: python steps.py CARD MODEL...

With `--fill`, a tensor first takes so much that training's peak brings the card to that share of its memory.
"""

import argparse
import gc
import json
import math
import sys
from pathlib import Path

import torch
import transformers as hf

sys.path.append(str(Path(__file__).parents[3]))
from testbed.hollow import Card

WARM_UP, STEPS = 3, 3


def gpt2():
    tokens = torch.zeros(4, 1024, dtype=torch.long)
    return hf.GPT2LMHeadModel(hf.GPT2Config(use_cache=False)), tokens, tokens


def resnet50():
    model = hf.ResNetForImageClassification(hf.ResNetConfig(num_labels=1000))
    return model, torch.zeros(64, 3, 224, 224), torch.zeros(64, dtype=torch.long)


def counters(card):
    (user,) = card.users
    claims = card.folder / "claims"
    return {
        "launches": user.launches,
        "waits": sys.modules["neargpu"].report().waits if "neargpu" in sys.modules else 0,
        "claims": claims.stat().st_size if claims.exists() else 0,
    }


def train(card, make, ballast):
    with torch.device("cuda"):
        filler = torch.empty(ballast, dtype=torch.uint8)
        model, inputs, labels = make()
    optimizer = torch.optim.AdamW(model.train().parameters(), fused=True)
    torch.cuda.synchronize()
    first_claim = counters(card)["claims"]
    for step in range(WARM_UP + STEPS):
        if step == WARM_UP:
            torch.cuda.reset_peak_memory_stats()
            torch.cuda.synchronize()
            before = counters(card)
        with torch.autocast("cuda", torch.bfloat16):
            loss = model(inputs, labels=labels).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        loss.item()
    after, (free, total) = counters(card), torch.cuda.mem_get_info()
    figures = {name: (after[name] - before[name]) / STEPS for name in after}
    del filler
    peak = torch.cuda.max_memory_allocated()
    beside = total - free - torch.cuda.memory_reserved()
    return figures | {
        "claims": after["claims"] - first_claim,
        "peak": peak,
        "full": (peak + beside) / total,
        "total": total,
    }


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("card", type=Path)
    parser.add_argument("models", nargs="+")
    parser.add_argument("--fill", type=float)
    options = parser.parse_args()
    if link := sys.modules.get("neargpu.client.pytorch.dispatch.remote_device"):
        link._BACKLOG_S = math.inf  # or a busy machine would pass for a slow device, and add waits
    card, found = Card(options.card), {}

    def measure(name, ballast):
        gc.collect()
        torch.cuda.empty_cache()
        return train(card, globals()[name], ballast)

    for name in options.models:
        found[name] = plain = measure(name, 0)
        if options.fill:
            found[f"{name} filled"] = measure(name, int((options.fill - plain["full"]) * plain["total"]))
    print(json.dumps(found))


main()
