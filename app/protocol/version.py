"""How two machines agree on a protocol version and on optional features."""

import msgspec

from ..errors import VersionMismatch


class Versions(msgspec.Struct, frozen=True):
    """The protocol versions that one side speaks. Its shape is the same in every version."""

    oldest: int
    newest: int

    def __str__(self) -> str:
        return str(self.newest) if self.oldest == self.newest else f"{self.oldest} to {self.newest}"


VERSIONS = Versions(1, 1)
MEASURES = "measures"  # the PyTorch engine says what a call took of the device's memory, and how it lays out weights
WHOLE_TOTALS = "whole totals"  # the WebGPU engine refuses a total of integers that does not fit int32
INTERCHANGE = "interchange"  # an array and a tensor can have the same memory
MODELS = "models"  # a lease can serve a language model
TURNS = "turns"  # a borrower can wait for a place, and say what memory it needs
FEATURES = ("resume", MEASURES, WHOLE_TOTALS, INTERCHANGE, MODELS, TURNS)  # of a lease
OWN_CACHE = "own cache"  # a probe may ask what the upload cache holds for its pairing, and clear that
GROUPS = "groups"  # and mutual pairings
PROBE_FEATURES = (OWN_CACHE, MODELS, GROUPS)
MAX_FEATURES = 64


def agree(ours: Versions, theirs: Versions, we: str, they: str) -> int:
    """Return the newest version that both speak, or say which side to update."""
    version = min(ours.newest, theirs.newest)
    if version < max(ours.oldest, theirs.oldest):
        older = we if ours.newest < theirs.newest else they
        raise VersionMismatch(
            f"NearGPU on {we} speaks protocol {ours}, and on {they} protocol {theirs}. Update NearGPU on {older}."
        )
    return version
