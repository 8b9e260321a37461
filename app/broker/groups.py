"""This machine's groups as they are stored, and its answers to the members who ask."""

import asyncio
import contextlib
import copy
import logging
import secrets
import time
from collections.abc import Iterator
from pathlib import Path

from ..errors import StoreError
from ..protocol.groups import Join, Leave, Outcome, Swap
from ..protocol.membership import Group, Memberships
from ..protocol.signing import Signer
from ..store.groups import StoredGroups

log = logging.getLogger(__name__)


class Groups:
    def __init__(self, home: Path, signer: Signer) -> None:
        self.stored = StoredGroups.load(home)
        self.memberships = Memberships(signer, self.stored.groups)
        self._home = home
        self._watchers: list[asyncio.Event] = []

    @property
    def is_admin(self) -> bool:
        return any(group.admin == self.memberships.me for group in self.memberships.active)

    def watch(self) -> asyncio.Event:
        """Return an event that is set now, and at each change."""
        self._watchers.append(changed := asyncio.Event())
        changed.set()
        return changed

    @contextlib.contextmanager
    def changing(self, undone: bool = True) -> Iterator[Memberships]:
        """Store a change. If that fails it is `undone`, unless it shuts someone out, and must hold all the same."""
        before = copy.deepcopy(self.stored)
        yield self.memberships
        if self.stored != before:
            for changed in self._watchers:
                changed.set()
            try:
                self.stored.save(self._home)
            except StoreError as error:
                if not undone:
                    what = f"That holds only until NearGPU restarts. {error.what}"
                    raise StoreError(what, "Free some space, and do it again.") from None
                self.stored.groups[:] = before.groups
                raise

    @contextlib.contextmanager
    def hearing(self) -> Iterator[Memberships]:
        """As `changing`, for news from another member, who could do nothing about this machine's disk."""
        try:
            with self.changing(undone=False) as memberships:
                yield memberships
        except StoreError as error:
            log.warning("A group has changed. %s", error)

    def invite(self, name: str | None, seconds: float, uses: int | None, secret: bytes = b"") -> tuple[Group, bytes]:
        with self.changing() as memberships:
            group, secret = memberships.named(name, as_admin=True), secret or secrets.token_bytes(16)
            memberships.invite(group, secret, time.time(), seconds, uses)
        return group, secret

    def answer(self, question: Swap | Join | Leave, challenge: bytes) -> Outcome:
        if isinstance(question, Join):
            with self.changing() as memberships:
                group = memberships.answer_join(question, challenge, time.time())
            log.info("%s has %d members.", group.name, len(group.members))
        elif isinstance(question, Leave):
            with self.changing() as memberships:
                group = memberships.answer_leave(question, challenge)
        else:
            with self.hearing() as memberships:
                group = memberships.answer_swap(question)
        return Outcome(group.signed)
