"""Gives each buffer in tensor memory its columns."""

from __future__ import annotations

import math
from dataclasses import replace

from mlir import ir

from tilewright_ir import tile
from tilewright_ir.attributes import FOLDED, SCRATCH
from tilewright_ir.diagnostics import KernelError, place, remark
from tilewright_ir.tensor_layout import COLUMNS, allocation_columns
from tilewright_ir.types import element_of, shape_of, space_of

from ...analysis.affine import Bounds
from ...analysis.buffers import is_ring, root_of, swizzle_of
from ...analysis.operands import descriptor_spans
from ...analysis.structure import (
    LOOPS,
    Op,
    ancestors,
    is_within,
    threads_of,
)
from ...analysis.tcgen05 import tensor_plan
from ...analysis.tensor_memory import (
    PRODUCT_OPS,
    Claim,
    Lifetime,
    Timeline,
    pack_columns,
    stretch,
    tensor_allocs,
    tensor_layout,
    touches,
)
from ...base import KernelPass
from ...edit import erase_dead, set_attribute


class PlaceTensorMemory(KernelPass):
    """Sets `offset` on each buffer in tensor memory.

    It runs before the kernel is split into roles, while each allocation stands in the loops that
    do not carry it. Buffers that are never live together share columns if the block then takes
    fewer. If they still do not fit, accumulators of 64 rows are folded.

    Before, on sm_100a:

        !t = !tile.tmem<128x128xf32>
        tile.kernel @k() threads(128) grid(1) {
          %first = tile.alloc "first" : !t
          %second = tile.alloc "second" : !t
          %v = tile.read %first : !t -> tensor<128x128xf32>
          tile.write %v to %second : tensor<128x128xf32>, !t
        }

    After:

        %first = tile.alloc "first" {offset = 0 : i64}
        %second = tile.alloc "second" {offset = 0 : i64}
    """

    name = "tile-place-tensor-memory"

    def apply(self, kernel: tile.KernelOp) -> None:
        if tensor_allocs(kernel):
            erase_dead(kernel)
        if not (allocs := tensor_allocs(kernel)):
            return
        timeline = Timeline(kernel)
        offsets, used = _packed(allocs, timeline)
        for op in sorted(allocs, key=lambda op: -tensor_layout(op.result).columns):
            if used > COLUMNS and _fold(op):
                offsets, used = _packed(allocs, timeline)
        if used > COLUMNS:
            raise _too_large(allocs, used)
        for op in allocs:
            set_attribute(op, "offset", offsets[op.result])


def _packed(allocs: list[tile.AllocOp], timeline: Timeline) -> tuple[dict[ir.Value, int], int]:
    claims = [
        Claim(op.result, tensor_layout(op.result).columns, _lifetime(op, timeline)) for op in allocs
    ]
    apart = pack_columns(replace(claim, lifetime=Lifetime()) for claim in claims)
    return min(apart, pack_columns(claims), key=lambda packed: allocation_columns(packed[1]))


def _fold(alloc: tile.AllocOp) -> bool:
    """If each of its products can be split in two. An operand would have to be in both halves."""
    layout = tensor_layout(buffer := alloc.result)
    others = [op for op in touches(buffer) if not isinstance(op, tile.ReadOp | tile.WriteOp)]

    def sums_whole_rows(op: Op) -> bool:
        if not isinstance(op, tile.TensorMmaOp) or op.scale_blocks is not None:
            return False
        return space_of(op.a) == "shared" and shape_of(op.d)[-1] == layout.shape[-1]

    if layout.is_folded or not layout.can_fold or not all(map(sums_whole_rows, others)):
        return False
    set_attribute(alloc, FOLDED)
    for op in others:
        if swizzle_of(op.b) not in descriptor_spans(op.b, False, tensor_plan(op), Bounds()):
            del alloc.attributes[FOLDED]
            return False
    remark(alloc, "memory", f"`{alloc.label.value}` is folded into half its columns, to fit")
    return True


def _lifetime(alloc: tile.AllocOp, timeline: Timeline) -> Lifetime:
    uses = touches(alloc.result)
    ranges = {threads_of(op) for op in uses}
    is_pinned = is_ring(alloc.result) or any(isinstance(op, tile.AddressOp) for op in uses)
    if len(ranges) != 1 or is_pinned:
        return Lifetime()
    statements = stretch(uses)
    loops = [op for op in ancestors(statements[0]) if isinstance(op, LOOPS)]
    whole = [op for op in loops if not is_within(alloc, op)][-1:] or statements
    lifetime = timeline.lifetime(whole, ranges.pop())
    if SCRATCH in alloc.attributes or _is_awaited(alloc.result, uses, timeline):
        return lifetime
    return replace(lifetime, last=math.inf)


def _is_awaited(buffer: ir.Value, uses: list[Op], timeline: Timeline) -> bool:
    """Whether the author must have waited for its products by its last use, which is a read."""
    sums_only = all(
        isinstance(op, tile.TensorMmaOp) and root_of(op.d) == buffer
        for op in uses
        if isinstance(op, PRODUCT_OPS)
    )
    return sums_only and isinstance(max(uses, key=timeline.position), tile.ReadOp)


def _too_large(allocs: list[tile.AllocOp], used: int) -> KernelError:
    allocs = sorted(allocs, key=lambda op: -tensor_layout(op.result).columns)
    notes = [
        f"`{op.label.value}` takes {tensor_layout(op.result).columns} columns: "
        f"{'x'.join(map(str, shape_of(op.result)))} {element_of(op.result)}, from {place(op)}"
        for op in allocs
    ]
    return KernelError(
        allocs[0].location,
        f"this kernel needs {used} columns of tensor memory, but an SM has {COLUMNS}",
        notes,
        "use narrower tiles, or fewer of them at a time",
    )
