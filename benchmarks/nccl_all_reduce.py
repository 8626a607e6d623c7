"""Times NCCL's all-reduce between two ranks on the first GPU, and checks the sums.

usage: nccl_all_reduce.py BYTES REPEATS, or --version

Each rank claims a host of its own, so NCCL accepts the shared GPU and uses the network.
It prints the median microseconds. NCCL is the one that PyTorch installs, or the system's.
"""

import ctypes
import multiprocessing
import os
import sys
import time
from array import array
from ctypes import byref, c_int, c_size_t, c_void_p
from multiprocessing.connection import Connection, wait
from pathlib import Path
from statistics import median
from typing import Any

from namespace import add_unconnected_interface, has_own_network
from programs import INTERFACE_SETTINGS, allowed_cores, cores_of_side

FLOAT, SUM, NON_BLOCKING = 7, 0, 1
WARM_UP = 2
INTERFACE = "nowhere0"
# A prime, so that a misplaced piece shows.
PERIOD = 4099


class UniqueId(ctypes.Structure):
    _fields_ = (("bytes", ctypes.c_ubyte * 128),)


def load_nccl() -> ctypes.CDLL:
    files = (Path(folder, "nvidia/nccl/lib/libnccl.so.2") for folder in sys.path)
    return ctypes.CDLL(str(next(filter(Path.exists, files), "libnccl.so.2")))


def call(function: Any, *arguments: Any) -> None:
    if status := function(*arguments):
        raise RuntimeError(f"{function.__name__} returned {status}")


def pattern(factor: int, size: int) -> bytes:
    period = array("f", (factor * (1 + index) for index in range(PERIOD))).tobytes()
    return (period * (size // len(period) + 1))[:size]


def run_rank(rank: int, peer: Connection, size: int, repeats: int) -> None:
    # NCCL has threads of its own, so each rank gets half of the cores.
    os.sched_setaffinity(0, cores_of_side(rank, max(1, len(allowed_cores()) // 2)))
    os.environ["NCCL_HOSTID"] = f"rank{rank}"
    cuda, nccl = ctypes.CDLL("libcuda.so.1"), load_nccl()
    context, stream, source, sink, communicator = (c_void_p() for _ in range(5))
    call(cuda.cuInit, 0)
    call(cuda.cuDevicePrimaryCtxRetain, byref(context), 0)
    call(cuda.cuCtxSetCurrent, context)
    call(cuda.cuStreamCreate, byref(stream), NON_BLOCKING)
    for buffer in (source, sink):
        call(cuda.cuMemAlloc_v2, byref(buffer), c_size_t(size))

    def copy(to: Any, origin: Any) -> None:
        call(cuda.cuMemcpyAsync, to, origin, c_size_t(size), stream)
        call(cuda.cuStreamSynchronize, stream)

    copy(source, pattern(1 + rank, size))

    unique_id = UniqueId()
    if rank == 0:
        call(nccl.ncclGetUniqueId, byref(unique_id))
        peer.send_bytes(bytes(unique_id))
    else:
        unique_id = UniqueId.from_buffer_copy(peer.recv_bytes())
    call(nccl.ncclCommInitRank, byref(communicator), 2, unique_id, rank)

    def meet() -> None:
        peer.send(None)
        peer.recv()

    times, count = [], c_size_t(size // 4)
    for number in range(WARM_UP + repeats):
        if number == WARM_UP:
            copy(sink, bytes(size))
        meet()
        start = time.perf_counter()
        call(nccl.ncclAllReduce, source, sink, count, FLOAT, SUM, communicator, stream)
        call(cuda.cuStreamSynchronize, stream)
        times.append(time.perf_counter() - start)

    sums = ctypes.create_string_buffer(size)
    copy(sums, sink)
    if sums.raw != pattern(3, size):
        raise RuntimeError("the sums are wrong")
    if rank == 0:
        print(f"\nallreduce {median(times[WARM_UP:]) * 1e6:.0f}", flush=True)
    meet()


def main() -> None:
    if sys.argv[1:] == ["--version"]:
        code = c_int()
        call(load_nccl().ncclGetVersion, byref(code))
        return print(
            code.value // 10000, code.value // 100 % 100, code.value % 100, sep="."
        )
    if len(sys.argv) != 3 or int(sys.argv[1]) % 4:
        sys.exit(__doc__)
    if not has_own_network():
        sys.exit(
            "NCCL's plugin may look for a cloud's services, so it needs a network namespace"
        )
    # The plugin needs an interface other than loopback. Traffic to its own address still takes loopback.
    add_unconnected_interface(INTERFACE)
    os.environ.update(dict.fromkeys(INTERFACE_SETTINGS, INTERFACE))
    forker, numbers = multiprocessing.get_context("fork"), list(map(int, sys.argv[1:]))
    ranks = [
        forker.Process(target=run_rank, args=(rank, end, *numbers))
        for rank, end in enumerate(forker.Pipe())
    ]
    for process in ranks:
        process.start()
    # If one rank fails, the other would wait for good.
    wait([process.sentinel for process in ranks])
    for process in ranks:
        process.join(3)
        process.kill()
    sys.exit(any(process.exitcode != 0 for process in ranks))


if __name__ == "__main__":
    main()
