"""TileLang's spellings of single wgmma instructions, and of their descriptors."""

from __future__ import annotations

import math
import re
from typing import Any

import tilewright.language as T
from tilewright.compat.language.words import Words, operand_type
from tilewright.language.buffers import Buffer, cell_of
from tilewright.language.exposure import exposed
from tilewright.language.held import in_registers
from tilewright.language.places import refusal
from tilewright.language.ptx.inline import one_of, run, word
from tilewright.language.ptx.wgmma import A_WORDS, Wgmma
from tilewright.language.scalars import Scalar, static_int
from tilewright.language.trace import current
from tilewright_ir.descriptors import UNIT_BYTES

__all__ = [
    "alloc_wgmma_desc",
    "increase_descriptor_offset",
    "initialize_wgmma_descriptor",
    "ptx_wgmma_rs",
    "ptx_wgmma_ss",
    "warpgroup_arrive",
    "warpgroup_commit_batch",
    "warpgroup_fence_operand",
    "warpgroup_wait",
]

_SPANS = (0, 128, 64, 32)
"""In bytes, by the code in a descriptor."""

warpgroup_arrive, warpgroup_commit_batch = T.ptx.wgmma_fence, T.ptx.wgmma_commit


def warpgroup_wait(num_mma: int = 0) -> None:
    """Where all products are single instructions, each warpgroup may reach it by itself."""
    launch = current().launch
    is_by_hand = launch.has_instructions and not launch.has_wgmma_gemm
    (T.ptx.wgmma_wait if is_by_hand else T.wait_wgmma)(num_mma)


def alloc_wgmma_desc(dtype: object = T.uint64) -> Buffer:
    descriptor = T.alloc_local(1, T.uint64)
    descriptor.storage.cpp_type = "tl::GmmaDescriptor"
    return descriptor


def initialize_wgmma_descriptor(
    descriptor: Any,
    start_address: Any,
    layout_type_: Any = 0,
    leading_byte_offset: Any = 0,
    stride_byte_offset: Any = 0,
) -> None:
    """Despite their names, the offsets are in units of 16 bytes."""
    span = _SPANS[one_of(static_int(layout_type_, "the layout"), range(len(_SPANS)), "the layout")]
    offsets = UNIT_BYTES * leading_byte_offset, UNIT_BYTES * stride_byte_offset
    bits = T.ptx.wgmma_descriptor(exposed(start_address), *offsets, span)
    cell_of(descriptor, "a descriptor").write(bits)


def increase_descriptor_offset(descriptor: Any, offset: Any) -> None:
    cell_of(descriptor, "a descriptor").write(_moved(descriptor, offset // UNIT_BYTES))


def _moved(descriptor: Any, units: Any) -> Scalar:
    """Only the lower word changes, so that the upper one stays a constant."""
    bits = cell_of(descriptor, "a descriptor").read()
    lower = T.cast(bits, T.uint32) + word(units, "an offset")
    moved: Scalar = bits >> 32 << 32 | T.cast(lower, T.uint64)
    return moved


def warpgroup_fence_operand(
    buffer_or_ptr: Any, offset: Any = 0, num_regs: Any = None, dtype: object = None
) -> None:
    """No use of a fragment moves past the wait for its product. Local words are held as asked."""
    storage = cell_of(buffer_or_ptr, "what is fenced").storage
    if storage.space == "local":
        shape = buffer_or_ptr.shape if isinstance(buffer_or_ptr, Buffer) else ()
        whole = math.prod(shape) * storage.dtype.bits // 32
        count = static_int(whole if num_regs is None else num_regs, "the number of registers", 0)
        words = Words(buffer_or_ptr, offset, count)
        if storage.dtype.bits < 32:
            # An operand is only read, and to write it back would take its words apart.
            run("", words.read(), "wgmma")
        else:
            words.write(run("", words.read(), "wgmma", [T.uint32] * count, count))


def ptx_wgmma_ss(
    dtype: object,
    wgmma_prefix: str,
    a_is_k_major: Any,
    b_is_k_major: Any,
    a_dtype_abbrv: str,
    b_dtype_abbrv: str,
    accum_dtype_abbrv: str,
    A_desc: Any,
    A_offset: Any,
    B_desc: Any,
    B_offset: Any,
    C_data: Any,
    C_offset: Any,
    scale_out: Any,
    scale_in_a: Any,
    scale_in_b: Any,
) -> None:
    types, signs = (a_dtype_abbrv, b_dtype_abbrv, accum_dtype_abbrv), (scale_in_a, scale_in_b)
    kind = _instruction(wgmma_prefix, types, (a_is_k_major, b_is_k_major), signs)
    with in_registers(cell_of(C_data, "the sums")) as (sums,):
        a, b = _moved(A_desc, A_offset), _moved(B_desc, B_offset)
        _issue(kind, Words(sums, C_offset, kind.sums), [a], b, scale_out)


def ptx_wgmma_rs(
    dtype: object,
    wgmma_prefix: str,
    b_is_k_major: Any,
    a_dtype_abbrv: str,
    b_dtype_abbrv: str,
    accum_dtype_abbrv: str,
    A_buf: Any,
    A_offset: Any,
    B_desc: Any,
    B_offset: Any,
    C_data: Any,
    C_offset: Any,
    scale_out: Any,
    scale_in_a: Any,
    scale_in_b: Any,
) -> None:
    types, signs = (a_dtype_abbrv, b_dtype_abbrv, accum_dtype_abbrv), (scale_in_a, scale_in_b)
    kind = _instruction(wgmma_prefix, types, (True, b_is_k_major), signs)
    with in_registers(cell_of(A_buf, "A"), cell_of(C_data, "the sums")) as (left, sums):
        a, b = Words(left, A_offset, A_WORDS).read(), _moved(B_desc, B_offset)
        _issue(kind, Words(sums, C_offset, kind.sums), a, b, scale_out)


def _instruction(
    shape: str, types: tuple[str, ...], k_major: tuple[Any, Any], signs: tuple[Any, Any]
) -> Wgmma:
    if not (sizes := re.fullmatch(r"m64n(\d{1,3})k(\d\d?)", str(shape))):
        raise refusal(f"the shape of a wgmma is m64n*k*, not {shape!r}")
    a, b, sums = (operand_type(name)[0] for name in types)
    a_major, b_major = ("k" if static_int(is_k, "an order") else "mn" for is_k in k_major)
    negates = [static_int(sign, "the sign of an operand") <= 0 for sign in signs]
    kind = Wgmma.of(int(sizes[1]) // 2, a, b, a_major, b_major, *negates)
    if (kind.shape, kind.sum_type) != (shape, sums):
        raise refusal(
            f"a wgmma of {a} is {kind.shape} into {kind.sum_type}, not {shape} into {sums}"
        )
    return kind


def _issue(kind: Wgmma, sums: Words, a: list[Scalar], b: Scalar, adds: Any) -> None:
    operands = [*sums.read(), *a, b, T.cast(adds, "bool")]
    sums.write(run(kind.text(len(a) > 1), operands, "wgmma", [T.uint32] * kind.sums, kind.sums))
