import contextlib
from types import SimpleNamespace

import pytest

from neargpu.api import actions
from testbed.cheat import Cheater


@pytest.fixture(scope="session")
def two_lenders(lasting_machine):
    laptop, shady, honest = lasting_machine("laptop"), lasting_machine("shady", start=False), lasting_machine("honest")
    cheat = Cheater(shady)
    for lender in (shady.start("--port", "0"), honest):
        laptop.attach_to(lender)
    with contextlib.ExitStack() as stack:
        gpus = [stack.enter_context(laptop.borrow(lender.name)) for lender in (shady, honest)]
        yield SimpleNamespace(laptop=laptop, shady=shady, honest=honest, cheat=cheat, gpus=gpus)


@pytest.fixture
def room(two_lenders):
    """A borrower with a lease on each of two lenders, one of which can be told to cheat."""
    two_lenders.cheat.be_honest()
    two_lenders.laptop.ask(actions.DismissWarnings(two_lenders.shady.name))
    two_lenders.warnings = lambda: [
        lender.name
        for lender in (two_lenders.shady, two_lenders.honest)
        if any(each.failure for each in two_lenders.laptop.peer(lender.name).checks)
    ]
    return two_lenders
