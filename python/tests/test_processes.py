"""Other processes: Python's by fork and spawn, Rust's and libfabric's, and their deaths."""

import errno
import multiprocessing
import os
import subprocess
import sys
from typing import Any

import pytest
from support import LONG, TIMEOUT, Pair, pattern, start

import weft


def fill(provider: str, remote: weft.RemoteRegion, inherited: Any) -> None:
    if inherited:
        endpoint, request, region = inherited
        for call in (endpoint.recv_bytes, request.wait, request.cancel):
            with pytest.raises(weft.ForkError):
                call()
        region.close()
        endpoint.close()
    with weft.Endpoint(provider) as own:
        own.write(remote, pattern(LONG))
        own.send(remote.address, b"done")


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_child_opens_its_own_endpoint(pair: Pair, method: str) -> None:
    near, _ = pair
    region = near.register(memory := bytearray(LONG))
    request = near.irecv(bytearray(4))
    inherited = (near, request, region) if method == "fork" else None
    context: Any = multiprocessing.get_context(method)
    child = context.Process(target=fill, args=(near.provider, region.remote, inherited))
    child.start()
    child.join(TIMEOUT)
    assert child.exitcode == 0
    assert request.wait().size == 4 and memory == pattern(LONG)


def test_a_dead_peer_is_named_and_what_it_sent_is_kept(pair: Pair) -> None:
    near, far = pair
    program = """
        endpoint = weft.Endpoint(sys.argv[1])
        server = endpoint.connect("127.0.0.1", int(sys.argv[2]))
        endpoint.send(server, b"kept", 1)
        endpoint.recv_bytes()
    """
    with (
        near.listen("127.0.0.1") as listener,
        start(program, near.provider, listener.port) as child,
    ):
        client = listener.accept(timeout=TIMEOUT)
        near.probe(1)
        receiving = near.irecv(bytearray(1), source=client)
        child.kill()
    for call in (receiving.wait, lambda: near.send(client, pattern(LONG))):
        with pytest.raises(weft.DisconnectedError, match="weft://127.0.0.1.* died"):
            call()
    assert near.recv_bytes(1, source=client) == b"kept"
    near.send(far.address, b"")


def test_connecting_reports_what_is_wrong(monkeypatch: pytest.MonkeyPatch) -> None:
    with weft.Endpoint() as server, weft.Endpoint() as client:
        with server.listen("127.0.0.1") as listener:
            port = listener.port
            with pytest.raises(OSError) as caught:
                client.listen("127.0.0.1", port)
            assert caught.value.errno == errno.EADDRINUSE
            with monkeypatch.context() as patch, pytest.raises(weft.RejectedError):
                patch.setenv("FI_WEFT_AUTH_KEY", "the key of another job")
                client.connect("127.0.0.1", port, timeout=TIMEOUT)
        with pytest.raises(weft.UnreachableError):
            client.connect("127.0.0.1", port)


@pytest.mark.parametrize("variable", ["WEFT_RUST_CLIENT", "WEFT_LIBFABRIC_CLIENT"])
def test_rust_and_libfabric_programs_are_peers(pair: Pair, variable: str) -> None:
    """The variables name the programs of weft/examples/sleeping_server.rs and client.c."""
    near, _ = pair
    launcher = [sys.executable, "-m", "weft", "run", "-p", near.provider, "--"]
    command = [*launcher, os.environ[variable], "hello", str(near.address)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as client:
        request = near.recv_bytes(1, timeout=TIMEOUT)
        near.send(weft.Address(request[:-5]), request[-5:].upper(), 2)
        assert client.communicate(timeout=TIMEOUT)[0] == f"{near.provider}: HELLO\n"
