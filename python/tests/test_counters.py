"""The live counters, in all and by peer."""

import contextlib
import ctypes
import os
import socket

import pytest
from support import LONG, Pair, eventually, pattern

import weft


def test_each_peer_has_its_share(pair: Pair) -> None:
    near, far = pair
    transport = "shm" if near.provider == "weft" else "tcp"
    with weft.Endpoint(near.provider) as other:
        near.send(other.address, b"four")
        sending = near.isend(far.address, pattern(LONG))
        with pytest.raises(weft.AccessError):
            near.read(weft.RemoteRegion(other.address, 1, 1), bytearray(1))
        far.probe()
        peers = near.peer_counters()
    assert peers.keys() == {far.address, other.address}
    assert peers[other.address][f"{transport}_bytes_sent"] == 4
    for name, at_far, at_other in [("errors", 0, 1), ("tx_pending", 1, 0)]:
        assert (peers[far.address][name], peers[other.address][name]) == (
            at_far,
            at_other,
        )
        assert near.counters()[name] == near.counters()[f"{transport}_{name}"] == 1
    assert far.peer_counters()[near.address]["rx_unexpected"] == 1
    far.recv_bytes()
    sending.wait()
    assert far.counters()[f"{transport}_bytes_received"] == LONG
    assert far.counters()["rx_unexpected"] == near.counters()["tx_pending"] == 0


def reset_connection_to(address: weft.Address) -> None:
    """Has the kernel abort this process's connection to that endpoint."""
    port = int(repr(address).split("/")[2].rpartition(":")[2])
    for name in os.listdir("/proc/self/fd"):
        with (
            contextlib.suppress(OSError),
            socket.fromfd(int(name), socket.AF_INET, socket.SOCK_STREAM) as connection,
        ):
            if connection.getpeername() == ("127.0.0.1", port):
                # Connecting to AF_UNSPEC dissolves the connection, with a reset.
                assert (
                    ctypes.CDLL(None).connect(connection.fileno(), bytes(16), 16) == 0
                )
                return
    pytest.fail("there is no such connection")


def test_a_reconnection_counts_for_its_peer_alone() -> None:
    with (
        weft.Endpoint("weft_tcp") as near,
        weft.Endpoint("weft_tcp") as far,
        weft.Endpoint("weft_tcp") as other,
    ):
        for side in (far, other):
            near.send(side.address, b"before")
            assert side.recv_bytes() == b"before"
        reset_connection_to(far.address)
        near.send(far.address, b"after")
        assert far.recv_bytes() == b"after"
        # Both sides may call, and then the link moves twice.
        eventually(lambda: near.counters()["reconnections"] > 0)
        peers = near.peer_counters()
        assert peers[far.address]["tcp_reconnections"] > 0
        assert peers[other.address]["reconnections"] == near.counters()["errors"] == 0
