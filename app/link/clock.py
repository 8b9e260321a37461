"""A clock that stands still while this machine sleeps, or this program is stopped."""

import time

_LONGEST_STEP_S = 1.5

_latest = time.monotonic(), 1.0


def awake_s() -> float:
    """Whoever waits by it looks several times a second, so a longer gap between two looks was not spent awake."""
    global _latest
    (looked, total), now = _latest, time.monotonic()
    _latest = now, (total := total + min(max(0.0, now - looked), _LONGEST_STEP_S))
    return total
