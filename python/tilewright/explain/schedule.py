"""Reads from scheduled IR what each role does, leaving out the scalar arithmetic."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from mlir import ir
from mlir.dialects import scf

from tilewright.explain.facts import Line
from tilewright_ir import _native, tile
from tilewright_ir.attributes import WORK_LOOP
from tilewright_ir.diagnostics import spans
from tilewright_ir.types import space_of
from tilewright_passes.analysis.buffers import label_of
from tilewright_passes.analysis.structure import attribute, blocks, definer, ops, trip_count

_QUIET = ("tile.alloc", "tile.alloc_barriers", "tile.load", "tile.store", "tile.settle")
_KINDS = {
    "copy": ("tma_load", "tma_store", "async_copy", "copy", "read", "write"),
    "wait": ("wait", "mma_wait", "async_wait", "store_wait", "sync", "cluster_sync"),
    "signal": ("arrive",),
}


@dataclass(frozen=True)
class Step:
    kind: str
    """`role`, `loop` or `branch`, which have steps; else `copy`, `product`, `wait`, `signal` or
    `compute`."""
    text: str
    line: Line | None
    barrier: str | None = None
    steps: tuple[Step, ...] = ()


def steps_of(op: ir.OpView) -> tuple[Step, ...]:
    """Those within a kernel or another op with regions. One that repeats is listed once."""
    found = [step for block in blocks(op) for inner in ops(block) for step in _read(inner)]
    return tuple(step for index, step in enumerate(found) if found[index - 1 : index] != [step])


def _read(op: ir.OpView) -> Iterator[Step]:
    line = Line.of(spans(op.location))
    if isinstance(op, tile.RoleOp | scf.ForOp | scf.WhileOp | scf.IfOp):
        if steps := steps_of(op):
            yield Step(*_heading(op), line, None, steps)
    elif isinstance(op, tile.ParallelOp):
        yield Step("compute", "elementwise", line)
    elif isinstance(op, tile.ReduceOp):
        yield Step("compute", "reduce", line)
    elif op.name.startswith("tile.") and op.name not in _QUIET and _acts(op):
        name = op.name.removeprefix("tile.")
        kind = next((kind for kind, names in _KINDS.items() if name in names), "compute")
        kind = "product" if "gemm" in name else "wait" if name.endswith("wait") else kind
        owners = (definer(value) for value in op.operands)
        barrier = next((o.label.value for o in owners if isinstance(o, tile.AllocBarriersOp)), None)
        labels = [label_of(value) for value in op.operands if space_of(value)]
        if isinstance(op, tile.WriteOp):
            labels.reverse()  # Its staging buffer comes after its target.
        count = attribute(op, "pending", attribute(op, "count"))
        detail = (" → " if kind == "copy" else ", ").join(labels) or barrier or ""
        words = (
            (attribute(op, "via") if kind == "product" else None) or name.replace("_", " "),
            detail,
        )
        yield Step(
            kind, " ".join(map(str, [*words, *[count] * (count is not None)])), line, barrier
        )


def _acts(op: ir.OpView) -> bool:
    return isinstance(op, tile.GemmOp) or not _native.is_effect_free(op.operation)


def _heading(op: ir.OpView) -> tuple[str, str]:
    if isinstance(op, tile.RoleOp):
        return "role", f"threads {op.first.value} to {op.last.value - 1}"
    if isinstance(op, scf.IfOp):
        return "branch", "under a condition"
    if WORK_LOOP in op.attributes:
        return "loop", "for each block of the grid"
    trips = trip_count(op) if isinstance(op, scf.ForOp) else None
    return "loop", "loop" if trips is None else f"{trips} times"
