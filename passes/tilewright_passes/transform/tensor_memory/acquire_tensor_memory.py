"""Makes a kernel take its columns of tensor memory, and give them back."""

from __future__ import annotations

from mlir import ir

from tilewright_ir import tile
from tilewright_ir.attributes import CLUSTER, FOLDED, SCRATCH, SHARED_BYTES
from tilewright_ir.diagnostics import KernelError, remark
from tilewright_ir.targets import MBARRIER_BYTES, RESERVED_SHARED_BYTES
from tilewright_ir.tensor_layout import COLUMNS, allocation_columns
from tilewright_ir.types import buffer_type, integer

from ...analysis.structure import attribute, body, target_of, walk
from ...analysis.tensor_memory import PRODUCT_OPS, tensor_allocs, tensor_layout
from ...base import KernelPass
from ...edit import at_start, before, replace, set_attribute
from ..memory.place_memory import check_room


class AcquireTensorMemory(KernelPass):
    """Replaces allocations in tensor memory by views of columns that the kernel takes at its start.

    It needs an `offset` on each, and runs after `tile-place-memory`. The kernel ends by
    giving the columns back.

    Before, on sm_100a:

        tile.kernel @k() threads(128) grid(1) attributes {tile.shared_bytes = 0} {
          %sums = tile.alloc "sums" {offset = 0} : !tile.tmem<128x96xf32>
        }

    After:

        %base = tile.tensor_acquire 128
        %sums = tile.tensor_view "sums" %base offset 0
        tile.tensor_free 128 at %base
    """

    name = "tile-acquire-tensor-memory"

    def apply(self, kernel: tile.KernelOp) -> None:
        if not (allocs := tensor_allocs(kernel)):
            return
        for op in allocs:
            if op.offset is None:
                message = f"`{op.label.value}` has no place in tensor memory yet"
                raise KernelError(op.location, message, help="run tile-place-tensor-memory first")
        used = max(op.offset.value + tensor_layout(op.result).columns for op in allocs)
        columns, pair = allocation_columns(used), any(op.pair for op in walk(kernel, PRODUCT_OPS))
        remark(kernel, "memory", f"the block takes {columns} columns of tensor memory, for {used}")
        with at_start(kernel), allocs[0].location:
            base = tile.tensor_acquire(columns, _mailbox(kernel, columns), pair=pair)
        for op in allocs:
            with before(op):
                view = tile.TensorViewOp(op.result.type, op.label, base, op.offset)
            for flag in (FOLDED, SCRATCH):
                if flag in op.attributes:
                    set_attribute(view, flag)
            replace(op, [view.result])
        with ir.InsertionPoint(body(kernel)), base.owner.location:
            tile.tensor_free(columns, base, pair=pair)


def _mailbox(kernel: tile.KernelOp, columns: int) -> ir.Value:
    start, room = attribute(kernel, SHARED_BYTES, 0), target_of(kernel).shared_bytes
    end = start + MBARRIER_BYTES
    check_room(kernel, end)
    if attribute(kernel, CLUSTER, 1) > 1:
        # A block that waits for columns holds up its cluster, which may hold the columns that
        # another needs. So each takes enough shared memory to keep one too many off its SM.
        share = (room + RESERVED_SHARED_BYTES) // (COLUMNS // columns + 1) - RESERVED_SHARED_BYTES
        end = max(end, share // MBARRIER_BYTES * MBARRIER_BYTES + MBARRIER_BYTES)
    set_attribute(kernel, SHARED_BYTES, end)
    return tile.alloc(buffer_type("shared", (1,), integer(32)), "tensor memory", offset=start)
