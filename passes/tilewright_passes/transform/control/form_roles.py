"""Branches on thread ids to roles."""

from __future__ import annotations

from itertools import pairwise

import numpy as np
from mlir import ir
from mlir.dialects import arith, scf

from tilewright_ir import tile
from tilewright_ir.builders import constant
from tilewright_ir.targets import WARP_THREADS
from tilewright_ir.types import is_tile

from ...analysis.effects import accesses, is_collective
from ...analysis.named_barriers import whole_block
from ...analysis.structure import Op, Threads, blocks, is_disabled, ops, threads_of, walk
from ...analysis.tables import per_thread
from ...base import KernelPass
from ...edit import before, clone_body, replace
from .promote import is_member


class FormRoles(KernelPass):
    """Turns an `scf.if` on ranges of thread ids into `tile.role` ops.

    A branch becomes roles if it holds collective ops, or if it writes memory and its threads can
    share a barrier. With the compiler's barriers off, a plain `tile.sync` is CUDA's: if roles that
    make up the block each have one, they meet there.

    Before:

        tile.kernel @k() threads(128) grid(1) {
          %t = tile.thread_id
          %c64 = arith.constant 64 : i32
          %low = arith.cmpi slt, %t, %c64 : i32
          scf.if %low { tile.sync } else { tile.print "high" }
        }

    After:

        tile.role 0 to 64 { tile.sync }
        tile.role 64 to 128 { tile.print "high" }
    """

    name = "tile-form-roles"

    def apply(self, kernel: tile.KernelOp) -> None:
        _form_roles_in(kernel)
        if is_disabled(kernel, "barriers"):
            _meet_across_roles(kernel)


def _meet_across_roles(kernel: tile.KernelOp) -> None:
    block = whole_block(kernel)
    plain = [op for op in walk(kernel, tile.SyncOp) if op.id is None and threads_of(op) != block]
    ranges = set(map(threads_of, plain))
    if len({n for each in ranges for n in range(each.first, each.last)}) == block.count:
        for op in plain:
            with before(op):
                tile.SyncOp(id=constant(0), count=-(-block.count // WARP_THREADS) * WARP_THREADS)
            op.erase()


def _form_roles_in(outer: Op) -> None:
    for op in (op for block in blocks(outer) for op in ops(block)):
        if isinstance(op, tile.ParallelOp):
            continue
        for inner in _as_roles(op) if isinstance(op, scf.IfOp) else [op]:
            _form_roles_in(inner)


def _as_roles(branch: scf.IfOp) -> list[Op]:
    """The ops that now stand for `branch`."""
    threads = threads_of(branch)
    taken = per_thread(branch.condition, threads)
    collective = any(map(is_collective, walk(branch)))
    writes = any(access.writes for access in accesses(branch, "shared", "global", "fragment"))
    if taken is None or not (collective or writes) or any(map(is_tile, branch.results)):
        return [branch]
    edges = [0, *(int(i) + 1 for i in np.flatnonzero(np.diff(taken))), threads.count]
    sides = (branch.else_block, branch.then_block)
    parts = [
        (Threads(threads.first + start, threads.first + end), block)
        for start, end in pairwise(edges)
        if (block := sides[int(taken[start])]) is not None
    ]
    if len(edges) > 4 or not (collective or all(can_sync(part) for part, _ in parts)):
        return [branch]
    roles: list[Op] = []
    results: list[ir.Value] = []
    with before(branch):
        for part, block in parts:
            role = tile.RoleOp([result.type for result in branch.results], part.first, part.last)
            with ir.InsertionPoint(role.region.blocks.append()):
                tile.yield_(clone_body(block, {}))
            merged = [arith.select(is_member(role), *pair) for pair in zip(role.results, results)]  # noqa: B905
            results = merged or list(role.results)
            roles.append(role)
    replace(branch, results)
    return roles


def can_sync(threads: Threads) -> bool:
    """Whether the hardware has a barrier for exactly these threads, short of the whole block."""
    one_warp = threads.first // WARP_THREADS == (threads.last - 1) // WARP_THREADS
    return one_warp or threads.in_units_of(WARP_THREADS)
