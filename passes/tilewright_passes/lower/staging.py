"""Writing a tile to global memory with TMA, each warp through its own slots of shared memory.

No warp waits for another, so the write needs no barrier wider than a warp.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from tilewright_ir.diagnostics import KernelError
from tilewright_ir.layout import Digit, Layout
from tilewright_ir.targets import WARP_THREADS

from ..analysis.structure import users
from . import transfer
from .engine import Lowering
from .nodes import Node
from .overhang import overhangs, store_by_lanes
from .points import Offset, points_at
from .registers import Tile
from .tma import TensorMap, commit_stores, fence_proxy, wait_for_stores
from .views import GlobalMemory, SharedMemory, View


def write_through(
    cx: Lowering,
    node: Node,
    target: View,
    staging: View,
    elements: transfer.Elements,
    scalars: Tile,
) -> None:
    far, near, (layout, offsets, shape, _) = target.memory, staging.memory, elements
    assert isinstance(far, GlobalMemory) and isinstance(near, SharedMemory)
    slots, *sides = near.layout.shape[-3:]
    box = (*[1] * len(shape), *sides)[-max(len(shape), 1) :]
    pieces = _pieces(node, layout, offsets, shape, box)
    extents = dict(zip(target.dims, box, strict=True))
    whole_box = tuple(extents.get(dim, 1) for dim in range(len(target.start)))
    tensor_map = TensorMap.of(cx, far, whole_box, near.layout.swizzle_bytes)

    warp = cx.range.warp
    origin = cx.range.coordinates(layout, len(shape), warp * WARP_THREADS)
    is_owner = cx.range.holds_first_copy(layout, warp * WARP_THREADS)
    corners = points_at(cx, origin, list(pieces), shape, is_owner)
    steps = [
        pair for pair in zip(corners, pieces.values(), strict=True) if pair[0].guard is not False
    ]
    in_slot = _lanes_of(layout).project(range(len(shape) - 2, len(shape)))
    is_shared = len(users(node.op.staging)) > 1
    for step, (corner, registers) in enumerate(steps):
        own = staging.index((warp, step % slots, 0, 0))
        slot = View(near, tuple(own), staging.dims[-2:])
        # Only the lane that issued stores has any to wait for.
        wait_for_stores(
            cx, 0 if is_shared and not step else _since_reuse(step, len(steps), slots), True
        )
        cx.range.sync_warp()
        inner = [
            (0, *(n % side for n, side in zip(offsets[r], box, strict=True)))[-2:]
            for r in registers
        ]
        piece = transfer.Elements(in_slot, inner, tuple(sides), cx.ids.lane)
        transfer.write(cx, node, slot, piece, [scalars[register] for register in registers])
        fence_proxy(cx)
        cx.range.sync_warp()
        start = tuple(target.index(corner.position))
        if (is_outside := overhangs(cx, start)) is not False:
            with cx.emit.when(cx.emit.both(corner.guard, is_outside)):
                rows = target.dims[-2:]
                ends = (
                    View(near, tuple(slot.start), slot.dims[-len(rows) :]),
                    View(far, start, rows),
                )
                store_by_lanes(cx, node, *ends, box[-len(rows) :], bool(node.op.accumulate))
        with cx.emit.when(cx.range.elect_in_warp()):
            with cx.emit.when(cx.emit.both(corner.guard, cx.emit.negate(is_outside))):
                send = tensor_map.add if node.op.accumulate else tensor_map.store
                send(cx, start, near.unswizzled(cx, slot.start))
            commit_stores(cx)


def _since_reuse(step: int, steps: int, slots: int) -> int:
    """How many groups were committed after the last one from this step's slot.

    The first steps follow the last ones of the write's previous execution.
    """
    return slots - 1 if step >= slots else (steps - 1 - step) % slots + step


def _lanes_of(layout: Layout) -> Layout:
    """The thread digits that tell the lanes of a warp apart."""
    digits, left = [], WARP_THREADS
    for digit in layout.thread_digits:
        digits.append(Digit(math.gcd(digit.size, left), digit.dim, digit.stride))
        left //= digits[-1].size
    return Layout.of((), digits)


def _pieces(
    node: Node,
    layout: Layout,
    offsets: Sequence[Offset],
    shape: tuple[int, ...],
    box: tuple[int, ...],
) -> dict[Offset, list[int]]:
    """The registers that fill each of a warp's boxes, by the box's offset."""
    pieces: dict[Offset, list[int]] = {}
    for register, offset in enumerate(offsets):
        corner = tuple(n - n % side for n, side in zip(offset, box, strict=True))
        pieces.setdefault(corner, []).append(register)
    lanes, threads = _lanes_of(layout), layout.thread_offsets(len(shape))
    reach = (layout.register_offsets(len(shape)) % box).max(axis=0) + threads[:WARP_THREADS].max(
        axis=0
    )
    filled = {len(registers) * lanes.threads // lanes.replication for registers in pieces.values()}
    is_aligned = not (threads[::WARP_THREADS] % box).any() and all(
        size % side == 0 for size, side in zip(shape, box, strict=True)
    )
    if not is_aligned or (reach >= box).any() or filled != {math.prod(box)}:
        raise KernelError(
            node.op.location,
            f"the warps do not hold this tile in whole {'x'.join(map(str, box))} boxes",
            [f"its layout is {layout}"],
        )
    return dict(sorted(pieces.items()))
