"""Opens the window, after making sure that there is a screen to open it on and no window open already."""

import asyncio
import contextlib
import gc
import subprocess
import sys
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from ..client.control import Control
from ..protocol.errors import SetupError
from ..store.window import answer_knock, claim_window
from ..system import has_display, on_termination
from .model import Model
from .service import Service

if TYPE_CHECKING:
    from .window import Window

_TRY_QT = "from PySide6.QtGui import QGuiApplication; QGuiApplication([])"
_PACKAGES = "libegl1 libgl1 libxcb-cursor0 libxcb-icccm4 libxcb-keysyms1 libxcb-shape0 libxkbcommon-x11-0"
_TERMINAL = "Everything also works in a terminal: see `neargpu --help`."
_KNOCK_S = 0.3


@contextlib.contextmanager
def _checking_screen() -> Iterator[None]:
    """Qt aborts the process when it cannot start, so another process finds out, while this one gets on."""
    if not has_display():
        raise SetupError(f"There is no screen to open the window on. {_TERMINAL}")
    if sys.platform != "linux":
        yield
        return
    quiet = subprocess.DEVNULL
    with subprocess.Popen([sys.executable, "-P", "-c", _TRY_QT], stdout=quiet, stderr=quiet) as trial:
        try:
            yield
        finally:  # which also explains an import that failed for want of a library
            if trial.wait():
                advice = f"Check DISPLAY; on Debian or Ubuntu, run `sudo apt install {_PACKAGES}`."
                raise SetupError(f"Qt cannot open a window here. {advice} {_TERMINAL}")


def check_screen() -> None:
    with _checking_screen():
        pass


async def attend(window: "Window", model: Model) -> None:
    """Show the window, and return when it has closed for good."""

    async def answer_knocks() -> None:
        while True:
            if answer_knock(model.home):
                window.bring_forward()
            await asyncio.sleep(_KNOCK_S)

    window.show()
    tasks = [asyncio.ensure_future(work) for work in (model.run(), answer_knocks())]
    for task in tasks:
        task.add_done_callback(lambda _: window.closed.set())
    try:
        await window.closed.wait()
        tasks[1].cancel()  # from here on, a second launch waits to take over
        await window.finish()
    finally:
        for task in tasks:
            task.cancel()
            with contextlib.suppress(asyncio.CancelledError):
                await task


def open_window(control: Control, on_open: Callable[["Window", Model], object] | None = None) -> None:
    """Return when the window has closed. A node that the window started stops with it, so nothing is lent unseen."""
    with contextlib.ExitStack() as stack:
        if (lock := claim_window(control.home)) is None:
            return
        stack.enter_context(lock)
        service = Service(control)
        stack.callback(service.stop_own)
        with _checking_screen():
            service.begin()
            import qasync
            from PySide6.QtWidgets import QApplication

            from .window import Window

        application = QApplication(["NearGPU"])
        application.setStyle("Fusion")  # the one style that takes a palette alike on every system
        application.setDesktopFileName("neargpu")
        application.setQuitOnLastWindowClosed(False)  # the event loop must outlive the window

        async def show() -> None:
            model = Model(service)
            window = Window(model)
            on_termination(asyncio.get_running_loop(), window.closed.set)
            gc.freeze()  # a full collection of Qt's and NumPy's objects would be a visible stall
            if on_open is not None:
                on_open(window, model)
            await attend(window, model)

        with asyncio.Runner(loop_factory=lambda: qasync.QEventLoop(application)) as runner:
            runner.run(show())
