"""GPU arrays over ctypes, for the stand-ins, whose copies happen as late as they can."""

import ctypes
import os
import weakref
from ctypes import byref, c_int32, c_int64, c_size_t, c_uint8, c_uint16, c_void_p
from typing import Any

IS_CUDA = os.environ["WEFT_STAND_IN"] == "cuda"
DLPACK_DEVICE = (2 if IS_CUDA else 10), 0
library = ctypes.CDLL("libcuda.so.1" if IS_CUDA else "libamdhip64.so.7")

CALLS = {
    "allocate": ("cuMemAlloc_v2", "hipMalloc"),
    "create stream": ("cuStreamCreate", "hipStreamCreateWithPriority"),
    "free": ("cuMemFree_v2", "hipFree"),
    "destroy stream": ("cuStreamDestroy_v2", "hipStreamDestroy"),
    "synchronize": ("cuStreamSynchronize", "hipStreamSynchronize"),
    "begin capture": ("cuStreamBeginCapture_v2", "hipStreamBeginCapture"),
    "end capture": ("cuStreamEndCapture", "hipStreamEndCapture"),
}


def call(name: str, *arguments: Any) -> None:
    if name in CALLS:
        name = CALLS[name][0 if IS_CUDA else 1]
    status = getattr(library, name)(*arguments)
    assert status == 0, f"{name} returned {status}"


def queue_copy(target: Any, source: Any, size: int, stream: c_void_p) -> None:
    if IS_CUDA:
        call("cuMemcpyAsync", target, source, c_size_t(size), stream)
    else:
        any_direction = 4
        call("hipMemcpyAsync", target, source, c_size_t(size), any_direction, stream)


def capsule_of(value: ctypes.Structure, name: bytes) -> object:
    """Both arguments must outlive it."""
    new_capsule = ctypes.pythonapi.PyCapsule_New
    new_capsule.restype = ctypes.py_object
    return new_capsule(byref(value), name, None)


def made_by(name: str, *arguments: Any) -> c_void_p:
    result = c_void_p()
    call(name, byref(result), *arguments)
    return result


# The stand-in fails a process that exits with anything left, so what Weft leaks shows.
def allocation_of(owner: object, size: int) -> c_void_p:
    address = made_by("allocate", c_size_t(size))
    weakref.finalize(owner, call, "free", address)
    return address


def stream_of(owner: object) -> c_void_p:
    stream = made_by("create stream", 1, 0)
    weakref.finalize(owner, call, "destroy stream", stream)
    return stream


if IS_CUDA:
    call("cuInit", 0)
    call("cuCtxSetCurrent", made_by("cuDevicePrimaryCtxRetain", 0))
    weakref.finalize(library, call, "cuDevicePrimaryCtxRelease_v2", 0)


class Memory:
    """An allocation with a stream of its own."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.address = allocation_of(self, size)
        self.stream = stream_of(self)

    def queue_upload(self, data: bytes) -> None:
        self.uploading = data
        queue_copy(self.address, data, self.size, self.stream)

    def download(self) -> bytes:
        room = ctypes.create_string_buffer(self.size)
        queue_copy(room, self.address, self.size, self.stream)
        call("synchronize", self.stream)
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
        return DLPACK_DEVICE

    def __dlpack__(self, *, stream: int) -> object:
        # The stand-in cannot make one stream wait for another, so the work moves over.
        if data := vars(self).pop("deferred", None):
            self.uploading = data
            queue_copy(self.address, data, self.size, c_void_p(stream))
        self.shape = c_int64(self.size)
        self.tensor = _ManagedTensor(
            (self.address.value or 0) - 16, DLPACK_DEVICE, 1, 1, 8, 1, byte_offset=16
        )
        self.tensor.shape = ctypes.addressof(self.shape)
        return capsule_of(self.tensor, self.name)

    def queue_upload(self, data: bytes) -> None:
        self.deferred = data


_CurrentStream = ctypes.CFUNCTYPE(c_int32, c_int32, c_int32, ctypes.POINTER(c_void_p))
_CURRENT_STREAM = stream_of(library)


def _tell_stream(device_type: int, ordinal: int, stream: Any) -> int:
    assert (device_type, ordinal) == DLPACK_DEVICE
    stream[0] = _CURRENT_STREAM
    return 0


class _ExchangeApi(ctypes.Structure):
    _fields_ = (
        ("version", c_int32 * 2),
        ("previous_and_other_functions", c_void_p * 5),
        ("current_work_stream", _CurrentStream),
    )


class TensorWithStream(Tensor):
    """A producer that tells its current stream, as PyTorch does."""

    api = _ExchangeApi((1, 3), current_work_stream=_CurrentStream(_tell_stream))
    api_name = b"dlpack_exchange_api"
    __dlpack_c_exchange_api__ = capsule_of(api, api_name)

    def __init__(self, size: int) -> None:
        self.size, self.stream = size, _CURRENT_STREAM
        self.address = allocation_of(self, size)

    def __dlpack__(self, *, stream: int) -> object:
        assert stream == -1
        return super().__dlpack__(stream=stream)

    def queue_upload(self, data: bytes) -> None:
        Memory.queue_upload(self, data)
