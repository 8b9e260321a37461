"""Which devices a pool is to use."""

import os
from collections.abc import Callable, Sequence

from ..client.activation import activated
from ..client.registry import Registry
from ..environments.variables import ACTIVE
from ..errors import BadInput
from ..link.choosing import resolve
from ..store.files import home
from ..store.pairings import Pairings
from ..store.targets import Target, attached_devices, resolve_target
from .models import protect_models


def choose(targets: Sequence[str], activate: bool) -> tuple[Registry, Callable[[], list[Target]]]:
    """Return the numbering of devices, and a function that lists those wanted as the stored files now stand."""
    if not all(isinstance(target, str) for target in targets):
        raise BadInput('Name each device as an argument of its own, as in Pool("den-pc", "attic/cuda:1").')
    folder = home()
    named = [resolve(folder, target) for target in targets or os.environ.get(ACTIVE, "").strip().splitlines()]
    if not named:
        resolve_target(folder, None)  # which says so if nothing is attached
    # Attached devices keep their numbers, whichever of them the pool uses.
    registry = activated(*(() if attached_devices(folder) else targets)) if activate else Registry([])
    if activate:
        protect_models(registry)

    def wanted() -> list[Target]:
        if not named:
            return attached_devices(folder)
        pairings = Pairings.load(folder)
        return [(pairings.lender(lender.fingerprint) or lender, device) for lender, device in named]

    return registry, wanted
