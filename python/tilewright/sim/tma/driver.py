"""The driver's functions that encode tensor maps, with its arguments and its codes.

Lists have the innermost dimension first. Where the driver returns CUDA_ERROR_INVALID_VALUE, these
raise a `LaunchError` that names each broken rule.
"""

from __future__ import annotations

from collections.abc import Sequence

from tilewright.sim.tma.descriptor import (
    ATOMS,
    INTERLEAVES,
    SWIZZLES,
    Descriptor,
    broken_rules,
    refuse,
)
from tilewright.sim.tma.fields import ELEMENTS, Fields

# CUtensorMapDataType and CUtensorMapSwizzle.
DATA_TYPES = (
    *("u8", "u16", "u32", "s32", "u64", "s64", "f16", "f32", "f64", "bf16", "f32.ftz", "tf32"),
    *("tf32.ftz", "b4x16", "b4x16_p64", "b6x16_p32"),
)
SWIZZLE_MODES = (*((span, *ATOMS[0]) for span in SWIZZLES), *((128, *atom) for atom in ATOMS[1:]))


def encode_tiled(
    data_type: int,
    address: int,
    dims: Sequence[int],
    strides_bytes: Sequence[int],
    box: Sequence[int],
    element_strides: Sequence[int],
    interleave: int = 0,
    swizzle: int = 0,
    l2_promotion: int = 0,
    fill: int = 0,
) -> bytes:
    """cuTensorMapEncodeTiled. The rank is the length of `dims`."""
    tensor = data_type, address, dims, strides_bytes
    return _encode(*tensor, box, element_strides, interleave, swizzle, l2_promotion, fill, None)


def encode_im2col(
    data_type: int,
    address: int,
    dims: Sequence[int],
    strides_bytes: Sequence[int],
    lower_corner: Sequence[int],
    upper_corner: Sequence[int],
    channels: int,
    pixels: int,
    element_strides: Sequence[int],
    interleave: int = 0,
    swizzle: int = 0,
    l2_promotion: int = 0,
    fill: int = 0,
) -> bytes:
    """cuTensorMapEncodeIm2col."""
    count = max(len(dims) - 2, 0)
    corners = _first(count, lower_corner, "corners"), _first(count, upper_corner, "corners")
    tensor, box = (data_type, address, dims, strides_bytes), (channels, pixels)
    return _encode(*tensor, box, element_strides, interleave, swizzle, l2_promotion, fill, corners)


def replace_address(data: bytes, address: int) -> bytes:
    """cuTensorMapReplaceAddress."""
    if address % 16:
        refuse([f"the address is {address % 16} past a multiple of 16 bytes"])
    fields = Fields(data)
    fields.replace("global_address", address)
    return bytes(fields)


def _first(count: int, values: Sequence[int], what: str) -> tuple[int, ...]:
    """The driver reads no more of a list than the rank needs."""
    if len(values) < count:
        refuse([f"there are {len(values)} {what}, and must be {count}"])
    return tuple(int(value) for value in values[:count])


def _encode(
    data_type: int,
    address: int,
    dims: Sequence[int],
    strides_bytes: Sequence[int],
    box: Sequence[int],
    element_strides: Sequence[int],
    interleave: int,
    swizzle: int,
    l2_promotion: int,
    fill: int,
    corners: tuple[tuple[int, ...], tuple[int, ...]] | None,
) -> bytes:
    codes = {
        "data type": (data_type, len(DATA_TYPES)),
        "interleave": (interleave, len(INTERLEAVES)),
        "swizzle": (swizzle, len(SWIZZLE_MODES)),
        "L2 promotion": (l2_promotion, 4),
        "fill": (fill, 2),
    }
    refuse([f"no {name} has the code {n}" for name, (n, end) in codes.items() if not 0 <= n < end])
    rank = len(dims)
    descriptor = Descriptor(
        ELEMENTS[DATA_TYPES[data_type]],
        int(address),
        _first(rank, dims, "dimensions"),
        _first(max(rank - 1, 0), strides_bytes, "strides"),
        _first(2 if corners else rank, box, "box dimensions"),
        _first(rank, element_strides, "element strides"),
        INTERLEAVES[interleave],
        *SWIZZLE_MODES[swizzle],
        bool(fill),
        int(l2_promotion),
        corners,
    )
    refuse(list(broken_rules(descriptor)))
    return descriptor.encode()
