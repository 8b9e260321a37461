"""Pairing between real nodes."""

import time

import pytest

import neargpu
from neargpu.api import actions
from neargpu.protocol.limits import PAIRING_ATTEMPTS
from neargpu.store.pairings import Pairings
from testbed.machine import until


@pytest.fixture
def strangers(machine):
    lender, laptop = machine("den"), machine("laptop")
    lender.ask(actions.Share("cpu"))
    return lender, laptop


def ask_to_pair(lender, laptop):
    exchange = laptop.ask(actions.StartPairing(lender.name))
    return exchange, lender.ask(actions.GetRequests())[-1]


def outcomes(lender, laptop, exchange):
    until(lambda: laptop.ask(actions.GetPairing(exchange.id)).over and lender.ask(actions.GetRequests())[-1].over)
    return lender.ask(actions.GetRequests())[-1], laptop.ask(actions.GetPairing(exchange.id))


def stored(*machines):
    return [len(each.ask(actions.GetStatus()).pairings) for each in machines]


def test_nothing_is_stored_until_both_people_have_acted(strangers):
    lender, laptop = strangers
    exchange, request = ask_to_pair(lender, laptop)
    assert (request.peer, request.state, request.code) == (laptop.name, "asking", None)
    assert lender.ask(actions.AnswerRequest(request.id, exchange.code)).state == "waiting"
    assert stored(lender, laptop) == [0, 0]
    laptop.ask(actions.ConfirmPairing(exchange.id, True))
    assert [each.state for each in outcomes(lender, laptop, exchange)] == ["paired", "paired"]
    token = Pairings.load(laptop.home).lenders[0].token
    assert len(token) == 32 and token.hex() not in (lender.home / "pairings.json").read_text()


@pytest.mark.parametrize("ending", ["wrong code", "declined", "cancelled", "declined after typing"])
def test_both_screens_show_the_same_failure(strangers, ending):
    lender, laptop = strangers
    exchange, request = ask_to_pair(lender, laptop)
    if ending == "cancelled":
        laptop.ask(actions.ConfirmPairing(exchange.id, False))
    elif ending == "wrong code":
        laptop.ask(actions.ConfirmPairing(exchange.id, True))
        lender.ask(actions.AnswerRequest(request.id, f"{(int(exchange.code) + 1) % 10**6:06}"))
    else:
        if ending == "declined after typing":
            lender.ask(actions.AnswerRequest(request.id, exchange.code))
        lender.ask(actions.AnswerRequest(request.id, None))
    on_lender, on_laptop = outcomes(lender, laptop, exchange)
    assert on_lender.state == on_laptop.state == "failed" and on_lender.failure == on_laptop.failure
    assert stored(lender, laptop) == [0, 0]


def test_one_pairing_at_a_time_and_few_failures_a_minute(strangers, machine):
    lender, laptop = strangers
    other = machine("other")
    for attempt in range(PAIRING_ATTEMPTS):
        exchange, request = ask_to_pair(lender, laptop)
        if attempt == 0:
            assert "pairing with another machine" in other.ask(actions.StartPairing(lender.name)).failure.message
        lender.ask(actions.AnswerRequest(request.id, None))
        outcomes(lender, laptop, exchange)
    assert "too many failed pairings" in laptop.ask(actions.StartPairing(lender.name)).failure.message


def test_an_invitation_survives_a_restart_and_expires(strangers, machine):
    lender, laptop = strangers
    lender.ask(actions.Share("cpu", port=lender.ask(actions.GetStatus()).port))
    kept, expired = lender.ask(actions.Invite()), lender.ask(actions.Invite())
    lender.stop()
    with Pairings.edit(lender.home) as pairings:
        pairings.invitations[1].expires = time.time() - 1
    lender.start().ask(actions.GetStatus(settled=True))
    assert "has expired" in laptop.ask(actions.StartPairing(expired)).failure.message
    assert laptop.ask(actions.StartPairing(kept)).state == "paired"


def test_pairing_again_replaces_the_old_pairing_on_both_sides(pair):
    lender, laptop = pair
    (before,) = lender.ask(actions.GetStatus()).pairings
    laptop.pair_with(lender)
    (after,) = lender.ask(actions.GetStatus()).pairings
    assert before.id != after.id and stored(laptop) == [1]
    with laptop.borrow() as gpu:
        assert gpu.xp.ones(2).sum() == 2


def test_a_borrower_that_was_unpaired_is_told_so_and_can_pair_again(pair):
    lender, laptop = pair
    lender.ask(actions.Unpair(laptop.name))
    with pytest.raises(neargpu.NotPaired, match=f"neargpu pair {lender.name}"), laptop.borrow():
        pass
    until(lambda: not laptop.peer(lender.name).paired)
    laptop.pair_with(lender)
    assert laptop.ask(actions.GetStatus(settled=True)).attached[0].online


def test_ones_own_address_and_a_name_that_fits_two_are_refused_and_an_id_is_not(strangers, machine):
    lender, laptop = strangers
    with pytest.raises(neargpu.UnknownPeer, match="is this machine"):
        lender.ask(actions.StartPairing(lender.ask(actions.GetStatus()).addresses[0]))
    twin = machine("twin", start=False)
    twin.name = lender.name.upper()
    twin.start("--port", "0").ask(actions.Share("cpu"))
    until(lambda: laptop.peer(twin.name) and laptop.peer(lender.name))
    twin_id = twin.ask(actions.GetStatus()).id
    with pytest.raises(neargpu.UnknownPeer, match=f"more than one peer.*{twin_id}"):
        laptop.ask(actions.StartPairing(lender.name))
    assert laptop.ask(actions.StartPairing(twin_id)).peer == twin.name
