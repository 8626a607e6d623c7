"""Bounces a message between two processes, and prints the latency of one hop.

usage: ping_pong.py [BYTES [ROUNDS]]
"""

import multiprocessing
import os
import statistics
import sys
import time

import weft

SIZE = int(sys.argv[1]) if len(sys.argv) > 1 else 8
ROUNDS = int(sys.argv[2]) if len(sys.argv) > 2 else 20_000
BATCHES = 9


def stay_on_core(nth: int) -> None:
    cores = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, [cores[nth % len(cores)]])


def pong(port: int) -> None:
    with weft.Endpoint() as endpoint:
        peer, ball = endpoint.connect("localhost", port), bytearray(SIZE)
        stay_on_core(1)
        for _ in range(BATCHES * ROUNDS):
            endpoint.recv(ball, source=peer)
            endpoint.send(peer, ball)


def ping() -> None:
    with weft.Endpoint() as endpoint, endpoint.listen("localhost") as listener:
        spawner = multiprocessing.get_context("spawn")
        process = spawner.Process(target=pong, args=[listener.port], daemon=True)
        process.start()
        peer = listener.accept(timeout=60)
        stay_on_core(0)
        ball, echo, hops = os.urandom(SIZE), bytearray(SIZE), []
        for _ in range(BATCHES):
            start = time.perf_counter()
            for _ in range(ROUNDS):
                endpoint.send(peer, ball)
                endpoint.recv(echo, source=peer)
            hops.append((time.perf_counter() - start) / ROUNDS / 2)
        process.join()
        assert echo == ball and process.exitcode == 0
        print(
            f"{endpoint.provider}: {SIZE} B in {statistics.median(hops) * 1e6:.2f} µs"
        )


if __name__ == "__main__":
    ping()
