"""PyTorch and CuPy on a real GPU. `-k cpu` picks the tests that need only PyTorch."""

import asyncio
import weakref
from typing import Any

import pytest
import torch
from support import MOMENT, Pair, eventually

import weft

# The frameworks' own warnings are not Weft's faults.
pytestmark = pytest.mark.filterwarnings("default")

DEVICES = ["cpu", "cuda"]
BUSY_CYCLES = 300_000_000


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("count", [0, 3, 5 << 20])
def test_a_tensor_is_filled_in_place(pair: Pair, device: str, count: int) -> None:
    near, far = pair
    source = torch.randn(2, count, device=device).bfloat16()
    sink = torch.zeros_like(source)
    receiving = far.irecv(sink[0])
    near.send(far.address, source[1])
    assert receiving.wait().size == 2 * count
    assert torch.equal(sink[0], source[1]) and not sink[1].any()


@pytest.mark.parametrize("device", DEVICES)
def test_a_tensor_is_held_only_while_in_use(pair: Pair, device: str) -> None:
    near, far = pair
    tensor = torch.ones(5 << 20, device=device)
    is_alive = weakref.ref(tensor)
    near.isend(far.address, tensor)
    del tensor
    overwriter = torch.zeros(5 << 20, device=device)
    far.recv(overwriter)
    assert overwriter.all()
    eventually(lambda: near.address and is_alive() is None)
    with pytest.raises(weft.NotContiguousError):
        near.send(far.address, overwriter[::2])


@pytest.mark.parametrize("device", DEVICES)
def test_tensors_can_be_indices(pair: Pair, device: str) -> None:
    near, far = pair
    source = torch.randn(512, 8192, device=device)
    target = torch.zeros_like(source)
    local, remote = (torch.randperm(512, device=device)[:200] for _ in range(2))
    with far.register(target) as region:
        blocks = weft.Blocks(local, remote.int(), source[0].nbytes)
        near.write_blocks(region.remote, source, blocks)
        assert torch.equal(target[remote], source[local])


@pytest.mark.parametrize("is_default_stream", [True, False])
def test_the_current_stream_is_waited_for(pair: Pair, is_default_stream: bool) -> None:
    near, far = pair
    source, sink = torch.zeros(2, 1 << 20, device="cuda")
    local = near.register(source)
    stream = torch.cuda.default_stream() if is_default_stream else torch.cuda.Stream()
    for value, buffer in enumerate([source, local, source], 1):
        receiving = far.irecv(sink)
        with torch.cuda.stream(stream):
            torch.cuda._sleep(BUSY_CYCLES)
            source.fill_(value)
            if value < 3:
                near.send(far.address, buffer)
            else:
                asyncio.run(near.send_async(far.address, buffer))
        receiving.wait()
        with torch.cuda.stream(torch.cuda.Stream()):
            assert (sink == value).all()


def test_a_busy_stream_times_out_and_holds_up_no_other(pair: Pair) -> None:
    near, far = pair
    tensor, busy = torch.ones(8, device="cuda"), torch.cuda.Stream()
    near.send(far.address, tensor)
    with torch.cuda.stream(busy), pytest.raises(weft.TimeoutError, match="stream"):
        torch.cuda._sleep(5 * BUSY_CYCLES)
        near.send(far.address, tensor, timeout=MOMENT)
    near.send(far.address, tensor)
    assert not busy.query()
    busy.synchronize()


def test_a_graph_capture_survives(pair: Pair) -> None:
    near, far = pair
    tensor, graph = torch.zeros(8, device="cuda"), torch.cuda.CUDAGraph()
    near.send(far.address, tensor)
    with torch.cuda.graph(graph):
        tensor += 1
        with pytest.raises(weft.GpuError, match="capturing"):
            near.send(far.address, tensor)
        tensor += 1
    graph.replay()
    near.send(far.address, tensor, 1)
    far.recv(result := torch.zeros(8), 1)
    assert (result == 2).all()


@pytest.mark.parametrize("interface", ["dlpack", "array interface"])
def test_cupy_s_current_stream_is_waited_for(pair: Pair, interface: str) -> None:
    class OnlyArrayInterface:
        def __init__(self, array: Any) -> None:
            self.array = array
            self.__cuda_array_interface__ = array.__cuda_array_interface__

    import cupy

    near, far = pair
    wrap: Any = OnlyArrayInterface if interface != "dlpack" else lambda array: array
    source, sink = cupy.zeros((2, 1 << 20), cupy.uint8)
    receiving = far.irecv(wrap(sink))
    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        with torch.cuda.stream(torch.cuda.ExternalStream(stream.ptr)):
            torch.cuda._sleep(BUSY_CYCLES)
        source.data.memset_async(7, source.nbytes, stream)
        near.send(far.address, wrap(source))
    receiving.wait()
    assert (sink.get() == 7).all()
