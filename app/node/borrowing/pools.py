"""Gathers what the leases of a pool post into one account of its work."""

import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from ...api.actions import PostFigures
from ...api.records import GONE_S, PoolDevice, PoolFigures, PoolShare, PoolState
from ...text import plain_text

_KEPT = 16


class _Post(NamedTuple):
    at: float
    share: PoolShare
    figures: PostFigures

    def state(self, now: float) -> PoolState:
        if self.figures.running and now - self.at < GONE_S:
            return self.figures.state
        return "lost" if self.figures.lost else "ended"


@dataclass
class _Pool:
    began: float
    latest: _Post
    posts: dict[tuple[str, str], dict[str, _Post]] = field(default_factory=dict)  # the last, by device and then lease

    def figures(self, now: float, names: Mapping[str, str]) -> PoolFigures:
        shares = [post.share for leases in self.posts.values() for post in leases.values()]
        done = sum(share.done for share in shares)
        devices = [_device(list(leases.values()), done, now, names) for leases in self.posts.values()]
        return PoolFigures(
            id=self.latest.share.id,
            program=plain_text(self.latest.figures.program),
            running=any(device.state not in ("lost", "ended") for device in devices),
            total=max(share.total for share in shares),
            finished=max(share.finished for share in shares),
            wall_s=self.latest.at - self.began,
            devices=sorted(devices, key=lambda device: (device.peer.casefold(), device.peer_id, device.device)),
        )


def _device(posts: list[_Post], done_by_all: int, now: float, names: Mapping[str, str]) -> PoolDevice:
    """Sum up a device's leases. It has one for each time that its lender came back, and may have several at once."""
    states = [post.state(now) for post in posts]
    figures, done = posts[-1].figures, sum(post.share.done for post in posts)
    peer = names.get(figures.peer_id, figures.peer_id)
    return PoolDevice(
        peer=peer,
        peer_id=figures.peer_id,
        device=plain_text(figures.device),
        name=plain_text("".join(figures.report.devices[:1]).removesuffix(f" on {peer}")),
        state=next((state for state in reversed(states) if state not in ("lost", "ended")), states[-1]),
        done=done,
        share=done / (done_by_all or 1),
        busy_s=sum(post.share.busy_s for post in posts),
    )


class Pools:
    def __init__(self) -> None:
        self._pools: dict[str, _Pool] = {}

    def post(self, figures: PostFigures, share: PoolShare) -> None:
        post = _Post(time.monotonic(), share, figures)
        pool = self._pools.setdefault(share.id, _Pool(post.at, post))
        pool.latest = pool.posts.setdefault((figures.peer_id, figures.device), {})[figures.lease] = post
        if len(self._pools) > _KEPT:
            del self._pools[min(self._pools, key=lambda key: self._pools[key].latest.at)]

    def listed(self, names: Mapping[str, str], since: float) -> list[PoolFigures]:
        """Return those that run, and those that ended after `since`. `names` are the lenders', by id."""
        now = time.monotonic()
        pools = [(pool.figures(now, names), pool.latest.at) for pool in self._pools.values()]
        return [figures for figures, heard in pools if figures.running or heard >= since]
