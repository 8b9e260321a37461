"""`neargpu group`: one invitation for a whole room."""

import sys
from typing import Annotated

import typer

from ..api import actions, formatting
from ..api.records import Group
from ..protocol.limits import GROUP_INVITATION_MINUTES
from ..protocol.times import format_duration
from ..text import counted
from . import pairing
from .common import AsJson, node
from .output import note, print_json, print_table

commands = typer.Typer()
group = typer.Typer(help="List this machine's groups, whose members borrow from one another with no pairing by hand.")
commands.add_typer(group, name="group")

Which = Annotated[str | None, typer.Option("--group", metavar="NAME", help="Which, if this machine is in several.")]

_OUT = {
    "leaving": "This machine has left {}. Its admin is told when it is next seen.",
    "out": "This machine is no longer in {}.",
    "ended": "{} has been ended by its admin.",
}


def _print(shown: Group) -> None:
    if shown.state in _OUT:
        print(_OUT[shown.state].format(shown.name))
        return
    print(f"{shown.name}: {counted(len(shown.members), 'member')}")
    rows = [
        [each.name, each.id, "admin" if each.admin else "member", "yes" if each.online else "no"]
        for each in shown.members
    ]
    print_table(["PEER", "ID", "ROLE", "IN SIGHT"], rows)
    for each in shown.invitations:
        uses = "any number of people" if each.uses is None else f"{each.uses} more"
        print(f"Invitation {each.id} serves {uses}, until {formatting.date(each.expires)}.")


@group.callback(invoke_without_command=True)
def listing(context: typer.Context, as_json: AsJson = False) -> None:
    if context.invoked_subcommand is not None:
        return
    groups = node()(actions.GetGroups())
    if as_json:
        print_json(groups)
    elif not groups:
        print("This machine is in no group. Run `neargpu group create NAME`, or `neargpu group join INVITATION`.")
    for each in () if as_json else groups:
        _print(each)


@group.command()
def create(name: Annotated[list[str], typer.Argument(metavar="NAME")]) -> None:
    """Start a group, with this machine as its admin."""
    created = node()(actions.CreateGroup(" ".join(name)))
    note(formatting.GROUP_ALLOWS)
    print(f"Created {created.name}, with this machine as its admin. Next: `neargpu group invite`.")


@group.command()
def invite(
    minutes: Annotated[int, typer.Option(help="How long it stays valid.")] = GROUP_INVITATION_MINUTES,
    uses: Annotated[int | None, typer.Option(metavar="NUMBER", help="For how many people; any by default.")] = None,
    which: Which = None,
) -> None:
    """Print an invitation that lets several people in."""
    print(node()(actions.InviteToGroup(which, minutes, uses)), flush=True)
    people = "anyone who has it" if uses is None else f"{uses} at most"
    note(f"It lets in {people} for {format_duration(60 * minutes)}, while NearGPU runs here.")
    note("They run `neargpu group join INVITATION`. Treat it as a password: `neargpu group withdraw` ends it.")


@group.command()
def withdraw(
    invitation: Annotated[list[str] | None, typer.Argument(metavar="[INVITATION]", help="Its text or id.")] = None,
    which: Which = None,
) -> None:
    """Withdraw an invitation, or all. Those who have joined stay."""
    count = node()(actions.WithdrawInvitations(which, " ".join(invitation) if invitation else None))
    print(f"Withdrew {counted(count, 'invitation')}." if count else "No invitation was open.")


@group.command()
def join(
    words: Annotated[list[str], typer.Argument(metavar="INVITATION|ADMIN")],
    which: Which = None,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask first.")] = False,
) -> None:
    """Join by an invitation, or by six digits with the group's admin."""
    note(f"{formatting.GROUP_ALLOWS}\n{formatting.PAIRING_WARNING}")
    if sys.stdin and sys.stdin.isatty() and not yes:
        typer.confirm("Join?", default=True, err=True, abort=True)
    exchange = pairing.pair(node(), actions.JoinGroup(" ".join(words), which))
    print(f"Joined {exchange.group}. Next: `neargpu peers`, or `neargpu run --on any SCRIPT`.")


@group.command()
def remove(
    peer: Annotated[list[str], typer.Argument(metavar="PEER", help="A name or an id.")], which: Which = None
) -> None:
    """Put a member out, as the admin. Each lender ends its leases as soon as it hears."""
    print(f"Removed {node()(actions.RemoveMember(' '.join(peer), which))}.")
    note("The open invitations are withdrawn, since it may know them. A pairing that it made by hand stays.")


@group.command()
def leave(
    name: Annotated[list[str] | None, typer.Argument(metavar="[NAME]")] = None,
    which: Which = None,
    end: Annotated[bool, typer.Option("--end", help="As its admin: end the group for everyone.")] = False,
) -> None:
    """Leave a group. The pairings that it made end, with their leases."""
    left = node()(actions.LeaveGroup(" ".join(name) if name else which, end))
    print(f"Left {left.name}." if left.state == "out" else _OUT[left.state].format(left.name))
