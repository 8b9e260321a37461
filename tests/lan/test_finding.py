"""The ways in which finding a lender goes wrong on real networks."""

import pytest

import neargpu
from neargpu.api import actions
from neargpu.client.gpu import lease_of
from neargpu.store.pairings import Pairings
from testbed.machine import until


def online(laptop, name="den"):
    peer = laptop.peer(name)
    return peer if peer and peer.online else None


def computes(laptop):
    with laptop.borrow() as gpu:
        return gpu.xp.arange(4).sum().item() == 6


@pytest.fixture
def hosts(lan):
    return lan.host("den").start(), lan.host("laptop").start()


def test_the_lenders_first_address_is_one_that_the_borrower_cannot_reach(lan):
    lender, laptop = lan.host("den", plugged=False), lan.host("laptop").start()
    lan.plug(lender, "corp0", "10.77.9.1", bridge="vpn")
    lan.plug(lender, "eth0", lender.address)
    lender.start().ask(actions.Share("cpu"))
    assert lender.ask(actions.GetStatus()).addresses == ["10.77.9.1", lender.address]
    assert until(lambda: online(laptop)).address == lender.address
    laptop.attach_to(lender)
    assert computes(laptop) and len(laptop.json("peers")) == 1


@pytest.mark.parametrize(("slow", "fast"), [("eth0", "wlan0"), ("wlan0", "eth0")])
@pytest.mark.calm
def test_of_two_paths_the_faster_is_taken_and_shown(lan, hosts, slow, fast):
    lender, laptop = hosts
    for number, host in enumerate(hosts, 1):
        lan.plug(host, "wlan0", f"10.77.1.{number}", bridge="air")
        host.shape("20mbit", slow, burst="4kb")
    laptop.attach_to(lender)
    fast_address = {"eth0": lender.address, "wlan0": "10.77.1.1"}[fast]
    until(lambda: len(Pairings.load(laptop.home).lenders[0].addresses) == 2 and online(laptop).interface == fast)
    assert f"{fast_address} via {fast}" in laptop.cli("peers")
    with laptop.borrow() as gpu:
        assert lease_of(gpu)._channel._connection.getpeername()[0] == fast_address


@pytest.mark.parametrize("address", ["10.77.0.1", "10.77.0.1:24816", "[fd77::1]:24816", "fd77::1"])
def test_with_multicast_blocked_an_address_works_and_is_remembered(hosts, address):
    lender, laptop = hosts
    for number, host in enumerate(hosts, 1):
        host.drop("udp dport 5353")
        host.namespace.run(f"ip address add fd77::{number}/64 dev eth0 nodad")
    lender.ask(actions.Share("cpu"))
    assert "peers --add ADDRESS" in laptop.cli("peers")
    laptop.cli("peers", "--add", address)
    laptop.stop()
    laptop.start()
    assert until(lambda: online(laptop)).rtt_ms > 0
    lender.ask(actions.Unshare())
    until(lambda: not online(laptop))
    laptop.attach_to(lender)
    assert computes(laptop)
    laptop.cli("peers", "--forget", address)
    assert laptop.peer("den").remembered == []


def test_a_host_name_works_as_an_address(machine):
    lender, laptop = machine("den"), machine("laptop")
    lender.ask(actions.Share("cpu"))
    peer = laptop.ask(actions.AddAddress(f"LocalHost:{lender.ask(actions.GetStatus()).port}"))
    assert (peer.name, peer.online) == (lender.name, True)


def test_a_firewalled_port_is_named_with_the_command_that_opens_it(hosts):
    lender, laptop = hosts
    lender.drop("tcp dport 24816")
    lender.ask(actions.Share("cpu"))
    peer = until(lambda: laptop.peer("den"))
    assert not peer.online and "firewall" in peer.problem and "ufw allow 24816/tcp" in peer.problem
    with pytest.raises(neargpu.Unreachable, match="ufw allow"):
        laptop.ask(actions.StartPairing("den"))
    lender.drop_nothing()
    assert until(lambda: online(laptop)).problem is None


def test_the_network_comes_up_after_both_nodes(lan):
    lender, laptop = lan.host("den", plugged=False).start(), lan.host("laptop", plugged=False).start()
    lender.ask(actions.Share("cpu"))
    for host in (lender, laptop):
        lan.plug(host, "eth0", host.address)
    assert until(lambda: online(laptop)).address == lender.address


def test_lost_announcements_are_made_up_for(hosts):
    lender, laptop = hosts
    laptop.drop("udp dport 5353")
    lender.ask(actions.Share("cpu"))
    assert laptop.json("peers") == []  # by now every repeat of the announcement has been dropped
    laptop.drop_nothing()
    assert until(lambda: online(laptop))


def test_a_lender_whose_address_changes_is_found_again_and_its_lease_resumes(hosts):
    lender, laptop = hosts
    laptop.attach_to(lender)
    with laptop.borrow() as gpu:
        a = gpu.xp.arange(4)
        gpu.synchronize()
        lender.namespace.run("ip address flush dev eth0", "ip address add 10.77.0.99/24 dev eth0")
        assert a.sum() == 6
    (peer,) = laptop.json("peers")
    assert (peer["address"], peer["paired"]) == ("10.77.0.99", True)
    assert computes(laptop)


def test_a_crash_leaves_no_ghost_and_a_restart_no_double(hosts):
    lender, laptop = hosts
    lender.ask(actions.Share("cpu"))
    identity = until(lambda: online(laptop)).id
    lender.node.kill()
    lender.node.wait()
    until(lambda: not laptop.peer("den"))
    with pytest.raises(TimeoutError):  # its announcement is still cached, and must not bring it back as firewalled
        until(lambda: laptop.peer("den"), timeout=4)
    lender.name = "renamed"
    lender.start("--port", "24900")
    until(lambda: online(laptop, "renamed"))
    assert [(peer["id"], peer["address"]) for peer in laptop.json("peers")] == [(identity, f"{lender.address}:24900")]


def test_an_announcement_never_changes_a_stored_name_or_pin(lan, hosts):
    lender, laptop = hosts
    laptop.attach_to(lender)
    before = (laptop.home / "pairings.json").read_text()
    lender.stop()
    lan.host("den").start().ask(actions.Share("cpu"))
    until(lambda: len(laptop.json("peers")) == 2)
    with pytest.raises(neargpu.IdentityChanged):
        laptop.ask(actions.Attach("den"))
    assert (laptop.home / "pairings.json").read_text() == before
