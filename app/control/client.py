"""Talks to this user's node over its control API, and starts one when asked to."""

import contextlib
import http.client
import os
import subprocess
import sys
import time
from pathlib import Path
from typing import TypeVar

import msgspec

from ..api.actions import Action, GetStatus, PostSummary, Quit, SettleIdentity
from ..api.records import Status
from ..api.report import Report
from ..errors import AlreadyRunning, Error, Failure, NoNode, SetupError, StoreError
from ..store.files import home, writing
from ..store.running import LOG_FILE, RunningNode
from ..system import start_apart

T = TypeVar("T")

SHARE_S = 600.0  # a GPU may have to be tried under four sandboxes in turn
_START_S = 30.0
_STOP_S = 10.0
_POLL_S = 0.02


class Control:
    """Sends actions to a home's node. Each call stands alone, so it is safe in any thread and outlives a restart."""

    def __init__(self, folder: Path | None = None) -> None:
        self.home = folder or home()

    def last_node(self) -> RunningNode:
        """Return what a node wrote as it started. It takes that away when it stops, unless it crashes."""
        try:
            return RunningNode.load(self.home)
        except StoreError:
            return RunningNode()  # the next node writes it afresh

    def __call__(self, action: Action[T], timeout: float = 150.0) -> T:
        node = self.last_node()
        no_node = NoNode("NearGPU is not running on this machine. Open the window, or run `neargpu serve`.")
        if not node.port:
            raise no_node
        connection = http.client.HTTPConnection("127.0.0.1", node.port, timeout=timeout)
        try:
            headers = {"Authorization": f"Bearer {node.token}"}
            connection.request("POST", action.path(), msgspec.json.encode(action), headers)
            response = connection.getresponse()
            body = response.read()
            if response.status == http.HTTPStatus.OK:
                answer: T = msgspec.json.decode(body, type=action.answer_type())
                return answer
            if response.status == http.HTTPStatus.INTERNAL_SERVER_ERROR:
                raise SetupError(f"The node met an error of its own. {self.home / LOG_FILE} has the details.")
            failure = msgspec.json.decode(body, type=Failure)
        except TimeoutError:
            raise SetupError(f"The node does not answer. See {self.home / LOG_FILE}, and end its process.") from None
        except (OSError, http.client.HTTPException, msgspec.MsgspecError):
            raise no_node from None  # it died, and something else may have its port now
        finally:
            connection.close()
        raise failure.error()

    def running(self) -> bool:
        try:
            self(GetStatus(), _STOP_S)
        except NoNode:
            return False
        return True

    def start(self, *options: str, tied: bool = False, **environment: str) -> subprocess.Popen[bytes] | None:
        """Start a node in the background unless one runs. Return its process if this call started it.

        A `tied` node stops when this process ends, however that comes about. Keep what is returned until then.
        """
        if self.running():
            return None
        log = self.home / LOG_FILE
        with writing(log), log.open("ab" if self.last_node().pid else "wb") as output:  # it may explain a crash
            process = start_apart(
                [sys.executable, "-P", "-m", "neargpu", "serve", "--background", *["--tied"] * tied, *options],
                {**os.environ, **environment, "NEARGPU_HOME": str(self.home), "PYTHONIOENCODING": "utf-8"},
                subprocess.PIPE if tied else subprocess.DEVNULL,
                output,
            )
        deadline = time.monotonic() + _START_S
        while not self.running():
            if process.poll() not in (None, AlreadyRunning.EXIT_CODE):  # or another command's node is nearly up
                reason = log.read_text("utf-8", "replace").strip().rpartition("\n")[2].removeprefix("neargpu: ")
                raise SetupError(reason or f"The node stopped as it started. See {log}.")
            if time.monotonic() > deadline:
                raise SetupError(f"The node did not start within {_START_S:.0f} s. See {log}.")
            time.sleep(_POLL_S)
        return process if process.poll() is None else None

    def renew_identity(self) -> Status:
        """Give the node a new identity, and return once it runs again."""
        before, deadline = self(GetStatus()).id, time.monotonic() + _START_S
        self(SettleIdentity(new=True))
        while time.monotonic() < deadline:
            with contextlib.suppress(NoNode):
                if (status := self(GetStatus())).id != before:
                    return status
            time.sleep(_POLL_S)
        raise SetupError(f"The node did not start again within {_START_S:.0f} s. See {self.home / LOG_FILE}.")

    def stop(self) -> bool:
        """Stop the node and wait until it has gone. Return whether one was running."""
        try:
            self(Quit(), _STOP_S)
        except NoNode:
            return False
        deadline = time.monotonic() + _STOP_S
        while (self.home / RunningNode.FILE).exists() and time.monotonic() < deadline:
            time.sleep(_POLL_S)
        return True


def post_summary(run: str, report: Report) -> None:
    """Give the window's panel the report that a run has ended with, if a node is there to take it."""
    with contextlib.suppress(Error):
        if report.devices:
            Control()(PostSummary(run, report), 1)
