"""The commands that measure, diagnose and set up: bench, dismiss, predict, export, doctor, selftest and others."""

import json
import sys
import textwrap
import time
from pathlib import Path
from typing import Annotated

import msgspec
import typer

from ..api import actions, formatting, records
from ..api.formatting import forecast, trial_rows, trial_verdict
from ..api.report import REPORT_VERSION, Report
from ..control.client import Control
from ..errors import BadInput, SetupError
from ..protocol.devices import ARRAYS, LLAMA, TORCH, WEBGPU, find_device
from ..store.outputs import checked_output
from ..store.targets import resolve_target
from ..system import expanded
from ..system.streams import printable_json
from ..text import folded, listed
from .common import AsJson, DeviceName, node
from .output import note, print_json, print_table

commands = typer.Typer()

Target = Annotated[str | None, typer.Argument(metavar="[TARGET]", help="The first attached device by default.")]
InSteps = Annotated[bool, typer.Option("--progress", help="Print a line of JSON at each step.")]

_POLL_S = 0.2
_ENGINES = {"llama.cpp": LLAMA, "pytorch": TORCH, "cupy": ARRAYS} | {
    name: name for name in (LLAMA, TORCH, ARRAYS, WEBGPU)
}
_BYTES_PER_MBIT = 0.95e6 / 8  # less the packets' headers


@commands.command()
def identity(
    new: Annotated[bool, typer.Option("--new", help="Make a new one, and forget every pairing here.")] = False,
    keep: Annotated[bool, typer.Option("--keep", help="This home was moved or restored, and is the only one.")] = False,
) -> None:
    """Show this machine's id, or settle it after its home has been copied."""
    if new and keep:
        raise BadInput("Give --new or --keep, not both.")
    control = node()
    status = control(actions.GetStatus())
    if new:
        if status.pairings and not status.identity_problem:
            typer.confirm(
                f"This home is not known to be a copy. {formatting.NEW_IDENTITY} Go on?", err=True, abort=True
            )
        status = control.renew_identity()
        note(
            "Pair this machine afresh. If it has the other one's name too, give it its own: `neargpu settings --name`."
        )
    elif keep:
        control(actions.SettleIdentity(new=False))
        status = control(actions.GetStatus())
    print(f"{status.name} has the id {status.id}.", *filter(None, [status.identity_problem]))


@commands.command()
def bench(
    target: Target = None,
    as_json: AsJson = False,
    progress: InSteps = False,
    report: Annotated[
        Path | None, typer.Option(metavar="FILE", help="From `run --report`: predict that program's time on this link.")
    ] = None,
) -> None:
    """Test-drive a borrowed device: latency, link speed, checks of its results, and its measured speed."""
    from ..client.checks.drive import test_drive

    shown, recorded = 0, None if report is None else _read_report(report)
    for trial in test_drive(target):
        if progress:
            print(printable_json(msgspec.json.encode(trial)), flush=True)
        elif as_json and trial.failure:
            print_json(trial)
        elif not as_json:
            known = [(title, words) for title, words in trial_rows(trial).items() if words]
            for title, words in known[shown:]:
                print(f"{title:<20}{words}", flush=True)
            shown = len(known)
    link = (trial.round_trip_ms or 0) / 1000, trial.up_bytes_per_s or 1, trial.down_bytes_per_s
    predicted_s = recorded.predict(*link) if recorded else None
    if as_json and not progress:
        print_json(msgspec.structs.asdict(trial) | ({"predicted_s": predicted_s} if recorded else {}))
    elif not progress:
        print(trial_verdict(trial))
        if recorded and predicted_s is not None:
            print(f"That program took {recorded.wall_s:,.1f} s. {forecast(recorded, predicted_s, 'this link')}")


@commands.command()
def dismiss(target: Annotated[str, typer.Argument(help="PEER or PEER/DEVICE.")]) -> None:
    """Drop the warning that a failed check has left on a lender's device."""
    dismissed = node()(actions.DismissWarnings(target))
    print("\n".join(f"Dismissed the warning about {each.name}." for each in dismissed) or "There was no warning.")


def _read_report(path: Path) -> Report:
    """Take a report, or an export that holds one."""
    try:
        record = json.loads(expanded(path).read_bytes())
        report = msgspec.convert(record.get("report") or record, Report)
    except OSError as error:
        raise BadInput(f"Cannot read {path}: {error.strerror}.") from None
    except (ValueError, AttributeError, RecursionError, msgspec.MsgspecError) as error:
        raise BadInput(f"{path} is not an overhead report ({error}). Make one with `neargpu run --report`.") from None
    if report.version > REPORT_VERSION:
        raise BadInput(f"{path} is from a newer NearGPU. Update this one, or record the run again.")
    return report


@commands.command()
def predict(
    report: Annotated[Path, typer.Argument(help="From `neargpu run --report`.")],
    ms: Annotated[float, typer.Option(min=0, max=1e6, help="The other link's round trip, in milliseconds.")],
    mbit: Annotated[float, typer.Option(min=0.001, max=1e9, help="Its speed, in Mbit/s.")],
    as_json: AsJson = False,
) -> None:
    """Predict how long a recorded run would take over another link."""
    recorded = _read_report(report)
    seconds = recorded.predict(ms / 1000, mbit * _BYTES_PER_MBIT)
    if as_json:
        print_json({"wall_s": recorded.wall_s, "predicted_s": seconds})
    else:
        print(f"It took {recorded.wall_s:,.1f} s. {forecast(recorded, seconds, f'{mbit:g} Mbit/s and {ms:g} ms')}")


@commands.command()
def export(file: Annotated[Path, typer.Argument(help="Ending in .csv or .json.")], target: Target = None) -> None:
    """Write a borrowed device's figures from the last minute, and the latest program's report."""
    from ..control.export import export as write

    marks = ["time,peer,device,program,"] if file.suffix.lower() == ".csv" else ['"peer"', '"program"', '"report"']
    checked_output(file, "an export", *marks)
    lender, wanted = resolve_target(Control().home, target)
    control = node()
    attached = [each.device for each in control(actions.GetStatus(settled=True)).attached if each.peer_id == lender.id]
    snapshot = control(actions.GetSnapshot())
    peer = next(peer for peer in snapshot.peers if peer.id == lender.id)
    device = find_device(peer.devices, wanted)
    write(snapshot, peer, device.id if device else next(iter(attached), wanted or ""), file)
    print(f"Wrote {file}.")


@commands.command()
def doctor(
    peer: Annotated[list[str] | None, typer.Argument(metavar="[PEER]", help="A name, an id or an address.")] = None,
    as_json: AsJson = False,
) -> None:
    """Say why the list is empty, or why a peer cannot be used. The exit code is 1 if a problem is found."""
    findings = node()(actions.Diagnose(" ".join(peer) if peer else None))
    if as_json:
        print_json(findings)
    for finding in () if as_json else findings:
        first, rest = f"{finding.level:<9}", " " * 9
        print(textwrap.fill(finding.text, 110, initial_indent=first, subsequent_indent=rest, break_on_hyphens=False))
        if finding.command:
            print(f"{rest}  {finding.command}")
    raise typer.Exit(any(finding.level == "problem" for finding in findings))


@commands.command()
def selftest(
    device: DeviceName = None,
    report: Annotated[Path | None, typer.Option(metavar="FILE", help="Where to save the report.")] = None,
    as_json: AsJson = False,
    progress: InSteps = False,
) -> None:
    """Lend a device to this machine alone, and compare its results with direct use and with the CPU."""
    from .selftest import run_selftest

    raise typer.Exit(not run_selftest(device, report, as_json, progress))


@commands.command()
def install(
    device: DeviceName = None,
    only: Annotated[str | None, typer.Option(metavar="ENGINE,...", help="Of llama.cpp, PyTorch, CuPy, WebGPU.")] = None,
) -> None:
    """Install the engines that a device lacks, into a folder of NearGPU's own."""
    names = [folded(name) for name in (only or "").split(",") if name.strip()]
    if unknown := [name for name in names if name not in _ENGINES]:
        raise BadInput(f"There is no engine {unknown[0]!r}. There are llama.cpp, PyTorch, CuPy and WebGPU.")
    control = node()
    installation: records.Installation | None = control(
        actions.InstallEngines(device, [_ENGINES[name] for name in names])
    )
    said, tenths = None, 0
    try:
        while installation is not None and installation.state == "running":
            if installation.step != said:
                note(said := installation.step)
            if installation.share is not None and sys.stderr.isatty():
                print(f"{installation.share:4.0%}", end="\r", file=sys.stderr, flush=True)
            elif tenths != (tenths := int(10 * (installation.share or 0))) and tenths:
                note(f"{tenths}0%")
            time.sleep(_POLL_S)
            installation = control(actions.GetInstallation())
    except KeyboardInterrupt:
        control(actions.CancelInstallation())
        raise
    if installation is None or installation.state != "done":
        raise SetupError(installation.step if installation else "The node restarted. Run `neargpu install` again.")
    print(installation.step)
    for each in control(actions.GetGpus()):
        if each.id == installation.device:
            print(f"{each.name} can now run {listed(each.libraries(each.engines))}.")
            if each.problem:
                print(f"{each.problem}.")


@commands.command()
def settings(
    name: Annotated[str | None, typer.Option(help="What neighbours see.")] = None,
    port: Annotated[str | None, typer.Option(metavar="NUMBER", help="The TCP port to lend on.")] = None,
    interfaces: Annotated[str | None, typer.Option(metavar="NAME,...", help="The networks to use, or all.")] = None,
    worker_python: Annotated[str | None, typer.Option(metavar="PATH", help="The environment with the engines.")] = None,
    llama_server: Annotated[str | None, typer.Option(metavar="PATH", help="llama.cpp's server, for models.")] = None,
    as_json: AsJson = False,
) -> None:
    """Show or change the settings, with no restart. An empty value restores the default."""
    names = None
    if interfaces is not None:
        names = [] if folded(interfaces) == "all" else [each for each in interfaces.split(",") if each.strip()]
    worker_python, llama_server = (  # the node has another working folder
        str(Path(path).absolute()) if path and Path(path).exists() else path for path in (worker_python, llama_server)
    )
    change = actions.ChangePreferences(name, port, names, worker_python, llama_server=llama_server)
    now = node()(actions.GetPreferences()) if change == actions.ChangePreferences() else node()(change)
    if as_json:
        print_json(now)
        return
    networks = ", ".join(now.interfaces) or f"all ({', '.join(now.available)})"
    rows = {
        "name": now.name,
        "port": str(now.port),
        "interfaces": f"only {now.confined_to}, by NEARGPU_INTERFACE" if now.confined_to else networks,
        "worker-python": now.worker_python or "NearGPU's own",
        "llama-server": now.llama_server or "none",
    }
    print_table(["SETTING", "VALUE"], rows.items())
