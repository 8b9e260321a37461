"""`neargpu models add`: from a file, and from a stand-in for Hugging Face. test_own_server.py has Ollama's."""

import hashlib
import json
import os
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from neargpu.errors import BadInput
from neargpu.models import reading, sources
from neargpu.protocol.models import parse_context
from testbed.llama import add_model


def described(source):
    return reading.describe(sources.find(str(source), lambda _: None), "it", lambda _: None)


def test_a_path_as_people_paste_it(gguf, tmp_path, monkeypatch):
    (folder := tmp_path / "Zoë's models").mkdir()
    path = shutil.copy(gguf / "toy.gguf", folder / "Toy 1.GGUF")
    monkeypatch.setenv("HOME", str(tmp_path))
    for source in (path, folder, f' "{path}" ', path.as_uri(), "~/Zoë's models/Toy 1.GGUF"):
        assert sources.find(str(source), lambda _: None)[::2] == ("Toy 1", [path])


def test_what_is_no_whole_model_says_so(gguf, tmp_path):
    whole, path = (gguf / "toy.gguf").read_bytes(), tmp_path / "model.gguf"
    cases = {
        b"": "not a GGUF file",
        b"PK\3\4": "not a GGUF file",
        b"version https://git-lfs": "Git LFS pointer",
        whole[:30]: "cut short",
        whole[:-100]: "cut short",
        whole.replace(b"You can call", b"You can \xff\xff\xff\xff"): "header of .* is damaged",
        whole[: whole.index(b"token_type") + 18] + bytes([255] * 6 + [0] * 2): "cut short",
        (gguf / "parts-00001-of-00003.gguf").read_bytes(): "one of 3 parts",
    }
    for content, words in cases.items():
        path.write_bytes(content)
        with pytest.raises(BadInput, match=words):
            described(path)
    with pytest.raises(BadInput, match=r"parts-00002-of-00003\.gguf is missing"):
        described(shutil.copy(gguf / "parts-00001-of-00003.gguf", tmp_path))
    with pytest.raises(BadInput, match="is no file here"):
        described(tmp_path / "absent.gguf")
    with pytest.raises(BadInput, match="several models"):
        described(gguf)


def test_a_context_as_people_write_it():
    assert {*map(parse_context, ("32k", "32 K", "32,768", "32 768 tokens"))} == {32768} and parse_context("") is None
    for text in ("0", "lots", "1.5", "9999k"):
        with pytest.raises(BadInput):
            parse_context(text)


def test_the_list_survives_a_restart_and_notices_a_changed_file(machine, gguf, tmp_path):
    user, path = machine("laptop"), shutil.copy(gguf / "toy.gguf", tmp_path / "toy.gguf")
    add_model(user, path, "Zoë's toy")
    with pytest.raises(BadInput, match="Give another --name"):
        add_model(user, gguf / "parts-00001-of-00003.gguf", "zoë's TOY")
    user.stop()
    assert "No GPU is attached yet" in user.start().cli("models")
    os.utime(path, (0, 0))
    assert "has changed since it was added" in user.attempt("chat", "Hello there").stderr
    assert "There is no model 'x'" in user.attempt("models", "remove", "x").stderr
    assert (
        "Removed Zoë's toy" in user.cli("models", "remove", "zoë's toy") and path.exists() and not user.json("models")
    )


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        files, commit = self.server.files, "a" * 40
        if self.path.startswith("/api/models/maker/toy-GGUF"):
            siblings = [{"rfilename": name, "size": len(content)} for name, content in files.items()]
            status, body = 200, json.dumps({"id": "maker/toy-GGUF", "sha": commit, "siblings": siblings}).encode()
        else:
            body = files.get(self.path.removeprefix(f"/maker/toy-GGUF/resolve/{commit}/"))
            status, body = (404, b"") if body is None else (200, body)
        self.send_response(status)
        headers = {"Content-Length": len(body), "ETag": hashlib.sha256(body).hexdigest(), "X-Repo-Commit": commit}
        for name, value in (headers | ({"X-Error-Code": "RepoNotFound"} if status == 404 else {})).items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


def test_a_repository_on_hugging_face(machine, gguf, tmp_path):
    user, toy = machine("laptop"), (gguf / "toy.gguf").read_bytes()
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as hub:
        threading.Thread(target=hub.serve_forever, args=(0.05,), daemon=True).start()
        hub.files = {"README.md": b"", "toy-F16.gguf": b"no", "toy-Q4_K_M.gguf": toy, "mmproj-Q4_K_M.gguf": b"no"}
        hub.files |= {f"Q8/{path.name}".replace("parts", "toy-Q8_0"): path.read_bytes() for path in gguf.glob("parts*")}
        user.variables |= {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HOME": str(tmp_path / "hub")}
        user.variables |= {"HF_HUB_OFFLINE": "0", "HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_XET": "1"}
        steps = [*map(json.loads, user.cli("models", "add", "maker/toy-GGUF", "--progress").splitlines())]
        assert steps[-1]["name"] == "toy-Q4_K_M" and {"step": "Downloading 3.3 MB", "share": 1, "name": None} in steps
        assert "Added big (3.3 MB)" in user.cli("models", "add", "hf.co/maker/toy-GGUF:q8_0", "--name", "big")
        address = "https://huggingface.co/maker/toy-GGUF/blob/main/toy-F16.gguf?download=true"
        assert "toy-F16.gguf is not a GGUF file" in user.attempt("models", "add", address).stderr
        assert "has no Q2_K. Name one of these: toy-F16" in user.attempt("models", "add", "maker/toy-GGUF:Q2_K").stderr
        assert "no repository on Hugging Face" in user.attempt("models", "add", "maker/none").stderr
        hub.shutdown()
    assert "Check the connection" in user.attempt("models", "add", "maker/toy-GGUF").stderr
