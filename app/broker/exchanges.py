"""What both ends of a pairing do alike: keep the exchange on show, and end it with one outcome on both screens."""

import asyncio
import contextlib
import secrets
from collections.abc import AsyncGenerator
from typing import Any, Literal

from ..api.records import Exchange
from ..discovery.contact import LINK_FAULTS, Conversation
from ..errors import BadInput, Error, Failure, PairingFailed
from ..protocol.limits import PAIRING_PEOPLE_S, PAIRING_STEP_S
from ..protocol.pairing import Abort, Message, decode_message

_KEPT = 20


class LiveExchange:
    def __init__(self, peer: str, address: str) -> None:
        self.record = Exchange(secrets.token_hex(4), peer, address)
        self._answer: asyncio.Future[str | None] = asyncio.get_running_loop().create_future()
        self._moved = asyncio.Event()

    def move(self, state: Literal["asking", "waiting", "paired", "failed"], error: Error | None = None) -> None:
        self.record.state, self.record.failure = state, Failure.of(error) if error else None
        self._moved.set()
        self._moved = asyncio.Event()

    async def settled(self, *passing: str) -> Exchange:
        """Return the record once it has left the passing states, or after a moment."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(PAIRING_STEP_S if "starting" in passing else 0.5):
                while self.record.state in passing:
                    await self._moved.wait()
        return self.record

    def answer(self, answer: str | None) -> None:
        """Give this person's answer. None calls the pairing off, which is possible until it ends."""
        if self.record.state == "asking" or (answer is None and not self.record.over):
            if not self._answer.done():
                self._answer.set_result(answer)
            if answer is not None:
                self.move("waiting")

    async def events(self, conversation: Conversation) -> AsyncGenerator[Message | str | None, None]:
        """Yield the other side's messages and this person's answers as they come."""
        incoming = asyncio.ensure_future(conversation.receive(None))
        try:
            while True:
                patience = PAIRING_STEP_S if self.record.state == "starting" else PAIRING_PEOPLE_S
                either: list[asyncio.Future[Any]] = [incoming, self._answer]
                await asyncio.wait(either, timeout=patience, return_when=asyncio.FIRST_COMPLETED)
                if self._answer.done():
                    answer, self._answer = self._answer.result(), asyncio.get_running_loop().create_future()
                    yield answer
                elif incoming.done():
                    payload, incoming = incoming.result(), asyncio.ensure_future(conversation.receive(None))
                    yield decode_message(payload)
                else:
                    raise PairingFailed("Pairing timed out, and nothing was stored. Start it again.")
        finally:
            incoming.cancel()
            await asyncio.gather(incoming, return_exceptions=True)

    async def fail(self, conversation: Conversation, error: BaseException) -> None:
        if not isinstance(error, Error):
            error = PairingFailed(f"{self.record.peer} hung up, and nothing was stored. Start pairing again.")
        self.move("failed", error)
        with contextlib.suppress(*LINK_FAULTS):
            await conversation.send(Abort(Failure.of(error)))


class Exchanges:
    """The latest exchanges, so that every attempt can be shown."""

    def __init__(self) -> None:
        self._by_id: dict[str, LiveExchange] = {}

    def add(self, exchange: LiveExchange) -> None:
        self._by_id[exchange.record.id] = exchange
        over = [key for key, each in self._by_id.items() if each.record.over]
        for key in over[:-_KEPT]:
            del self._by_id[key]

    def get(self, exchange_id: str) -> LiveExchange:
        if exchange_id not in self._by_id:
            raise BadInput("That pairing is over. Start it again.")
        return self._by_id[exchange_id]

    def records(self) -> list[Exchange]:
        return [exchange.record for exchange in self._by_id.values()]
