"""Lets pairs of blocks share the tiles that both need."""

from __future__ import annotations

import math
from dataclasses import dataclass

from mlir import ir

from tilewright_ir import tile
from tilewright_ir.diagnostics import remark
from tilewright_ir.types import shape_of

from ...analysis.buffers import label_of, shared_layout, window_of
from ...analysis.fetches import inputs_of, size_bytes, uses_tensor_map
from ...analysis.slices import backward_slice
from ...analysis.structure import (
    Op,
    grid_of,
    in_authors_loop,
    is_disabled,
    sm_count,
    walk,
)
from ...analysis.tcgen05 import PAIR
from ...analysis.tma import plan_boxes
from ...base import KernelPass
from ...edit import set_attribute
from .persist import PERSISTENT

PAIR_AXIS = "tile.pair_axis"
_LONG_AXIS = 15
"""From this size on, the idle partner at the end of an odd axis costs less than pairs gain."""
_MIN_SLOTS = 3
"""Partners wait for each other's slots. With fewer, that stalls them more than sharing helps."""


@dataclass(frozen=True)
class Multicast(KernelPass):
    """Makes clusters of two from neighbours in a persistent grid that fetch the same tiles.

    Each block then loads half of such a tile for both. The two must run the same fetches, so no
    trip count or branch around a fetch may depend on the axis. It pays with three stages or more
    and more blocks than SMs. An axis of unknown size is paired only if the author asked for
    panels, which says that the grid is large.
    """

    name = "tile-multicast"

    def apply(self, kernel: tile.KernelOp) -> None:
        if PERSISTENT not in kernel.attributes or is_disabled(kernel, "multicast"):
            return
        fetches, grid = walk(kernel, tile.FetchOp), grid_of(kernel)
        if None not in grid and math.prod(size or 0 for size in grid) <= sm_count(kernel):
            text = "blocks do not share tiles, as one wave would not repay a cluster's slower start"
            remark(kernel, "grid", text, taken=False)
            return
        steering = backward_slice([], fetches).block_axes
        options = []
        for axis, size in enumerate(grid):
            shared = [] if axis in steering or size == 1 else _same_along(fetches, axis)
            large = "tile.panel" in kernel.attributes if size is None else size >= _LONG_AXIS
            if shared and (large or (size is not None and size % PAIR == 0)):
                options.append((sum(map(size_bytes, shared)), axis, shared))
            elif shared:
                text = "blocks do not share this tile, as their number may be small and odd"
                remark(shared[0], "grid", f"{text}; T.use_swizzle says it is large", taken=False)
        if not options:
            return
        _, axis, shared = max(options, key=lambda option: option[:2])
        set_attribute(kernel, "tile.cluster", PAIR)
        set_attribute(kernel, PAIR_AXIS, axis)
        for fetch in shared:
            set_attribute(fetch, "multicast")
            name = label_of(fetch.ring)
            remark(fetch, "grid", f"pairs of blocks along axis {axis} each load half of `{name}`")


def _same_along(fetches: list[Op], axis: int) -> list[Op]:
    """The fetches of those rings whose every fetch can be shared along `axis`."""

    def can_share(fetch: Op) -> bool:
        if not uses_tensor_map(fetch) or not in_authors_loop(fetch):
            return False
        if shape_of(fetch.ring)[0] < _MIN_SLOTS:
            return False
        (source,) = inputs_of(fetch)
        far, near = window_of(source), window_of(fetch.result)
        halves = plan_boxes(far, near, shared_layout(near.base), PAIR)
        return halves is not None and axis not in backward_slice([source]).block_axes

    private: set[ir.Value] = {fetch.ring for fetch in fetches if not can_share(fetch)}
    return [fetch for fetch in fetches if fetch.ring not in private]
