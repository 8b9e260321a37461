"""Opens the window, after making sure that there is a screen to open it on."""

import asyncio
import contextlib
import subprocess
import sys

from ..client.control import Control
from ..protocol.errors import SetupError
from ..system import has_display, on_termination

_TRY_QT = "from PySide6.QtWidgets import QApplication; QApplication([])"
_PACKAGES = "libegl1 libgl1 libxcb-cursor0 libxcb-icccm4 libxcb-keysyms1 libxcb-shape0 libxkbcommon-x11-0"


def check_screen() -> None:
    terminal = "Everything also works in a terminal: see `neargpu --help`."
    if not has_display():
        raise SetupError(f"There is no screen to open the window on. {terminal}")
    # Qt aborts the process when it cannot start, so another process finds out.
    if (
        sys.platform == "linux"
        and subprocess.run([sys.executable, "-P", "-c", _TRY_QT], capture_output=True).returncode
    ):
        raise SetupError(
            f"Qt cannot open a window here. Check DISPLAY; on Debian or Ubuntu, run `sudo apt install {_PACKAGES}`. "
            + terminal
        )


def open_window(control: Control) -> None:
    """Return when the window has closed. A node that the window started stops with it, so nothing is lent unseen."""
    import qasync
    from PySide6.QtWidgets import QApplication

    from .model import Model
    from .window import Window

    application = QApplication(["NearGPU"])
    application.setQuitOnLastWindowClosed(False)  # the event loop must outlive the window

    async def show() -> None:
        model = Model(control)
        window = Window(model)
        window.show()
        on_termination(asyncio.get_running_loop(), window.close)
        following = asyncio.ensure_future(model.run())
        following.add_done_callback(lambda _: window.closed.set())
        try:
            await window.closed.wait()
            following.cancel()
            with contextlib.suppress(asyncio.CancelledError):
                await following
        finally:
            await model.stop_own_node()

    with asyncio.Runner(loop_factory=lambda: qasync.QEventLoop(application)) as runner:
        runner.run(show())
