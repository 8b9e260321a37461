"""Drives real windows, by clicks and keys, against real nodes."""

import asyncio
import contextlib
import gc
import os
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def qapp_args():
    """Qt's own invisible screen is smaller than any laptop's."""
    return ["NearGPU", "-platform", f"offscreen:configfile={os.path.relpath(Path(__file__).with_name('screen.json'))}"]


@pytest.fixture(autouse=True)
def own_network(request):
    """The window lists every lender on loopback, where other tests' lenders last to the end."""
    if not request.config.isolated:
        yield
        return
    from testbed.namespaces import Namespace

    with contextlib.closing(Namespace()) as namespace, namespace.inside():
        yield


@pytest.fixture
def drive(qt, request):
    """Runs a scenario on qasync's loop, with a window open on each of some machines."""
    import qasync
    from PySide6.QtCore import QEvent

    from testbed.user import User

    qtbot, application = request.getfixturevalue("qtbot"), request.getfixturevalue("qapp")
    application.setQuitOnLastWindowClosed(False)

    def run(scenario, *machines):
        problems, users, loop = [], [], qasync.QEventLoop(application)

        gc.collect()  # an earlier window that died while Qt held a lock for this one would deadlock

        async def main():
            asyncio.get_running_loop().set_exception_handler(lambda _, context: problems.append(context))
            users.extend(User(qtbot, machine) for machine in machines)
            try:
                await scenario(*users)
            finally:
                for user in users:
                    await user.leave()

        try:
            with asyncio.Runner(loop_factory=lambda: loop) as runner:
                runner.run(main())
        finally:
            application.sendPostedEvents(None, QEvent.Type.MetaCall)  # last words from other threads
            # A closed loop keeps its Qt timers. If another thread collected it, the next to fire would crash.
            loop._timer.deleteLater()
            for user in users:
                user.window.deleteLater()
            application.sendPostedEvents(None, QEvent.Type.DeferredDelete)
        assert problems == []
        assert [each for each in application.topLevelWidgets() if type(each).__module__.startswith("neargpu")] == []

    return run


@pytest.fixture
def tray(qt, monkeypatch):
    """Says that the desktop has a tray while `present`, and collects the notifications."""
    from PySide6.QtWidgets import QSystemTrayIcon

    class Tray:
        present, messages = True, list[tuple[str, str]]()

    monkeypatch.setattr(QSystemTrayIcon, "isSystemTrayAvailable", lambda: Tray.present)
    monkeypatch.setattr(QSystemTrayIcon, "supportsMessages", lambda: True)
    monkeypatch.setattr(
        QSystemTrayIcon, "showMessage", lambda _, title, body, icon: Tray.messages.append((title, body))
    )
    return Tray
