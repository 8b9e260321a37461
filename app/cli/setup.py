"""The commands that fit NearGPU into this system: autostart, firewall, and those that the installer calls."""

import getpass
import sys
from importlib import import_module
from typing import Annotated

import typer

from .. import __version__
from ..api.actions import GetStatus
from ..control.client import Control
from ..errors import NoNode, SetupError
from ..store.choices import Choices
from ..store.settings import Settings
from .common import AsJson, node
from .output import note, print_json, print_table

commands = typer.Typer()
# A newer installer calls these in an older installation, so they only ever gain keys.
for_installer = typer.Typer()
commands.add_typer(for_installer, name="setup", hidden=True)


@commands.command()
def autostart(
    at_login: Annotated[
        bool | None, typer.Option("--login/--no-login", help="Open the window in the tray when you log in.")
    ] = None,
    at_boot: Annotated[
        bool | None, typer.Option("--boot/--no-boot", help="Run the node from systemd, with nobody logged in.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Show or change when NearGPU starts by itself. It then shares what it shared before."""
    from ..system import boot, login

    if at_boot is not None:
        boot.start_at_boot(at_boot)
    if at_login is not None:
        login.start_at_login(at_login)
    now = {"login": login.starts_at_login(), "boot": boot.starts_at_boot()}
    if as_json:
        print_json(now)
    else:
        print_table(["STARTS AT", ""], [(when, "yes" if starts else "no") for when, starts in now.items()])
    if now["boot"] and not boot.lingers():
        note(f"For now it runs only while you are logged in. Run `sudo loginctl enable-linger {getpass.getuser()}`.")
    if at_boot and not boot.unit_runs():
        control = Control()
        if control.running():
            note("A node runs already. To hand over to systemd now: `neargpu quit && systemctl --user start neargpu`.")
        else:
            note("It has started." if boot.start_unit() else "It will start at the next boot.")
        if not Choices.load(control.home).shares:
            note("Nothing is shared yet. Run `neargpu share` once, and `neargpu invite` for each borrower.")


@commands.command()
def firewall() -> None:
    """Print the commands that let neighbours through this machine's firewall. None is run."""
    from ..system.firewall import MDNS_PORT, own_firewall_command, unblocking_command

    if not (port := Settings.load(Control().home).port):
        raise SetupError("The port is 0, so it changes at each start. Choose one: `neargpu settings --port 24816`.")
    where = " in an administrator's terminal" if sys.platform == "win32" else ""
    note(f"To lend on TCP port {port}, and to hear announcements on UDP port {MDNS_PORT}, run{where}:")
    rules = [unblocking_command(), own_firewall_command(port, "tcp"), own_firewall_command(MDNS_PORT, "udp")]
    print("\n".join(dict.fromkeys(filter(None, rules))))


@for_installer.command()
def state() -> None:
    """Say what is running, and start nothing."""
    from ..store.window import window_is_open
    from ..system.boot import unit_runs

    control = Control()
    try:
        leases: int | None = len(control(GetStatus(), 10).leases)
    except NoNode:
        leases = None
    running = {"node": leases is not None, "unit": unit_runs(), "window": window_is_open(control.home)}
    print_json({"home": str(control.home), "leases": leases or 0, **running})


@for_installer.command()
def check() -> None:
    """Fail unless the node and a worker can load. Say what else this machine should have."""
    from ..devices.builds import for_any_machine, why_no_pytorch
    from ..system.firewall import has_firewall
    from ..system.libraries import lacking_for_qt

    for module in ("node.node", "worker.engines.arrays.engine"):
        import_module(f"neargpu.{module}")
    advice = {"window": lacking_for_qt(), "firewall": has_firewall(), "pytorch": why_no_pytorch()}
    print_json({"version": __version__, "packages": for_any_machine(), **advice})


@for_installer.command()
def launcher() -> None:
    from ..system.launchers import add_launcher

    print_json([str(path) for path in add_launcher(__version__)])


@for_installer.command()
def resume(unit: Annotated[bool, typer.Option("--unit")] = False) -> None:
    """Start the node again, in the way that it ran before."""
    from ..system.boot import start_unit

    if not (unit and start_unit()):
        node()
