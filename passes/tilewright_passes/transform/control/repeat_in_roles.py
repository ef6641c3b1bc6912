"""Gives each role its own copy of the tiles that it computes from no memory."""

from __future__ import annotations

from mlir import ir

from tilewright_ir import tile
from tilewright_ir.types import is_tile

from ...analysis.effects import is_effect_free
from ...analysis.structure import (
    Op,
    definer,
    enclosing,
    identity,
    is_defined_in,
    is_same,
    operands_within,
    threads_inside,
    threads_of,
    walk,
)
from ...base import KernelPass
from ...edit import at_start, clone, erase_dead


class RepeatInRoles(KernelPass):
    """Computes again inside a role each tile that it takes from a wider range of threads.

    `cse` knows nothing of thread ranges, and so replaces a role's tile of indices or masks with an
    equal one made outside. The threads that skip the role hold part of that one.

    Before:

        tile.kernel @k(%x: !tile.global<64xi32>) threads(64) grid(1) {
          %v = tile.parallel (%i) in [64] outs([%i] : tensor<64xi32>) { tile.yield %i : i32 }
          tile.role 0 to 32 { tile.write %v to %x : tensor<64xi32>, !tile.global<64xi32> }
        }

    After:

        tile.role 0 to 32 {
          %own = tile.parallel (%i) in [64]
          tile.write %own to %x
    """

    name = "tile-repeat-in-roles"

    def apply(self, kernel: tile.KernelOp) -> None:
        repeated = [_repeat(role) for role in walk(kernel, tile.RoleOp)]
        if any(repeated):
            erase_dead(kernel)


def _repeat(role: tile.RoleOp) -> bool:
    copies: dict[ir.Value, ir.Value] = {}
    # One element can be read from any range.
    users = [op for op in walk(role) if not isinstance(op, tile.ExtractOp)]
    with at_start(role):
        for user in (op for op in users if is_same(enclosing(op, tile.RoleOp), role)):
            for number, value in enumerate(user.operands):
                if not is_tile(value) or is_defined_in(value, role):
                    continue
                makers = _makers(value)
                if not makers or threads_of(makers[-1]) == threads_inside(role):
                    continue
                if all(isinstance(op, tile.SplatOp | tile.UndefOp | tile.NameOp) for op in makers):
                    continue
                for op in makers:
                    if op.results[0] not in copies:
                        clone(op, copies)
                user.operands[number] = copies[value]
    return bool(copies)


def _makers(value: ir.Value) -> list[Op]:
    """The ops that make a tile from scalars, each after its sources. Empty if it takes more."""
    done: dict[int, Op] = {}
    stack = [(definer(value), False)]
    while stack:
        op, has_sources = stack.pop()
        if op is None or not is_effect_free(op) or walk(op, tile.RoleOp):
            return []
        if has_sources:
            done.setdefault(identity(op), op)
        elif identity(op) not in done:
            sources = [v for v in operands_within(op) if is_tile(v) and not is_defined_in(v, op)]
            stack += [(op, True), *((definer(source), False) for source in sources)]
    return list(done.values())
