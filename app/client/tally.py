"""Keeps this process's report up to date in the folders of the runs that it is beneath."""

import os
import sys
import threading
from pathlib import Path
from time import perf_counter

from ..api.merging import ProcessReport
from ..environments import runs
from .lease.meter import Meter, combine, inside_any_s

_EVERY_S = 0.25  # what a process that is killed can lose


class Tally:
    def __init__(self, folders: list[Path]) -> None:
        self.name = f"{os.getpid()}-{os.urandom(4).hex()}"
        self._folders = folders
        self._meters: list[Meter] = []
        self._began = perf_counter()
        self._inherited_s = inside_any_s()  # a fork starts with its parent's
        self._closed = threading.Event()
        self._writing = threading.RLock()
        self._write()

    def add(self, meter: Meter) -> None:
        self._meters.append(meter)
        self._write()
        if self._meters[0] is meter:
            threading.Thread(target=self._keep_writing, name="neargpu-tally", daemon=True).start()
            if util := sys.modules.get("multiprocessing.util"):  # its forks run no exit handlers but these
                util.Finalize(None, self.close, exitpriority=0)

    def report(self) -> ProcessReport:
        report = combine([*self._meters], perf_counter() - self._began, inside_any_s() - self._inherited_s)
        calls = (meter.entered for meter in self._meters.copy())
        return ProcessReport(self._began, report, self._closed.is_set(), min(filter(None, calls), default=None))

    def close(self) -> None:
        self._closed.set()
        self._write()

    def _keep_writing(self) -> None:
        written = None
        while not self._closed.wait(_EVERY_S):
            now = inside_any_s(), [(each.entered, each.bytes_up, each.bytes_down) for each in self._meters.copy()]
            if now != written:
                written = now
                self._write()

    def _write(self) -> None:
        with self._writing:
            report = self.report()
            for folder in self._folders:
                runs.leave(folder, self.name, report)
