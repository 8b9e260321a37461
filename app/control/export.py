"""Writes a borrowed device's live figures to a file: the last minute, second by second, and the program's report."""

import datetime
import statistics
from collections import defaultdict
from pathlib import Path
from typing import Any

import msgspec

from ..api.records import Peer, Snapshot
from ..api.report import Parts
from ..errors import BadInput
from ..system import expanded
from .tables import as_csv, write_export

EXPORT_VERSION = 1

_PROBED = ("rtt_median_ms", "rtt_p99_ms", "utilization", "memory_used")
_RATES = ("bytes_up_per_s", "bytes_down_per_s", "calls_per_s", "waits_per_s")
_TOTALS = ("wall_s", "overhead", *(f"{part}_s" for part, _ in Parts().items()), "longest_wait_site")
_POOLED = ("pool_total", "pool_finished", "pool_done_here", "pool_share_here", "pool_busy_s_here", "pool_state_here")


def _record(snapshot: Snapshot, peer: Peer, device: str) -> dict[str, Any]:
    now, key = snapshot.time, (peer.id, device)
    activity = next((each for each in snapshot.activity if (each.peer_id, each.device) == key), None)
    seconds: dict[int, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    probes, traffic = snapshot.samples.get(f"{peer.id}/{device}", []), activity.traffic if activity else []
    for names, series in ((_PROBED, probes), (_RATES, traffic)):
        for age_s, *values in map(msgspec.structs.astuple, series):
            for name, value in zip(names, values, strict=True):
                seconds[int(now - age_s)][name] += [] if value is None else [value]
    samples = [
        {"time": datetime.datetime.fromtimestamp(second).astimezone().isoformat()}
        | {name: round(statistics.mean(seen[name]), 3) if seen[name] else None for name in (*_PROBED, *_RATES)}
        for second, seen in sorted(seconds.items())
    ]
    pools = [pool for pool in snapshot.status.pools if key in [(each.peer_id, each.device) for each in pool.devices]]
    return {
        "version": EXPORT_VERSION,
        "peer": peer.name,
        "device": device,
        "program": activity.program if activity else None,
        "report": activity.report if activity else None,
        "test_drive": next((each for each in snapshot.trials if (each.peer_id, each.device) == key), None),
        "pool": pools[-1] if pools else None,
        "samples": samples,
    }


def _as_csv(record: dict[str, Any], peer: Peer) -> bytes:
    names = {name: record[name] for name in ("peer", "device", "program")}
    rows = [sample | names for sample in record["samples"]]
    if report := record["report"]:
        site = report.wait_sites[0].site if report.wait_sites else None
        rows[-1] |= zip(_TOTALS, [report.wall_s, report.overhead, *report.seconds.values(), site], strict=True)
    if pool := record["pool"]:
        here = next(each for each in pool.devices if (each.peer_id, each.device) == (peer.id, record["device"]))
        rows[-1] |= zip(
            _POOLED, [pool.total, pool.finished, here.done, here.share, here.busy_s, here.state], strict=True
        )
    return as_csv(["time", *names, *_PROBED, *_RATES, *_TOTALS, *_POOLED], rows)


def export(snapshot: Snapshot, peer: Peer, device: str, path: Path) -> None:
    """Write a device's figures to `path`, whose suffix chooses the format."""
    path, suffix = expanded(path), path.suffix.lower()
    if suffix not in (".csv", ".json"):
        raise BadInput(f"{path.name} ends in neither .csv nor .json. Add the one that you want.")
    record = _record(snapshot, peer, device)
    if not record["samples"]:
        raise BadInput(f"There are no figures for {peer.name} from the last minute. Check that it is sharing.")
    content = _as_csv(record, peer) if suffix == ".csv" else msgspec.json.format(msgspec.json.encode(record)) + b"\n"
    write_export(path, content)
