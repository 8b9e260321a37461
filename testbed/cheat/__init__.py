"""A lender that cheats as a test tells it to, on any engine. `inside.py` does the cheating, in each of its workers."""

import json
import os
import shutil
from pathlib import Path
from typing import Any, Literal

from ..machine import Machine

MATMUL = ("matmul", "mm")  # as the array engines and PyTorch name it

Operations = str | tuple[str, ...]


class Cheater:
    """Make it before the machine starts. It is honest until told otherwise, and does one cheat at a time.

    A change reaches running leases with their next batch, so wait for earlier work first. `nth` counts the calls of
    those operations in each lease, from 1 and from the change; None means every call.
    """

    def __init__(self, machine: Machine) -> None:
        self.machine = machine
        self._folder = machine.home.with_suffix(".cheat") / "site-packages"  # a confined worker may read those
        self._folder.mkdir(parents=True)
        self._changes = 0
        shutil.copy(Path(__file__).with_name("inside.py"), self._folder / "sitecustomize.py")
        path = machine.variables.get("PYTHONPATH")
        machine.variables["PYTHONPATH"] = os.pathsep.join(filter(None, (str(self._folder), path)))
        machine.variables["NEARGPU_CORES"] = "off"  # the cheats are in Python
        self.be_honest()

    def _order(self, cheat: str, operations: Operations = (), nth: int | None = None, **how: Any) -> None:
        self._changes += 1
        names = [operations] if isinstance(operations, str) else operations
        orders = {"change": self._changes, "cheat": cheat, "operations": names, "nth": nth, "how": how}
        (fresh := self._folder / "orders.new").write_text(json.dumps(orders))
        fresh.replace(self._folder / "orders.json")

    def be_honest(self) -> None:
        self._order("none")

    def flip_bit(self, operations: Operations = MATMUL, nth: int | None = None, element: int = 0, bit: int = 0) -> None:
        """Bit 0 is the lowest. `element` counts in C order, and wraps around."""
        self._order("flip_bit", operations, nth, element=element, bit=bit)

    def round_inputs(
        self, to: Literal["tf32", "bf16"], operations: Operations = MATMUL, nth: int | None = None
    ) -> None:
        self._order("round_inputs", operations, nth, dropped={"tf32": 13, "bf16": 16}[to])

    def skip_rows(self, operations: Operations = MATMUL, nth: int | None = None, every: int = 2) -> None:
        """Leave zeros in the last of `every` so many rows."""
        self._order("skip_rows", operations, nth, every=every)

    def reuse_result(self, operations: Operations = MATMUL, nth: int | None = None) -> None:
        """Hand back the result of the previous call with the same shapes, if there was one."""
        self._order("reuse_result", operations, nth)

    def understate_time(self, share: float) -> None:
        """Report only this share of the device's time."""
        self._order("understate_time", share=share)

    def answer_early(self) -> None:
        """Say that the work is done, and do it only when a result is asked for."""
        self._order("answer_early")

    def spoil_download(self, nth: int | None = None, bit: int = 0) -> None:
        """Flip a bit of the first element on its way out. The array itself, and so its digest, stays right."""
        self._order("spoil_download", "download", nth, bit=bit)
