"""Garbage collection, threads, signals and exit, with operations in flight."""

import gc
import signal
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import pytest
from support import LONG, MOMENT, TIMEOUT, Pair, eventually, pattern, start

import weft


def test_a_send_keeps_its_buffer_alive_until_it_ends(pair: Pair) -> None:
    near, far = pair
    buffer = np.frombuffer(pattern(LONG), np.uint8).copy()
    is_alive = weakref.ref(buffer)
    near.isend(far.address, buffer)
    del buffer
    gc.collect()
    assert is_alive() is not None
    assert far.recv_bytes() == pattern(LONG)
    eventually(lambda: near.address and is_alive() is None)


def test_a_collected_receive_or_region_lets_go_at_once(pair: Pair) -> None:
    near, far = pair
    room = bytearray(4)
    for hold in (far.irecv, far.register):
        holder = hold(room)
        with pytest.raises(BufferError):
            room.append(0)
        del holder
        room.append(0)
    remote = far.register(room).remote
    with pytest.raises(weft.AccessError):
        near.write(remote, b"x")
    near.send(far.address, b"next")
    assert far.recv_bytes() == b"next"


def test_a_finaliser_may_use_the_endpoint(pair: Pair) -> None:
    near, far = pair

    class Loud(bytearray):
        def __del__(self) -> None:
            near.send(far.address, b"freed", 1)

    near.irecv(Loud(1))
    near.send(far.address, Loud(1))
    assert [far.recv_bytes(1), far.recv_bytes(1)] == [b"freed"] * 2


def test_a_request_keeps_its_endpoint_open(pair: Pair) -> None:
    near, _ = pair
    other = weft.Endpoint(near.provider)
    address, receiving = other.address, other.irecv(bytearray(4))
    del other
    near.send(address, b"four")
    assert receiving.wait().size == 4


def test_threads_share_an_endpoint(pair: Pair) -> None:
    near, far = pair

    def ask(tag: int) -> None:
        for size in range(0, 100_000, 5000):
            near.send(far.address, pattern(size), tag)
            assert near.recv_bytes(tag) == pattern(size)

    def echo() -> None:
        for _ in range(20):
            message = far.recv(room := bytearray(100_000), None)
            far.send(near.address, room[: message.size], message.tag)

    with ThreadPoolExecutor(8) as pool:
        jobs = [pool.submit(ask, tag) for tag in range(4)]
        for job in jobs + [pool.submit(echo) for _ in range(4)]:
            job.result()


def test_another_thread_can_cancel_or_close(pair: Pair) -> None:
    near, _ = pair
    request = near.irecv(bytearray(1))
    with near.listen("127.0.0.1") as listener:
        cases: list[tuple[Any, Any, type[weft.Error]]] = [
            (request.cancel, request.wait, weft.CancelledError),
            (listener.close, listener.accept, weft.ClosedError),
            (near.close, near.recv_bytes, weft.ClosedError),
        ]
        for stop, wait, error in cases:
            timer = threading.Timer(MOMENT, stop)
            timer.start()
            with pytest.raises(error):
                wait()
            timer.join()
    with pytest.raises(weft.ClosedError):
        near.send(near.address, b"")


def test_ctrl_c_ends_a_wait_and_cancels_it(pair: Pair) -> None:
    near, far = pair
    room = bytearray(4)
    timer = threading.Timer(10 * MOMENT, signal.raise_signal, [signal.SIGINT])
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        timer.start()
        far.recv(room)
    signal.signal(signal.SIGINT, previous)
    near.send(far.address, b"next")
    assert far.recv_bytes() == b"next" and room == bytes(4)


def test_a_receive_whose_sender_stalls_can_be_finished() -> None:
    with weft.Endpoint("weft_tcp") as near:
        program = """
            import os, signal
            far = weft.Endpoint("weft_tcp")
            near = weft.Address(sys.argv[1])
            sending = far.isend(near, bytes(32 << 20))
            sys.stdin.readline()
            os.kill(os.getpid(), signal.SIGSTOP)
            sending.wait()
        """
        with start(program, near.address) as child:
            assert child.stdin
            near.probe()
            print(file=child.stdin, flush=True)
            with open(f"/proc/{child.pid}/stat", "rb", 0) as stat:
                eventually(lambda: stat.seek(0) or b") T " in stat.read())
            try:
                with pytest.raises(weft.TimeoutError, match="too late") as caught:
                    near.recv(bytearray(32 << 20), timeout=MOMENT)
            finally:
                child.send_signal(signal.SIGCONT)
            assert caught.value.request and caught.value.request.wait().size == 32 << 20


def test_the_interpreter_exits_cleanly_with_work_in_flight(pair: Pair) -> None:
    near, _ = pair
    program = """
        import asyncio, threading
        far, near = weft.Endpoint(sys.argv[1]), weft.Address(sys.argv[2])
        region = far.register(bytearray(1 << 20))
        far.send(near, bytes(region.remote))
        requests = [far.irecv(bytearray(9), 5), far.isend(near, bytes(1 << 24), 5)]
        for wait in (far.probe, lambda tag: asyncio.run(far.probe_async(tag))):
            threading.Thread(target=wait, args=[6], daemon=True).start()
        far.recv_bytes()
        far.send(near, b"last words")
    """
    with start(program, near.provider, near.address) as child:
        remote = weft.RemoteRegion.from_bytes(near.recv_bytes())
        near.send(remote.address, b"")
        with pytest.raises(weft.Error):
            while True:
                near.write(remote, bytes(1 << 20))
        assert (child.communicate(timeout=TIMEOUT)[1], child.returncode) == ("", 0)
    assert near.recv_bytes() == b"last words"
