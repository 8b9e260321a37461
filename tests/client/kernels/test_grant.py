"""The owner's grant of kernels: whose it is, where it shows, and how long it lasts."""

import json

import pytest

import neargpu
from neargpu.api import actions, formatting
from neargpu.broker.groups import Groups
from neargpu.broker.pairing import LenderPairing
from neargpu.errors import StoreError, UnknownPeer
from neargpu.store.identity import load_identity
from neargpu.store.pairings import Borrower, Pairings
from neargpu.store.settings import Settings


def granted(machine):
    return [pairing.kernels for pairing in machine.ask(actions.GetStatus()).pairings]


def admission_of(home, *names):
    Pairings(borrowers=[Borrower(f"{at:x}" * 16, name, "0" * 64, []) for at, name in enumerate(names)]).save(home)
    return LenderPairing(home, Settings(name="den"), "0" * 64, Groups(home, load_identity(home).signer))


def test_a_grant_is_given_with_a_warning_outlasts_a_restart_and_ends_with_its_pairing(pair):
    den, laptop = pair
    assert (granted(den), granted(laptop)) == ([False], [None])
    allowed = den.attempt("allow", laptop.name.upper(), "kernels")
    assert allowed.stdout == f"{laptop.name} may now send kernels.\n" and formatting.KERNELS_WARNING in allowed.stderr
    assert f"{laptop.name} ({den.ask(actions.GetStatus()).pairings[0].id}) may send kernels" in den.log.read_text()
    den.stop()
    assert f"{laptop.name}, as a borrower that may send kernels" in den.start().cli("status")
    assert "PEER kernels" in den.attempt("deny", laptop.name, "everything").stderr and granted(den) == [True]
    assert "may not send" in den.cli("deny", laptop.name, "kernels") and granted(den) == [False]
    with pytest.raises(neargpu.Error, match="does not borrow from this machine"):
        laptop.ask(actions.PermitKernels(den.name, True))
    den.ask(actions.PermitKernels(laptop.name, True))
    den.ask(actions.Unpair(laptop.name))
    laptop.ask(actions.Unpair(den.name))
    laptop.pair_with(den)
    assert granted(den) == [False]


def test_the_name_that_a_borrower_is_told_to_ask_with_fits_it_alone(tmp_path):
    pairing = admission_of(tmp_path, "laptop", "LAPTOP", "Ann's PC", "$(reboot)", "0" * 16, "10.0.0.7")
    names = [pairing.name_in_commands(each) for each in pairing.borrowers]
    assert names == ["0" * 16, "1" * 16, "Ann's PC", "3" * 16, "4" * 16, "5" * 16]
    assert [pairing.find(name) for name in names] == pairing.borrowers
    with pytest.raises(UnknownPeer, match="fits more than one"):
        pairing.find("laptop")


def test_a_pairing_from_before_grants_has_none(tmp_path):
    borrower = {"id": "1" * 16, "name": "laptop", "token_hash": "0" * 64, "addresses": []}
    (tmp_path / "pairings.json").write_text(json.dumps({"version": 1, "borrowers": [borrower]}))
    assert [each.kernels for each in Pairings.load(tmp_path).borrowers] == [False]


def test_when_nothing_can_be_stored_a_refusal_holds_and_a_grant_does_not(tmp_path):
    pairing = admission_of(tmp_path, "allowed", "other")
    pairing.permit_kernels(pairing.find("allowed"), True)
    (tmp_path / "pairings.json").write_text("damaged")
    for name, allowed in (("allowed", False), ("other", True)):
        with pytest.raises(StoreError):
            pairing.permit_kernels(pairing.find(name), allowed)
    assert [each.kernels for each in pairing.borrowers] == [False, False]
