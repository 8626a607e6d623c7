"""GPU memory by DLPack and the CUDA array interface, on the stand-in that WEFT_STAND_IN names."""

import asyncio
import ctypes
from typing import Any

import gpu_arrays as gpu
import pytest
from support import LONG, Pair, pattern

import weft

KINDS = [gpu.CudaArray, gpu.Tensor, gpu.TensorWithStream]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("size", [8, LONG])
def test_queued_work_comes_before_a_send(pair: Pair, kind: Any, size: int) -> None:
    near, far = pair
    source, sink = kind(size), kind(size)
    for data in (pattern(size), pattern(size)[::-1]):
        source.queue_upload(data)
        sink.queue_upload(bytes(size))
        receiving = far.irecv(sink)
        if data == pattern(size):
            near.send(far.address, source)
        else:
            asyncio.run(near.send_async(far.address, source))
        assert receiving.wait().size == size
        assert sink.download() == data


@pytest.mark.parametrize("kind", KINDS)
def test_a_region_waits_for_its_stream_at_each_use(pair: Pair, kind: Any) -> None:
    near, far = pair
    source, target = kind(64 << 10), kind(64 << 10)
    with near.register(source) as local, far.register(target) as region:
        source.queue_upload(data := pattern(64 << 10))
        halves = weft.Blocks([0, 1], [1, 0], 32 << 10)
        near.write_blocks(region.remote, local, halves)
        assert target.download() == data[32 << 10 :] + data[: 32 << 10]


def test_an_array_that_cannot_be_filled_is_refused(pair: Pair) -> None:
    array = gpu.CudaArray(64)
    refusals: list[tuple[dict[str, Any], type[Exception]]] = [
        ({"strides": (4, 8)}, weft.NotContiguousError),
        ({"data": (array.address.value, True)}, weft.ReadOnlyError),
        ({"mask": array}, TypeError),
        ({"shape": (-1,)}, ValueError),
    ]
    for array.overrides, error in refusals:
        with pytest.raises(error):
            pair[0].irecv(array)


@pytest.mark.parametrize("kind", [gpu.CudaArray, gpu.TensorWithStream])
def test_a_capturing_stream_is_refused_and_its_capture_goes_on(
    pair: Pair, kind: Any
) -> None:
    near, far = pair
    array = kind(64)
    gpu.call("begin capture", array.stream, 0)
    with pytest.raises(weft.GpuError, match="capturing"):
        near.send(far.address, array)
    gpu.call("end capture", array.stream, ctypes.byref(ctypes.c_void_p()))
    near.send(far.address, array)
