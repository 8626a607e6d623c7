"""Every rank sends to every other, and checks every byte. Two ranks share each host."""

from mpi4py import MPI

SIZE = 1 << 20


def payload(sender: int, receiver: int) -> bytes:
    return bytes([sender, receiver, 1, 2]) * (SIZE // 4)


world = MPI.COMM_WORLD
others = [rank for rank in range(world.size) if rank != world.rank]
inboxes = {rank: bytearray(SIZE) for rank in others}
requests = [world.Irecv(inboxes[rank], rank) for rank in others]
requests += [world.Isend(payload(world.rank, rank), rank) for rank in others]
MPI.Request.Waitall(requests)
assert all(inboxes[rank] == payload(rank, world.rank) for rank in others)
