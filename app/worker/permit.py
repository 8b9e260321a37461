"""Whether the owner lets this lease's borrower send kernels. The broker says so at the start, and at each change."""

from dataclasses import dataclass

from ..errors import NotAllowed
from ..text import quoted


@dataclass
class Permit:
    lender: str
    borrower: str = "PEER"  # as the owner would name it in a command
    kernels: bool = False

    def check_kernels(self) -> None:
        """Raise unless kernels are allowed. Call before a borrower's text is compiled, and before each launch."""
        if not self.kernels:
            raise NotAllowed(
                f"{self.lender} does not let this machine run kernels of its own. Ask its owner to allow them "
                f"in NearGPU's Settings, or to run `neargpu allow {quoted(self.borrower, 'PEER')} kernels`."
            )
