"""Groups with no I/O: forged, replayed, stale and reordered lists, and proofs in the wrong hands."""

import copy
import secrets
import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from neargpu.errors import BadInput, Error, NotPaired, PairingFailed, ProtocolError
from neargpu.protocol.codec import encode
from neargpu.protocol.groups import Member, Outcome, Signed
from neargpu.protocol.limits import MAX_GROUPS, MAX_MEMBERS, MAX_MESSAGE
from neargpu.protocol.membership import Memberships
from neargpu.store.identity import load_identity

with tempfile.TemporaryDirectory() as folder:
    SIGNERS = [load_identity(Path(folder, str(number))).signer for number in range(6)]
CHALLENGE = bytes(32)


def invitation(admin, uses=None):
    admin.invite(admin.groups[0], secret := secrets.token_bytes(16), 0, 60, uses)
    return secret


def join(admin, member, secret=None, now=1):
    asked = member.join(admin.me, secret or invitation(admin), "name", CHALLENGE)
    return member.joined(admin.me, admin.answer_join(asked, CHALLENGE, now).signed)


def room(members=0):
    machines = [Memberships(signer, []) for signer in SIGNERS]
    machines[0].create("lab", "admin")
    for each in machines[1 : 1 + members]:
        join(machines[0], each)
    return machines


def admits(lender, member, group=None):
    try:
        asked = member.enrol(group or member.groups[0], lender.me, None, CHALLENGE)
        return lender.answer_enrol(asked, CHALLENGE) == member.me
    except NotPaired:
        return False


def history(changes):
    """Have each of these join, or be removed if it is in. Return the machines, and every list that was signed."""
    admin, *others = machines = room(1)
    lists = [admin.groups[0].signed]
    for number in changes:
        if others[number].me in admin.groups[0].members:
            admin.remove(admin.groups[0], others[number].me)
        else:
            join(admin, others[number])
        lists.append(admin.groups[0].signed)
    return machines, lists


CHANGES = st.lists(st.integers(1, 4), min_size=1, max_size=10)


@settings(max_examples=60)
@given(CHANGES, st.data())
def test_lists_in_any_order_leave_a_lender_with_the_newest_that_it_has_seen(changes, data):
    (_, lender, *others), lists = history(changes)
    newest = 0
    for number in data.draw(st.lists(st.integers(0, len(lists) - 1), min_size=1, max_size=20)):
        lender.take(lender.groups[0], lists[number])
        newest = max(newest, number)
        inside = {each for each in changes if changes[:newest].count(each) % 2}
        assert lender.groups[0].signed == lists[newest]
        assert {at for at, each in enumerate(others, 1) if each.groups and admits(lender, each)} == inside


@settings(max_examples=60)
@given(CHANGES, st.data())
def test_a_list_that_the_admin_has_not_signed_for_this_group_changes_nothing(changes, data):
    (admin, lender, forger, *_), lists = history(changes)
    real, before = lists[-1], copy.deepcopy(lender.groups)
    intruder = Member(bytes.fromhex(forger.me), "forger")
    edited = encode(replace(admin.groups[0].roster, serial=2**62, members=(intruder,)))
    own, part = SIGNERS[2].prove("list", edited), data.draw(st.sampled_from(["roster", "signature"]))
    flipped = bytearray(real.roster if part == "roster" else real.proof.signature)
    flipped[data.draw(st.integers(0, 999)) % len(flipped)] ^= 1 << data.draw(st.integers(0, 7))
    other = admin.create("other", "admin")
    for _ in lists * 2:
        admin.remove(other, "nobody")  # so that its serial is the higher
    forgeries = [
        Signed(edited, own),
        Signed(edited, real.proof),
        Signed(edited, replace(own, certificate=real.proof.certificate)),
        Signed(edited, SIGNERS[0].prove("join", edited)),
        Signed(bytes(flipped), real.proof)
        if part == "roster"
        else replace(real, proof=replace(real.proof, signature=bytes(flipped))),
        other.signed,
    ]
    for forgery in forgeries:
        with pytest.raises(ProtocolError):
            lender.take(lender.groups[0], forgery)
    assert lender.groups == before


def test_members_pair_while_the_admin_is_away_even_if_one_has_never_heard_of_the_other():
    _, early, late, *_ = room(2)
    assert not admits(early, late) and late.me not in early.fellows()
    ((group, serial),) = early.in_common(late.me, late.recognise(early.mentions(late.me)))
    assert serial > group.roster.serial
    early.take(group, late.answer_swap(early.swap(group, late.me)).signed)
    assert admits(early, late) and admits(late, early)


def test_a_proof_serves_only_its_maker_on_that_connection_to_that_lender():
    admin, lender, member, thief, *_ = room(2)
    lender.take(lender.groups[0], admin.groups[0].signed)
    asked, stolen = member.enrol(member.groups[0], lender.me, None, CHALLENGE), member.groups[0]
    assert lender.answer_enrol(asked, CHALLENGE) == member.me and not admits(lender, thief, stolen)
    disguised = thief.enrol(stolen, lender.me, None, CHALLENGE)
    disguised.proof = replace(disguised.proof, certificate=asked.proof.certificate)
    farewell = member.farewell(stolen, CHALLENGE)
    for replay in (
        lambda: lender.answer_enrol(asked, b"another connection"),
        lambda: admin.answer_enrol(replace(asked, group=stolen.tag("ask", admin.me)), CHALLENGE),
        lambda: lender.answer_enrol(disguised, CHALLENGE),
        lambda: admin.answer_leave(
            replace(farewell, proof=member.enrol(stolen, admin.me, None, CHALLENGE).proof), CHALLENGE
        ),
        lambda: admin.answer_join(member.join(lender.me, invitation(admin), "name", CHALLENGE), CHALLENGE, 1),
    ):
        with pytest.raises(ProtocolError):
            replay()
    assert len(admin.groups[0].members) == 3


def test_a_stranger_can_neither_echo_nor_reuse_a_mention():
    _, lender, member, stranger, *_ = room(2)
    overheard = member.mentions(stranger.me)
    assert member.in_common(stranger.me, overheard) == [] == lender.recognise(overheard)


def test_an_invitation_counts_expires_and_does_not_undo_a_removal():
    admin, first, second, third, *_ = room()
    for_one, for_all = invitation(admin, 1), invitation(admin)
    join(admin, first, for_one), join(admin, first, for_one), join(admin, second, for_all)  # an answer may be lost
    for secret, now, says in ((for_one, 1, "used up"), (for_all, 61, "expired"), (bytes(16), 1, "expired")):
        with pytest.raises(PairingFailed, match=says):
            join(admin, third, secret, now)
    admin.remove(admin.groups[0], first.me)
    for machine in (first, third):  # under its own certificate, or a new one
        with pytest.raises(PairingFailed, match="withdrawn"):
            join(admin, machine, for_all)
    assert not admits(admin, first) and join(admin, first) and admits(admin, first)


def test_no_list_puts_a_machine_back_into_a_group_that_it_has_left():
    admin, leaver, other, *_ = room(1)
    leaver.leave(leaver.groups[0])
    join(admin, other)
    leaver.take(leaver.groups[0], admin.groups[0].signed)
    assert leaver.me in leaver.groups[0].members and not admits(leaver, other) and leaver.fellows() == {}
    assert leaver.me not in admin.answer_leave(leaver.farewell(leaver.groups[0], CHALLENGE), CHALLENGE).members
    admin.leave(admin.groups[0])
    other.answer_swap(admin.swap(admin.groups[0], other.me))
    assert other.active == []


def test_the_fullest_list_fits_in_a_message_and_the_limits_are_told():
    admin, joiner, *_ = room()
    admin._change(
        admin.groups[0], {admin.me: "admin"} | {secrets.token_hex(32): "🙂" * 63 for _ in range(MAX_MEMBERS - 1)}
    )
    assert len(encode(Outcome(admin.groups[0].signed))) < MAX_MESSAGE
    with pytest.raises(Error, match="128 members"):
        join(admin, joiner)
    for number in range(1, MAX_GROUPS):
        admin.create(f"lab {number}", "admin")
    for name, says in (("LAB", "already in"), ("more", "the most"), (" ", "visible")):
        with pytest.raises(BadInput, match=says):
            admin.create(name, "admin")
    admin.leave(admin.named("Lab 1"))
    assert admin.create("more", "admin") and len(admin.groups) == MAX_GROUPS
