"""Reads the view that an array exports through DLPack."""

from __future__ import annotations

import ctypes
from typing import Any

import ml_dtypes  # noqa: F401  (It teaches NumPy the names of bfloat16 and the fp8 types.)
import numpy as np

from tilewright.runtime import driver
from tilewright.runtime.views import DType, Geometry, View, row_major

_HOST_DEVICES = (1, 3)  # kDLCPU, kDLCUDAHost
_GPU_DEVICES = (2, 13)  # kDLCUDA, kDLCUDAManaged
_LEGACY_STREAM = 1  # DLPack forbids 0, which CUDA takes to mean the same.
_READ_ONLY, _IS_COPIED = 1, 2
_VERSION = (1, 0)
_CODES = {
    **{f"int{bits}": (0, bits, 1) for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": (1, bits, 1) for bits in (8, 16, 32, 64)},
    **{f"float{bits}": (2, bits, 1) for bits in (16, 32, 64)},
    "bfloat16": (4, 16, 1),
    "bool": (6, 8, 1),
    "float8_e4m3fn": (10, 8, 1),
    "float8_e4m3fnuz": (11, 8, 1),
    "float8_e5m2": (12, 8, 1),
    "float8_e5m2fnuz": (13, 8, 1),
    "float8_e8m0fnu": (14, 8, 1),
    "int4_x2": (0, 4, 2),
    "float4_e2m1fn_x2": (17, 4, 2),
}
TYPES = {name: code | bits << 8 | lanes << 16 for name, (code, bits, lanes) in _CODES.items()}
"""Each element type's code, bits and lanes, in one number."""
TYPE_NAMES = {number: name for name, number in TYPES.items()}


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
    _fields_ = (
        ("version", ctypes.c_uint32 * 2),
        ("manager", ctypes.c_uint64 * 2),
        ("flags", ctypes.c_uint64),
        ("tensor", _Tensor),
    )


_name_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_pointer_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def device_of(array: Any) -> int | None:
    if not hasattr(array, "__dlpack_device__"):
        raise TypeError("it has no `__dlpack_device__` to say where it lies")
    return _ordinal(*array.__dlpack_device__())


def _ordinal(kind: int, ordinal: int) -> int | None:
    if kind not in (*_HOST_DEVICES, *_GPU_DEVICES):
        raise TypeError("it is neither on the host nor on a CUDA device")
    return int(ordinal) if kind in _GPU_DEVICES else None


def view(array: Any, stream: int) -> View:
    """The producer makes `stream` wait until the array is ready."""
    device = device_of(array)
    # The capsule is never consumed, so its own destructor releases the export.
    capsule, must_copy = _export(array, device, stream)
    name = _name_of(capsule)
    if name == b"dltensor_versioned":
        managed = _Versioned.from_address(_pointer_of(capsule, name))
        if managed.version[0] != _VERSION[0]:
            raise TypeError(f"it exports version {managed.version[0]} of DLPack, not {_VERSION[0]}")
        tensor, flags = managed.tensor, managed.flags
    elif name == b"dltensor":
        tensor, flags = _Tensor.from_address(_pointer_of(capsule, name)), 0
    else:
        raise TypeError("it exports a capsule that was already used, or is not DLPack's")
    if _ordinal(tensor.device_type, tensor.device_id) != device:
        raise TypeError("it exports memory on another device than `__dlpack_device__` names")
    shape = tuple(tensor.shape[: tensor.ndim])
    strides = tuple(tensor.strides[: tensor.ndim]) if tensor.strides else row_major(shape)
    geometry = Geometry(_dtype(tensor), shape, strides)
    if geometry.size and not tensor.data:
        raise TypeError("it exports no memory")
    address, is_copy = tensor.data + tensor.byte_offset, must_copy or bool(flags & _IS_COPIED)
    return View(address, geometry, device, not flags & _READ_ONLY, capsule, is_copy)


def _export(array: Any, device: int | None, stream: int) -> tuple[object, bool]:
    """A capsule by the newest signature that the producer knows, and whether it had to copy."""
    order = {"stream": None if device is None else stream or _LEGACY_STREAM}
    versioned, must_copy = {**order, "max_version": _VERSION}, False
    try:
        return array.__dlpack__(**versioned, copy=False), False
    except (BufferError, ValueError):
        must_copy = True
    except (TypeError, NotImplementedError):
        pass
    for keywords in (versioned, order):
        try:
            return array.__dlpack__(**keywords), must_copy
        except (TypeError, NotImplementedError):
            pass
    capsule = array.__dlpack__()
    if device is not None:  # It was told of no stream, so any may still be writing it.
        with driver.device(device).current():
            driver.call("cuCtxSynchronize")
    return capsule, must_copy


def _dtype(tensor: _Tensor) -> DType:
    if tensor.lanes == 1 and (name := TYPE_NAMES.get(tensor.code | tensor.bits << 8 | 1 << 16)):
        return np.dtype(name)
    raise TypeError(f"no kernel takes its DLPack type ({tensor.code}, of {tensor.bits} bits)")
