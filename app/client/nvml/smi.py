"""The program that stands in for `nvidia-smi`: its table, `-L` and `--query-gpu`."""

import argparse
import contextlib
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import NoReturn

from ...errors import BadInput, Error
from ...protocol.devices import Device
from ...store.files import home
from ...store.targets import resolve_target
from .figures import active_targets, device_figures, fresh_peers

_SERVES = "This is NearGPU's nvidia-smi. It has the table, -L, --query-gpu=FIELDS --format=csv, -i and -l."


@dataclass(frozen=True)
class Row:
    index: int
    count_of_all: int
    lender: str
    device: Device


def _mebibytes(size: int | None) -> int | None:
    return None if size is None else size // 2**20


_FIELDS: dict[str, tuple[str, Callable[[Row], object]]] = {
    "timestamp": ("", lambda row: f"{time.strftime('%Y/%m/%d %H:%M:%S')}.{int(time.time() % 1 * 1000):03}"),
    "index": ("", lambda row: row.index),
    "count": ("", lambda row: row.count_of_all),
    "name": ("", lambda row: row.device.name.replace(",", "")),
    "uuid": ("", lambda row: row.device.uuid),
    "memory.total": ("MiB", lambda row: _mebibytes(row.device.memory_total)),
    "memory.used": ("MiB", lambda row: _mebibytes(row.device.memory_used)),
    "memory.free": ("MiB", lambda row: _mebibytes(row.device.memory_free)),
    "utilization.gpu": ("%", lambda row: None if (load := row.device.utilization) is None else round(load)),
}
_ALIASES = {"gpu_name": "name", "gpu_uuid": "uuid"}
# The fields that no lender tells, up to their first dot, with their units.
_UNKNOWN = {"memory": "MiB", "utilization": "%", "fan": "%", "power": "W", "enforced": "W", "clocks": "MHz"}
_UNKNOWN |= dict.fromkeys(
    """driver_version vbios_version compute_cap compute_mode serial gpu_serial gpu_bus_id pci pcie pstate temperature
    display_active display_mode persistence_mode accounting driver_model inforom gom ecc retired_pages encoder mig
    clocks_throttle_reasons clocks_event_reasons""".split(),
    "",
)


def _field(name: str) -> tuple[str, Callable[[Row], object]]:
    if name in _FIELDS:
        return _FIELDS[name]
    if (family := name.partition(".")[0]) in _UNKNOWN:
        return _UNKNOWN[family], lambda row: None
    raise BadInput(f'Field "{name}" is not a valid field to query. These have values: {", ".join(_FIELDS)}.')


def _cell(row: Row, name: str, units: bool = True, unknown: str = "N/A") -> str:
    unit, read = _field(name)
    return unknown if (value := read(row)) is None else f"{value} {unit}" if unit and units else str(value)


def _query(rows: list[Row], fields: str, form: set[str]) -> list[str]:
    if "csv" not in form or form - {"csv", "noheader", "nounits"}:
        raise BadInput("--query-gpu needs --format=csv. Add noheader or nounits after a comma.")
    names = [_ALIASES.get(name, name) for name in fields.replace(" ", "").split(",")]
    header = ", ".join(f"{name} [{unit}]" if (unit := _field(name)[0]) else name for name in names)
    lines = [", ".join(_cell(row, name, "nounits" not in form, "[N/A]") for name in names) for row in rows]
    return lines if "noheader" in form else [header, *lines]


def _listed(row: Row) -> str:
    kind = "GPU" if row.device.is_gpu else "CPU"
    return f"{kind} {row.index}: {row.device.name} on {row.lender} (UUID: {_cell(row, 'uuid')})"


def _table(rows: list[Row]) -> list[str]:
    cells = [("Device", "Name", "Lender", "Memory-Usage", "Util")]
    for row in rows:
        memory = f"{_cell(row, 'memory.used')} / {_cell(row, 'memory.total')}"
        cells.append((str(row.index), row.device.name, row.lender, memory, _cell(row, "utilization.gpu")))
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    rule = f"+-{'-+-'.join('-' * width for width in widths)}-+"
    header, *lines = (f"| {' | '.join(map(str.ljust, each, widths))} |" for each in cells)
    return ["NearGPU: borrowed devices    Driver Version: N/A    CUDA Version: N/A", rule, header, rule, *lines, rule]


def _rows(chosen: str | None) -> list[Row]:
    targets, peers = active_targets() or [resolve_target(home(), None)], fresh_peers()
    rows = [Row(index, len(targets), each[0].name, device_figures(each, peers)) for index, each in enumerate(targets)]
    by_name = {name: row for row in rows for name in (row.device.uuid, str(row.index))}
    if chosen and not by_name.keys() >= set(chosen.split(",")):
        raise BadInput(f"No device was found for -i {chosen}. `nvidia-smi -L` lists them.")
    return [by_name[name] for name in chosen.split(",")] if chosen else rows


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise BadInput(f"{message}. {_SERVES}")


def main() -> None:
    parser = _Parser("nvidia-smi", description=_SERVES, allow_abbrev=False)
    parser.add_argument("-L", "--list-gpus", action="store_true")
    parser.add_argument("-i", "--id")
    parser.add_argument("-l", "--loop", type=int, nargs="?", const=5, default=0, metavar="SECONDS")
    parser.add_argument("--query-gpu", metavar="FIELDS")
    parser.add_argument("--format", default="")
    options = parser.parse_args()
    form = set(options.format.replace(" ", "").split(","))
    while True:
        rows = _rows(options.id)
        if options.query_gpu is not None:
            lines = _query(rows, options.query_gpu, form)
        else:
            lines = [*map(_listed, rows)] if options.list_gpus else _table(rows)
        print("\n".join(lines), flush=True)
        if options.loop <= 0:
            return
        form.add("noheader")
        time.sleep(options.loop)


if __name__ == "__main__":
    try:
        with contextlib.suppress(KeyboardInterrupt, BrokenPipeError):
            main()
    except Error as error:
        print(f"nvidia-smi: {error}", file=sys.stderr)
        sys.exit(2)
