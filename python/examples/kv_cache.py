"""Moves pages of a KV cache between two PyTorch processes, checks them, and prints the speed.

A decoder registers its cache. A prefiller writes scattered pages into it as one
operation, which ends with a notification, and then reads them back.

usage: kv_cache.py [cuda|cpu [PAGES [BYTES]]]
"""

import multiprocessing
import statistics
import sys
import time

import torch

import weft

DEVICE = sys.argv[1] if len(sys.argv) > 1 else "cuda"
PAGES = int(sys.argv[2]) if len(sys.argv) > 2 else 4096
PAGE_BYTES = int(sys.argv[3]) if len(sys.argv) > 3 else 32 << 10
SHAPE = 2 * PAGES, PAGE_BYTES // 2
ROUNDS = 21
REGION, MOVED = 1, 2
TIMEOUT = 120


def request() -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """The prefiller's cache, and the pages that one request has there and at the decoder."""
    torch.manual_seed(1)
    cache = torch.randn(SHAPE, dtype=torch.bfloat16, device=DEVICE)
    return cache, 2 * torch.randperm(PAGES), 2 * torch.randperm(PAGES)


def prefill(port: int) -> None:
    cache, here, there = request()
    copy = torch.zeros_like(cache)
    with weft.Endpoint() as endpoint:
        decoder = endpoint.connect("localhost", port)
        remote = weft.RemoteRegion.from_bytes(
            endpoint.recv_bytes(REGION, source=decoder)
        )
        pages = weft.Blocks(here, there, PAGE_BYTES)
        for name, move, tensor in [
            ("write", endpoint.write_blocks, cache),
            ("read", endpoint.read_blocks, copy),
        ]:
            seconds = []
            with endpoint.register(tensor) as local:
                for _ in range(ROUNDS):
                    start = time.perf_counter()
                    move(remote, local, pages, notify=MOVED)
                    seconds.append(time.perf_counter() - start)
            median = statistics.median(seconds)
            print(
                f"{name}: {median * 1e6:.0f} µs, {pages.nbytes / median / 1e9:.2f} GB/s"
            )
    assert torch.equal(copy[here], cache[here]) and not copy[1::2].any()


def decode() -> None:
    cache = torch.zeros(SHAPE, dtype=torch.bfloat16, device=DEVICE)
    with weft.Endpoint() as endpoint, endpoint.register(cache) as region:
        with endpoint.listen("localhost") as listener:
            spawner = multiprocessing.get_context("spawn")
            process = spawner.Process(target=prefill, args=[listener.port], daemon=True)
            process.start()
            prefiller = listener.accept(timeout=TIMEOUT)
        endpoint.send(prefiller, bytes(region.remote), REGION)
        for _ in range(2 * ROUNDS):
            endpoint.recv_bytes(MOVED, source=prefiller)
        process.join()
    source, here, there = request()
    assert torch.equal(cache[there], source[here]) and not cache[1::2].any()
    assert process.exitcode == 0
    print("every page is right")


if __name__ == "__main__":
    decode()
