"""A call's signature, which is sent once and then named by a slot."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any, Literal

from ...errors import Unsupported
from ...protocol.codec import encode
from ...protocol.lease import Define
from ...protocol.limits import MAX_RESULTS, MAX_TEMPLATE_BYTES, MAX_TEMPLATES


@dataclass(slots=True, eq=False, kw_only=True)
class Template:
    """A front end subclasses it, to keep what else it knows of the signature."""

    define: Define
    kind: Literal["work", "move", "service"] = "work"  # a move only copies or converts. A service is not counted
    small: bool = False  # it can do without the memory that the program has just dropped, so frees may gather
    urgent: bool = False  # it is sent at once, and the lender computes while its results are made
    slot: int | None = None  # while the lender has it
    handles: int = field(init=False)  # that each call takes

    def __post_init__(self) -> None:
        results = self.define.results
        self.handles = MAX_RESULTS if results is None else len(results) or 1  # a service may hold one unsaid


class Slots:
    """Gives out slots in turn, so a program with ever-changing shapes grows neither side."""

    def __init__(self) -> None:
        self._holders: dict[int, tuple[Template, dict[Any, Any], Hashable]] = {}
        self._given = 0

    def take(self, template: Template, cache: dict[Any, Any], key: Hashable) -> int:
        """Return the next slot. The template that had it is taken out of its own cache."""
        define = template.define
        if len(encode(define)) >= MAX_TEMPLATE_BYTES - 8 or len(define.results or ()) > MAX_RESULTS:
            raise Unsupported(f"{define.operation} has too many arguments or results for one call. Split the work.")
        define.slot = slot = self._given % MAX_TEMPLATES
        self._given += 1
        if slot in self._holders:
            evicted, its_cache, its_key = self._holders[slot]
            its_cache.pop(its_key, None)
            evicted.slot = None
        self._holders[slot] = template, cache, key
        return slot
