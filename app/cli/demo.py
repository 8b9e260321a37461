"""`neargpu demo`: a real lender and a real borrower on this one machine, in homes that are thrown away."""

import os
import signal
import subprocess
import sys

from ..api.actions import GetGpus, Share
from ..api.records import Attached
from ..control.client import SHARE_S, Control
from ..control.loopback import attach, two_nodes
from ..errors import SetupError
from ..protocol.devices import ARRAYS, best_device
from ..protocol.terms import GAPS
from ..ui.launch import check_screen, open_window
from ..ui.runs import example
from .output import note, problem_of


def run_demo(headless: bool) -> None:
    if not headless:
        try:
            check_screen()
        except SetupError as error:
            note(f"{error}\nThe demo goes on in text.")
            headless = True
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # so that the nodes are stopped
    with two_nodes("demo") as (lender, borrower):
        attached = _connect(lender, borrower)
        if not headless:
            note("Close the window to end the demo.")
            label = f"{attached.name} on {attached.peer}"
            open_window(borrower, first_run=example("Fractal", f"{attached.peer_id}/{attached.device}", label))
            return
        command = [sys.executable, "-P", "-m", "neargpu.cli.demo_work"]
        code = subprocess.run(command, env={**os.environ, "NEARGPU_HOME": str(borrower.home)}).returncode
    if code:
        sys.exit(code)


def _connect(lender: Control, borrower: Control) -> Attached:
    devices = lender(GetGpus())
    best = best_device(devices)
    usable = best_device(device for device in devices if device.engine_for(ARRAYS) in device.engines)
    if best is not None and best is not usable and best.problem:
        note(f"{best.name} cannot be used yet: {problem_of(best)}")
    shared = lender(Share(usable.id if usable else None, agree=[*GAPS]), SHARE_S)  # to ourselves alone
    note(f"Lending {shared.name} on loopback" + (", since no GPU is usable." if shared.kind == "cpu" else "."))
    note(f"Paired over TLS, and attached it as {(attached := attach(borrower, lender)).alias}.")
    return attached
