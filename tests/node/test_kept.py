"""A borrower sees and clears what a lender keeps of theirs, and unpairing deletes it sooner or later."""

import json

from neargpu.api import actions
from neargpu.store.pairings import Pairings
from testbed.machine import until


def keep_for(lender, borrower, size):
    (pairing,) = (each for each in Pairings.load(lender.home).borrowers if each.name == borrower.name)
    (folder := lender.home / "scratch" / pairing.id / "uploads").mkdir(parents=True, exist_ok=True)
    (folder / "entry").write_bytes(bytes(size))
    return folder / "entry"


def test_a_borrower_sees_and_clears_its_own_part_only(pair, machine):
    (den, laptop), other = pair, machine("other")
    other.pair_with(den)
    for way in ([den.name], ["--on", den.name]):
        own, others = keep_for(den, laptop, 3 * 2**20), keep_for(den, other, 5)
        (kept,) = json.loads(laptop.cli("cache", "--json"))["lenders"]
        assert (kept["peer"], kept["size"], kept["arrays"]) == (den.name, 3 * 2**20, 1)
        assert "Cleared 3 MB" in laptop.cli("cache", "--clear", *way)
        assert not own.exists() and others.exists()
    den.stop()
    assert "unknown" in laptop.cli("cache") and "is not sharing" in laptop.attempt("cache", "--clear", den.name).stderr


def test_a_lender_that_was_away_deletes_it_when_it_is_back_on_any_port(pair):
    den, laptop = pair
    entry = keep_for(den, laptop, 5)
    den.stop()
    assert "is told when it is next seen" in laptop.cli("unpair", den.name)
    assert laptop.ask(actions.GetStatus()).pairings == []
    laptop.stop()
    laptop.start()
    den.start("--port", "0")
    until(lambda: not entry.exists() and not Pairings.load(laptop.home).untold)
    assert den.ask(actions.GetStatus()).pairings == []
