"""Each release's samples, and real nodes on copies of its homes."""

import contextlib
import json
import shutil

import pytest

from neargpu.api import actions
from neargpu.protocol.terms import GAPS
from neargpu.store.pairings import Pairings
from testbed.machine import Machine, until
from tests.compatibility.scenes import RELEASES


@pytest.fixture(scope="module", params=RELEASES, ids=lambda folder: folder.name)
def samples(request):
    return request.param


@pytest.fixture(scope="module")
def wire(samples):
    return json.loads((samples / "wire.json").read_bytes())


@contextlib.contextmanager
def copy_of(home, name, folder):
    with contextlib.closing(Machine(name, shutil.copytree(home, folder / home.name))) as machine:
        yield machine
    assert not machine.log.exists() or "Traceback" not in machine.log.read_text("utf-8")


@pytest.fixture(scope="module")
def den(samples, tmp_path_factory):
    """It listens on its stored port. `at_start` is its status before anything was asked of it."""
    with copy_of(samples / "den", "den-pc", tmp_path_factory.mktemp("den")) as den:
        with Pairings.edit(den.home) as pairings:
            for invitation in pairings.invitations:
                invitation.expires += 100 * 365 * 86400
        den.start()
        until(lambda: den.ask(actions.GetStatus(settled=True)).port)
        den.at_start = den.ask(actions.GetStatus())
        den.ask(
            actions.Share("cpu", agree=[*GAPS])
        )  # this system's sandbox may have gaps that the recorded one had not
        yield den


@pytest.fixture(scope="module")
def laptop(samples, tmp_path_factory):
    """Its node has not been started."""
    with copy_of(samples / "laptop", "Zoë's laptop", tmp_path_factory.mktemp("laptop")) as laptop:
        yield laptop


@pytest.fixture
def holds():
    """Asserts that plain data has all that was recorded. Maps may have gained keys, and arrays items at their end."""

    def check(now, recorded, path=""):
        if isinstance(recorded, dict | list):
            assert isinstance(now, type(recorded)), path
            for key in recorded if isinstance(recorded, dict) else range(len(recorded)):
                assert key in (now if isinstance(now, dict) else range(len(now))), f"{path}/{key} is gone"
                check(now[key], recorded[key], f"{path}/{key}")
        else:
            assert now == recorded, path

    return check
