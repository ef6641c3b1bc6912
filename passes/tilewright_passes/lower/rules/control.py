"""Branches, loops and roles."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from mlir import ir
from mlir.dialects.arith import CmpIPredicate

from tilewright_ir import tile
from tilewright_ir.attributes import VECTORIZED
from tilewright_ir.linear import Int
from tilewright_ir.types import is_tile, space_of

from ...analysis.code_size import code_size, is_marked, is_packed_array, unrolled_size
from ...analysis.effects import accesses
from ...analysis.structure import (
    LOOPS,
    Op,
    Threads,
    enclosing,
    static_range,
    threads_inside,
    trip_count,
    walk,
)
from ..emitter import Condition, Emitter
from ..engine import Frame, Lowering, Points, alone, lockstep
from ..integers import compare
from ..nodes import Body, Node
from ..registers import FORM_TYPES, batches, bits_of, held_as, same
from ..thread_range import ThreadRange
from ..unrolling import copies_of, is_plain_work
from ..upstream import type_of, unit_attr, unrolling
from .parallel import LOCKSTEP_POINTS, has_carried_locals

_MAX_PREDICATED = 256
_MAX_UNPACKING = 4096
"""In instructions. LLVM unrolls larger loops, which takes less time."""


@lockstep("scf.if")
def _if(cx: Lowering, node: Node) -> None:
    then, *otherwise = node.bodies
    conditions = [cx.registers.condition(c) for c in cx.frame.find(node.operands[0])]
    is_open = not isinstance(conditions[0], bool) and _guards_unrolled_loads(node.op)
    if not is_open and all(same(conditions[0], other) for other in conditions):
        second = (lambda: cx.call(otherwise[0])) if otherwise else None
        if conditions[0] is False and second is None:
            return
        results = cx.branch(conditions[0], node.results, lambda: cx.call(then), second)
    else:
        conditions = cx.spread(conditions)
        # Both sides run, each with its effects guarded.
        sides = [_run_where(cx, then, conditions)]
        sides += [_run_where(cx, b, [cx.emit.negate(c) for c in conditions]) for b in otherwise]
        results = [
            [
                cx.registers.select(condition, yes, no, held_as(type_of(value)))
                for condition, yes, no in zip(conditions, *map(cx.spread, choices), strict=True)
            ]
            for value, *choices in zip(node.results, *sides, strict=True)
        ]
    cx.frame.values.update(zip(node.results, results, strict=True))


def _guards_unrolled_loads(branch: Op) -> bool:
    """Whether it had better be predicated: a load cannot move up past a branch to join others."""
    loop, inner = enclosing(branch, LOOPS), walk(branch)[1:]
    if loop is None or not (is_marked(loop) and trip_count(loop)):
        return False
    if not is_plain_work(inner) or code_size(branch).instructions > _MAX_PREDICATED:
        return False
    is_scalar = not any(is_tile(value) for op in (branch, *inner) for value in op.results)
    is_flat = all(VECTORIZED in op.attributes for op in inner if isinstance(op, LOOPS))
    found = accesses(branch)
    is_simple = all(isinstance(access.op, tile.LoadOp | tile.StoreOp) for access in found)
    loads = any(not access.writes and space_of(access.buffer) == "global" for access in found)
    return is_scalar and is_flat and is_simple and loads


def _run_where(cx: Lowering, body: Body, conditions: Sequence[Condition]) -> list[Points]:
    guards = [cx.emit.both(*pair) for pair in zip(cx.guards, conditions, strict=True)]
    with cx.entering(Frame(guards, cx.frame)):
        return cx.call(body)


@lockstep("scf.for")
def _for(cx: Lowering, node: Node) -> None:
    if VECTORIZED in node.op.attributes and _can_vectorize(cx, node):
        first, last, step = (cx.index(bound).const for bound in node.operands)
        indices = [Int(index) for index in range(first, last, step)]
        for batch in batches(range(len(cx.guards)), LOCKSTEP_POINTS // len(indices)):
            within = [point for point in batch for _ in indices]
            with cx.entering(Frame([cx.guards[point] for point in within], cx.frame, within)):
                cx.call(node.bodies[0], [indices * len(batch)])
    elif _unpacks(node):
        carried = [cx.frame.find(value) for value in node.operands[3:]]
        for index in static_range(node.op) or ():
            carried = cx.call(node.bodies[0], [[Int(index)], *carried])
        cx.frame.values.update(zip(node.results, carried, strict=True))
    elif all(map(cx.is_shared_by_points, node.operands[:3])):
        _counted_loop(cx, node)
    else:
        cx.each(node, _counted_loop)


def _can_vectorize(cx: Lowering, node: Node) -> bool:
    if node.results or node.operand_types[0] not in FORM_TYPES:
        return False
    is_short = 0 < (trip_count(node.op) or 0) <= LOCKSTEP_POINTS
    return is_short and not has_carried_locals(node.op, node.bodies[0].arguments)


def _unpacks(node: Node) -> bool:
    """Whether it is to be unrolled here, where narrow elements can stay packed in their words."""
    loop = node.op
    if not is_marked(loop) or node.operand_types[0] not in FORM_TYPES or not trip_count(loop):
        return False
    arrays = (op.buffer for op in walk(loop, tile.LoadOp | tile.StoreOp))
    return any(map(is_packed_array, arrays)) and unrolled_size(loop).instructions <= _MAX_UNPACKING


def _counted_loop(cx: Lowering, node: Node) -> None:
    emit, (body,), type = cx.emit, node.bodies, node.operand_types[0]
    first, last, step = (cx.value(bound) for bound in node.operands[:3])
    if (trips := trip_count(node.op)) is None and not any(guard is True for guard in cx.guards):
        # Padding may hold any bound.
        last = emit.select(functools.reduce(emit.either, cx.guards), type, last, first)
    types = cx.carried_types(node.results)
    initial = cx.carry(node.results, [cx.frame.find(value) for value in node.operands[3:]])
    attributes = dict(node.attributes)
    if (copies := copies_of(node.op)) is not None:
        attributes.setdefault("loop_annotation", unrolling(copies, trips))
    is_plain = type in FORM_TYPES and "unsignedCmp" not in attributes
    may_wrap = is_plain and _may_step_past_its_type(cx, node)
    # LLVM tests the bound in each copy of the body, unless it can tell the number of trips.
    counts_trips = is_plain and trips is None and (copies or 1) > 1
    counts_trips |= may_wrap and cx.index(node.operands[0]).low < 0
    bounds = [first, last, step]
    if may_wrap or counts_trips:
        attributes["unsignedCmp"] = unit_attr()
    if counts_trips:
        bounds = [emit.zero(type), _trips(emit, type, *bounds), emit.constant(1, type)]
    elif may_wrap and cx.index(node.operands[1]).low < 0:
        bounds[1] = emit.pure("arith.maxsi", type, last, emit.zero(type))
    loop = emit.op("scf.for", [*bounds, *initial], types, 1, **attributes)
    with emit.inside(loop, 0, type, *types) as (counter, *carried):
        if counts_trips:
            counter = emit.pure("arith.muli", type, counter, step)
            counter = emit.pure("arith.addi", type, counter, first)
        index = cx.ints.atom(counter, *_induction(cx, node)) if is_plain else counter
        yielded = cx.call(body, [[index], *cx.receive(node.results, carried)])
        emit.op("scf.yield", cx.carry(node.results, yielded))
    cx.frame.values.update(zip(node.results, cx.receive(node.results, loop.results), strict=True))


class _Induction(NamedTuple):
    """What is known of a loop's index, as `Integers.atom` takes it."""

    bits: int
    low: int
    high: int
    divisor: int
    sample: Any
    upper: tuple[Int, ...]


def _induction(cx: Lowering, node: Node) -> _Induction:
    first, last, step = (cx.index(bound) for bound in node.operands[:3])
    bits, divisor = bits_of(node.operand_types[0]), math.gcd(first.divisor, step.divisor) or 1
    high = max((last.high - 1) // divisor * divisor, first.low)
    upper = (last - math.gcd(divisor, last.divisor),)
    return _Induction(bits, first.low, high, divisor, first.sample, upper)


def _may_step_past_its_type(cx: Lowering, node: Node) -> bool:
    index, (last, step) = _induction(cx, node), map(cx.index, node.operands[1:3])
    # `ptxas` divides the distance between the bounds by the step, and lets that distance wrap.
    reach = last.high - index.low if index.low < 0 and step.high > 1 else index.high
    return not Int(max(reach, index.high) + step.high).fits(index.bits)


def _trips(emit: Emitter, type: str, first: ir.Value, last: ir.Value, step: ir.Value) -> ir.Value:
    """As an unsigned number, which holds the distance between any two signed ones."""
    one = emit.constant(1, type)
    span = emit.pure("arith.subi", type, emit.pure("arith.subi", type, last, first), one)
    trips = emit.pure("arith.addi", type, emit.pure("arith.divui", type, span, step), one)
    return emit.select(compare(emit, CmpIPredicate.slt, first, last), type, trips, emit.zero(type))


@alone("scf.while")
def _while(cx: Lowering, node: Node) -> None:
    emit, (before, after) = cx.emit, node.bodies
    types, result_types = cx.carried_types(node.operands), cx.carried_types(node.results)
    initial = cx.carry(node.operands, [cx.frame.find(value) for value in node.operands])
    loop = emit.op("scf.while", initial, result_types, 2)
    with emit.inside(loop, 0, *types) as carried:
        (proceed,), *passed = cx.call(before, cx.receive(node.operands, carried))
        flag = cx.registers.value(proceed, "i1")
        emit.op("scf.condition", [flag, *cx.carry(node.results, passed)])
    with emit.inside(loop, 1, *result_types) as carried:
        yielded = cx.call(after, cx.receive(node.results, carried))
        emit.op("scf.yield", cx.carry(node.operands, yielded))
    cx.frame.values.update(zip(node.results, cx.receive(node.results, loop.results), strict=True))


@alone("tile.role")
def _role(cx: Lowering, node: Node) -> None:
    """Neighbouring roles that share no thread become one chain of branches.

    That shows ptxas that no thread runs two of them, so each can have its own registers.
    """
    chain = [node]
    while cx.following and cx.following[-1].name == node.name:
        threads = threads_inside(cx.following[-1].op)
        if any(threads.overlaps(threads_inside(role.op)) for role in chain):
            break
        chain.append(cx.following.pop())
    results = [value for role in chain for value in role.results]
    cx.frame.values.update(zip(results, _choose_role(cx, chain, cx.range.threads), strict=True))


def _choose_role(cx: Lowering, chain: list[Node], left: Threads) -> list[Points]:
    """`left` holds all threads that get this far."""
    role, *others = chain
    threads, outer = threads_inside(role.op), cx.range
    later = [value for other in others for value in other.results]

    def run() -> list[Points | None]:
        cx.range = ThreadRange(cx.ids, threads)
        yielded = cx.call(role.bodies[0])
        cx.range = outer
        return [*yielded, *[None] * len(later)]

    def skip() -> list[Points | None]:
        first = threads.last if threads.first == left.first else left.first
        last = threads.first if threads.last == left.last else left.last
        return [*[None] * len(role.results), *_choose_role(cx, others, Threads(first, last))]

    cx.emit.location = role.location
    return cx.branch(
        cx.ids.inside(threads, left), role.results + later, run, skip if others else None
    )
