"""Proves that the iterations of a finished loop touch different memory."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from mlir import ir

from .buffers import Cell, Size, Storage
from .scalars import Scalar, scalar
from .trace import Scope

_MAX_DEPTH = 32
_SCALAR_DIALECTS = ("arith.", "math.", "scf.", "llvm.")
_SCALAR_OPS = frozenset(
    f"tile.{name}" for name in ("load", "store", "atomic", "alloc", "floormod", "reinterpret")
)


def are_independent(loop: Scope, variable: Scalar, accesses: Sequence[tuple[Cell, bool]]) -> bool:
    """Whether each buffer that the loop writes is only used at one element of its own a trip.

    `accesses` holds each element that the body names, and whether it writes that element.
    """
    if not all(n.startswith(_SCALAR_DIALECTS) or n in _SCALAR_OPS for n in _op_names(loop.block)):
        return False
    written: dict[Storage, Cell] = {
        cell.storage.root: cell
        for cell, writes in accesses
        if writes and not _is_inside(cell.storage.root.scope, loop)
    }
    for cell, _ in accesses:
        if not _is_same(cell, written.get(cell.storage.root, cell)):
            return False
    return all(any(_slope(i, variable) for i in cell.indices) for cell in written.values())


def _op_names(block: ir.Block) -> Iterator[str]:
    for op in block.operations:
        yield op.operation.name
        for inner in (inner for region in op.regions for inner in region.blocks):
            yield from _op_names(inner)


def _is_inside(scope: Scope | None, loop: Scope) -> bool:
    while scope is not None and scope is not loop:
        scope = scope.parent
    return scope is loop


def _is_same(a: Cell, b: Cell) -> bool:
    forms = ([scalar(index).linear for index in cell.indices] for cell in (a, b))
    return a.storage is b.storage and next(forms) == next(forms)


def _slope(index: Size, variable: Scalar) -> int | None:
    """How far an index moves for each step of the variable, if that is one number."""
    slopes: dict[tuple[int, int], int | None] = {}

    def slope(value: Scalar, depth: int) -> int | None:
        if (key := (id(value), depth)) not in slopes:
            slopes[key] = derived(value, depth)
        return slopes[key]

    def derived(value: Scalar, depth: int) -> int | None:
        if value is variable or value.is_visible:
            return int(value is variable)
        if not value.operands or depth == _MAX_DEPTH:
            return None
        found = [slope(operand, depth + 1) for operand in value.operands]
        parts = [part for part in found if part is not None]
        if len(parts) < len(found) or not any(parts):
            return 0 if len(parts) == len(found) else None
        if value.operator in ("+", "-"):
            return parts[0] + (parts[1] if value.operator == "+" else -parts[1])
        factors = [x.number for x in value.operands if type(x.number) is int]
        return sum(parts) * factors[0] if value.operator == "*" and factors else None

    return slope(scalar(index), 0)
