"""Irregular accesses to a fragment that is too large for the shared memory that is left."""

from __future__ import annotations

import math

from mlir import ir
from mlir.dialects import scf

from tilewright_ir import tile
from tilewright_ir.attributes import SCRATCH
from tilewright_ir.builders import empty_parallel
from tilewright_ir.types import buffer_type, element_of, shape_of

from ...analysis.buffers import label_of
from ...analysis.effects import Access, accesses, accesses_by_root, orders_memory, own_accesses
from ...analysis.fragments import loop_dims
from ...analysis.pieces import Piece, locate, pieces_of, room_at, room_bytes
from ...analysis.structure import (
    Op,
    ancestors,
    body,
    definer,
    identity,
    is_defined_in,
    is_within,
    operands_within,
    walk,
)
from ...base import KernelPass
from ...edit import after, before, erase_dead, replace, set_attribute, show_index, when
from .stage_fragments import say_staged


class StagePieces(KernelPass):
    """Lets a `tile.parallel` index a fragment freely, though only a piece fits in shared memory.

    Each load or store gets a fragment of the loop's shape, which it indexes plainly. Before the
    loop, the loaded elements are gathered into those, one piece after another. After it, the stored
    ones are scattered likewise. Smaller fragments are left to `tile-stage-fragments`.

    Before:

        tile.kernel @k() threads(1024) grid(1) {
          %f = tile.alloc "f" : !tile.fragment<65536xi32>
          tile.parallel (%i) in [64] {
            %at = arith.muli %i, %i : i32
            %v = tile.load %f[%at] : !tile.fragment<65536xi32>
          }
        }

    After:

        %piece = tile.alloc "f" {tile.scratch} : !tile.shared<32768xi32>
        %held = tile.alloc "elements of f" : !tile.fragment<64xi32>
        ...
        %v = tile.load %held[%i]
    """

    name = "tile-stage-pieces"

    def apply(self, kernel: tile.KernelOp) -> None:
        room = room_bytes(kernel)
        for loop in walk(kernel, tile.ParallelOp):
            for fragment, found in accesses_by_root(loop, "fragment").items():
                if not _can_take_apart(loop, fragment, found):
                    continue
                if len(pieces := pieces_of(fragment, room_at(loop, room))) > 1:
                    text = f"goes through shared memory, in {len(pieces)} pieces"
                    say_staged(loop, fragment, text)
                    _take_apart(loop, fragment, [access.op for access in found], pieces)


def _can_take_apart(loop: tile.ParallelOp, fragment: ir.Value, found: list[Access]) -> bool:
    if any(access.buffer != fragment for access in found):
        return False
    if all(loop_dims(access.op, loop) is not None for access in found):
        return False
    writes = [access.writes for access in found]
    if writes != sorted(writes) or math.prod(loop.shape) > math.prod(shape_of(fragment)):
        return False
    leaves = [op for op in walk(loop) if not op.regions]
    if any(isinstance(op, tile.AtomicOp) or orders_memory(op) for op in leaves):
        return False
    # Where and whether each access happens must come out the same in a copy of the loop.
    needed = [index for access in found for index in access.op.indices]
    for outer in (o for access in found for o in ancestors(access.op) if is_within(o, loop)):
        if isinstance(outer, scf.IfOp):
            needed.append(outer.condition)
        elif outer != loop:
            return False
    changed = {fragment, *(access.root for access in accesses(loop) if access.writes)}
    for value in needed:
        if (op := definer(value)) is not None and is_defined_in(value, loop):
            if any(access.root in changed for access in accesses(op)):
                return False
            needed += [operand for operand in operands_within(op) if operand not in needed]
    return True


def _take_apart(
    loop: tile.ParallelOp, fragment: ir.Value, uses: list[Op], pieces: list[Piece]
) -> None:
    label, element = label_of(fragment), element_of(fragment)
    with before(loop):
        staged = tile.AllocOp(buffer_type("shared", list(map(len, pieces[0])), element), label)
        set_attribute(staged, SCRATCH)
        kind = buffer_type("fragment", list(loop.shape), element)
        held = {identity(op): tile.alloc(kind, f"elements of {label}") for op in uses}
        for piece in pieces if isinstance(uses[0], tile.LoadOp) else ():
            _copy_piece(fragment, staged.result, piece, to_shared=True)
            _visit(loop, tile.LoadOp, held, staged.result, piece)
    with after(loop):
        for piece in pieces if isinstance(uses[-1], tile.StoreOp) else ():
            _copy_piece(fragment, staged.result, piece, to_shared=True)
            _visit(loop, tile.StoreOp, held, staged.result, piece)
            _copy_piece(fragment, staged.result, piece, to_shared=False)
    for op in uses:
        own, point = held[identity(op)], list(body(loop).arguments)
        with before(op):
            show_index(fragment, op.indices)
            if isinstance(op, tile.StoreOp):
                tile.store(op.value, own, point)
            results = [tile.load(own, point) for _ in op.results]
        replace(op, results)


def _copy_piece(fragment: ir.Value, staged: ir.Value, piece: Piece, to_shared: bool) -> None:
    block = body(empty_parallel(shape_of(fragment)))
    with ir.InsertionPoint(block):
        inside, position = locate(list(block.arguments), piece)
        places = (fragment, list(block.arguments)), (staged, position)
        source, target = places if to_shared else places[::-1]
        with when(inside):
            tile.store(tile.load(*source), *target)
        tile.yield_([])


def _visit(
    loop: tile.ParallelOp, kind: type[Op], held: dict[int, ir.Value], staged: ir.Value, piece: Piece
) -> None:
    """Emits a copy of the loop that only moves elements between `held` and the piece."""
    copy = loop.clone()
    for original, op in list(zip(walk(loop), walk(copy), strict=True)):
        if isinstance(op, kind) and identity(original) in held:
            with before(op):
                inside, position = locate(list(op.indices), piece)
                places = (staged, position), (held[identity(original)], list(body(copy).arguments))
                source, target = places if kind is tile.LoadOp else places[::-1]
                with when(inside):
                    tile.store(tile.load(*source), *target)
        if any(access.writes for access in own_accesses(op)):
            op.erase()
    erase_dead(copy)
