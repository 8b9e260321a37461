"""The command line as a person uses it, and what it says to bad input."""

import contextlib
import os
import re
import socket
import sys

import pytest

import neargpu
from neargpu.api import actions
from testbed.machine import NEARGPU, until

DEVICE_KEYS = {"id", "name", "kind", "memory_total", "memory_free", "utilization", "engines"}


def refused(machine, *arguments, says, **options):
    """Check for one clear message, no traceback, and no loss of pairings."""
    stored = machine.home / "pairings.json"
    tokens = re.findall(r'"token\w*": .*', stored.read_text()) if stored.exists() else []
    result = machine.attempt(*arguments, **options)
    assert result.returncode == 1 and "Traceback" not in result.stderr
    (message,) = [line for line in result.stderr.splitlines() if line.startswith("neargpu: ")]
    assert re.search(says, message), message
    assert not tokens or re.findall(r'"token\w*": .*', stored.read_text()) == tokens


def test_json_has_the_promised_keys(pair):
    lender, laptop = pair
    with laptop.borrow():
        status = lender.json("status")
    assert set(lender.json("gpus")[0]) >= DEVICE_KEYS and set(status["shared"][0]) >= DEVICE_KEYS | {"memory_limit"}
    assert set(status["leases"][0]) >= {"id", "peer", "device", "pid"} and status["leases"][0]["peer"] == laptop.name
    peer = next(peer for peer in laptop.json("peers") if peer["name"] == lender.name)
    assert (peer["id"], peer["address"], peer["online"], peer["paired"]) == (
        status["id"],
        *status["addresses"],
        True,
        True,
    )
    assert peer["rtt_ms"] > 0 and set(peer["devices"][0]) >= DEVICE_KEYS
    lender.cli("unshare")
    peer = next(peer for peer in laptop.json("peers") if peer["name"] == lender.name)
    assert (peer["online"], peer["rtt_ms"], peer["devices"]) == (False, None, [])


def test_attached_devices_are_numbered_in_order(machine):
    first, second, laptop = machine("first"), machine("second"), machine("laptop")
    for lender in (first, second):
        laptop.attach_to(lender)
    assert "as cuda:1" in laptop.cli("attach", f"{second.name}/CPU")
    for target, lender in ((None, first), ("cuda", first), ("cuda:1", second), (f"{second.name.upper()}/cpu", second)):
        with laptop.borrow(target) as gpu:
            assert gpu.peer == lender.name
    with (
        pytest.raises(neargpu.NotAttached, match="cuda:2 is not attached: the last is cuda:1"),
        laptop.borrow("cuda:2"),
    ):
        pass
    with pytest.raises(neargpu.BadInput, match="1 is not a target"), laptop.borrow(1):
        pass
    assert first.name in laptop.cli("detach", first.name)
    assert [(each["alias"], each["peer"]) for each in laptop.json("status")["attached"]] == [("cuda:0", second.name)]
    laptop.cli("detach")
    with pytest.raises(neargpu.NotAttached, match="neargpu attach"), laptop.borrow():
        pass


def test_sizes_and_devices(machine):
    lender = machine("den")
    total = lender.json("gpus")[-1]["memory_total"]
    for text, limit in (("0.5 GB", 2**29), ("1 gib", 2**30), ("50%", total // 2), ("None", None)):
        lender.cli("share", "cpu", "--memory", *text.split())
        assert lender.json("status")["shared"][0]["memory_limit"] == limit
    refused(lender, "share", "--memory", "lots", says="not a size.*8G")
    refused(lender, "share", "cuda:9", says="no device 'cuda:9'. It has: .*cpu")


def test_an_unknown_peer(pair):
    lender, laptop = pair
    refused(laptop, "pair", "no body", says=f"No peer is called 'no body'.*{lender.name}.*give its address")
    refused(laptop, "unpair", "nobody", says=f"not paired with 'nobody'.*{lender.name}")
    refused(laptop, "detach", "nobody", says="'nobody' is not attached")
    refused(laptop, "attach", f"{lender.name}/cuda:3", says="does not share cuda:3. It shares: cpu")
    refused(laptop, "attach", "127.0.0.1:1", says="not sharing anything")
    refused(laptop, "run", "--on", "nobody", "-c", "pass", says="not paired with 'nobody'.*neargpu pair")
    refused(lender, "peers", "--add", lender.json("status")["addresses"][0], says="is this machine")


def test_a_wrong_code_in_two_terminals(machine):
    lender, laptop = machine("den"), machine("laptop")
    refused(lender, "requests", says="Nothing is shared")
    lender.cli("share", "cpu")
    refused(laptop, "attach", lender.name, says=f"not paired.*neargpu pair {lender.name}")
    asking = laptop.spawn(*NEARGPU, "pair", lender.name)
    code = int(re.sub(r"\D", "", asking.stdout.readline()))
    # A slip that is not six digits is asked for again, and does not use up the one try.
    refused(lender, "requests", typed=f"12\n{(code + 1) % 10**6:06}\n", says="not the one shown.*again")
    assert asking.wait(20) == 1 and "not the one shown" in asking.stderr.read()


def test_pairing_survives_a_closed_terminal_and_a_closed_input(machine):
    lender, laptop = machine("den"), machine("laptop")
    lender.cli("share", "cpu")
    abandoned = laptop.spawn(*NEARGPU, "pair", lender.name)
    abandoned.stdout.readline()
    abandoned.kill()
    closing = {"preexec_fn": lambda: os.close(0)} if sys.platform != "win32" else {}
    refused(laptop, "pair", lender.name, says="cancelled", **closing)
    refused(laptop, "attach", lender.name, says="not paired", **closing)
    assert "as cuda:0" in laptop.cli("attach", lender.cli("invite"))
    assert laptop.cli("pair", lender.name).startswith("Already paired")


def test_a_used_or_damaged_invitation(pair, machine):
    lender, other = pair[0], machine("other")
    invitation = lender.cli("invite")
    assert re.fullmatch(r"neargpu1-\w+\n", invitation)
    refused(other, "pair", invitation[:-12], says="cut short")
    other.cli("pair", invitation)
    refused(other, "pair", invitation, says=f"already been used.*`neargpu invite` on {lender.name}")
    refused(lender, "pair", lender.cli("invite"), says="this very machine")


def test_a_changed_certificate_is_a_hard_stop(pair):
    lender, laptop = pair
    port = str(lender.ask(actions.GetStatus()).port)
    lender.stop()
    (lender.home / "identity.pem").unlink()
    lender.start("--port", port).ask(actions.GetStatus(settled=True))
    with pytest.raises(neargpu.IdentityChanged), laptop.borrow():
        pass
    for command in (("attach", lender.name), ("pair", lender.name), ("attach", f"127.0.0.1:{port}")):
        refused(laptop, *command, says=f"certificate has changed.*neargpu unpair {lender.name}")
    laptop.cli("unpair", lender.name)
    laptop.attach_to(lender)
    with laptop.borrow() as gpu:
        assert gpu.xp.ones(2).sum() == 2


def test_another_protocol_version(pair):
    lender, laptop = pair
    port = str(lender.ask(actions.GetStatus()).port)
    lender.stop()
    future = "import neargpu.protocol.version as v; v.VERSIONS = v.Versions(2, 2); import neargpu.__main__"
    lender.node = lender.spawn(sys.executable, "-c", future, "serve", "--port", port)
    until(lambda: lender.running() and lender.ask(actions.GetStatus()).port)
    says = f"this machine speaks protocol 1, and on {lender.name} protocol 2. Update NearGPU on this machine"
    refused(laptop, "attach", lender.name, says=says)
    assert re.search(says, laptop.cli("peers"))
    with pytest.raises(neargpu.VersionMismatch, match="Update NearGPU on the borrower"), laptop.borrow():
        pass


def test_a_taken_port(pair):
    lender = pair[0]
    port = lender.ask(actions.GetStatus()).port
    lender.cli("share", "cpu", "--port", str(port))
    lender.stop()
    with contextlib.closing(socket.create_server(("127.0.0.1", port))):
        refused(lender, "serve", says=f"port {port}: another program is using it.*--port")
        refused(lender, "share", says=f"port {port}: another program is using it.*--port")
        assert "another program" in lender.json("status")["problem"]
    until(lambda: lender.ask(actions.GetStatus()).port == port)


@pytest.mark.parametrize("file", ["settings.json", "choices.json", "identity.pem"])
def test_a_damaged_file_stops_the_node_and_deleting_it_keeps_the_pairings(pair, file):
    laptop = pair[1]
    laptop.stop()
    (laptop.home / file).write_text('{"version": 1, "na')
    for command in ("serve", "status"):
        refused(laptop, command, says=f"{file} is damaged.*delete it")
    (laptop.home / file).unlink()
    assert [each["name"] for each in laptop.json("status")["pairings"]] == [pair[0].name]


def test_one_node_per_user_and_quit(machine):
    lender = machine("den")
    refused(lender, "serve", says="already running.*neargpu quit")
    assert (lender.cli("quit"), lender.node.wait(20), lender.cli("quit")) == ("Stopped.\n", 0, "No node was running.\n")
    racing = [lender.spawn(*NEARGPU, "status", "--json") for _ in range(3)]
    assert len({re.search(r'"pid": \d+', each.communicate()[0])[0] for each in racing}) == 1


def test_a_bad_interface_and_a_missing_screen(machine):
    laptop = machine("laptop", start=False)
    refused(laptop, "status", env={"NEARGPU_INTERFACE": "eth0"}, says="NEARGPU_INTERFACE is 'eth0'.*127.0.0.1")
    refused(laptop, env={"QT_QPA_PLATFORM": "", "SSH_CONNECTION": "1"}, says="no screen.*--help")


def test_a_name_that_the_console_cannot_show(machine):
    lender = machine("工房")
    assert lender.name in lender.cli("status")
    assert "\\u5de5" in lender.cli("status", env={"PYTHONIOENCODING": "ascii"})


def test_the_demo_does_real_work_and_leaves_nothing(machine, tmp_path):
    user, scratch = machine("user", start=False), tmp_path / "scratch"
    scratch.mkdir()
    out = user.cli("demo", env={"QT_QPA_PLATFORM": "", "SSH_CONNECTION": "1", "TMPDIR": str(scratch)})
    assert float(re.search(r"residual (\S+)\.", out)[1]) < 1e-4 and "on demo-lender; overhead at most" in out
    assert list(scratch.iterdir()) == [] and not user.home.exists()
