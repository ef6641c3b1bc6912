"""The descriptors through which `wgmma` and `tcgen05` read shared memory."""

from __future__ import annotations

from functools import cached_property

from mlir import ir

from tilewright_ir.descriptors import ADDRESS_SPAN, LEADING_SHIFT, UNIT_BYTES, upper_word
from tilewright_ir.linear import Int
from tilewright_ir.shared_layout import PATTERN_ROWS

from .engine import Lowering
from .views import SharedMemory, View, shared_address


class Descriptors:
    """Those of one op. Each is a constant away from one of a few bases."""

    def __init__(self, cx: Lowering, *, stay_here: bool, for_tcgen05: bool) -> None:
        """With `stay_here`, LLVM cannot hoist them out of a loop and so keep them all live."""
        self._cx, self._stay_here, self._for_tcgen05 = cx, stay_here, for_tcgen05
        self._bases: dict[Int, Int] = {}

    def matrix(self, view: View, across: Int | int, depth: Int | int, is_k_major: bool) -> ir.Value:
        """The part of an operand that starts at `across` along M or N, and `depth` along K."""
        memory, position = view.memory, (across, depth) if is_k_major else (depth, across)
        assert isinstance(memory, SharedMemory)
        offset = memory.unswizzled(self._cx, view.index(position))
        leading_bytes = UNIT_BYTES if is_k_major else memory.layout.panel_bytes
        span = memory.layout.swizzle_bytes
        return self.at(offset, leading_bytes, PATTERN_ROWS * span, span)

    def at(
        self, offset: Int, leading_bytes: int, stride_bytes: int, swizzle_bytes: int
    ) -> ir.Value:
        cx, ints = self._cx, self._cx.ints
        low = self._near(self._pool + ints.quotient(offset, UNIT_BYTES))
        low += leading_bytes // UNIT_BYTES << LEADING_SHIFT
        high = Int(upper_word(stride_bytes, swizzle_bytes, self._for_tcgen05))
        return cx.emit.bitcast(cx.registers.pack([low, high], "i32"), "i64")

    @cached_property
    def _pool(self) -> Int:
        cx, ints = self._cx, self._cx.ints
        with cx.emit.at_entry():
            address = ints.remainder(shared_address(cx, Int()), ADDRESS_SPAN)
            return ints.quotient(address, UNIT_BYTES)

    def _near(self, number: Int) -> Int:
        if not self._stay_here:
            return number
        if (base := number.variable) not in self._bases:
            registers = self._cx.registers
            self._bases[base] = registers.form(registers.pinned([base], "i32")[0])
        return self._bases[base] + number.const
