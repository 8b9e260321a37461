"""Ordinary Hugging Face code, for test_device_map.py. NearGPU is asked only for its counts, and for a pool."""

import gc
import json
import tempfile
import warnings
from concurrent.futures import ThreadPoolExecutor

from transformers import PreTrainedModel  # the first to import torch, from the very module that NearGPU adapts

# isort: split
import torch
from accelerate.utils import get_max_memory
from transformers import AutoModelForCausalLM, AutoTokenizer, GPT2Config, GPT2LMHeadModel, pipeline

import neargpu

NAME = "distilbert/distilgpt2"
TEXT = "The neighbours lent"
tokenizer = AutoTokenizer.from_pretrained(NAME)


def load(**options) -> PreTrainedModel:
    gc.collect()
    return AutoModelForCausalLM.from_pretrained(NAME, **options)


def places(model):
    return sorted({str(each.device) for each in model.parameters()})


def generate(model, count):
    prompt = tokenizer(TEXT, return_tensors="pt").to(model.device)
    tokens = model.generate(**prompt, max_new_tokens=count, do_sample=False)
    return {"places": places(model), "tokens": tokens[0].tolist()}


def cost_of_a_token(model):
    counts = [neargpu.report()]
    for count in (1, 2):
        generate(model, count)
        counts.append(neargpu.report())
    names = "waits", "bytes_up", "bytes_down", "bytes_cached"
    return {name: counts[2][name] - 2 * counts[1][name] + counts[0][name] for name in names}


def gradients(model):
    model.requires_grad_(False)
    trained = [model.transformer.h[layer].ln_1.weight.requires_grad_() for layer in (0, 5)]
    ids = tokenizer(TEXT, return_tensors="pt").input_ids.to(model.device)
    model(ids, labels=ids).loss.backward()
    return [each.grad.norm().item() for each in trained]


def failure(kind, **options):
    try:
        load(**options)
    except kind as error:
        return str(error)
    return "It loaded."


def copies():
    source = torch.arange(4, device="cuda:0")
    made = [source.to(1), source[::2].to(1), source.add_(1).to(1)]
    source.data[1] = 9  # which no version counter sees
    made.append(source.to(1))
    del source
    return [each.tolist() for each in (*made, torch.full((4,), 5, device="cuda:0").to(1))]


model = load()
seen = {"local": generate(model, 12), "local_gradients": gradients(model), "size": model.get_memory_footprint()}
seen["totals"] = [torch.cuda.mem_get_info(index)[1] for index in (0, 1)]
seen["alone"] = [failure(torch.OutOfMemoryError, device_map={"": index}) for index in (0, 1)]

gc.collect()
writer = pipeline("text-generation", NAME, device_map="auto")
model = writer.model
seen["held"] = [torch.cuda.memory_allocated(index) for index in (0, 1)]
seen |= {"auto": generate(model, 12), "token": cost_of_a_token(model), "gradients": gradients(model)}
(written,) = writer(TEXT, max_new_tokens=3, do_sample=False, return_tensors=True)
seen["pipeline"] = written["generated_token_ids"]
del model, writer

model = load(device_map="sequential", max_memory={0: "250MB", 1: "90MB", "cpu": "1GB"})
seen["offloaded"] = generate(model, 2)
seen |= {"offloaded_token": cost_of_a_token(model), "copies": copies()}
del model
with neargpu.Pool() as pool, tempfile.TemporaryDirectory() as folder:
    AutoModelForCausalLM.from_config(GPT2Config(n_layer=1, n_embd=12, vocab_size=8)).save_pretrained(folder)

    def build_while_another_thread_computes(gpu):
        class Watched(GPT2LMHeadModel):
            def __init__(self, config):
                super().__init__(config)
                own = torch.ones(1), torch.Tensor(1), torch.arange(2) / 2, torch.ones(1).float()
                with ThreadPoolExecutor(1) as other:
                    others = other.submit(lambda: (torch.ones(1).dtype, torch.get_default_dtype())).result()
                self.seen = [each.dtype for each in own], torch.get_default_dtype(), others

        model = Watched.from_pretrained(folder, dtype="float16")
        return model.seen, {each.dtype for each in model.parameters()}

    half, single = torch.float16, torch.float32
    built = pool.submit(build_while_another_thread_computes).result()
    assert built == (([half, half, half, single], half, (single, single)), {half}), built

    tiny = pool.per_device(lambda gpu: AutoModelForCausalLM.from_pretrained(folder, device_map="cuda", dtype="float16"))
    assert [*pool.each(lambda gpu: places(tiny(gpu))).values()] == [["cuda:0"], ["cuda:1"]]
    assert torch.get_default_dtype() == torch.float32  # which two loads at once would leave changed
    seen["in_a_task"] = sorted(pool.each(lambda gpu: [*get_max_memory()]).values())
input(json.dumps(seen) + "\n")

with warnings.catch_warnings(record=True) as caught:
    left = generate(load(device_map="auto"), 1)["places"]
input(
    json.dumps({"left": left, "warnings": [str(each.message) for each in caught if "cuda:" in str(each.message)]})
    + "\n"
)

print(json.dumps({"none_left": failure(neargpu.Error, device_map="auto")}))
