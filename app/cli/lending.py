"""The owner's commands: share, unshare, end, allow and deny."""

import sys
from typing import Annotated

import typer

from ..api import actions, formatting, records
from ..control.client import SHARE_S, Control
from ..errors import BadInput, NeedsConsent
from ..protocol.devices import Device, find_device
from ..protocol.terms import GAPS, OWN_SERVER, OWN_SERVER_RISK, parse_server
from ..protocol.times import format_duration, is_time_unit, parse_duration
from ..text import counted, folded
from . import output
from .common import UNIT, PeerName, Port, node
from .output import note

commands = typer.Typer()

DeviceWords = Annotated[list[str] | None, typer.Argument(metavar="[DEVICE]", help="As `neargpu gpus` lists it.")]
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


def _with_time_units(words: list[str], values: list[str | None]) -> tuple[list[str], list[str | None]]:
    """Do the same for `--idle 5 min`."""
    bare = [at for at, value in enumerate(values) if value and value[-1].isdigit() and value.strip() != "0"]
    if len(units := [word for word in words if bare and is_time_unit(word)]) != len(bare) or len({*units}) > 1:
        return words[: 0 if units else None], values  # and the first that lacks its unit is refused
    rest = [word for word in words if word not in units]
    return rest, [f"{value}{units[0]}" if at in bare else value for at, value in enumerate(values)]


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
    words: DeviceWords = None,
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
    away: Annotated[
        str | None, typer.Option(metavar="TIME", help="How long a vanished borrower's work is kept: 15m.")
    ] = None,
    idle: Annotated[
        str | None, typer.Option(metavar="TIME", help="When an idle program makes way for another: 15m, or never.")
    ] = None,
    hours: Annotated[
        str | None, typer.Option("--hours", metavar="WHEN", help='Such as "Mon-Fri 18:00-08:00; Sat-Sun", or always.')
    ] = None,
    group: Annotated[bool | None, typer.Option("--group/--no-group", help="Lend it to this machine's groups.")] = None,
    agree: Annotated[bool, typer.Option("--agree", help="Share even if the sandbox has gaps on this machine.")] = False,
    port: Port = None,
) -> None:
    """Offer the best device, or a named one, to the network. On a shared device, change the terms that are given."""
    words, (away, idle) = _with_time_units(words or [], [away, idle])
    device, (memory, host_memory, compute) = _with_units(words, [memory, host_memory, compute])
    control = node()
    asked = actions.Share(device, memory, port, None, leases, host_memory, compute, pause, [*GAPS] if agree else [])
    asked.away, asked.idle, asked.hours, asked.group = away, idle, hours, group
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
    if (
        shared.terms
        and shared.terms.group
        and (names := [each.name for each in control(actions.GetSnapshot(False)).groups if each.members])
    ):
        print(f"Every member of {' and '.join(names)} may borrow it. `--no-group` keeps it from them.")
    print("When a neighbour asks to pair, answer with `neargpu requests`.")


@commands.command()
def unshare(
    words: DeviceWords = None,
    after: Annotated[
        str | None, typer.Option(metavar="TIME", help="Warn its programs, and give them so long, such as 5m.")
    ] = None,
    drain: Annotated[bool, typer.Option("--drain", help="Admit nobody new, and stop when the work is done.")] = False,
) -> None:
    """Stop sharing a device, or all of them. Without an option, its leases end at once."""
    words, (after,) = _with_time_units(words or [], [after])
    device, after_s = " ".join(words) or None, None if after is None else parse_duration(after)
    control, gently = node(), bool(drain if after_s is None else after_s)
    running = len(control(actions.GetStatus()).leases) if gently else 0
    if not (names := ", ".join(control(actions.Unshare(device, after_s, gently)))):
        print(f"{device} was not shared." if device else "Nothing was shared.")
    elif not running:
        print(f"Stopped sharing {names}.")
    else:
        latest = f", or in {format_duration(after_s)}, as they have been told" if after_s else ""
        print(f"{names} admits nobody new. Sharing stops when its programs are done{latest}.")
        print(
            f"`neargpu status` lists {counted(running, 'lease')}, `neargpu unshare` stops now, `neargpu share` goes on."
        )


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
