"""Records what a check has shown of a borrowed device, where the window and `neargpu peers` find it."""

import contextlib
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING

from ...api.records import Checked
from ...errors import CheckFailed, StoreError
from ...store.checks import Checks
from ...text import plain_text

if TYPE_CHECKING:
    from ..gpu import Gpu

_LONGEST_PHRASE = 200


@contextlib.contextmanager
def _record_of(gpu: "Gpu") -> Iterator[Checked]:
    with Checks.edit(gpu._control.home) as checks:
        yield checks.of(gpu._lease.lender.fingerprint, gpu.device)


def accuse(gpu: "Gpu", what: str) -> CheckFailed:
    """Record that the device did `what`, such as "multiplied two matrices wrongly", and return the error to raise."""
    message = f"{gpu.device.name} on {gpu.peer} {what}. Do not rely on its results, and tell its owner."
    try:
        with _record_of(gpu) as record:
            record.failure, record.failed = plain_text(what, _LONGEST_PHRASE), time.time()
    except (StoreError, OSError) as error:
        message += f" No warning could be stored: {error}"
    return CheckFailed(message)


def record_speed(gpu: "Gpu", flops: float, doubt: str | None) -> Checked:
    """An earlier failure stays, since a lender may cheat only now and then."""
    with _record_of(gpu) as record:
        record.flops, record.measured, record.doubt = flops, time.time(), doubt
    return record
