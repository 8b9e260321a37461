"""What is known of one signature of a call."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass

import torch

from ...lease.templates import Template
from .doubts import Doubt
from .layout import layout_of
from .operators import Backward
from .predict import Layouts

TOKEN = layout_of(torch.uint8, (1,))  # the last result of a taped call. The tape lasts as long as it does


@dataclass(slots=True, eq=False, kw_only=True)
class Plan(Template):
    layouts: Layouts | None = None  # None if the lender must describe the results
    waits: bool = False
    repeatable: bool = False  # whether a recorded graph may hold it
    needs: int = 0  # bytes that it may take while it runs
    hidden: int = 0  # bytes that its tape goes on holding
    make: Callable[[int], list[torch.Tensor]] | None = None  # the quick way, if there is just one result
    backward: Backward | None = None  # if it leaves a tape
    doubt: Doubt | None = None
    trial: tuple[Hashable, Doubt | None] | None = None  # its untried family, and the doubt that is left afterwards

    @property
    def size(self) -> int:
        return sum(layout.nbytes for layout in self.layouts or () if layout)
