"""Draws layouts and shared memory as SVG."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from html import escape
from typing import TypeVar

import numpy as np

from tilewright_ir.diagnostics import NamedLayout
from tilewright_ir.layout import Table
from tilewright_ir.targets import WARP_THREADS
from tilewright_passes.launch import SharedBuffer

_Item = TypeVar("_Item")

_OVERVIEW = (256, 512)
"""The most rows and columns that an overview shows."""
_OVERVIEW_PIXELS = (200, 360)
_DETAIL = (16, 16)
_CELL = (19, 40)
_BAR_WIDTH, _BAR_HEIGHT, _LABEL_WIDTH = 560, 22, 170


def colour(index: int, lightness: int = 72) -> str:
    """Neighbouring numbers get hues far apart."""
    return f"hsl({(210 + index * 137) % 360} 62% {lightness}%)"


def owners(named: NamedLayout) -> tuple[Table, Table]:
    """The first thread that holds each element, and its register, as tables of rows."""
    elements = named.layout.elements(named.shape)
    numbers, first = np.unique(elements, return_index=True)
    columns = named.shape[-1] if named.shape else 1
    places = first[numbers >= 0].reshape(-1, columns)
    return places // elements.shape[1], places % elements.shape[1]


def warps_picture(threads: Table) -> str:
    """The whole tile, coloured by warp."""
    warps = threads[: _OVERVIEW[0], : _OVERVIEW[1]] // WARP_THREADS
    outlines: dict[int, list[str]] = {}
    for row, top, height in _runs([tuple(row) for row in warps.tolist()]):
        for warp, left, width in _runs(row):
            outlines.setdefault(warp, []).append(f"M{left} {top}h{width}v{height}h-{width}z")
    paths = "".join(
        f'<path d="{"".join(parts)}" fill="{colour(warp)}"><title>warp {warp}</title></path>'
        for warp, parts in outlines.items()
    )
    scale = min(pixels / size for pixels, size in zip(_OVERVIEW_PIXELS, warps.shape, strict=True))
    height, width = (max(round(size * scale), 16) for size in warps.shape)
    return (
        f'<svg role="img" aria-label="The warp that holds each element" width="{width}" '
        f'height="{height}" viewBox="0 0 {warps.shape[1]} {warps.shape[0]}" '
        f'preserveAspectRatio="none" shape-rendering="crispEdges">{paths}</svg>'
    )


def threads_picture(threads: Table, registers: Table) -> str:
    """The tile's first corner, with the thread and the register of each element."""
    corner, (height, width) = threads[: _DETAIL[0], : _DETAIL[1]], _CELL
    cells = []
    for (row, column), thread in np.ndenumerate(corner):
        x, y, register = column * width, row * height, registers[row, column]
        fill = colour(int(thread) // WARP_THREADS, 88 - 6 * (int(thread) % 4))
        cells.append(
            f"<g><title>row {row}, column {column}: thread {thread}, register {register}</title>"
            f'<rect x="{x}" y="{y}" width="{width - 1}" height="{height - 1}" fill="{fill}"/>'
            f'<text class="cell" x="{x + width // 2}" y="{y + 13}">{thread}:{register}</text></g>'
        )
    size = corner.shape[1] * width, corner.shape[0] * height
    return _svg(*size, "The thread and register of each element", cells)


def memory_picture(buffers: Sequence[SharedBuffer], limit_bytes: int) -> str:
    """A bar for each buffer, over the bytes that it takes. Bars above one another share memory."""
    total = max(buffer.offset_bytes + buffer.layout.size_bytes for buffer in buffers)
    scale, parts = _BAR_WIDTH / total, []
    for row, buffer in enumerate(sorted(buffers, key=lambda buffer: buffer.offset_bytes)):
        layout, y = buffer.layout, row * _BAR_HEIGHT
        x, width = _LABEL_WIDTH + buffer.offset_bytes * scale, max(layout.size_bytes * scale, 2)
        facts = f"{layout.size_bytes:,} bytes at {buffer.offset_bytes:,}"
        swizzle = f", swizzled by {layout.swizzle_bytes}" if layout.swizzle_bytes else ""
        parts.append(
            f'<text x="{_LABEL_WIDTH - 8}" y="{y + 15}" text-anchor="end">'
            f"{escape(buffer.name)}</text>"
            f'<rect class="track" x="{_LABEL_WIDTH}" y="{y + 2}" width="{_BAR_WIDTH}" height="18"/>'
            f'<rect x="{x:.1f}" y="{y + 2}" width="{width:.1f}" height="18" fill="{colour(row)}"/>'
            f'<text x="{_LABEL_WIDTH + _BAR_WIDTH + 10}" y="{y + 15}">'
            f"{'x'.join(map(str, layout.shape))}: {facts}{swizzle}</text>"
        )
    y = len(buffers) * _BAR_HEIGHT + 14
    parts.append(
        f'<text x="{_LABEL_WIDTH}" y="{y}">0</text>'
        f'<text x="{_LABEL_WIDTH + _BAR_WIDTH}" y="{y}" text-anchor="end">'
        f"{total:,} bytes, {math.ceil(100 * total / limit_bytes)}% of what a block can have</text>"
    )
    return _svg(_LABEL_WIDTH + _BAR_WIDTH + 380, y + 6, "The map of shared memory", parts)


def _svg(width: int, height: int, label: str, parts: Sequence[str]) -> str:
    size = f'width="{width}" viewBox="0 0 {width} {height}"'
    return f'<svg role="img" aria-label="{label}" {size}>{"".join(parts)}</svg>'


def _runs(items: Sequence[_Item]) -> Iterator[tuple[_Item, int, int]]:
    """Each stretch of equal items, with its start and its length."""
    start = 0
    for item, run in itertools.groupby(items):
        length = len(list(run))
        yield item, start, length
        start += length
