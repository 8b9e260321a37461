"""`python -m testbed.models` downloads the models that the tests and benchmarks use, since those have no network."""

MODELS = [
    "distilbert/distilgpt2",
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "microsoft/resnet-50",
    "sentence-transformers/all-MiniLM-L6-v2",
]


def is_cached(model: str) -> bool:
    from huggingface_hub import try_to_load_from_cache

    return isinstance(try_to_load_from_cache(model, "model.safetensors"), str)


if __name__ == "__main__":
    from huggingface_hub import snapshot_download

    for name in MODELS:
        snapshot_download(name, allow_patterns=["model.safetensors", "*.json", "*.txt", "*.jinja"])
