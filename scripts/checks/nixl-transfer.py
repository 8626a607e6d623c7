"""One NIXL agent writes to another and reads from it, and every byte is checked.

usage: nixl-transfer.py DRAM|VRAM
"""

import ctypes
import multiprocessing
import random
import sys
import time
from multiprocessing.connection import Connection
from typing import Any

# NIXL stripes from 128 KiB on.
SIZES = [1, 4099, 128 << 10, (8 << 20) + 5]
BLOCKS = 40
ROOM = max(SIZES)


class Memory:
    """A buffer on the host, or on the first GPU."""

    def __init__(self, kind: str) -> None:
        self.host = ctypes.create_string_buffer(ROOM)
        self.address = ctypes.addressof(self.host)
        self.cuda = ctypes.CDLL("libcuda.so.1") if kind == "VRAM" else None
        if self.cuda:
            context, address, self.stream = (ctypes.c_void_p() for _ in range(3))
            self.call("cuInit", 0)
            self.call("cuDevicePrimaryCtxRetain", ctypes.byref(context), 0)
            self.call("cuCtxSetCurrent", context)
            self.call("cuStreamCreate", ctypes.byref(self.stream), 1)
            self.call("cuMemAlloc_v2", ctypes.byref(address), ctypes.c_size_t(ROOM))
            self.address = address.value or 0

    def call(self, name: str, *arguments: Any) -> None:
        status = getattr(self.cuda, name)(*arguments)
        assert status == 0, f"{name} returned {status}"

    def copy(self, target: Any, source: Any) -> None:
        if self.cuda:
            self.call(
                "cuMemcpyAsync", target, source, ctypes.c_size_t(ROOM), self.stream
            )
            self.call("cuStreamSynchronize", self.stream)

    def store(self, data: bytes) -> None:
        self.host.raw = data
        self.copy(ctypes.c_void_p(self.address), self.host)

    def load(self) -> bytes:
        self.copy(self.host, ctypes.c_void_p(self.address))
        return self.host.raw


def run(kind: str, is_initiator: bool, partner: Connection) -> None:
    import nixl_cu13 as nixl

    def exchange(value: Any = None) -> Any:
        partner.send(value)
        return partner.recv()

    memory = Memory(kind)
    name = "initiator" if is_initiator else "target"
    agent = nixl.nixl_agent(name, nixl.nixl_agent_config(backends=["LIBFABRIC"]))
    registered = agent.register_memory([(memory.address, ROOM, 0, "")], kind)
    metadata, far_address = exchange((agent.get_agent_metadata(), memory.address))
    far = agent.add_remote_agent(metadata)
    far = far.decode() if isinstance(far, bytes) else far

    layouts = [[(0, size)] for size in SIZES]
    layouts.append([(block * 70_000, 65_536) for block in range(BLOCKS)])
    source, background = (random.Random(seed).randbytes(ROOM) for seed in (1, 2))
    for operation in ("WRITE", "READ"):
        for layout in layouts:
            is_source = is_initiator == (operation == "WRITE")
            memory.store(source if is_source else background)
            exchange()
            if is_initiator:
                own, theirs = (
                    agent.get_xfer_descs(
                        [(base + at, size, 0) for at, size in layout], kind
                    )
                    for base in (memory.address, far_address)
                )
                handle = agent.initialize_xfer(operation, own, theirs, far, b"done")
                state = agent.transfer(handle)
                while state == "PROC":
                    time.sleep(0.0002)
                    state = agent.check_xfer_state(handle)
                assert state == "DONE", f"{operation} of {layout[0]} ended as {state}"
                agent.release_xfer_handle(handle)
            else:
                # The notification alone must mean that the bytes are there.
                while not agent.check_remote_xfer_done(far, b"done"):
                    time.sleep(0.0002)

            expected = bytearray(source if is_source else background)
            for at, size in layout:
                expected[at : at + size] = source[at : at + size]
            assert memory.load() == expected, (
                f"{operation} of {layout[0]} left wrong bytes"
            )

    exchange()
    agent.remove_remote_agent(far)
    agent.deregister_memory(registered)
    print(f"{name}: {2 * len(layouts)} transfers of {kind} are right", flush=True)


if __name__ == "__main__":
    spawner = multiprocessing.get_context("spawn")
    ends = spawner.Pipe()
    target = spawner.Process(
        target=run, args=(sys.argv[1], False, ends[1]), daemon=True
    )
    target.start()
    ends[1].close()
    run(sys.argv[1], True, ends[0])
    target.join()
    sys.exit(target.exitcode)
