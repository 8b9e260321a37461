"""The borrower's side of trust: pairing with a lender, and giving a pairing up."""

import asyncio
import contextlib
from pathlib import Path

from msgspec.structs import replace

from ...api.records import Exchange
from ...broker.exchanges import Exchanges, LiveExchange
from ...discovery.contact import LINK_FAULTS, PAIR_PATH, Conversation, ask_once, contact
from ...discovery.neighbourhood import Neighbour, Neighbourhood
from ...errors import Error, IdentityChanged, PairingFailed, StoreError, Unreachable
from ...protocol.addresses import peer_id
from ...protocol.invitation import Invitation, is_invitation, parse_invitation
from ...protocol.limits import CONNECT_S
from ...protocol.pairing import BorrowerSide, Message
from ...protocol.probes import Describe, Forget, Offer, decode_offer
from ...store.checks import forget_unpaired
from ...store.choices import Choices
from ...store.pairings import Lender, Pairings, identity_changed
from ...store.settings import Settings
from ...text import plain_text
from .attachments import Attachments
from .kept import KeptByLenders
from .peers import unreachable


class BorrowerPairing:
    def __init__(
        self,
        home: Path,
        settings: Settings,
        neighbourhood: Neighbourhood,
        attachments: Attachments,
        kept: KeptByLenders,
    ) -> None:
        self._settings = settings
        self.exchanges = Exchanges()
        self._home = home
        self._neighbourhood = neighbourhood
        self._attachments = attachments
        self._kept = kept
        self._tasks: set[asyncio.Task[None]] = set()

    async def start(self, text: str) -> Exchange:
        """Begin an exchange, and return it once it has a code to show or has ended."""
        invitation = parse_invitation(text) if is_invitation(text) else None
        neighbour = await self._invited(invitation) if invitation else await self._attachments.locate(text)
        fingerprint, address = neighbour.fingerprint or "", neighbour.addresses[0]
        for earlier in self.exchanges.records():
            if earlier.peer_id == neighbour.id and not earlier.over:  # its terminal or window may have closed
                await self.confirm(earlier.id, False)
        exchange = LiveExchange(neighbour.name, str(address))
        exchange.record.peer_id = peer_id(fingerprint)
        self.exchanges.add(exchange)
        if neighbour.paired and invitation is None:
            exchange.record.new = False
            exchange.move("paired")
            return exchange.record
        side = BorrowerSide(self._settings.shown_name, fingerprint, invitation.secret if invitation else None)
        lender = Lender(fingerprint, neighbour.name, b"", neighbour.addresses)
        task = asyncio.create_task(self._pair(exchange, side, lender))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return await exchange.settled("starting")

    async def confirm(self, exchange_id: str, confirmed: bool) -> Exchange:
        exchange = self.exchanges.get(exchange_id)
        exchange.answer("confirmed" if confirmed else None)
        return await exchange.settled("asking", "waiting")

    async def _invited(self, invitation: Invitation) -> Neighbour:
        fingerprint = invitation.fingerprint.hex()
        for patience_s in (0.3, CONNECT_S + 0.5):  # most addresses answer at once; a VPN's may never
            routes = await self._neighbourhood.visit(invitation.addresses, patience_s)
            for neighbour in self._neighbourhood.neighbours():
                if neighbour.fingerprint == fingerprint and neighbour.route:
                    return neighbour
        self._neighbourhood.leave(invitation.addresses)
        if any(self._neighbourhood.is_own(route) and route.fingerprint == fingerprint for route in routes):
            raise PairingFailed("This invitation is from this very machine. Use it on the one that will borrow.")
        if answering := [route for route in routes if route.online]:
            raise IdentityChanged(
                f"The machine at {answering[0].address} is not the one that made this invitation. Ask for a new one."
            )
        raise unreachable(Neighbour(routes=routes))

    async def _pair(self, exchange: LiveExchange, side: BorrowerSide, lender: Lender) -> None:
        try:
            async with contact(lender.addresses[0], PAIR_PATH) as conversation:
                if conversation.fingerprint != lender.fingerprint:
                    raise identity_changed(lender, lender.addresses[0])
                try:
                    await self._converse(conversation, exchange, side)
                except (Error, *LINK_FAULTS) as error:
                    lender.token = side.token or b""
                    # If only its last word was lost, the lender has stored the pairing, and so must we.
                    offer = await _ask(lender, Describe(lender.token)) if lender.token else None
                    if offer is None or not offer.paired:
                        await exchange.fail(conversation, error)
                        return
            lender.name, lender.token = plain_text(side.lender_name) or exchange.record.peer, side.token or b""
            await self._store(lender)
            exchange.record.peer = lender.name
            exchange.move("paired")
        except (Error, *LINK_FAULTS) as error:
            if not exchange.record.over:
                silence = Unreachable(f"{exchange.record.peer} stopped answering. Start pairing again.")
                exchange.move("failed", error if isinstance(error, Error) else silence)

    async def _converse(self, conversation: Conversation, exchange: LiveExchange, side: BorrowerSide) -> None:
        with contextlib.suppress(ConnectionError):  # a busy lender says so and hangs up; read that
            await conversation.send(side.hello)
        async with contextlib.aclosing(exchange.events(conversation)) as events:
            async for event in events:
                if event is None:
                    raise PairingFailed(f"Pairing was cancelled on {self._settings.shown_name}. Nothing was stored.")
                answer: Message | None = side.confirm() if isinstance(event, str) else side.receive(event)
                if answer is not None:
                    await conversation.send(answer)
                if side.trusted:
                    return
                if side.code and exchange.record.state == "starting":
                    exchange.record.code = side.code
                    exchange.move("asking")

    async def _store(self, lender: Lender) -> None:
        try:
            with Pairings.edit(self._home) as pairings:
                if replaced := pairings.lender(lender.fingerprint):
                    pairings.give_up(replaced)
                pairings.lenders.append(lender)
        except StoreError:
            await _ask(lender, Forget(lender.token))
            raise
        if replaced is not None:
            await self._kept.tell(replace(replaced, addresses=lender.addresses))
        self._neighbourhood.reload()
        self._neighbourhood.leave(lender.addresses)

    async def unpair(self, lender: Lender) -> bool:
        """Return whether the lender has heard. If not, it is told when it is next seen."""
        with Choices.edit(self._home) as choices:
            choices.attachments = [each for each in choices.attachments if each.fingerprint != lender.fingerprint]
        with Pairings.edit(self._home) as pairings:
            pairings.give_up(lender)
        self._neighbourhood.reload()
        with contextlib.suppress(StoreError):  # a damaged record must not keep anyone paired
            await asyncio.to_thread(forget_unpaired, self._home)
        return await self._kept.tell(lender)


async def _ask(lender: Lender, question: Describe | Forget) -> Offer | None:
    return await ask_once(lender.addresses[0], lender.fingerprint, question, decode_offer)
