"""`tile.reduce`: within each thread, and then across lanes."""

from __future__ import annotations

from collections.abc import Sequence

from tilewright_ir.linear import Int
from tilewright_ir.types import layout_of, shape_of

from ...analysis.reductions import split_digits, split_in_threads
from ..engine import Frame, Lowering, alone
from ..nodes import Node
from ..points import offsets_of
from ..registers import Scalar, batches, held_as
from ..shuffles import from_words, to_words
from ..thread_range import shuffle
from ..upstream import element_name
from .parallel import moves_between

_CHAINS = 4
"""Independent chains hide the latency of each step. Many rows do that too, in fewer registers."""

Columns = list[list[Scalar]]
"""For each input, a scalar for each of some points."""


@alone("tile.reduce")
def _reduce(cx: Lowering, node: Node) -> None:
    op, axis = node.op, node.op.axis.value
    inputs = list(op.inputs)
    shape, layout = shape_of(inputs[0]), layout_of(inputs[0])
    types = [held_as(element_name(value)) for value in inputs]
    offsets = offsets_of(layout, len(shape))
    origin = cx.range.coordinates(layout, len(shape))[axis]
    inside = [cx.ints.less(origin + offset[axis], Int(shape[axis])) for offset in offsets]

    columns = []
    for value, identity, type in zip(inputs, op.identities, types, strict=True):
        scalars, padding = cx.one(value), cx.one(identity)
        pairs = zip(inside, moves_between(node, layout_of(value), layout, value), strict=True)
        columns.append([cx.registers.select(c, scalars[n], padding, type) for c, n in pairs])
    rows: dict[tuple[int, ...], list[int]] = {}
    for register, offset in enumerate(offsets):
        row = rows.setdefault(offset[:axis] + offset[axis + 1 :], [])
        if inside[register] is not False:
            row.append(register)
    totals = _fold_registers(cx, node, columns, list(rows.values()))

    split, left = split_digits(layout, axis, cx.range.threads), shape_of(node.results[0])
    if len(left) == len(shape) and left[axis] > split.groups:
        split = split_in_threads(layout, axis)
    for mask in split.lane_masks:
        pairs_ = zip(totals, types, strict=True)
        totals = _combine(cx, node, totals, [_exchange(cx, *pair, mask) for pair in pairs_])
    for value, scalars in zip(node.results, totals, strict=True):
        held = split.partial_layout
        if len(shape_of(value)) < len(shape):
            held = held.project([dim for dim in range(len(shape)) if dim != axis])
        cx.define(value, [[scalars[n] for n in moves_between(node, held, layout_of(value), value)]])


def _combine(cx: Lowering, node: Node, left: Columns, right: Columns) -> Columns:
    with cx.entering(Frame([True] * len(left[0]), cx.frame)):
        return [cx.spread(points) for points in cx.call(node.bodies[0], left + right)]


def _fold_registers(cx: Lowering, node: Node, columns: Columns, rows: list[list[int]]) -> Columns:
    """Combines the registers of each row. All rows are equally long."""

    def fold(targets: Sequence[int], sources: Sequence[int]) -> None:
        """Combines these places of every row into those."""
        picked = [[row[n] for row in rows for n in places] for places in (targets, sources)]
        left, right = ([[column[n] for n in side] for column in columns] for side in picked)
        for column, combined in zip(columns, _combine(cx, node, left, right), strict=True):
            for register, scalar in zip(picked[0], combined, strict=True):
                column[register] = scalar

    chains = min(_CHAINS, len(rows[0]), max(2 * _CHAINS // len(rows), 1))
    for batch in batches(range(chains, len(rows[0])), chains):
        fold(range(len(batch)), batch)
    while chains > 1:
        kept = chains - chains // 2
        fold(range(chains - kept), range(kept, chains))
        chains = kept
    return [[column[row[0]] for row in rows] for column in columns]


def _exchange(cx: Lowering, scalars: list[Scalar], type: str, lane_mask: int) -> list[Scalar]:
    """The scalars of the lane whose number differs from this one's by `lane_mask`."""
    members = cx.ints.value(cx.range.lane_mask())
    words = [shuffle(cx.emit, "bfly", members, w, lane_mask) for w in to_words(cx, scalars, type)]
    return from_words(cx, words, type)[: len(scalars)]
