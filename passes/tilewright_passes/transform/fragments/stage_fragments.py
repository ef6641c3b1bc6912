"""Shared memory for the fragment accesses that registers cannot serve."""

from __future__ import annotations

import math
from collections.abc import Iterator

from mlir import ir

from tilewright_ir import tile
from tilewright_ir.attributes import SCRATCH
from tilewright_ir.diagnostics import remark
from tilewright_ir.types import shape_of

from ...analysis.buffers import label_of, views_of
from ...analysis.effects import ELEMENT_OPS, Access, accesses, accesses_by_root
from ...analysis.fragments import (
    Use,
    constant_position,
    is_held_whole,
    loop_dims,
    widened_shape,
)
from ...analysis.structure import (
    Op,
    Threads,
    ancestors,
    block_of,
    definer,
    enclosing,
    identity,
    is_within,
    origin,
    threads_of,
    users,
    walk,
)
from ...analysis.uniformity import Uniformity
from ...analysis.work import round_trip_cost, share_of_time
from ...base import KernelPass
from ...edit import after, before, same_view, scratch_like, set_attribute
from ...rewrites import move_to_space
from .fragment_views import erase_unused_views

_MOST_WIDENING = 4
"""Past this, idle iterations cost more than a trip through shared memory."""


class StageFragments(KernelPass):
    """Sends through shared memory each fragment access that no register layout can serve.

    Registers serve whole-fragment ops, `tile.parallel` accesses indexed by plain loop variables,
    and constant indices into small fragments. Around a statement with any other access, the
    fragment is copied to a shared buffer and back. Disjoint roles that each start by overwriting a
    fragment get one each; otherwise a fragment that crosses ranges lives in shared memory.

    Before:

        tile.kernel @k(%x: !tile.global<64xi32>, %n: i32) threads(32) grid(1) {
          %f = tile.alloc "f" : !tile.fragment<64xi32>
          tile.copy %x to %f : !tile.global<64xi32>, !tile.fragment<64xi32>
          %v = tile.load %f[%n] : !tile.fragment<64xi32>
        }

    After:

        %staged = tile.alloc "f" {tile.scratch} : !tile.shared<64xi32>
        tile.copy %f to %staged
        %v = tile.load %staged[%n]
    """

    name = "tile-stage-fragments"

    def apply(self, kernel: tile.KernelOp) -> None:
        uniformity = Uniformity(kernel)
        by_root = accesses_by_root(kernel, "fragment")
        irregular: dict[int, str] = {}
        for loop in walk(kernel, tile.ParallelOp):
            irregular.update(_irregular_in_loop(loop))
        plans = [
            (fragment, own, _plan(fragment, own, irregular, uniformity))
            for root, found in by_root.items()
            for fragment, own in _split_by_range(root, found)
        ]
        for fragment, own, plan in plans:
            _stage(fragment, own, *plan)
        erase_unused_views(kernel)


def _is_fill(access: Access) -> bool:
    op = access.op
    whole = isinstance(op, tile.WriteOp) and access.buffer == access.root and not op.accumulate
    return whole and isinstance(definer(op.value), tile.SplatOp)


def _overwrites(access: Access) -> bool:
    """Whether it starts the fragment afresh, as a product that may clear its result does."""
    op = access.op
    if isinstance(op, tile.ReadOp):
        return all(isinstance(u, tile.GemmOp) and u.keep is not None for u in users(op.result))
    if isinstance(op, tile.StoreOp):
        size = math.prod(shape_of(access.root))
        loop = enclosing(op, tile.ParallelOp)
        return is_held_whole(access.root) if loop is None else math.prod(loop.shape) == size
    return access.writes and not isinstance(op, tile.AtomicOp) and "accumulate" not in op.attributes


def _split_by_range(root: ir.Value, found: list[Access]) -> list[tuple[ir.Value, list[Access]]]:
    ranges: dict[Threads, list[Access]] = {}
    for access in found:
        ranges.setdefault(threads_of(access.op), []).append(access)
    overlap = any(a != b and a.overlaps(b) for a in ranges for b in ranges)
    if len(ranges) < 2 or overlap or len(views_of(root)) > 1:
        return [(root, found)]
    if not all(_overwrites(own[0]) for own in ranges.values()):
        return [(root, found)]
    parts = []
    for own in ranges.values():
        with after(origin(root)):
            private = origin(root).clone().result
        for access in own:
            access.op.operation.replace_uses_of_with(root, private)
        parts.append((private, [Access(access.op, private, access.writes) for access in own]))
    return parts


def _irregular_in_loop(loop: tile.ParallelOp) -> dict[int, str]:
    """Why each access inside `loop` that needs shared memory does."""
    found = accesses(loop, "fragment")
    written = {access.root for access in found if access.writes}
    reasons: dict[ir.Value, str] = {}
    maps: list[Use] = []
    for access in found:
        op, root = access.op, access.root
        dims = loop_dims(op, loop) if access.buffer == root else None
        if isinstance(op, tile.AtomicOp):
            reasons[root] = "it is updated atomically"
        elif dims is not None:
            maps.append((root, dims))
        elif root in written or not (is_held_whole(access.buffer) and constant_position(op)):
            reasons[root] = "its indices are not plain loop variables"
    for root in _too_long(loop, [(root, dims) for root, dims in maps if root not in reasons]):
        reasons[root] = "the loop covers little of it"
    maps = [(root, dims) for root, dims in maps if root not in reasons]
    shape = widened_shape(loop, maps)
    for root, dims in maps:
        if any(dim >= 0 and shape[dim] != n for dim, n in zip(dims, shape_of(root), strict=True)):
            reasons[root] = "the loop also indexes a larger fragment"
        elif root in written and any(other == root and d != dims for other, d in maps):
            reasons[root] = "one iteration reads what another writes"
        elif root in written and math.prod(shape_of(root)) != math.prod(shape):
            reasons[root] = "several iterations write one element"
    return {_key(a): reasons[a.root] for a in found if a.root in reasons}


def _too_long(loop: tile.ParallelOp, maps: list[Use]) -> Iterator[ir.Value]:
    """The fragments to leave out, lest the widened loop dwarf both them and the loop as written."""
    sizes = [math.prod(shape_of(root)) for root, _ in maps]
    most = _MOST_WIDENING * max(math.prod(loop.shape), threads_of(loop).count, *sizes)
    while math.prod(widened_shape(loop, maps)) > most:
        longest, _ = max(maps, key=lambda use: math.prod(widened_shape(loop, [use])))
        yield longest
        maps = [use for use in maps if use[0] != longest]


def _key(access: Access) -> int:
    return identity(access.op)


def _plan(
    fragment: ir.Value, found: list[Access], in_loops: dict[int, str], uniformity: Uniformity
) -> tuple[str, list[Op] | None]:
    """The reason, and the statements to stage around; None if all of it goes to shared memory."""

    def is_scalar_read(access: Access) -> bool:
        return isinstance(access.op, tile.LoadOp) and not enclosing(access.op, tile.ParallelOp)

    anchors = [a for a in found if not _is_fill(a) and not is_scalar_read(a)] or found
    home = max((threads_of(access.op) for access in anchors), key=lambda threads: threads.count)

    def why(access: Access) -> str | None:
        op, threads = access.op, threads_of(access.op)
        if access.buffer != fragment:
            return "only part of it is used"
        if _is_fill(access) and threads.holds(home):
            return None
        if threads != home and not (is_scalar_read(access) and home.holds(threads)):
            return "more than one range of threads uses it"
        if not isinstance(op, ELEMENT_OPS):
            return "it is updated atomically" if "accumulate" in op.attributes else None
        if enclosing(op, tile.ParallelOp):
            return in_loops.get(_key(access))
        if isinstance(op, tile.AtomicOp) or constant_position(op) is None:
            return "it is indexed at run time"
        if not is_held_whole(fragment):
            return "a single element of it is used"
        if access.writes and (
            uniformity.varies(op.value, home) or uniformity.divergent_control(op, home)
        ):
            return "threads write different values to it"
        return None

    reasons = [(access, reason) for access in found if (reason := why(access))]
    if not reasons:
        return "", []
    statements: dict[int, Op] = {}
    for access, _ in reasons:
        outward = [access.op, *ancestors(access.op)]
        fitting = (
            op
            for op in outward
            if threads_of(op) == home and not uniformity.divergent_control(op, home)
        )
        statement = next(fitting, None)
        if statement is None or is_within(origin(fragment), statement):
            return reasons[0][1], None
        statements[identity(statement)] = statement

    def is_staged(op: Op) -> bool:
        return any(identity(outer) in statements for outer in (op, *ancestors(op)))

    regular = [access.op for access in found if not is_staged(access.op)]
    if not regular:
        return reasons[0][1], None
    busy = {identity(outer) for op in regular for outer in ancestors(op)}
    hoisted: dict[int, Op] = {}
    for statement in statements.values():
        for outer in list(ancestors(statement)):
            stays = identity(outer) in busy or threads_of(outer) != home
            if stays or block_of(statement) == block_of(origin(fragment)):
                break
            statement = outer
        hoisted[identity(statement)] = statement
    outermost = [
        s for s in hoisted.values() if not any(identity(o) in hoisted for o in ancestors(s))
    ]
    return reasons[0][1], outermost


def say_staged(op: Op, fragment: ir.Value, text: str) -> None:
    way_out = "index it by sums of loop variables and constants, from one range of threads"
    cost = share_of_time(round_trip_cost(fragment, op), op)
    remark(op, "conversion", f"`{label_of(fragment)}` {text}", taken=False, help=way_out, cost=cost)


def _stage(
    fragment: ir.Value, found: list[Access], reason: str, statements: list[Op] | None
) -> None:
    label = label_of(fragment)
    if statements is None:
        say_staged(found[0].op, fragment, f"lives in shared memory, because {reason}")
        move_to_space(fragment, "shared")
        set_attribute(origin(fragment), SCRATCH)
        return
    for statement in statements:
        say_staged(statement, fragment, f"goes through shared memory, because {reason}")
        inside = [access for access in accesses(statement, "fragment") if access.root == fragment]
        with before(statement):
            staged = scratch_like(fragment, label)
            tile.copy(fragment, staged)
        if any(access.writes for access in inside):
            with after(statement):
                tile.copy(staged, fragment)
        for access in inside:
            with before(access.op):
                view = same_view(access.buffer, staged)
            access.op.operation.replace_uses_of_with(access.buffer, view)
