"""Notices that another node has this one's identity, as it does once a home has been copied.

Borrowers know a lender only by its certificate, so their work could go to either. A copy that has seen its original
running therefore lends nothing until its owner has decided. Where neither is known to be the copy, both say so.
"""

import asyncio
import contextlib
import logging
import secrets
from collections.abc import Awaitable, Callable
from pathlib import Path

from ..discovery.contact import ask_once
from ..discovery.mdns import Mdns
from ..errors import SetupError, StoreError
from ..protocol.addresses import Address, peer_id
from ..protocol.limits import MAX_ADDRESSES
from ..protocol.probes import Describe, decode_offer
from ..store.choices import Choices
from ..store.files import writing
from ..store.groups import StoredGroups
from ..store.identity import FILE as IDENTITY
from ..store.origin import Origin
from ..store.pairings import Pairings

_LOOK_S = 2.0  # between looks, and before the first, for mDNS answers to arrive
_WAYS_OUT = (
    "Give this machine an identity of its own with `neargpu identity --new`. If the home was moved or restored, and "
    "the other is gone for good, run `neargpu identity --keep`."
)

log = logging.getLogger(__name__)


class Twins:
    def __init__(self, home: Path, fingerprint: str, mdns: Mdns) -> None:
        self.mark = secrets.token_hex(8)  # by which a probe tells this node from another with its certificate
        self._home = home
        self._fingerprint = fingerprint
        self._mdns = mdns
        self._here = Origin.here(home, fingerprint)
        self._origin = Origin.load(home)
        self._twin: Address | None = None
        self._looked = asyncio.Event()
        if self._origin.identity != fingerprint:
            with contextlib.suppress(StoreError):  # a full disk must not stop the node
                self.keep()

    @property
    def is_copy(self) -> bool:
        return self._origin.inode != self._here.inode

    @property
    def notice(self) -> str | None:
        if self.is_copy and self._origin.original_seen:
            return f"This home is a copy of another machine's, which runs too, so nothing is lent here. {_WAYS_OUT}"
        if self.is_copy:
            return f"This home is a copy, and has the identity and pairings of the original. {_WAYS_OUT}"
        if self._twin is not None:
            return (
                f"The machine at {self._twin} has this one's identity, so borrowers cannot tell them apart. One home "
                "is a copy of the other: run `neargpu identity --new` on the copy."
            )
        return None

    def keep(self) -> None:
        """Count this home as the original."""
        self._origin = self._here
        self._here.save(self._home)

    async def check_may_lend(self) -> None:
        if self.is_copy:
            await self._looked.wait()
        if self.is_copy and self._origin.original_seen:
            raise SetupError(self.notice)

    async def watch(self, own: Callable[[], list[Address]], stand_down: Callable[[], Awaitable[None]]) -> None:
        said = None
        while True:
            await asyncio.sleep(_LOOK_S)
            self._twin = await self._find(own())
            if self._twin is not None and self.is_copy and not self._origin.original_seen:
                self._origin.original_seen = True
                with contextlib.suppress(StoreError):
                    self._origin.save(self._home)
                self._looked.set()
                await stand_down()
            self._looked.set()
            if (notice := self.notice) and notice != said:
                log.warning("%s", notice)
            said = notice

    async def _find(self, own: list[Address]) -> Address | None:
        """An announcement is only a hint, so the other node must show the certificate."""
        heard = [each for each in self._mdns.heard.values() if each.id == peer_id(self._fingerprint)]
        addresses = [*filter(None, [self._twin]), *(address for each in heard for address in each.addresses)]
        others = [address for address in dict.fromkeys(addresses) if address not in own][:MAX_ADDRESSES]
        offers = await asyncio.gather(*(ask_once(each, self._fingerprint, Describe(), decode_offer) for each in others))
        return next(
            (each for each, offer in zip(others, offers, strict=True) if offer and offer.mark != self.mark), None
        )


def renew_identity(home: Path) -> None:
    """With no node running, drop all that this home shares with its original. Nobody is told: it is theirs too."""
    Pairings().save(home)
    with Choices.edit(home) as choices:
        choices.attachments = []
    with writing(home / IDENTITY):
        (home / StoredGroups.FILE).unlink(missing_ok=True)
        (home / IDENTITY).unlink()
