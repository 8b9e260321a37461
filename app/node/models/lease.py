"""One model's lease: its upload, and the streams that carry requests and answers.

A thread keeps the connection, as in a program, so that resuming is the same code. All else is on the event loop.
"""

import asyncio
import contextlib
import copy
import itertools
import socket
import threading
import time
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterator
from pathlib import Path

from ...api.models import LoadedModel
from ...errors import BadInput, Error, Failure, LenderLost, ProtocolError
from ...link.channel import Channel, Loss
from ...link.opening import Link
from ...protocol.codec import encode
from ...protocol.devices import LLAMA, SERVER
from ...protocol.frames import CALLS
from ...protocol.lease import Open
from ...protocol.limits import CHUNK_BYTES, MAX_STREAMS, STREAM_WINDOW_BYTES
from ...protocol.models import (
    Ask,
    Cancel,
    Data,
    Done,
    Downward,
    Head,
    Load,
    More,
    Piece,
    Ready,
    Route,
    Upward,
    Wanted,
    decode_downward,
)
from ...protocol.version import FEATURES, MODELS, VERSIONS
from ...store.targets import Target

_LOSS = Loss(
    "its model is out of reach", "Ask again: that goes to another attached GPU, or to this one when it is back."
)


def _copy(error: Error) -> Error:
    return Failure.of(error).error()


class Answer:
    """A server's response to one request, as it arrives."""

    def __init__(self, number: int, send: Callable[[Upward], None]) -> None:
        self.status = 0
        self.ended, self.asked_at = False, time.perf_counter()
        self._number, self._send = number, send
        self._failure: Error | None = None
        self._data = bytearray()
        self._passed_on = 0  # and not yet told to the lender
        self._news = asyncio.Event()

    def take(self, message: Head | Data | Done) -> None:
        if isinstance(message, Head):
            self.status = message.status
        elif isinstance(message, Data):
            self._data += message.data
            if len(self._data) > STREAM_WINDOW_BYTES:
                raise ProtocolError("An answer passed its window.")
        else:
            self.end(message.failure.error() if message.failure else None)
        self._news.set()

    def end(self, failure: Error | None) -> None:
        if not self.ended:
            self.ended, self._failure = True, failure
            self._news.set()

    async def _until(self, condition: Callable[[], object]) -> bool:
        while not (condition() or self.ended):
            self._news.clear()
            await self._news.wait()
        if not condition() and self._failure is not None:
            raise _copy(self._failure)
        return bool(condition())

    async def begun(self) -> None:
        await self._until(lambda: self.status)

    async def chunks(self) -> AsyncIterator[bytes]:
        while await self._until(lambda: self._data):
            data, self._data = bytes(self._data), bytearray()
            yield data
            self._passed_on += len(data)
            if self._passed_on >= STREAM_WINDOW_BYTES // 4:
                self._send(More(self._number, self._passed_on))
                self._passed_on = 0


class ModelLease:
    """Without a `load`, it is a lease on the owner's own server."""

    def __init__(
        self, home: Path, target: Target, shown: LoadedModel, load: Load | None, paths: list[Path], on_a_gpu: bool
    ) -> None:
        self.target, self.load, self.on_a_gpu = target, load, on_a_gpu
        self.lost: Error | None = None
        self.is_ready, self.lost_at = False, 0.0
        self.figures = shown
        self._paths = paths
        self._loop = asyncio.get_running_loop()
        self._settled = asyncio.Event()
        self._answers: dict[int, Answer] = {}
        self._numbers = itertools.count(1)
        self._places = asyncio.Semaphore(MAX_STREAMS)
        self._outgoing = deque([encode(load)] if load else [])
        self._pieces: Iterator[bytes] = iter(())
        self._channel: Channel | None = None
        self._waker, self._woken = socket.socketpair()
        for each in (self._waker, self._woken):
            each.setblocking(False)
        self._thread = threading.Thread(target=self._keep, args=(home,), name="neargpu-model", daemon=True)
        self._thread.start()

    @property
    def held_up(self) -> bool:
        return self._channel is not None and self._channel.state != "borrowing"

    def shown(self) -> LoadedModel:
        shown = copy.copy(self.figures)
        if self._channel is not None and (state := self._channel.state) in ("reconnecting", "paused"):
            shown.state = "paused" if state == "paused" else "reconnecting"
        return shown

    async def loaded(self) -> None:
        await self._settled.wait()
        if self.lost is not None:
            raise _copy(self.lost)

    @contextlib.asynccontextmanager
    async def post(self, route: Route, body: bytes) -> AsyncIterator[Answer]:
        """Leaving before the answer's end stops the generation."""
        async with self._places:
            await self.loaded()
            number = next(self._numbers)
            answer = self._answers[number] = Answer(number, self._send)
            pieces = (Data(number, body[at : at + CHUNK_BYTES]) for at in range(0, len(body), CHUNK_BYTES))
            self._send(Ask(number, route, len(body)), *pieces)
            try:
                await answer.begun()
                yield answer
            finally:
                del self._answers[number]
                if not answer.ended:
                    self._send(Cancel(number))

    def close(self, why: Error) -> None:
        if self.lost is None:
            self.lost, self.lost_at = why, time.monotonic()
            self._settled.set()
            for answer in self._answers.values():
                answer.end(why)
            self._send()
            self._waker.close()

    async def closed(self, timeout: float) -> None:
        await asyncio.to_thread(self._thread.join, timeout)

    def _send(self, *messages: Upward) -> None:
        self._outgoing.extend([*map(encode, messages)])
        with contextlib.suppress(OSError):
            self._waker.send(b"!")

    def _take(self, message: Downward) -> None:
        if isinstance(message, Ready):
            figures, self.is_ready = self.figures, True
            figures.state, figures.share, figures.context, figures.memory = (
                "ready",
                None,
                message.context,
                message.memory,
            )
            self._settled.set()
        elif not isinstance(message, Wanted) and (answer := self._answers.get(message.stream)):
            try:
                answer.take(message)
            except ProtocolError as error:
                self.close(LenderLost(f"The lease on {self.figures.peer} broke", str(error)))

    # On the connection's thread

    def _keep(self, home: Path) -> None:
        lender, device = self.target
        why: Error = LenderLost(f"The lease on {lender.name} met an error of this machine's own. Try again.")
        try:
            link = Link(
                home, lender, request := Open(VERSIONS, [*FEATURES], device, engines=[LLAMA if self.load else SERVER])
            )
            channel = self._channel = Channel(link.first_connection, link.resume, lender.name, request.grace_s, _LOSS)
            try:
                link.require(MODELS)
                self.figures.state = "loading"
                while self.lost is None:
                    with contextlib.suppress(OSError):
                        self._woken.recv(4096)
                    while channel.outbox.room > 0 and (payload := self._next()):
                        channel.add(CALLS, payload)
                    channel.exchange(self._deliver, self._woken)
            finally:
                channel.close(say_goodbye=True)
        except Error as error:
            why = error
        finally:
            self._woken.close()
            self._on_the_loop(self.close, why)

    def _on_the_loop(self, work: Callable[..., None], argument: object) -> None:
        with contextlib.suppress(RuntimeError):  # the node has stopped
            self._loop.call_soon_threadsafe(work, argument)

    def _next(self) -> bytes | None:
        return self._outgoing.popleft() if self._outgoing else next(self._pieces, None)

    def _deliver(self, payload: memoryview) -> None:
        if self.lost is not None:
            raise _copy(self.lost)
        if not isinstance(message := decode_downward(payload), Wanted):
            self._on_the_loop(self._take, message)
        elif self.load is None or self.figures.share is not None or len(message.offsets) != len(self._paths):
            raise ProtocolError(f"{self.figures.peer} asked for a model out of turn.")
        else:
            self.figures.state, self.figures.share = "uploading", 0.0
            self._pieces = self._upload(self.load, message.offsets)

    def _upload(self, load: Load, offsets: list[int]) -> Iterator[bytes]:
        figures, left = self.figures, sum(max(0, file.size - at) for file, at in zip(load.files, offsets, strict=True))
        for path, file, at in zip(self._paths, load.files, offsets, strict=True):
            try:
                with path.open("rb") as source:
                    source.seek(at := min(at, file.size))
                    while at < file.size:
                        if not (data := source.read(min(2 * CHUNK_BYTES, file.size - at))):
                            raise OSError(0, "it has become shorter")
                        at, left = at + len(data), left - len(data)
                        figures.bytes_sent, figures.share = figures.bytes_sent + len(data), 1 - left / load.size
                        yield encode(Piece(data))
            except OSError as error:
                raise BadInput(f"Cannot read {path}: {error.strerror}", "Add the model again.") from None
        figures.state = "loading"
