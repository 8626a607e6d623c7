"""Messages and one-sided transfers between processes, from host or GPU memory.

Open an `Endpoint`, and learn a peer's `Address` by `listen` and `connect`, or by any
other means. Anything with the buffer protocol, DLPack or `__cuda_array_interface__` is
a buffer, and is moved without a copy.
"""

from weft._endpoint import Endpoint, Listener
from weft._errors import (
    AccessError,
    CancelledError,
    ClosedError,
    DisconnectedError,
    Error,
    ForkError,
    GpuError,
    IncompatibleError,
    NotContiguousError,
    PeerError,
    QueueFullError,
    ReadOnlyError,
    RejectedError,
    ResourceError,
    SettingError,
    TimeoutError,
    TruncatedError,
    UnreachableError,
)
from weft._native import Address, Blocks, Message, Region, Request, __version__
from weft._remote import RemoteRegion

__all__ = [
    "AccessError",
    "Address",
    "Blocks",
    "CancelledError",
    "ClosedError",
    "DisconnectedError",
    "Endpoint",
    "Error",
    "ForkError",
    "GpuError",
    "IncompatibleError",
    "Listener",
    "Message",
    "NotContiguousError",
    "PeerError",
    "QueueFullError",
    "ReadOnlyError",
    "Region",
    "RejectedError",
    "RemoteRegion",
    "Request",
    "ResourceError",
    "SettingError",
    "TimeoutError",
    "TruncatedError",
    "UnreachableError",
    "__version__",
]

# Tracebacks and pickles then name the classes as programs do.
for _value in list(globals().values()):
    if isinstance(_value, type) and _value.__module__.startswith("weft._"):
        _value.__module__ = __name__
