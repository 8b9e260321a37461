"""What Windows, WSL and macOS do otherwise, with stand-ins for each. `python -m testbed.wine` goes further."""

import asyncio
import errno
import gc
import logging
import stat
import sys
from types import SimpleNamespace

import aiohttp
import psutil
import pytest
from typer.testing import CliRunner

from neargpu.cli.main import app
from neargpu.devices import builds
from neargpu.discovery import mdns, route
from neargpu.discovery.interfaces import Network
from neargpu.discovery.neighbourhood import Neighbour
from neargpu.link import dial
from neargpu.node.borrowing.peers import unreachable
from neargpu.node.doctor import machine, peer
from neargpu.protocol.addresses import Address
from neargpu.store import files
from neargpu.system import LOCAL_NETWORK_ADVICE, event_loop, firewall, make_private_folder

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="its stand-ins are for Linux")

PYTHON = r"C:\Users\José\AppData\Local\Programs\NearGPU\python\python.exe"
DECLINED = f"v2.33|Action=Block|Active=TRUE|Dir=In|Protocol=6|Profile=Public|App={PYTHON.lower()}|Name=python.exe|"


@pytest.mark.parametrize(
    ("rule", "blocks"),
    [
        (DECLINED, True),
        (DECLINED.replace(r"c:\users\josé", "%USERPROFILE%"), True),
        (DECLINED.replace("Block", "Allow"), False),
        (DECLINED.replace("TRUE", "FALSE"), False),
        (DECLINED.replace("Dir=In", "Dir=Out"), False),
        (DECLINED.replace("neargpu", "other"), False),
    ],
)
def test_a_declined_firewall_prompt_is_found_and_its_rules_go_before_any_is_added(monkeypatch, rule, blocks):
    monkeypatch.setenv("USERPROFILE", r"C:\Users\José")
    monkeypatch.setattr(psutil.Process, "exe", lambda self: PYTHON)
    monkeypatch.setattr(firewall, "_windows_rules", lambda: ["", rule])
    removal = f'netsh advfirewall firewall delete rule name=all dir=in program="{PYTHON}"'
    assert [each.command for each in machine._windows() if each.code == "program-blocked"] == [removal] * blocks
    assert (CliRunner().invoke(app, ["firewall"]).stdout.splitlines()[0] == removal) is blocks


def test_the_macos_firewall_rule_names_the_program_that_really_runs(monkeypatch):
    inner = "/Library/Frameworks/Python.framework/Versions/3.14/Resources/Python.app/Contents/MacOS/Python"
    monkeypatch.setattr(psutil.Process, "exe", lambda self: inner)
    monkeypatch.setattr(sys, "platform", "darwin")
    assert firewall.own_firewall_command(24816, "tcp").endswith(f"--add {inner} --unblockapp {inner}")


@pytest.mark.parametrize(
    ("release", "mode", "hidden"),
    [
        ("6.6.87.2-microsoft-standard-WSL2", "nat", True),
        ("6.6.87.2-microsoft-standard-WSL2", "mirrored", False),
        ("4.19.128-microsoft-standard", None, True),
        ("4.4.0-19041-Microsoft", None, False),
        ("6.1.0-37-amd64", None, False),
    ],
)
def test_the_doctor_knows_when_wsl_has_a_network_of_its_own(tmp_path, monkeypatch, release, mode, hidden):
    if mode:
        (tmp_path / "wslinfo").write_text(f"#!/bin/sh\necho {mode}\n")
        (tmp_path / "wslinfo").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr("platform.release", lambda: release)
    assert ["networkingMode=mirrored" in each.text for each in machine._windows()] == [True] * hidden


@pytest.mark.parametrize("system", ["darwin", "linux"])
def test_no_route_to_host_is_explained_on_macos_wherever_it_is_met(monkeypatch, system):
    no_route, address = OSError(errno.EHOSTUNREACH, "No route to host"), Address("127.0.0.1", 24816)

    def contact(*_):
        raise aiohttp.ClientConnectorError(SimpleNamespace(host=address.host, port=address.port, ssl=True), no_route)

    async def probe():
        probed = asyncio.Event()
        owner = SimpleNamespace(turn=lambda: asyncio.sleep(0), on_probe=lambda _: probed.set(), interval_s=1)
        way = route.Route(address, owner)
        await probed.wait()
        way.stop()
        nobody = SimpleNamespace(mdns=SimpleNamespace(heard={}))
        return unreachable(Neighbour(routes=[way])), (await peer._unreachable(nobody, way)).text

    monkeypatch.setattr(route, "contact", contact)
    monkeypatch.setattr(sys, "platform", system)
    told = [*asyncio.run(probe()), dial._explain(SimpleNamespace(name="den-pc", addresses=[address]), no_route)]
    assert [LOCAL_NETWORK_ADVICE in str(each) for each in told] == [system == "darwin"] * 3


def test_only_in_a_windows_profile_does_a_private_folder_inherit_its_rights(tmp_path, monkeypatch):
    monkeypatch.setenv("USERPROFILE", str(tmp_path / "profile"))
    (tmp_path / "plain").mkdir()
    make_private_folder(tmp_path / "profile/linux")
    monkeypatch.setattr(sys, "platform", "win32")
    make_private_folder(tmp_path / "elsewhere")
    made = [tmp_path / "profile/linux", tmp_path / "elsewhere", files.new_folder(tmp_path / "profile")]
    modes = [stat.S_IMODE(each.stat().st_mode) for each in (*made, tmp_path / "plain")]
    assert modes[:3] == [0o700, 0o700, modes[3]]


def test_under_the_stores_python_the_home_is_where_other_programs_see_it(tmp_path, monkeypatch):
    (tmp_path / "LocalCache").mkdir()
    (tmp_path / "home").symlink_to("LocalCache")
    monkeypatch.setenv("NEARGPU_HOME", str(tmp_path / "home"))
    monkeypatch.setattr(sys, "platform", "win32")
    assert files.home().name == "home"
    monkeypatch.setattr(sys, "base_prefix", "/Program Files/WindowsApps/PythonSoftwareFoundation.Python.3.13")
    assert files.home().name == "LocalCache"


@pytest.mark.parametrize(
    ("system", "processor", "build", "why"),
    [
        ("darwin", "x86_64", "macosx-11.0-x86_64", "Intel Macs"),
        ("win32", "ARM64", "win-arm64", "ARM Python"),
        ("win32", "ARM64", "win-amd64", None),
        ("darwin", "arm64", "macosx-11.0-arm64", None),
    ],
)
def test_pytorch_is_not_asked_for_where_there_is_none(monkeypatch, system, processor, build, why):
    monkeypatch.setattr(sys, "platform", system)
    monkeypatch.setattr("platform.machine", lambda: processor)
    monkeypatch.setattr("sysconfig.get_platform", lambda: build)
    assert ("PyTorch" in builds.for_any_machine()) is (why is None)
    assert why in builds.why_no_pytorch() if why else builds.why_no_pytorch() is None


def test_a_reset_costs_no_port_and_logs_nothing_while_other_faults_still_do(caplog):
    gone = OSError(errno.EINVAL, "The specified network name is no longer available")
    gone.winerror = 64
    outcomes = [gone, ConnectionResetError(), "connection", OSError(errno.EBADF, "closed")]

    async def accept():
        if isinstance(outcome := outcomes.pop(0), OSError):
            raise outcome
        return outcome

    def _call_connection_lost(error):
        raise error

    async def accept_coro():
        raise gone

    async def serve():
        for error in (ConnectionResetError(), ValueError("a fault of ours")):
            asyncio.get_running_loop().call_soon(_call_connection_lost, error)
        await asyncio.wait([asyncio.ensure_future(accept_coro())])
        assert await event_loop.next_connection(accept) == "connection"
        with pytest.raises(OSError, match="closed"):
            await event_loop.next_connection(accept)

    with caplog.at_level(logging.ERROR), asyncio.Runner(loop_factory=event_loop.new_event_loop) as runner:
        runner.run(serve())
        gone.__traceback__ = None
        gc.collect()
    assert [str(record.exc_info[1]) for record in caplog.records] == ["a fault of ours"]


def test_after_a_sleep_discovery_has_new_sockets_and_still_hears(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(mdns, "_CHECK_S", 0.02)
    monkeypatch.setattr(mdns, "time", SimpleNamespace(time=lambda: now[0]))

    async def until(condition):
        async with asyncio.timeout(60):
            while not condition():  # noqa: ASYNC110
                await asyncio.sleep(0.01)

    async def sleep_and_wake():
        sleeper, lender = mdns.Mdns(Network([]), bound.set), mdns.Mdns(Network([]), lambda: None)
        running = [asyncio.create_task(each.run()) for each in (sleeper, lender)]
        await bound.wait()
        engine = sleeper._zeroconf.zeroconf.engine
        before = [*engine.senders]
        now[0] += 60
        await until(lambda: engine.senders and not any(each in before for each in engine.senders))
        await lender.announce("1" * 16, "den-pc", 24816)
        await until(lambda: any(each.name == "den-pc" for each in sleeper.heard.values()))
        for task in running:
            task.cancel()
        await asyncio.wait(running)
        return before

    bound = asyncio.Event()
    before = asyncio.run(sleep_and_wake())
    assert before and all(each.transport.is_closing() for each in before)
