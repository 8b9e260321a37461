"""One share's memory, over all of its leases: what each has been granted, and what each is seen to hold.

An honest worker asks first, and a refusal becomes OutOfMemory. What the system and the driver measure catches the rest.
"""

import platform
from collections.abc import Callable
from dataclasses import dataclass

import psutil

from ..errors import OutOfMemory
from ..protocol.devices import Device
from ..protocol.limits import CONTEXT_BYTES, WORKER_HOST_BYTES
from ..protocol.terms import Terms
from ..protocol.worker_ipc import UNLIMITED, Claim, Grant
from ..sizes import format_size

_TOLERANCE = 256 * 2**20  # for libraries that a GPU loads late, and for fragmentation


@dataclass(eq=False)
class Account:
    """One lease's part."""

    context: int  # what its GPU context takes before any array
    granted: int = 0
    unmetered: bool = False  # it was told to take what it needs, so `granted` may be far behind
    claims: int = 0
    measured: int = 0  # on the GPU, by its driver, where that can tell
    measured_after: int = -1  # that many claims. A later one may have handed some of it back
    libraries: int = 0  # what the driver has measured beyond the allocators' memory
    host: int = 0  # main memory in use
    # What it held when the owner lowered a limit stays its own, for as long as it holds it.
    kept: int = 0
    kept_on_host: int = 0
    told_after: int = 0  # it hears of that limit in answer to its next claim
    cap_host: Callable[[int], None] = lambda allowance: None

    @property
    def overhead(self) -> int:
        return max(self.context, self.libraries)

    @property
    def charge(self) -> int:
        return max(self.granted + self.overhead, self.measured if self.measured_after == self.claims else 0)

    def growth(self, claim: Claim) -> int:
        """Return how much more of the device a claim would take."""
        return 0 if self.unmetered else max(0, claim.needs - max(self.granted, claim.peak))

    def note(self, measured: int, host: int, claims: int) -> None:
        """Take in a measurement that began after so many claims."""
        self.measured, self.host, self.measured_after = measured, host, claims
        self.kept_on_host = min(self.kept_on_host, host)
        if claims > self.told_after:
            self.kept = min(self.kept, measured)


def _in_main_memory(device: Device) -> bool:
    return device.kind == "mps" or not device.is_gpu


def _has_memory_of_its_own(device: Device) -> bool:
    """NVIDIA's ARM machines, such as the DGX Spark, report no memory. Running out of theirs can hang the machine."""
    unified = device.kind == "cuda" and device.memory_total is None and platform.machine() in ("aarch64", "ARM64")
    return device.is_gpu and not unified


def context_bytes(device: Device) -> int:
    return 0 if _in_main_memory(device) else CONTEXT_BYTES


class Budget:
    def __init__(self, device: Device, terms: Terms) -> None:
        self.terms = terms
        self.accounts: set[Account] = set()
        self.spare: int | None = None  # with no limit: what is free on the device, while a lease on it would give way
        self._device = device
        self._half_of_main_memory = psutil.virtual_memory().total // 2
        self._default_limit = UNLIMITED if _has_memory_of_its_own(device) else self._half_of_main_memory

    @property
    def limit(self) -> int:
        return self.terms.memory_limit or self._default_limit

    @property
    def host_limit(self) -> int:
        if not self._device.is_gpu:
            return self.limit
        return self.terms.host_memory_limit or self._half_of_main_memory

    def has_room_for_a_context(self) -> bool:
        account = Account(context_bytes(self._device))
        return not account.context or self.allowed(account) > 0

    def open(self, lender: str) -> Account:
        account = Account(context_bytes(self._device))
        if not self.has_room_for_a_context():
            raise OutOfMemory(
                f"Other programs hold nearly all of the {format_size(self.limit)} that {lender} lends, which leaves "
                "no room for a GPU context. Try again when one has finished."
            )
        self.accounts.add(account)
        return account

    def set_terms(self, terms: Terms) -> None:
        limit, host_limit, self.terms = self.limit, self.host_limit, terms
        for account in self.accounts:
            if self.limit < limit:
                account.kept, account.told_after = max(account.kept, limit), account.claims
            if self.host_limit < host_limit:
                account.kept_on_host = account.host

    def claim(self, account: Account, claim: Claim) -> Grant:
        if self.spare is not None:
            self.spare = max(0, self.spare - account.growth(claim))
        if account.unmetered:  # what it has taken meanwhile is its own
            account.granted = claim.needs
        elif account.measured_after == account.claims:
            account.libraries = account.measured - max(account.granted, claim.peak)
        account.claims += 1
        allowed, before = self.allowed(account), account.granted
        if claim.needs <= max(allowed, before):  # what it has stays its own, even under a lowered limit
            account.granted = max(claim.needs, min(claim.wants, allowed))
        if self._granted_on_host(account) > before:
            account.cap_host(self.host_allowance(account))
        account.unmetered = self.limit == UNLIMITED and not _in_main_memory(self._device) and self.spare is None
        return Grant(UNLIMITED if account.unmetered else account.granted, allowed, self.limit)

    def _left_by_others(self, account: Account) -> int:
        return self.limit - sum(other.charge for other in self.accounts if other is not account)

    def allowed(self, account: Account) -> int:
        return max(0, self._left_by_others(account) - account.overhead)

    def shortfall(self, account: Account, claim: Claim) -> int:
        """Return how much the others would have to let go of."""
        if self.limit < UNLIMITED:
            return claim.needs - max(self.allowed(account), account.granted)
        return 0 if self.spare is None else account.growth(claim) - self.spare

    def host_allowance(self, account: Account) -> int:
        """Return the most main memory that a lease's worker may take now."""
        others = sum(
            max(self._granted_on_host(other), other.host - WORKER_HOST_BYTES)
            for other in self.accounts
            if other is not account
        )
        return max(
            WORKER_HOST_BYTES + max(self.host_limit - others, self._granted_on_host(account)), account.kept_on_host
        )

    def _granted_on_host(self, account: Account) -> int:
        return account.granted if _in_main_memory(self._device) else 0

    def excess(self, account: Account) -> str | None:
        """Say what a worker holds that it has no right to."""
        due = max(self._left_by_others(account), account.granted + account.context, account.kept)
        if account.measured > due + _TOLERANCE:
            return f"{format_size(account.measured)} of the GPU's memory"
        if account.host > self.host_allowance(account) + _TOLERANCE:
            return f"{format_size(account.host)} of main memory"
        return None
