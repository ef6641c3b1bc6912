"""Lets one iteration's elementwise work overlap the last product of the iteration before."""

from __future__ import annotations

from dataclasses import dataclass

from mlir import ir
from mlir.dialects import scf

from tilewright_ir import tile
from tilewright_ir.diagnostics import place, remark
from tilewright_ir.types import is_tile, space_of

from ...analysis.buffers import label_of
from ...analysis.effects import accesses, has_side_effects, orders_memory, scheduled_by_hand
from ...analysis.fetches import is_filling
from ...analysis.registers import consumer_registers, peak_registers, tile_registers
from ...analysis.structure import (
    Op,
    attribute,
    block_of,
    body,
    identity,
    is_disabled,
    is_result_of,
    operands_within,
    ops,
    statement_in,
    terminator,
    users,
    walk,
)
from ...base import KernelPass
from ...edit import ValueMap, before, clone, following, if_it_runs, loop_like
from ...steps import later_bounds


@dataclass(frozen=True)
class _Rotation:
    """A loop body in three parts. The tail of one iteration moves between the next one's two."""

    early: list[Op]
    late: list[Op]
    tail: list[Op]
    crossing: list[ir.Value]
    """What the tail takes from the rest of its iteration."""
    tail_channels: set[int]


@dataclass(frozen=True)
class RotateLoops(KernelPass):
    """Delays the closing products of a loop until the next iteration has started its first.

    It fires on a loop whose body is wgmma or tcgen05 products, elementwise work on their results,
    and products that take the outcome from registers into accumulators that nothing else reads.
    `tile-overlap-mma` then runs the elementwise work beside delayed wgmmas. It declines if the
    delayed part uses memory that the loop changes, or if holding its operands would spill.
    """

    name = "tile-rotate-loops"

    def apply(self, kernel: tile.KernelOp) -> None:
        if scheduled_by_hand(kernel) or is_disabled(kernel, "overlap"):
            return
        for loop in reversed(walk(kernel, scf.ForOp)):
            closing = _closing_products(loop)
            if not closing:
                continue
            plan = _plan(loop, closing)
            if isinstance(plan, _Rotation):
                needed = peak_registers(kernel) + sum(map(tile_registers, plan.crossing))
                if needed > (have := consumer_registers(kernel, needed)):
                    plan = f"it would need about {needed} registers a thread, and has {have}"
            if isinstance(plan, str):
                remark(loop, "schedule", f"this loop is not rotated, because {plan}", taken=False)
            else:
                text = (
                    f"the product at {place(closing[0])} overlaps the next iteration's other work"
                )
                remark(loop, "schedule", text)
                _rotate(loop, plan)


def _dependents(statements: list[Op], values: set[ir.Value]) -> list[Op]:
    found, reached = [], set(values)
    for op in statements:
        if reached.intersection(operands_within(op)):
            found.append(op)
            reached.update(op.results)
    return found


def _closing_products(loop: scf.ForOp) -> list[Op]:
    """The products that end the body, if their A is computed from those before them."""
    *statements, end = ops(body(loop))
    gemms = [op for op in statements if isinstance(op, tile.GemmOp)]
    if len(gemms) != len(walk(loop, tile.GemmOp)):
        return []
    closing: list[Op] = []
    while gemms and is_tile(gemms[-1].a) and users(gemms[-1].result) == [end]:
        closing.insert(0, gemms.pop())
    if not gemms or any(attribute(op, "via") == "mma" for op in gemms + closing):
        return []
    fed = _dependents(statements, {gemms[-1].result})
    return closing if all(is_result_of(op.a, fed) for op in closing) else []


def _plan(loop: scf.ForOp, closing: list[Op]) -> _Rotation | str:
    """The rotation, or why there is none."""
    *statements, end = ops(body(loop))
    arguments = list(body(loop).arguments)
    results = [op.result for op in closing]
    channels = {number for number, value in enumerate(end.operands) if value in results}
    accumulators = {arguments[number + 1] for number in channels}
    tail = {identity(op): op for op in (*closing, *_dependents(statements, accumulators))}
    for op in tail.values():
        if has_side_effects(op) or (isinstance(op, tile.GemmOp) and op not in closing):
            return f"its accumulator is also used at {place(op)}"
    made = accumulators | {value for op in tail.values() for value in op.results}
    if any(value in made for number, value in enumerate(end.operands) if number not in channels):
        return "its accumulator feeds another value that the loop carries"
    if reason := _take_buffers_along(loop, tail):
        return reason

    head = [op for op in statements if identity(op) not in tail]
    cut = max(number for number, op in enumerate(head) if isinstance(op, tile.GemmOp)) + 1
    own = {*arguments, *(value for op in head for value in op.results)} - accumulators
    moved = [op for op in statements if identity(op) in tail]
    crossing = list(dict.fromkeys(v for op in moved for v in operands_within(op) if v in own))
    if any(space_of(value) for value in crossing):
        return "its closing product shares a window with the rest of the loop"
    return _Rotation(head[:cut], head[cut:], moved, crossing, channels)


def _take_buffers_along(loop: scf.ForOp, tail: dict[int, Op]) -> str | None:
    """Adds the fetches and windows that the tail reads. Returns why it cannot, if so."""
    block, everything = body(loop), [a for a in accesses(loop) if not is_filling(a.op)]
    if any(orders_memory(op) for op in walk(loop) if not op.regions):
        return "it synchronises or has other effects"
    for access in [a for op in tail.values() for a in accesses(op)]:
        changes = [a.op for a in everything if a.root == access.root and a.writes]
        others = [a.op for a in everything if a.root == access.root and a.op not in changes]
        streams = all(
            isinstance(op, tile.FetchOp | tile.ReleaseOp) and block_of(op) == block
            for op in changes
        )
        private = all(identity(statement_in(block, op)) in tail for op in others)
        if changes and not (streams and private):
            return f"the rest of the loop also needs or changes `{label_of(access.root)}`"
        tail.update((identity(op), op) for op in changes)
    for op in reversed(ops(block)):
        readers = users(op.result) if isinstance(op, tile.SliceOp) else []
        if readers and all(identity(statement_in(block, user)) in tail for user in readers):
            tail[identity(op)] = op
    return None


def _rotate(loop: scf.ForOp, plan: _Rotation) -> None:
    index, *carried = body(loop).arguments
    yielded = list(terminator(body(loop)).operands)
    delayed = {access.root for op in plan.tail for access in accesses(op)}
    releases = []
    for op in following(loop):
        if not isinstance(op, tile.ReleaseOp):
            break
        releases += [op] if op.ring not in delayed else []

    def run(statements: list[Op], values: ValueMap) -> ValueMap:
        for op in statements:
            clone(op, values)
        return values

    def state(head: ValueMap, tail: ValueMap | None) -> list[ir.Value]:
        values = [head.get(value, value) for value in yielded]
        for number in plan.tail_channels:
            values[number] = head[carried[number]] if tail is None else tail[yielded[number]]
        return values + [head[value] for value in plan.crossing]

    def run_tail(values: list[ir.Value]) -> ValueMap:
        inputs = {carried[number]: values[number] for number in plan.tail_channels}
        inputs.update(zip(plan.crossing, values[len(carried) :], strict=True))
        return run(plan.tail, inputs)

    with if_it_runs(loop) as (results, otherwise):
        first = dict(zip([index, *carried], [loop.lowerBound, *loop.initArgs], strict=True))
        start = state(run(plan.early + plan.late, first), None)
        steady = loop_like(loop, *later_bounds(loop), start)
        with ir.InsertionPoint(steady.body):
            arguments = list(steady.body.arguments)
            head = run(plan.early, dict(zip([index, *carried], arguments, strict=False)))
            tail = run_tail(arguments[1:])
            scf.YieldOp(state(run(plan.late, head), tail))
        run(releases, {})
        tail = run_tail(list(steady.results))
        for number, value in enumerate(yielded):
            results.append(tail[value] if number in plan.tail_channels else steady.results[number])
    with before(otherwise):
        run(releases, {})
    for op in releases:
        op.erase()
