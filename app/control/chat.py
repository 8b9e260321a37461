"""A conversation with a model, through this user's node. It needs no endpoint."""

import contextlib
import http.client
import socket
from collections.abc import Iterator
from typing import Any, NamedTuple

import msgspec

from ..api.actions import CHAT_PATH
from ..errors import NoNode, OperationFailed
from ..text import plain_lines, plain_text
from .client import Control


class Said(NamedTuple):
    text: str
    thinking: bool


class Chat:
    def __init__(self, control: Control) -> None:
        self.messages: list[dict[str, str]] = []
        self._control = control
        self._socket: socket.socket | None = None
        self._stopped = False

    def stop(self) -> None:
        """End the answer under way. Any thread may call this."""
        self._stopped = True
        if self._socket is not None:
            with contextlib.suppress(OSError):
                self._socket.shutdown(socket.SHUT_RDWR)

    def ask(self, model: str, prompt: str) -> Iterator[Said]:
        """Yield an answer as it comes, safe to show. The turn is kept if any of it has come."""
        question, answer, self._stopped = {"role": "user", "content": prompt}, "", False
        try:
            for delta in self._deltas({"model": model, "messages": [*self.messages, question], "stream": True}):
                for key in ("reasoning_content", "reasoning", "content"):
                    if isinstance(text := delta.get(key), str) and text:
                        answer += text if key == "content" else ""
                        yield Said(plain_lines(text), key != "content")
        finally:
            self.messages += [question, {"role": "assistant", "content": answer}] if answer else []

    def _deltas(self, request: dict[str, Any]) -> Iterator[dict[str, Any]]:
        node, ended = self._control.last_node(), False
        request["stream_options"] = {"include_usage": True}
        try:
            with contextlib.closing(http.client.HTTPConnection("127.0.0.1", node.port)) as connection:
                connection.connect()
                self._socket = connection.sock
                connection.request(
                    "POST", CHAT_PATH, msgspec.json.encode(request), {"Authorization": f"Bearer {node.token}"}
                )
                for line in () if self._stopped else connection.getresponse():
                    if (data := line.removeprefix(b"data:").strip()).startswith(b"{"):
                        event = msgspec.json.decode(data)
                        if said := event.get("error") or ("kind" in event and event):
                            raise OperationFailed(plain_text(str(said["message"]), 2000))
                        for choice in event.get("choices") or ():
                            ended = ended or bool(choice.get("finish_reason"))
                            yield {**choice["delta"]}
        except (OSError, http.client.HTTPException):
            if not self._stopped:
                raise NoNode("NearGPU on this machine has stopped. Start it, and ask again.") from None
        except (msgspec.MsgspecError, LookupError, TypeError, AttributeError):
            ended = False
        if not (ended or self._stopped):
            raise OperationFailed("The model's answer broke off. Ask again.")
