"""PTX's types, and the NumPy types that hold them."""

from __future__ import annotations

from typing import Any

import numpy as np
import numpy.typing as npt

Array = npt.NDArray[Any]
DType = np.dtype[Any]

INTEGER_TYPES = tuple(f"{kind}{bits}" for kind in "sub" for bits in (8, 16, 32, 64))
WORD_TYPES = ("s32", "u32", "b32")
ADDRESS_TYPES = ("u32", "b32", "u64", "b64")

# Floats narrower than 32 bits and packed types are held as their bits.
STORAGE: dict[str, DType] = {
    name: np.dtype(code)
    for code, names in {
        "?": "pred",
        "u1": "u8 b8 e2m1x2",
        "u2": "u16 b16 f16 bf16 e4m3x2 e5m2x2 e2m3x2 e3m2x2 ue8m0x2",
        "u4": "u32 b32 f16x2 bf16x2 tf32 u16x2 s16x2",
        "u8": "u64 b64 f32x2",
        "i1": "s8",
        "i2": "s16",
        "i4": "s32",
        "i8": "s64",
        "f4": "f32",
        "f8": "f64",
    }.items()
    for name in names.split()
}

TYPE_BYTES = {name: dtype.itemsize for name, dtype in STORAGE.items()} | {"b128": 16}


def unsigned(size_bytes: int) -> DType:
    return np.dtype(f"u{size_bytes}")


def bits_type(size_bytes: int) -> str:
    return f"b{8 * size_bytes}"
