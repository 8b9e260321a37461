"""A machine's own device, attached as `local`."""

import json

import msgspec
import pytest

import neargpu
from neargpu.api import actions
from neargpu.store.local import LocalPort

BOTH = """
import torch
own, lent = torch.arange(4.0, device="cuda:1"), torch.ones(4, device="cuda:0")
print(torch.cuda.device_count(), (own.to("cuda:0") + lent).tolist())
"""


def test_it_computes_beside_a_neighbours_and_shares_nothing(machine):
    den, laptop = machine("den"), machine("laptop")
    laptop.attach_to(den)
    assert laptop.cli("attach", "local/cpu").endswith("on local as cuda:1.\n")
    assert laptop.cli("run", "-c", BOTH) == "2 [1.0, 2.0, 3.0, 4.0]\n"
    assert len(laptop.cli("run", "nvidia-smi", "-L").splitlines()) == 2
    assert [device.id for device in laptop.peer("local").devices] == ["cpu"]
    status = laptop.ask(actions.GetStatus())
    assert (status.shared, status.port, [each.name for each in status.pairings]) == ([], None, [den.name])
    assert laptop.ask(actions.GetLoans()) == []
    assert "on local" in laptop.cli("detach", "local")
    assert laptop.peer("local") is None
    assert "neargpu attach local" in laptop.attempt("run", "--on", "local", "-c", "pass").stderr


def test_it_lasts_across_a_restart_and_says_when_the_node_is_missing(machine):
    laptop = machine("laptop")
    laptop.cli("attach", "local")
    laptop.stop()
    with pytest.raises(neargpu.Error, match="its node, which has stopped"), laptop.borrow():
        pass
    with laptop.start("--port", "0").borrow("local") as gpu:
        assert int(gpu.xp.arange(5).sum()) == 10


def test_a_shares_terms_and_its_end_leave_the_owners_program_alone(machine):
    den = machine("den")
    den.cli("share", "cpu", "--memory", "64MB", "--agree")
    den.cli("attach", "local")
    with den.borrow() as gpu:
        ones = gpu.xp.ones(2**27, "uint8")
        den.cli("unshare")
        assert int(ones.sum()) == 2**27


def test_the_port_serves_nobody_without_the_token(machine):
    laptop = machine("laptop")
    laptop.cli("attach", "local")
    stored = LocalPort.load(laptop.home)
    assert [address.host for address in stored.lender.addresses] == ["127.0.0.1"]
    stored.lender.token = bytes(32)
    (laptop.home / LocalPort.FILE).write_text(json.dumps(msgspec.to_builtins(stored)))
    with pytest.raises(neargpu.NotPaired), laptop.borrow():
        pass
