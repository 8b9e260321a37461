"""Records what a check has shown of a borrowed device, where the window and `neargpu peers` find it."""

import contextlib
import time
from collections.abc import Iterator

from ...api.records import Checked
from ...errors import CheckFailed, StoreError
from ...store.checks import Checks
from ...text import plain_text
from ..lease.lease import Lease

_LONGEST_PHRASE = 200


@contextlib.contextmanager
def _record_of(lease: Lease) -> Iterator[Checked]:
    with Checks.edit(lease.home) as checks:
        yield checks.of(lease.lender.fingerprint, lease.device)


def accuse(lease: Lease, what: str) -> CheckFailed:
    """Record that the device did `what`, such as "multiplied two matrices wrongly", and return the error to raise."""
    message = f"{lease.label} {what}. Do not rely on its results, and tell its owner."
    try:
        with _record_of(lease) as record:
            record.failure, record.failed = plain_text(what, _LONGEST_PHRASE), time.time()
    except (StoreError, OSError) as error:
        message += f" No warning could be stored: {error}"
    return CheckFailed(message)


def record_speed(lease: Lease, flops: float, doubt: str | None, flops_here: float | None = None) -> Checked:
    """An earlier failure stays, since a lender may cheat only now and then."""
    with _record_of(lease) as record:
        record.flops, record.flops_here, record.measured, record.doubt = flops, flops_here, time.time(), doubt
    return record
