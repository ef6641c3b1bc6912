"""Stores that start before their tensor, on which TMA would fault. One warp makes those."""

from __future__ import annotations

import math
from collections.abc import Sequence

from tilewright_ir.layout import Shape
from tilewright_ir.linear import Int
from tilewright_ir.targets import VECTOR_BYTES, WARP_THREADS

from . import accesses
from .emitter import Condition
from .engine import Lowering
from .nodes import Node
from .tma import fence_proxy
from .upstream import unrolling
from .views import View


def overhangs(cx: Lowering, start: Sequence[Int]) -> Condition:
    found: Condition = False
    for index in start:
        if index.low < 0:
            found = cx.emit.either(found, cx.ints.less(cx.ints.exact(index, 32), Int()))
    return found


def store_by_lanes(
    cx: Lowering, node: Node, near: View, far: View, shape: Shape, adds: bool = False
) -> None:
    """A whole warp runs it, or else one thread. It is over when the elected lane goes on."""
    emit, ints, is_warp = cx.emit, cx.ints, cx.range.is_whole_warps
    run, count = VECTOR_BYTES // near.memory.element_bytes, math.prod(shape)
    first, step = (cx.ids.lane, WARP_THREADS) if is_warp else (Int(), 1)
    bounds = ints.value(first), emit.constant(count // run), emit.constant(step)
    cx.remarked.add(node)
    if is_warp:
        cx.range.sync_warp()
    loop = emit.op("scf.for", bounds, (), 1, loop_annotation=unrolling(1))
    with emit.inside(loop, 0, "i32") as (counter,):
        number, position = ints.atom(counter, 32, 0, count // run - 1) * run, list[Int]()
        for size in reversed(shape):
            position.insert(0, ints.remainder(number, size))
            number = ints.quotient(number, size)
        points = [[*position[:-1], position[-1] + n] for n in range(run)]
        scalars = accesses.load(cx, node, near.memory, [near.locate(cx, p) for p in points])
        places = [far.locate(cx, point) for point in points]
        if adds:
            accesses.accumulate(cx, far.memory, places, scalars)
        else:
            accesses.store(cx, node, far.memory, places, scalars)
        emit.op("scf.yield")
    fence_proxy(cx, with_global=True)
    if is_warp:
        cx.range.sync_warp()
