"""Builders for the ops that have regions, and for constants."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from mlir import ir
from mlir.dialects import _nvvm_enum_gen, arith  # noqa: F401  The first registers builders.

from .dialects import tile
from .layout import Layout
from .types import element_of, integer, layout_attr, shape_of, tile_type

DimMap = Sequence[int]
"""For each dimension of a tile, the loop dimension that indexes it, or -1."""


def constant(value: int | float, scalar: ir.Type | None = None) -> ir.Value:
    """A constant of type `scalar`, by default i32. Integers wrap."""
    scalar = integer(32) if scalar is None else scalar
    return arith.ConstantOp(scalar, constant_attr(value, scalar)).result


def constant_attr(value: int | float, scalar: ir.Type) -> ir.Attribute:
    if isinstance(scalar, ir.FloatType):
        return ir.FloatAttr.get_unchecked(scalar, value)
    half = 1 << (63 if isinstance(scalar, ir.IndexType) else scalar.width - 1)
    return ir.IntegerAttr.get(scalar, (int(value) + half) % (2 * half) - half)


def enum_attr(kind: str, case: str) -> ir.Attribute:
    """One case of an enumeration of `arith` or `nvvm`, by their names in upstream's TableGen."""
    return ir.AttrBuilder.get(kind)(case, context=None)


def empty_parallel(
    shape: Sequence[int],
    inputs: Sequence[tuple[ir.Value, DimMap]] = (),
    outputs: Sequence[tuple[ir.Type, DimMap]] = (),
    layout: Layout | None = None,
) -> tile.ParallelOp:
    """A `tile.parallel` whose block has its arguments but no ops, not even the yield."""
    maps = [ir.DenseI64ArrayAttr.get(list(dims)) for _, dims in (*inputs, *outputs)]
    op = tile.ParallelOp(
        [result for result, _ in outputs],
        [value for value, _ in inputs],
        list(shape),
        ir.ArrayAttr.get(maps),
        layout=None if layout is None else layout_attr(layout),
    )
    op.region.blocks.append(*[integer(32)] * len(shape), *(element_of(v) for v, _ in inputs))
    return op


def elementwise(result: ir.Type, body: Callable[..., ir.Value], *tiles: ir.Value) -> ir.Value:
    """The tile of `result` elements that `body` computes from those of equally shaped tiles."""
    shape = shape_of(tiles[0])
    dims = range(len(shape))
    op = empty_parallel(shape, [(t, dims) for t in tiles], [(tile_type(shape, result), dims)])
    block = op.region.blocks[0]
    with ir.InsertionPoint(block):
        tile.yield_([body(*list(block.arguments)[len(shape) :])])
    return op.results[0]


def reduction(
    tiles: Sequence[ir.Value],
    identities: Sequence[ir.Value],
    axis: int,
    combine: Callable[[list[ir.Value], list[ir.Value]], Sequence[ir.Value]],
) -> list[ir.Value]:
    """Reduces `tiles` together along `axis`; `combine` takes two tuples of their elements."""
    elements = [element_of(t) for t in tiles]
    shape = [size for dim, size in enumerate(shape_of(tiles[0])) if dim != axis]
    op = tile.ReduceOp([tile_type(shape, e) for e in elements], tiles, identities, axis)
    block = op.region.blocks.append(*elements, *elements)
    arguments = list(block.arguments)
    with ir.InsertionPoint(block):
        tile.yield_(combine(arguments[: len(tiles)], arguments[len(tiles) :]))
    return list(op.results)
