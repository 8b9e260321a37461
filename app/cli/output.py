"""How the command line prints. Text from peers is never read as markup."""

import sys
from collections.abc import Iterable, Sequence

import msgspec
from rich.cells import cell_len, set_cell_size

from ..api import formatting
from ..api.formatting import MISSING_GPU
from ..api.records import Lease, Peer, Status
from ..protocol.devices import Device
from ..protocol.times import format_duration
from ..sizes import format_size
from ..system.streams import printable_json
from ..text import quoted

UNKNOWN = "unknown"


def note(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def print_json(value: object) -> None:
    print(printable_json(msgspec.json.format(msgspec.json.encode(value))))


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Print aligned columns. Cells are never cut or wrapped, so that ids and addresses can be copied."""
    table = [header, *rows]
    widths = [max(map(cell_len, column)) for column in zip(*table, strict=True)]
    for row in table:
        print("  ".join(map(set_cell_size, row, widths)).rstrip())


def _memory(device: Device) -> str:
    if device.memory_total is None or device.memory_free is None:
        return UNKNOWN
    return f"{format_size(device.memory_free)} of {format_size(device.memory_total)}"


def _load(device: Device) -> str:
    return UNKNOWN if device.utilization is None else f"{device.utilization:.0f}%"


def _measured(peer: Peer, device: Device) -> str:
    checked = peer.checked(device)
    return formatting.speed(checked.flops) if checked and checked.flops else UNKNOWN


def problem_of(device: Device) -> str:
    return f"{device.problem}." + (f" Run `neargpu install {device.id}`." if device.installable else "")


def _lease(lease: Lease) -> str:
    held = f"memory {UNKNOWN}" if lease.memory_used is None else format_size(lease.memory_used)
    state = "" if lease.state == "borrowing" else f", {lease.state}"
    model = f", for {lease.model}" if lease.model else ""
    state += "" if lease.notice_s is None else f", ends in {format_duration(lease.notice_s)}"
    program = f", running {lease.program}" if lease.program else ""
    return f"{lease.id}  {lease.peer} on {lease.device}{model}{program}, {held}, {lease.age_s:.0f} s{state}"


def print_gpus(devices: list[Device]) -> None:
    print_table(
        ["DEVICE", "NAME", "FREE MEMORY", "LOAD", "ENGINES"],
        ([each.id, each.name, _memory(each), _load(each), ", ".join(each.engines) or "none"] for each in devices),
    )
    for device in devices:
        if device.problem:
            print(f"{device.id}: {problem_of(device)}")


def print_peers(peers: list[Peer]) -> None:
    if not peers:
        print("Nobody nearby is sharing. If someone should be, add their address: `neargpu peers --add ADDRESS`.")
        print("`neargpu doctor` names the likely causes.")
        return
    rows = []
    for peer in peers:
        path = f"{peer.address} via {peer.interface}" if peer.interface else peer.address or UNKNOWN
        latency = ("asleep" if peer.asleep else "offline") if peer.rtt_ms is None else f"{peer.rtt_ms:.2f} ms"
        about = [
            peer.name,
            peer.id or UNKNOWN,
            path,
            latency,
            ("group" if peer.by_group else "yes") if peer.paired else "no",
        ]
        devices = [
            [each.id, each.name, _measured(peer, each), formatting.usable(each), _load(each), formatting.room(each)]
            for each in peer.devices
        ]
        rows += [about + device for device in devices or [[""] * 6]]
    header = "PEER", "ID", "ADDRESS", "ROUND TRIP", "PAIRED", "DEVICE", "NAME", "MEASURED", "FREE MEMORY", "LOAD"
    print_table([*header, "PLACES"], rows)
    for peer in peers:
        for device in peer.devices:
            if lines := formatting.users(device):
                print(f"{device.name} on {peer.name}. {'. '.join(lines)}.")
        if peer.problem:
            print(peer.problem)
        for each in peer.checks:
            if said := formatting.warnings(each):
                target = quoted(f"{peer.name}/{each.device}", peer.id or "PEER")
                print(f"{each.name} on {peer.name}: {' '.join(said)} `neargpu dismiss {target}` drops this warning.")


def print_status(status: Status) -> None:
    print(f"{status.name} (id {status.id}) at {', '.join(status.addresses)}")
    sections = {
        "Shared": [
            f"{each.id}  {each.name}: {each.terms}{' (paused now)' if each.paused else ''}" for each in status.shared
        ],
        "Leases": [_lease(each) for each in status.leases],
        "Attached": [
            f"{each.alias}  {each.name} on {each.peer}{'' if each.online else ' (not available)'}"
            for each in status.attached
        ],
        "Paired": [
            f"{each.id}  {each.name}, as a {each.role}{' by a group' * each.by_group}"
            + " that may send kernels" * bool(each.kernels)
            for each in status.pairings
        ],
    }
    for title, lines in sections.items():
        print(f"{title}:" + ("".join(f"\n  {line}" for line in lines) or " none"))
    for pool in status.pools:
        print(f"Pool of {pool.program}: {formatting.pool_progress(pool)}, {formatting.pool_standing(pool)}")
        print("\n".join(f"  {formatting.pool_device(each)}" for each in pool.devices))
    if status.problem:
        print(f"Not on offer: {status.problem}")
    if status.identity_problem and status.identity_problem != status.problem:
        print(status.identity_problem)
    if status.missing:
        print(f"{MISSING_GPU} `neargpu unshare` ends that.")
    for device in status.shared:
        if device.room and (device.room.waiting or device.room.closed):
            print(f"{device.id}: {'. '.join(formatting.users(device))}.")
        if device.problem:
            print(f"{device.id if device.engines else 'Not on offer'}: {problem_of(device)}")
        if device.sandbox and not device.sandbox.agreed:
            print(f"Not on offer: {device.sandbox} To agree to that, run `neargpu share {device.id}`.")
        elif device.sandbox:
            print(f"{device.id}: {device.sandbox}")
