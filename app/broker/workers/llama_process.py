"""Starts one of llama.cpp's programs in the sandbox. A server there is handed its socket, and so has no port."""

import contextlib
import os
import re
import secrets
import socket
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import aiohttp
import msgspec

from ...errors import LayerMissing, SetupError
from ...protocol.terms import CALLS
from ...protocol.worker_ipc import NO_LAYER, Launch, Program
from .child import Child
from .llama import Llama, listed_devices
from .process import WorkerConfig

_CAUSE = re.compile(r"error loading|failed to alloc|out of memory|bad_alloc|GGML_ASSERT|what\(\)|error while", re.I)
_CHATTER = re.compile(r"[\d.]+ [IWD] ")  # a line of its log that is no error


class LlamaProcess(Child):
    def __init__(self, config: WorkerConfig, program: Program, stdin: int = subprocess.PIPE, key: str = "") -> None:
        launch = Launch(config.confinement, config.kind, program)
        launcher = [config.python[0], "-P", "-m", "neargpu.worker.llama", msgspec.json.encode(launch).decode()]
        variables = config.variables | ({"LLAMA_API_KEY": key} if key else {})
        folder = Path(program.reads[0]).parent if program.reads else Path(Path(program.command[0]).anchor)
        super().__init__(program.command if sys.platform == "win32" else launcher, variables, stdin, folder)

    def _explanation(self, lines: list[str]) -> str:
        return next(filter(_CAUSE.search, lines), "" if _CHATTER.match(lines[-1]) else lines[-1])


class LlamaServer(LlamaProcess):
    """Without the filter on system calls it listens on loopback, behind a random key."""

    def __init__(self, config: WorkerConfig, command: Callable[[int], list[str]], model: list[Path]) -> None:
        key, files, self._socket_file = secrets.token_hex(32), [*map(str, model)], None
        connector: aiohttp.BaseConnector
        if sys.platform == "linux" and CALLS not in config.confinement.gaps:
            port = 1
            with tempfile.TemporaryDirectory() as folder, socket.socket(socket.AF_UNIX) as listener:
                listener.bind(f"{folder}/socket")
                listener.listen()
                super().__init__(config, Program(command(port), files), listener.fileno(), key)
                self._socket_file = os.open(f"{folder}/socket", os.O_PATH)  # the only way to it, once its name is gone
            connector = aiohttp.UnixConnector(f"/proc/self/fd/{self._socket_file}", force_close=True)
        else:
            with socket.create_server(("127.0.0.1", 0)) as free:
                port = free.getsockname()[1]
            super().__init__(config, Program(command(port), files, port), key=key)
            connector = aiohttp.TCPConnector(force_close=True)
        self.session = plain_session(f"http://127.0.0.1:{port}", connector, {"Authorization": f"Bearer {key}"})

    async def answers(self) -> bool:
        with contextlib.suppress(aiohttp.ClientError):
            async with self.session.get("/health", allow_redirects=False) as response:
                return response.status == 200
        return False

    async def gone(self) -> None:
        await super().gone()
        await self.session.close()
        if self._socket_file is not None:
            os.close(self._socket_file)
            self._socket_file = None


def plain_session(base: str, connector: aiohttp.BaseConnector, headers: dict[str, str]) -> aiohttp.ClientSession:
    """Make a client that waits for as long as an answer takes, and keeps and unpacks nothing."""
    return aiohttp.ClientSession(
        base,
        connector=connector,
        headers={"Content-Type": "application/json", "Accept-Encoding": "identity", **headers},
        timeout=aiohttp.ClientTimeout(),
        cookie_jar=aiohttp.DummyCookieJar(),
        auto_decompress=False,
    )


async def try_llama(llama: Llama, config: WorkerConfig, device: str | None) -> None:
    """Raise unless it starts in the sandbox, and finds its GPU there."""
    process = LlamaProcess(config, Program([llama.server, "--list-devices"], []))
    try:
        lines = await process.last_lines()
        if (code := await process.exit_code()) == NO_LAYER:
            raise LayerMissing(lines[-1])
        if code:
            raise SetupError(f"llama-server {await process.cause_of_death()}")
        found = listed_devices("".join(f"  {line}\n" for line in lines))
        if device and not (device in found and (device == "CUDA0" or found[device] == llama.devices[device])):
            raise SetupError("llama-server does not find the GPU")
    finally:
        process.kill()
        await process.gone()
