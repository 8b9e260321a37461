"""What the sweep is known to find, and why it stays. docs/pytorch.md tells users the same."""

import fnmatch

# A reason, the outcome, and patterns for the cases' names.
_KNOWN: list[tuple[str, str, str]] = []


def reason_for(name: str, outcome: str) -> str | None:
    for reason, known, patterns in _KNOWN:
        if outcome == known and any(fnmatch.fnmatch(name, pattern.strip()) for pattern in patterns.split(",")):
            return reason
    return None
