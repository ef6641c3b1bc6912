"""Making and reading buffer, tile and scalar types."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import Literal

from mlir import ir

from .layout import Layout

Space = Literal["global", "shared", "fragment", "local", "tmem"]

_SPACES: dict[str, Space] = {
    f"!tile.{space}": space for space in ("global", "shared", "fragment", "local", "tmem")
}


def integer(bits: int) -> ir.Type:
    return ir.IntegerType.get_signless(bits)


def buffer_type(space: Space, shape: Sequence[int | None], element: ir.Type) -> ir.Type:
    """`None` in the shape is a dynamic size."""
    sizes = "".join(f"{'?' if size is None else size}x" for size in shape)
    return ir.Type.parse(f"!tile.{space}<{sizes}{element}>")


def tile_type(shape: Sequence[int], element: ir.Type, layout: Layout | None = None) -> ir.Type:
    encoding = None if layout is None else layout_attr(layout)
    return ir.RankedTensorType.get(list(shape), element, encoding)


def space_of(value: ir.Value) -> Space | None:
    """The memory of a buffer, or None for any other value."""
    return _SPACES.get(str(value.type).partition("<")[0])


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


def element_of(value: ir.Value) -> ir.Type:
    return ir.ShapedType(value.type).element_type


def size_bytes(scalar: ir.Type) -> int:
    """The room that a scalar takes in memory, where a boolean is one byte."""
    return -(-int(scalar.width) // 8)


def element_bytes(value: ir.Value) -> int:
    return size_bytes(element_of(value))


def layout_attr(layout: Layout) -> ir.Attribute:
    return ir.Attribute.parse(f"#tile.layout<{layout}>")


def layout_from(attribute: ir.Attribute) -> Layout:
    return _parse_layout(str(attribute))


def layout_of(tile: ir.Value) -> Layout:
    """The layout of a tile, once layouts have been inferred."""
    return layout_from(tile.type.encoding)


_parse_layout = lru_cache(maxsize=4096)(Layout.parse)
