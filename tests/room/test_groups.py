"""Groups and mutual pairings, through the command line."""

import re

import pytest

import neargpu
from neargpu.api import actions
from neargpu.store.pairings import Pairings
from testbed.machine import NEARGPU, until


def lends_to(lender, borrower):
    return (peer := borrower.peer(lender.name)) and peer.online and peer.paired


def by_six_digits(asker, owner, *command):
    """Return what the asker and the owner were told."""
    asking = asker.spawn(*NEARGPU, *command)
    code = re.search(r"\d{3} \d{3}", asking.stdout.readline())[0]
    print(file=asking.stdin, flush=True)
    answered = owner.attempt("requests", typed=code + "\n")
    return "".join(asking.communicate()), answered.stdout + answered.stderr


@pytest.fixture
def lab(lan):
    admin, den, laptop = (lan.host(name).start() for name in ("admin", "den", "laptop"))
    admin.cli("group", "create", "The", "lab")
    invitation = admin.cli("group", "invite")
    for each in (den, laptop):
        joining = each.attempt("group", "join", *f"Come: {invitation[:50]}\n> {invitation[50:]}".split())
        assert "Joined The lab" in joining.stdout and "every member may compute" in joining.stderr, joining.stderr
    return admin, den, laptop, invitation


def test_members_borrow_while_the_admin_is_away_and_a_removal_travels_through_any_of_them(lab, lan):
    admin, den, laptop, invitation = lab
    attic = lan.host("attic").start()
    attic.cli("group", "join", invitation)
    admin.stop()
    for lender in (den, attic):
        assert "Every member of The lab may borrow" in lender.cli("share", "cpu")
    until(lambda: lends_to(den, laptop) and lends_to(attic, laptop) and lends_to(attic, den))
    assert laptop.peer("den").by_group and len({each.token for each in Pairings.load(laptop.home).lenders}) == 3
    den.cli("allow", "laptop", "kernels")
    assert [each.name for each in den.ask(actions.GetStatus()).pairings if each.kernels] == ["laptop"]

    with laptop.borrow("den") as gpu:
        laptop.stop()  # so it never hears, and goes on using what it has
        den.drop(f"ip saddr {admin.address}")
        admin.start().cli("group", "remove", "LAPTOP")
        until(lambda: not den.ask(actions.GetStatus()).leases)
        with pytest.raises(neargpu.LenderLost, match="no longer in a group"):
            gpu.synchronize()
    with pytest.raises(neargpu.NotPaired), laptop.borrow("attic"):
        pass
    assert [each.peer for each in attic.ask(actions.GetLoans(turned_away=True))] == [laptop.address]
    laptop.start()  # with the older list
    until(lambda: laptop.json("group")[0]["state"] == "out" and not Pairings.load(laptop.home).lenders)
    assert "withdrawn" in laptop.attempt("group", "join", invitation).stderr
    assert [each["name"] for each in den.json("group")[0]["members"]] == ["admin", "den", "attic"]


def test_an_owner_keeps_a_share_from_the_group_or_one_member_out(lab):
    admin, den, laptop, _ = lab
    den.cli("share", "cpu")
    until(lambda: lends_to(den, laptop) and lends_to(den, admin))
    with laptop.borrow("den") as gpu:
        assert "not for groups" in den.cli("share", "cpu", "--no-group")
        with pytest.raises(neargpu.LenderLost, match="to the group"):
            gpu.synchronize()
    for options in ({}, {"wait": True}):
        with pytest.raises(neargpu.NotShared, match="It shares: nothing"), laptop.borrow("den", **options):
            pass
    until(lambda: laptop.peer("den").devices == [])
    by_six_digits(laptop, den, "pair", "den")
    with laptop.borrow("den") as gpu:
        assert gpu.xp.ones(2).sum() == 2

    den.cli("share", "cpu", "--group")
    den.stop(), laptop.stop(), den.start(), laptop.start()
    until(lambda: all(each.fingerprint for each in Pairings.load(den.home).borrowers))
    for name in ("laptop", "admin"):  # however it was paired
        den.cli("unpair", name)
    until(lambda: not (laptop.peer("den").paired or admin.peer("den").paired))
    with pytest.raises(TimeoutError):
        until(lambda: laptop.peer("den").paired or admin.peer("den").paired, 3)


def test_six_digits_let_one_in_invitations_are_withdrawn_and_leaving_waits_for_the_admin(lab, lan):
    admin, den, laptop, invitation = lab
    guest = lan.host("guest").start()
    assert "not the admin" in den.attempt("group", "invite").stderr
    assert "group join" in guest.attempt("pair", invitation).stderr
    assert "plain pairing" in guest.attempt("group", "join", admin.cli("invite")).stderr
    assert "Withdrew 1 invitation" in admin.cli("group", "withdraw", admin.json("group")[0]["invitations"][0]["id"])
    assert "withdrawn" in guest.attempt("group", "join", invitation).stderr
    assert "not the admin of just that" in guest.attempt("group", "join", "admin", "--group", "other").stderr
    asker, owner = by_six_digits(guest, admin, "group", "join", "admin")
    assert "Joined The lab" in asker and "asks to join The lab" in owner and "Let guest into" in owner
    assert "4 members" in admin.cli("group") and all(each.by_group for each in Pairings.load(admin.home).borrowers)

    den.cli("share", "cpu")
    until(lambda: lends_to(den, laptop))
    laptop.cli("attach", "den")
    admin.stop()
    assert "told when it is next seen" in laptop.cli("group", "leave")
    assert laptop.json("status")["attached"] == [] and "laptop" not in den.cli("status")
    admin.start()
    until(lambda: laptop.peer("admin") and len(admin.json("group")[0]["members"]) == 3)

    assert "ends the group for everyone" in admin.attempt("group", "leave").stderr
    admin.cli("group", "leave", "--end")
    until(lambda: "ended by its admin" in guest.cli("group") and not den.json("status")["pairings"])
    until(lambda: admin.json("status")["port"] is None)


def test_one_exchange_pairs_both_ways_and_one_command_ends_both(lan):
    den, laptop = lan.host("den").start(), lan.host("laptop").start()
    den.cli("share", "cpu")
    asker, owner = by_six_digits(laptop, den, "pair", "den", "--mutual")
    assert "both ways" in asker and "also lends to this machine" in owner
    assert "Already paired" in laptop.cli("pair", "den", "--mutual")
    laptop.cli("share", "cpu")
    for borrower, lender in ((laptop, den), (den, laptop)):
        with borrower.borrow(lender.name) as gpu:
            assert gpu.xp.ones(2).sum() == 2
    den.cli("unpair", "laptop")
    assert den.json("status")["pairings"] == [] == Pairings.load(laptop.home).borrowers


def test_an_invitation_pairs_both_ways_only_if_it_was_made_to_and_no_name_takes_over_a_target(machine):
    den, other = machine("den"), machine("other")
    other.cli("settings", "--name", "local")
    den.cli("share", "cpu")
    assert "only one way" in other.attempt("pair", "--mutual", den.cli("invite")).stderr
    assert den.json("status")["pairings"] == []
    other.cli("pair", "--mutual", den.cli("invite", "--mutual"))
    (lender,) = Pairings.load(den.home).lenders
    assert lender.name == f"{lender.id[:6]}-local"
    den.cli("unpair", lender.id)
    assert den.json("status")["pairings"] == []
