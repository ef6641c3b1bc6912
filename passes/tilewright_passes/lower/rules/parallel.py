"""`tile.parallel`: a thread's points, some at a time."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache

from mlir import ir

from tilewright_ir import tile
from tilewright_ir.attributes import VECTORIZED
from tilewright_ir.diagnostics import KernelError
from tilewright_ir.layout import Layout, Shape, register_moves
from tilewright_ir.types import element_bytes, layout_from, layout_of, shape_of

from ...analysis.code_size import body_size
from ...analysis.effects import accesses
from ...analysis.structure import Op, is_defined_in
from ..engine import Frame, Lowering, alone
from ..nodes import Node
from ..points import Point, for_all_points, offsets_of, points_at
from ..registers import Scalar, batches, held_as
from ..upstream import element_name

LOCKSTEP_POINTS = 32
"""So many points access memory together, and twice as many if they move only bytes: enough for four
16-byte loads to be in flight."""
_PURE_POINTS = 8
"""Without accesses, few points at a time keep few registers live."""


@alone("tile.parallel")
def _parallel(cx: Lowering, node: Node) -> None:
    op, (body,) = node.op, node.bodies
    shape, layout = tuple(op.shape), layout_from(op.layout)
    maps, all_offsets = [tuple(dims) for dims in op.maps], offsets_of(layout, len(shape))
    if has_carried_locals(op, body.arguments[: len(shape)]):
        width = 1
    elif sizes := {element_bytes(access.root) for access in accesses(op)}:
        width = LOCKSTEP_POINTS * (2 if sizes == {1} else 1)
    else:
        width = _PURE_POINTS

    def run(points: Sequence[Point], inputs: Sequence[Sequence[Scalar]] = ()) -> list[list[Scalar]]:
        """What each point yields. Points that are padding in every thread yield nothing."""
        yielded = [
            [cx.emit.zero(held_as(element_name(value)))] * len(points) for value in node.results
        ]
        live = [number for number, point in enumerate(points) if point.guard is not False]
        for batch in batches(live, width):
            coordinates = [[points[n].position[dim] for n in batch] for dim in range(len(shape))]
            elements = [[scalars[n] for n in batch] for scalars in inputs]
            offsets = [all_offsets[n] for n in batch] if len(points) == len(all_offsets) else ()
            with cx.entering(Frame([points[n].guard for n in batch], cx.frame, offsets=offsets)):
                for column, given in zip(
                    yielded, cx.call(body, coordinates + elements), strict=True
                ):
                    for number, scalar in zip(batch, cx.spread(given), strict=True):
                        column[number] = scalar
        return yielded

    if not node.operands and not node.results:
        for_all_points(cx, layout, shape, run, body_size(op).instructions)
        return
    inputs = []
    for value, dims in zip(node.operands, maps, strict=False):
        moves, scalars = (
            moves_between(node, layout_of(value), layout.project(dims), value),
            cx.one(value),
        )
        inputs.append([scalars[moves[n]] for n in _projected_registers(layout, dims)])
    start = cx.range.coordinates(layout, len(shape))
    yielded = run(points_at(cx, start, all_offsets, shape), inputs)
    for value, dims, scalars in zip(node.results, maps[len(inputs) :], yielded, strict=True):
        # Of the points that project to one register, only the first is not padding.
        pairs = list(zip(_projected_registers(layout, dims), scalars, strict=True))
        registers = dict(reversed(pairs))
        moves = moves_between(node, layout.project(dims), layout_of(value), value)
        cx.define(value, [[registers[move] for move in moves]])


def moves_between(node: Node, source: Layout, target: Layout, value: ir.Value) -> Shape:
    moves = register_moves(source, target, shape_of(value))
    if moves is None:
        raise KernelError(
            node.op.location,
            f"`{node.name}` would move elements between threads",
            [f"from {source}", f"to {target}"],
            "run the earlier stages first",
        )
    return moves


@lru_cache(maxsize=1024)
def _projected_registers(layout: Layout, dims: Shape) -> list[int]:
    """For each register of a layout, the register of its projection that has the same element."""
    numbers, place = [0], 1
    for digit in layout.register_digits:
        step = place if digit.dim in dims else 0
        numbers = [number + position * step for position in range(digit.size) for number in numbers]
        place *= digit.size if step else 1
    return numbers


def has_carried_locals(loop: Op, counters: Sequence[ir.Value]) -> bool:
    """Whether iterations may meet in a local buffer from outside, so that their order matters."""
    outer = [access for access in accesses(loop, "local") if not is_defined_in(access.root, loop)]
    for root in {access.root for access in outer if access.writes}:
        ops = [access.op for access in outer if access.root == root]
        are_apart = len(ops) == 1 or VECTORIZED in loop.attributes
        if are_apart and all(isinstance(op, tile.StoreOp) for op in ops):
            continue
        places = {(op.buffer, *op.indices) for op in ops}
        if len(places) > 1 or not set(counters) <= set(*places):
            return True
    return False
