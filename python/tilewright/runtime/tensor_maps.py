"""Has the driver encode tensor maps."""

from __future__ import annotations

import ctypes
import functools

from tilewright.runtime import driver
from tilewright.runtime.driver import Device
from tilewright.runtime.launches import Map
from tilewright.runtime.views import DType, Geometry
from tilewright_ir.targets import VECTOR_BYTES

MAP_BYTES = 128
_ARITHMETIC_TYPES = ("float16", "bfloat16", "float32", "float64", "int32", "int64")
"""Those that a reducing copy must know. All others move as unsigned integers."""
_SMALL_TENSOR_BYTES = 128 * 1024
_DENSE_BIT = 85


def encode(at: int, value: Map, tensor: Geometry, address: int, device: Device) -> None:
    """Writes the map of a tensor to the host address `at`, a multiple of `MAP_BYTES`."""
    geometry = value.describes(tensor)
    api, element = driver.api(), _element(geometry.dtype)
    swizzle = f"{value.swizzle_bytes}B" if value.swizzle_bytes else "NONE"
    steps = zip(geometry.shape[:-1], geometry.strides_bytes[:-1], strict=True)
    # The driver checks even the strides that are never used.
    strides = [step if size > 1 else max(step - step % VECTOR_BYTES, 0) for size, step in steps]
    encoded = driver.call(
        "cuTensorMapEncodeTiled",
        getattr(api.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_{element}"),
        len(geometry.shape),
        address,
        [api.cuuint64_t(size) for size in reversed(geometry.shape)],
        # A map of rank one has no strides, but the driver still wants an array of them.
        [api.cuuint64_t(step) for step in reversed(strides or [0])],
        [api.cuuint32_t(size) for size in reversed(value.box)],
        [api.cuuint32_t(1) for _ in value.box],
        api.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        getattr(api.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{swizzle}"),
        api.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
        api.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )
    ctypes.memmove(at, encoded.getPtr(), MAP_BYTES)
    if device.capability[0] >= 10 and geometry.reach_bytes[1] < _SMALL_TENSOR_BYTES:
        # Some drivers set this bit wrongly for small tensors on Blackwell. CUTLASS clears it too.
        ctypes.c_uint8.from_address(at + _DENSE_BIT // 8).value &= ~(1 << _DENSE_BIT % 8)


@functools.cache
def _element(dtype: DType) -> str:
    return (dtype.name if dtype.name in _ARITHMETIC_TYPES else f"uint{8 * dtype.itemsize}").upper()


def move(at: int, address: int) -> None:
    """Points the map at `at` to another tensor of the same geometry."""
    api = driver.api()
    if status := api.cuTensorMapReplaceAddress(api.CUtensorMap(_ptr=at), address)[0]:
        raise driver.failure("cuTensorMapReplaceAddress", status)
