"""Picks the instructions for each copy."""

from __future__ import annotations

from mlir import ir

from tilewright_ir import tile
from tilewright_ir.attributes import BULK
from tilewright_ir.diagnostics import KernelError, remark
from tilewright_ir.targets import WARP_THREADS
from tilewright_ir.types import space_of

from ...analysis.affine import Bounds
from ...analysis.buffers import shared_layout, window_of
from ...analysis.structure import Op, attribute, is_disabled, target_of, threads_of, walk
from ...analysis.tma import broken_global_rules, broken_shared_rules, fits_bulk, starts_inside
from ...base import KernelPass
from ...edit import set_attribute

_COST_OF_THREADS = 0.05


class SelectCopies(KernelPass):
    """Sets `via` on each `tile.copy`: a bulk copy, else a tensor map, else the threads.

    It needs swizzles. A copy that must use TMA and cannot is an error that lists each broken rule.

    Before:

        tile.kernel @k(%x: !tile.global<64x64xf16> {tile.aligned}) threads(32) grid(1) {
          %s = tile.alloc "s" {swizzle = 128} : !tile.shared<64x64xf16>
          tile.copy %x to %s : !tile.global<64x64xf16>, !tile.shared<64x64xf16>
        }

    After:

        tile.copy %x to %s via "tma"
    """

    name = "tile-select-copies"

    def apply(self, kernel: tile.KernelOp) -> None:
        bounds = Bounds()
        for op in walk(kernel, tile.CopyOp | tile.TmaLoadOp | tile.TmaStoreOp):
            asked = attribute(op, "via") if isinstance(op, tile.CopyOp) else "tma"
            if asked == "threads":
                continue
            via, broken = _best_way(op, bounds, insists=asked is not None)
            if broken and asked is not None:
                way_out = "a plain T.copy takes any address, stride and size"
                raise KernelError(op.location, "TMA cannot make this copy", broken, way_out)
            if isinstance(op, tile.CopyOp):
                set_attribute(op, "via", via)
            elif via == "bulk":
                set_attribute(op, BULK)
            if not broken:
                remark(op, "copy", "one bulk copy" if via == "bulk" else "TMA, with a tensor map")
            elif {space_of(op.source), space_of(op.target)} == {"global", "shared"}:
                _decline(op, broken[0])


def _decline(copy: Op, reason: str) -> None:
    if not target_of(copy).has_tma:
        way_out, cost = "compile for sm_90a or later", 0.0
    elif is_disabled(copy, "tma"):
        way_out, cost = "take `tl.disable_tma_lower` out of `pass_configs`", _COST_OF_THREADS
    else:
        way_out = (
            "copy whole rows of a contiguous tensor, to a multiple of 8 rows of the buffer, with "
            "addresses, strides and starts that are multiples of 16 bytes"
        )
        cost = _COST_OF_THREADS
    text = f"the threads copy, because {reason}"
    remark(copy, "copy", text, taken=False, help=way_out, cost=cost)


def _best_way(op: Op, bounds: Bounds, insists: bool) -> tuple[str, list[str]]:
    """The instructions, and why TMA is ruled out if it is."""
    sides: dict[str | None, ir.Value] = {space_of(v): v for v in (op.source, op.target)}
    if set(sides) != {"global", "shared"}:
        return "threads", ["it is not between global and shared memory"]
    if not target_of(op).has_tma:
        return "threads", [f"{target_of(op).name} has no TMA"]
    if is_disabled(op, "tma") and not insists:
        return "threads", ["TMA is turned off"]
    far, near = window_of(sides["global"]), window_of(sides["shared"])
    layout, stores = shared_layout(near.base), op.target == sides["global"]
    if fits_bulk(far, near, layout, bounds):
        return "bulk", []
    broken = broken_global_rules(far, bounds, stores)
    broken += broken_shared_rules(far, near, layout, bounds)
    if (
        stores
        and not insists
        and not threads_of(op).in_units_of(WARP_THREADS)
        and not starts_inside(far, bounds)
    ):
        broken.append("a TMA store cannot start at a negative position, and this one might")
    return ("threads" if broken else "tma"), broken
