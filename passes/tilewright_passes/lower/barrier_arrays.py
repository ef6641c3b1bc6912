"""An array of mbarriers in the block's pool."""

from __future__ import annotations

from mlir import ir

from tilewright_ir.linear import Int
from tilewright_ir.targets import MBARRIER_BYTES

from ..records import record
from .engine import Lowering
from .upstream import mbarrier_group, memref_of
from .views import as_index, shared_memref, shared_pointer


@record
class Barriers:
    start_bytes: int
    count: int

    def offset(self, index: Int) -> Int:
        return index * MBARRIER_BYTES + self.start_bytes

    def pointer(self, cx: Lowering, index: Int) -> ir.Value:
        return shared_pointer(cx, self.offset(index))

    def group(self, cx: Lowering) -> ir.Value:
        """They are cast from the pool, as `nvgpu.mbarrier.create` makes static shared memory."""
        type = mbarrier_group(self.count)
        with cx.emit.at_entry():
            memref = shared_memref(cx, Int(self.start_bytes), memref_of([self.count], "i64"))
            return cx.emit.pure("builtin.unrealized_conversion_cast", type, memref)

    def expect(self, cx: Lowering, index: Int, size_bytes: Int, arrive: bool) -> None:
        if arrive:
            operands = self.group(cx), as_index(cx, size_bytes), as_index(cx, index)
            cx.emit.op("nvgpu.mbarrier.arrive.expect_tx", operands)
        else:
            cx.emit.op(
                "nvvm.mbarrier.expect_tx", [self.pointer(cx, index), cx.ints.value(size_bytes)]
            )
