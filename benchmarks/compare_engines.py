"""Sets Weft's Python package beside NIXL and Mooncake, for one large write and a list of blocks.

usage: compare_engines.py [host|cuda ...] [local|tcp ...] [weft|nixl|mooncake ...]

Each engine has two new processes, and writes from a registered buffer into the other's,
which makes no call meanwhile. Its description of the transfer is prepared once. Every byte
is checked. One with several tunings is given its best. It all runs in a new network
namespace, so the traffic stays on loopback and no engine can look for a cloud's services.

The other engines come from PyPI: nixl, and mooncake-transfer-engine or, on a machine
without CUDA, mooncake-transfer-engine-non-cuda.
"""

import ctypes
import importlib
import importlib.util
import multiprocessing
import os
import socket
import statistics
import sys
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

import numpy as np

BLOCKS, BLOCK_BYTES = 4096, 32 << 10
MOVED = BLOCKS * BLOCK_BYTES
ROOM = 2 * MOVED
MOST_ROUNDS, LEAST_ROUNDS, SECONDS = 21, 3, 0.25
TIMEOUT = float(os.environ.get("BENCHMARK_TIMEOUT", "60"))

Write = Callable[[], object]


class Memory:
    """A buffer on the host, or on the first GPU."""

    def __init__(self, kind: str) -> None:
        self.host = np.zeros(ROOM, np.uint8)
        self.address = self.host.ctypes.data
        self.cuda = ctypes.CDLL("libcuda.so.1") if kind == "cuda" else None
        if self.cuda:
            context, address, self.stream = (ctypes.c_void_p() for _ in range(3))
            self.call("cuInit", 0)
            self.call("cuDevicePrimaryCtxRetain", ctypes.byref(context), 0)
            self.call("cuCtxSetCurrent", context)
            self.call("cuStreamCreate", ctypes.byref(self.stream), 1)
            self.call("cuMemAlloc_v2", ctypes.byref(address), ctypes.c_size_t(ROOM))
            self.address = address.value or 0
            self.__cuda_array_interface__ = {
                "version": 3,
                "shape": (ROOM,),
                "typestr": "|u1",
                "data": (self.address, False),
            }

    def call(self, name: str, *arguments: Any) -> None:
        status = getattr(self.cuda, name)(*arguments)
        assert status == 0, f"{name} returned {status}"

    def copy(self, target: int, source: int) -> None:
        if self.cuda:
            places = map(ctypes.c_size_t, (target, source, ROOM))
            self.call("cuMemcpyAsync", *places, self.stream)
            self.call("cuStreamSynchronize", self.stream)

    def store(self, values: Any) -> None:
        self.host[:] = values
        self.copy(self.address, self.host.ctypes.data)

    def load(self) -> Any:
        self.copy(self.host.ctypes.data, self.address)
        return self.host


class Weft:
    modules: tuple[str, ...] = ("weft",)

    @staticmethod
    def tunings(kind: str, path: str) -> list[dict[str, str]]:
        if path == "local":
            return [{"FI_PROVIDER": "weft", "FI_WEFT_IFACE": "lo"}]
        base = {"FI_PROVIDER": "weft_tcp", "FI_WEFT_IFACE": "lo"}
        return [base, base | {"FI_WEFT_TCP_THREADS": "4"}]

    def __init__(self, module: Any, memory: Memory, name: str) -> None:
        self.weft, self.endpoint = module, module.Endpoint()
        self.region = self.endpoint.register(memory if memory.cuda else memory.host)
        self.description = self.region.remote

    def meet(self, description: Any) -> None:
        self.remote = description

    def prepare(self, here: Any, there: Any, size: int) -> Write:
        blocks = self.weft.Blocks.at_offsets(here, there, size)
        return lambda: self.endpoint.write_blocks(self.remote, self.region, blocks)


class Nixl:
    modules = ("nixl_cu13", "nixl_cu12")

    @staticmethod
    def tunings(kind: str, path: str) -> list[dict[str, str]]:
        base = {"UCX_NET_DEVICES": "lo"}
        if path == "local":
            return [base, base | {"THREADS": "4"}]
        base["UCX_TLS"] = "tcp,cuda_copy" if kind == "cuda" else "tcp"
        segments = {"UCX_TCP_TX_SEG_SIZE": "512k", "UCX_TCP_RX_SEG_SIZE": "512k"}
        return [base | segments, base | segments | {"THREADS": "4"}]

    def __init__(self, module: Any, memory: Memory, name: str) -> None:
        config = module.nixl_agent_config(
            num_threads=int(os.environ.get("THREADS", "0"))
        )
        self.agent, self.address = module.nixl_agent(name, config), memory.address
        self.kind = "VRAM" if memory.cuda else "DRAM"
        self.agent.register_memory([(memory.address, ROOM, 0, "")], self.kind)
        self.description = self.agent.get_agent_metadata(), memory.address

    def meet(self, description: Any) -> None:
        metadata, self.far_address = description
        far = self.agent.add_remote_agent(metadata)
        self.far = far.decode() if isinstance(far, bytes) else far

    def prepare(self, here: Any, there: Any, size: int) -> Write:
        own, theirs = (
            self.agent.get_xfer_descs(
                [(base + int(at), size, 0) for at in ats], self.kind
            )
            for base, ats in ((self.address, here), (self.far_address, there))
        )
        handle = self.agent.initialize_xfer("WRITE", own, theirs, self.far)

        def write() -> None:
            state = self.agent.transfer(handle)
            while state == "PROC":
                state = self.agent.check_xfer_state(handle)
            assert state == "DONE", state

        return write


class Mooncake:
    modules = ("mooncake.engine",)

    @staticmethod
    def tunings(kind: str, path: str) -> list[dict[str, str]]:
        if (kind, path) == ("cuda", "local"):
            return [{"MC_INTRANODE_NVLINK": "1", "PROTOCOL": "nvlink_intra"}]
        # Its shared memory takes only buffers from its own allocator.
        base = {"MC_FORCE_TCP": "1", "MC_TCP_ENABLE_CONNECTION_POOL": "1"}
        base["MC_TCP_MAX_QUEUED_TRANSFERS_PER_PEER"] = str(4 * BLOCKS)
        return [
            base,
            base | {"MC_NUM_TCP_IO_THREADS": "4", "MC_TCP_SLICE_SIZE": "1048576"},
        ]

    def __init__(self, module: Any, memory: Memory, name: str) -> None:
        self.engine, self.address = module.TransferEngine(), memory.address
        protocol = os.environ.get("PROTOCOL", "tcp")
        assert self.engine.initialize("127.0.0.1", "P2PHANDSHAKE", protocol, "") == 0
        assert self.engine.register_memory(memory.address, ROOM) == 0
        self.description = f"127.0.0.1:{self.engine.get_rpc_port()}", memory.address

    def meet(self, description: Any) -> None:
        self.far, self.far_address = description

    def prepare(self, here: Any, there: Any, size: int) -> Write:
        lists = (self.address + here).tolist(), (self.far_address + there).tolist()
        sizes = [size] * len(here)

        def write() -> None:
            assert self.engine.batch_transfer_sync_write(self.far, *lists, sizes) == 0

        return write


ENGINES: dict[str, Any] = {"weft": Weft, "nixl": Nixl, "mooncake": Mooncake}


def installed(engine: str) -> str | None:
    names: tuple[str, ...] = ENGINES[engine].modules
    return next(
        (n for n in names if importlib.util.find_spec(n.partition(".")[0])), None
    )


def median_seconds(write: Write) -> float:
    write()
    times: list[float] = []
    while len(times) < LEAST_ROUNDS or (
        len(times) < MOST_ROUNDS and sum(times) < SECONDS
    ):
        start = time.perf_counter()
        write()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def side(
    name: str, kind: str, tuning: dict[str, str], partner: Connection, report: Any
) -> None:
    """The writer is the side that has somewhere to report."""

    def exchange(value: Any = None) -> Any:
        partner.send(value)
        return partner.recv()

    os.environ.update(tuning, MC_LOG_LEVEL="ERROR", NIXL_LOG_LEVEL="ERROR")
    # NIXL would spend seconds on importing it.
    sys.modules["torch"] = None  # type: ignore[assignment]
    memory, module = Memory(kind), importlib.import_module(installed(name) or name)
    engine = ENGINES[name](module, memory, "writer" if report else "target")
    engine.meet(exchange(engine.description))

    generator = np.random.default_rng(1)
    source = np.arange(ROOM // 8, dtype=np.uint64).view(np.uint8)
    local, remote = (2 * generator.permutation(BLOCKS) for _ in range(2))
    cases: list[tuple[Any, Any, int]] = [
        (np.array([0]), np.array([1]), MOVED),
        (local, remote, BLOCK_BYTES),
    ]
    speeds = []
    for here, there, size in cases:
        memory.store(source if report else 0)
        exchange()
        if report:
            write = engine.prepare(here * size, there * size, size)
            speeds.append(MOVED / median_seconds(write) / 1e9)
        exchange()
        if not report:
            found, sent = memory.load().reshape(-1, size), source.reshape(-1, size)
            assert all(
                np.array_equal(found[to], sent[at]) for at, to in zip(here, there)
            )
    exchange()
    if report:
        report.send(speeds)
    # Closing the engines is not what is measured, and some take long over it.
    os._exit(0)


def measure(name: str, kind: str, tuning: dict[str, str]) -> list[float]:
    """Nothing if the engine has failed."""
    spawner = multiprocessing.get_context("spawn")
    ends, (results, report) = spawner.Pipe(), spawner.Pipe(False)
    sides = [
        spawner.Process(target=side, args=(name, kind, tuning, end, to))
        for end, to in zip(ends, (report, None))
    ]
    for process in sides:
        process.start()
    for end in (*ends, report):
        end.close()
    try:
        return list(results.recv()) if results.poll(TIMEOUT) else []
    except EOFError:
        return []
    finally:
        for process in sides:
            process.kill()
            process.join()


def main() -> None:
    def chosen(*choices: str) -> list[str]:
        return [choice for choice in choices if choice in sys.argv] or list(choices)

    if not set(sys.argv[1:]) <= {"host", "cuda", "local", "tcp", *ENGINES}:
        sys.exit(__doc__)
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        unshare = ["unshare", "--map-root-user", "--net"]
        script = ["sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
        os.execvp("unshare", [*unshare, *script, sys.executable, *sys.argv])
    for name in chosen(*ENGINES):
        if not installed(name):
            print(f"{name} is left out, because it is not installed")
    has_failed = False
    for kind in ["cuda"] * ("cuda" in sys.argv) + ["host"] * (
        "host" in chosen("host", "cuda")
    ):
        for path in chosen("local", "tcp"):
            for name in filter(installed, chosen(*ENGINES)):
                runs = [
                    measure(name, kind, t) for t in ENGINES[name].tunings(kind, path)
                ]
                best = [max(speeds) for speeds in zip(*filter(None, runs))]
                text = "failed"
                if best:
                    text = (
                        f"one buffer {best[0]:8.2f} GB/s   blocks {best[1]:8.2f} GB/s"
                    )
                print(f"{kind:4} {path:5} {name:8} {text}", flush=True)
                has_failed |= not best
    sys.exit(has_failed)


if __name__ == "__main__":
    main()
