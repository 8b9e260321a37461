"""What a node keeps, and whom it lets in."""

import http.client
import json
import shutil
import socket
import ssl
import sys

import psutil
import pytest

import neargpu
from neargpu.api import actions
from neargpu.protocol.frames import CALLS, pack
from neargpu.protocol.lease import Open, Resume
from neargpu.protocol.version import VERSIONS, Versions
from neargpu.store.running import RunningNode
from neargpu.store.settings import Settings
from testbed.machine import until
from testbed.patience import HANG_S
from testbed.wire import open_lease, reason_for_ending


def listening(machine):
    return {each.laddr for each in psutil.Process(machine.node.pid).net_connections("tcp") if each.status == "LISTEN"}


def test_a_node_listens_only_while_it_shares_and_only_where_it_is_confined(machine):
    lender = machine("den")
    (control,) = listening(lender)
    lender.ask(actions.Share("cpu"))
    assert listening(lender) == {control, ("127.0.0.1", lender.ask(actions.GetStatus()).port)}
    lender.ask(actions.Unshare())
    assert listening(lender) == {control} and control.ip == "127.0.0.1"


def test_identity_pairings_shares_and_attachments_survive_a_crash(pair):
    lender, laptop = pair
    lender.cli("share", "cpu", "--memory", "1g")
    before = [each.json("status") for each in pair]
    for each in pair:
        each.node.kill()
        each.node.wait()
    lender.json("status")  # any command starts a node; this one comes back on another port
    until(lambda: laptop.json("status")["attached"][0]["online"])
    for old, new in zip(before, [each.json("status") for each in pair], strict=True):
        assert [old[key] for key in ("name", "id", "pairings", "attached")] == [
            new[key] for key in ("name", "id", "pairings", "attached")
        ]
    assert [each["memory_limit"] for each in lender.json("status")["shared"]] == [2**30]
    laptop.stop()
    with laptop.borrow() as gpu:  # with no node of its own
        assert gpu.xp.ones(2).sum() == 2


def test_a_stranger_learns_only_the_name_and_the_devices_figures(machine):
    lender, laptop = machine("den"), machine("laptop")
    lender.ask(actions.Share("cpu"))
    (device,) = until(lambda: laptop.peer(lender.name)).devices
    assert device.memory_total and (device.uuid, device.temperature, device.problem) == (None, None, None)


@pytest.mark.parametrize("headers", [{}, {"Authorization": "Bearer wrong"}, {"Origin": "null", "Authorization": None}])
def test_the_control_api_refuses_strangers_and_web_pages(machine, headers):
    lender = machine("den")
    node = RunningNode.load(lender.home)
    connection = http.client.HTTPConnection("127.0.0.1", node.port)
    connection.request("POST", actions.Quit.path(), "{}", {k: v or f"Bearer {node.token}" for k, v in headers.items()})
    assert connection.getresponse().status == 403
    connection.close()
    assert lender.running()


def test_a_lease_needs_the_token_the_version_and_to_resume_the_secret(pair):
    lender, laptop = pair
    with pytest.raises(neargpu.NotPaired):
        open_lease(laptop, Open(VERSIONS, []), token=b"x" * 32)
    with pytest.raises(neargpu.VersionMismatch, match=f"protocol 1.*protocol 7.*Update NearGPU on {lender.name}"):
        open_lease(laptop, Open(Versions(7, 7), []))
    with pytest.raises(neargpu.NotShared, match="It shares: cpu"):
        open_lease(laptop, Open(VERSIONS, [], "cuda:5"))
    assert lender.ask(actions.GetStatus()).leases == []
    connection, opened = open_lease(laptop, Open(Versions(1, 7), ["resume", "telepathy"]))
    with connection:
        assert (opened.version, opened.features) == (1, ["resume"])
        with pytest.raises(neargpu.LenderLost):
            open_lease(laptop, Open(VERSIONS, [], resume=Resume(opened.lease, b"guess", 0)))


def test_another_borrower_cannot_resume_a_lease_even_with_its_secret(pair, machine):
    (lender, laptop), other = pair, machine("other")
    other.pair_with(lender)
    connection, opened = open_lease(laptop, Open(VERSIONS, ["resume"]))
    resuming = Open(VERSIONS, ["resume"], resume=Resume(opened.lease, opened.secret, 0))
    with connection:
        with pytest.raises(neargpu.LenderLost):
            open_lease(other, resuming)
        again, resumed = open_lease(laptop, resuming)
        again.close()
    assert resumed.lease == opened.lease


@pytest.mark.parametrize("nonsense", [b"\xff" * 40, pack(CALLS, 5), pack(CALLS, 1, payload=b"\xc1")], ids=len)
def test_nonsense_ends_that_lease_and_no_other(laptop, nonsense):
    with laptop.borrow() as gpu:
        connection, _ = open_lease(laptop, Open(VERSIONS, []))
        with connection:
            connection.sendall(nonsense)
            assert type(reason_for_ending(connection)) is neargpu.LenderLost
        assert gpu.xp.ones(2).sum() == 2


def test_only_tls_1_3_is_spoken(laptop):
    old = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    old.check_hostname, old.verify_mode, old.maximum_version = False, ssl.CERT_NONE, ssl.TLSVersion.TLSv1_2
    port = laptop.lender.ask(actions.GetStatus()).port
    with socket.create_connection(("127.0.0.1", port)) as plain, pytest.raises(OSError):
        old.wrap_socket(plain)


def test_the_workers_interpreter_is_a_setting(machine, numpy_only):
    lender, laptop = machine("den", start=False), machine("laptop")
    Settings(worker_python=str(lender.home / "nowhere")).save(lender.home)
    lender.start("--port", "0")
    with pytest.raises(neargpu.Error, match=r"cannot be shared: There is no Python at .*nowhere"):
        lender.ask(actions.Share("cpu"))
    lender.stop()
    (lender.home / "settings.json").write_text(json.dumps({"worker_python": str(numpy_only), "port": 0}))
    laptop.attach_to(lender.start())
    with laptop.borrow() as gpu:
        command = psutil.Process(lender.ask(actions.GetStatus()).leases[0].pid).cmdline()
        assert command[0].startswith(str(numpy_only)) and command[0] != sys.executable
        assert gpu.xp.ones(2).sum() == 2


@pytest.mark.parametrize(
    "lose", [shutil.rmtree, lambda home: home.rename(home.with_name("moved"))], ids=["deleted", "moved"]
)
def test_a_node_that_has_lost_its_home_stops_lending(pair, lose):
    den, laptop = pair
    with pytest.raises(neargpu.LenderLost, match="shut NearGPU down"), laptop.borrow() as gpu:
        old = den.node
        lose(den.home)
        den.start("--port", "0")
        assert old.wait(HANG_S) == 0
        gpu.xp.ones(1).get()
    assert den.running() and not den.ask(actions.GetStatus()).shared
