"""What a peer needs to reach a region."""

import struct
from dataclasses import dataclass, field
from typing import Self

from weft._native import Address

_NUMBERS = struct.Struct("<QQ")


@dataclass(frozen=True, slots=True)
class RemoteRegion:
    """The name of a region, for its owner's peers. Whoever has it has access.

    It pickles, and `RemoteRegion.from_bytes(bytes(r))` equals `r`. For the region of a
    Rust or libfabric program, make one from its address, key and size.
    """

    address: Address
    key: int = field(repr=False)
    size: int

    def __bytes__(self) -> bytes:
        return _NUMBERS.pack(self.key, self.size) + bytes(self.address)

    @classmethod
    def from_bytes(cls, data: bytes | bytearray) -> Self:
        """Reads what `bytes(remote)` gave. Unlike unpickling, this runs no code."""
        address = Address(data[_NUMBERS.size :])
        return cls(address, *_NUMBERS.unpack_from(data))
