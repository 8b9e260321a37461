"""Making, moving, viewing, saving and freeing tensors."""

import copy
import gc
import io
import sys
import threading

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import neargpu
from neargpu.protocol.ops.tensors import DTYPES

pytestmark = pytest.mark.usefixtures("cuda")


def waits():
    return neargpu.report().waits


@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.ones(2).cuda(),
        lambda: torch.ones(2).cuda(0),
        lambda: torch.ones(2).to("cuda", non_blocking=True),
        lambda: torch.ones(2).to(0),
        lambda: torch.ones(2).to(torch.device("cuda:0"), torch.float32),
        lambda: torch.ones(2).to(torch.empty(0, device="cuda")),
        lambda: torch.ones(2, device=torch.accelerator.current_accelerator()),
        lambda: torch.tensor([1.0, 1.0], device="cuda"),
        lambda: torch.as_tensor(np.ones(2, np.float32), device="cuda"),
        lambda: torch.ones_like(torch.empty(2), device="cuda"),
        lambda: torch.empty(1, device="cuda").new_ones(2),
        lambda: torch.empty(1, device="cuda").new_tensor([1, 1]),
        lambda: torch.empty(1, device="cuda").new([1, 1]),
        lambda: torch.cuda.FloatTensor([1, 1]),
        lambda: torch.cuda.FloatTensor(2).fill_(1),
        lambda: torch.ones(2).long().type(torch.cuda.FloatTensor),
        lambda: torch.ones(2).type("torch.cuda.FloatTensor"),
        lambda: torch.ones(2).type_as(torch.empty(1, device="cuda")),
    ],
)
def test_each_way_of_naming_the_gpu_gives_a_plain_tensor_on_it(make, cuda):
    tensor = make()
    assert (type(tensor), tensor.device, tensor.is_cuda, tensor.get_device()) == (torch.Tensor, cuda, True, 0)
    assert tensor.type() == "torch.cuda.FloatTensor" and isinstance(tensor, torch.cuda.FloatTensor)
    assert repr(tensor) == "tensor([1., 1.], device='cuda:0')"


def test_default_devices_work_and_meta_stays_meta(cuda):
    with torch.device("cuda"):
        layer = torch.nn.Linear(2, 2)
        assert layer(torch.tensor([1.0, 2.0])).sum().isfinite().item()
        with torch.device("meta"):
            assert torch.tensor([1.0]).is_meta and torch.as_tensor([1.0]).is_meta
    torch.set_default_device("cuda")
    try:
        assert torch.get_default_device() == cuda and torch.arange(3).sum().item() == 3
        layer(torch.ones(2)).sum().backward()
    finally:
        torch.set_default_device(None)
    assert layer.bias.grad.tolist() == [1, 1]
    assert layer.to("meta").to_empty(device="cuda").weight.device == cuda


@pytest.mark.filterwarnings("ignore:torch.set_default_tensor_type")
def test_a_cuda_default_type_reaches_the_factories_until_it_is_undone():
    try:
        torch.set_default_tensor_type(torch.cuda.DoubleTensor)
        made = [torch.ones(1), torch.tensor([1.0]), torch.nn.Linear(2, 2).weight, torch.Tensor(2), torch.Tensor([1])]
    finally:
        torch.set_default_tensor_type(torch.FloatTensor)
    assert all(each.is_cuda and each.dtype == torch.float64 for each in made)
    assert torch.ones(1).is_cpu and torch.Tensor(1).is_cpu and torch.ones(1).dtype == torch.float32


@pytest.mark.parametrize("name", DTYPES)
@pytest.mark.parametrize("shape", [(), (0, 3), (3, 5), (300, 700)])
def test_every_dtype_crosses_both_ways_bit_for_bit(name, shape):
    dtype = getattr(torch, name)
    raw = torch.randint(0, 2 if name == "bool" else 256, (*shape, dtype.itemsize), dtype=torch.uint8)
    back = raw.view(dtype).squeeze(-1).cuda().cpu()
    assert back.dtype == dtype and torch.equal(back.unsqueeze(-1).view(torch.uint8), raw)


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x.T,
        lambda x: x[1:, ::2],
        lambda x: x[2],
        lambda x: x[:1].expand(3, 6),
        lambda x: x.conj(),
        lambda x: x.conj().imag,
        lambda x: x.view(torch.float32)[1],
        lambda x: x.view(1, 2, 3, 4).permute(0, 3, 1, 2),
        lambda x: x.unfold(1, 3, 1),
    ],
)
def test_views_cross_and_compute_as_they_do_here(view):
    host = torch.randn(4, 6, dtype=torch.complex64)
    for moved in (view(host).cuda(), view(host.cuda())):
        assert torch.equal(moved.cpu(), view(host)) and moved.cpu().stride() == view(host).clone().stride()
        assert_close(torch.fft.ifft(moved).cpu(), torch.fft.ifft(view(host)))
        assert_close(torch.empty_like(view(host)).copy_(moved), view(host))


def test_views_share_memory_and_never_cross_the_wire():
    base = torch.zeros(3, 4, device="cuda")
    before = neargpu.report().ops
    row, column, bits = base[1], base.T[2], base.view(-1).view(torch.int32)
    assert neargpu.report().ops == before
    row += 1
    column.mul_(5)
    bits[0] = 0x40000000
    del base
    assert row.tolist() == [1, 1, 5, 1] and column.tolist() == [0, 5, 0]
    assert bits.view(torch.float32)[0].item() == 2


def test_an_operator_that_marks_its_out_tensor_as_conjugated_still_fills_it_rightly():
    matrix, right = torch.randn(2, 3, 3, dtype=torch.complex64)
    out = torch.zeros_like(right, device="cuda")
    torch.linalg.lu_solve(*torch.linalg.lu_factor(matrix.cuda()), right.cuda(), left=False, out=out)
    assert_close((out * 1).cpu() @ matrix, right, atol=1e-3, rtol=1e-3)


def test_a_resized_tensor_keeps_its_values_and_its_views():
    tensor = torch.arange(4.0, device="cuda")
    view = tensor[:2]
    tensor.resize_(3, 4)[1:] = 7
    view += 10
    assert tensor.tolist() == [[10, 11, 2, 3], [7] * 4, [7] * 4]


def test_a_storage_can_be_emptied_and_filled_again():
    tensor = torch.arange(1000.0, device="cuda")
    view, before = tensor[:2], torch.cuda.memory_allocated()
    if not hasattr(torch.UntypedStorage, "_swap_data_ptr_"):
        with pytest.raises(neargpu.Unsupported, match="Upgrade"):
            tensor.untyped_storage().resize_(0)
        return
    tensor.untyped_storage().resize_(0)
    assert torch.cuda.memory_allocated() <= before - 4000
    with pytest.raises(RuntimeError, match="storage"):
        (tensor + 1).sum().item()
    tensor.untyped_storage().resize_(4000)
    tensor.fill_(3)
    assert view.tolist() == [3, 3]
    del tensor, view
    assert torch.cuda.memory_allocated() <= before - 4000


def test_a_storages_own_methods_never_read_the_made_up_pointer(cuda):
    tensor = torch.tensor([1], dtype=torch.int16, device="cuda")
    storage = tensor.untyped_storage()
    storage.byteswap(torch.int16)
    assert (tensor.item(), storage.tolist(), storage.new().device, storage.new().nbytes()) == (256, [0, 1], cuda, 0)


def test_equal_numbers_of_different_types_are_told_apart():
    host = torch.tensor([True, False])
    for number in (1, 1.0, True, 1 + 0j, 1, 2**40):
        assert_close((host.cuda() + number).cpu(), host + number)
        assert_close(torch.full((2,), number, device="cuda").cpu(), torch.full((2,), number))
    assert [torch.full((), zero, device="cuda").signbit().item() for zero in (0.0, -0.0)] == [False, True]
    assert [len(torch.arange(0, 1, step, device="cuda")) for step in (0.5, 0.25)] == [2, 4]


def test_shapes_that_depend_on_the_data():
    for values in ([0, 3, 3, 1], [0, 0, 0, 2]):
        host = torch.tensor(values)
        for work in (torch.nonzero, torch.unique, torch.bincount, lambda x: x[x > 0], lambda x: x.repeat_interleave(x)):
            assert torch.equal(work(host.cuda()).cpu(), work(host))
        assert host.cuda()[host > 0].tolist() == host[host > 0].tolist()


def test_cpu_tensors_mix_in_only_where_cuda_allows_it():
    there = torch.ones(3, device="cuda")
    assert (there * torch.tensor(2.0)).tolist() == [2, 2, 2] and there[torch.tensor([0])].tolist() == [1]
    for wrong in (
        lambda: there + torch.ones(3),
        lambda: torch.tensor(1.0).add_(there[0]),
        lambda: torch.ones(3) @ there,
    ):
        with pytest.raises(RuntimeError, match="same device"):
            wrong()
    with pytest.raises(TypeError, match="cpu"):
        there.numpy()


def test_an_upload_is_a_snapshot():
    for size in (4, 1 << 20):
        host = torch.ones(size)
        there = host.to("cuda", non_blocking=True)
        host.zero_().resize_(2 * size)
        assert there.sum().item() == size


def test_new_memory_reads_as_zeros():
    torch.full((5000,), 7.0, device="cuda")
    assert not torch.empty(5000, device="cuda").any()
    assert not torch.empty_strided((50, 2), (100, 1), device="cuda").as_strided((4902,), (1,)).any()


@pytest.mark.parametrize("zipped", [True, False])
def test_saving_and_loading_keep_the_device_and_shared_memory(zipped, cuda):
    base, file = torch.arange(6.0, device="cuda"), io.BytesIO()
    torch.save({"base": base, "view": base[2:]}, file, _use_new_zipfile_serialization=zipped)
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=zipped)
    loaded["view"] += 10
    assert loaded["base"].device == cuda and loaded["base"].tolist() == [0, 1, 12, 13, 14, 15]
    assert torch.load(io.BytesIO(file.getvalue()), "cpu", weights_only=zipped)["view"].is_cpu


def test_safetensors_load_straight_to_the_device(tmp_path, cuda):
    files = pytest.importorskip("safetensors.torch")
    weights = {"a": torch.randn(3, 2, device="cuda"), "b": torch.ones(4, device="cuda", dtype=torch.bfloat16)}
    files.save_file(weights, tmp_path / "w.safetensors")
    for device in ("cuda", "cuda:0", 0):
        assert_close(files.load_file(tmp_path / "w.safetensors", device=device), weights)


def test_modules_move_and_copy_with_their_parameters_identity(cuda):
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.LSTM(2, 2))
    weight, before = model[0].weight, model[0].weight.detach().clone()
    twin = copy.deepcopy(model.cuda())
    weight.data = weight.data * 2
    assert model[0].weight is weight and weight.device == cuda
    assert_close(twin.cpu()[0].weight, before)
    assert_close(model.half().to("cpu")[0].weight, (before * 2).half())


def test_a_model_comes_back_in_a_few_waits():
    model = torch.nn.Sequential(*[torch.nn.BatchNorm1d(3) for _ in range(40)]).cuda()
    expected = {name: value.cpu() for name, value in model.state_dict().items()}
    before = waits()
    assert_close(model.to("cpu").state_dict(), expected)
    assert waits() - before <= 3


@pytest.mark.parametrize("work", [torch.Tensor.clone, torch.empty_like, torch.neg, torch.Tensor.double])
def test_work_on_the_cpu_runs_no_python(work):
    host, entered = torch.ones(4), []
    sys.setprofile(lambda frame, event, _: event == "call" and entered.append(frame.f_code.co_qualname))
    try:
        work(host)
    finally:
        sys.setprofile(None)
    assert entered == []


def test_a_conjugate_is_not_taken_for_the_tensor_of_an_earlier_call():
    host = torch.randn(3, 3, dtype=torch.complex64)
    x = host.cuda()
    assert_close((x @ x).cpu(), host @ host)
    assert_close((x.conj() @ x).cpu(), host.conj() @ host)


def test_pinned_memory_answers_to_the_name():
    assert torch.zeros(2, pin_memory=True).is_pinned() and torch.ones(2).pin_memory()[1:].is_pinned()
    assert torch.empty_like(torch.ones(2), pin_memory=True).is_pinned() and not torch.ones(2).is_pinned()


def test_a_subclass_is_made_from_whatever_a_tensor_is():
    class Mine(torch.Tensor):
        pass

    class Labelled(torch.Tensor):
        def __new__(cls, data, label):
            made = super().__new__(cls, data)
            made.label = label
            return made

    made = [Mine([1, 2]), Mine(2, 3), Mine(), Mine(torch.Size([4])), Labelled([[1, 2]], "first")]
    assert [type(each) for each in made] == [Mine] * 4 + [Labelled] and made[-1].label == "first"
    assert [each.shape for each in made] == [(2,), (2, 3), (0,), (4,), (1, 2)]
    assert all(each._base is None and not each.requires_grad for each in made)
    doubled = made[0].cuda() * 2
    assert type(doubled) is Mine and doubled.is_cuda and doubled.tolist() == [2, 4]
    leaf = torch.ones(2, requires_grad=True)
    Mine(leaf).sum().backward()
    assert leaf.grad.tolist() == [1, 1] and type(torch.Tensor([1])) is torch.Tensor
    with pytest.raises(TypeError, match="invalid data type"):
        Mine("text")


def test_memory_is_freed_with_the_last_view_and_slots_are_reused():
    gc.collect()
    before = torch.cuda.memory_allocated()
    view = torch.ones(1 << 20, device="cuda")[:1]
    assert torch.cuda.memory_allocated() == before + (4 << 20)
    del view
    assert torch.cuda.memory_allocated() == before
    assert len({torch.ones(1, device="cuda").data_ptr() for _ in range(10_000)}) < 100


def test_threads_compute_and_run_backward_at_once():
    results = {}

    def work(number):
        weight = torch.full((8,), float(number), device="cuda", requires_grad=True)
        for _ in range(100):
            (weight * weight).sum().backward()
        results[number] = weight.grad[0].item()

    threads = [threading.Thread(target=work, args=(number,)) for number in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert results == {number: 200.0 * number for number in range(4)}


def test_ever_changing_shapes_stay_right_as_templates_are_reused():
    first = torch.ones(2, device="cuda") * 3
    total = sum(torch.ones(size, device="cuda").cumsum(0)[-1] for size in range(1, 2200))
    assert total.item() == 2199 * 2200 / 2 and (torch.ones(2, device="cuda") * 3).equal(first)
