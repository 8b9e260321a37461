"""Weights cross the link once, and batches stay out of the lender's cache."""

import os
import shutil
import time

import pytest
import torch
from torch import nn

import neargpu
from neargpu.api import actions
from neargpu.client.gpu import lease_of
from neargpu.protocol.limits import DISK_RESERVE_BYTES
from testbed.machine import until
from testbed.wire import exchange

MB = 2**20


@pytest.fixture
def lender(borrower, cuda):
    if shutil.disk_usage(borrower.lender.home).free < DISK_RESERVE_BYTES + 100 * MB:
        pytest.skip("the cache keeps nothing on so full a disk")
    torch.ones(1, device="cuda").add(1).item()
    borrower.lender.ask(actions.ClearCache())
    return borrower.lender


def cached(lender):
    return lender.ask(actions.GetCache())[0].size


def moved(work):
    """Return what it gives, and the megabytes sent and spared."""
    before, result = neargpu.report(), work()
    torch.cuda.synchronize()
    after = neargpu.report()
    return result, (after.bytes_up - before.bytes_up) // MB, (after.bytes_cached - before.bytes_cached) // MB


def model(seed):
    torch.manual_seed(seed)
    return nn.Sequential(*(nn.Linear(512, 512) for _ in range(4)))


def test_weights_go_in_however_they_are_loaded_and_batches_do_not(lender):
    first, *bytes_moved = moved(lambda: model(1).cuda())
    assert bytes_moved == [4, 0]
    for _ in range(20):
        batch, labels = torch.randn(512, 512).cuda(), torch.randn(512, 512).cuda()
        (first(batch) - labels).sum()
    for _ in range(20):
        torch.randn(512, 512).cuda()
    torch.cuda.synchronize()
    assert cached(lender) == 4 * MB
    again, *bytes_moved = moved(lambda: model(1).to("cuda"))
    assert bytes_moved == [0, 4] and all(map(torch.equal, again.cpu().parameters(), model(1).parameters()))
    assert moved(lambda: first.load_state_dict(model(2).state_dict()))[1:] == (4, 0) and cached(lender) == 8 * MB


def test_data_is_never_kept_however_much_of_it_comes_at_once(lender, tmp_path):
    dataset = [torch.randn(512, 512) for _ in range(30)]
    torch.save(dataset, tmp_path / "data.pt")
    kept = [each.cuda() for each in dataset], torch.load(tmp_path / "data.pt", "cuda")
    assert moved(lambda: {at: each.to("cuda") for at, each in enumerate(dataset)})[1:] == (30, 0)
    assert kept and cached(lender) == 0


def test_a_model_that_is_loaded_straight_onto_the_device_starts_again_with_under_2_per_cent(
    lender, tmp_path, monkeypatch
):
    monkeypatch.setenv("USE_HUB_KERNELS", "NO")  # as activation does, whose variables the fixture puts back
    transformers = pytest.importorskip("transformers")
    pytest.importorskip("accelerate")
    transformers.GPT2Model(transformers.GPT2Config(vocab_size=1000, n_embd=512, n_layer=2, n_head=4)).save_pretrained(
        tmp_path
    )
    first, second = (
        moved(lambda: transformers.GPT2Model.from_pretrained(tmp_path, device_map="cuda"))[1] for _ in "12"
    )
    assert first >= 27 and second < 0.02 * first


def test_what_has_not_been_used_for_thirty_days_goes(lender):
    moved(lambda: model(1).cuda())
    for days, entry in zip((31, 29), lender.home.glob("scratch/*/uploads/*"), strict=False):
        os.utime(entry, (time.time() - days * 86400,) * 2)
    lender.cli("cache", "--size", "16G")  # which trims it, as the node does each hour
    assert cached(lender) == 3 * MB


def test_an_entry_that_is_damaged_cleared_or_only_looks_alike_is_sent_again(lender):
    weight = nn.Parameter(torch.randn(512, 512))
    alike = nn.Parameter(weight.detach().clone())
    alike.data[1, 300] += 1  # where the hint does not look
    assert moved(weight.cuda)[1:] == (1, 0) and moved(weight.cuda)[1:] == (0, 1)
    (entry,) = lender.home.glob("scratch/*/uploads/*")
    for spoil, sent in (
        (lambda: entry.write_bytes(bytes(MB)), weight),
        (lambda: lender.cli("cache", "--clear"), weight),
        (list, alike),
    ):
        spoil()
        there, *bytes_moved = moved(sent.cuda)
        assert bytes_moved == [1, 0] and torch.equal(there.cpu(), sent)


@pytest.mark.usefixtures("arrays_too")
def test_the_owner_sees_and_sizes_it_and_another_pairing_sees_none_of_it(lender, borrower, machine):
    moved(lambda: model(3).cuda())
    assert f"{borrower.name}" in lender.cli("cache") and "4 MB" in lender.cli("cache")
    other = machine("other")
    other.attach_to(lender, borrower.device)
    try:
        with other.borrow() as gpu:
            assert exchange(lease_of(gpu), [], neargpu.protocol.lease.Hints()).value == b""
        assert "up to 2 MB" in lender.cli("cache", "--size", "2", "MB") and cached(lender) == 2 * MB
        moved(lambda: model(4).cuda())  # by a worker that began under the old size
        until(lambda: cached(lender) <= 2 * MB)
        assert "is off" in lender.cli("cache", "--size", "off") and cached(lender) == 0
    finally:
        lender.ask(actions.Unpair(other.name))
        lender.ask(actions.ChangePreferences(cache_size=""))
