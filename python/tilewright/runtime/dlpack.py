"""Reads the view that an array exports through DLPack."""

from __future__ import annotations

import ctypes
from typing import Any

import ml_dtypes
import numpy as np

from tilewright.runtime.views import DType, Geometry, View, row_major

_HOST_DEVICES = (1, 3)  # kDLCPU, kDLCUDAHost
_GPU_DEVICES = (2, 13)  # kDLCUDA, kDLCUDAManaged
_LEGACY_STREAM = 1  # DLPack forbids 0, which CUDA takes to mean the same.
_READ_ONLY = 1
_KINDS = {0: "int", 1: "uint", 2: "float"}
_OTHER_TYPES = {
    (4, 16): ml_dtypes.bfloat16,
    (6, 8): np.bool_,
    (10, 8): ml_dtypes.float8_e4m3fn,
    (12, 8): ml_dtypes.float8_e5m2,
}


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_uint64),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class _Versioned(ctypes.Structure):
    _fields_ = (("header", ctypes.c_uint64 * 3), ("flags", ctypes.c_uint64), ("tensor", _Tensor))


_name_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_pointer_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def device_of(array: Any) -> int | None:
    kind, ordinal = array.__dlpack_device__()
    if kind not in (*_HOST_DEVICES, *_GPU_DEVICES):
        raise TypeError("it is neither on the host nor on a CUDA device")
    return int(ordinal) if kind in _GPU_DEVICES else None


def view(array: Any, stream: int) -> View:
    """The producer makes `stream` wait until the array is ready."""
    device = device_of(array)
    order = None if device is None else stream or _LEGACY_STREAM
    # The capsule is never consumed, so its own destructor releases the export.
    capsule = array.__dlpack__(stream=order, max_version=(1, 0))
    name = _name_of(capsule)
    if name == b"dltensor_versioned":
        managed = _Versioned.from_address(_pointer_of(capsule, name))
        tensor, writable = managed.tensor, not managed.flags & _READ_ONLY
    else:
        tensor, writable = _Tensor.from_address(_pointer_of(capsule, name)), True
    shape = tuple(tensor.shape[: tensor.ndim])
    strides = tuple(tensor.strides[: tensor.ndim]) if tensor.strides else row_major(shape)
    geometry = Geometry(_dtype(tensor), shape, strides)
    return View(tensor.data + tensor.byte_offset, geometry, device, writable, capsule)


def _dtype(tensor: _Tensor) -> DType:
    if tensor.lanes == 1 and tensor.code in _KINDS:
        return np.dtype(f"{_KINDS[tensor.code]}{tensor.bits}")
    if tensor.lanes == 1 and (tensor.code, tensor.bits) in _OTHER_TYPES:
        return np.dtype(_OTHER_TYPES[tensor.code, tensor.bits])
    raise TypeError(f"no kernel takes its DLPack type ({tensor.code}, of {tensor.bits} bits)")
