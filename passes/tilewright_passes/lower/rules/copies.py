"""Asynchronous copies between global and shared memory."""

from __future__ import annotations

from collections.abc import Sequence

from mlir import ir

from tilewright_ir.attributes import LEADER_SCOPE, PREFETCH
from tilewright_ir.builders import enum_attr
from tilewright_ir.diagnostics import KernelError
from tilewright_ir.layout import Shape, blocked
from tilewright_ir.linear import Int
from tilewright_ir.targets import VECTOR_BYTES
from tilewright_ir.types import layout_from, shape_of

from ...analysis.structure import attribute
from ...analysis.tma import TmaPlan, plan_tma
from .. import accesses
from ..emitter import Condition
from ..engine import Lowering, alone, lockstep
from ..nodes import Node
from ..overhang import overhangs, store_by_lanes
from ..pairs import load_for_pair
from ..points import Point, for_all_points
from ..tma import TensorMap, cache_policy, commit_stores, in_cluster
from ..upstream import i32, segments, type_of
from ..views import GlobalMemory, Place, SharedMemory, View, shared_pointer
from .identifiers import cluster_rank, cluster_size
from .ordering import require_sm_90

_LEAST_ASYNC_BYTES = 4


def _sides(
    cx: Lowering, far: View, near: View, position: list[Int] | Shape
) -> tuple[list[Int], Int]:
    """The index in the tensor, and the offset in the pool, of a position in two windows."""
    assert isinstance(near.memory, SharedMemory)
    return far.index(position), near.memory.unswizzled(cx, near.index(position))


@alone("tile.tma_load")
def _tma_load(cx: Lowering, node: Node) -> None:
    """Loads in a row on one barrier share the choice of a thread and the count of their bytes."""
    require_sm_90(cx, node)
    if PREFETCH in node.op.attributes:
        plan, far = plan_tma(node.op), cx.one(node.op.source)
        tensor_map = TensorMap.of(cx, far.memory, plan.box, plan.swizzle_bytes, plan.unit)
        with cx.emit.when(cx.range.elect(_scope(node))):
            for origin in plan.origins:
                tensor_map.prefetch(cx, _sides(cx, far, cx.one(node.op.target), origin)[0])
        return
    if node.op.pair:
        load_for_pair(cx, node.op, cluster_rank(cx))
        return
    batch = [node]
    while cx.following and not batch[-1].op.arrive and _joins(cx.following[-1], node):
        batch.append(cx.following.pop())
    barriers, slot = cx.one(node.op.barriers), cx.index(node.op.index)
    plans = [plan_tma(each.op) for each in batch]
    policies = [cache_policy(cx, each.op) for each in batch]
    with cx.emit.when(cx.range.elect(_scope(node))):
        size = sum(plan.size_bytes for plan in plans)
        barriers.expect(cx, slot, Int(size), bool(batch[-1].op.arrive))
        for each, plan, policy in zip(batch, plans, policies, strict=True):
            cx.emit.location = each.location
            _start_boxes(cx, each, plan, policy, len(batch) > 1)


def _joins(node: Node, first: Node) -> bool:
    if node.name != first.name or node.operands[2:] != first.operands[2:]:
        return False
    return not (node.op.pair or PREFETCH in node.op.attributes) and _scope(node) == _scope(first)


def _scope(node: Node) -> int | None:
    return attribute(node.op, LEADER_SCOPE)


def _start_boxes(
    cx: Lowering, node: Node, plan: TmaPlan, policy: list[ir.Value], is_one_of_many: bool
) -> None:
    op, emit = node.op, cx.emit
    far, near, barriers, slot = *map(cx.one, node.operands[:3]), cx.index(op.index)
    shares = cluster_size(cx) if op.multicast and not plan.bulk else 1
    blocks = [emit.constant((1 << shares) - 1, "i16")] if shares > 1 else []
    for origin in plan.origins:
        rank = cluster_rank(cx) if shares > 1 else Int()
        position = [rank * step + n for n, step in zip(origin, plan.share_step, strict=True)]
        index, offset = _sides(cx, far, near, position)
        if plan.bulk:
            places = in_cluster(cx, offset), far.pointer(cx, origin), barriers.pointer(cx, slot)
            emit.op(
                "nvvm.cp.async.bulk.shared.cluster.global",
                [*places, emit.constant(plan.size_bytes), *policy],
                operandSegmentSizes=segments(1, 1, 1, 1, 0, len(policy)),
            )
        else:
            tensor_map = TensorMap.of(cx, far.memory, plan.box, plan.swizzle_bytes, plan.unit)
            tensor_map.load(cx, index, offset, barriers, slot, blocks, policy, is_one_of_many)


@alone("tile.tma_store")
def _tma_store(cx: Lowering, node: Node) -> None:
    require_sm_90(cx, node)
    emit, plan, (near, far) = cx.emit, plan_tma(node.op), map(cx.one, node.operands)
    policy, is_outside = cache_policy(cx, node.op), overhangs(cx, far.start)
    if is_outside is not False:
        with emit.when(emit.both(cx.range.leads(_scope(node)), is_outside)):
            store_by_lanes(cx, node, near, far, shape_of(node.operands[0]))
    with emit.when(cx.range.elect(_scope(node))):
        with emit.when(emit.negate(is_outside)):
            for origin in plan.origins:
                index, offset = _sides(cx, far, near, origin)
                if plan.bulk:
                    emit.op(
                        "nvvm.cp.async.bulk.global.shared.cta",
                        [
                            far.pointer(cx, origin),
                            shared_pointer(cx, offset),
                            emit.constant(plan.size_bytes),
                            *policy,
                        ],
                        operandSegmentSizes=segments(1, 1, 1, len(policy), 0),
                    )
                else:
                    tensor_map = TensorMap.of(
                        cx, far.memory, plan.box, plan.swizzle_bytes, plan.unit
                    )
                    tensor_map.store(cx, index, offset, policy)
        commit_stores(cx)


@alone("tile.async_copy")
def _async_copy(cx: Lowering, node: Node) -> None:
    (far, near), shape = map(cx.one, node.operands), shape_of(node.operands[0])
    layout = blocked(shape, cx.range.count, VECTOR_BYTES // far.memory.element_bytes)
    if node.op.layout is not None:
        layout = layout_from(node.op.layout)
        if layout.threads > cx.range.count:
            counts = f"is for {layout.threads} threads, but {cx.range.count} run it"
            raise KernelError(node.location, f"the layout of this copy {counts}")

    def copy(points: list[Point]) -> None:
        sources = [far.locate(cx, point.position) for point in points]
        _move(cx, node, far, near, sources, [near.locate(cx, *point) for point in points])

    is_named = cx.ints.less(cx.range.thread, Int(layout.threads))
    with cx.emit.when(cx.emit.both(is_named, cx.range.holds_first_copy(layout))):
        for_all_points(cx, layout, shape, copy)
    cx.emit.op("nvvm.cp.async.commit.group")


@lockstep("tile.async_move")
def _async_move(cx: Lowering, node: Node) -> None:
    op = node.op
    masks: list[Condition] = [True] * len(cx.guards)
    if op.mask is not None:
        masks = list(map(cx.registers.condition, cx.points(op.mask)))
    sources = _places(cx, op.source, op.source_indices, masks)
    targets = _places(cx, op.target, op.target_indices, cx.guards)
    _move(cx, node, cx.points(op.source)[0], cx.points(op.target)[0], sources, targets)


def _places(
    cx: Lowering, buffer: ir.Value, indices: Sequence[ir.Value], guards: Sequence[Condition]
) -> list[Place]:
    types, places = [type_of(index) for index in indices], []
    for guard, view, *index in zip(guards, *map(cx.points, (buffer, *indices)), strict=True):
        position = list(map(cx.registers.exact, index, types))
        places.append(view.widened(types).locate(cx, position, guard))
    return places


def _move(
    cx: Lowering, node: Node, far: View, near: View, sources: list[Place], targets: list[Place]
) -> None:
    """What cannot be part of a `cp.async` is copied at once."""
    memory = far.memory
    assert isinstance(memory, GlobalMemory)
    at_once = dict.fromkeys(n for n, place in enumerate(targets) if place.guard is not False)
    for run in accesses.runs_of(memory, sources, memory.vector_bytes):
        size, places = len(run.points) * memory.element_bytes, [targets[p[0]] for p in run.points]
        is_one_access = len(list(accesses.runs_of(near.memory, places, size))) == 1
        is_whole = all(place.guard is not False for place in places)
        fills_zeros = memory.fill is None or run.guard is True
        if size >= _LEAST_ASYNC_BYTES and is_one_access and is_whole and fills_zeros:
            _start_copy(cx, node, far, run.offset, run.guard, places[0], size)
            for point, *_ in run.points:
                del at_once[point]
    scalars = accesses.load(cx, node, memory, [sources[n] for n in at_once])
    accesses.store(cx, node, near.memory, [targets[n] for n in at_once], scalars)


def _start_copy(
    cx: Lowering, node: Node, far: View, source: Int, inside: Condition, target: Place, size: int
) -> None:
    """Outside the tensor it reads no bytes, and the rest of the target becomes zero."""
    emit, level = cx.emit, "cg" if size == VECTOR_BYTES else "ca"
    operands = [far.memory.pointer(cx, source)]
    if inside is not True:
        operands.append(emit.select(inside, "i32", emit.constant(size), emit.constant(0)))
    # It takes no cache hint: before 13.4, ptxas may make an illegal instruction of one that has.
    with emit.when(target.guard):
        operands.insert(0, shared_pointer(cx, target.offset))
        modifier = enum_attr("LoadCacheModifierAttr", level)
        emit.op("nvvm.cp.async.shared.global", operands, size=i32(size), modifier=modifier)
