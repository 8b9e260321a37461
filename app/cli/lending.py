"""The owner's commands: share, unshare, end, allow, deny and log."""

import sys
from typing import Annotated

import typer

from ..api import actions, formatting, records
from ..api.formatting import LOAN_COLUMNS, loan_row
from ..control.client import SHARE_S, Control
from ..errors import BadInput, NeedsConsent
from ..protocol.devices import Device, find_device
from ..protocol.terms import GAPS, OWN_SERVER, OWN_SERVER_RISK, parse_server
from ..text import folded
from . import output
from .common import UNIT, AsJson, DeviceName, PeerName, Port, node
from .output import note

commands = typer.Typer()

Grant = Annotated[str, typer.Argument(metavar="kernels", help="CUDA or WGSL code that the borrower wrote.")]


def _with_units(words: list[str], values: list[str | None]) -> tuple[str | None, list[str | None]]:
    """Give each unit back to its number. In `--memory 8 GB`, without quotes, it arrives among the device's words."""
    units = [word for word in words if UNIT.fullmatch(word)]
    device = " ".join(word for word in words if word not in units) or None
    sizes = [at for at, value in enumerate(values[:-1]) if value and value[-1].isdigit()]
    if "%" in units and (percent := values[-1]) and percent[-1].isdigit() and len(units) > len(sizes):
        units.remove("%")
    if units and (len(units) != len(sizes) or len({unit.lower() for unit in units}) > 1):
        raise BadInput("It is not clear which number each unit belongs to. Write each size as one word, such as 8GB.")
    return device, [f"{value}{units[0]}" if units and at in sizes else value for at, value in enumerate(values)]


def _agrees_to_own_server(server: str, control: Control) -> bool:
    lent = [each.terms.server for each in control(actions.GetStatus()).shared if each.terms]
    if parse_server(server) in lent or not (sys.stdin and sys.stdin.isatty()):
        return parse_server(server) in lent
    note(OWN_SERVER_RISK)
    return typer.confirm("Lend it all the same?", err=True, abort=True)


def _share_with_consent(control: Control, asked: actions.Share) -> Device:
    try:
        return control(asked, SHARE_S)
    except NeedsConsent:
        device = find_device(control(actions.GetGpus()), asked.device)
        if not (sys.stdin and sys.stdin.isatty() and device and device.sandbox):
            raise
    note(str(device.sandbox))
    typer.confirm(f"Share {device.name} all the same?", err=True, abort=True)
    asked.device, asked.agree = device.uuid, [*asked.agree, *device.sandbox.gaps]
    return control(asked, SHARE_S)


@commands.command()
def share(
    words: Annotated[list[str] | None, typer.Argument(metavar="[DEVICE]", help="As `neargpu gpus` lists it.")] = None,
    memory: Annotated[
        str | None, typer.Option(metavar="SIZE", help="For all programs together: 8G, 7.5 GB, 50%, or none.")
    ] = None,
    leases: Annotated[str | None, typer.Option(metavar="NUMBER", help="How many programs at a time.")] = None,
    pause: Annotated[
        bool | None, typer.Option("--pause/--no-pause", help="Pause lending while your own programs use the device.")
    ] = None,
    host_memory: Annotated[str | None, typer.Option(metavar="SIZE", help="Main memory for a GPU's workers.")] = None,
    compute: Annotated[str | None, typer.Option(metavar="PERCENT", help="Cores for each program, under MPS.")] = None,
    server: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="Also lend a model server of your own: ollama, or none.")
    ] = None,
    models: Annotated[str | None, typer.Option(metavar="NAME,...", help="Which of that server's models.")] = None,
    agree: Annotated[bool, typer.Option("--agree", help="Share even if the sandbox has gaps on this machine.")] = False,
    port: Port = None,
) -> None:
    """Offer the best device, or a named one, to the network. On a shared device, change the terms that are given."""
    device, (memory, host_memory, compute) = _with_units(words or [], [memory, host_memory, compute])
    control = node()
    asked = actions.Share(device, memory, port, None, leases, host_memory, compute, pause, [*GAPS] if agree else [])
    asked.server, asked.server_models = server, None if models is None else models.split(",")
    if parse_server(server or "") and (agree or _agrees_to_own_server(server or "", control)):
        asked.agree.append(OWN_SERVER)
    shared = _share_with_consent(control, asked)
    if device is None and shared.kind == "cpu":
        print(f"{shared.problem}. For now" if shared.problem else "No GPU was found, so", "the CPU is shared.")
    elif shared.problem:
        print(output.problem_of(shared))
    now = control(actions.GetStatus())
    print(f"Sharing {shared.name} as {now.name} at {now.addresses[0]}: {shared.terms}.")
    print(*filter(None, [shared.sandbox, shared.terms and shared.terms.server and OWN_SERVER_RISK]))
    print("When a neighbour asks to pair, answer with `neargpu requests`.")


@commands.command()
def unshare(device: DeviceName = None) -> None:
    """Stop sharing a device, or all of them. Its leases end at once."""
    names = node()(actions.Unshare(device))
    nothing = f"{device} was not shared." if device else "Nothing was shared."
    print(f"Stopped sharing {', '.join(names)}." if names else nothing)


@commands.command()
def end(lease: Annotated[str, typer.Argument(help="Its id, from `neargpu status`.")]) -> None:
    """End one lease on this machine, and keep sharing."""
    node()(actions.EndLease(lease))
    print("Ended.")


def _permit(peer: str, grant: str, allowed: bool) -> records.Pairing:
    if folded(grant) not in ("kernels", "kernel"):
        command = "allow" if allowed else "deny"
        raise BadInput(f"There is no grant called {grant!r}. Write `neargpu {command} PEER kernels`.")
    return node()(actions.PermitKernels(peer, allowed))


@commands.command()
def allow(peer: PeerName, grant: Grant) -> None:
    """Let a borrower run kernels of its own. This weakens the memory limit and the zeroing of memory."""
    print(f"{_permit(peer, grant, True).name} may now send kernels.", flush=True)
    note(f"{formatting.KERNELS_WARNING} `neargpu deny` takes this back.")


@commands.command()
def deny(peer: PeerName, grant: Grant) -> None:
    """Take that back, from running programs too."""
    print(f"{_permit(peer, grant, False).name} may not send kernels.")


@commands.command()
def log(
    count: Annotated[int, typer.Option("--count", "-n", min=0, help="How many of the latest leases; 0 for all.")] = 50,
    as_json: AsJson = False,
) -> None:
    """Say who borrowed what from this machine, and when."""
    loans = node()(actions.GetLoans(count or None))
    if as_json:
        output.print_json(loans)
    elif loans:
        output.print_table([title.upper() for title in LOAN_COLUMNS], map(loan_row, reversed(loans)))
    else:
        print("Nobody has borrowed from this machine.")
