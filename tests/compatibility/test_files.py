"""Each release's files open whole."""

import base64
import hashlib
import json
import shutil
import ssl

import msgspec
import pytest

from installer.install import Receipt
from neargpu.api.report import Report
from neargpu.protocol.addresses import Address
from neargpu.protocol.invitation import parse_invitation
from neargpu.protocol.terms import Terms
from neargpu.store.checks import Checks
from neargpu.store.choices import Choices
from neargpu.store.identity import load_identity
from neargpu.store.loans import read_loans
from neargpu.store.pairings import Pairings
from neargpu.store.running import RunningNode
from neargpu.store.settings import Settings
from neargpu.store.window import Remembered
from tests.compatibility.scenes import GPU, PORT, TERMS, command

KINDS = {kind.FILE: kind for kind in (Settings, Pairings, Choices, Checks, Remembered, RunningNode)}


@pytest.fixture
def copy(samples, tmp_path):
    """Opening a file may one day upgrade it, and the samples must stay as they are."""
    return shutil.copytree(samples, tmp_path / "samples")


def raw(path):
    return json.loads(path.read_bytes())


def test_a_file_that_is_read_and_written_again_loses_nothing(copy, tmp_path, holds):
    paths = [*copy.glob("*/*.json"), copy / "node.json"]
    assert {path.name for path in paths} == {*KINDS}
    for path in paths:
        KINDS[path.name].load(path.parent).save(tmp_path)
        holds(raw(tmp_path / path.name) | {"version": None}, raw(path) | {"version": None}, path.name)


def test_settings_and_choices(copy):
    den, laptop = Settings.load(copy / "den"), Settings.load(copy / "laptop")
    assert (den.name, den.port, den.interfaces, den.cache_size) == ("den-pc", PORT, ["lo"], 2**30)
    assert (laptop.name, laptop.worker_python) == ("Zoë's laptop", "/opt/engines/bin/python")
    den, laptop = Choices.load(copy / "den"), Choices.load(copy / "laptop")
    assert {each.uuid: each.terms for each in den.shares} == {"cpu": Terms(memory_limit=2**31, leases=3), GPU: TERMS}
    assert den.agreed_gaps[GPU] == ["files", "calls", "mps"]
    assert [(each.uuid, each.device) for each in laptop.attachments] == [("cpu", "cpu")]
    assert laptop.addresses == [Address("127.0.0.1", PORT)]


def test_the_identity_the_pairings_and_the_invitation_still_fit_each_other(copy):
    pem = (copy / "den/identity.pem").read_text()
    fingerprint = hashlib.sha256(ssl.PEM_cert_to_DER_cert(pem[pem.index("-----BEGIN CERT") :])).hexdigest()
    den, (lender,) = Pairings.load(copy / "den"), Pairings.load(copy / "laptop").lenders
    assert load_identity(copy / "den").fingerprint == lender.fingerprint == fingerprint
    assert (lender.name, lender.id, lender.addresses) == ("den-pc", fingerprint[:16], [Address("127.0.0.1", PORT)])
    assert [(each.name, each.token_hash, each.kernels) for each in den.borrowers] == [
        ("Zoë's laptop", hashlib.sha256(lender.token).hexdigest(), True)
    ]
    invitation = parse_invitation((copy / "invitation.txt").read_text())
    assert (invitation.fingerprint.hex(), invitation.addresses) == (fingerprint, lender.addresses)
    assert [each.used for each in den.invitations] == [True, False]
    assert den.invitations[1].secret_hash == hashlib.sha256(invitation.secret).hexdigest()


def test_checks_and_loans(copy, holds):
    (checked,) = Checks.load(copy / "laptop").lenders[Pairings.load(copy / "laptop").lenders[0].fingerprint]
    assert (checked.flops, checked.failure) == (2.5e10, "multiplied two matrices wrongly")
    assert checked.doubt.startswith("claimed less") and 0 < checked.measured <= checked.failed
    text = b"".join((copy / "den" / name).read_bytes() for name in ("loans.old.jsonl", "loans.jsonl"))
    ends = {line["lease"]: line for line in map(json.loads, text.strip().splitlines()) if line.pop("version")}
    loans = read_loans(copy / "den")
    holds(msgspec.to_builtins(loans[::-1]), [*ends.values()])
    assert "The owner of den-pc ended this lease" in [loan.outcome for loan in loans]


def test_the_window_the_running_node_and_the_installers_receipt(copy):
    window, node = Remembered.load(copy / "laptop"), RunningNode.load(copy)
    assert (window.theme, window.terms, window.deterministic) == ("dark", {GPU: TERMS}, True)
    assert (window.script, window.arguments, window.python) == ("train.py", "--epochs 3", "/opt/engines/bin/python")
    layout = raw(copy / "laptop/window.json")["layout"]
    assert window.layout == {name: base64.b64decode(layout[name]) for name in ("window", "columns")}
    assert [node.port, node.token, node.pid] == [raw(copy / "node.json")[key] for key in ("port", "token", "pid")]
    receipt = Receipt.load(copy / "install.json")
    assert (receipt.source, receipt.ref, receipt.engines) == ("/opt/neargpu", "v1", False)
    assert receipt.files == ["/home/zoe/.local/bin/neargpu"]


@pytest.mark.parametrize("name", ["report.json", "export.json"])
def test_a_report_is_read_whole_and_predicts(samples, laptop, name, holds):
    recorded = raw(samples / name).get("report") or raw(samples / name)
    holds(msgspec.convert(recorded, Report).to_dict(), recorded)
    near, far = (
        json.loads(command(laptop, "predict", samples / name, "--ms", ms, "--mbit", 100, "--json"))
        for ms in (1000, 2000)
    )
    assert near["wall_s"] == recorded["wall_s"]
    assert recorded["waits"] <= far["predicted_s"] - near["predicted_s"] <= recorded["waits"] + 10
