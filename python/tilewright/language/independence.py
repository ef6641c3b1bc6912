"""Proves that the iterations of a finished loop touch different memory."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from mlir import ir

from tilewright_ir.linear import Atom

from .buffers import Cell, Element, Size, Storage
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
    return all(any(strides_along(cell, variable, accesses)) for cell in written.values())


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


def strides_along(
    cell: Cell, variable: Scalar, accesses: Sequence[tuple[Cell, bool]]
) -> list[int | None]:
    """The multiple of the variable that each index is, if the rest is the same in every trip."""
    written = {each.storage.root for each, writes in accesses if writes}
    verdicts: dict[int, bool] = {id(variable): False}
    steady: set[Atom] = set()
    indices = [scalar(index) for index in cell.indices]

    def is_steady(value: Scalar, depth: int) -> bool:
        if id(value) not in verdicts:
            operands: Sequence[Size] = value.operands
            is_computed = bool(operands)
            if isinstance(value, Element):
                operands, is_computed = value.cell.indices, value.cell.storage.root not in written
            if value.is_visible or depth == _MAX_DEPTH:
                operands, is_computed = (), False
            found = [is_steady(each, depth + 1) for each in operands if isinstance(each, Scalar)]
            verdicts[id(value)] = value.is_visible or (is_computed and all(found))
            if verdicts[id(value)]:
                steady.update(atom for atom, _ in value.linear.sum.terms)
        return verdicts[id(value)]

    def stride(index: Scalar) -> int | None:
        is_steady(index, 0)
        moving = {atom: factor for atom, factor in index.linear.sum.terms if atom not in steady}
        is_linear = not moving or list(moving) == [atom for atom, _ in variable.linear.sum.terms]
        return sum(moving.values()) if is_linear else None

    return list(map(stride, indices))
