"""Records this release's samples, by using it between two nodes in a network that has only loopback.

What would take a GPU, a cheating lender or an installation is made up here, and written by the product's own code.
"""

# ruff: noqa: E402
from neargpu.client.gpu import lease_of
from testbed.namespaces import leave_the_network

leave_the_network()  # first of all, since it needs a process with one thread

import contextlib
import json
import os
import shutil
import sys
import tempfile
from pathlib import Path

import pytest
from PySide6.QtWidgets import QApplication

import neargpu
from installer.install import Receipt
from neargpu.api import actions
from neargpu.client.exact.record import accuse, record_speed
from neargpu.control.client import Control
from neargpu.discovery.mdns import _service_info
from neargpu.protocol.terms import GAPS
from neargpu.store.choices import Choices, StoredShare
from neargpu.store.settings import Settings
from neargpu.ui.model import Model
from neargpu.ui.service import Service
from neargpu.ui.window import Window
from testbed.machine import Machine, until
from testbed.vulkan import NO_VULKAN
from tests.compatibility.interface import interface
from tests.compatibility.scenes import GPU, PORT, TERMS, compute_with_arrays, json_keys
from tests.compatibility.wire import Side

HERE = Path(__file__).absolute().parent

TRAIN = """
import torch

layer = torch.nn.Linear(128, 128, bias=False)
layer.weight.data = torch.arange(128 * 128.0).reshape(128, 128) % 7
layer.cuda()
x = torch.arange(256.0).reshape(2, 128).cuda()
y = layer(x)
y.cpu()
y.sum().backward()
layer.weight.grad[0].cpu()
del x, y
try:
    torch.ones(3, device="cuda")[torch.tensor([7], device="cuda")].cpu()
except IndexError:
    print("refused")
"""


class Tap:
    def __init__(self, den):
        self.log, self.wire = den.home.with_suffix(".tap"), {}
        den.node = den.spawn(sys.executable, "-P", HERE / "tap.py", self.log, "serve", "--name", den.name)
        until(den.running)

    def connections(self, path):
        by_number = {}
        for line in self.log.read_text().split("\n")[:-1]:
            number, *piece = json.loads(line)
            by_number.setdefault(number, []).append(piece)
        return [each for each in by_number.values() if bytes.fromhex(each[0][1]).startswith(f"GET {path} ".encode())]

    def keep(self, name, path):
        self.wire[name] = self.connections(path)[-1]

    def keep_probe(self):
        """One round from before the pairing and one from after it, without the 48 KiB of the padded echo."""
        (connection, *_) = self.connections("/probe")
        borrower, lender = Side(connection, "borrower"), Side(connection, "lender")
        trips = list(zip(borrower.messages, lender.messages[1:], strict=False))
        paired = next(trip for trip in trips if b"paired\xc3" in trip[1].payload)
        pieces = [borrower.head, lender.head + lender.messages[0].raw]
        pieces += [message.raw for trip in (*trips[:2], paired) for message in trip]
        self.wire["probe"] = [[("borrower", "lender")[at % 2], piece.hex()] for at, piece in enumerate(pieces)]


def pair(den, laptop, tap, folder):
    laptop.pair_with(den)
    tap.keep("invitation", "/pair")
    laptop.cli("unpair", den.name)
    tap.keep("forget", "/probe")
    laptop.cli("peers", "--add", f"127.0.0.1:{PORT}")
    laptop.stop()
    tap.log.write_text("")
    exchange = laptop.start().ask(actions.StartPairing(den.name))
    den.ask(actions.AnswerRequest(den.ask(actions.GetRequests())[-1].id, exchange.code))
    laptop.ask(actions.ConfirmPairing(exchange.id, True))
    until(lambda: laptop.ask(actions.GetPairing(exchange.id)).over)
    laptop.cli("attach", den.name)
    tap.keep("pairing", "/pair")
    tap.keep_probe()
    service = _service_info(den.ask(actions.GetStatus()).id, den.name, PORT, ["127.0.0.1"])
    tap.wire |= {"code": exchange.code, "announcement": {"name": service.name, "text": service.text.hex()}}
    den.cli("allow", laptop.name, "kernels")
    (folder / "invitation.txt").write_text(den.cli("invite"))


def borrow(den, laptop, tap, folder):
    def keep_lease(name):
        until(lambda: not den.ask(actions.GetStatus()).leases)
        tap.keep(name, "/lease")

    with laptop.borrow() as gpu:
        compute_with_arrays(gpu)
    keep_lease("arrays")
    (den.home / "loans.jsonl").rename(den.home / "loans.old.jsonl")
    (folder.parent / "train.py").write_text(TRAIN)
    for _ in ("fills the upload cache", "recalls from it"):
        assert laptop.cli("run", "--report", folder / "report.json", "train.py", cwd=folder.parent) == "refused\n"
    keep_lease("torch")
    with pytest.raises(neargpu.NotShared), laptop.borrow(f"{den.name}/cuda:7"):
        pass
    keep_lease("refused")
    with pytest.raises(neargpu.LenderLost), laptop.borrow() as gpu:
        with lease_of(gpu).exclusive:
            lease_of(gpu)._channel._torn = True
        gpu.synchronize()
        den.cli("end", lease_of(gpu).id)
        gpu.synchronize()
    keep_lease("resumed")


def finish_homes(den, laptop):
    with Choices.edit(den.home) as choices:
        choices.shares.append(StoredShare(GPU, TERMS))
        choices.agreed_gaps[GPU] = [*GAPS]
    with Settings.edit(laptop.home) as settings:
        settings.worker_python = "/opt/engines/bin/python"
    application = QApplication(["NearGPU", "-platform", "offscreen"])
    model = Model(Service(Control(laptop.home)))
    remembered, window = model.memory.remembered, Window(model)
    remembered.theme, remembered.terms[GPU], remembered.deterministic = "dark", TERMS, True
    remembered.script, remembered.arguments, remembered.python = "train.py", "--epochs 3", "/opt/engines/bin/python"
    window.show()
    window._remember_layout()
    application.shutdown()


def save(path, value):
    path.write_text(json.dumps(value, indent=1) + "\n")


def record(folder, den, laptop):
    tap = Tap(den)
    den.ask(actions.ChangePreferences(port=str(PORT), interfaces=["lo"], cache_size="1G"))
    den.ask(actions.Share("cpu", memory="2G", leases="3"))
    shutil.copy(den.home / "node.json", folder)
    pair(den, laptop.start(), tap, folder)
    borrow(den, laptop, tap, folder)
    save(folder / "wire.json", tap.wire)
    den.stop()
    den.start().ask(actions.GetStatus(settled=True))
    laptop.cli("bench")
    save(folder / "keys.json", json_keys(den, laptop, folder / "report.json", folder))
    with laptop.borrow() as gpu:
        record_speed(lease_of(gpu), 2.5e10, "claimed less time than the work can take")
        accuse(lease_of(gpu), "multiplied two matrices wrongly")
        save(folder / "interface.json", interface(gpu))
    for machine in (laptop, den):
        machine.stop()
    finish_homes(den, laptop)
    for machine in (laptop, den):
        shutil.copytree(machine.home, folder / machine.home.name, ignore=shutil.ignore_patterns("__pycache__", "*.log"))
    receipt = Receipt(source="/opt/neargpu", ref="v1", engines=False, files=["/home/zoe/.local/bin/neargpu"])
    receipt.save(folder / "install.json")


def main():
    if (target := HERE / neargpu.__version__).exists():
        sys.exit(f"{target} exists, and samples are never made again. Raise the version first.")
    os.environ.update(NO_VULKAN)
    with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as stack:
        den, laptop = Machine("den-pc", Path(scratch, "den")), Machine("Zoë's laptop", Path(scratch, "laptop"))
        stack.callback(den.close)
        stack.callback(laptop.close)
        (folder := Path(scratch, "samples")).mkdir()
        record(folder, den, laptop)
        shutil.copytree(folder, target)


main()
