"""The real `neargpu` command, with a stopwatch in its window. It answers each line of input with a line of JSON."""

import json
import os
import sys
import time
from typing import Any

from neargpu.cli.main import main
from neargpu.store.runs import RunRecord
from neargpu.ui import launch
from neargpu.ui import model as model_module

_TICK_MS = 5


class Stopwatch:
    def __init__(self, window: Any, model: Any) -> None:
        from PySide6.QtCore import QSocketNotifier, Qt, QTimer

        self._window, self._model = window, model
        self._refreshes, self._longest_s, self._ticked_at, self._up = 0, 0.0, 0.0, False
        self._ticker = QTimer(timerType=Qt.TimerType.PreciseTimer, interval=_TICK_MS)
        self._ticker.timeout.connect(self._tick)
        self._input = QSocketNotifier(0, QSocketNotifier.Type.Read)
        self._input.activated.connect(self._obey)
        model.subscribe(self._refreshed)

    def _refreshed(self) -> None:
        self._refreshes += 1
        if self._model.snapshot and not self._up:
            self._up = True
            self._window.repaint()
            self._answer()

    def _tick(self) -> None:
        now = time.perf_counter()
        self._longest_s, self._ticked_at = max(self._longest_s, now - self._ticked_at), now

    def _obey(self) -> None:
        command = os.read(0, 1000).strip()
        if command == b"tick":
            self._longest_s, self._ticked_at = 0.0, time.perf_counter()
            self._ticker.start()
        elif command == b"hurry":
            model_module._LIVELY_S = model_module._QUIET_S = 0.005
        elif command == b"scroll":
            bar = self._window.nearby.table.area.verticalScrollBar()
            bar.setValue((bar.value() + bar.pageStep()) % (bar.maximum() + 1))
        elif command.startswith(b"page "):
            self._model.turn_to(command[5:].decode())
        elif command.startswith(b"run "):
            self._model.spawn(self._model.start_run(RunRecord(title="Run", command=["-c", json.loads(command[4:])])))
        elif not command:
            self._input.setEnabled(False)
            self._window.closed.set()
            return
        self._answer()

    def _answer(self) -> None:
        window = self._window
        state = {"lines": len(window.nearby.table.lines.widgets), "panel": window.nearby.panel.path.text()}
        state |= {"running": len(self._model.runs.running), "output": window.runs.panel.console.output.blockCount()}
        print(json.dumps(state | {"longest_s": self._longest_s, "refreshes": self._refreshes}), flush=True)


async def _attend(window: Any, model: Any, in_tray: bool, run_window: Any = launch.run_window) -> None:
    window.stopwatch = Stopwatch(window, model)
    await run_window(window, model, in_tray)


if __name__ == "__main__":
    launch.run_window = _attend
    sys.argv[1:] = []
    main()
