"""The asyncio twins."""

import asyncio
import gc
import os
import time

import pytest
from support import LONG, MOMENT, TIMEOUT, Pair, pattern

import weft


def test_many_tasks_each_get_their_own_message(pair: Pair) -> None:
    near, far = pair

    async def main() -> None:
        tasks = [asyncio.create_task(far.recv_bytes_async(tag)) for tag in range(100)]
        await asyncio.sleep(MOMENT)
        for tag in reversed(range(100)):
            await near.send_async(far.address, pattern(tag * 1000), tag)
        assert await asyncio.gather(*tasks) == [pattern(t * 1000) for t in range(100)]

    asyncio.run(main())


def test_a_client_connects_and_moves_blocks(pair: Pair) -> None:
    server, client = pair

    async def main() -> None:
        with server.listen("localhost") as listener:
            with pytest.raises(weft.TimeoutError):
                await listener.accept_async(timeout=MOMENT)
            connecting = client.connect_async("localhost", listener.port)
            met = await asyncio.gather(listener.accept_async(), connecting)
        assert list(met) == [client.address, server.address]
        region = await server.register_async(memory := bytearray(4))
        remote, swap = region.remote, weft.Blocks([0, 1], [1, 0], 1)
        await client.write_async(remote, b"cd", 2)
        await client.write_blocks_async(remote, b"ba", swap, notify=9)
        assert (await server.recv_async(bytearray(), 9)).source == client.address
        await client.read_async(remote, room := bytearray(4))
        await client.read_blocks_async(remote, room, swap, 2)
        assert memory == b"abcd" and room == b"dccd"

    asyncio.run(main())


def test_cancelling_a_task_cancels_its_operation(pair: Pair) -> None:
    near, far = pair

    async def main() -> None:
        room = bytearray(4)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(far.recv_async(room), MOMENT)
        with pytest.raises(weft.TimeoutError):
            await far.recv_async(room, timeout=MOMENT)
        with pytest.raises(weft.TimeoutError):
            await near.send_async(far.address, pattern(LONG), timeout=MOMENT)
        await near.send_async(far.address, b"next")
        assert await far.recv_bytes_async() == b"next" and room == bytes(4)

    asyncio.run(main())


def test_a_request_outlives_its_tasks_and_their_loop(pair: Pair) -> None:
    near, far = pair
    request = far.irecv(bytearray(4))

    async def give_up() -> None:
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(request, MOMENT)

    async def share() -> list[int]:
        asyncio.get_running_loop().call_later(MOMENT, near.send, far.address, b"four")
        both = await asyncio.gather(request.wait_async(), request.wait_async())
        return [message.size for message in both]

    asyncio.run(give_up())
    assert asyncio.run(share()) == [4, 4]


def test_a_loop_that_has_closed_leaves_no_descriptor(pair: Pair) -> None:
    def count_after_a_loop() -> int:
        with pytest.raises(weft.TimeoutError):
            asyncio.run(pair[0].probe_async(timeout=0.001))
        gc.collect()
        links = [f"/proc/self/fd/{fd}" for fd in os.listdir("/proc/self/fd")]
        return sum("pipe:" in os.path.realpath(link) for link in links)

    assert count_after_a_loop() >= [count_after_a_loop() for _ in range(5)][-1]


def test_waiting_uses_no_processor(pair: Pair) -> None:
    start = time.process_time()
    with pytest.raises(weft.TimeoutError):
        asyncio.run(pair[0].recv_async(bytearray(1), timeout=0.25))
    with pytest.raises(weft.TimeoutError):
        pair[0].recv(bytearray(1), timeout=0.25)
    assert time.process_time() - start < 0.1


def test_errors_are_those_of_the_blocking_calls(pair: Pair) -> None:
    near, far = pair

    async def main() -> None:
        room = bytearray(1)
        near.send(far.address, b"long")
        try:
            await far.recv_async(room)
        except weft.TruncatedError as error:
            room += bytes(error.size)
        assert (await far.recv_async(room)).size == 4

        receiving = asyncio.create_task(far.recv_async(room, source=near.address))
        await asyncio.sleep(0)
        far.remove_peer(near.address)
        with pytest.raises(weft.CancelledError):
            await receiving

    asyncio.run(main())


def test_a_client_that_gave_up_is_not_accepted(pair: Pair) -> None:
    server, client = pair

    async def main() -> None:
        with server.listen("127.0.0.1") as listener:
            with pytest.raises(weft.TimeoutError):
                await client.connect_async("127.0.0.1", listener.port, timeout=0.3)
            met = await asyncio.gather(
                listener.accept_async(timeout=TIMEOUT),
                client.connect_async("127.0.0.1", listener.port, timeout=TIMEOUT),
            )
            assert list(met) == [client.address, server.address]

            accepting = asyncio.create_task(listener.accept_async(timeout=TIMEOUT))
            await asyncio.sleep(0)
            server.close()
            with pytest.raises(weft.ClosedError):
                await accepting

    asyncio.run(main())
