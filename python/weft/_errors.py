"""The exceptions. A call that makes no sense raises ValueError or TypeError instead."""

from __future__ import annotations

import builtins
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from weft._native import Request


class Error(Exception):
    """The base of Weft's exceptions."""


class TimeoutError(Error, builtins.TimeoutError):
    """The time ran out."""

    request: Request[Any] | None = None
    """The operation of a blocking call, if it was too late to cancel it."""

    def __reduce__(self) -> tuple[Any, ...]:
        # The request means nothing in another process.
        return type(self), self.args


class CancelledError(Error):
    """The operation was cancelled, or its peer was removed."""


class ClosedError(Error):
    """The endpoint, listener or region has been closed."""


class ForkError(Error):
    """The endpoint belongs to the parent process. A child must open its own."""


class NotContiguousError(Error, BufferError):
    """The buffer's bytes are not one run in C order. Nothing was started."""


class ReadOnlyError(Error, BufferError):
    """The buffer would have been written, but is read-only. Nothing was started."""


class TruncatedError(Error):
    """The message is longer than the buffer. It waits for the next receive."""

    size: int
    """The message's length in bytes."""
    tag: int
    """The message's tag."""


class AccessError(Error):
    """The peer has no region with this key, or refuses this range or kind of access."""


class QueueFullError(Error):
    """Too many operations are waiting for this peer. Nothing was started."""


class PeerError(Error, ConnectionError):
    """The peer cannot be used. Other peers are not affected."""


class DisconnectedError(PeerError):
    """The peer closed its endpoint, or its process ended."""


class UnreachableError(PeerError):
    """Nothing answers at the peer's address, or its host has gone silent."""


class RejectedError(PeerError):
    """The two sides differ in their job key, their user or the address's token."""


class IncompatibleError(PeerError):
    """The peer runs another version of Weft, or broke the protocol."""


class GpuError(Error):
    """A GPU library refused, here or at the peer."""


class ResourceError(Error):
    """Descriptors or memory ran out."""


class SettingError(Error):
    """FI_PROVIDER or an FI_WEFT_* variable has a value that cannot be used."""
