"""Lets pairs of blocks share the tiles that both need."""

from __future__ import annotations

import math

from tilewright_ir import tile
from tilewright_ir.attributes import CLUSTER, PANEL
from tilewright_ir.diagnostics import remark
from tilewright_ir.types import shape_of

from ...analysis.buffers import label_of, shared_layout, window_of
from ...analysis.fetches import inputs_of, size_bytes, uses_tensor_map
from ...analysis.neighbours import Differences
from ...analysis.structure import (
    LOOPS,
    Op,
    ancestors,
    grid_of,
    in_authors_loop,
    is_disabled,
    sm_count,
    target_of,
)
from ...analysis.tcgen05 import PAIR
from ...analysis.tma import plan_boxes
from ...edit import set_attribute

_GAIN, _GAIN_WITH_TCGEN05 = 0.02, 0.07
"""The share of time that pairs save if they share all loads, and if they also multiply together."""
_MIN_SLOTS = 3
"""Partners wait for each other's slots. With fewer, that stalls them more than sharing helps."""


def units_of(kernel: tile.KernelOp, paired: int | None) -> int | None:
    """How many blocks the grid has, or twos along that axis. None if only a launch knows."""
    sizes = [size or 0 for size in grid_of(kernel)]
    return math.prod(-(-n // PAIR) if a == paired else n for a, n in enumerate(sizes)) or None


def workers_of(kernel: tile.KernelOp, paired: int | None) -> int:
    """How many blocks, or pairs, make a wave."""
    return max(sm_count(kernel) // (1 if paired is None else PAIR), 1)


def pair_blocks(
    kernel: tile.KernelOp, fetches: list[Op], feeding: list[Op], folded: int | None
) -> int | None:
    """Makes clusters of neighbours that fetch the same tiles, and gives their axis.

    Each then loads half of such a tile for both. The two must run the same fetches. An axis of
    unknown size is paired only if the author asked for panels, which says that the grid is large.
    Along the `folded` axis, a block takes tiles from both ends, so it has no steady neighbour.
    """
    if is_disabled(kernel, "multicast") or not any(map(_can_halve, fetches)):
        return None
    depth = max(sum(isinstance(op, LOOPS) for op in ancestors(fetch)) for fetch in fetches)
    if (units_of(kernel, None) or math.inf) <= sm_count(kernel) and depth < 2:
        text = "blocks do not share tiles, as one each would not repay a cluster's slower start"
        help = "launch more tiles than there are SMs"
        remark(kernel, "grid", text, taken=False, help=help, cost=0.0)
        return None
    gain = _GAIN_WITH_TCGEN05 if target_of(kernel).has_tcgen05 else _GAIN
    options = []
    for axis, size in enumerate(grid_of(kernel)):
        if size == 1 or axis == folded:
            continue
        shared = _same_in_pairs(fetches, Differences(feeding, axis, True))
        # The partner at the end of an odd axis idles.
        waste = float(PANEL not in kernel.attributes) if size is None else size % PAIR / size
        if shared and waste < gain:
            share = sum(map(size_bytes, shared)) / sum(map(size_bytes, fetches))
            options.append((gain * share - waste, axis, shared))
        elif shared:
            text = "blocks do not share this tile, as their number may be small and odd"
            help = "make it even; where only a launch knows it, `T.use_swizzle` says it is large"
            remark(shared[0], "grid", text, taken=False, help=help, cost=gain)
    if not options:
        return None
    _, axis, shared = max(options, key=lambda option: option[:2])
    set_attribute(kernel, CLUSTER, PAIR)
    for fetch in shared:
        set_attribute(fetch, "multicast")
        name = label_of(fetch.ring)
        remark(fetch, "grid", f"pairs of blocks along axis {axis} each load half of `{name}`")
    return axis


def _same_in_pairs(fetches: list[Op], pair: Differences) -> list[Op]:
    """The fetches of those rings whose every fetch both blocks can share."""
    if any(pair.splits(op) for fetch in fetches for op in ancestors(fetch)):
        return []
    private = {
        fetch.ring
        for fetch in fetches
        if any(map(pair.differs, inputs_of(fetch))) or not _can_halve(fetch)
    }
    return [fetch for fetch in fetches if fetch.ring not in private]


def _can_halve(fetch: Op) -> bool:
    if shape_of(fetch.ring)[0] < _MIN_SLOTS or not in_authors_loop(fetch):
        return False
    if not uses_tensor_map(fetch):
        return False
    (source,) = inputs_of(fetch)
    far, near = window_of(source), window_of(fetch.result)
    return plan_boxes(far, near, shared_layout(near.base), PAIR) is not None
