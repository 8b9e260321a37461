"""Installs conda-forge's llama.cpp: `python -m … FOLDER SPEC…`. It takes the first spec that suits this machine.

It is a process of its own, so that it can be ended at any moment. rattler holds each package to the index's SHA-256.
"""

import asyncio
import os
import sys
from pathlib import Path
from typing import Any

import rattler
from rattler.exceptions import SolverError

from ...environments.variables import CONDA_CHANNEL
from ...store.files import temporary_folder


class _Progress:
    """The part of rattler's reporter that follows downloads. It prints as pip does."""

    def __init__(self, total: int) -> None:
        self._total, self._arrived = max(total, 1), dict[int, int]()

    def on_populate_cache_start(self, operation: int, package_name: str) -> int:
        return operation

    def on_download_start(self, cache_entry: int) -> int:
        return cache_entry

    def on_download_progress(self, download_idx: int, progress: int, total: int | None) -> None:
        before, self._arrived[download_idx] = self._arrived.get(download_idx, 0), progress
        if before >> 20 != progress >> 20:
            print(f"Progress {sum(self._arrived.values())} of {self._total}", flush=True)


async def _install(prefix: Path, specs: list[str], cache: Path) -> None:
    channel, gateway = os.environ.get(CONDA_CHANNEL) or "conda-forge", rattler.Gateway(cache / "index")
    system = rattler.VirtualPackage.detect()
    for spec in specs:
        try:
            records = await rattler.solve([channel], [spec], gateway, virtual_packages=system)
            break
        except SolverError:
            if spec == specs[-1]:
                raise
    if unchecked := [each.name.normalized for each in records if not each.sha256]:
        raise ValueError(f"the index has no checksum for {unchecked[0]}")
    progress: Any = _Progress(sum(each.size or 0 for each in records))
    await rattler.install(records, prefix, cache / "packages", execute_link_scripts=False, reporter=progress)


if __name__ == "__main__":
    try:
        Path(sys.argv[1]).mkdir(exist_ok=True)
        with temporary_folder(Path(sys.argv[1])) as scratch:
            asyncio.run(_install(Path(sys.argv[1]), sys.argv[2:], scratch))
    except Exception as error:
        sys.exit(f"ERROR: {' '.join(str(error).split())}")
