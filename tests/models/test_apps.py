"""The real clients on one host of a LAN, and SmolLM2 on another, against the same server used directly."""

import contextlib
import json
import math
import os
import shutil
import subprocess

import anthropic
import ollama
import openai
import pytest

from neargpu.api import actions
from testbed import environments
from testbed.lan import Lan
from testbed.llama import add_model, direct_server, endpoint_of, lending_models
from testbed.machine import until

QUESTION = "What is the capital of France?"
ASKED = [{"role": "user", "content": QUESTION}]
TOKENS = 12


@pytest.fixture(scope="module")
def room(request, tmp_path_factory, smol):
    if not (request.config.isolated and shutil.which("ip") and shutil.which("nft")):
        pytest.skip("needs Linux network namespaces, iproute2 and nftables")
    with contextlib.closing(Lan(tmp_path_factory.mktemp("lan"))) as lan:
        den, laptop = lending_models(lan.host("den")), lan.host("laptop").start()
        laptop.attach_to(den)
        assert "Added smol (138.1 MB)" in laptop.cli("models", "add", smol, "--context", "2k")
        laptop.endpoint, laptop.den = endpoint_of(laptop), den
        with direct_server(den, smol, "-c", "2048") as laptop.direct:
            yield laptop
    assert "Traceback" not in den.log.read_text() + laptop.log.read_text()


@pytest.fixture
def laptop(room):
    with room.inside():
        yield room


@pytest.fixture
def apps(laptop):
    """Through NearGPU, and directly."""
    with (
        openai.OpenAI(base_url=laptop.endpoint.url, api_key=laptop.endpoint.api_key) as ours,
        openai.OpenAI(base_url=f"{laptop.direct}/v1", api_key="none") as direct,
    ):
        yield ours, direct


def chat(app, tokens=TOKENS, **options):
    return app.chat.completions.create(model="smol", messages=ASKED, temperature=0, max_tokens=tokens, **options)


@pytest.fixture(scope="module")
def expected(room):
    with room.inside(), openai.OpenAI(base_url=f"{room.direct}/v1", api_key="none") as direct:
        text = chat(direct).choices[0].message.content
    assert text.startswith("The capital of France is Paris.")
    return text


def test_openais_package(laptop, apps, expected):
    ours = apps[0]
    answer = chat(ours)
    assert (answer.choices[0].message.content, answer.model) == (expected, "smol")
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chat(ours, stream=True)) == expected
    first, second = (
        app.completions.create(model="smol", prompt="One, two,", temperature=0, max_tokens=6) for app in apps
    )
    assert first.choices[0].text == second.choices[0].text and "three" in first.choices[0].text
    assert (
        ours.responses.create(model="smol", input=QUESTION, temperature=0, max_output_tokens=TOKENS).output_text
        == expected
    )
    assert [each.id for each in ours.models.list()] == [ours.models.retrieve("SMOL:latest").id] == ["smol"]
    (shown,) = laptop.ask(actions.GetLoaded())
    assert shown.tokens_per_s > 0 and shown.first_token_s > 0 and (shown.context, shown.requests) == (2048, 0)


def test_anthropics_package(laptop, expected):
    asked = {"model": "smol", "messages": ASKED, "max_tokens": TOKENS, "extra_body": {"temperature": 0}}
    with anthropic.Anthropic(base_url=laptop.endpoint.anthropic_url, api_key=laptop.endpoint.api_key) as app:
        assert app.messages.create(**asked).content[0].text == expected
        with app.messages.stream(**asked) as stream:
            assert "".join(stream.text_stream) == expected
        assert app.messages.count_tokens(model="smol", messages=ASKED).input_tokens > 20
        assert [each.id for each in app.models.list()] == ["smol"]
        with pytest.raises(anthropic.NotFoundError) as error:
            app.messages.create(**asked | {"model": "claude"})
    assert error.value.body["type"] == "error" and "There are: smol" in error.value.body["error"]["message"]


def test_ollamas_package(laptop, expected):
    options = {"temperature": 0, "num_predict": TOKENS}
    with ollama.Client(laptop.endpoint.ollama_host) as app:
        answer = app.chat("smol", ASKED, options=options)
        assert (answer.message.content, answer.eval_count, answer.done_reason) == (expected, TOKENS, "length")
        parts = list(app.generate("smol:latest", QUESTION, options=options, stream=True))
        assert "".join(part.response for part in parts) == expected and [part.done for part in parts[-2:]] == [
            False,
            True,
        ]
        assert "three" in app.generate("smol", "One, two,", raw=True, options=options).response
        schema = {"type": "object", "properties": {"city": {"enum": ["Paris", "Rome"]}}, "required": ["city"]}
        assert json.loads(app.chat("smol", ASKED, format=schema, options={"temperature": 0}).message.content) == {
            "city": "Paris"
        }
        (listed,) = app.list().models
        assert (listed.model, listed.details.parameter_size, listed.details.quantization_level) == (
            "smol",
            "135M",
            "Q8_0",
        )
        assert app.show("smol").capabilities == ["completion"] and app.pull("smol").status == "success"
        assert [each.context_length for each in app.ps().models] == [2048]
        with pytest.raises(ollama.ResponseError, match="neargpu models") as error:
            app.delete("smol")
    assert error.value.status_code == 404


@contextlib.contextmanager
def ollama_run(laptop, home, tokens):
    """Yield the letters of an answer in its terminal, which is the only place where it takes a temperature."""
    keyboard, terminal = os.openpty()
    pytest.importorskip("tty").setraw(terminal)
    pytest.importorskip("termios").tcsetwinsize(terminal, (50, 200))
    variables = {"OLLAMA_HOST": laptop.endpoint.ollama_host, "HOME": str(home), "OLLAMA_NOHISTORY": "1"}
    how = {"stdin": terminal, "stdout": terminal, "stderr": subprocess.DEVNULL, "env": variables}
    process = laptop.spawn(environments.OLLAMA / "bin" / "ollama", "run", "smol", "--nowordwrap", **how)
    os.close(terminal)

    def letters_until(end):
        seen = b""
        while not seen.endswith(end):
            seen += (letter := os.read(keyboard, 1))
            yield letter.decode("latin-1")

    for line in ("/set parameter temperature 0", f"/set parameter num_predict {tokens}", QUESTION):
        list(letters_until(b"Send a message"))
        os.write(keyboard, f"{line}\r".encode())
    list(letters_until(b"\n"))
    try:
        yield (letter for letter in letters_until(b"\n\n") if letter not in "\r\n")
    finally:
        process.kill()
        os.close(keyboard)


def test_ollamas_command(laptop, expected, tmp_path):
    def command(*words):
        variables = {"OLLAMA_HOST": laptop.endpoint.ollama_host, "HOME": str(tmp_path), "OLLAMA_NO_CLOUD": "1"}
        process = laptop.spawn(environments.OLLAMA / "bin" / "ollama", *words, env=variables)
        out, errors = process.communicate("", timeout=300)
        assert process.returncode == 0, errors
        return out

    with ollama_run(laptop, tmp_path, TOKENS) as letters:
        assert "".join(letters) == expected
    assert command("run", "smol", "--format", '{"const": "Paris"}', QUESTION).strip() == '"Paris"'
    assert command("list").splitlines()[1].startswith("smol ") and "135M" in command("show", "smol")
    assert "100% CPU" in command("ps")
    command("stop", "smol")
    until(lambda: not laptop.den.ask(actions.GetStatus()).leases)


@contextlib.contextmanager
def streamed(client, laptop, home, tokens):
    """Yield the pieces of an answer as a client gives them."""
    endpoint = laptop.endpoint
    if client == "openai":
        with openai.OpenAI(base_url=endpoint.url, api_key=endpoint.api_key) as app:
            yield (chunk.choices[0].delta.content or "" for chunk in chat(app, tokens, stream=True))
    elif client == "anthropic":
        asked = {"model": "smol", "messages": ASKED, "max_tokens": tokens, "extra_body": {"temperature": 0}}
        with (
            anthropic.Anthropic(base_url=endpoint.anthropic_url, api_key=endpoint.api_key) as app,
            app.messages.stream(**asked) as stream,
        ):
            yield iter(stream.text_stream)
    elif client == "ollama":
        with ollama.Client(endpoint.ollama_host) as app:
            parts = app.chat("smol", ASKED, options={"temperature": 0, "num_predict": tokens}, stream=True)
            yield (part.message.content for part in parts)
    else:
        with ollama_run(laptop, home, tokens) as letters:
            yield letters


@pytest.mark.parametrize("client", ["openai", "anthropic", "ollama", "the ollama command"])
def test_an_answer_is_whole_across_a_cable_pull(laptop, apps, client, tmp_path):
    """For the first it stays out until both ends have given the connection up."""
    wanted, den = chat(apps[1], 30).choices[0].message.content, laptop.den
    with streamed(client, laptop, tmp_path, 30) as pieces:
        said = next(pieces) + next(pieces)
        den.namespace.run("ip link set eth0 down")
        (before,) = den.ask(actions.GetStatus()).leases
        until(lambda: laptop.ask(actions.GetLoaded())[0].state == "reconnecting")
        until(lambda: client != "openai" or not den.ask(actions.GetStatus()).leases[0].connected)
        den.namespace.run("ip link set eth0 up")
        assert said + "".join(pieces) == wanted
    until(lambda: laptop.ask(actions.GetLoaded())[0].state == "ready")
    assert [each.id for each in den.ask(actions.GetStatus()).leases] == [before.id]


def test_embeddings(laptop, apps, gguf):
    add_model(laptop, gguf / "toy.gguf")
    texts = ["A cat.", "Zoë's dog \N{DOG}"]
    try:
        with (
            direct_server(laptop.den, gguf / "toy.gguf", "--embeddings", "--pooling", "mean", port=8081) as address,
            openai.OpenAI(base_url=f"{address}/v1", api_key="none") as direct,
            ollama.Client(laptop.endpoint.ollama_host) as other,
        ):
            wanted, got = (
                [each.embedding for each in app.embeddings.create(model="toy", input=texts).data]
                for app in (direct, apps[0])
            )
            assert got == wanted and wanted[0] != wanted[1]
            assert other.embed("toy", texts).embeddings == [pytest.approx(each) for each in wanted]
            assert other.embeddings("toy", texts[1]).embedding == pytest.approx(wanted[1])
            (short,) = other.embed("toy", texts[0], dimensions=4).embeddings
            assert short == pytest.approx([each / math.hypot(*wanted[0][:4]) for each in wanted[0][:4]])
    finally:
        laptop.ask(actions.RemoveModel("toy"))


def test_a_prompt_that_is_too_long_says_what_to_do(laptop, apps):
    with pytest.raises(openai.BadRequestError, match=r"exceeds the available context size.*larger --context"):
        apps[0].chat.completions.create(
            model="smol", messages=[{"role": "user", "content": "word " * 3000}], stream=True
        )
