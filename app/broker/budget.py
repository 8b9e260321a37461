"""One share's memory, over all of its leases: what each has been granted, and what each is seen to hold.

An honest worker asks first, and a refusal becomes OutOfMemory. What the system and the driver measure catches the rest.
"""

from dataclasses import dataclass

import psutil

from ..protocol.devices import Device
from ..protocol.errors import OutOfMemory
from ..protocol.limits import CONTEXT_BYTES, WORKER_HOST_BYTES
from ..protocol.sizes import format_size
from ..protocol.terms import Terms
from ..protocol.workers import UNLIMITED, Grant

_IN_MAIN_MEMORY = ("cpu", "mps")
_TOLERANCE = 256 * 2**20  # for libraries that a GPU loads late, and for fragmentation


@dataclass(eq=False)
class Account:
    """One lease's part."""

    context: int  # what its GPU context takes before any array
    granted: int = 0
    measured: int = 0  # on the GPU, by its driver, where that can tell
    host: int = 0  # main memory in use

    @property
    def charge(self) -> int:
        return max(self.granted + self.context, self.measured)


def context_bytes(device: Device) -> int:
    return 0 if device.kind in _IN_MAIN_MEMORY else CONTEXT_BYTES


class Budget:
    def __init__(self, device: Device, terms: Terms) -> None:
        self.terms = terms
        self.accounts: set[Account] = set()
        self._device = device
        self._half_of_main_memory = psutil.virtual_memory().total // 2

    @property
    def limit(self) -> int:
        return self.terms.memory_limit or (self._half_of_main_memory if self._device.kind == "cpu" else UNLIMITED)

    @property
    def host_limit(self) -> int:
        if self._device.kind == "cpu":
            return self.limit
        return self.terms.host_memory_limit or self._half_of_main_memory

    def open(self, lender: str) -> Account:
        account = Account(context_bytes(self._device))
        if account.context and not self._allowed(account):
            raise OutOfMemory(
                f"Other programs hold nearly all of the {format_size(self.limit)} that {lender} lends, which leaves "
                "no room for a GPU context. Try again when one has finished."
            )
        self.accounts.add(account)
        return account

    def claim(self, account: Account, needs: int, wants: int) -> Grant:
        allowed = self._allowed(account)
        if needs <= max(allowed, account.granted):  # what it has stays its own, even under a lowered limit
            granted = max(needs, min(wants, allowed))
            account.measured = max(0, account.measured - max(0, account.granted - granted))
            account.granted = granted
        return Grant(account.granted, allowed, self.limit)

    def _left_by_others(self, account: Account) -> int:
        return self.limit - sum(other.charge for other in self.accounts if other is not account)

    def _allowed(self, account: Account) -> int:
        return max(0, self._left_by_others(account) - (account.charge - account.granted))

    def host_allowance(self, account: Account) -> int:
        """Return the most main memory that a lease's worker may take now."""
        others = sum(
            max(self._granted_on_host(other), other.host - WORKER_HOST_BYTES)
            for other in self.accounts
            if other is not account
        )
        return WORKER_HOST_BYTES + max(self.host_limit - others, self._granted_on_host(account))

    def _granted_on_host(self, account: Account) -> int:
        return account.granted if self._device.kind in _IN_MAIN_MEMORY else 0

    def excess(self, account: Account) -> str | None:
        """Say what a worker holds that it has no right to."""
        if account.measured > max(self._left_by_others(account), account.granted + account.context) + _TOLERANCE:
            return f"{format_size(account.measured)} of the GPU's memory"
        if account.host > self.host_allowance(account) + _TOLERANCE:
            return f"{format_size(account.host)} of main memory"
        return None
