"""Opens the window, unless there is no screen to open it on or one is open already."""

import asyncio
import contextlib
import gc
import os
import subprocess
import sys
from typing import TYPE_CHECKING

from ..control.client import Control
from ..errors import SetupError
from ..store.runs import RunRecord
from ..store.window import answer_knock, claim_window
from ..system import has_display, on_termination
from .model import Model
from .service import Service

if TYPE_CHECKING:
    from .window import Window

_TRY_QT = "from PySide6.QtWidgets import QApplication; QApplication([])"
_TERMINAL = "Everything also works in a terminal: see `neargpu --help`."
_NO_SCREEN = f"There is no screen to open the window on. {_TERMINAL}"
_LOST_SCREEN = "The window lost its screen, so what it shared is being taken back. Run `neargpu` to open it again."
_KNOCK_S = 0.3


def _no_qt() -> str:
    from ..system.libraries import lacking_for_qt

    return f"Qt cannot open a window here. {lacking_for_qt() or 'Check DISPLAY.'} {_TERMINAL}"


def check_screen() -> None:
    """Raise SetupError if no window can open. Qt aborts when it cannot start, so another process finds out."""
    if not has_display():
        raise SetupError(_NO_SCREEN)
    trial = [sys.executable, "-P", "-c", _TRY_QT]
    if sys.platform == "linux" and subprocess.run(trial, capture_output=True).returncode:
        raise SetupError(_no_qt())


async def run_window(window: "Window", model: Model, in_tray: bool = False) -> None:
    """Show the window, and return when it has closed for good. A hidden one minimises itself if there is no tray."""

    async def answer_knocks() -> None:
        while True:
            if answer_knock(model.home):
                window.bring_forward()
            await asyncio.sleep(_KNOCK_S)

    window.setVisible(not in_tray)
    following, answering = asyncio.ensure_future(model.run()), asyncio.ensure_future(answer_knocks())
    following.add_done_callback(lambda _: window.closed.set())
    try:
        await window.closed.wait()
        answering.cancel()  # from here on, a second launch waits to take over
        await window.finish()
    finally:
        for task in (answering, following):
            task.cancel()
            with contextlib.suppress(asyncio.CancelledError):
                await task


def _abandon(model: Model) -> None:
    """Exit at once when the screen goes: Qt stops its loop, so nothing can be awaited. The node sees the exit."""
    try:
        for job in filter(None, (run.job for run in model.runs.all)):
            job.kill()
        print(f"neargpu: {_LOST_SCREEN}", file=sys.stderr, flush=True)
    finally:
        os._exit(1)


def open_window(control: Control, in_tray: bool = False, first_run: RunRecord | None = None) -> None:
    """Run the window until it closes. A node that the window started stops with it, so nothing is lent unseen."""
    if not has_display():
        raise SetupError(_NO_SCREEN)
    if (lock := claim_window(control.home)) is None:
        return
    with lock, contextlib.closing(Service(control)) as service:
        gc.disable()  # loading makes no garbage, and a collection of Qt's and NumPy's objects is a visible stall
        service.begin()
        try:
            from .application import Application
        except ImportError as error:
            raise SetupError(f"{_no_qt()} ({error})") from None
        application = Application(_no_qt)
        import qasync

        from .window import Window

        async def show() -> None:
            model = Model(service)
            window = Window(model)
            on_termination(asyncio.get_running_loop(), window.closed.set)
            application.asked_to_quit.connect(window.leave)
            if sys.platform == "darwin":  # which asks for data at every Quit, and tells of a click in the Dock
                application.activated.connect(lambda: None if window.isVisible() else window.bring_forward())
            else:
                application.commitDataRequest.connect(lambda _: window.closed.set())  # the user is logging out
            if first_run is not None:
                model.spawn(model.start_run(first_run))
            gc.freeze()
            gc.enable()
            application.aboutToQuit.connect(abandon := lambda: _abandon(model))
            try:
                await run_window(window, model, in_tray)
            finally:
                application.aboutToQuit.disconnect(abandon)

        with asyncio.Runner(loop_factory=lambda: qasync.QEventLoop(application)) as runner:
            runner.run(show())
