"""Scripts that are written for `torchrun`."""

import sys

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

import neargpu

LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}


@pytest.mark.parametrize("backend", ["nccl", None, "gloo", "cpu:gloo,cuda:nccl"])
def test_a_world_of_one_works_with_any_back_end_and_moves_no_gradient(cuda, backend, monkeypatch):
    monkeypatch.setenv(*next(iter(LOOPBACK.items())))
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1, device_id=cuda)
    try:
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1000, 100).cuda(), device_ids=[0])
        down = neargpu.report().bytes_down
        for _ in range(3):
            model(torch.ones(1, 1000, device="cuda")).sum().backward()
        assert neargpu.report().bytes_down - down < 1000
        assert_close(model.module.weight.grad.cpu(), torch.full((100, 1000), 3.0))
        dist.barrier()
        dist.all_gather(gathered := [torch.zeros(2, device="cuda")], torch.ones(2, device="cuda"))
        assert gathered[0].tolist() == [1, 1]
    finally:
        dist.destroy_process_group()


RANK = """
    import os, sys, torch, torch.distributed as dist
    cuda, rank = sys.argv[1] == "cuda", int(os.environ["LOCAL_RANK"])
    dist.init_process_group("nccl" if cuda else "gloo")
    if cuda:
        torch.cuda.set_device(rank)
    place = torch.device("cuda", rank) if cuda else "cpu"
    torch.manual_seed(rank)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(3, 2).to(place))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(3):
        optimizer.zero_grad()
        model(torch.randn(4, 3).to(place)).square().sum().backward()
        optimizer.step()
    mine = lambda: torch.tensor([1.0, 2.0]).to(place) * (rank + 1)
    total, joined, swapped, heard, objects = mine(), mine().repeat(2), mine(), mine(), [None, None]
    dist.all_reduce(total, async_op=True).wait()
    dist.all_gather_into_tensor(joined, mine())
    dist.all_to_all_single(swapped, mine())
    for work in (dist.irecv(heard, 1 - rank), dist.isend(mine(), 1 - rank)):
        work.wait()
    dist.all_gather_object(objects, rank)
    dist.barrier()
    if rank:
        print([each.tolist() for each in (model.module.weight, total, joined, swapped, heard)], objects)
    dist.destroy_process_group()
"""


def test_two_ranks_each_take_a_device_and_agree_with_a_native_run(machine, script):
    laptop = machine("laptop")
    for name in ("den", "attic"):
        laptop.attach_to(machine(name))
    command = "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1", script(RANK)
    borrowed = laptop.cli("run", *command, "cuda", env=LOOPBACK)
    native = laptop.spawn(sys.executable, *command, "cpu", env=LOOPBACK).communicate()[0]
    # Gloo in PyTorch 2.10 greets from each rank at once, before anything that the program prints.
    borrowed, native = (each[each.index("[[[") :] for each in (borrowed, native))
    assert borrowed == native and "[3.0, 6.0], [1.0, 2.0, 2.0, 4.0], [2.0, 4.0], [1.0, 2.0]] [0, 1]" in borrowed
