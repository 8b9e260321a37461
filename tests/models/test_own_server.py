"""Lending a server of the owner's: the real Ollama, and a scripted one that shows what reaches it."""

import json
import os
import signal
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import ollama
import openai
import psutil
import pytest

from neargpu.api import actions
from neargpu.broker.models.own_server import permitted
from neargpu.errors import BadInput, NotAllowed
from neargpu.protocol.terms import parse_server
from testbed import environments
from testbed.llama import endpoint_of
from testbed.machine import NEARGPU, until
from tests.models.conftest import client_of
from tests.models.helpers import HELLO, leases


def lend(lender, user, address, models):
    lender.cli("share", "cpu", "--server", address, "--models", models, "--agree")
    until(lambda: user.ask(actions.GetModels()))


def test_the_real_ollama_answers_for_the_chosen_model_and_lets_go_of_it(pair, gguf, smol, tmp_path, isolated):
    lender, user = pair
    variables = {"HOME": str(tmp_path), "OLLAMA_NO_CLOUD": "1", "OLLAMA_HOST": "127.0.0.1:11434"}
    with (tmp_path / "ollama.log").open("w") as log:
        lender.spawn(environments.OLLAMA / "bin" / "ollama", "serve", env=variables, stdout=log, stderr=log)
    until(lambda: "No model server" not in lender.attempt("share", "--server", "ollama").stderr)
    with ollama.Client() as owners, ollama.Client(endpoint_of(user).ollama_host) as app:
        for name, file in (("smol", smol), ("private", gguf / "toy.gguf")):
            owners.create(name, files={file.name: owners.create_blob(file)}, parameters={"num_thread": 1})
        assert "It has no 'big'" in lender.attempt("share", "--server", "ollama", "--models", "big").stderr
        assert "outside NearGPU's sandbox" in lender.attempt("share", "--server", "ollama", "--models", "smol").stderr
        lend(lender, user, "ollama", "Smol")
        assert [(each["name"], each["lender"]) for each in user.json("models")] == [("smol:latest", lender.name)]
        options = {"temperature": 0, "num_predict": 8}
        said = app.chat("smol", HELLO, options=options).message.content
        assert said and said == owners.chat("smol", HELLO, options=options).message.content
        with pytest.raises(ollama.ResponseError, match="There is no model 'private'"):
            app.chat("private", HELLO)
        assert [each.model for each in leases(lender)] == ["smol:latest"] and owners.ps().models
        user.ask(actions.UnloadModel())
        until(lambda: not leases(lender))
        lender.cli("unshare")
        until(lambda: not owners.ps().models)

    # A model of this machine's Ollama can be added by its name, with Ollama stopped or not.
    assert "Added private (3.3 MB)" in user.cli("models", "add", "private", env={"HOME": str(tmp_path)})


class Scripted(BaseHTTPRequestHandler):
    def do_GET(self):
        self.answer(200, b'{"data": [{"id": "lent"}, {"id": "private"}]}')

    def do_POST(self):
        self.server.asked.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
        self.answer(*self.server.answer)
        if self.server.asked[-1]["messages"][-1]["content"] == "Go on and on.":
            self.rfile.read()  # until it is hung up on
            self.server.hung_up.set()

    def answer(self, status, body):
        self.send_response(status)
        self.send_header("Content-Type", "text/html")
        self.send_header("Set-Cookie", "from=the-lender")
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


def events(*deltas, reason="stop"):
    chunks = [{"choices": [{"delta": delta}]} for delta in deltas]
    chunks += [{"choices": [{"delta": {}, "finish_reason": reason}]}] if reason else []
    return 200, "".join(f"data: {json.dumps(chunk)}\n\n" for chunk in chunks).encode()


@pytest.fixture(scope="module")
def scripted(lasting_machine):
    lender, user = lasting_machine("den"), lasting_machine("laptop")
    with ThreadingHTTPServer(("127.0.0.1", 0), Scripted) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        user.attach_to(lender)
        lend(lender, user, f"localhost:{server.server_port}/v1/", "lent")
        server.asked, server.user, server.hung_up = [], user, threading.Event()
        with ollama.Client(endpoint_of(user).ollama_host) as server.ollama, client_of(user) as server.openai:
            yield server
        server.shutdown()


def test_tool_calls_cross_in_ollamas_interface(scripted):
    def weather(city: str):
        """Say how warm it is."""

    def piece(index, **function):
        return {"tool_calls": [{"index": index, "function": function}]}

    pieces = piece(0, name="weather", arguments='{"ci'), piece(0, arguments='ty": "Köln"}'), piece(1, name="time")
    scripted.answer = events({"reasoning_content": "Hm."}, *pieces, reason="tool_calls")
    message = scripted.ollama.chat("lent", HELLO, tools=[weather]).message
    assert [(each.function.name, each.function.arguments) for each in message.tool_calls] == [
        ("weather", {"city": "Köln"}),
        ("time", {}),
    ]
    assert message.thinking == "Hm." and scripted.asked[-1]["tools"][0]["function"]["name"] == "weather"

    scripted.answer = events({"content": "Mild."})
    results = [{"role": "tool", "tool_name": name, "content": name} for name in ("time", "weather")]
    assert scripted.ollama.chat("lent", [*HELLO, message, *results], keep_alive=-1).message.content == "Mild."
    _, called, *answered = scripted.asked[-1]["messages"]
    assert {each["id"]: each["function"]["name"] for each in called["tool_calls"]} == {
        each["tool_call_id"]: each["content"] for each in answered
    }
    assert json.loads(called["tool_calls"][0]["function"]["arguments"]) == {"city": "Köln"}
    assert "keep_alive" not in scripted.asked[-1]


def test_nothing_of_a_lenders_but_its_json_and_plain_words_gets_through(scripted):
    scripted.answer = 200, b"<script>1</script>"
    headers = scripted.openai.chat.completions.with_raw_response.create(model="lent", messages=HELLO).headers
    assert (headers["content-type"], headers["x-content-type-options"]) == ("application/json", "nosniff")
    assert "set-cookie" not in headers
    scripted.answer = 500, b"<html>"
    with pytest.raises(openai.InternalServerError, match="says: HTTP status 500"):
        scripted.openai.chat.completions.create(model="lent", messages=HELLO)
    scripted.answer = events({"content": "\x1b]0;title\x07one\r\u202e\n\ttwo"})
    assert scripted.user.cli("chat", "Say it.", typed="Piped too.") == "]0;titleone\n\ttwo\n"
    assert scripted.asked[-1]["messages"] == [{"role": "user", "content": "Say it.\n\nPiped too."}]


@pytest.mark.parametrize(
    "answer", [events({"content": "Half"}, reason=None), events({"content": 5}, 7), (200, b"data: {\n\n")]
)
def test_an_answer_that_breaks_off_is_an_error(scripted, answer):
    scripted.answer = answer
    with pytest.raises(ollama.ResponseError, match=r"broke off|malformed"):
        list(scripted.ollama.chat("lent", HELLO, stream=True))
    assert "broke off" in scripted.user.attempt("chat", "lent", "Hi").stderr


def test_a_slow_reader_holds_up_nobody_and_is_held_for_nowhere(scripted):
    node = psutil.Process(scripted.user.node.pid)
    scripted.answer, before = events(*[{"content": "x" * 50_000}] * 2000), node.memory_info().rss
    slow = scripted.openai.chat.completions.create(model="lent", messages=HELLO, stream=True)
    scripted.answer = events({"content": "Quick."})
    for _ in range(20):
        assert scripted.ollama.chat("lent", HELLO).message.content == "Quick."
    assert node.memory_info().rss - before < 30_000_000
    assert sum(len(chunk.choices[0].delta.content or "") for chunk in slow) == 100_000_000


@pytest.mark.skipif(not hasattr(os, "openpty"), reason="needs a terminal")
def test_ctrl_c_in_a_terminal_stops_an_answer_and_the_chat_goes_on(scripted):
    keyboard, terminal = os.openpty()
    chatting = scripted.user.spawn(*NEARGPU, "chat", stdin=terminal)
    scripted.answer = events({"content": "Once"}, reason=None)
    os.write(keyboard, b"Go on and on.\n")
    assert chatting.stdout.read(6) == "> Once"
    chatting.send_signal(signal.SIGINT)
    assert chatting.stdout.read(3) == "\n> " and until(scripted.hung_up.is_set)
    scripted.answer = events({"content": "Yes."})
    os.write(keyboard, b"Done?\n/new\nAgain?\n/bye\n")
    assert (chatting.stdout.read(), chatting.wait()) == ("Yes.\n> > Yes.\n> ", 0)
    said = [[each["content"] for each in asked["messages"]] for asked in scripted.asked[-2:]]
    assert said == [["Go on and on.", "Once", "Done?"], ["Again?"]]
    for each in (keyboard, terminal):
        os.close(each)


def picture(address, key="url"):
    return {"model": "lent", "messages": [{"content": [{"type": "image_url", "image_url": {key: address}}]}]}


@pytest.mark.parametrize(
    "request_",
    [
        {"model": "private"},
        {"model": ["lent"]},
        {"Model": "lent"},
        picture("http://printer.local/"),
        picture("file:///etc/passwd", "URL"),
        {"model": "lent", "tools": [{"type": "web_search"}]},
    ],
)
def test_the_lender_itself_refuses_other_models_addresses_and_tools(request_):
    with pytest.raises(NotAllowed):
        permitted(json.dumps(request_).encode(), ["lent"], "den")


def test_only_the_fields_of_inference_are_passed_on():
    wanted = picture("data:image/png;base64,AA==")
    wanted["messages"].append({"content": [{"type": "tool_use", "input": {"url": "http://a.example"}}]})
    more = {"MODEL": "private", "keep_alive": -1, "options": {"num_ctx": 10**9}, "ttl": 0}
    assert permitted(json.dumps(wanted | more).encode(), ["lent"], "den") == wanted


def test_a_servers_address_as_people_write_it():
    for text in ("Ollama", "11434", ":11434", "127.0.0.1:11434/v1/", ' "HTTP://127.0.0.1:11434" '):
        assert parse_server(text) == "http://127.0.0.1:11434"
    assert parse_server("https://[::1]:8443/llm/v1") == "https://[::1]:8443/llm" and parse_server("none") is None
    for text in ("ftp://x", "a b", "x:99999", "99999"):
        with pytest.raises(BadInput):
            parse_server(text)
