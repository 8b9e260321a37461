"""Keeps an earlier checkpoint whole if the lender is lost in `torch.save`, which opens its file before it fetches."""

import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from ....store.outputs import replacing
from .. import internals, patches
from ..dispatch.devices import Devices


def install(devices: Devices) -> None:
    original: Callable[..., None] = torch.save

    @functools.wraps(original)
    def save(obj: object, f: Any, *args: Any, **kwargs: Any) -> None:
        if not (devices.remotes and isinstance(f, str | os.PathLike)):
            return original(obj, f, *args, **kwargs)
        with replacing(Path(f)) as draft:
            return original(obj, draft, *args, **kwargs)

    for target in ("save", "serialization.save"):
        patches.put(target, internals.hide_from_compiler(save))
