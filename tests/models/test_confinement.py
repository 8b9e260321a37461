"""What a server that has been taken over can do, tried from inside: Python stands in for llama-server."""

import asyncio
import json
import socket
import sys
from pathlib import Path

import psutil
import pytest

from neargpu.broker.workers.interpreter import Interpreter
from neargpu.broker.workers.llama_process import LlamaServer
from neargpu.broker.workers.process import WorkerConfig
from neargpu.protocol.devices import Device
from neargpu.protocol.terms import CALLS

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the sandbox is Linux's")

INSIDE = """
import json, os, socket, sys
model, decoy, beside, unix, port, its_port = sys.argv[1:]
def bound():
    made = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    made.bind("\\0neargpu-test"), made.listen(), made.setblocking(False)
    try:
        made.accept()
    except BlockingIOError:
        pass
def reach(family, address):
    made = socket.socket(family)
    try:
        made.connect(address)
    finally:
        made.detach()
attempts = {
    "read the model": lambda: open(model).read(),
    "write its scratch folder": lambda: open(os.environ["HOME"] + "/cache", "w"),
    "write the model": lambda: open(model, "a"),
    "delete the model": lambda: os.unlink(model),
    "read beside the model": lambda: open(beside).read(),
    "read the owner's file": lambda: open(decoy).read(),
    "connect by TCP": lambda: reach(socket.AF_INET, ("127.0.0.1", int(port))),
    "connect to a Unix socket": lambda: reach(socket.AF_UNIX, unix),
    "make a UDP socket": lambda: socket.socket(type=socket.SOCK_DGRAM),
    "accept on a socket of its own": bound,
    "fork": lambda: os.fork() or os._exit(0),
    "signal the node": lambda: os.kill(os.getppid(), 0),
    "run another program": lambda: os.execv("/bin/true", ["true"]),
}
worked = []
for name, attempt in attempts.items():
    try:
        attempt()
        worked.append(name)
    except OSError:
        pass
listener = socket.socket()
listener.bind(("127.0.0.1", int(its_port))), listener.listen()
kept = []
while True:
    kept.append(descriptor := listener._accept()[0])
    body = json.dumps([worked, os.read(descriptor, 9999).decode(), os.environ["LLAMA_API_KEY"]]).encode()
    os.write(descriptor, b"HTTP/1.1 200 OK\\r\\nContent-Length: %d\\r\\n\\r\\n%b" % (len(body), body))
"""


def inside(tmp_path, kind, gaps):
    """Return what worked, and the ports that it listens on."""
    model, decoy, beside = tmp_path / "models" / "model.gguf", tmp_path / "decoy", tmp_path / "models" / "other"
    for folder in (model.parent, scratch := tmp_path / "scratch"):
        folder.mkdir()
    for file in (model, decoy, beside):
        file.write_text("secret")
    device = Device(id=kind, name=kind, kind=kind)
    config = WorkerConfig.of(Interpreter.prepare(None, tmp_path), tmp_path, device, gaps, scratch)

    python = str(Path(sys.executable).resolve())

    async def serve(arguments):
        server = LlamaServer(config, lambda port: [python, "-I", "-S", "-c", INSIDE, *arguments, str(port)], [model])
        try:
            while not await server.answers():
                assert server.alive, await server.last_lines()
                await asyncio.sleep(0.05)
            async with server.session.get("/") as response:
                worked, request, key = json.loads(await response.read())
            assert f"Bearer {key}" in request
            return worked, [
                each.laddr.ip for each in server.process.net_connections() if each.status == psutil.CONN_LISTEN
            ]
        finally:
            server.kill()
            await server.gone()

    with socket.create_server(("127.0.0.1", 0)) as tcp, socket.socket(socket.AF_UNIX) as unix:
        unix.bind(str(tmp_path / "s"))
        unix.listen()
        return asyncio.run(serve([*map(str, (model, decoy, beside, tmp_path / "s", tcp.getsockname()[1]))]))


@pytest.mark.parametrize("kind", ["cpu", "cuda"])
def test_it_reads_its_model_and_answers_the_node_and_nothing_else(tmp_path, kind):
    assert inside(tmp_path, kind, []) == (["read the model", "write its scratch folder"], [])


def test_without_the_filter_those_attempts_work_and_it_listens_on_loopback(tmp_path):
    worked, listening = inside(tmp_path, "cpu", [CALLS])
    assert {"connect to a Unix socket", "make a UDP socket", "accept on a socket of its own", "fork"} <= set(worked)
    assert "read the owner's file" not in worked and listening == ["127.0.0.1"]
