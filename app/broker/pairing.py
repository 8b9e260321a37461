"""The lender's side of trust: pairing requests, invitations, and which tokens it knows."""

import contextlib
import hmac
import logging
import secrets
import time
from collections import deque
from pathlib import Path

from ..api.records import Exchange
from ..discovery.contact import LINK_FAULTS, Conversation
from ..errors import BadInput, Busy, Error, PairingFailed, StoreError, UnknownPeer
from ..protocol.addresses import Address, ambiguous, matching
from ..protocol.invitation import Invitation
from ..protocol.limits import MAX_INVITATIONS, PAIRING_ATTEMPTS, PAIRING_PERIOD_S
from ..protocol.pairing import LenderSide, Message, parse_code, secret_hash
from ..store.pairings import Borrower, IssuedInvitation, Pairings
from ..store.settings import Settings
from ..text import plain_text, quoted
from .exchanges import Exchanges, LiveExchange

_LONGEST_INVITATION_MINUTES = 7 * 24 * 60

log = logging.getLogger(__name__)


class LenderPairing:
    def __init__(self, home: Path, settings: Settings, fingerprint: str) -> None:
        self.exchanges = Exchanges()
        self._home = home
        self._settings = settings
        self.fingerprint = fingerprint
        self.borrowers = Pairings.load(home).borrowers
        self._failures: deque[float] = deque(maxlen=PAIRING_ATTEMPTS)

    def borrower(self, token: bytes | None) -> Borrower | None:
        wanted = secret_hash(token or b"")
        return next((known for known in self.borrowers if hmac.compare_digest(known.token_hash, wanted)), None)

    @property
    def borrower_ids(self) -> set[str]:
        return {known.id for known in self.borrowers}

    def find(self, text: str) -> Borrower:
        found = matching(self.borrowers, text)
        if not found:
            names = ", ".join(each.name for each in self.borrowers) or "nobody"
            raise UnknownPeer(f"{text!r} does not borrow from this machine. Those that do: {names}.")
        if len(found) > 1:
            raise ambiguous(text, (f"{each.name} ({each.id})" for each in found))
        return found[0]

    def name_in_commands(self, borrower: Borrower) -> str:
        """Return its name if that fits no other borrower and is safe to paste, or else its id."""
        alone = [each.id for each in matching(self.borrowers, borrower.name)] == [borrower.id]
        return borrower.name if alone and quoted(borrower.name, "") else borrower.id

    def permit_kernels(self, borrower: Borrower, allowed: bool) -> None:
        """A refusal holds even if it cannot be stored. A grant does not."""
        before, borrower.kernels = borrower.kernels, allowed
        try:
            self._save()
        except StoreError:
            borrower.kernels = before and allowed
            raise

    def forget(self, borrower: Borrower) -> None:
        """It is shut out at once, even if that cannot be stored."""
        self.borrowers = [known for known in self.borrowers if known.id != borrower.id]
        self._save()

    def _save(self) -> None:
        with Pairings.edit(self._home) as pairings:
            pairings.borrowers = self.borrowers

    def invite(self, addresses: list[Address], minutes: int) -> Invitation:
        if not 0 < minutes <= _LONGEST_INVITATION_MINUTES:
            raise BadInput(f"An invitation lasts from 1 to {_LONGEST_INVITATION_MINUTES} minutes, not {minutes}.")
        secret, now = secrets.token_bytes(16), time.time()
        with Pairings.edit(self._home) as pairings:
            kept = [issued for issued in pairings.invitations if issued.expires > now][1 - MAX_INVITATIONS :]
            pairings.invitations = [*kept, IssuedInvitation(secret_hash(secret), now + 60 * minutes)]
        return Invitation(bytes.fromhex(self.fingerprint), secret, addresses)

    async def answer(self, request: str, code: str | None) -> Exchange:
        exchange = self.exchanges.get(request)
        exchange.answer(None if code is None else parse_code(code))
        return await exchange.settled("asking", "waiting")

    async def receive(self, conversation: Conversation, host: str) -> None:
        """Run one exchange to its end."""
        exchange = LiveExchange(host, host)
        side = LenderSide(
            self._settings.shown_name, self.fingerprint, lambda secret: self._invitation(self._pairings(), secret)
        )
        try:
            self._check_turn()
        except Busy as busy:
            await exchange.fail(conversation, busy)
            return
        self.exchanges.add(exchange)
        try:
            await self._converse(conversation, exchange, side)
        except (Error, *LINK_FAULTS) as error:
            exchange.record.peer = plain_text(side.borrower_name) or host
            if not exchange.record.over:
                self._failures.append(time.monotonic())
                await exchange.fail(conversation, error)
                log.info("Pairing with %s (%s) failed.", exchange.record.peer, host)
        finally:
            if not exchange.record.over:
                exchange.move(
                    "failed", PairingFailed(f"{self._settings.shown_name} stopped sharing. Nothing was stored.")
                )

    def _check_turn(self) -> None:
        if any(not record.over for record in self.exchanges.records()):
            raise Busy(f"{self._settings.shown_name} is pairing with another machine. Try again when that is done.")
        if len(self._failures) == PAIRING_ATTEMPTS and time.monotonic() - self._failures[0] < PAIRING_PERIOD_S:
            raise Busy(f"{self._settings.shown_name} has seen too many failed pairings. Try again in a minute.")

    async def _converse(self, conversation: Conversation, exchange: LiveExchange, side: LenderSide) -> None:
        async with contextlib.aclosing(exchange.events(conversation)) as events:
            async for event in events:
                if event is None:
                    raise PairingFailed(
                        f"The owner of {self._settings.shown_name} declined to pair. Nothing was stored."
                    )
                answer: Message | None = side.type_code(event) if isinstance(event, str) else side.receive(event)
                exchange.record.peer = plain_text(side.borrower_name) or exchange.record.address
                if side.trusted:
                    self._store(exchange, side)
                elif side.code and exchange.record.state == "starting":
                    exchange.move("asking")
                    log.info("%s asks to pair. Answer with `neargpu requests`.", exchange.record.peer)
                if answer is not None:
                    await conversation.send(answer)
                if side.trusted:
                    return

    def _store(self, exchange: LiveExchange, side: LenderSide) -> None:
        record = exchange.record
        borrower = Borrower(
            secrets.token_hex(8), record.peer, secret_hash(side.token or b""), [Address(record.address)]
        )
        with Pairings.edit(self._home) as pairings:
            if side.invitation is not None:
                self._invitation(pairings, side.invitation).used = True
            pairings.borrowers = [*self.borrowers, borrower]
        self.borrowers = pairings.borrowers
        record.peer_id = borrower.id
        exchange.move("paired")
        log.info("Paired with %s (%s), which may now borrow.", record.peer, record.address)

    def _pairings(self) -> Pairings:
        return Pairings.load(self._home)

    def _invitation(self, pairings: Pairings, secret: bytes) -> IssuedInvitation:
        wanted = secret_hash(secret)
        issued = next((one for one in pairings.invitations if hmac.compare_digest(one.secret_hash, wanted)), None)
        if issued is not None and not issued.used and issued.expires > time.time():
            return issued
        state = "has already been used" if issued and issued.used else "has expired"
        where = f"Settings in the window, or `neargpu invite` on {self._settings.shown_name}"
        raise PairingFailed(f"This invitation {state}. Ask for a new one, from {where}.")
