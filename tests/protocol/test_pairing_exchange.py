import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from neargpu.errors import Error, PairingFailed, VersionMismatch
from neargpu.protocol.codec import encode
from neargpu.protocol.pairing import (
    Acknowledge,
    BorrowerSide,
    Commit,
    Confirm,
    Done,
    Grant,
    Hello,
    LenderSide,
    Nonce,
    Reveal,
    decode_message,
    digest,
)
from neargpu.protocol.version import VERSIONS, Versions

FINGERPRINT, SECRET, NONCE = "ab" * 32, b"s" * 16, b"n" * 32


def check_invitation(secret):
    if secret != SECRET:
        raise PairingFailed("unknown invitation")


def lender_side(fingerprint=FINGERPRINT):
    return LenderSide("den", fingerprint, check_invitation)


def exchange(message, *sides):
    for side in itertools.cycle(sides):
        if message is None:
            return
        message = side.receive(decode_message(encode(message)))


@pytest.mark.parametrize("owner_first", [True, False])
def test_both_sides_end_with_the_same_token(owner_first):
    borrower, lender = BorrowerSide("laptop", FINGERPRINT), lender_side()
    exchange(borrower.hello, lender, borrower)
    assert borrower.code == lender.code and len(borrower.code) == 6
    steps = [
        lambda: exchange(lender.type_code(borrower.code), borrower, lender),
        lambda: exchange(borrower.confirm(), lender, borrower),
    ]
    steps.pop(0 if owner_first else 1)()
    assert lender.token is None
    steps.pop()()
    assert borrower.trusted and lender.trusted and borrower.token == lender.token and len(lender.token) == 32


def test_a_machine_in_the_middle_shows_as_a_broken_commitment():
    borrower = BorrowerSide("laptop", "cd" * 32)  # it sees the impostor's certificate
    with pytest.raises(PairingFailed, match="in between"):
        exchange(borrower.hello, lender_side(), borrower)
    assert borrower.code is None


def test_a_wrong_code_ends_the_exchange_for_good():
    borrower, lender = BorrowerSide("laptop", FINGERPRINT), lender_side()
    exchange(borrower.hello, lender, borrower)
    with pytest.raises(PairingFailed, match="not the one shown"):
        lender.type_code(f"{(int(borrower.code) + 1) % 10**6:06}")
    with pytest.raises(PairingFailed):
        lender.type_code(borrower.code)
    assert lender.token is None


def test_another_version_names_both_and_the_side_to_update():
    with pytest.raises(VersionMismatch, match=r"den speaks protocol 1, and on laptop protocol 2 to 3.* on den\.$"):
        lender_side().receive(Hello(Versions(2, 3), "laptop"))


def test_fields_are_hashed_with_their_lengths():
    assert digest("ab", "c") != digest("a", "bc")


# Every event that can reach a side, each well formed, so that only the order can be wrong.
MESSAGES = {
    "hello": Hello(VERSIONS, "laptop"),
    "invited": Hello(VERSIONS, "laptop", SECRET),
    "commit": Commit(1, "den", digest("commit", 1, bytes.fromhex(FINGERPRINT), "laptop", "den", NONCE)),
    "nonce": Nonce(NONCE),
    "reveal": Reveal(NONCE),
    "confirm": Confirm(),
    "grant": Grant("den", NONCE),
    "acknowledge": Acknowledge(),
    "done": Done(),
}
EVENTS = [*MESSAGES, "person"]
SIDES = {
    "lender": (
        lender_side,
        [
            ("hello", "nonce", "person", "confirm", "acknowledge"),
            ("hello", "nonce", "confirm", "person", "acknowledge"),
            ("invited", "acknowledge"),
        ],
    ),
    "borrower": (lambda: BorrowerSide("laptop", FINGERPRINT), [("commit", "reveal", "person", "grant", "done")]),
    "invited borrower": (lambda: BorrowerSide("laptop", FINGERPRINT, SECRET), [("grant", "done")]),
}


def check_order(name, events):
    make, right_orders = SIDES[name]
    side = make()
    for length, event in enumerate(events, 1):
        try:
            if event != "person":
                side.receive(MESSAGES[event])
            elif name == "lender":
                side.type_code(side.code or "000000")
            else:
                side.confirm()
            accepted = True
        except Error:
            accepted = False
        so_far = tuple(events[:length])
        assert accepted == any(order[:length] == so_far for order in right_orders), so_far
        assert side.trusted == any(so_far[: len(order)] == order for order in right_orders), so_far


@pytest.mark.parametrize("name", SIDES)
def test_every_wrong_order_of_five_events_ends_the_exchange_with_no_trust(name):
    for events in itertools.product(EVENTS, repeat=5):
        check_order(name, events)


@given(st.sampled_from(list(SIDES)), st.data())
def test_noise_anywhere_in_a_right_order_ends_the_exchange(name, data):
    events = list(data.draw(st.sampled_from(SIDES[name][1])))
    for event in data.draw(st.lists(st.sampled_from(EVENTS), min_size=1, max_size=6)):
        events.insert(data.draw(st.integers(0, len(events))), event)
    check_order(name, events)
