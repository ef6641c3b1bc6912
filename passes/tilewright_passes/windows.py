"""Making windows on parts of other windows."""

from __future__ import annotations

from mlir import ir
from mlir.dialects import arith

from tilewright_ir import tile
from tilewright_ir.builders import constant
from tilewright_ir.types import buffer_type, element_of, space_of

from .analysis.buffers import window_of


def part_of(buffer: ir.Value, dim: int, offset: ir.Value, size: int) -> ir.Value:
    """Emits the window that has `size` elements from the i32 `offset` on, along `dim`."""
    window, space = window_of(buffer), space_of(buffer)
    assert space is not None
    start = [constant(0) if index is None else index for index in window.start]
    first = start[window.dims[dim]]
    step = offset if first.type == offset.type else arith.extsi(first.type, offset)
    start[window.dims[dim]] = arith.addi(first, step)
    shape = [size if number == dim else n for number, n in enumerate(window.shape)]
    kind = buffer_type(space, shape, element_of(buffer))
    return tile.slice(kind, window.base, start, list(window.dims))
