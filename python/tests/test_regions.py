"""Reads, writes and lists of blocks."""

import dataclasses
import pickle
from typing import Any

import numpy as np
import pytest
from support import LONG, Pair, pattern

import weft


def test_a_region_is_served_while_its_owner_makes_no_call(pair: Pair) -> None:
    near, far = pair
    memory, room = bytearray(LONG + 3), bytearray(LONG)
    with far.register(memory) as region:
        remote = pickle.loads(pickle.dumps(region.remote))
        assert remote == weft.RemoteRegion.from_bytes(bytes(remote)) == region.remote
        assert str(remote.key) not in repr(remote)
        near.write(remote, pattern(LONG), 3)
        assert memory == bytes(3) + pattern(LONG)
        with near.register(room) as local:
            near.iread(remote, local, 3).wait()
        assert room == pattern(LONG)
    with pytest.raises(weft.ClosedError):
        near.write(remote, local)
    with pytest.raises(weft.AccessError):
        near.read(remote, room)


def test_a_refused_access_changes_nothing(pair: Pair) -> None:
    near, far = pair
    memory = bytearray(8)
    writable, readable = far.register(memory, "w"), far.register(b"constant", "r")
    wrong_key = dataclasses.replace(writable.remote, key=writable.remote.key ^ 1)
    for remote, offset in [(wrong_key, 0), (writable.remote, 7), (readable.remote, 0)]:
        with pytest.raises(weft.AccessError, match="key"):
            near.write(remote, b"xx", offset)
    with pytest.raises(weft.ReadOnlyError):
        far.register(b"constant")
    with pytest.raises(weft.ReadOnlyError):
        far.recv(readable)
    room = bytearray(8)
    near.read(readable.remote, room)
    assert memory == bytes(8) and room == b"constant"


def test_blocks_are_all_there_when_the_notification_is(pair: Pair) -> None:
    near, far = pair
    generator = np.random.default_rng(1)
    source = generator.integers(0, 255, (600, 1000), np.uint8)
    target, back = np.zeros_like(source), np.zeros_like(source)
    local, remote = (generator.permutation(600)[:300] for _ in range(2))
    blocks = weft.Blocks(local, remote, 1000)
    assert (len(blocks), blocks.nbytes) == (300, 300_000)
    region = far.register(target)

    writing = near.iwrite_blocks(region.remote, source, blocks, notify=7, payload=b"kv")
    assert far.recv_bytes(7) == b"kv"
    expected = np.zeros_like(source)
    expected[remote] = source[local]
    assert (target == expected).all()
    writing.wait()
    near.read_blocks(region.remote, back, blocks)
    assert (back[local] == source[local]).all()


@pytest.mark.parametrize("kind", [list, tuple, "i1", "u2", "i4", "u8", "strided"])
def test_offsets_come_in_any_array_of_integers(pair: Pair, kind: Any) -> None:
    def make(*values: int) -> Any:
        if kind == "strided":
            return np.repeat(values, 2)[::2]
        return np.array(values, kind) if isinstance(kind, str) else kind(values)

    near, far = pair
    region = far.register(memory := bytearray(b"........"))
    blocks = weft.Blocks.at_offsets(make(0, 4), make(5, 0), make(2, 3))
    near.write_blocks(region.remote, b"abcdefg", blocks, 1)
    assert memory == b".efg..ab"


def test_a_bad_list_is_refused_and_notifies_nobody(pair: Pair) -> None:
    near, far = pair
    bad: list[Any] = [[-1], [1, 2], np.zeros((1, 1), int), np.array([2**63], "u8")]
    for local in bad:
        with pytest.raises(ValueError):
            weft.Blocks(local, [0], 8)
    with pytest.raises(TypeError, match="integers"):
        weft.Blocks(np.zeros(1), [0], 8)
    region = far.register(bytearray(16))
    with pytest.raises(ValueError, match="not within the buffer"):
        near.write_blocks(region.remote, bytes(16), weft.Blocks([2**61], [0], 8))
    with pytest.raises(weft.AccessError):
        blocks = weft.Blocks([0, 1], [0, 2**61], 8)
        near.write_blocks(region.remote, bytes(16), blocks, notify=1)
    near.send(far.address, b"", 2)
    assert far.probe(None).tag == 2
