"""Tells each operation of a warp which lanes are there to take part."""

from __future__ import annotations

from mlir import ir
from mlir.dialects import arith, nvvm, scf

from tilewright_ir import tile
from tilewright_ir.builders import constant, enum_attr
from tilewright_ir.targets import WARP_THREADS
from tilewright_ir.types import integer

from ...analysis.structure import (
    Op,
    Threads,
    block_of,
    body,
    int_of,
    terminator,
    threads_inside,
    threads_of,
    walk,
)
from ...analysis.uniformity import WARP_OPS, Uniformity, lanes_of, mask_operand, warps_of
from ...base import KernelPass
from ...edit import at_start, before, variable

_ALL = -1
_ORDER = arith.CmpIPredicate


class MaskLanes(KernelPass):
    """Narrows a mask of all lanes to those that reach the shuffle, vote, reduction or barrier.

    Lanes are absent from the last warp of a block, from a role, and from a branch or a loop on
    which a warp disagrees. A vote at each such fork says which go on.

    Before:

        tile.kernel @k(%x: i32) threads(16) grid(1) {
          %all = arith.constant -1 : i32
          %sum = tile.warp_reduce "add" %x in %all : i32
        }

    After:

        %lanes = arith.constant 65535
        %sum = tile.warp_reduce "add" %x in %lanes
    """

    name = "tile-mask-lanes"

    def apply(self, kernel: tile.KernelOp) -> None:
        lanes = _Lanes(kernel)
        for op in walk(kernel, WARP_OPS):
            number = mask_operand(op)
            is_default = int_of(op.operands[number]) == _ALL
            if is_default and (present := lanes.inside(block_of(op))) is not None:
                op.operands[number] = present


class _Lanes:
    def __init__(self, kernel: tile.KernelOp) -> None:
        self._uniformity = Uniformity(kernel)
        self._masks: dict[ir.Block, ir.Value | None] = {}

    def inside(self, block: ir.Block) -> ir.Value | None:
        """The lanes of this thread's warp that run `block` with it, or None for all."""
        if block not in self._masks:
            op = block.owner
            outer = None if isinstance(op, tile.KernelOp) else self.inside(block_of(op))
            if isinstance(op, tile.KernelOp | tile.RoleOp):
                with at_start(op):
                    masks = [_in_range(threads_inside(op), outer)]
            elif self._splits_a_warp(op):
                with before(op):
                    masks = _FORKS[type(op)](op, constant(_ALL) if outer is None else outer)
            else:
                masks = [outer] * len(op.regions)
            for region, mask in zip(op.regions, masks, strict=True):
                self._masks.update(dict.fromkeys(region.blocks, mask))
        return self._masks[block]

    def _splits_a_warp(self, op: Op) -> bool:
        threads = threads_of(op)
        return self._uniformity.splits(op, threads) and any(
            self._uniformity.splits(op, warp) for warp in warps_of(threads)
        )


def _in_range(threads: Threads, outer: ir.Value | None) -> ir.Value | None:
    short = [warp for warp in warps_of(threads) if warp.count < WARP_THREADS]
    if not short:
        return outer
    mask = constant(_ALL)
    for warp in short:
        number = arith.floordivsi(tile.thread_id(), constant(WARP_THREADS))
        is_here = arith.cmpi(_ORDER.eq, number, constant(warp.first // WARP_THREADS))
        lanes = constant(lanes_of(warp))
        mask = lanes if warp == threads else arith.select(is_here, lanes, mask)
    return mask if outer is None else arith.andi(mask, outer)


def _ballot(lanes: ir.Value, condition: ir.Value) -> ir.Value:
    kind = enum_attr("VoteSyncKindAttr", "ballot")
    return nvvm.VoteSyncOp(integer(32), lanes, condition, kind).result


def _in_branch(branch: scf.IfOp, lanes: ir.Value) -> list[ir.Value | None]:
    taken = _ballot(lanes, branch.condition)
    return [taken, arith.xori(lanes, taken)]


def _in_for(loop: scf.ForOp, lanes: ir.Value) -> list[ir.Value | None]:
    enters = arith.cmpi(_ORDER.slt, loop.lowerBound, loop.upperBound)
    staying = variable("lanes", lanes.type, _ballot(lanes, enters))
    with at_start(loop):
        present = tile.load(staying, [])
    with before(terminator(body(loop))):
        left = arith.subi(loop.upperBound, loop.induction_variable)
        tile.store(_ballot(present, arith.cmpi(_ORDER.ugt, left, loop.step)), staying, [])
    return [present]


def _in_while(loop: scf.WhileOp, lanes: ir.Value) -> list[ir.Value | None]:
    staying, masks = variable("lanes", lanes.type, lanes), []
    for region in range(2):
        with at_start(loop, region):
            masks.append(tile.load(staying, []))
    with before(test := terminator(body(loop))):
        tile.store(_ballot(masks[0], test.operands[0]), staying, [])
    return masks


_FORKS = {scf.IfOp: _in_branch, scf.ForOp: _in_for, scf.WhileOp: _in_while}
