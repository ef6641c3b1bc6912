"""Tile values: what lies between reading a buffer as a whole and writing one."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from mlir import ir

from tilewright_ir.builders import empty_parallel
from tilewright_ir.targets import MAX_THREAD_REGISTERS
from tilewright_ir.types import tile_type

from .buffers import Buffer, Shape
from .casts import cast
from .dtypes import DType, int32
from .scalars import Scalar
from .trace import current


@dataclass(frozen=True)
class Tile:
    value: ir.Value
    shape: Shape
    dtype: DType

    @staticmethod
    def read(buffer: Buffer) -> Tile:
        shape, dtype = buffer.static_shape("this operation"), buffer.dtype.stored
        op = current().effect("tile.read", [buffer.value], [tile_type(shape, dtype.mlir())])
        return Tile(op.result, shape, dtype)

    @staticmethod
    def splat(value: Any, shape: Shape, dtype: DType) -> Tile:
        number, kind = cast(value, dtype), tile_type(shape, dtype.mlir())
        return Tile(current().value("tile.splat", [number.value], kind), shape, number.dtype)

    def write(self, buffer: Buffer, accumulate: bool = False) -> None:
        """The shapes may differ in dimensions of size one."""
        tile = self.converted(buffer.dtype, buffer.static_shape("this operation"))
        attributes = {"accumulate": accumulate}
        current().effect("tile.write", [tile.value, buffer.value], attributes=attributes)

    def converted(self, dtype: DType, shape: Shape | None = None) -> Tile:
        """Cast to a type, and with dimensions of size one added or dropped to give a shape."""
        shape = self.shape if shape is None else shape
        if shape == self.shape and dtype.stored is self.dtype:
            return self
        return mapped(lambda x: x, dtype, self, shape=shape)


def squeeze(shape: Sequence[Any]) -> tuple[Any, ...]:
    return tuple(size for size in shape if not (isinstance(size, int) and size == 1))


@contextmanager
def _scalar_body(op: ir.Operation, block: ir.Block) -> Iterator[None]:
    trace = current()
    with trace.inside(trace.new_scope(op, block, None)):
        yield


def mapped(
    function: Callable[..., Any],
    dtype: DType,
    *tiles: Tile,
    shape: Shape | None = None,
    indexed: bool = False,
) -> Tile:
    """The tile that `function` computes from the elements of `tiles`.

    Their shapes agree with `shape` but for dimensions of size one. If `indexed`, the function
    first gets the position.
    """
    trace, dtype = current(), dtype.stored
    shape = tiles[0].shape if shape is None else shape
    extents = shape or (1,)

    def loop_dims(own: Shape) -> list[int]:
        if own == extents:
            return list(range(len(own)))
        long = (dim for dim, size in enumerate(extents) if size != 1)
        return [-1 if size == 1 else next(long) for size in own]

    with trace.building():
        inputs = [(tile.value, loop_dims(tile.shape)) for tile in tiles]
        op = empty_parallel(extents, inputs, [(tile_type(shape, dtype.mlir()), loop_dims(shape))])
    block = op.region.blocks[0]
    arguments = list(block.arguments)
    with _scalar_body(op.operation, block):
        position = [[Scalar(int32, index) for index in arguments[: len(shape)]]] * indexed
        values = zip(tiles, arguments[len(extents) :], strict=True)
        result = function(*position, *(Scalar(tile.dtype, value) for tile, value in values))
        trace.effect("tile.yield", [cast(result, dtype).value])
    return Tile(op.results[0], shape, dtype)


def reduced(
    tiles: Sequence[Tile],
    identities: Sequence[Any],
    axis: int,
    combine: Callable[[list[Scalar], list[Scalar]], Sequence[Any]],
) -> list[Tile]:
    """Reduces `tiles` together along `axis`. `combine` takes two tuples of their elements."""
    trace, dtypes = current(), [tile.dtype for tile in tiles]
    shape = tiles[0].shape[:axis] + tiles[0].shape[axis + 1 :]
    firsts = [cast(number, dtype).value for number, dtype in zip(identities, dtypes, strict=True)]
    results = [tile_type(shape, dtype.mlir()) for dtype in dtypes]
    operands = [tile.value for tile in tiles] + firsts
    op = trace.effect("tile.reduce", operands, results, 1, {"axis": axis})
    block = op.regions[0].blocks.append(*[dtype.mlir() for dtype in dtypes * 2])
    with _scalar_body(op, block):
        both = [Scalar(dtype, x) for dtype, x in zip(dtypes * 2, block.arguments, strict=True)]
        combined = zip(combine(both[: len(tiles)], both[len(tiles) :]), dtypes, strict=True)
        trace.effect("tile.yield", [cast(value, dtype).value for value, dtype in combined])
    return [Tile(value, shape, dtype) for value, dtype in zip(op.results, dtypes, strict=True)]


def simplest(buffer: Buffer) -> Buffer:
    """Without dimensions of size one, unless it is a whole fragment, which a slice would split."""
    return buffer if buffer.space == "fragment" and buffer.is_whole else buffer.squeezed()


def is_per_thread(*buffers: Buffer) -> bool:
    """Whether an operation on these buffers is each thread's own work."""
    return current().inner.nest is not None or any(b.space == "local" for b in buffers)


def are_tiles(*buffers: Buffer) -> bool:
    """Whether ops on whole tiles can serve these buffers here."""
    plain = all(
        b.is_static and b.shape and not (b.storage.remap or b.storage.carrier) for b in buffers
    )
    return plain and not is_per_thread(*buffers) and not all(map(_is_vast, buffers))


def _is_vast(buffer: Buffer) -> bool:
    """Too much for the registers of the threads, and so for one tile."""
    most = len(current().inner.threads) * MAX_THREAD_REGISTERS
    return buffer.space == "global" and math.prod(buffer.static_shape("a copy")) > most
