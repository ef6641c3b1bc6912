"""Separates the part of a condition that picks threads from the part that the block shares."""

from __future__ import annotations

from functools import reduce

import numpy as np
from mlir import ir
from mlir.dialects import arith, scf
from numpy.typing import NDArray

from tilewright_ir import tile

from ...analysis.effects import is_collective, is_effect_free
from ...analysis.expressions import conjuncts
from ...analysis.structure import Op, ops, threads_of, walk
from ...analysis.tables import per_thread
from ...base import KernelPass
from ...edit import before, clone_body, move_to_end

Mask = NDArray[np.bool_]
_MAX_COPIED_OPS = 2048


class SplitConditions(KernelPass):
    """Nests `if rank == 0 and thread < 64` as two branches, so that the outer can become a role.

    It takes a branch with collective ops and no results, whose condition joins tests of thread ids
    with others. The inner branch gets a copy of the other side, if its threads have work there.

    Before:

        tile.kernel @k(%leads: i1) threads(128) grid(1) {
          %c64 = arith.constant 64 : i32
          %t = tile.thread_id
          %low = arith.cmpi slt, %t, %c64 : i32
          %both = arith.andi %leads, %low : i1
          scf.if %both { tile.sync }
        }

    After:

        scf.if %low { scf.if %leads { tile.sync } }
    """

    name = "tile-split-conditions"

    def apply(self, kernel: tile.KernelOp) -> None:
        for branch in reversed(walk(kernel, scf.IfOp)):
            if len(conjuncts(branch.condition)) < 2 or branch.results:
                continue
            by_id, others, taken = _split_terms(branch)
            if not (by_id and others and any(map(is_collective, walk(branch)))):
                continue
            copies = _has_work(branch.else_block, taken)
            if not copies or len(walk(branch)) <= _MAX_COPIED_OPS:
                _nest(branch, by_id, others, copies)


def _split_terms(branch: Op) -> tuple[list[ir.Value], list[ir.Value], Mask]:
    """The tests of thread ids, the other tests, and the threads that pass the former."""
    by_id, others, threads = [], [], threads_of(branch)
    taken = np.ones(threads.count, np.bool_)
    for term in conjuncts(branch.condition):
        if (table := per_thread(term, threads)) is None:
            others.append(term)
        else:
            by_id.append(term)
            taken &= table != 0
    return by_id, others, taken


def _has_work(block: ir.Block | None, threads: Mask) -> bool:
    def concerns(op: Op) -> bool:
        if isinstance(op, scf.IfOp) and not (_split_terms(op)[2] & threads).any():
            return _has_work(op.else_block, threads)
        return not is_effect_free(op)

    return block is not None and any(map(concerns, ops(block)[:-1]))


def _nest(branch: Op, by_id: list[ir.Value], others: list[ir.Value], copies: bool) -> None:
    *statements, end = ops(branch.then_block)
    with before(branch):
        branch.operands[0] = reduce(arith.andi, by_id)
    with before(end), branch.location:
        inner = scf.IfOp(reduce(arith.andi, others), has_else=copies)
        with ir.InsertionPoint(inner.then_block):
            scf.YieldOp([])
        if copies:
            with ir.InsertionPoint(inner.else_block):
                scf.YieldOp(clone_body(branch.else_block, {}))
    move_to_end(statements, inner.then_block)
