"""Where the numbers in a buffer come from."""

from __future__ import annotations

from mlir import ir

from tilewright_ir import tile
from tilewright_ir.types import is_scalar, space_of

from .buffers import root_of, views_of
from .structure import Op, definer, users


def scalars_in(buffer: ir.Value) -> list[ir.Value]:
    """Those that the kernel puts into it, be it by way of tiles and other buffers."""
    found = [root_of(buffer)]
    for value in found:
        if space_of(value):
            sources = [x for view in views_of(value) for op in users(view) for x in _put(op, view)]
        else:
            op = None if is_scalar(value) else definer(value)
            sources = [] if op is None else list(op.operands)
        found += (x for x in dict.fromkeys(map(root_of, sources)) if x not in found)
    return [value for value in found if is_scalar(value)]


def _put(op: Op, buffer: ir.Value) -> list[ir.Value]:
    if isinstance(op, tile.AtomicOp):
        return list(op.values)
    writes = isinstance(op, tile.StoreOp | tile.WriteOp | tile.CopyOp) and op.operands[1] == buffer
    return [op.operands[0]] if writes else []
