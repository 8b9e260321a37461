"""Works out from the stored files which lender and device a program means. It needs no node."""

from pathlib import Path

from ..errors import BadInput, NotAttached, NotPaired
from ..protocol.addresses import ambiguous, matching, split_target
from ..text import folded, quoted
from .choices import Attachment, Choices
from .local import LOCAL, LocalPort
from .pairings import Lender, Pairings

Target = tuple[Lender, str | None]
"""A lender, and its device's UUID or id (None for its best)."""


def identity(target: Target) -> tuple[str, str | None]:
    return target[0].id, target[1]


def alias(position: int) -> str:
    return f"cuda:{position}"


def _attachments(home: Path) -> list[tuple[Lender, Attachment]]:
    pairings = Pairings.load(home)
    return [
        (lender, each)
        for each in Choices.load(home).attachments
        if (lender := LocalPort.load(home).lender if each.fingerprint == LOCAL else pairings.lender(each.fingerprint))
    ]


def attached_devices(home: Path) -> list[Target]:
    return [(lender, attachment.uuid) for lender, attachment in _attachments(home)]


def resolve_target(home: Path, target: str | None) -> Target:
    pairings, attached = Pairings.load(home), attached_devices(home)
    if target is None:
        if not attached:
            raise NotAttached(
                "No GPU is attached. Click Attach in the NearGPU window, or run `neargpu peers` and then "
                "`neargpu attach PEER`."
            )
        return attached[0]
    if not isinstance(target, str):
        raise BadInput(f'{target!r} is not a target. Give each as a string, such as "den-pc" or "cuda:1".')
    for position, found in enumerate(attached):
        if folded(target) == alias(position):
            return found
    peer, device = split_target(target)
    lenders = matching(pairings.lenders, peer)
    if not lenders and (lenders := matching(pairings.lenders, target)):
        device = None  # the slash is part of its name
    lenders = (
        lenders or matching([lender for lender, each in _attachments(home) if each.fingerprint == LOCAL], peer)[:1]
    )
    if not lenders and folded(peer) == LOCAL:
        raise NotAttached("None of this machine's own devices is attached. Run `neargpu attach local`.")
    if len(lenders) > 1:
        raise ambiguous(peer, (f"{lender.name} ({lender.id})" for lender in lenders))
    if not lenders and folded(target) == "cuda":
        return resolve_target(home, None)
    if not lenders and folded(target).startswith("cuda:"):
        have = f"the last is {alias(len(attached) - 1)}" if attached else "no GPU is"
        raise NotAttached(f"{folded(target)} is not attached: {have}. Click Attach, or run `neargpu attach PEER`.")
    if not lenders:
        known = ", ".join(lender.name for lender in pairings.lenders) or "nobody"
        raise NotPaired(
            f"This machine is not paired with {peer!r} (it borrows from {known}). "
            f"See who is nearby with `neargpu peers`, then run `neargpu pair {quoted(peer, 'PEER')}`."
        )
    for lender, attachment in _attachments(home):  # an attached device has one identity, however it is named
        meant = device is None or folded(device) == folded(attachment.device)
        if meant and lender.fingerprint == lenders[0].fingerprint:
            return lenders[0], attachment.uuid
    return lenders[0], device
