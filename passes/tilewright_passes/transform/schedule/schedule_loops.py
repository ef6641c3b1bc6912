"""Decides who runs each statement of a kernel, and when."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace

from mlir import ir
from mlir.dialects import scf

from tilewright_ir import tile
from tilewright_ir.attributes import AHEAD, ORDER, ROLE, STAGE, TURN
from tilewright_ir.diagnostics import place, remark
from tilewright_ir.targets import MAX_BLOCK_THREADS, WARP_THREADS, WARPGROUP_THREADS
from tilewright_ir.types import shape_of

from ...analysis.buffers import label_of
from ...analysis.by_hand import ByHand
from ...analysis.channels import MMA, PRODUCER
from ...analysis.dependences import Dependences
from ...analysis.fetches import inputs_of, stages_of
from ...analysis.hazards import meeting_in
from ...analysis.in_flight import Step, Wait
from ...analysis.loop_graph import Graph, Statement
from ...analysis.mma_warp import why_no_mma_warp
from ...analysis.registers import launch_registers, least_at_launch, peak_registers
from ...analysis.resources import consumer_registers, plan_resources
from ...analysis.slices import backward_slice, is_repeatable
from ...analysis.structure import (
    Op,
    attribute,
    enclosing,
    identity,
    is_defined_in,
    is_disabled,
    walk,
)
from ...analysis.tcgen05 import is_tcgen05
from ...base import KernelPass
from ...edit import set_attribute
from .modulo import ASYNC_MMAS, Estimate, Schedule, Search

_BY_HAND = "use T.gemm for every MMA of the loop"
_HOIST = "load it in every iteration, from a place that does not depend on earlier ones"
_TOLERATED_SPILL = 16
_MOST_STATEMENTS = 200
"""The search takes time quadratic in them."""
_LEAST_GAIN = 0.02
"""Less is within the error of the estimate."""
_TIE = 0.05
"""Of schedules this close, the one that departs least from the source is taken."""
_CONTENDED = 0.75
"""Special functions that take this share of the MMAs' time stall each other if they meet."""


class ScheduleLoops(KernelPass):
    """Gives each statement a role, and those of a loop a stage and an order.

    Fetches go to producer warps and tcgen05 MMAs to a warp of their own, where the block has room.
    For each loop it then takes, of the schedules that dependences and registers allow, the one
    with the shortest trip. Rotation, MMAs in flight over the back edge and a second accumulator
    are all outcomes. `tile.turn` marks what warpgroups run one at a time, and `tile.ahead` says how
    early the author's own threads start a fetch.

    ```mlir
    %s = tile.gemm %q, %k             %s = tile.gemm %q, %k           {stage = 0, order = 0}
    %p = tile.parallel ... %s         %p = tile.parallel ... %s       {stage = 0, order = 2}
    %o = tile.gemm %p, %v into %acc   %o = tile.gemm %p, %v into %acc {stage = 1, order = 1}
    ```
    """

    name = "tile-schedule"

    def apply(self, kernel: tile.KernelOp) -> None:
        found = walk(kernel, tile.FetchOp | tile.GemmOp)
        fetches = [op for op in found if isinstance(op, tile.FetchOp)]
        mmas = [op for op in found if attribute(op, "via") in ASYNC_MMAS]
        if not fetches and not mmas:
            return
        by_hand, dependences = ByHand(kernel), Dependences(kernel)
        _assign_roles(
            kernel, fetches, list(filter(is_tcgen05, mmas)), by_hand, dependences.changing
        )
        own = [op for op in fetches if ROLE not in op.attributes]
        overlapped = [] if is_disabled(kernel, "overlap") else mmas
        around = (enclosing(op, scf.ForOp) for op in (*overlapped, *own))
        for loop in {identity(loop): loop for loop in around if loop is not None}.values():
            graph = Graph(loop.body, dependences, loop)
            schedule = Schedule.serial(graph)
            if (manual := by_hand.mma_in_flight(loop)) is not None:
                _decline(loop, f"the MMA at {place(manual)} is scheduled by hand", _BY_HAND, 0.0)
            elif overlapped and any(each.via in ASYNC_MMAS for each in graph.statements):
                schedule = self._choose(kernel, graph) or schedule
            _record(graph, schedule)
        for fetch in (op for op in own if AHEAD not in op.attributes and stages_of(op) > 1):
            text = f"`{label_of(fetch.ring)}` is filled in order, as there is no producer, and"
            text += " the loop's index alone does not say whether and where it is loaded"
            remark(fetch, "pipeline", text, taken=False, help=_HOIST, cost=0.4)

    def _choose(self, kernel: tile.KernelOp, graph: Graph) -> Schedule | None:
        loop = graph.loop
        if len(graph.statements) > _MOST_STATEMENTS:
            _decline(loop, f"it has over {_MOST_STATEMENTS} statements", "unroll less of it", 0.1)
            return None
        search = Search(graph)
        best = search.with_early_writes(_fastest(kernel, search))
        _explain(search, best.schedule)
        for ring, taken in Counter(s.op.ring for s in graph.fetches() if stages_of(s.op)).items():
            if shape_of(ring)[0] < 2 * taken:
                reason = f"`{label_of(ring)}` has too few stages"
                _decline(loop, reason, f"ask for {2 * taken} stages, with tiles that fit", 0.3)
        return replace(best.schedule, turn=_turn(search, best))


def _decline(loop: Op, reason: str, way_out: str, cost: float) -> None:
    text = f"the loop's MMAs overlap less than they could, because {reason}"
    remark(loop, "schedule", text, taken=False, help=way_out, cost=cost)


def _assign_roles(
    kernel: Op, fetches: list[Op], tcgen05: list[Op], by_hand: ByHand, changing: set[ir.Value]
) -> None:
    private = {op.ring for op in fetches if _is_private(op, changing)}
    shared = [op for op in fetches if op.ring not in private]
    pipelined = [op for op in shared if stages_of(op)]
    if pipelined and (declined := _why_no_producer(kernel, shared, by_hand)):
        text = f"there is no producer, because {declined[0]}"
        remark(pipelined[0], "roles", text, taken=False, help=declined[1], cost=0.15)
    elif pipelined:
        for op in shared:
            set_attribute(op, ROLE, PRODUCER)
    if tcgen05 and (reason := why_no_mma_warp(kernel, tcgen05)):
        text = f"the threads wait for each product, because {reason}"
        help = "let all threads multiply tiles that a T.Pipelined loop copies, under scalar tests"
        remark(tcgen05[0], "schedule", text, taken=False, help=help, cost=0.3)
    else:
        for op in tcgen05:
            set_attribute(op, ROLE, MMA)


def _is_private(fetch: Op, changing: set[ir.Value]) -> bool:
    """Whether only its own threads can tell where and whether it loads."""
    steering = backward_slice(inputs_of(fetch), [fetch]).ops.values()
    own = next((op for op in steering if not is_repeatable(op, changing)), None)
    if own is not None and not enclosing(fetch, tile.RoleOp):
        text = f"no producer fills `{label_of(fetch.ring)}`, as it lacks the value at {place(own)}"
        way_out = "compute that from scalars and tensors that are only read"
        remark(fetch, "roles", text, taken=False, help=way_out, cost=0.15)
    return own is not None


def _why_no_producer(kernel: Op, fetches: list[Op], by_hand: ByHand) -> tuple[str, str] | None:
    """The reason and the way out."""
    threads = kernel.threads.value
    if is_disabled(kernel, "specialize"):
        return "warp specialisation is turned off", "turn it on in `pass_configs`"
    if reason := by_hand.why_no_more_threads():
        return reason, "leave that to the compiler"
    if threads % WARP_THREADS or threads + WARPGROUP_THREADS > MAX_BLOCK_THREADS:
        most = MAX_BLOCK_THREADS - WARPGROUP_THREADS
        way_out = f"use whole warps, and at most {most} threads"
        return f"no producer warps can follow {threads} threads", way_out
    needed = peak_registers(kernel)
    left = plan_resources(kernel, fetches, needed).registers
    spills = left + _TOLERATED_SPILL < min(needed, launch_registers(threads, 1))
    if spills or left < least_at_launch(kernel):
        text = f"a producer would leave {left} registers a thread, and about {needed} are needed"
        return text, "hold smaller tiles in fragments"
    return None


def _fastest(kernel: tile.KernelOp, search: Search) -> Estimate:
    """The warpgroups of a block fill each other's gaps, so a gain counts against their sum."""
    serial, busy = search.serial, [sum(unit) for unit in zip(*search.cycles.values(), strict=True)]
    scale = max(serial.cycles, search.groups * max(busy))
    better = [e for e in search.candidates() if serial.cycles - e.cycles >= _LEAST_GAIN * scale]
    better = [each for each in better if not _starves(search.graph, each.schedule)]
    base = peak_registers(kernel) - serial.registers if better else 0

    def fits(each: Estimate) -> bool:
        needed = base + each.registers
        return each.registers <= serial.registers or needed <= consumer_registers(kernel, needed)

    possible = list(filter(fits, better)) or [serial]
    least = min(each.cycles for each in possible)
    close = (each for each in possible if each.cycles - least <= _TIE * scale)
    best = min(close, key=lambda each: sum(each.schedule.stages.values()))
    missed = min(better, key=lambda each: each.cycles, default=best)
    if (loss := (best.cycles - missed.cycles) / scale) > _TIE:
        needed = base + missed.registers
        have = consumer_registers(kernel, needed)
        reason = f"that would need about {needed} registers a thread, and it has {have}"
        way_out = "hold smaller tiles in fragments, or share them among more threads"
        _decline(search.graph.loop, reason, way_out, loss / search.groups)
    return best


def _ahead(graph: Graph, schedule: Schedule, fetch: Statement) -> int:
    """The slots of its ring that the threads do not hold."""
    held = schedule.stages[graph.slots[fetch.op.result]] - schedule.stages[fetch] + 1
    return shape_of(fetch.op.ring)[0] - held


def _starves(graph: Graph, schedule: Schedule) -> bool:
    """Without a producer, a slot is worth more to a load than to an MMA until two are under way."""
    own = (fetch for fetch in graph.fetches() if ROLE not in fetch.op.attributes)
    return any(_ahead(graph, schedule, s) < min(shape_of(s.op.ring)[0] - 1, 2) for s in own)


def _explain(search: Search, schedule: Schedule) -> None:
    late = [mma for mma in search.mmas if schedule.stages[mma]]
    if late:
        text = f"the MMA at {place(late[0].op)} overlaps the next iteration's other work"
    elif schedule.last_stage:
        text = "each iteration's MMAs run while the next iteration starts"
    elif schedule.order != search.graph.statements:
        text = "the MMAs start before the work that they do not need"
    else:
        return
    remark(search.graph.loop, "schedule", text)


def _turn(search: Search, chosen: Estimate) -> list[Statement]:
    """What the warpgroups had better run one at a time, where they start MMAs in one burst."""
    loop, order, stages = search.graph.loop, chosen.schedule.order, chosen.schedule.stages
    mmas = [each for each in order if each.via == "wgmma"]
    first = next((n for n, e in enumerate(chosen.events) if isinstance(e, Wait)), 0)
    later = [event.statement for event in chosen.events[first:] if isinstance(event, Step)]
    works = any(isinstance(each.op, tile.ParallelOp | tile.ReduceOp) for each in later)
    if search.groups < 2 or len(mmas) < 2 or not works or any(each.via for each in later):
        return []
    if {attribute(op, ROLE) for op in walk(loop, tile.FetchOp)} != {PRODUCER}:
        return []
    special = [search.cycles[each].special for each in later]
    if search.groups > 2:
        unit, turn = "tensor cores", order[order.index(mmas[0]) : order.index(mmas[-1]) + 1]
    elif sum(special) >= _CONTENDED * sum(search.cycles[each].tensor for each in mmas):
        start = order.index(later[special.index(max(special))])
        unit, turn = "special-function unit", order[start:]
    else:
        remark(loop, "schedule", "the tensor cores set the pace, and two alternate on them unasked")
        return []
    rings = [fetch.op.ring for fetch in search.graph.fetches()]
    reason = meeting_in(loop)
    for fetch in (op for each in turn for op in walk(each.op, tile.FetchOp)):
        release = search.graph.slots.get(fetch.result)
        is_late = release is None or stages[release] > stages[search.graph.makers[fetch.result]]
        if is_late or rings.count(fetch.ring) > 1:
            reason = f"one could wait in its turn for a slot of `{label_of(fetch.ring)}`"
    if reason:
        text = f"the warpgroups do not take turns on the {unit}, because {reason}"
        way_out = "let each warpgroup work on its own rows, and load each buffer once an iteration"
        remark(loop, "schedule", text, taken=False, help=way_out, cost=0.08)
        return []
    remark(loop, "schedule", f"the warpgroups take turns on the {unit}")
    return turn


def _record(graph: Graph, schedule: Schedule) -> None:
    for number, each in enumerate(schedule.order):
        set_attribute(each.op, STAGE, schedule.stages[each])
        set_attribute(each.op, ORDER, number)
    for each in schedule.turn:
        set_attribute(each.op, TURN)
    rings = [fetch.op.ring for fetch in graph.fetches()]
    for fetch in graph.fetches() if graph.guard is None and schedule.last_stage < 2 else ():
        op, index = fetch.op, graph.loop.induction_variable
        taken = (value for value in inputs_of(op) if is_defined_in(value, graph.loop))
        is_known = graph.is_steady and all(value in graph.free or value == index for value in taken)
        if ROLE not in op.attributes and is_known and rings.count(op.ring) == 1:
            set_attribute(op, AHEAD, ahead := max(_ahead(graph, schedule, fetch), 0))
            text = f"the threads start filling `{label_of(op.ring)}` {ahead} ahead"
            remark(op, "pipeline", text)
