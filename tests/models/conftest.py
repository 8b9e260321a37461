import pytest

from testbed.llama import add_model, endpoint_of, lending_models

*_, openai = map(pytest.importorskip, ("anthropic", "gguf", "ollama", "rattler", "openai"))


def client_of(machine):
    endpoint = endpoint_of(machine)
    return openai.OpenAI(base_url=endpoint.url, api_key=endpoint.api_key, timeout=300)


@pytest.fixture
def den(machine, gguf):
    return lending_models(machine("den", start=False))


@pytest.fixture
def user(machine, den, gguf):
    """A borrower who is attached to `den`, has added the toy, and has an app."""
    user = machine("laptop")
    user.attach_to(den)
    add_model(user, gguf / "toy.gguf")
    with client_of(user) as user.app:
        yield user
