"""Collectives, messages and one-sided sums for some seconds. Every result is checked."""

import time
from array import array

from mpi4py import MPI

SECONDS = 3.5
LENGTHS = (1, 3000, 50_000, 300_000)

world = MPI.COMM_WORLD
left, right = (world.rank - 1) % world.size, (world.rank + 1) % world.size
counter = array("q", [0])
window = MPI.Win.Create(counter, comm=world)

rounds, end = 0, time.monotonic() + SECONDS
while world.bcast(time.monotonic() < end):
    length = LENGTHS[rounds % len(LENGTHS)]
    ours, result = array("q", [rounds + world.rank]) * length, array("q", [0]) * length
    world.Sendrecv(ours, right, recvbuf=result, source=left)
    assert result == array("q", [rounds + left]) * length
    world.Allreduce(ours, result)
    total = sum(rounds + rank for rank in range(world.size))
    assert result == array("q", [total]) * length
    window.Fence()
    window.Accumulate(array("q", [1]), (world.rank + 2) % world.size)
    window.Fence()
    rounds += 1
    assert counter[0] == rounds
window.Free()
