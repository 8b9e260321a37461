"""The `cache` command: what this machine keeps for its borrowers, and what its lenders keep for it."""

from typing import Annotated

import typer

from ..api import actions, records
from ..control.client import Control
from ..errors import BadInput, UnknownPeer
from ..sizes import format_size
from . import output
from .common import UNIT, AsJson, node

commands = typer.Typer()


def _clear(control: Control, peer: str | None, lender: str | None) -> int:
    """Clear a cache, and return the bytes freed. A PEER means a borrower if there is one by that name."""
    if lender is None:
        try:
            return sum(each.size for each in control(actions.ClearCache(peer)))
        except UnknownPeer:
            if peer is None or all(each.role != "lender" for each in control(actions.GetStatus()).pairings):
                raise
    return control(actions.ClearKept(lender or peer or "")).size or 0


def _row(use: records.CacheUse | records.Kept) -> list[str]:
    if use.size is None or use.arrays is None:
        return [use.peer, use.peer_id, *[output.UNKNOWN] * 3]
    return [use.peer, use.peer_id, format_size(use.size), f"{use.arrays:,}", f"{use.models or 0:,}"]


@commands.command()
def cache(
    peer: Annotated[str | None, typer.Argument(metavar="[PEER]", help="With --clear: a borrower or a lender.")] = None,
    size: Annotated[str | None, typer.Option("--size", metavar="SIZE", help="For each borrower: 16G, or off.")] = None,
    clear: Annotated[bool, typer.Option("--clear", help="Empty it.")] = False,
    on: Annotated[str | None, typer.Option(metavar="PEER", help="With --clear: what this lender keeps.")] = None,
    as_json: AsJson = False,
) -> None:
    """Show, size or clear the upload cache: borrowers' weights and models on this disk, and yours on lenders'."""
    if size is not None and peer is not None and UNIT.fullmatch(peer):
        size, peer = size + peer, None
    if (peer is not None or on is not None) and not clear:
        raise BadInput("A PEER goes with --clear. The size is the same for every borrower.")
    if peer is not None and on is not None:
        raise BadInput("Name one peer, with or without --on.")
    control = node()
    limit = control(actions.GetPreferences() if size is None else actions.ChangePreferences(cache_size=size)).cache_size
    freed = _clear(control, peer, on) if clear else None
    uses, kept = control(actions.GetCache()), control(actions.GetKept())
    if as_json:
        output.print_json({"cache_size": limit, "borrowers": uses, "lenders": kept})
        return
    if freed is not None:
        print(f"Cleared {format_size(freed)}.")
    print(f"Each borrower may keep up to {format_size(limit)}." if limit else "The upload cache is off.")
    if uses:
        output.print_table(["BORROWER", "ID", "SIZE", "ARRAYS", "MODELS"], map(_row, uses))
    if kept:
        print("Lenders keep these weights of yours. `neargpu cache --clear --on PEER` deletes them there.")
        output.print_table(["LENDER", "ID", "SIZE", "ARRAYS", "MODELS"], map(_row, kept))
        print(*(f"{each.problem}\n" for each in kept if each.problem), sep="", end="")
