"""The borrower's side of trust: pairing with a lender, and giving a pairing up."""

import asyncio
import contextlib
import secrets
from collections.abc import Awaitable, Callable
from pathlib import Path

from msgspec.structs import replace

from ...api.records import Exchange
from ...broker.exchanges import Exchanges, LiveExchange
from ...broker.pairing import LenderPairing
from ...discovery.contact import LINK_FAULTS, PAIR_PATH, Conversation, ask_once, contact
from ...discovery.interfaces import interfaces
from ...discovery.neighbourhood import Neighbour, Neighbourhood
from ...errors import BadInput, Error, IdentityChanged, PairingFailed, StoreError, Unreachable, VersionMismatch
from ...protocol.addresses import Address, is_link_local, on_link, peer_id
from ...protocol.invitation import Invitation, is_invitation, parse_invitation
from ...protocol.limits import CONNECT_S, DEFAULT_PORT, MAX_ADDRESSES
from ...protocol.pairing import BorrowerSide, Message, Return, secret_hash
from ...protocol.probes import Describe, Forget, Offer, decode_offer
from ...protocol.signing import Signer
from ...protocol.version import GROUPS
from ...store.checks import forget_unpaired
from ...store.choices import Choices
from ...store.pairings import Borrower, Lender, Pairings, identity_changed
from ...store.settings import Settings
from ...text import plain_text
from .attachments import Attachments
from .kept import KeptByLenders
from .peers import unreachable

Finish = Callable[[Exchange, Lender], Awaitable[None]]


def check_feature(neighbour: Neighbour) -> None:
    if neighbour.route and GROUPS not in neighbour.route.offer.features:
        name = neighbour.name
        raise VersionMismatch(f"NearGPU on {name} has no groups or mutual pairings. Update NearGPU on {name}.")


def _reachable(invitation: Invitation) -> list[Address]:
    """A link-local address may be on any of this machine's links."""
    links = [host.partition("%")[2] for host in interfaces() if is_link_local(host)]
    found = [on_link(each, link) for each in invitation.addresses for link in links or [""]]
    return [*dict.fromkeys(found)][: 2 * MAX_ADDRESSES]


class BorrowerPairing:
    def __init__(
        self,
        home: Path,
        settings: Settings,
        neighbourhood: Neighbourhood,
        attachments: Attachments,
        kept: KeptByLenders,
        lending: LenderPairing,
        signer: Signer,
    ) -> None:
        self._lending, self._signer = lending, signer
        self._settings = settings
        self.exchanges = Exchanges()
        self._home = home
        self._neighbourhood = neighbourhood
        self._attachments = attachments
        self._kept = kept
        self._tasks: set[asyncio.Task[None]] = set()

    async def start(self, text: str, mutual: bool) -> Exchange:
        """Begin an exchange, and return it once it has a code to show or has ended."""
        invitation = parse_invitation(text) if is_invitation(text) else None
        if invitation and invitation.group:
            raise BadInput(
                f"This invitation is to the group {plain_text(invitation.group)}", "Give it to `neargpu group join`."
            )
        neighbour = await self.invited(invitation) if invitation else await self._attachments.locate(text)
        fingerprint, token = neighbour.fingerprint or "", secrets.token_bytes(32)
        lends = any(each.fingerprint == fingerprint and not each.by_group for each in self._lending.borrowers)
        plainly = neighbour.paired and not (neighbour.lender and neighbour.lender.by_group)
        if plainly and invitation is None and (lends or not mutual):
            exchange = await self._begin(neighbour)
            exchange.record.new, exchange.record.mutual = False, mutual
            exchange.move("paired")
            return exchange.record
        if mutual:
            check_feature(neighbour)

        def back(granted: bytes) -> Return:
            proof = self._signer.prove("mutual", fingerprint, granted)
            return Return(token, self._settings.port or DEFAULT_PORT, proof)

        async def finish(record: Exchange, lender: Lender) -> None:
            await self.store(lender)
            if mutual:
                hosts = [Address(lender.addresses[0].host)]
                self._lending.add(
                    Borrower(secrets.token_hex(8), lender.name, secret_hash(token), hosts, fingerprint=fingerprint)
                )

        secret = invitation.secret if invitation else None
        side = BorrowerSide(self._settings.shown_name, fingerprint, secret, back if mutual else None)
        return await self._run(neighbour, side, finish)

    async def start_joining(
        self, text: str, group: str, join: Callable[[Neighbour, bytes], Awaitable[str]]
    ) -> Exchange:
        """As `start`, with a group's admin. `join` is given the secret that the six digits have won."""
        check_feature(admin := await self._attachments.locate(text))

        async def finish(record: Exchange, lender: Lender) -> None:
            record.group = await join(admin, lender.token)

        return await self._run(
            admin, BorrowerSide(self._settings.shown_name, admin.fingerprint or "", group=group), finish
        )

    async def _begin(self, neighbour: Neighbour) -> LiveExchange:
        exchange = LiveExchange(neighbour.name, str(neighbour.addresses[0]))
        exchange.record.peer_id = peer_id(neighbour.fingerprint or "")
        for earlier in self.exchanges.records():
            if earlier.peer_id == neighbour.id and not earlier.over:  # its terminal or window may have closed
                await self.confirm(earlier.id, False)
        self.exchanges.add(exchange)
        return exchange

    async def _run(self, neighbour: Neighbour, side: BorrowerSide, finish: Finish) -> Exchange:
        lender = Lender(neighbour.fingerprint or "", neighbour.name, b"", neighbour.addresses)
        exchange = await self._begin(neighbour)
        exchange.record.mutual, exchange.record.group = side.hello.mutual, side.hello.group
        task = asyncio.create_task(self._pair(exchange, side, lender, finish))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return await exchange.settled("starting")

    async def confirm(self, exchange_id: str, confirmed: bool) -> Exchange:
        exchange = self.exchanges.get(exchange_id)
        exchange.answer("confirmed" if confirmed else None)
        return await exchange.settled("asking", "waiting")

    def stop_visiting(self, invitation: Invitation) -> None:
        self._neighbourhood.leave(_reachable(invitation))

    async def invited(self, invitation: Invitation) -> Neighbour:
        fingerprint = invitation.fingerprint.hex()
        for patience_s in (0.3, CONNECT_S + 0.5):  # most addresses answer at once; a VPN's may never
            routes = await self._neighbourhood.visit(_reachable(invitation), patience_s)
            for neighbour in self._neighbourhood.neighbours():
                if neighbour.fingerprint == fingerprint and neighbour.route:
                    return neighbour
        self.stop_visiting(invitation)
        if any(self._neighbourhood.is_own(route) and route.fingerprint == fingerprint for route in routes):
            raise PairingFailed("This invitation is from this very machine. Use it on the one that will borrow.")
        if answering := [route for route in routes if route.online]:
            raise IdentityChanged(
                f"The machine at {answering[0].address} is not the one that made this invitation. Ask for a new one."
            )
        raise unreachable(Neighbour(routes=routes))

    async def _pair(self, exchange: LiveExchange, side: BorrowerSide, lender: Lender, finish: Finish) -> None:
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
            await finish(exchange.record, lender)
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

    async def store(self, lender: Lender) -> None:
        try:
            with Pairings.edit(self._home) as pairings:
                replaced = pairings.add_lender(lender)
        except StoreError:
            await _ask(lender, Forget(lender.token))
            raise
        self._neighbourhood.reload()
        self._neighbourhood.leave(lender.addresses)
        if replaced is not None:
            await self._kept.tell(replace(replaced, addresses=lender.addresses))

    async def unpair(self, lender: Lender, tell_later: bool = True) -> bool:
        """Return whether the lender has heard. If not, it is told when it is next seen."""
        with Choices.edit(self._home) as choices:
            choices.attachments = [each for each in choices.attachments if each.fingerprint != lender.fingerprint]
        with Pairings.edit(self._home) as pairings:
            pairings.give_up(lender, tell_later)
        self._neighbourhood.reload()
        with contextlib.suppress(StoreError):  # a damaged record must not keep anyone paired
            await asyncio.to_thread(forget_unpaired, self._home)
        return await self._kept.tell(lender)


async def _ask(lender: Lender, question: Describe | Forget) -> Offer | None:
    return await ask_once(lender.addresses[0], lender.fingerprint, question, decode_offer)
