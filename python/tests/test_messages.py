"""Sending, receiving and probing, and the buffers that they take."""

import array
import ctypes
import functools
import mmap
import pickle
from typing import Any

import numpy as np
import pytest
from support import LONG, MOMENT, Pair, pattern

import weft


class OnlyDLPack:
    def __init__(self, wrapped: Any) -> None:
        self.__dlpack__ = wrapped.__dlpack__
        self.wrapped = wrapped

    def __dlpack_device__(self) -> Any:
        return self.wrapped.__dlpack_device__()


@pytest.mark.parametrize("size", [0, 8, 5000, LONG])
def test_a_message_arrives_whole_with_its_envelope(pair: Pair, size: int) -> None:
    near, far = pair
    sending = near.isend(far.address, pattern(size), 2**64 - 1, data=5)
    room = bytearray(size + 1)
    message = far.recv(room, None)
    assert (message.tag, message.size, message.data) == (2**64 - 1, size, 5)
    assert message.source == near.address
    assert room == pattern(size) + b"\0"
    sending.wait()


def test_every_kind_of_buffer_is_filled_in_place(pair: Pair) -> None:
    near, far = pair
    tensor = np.zeros((4, 2, 3), np.float32)
    kinds: list[Any] = [
        array.array("d", [0] * 3),
        mmap.mmap(-1, 24),
        (ctypes.c_int * 6)(),
        memoryview(bytearray(30))[6:],
        np.zeros(2, [("Odd", "i4"), ("b", "f8")]),
        tensor[1],
    ]
    for room in kinds:
        near.send(far.address, pattern(24))
        far.recv(room)
        assert bytes(room) == pattern(24)
    near.send(far.address, OnlyDLPack(tensor[1:2]))
    far.recv(OnlyDLPack(tensor[3]))
    assert tensor.tobytes() == (bytes(24) + pattern(24)) * 2


def test_a_refused_buffer_costs_no_message(pair: Pair) -> None:
    near, far = pair
    near.send(far.address, b"kept")
    square, frozen = np.zeros((4, 4)), np.frombuffer(bytes(8))
    refusals: list[tuple[Any, type[Exception], str]] = [
        (square[:, 1], weft.NotContiguousError, "contiguous"),
        (square.T, weft.NotContiguousError, "contiguous"),
        (OnlyDLPack(square[::2]), weft.NotContiguousError, "contiguous"),
        (bytes(8), weft.ReadOnlyError, "read-only"),
        (OnlyDLPack(frozen), weft.ReadOnlyError, "read-only"),
        (np.array([None]), TypeError, "Python objects"),
        ("text", TypeError, "'str' has neither"),
    ]
    for room, error, cause in refusals:
        with pytest.raises(error, match=cause):
            far.recv(room)
    with pytest.raises(weft.NotContiguousError):
        near.send(far.address, square.T)
    assert far.recv_bytes() == b"kept"
    assert far.iprobe() is None


@pytest.mark.parametrize("size", [9, LONG])
def test_a_truncated_message_waits_for_the_next_receive(pair: Pair, size: int) -> None:
    near, far = pair
    room = bytearray(8)
    posted = far.irecv(room, 3)
    sending = near.isend(far.address, pattern(size), 3)
    for receive in (posted.wait, functools.partial(far.recv, room, 3)):
        with pytest.raises(weft.TruncatedError, match=f"{size} bytes") as caught:
            receive()
        assert (caught.value.size, caught.value.tag) == (size, 3) and room == bytes(8)
    assert far.recv_bytes(3) == pattern(size)
    sending.wait()


def test_tags_masks_and_sources_choose_the_message(pair: Pair) -> None:
    near, far = pair
    for tag in (0x10, 0x21, 0x22):
        near.send(far.address, bytes([tag]), tag)
    assert far.probe(0x22).size == 1
    assert far.iprobe(None, source=far.address) is None
    assert far.recv_bytes(0x20, ignore=0xF, source=near.address) == b"\x21"
    assert [far.recv_bytes(None) for _ in range(2)] == [b"\x10", b"\x22"]


def test_a_timeout_cancels_and_loses_nothing(pair: Pair) -> None:
    near, far = pair
    abandoned = bytearray(4)
    for call in (far.probe, far.recv_bytes, lambda **kw: far.recv(abandoned, **kw)):
        for timeout in (0, MOMENT):
            with pytest.raises(TimeoutError) as caught:
                call(timeout=timeout)
            assert isinstance(caught.value, weft.TimeoutError)
            assert caught.value.request is None
    with pytest.raises(weft.TimeoutError):
        near.send(far.address, pattern(LONG), timeout=MOMENT)
    near.send(far.address, b"next")
    assert far.recv_bytes() == b"next" and abandoned == bytes(4)
    with pytest.raises(ValueError, match="timeout"):
        far.probe(timeout=float("nan"))


def test_a_request_can_be_waited_for_again_or_cancelled(pair: Pair) -> None:
    near, far = pair
    kept, cancelled = far.irecv(bytearray(1), 1), far.irecv(bytearray(1), 2)
    with pytest.raises(weft.TimeoutError):
        kept.wait(MOMENT)
    assert cancelled.cancel() and not kept.done()
    with pytest.raises(weft.CancelledError):
        cancelled.wait()
    near.send(far.address, b"x", 1)
    assert kept.wait().size == kept.wait(0).size == 1
    assert not kept.cancel()


def test_a_removed_peer_cancels_its_receives_and_can_come_back(pair: Pair) -> None:
    near, far = pair
    receiving = far.irecv(bytearray(1), source=near.address)
    far.remove_peer(near.address)
    with pytest.raises(weft.CancelledError):
        receiving.wait()
    near.send(far.address, b"x")
    assert far.probe().source is None
    assert far.recv_bytes(source=near.address) == b"x"


def test_an_address_survives_each_of_its_forms(pair: Pair) -> None:
    address = pair[0].address
    forms = [pickle.loads(pickle.dumps(address)), weft.Address(str(address))]
    assert {*forms, weft.Address(bytes(address))} == {address} != {pair[1].address}
    assert bytes(address)[-16:].hex() not in repr(address)
    with pytest.raises(ValueError, match="not a Weft address"):
        weft.Address("localhost")


def test_a_bad_setting_is_named(monkeypatch: pytest.MonkeyPatch) -> None:
    with pytest.raises(ValueError, match="weft_tcp"):
        weft.Endpoint("tcp")
    monkeypatch.setenv("FI_WEFT_TIMEOUT", "soon")
    with pytest.raises(weft.SettingError, match="FI_WEFT_TIMEOUT"):
        weft.Endpoint()


def test_polling_with_a_short_timeout_loses_no_long_message(pair: Pair) -> None:
    near, far = pair
    message, room = pattern(LONG) * 4, bytearray(4 * LONG)
    sending = near.isend(far.address, message)
    far.probe()
    assert far.recv(room, timeout=0).size == len(message) and room == message
    sending.wait()


def test_a_message_never_names_a_later_peer(pair: Pair) -> None:
    near, far = pair
    earlier, later = far.irecv(bytearray(1)), far.irecv(bytearray(1))
    near.send(far.address, b"1")
    near.send(far.address, b"2")
    assert later.wait().source == near.address
    far.remove_peer(near.address)
    far.add_peer(far.address)
    assert earlier.wait().source is None


def test_a_cancelled_receive_lets_go_of_its_buffer(pair: Pair) -> None:
    room = bytearray(1)
    receiving = pair[0].irecv(room)
    assert receiving.cancel()
    room += b"resized"


def test_mistyped_arguments_are_named(pair: Pair) -> None:
    near, far = pair
    with pytest.raises(ValueError, match="not -1"):
        near.send(far.address, b"", -1)
    with pytest.raises(TypeError, match="bool"):
        weft.Blocks([True, False], [0, 1], 8)
    with far.register(bytearray(8)) as region:
        with pytest.raises(TypeError, match="`remote`"):
            near.write(region, b"x")  # type: ignore[arg-type]
        with pytest.raises(TypeError, match="bool"):
            near.write_blocks(
                region.remote, b"x", weft.Blocks([0], [0], 1), notify=False
            )
    with pytest.raises(TypeError, match="host and a port"):
        near.listen(0)  # type: ignore[arg-type]
    near.send(far.address, b"masked", 0x1234)
    assert far.recv_bytes(0x34, ignore=~0xFF) == b"masked"
