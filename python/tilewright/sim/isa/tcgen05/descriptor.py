"""The instruction descriptor of tcgen05.mma, and its descriptor of columns to leave out."""

from __future__ import annotations

import functools
from dataclasses import dataclass

import numpy as np

from tilewright.sim.isa.decoder import Unsupported
from tilewright.sim.ptx.types import Array

_NARROW_FLOATS = {0: "e4m3", 1: "e5m2", 3: "e2m3", 4: "e3m2", 5: "e2m1"}
# For each kind, the codes of its input types and of its accumulator types.
KINDS = {
    "f16": ({0: "f16", 1: "bf16"}, {0: "f16", 1: "f32"}),
    "tf32": ({2: "tf32"}, {1: "f32"}),
    "f8f6f4": (_NARROW_FLOATS, {0: "f16", 1: "f32"}),
    "i8": ({0: "u8", 1: "s8"}, {2: "s32"}),
    "mxf8f6f4": (_NARROW_FLOATS, {}),
    "mxf4": ({1: "e2m1"}, {}),
    "mxf4nvf4": ({1: "e2m1"}, {}),
}


class InvalidDescriptor(Exception):
    """The hardware has no such instruction."""


@dataclass(frozen=True)
class Input:
    """How A or B is stored. `scale_byte` is where its scales start in their cells."""

    type: str
    is_k_major: bool
    scale_byte: int


@dataclass(frozen=True)
class InstructionDescriptor:
    m: int
    n: int
    a: Input
    b: Input
    d_type: str
    negates: bool
    saturates: bool
    scale_type: str
    # The column of the sparsity metadata, counted from its address.
    selector: int


@functools.lru_cache(maxsize=256)
def decode(
    bits: int, kind: str, cta_group: int, scale_count: int, is_sparse: bool, is_stationary: bool
) -> InstructionDescriptor:
    """`scale_count` is the number of scales along K, or 0 without block scaling."""

    def field(low: int, count: int = 1) -> int:
        return bits >> low & (1 << count) - 1

    inputs, accumulators = KINDS[kind]
    m, n = field(24, 5) << 4, field(17, 6) << 3
    heights = [rows * cta_group for rows in (64, 128) if rows * cta_group > 64 or not scale_count]
    heights = heights[-1:] if scale_count and is_sparse else heights
    if is_stationary:
        widths = [64, 128, 256][: 3 - is_sparse]
        if m not in (32, 64, 128) or n not in widths:
            rule = f"M is one of [32, 64, 128], and N one of {widths}"
            raise InvalidDescriptor(f"it has M={m} and N={n}; with .ws, {rule}")
    elif m not in heights or not 0 < n <= 256 or n % (8 * cta_group):
        rule = f"M is one of {heights}, and N a multiple of {8 * cta_group} up to 256"
        raise InvalidDescriptor(f"it has M={m} and N={n}; with .cta_group::{cta_group}, {rule}")
    if field(2) and not is_sparse:
        raise InvalidDescriptor("it asks for a sparse A, and the instruction has no .sp")
    if is_sparse and not field(2):
        raise InvalidDescriptor("it asks for a dense A, and the instruction has .sp")
    if is_sparse and kind in ("i8", "f8f6f4") and field(0, 2):
        raise InvalidDescriptor(f"its sparsity selector must be 0 for .kind::{kind}")
    if not {field(7, 3), field(10, 3)} <= inputs.keys():
        raise InvalidDescriptor(
            f"its input types {field(7, 3)} and {field(10, 3)} are not in {inputs}"
        )
    if not scale_count and field(4, 2) not in accumulators:
        raise InvalidDescriptor(f"its accumulator type {field(4, 2)} is not in {accumulators}")
    a = Input(inputs[field(7, 3)], not field(15), field(29, 2) if scale_count else 0)
    b = Input(inputs[field(10, 3)], not field(16), field(4, 2) if scale_count else 0)
    if kind.startswith("mxf4") and not (a.is_k_major and b.is_k_major):
        raise InvalidDescriptor(f".kind::{kind} takes only K-major operands")
    if scale_count and (a.scale_byte % scale_count or b.scale_byte % scale_count):
        raise InvalidDescriptor(f"its scale indices must be multiples of {scale_count}")
    if scale_count and not field(23) and scale_count != 4:
        raise InvalidDescriptor("ue4m3 scales need .block16")
    if kind.startswith("mxf4") and field(31):
        raise Unsupported("the simulator does not know products with K=96")
    d_type = "f32" if scale_count else accumulators[field(4, 2)]
    scale_type = "ue8m0" if field(23) else "e4m3"
    return InstructionDescriptor(
        m,
        n,
        a,
        b,
        d_type,
        field(13) != field(14),
        field(3) == 1,
        scale_type,
        0 if scale_count else field(0, 2),
    )


def zero_columns(bits: int, parts: int, width: int) -> Array:
    """Which columns of B count as zero, shaped (parts, width). Runs of each kind take turns."""
    zeroed, used = ((bits >> low & 0xFF) + 1 for low in (40, 48))
    starts = [(bits >> 8 * i & 0xFF) + used * (bits >> 32 + i & 1) for i in range(parts)]
    places = (np.array(starts)[:, None] + np.arange(width)) % (zeroed + used)
    return np.asarray((places >= used) & bool(bits >> 39 & 1))
