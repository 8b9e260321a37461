import contextlib
import importlib.util
from types import SimpleNamespace

import pytest

import neargpu
from neargpu.api import actions
from neargpu.protocol.terms import GAPS
from neargpu.store.pairings import Pairings
from testbed.cheat import Cheater
from testbed.machine import until


@pytest.fixture
def dask():
    if not importlib.util.find_spec("distributed"):
        pytest.skip("needs the pool extra")


@pytest.fixture(scope="session")
def lasting_room(lasting_machine):
    laptop, den, attic = lasting_machine("laptop"), lasting_machine("den", start=False), lasting_machine("attic")
    cheat = Cheater(den)
    for lender in (den.start("--port", "0"), attic):
        laptop.attach_to(lender)
    return SimpleNamespace(laptop=laptop, den=den, attic=attic, cheat=cheat)


@pytest.fixture
def room(dask, lasting_room, monkeypatch):
    """This process is a program on a laptop that has two lenders attached, `den` first. Tests may undo any of that."""
    room, lenders = lasting_room, (lasting_room.den, lasting_room.attic)
    for name, value in room.laptop.variables.items():
        monkeypatch.setenv(name, value)
    monkeypatch.delenv("NEARGPU_ACTIVE", raising=False)
    room.share = lambda lender: lender.ask(actions.Share("cpu", agree=[*GAPS]))
    room.pool = lambda *targets, **options: neargpu.Pool(*targets, activate=False, **options)
    yield room
    room.cheat.be_honest()
    for lender in lenders:
        room.share(lender)
        until(lambda lender=lender: knows_its_port(room.laptop, lender))
    if [each.peer for each in room.laptop.ask(actions.GetStatus()).attached] != [lender.name for lender in lenders]:
        room.laptop.ask(actions.Detach())
        for lender in lenders:
            until(lambda lender=lender: attaches(room.laptop, lender))
    for lender in lenders:
        until(lambda lender=lender: not lender.ask(actions.GetStatus()).leases)


def knows_its_port(laptop, lender):
    """These lenders take any free port, so one that shares again has to be found again."""
    (known,) = (each for each in Pairings.load(laptop.home).lenders if each.name == lender.name)
    return lender.ask(actions.GetStatus()).port in [address.port for address in known.addresses]


def attaches(laptop, lender):
    with contextlib.suppress(neargpu.Error):
        return laptop.ask(actions.Attach(f"{lender.name}/cpu"))
