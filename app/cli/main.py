"""The `neargpu` command."""

import gc
import logging
import os
import sys
from pathlib import Path
from typing import Annotated

import typer

from .. import __version__
from ..api import actions, formatting
from ..control.client import Control
from ..environments.variables import ACTIVE, BORROWING, DEBUG, TARGET
from ..errors import AlreadyRunning, BadInput, Error, NotPaired
from ..protocol.addresses import split_target
from ..protocol.invitation import is_invitation
from ..protocol.limits import INVITATION_MINUTES, MAX_GRACE_S, WAKE_S
from ..store.running import BoundedLog
from ..system.shells import Syntax
from ..system.streams import prepare_streams, report_failure
from ..text import quoted
from . import cache, groups, lending, log, models, output, pairing, runs, setup, upkeep
from .common import UNIT, AsJson, PeerName, Port, node
from .output import note

app = typer.Typer(
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.add_typer(lending.commands)
app.add_typer(log.commands)
app.add_typer(groups.commands)
app.add_typer(runs.commands)
app.add_typer(models.commands)
app.add_typer(cache.commands)
app.add_typer(upkeep.commands)
app.add_typer(setup.commands)

On = Annotated[
    list[str] | None,
    typer.Option(metavar="TARGET", help="In place of the attached devices, once for each; any takes a free one."),
]
Python = Annotated[str | None, typer.Option(metavar="PATH", help="An interpreter or its environment.")]
Grace = Annotated[
    float | None, typer.Option(metavar="SECONDS", min=0, max=MAX_GRACE_S, help="How long to wait for a lost link.")
]
Wait = Annotated[bool, typer.Option("--wait", help="Queue for the device if it is busy.")]
Memory = Annotated[str | None, typer.Option(metavar="SIZE", help="What must be free on it, such as 8G.")]
Sync = Annotated[bool, typer.Option("--sync", help="Wait for every call, to pin an error to its line.")]
Deterministic = Annotated[
    bool, typer.Option("--deterministic", help="Use PyTorch's deterministic algorithms, here and on the lender.")
]


@app.callback(invoke_without_command=True)
def window(
    context: typer.Context,
    version: Annotated[bool, typer.Option("--version")] = False,
    tray: Annotated[bool, typer.Option("--tray", help="Start in the tray, or minimised where there is none.")] = False,
) -> None:
    """Lend and borrow GPUs on a local network. With no command, open the window."""
    if version:
        print(f"neargpu {__version__}")
        raise typer.Exit
    if ACTIVE in os.environ and context.invoked_subcommand not in ("run", "shell", "env"):
        for name in BORROWING:  # a node, a demo or a self-test that starts in `neargpu shell` borrows nothing by it
            os.environ.pop(name, None)
    if context.invoked_subcommand is None:
        from ..ui.launch import open_window

        open_window(Control(), tray)


@app.command()
def demo(
    headless: Annotated[bool, typer.Option("--headless", help="Print the report; open no window.")] = False,
) -> None:
    """Try it on this one machine, with real work and its report."""
    from .demo import run_demo

    run_demo(headless)


@app.command()
def serve(
    name: Annotated[str | None, typer.Option(help="What neighbours see. It is remembered.")] = None,
    port: Port = None,
    background: Annotated[bool, typer.Option("--background", hidden=True)] = False,
    tied: Annotated[bool, typer.Option("--tied", hidden=True)] = False,
) -> None:
    """Run the node in the foreground, with no window."""
    gc.disable()  # what is loaded now stays, so collecting it would only slow the start and stall a relayed call
    from ..node.node import serve as serve_node

    gc.freeze()
    gc.enable()
    handler = (BoundedLog if background else logging.StreamHandler)(sys.stderr)
    logging.basicConfig(format="%(asctime)s %(message)s", datefmt="%H:%M:%S", level=logging.ERROR, handlers=[handler])
    logging.getLogger("neargpu").setLevel(logging.DEBUG if os.environ.get(DEBUG) else logging.INFO)
    logging.getLogger("zeroconf").setLevel(logging.ERROR)  # it warns, with a traceback, whenever an address goes away
    try:
        serve_node(Control().home, name, port, background, tied)
    except AlreadyRunning as error:
        report_failure(str(error))
        sys.exit(error.EXIT_CODE if background else 1)


@app.command(name="quit")
def quit_node() -> None:
    """Stop the node. Shares and attachments return when it starts again."""
    print("Stopped." if Control().stop() else "No node was running.")


@app.command()
def gpus(as_json: AsJson = False) -> None:
    """List this machine's devices."""
    (output.print_json if as_json else output.print_gpus)(node()(actions.GetGpus()))


@app.command()
def peers(
    as_json: AsJson = False,
    add: Annotated[str | None, typer.Option(metavar="ADDRESS", help="Remember a peer that is not announced.")] = None,
    forget: Annotated[str | None, typer.Option(metavar="ADDRESS", help="Drop a remembered address.")] = None,
) -> None:
    """List the neighbours and their devices."""
    control = node()
    if add is not None:
        control(actions.AddAddress(add))
    if forget is not None:
        control(actions.ForgetAddress(forget))
    (output.print_json if as_json else output.print_peers)(control(actions.GetPeers()))


@app.command()
def status(as_json: AsJson = False) -> None:
    """Show shares, leases, attachments and pairings."""
    (output.print_json if as_json else output.print_status)(node()(actions.GetStatus(settled=True)))


@app.command()
def pair(
    peer: Annotated[list[str], typer.Argument(metavar="PEER|INVITATION")],
    mutual: Annotated[bool, typer.Option("--mutual", help="Also let it borrow whatever this machine shares.")] = False,
) -> None:
    """Pair with a lender, by six digits or by its invitation."""
    exchange = pairing.pair(node(), actions.StartPairing(" ".join(peer), mutual))  # an e-mail may have wrapped it
    outcome = "Paired" if exchange.new else "Already paired"
    name = quoted(exchange.peer, exchange.peer_id or "PEER")
    print(f"{outcome} with {exchange.peer}{', both ways' * mutual}. Next: `neargpu attach {name}`.")


@app.command()
def requests(as_json: Annotated[bool, typer.Option("--json", help="List recent requests as JSON.")] = False) -> None:
    """Answer a neighbour who asks to pair, waiting for one if need be."""
    if as_json:
        output.print_json(node()(actions.GetRequests()))
    else:
        done = pairing.answer_request(node())
        paired = f"Paired with {done.peer}, which may now borrow{', and lends in return' * done.mutual}."
        print(paired if done.group is None else f"Let {done.peer} into {done.group}.")


@app.command()
def invite(
    minutes: Annotated[int, typer.Option(help="How long it stays valid.")] = INVITATION_MINUTES,
    mutual: Annotated[bool, typer.Option("--mutual", help="Let it also be used with `pair --mutual`.")] = False,
) -> None:
    """Print an invitation that pairs one borrower with no code."""
    print(node()(actions.Invite(minutes, mutual)), flush=True)
    note(f"It works once, within {minutes} minutes: `neargpu pair INVITATION` on the borrower.")
    note(formatting.PAIRING_WARNING)


@app.command()
def unpair(peer: PeerName) -> None:
    """Forget a lender or a borrower. Its leases end at once."""
    print(formatting.unpaired(node()(actions.Unpair(peer))))


@app.command()
def attach(
    target: Annotated[str, typer.Argument(help="PEER, PEER/DEVICE, or an invitation. `local` is this machine.")],
) -> None:
    """Make a peer's device this machine's GPU."""
    control = node()
    if is_invitation(target):
        target = pairing.pair(control, actions.StartPairing(target)).peer_id or ""
    try:
        attached = control(actions.Attach(target))
    except NotPaired:
        if not (sys.stdin and sys.stdin.isatty()):
            raise
        pairing.pair(control, actions.StartPairing(split_target(target)[0]))
        attached = control(actions.Attach(target))
    print(f"Attached {attached.name} on {attached.peer} as {attached.alias}.")


@app.command()
def detach(target: Annotated[str | None, typer.Argument(help="PEER, PEER/DEVICE or cuda:N.")] = None) -> None:
    """Detach a device, or all of them. Running programs keep their leases."""
    detached = node()(actions.Detach(target))
    print("\n".join(f"Detached {each.name} on {each.peer}." for each in detached) or "Nothing was attached.")


@app.command()
def wake(
    peer: Annotated[list[str] | None, typer.Argument(metavar="[PEER]", help="The first attached by default.")] = None,
) -> None:
    """Wake a paired lender over the LAN, and wait until it answers."""
    control = node()
    note(f"Waiting up to {WAKE_S:.0f} s for it to answer...")
    print(f"{control(actions.Wake(' '.join(peer) if peer else None)).name} is awake.")


@app.command(context_settings={"allow_interspersed_args": False, "ignore_unknown_options": True})
def run(
    arguments: Annotated[list[str] | None, typer.Argument(metavar="COMMAND|SCRIPT|-m MODULE [ARGS]...")] = None,
    on: On = None,
    python: Python = None,
    report: Annotated[Path | None, typer.Option(metavar="FILE", help="Write the overhead report as JSON.")] = None,
    grace: Grace = None,
    sync: Sync = False,
    deterministic: Deterministic = False,
    wait: Wait = False,
    memory: Memory = None,
    quiet: Annotated[bool, typer.Option("--quiet", help="Print no summary.")] = False,
) -> None:
    """Run a command with the attached GPUs as "cuda" in every Python beneath it, and summarise the overhead."""
    from . import run as running

    if memory and memory[-1].isdigit() and arguments and UNIT.fullmatch(arguments[0]):  # its options have ended there
        raise BadInput(f"Write the size as one word: --memory {memory}{arguments[0]}.")
    options = running.Options(_targets(on), grace, sync, deterministic, wait, memory)
    running.run(arguments or [], options, python, report, quiet)


@app.command()
def shell(
    on: On = None,
    python: Python = None,
    grace: Grace = None,
    sync: Sync = False,
    deterministic: Deterministic = False,
    wait: Wait = False,
    memory: Memory = None,
) -> None:
    """Open a shell in which every Python has the attached GPUs as "cuda"."""
    from . import run as running

    running.shell(running.Options(_targets(on), grace, sync, deterministic, wait, memory), python)


@app.command()
def env(
    syntax: Annotated[Syntax | None, typer.Option("--format", help="The default is your shell's.")] = None,
    as_json: AsJson = False,
    on: On = None,
    grace: Grace = None,
    sync: Sync = False,
    deterministic: Deterministic = False,
    wait: Wait = False,
    memory: Memory = None,
) -> None:
    """Print the variables that do what `neargpu shell` does, for an IDE or this shell."""
    from . import run as running

    running.env(running.Options(on or [], grace, sync, deterministic, wait, memory), syntax, as_json)


def _targets(on: list[str] | None) -> list[str]:
    """Beneath `neargpu shell --on`, that choice is the default."""
    return on or (os.environ.get(ACTIVE, "").strip().splitlines() if os.environ.get(TARGET) else [])


def main() -> None:
    prepare_streams()
    try:
        app(prog_name="neargpu")
    except Error as error:
        report_failure(str(error))
        sys.exit(1)
