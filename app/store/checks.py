"""What checks have shown of each lender's devices. Programs write it too, since they may run with no node."""

import contextlib
import time
from collections.abc import Iterator
from pathlib import Path
from typing import ClassVar, Self

import msgspec

from ..api.records import Checked
from ..errors import StoreError
from ..protocol.devices import Device
from ..system import open_private, try_lock
from .files import StoredFile, writing
from .pairings import Pairings

_LOCK_FILE = "checks.lock"
_LOCK_S, _POLL_S = 5.0, 0.01
_MAX_DEVICES = 64  # of one lender, which chooses their UUIDs


class Checks(StoredFile):
    FILE: ClassVar[str] = "checks.json"
    IF_DELETED: ClassVar[str] = "to forget the measured speeds and the failed checks"

    lenders: dict[str, list[Checked]] = msgspec.field(default_factory=dict)  # by fingerprint

    def of(self, fingerprint: str, device: Device) -> Checked:
        """Return a device's record, making one if need be."""
        records, uuid = self.lenders.setdefault(fingerprint, []), device.uuid or device.id
        record = next((each for each in records if each.uuid == uuid), None)
        if record is None:
            if len(records) >= _MAX_DEVICES:
                records.remove(min(records, key=lambda each: (each.failed or 0, each.measured or 0)))
            records.append(record := Checked(uuid=uuid, device=device.id, name=device.name))
        if record.name != device.name:  # the speed was another model's
            record.flops = record.measured = record.doubt = None
        record.device, record.name = device.id, device.name
        return record

    @classmethod
    @contextlib.contextmanager
    def edit(cls, folder: Path) -> Iterator[Self]:
        """Take turns with other writers, and keep only what is about a lender that is still paired."""
        path, deadline = folder / _LOCK_FILE, time.monotonic() + _LOCK_S
        with writing(path):
            lock = open_private(path)
        with lock:
            while not try_lock(lock):
                if time.monotonic() > deadline:
                    raise StoreError(f"Another program holds {path}. Let it go on or end it, and try again.")
                time.sleep(_POLL_S)
            with super().edit(folder) as checks:
                yield checks
                pairings = Pairings.load(folder)
                checks.lenders = {key: records for key, records in checks.lenders.items() if pairings.lender(key)}


def forget_unpaired(folder: Path) -> None:
    if (folder / Checks.FILE).exists():
        with Checks.edit(folder):
            pass
