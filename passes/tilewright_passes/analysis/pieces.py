"""Cuts a tile that must pass through shared memory into pieces for which there is room."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from functools import reduce

from mlir import ir
from mlir.dialects import arith

from tilewright_ir import tile
from tilewright_ir.attributes import STAGES
from tilewright_ir.builders import constant
from tilewright_ir.types import element_bytes, shape_of, space_of

from .buffers import root_of, shared_layout
from .pool import live_bytes
from .structure import Op, ancestors, attribute, target_of, walk

Piece = tuple[range, ...]

SLACK_BYTES = 4096
"""For alignment, mbarriers and partial results."""
_FAIR_PIECE_BYTES = 8192
"""Buffers that leave less than this probably take turns in their memory, or can lose a stage."""
_LEAST_PIECE_BYTES = 512


def room_bytes(kernel: tile.KernelOp) -> int:
    """What the buffers leave of shared memory, if each pipelined one gets all its stages."""
    allocs = (op.result for op in walk(kernel, tile.AllocOp))
    slots = {buffer: 1 for buffer in allocs if space_of(buffer) == "shared"}
    for op in walk(kernel, tile.CopyOp | tile.StoreOp):
        is_load = isinstance(op, tile.StoreOp) or space_of(op.source) == "global"
        if is_load and (target := root_of(op.operands[1])) in slots:
            stages = (attribute(outer, STAGES, 1) for outer in ancestors(op))
            slots[target] = max((slots[target], *stages))
    taken = sum(shared_layout(buffer).size_bytes * count for buffer, count in slots.items())
    return max(target_of(kernel).shared_bytes - taken - SLACK_BYTES, _FAIR_PIECE_BYTES)


def has_spare_room(kernel: tile.KernelOp, value: ir.Value) -> bool:
    """Whether a buffer for the tile would leave at least as much again, and room for exchanges."""
    size = math.prod(shape_of(value)) * element_bytes(value)
    return 2 * size + _FAIR_PIECE_BYTES < room_bytes(kernel)


def room_at(op: Op, room: int) -> int:
    """The kernel's `room_bytes`, or less if the buffers that are live at `op` leave less."""
    if room > _FAIR_PIECE_BYTES:
        return room
    left = target_of(op).shared_bytes - live_bytes(op)
    return min(left, room) if left >= _LEAST_PIECE_BYTES else room


def pieces_of(value: ir.Value, most_bytes: int) -> list[Piece]:
    """Halves the longest side of a tile or fragment until a piece fits. All have one shape."""
    shape = shape_of(value)
    sides = list(shape)
    while math.prod(sides) * element_bytes(value) > most_bytes:
        sides[sides.index(max(sides))] = -(-max(sides) // 2)
    cuts = [
        [range(start, start + side) for start in range(0, size, side)]
        for size, side in zip(shape, sides, strict=True)
    ]
    return list(itertools.product(*cuts))


def locate(indices: Sequence[ir.Value], piece: Piece) -> tuple[ir.Value, list[ir.Value]]:
    """Emits whether an element is in the piece, and its indices there."""
    order, tests, position = arith.CmpIPredicate, [], []
    for index, side in zip(indices, piece, strict=True):
        start, stop = constant(side.start, index.type), constant(side.stop, index.type)
        tests += [arith.cmpi(order.sge, index, start), arith.cmpi(order.slt, index, stop)]
        position.append(arith.subi(index, start))
    return reduce(arith.andi, tests), position
