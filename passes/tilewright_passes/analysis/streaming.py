"""Which copies can run ahead of the statements before them."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import filterfalse

from mlir import ir

from tilewright_ir import tile
from tilewright_ir.diagnostics import place
from tilewright_ir.types import shape_of, space_of

from .buffers import label_of, root_of, shared_layout, views_of
from .effects import changing_arguments
from .fetches import is_filling, stages_of
from .slices import backward_slice, is_repeatable
from .structure import (
    Op,
    block_of,
    identity,
    ops,
    parent,
    target_of,
    terminator,
    users,
    walk,
)

_KEPT_FREE_BYTES = 1024


def loads_of(kernel: tile.KernelOp) -> list[Op]:
    """Its copies from global to shared memory."""
    return list(filterfalse(is_filling, filter(_is_load, walk(kernel, tile.CopyOp))))


def _is_load(op: Op) -> bool:
    return list(map(space_of, op.operands)) == ["global", "shared"]


def fits_apart(kernel: tile.KernelOp, copies_of: Mapping[ir.Value, int]) -> bool:
    """Whether all buffers, some of them several times over, fit without sharing bytes."""
    shared = [op.result for op in walk(kernel, tile.AllocOp) if space_of(op.result) == "shared"]
    total = sum(shared_layout(buffer).size_bytes * copies_of.get(buffer, 1) for buffer in shared)
    return total + _KEPT_FREE_BYTES <= target_of(kernel).shared_bytes


@dataclass
class _Reach:
    """From an op that replaces a buffer to the next such op of its block, or the block's end."""

    replacer: Op | None
    """None for the stretch before anything has."""
    end: float
    outer: _Reach | None = None
    first_use: Op | None = None
    """Leaving out those in a reach nested in this one."""


class Streams:
    """Judges the copies of one kernel, for as long as that does not change."""

    def __init__(self, kernel: tile.KernelOp) -> None:
        self._changing = changing_arguments(kernel)
        self._position = {identity(op): number for number, op in enumerate(walk(kernel))}
        self._reaches: dict[ir.Value, dict[int, _Reach] | None] = {}

    def why_in_order(self, copy: tile.CopyOp) -> str | None:
        """Why it may not run ahead, into a buffer of its own."""
        buffer, name = copy.target, label_of(copy.target)
        if buffer != root_of(buffer) or not shape_of(buffer):
            return f"it fills only part of `{name}`"
        if buffer not in self._reaches:
            self._reaches[buffer] = self._nest(buffer)
        if (reaches := self._reaches[buffer]) is None:
            return f"`{name}` is also used through a reshaped view"
        if root_of(copy.source) in self._changing:
            return f"the kernel may write `{label_of(copy.source)}`"
        for op in backward_slice([copy.source], [copy]).ops.values():
            if not is_repeatable(op, self._changing):
                return f"where or whether it copies depends on the value computed at {place(op)}"
        around = reaches[identity(copy)].outer
        while around is not None:
            if (use := around.first_use) is not None:
                return (
                    f"the use of `{name}` at {place(use)} may need it after its iteration has ended"
                )
            rival = around.replacer
            if rival is not None and _is_load(rival) and (stages_of(rival) or not stages_of(copy)):
                return f"it overwrites what the copy at {place(rival)} may have run ahead for"
            around = around.outer
        return None

    def _nest(self, buffer: ir.Value) -> dict[int, _Reach] | None:
        """The reach of each op that replaces `buffer`. None if a view hides which ops do."""
        uses = [user for view in views_of(buffer) for user in users(view)]
        if any(isinstance(op, tile.ReinterpretOp) for op in uses):
            return None
        found, current = {}, _Reach(None, math.inf)
        for op in sorted(uses, key=lambda op: self._position[identity(op)]):
            while current.outer is not None and current.end < self._position[identity(op)]:
                current = current.outer
            if _replaces(op, buffer):
                follows = current.replacer is not None and block_of(current.replacer) == block_of(
                    op
                )
                last = self._position[identity(terminator(block_of(op)))]
                end = math.inf if isinstance(parent(op), tile.KernelOp) else last
                current = _Reach(op, end, current.outer if follows else current)
                found[identity(op)] = current
            elif current.first_use is None and not isinstance(op, tile.SliceOp):
                current.first_use = op
        return found


def _replaces(op: Op, buffer: ir.Value) -> bool:
    """Whether `op` sets all of `buffer` without reading it."""
    if isinstance(op, tile.CopyOp):
        return bool(op.target == buffer and root_of(op.source) != buffer)
    return isinstance(op, tile.WriteOp) and op.target == buffer and not op.accumulate


def reach_of(replacer: Op) -> list[Op]:
    """The statements after an op that replaces a buffer, up to the next such op."""
    statements = ops(block_of(replacer))
    statements = statements[statements.index(replacer) + 1 :]
    end = next((n for n, op in enumerate(statements) if _replaces(op, replacer.target)), None)
    return statements[:end]
