"""What counts as a buffer, for type checkers."""

from typing import TYPE_CHECKING, Any, Protocol, TypeAlias

from weft._native import Region

if TYPE_CHECKING:
    from typing_extensions import Buffer as HasBuffer
else:
    HasBuffer = memoryview


class HasDLPack(Protocol):
    def __dlpack_device__(self) -> Any: ...


class HasCudaArrayInterface(Protocol):
    @property
    def __cuda_array_interface__(self) -> Any: ...


Buffer: TypeAlias = HasBuffer | HasDLPack | HasCudaArrayInterface | Region
