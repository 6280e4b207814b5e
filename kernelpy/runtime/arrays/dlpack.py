"""DLPack, by which arrays pass between libraries without a copy."""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Callable
from ctypes import POINTER, c_char_p, c_int32, c_int64, c_uint8, c_uint16, c_uint32, c_uint64, c_void_p, py_object
from typing import Any

from kernelpy.backends.device import Device, Storage
from kernelpy.backends.kinds import KINDS
from kernelpy.ir.types import ALL_DTYPES, DType
from kernelpy.runtime import devices
from kernelpy.runtime.arrays.descriptors import Access, ArrayDescriptor, check_shape, descriptor_of
from kernelpy.runtime.arrays.views import View, described

Place = tuple[int, int]  # a type of device, and its index

VERSION = 1, 0
HOST = 1, 0
_IMPORTED_TO = {1: "cpu", 2: "cuda", 3: "cpu", 13: "cuda"}  # 3 is pinned memory, and 13 is managed
_KINDS = {"i": 0, "u": 1, "f": 2, "bf16": 4, "c": 5, "b": 6, "f8e4m3": 10, "f8e5m2": 12}
_CODES = {dtype: (_KINDS.get(dtype.name, _KINDS[dtype.kind]), dtype.bits) for dtype in ALL_DTYPES}
_BY_CODE = {code: dtype for dtype, code in _CODES.items()}
READ_ONLY, IS_COPIED = 1, 2


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        ("device_type", c_int32),
        ("device_id", c_int32),
        ("ndim", c_int32),
        ("code", c_uint8),
        ("bits", c_uint8),
        ("lanes", c_uint16),
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),  # in elements; null means C order
        ("byte_offset", c_uint64),
    )


_Deleter = ctypes.PYFUNCTYPE(None, c_void_p)


class _Legacy(ctypes.Structure):
    _fields_ = ("tensor", _Tensor), ("context", c_void_p), ("deleter", _Deleter)
    NAME, USED_NAME = b"dltensor", b"used_dltensor"
    major, flags = VERSION[0], 0


class _Versioned(ctypes.Structure):
    _fields_ = (
        ("major", c_uint32),
        ("minor", c_uint32),
        ("context", c_void_p),
        ("deleter", _Deleter),
        ("flags", c_uint64),
        ("tensor", _Tensor),
    )
    NAME, USED_NAME = b"dltensor_versioned", b"used_dltensor_versioned"


# Our own prototypes, since those in `ctypes.pythonapi` are shared with every other library.
_is_valid = ctypes.PYFUNCTYPE(ctypes.c_int, py_object, c_char_p)(("PyCapsule_IsValid", ctypes.pythonapi))
_pointer = ctypes.PYFUNCTYPE(c_void_p, py_object, c_char_p)(("PyCapsule_GetPointer", ctypes.pythonapi))
_rename = ctypes.PYFUNCTYPE(ctypes.c_int, py_object, c_char_p)(("PyCapsule_SetName", ctypes.pythonapi))
# A capsule does not own its name, and may outlive this module.
ctypes.pythonapi.Py_IncRef(py_object((_Legacy.USED_NAME, _Versioned.USED_NAME)))


def _opened(capsule: object) -> _Legacy | _Versioned:
    for layout in (_Versioned, _Legacy):
        if _is_valid(capsule, layout.NAME):
            return layout.from_address(_pointer(capsule, layout.NAME))
    raise BufferError(f"__dlpack__ must give a capsule that is not yet used, but gave {capsule!r}")


def place_of(device: Device) -> Place:
    kind, _, index = device.name.partition(":")
    return KINDS[kind].dlpack_type, int(index or 0)


def capsule(owner: object, view: View, dtype: DType, place: Place, is_versioned: bool, flags: int) -> object:
    """A capsule that keeps `owner` alive. NumPy makes it for a placeholder array, and we then correct its fields.

    So its deleter is native. One in Python could not run while an exception is in flight, or after the interpreter.
    """
    made = view.placeholder(owner).__dlpack__(max_version=VERSION if is_versioned else None)
    managed = _opened(made)
    tensor = managed.tensor
    tensor.data, tensor.byte_offset = view.address, 0
    tensor.device_type, tensor.device_id = place
    tensor.code, tensor.bits = _CODES[dtype]
    if is_versioned:
        managed.flags = flags
    return made


def take(producer: Any) -> tuple[ArrayDescriptor, Storage, int]:
    """The parts of an array that views the producer's memory."""
    if not (hasattr(producer, "__dlpack__") and hasattr(producer, "__dlpack_device__")):
        raise TypeError(f"{type(producer).__name__} does not support DLPack; copy it with kp.asarray")
    device = _device_at(*producer.__dlpack_device__())
    try:
        capsule = producer.__dlpack__(stream=device._stream(), max_version=VERSION, copy=False)
    except TypeError:  # it is older than these keywords
        capsule = producer.__dlpack__(stream=device._stream())
    managed = _opened(capsule)  # until it is renamed, an error leaves the capsule to free it
    if managed.major != VERSION[0]:
        raise BufferError(f"this capsule is of DLPack {managed.major}, but kernelpy reads DLPack {VERSION[0]}")
    if (actual := _device_at(managed.tensor.device_type, managed.tensor.device_id)) is not device:
        raise BufferError(f"__dlpack_device__ says {device}, but the capsule is for {actual}")
    dtype, view = _read(managed.tensor)
    descriptor = descriptor_of(device, dtype, view, Access.READ_ONLY if managed.flags & READ_ONLY else Access.IMPORTED)
    start, nbytes = view.address + descriptor.start, descriptor.stop - descriptor.start
    memory = described(View(start, (nbytes,), (1,), 1), "u1") if device._in_host_memory and nbytes else None
    _rename(capsule, managed.USED_NAME)
    return descriptor, _Imported(memory, start, nbytes, managed), view.address


def _device_at(device_type: int, index: int) -> Device:
    if (kind := _IMPORTED_TO.get(device_type)) is None:
        raise BufferError(f"only host and CUDA memory can be imported, not DLPack device type {device_type}; copy it")
    return devices.device(f"cuda:{index}" if kind == "cuda" else kind)


def _read(tensor: _Tensor) -> tuple[DType, View]:
    dtype = _BY_CODE.get((tensor.code, tensor.bits))
    if dtype is None or tensor.lanes != 1:
        found = f"code {tensor.code}, {tensor.bits} bits and {tensor.lanes} lanes"
        known = ", ".join(map(str, ALL_DTYPES))
        raise BufferError(f"kernels have no dtype for DLPack's {found}; the dtypes are {known}")
    address, shape = (tensor.data or 0) + tensor.byte_offset, tuple(tensor.shape[: tensor.ndim])
    check_shape(shape)
    if address % dtype.itemsize and 0 not in shape:
        raise BufferError(f"this memory is not aligned for {dtype}; copy it with kp.asarray")
    if not tensor.strides:
        return dtype, View.contiguous(address, shape, dtype.itemsize)
    # CuPy divides a negative stride as if it were unsigned, which a product that wraps undoes.
    strides = tuple(c_int64(stride * dtype.itemsize).value for stride in tensor.strides[: tensor.ndim])
    return dtype, View(address, shape, strides, dtype.itemsize).normalised()


class _Imported(Storage):
    """The span of another library's array."""

    __slots__ = ("_managed",)

    def __init__(self, memory: Any, address: int, nbytes: int, managed: _Legacy | _Versioned) -> None:
        super().__init__(memory, address, nbytes)
        self._managed = managed

    def __del__(self, _is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if not _is_finalizing() and self._managed.deleter:  # at exit, the producer may be gone
            self._managed.deleter(ctypes.addressof(self._managed))
