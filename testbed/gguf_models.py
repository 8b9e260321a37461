"""Makes the GGUF files that the tests and benchmarks use: SmolLM2-135M-Instruct, and a toy with GPT-2's vocabulary."""

import json
import sys
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np
from huggingface_hub import hf_hub_download

from .models import CHAT, GPT, is_cached

_TOY = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "max_position_embeddings": 8192}
_TOY |= {"num_attention_heads": 2, "num_key_value_heads": 2}
_TURN = "<|im_start|>", "<|im_end|>"

TEMPLATE_WITH_TOOLS = """\
{%- if tools %}{{ '<|im_start|>system\\nYou can call these tools:\\n' }}
{%- for tool in tools %}{{ tool | tojson }}{{ '\\n' }}{% endfor %}{{ '<|im_end|>\\n' }}{% endif %}
{%- for message in messages %}{{ '<|im_start|>' + message.role + '\\n' + (message.content or '') }}
{%- for call in message.tool_calls or [] %}{{ '<tool_call>\\n{"name": "' + call.function.name + '", "arguments": ' }}
{{- call.function.arguments | tojson }}{{ '}\\n</tool_call>' }}{% endfor %}{{ '<|im_end|>\\n' }}{% endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"""


class Vocabulary(NamedTuple):
    tokens: list[str]
    special: list[str]
    merges: list[str]
    splitter: str
    template: str


def _file(model: str, name: str) -> Path:
    return Path(hf_hub_download(model, name, local_files_only=True))


def _json(model: str, name: str) -> Any:
    return json.loads(_file(model, name).read_bytes())


def _vocabulary(model: str, splitter: str, template: str) -> Vocabulary:
    tokenizer = _json(model, "tokenizer.json")
    ids, merges = tokenizer["model"]["vocab"], tokenizer["model"]["merges"]
    tokens = [*sorted(ids, key=ids.__getitem__), *(each for each in _TURN if each not in ids)]
    special = [*(each["content"] for each in tokenizer["added_tokens"]), *_TURN]
    merges = [each if isinstance(each, str) else " ".join(each) for each in merges]
    return Vocabulary(tokens, special, merges, splitter, template)


def _weights() -> dict[str, np.ndarray]:
    """NumPy has no bfloat16, whose bits are the upper half of a float32's."""
    content = _file(CHAT, "model.safetensors").read_bytes()
    start = 8 + int.from_bytes(content[:8], "little")
    return {
        name: (np.frombuffer(content[start + first : start + last], np.uint16).astype(np.uint32) << 16)
        .view(np.float32)
        .reshape(about["shape"])
        for name, about in json.loads(content[8:start]).items()
        if name != "__metadata__"
        for first, last in [about["data_offsets"]]
    }


def _random_weights(config: dict[str, Any]) -> dict[str, np.ndarray]:
    width, inner, chance = config["hidden_size"], config["intermediate_size"], np.random.default_rng(0)
    layer = {f"self_attn.{each}_proj": (width, width) for each in "qkvo"}
    layer |= {"mlp.gate_proj": (inner, width), "mlp.up_proj": (inner, width), "mlp.down_proj": (width, inner)}
    layer |= {"input_layernorm": (width,), "post_attention_layernorm": (width,)}
    shapes = {
        f"layers.{at}.{name}": shape for at in range(config["num_hidden_layers"]) for name, shape in layer.items()
    }
    shapes |= {"embed_tokens": (config["vocab_size"], width), "norm": (width,)}
    return {f"model.{name}.weight": chance.normal(0, 0.3, shape).astype(np.float32) for name, shape in shapes.items()}


def _write(
    path: Path, config: dict[str, Any], weights: dict[str, np.ndarray], words: Vocabulary, tensors_a_part: int = 0
) -> None:
    writer = gguf.GGUFWriter(path, "llama", split_max_tensors=tensors_a_part)
    heads, layers = (
        {"q": config["num_attention_heads"], "k": config["num_key_value_heads"]},
        config["num_hidden_layers"],
    )
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q8_0)
    writer.add_block_count(layers)
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(heads["q"])
    writer.add_head_count_kv(heads["k"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(words.splitter)
    writer.add_token_list(words.tokens)
    writer.add_token_types(
        [gguf.TokenType.CONTROL if each in words.special else gguf.TokenType.NORMAL for each in words.tokens]
    )
    writer.add_token_merges(words.merges)
    writer.add_bos_token_id(words.tokens.index(_TURN[0]))
    writer.add_eos_token_id(words.tokens.index(_TURN[1]))
    writer.add_add_bos_token(False)
    writer.add_chat_template(words.template)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, layers)
    for name, values in weights.items():
        for kind, count in heads.items():
            if f"{kind}_proj" in name:  # llama.cpp rotates neighbouring rows, where transformers rotates halves
                values = values.reshape(count, 2, -1, values.shape[1]).swapaxes(1, 2).reshape(values.shape)
        kind = gguf.GGMLQuantizationType.Q8_0 if values.ndim == 2 else gguf.GGMLQuantizationType.F32
        writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]), gguf.quantize(values, kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def make_all(folder: Path) -> None:
    """The toy has random weights and loads at once. The real one knows the capital of France."""
    folder.mkdir(parents=True, exist_ok=True)
    words = _vocabulary(GPT, "gpt-2", TEMPLATE_WITH_TOOLS)
    toy = _TOY | {"vocab_size": len(words.tokens), "rope_theta": 1e5, "rms_norm_eps": 1e-5}
    _write(folder / "toy.gguf", toy, _random_weights(toy), words)
    _write(folder / "parts.gguf", toy, _random_weights(toy), words, tensors_a_part=8)
    if is_cached(CHAT):
        words = _vocabulary(CHAT, "smollm", _json(CHAT, "tokenizer_config.json")["chat_template"])
        _write(folder / "smol.gguf", _json(CHAT, "config.json"), _weights(), words)


if __name__ == "__main__":
    make_all(Path(sys.argv[1]))
