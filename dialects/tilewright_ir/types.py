"""Making and reading buffer, tile and scalar types."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import Literal, get_args

from mlir import ir

from . import _native
from .layout import Layout

Space = Literal["global", "shared", "fragment", "local", "tmem"]
SPACES: tuple[Space, ...] = get_args(Space)

_FLOATS = {
    "f8E4M3FN": ir.Float8E4M3FNType,
    "f8E5M2": ir.Float8E5M2Type,
    "f16": ir.F16Type,
    "bf16": ir.BF16Type,
    "f32": ir.F32Type,
    "f64": ir.F64Type,
}
_FLOAT_NAMES = {kind: name for name, kind in _FLOATS.items()}
_INTEGER_BITS = {f"i{bits}": bits for bits in range(1, 129)}
_DYNAMIC = ir.ShapedType.get_dynamic_size()


def integer(bits: int) -> ir.Type:
    return ir.IntegerType.get_signless(bits)


def scalar_type(name: str) -> ir.Type:
    """The type of which `name` is the `scalar_name`."""
    return _FLOATS[name].get() if name in _FLOATS else integer(_INTEGER_BITS[name])


def scalar_name(scalar: ir.Type) -> str | None:
    """A key for tables that outlives any context, such as `f16`. None for other types."""
    if isinstance(scalar, ir.IntegerType):
        return f"i{scalar.width}"
    return _FLOAT_NAMES.get(type(scalar))


def buffer_type(space: Space, shape: Sequence[int | None], element: ir.Type) -> ir.Type:
    """`None` in the shape is a dynamic size."""
    sizes = [_DYNAMIC if size is None else int(size) for size in shape]
    return _native.buffer_type(SPACES.index(space), sizes, element)


def barriers_type(count: int) -> ir.Type:
    return _native.barriers_type(ir.Context.current, count)


def tile_type(shape: Sequence[int], element: ir.Type, layout: Layout | None = None) -> ir.Type:
    encoding = None if layout is None else layout_attr(layout)
    return ir.RankedTensorType.get(list(shape), element, encoding)


def space_of(value: ir.Value) -> Space | None:
    """The memory of a buffer, or None for any other value."""
    number = _native.space_of(value)
    return None if number < 0 else SPACES[number]


def is_barriers(value: ir.Value) -> bool:
    return _native.barrier_count(value.type) > 0


def is_handle(value: ir.Value) -> bool:
    """Whether it has a type of the dialect's own: a buffer, barriers or a channel."""
    return _native.owns_type(value.type)


def is_tile(value: ir.Value) -> bool:
    return isinstance(value.type, ir.RankedTensorType)


def is_scalar(value: ir.Value) -> bool:
    return isinstance(value.type, ir.IntegerType | ir.FloatType)


def sizes_of(value: ir.Value) -> tuple[int | None, ...]:
    """The shape of a buffer or tile, with None for dynamic sizes."""
    return tuple(None if size < 0 else size for size in ir.ShapedType(value.type).shape)


def shape_of(value: ir.Value) -> tuple[int, ...]:
    """The shape of a tile or of a statically shaped buffer."""
    return tuple(ir.ShapedType(value.type).shape)


def innermost_dim(strides: Sequence[object]) -> int:
    """The last dimension whose stride is known to be one element, or else the last."""
    last = len(strides) - 1
    return next((dim for dim in range(last, -1, -1) if strides[dim] == 1), last)


def element_of(value: ir.Value) -> ir.Type:
    return ir.ShapedType(value.type).element_type


def size_bytes(scalar: ir.Type) -> int:
    """The room that a scalar takes in memory, where a boolean is one byte."""
    return -(-int(scalar.width) // 8)


def element_bytes(value: ir.Value) -> int:
    return size_bytes(element_of(value))


def layout_attr(layout: Layout) -> ir.Attribute:
    return _native.layout_attr(ir.Context.current, layout.numbers)


def layout_from(attribute: ir.Attribute) -> Layout:
    registers, threads = _native.layout_digits(attribute)
    return _layout(tuple(registers), tuple(threads))


def layout_of(tile: ir.Value) -> Layout:
    """The layout of a tile, once layouts have been inferred."""
    return layout_from(tile.type.encoding)


_layout = lru_cache(maxsize=4096)(Layout.from_numbers)
