"""CuPy's arrays and tensors on the same memory."""

import pytest

pytestmark = pytest.mark.usefixtures("arrays_too")

SHARING = """
    import cupy, neargpu, pytest, torch
    from torch.utils.dlpack import from_dlpack, to_dlpack

    base = cupy.arange(2**18, dtype="float32").reshape(512, 512)
    for take in (torch.as_tensor, torch.asarray, torch.from_dlpack, lambda a: from_dlpack(a.toDlpack())):
        tensor = take(array := base[1::2, 3:].T)
        assert (tensor.device.type, tensor.shape, tensor.stride()) == ("cuda", (509, 256), (1, 1024))
        before = float(base[3, 4])
        tensor[1, 1] += 1
        array[1, 1] += 1
        assert float(base[3, 4]) == tensor[1, 1].item() == before + 2

    whole = torch.arange(2**18, device="cuda").view(512, 512)
    for take in (cupy.asarray, cupy.from_dlpack, lambda t: cupy.fromDlpack(to_dlpack(t))):
        array = take(tensor := whole[2:, 1::2].T)
        assert (array.dtype, array.shape, array.strides) == ("int64", (256, 510), (16, 4096))
        before = whole[2, 3].item()
        array[1, 0] += 1
        torch.as_tensor(array)[1, 0] += 1
        assert whole[2, 3].item() == int(array[1, 0]) == before + 2

    copies = torch.tensor(base), cupy.array(whole)
    base[0, 0], whole[0, 0] = 7, 7
    assert copies[0][0, 0].item() == int(copies[1][0, 0]) == 0
    assert cupy.asarray(torch.tensor(2.5, device="cuda")).item() == torch.as_tensor(cupy.asarray(2.5)).item() == 2.5
    assert cupy.asarray(torch.empty(0, 3, device="cuda")).shape == torch.as_tensor(cupy.empty((0, 3))).shape == (0, 3)
    assert neargpu.report().bytes_up + neargpu.report().bytes_down < 1000

    del whole, tensor, base, copies
    assert int(array[1, 1]) == 3 * 512 + 3 and torch.cuda.memory_allocated() == 8 * 2**18
    del array
    assert torch.cuda.memory_allocated() == 0
"""

MISTAKES = """
    import cupy, pytest, torch

    with pytest.raises(RuntimeError, match="detach"):
        cupy.asarray(torch.ones(2, device="cuda", requires_grad=True))
    with pytest.raises(ValueError, match="strides"):
        torch.as_tensor(cupy.arange(3)[::-1])
    with pytest.raises(TypeError, match="bfloat16"):
        cupy.asarray(torch.ones(2, device="cuda", dtype=torch.bfloat16))

    array = cupy.asarray(tensor := torch.ones(2, 2, device="cuda"))
    with pytest.raises(RuntimeError):  # it would move the memory from under the array
        tensor.addbmm_(torch.ones(1, 64, 1, device="cuda"), torch.ones(1, 1, 64, device="cuda"))
        torch.cuda.synchronize()
    assert array.tolist() == [[1, 1], [1, 1]]
"""

POISON = """
    import cupy, neargpu, pytest, torch

    array = cupy.asarray(tensor := torch.zeros(4, device="cuda"))
    other = torch.as_tensor(array[:2])
    tensor.index_add_(0, torch.tensor([0, 9], device="cuda"), torch.ones(2, device="cuda"))
    with pytest.raises(neargpu.OperationFailed):
        torch.cuda.synchronize()
    other.zero_()
    with pytest.raises(neargpu.OperationFailed, match="index_add"):
        array.get()
"""


def test_they_share_memory_and_nothing_crosses_the_link(borrower, script):
    borrower.cli("run", script(SHARING))


def test_what_cannot_be_shared_is_refused(borrower, script):
    borrower.cli("run", script(MISTAKES))


def test_a_failure_in_one_is_seen_through_the_other(borrower, script, on_cpu_lender):
    if not on_cpu_lender:
        pytest.skip("an index out of range ends a lease on CUDA")
    borrower.cli("run", script(POISON))
