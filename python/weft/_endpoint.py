"""The endpoint's calls, each in its blocking, immediate and asyncio form."""

from __future__ import annotations

import asyncio
import operator
import socket
import time
from collections.abc import Sequence
from typing import Any, Literal, Self

from weft import _asyncio, _native
from weft._buffer import Buffer
from weft._errors import TruncatedError
from weft._native import Address, Blocks, Message, Region, Request
from weft._remote import RemoteRegion

Access = Literal["r", "w", "rw"]


def _first_socket(found: Sequence[tuple[Any, ...]]) -> str:
    """One of getaddrinfo's answers. IPv4 goes first, so that both sides choose alike."""
    family, *_, place = min(found, key=lambda answer: answer[0] != socket.AF_INET)
    if family == socket.AF_INET:
        return f"{place[0]}:{place[1]}"
    return f"[{place[0].partition('%')[0]}%{place[3]}]:{place[1]}"


def _resolve(host: str, port: int) -> str:
    if not isinstance(host, str) or isinstance(port, str):
        raise TypeError(f"give a host and a port number, not {host!r} and {port!r}")
    port = operator.index(port)
    if not 0 <= port < 1 << 16:
        raise ValueError(f"{port} is not a port")
    found = socket.getaddrinfo(host or "0.0.0.0", port, type=socket.SOCK_STREAM)
    return _first_socket(found)


def _place(remote: RemoteRegion, offset: int) -> tuple[Address, int, int]:
    if not isinstance(remote, RemoteRegion):
        name = type(remote).__name__
        raise TypeError(f"the target must be a region's `remote`, not a {name}")
    return remote.address, remote.key, offset


def _left(timeout: float | None, start: float) -> float | None:
    return timeout and max(0, timeout - (time.monotonic() - start))


class Endpoint:
    """One end of any number of conversations. Any thread or task may use it at any time.

    Each operation has three forms. `send` blocks, `send_async` is its asyncio twin, and
    `isend` returns a `Request` at once. All three first wait for the GPU work that is
    queued on the buffer. Once an operation has ended, any stream may use its bytes.

    Blocking calls release the GIL and answer Ctrl-C. A `timeout` is in seconds. When it
    runs out, the operation is cancelled and TimeoutError is raised; if it is too late to
    cancel, the operation goes on as that error's `request`. A message that has begun to
    arrive is first given five more seconds.
    """

    __slots__ = ("__weakref__", "_native")

    def __init__(
        self, provider: str | None = None, *, background_progress: bool = True
    ) -> None:
        """Opens an endpoint on `provider`, or on the one that FI_PROVIDER names.

        The default, "weft", uses shared memory within a host and the network beyond it.
        Without `background_progress`, transfers advance and regions are served only
        during the endpoint's calls.
        """
        self._native = _native.Endpoint(provider, background_progress)

    @property
    def address(self) -> Address:
        """The name by which peers reach it."""
        return self._native.address

    @property
    def provider(self) -> str:
        """The name of the provider that it runs on."""
        return self._native.provider

    def close(self) -> None:
        """Ends what is under way with ClosedError. Completed sends still arrive."""
        self._native.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_details: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<weft.Endpoint on {self.provider}: {self.address!r}>"

    def __reduce__(self) -> str:
        raise TypeError("an endpoint cannot be pickled; pass its address instead")

    def progress(self) -> None:
        """Advances every transfer and serves peers' accesses, without waiting."""
        self._native.progress()

    def counters(self) -> dict[str, int]:
        """What it has done so far and how deep its queues are, in all and by transport.

        The names, such as "shm_bytes_sent", "errors" and "tx_pending", are listed in
        docs/settings.md.
        """
        return dict(self._native.counters())

    def peer_counters(self) -> dict[Address, dict[str, int]]:
        """The share of `counters` of each peer that it has dealt with."""
        return {peer: dict(values) for peer, values in self._native.peer_counters()}

    # Peers

    def add_peer(self, address: Address) -> None:
        """Makes `address` known as a message's `source`. Using it does that too."""
        self._native.add_peer(address)

    def remove_peer(self, address: Address) -> None:
        """Forgets a peer, and cancels the receives that wait for it alone."""
        self._native.remove_peer(address)

    def listen(self, host: str, port: int = 0) -> Listener:
        """Lets clients `connect`. Host "" is every interface, and port 0 any free port.

        Whoever reaches the port, and has the same FI_WEFT_AUTH_KEY if there is one, is
        given the endpoint's address.
        """
        return Listener(self._native.listen(_resolve(host, port)))

    def connect(self, host: str, port: int, *, timeout: float | None = None) -> Address:
        """Returns the address of the endpoint that listens there, once it accepts."""
        return self._native.connect(_resolve(host, port), timeout)._finish()

    async def connect_async(
        self, host: str, port: int, *, timeout: float | None = None
    ) -> Address:
        """`connect` for asyncio."""
        server = await asyncio.to_thread(_resolve, host, port)
        return await _asyncio.finish(self._native.connect(server, timeout), timeout)

    # Messages

    def send(
        self,
        to: Address,
        buffer: Buffer,
        tag: int = 0,
        *,
        data: int | None = None,
        timeout: float | None = None,
    ) -> None:
        """Sends all of `buffer`, and returns once that may be changed.

        For a message above 64 KiB, that can be as late as its receive. Messages to one
        peer are matched in the order of sending. `tag` and `data` have 64 bits.
        """
        self._native.send(to, buffer, tag, data, timeout)._finish()

    def isend(
        self, to: Address, buffer: Buffer, tag: int = 0, *, data: int | None = None
    ) -> Request[None]:
        """Starts a `send`."""
        return self._native.send(to, buffer, tag, data, None)

    async def send_async(
        self,
        to: Address,
        buffer: Buffer,
        tag: int = 0,
        *,
        data: int | None = None,
        timeout: float | None = None,
    ) -> None:
        """`send` for asyncio."""
        await _asyncio.run(
            self._native.borrow(buffer),
            lambda loan: self._native.send(to, loan, tag, data, None),
            timeout,
        )

    def recv(
        self,
        buffer: Buffer,
        tag: int | None = 0,
        *,
        source: Address | None = None,
        ignore: int = 0,
        timeout: float | None = None,
    ) -> Message:
        """Receives the oldest message with `tag` into the start of `buffer`.

        Tag None is any tag, and the bits in `ignore` do not matter. A receive with a
        `source` takes only that peer's messages, and fails if the peer dies. A message
        that does not fit raises TruncatedError, and waits for the next receive.
        """
        return self._native.recv(buffer, tag, ignore, source, timeout)._finish()

    def irecv(
        self,
        buffer: Buffer,
        tag: int | None = 0,
        *,
        source: Address | None = None,
        ignore: int = 0,
    ) -> Request[Message]:
        """Starts a `recv`."""
        return self._native.recv(buffer, tag, ignore, source, None)

    async def recv_async(
        self,
        buffer: Buffer,
        tag: int | None = 0,
        *,
        source: Address | None = None,
        ignore: int = 0,
        timeout: float | None = None,
    ) -> Message:
        """`recv` for asyncio.

        If its task is cancelled after it has been matched, the message is consumed.
        Where that matters, use `timeout` or await an `irecv`.
        """
        return await _asyncio.run(
            self._native.borrow(buffer),
            lambda loan: self._native.recv(loan, tag, ignore, source, None),
            timeout,
        )

    def probe(
        self,
        tag: int | None = 0,
        *,
        source: Address | None = None,
        ignore: int = 0,
        timeout: float | None = None,
    ) -> Message:
        """Waits for the message that `recv` would take, and describes it. It stays."""
        return self._native.probe(tag, ignore, source, timeout)._finish()

    def iprobe(
        self, tag: int | None = 0, *, source: Address | None = None, ignore: int = 0
    ) -> Message | None:
        """`probe`, or None if no such message has arrived."""
        request = self._native.probe(tag, ignore, source, None)
        return request.wait() if request.done() else None

    async def probe_async(
        self,
        tag: int | None = 0,
        *,
        source: Address | None = None,
        ignore: int = 0,
        timeout: float | None = None,
    ) -> Message:
        """`probe` for asyncio."""
        request = self._native.probe(tag, ignore, source, timeout)
        return await _asyncio.finish(request, timeout)

    def recv_bytes(
        self,
        tag: int | None = 0,
        *,
        source: Address | None = None,
        ignore: int = 0,
        timeout: float | None = None,
    ) -> bytes:
        """`recv` for a message of any length. `timeout` is for the message to begin."""
        start, left = time.monotonic(), timeout
        while True:
            room = bytearray(
                self.probe(tag, source=source, ignore=ignore, timeout=left).size
            )
            if request := self._take(room, tag, source, ignore):
                return bytes(memoryview(room)[: request.wait().size])
            left = _left(timeout, start)

    async def recv_bytes_async(
        self,
        tag: int | None = 0,
        *,
        source: Address | None = None,
        ignore: int = 0,
        timeout: float | None = None,
    ) -> bytes:
        """`recv_bytes` for asyncio."""
        start, left = time.monotonic(), timeout
        while True:
            found = await self.probe_async(
                tag, source=source, ignore=ignore, timeout=left
            )
            room = bytearray(found.size)
            if request := self._take(room, tag, source, ignore):
                return bytes(memoryview(room)[: (await request).size])
            left = _left(timeout, start)

    def _take(
        self, room: bytearray, tag: int | None, source: Address | None, ignore: int
    ) -> Request[Message] | None:
        """A receive that has its message. None if another has taken the probed one."""
        request = self._native.recv(room, tag, ignore, source, None)
        if request.cancel():
            return None
        try:
            if request.done():
                request.wait()
        except TruncatedError:
            return None
        return request

    # Regions

    def register(
        self, buffer: Buffer, access: Access = "rw", *, timeout: float | None = None
    ) -> Region:
        """Lets the peers that have the result's `remote` read or write `buffer`."""
        return self._native.register(buffer, access, timeout)

    async def register_async(
        self, buffer: Buffer, access: Access = "rw", *, timeout: float | None = None
    ) -> Region:
        """`register` for asyncio."""
        loan = self._native.borrow(buffer)
        await _asyncio.until_ready(loan, timeout)
        return self._native.register(loan, access, None)

    def write(
        self,
        remote: RemoteRegion,
        buffer: Buffer,
        offset: int = 0,
        *,
        timeout: float | None = None,
    ) -> None:
        """Copies `buffer` to `offset` bytes into a region, and returns once it is there."""
        place = _place(remote, offset)
        self._native.write(place, buffer, timeout)._finish()

    def iwrite(
        self, remote: RemoteRegion, buffer: Buffer, offset: int = 0
    ) -> Request[None]:
        """Starts a `write`."""
        return self._native.write(_place(remote, offset), buffer, None)

    async def write_async(
        self,
        remote: RemoteRegion,
        buffer: Buffer,
        offset: int = 0,
        *,
        timeout: float | None = None,
    ) -> None:
        """`write` for asyncio."""
        place = _place(remote, offset)
        await _asyncio.run(
            self._native.borrow(buffer),
            lambda loan: self._native.write(place, loan, None),
            timeout,
        )

    def read(
        self,
        remote: RemoteRegion,
        buffer: Buffer,
        offset: int = 0,
        *,
        timeout: float | None = None,
    ) -> None:
        """Fills all of `buffer` from `offset` bytes into a region."""
        place = _place(remote, offset)
        self._native.read(place, buffer, timeout)._finish()

    def iread(
        self, remote: RemoteRegion, buffer: Buffer, offset: int = 0
    ) -> Request[None]:
        """Starts a `read`."""
        return self._native.read(_place(remote, offset), buffer, None)

    async def read_async(
        self,
        remote: RemoteRegion,
        buffer: Buffer,
        offset: int = 0,
        *,
        timeout: float | None = None,
    ) -> None:
        """`read` for asyncio."""
        place = _place(remote, offset)
        await _asyncio.run(
            self._native.borrow(buffer),
            lambda loan: self._native.read(place, loan, None),
            timeout,
        )

    # Lists of blocks

    def write_blocks(
        self,
        remote: RemoteRegion,
        buffer: Buffer,
        blocks: Blocks,
        offset: int = 0,
        *,
        notify: int | None = None,
        payload: bytes = b"",
        timeout: float | None = None,
    ) -> None:
        """Copies `blocks` of `buffer` into a region, counted from `offset`, as one operation.

        Once all are there, the region's owner gets a message with the tag `notify` and
        up to 4 KiB of `payload`. If a block fails it gets none, and any of the others
        may have been written.
        """
        place = _place(remote, offset)
        start = self._native.write_blocks
        start(place, buffer, blocks, notify, payload, timeout)._finish()

    def iwrite_blocks(
        self,
        remote: RemoteRegion,
        buffer: Buffer,
        blocks: Blocks,
        offset: int = 0,
        *,
        notify: int | None = None,
        payload: bytes = b"",
    ) -> Request[None]:
        """Starts a `write_blocks`."""
        place = _place(remote, offset)
        return self._native.write_blocks(place, buffer, blocks, notify, payload, None)

    async def write_blocks_async(
        self,
        remote: RemoteRegion,
        buffer: Buffer,
        blocks: Blocks,
        offset: int = 0,
        *,
        notify: int | None = None,
        payload: bytes = b"",
        timeout: float | None = None,
    ) -> None:
        """`write_blocks` for asyncio."""
        place, start = _place(remote, offset), self._native.write_blocks
        await _asyncio.run(
            self._native.borrow(buffer),
            lambda loan: start(place, loan, blocks, notify, payload, None),
            timeout,
        )

    def read_blocks(
        self,
        remote: RemoteRegion,
        buffer: Buffer,
        blocks: Blocks,
        offset: int = 0,
        *,
        notify: int | None = None,
        payload: bytes = b"",
        timeout: float | None = None,
    ) -> None:
        """Fills `blocks` of `buffer` from a region, on the terms of `write_blocks`.

        The notification tells the region's owner that it may reuse them.
        """
        place = _place(remote, offset)
        start = self._native.read_blocks
        start(place, buffer, blocks, notify, payload, timeout)._finish()

    def iread_blocks(
        self,
        remote: RemoteRegion,
        buffer: Buffer,
        blocks: Blocks,
        offset: int = 0,
        *,
        notify: int | None = None,
        payload: bytes = b"",
    ) -> Request[None]:
        """Starts a `read_blocks`."""
        place = _place(remote, offset)
        return self._native.read_blocks(place, buffer, blocks, notify, payload, None)

    async def read_blocks_async(
        self,
        remote: RemoteRegion,
        buffer: Buffer,
        blocks: Blocks,
        offset: int = 0,
        *,
        notify: int | None = None,
        payload: bytes = b"",
        timeout: float | None = None,
    ) -> None:
        """`read_blocks` for asyncio."""
        place, start = _place(remote, offset), self._native.read_blocks
        await _asyncio.run(
            self._native.borrow(buffer),
            lambda loan: start(place, loan, blocks, notify, payload, None),
            timeout,
        )


class Listener:
    """A host and port at which clients connect. `Endpoint.listen` makes one."""

    __slots__ = ("_native",)

    def __init__(self, native: _native.Listener) -> None:
        self._native = native

    @property
    def port(self) -> int:
        """The port that it listens on."""
        return self._native.port

    def accept(self, *, timeout: float | None = None) -> Address:
        """Waits for a client, and returns its address."""
        return self._native.accept(timeout)._finish()

    async def accept_async(self, *, timeout: float | None = None) -> Address:
        """`accept` for asyncio."""
        return await _asyncio.finish(self._native.accept(timeout), timeout)

    def close(self) -> None:
        """Frees the port. The clients that were accepted stay peers."""
        self._native.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_details: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<weft.Listener on port {self.port}>"
