"""Several lenders, and who may use the endpoint."""

import contextlib
import http.client
import json
import socket
from urllib.parse import urlsplit

import openai
import pytest

from neargpu.api import actions
from testbed.llama import add_model, endpoint_of, lending_models
from testbed.machine import until
from tests.models.helpers import catch_up, leases, loaded, say


def test_models_and_requests_spread_and_outlive_a_lender(machine, den, user, gguf):
    attic = lending_models(machine("attic", start=False))
    user.attach_to(attic)
    add_model(user, gguf / "toy.gguf", "other")
    wanted = say(user.app)
    assert say(user.app, "other") == wanted
    assert [(each.name, each.peer) for each in loaded(user)] == [("toy", den.name), ("other", attic.name)]

    with say(user.app, tokens=8000, stream=True, logprobs=True, top_logprobs=20) as busy:
        next(busy)
        endpoint = endpoint_of(user)
        with contextlib.closing(http.client.HTTPConnection(urlsplit(endpoint.url).netloc)) as waiting:
            waiting.request("POST", f"/{endpoint.api_key}/api/generate", b'{"model": "toy", "prompt": "Hi"}')
            until(lambda: [each.state for each in loaded(user)] == ["ready"] * 3)
        with say(user.app, tokens=8000, stream=True, logprobs=True, top_logprobs=20) as second:
            next(second)
            until(lambda: [each.requests for each in loaded(user)] == [1, 0, 1])

    den.node.kill()
    assert say(user.app) == wanted
    attic.ask(actions.Unshare())
    with pytest.raises(openai.InternalServerError, match=r"is not (available|sharing)|stopped sharing"):
        say(user.app)
    catch_up(user, den.start())
    assert say(user.app) == wanted
    user.ask(actions.Detach())
    until(lambda: not leases(den))
    with pytest.raises(openai.InternalServerError, match="No GPU is attached"):
        say(user.app)


def ask(url, method="GET", body=None, **headers):
    parts = urlsplit(url)
    connection = http.client.HTTPConnection(parts.netloc)
    connection.request(method, parts.path, body, {name.replace("_", "-"): value for name, value in headers.items()})
    response = connection.getresponse()
    response.body = response.read()
    connection.close()
    return response


def test_only_this_users_apps_get_in(machine):
    user = machine("laptop")
    endpoint = user.json("endpoint")
    models, key = f"{endpoint['url']}/models", {"Authorization": f"Bearer {endpoint['api_key']}"}
    tags, page = f"{endpoint['ollama_host']}/api/tags", "http://localhost:3000"
    for let_in in (
        ask(models, **key),
        ask(models, x_api_key=endpoint["api_key"]),
        ask(tags),
        ask(tags, Origin="app://."),
    ):
        assert let_in.status == 200
    for url in (models, f"{endpoint['anthropic_url']}/api/tags", f"{endpoint['anthropic_url']}/ng-00/api/tags"):
        assert (ask(url).status, ask(url, Authorization="Bearer \xe9").status) == (401, 401)
    for headers in ({"Origin": page}, {"Origin": "null"}, {"Host": "rebound.example"}):
        refused = ask(models, **key, **headers)
        assert refused.status == 403 and not refused.getheader("Access-Control-Allow-Origin")
    assert ask(f"{endpoint['anthropic_url']}/props", **key).status == 404

    user.cli("endpoint", "--origin", "LocalHost:3000/")
    asked = ask(models, "OPTIONS", Origin=page, Access_Control_Request_Headers="authorization")
    assert (asked.status, asked.getheader("Access-Control-Allow-Headers")) == (204, "authorization")
    assert ask(models, Origin=page, **key).getheader("Access-Control-Allow-Origin") == page
    assert ask(models, Origin=page).status == 401
    user.cli("endpoint", "--new-key")
    assert ask(models, **key).status == ask(tags).status == 401
    user.cli("endpoint", "--no-key")
    assert ask(models).status == 200 and ask(models, Origin="http://elsewhere").status == 403


def test_the_endpoint_stays_the_same_across_restarts_and_says_when_its_port_is_taken(machine):
    user = machine("laptop")
    before = user.json("endpoint")
    tags, port = f"{before['ollama_host']}/api/tags", urlsplit(before["url"]).port
    user.stop()
    assert user.start() and ask(tags).status == 200 and user.json("endpoint") == before
    assert (user.home / "endpoint.json").stat().st_mode & 0o077 == 0
    user.stop()
    with socket.create_server(("127.0.0.1", port)):
        assert f"cannot use port {port}" in user.start().ask(actions.GetSnapshot()).endpoint.problem
        assert "--port" in user.attempt("endpoint").stderr
    assert user.json("endpoint") == before
    user.cli("endpoint", "--off")
    with pytest.raises(ConnectionRefusedError):
        ask(tags)
    assert user.json("endpoint") == before


@pytest.fixture(scope="module")
def endpoint(lasting_machine):
    return endpoint_of(lasting_machine("laptop"))


@pytest.mark.parametrize(
    "body", [b"", b"[]", b"{", b"\xff", b'{"model": 5}', b"[" * 100_000, b" " * (2**25 + 1)], ids=len
)
def test_a_malformed_request_gets_an_error_in_its_own_format(endpoint, body):
    found = {}
    for path in ("v1/chat/completions", "v1/messages", "api/chat"):
        answer = ask(f"{endpoint.ollama_host}/{path}", "POST", body)
        assert answer.status == 400
        found[path] = json.loads(answer.body)
    assert found["v1/chat/completions"]["error"]["message"] == found["v1/messages"]["error"]["message"]
    assert found["v1/messages"]["type"] == "error" and found["api/chat"]["error"].startswith("The request")
