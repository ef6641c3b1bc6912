"""The bit fields with which `wgmma` and `tcgen05.mma` are told of their operands."""

from __future__ import annotations

from dataclasses import dataclass

UNIT_BYTES = 16
"""A shared-memory descriptor counts addresses and strides in these, in fields of 14 bits."""
ADDRESS_SPAN = 1 << 18
"""In a cluster, the bits of a shared address above this hold the block's rank."""
LEADING_SHIFT = 16
A_SCALE_SHIFT, B_SCALE_SHIFT = 29, 4
"""Where an instruction descriptor says at which byte of their cells the scales start."""

_SWIZZLE_MODES = {0: 0, 128: 1, 64: 2, 32: 3}
_NARROW_FLOATS = {"e4m3": 0, "e5m2": 1, "e2m3": 3, "e3m2": 4, "e2m1": 5}
INPUT_TYPES = {
    "f16": {"f16": 0, "bf16": 1},
    "tf32": {"tf32": 2},
    "f8f6f4": _NARROW_FLOATS,
    "i8": {"u8": 0, "s8": 1},
    "mxf8f6f4": _NARROW_FLOATS,
    "mxf4": {"e2m1": 1},
    "mxf4nvf4": {"e2m1": 1},
}
"""For each kind of `tcgen05.mma`, the codes of the types that it multiplies."""
SUM_TYPES = {"f16": 0, "f32": 1, "s32": 2}
SCALE_TYPES = {"ue4m3": 0, "ue8m0": 1}


def upper_word(stride_bytes: int, swizzle_bytes: int, for_tcgen05: bool) -> int:
    """The upper half of a shared-memory descriptor whose swizzle pattern starts aligned."""
    return stride_bytes // UNIT_BYTES | for_tcgen05 << 14 | _SWIZZLE_MODES[swizzle_bytes] << 30


@dataclass(frozen=True)
class Instruction:
    """A dense `tcgen05.mma`. `m` counts the rows of both blocks of a pair."""

    kind: str
    m: int
    n: int
    a_type: str
    b_type: str
    sum_type: str = "f32"
    a_is_k_major: bool = True
    b_is_k_major: bool = True
    scale_type: str | None = None

    @property
    def descriptor(self) -> int:
        codes = INPUT_TYPES[self.kind]
        bits = codes[self.a_type] << 7 | codes[self.b_type] << 10
        bits |= (not self.a_is_k_major) << 15 | (not self.b_is_k_major) << 16
        bits |= self.n >> 3 << 17 | self.m >> 4 << 24
        if self.scale_type is None:
            return bits | SUM_TYPES[self.sum_type] << 4
        return bits | SCALE_TYPES[self.scale_type] << 23
