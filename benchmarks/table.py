"""Prints figures as README.md has them."""

from collections.abc import Iterable, Sequence


def judged(value: float, most: float | None = None, least: float | None = None, digits: int = 2) -> str:
    """A figure that misses its target is in bold, with the target."""
    figure = f"{value:,.{digits if value < 10 else 0}f}"
    if most is not None:
        return f"{figure} (≤ {most:g})" if value <= most else f"**{figure}** (target {most:g})"
    if least is not None:
        return f"{figure} (≥ {least:g})" if value >= least else f"**{figure}** (target {least:g})"
    return figure


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    for at, row in enumerate(rows):
        if not at:
            print(f"| {' | '.join(header)} |\n{'|---' * len(header)}|")
        print(f"| {' | '.join(row)} |", flush=True)
    print()
