"""The settings choose which networks a node lends on, and take effect at once."""

import json

import pytest

import neargpu
from neargpu.api import actions
from testbed.machine import until


def online(machine, name):
    return (peer := machine.peer(name)) and peer.online


def test_a_lender_is_reached_only_on_the_chosen_interfaces(lan):
    den, laptop, stranger = lan.host("den"), lan.host("laptop").start(), lan.host("stranger", plugged=False)
    lan.plug(den, "wlan0", "10.77.1.1", bridge="cafe")
    lan.plug(stranger, "wlan0", "10.77.1.3", bridge="cafe")
    den.start().ask(actions.Share("cpu"))
    stranger.start()
    until(lambda: online(stranger, "den"))

    assert json.loads(den.cli("settings", "--interfaces", "ETH0, ", "--json"))["interfaces"] == ["eth0"]
    until(lambda: not online(stranger, "den") and online(laptop, "den"))
    assert "not sharing" in stranger.ask(actions.AddAddress("10.77.1.1")).problem
    den.namespace.run("ip address flush dev eth0")
    until(lambda: "(eth0) is connected" in (den.ask(actions.GetStatus()).problem or ""))
    den.namespace.run("ip address add 10.77.0.99/24 dev eth0")
    until(lambda: online(laptop, "den") and laptop.peer("den").address == "10.77.0.99")

    den.stop()
    assert den.start().json("status")["addresses"] == ["10.77.0.99"]
    den.cli("settings", "--interfaces", "all")
    until(lambda: online(stranger, "den"))


def test_a_new_name_is_seen_at_once_and_ends_no_lease(lan):
    den, laptop, other = (lan.host(name).start() for name in ("den", "laptop", "other"))
    laptop.attach_to(den)
    until(lambda: online(other, "den"))
    with laptop.borrow() as gpu:
        held = gpu.xp.arange(4)
        den.cli("settings", "--name", "attic")
        until(lambda: online(other, "attic"))
        assert held.sum() == 6 and len(other.json("peers")) == 1
        den.cli("settings", "--port", "24900")
        with pytest.raises(neargpu.LenderLost, match="moved to another port"):
            held.sum().item()
    until(lambda: online(laptop, "den"))  # a pairing keeps the name that it was made with
