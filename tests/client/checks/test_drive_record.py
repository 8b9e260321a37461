"""A failed check is stored with or without a node, and belongs to the pairing."""

from concurrent.futures import ThreadPoolExecutor

import neargpu
from neargpu.api import actions, records
from neargpu.client.exact.record import accuse
from neargpu.client.gpu import lease_of
from neargpu.protocol.devices import Device
from neargpu.store.checks import Checks


def test_a_warning_needs_no_node_outlives_restarts_and_ends_with_the_pairing(pair):
    den, laptop = pair
    laptop.stop()
    with laptop.borrow() as gpu:
        fingerprint, path = lease_of(gpu).lender.fingerprint, laptop.home / Checks.FILE

    def write(number):
        with Checks.edit(laptop.home) as checks:
            checks.of(fingerprint, Device(id=f"cuda:{number}", name="GPU", kind="cuda")).failure = "erred"

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(write, range(8)))
    assert type(accuse(lease_of(gpu), "added wrongly")) is neargpu.CheckFailed
    laptop.start()
    assert [each.failure for each in laptop.peer(den.name).checks] == ["erred"] * 8 + ["added wrongly"]
    assert [each.device for each in laptop.ask(actions.DismissWarnings(f"{den.name}/cuda:3"))] == ["cuda:3"]

    stored = path.read_text()
    path.write_text("{")
    said = str(accuse(lease_of(gpu), "added wrongly"))
    assert f"on {den.name} added wrongly" in said and "No warning could be stored" in said
    assert path.read_text() == "{" and "is damaged" in laptop.peer(den.name).problem
    path.write_text(stored)

    laptop.ask(actions.Unpair(den.name))
    assert not Checks.load(laptop.home).lenders
    accuse(lease_of(gpu), "added wrongly")  # by a program that outlived the pairing
    laptop.pair_with(den)
    assert laptop.peer(den.name).checks == []


def test_a_new_uuid_does_not_shed_a_warning():
    old = records.Checked(uuid="GPU-1", device="cuda:0", name="GPU", failure="erred")
    renamed, moved = (Device(id=f"cuda:{at}", name="GPU", kind="cuda", uuid=f"GPU-{2 - at}") for at in (0, 1))
    peer = records.Peer(id="", name="den", address=None, online=True, paired=True, devices=[renamed], checks=[old])
    assert peer.checked(renamed) is old
    peer.devices.append(moved)
    assert peer.checked(renamed) is None and peer.checked(moved) is old
