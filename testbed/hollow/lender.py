"""Makes a test machine a lender with a hollow card."""

import json
from pathlib import Path
from typing import Any

from ..machine import Machine
from .card import Card


def fit_card(machine: Machine, python: Path | str | None = None, **options: Any) -> Card:
    """Call before the machine starts. Its workers then run in `python`, on that one's CUDA libraries."""
    card = Card.make(machine.home.with_suffix(".card"), python and str(python), **options)
    machine.variables |= card.variables
    if python is not None:
        machine.home.mkdir(parents=True)
        (machine.home / "settings.json").write_text(json.dumps({"version": 1, "worker_python": str(python)}))
    return card
