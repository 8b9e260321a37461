"""Writes figures to a file, with their report: a borrowed device's last minute, or the whole of a run."""

import datetime
import statistics
from collections import defaultdict
from pathlib import Path
from typing import Any

import msgspec

from ..api.records import Peer, Snapshot
from ..api.report import Parts, Report
from ..errors import BadInput
from ..store.runs import Rates, RunFigures, RunRecord
from ..system import expanded
from .tables import as_csv, write_export

EXPORT_VERSION = 1

_PROBED = ("rtt_median_ms", "rtt_p99_ms", "utilization", "memory_used")
_RATES = ("bytes_up_per_s", "bytes_down_per_s", "calls_per_s", "waits_per_s")
_TOTALS = ("wall_s", "overhead", *(f"{part}_s" for part in Parts() if part != "outage"), "longest_wait_site")
_ADDED = ("outage_s",)  # last, so that the other columns keep their places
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


def _totals(report: Report) -> dict[str, object]:
    site = report.wait_sites[0].site if report.wait_sites else None
    parts = {f"{part}_s": seconds for part, seconds in report.seconds.items()}
    return {"wall_s": report.wall_s, "overhead": report.overhead, **parts, "longest_wait_site": site}


def _as_csv(record: dict[str, Any], peer: Peer) -> bytes:
    names = {name: record[name] for name in ("peer", "device", "program")}
    rows = [sample | names for sample in record["samples"]]
    if report := record["report"]:
        rows[-1] |= _totals(report)
    if pool := record["pool"]:
        here = next(each for each in pool.devices if (each.peer_id, each.device) == (peer.id, record["device"]))
        rows[-1] |= zip(
            _POOLED, [pool.total, pool.finished, here.done, here.share, here.busy_s, here.state], strict=True
        )
    return as_csv(["time", *names, *_PROBED, *_RATES, *_TOTALS, *_POOLED, *_ADDED], rows)


def _wants_csv(path: Path) -> bool:
    if (suffix := path.suffix.lower()) not in (".csv", ".json"):
        raise BadInput(f"{path.name} ends in neither .csv nor .json. Add the one that you want.")
    return suffix == ".csv"


def _as_json(record: dict[str, Any]) -> bytes:
    return msgspec.json.format(msgspec.json.encode(record)) + b"\n"


def export(snapshot: Snapshot, peer: Peer, device: str, path: Path) -> None:
    """Write a device's figures to `path`, whose suffix chooses the format."""
    wants_csv, record = _wants_csv(path), _record(snapshot, peer, device)
    if not record["samples"]:
        raise BadInput(f"There are no figures for {peer.name} from the last minute. Check that it is sharing.")
    write_export(expanded(path), _as_csv(record, peer) if wants_csv else _as_json(record))


def export_run(run: RunRecord, figures: RunFigures, path: Path) -> None:
    wants_csv, samples = _wants_csv(path), [each._asdict() for each in figures.rates()]
    if figures.report is None or not samples:
        raise BadInput(f"{run.title} has no figures, since it has not used a device.")
    if wants_csv:
        rows = [sample | {"program": run.title} for sample in samples]
        rows[-1] |= _totals(figures.report)
        content = as_csv([*Rates._fields, "program", *_TOTALS, *_ADDED], rows)
    else:
        content = _as_json({"version": EXPORT_VERSION, "run": run, "report": figures.report, "samples": samples})
    write_export(expanded(path), content)
