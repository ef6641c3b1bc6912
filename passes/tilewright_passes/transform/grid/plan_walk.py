"""Decides how the blocks that are launched walk the logical grid."""

from __future__ import annotations

import math

from mlir import ir
from mlir.dialects import scf

from tilewright_ir import tile
from tilewright_ir.attributes import CLUSTER, LARGE, PANEL, PANEL_AXIS, POLICY, ROLE
from tilewright_ir.diagnostics import place, remark
from tilewright_ir.targets import WARP_THREADS
from tilewright_ir.types import element_bytes, is_tile, shape_of, space_of

from ...analysis.buffers import is_ring
from ...analysis.by_hand import ByHand
from ...analysis.fetches import inputs_of, is_filling, size_bytes
from ...analysis.instructions import Effect
from ...analysis.neighbours import Differences
from ...analysis.pool import blocks_per_sm, plan_pool
from ...analysis.signals import Signals
from ...analysis.slices import backward_slice
from ...analysis.structure import (
    Op,
    ancestors,
    attribute,
    body,
    grid_of,
    in_authors_loop,
    is_disabled,
    ops,
    parent,
    sm_count,
    statement_in,
    trip_count,
    walk,
)
from ...analysis.sums import why_not_shared
from ...base import KernelPass
from ...edit import move_to_end
from ...limits import USUAL_BLOCKS, USUAL_PLANE_BLOCKS
from ...records import record
from .counts import Count
from .multicast import pair_blocks, units_of, workers_of
from .stream_k import Pace, Tail, share_trips, why_too_long

_STAGING_BYTES_PER_WARP = 1024
"""The least that `tile-stage-writes` does well with."""
_MAX_PANEL_BLOCKS = USUAL_PLANE_BLOCKS // USUAL_BLOCKS
"""So that a panel's area fits 32 bits."""


class PlanWalk(KernelPass):
    """Puts the kernel's statements in a `tile.walk`, and chooses its policy, panels and pairs.

        %x = tile.block_id 0            tile.walk "static" attributes {panel = 16, pair_axis = 0} {
        scf.for ... {             =>      %x = tile.block_id 0
          %b = tile.fetch %ring           scf.for ... {
          ...                               %b = tile.fetch %ring {multicast}

    A block with a producer and an SM to itself persists, so that it loads the next tile during an
    epilogue. The policy follows from what decides how often its fetches run:

    | That depends on | Policy |
    |---|---|
    | No block index | `stream_k` if that shortens a partial wave, else `static` |
    | One axis, along which trips only grow or shrink | `longest_first`, if it fills its waves |
    | Anything else | `dynamic` |

    The module's `tile.policy` asks for one of them, wherever that is valid.
    """

    name = "tile-plan-walk"

    def apply(self, kernel: tile.KernelOp) -> None:
        fetches = [op for op in walk(kernel, tile.FetchOp) if ROLE in op.attributes]
        if CLUSTER in kernel.attributes:
            return
        if not (fetches or PANEL in kernel.attributes or _panel_width(kernel)):
            return
        by_hand = ByHand(kernel)
        if reason := _why_in_order(kernel, by_hand):
            text = f"each block keeps its place in the grid, because {reason}"
            help = "let a second kernel do what waits, and use `T.Kernel`'s own indices"
            remark(kernel, "grid", text, taken=False, help=help, cost=0.05)
            return
        needed = backward_slice(inputs_of(*fetches), fetches)
        feeding = [op for op in walk(kernel) if op in needed]
        work = _work(fetches, feeding)
        policy = _policy(kernel, work, by_hand) if fetches else "hardware"
        paired, uneven = None, None if policy == "static" else work.axis
        if policy in ("static", "longest_first"):
            paired = pair_blocks(kernel, fetches, feeding, uneven)
        shared = _shared_loop(kernel, fetches, paired) if policy == "static" else None
        panel, panel_axis = _panel(kernel) if work.axis is None else (None, None)
        if policy == "hardware" and panel is None and not work.grows:
            return
        if uneven is not None:
            then = ", then the shortest" * (policy == "longest_first")
            remark(kernel, "grid", f"along axis {uneven}, blocks take the longest tile left{then}")
        statements = [op for op in ops(body(kernel)) if not (op.results and is_ring(op.results[0]))]
        with ir.InsertionPoint(body(kernel)):
            grid = tile.WalkOp(
                policy if shared is None else "stream_k",
                panel=panel,
                panel_axis=panel_axis,
                pair_axis=paired,
                uneven_axis=uneven,
                backwards=uneven is not None and work.grows,
            )
        with ir.InsertionPoint(grid.region.blocks.append()):
            tile.next_block()
        move_to_end(statements, body(grid))
        if shared is not None:
            share_trips(grid, *shared)


def _why_in_order(kernel: tile.KernelOp, by_hand: ByHand) -> str | None:
    if waits := Signals(kernel).waits:
        return f"it may wait for another at {place(waits[0])}"
    return by_hand.why_no_other_grid()


@record
class _Work:
    """How the number of fetches differs between blocks."""

    axis: int | None = None
    """The one along which trip counts only grow or only shrink."""
    grows: bool = False
    is_irregular: bool = False
    """It differs in some other way too."""


def _work(fetches: list[Op], feeding: list[Op]) -> _Work:
    trends, is_irregular = set(), False
    for axis in backward_slice([], fetches).block_axes:
        blocks = Differences(feeding, axis)
        for fetch in fetches:
            for op in filter(blocks.splits, ancestors(fetch)):
                trend = blocks.trend(op)
                if trend and isinstance(op, scf.IfOp):
                    trend *= -1 if statement_in(body(op), fetch) is None else 1
                    # Outside a loop, it takes all of a block's work or nothing.
                    trend = trend if in_authors_loop(op) else None
                is_irregular |= trend is None
                trends |= {(axis, trend > 0)} if trend else set()
    if len(trends) == 1:
        return _Work(*trends.pop(), is_irregular)
    return _Work(is_irregular=is_irregular or bool(trends))


def _policy(kernel: tile.KernelOp, work: _Work, by_hand: ByHand) -> str:
    asked, blocks = attribute(parent(kernel), POLICY), units_of(kernel, None)
    if why := _why_not_persistent(kernel, by_hand, asked):
        reason, help, cost = why
        text = f"blocks do not persist, because {reason}"
        remark(kernel, "grid", text, taken=False, help=help, cost=cost)
        return "hardware"
    is_one_wave = blocks is not None and blocks <= sm_count(kernel)
    is_uneven = not is_one_wave and (work.is_irregular or _folds_badly(kernel, work.axis))
    if asked == "dynamic" or (is_uneven and asked != "static"):
        wait = by_hand.first_with(Effect.LAUNCH)
        if wait is not None and parent(wait) != kernel:
            # The kernel before may still be using the counter.
            text = f"blocks do not persist, as only some may run the wait at {place(wait)}"
            help = "wait for the kernel before outside all loops and branches"
            remark(kernel, "grid", text, taken=False, help=help, cost=0.05)
            return "hardware"
        remark(kernel, "grid", "blocks persist, and each draws its next tile from a counter")
        return "dynamic"
    remark(kernel, "grid", "blocks persist, and load the next tile during an epilogue")
    return "static" if work.axis is None or is_one_wave or asked == "static" else "longest_first"


def _folds_badly(kernel: tile.KernelOp, axis: int | None) -> bool:
    """Whether long tiles with short ones would leave most of a last wave idle.

    Drawn one by one, they end about half such a wave after the ideal.
    """
    units, workers = units_of(kernel, axis) or 0, sm_count(kernel)
    return axis is not None and 0 < units % workers < workers / 2


def _why_not_persistent(
    kernel: tile.KernelOp, by_hand: ByHand, asked: str | None
) -> tuple[str, str, float] | None:
    """With a way out, and the share of speed that it may cost."""
    if is_disabled(kernel, "persistent"):
        return "that is turned off", "leave out `tw.disable_persistent`", 0.05
    if reason := by_hand.why_runs_once():
        return reason, "loop over the tiles with `T.Persistent`", 0.05
    pool = plan_pool(kernel)
    if asked is None and (sharers := blocks_per_sm(kernel, pool)) > 1:
        help = "ask for a walk with `tw.grid_policy`"
        return f"{sharers} blocks fit an SM and hide each other's start and end", help, 0.0
    staging = kernel.threads.value // WARP_THREADS * _STAGING_BYTES_PER_WARP
    lasting = plan_pool(kernel, persistent=True, staging=staging)
    if not lasting.fits or lasting.stalls > pool.stalls:
        help = "use a stage less, or store results straight from their fragment"
        return "the epilogue needs the shared memory of the pipeline", help, 0.05
    return None


def _shared_loop(
    kernel: tile.KernelOp, fetches: list[Op], paired: int | None
) -> tuple[scf.ForOp, Pace] | None:
    """The loop whose trips workers should share in the last wave."""
    asked, units = attribute(parent(kernel), POLICY), units_of(kernel, paired)
    workers = workers_of(kernel, paired)
    loop = next((statement_in(body(kernel), op) for op in fetches if in_authors_loop(op)), None)
    if not isinstance(loop, scf.ForOp) or asked == "static" or (units or -1) % workers == 0:
        return None
    sums = loop.results and all(map(is_tile, loop.results))
    pace, gain = Pace.of(loop) if sums and not asked else Pace(), 0.0
    if (trips := trip_count(loop)) is not None:
        # Of all tails, that of one tile after a full wave is the first to be worth cutting.
        tail = Tail.plan(Count(units or workers + 1), workers, Count(trips), pace)
        if tail.tiles.known == 0:
            return None
        saved = trips - ((tail.lead + (tail.parts - 1) * pace.cost).known or 0)
        gain = 0.0 if units is None else saved / (trips * -(-units // workers))
    reason = "that is turned off" if is_disabled(kernel, "stream_k") else why_not_shared(loop)
    if reason := reason or why_too_long(loop):
        text = f"SMs may idle in the last wave, as blocks cannot share a tile's trips: {reason}"
        help = "choose tiles whose number is near a multiple of the SMs"
        remark(loop, "grid", text, taken=False, help=help, cost=gain)
        return None
    text = "in a partial last wave, blocks share each tile's trips and add them in order (stream-K)"
    remark(loop, "grid", text + f", to save about {gain:.0%}" * bool(gain))
    return loop, pace


def _has_panels(kernel: tile.KernelOp) -> bool:
    """The steps of a large grid may not fit 32 bits."""
    return 1 not in grid_of(kernel)[:2] and LARGE not in kernel.attributes


def _panel(kernel: tile.KernelOp) -> tuple[int | None, int | None]:
    """The width and axis of the author's panels, or else of ours."""
    if _has_panels(kernel) and (width := attribute(kernel, PANEL)) is not None:
        return min(width, _MAX_PANEL_BLOCKS), attribute(kernel, PANEL_AXIS, 0)
    if (width := _panel_width(kernel)) is None:
        return None, None
    text = f"the grid is walked in panels {width} blocks wide, to share tiles in L2"
    remark(kernel, "grid", text)
    return width, 0


def _panel_width(kernel: tile.KernelOp) -> int | None:
    """That which makes a wave square in the bytes that its loops load."""
    if not _has_panels(kernel):
        return None
    traffic = [0, 0]
    for op in filter(in_authors_loop, walk(kernel, tile.FetchOp | tile.TmaLoadOp | tile.CopyOp)):
        if isinstance(op, tile.FetchOp):
            size = size_bytes(op)
        elif space_of(op.source) == "global" and not is_filling(op):
            size = math.prod(shape_of(op.target)) * element_bytes(op.target)
        else:
            continue
        if len(axes := backward_slice(inputs_of(op)).block_axes - {2}) == 1:
            traffic[min(axes)] += size
    if not all(traffic):
        return None
    width = 2 ** max(round(math.log2(sm_count(kernel) * traffic[1] / traffic[0]) / 2), 1)
    return None if (grid_of(kernel)[0] or math.inf) <= width else int(width)
