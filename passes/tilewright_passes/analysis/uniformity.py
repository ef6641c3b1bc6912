"""Which values can differ between the threads of a range."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from mlir import ir
from mlir.dialects import arith, scf
from numpy.typing import NDArray

from tilewright_ir import tile
from tilewright_ir.types import is_scalar, space_of

from .buffers import root_of, views_of
from .effects import accesses, is_effect_free
from .structure import (
    Op,
    Threads,
    ancestors,
    body,
    channels,
    controls,
    definer,
    int_of,
    parent,
    threads_inside,
    users,
    walk,
)

Values = NDArray[np.int64]

_MAX_DEPTH = 16
_SAME_IN_ALL_THREADS = ("tile.", "arith.", "math.", "scf.", "vector.", "llvm.call_intrinsic")
_OPERATORS: dict[str, Callable[..., Any]] = {
    "arith.addi": operator.add,
    "arith.subi": operator.sub,
    "arith.muli": operator.mul,
    "arith.andi": operator.and_,
    "arith.ori": operator.or_,
    "arith.xori": operator.xor,
    "arith.shli": operator.lshift,
    "arith.shrsi": operator.rshift,
    "arith.floordivsi": operator.floordiv,
    "tile.floormod": operator.mod,
    "arith.minsi": np.minimum,
    "arith.maxsi": np.maximum,
    "arith.select": np.where,
}
_COMPARISONS = {
    arith.CmpIPredicate.eq: operator.eq,
    arith.CmpIPredicate.ne: operator.ne,
    arith.CmpIPredicate.slt: operator.lt,
    arith.CmpIPredicate.sle: operator.le,
    arith.CmpIPredicate.sgt: operator.gt,
    arith.CmpIPredicate.sge: operator.ge,
}


def per_thread(value: ir.Value, threads: Threads) -> Values | None:
    """The value in each thread, if it is computed from the thread id and constants alone."""
    known: dict[ir.Value, Values | None] = {}

    def evaluate(value: ir.Value, depth: int) -> Values | None:
        if value not in known:
            known[value] = compute(value, depth)
        return known[value]

    def compute(value: ir.Value, depth: int) -> Values | None:
        op, number = definer(value), int_of(value)
        if number is not None:
            return np.full(threads.count, number, np.int64)
        if isinstance(op, tile.ThreadIdOp):
            return np.arange(threads.first, threads.last, dtype=np.int64)
        if op is None or depth == _MAX_DEPTH:
            return None
        function = _OPERATORS.get(op.operation.name)
        if isinstance(op, arith.CmpIOp):
            function = _COMPARISONS.get(arith.CmpIPredicate(op.predicate.value))
        if function is None or value.type not in map(ir.IntegerType.get_signless, (1, 32)):
            return None
        operands = [evaluate(operand, depth + 1) for operand in op.operands]
        if any(operand is None for operand in operands):
            return None
        with np.errstate(all="ignore"):
            result: Values = function(*operands).astype(np.int32).astype(np.int64)
        return result

    return evaluate(value, 0)


class Uniformity:
    """Divergence within each thread range of a kernel, worked out when first asked."""

    def __init__(self, kernel: tile.KernelOp) -> None:
        self._kernel = kernel
        self._divergent: dict[Threads, set[ir.Value]] = {}

    def varies(self, value: ir.Value, threads: Threads) -> bool:
        if threads not in self._divergent:
            self._divergent[threads] = _divergent_values(self._kernel, threads)
        return value in self._divergent[threads]

    def splits(self, op: Op, threads: Threads) -> bool:
        """Whether the threads may take different ways through the regions of `op`."""
        if isinstance(op, tile.ParallelOp | tile.ReduceOp):
            return True
        return any(self.varies(value, threads) for value in controls(op))

    def divergent_control(self, op: Op, threads: Threads) -> Op | None:
        """The outermost op around `op` that only some of the threads may enter."""
        around = [outer for outer in ancestors(op) if self.splits(outer, threads)]
        return around[-1] if around else None


def _divergent_values(kernel: tile.KernelOp, threads: Threads) -> set[ir.Value]:
    """Scalars, windows and local buffers that can differ. Tiles belong to the whole range."""
    divergent: set[ir.Value] = set()
    pending: list[ir.Value] = []

    def mark(*values: ir.Value) -> None:
        for value in values:
            if value in divergent or not (is_scalar(value) or space_of(value)):
                continue
            table = per_thread(value, threads) if is_scalar(value) else None
            if table is None or (table != table[0]).any():
                divergent.add(value)
                pending.append(value)

    def mark_region(op: Op) -> None:
        mark(*(target for channel in channels(op) for target in channel.targets))
        if isinstance(op, scf.ForOp):
            mark(op.induction_variable)
        for access in accesses(op, "local"):
            if access.writes:
                mark(*views_of(access.root))

    if threads.count == 1:
        return divergent
    for op in walk(kernel):
        if isinstance(op, tile.ParallelOp | tile.ReduceOp):
            mark(*body(op).arguments)
            mark_region(op)
        elif isinstance(op, tile.RoleOp):
            inside = threads_inside(op)
            if inside.overlaps(threads) and not inside.holds(threads):
                mark_region(op)
        elif isinstance(op, tile.ThreadIdOp) or _is_thread_specific(op):
            mark(*op.results)

    while pending:
        value = pending.pop()
        for user in users(value):
            flow = parent(user) if isinstance(user, _TERMINATORS) else user
            if value in controls(flow):
                mark_region(flow)
            if isinstance(user, tile.StoreOp) and space_of(user.buffer) == "local":
                mark(*views_of(root_of(user.buffer)))
            if flow.regions:
                mark(*(t for c in channels(flow) if value in c.source_values for t in c.targets))
            else:
                mark(*user.results)
    return divergent


_TERMINATORS = (scf.YieldOp, scf.ConditionOp, tile.YieldOp)


def _is_thread_specific(op: Op) -> bool:
    if isinstance(op, tile.AtomicOp):
        return bool(op.kind.value != "load")
    if op.operation.name.startswith(_SAME_IN_ALL_THREADS):
        return isinstance(op, tile.PtxOp)
    return op.operation.name != "nvvm.shfl.sync" and not (op.operands and is_effect_free(op))
