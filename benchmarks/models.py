"""A language model through the endpoint, beside the same llama-server used directly on the lender's own machine."""

from testbed.namespaces import leave_the_network

if __name__ == "__main__":
    leave_the_network()  # before NumPy starts its threads

import contextlib
import http.client
import json
import os
import shutil
import statistics
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

import psutil

from neargpu.api import actions
from testbed import environments
from testbed.llama import ONE_THREAD, SERVER, add_model, direct_server, endpoint_of
from testbed.machine import Machine, until

from .link import MB
from .stage import staged
from .table import judged, print_table

_ROUNDS, _TOKENS, _SHORT_ROUNDS = 15, 64, 101
_UPLOAD_BYTES = 1500 * MB


class Timed(NamedTuple):
    text: str
    first_s: float
    tokens_per_s: float


def _ask(machine: Machine, url: str, key: str, model: str, tokens: int) -> Timed:
    asked = {"model": model, "messages": [{"role": "user", "content": "Tell me a story."}], "max_tokens": tokens}
    body = json.dumps(asked | {"stream": True, "temperature": 0, "ignore_eos": True})
    with machine.inside(), contextlib.closing(http.client.HTTPConnection(urlsplit(url).netloc)) as connection:
        connection.connect()
        began, times, text = time.perf_counter(), [], ""
        connection.request("POST", "/v1/chat/completions", body.encode(), {"Authorization": f"Bearer {key}"})
        for line in connection.getresponse():
            if line.startswith(b"data: {") and (words := json.loads(line[6:])["choices"][0]["delta"].get("content")):
                times.append(time.perf_counter())
                text += words
    return Timed(text, times[0] - began, (len(times) - 1) / max(times[-1] - times[0], 1e-9))


def _talking(folder: Path, link: str, title: str) -> list[str]:
    with staged(link, folder / link, "cpu") as stage:
        lender, laptop, model = stage.lender, stage.laptop, environments.GGUF / "smol.gguf"
        lender.ask(actions.ChangePreferences(llama_server=str(SERVER)))
        add_model(laptop, model, context=2048)
        endpoint = endpoint_of(laptop)
        with direct_server(lender, model, "-c", "2048") as direct:

            def both(tokens: int) -> tuple[Timed, Timed]:
                plain = _ask(lender, direct, "", "smol", tokens)
                ours = _ask(laptop, endpoint.url or "", endpoint.api_key or "", "smol", tokens)
                if ours.text != plain.text:
                    raise SystemExit(f"NearGPU gave {ours.text!r}, and the server {plain.text!r}.")
                return plain, ours

            long, short = [both(_TOKENS) for _ in range(1 + _ROUNDS)][1:], [both(1) for _ in range(_SHORT_ROUNDS)]
        round_trip_ms = laptop.ask(actions.GetPeers())[0].rtt_ms or 0
    speeds = [statistics.median(each.tokens_per_s for each in way) for way in zip(*long, strict=True)]
    ratio = statistics.median(ours.tokens_per_s / plain.tokens_per_s for plain, ours in long)
    later_ms = 1000 * statistics.median(ours.first_s - plain.first_s for plain, ours in short)
    figures = *(f"{each:.1f}" for each in speeds), judged(ratio, least=0.97, digits=3)
    return [title, *figures, f"{round_trip_ms:.1f}", judged(later_ms, most=round(round_trip_ms + 10, 1), digits=1)]


def _uploading(folder: Path) -> Iterator[list[str]]:
    """The toy is made large by bytes after its last tensor, which llama.cpp does not read."""
    path = Path(shutil.copy(environments.GGUF / "toy.gguf", folder / "large.gguf"))
    with path.open("ab") as file:
        for _ in range(_UPLOAD_BYTES // MB):
            file.write(os.urandom(MB))
    with staged("gigabit", folder / "gigabit", "cpu") as stage:
        lender, laptop = stage.lender, stage.laptop
        lender.ask(actions.ChangePreferences(llama_server=str(SERVER)))
        size, endpoint = add_model(laptop, path).size, endpoint_of(laptop)
        nodes = [psutil.Process(each.ask(actions.GetStatus()).pid) for each in (laptop, lender)]

        def load() -> None:
            with (
                laptop.inside(),
                contextlib.closing(http.client.HTTPConnection(urlsplit(endpoint.url or "").netloc)) as app,
            ):
                app.request("POST", f"/{endpoint.api_key}/api/generate", b'{"model": "large"}')
                app.getresponse().read()

        for start in ("First", "Second"):
            before = peak = [node.memory_info().rss for node in nodes]
            (loading := threading.Thread(target=load)).start()
            began = ended = 0.0
            while loading.is_alive():
                peak = [max(most, node.memory_info().rss) for most, node in zip(peak, nodes, strict=True)]
                began = began or (time.perf_counter() if any(lender.home.glob("models/*/*/*.part")) else 0.0)
                ended = ended or (time.perf_counter() if any(lender.home.glob("models/*/*/*.gguf")) else 0.0)
                time.sleep(0.02)
            (loaded,) = laptop.ask(actions.UnloadModel())
            assert loaded.state == "ready"
            yield [
                f"{start} start: the model's bytes that were sent",
                f"{loaded.bytes_sent / MB:,.0f} of {size / MB:,.0f} MB",
            ]
            if began:
                yield [
                    "Upload, until it is checked and on the disk",
                    f"{judged(8 * size / (ended - began) / 1e9, least=0.9, digits=3)} of the link",
                ]
                extra = [
                    judged((most - first) / MB, most=64, digits=0) for most, first in zip(peak, before, strict=True)
                ]
                yield ["Extra memory in the borrower's node and the lender's, MB", ", ".join(extra)]
            until(lambda: not lender.ask(actions.GetStatus()).leases)


def main() -> None:
    os.environ |= ONE_THREAD
    with tempfile.TemporaryDirectory() as folder:
        header = ["link", "direct, tokens/s", "NearGPU, tokens/s", "ratio", "round trip, ms", "first token, ms later"]
        links = {"loopback": "loopback", "wifi": "200 Mbit/s, 5 ms"}
        print_table(header, (_talking(Path(folder), link, title) for link, title in links.items()))
        print_table(["at 1 Gbit/s", "measured"], _uploading(Path(folder)))


if __name__ == "__main__":
    main()
