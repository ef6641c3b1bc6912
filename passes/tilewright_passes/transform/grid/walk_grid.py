"""Maps the blocks that are launched to the logical grid."""

from __future__ import annotations

import math
from dataclasses import dataclass

from mlir import ir
from mlir.dialects import arith, scf

from tilewright_ir import tile
from tilewright_ir.builders import constant
from tilewright_ir.diagnostics import remark

from ...analysis.buffers import is_ring
from ...analysis.effects import accesses, orders_memory, talks_to_other_blocks
from ...analysis.fetches import inputs_of, size_bytes
from ...analysis.slices import backward_slice
from ...analysis.structure import (
    WORK_LOOP,
    Op,
    attribute,
    blocks,
    body,
    grid_of,
    in_authors_loop,
    ops,
    sm_count,
    walk,
)
from ...analysis.tcgen05 import PAIR
from ...base import KernelPass
from ...edit import at_start, before, move_to_end, replace, set_attribute, when
from ...limits import LARGE, USUAL_BLOCKS, USUAL_PLANE_BLOCKS
from .multicast import PAIR_AXIS
from .persist import LONGEST_LAST, PERSISTENT, UNEVEN_AXIS

_MAX_PANEL_BLOCKS = USUAL_PLANE_BLOCKS // USUAL_BLOCKS
"""So that a panel's area fits 32 bits."""


@dataclass(frozen=True)
class WalkGrid(KernelPass):
    """Replaces `tile.block_id` by the order in which the grid is best walked.

    Blocks that run together form a patch, so that they share their tiles in L2. Uneven work starts
    with the longest. A persistent block loops over the grid, and takes each long tile together with
    a short one, so that all finish together. The second block of a pair may lie beyond an odd grid:
    it then repeats its partner's loads and changes nothing.
    """

    name = "tile-walk-grid"

    def apply(self, kernel: tile.KernelOp) -> None:
        persistent = PERSISTENT in kernel.attributes
        if not persistent and (
            "tile.cluster" in kernel.attributes or talks_to_other_blocks(kernel)
        ):
            return
        indices, panel = walk(kernel, tile.BlockIdOp), _panel(kernel)
        statements = [op for op in ops(body(kernel)) if not (op.results and is_ring(op.results[0]))]
        if not statements or not (persistent or panel or LONGEST_LAST in kernel.attributes):
            return
        for ring in (op for op in ops(body(kernel)) if op not in statements):
            ring.move_before(statements[0])
        with before(statements[0]), kernel.location:
            sizes = [
                tile.grid_size(axis) if size is None else constant(size)
                for axis, size in enumerate(grid_of(kernel))
            ]
            if persistent:
                position = _loop_over_grid(kernel, statements, sizes, panel)
            else:
                position = _remap(kernel, sizes, panel)
        for op in indices:
            replace(op, [position[op.axis.value]])
        for name in (PAIR_AXIS, UNEVEN_AXIS, LONGEST_LAST, "tile.panel", "tile.panel_axis"):
            if name in kernel.attributes:
                del kernel.attributes[name]


@dataclass(frozen=True)
class _Panel:
    axis: int
    width: int


def _panel(kernel: tile.KernelOp) -> _Panel | None:
    """The author's panels, or those that make the patch of running blocks square in bytes."""
    grid = grid_of(kernel)
    if 1 in grid[:2] or UNEVEN_AXIS in kernel.attributes:
        return None
    if LARGE in kernel.attributes:  # Its steps may not fit 32 bits.
        return None
    if (width := attribute(kernel, "tile.panel")) is not None:
        axis = attribute(kernel, "tile.panel_axis", 0)
        return _Panel(axis, min(width, _MAX_PANEL_BLOCKS)) if width > 0 else None
    traffic = [0, 0]
    for fetch in filter(in_authors_loop, walk(kernel, tile.FetchOp)):
        axes = backward_slice(inputs_of(fetch)).block_axes - {2}
        if len(axes) == 1:
            traffic[min(axes)] += size_bytes(fetch)
    if not all(traffic):
        return None
    width = 2 ** max(round(math.log2(sm_count(kernel) * traffic[1] / traffic[0]) / 2), 1)
    if grid[0] is not None and grid[0] <= width:
        return None
    remark(
        kernel, "grid", f"the grid is walked in panels {width} blocks wide, to share tiles in L2"
    )
    return _Panel(0, width)


def _halved(size: ir.Value) -> ir.Value:
    return arith.ceildivsi(size, constant(2))


def _mirrored(index: ir.Value, size: ir.Value) -> ir.Value:
    return arith.subi(arith.subi(size, constant(1)), index)


def _clamped(index: ir.Value, size: ir.Value) -> ir.Value:
    """Also tells later analyses the range that a block index has."""
    return arith.maxsi(arith.minsi(index, arith.subi(size, constant(1))), constant(0))


def _in_plane(step: ir.Value, sizes: list[ir.Value], panel: _Panel | None) -> list[ir.Value]:
    """The first two coordinates of that step of a walk that turns round after each panel."""
    if panel is None:
        return [arith.remui(step, sizes[0]), arith.divui(step, sizes[0])]
    across, along, width = sizes[panel.axis], sizes[1 - panel.axis], constant(panel.width)
    area = arith.muli(width, along)
    number, rest = arith.divui(step, area), arith.remui(step, area)
    start = arith.muli(number, width)
    width = arith.minsi(width, arith.subi(across, start))
    row = arith.divui(rest, width)
    backwards = arith.trunci(ir.IntegerType.get_signless(1), number)
    position = [
        arith.addi(start, arith.remui(rest, width)),
        arith.select(backwards, _mirrored(row, along), row),
    ]
    return position[::-1] if panel.axis else position


def _remap(kernel: tile.KernelOp, sizes: list[ir.Value], panel: _Panel | None) -> list[ir.Value]:
    position = [tile.block_id(axis) for axis in range(3)]
    if panel is not None:
        step = arith.addi(arith.muli(position[1], sizes[0]), position[0])
        position[:2] = map(_clamped, _in_plane(step, sizes, panel), sizes)
    if LONGEST_LAST in kernel.attributes:
        axis = attribute(kernel, UNEVEN_AXIS)
        remark(kernel, "grid", f"axis {axis} runs backwards, so that the longest work starts first")
        position[axis] = _clamped(_mirrored(position[axis], sizes[axis]), sizes[axis])
    return position


def _work_loop(first: ir.Value, last: ir.Value, step: ir.Value, statements: list[Op]) -> scf.ForOp:
    loop = scf.ForOp(first, last, step)
    set_attribute(loop, WORK_LOOP)
    with ir.InsertionPoint(loop.body):
        scf.YieldOp([])
    move_to_end(statements, loop.body)
    return loop


def _loop_over_grid(
    kernel: tile.KernelOp, statements: list[Op], sizes: list[ir.Value], panel: _Panel | None
) -> list[ir.Value]:
    paired, uneven = attribute(kernel, PAIR_AXIS), attribute(kernel, UNEVEN_AXIS)
    units = [_halved(size) if axis in (paired, uneven) else size for axis, size in enumerate(sizes)]
    if panel is not None and panel.axis == paired:
        panel = _Panel(panel.axis, max(panel.width // PAIR, 1))
    plane = arith.muli(units[0], units[1])
    total = arith.muli(plane, units[2])
    loop = _work_loop(tile.worker_id(), total, tile.worker_count(), statements)
    with at_start(loop):
        step, layer = loop.induction_variable, constant(0)
        if grid_of(kernel)[2] != 1:
            step, layer = arith.remui(step, plane), arith.divui(step, plane)
        position = [*_in_plane(step, units, panel), layer]
        if paired is not None:
            own = arith.addi(arith.muli(position[paired], constant(PAIR)), tile.cluster_rank())
            position[paired] = own
            if (grid_of(kernel)[paired] or 1) % PAIR:
                real = arith.cmpi(arith.CmpIPredicate.slt, own, sizes[paired])
                statements = [_guarded(op, real) for op in statements]
        position = list(map(_clamped, position, sizes))
    if uneven is not None:
        remark(kernel, "grid", f"along axis {uneven}, each block takes the longest tile left, "
               "then the shortest")  # fmt: skip
        with before(statements[0]), kernel.location:
            near = position[uneven]
            far = _mirrored(near, sizes[uneven])
            alone = arith.cmpi(arith.CmpIPredicate.eq, near, far)
            count = arith.select(alone, constant(1), constant(2))
            halves = _work_loop(constant(0), count, constant(1), statements)
        with at_start(halves):
            first = arith.cmpi(arith.CmpIPredicate.eq, halves.induction_variable, constant(0))
            order = (far, near) if LONGEST_LAST in kernel.attributes else (near, far)
            position[uneven] = _clamped(arith.select(first, *order), sizes[uneven])
    return position


def _guarded(op: Op, real: ir.Value) -> Op:
    """Makes what `op` changes outside the block depend on `real`. Returns what now stands there."""
    for inner in [inner for block in blocks(op) for inner in ops(block)]:
        _guarded(inner, real)
    writes = not op.regions and any(access.writes for access in accesses(op, "global"))
    speaks = isinstance(op, tile.PrintOp | tile.AssertOp) and orders_memory(op)
    if not writes and not speaks:
        return op
    with before(op), when(real) as block:
        move_to_end([op], block)
    return block.owner
