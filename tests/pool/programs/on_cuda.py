"""A pool that starts with one device, gains a second, and then loses and regains the first."""

import copy
import threading
import time
import warnings

import torch

import neargpu


def until(condition):
    while not condition():
        time.sleep(0.02)


def where(gpu):
    import cupy

    made = [
        torch.ones(1, device="cuda"),
        torch.tensor([1]).to("cuda"),
        torch.tensor(1, device="cuda"),
        torch.ones(1).cuda(),
    ]
    before = gpu.report().ops
    array = cupy.ones(2)
    assert (array + gpu.xp.ones(2)).get().tolist() == [2, 2] and repr(gpu.xp.ones(2)).startswith("<array of shape")
    assert (made[0] + made[1]).item() == 2 and gpu.report().ops > before
    return {tensor.device.index for tensor in made} | {array.device.id, torch.cuda.current_device()}


def draw(gpu, seeds, together):
    import cupy

    seed = seeds[torch.cuda.current_device()]
    torch.manual_seed(seed)
    cupy.random.seed(seed)
    together.wait(60)
    return torch.rand(3, device="cuda").tolist(), cupy.random.rand(3).tolist()


def draw_alone(seed):
    import cupy

    generator = torch.Generator("cuda").manual_seed(seed)
    return torch.rand(3, device="cuda", generator=generator).tolist(), cupy.random.RandomState(seed).rand(3).tolist()


def train(gpu):
    local = model(gpu)
    local.zero_grad()
    local(torch.ones(1, 3, device="cuda")).sum().backward()
    return {"gradient": local.weight.grad, "model": local}


def refusal(function):
    try:
        pool.each(function)
    except neargpu.BadInput as error:
        return str(error)


def stray(gpu, learnt):
    """The second comes last, when the compiled core knows these calls."""
    assert torch.cuda.current_device() == 0 or learnt.wait(60)
    torch.ones(1, device="cuda:0") + 1
    learnt.set()


@torch.compile
def doubled(x):
    return x * 2 + 1


def compiled(gpu):
    return [doubled(torch.ones(2, device="cuda")).tolist() for _ in range(4)]


with neargpu.Pool() as pool:
    model = pool.per_device(lambda gpu: torch.nn.Linear(3, 1).to("cuda"))
    assert [*pool.each(where).values()] == [{0}] and torch.cuda.device_count() == 1
    print("attach", flush=True)
    until(lambda: len(pool.gpus) == 2)
    assert [*pool.each(where).values()] == [{0}, {1}] and torch.cuda.device_count() == 2

    for seeds in ((1, 2), (2, 1)):
        wanted = [draw_alone(seed) for seed in seeds]
        assert wanted[0][0] != wanted[1][0] and wanted[0][1] != wanted[1][1]
        assert [*pool.each(draw, seeds, threading.Barrier(2)).values()] == wanted
    for result in pool.map(lambda gpu, _: train(gpu), range(10)):
        assert (
            result["gradient"].tolist() == [[1, 1, 1]] and result["gradient"].is_cpu and result["model"].weight.is_cpu
        )
    assert all(pool.each(lambda gpu: model(gpu).weight.is_cuda).values())
    assert [*pool.each(compiled).values()] == [[[3, 3]] * 4] * 2
    shared, together = torch.nn.Linear(1, 1), threading.Barrier(2)
    assert not refusal(lambda gpu: (copy.deepcopy(shared).cuda(), shared.to("cpu"), together.wait(60)))
    assert "copy.deepcopy" in refusal(pool.per_device(lambda gpu: torch.nn.Sequential(shared).to("cuda")))
    with warnings.catch_warnings(record=True) as heard:
        pool.each(stray, threading.Event())
    assert ["on cuda:1 computes on cuda:0" in str(each.message) for each in heard] == [True], [*map(str, heard)]
    on_second = pool.client.submit(
        lambda: torch.ones(1, device="cuda").device.index, workers=[f"cuda:1 {pool.gpus[1].peer}"]
    )
    assert on_second.result() == 1

    first, old = pool.gpus[0], [torch.full((2,), 7.0, device="cuda:0") for _ in range(200)]
    print("kill", flush=True)
    until(lambda: first not in pool.gpus and len(pool.gpus) == 2)
    assert [*pool.each(where).values()] == [{0}, {1}] and [*pool.each(compiled).values()] == [[[3, 3]] * 4] * 2
    assert all(result["gradient"].tolist() == [[1, 1, 1]] for result in pool.each(train).values())
    new = [torch.zeros(2, device="cuda:0") for _ in range(1000)]
    for tensor in old:
        try:
            raise AssertionError(f"A tensor of the lost lease reads {tensor.tolist()}")
        except neargpu.LenderLost as error:
            assert "lease that has ended" in str(error)

assert torch.ones(2, device="cuda").sum().item() == 2 and len(neargpu.report().devices) == 2
print("done")
