"""A home that has been copied is noticed, takes no work from its original, and can get an identity of its own."""

import shutil

import pytest

from neargpu.api import actions
from neargpu.store.origin import Origin
from neargpu.store.pairings import Pairings
from testbed.machine import until


def copy_home(source, target):
    shutil.copytree(source.home, target.home, ignore=shutil.ignore_patterns("node.*"))


def test_a_copy_lends_nothing_beside_its_original_until_it_has_an_identity_of_its_own(pair, machine):
    (den, laptop), copy = pair, machine("copy", start=False)
    copy_home(den, copy)
    copy.start("--port", "0")
    until(lambda: "runs too" in (copy.ask(actions.GetStatus()).problem or ""))
    assert "Not on offer: This home is a copy" in copy.cli("status") and copy.ask(actions.GetStatus()).port is None
    assert "neargpu identity --new" in copy.attempt("share", "cpu").stderr
    assert den.ask(actions.GetStatus()).identity_problem is None
    with laptop.borrow():
        assert len(den.ask(actions.GetStatus()).leases) == 1

    copy.stop()
    den.stop()
    assert "runs too" in copy.start().ask(actions.GetStatus()).identity_problem  # so that no restart lets it lend
    old = Pairings.load(laptop.home).lenders[0].id
    assert f"has the id {old}" not in copy.cli("identity", "--new")
    until(lambda: copy.ask(actions.GetStatus()).port)
    status = copy.ask(actions.GetStatus())
    assert status.id != old and (status.pairings, status.identity_problem) == ([], None) and copy.node.poll() is None
    laptop.attach_to(copy)
    assert len(Pairings.load(den.home).borrowers) == 1


def test_a_borrowers_copy_leaves_the_originals_pairings_alone(pair, machine):
    (_, laptop), copy = pair, machine("copy", start=False)
    copy_home(laptop, copy)
    assert "This home is a copy" in copy.attempt("peers").stderr
    copy.cli("identity", "--new")
    assert copy.json("status")["attached"] == []
    with laptop.borrow() as gpu:
        assert gpu.xp.ones(2).sum() == 2


def test_a_home_that_was_restored_lends_as_before_and_one_that_was_moved_is_not_questioned(pair, machine):
    (den, laptop), restored, moved = pair, machine("restored", start=False), machine("moved", start=False)
    den.stop()
    copy_home(den, restored)
    restored.start("--port", "0")
    until(
        lambda: (
            restored.ask(actions.GetStatus()).port and laptop.ask(actions.GetStatus(settled=True)).attached[0].online
        )
    )
    assert "identity --keep" in restored.cli("status")
    assert "copy" not in restored.cli("identity", "--keep")
    restored.stop()
    restored.home.rename(moved.home)
    assert moved.start().ask(actions.GetStatus()).identity_problem is None


def test_an_identity_that_is_no_copy_is_not_replaced_without_asking(pair):
    den, _ = pair
    before = den.ask(actions.GetStatus())
    assert den.attempt("identity", "--new", typed="n\n").returncode == 1
    assert den.ask(actions.GetStatus()).pairings == before.pairings != []


@pytest.mark.usefixtures("isolated")
def test_where_neither_is_known_to_be_the_copy_work_stays_with_the_first_and_everyone_is_told(lan):
    den, laptop, clone = lan.host("den").start(), lan.host("laptop").start(), lan.host("clone")
    laptop.attach_to(den)
    copy_home(den, clone)
    (clone.home / Origin.FILE).unlink()  # as in an image of the whole disk
    clone.start()
    assert "Two machines answer" in until(lambda: laptop.peer(den.name).problem)
    for lender in (den, clone):
        assert "has this one's identity" in until(
            lambda lender=lender: lender.ask(actions.GetStatus()).identity_problem
        )
    assert clone.address not in {each.host for each in Pairings.load(laptop.home).lenders[0].addresses}
    with laptop.borrow():
        assert [len(each.ask(actions.GetStatus()).leases) for each in (den, clone)] == [1, 0]
