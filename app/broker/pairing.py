"""The lender's side of trust: pairing requests, invitations, and which tokens it knows."""

import contextlib
import hmac
import logging
import secrets
import time
from collections import deque
from collections.abc import Callable
from pathlib import Path

from ..api.records import Exchange
from ..discovery.contact import LINK_FAULTS, Conversation
from ..errors import BadInput, Busy, Error, NotPaired, PairingFailed, StoreError, UnknownPeer
from ..protocol.addresses import Address, ambiguous, matching, unreserved
from ..protocol.groups import Enrol, Outcome
from ..protocol.invitation import Invitation
from ..protocol.limits import (
    MAX_INVITATION_MINUTES,
    MAX_INVITATIONS,
    PAIRING_ATTEMPTS,
    PAIRING_PEOPLE_S,
    PAIRING_PERIOD_S,
)
from ..protocol.pairing import LenderSide, Message, parse_code, secret_hash
from ..protocol.signing import signer_of
from ..store.pairings import Borrower, IssuedInvitation, Lender, Pairings
from ..store.settings import Settings
from ..text import plain_text, quoted
from .exchanges import Exchanges, LiveExchange
from .groups import Groups

log = logging.getLogger(__name__)


def check_minutes(minutes: int) -> None:
    if not 0 < minutes <= MAX_INVITATION_MINUTES:
        raise BadInput(f"An invitation lasts from 1 to {MAX_INVITATION_MINUTES} minutes, not {minutes}.")


class LenderPairing:
    def __init__(self, home: Path, settings: Settings, fingerprint: str, groups: Groups) -> None:
        self.on_mutual: Callable[[], None] = lambda: None  # there is a new lender
        self._groups = groups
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

    def add(self, borrower: Borrower) -> None:
        """Store a new pairing, or one that has changed."""
        with Pairings.edit(self._home) as pairings:
            pairings.borrowers = [*(each for each in self.borrowers if each.id != borrower.id), borrower]
        self.borrowers = pairings.borrowers

    def enrol(self, asked: Enrol, challenge: bytes, host: str) -> Outcome:
        """Pair with a member of a group. A pairing that it has already is marked as that member's."""
        member = self._groups.memberships.answer_enrol(asked, challenge)
        if known := self.borrower(asked.token):
            if known.fingerprint is None:
                known.fingerprint = member
                self._save()
            return Outcome()
        if member in self._groups.stored.kept_out:
            raise NotPaired(f"The owner of {self._settings.shown_name} has unpaired this machine. Ask them.")
        token, name = secrets.token_bytes(32), self._groups.memberships.fellows()[member]
        earlier = next((each for each in self.borrowers if each.by_group and each.fingerprint == member), None)
        new = Borrower(secrets.token_hex(8), name, "", [Address(host)], fingerprint=member, by_group=True)
        borrower = earlier or new  # it has only lost the token, and its leases hold this very record
        borrower.token_hash = secret_hash(token)
        self.add(borrower)
        log.info("Paired with %s (%s), which is in a group with this machine.", name, host)
        return Outcome(token=token)

    def invite(self, addresses: list[Address], minutes: int, mutual: bool = False) -> Invitation:
        check_minutes(minutes)
        secret, now = secrets.token_bytes(16), time.time()
        with Pairings.edit(self._home) as pairings:
            kept = [issued for issued in pairings.invitations if issued.expires > now][1 - MAX_INVITATIONS :]
            pairings.invitations = [*kept, IssuedInvitation(secret_hash(secret), now + 60 * minutes, mutual=mutual)]
        return Invitation(bytes.fromhex(self.fingerprint), secret, addresses)

    async def answer(self, request: str, code: str | None) -> Exchange:
        exchange = self.exchanges.get(request)
        exchange.answer(None if code is None else parse_code(code))
        return await exchange.settled("asking", "waiting")

    async def receive(self, conversation: Conversation, host: str) -> None:
        """Run one exchange to its end."""
        exchange = LiveExchange(host, host)
        side: LenderSide = LenderSide(
            self._settings.shown_name, self.fingerprint, lambda secret: self._check_invitation(secret, side.mutual)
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
                exchange.record.mutual = side.mutual
                if side.group is not None:
                    exchange.record.group = self._group_meant(side.group)
                if side.trusted and exchange.record.group is not None:
                    self._groups.invite(exchange.record.group, PAIRING_PEOPLE_S, 1, side.token or b"")
                    exchange.move("paired")
                elif side.trusted:
                    self._store(exchange, side)
                elif side.code and exchange.record.state == "starting":
                    exchange.move("asking")
                    log.info("%s asks to pair. Answer with `neargpu requests`.", exchange.record.peer)
                if answer is not None:
                    await conversation.send(answer)
                if side.trusted:
                    return

    def _group_meant(self, name: str) -> str:
        try:
            return self._groups.memberships.named(name, as_admin=True).name
        except BadInput:  # which would tell a stranger their names
            advice = "Ask its owner for the group's name, and give that with --group."
            raise PairingFailed(f"{self._settings.shown_name} is not the admin of just that group. {advice}") from None

    def _store(self, exchange: LiveExchange, side: LenderSide) -> None:
        record = exchange.record
        borrower = Borrower(
            secrets.token_hex(8), record.peer, secret_hash(side.token or b""), [Address(record.address)]
        )
        with Pairings.edit(self._home) as pairings:
            if back := side.back:
                borrower.fingerprint = signer_of(back.proof, "mutual", self.fingerprint, side.token or b"")
                name, address = unreserved(record.peer, borrower.fingerprint), Address(record.address, back.port)
                pairings.add_lender(Lender(borrower.fingerprint, name, back.token, [address]))
            if side.invitation is not None:
                self._invitation(pairings, side.invitation).used = True
            pairings.borrowers = [*self.borrowers, borrower]
        self.borrowers = pairings.borrowers
        if side.back:
            self.on_mutual()
        record.peer_id = borrower.id
        exchange.move("paired")
        log.info("Paired with %s (%s), which may now borrow.", record.peer, record.address)

    def _check_invitation(self, secret: bytes, mutual: bool) -> None:
        if not self._invitation(Pairings.load(self._home), secret).mutual and mutual:
            raise PairingFailed(
                "This invitation pairs only one way. Use it without --mutual, or ask for one from "
                "`neargpu invite --mutual`."
            )

    def _invitation(self, pairings: Pairings, secret: bytes) -> IssuedInvitation:
        wanted = secret_hash(secret)
        issued = next((one for one in pairings.invitations if hmac.compare_digest(one.secret_hash, wanted)), None)
        if issued is not None and not issued.used and issued.expires > time.time():
            return issued
        state = "has already been used" if issued and issued.used else "has expired"
        where = f"Settings in the window, or `neargpu invite` on {self._settings.shown_name}"
        raise PairingFailed(f"This invitation {state}. Ask for a new one, from {where}.")
