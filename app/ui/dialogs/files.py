"""Asks for a file or a folder, with the system's own dialog where it has one."""

import asyncio
from pathlib import Path

from PySide6.QtWidgets import QFileDialog, QWidget


async def _choose(dialog: QFileDialog) -> Path | None:
    finished = asyncio.Event()
    dialog.finished.connect(lambda: finished.set())
    dialog.open()
    await finished.wait()
    dialog.deleteLater()
    return Path(dialog.selectedFiles()[0]) if dialog.result() else None


async def choose_file(parent: QWidget, title: str, start: Path, kinds: dict[str, str], save: bool) -> Path | None:
    """Ask for a file. `kinds` maps each filter to the suffix that a name without one gets."""
    dialog = QFileDialog(parent, title, str(start), ";;".join(kinds))
    if save:
        dialog.setAcceptMode(QFileDialog.AcceptMode.AcceptSave)
        dialog.setDefaultSuffix(next(iter(kinds.values())))
        dialog.filterSelected.connect(lambda chosen: dialog.setDefaultSuffix(kinds[chosen]))
    else:
        dialog.setFileMode(QFileDialog.FileMode.ExistingFile)
    return await _choose(dialog)


async def choose_export(parent: QWidget) -> Path | None:
    kinds = {"CSV, for a spreadsheet (*.csv)": "csv", "JSON (*.json)": "json"}
    return await choose_file(parent, "Export the figures", Path.home() / "neargpu-figures", kinds, save=True)


async def choose_folder(parent: QWidget, title: str) -> Path | None:
    dialog = QFileDialog(parent, title, str(Path.home()))
    dialog.setFileMode(QFileDialog.FileMode.Directory)
    return await _choose(dialog)
