"""A network namespace for this process and its children, from which no traffic can leave."""

import ctypes
import fcntl
import os
import socket
import struct
import subprocess
from functools import cache
from pathlib import Path

CLONE_NEWUSER, CLONE_NEWNET = 0x10000000, 0x40000000
SIOCSIFFLAGS, SIOCSIFADDR, SIOCSIFNETMASK = 0x8914, 0x8916, 0x891C
SIOCBRADDBR, TUNSETIFF = 0x89A0, 0x400454CA
IFF_UP = IFF_TUN = 1


def _request(name: str, value: bytes = b"") -> bytes:
    return struct.pack("16s24s", name.encode(), value)


def _configure(request: int, name: str, value: bytes = b"") -> None:
    with socket.socket() as any_socket:
        fcntl.ioctl(any_socket, request, _request(name, value))


@cache
def has_own_network() -> bool:
    """Moves this process to a namespace that has only loopback, if it may."""
    unshare, user, group = ctypes.CDLL(None).unshare, os.geteuid(), os.getegid()
    if unshare(CLONE_NEWNET) != 0:
        # Some systems grant a user namespace, and then no rights in it.
        trial = "unshare --map-root-user --net true"
        status, _ = subprocess.getstatusoutput(trial)
        if status != 0 or unshare(CLONE_NEWUSER | CLONE_NEWNET) != 0:
            return False
        Path("/proc/self/setgroups").write_text("deny")
        Path("/proc/self/uid_map").write_text(f"{user} {user} 1")
        Path("/proc/self/gid_map").write_text(f"{group} {group} 1")
    _configure(SIOCSIFFLAGS, "lo", struct.pack("H", IFF_UP))
    return True


def add_unconnected_interface(name: str) -> None:
    """Gives that namespace an interface that has an address and leads nowhere."""
    assert has_own_network()
    try:
        # The tunnel lasts as long as this descriptor, which is never closed.
        tunnel = os.open("/dev/net/tun", os.O_RDWR)
        fcntl.ioctl(tunnel, TUNSETIFF, _request(name, struct.pack("H", IFF_TUN)))
    except OSError:
        _configure(SIOCBRADDBR, name)
    for request, address in (
        (SIOCSIFADDR, "192.0.2.1"),
        (SIOCSIFNETMASK, "255.255.255.255"),
    ):
        _configure(
            request,
            name,
            struct.pack("H2x4s", socket.AF_INET, socket.inet_aton(address)),
        )
    _configure(SIOCSIFFLAGS, name, struct.pack("H", IFF_UP))
