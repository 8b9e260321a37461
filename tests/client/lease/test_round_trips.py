import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

import neargpu
from neargpu.protocol.limits import CHUNK_BYTES, INLINE_BYTES, WINDOW_BYTES
from neargpu.protocol.ops.arrays import DTYPES
from testbed.effort import turns

SHAPES = hnp.array_shapes(min_dims=0, max_dims=4, min_side=0, max_side=7)


def same_bits(result, expected):
    assert (result.shape, result.dtype) == (expected.shape, expected.dtype)
    assert result.tobytes() == expected.tobytes()


@pytest.mark.parametrize("dtype", DTYPES)
@settings(max_examples=turns(15, 60))
@given(data=st.data())
def test_any_array_comes_back_bit_for_bit_from_any_view_on_either_side(gpu, dtype, data):
    host = data.draw(hnp.arrays(dtype, SHAPES))
    index = data.draw(hnp.basic_indices(host.shape, allow_newaxis=True))
    view = np.asarray(host[index]).T
    same_bits(gpu.xp.asarray(host).get(), host)
    same_bits(gpu.xp.asarray(view).get(), view)
    same_bits(gpu.xp.asarray(host)[index].T.get(), view)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(), (0,), (3, 0, 2)])
def test_0d_and_empty_arrays_keep_their_shape(gpu, dtype, shape):
    same_bits(gpu.xp.asarray(np.ones(shape, dtype)).get(), np.ones(shape, dtype))


@pytest.mark.parametrize("edge", [INLINE_BYTES, CHUNK_BYTES, WINDOW_BYTES, 3 * WINDOW_BYTES])
@pytest.mark.parametrize("offset", [-1, 0, 1])
def test_sizes_around_each_boundary(gpu, edge, offset):
    host = np.random.default_rng(edge).integers(0, 256, edge + offset, np.uint8)
    same_bits(gpu.xp.asarray(host).get(), host)


@settings(max_examples=25)
@given(st.sampled_from([(2, 70_000), (70_000, 2), (3, 200, 300), (1, 1, 99_999)]), st.data())
def test_large_strided_arrays_cross_in_chunks(gpu, shape, data):
    host = np.arange(np.prod(shape), dtype=np.float64).reshape(shape)
    index = tuple(slice(None, None, data.draw(st.sampled_from([1, -1, 2]))) for _ in shape)
    axes = data.draw(st.permutations(range(len(shape))))
    view = host[index].transpose(axes)
    same_bits(gpu.xp.asarray(view).get(), view)
    same_bits(gpu.xp.asarray(host)[index].transpose(axes).get(), view)


@pytest.mark.parametrize("length", [3, 100_000])
def test_big_endian_and_broadcast_data_keep_their_values(gpu, length):
    same_bits(gpu.xp.asarray(np.arange(length, dtype=">f4")).get(), np.arange(length, dtype="f4"))
    same_bits(gpu.xp.asarray(np.broadcast_to(7, (length, 2))).get(), np.full((length, 2), 7))


@pytest.mark.parametrize("length", [3, 1_000_000])
def test_the_host_array_may_change_as_soon_as_the_upload_returns(gpu, length):
    host = np.ones(length)
    on_device = gpu.xp.asarray(host)
    host[:] = 2
    assert on_device.sum() == length


@pytest.mark.parametrize("value", [["a"], [object()], np.zeros(2, "M8[s]"), np.zeros(2, "i4,i4"), None])
def test_only_numbers_and_booleans_are_sent(gpu, value):
    with pytest.raises(neargpu.Unsupported, match="cannot hold dtype") as raised:
        gpu.xp.asarray(value)
    assert isinstance(raised.value, TypeError)
