"""Awaiting requests. A loop is woken through one descriptor, and otherwise sleeps."""

from __future__ import annotations

import asyncio
import builtins
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

from weft._errors import TimeoutError
from weft._native import Doorbell, Loan, Request

T = TypeVar("T")

_STREAM_POLL_SECONDS = 0.001


class _Waiters:
    """The futures of one loop that wait for news of requests, by each request's id."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.doorbell = Doorbell()
        self.futures: dict[int, set[asyncio.Future[None]]] = {}
        loop.add_reader(self.doorbell.fileno(), self.wake)

    def wake(self) -> None:
        for token in self.doorbell.take():
            for future in self.futures.get(token, ()):
                if not future.done():
                    future.set_result(None)

    async def news_of(self, token: int) -> None:
        future: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        futures = self.futures.setdefault(token, set())
        futures.add(future)
        try:
            await future
        finally:
            futures.remove(future)
            if not futures:
                del self.futures[token]


# A loop keeps its waiters alive, through its reader, until it closes.
_BY_LOOP: weakref.WeakKeyDictionary[object, weakref.ref[_Waiters]]
_BY_LOOP = weakref.WeakKeyDictionary()


def _waiters() -> _Waiters:
    loop = asyncio.get_running_loop()
    known = _BY_LOOP.get(loop)
    waiters = known() if known else None
    if waiters is None:
        waiters = _Waiters(loop)
        _BY_LOOP[loop] = weakref.ref(waiters)
    return waiters


async def _until_done(request: Request[Any], timeout: float | None) -> bool:
    if request.done():
        return True
    waiters = _waiters()
    try:
        async with asyncio.timeout(timeout):
            while not request._poll(waiters.doorbell, id(request)):
                await waiters.news_of(id(request))
    except builtins.TimeoutError:
        return False
    return True


def _check(timeout: float | None) -> None:
    if timeout is not None and not timeout >= 0:
        raise ValueError("a timeout must be None, or at least 0")


async def wait(request: Request[T], timeout: float | None) -> T:
    """`Request.wait`."""
    _check(timeout)
    await _until_done(request, timeout)
    return request.wait(0)


async def finish(request: Request[T], timeout: float | None) -> T:
    """`Request._finish`."""
    try:
        if await _until_done(request, timeout):
            return request.wait(0)
        await _until_done(request, request._time_out())
    except asyncio.CancelledError:
        request.cancel()
        raise
    return request._give_up()


async def until_ready(loan: Loan, timeout: float | None) -> float | None:
    """Waits for the GPU work on a buffer, and returns what is left of `timeout`."""
    _check(timeout)
    if loan.is_ready():
        return timeout
    clock = asyncio.get_running_loop().time
    start = clock()
    while not loan.is_ready():
        if timeout is not None and clock() - start >= timeout:
            raise TimeoutError("the buffer's stream did not finish in time")
        await asyncio.sleep(_STREAM_POLL_SECONDS)
    return timeout and max(0, timeout - (clock() - start))


async def run(
    loan: Loan, start: Callable[[Loan], Request[T]], timeout: float | None
) -> T:
    """Starts an operation once its buffer is ready, and finishes it."""
    left = await until_ready(loan, timeout)
    request = start(loan)
    # An exception keeps this frame, and the loan would keep the buffer exported.
    del loan
    return await finish(request, left)
