"""Builders of the descriptors that `wgmma` and `tcgen05.mma` take."""

from __future__ import annotations

from typing import Any

from tilewright_ir import descriptors
from tilewright_ir.descriptors import ADDRESS_SPAN, LEADING_SHIFT, UNIT_BYTES, Instruction
from tilewright_ir.shared_layout import SWIZZLE_SPANS_BYTES

from ..casts import cast
from ..dtypes import uint64
from ..places import refusal
from ..scalars import Scalar, static_int
from .inline import address_in, one_of

_MAX_COLUMNS = 256
_SUM_TYPES = {"f16": ("f32", "f16"), "f8f6f4": ("f32", "f16"), "i8": ("s32",)}


def wgmma_descriptor(start: Any, leading_bytes: int, stride_bytes: int, swizzle: int = 0) -> Scalar:
    """Names a matrix in shared memory, whose swizzle pattern starts on its own boundary."""
    return _matrix(start, leading_bytes, stride_bytes, swizzle, for_tcgen05=False)


def tcgen05_descriptor(
    start: Any, leading_bytes: int, stride_bytes: int, swizzle: int = 0
) -> Scalar:
    """As `wgmma_descriptor`, in Blackwell's format."""
    return _matrix(start, leading_bytes, stride_bytes, swizzle, for_tcgen05=True)


def _matrix(start: Any, leading: Any, stride: Any, swizzle: int, for_tcgen05: bool) -> Scalar:
    leading, stride = (
        static_int(offset, "a descriptor's offset", 0) for offset in (leading, stride)
    )
    for offset in (leading, stride):
        if offset % UNIT_BYTES or offset >= ADDRESS_SPAN:
            raise refusal(
                f"a descriptor's offsets are multiples of {UNIT_BYTES} bytes below "
                f"{ADDRESS_SPAN}, not {offset}"
            )
    span = one_of(swizzle, (0, *SWIZZLE_SPANS_BYTES), "a swizzle")
    fixed = descriptors.upper_word(stride, span, for_tcgen05) << 32
    fixed |= leading // UNIT_BYTES << LEADING_SHIFT
    units = address_in("shared", start, "the start of a matrix") % ADDRESS_SPAN // UNIT_BYTES
    descriptor: Scalar = cast(units, uint64) | cast(fixed, uint64)
    return descriptor


def instruction_descriptor(
    m: int,
    n: int,
    a_type: str,
    b_type: str | None = None,
    sum_type: str | None = None,
    *,
    a_major: str = "k",
    b_major: str = "k",
    kind: str | None = None,
    scale_type: str | None = None,
) -> Instruction:
    """Describes a dense `tcgen05_mma`. Types go by their names in PTX, such as "bf16"."""
    is_scaled = scale_type is not None
    kinds = {
        k: codes for k, codes in descriptors.INPUT_TYPES.items() if k.startswith("mx") == is_scaled
    }
    known = dict.fromkeys(name for codes in kinds.values() for name in codes)
    a_type = one_of(a_type, known, "the type of A")
    fitting = [k for k, codes in kinds.items() if a_type in codes]
    if scale_type is not None and one_of(scale_type, descriptors.SCALE_TYPES, "a scale") == "ue4m3":
        fitting = [one_of("mxf4nvf4", fitting, "with ue4m3 scales, the kind")]
    kind = one_of(kind or fitting[0], fitting, f"for {a_type}, the kind")
    b_type = one_of(b_type or a_type, kinds[kind], f"beside {a_type}, the type of B")
    sums = _SUM_TYPES.get(kind, ("f32",))
    sum_type = one_of(sum_type or sums[0], sums, f"for {a_type}, the type of the sums")
    columns = static_int(n, "N", 1)
    if columns % 8 or columns > _MAX_COLUMNS:
        raise refusal(f"N is a multiple of 8 up to {_MAX_COLUMNS}, not {columns}")
    majors = (
        one_of(major, ("k", "mn"), "an operand's order") == "k" for major in (a_major, b_major)
    )
    a_is_k_major, b_is_k_major = majors
    rows = one_of(m, (64, 128, 256), "M")
    return Instruction(
        kind, rows, columns, a_type, b_type, sum_type, a_is_k_major, b_is_k_major, scale_type
    )
