"""GPU arrays over ctypes, for the stand-in for CUDA, whose copies happen as late as they can."""

import ctypes
from ctypes import byref, c_int32, c_int64, c_size_t, c_uint8, c_uint16, c_void_p
from typing import Any

library = ctypes.CDLL("libcuda.so.1")


def call(name: str, *arguments: Any) -> None:
    status = getattr(library, name)(*arguments)
    assert status == 0, f"{name} returned {status}"


def made_by(name: str, *arguments: Any) -> c_void_p:
    result = c_void_p()
    call(name, byref(result), *arguments)
    return result


call("cuInit", 0)
call("cuCtxSetCurrent", made_by("cuDevicePrimaryCtxRetain", 0))


class Memory:
    """An allocation with a stream of its own."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.address = made_by("cuMemAlloc_v2", c_size_t(size))
        self.stream = made_by("cuStreamCreate", 1)

    def queue_upload(self, data: bytes) -> None:
        self.uploading = data
        call("cuMemcpyAsync", self.address, data, c_size_t(self.size), self.stream)

    def download(self) -> bytes:
        room = ctypes.create_string_buffer(self.size)
        call("cuMemcpyAsync", room, self.address, c_size_t(self.size), self.stream)
        call("cuStreamSynchronize", self.stream)
        return room.raw


class CudaArray(Memory):
    overrides: Any = ()

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        return {
            "version": 3,
            "shape": (2, self.size // 8),
            "typestr": "<f4",
            "data": (self.address.value, False),
            "stream": self.stream.value,
        } | dict(self.overrides)


class _ManagedTensor(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        ("device", c_int32 * 2),
        ("ndim", c_int32),
        ("code", c_uint8),
        ("bits", c_uint8),
        ("lanes", c_uint16),
        ("shape", c_void_p),
        ("strides", c_void_p),
        ("byte_offset", c_int64),
        ("manager_and_deleter", c_void_p * 2),
    )


class Tensor(Memory):
    """A producer of DLPack 0.8, which knows no max_version."""

    name = b"dltensor"

    def __dlpack_device__(self) -> tuple[int, int]:
        return 2, 0

    def __dlpack__(self, *, stream: int) -> object:
        # The stand-in cannot make one stream wait for another, so the work moves over.
        if data := vars(self).pop("deferred", None):
            self.uploading = data
            size = c_size_t(self.size)
            call("cuMemcpyAsync", self.address, data, size, c_void_p(stream))
        self.shape = c_int64(self.size)
        self.tensor = _ManagedTensor(
            (self.address.value or 0) - 16, (2, 0), 1, 1, 8, 1, byte_offset=16
        )
        self.tensor.shape = ctypes.addressof(self.shape)
        new_capsule = ctypes.pythonapi.PyCapsule_New
        new_capsule.restype = ctypes.py_object
        return new_capsule(byref(self.tensor), self.name, None)

    def queue_upload(self, data: bytes) -> None:
        self.deferred = data
