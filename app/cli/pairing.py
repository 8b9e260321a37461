"""Both people's parts of a pairing, in a terminal."""

import queue
import sys
import threading
import time
from collections.abc import Callable

from ..api.actions import AnswerRequest, ConfirmPairing, GetPairing, GetRequests, GetStatus, JoinGroup, StartPairing
from ..api.formatting import PAIRING_WARNING, request_words
from ..api.records import Exchange
from ..control.client import Control
from ..errors import BadInput, NotShared, PairingFailed
from ..protocol.pairing import format_code
from .output import note

_POLL_S = 0.1


def _ask(prompt: str, abandon: Callable[[], bool]) -> str | None:
    """Read a line, unless the other side gives up first. Return None then, and at the end of input."""
    if sys.stdin is None:
        return None
    lines: queue.SimpleQueue[bytes] = queue.SimpleQueue()
    print(prompt, end=" ", file=sys.stderr, flush=True)
    # Unbuffered: a thread that still held the buffer's lock would abort the interpreter at exit.
    unbuffered = open(sys.stdin.fileno(), "rb", buffering=0, closefd=False)  # noqa: SIM115
    threading.Thread(target=lambda: lines.put(unbuffered.readline()), daemon=True).start()
    while True:
        try:
            line: bytes | None = lines.get(timeout=_POLL_S)
        except queue.Empty:
            line = b"" if abandon() else None
        if line is not None:
            if not (line and sys.stdin.isatty()):
                note("")
            return line.decode(errors="replace").strip() if line else None


def _outcome(exchange: Exchange, latest: Callable[[], Exchange], waiting_for: str) -> Exchange:
    if not exchange.over:
        note(f"Waiting for {waiting_for}...")
    while not exchange.over:
        time.sleep(_POLL_S)
        exchange = latest()
    if exchange.failure is not None:
        raise exchange.failure.error()
    return exchange


def _confirmed(abandon: Callable[[], bool]) -> bool:
    while True:
        answer = _ask("When they have typed it in, press Enter. To cancel, type no:", abandon)
        if answer is None or answer.lower() in ("n", "no", "cancel", "q", "quit"):
            return False
        if answer.lower() in ("", "y", "yes", "ok", "done"):
            return True


def pair(control: Control, asked: StartPairing | JoinGroup) -> Exchange:
    exchange = control(asked)
    exchange_id = exchange.id

    def latest() -> Exchange:
        return control(GetPairing(exchange_id))

    try:
        while exchange.state == "starting":
            time.sleep(_POLL_S)
            exchange = latest()
        if exchange.failure is None and exchange.new and exchange.group is None:
            note(PAIRING_WARNING)
        if exchange.code is not None and not exchange.over:
            print(f"Pairing code: {format_code(exchange.code)}", flush=True)
            note(f"Give it to the owner of {exchange.peer}, who types it into their window or `neargpu requests`.")
            exchange = control(ConfirmPairing(exchange_id, _confirmed(lambda: latest().over)))
        return _outcome(exchange, latest, f"the owner of {exchange.peer} to type the code")
    except KeyboardInterrupt:
        control(ConfirmPairing(exchange_id, False))
        raise


def answer_request(control: Control) -> Exchange:
    status = control(GetStatus(settled=True))
    if status.port is None:
        raise NotShared(status.problem or "Nothing is shared, so nobody can ask to pair. Run `neargpu share` first.")
    request = _next_request(control)

    def latest() -> Exchange:
        gone = Exchange(request.id, request.peer, request.address, "failed")
        return next((each for each in control(GetRequests()) if each.id == request.id), gone)

    asks, allows = request_words(request)
    note(f"{request.peer} ({request.address}) {asks}.\n{allows}\n{PAIRING_WARNING}")
    while True:
        try:
            code = _ask(f"Type the six digits that {request.peer} shows, or nothing to decline:", lambda: latest().over)
        except KeyboardInterrupt:
            control(AnswerRequest(request.id, None))
            raise
        try:
            answered = control(AnswerRequest(request.id, code or None))
        except BadInput as error:
            note(str(error))
        else:
            outcome = _outcome(answered, latest, f"{request.peer} to confirm")
            if outcome.state != "paired":
                raise PairingFailed("That pairing is over. Start it again.")
            return outcome


def _next_request(control: Control) -> Exchange:
    seen: set[str] | None = None
    while True:
        requests = control(GetRequests())
        if asking := [each for each in requests if each.state == "asking"]:
            return asking[0]
        if seen is None:
            note("Waiting for a neighbour to ask. They click Attach, or run `neargpu pair`.")
        for each in requests:
            if each.over and seen is not None and each.id not in seen:
                note(
                    f"{each.peer} ({each.address}): {each.failure.error() if each.failure else 'paired by invitation'}"
                )
        seen = {each.id for each in requests if each.over}
        time.sleep(_POLL_S)
