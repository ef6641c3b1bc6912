"""What values are computed from."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field

from mlir import ir
from mlir.dialects import scf

from tilewright_ir import tile
from tilewright_ir.types import is_tile, space_of

from .buffers import root_of
from .effects import changing_arguments, is_effect_free
from .structure import (
    Op,
    ancestors,
    carries,
    controls,
    identity,
    origin,
    parent,
    users,
    walk,
)


@dataclass
class Slice:
    """The ops that compute some values, and the control flow that decides when they run."""

    ops: dict[int, Op] = field(default_factory=dict)

    def __contains__(self, op: Op) -> bool:
        return identity(op) in self.ops

    def of_kind(self, kinds: type | tuple[type, ...]) -> list[Op]:
        return [op for op in self.ops.values() if isinstance(op, kinds)]

    @property
    def block_axes(self) -> set[int]:
        """The grid axes along which the values may differ."""
        return {op.axis.value for op in self.of_kind(tile.BlockIdOp)}


def backward_slice(values: Iterable[ir.Value], reaching: Iterable[Op] = ()) -> Slice:
    """What it takes to compute `values`, and to get to the ops `reaching` as often as they run."""
    found, seen, pending = Slice(), set(), list(values)

    def add(op: Op) -> None:
        if op not in found:
            found.ops[identity(op)] = op
            pending.extend(controls(op))

    for op in reaching:
        for outer in ancestors(op):
            add(outer)
    while pending:
        value = pending.pop()
        op = origin(value)
        if value in seen or isinstance(op, tile.KernelOp):
            continue
        seen.add(value)
        for outer in (op, *ancestors(op)):
            add(outer)
        if op.regions and not isinstance(op, tile.ParallelOp | tile.ReduceOp):
            pending += [v for c in carries(op) if value in c.targets for v in c.source_values]
        else:
            pending += op.operands
    return found


def is_repeatable(op: Op, changing: set[ir.Value]) -> bool:
    """Whether any thread of the block, at any time, gets the same from `op` as its own threads."""
    if isinstance(op, tile.WalkOp | tile.TicketOp):
        return True
    if isinstance(op, tile.LoadOp):
        return space_of(op.buffer) == "global" and root_of(op.buffer) not in changing
    if isinstance(op, tile.ThreadIdOp) or any(map(is_tile, (*op.operands, *op.results))):
        return op.operation.name.startswith("scf.")
    if op.regions:
        return op.operation.name.startswith("scf.")
    portable = op.operation.name.startswith(("tile.", "arith.", "math.", "llvm.call_intrinsic"))
    return portable and bool(is_effect_free(op))


def can_repeat(work: Slice, kernel: tile.KernelOp) -> bool:
    """Whether the warps of another role can compute all of it for themselves."""
    changing = changing_arguments(kernel)
    return all(is_repeatable(op, changing) for op in work.ops.values())


def product_tiles(kernel: tile.KernelOp) -> set[ir.Value]:
    """The results of gemms, and the tiles of their rank that are computed from them."""
    pending = [op.result for op in walk(kernel, tile.GemmOp)]
    found = set(pending)
    for value in pending:
        for user in users(value):
            ends_region = isinstance(user, scf.YieldOp | scf.ConditionOp | tile.YieldOp)
            flows = carries(parent(user) if ends_region else user)
            carried = [v for flow in flows if value in flow.source_values for v in flow.targets]
            for result in carried or user.results:
                if is_tile(result) and result.type.rank == value.type.rank and result not in found:
                    found.add(result)
                    pending.append(result)
    return found
