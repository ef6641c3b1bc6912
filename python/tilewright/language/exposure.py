"""Shared buffers whose bytes code finds by pointer arithmetic, and so needs a known layout for."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from .buffers import Buffer, Cell, Storage
from .layouts import Layout, Swizzled, spans_of
from .places import refusal
from .trace import attribute


def exposed(place: Any) -> Any:
    """The place, once its buffer is marked. An address that is a number stays unknown."""
    if isinstance(place, Buffer | Cell):
        place.storage.root.is_exposed = True
        _settle(place.storage.root)
    return place


def multiply(storage: Storage) -> None:
    storage.root.is_multiplied = True
    _settle(storage.root)


def _settle(storage: Storage) -> None:
    """As in TileLang, an operand of a product has the widest swizzle, and all else is row-major."""
    if storage.space != "shared" or not storage.is_exposed or storage.alloc is None:
        return
    if isinstance(layout := storage.layout, Layout):
        if not isinstance(layout, Swizzled) and not _is_row_major(layout):
            raise refusal(
                f"code that takes a pointer into `{storage.name}` would not find its `T.Layout`",
                help="use `make_swizzled_layout`, or apply the layout to the indices",
            )
    elif storage.is_multiplied:
        storage.alloc.attributes["swizzle"] = attribute(max(spans_of(Buffer(storage)), default=0))


def _is_row_major(layout: Layout) -> bool:
    positions = np.indices(layout.shape, sparse=True)
    places = np.ravel_multi_index(layout(*positions), layout.get_output_shape(), mode="clip")
    return np.array_equal(np.ravel(places), np.arange(math.prod(layout.shape)))
