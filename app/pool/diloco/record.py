"""What is known of a finished round."""

import msgspec

from ...sizes import format_size
from ...text import counted


class Round(msgspec.Struct, frozen=True, kw_only=True):
    step: int  # steps that the model has had by the round's end
    local_steps: int
    loss: float  # of the model as the round left it; with one local step, as it found it. NaN if it is not known
    local_loss: float | None = None  # the mean over its steps and `devices`, of their own copies
    devices: list[str]  # whose work was averaged, each as "NAME on PEER"
    left_out: list[str]  # lost, or with numbers that are not finite
    sync_bytes: int  # weights up and changes down, by the leases' reports
    all_bytes: int  # with the batches, and a newcomer's frozen weights
    seconds: float
    compute_s: float  # the slowest lender's local steps
    sync_s: float  # the slowest lender's transfers, and the borrower's own step

    def __str__(self) -> str:
        return (
            f"step {self.step}: loss {self.loss:.4f} on {counted(len(self.devices), 'device')}, {self.seconds:.2f} s, "
            f"{format_size(self.sync_bytes)} to synchronise{''.join(f'; without {each}' for each in self.left_out)}"
        )
