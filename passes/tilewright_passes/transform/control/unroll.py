"""Decides which loops are unrolled, and unrolls those where that changes what tile ops can do."""

from __future__ import annotations

from dataclasses import dataclass

from mlir.dialects import arith, scf

from tilewright_ir import tile
from tilewright_ir.attributes import UNROLL, VECTORIZED
from tilewright_ir.builders import constant
from tilewright_ir.diagnostics import remark
from tilewright_ir.types import space_of

from ...analysis.buffers import root_of
from ...analysis.code_size import is_marked, may_be_registers, points_held, unrolled_size
from ...analysis.effects import ELEMENT_OPS, is_collective
from ...analysis.fragments import is_held_whole, is_reducer
from ...analysis.structure import (
    LOOPS,
    ancestors,
    body,
    definer,
    enclosing,
    identity,
    int_of,
    is_defined_in,
    trip_count,
    users,
    walk,
)
from ...base import KernelPass
from ...edit import before, clone_body, replace, set_attribute

_STORE_COST = 48
"""In instructions. LLVM compares each store with the accesses around it."""
_COLLECTIVE_COST = 96
"""On top of its elements. It may bring barriers, descriptors and waits."""
_FREE_COST = 1024
"""A loop that costs no more is unrolled however many others are."""


@dataclass(frozen=True)
class Unroll(KernelPass):
    """Unrolls loops of constant length where that makes indices or choices constant.

    These are loops marked `tile.unroll` that hold collective ops, and loops that index a small
    reducer, or a fragment which every thread holds whole. Other marked loops are left to LLVM, and
    one that indexes a small local buffer gets the mark.

    Inner loops come first. A loop stays, and loses its marks, if this pass would make more than
    `max_ops` of it, or if its code would cost more than `max_cost` instructions. It may cost twice
    that if it indexes registers, and all loops together four times that. Around a loop that stays,
    only those that index registers or are cheap are unrolled.

    Before:

        tile.kernel @k(%v: f32) threads(32) grid(1) {
          %c0 = arith.constant 0 : i32
          %c1 = arith.constant 1 : i32
          %c2 = arith.constant 2 : i32
          %f = tile.alloc "f" : !tile.fragment<2xf32>
          scf.for %k = %c0 to %c2 step %c1 : i32 { tile.store %v, %f[%k] : !tile.fragment<2xf32> }
        }

    After:

        tile.store %v, %f[%c0]
        tile.store %v, %f[%c1]
    """

    name = "tile-unroll"
    max_ops: int = 4096
    max_cost: int = 32768

    def apply(self, kernel: tile.KernelOp) -> None:
        allowance = 4 * self.max_cost
        kept: set[int] = set()
        for loop in reversed(walk(kernel, scf.ForOp)):
            if not (trips := trip_count(loop)):
                continue
            inside, parallel = walk(loop), enclosing(loop, tile.ParallelOp)
            collective = sum(map(is_collective, inside))
            is_ours = parallel is None and (
                UNROLL in loop.attributes or _chooses_totals(loop)
                if collective
                else _indexes_fragment(loop)
            )
            # C++ is compiled for each call, and sees only the constants that are known by then.
            is_ours |= bool(walk(loop, tile.CallOp)) and (
                is_marked(loop) or _indexes_registers(loop)
            )
            is_asked = is_ours or is_marked(loop)
            if not is_asked and (collective or not _indexes_registers(loop, "local")):
                continue
            size = unrolled_size(loop)
            if parallel is not None:
                size = size.in_lockstep(points_held(parallel))
            cost = size.instructions + _STORE_COST * size.stores
            cost += _COLLECTIVE_COST * collective * trips
            if not is_asked:
                if cost <= min(self.max_cost, allowance):
                    allowance -= cost - cost // trips
                    set_attribute(loop, UNROLL)
                continue
            if _indexes_registers(loop):
                most = 2 * self.max_cost
            else:
                most = self.max_cost if kept.isdisjoint(map(identity, inside)) else 0
            is_long = is_ours and trips * len(inside) > self.max_ops
            if is_long or (trips > 1 and cost > max(min(most, allowance), _FREE_COST)):
                kept.add(identity(loop))
                _keep(loop, trips)
                continue
            allowance -= cost - cost // trips
            if is_ours:
                unroll(loop, trips)


def _keep(loop: scf.ForOp, trips: int) -> None:
    way_out = "make the loop shorter, or unroll only a short inner part of it"
    text = f"{trips} iterations are too many to unroll"
    # What the loop indexes may have to leave the registers.
    remark(
        loop,
        "schedule",
        text,
        taken=False,
        help=way_out,
        cost=0.2 if _indexes_fragment(loop) else 0.02,
    )
    for mark in (UNROLL, VECTORIZED):
        if mark in loop.attributes:
            del loop.attributes[mark]


def unroll(loop: scf.ForOp, trips: int) -> None:
    first, step = int_of(loop.lowerBound), int_of(loop.step)
    assert first is not None and step is not None
    carried = list(loop.initArgs)
    with before(loop):
        for trip in range(trips):
            index = constant(first + trip * step, loop.step.type)
            values = dict(zip(body(loop).arguments, [index, *carried], strict=True))
            carried = clone_body(body(loop), values)
    replace(loop, carried)


def _indexes_fragment(loop: scf.ForOp) -> bool:
    return any(
        space_of(op.buffer) == "fragment"
        and is_held_whole(root_of(op.buffer))
        and not all(isinstance(definer(index), arith.ConstantOp) for index in op.indices)
        for op in walk(loop, ELEMENT_OPS)
    )


def _chooses_totals(loop: scf.ForOp) -> bool:
    """Whether it steps through a small reducer that a loop around it goes on contributing to.

    Only the reduction of a known element can wait for the end of that loop.
    """
    if any(is_collective(op) for op in walk(loop) if not isinstance(op, tile.ParallelOp)):
        return False
    outer = [each for each in ancestors(loop) if isinstance(each, LOOPS)]
    for store in users(loop.induction_variable, tile.StoreOp):
        root = root_of(store.buffer)
        if is_reducer(root) and is_held_whole(root):
            others = (o for o in outer if set(body(o).arguments).isdisjoint(store.indices))
            if any(not is_defined_in(root, each) for each in others):
                return True
    return False


def _indexes_registers(loop: scf.ForOp, space: str | None = None) -> bool:
    """Whether a buffer can stay in registers only if the loop's variable is constant."""
    pending, seen = [loop.induction_variable], set()
    while pending:
        value = pending.pop()
        for op in users(value):
            if not isinstance(op, (*ELEMENT_OPS, tile.AddressOp)):
                pending += (result for result in op.results if result not in seen)
                seen.update(op.results)
            elif space not in (None, space_of(op.buffer)):
                continue
            elif value in op.indices and may_be_registers(op.buffer):
                return True
    return False
