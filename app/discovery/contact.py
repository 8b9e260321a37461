"""Opens a node's message connection to a lender, for probing or pairing, and reads the certificate off it."""

import asyncio
import contextlib
import ssl
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass
from typing import TypeVar

import aiohttp
import msgspec
from aiohttp import web

from ..errors import Error, ProtocolError, Unreachable
from ..protocol.addresses import Address, fingerprint_of
from ..protocol.codec import Decoder, encode
from ..protocol.groups import GroupQuestion, Outcome, decode_outcome
from ..protocol.limits import CONNECT_S, MAX_MESSAGE, PAIRING_STEP_S
from ..protocol.probes import decode_greeting

T = TypeVar("T")

PROBE_PATH = "/probe"
PAIR_PATH = "/pair"

LINK_FAULTS = (OSError, aiohttp.ClientError, UnicodeError)  # OSError covers time-outs

# Trust rests on the fingerprint, which the caller checks before it sends anything secret.
_TLS = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
_TLS.minimum_version = ssl.TLSVersion.TLSv1_3
_TLS.check_hostname = False
_TLS.verify_mode = ssl.CERT_NONE


@dataclass
class Conversation:
    """Either end of a WebSocket that carries one MessagePack message at a time."""

    socket: "aiohttp.ClientWebSocketResponse[bool] | web.WebSocketResponse"

    async def send(self, message: msgspec.Struct) -> None:
        await self.socket.send_bytes(encode(message))

    async def receive(self, timeout: float | None) -> bytes:
        async with asyncio.timeout(timeout):
            message = await self.socket.receive()
        if message.type is aiohttp.WSMsgType.TEXT:
            raise ProtocolError("A text message is not part of the protocol.")
        if message.type is not aiohttp.WSMsgType.BINARY:
            raise ConnectionResetError("the other side hung up")
        return bytes(message.data)

    @property
    def fingerprint(self) -> str:
        tls = self.socket.get_extra_info("ssl_object")
        if tls is None:
            raise ConnectionResetError("the other side hung up")
        return fingerprint_of(tls.getpeercert(binary_form=True))


async def _refuse_redirect(*_: object) -> None:
    raise ProtocolError("A lender never redirects.")


@contextlib.asynccontextmanager
async def contact(address: Address, path: str) -> AsyncIterator[Conversation]:
    trace = aiohttp.TraceConfig()
    trace.on_request_redirect.append(_refuse_redirect)
    host = f"[{address.host}]" if ":" in address.host else address.host
    async with aiohttp.ClientSession(trace_configs=[trace], cookie_jar=aiohttp.DummyCookieJar()) as session:
        async with asyncio.timeout(CONNECT_S):
            socket = await session.ws_connect(
                f"https://{host}:{address.port}{path}",
                ssl=_TLS,
                max_msg_size=MAX_MESSAGE,
                timeout=aiohttp.ClientWSTimeout(ws_close=0.2),
            )
        async with socket:
            yield Conversation(socket)


async def ask_once(address: Address, fingerprint: str, question: msgspec.Struct, decode: Decoder[T]) -> T | None:
    """Put one question to a lender, if it is the one that answers at this address."""
    with contextlib.suppress(Error, *LINK_FAULTS):
        async with contact(address, PROBE_PATH) as conversation:
            if conversation.fingerprint == fingerprint:
                await conversation.receive(CONNECT_S)
                await conversation.send(question)
                return decode(await conversation.receive(CONNECT_S))
    return None


async def ask_member(address: Address, fingerprint: str, question: Callable[[bytes], GroupQuestion]) -> Outcome:
    """Put a question that is made for the connection's challenge, and raise a refusal."""
    with contextlib.suppress(*LINK_FAULTS):
        async with contact(address, PROBE_PATH) as conversation:
            if conversation.fingerprint == fingerprint:
                await conversation.send(question(decode_greeting(await conversation.receive(CONNECT_S)).challenge))
                if (outcome := decode_outcome(await conversation.receive(PAIRING_STEP_S))).failure:
                    raise outcome.failure.error()
                return outcome
    raise Unreachable(f"The machine at {address} stopped answering. Try again.")
