"""Picks the layout of each shared buffer."""

from __future__ import annotations

from mlir import ir

from tilewright_ir import tile
from tilewright_ir.diagnostics import remark
from tilewright_ir.shared_layout import PATTERN_ROWS, SharedLayout
from tilewright_ir.types import element_bytes, shape_of, space_of

from ...analysis.affine import Bounds
from ...analysis.buffers import label_of, window_of
from ...analysis.effects import Access, accesses
from ...analysis.operands import descriptor_spans, plan_product, possible_spans
from ...analysis.structure import attribute, enclosing, target_of, walk
from ...analysis.tma import broken_global_rules, broken_shared_rules
from ...base import KernelPass
from ...edit import set_attribute


class SelectSwizzles(KernelPass):
    """Gives each shared buffer that has no `swizzle` the widest that all its users can take.

    Operands of wgmma and tcgen05 must be swizzled. Other buffers are if threads access them as
    tiles, unless that would pad them or cost a copy its TMA.

    Before:

        !s = !tile.shared<64x64xf16>
        tile.kernel @k() threads(128) grid(1) {
          %a = tile.alloc "a" : !s
          %d = tile.gemm %a, %a via "wgmma" : !s, !s -> tensor<64x64xf32>
        }

    After:

        %a = tile.alloc "a" {swizzle = 128 : i64}
    """

    name = "tile-select-swizzles"

    def apply(self, kernel: tile.KernelOp) -> None:
        bounds = Bounds()
        by_root: dict[ir.Value, list[Access]] = {}
        for access in accesses(kernel, "shared"):
            by_root.setdefault(access.root, []).append(access)
        for alloc in walk(kernel, tile.AllocOp):
            if space_of(alloc.result) == "shared" and alloc.swizzle is None:
                span = _choose(alloc.result, by_root.get(alloc.result, []), bounds)
                set_attribute(alloc, "swizzle", span)
                how = f"swizzled in spans of {span} bytes" if span else "row-major"
                remark(alloc, "memory", f"`{label_of(alloc.result)}` is {how}")


def _choose(root: ir.Value, found: list[Access], bounds: Bounds) -> int:
    spans = possible_spans(root)
    for access in found:
        op = access.op
        if isinstance(op, tile.TensorMmaOp) or attribute(op, "via") in ("wgmma", "tcgen05"):
            for is_a, operand in ((True, op.a), (False, op.b)):
                if operand == access.buffer:
                    allowed = descriptor_spans(operand, is_a, plan_product(op), bounds)
                    spans = [span for span in spans if span in allowed]
    as_tiles = any(
        isinstance(a.op, tile.GemmOp | tile.ReadOp | tile.WriteOp)
        or enclosing(a.op, tile.ParallelOp)
        for a in found
    )
    if 0 in spans and (len(spans) == 1 or shape_of(root)[-2] % PATTERN_ROWS):
        return 0
    if 0 in spans and not as_tiles:
        spans = [0, *spans[:-1]]

    def copies_without_tma(span: int) -> int:
        layout = SharedLayout(shape_of(root), element_bytes(root), span)
        lost = 0
        for access in found:
            far = [value for value in access.op.operands if space_of(value) == "global"]
            if isinstance(access.op, tile.CopyOp | tile.TmaLoadOp | tile.TmaStoreOp) and far:
                window = window_of(far[0])
                if not broken_global_rules(window, bounds, stores=not access.writes):
                    lost += bool(
                        broken_shared_rules(window, window_of(access.buffer), layout, bounds)
                    )
        return lost

    if len(spans) == 1 or not target_of(found[0].op if found else root.owner).has_tma:
        return spans[0]
    return min(spans, key=copies_without_tma)
