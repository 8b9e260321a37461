"""`python -m testbed.models` downloads the models that the tests and benchmarks use, since those have no network."""

from http import HTTPStatus

GPT = "distilbert/distilgpt2"
MODELS = [GPT, "microsoft/resnet-50", "sentence-transformers/all-MiniLM-L6-v2"]

# Not every mirror of the hub has this one. Only the tests that need a model's own answers depend on it.
CHAT = "HuggingFaceTB/SmolLM2-135M-Instruct"
NO_CHAT = f"needs {CHAT}, which the model hub did not serve"
_REFUSALS = HTTPStatus.FORBIDDEN, HTTPStatus.NOT_FOUND


def is_cached(model: str) -> bool:
    from huggingface_hub import try_to_load_from_cache

    return isinstance(try_to_load_from_cache(model, "model.safetensors"), str)


def _download_all() -> None:
    from huggingface_hub import get_session, hf_hub_url, snapshot_download

    refused = get_session().head(hf_hub_url(CHAT, "model.safetensors")).status_code in _REFUSALS
    for name in MODELS if refused else [*MODELS, CHAT]:
        snapshot_download(name, allow_patterns=["model.safetensors", "*.json", "*.txt", "*.jinja"])
        print(name)


if __name__ == "__main__":
    _download_all()
