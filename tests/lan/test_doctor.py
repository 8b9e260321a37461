"""`neargpu doctor` tells each way of failing from the others, on a real LAN."""

import json
import sys

import pytest

from neargpu.api import actions
from testbed.machine import until

NEWER = """
from neargpu.protocol import version
version.VERSIONS = version.Versions(7, 9)
from neargpu.cli.main import main
main()
"""


@pytest.fixture
def hosts(lan):
    return lan.host("den").start(), lan.host("laptop").start()


def problems(machine, *peer):
    result = machine.attempt("doctor", "--json", *peer)
    found = {each["code"]: each for each in json.loads(result.stdout) if each["level"] == "problem"}
    assert result.returncode == bool(found)
    return found


def test_from_not_sharing_to_working(hosts, numpy_only):
    den, laptop = hosts
    assert problems(laptop, den.address).keys() == {"not-sharing"}
    assert problems(laptop, "den.invalid").keys() == problems(laptop, "Den", "PC").keys() == {"no-such-host"}
    assert problems(den, den.address).keys() == {"own-address"}
    assert problems(laptop, "10.77.0.200").keys() == {"no-answer"}
    den.ask(actions.ChangePreferences(worker_python=str(numpy_only)))
    den.ask(actions.Share("cpu"))
    until(lambda: laptop.peer("den"))
    assert problems(den, den.address).keys() == {"own-address"}
    assert "port 24816, not 24817" in problems(laptop, f"{den.address}:24817")["wrong-port"]["text"]
    found = problems(laptop, "DEN")
    assert found.keys() == {"not-paired", "engine-missing"} and "lacks PyTorch" in found["engine-missing"]["text"]
    laptop.pair_with(den)
    assert problems(laptop, den.address).keys() == {"engine-missing"}
    den.ask(actions.Unpair("laptop"))
    assert "has unpaired this machine" in problems(laptop, "den")["not-paired"]["text"]
    assert laptop.ask(actions.GetSnapshot()).peers[0].remembered == []  # asking changed nothing


@pytest.mark.parametrize("multicast", ["works", "blocked"])
@pytest.mark.parametrize("dropped", ["tcp dport 24816", "meta l4proto tcp iif eth0"])
def test_a_blocked_port_comes_with_the_command_that_opens_it(hosts, multicast, dropped):
    den, laptop = hosts
    den.drop(dropped)
    if multicast == "blocked":
        laptop.drop("udp dport 5353")
    den.ask(actions.Share("cpu"))
    found = problems(laptop, den.address)
    assert found.keys() == {"port-blocked"} and "ufw allow 24816/tcp" in found["port-blocked"]["command"]


def test_a_lender_that_has_just_gone_is_not_said_to_be_awake(hosts):
    den, laptop = hosts
    laptop.attach_to(den)
    den.namespace.run("ip link set eth0 down")
    until(lambda: not laptop.peer("den").online)
    (found,) = problems(laptop, "den").values()
    assert "gone to sleep" in found["text"] or found["code"] == "no-answer"


def test_blocked_multicast_is_a_problem_until_the_address_is_remembered(hosts):
    den, laptop = hosts
    laptop.drop("udp dport 5353")
    den.ask(actions.Share("cpu"))
    said = laptop.cli("doctor")
    assert "block discovery" in said and "ufw allow 5353/udp" in said and laptop.address in said
    assert "ufw allow 24816/tcp" in den.cli("doctor")
    laptop.cli(*problems(laptop, den.address)["not-announced"]["command"].split()[1:])
    assert "not-announced" not in problems(laptop, den.address)


def test_a_reinstalled_lender_has_a_changed_identity(hosts):
    den, laptop = hosts
    laptop.attach_to(den)
    den.stop()
    (den.home / "identity.pem").unlink()
    den.start().ask(actions.Share("cpu"))
    for peer in ("den", den.address):
        found = problems(laptop, peer)
        assert "identity-changed" in found and "not-paired" not in found


def test_another_protocol_version_names_the_side_to_update(lan):
    den, laptop = lan.host("den"), lan.host("laptop").start()
    den.spawn(sys.executable, "-c", NEWER, "serve", "--name", "den")
    until(den.running)
    den.ask(actions.Share("cpu"))
    found = problems(laptop, den.address)
    assert found.keys() == {"wrong-version"} and "Update NearGPU on this machine" in found["wrong-version"]["text"]


def test_a_machine_with_no_network_or_a_confined_one_is_told_so(lan, machine):
    assert problems(lan.host("laptop", plugged=False).start()).keys() == {"no-network"}
    assert problems(machine("laptop")).keys() == {"confined"}
