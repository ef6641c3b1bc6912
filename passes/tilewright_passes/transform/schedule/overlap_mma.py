"""Keeps wgmmas in flight until their results are needed."""

from __future__ import annotations

from dataclasses import dataclass, field

from mlir import ir
from mlir.dialects import arith, scf

from tilewright_ir import tile
from tilewright_ir.diagnostics import remark
from tilewright_ir.types import is_tile, shape_of

from ...analysis.buffers import label_of
from ...analysis.effects import accesses, is_collective, orders_memory, scheduled_by_hand
from ...analysis.mma import plan_mma
from ...analysis.structure import (
    Op,
    attribute,
    block_of,
    body,
    definer,
    is_disabled,
    is_result_of,
    is_same,
    operands_within,
    ops,
    terminator,
    users,
    walk,
)
from ...base import KernelPass
from ...edit import ValueMap, before, clone, if_it_runs, loop_like, scheduling_fence, set_attribute
from ...steps import later_bounds


@dataclass(frozen=True)
class OverlapMma(KernelPass):
    """Marks wgmmas `in_flight` and waits for each only where its result or operands are needed.

    A release moves below the wait for the last product that reads its slot. A loop that only
    accumulates streamed tiles keeps one iteration's products in flight while the next starts: its
    first iteration is peeled, which also lets `tile-simplify` fold the clear.
    """

    name = "tile-overlap-mma"

    def apply(self, kernel: tile.KernelOp) -> None:
        if scheduled_by_hand(kernel) or is_disabled(kernel, "overlap"):
            return
        for loop in reversed(walk(kernel, scf.ForOp)):
            if _only_accumulates(loop):
                _fly_over_back_edge(loop)
        waiting = (op for op in walk(kernel, tile.GemmOp) if _is_wgmma(op) and not op.in_flight)
        for block in dict.fromkeys(map(block_of, waiting)):
            _Flights(block).run()


def _is_wgmma(op: Op) -> bool:
    return isinstance(op, tile.GemmOp) and attribute(op, "via") == "wgmma"


def _chains_to(gemm: Op, user: Op) -> bool:
    """Whether `user` can take the result of `gemm` as its accumulator while it is in flight."""
    if not _is_wgmma(user) or not is_same(user.acc, gemm.result) or len(users(gemm.result)) > 1:
        return False
    first, second = plan_mma(gemm), plan_mma(user)
    return (first.instruction_n, first.instruction_k) == (
        second.instruction_n,
        second.instruction_k,
    )


def _only_accumulates(loop: scf.ForOp) -> bool:
    *statements, end = ops(body(loop))
    gemms = [op for op in statements if _is_wgmma(op)]
    if not gemms or any(is_tile(gemm.a) or gemm.acc is None for gemm in gemms):
        return False
    carried = list(body(loop).arguments)[1:]
    for gemm in (gemm for gemm in gemms if not is_result_of(gemm.acc, gemms)):
        if gemm.acc not in carried or len(users(gemm.acc)) > 1:
            return False
        last = gemm
        while (nexts := users(last.result)) and _chains_to(last, nexts[0]):
            last = nexts[0]
        if nexts != [end] or end.operands[carried.index(gemm.acc)] != last.result:
            return False
    for op in statements:
        if not isinstance(op, tile.FetchOp | tile.ReleaseOp) and op not in gemms:
            if any(is_collective(inner) or orders_memory(inner) for inner in walk(op)):
                return False
            if accesses(op, "shared"):
                return False
    rings = [op.ring for op in statements if isinstance(op, tile.FetchOp)]
    for ring in rings:
        if shape_of(ring)[0] < 2 * rings.count(ring):
            text = (
                f"each product is awaited before the next, as `{label_of(ring)}` has too few stages"
            )
            remark(loop, "schedule", text, taken=False)
            return False
    return bool(rings)


def _fly_over_back_edge(loop: scf.ForOp) -> None:
    remark(loop, "schedule", "each iteration's products run while the next iteration starts")
    *statements, end = ops(body(loop))
    gemms = [op for op in statements if _is_wgmma(op)]
    releases = [op for op in statements if isinstance(op, tile.ReleaseOp)]
    for gemm in gemms:
        set_attribute(gemm, "in_flight")

    def start(inputs: list[ir.Value]) -> list[ir.Value]:
        values: ValueMap = dict(zip(body(loop).arguments, inputs, strict=True))
        for op in statements:
            if op not in releases:
                clone(op, values)
        return [values.get(value, value) for value in end.operands]

    def retire(pending: int) -> None:
        with gemms[-1].location:
            tile.mma_wait(pending)
        for op in releases:
            clone(op, {})

    with if_it_runs(loop) as (results, _):
        first = start([loop.lowerBound, *loop.initArgs])
        steady = loop_like(loop, *later_bounds(loop), first)
        with ir.InsertionPoint(steady.body):
            following = start(list(steady.body.arguments))
            retire(len(gemms))
            scf.YieldOp(following)
        retire(0)
        for value, result in zip(end.operands, steady.results, strict=True):
            results.append(tile.settle(result) if is_result_of(value, gemms) else result)


def _only_casts(op: Op) -> bool:
    if isinstance(op, tile.ParallelOp) and len(op.operands) == 1:
        return all(isinstance(inner, arith.TruncFOp) for inner in ops(body(op))[:-1])
    return isinstance(op, tile.ConvertOp)


@dataclass
class _Flight:
    gemm: Op
    roots: set[ir.Value]
    reuses_registers: Op | None
    """The op that computes the next iteration's A, for the registers that this one reads.

    The wait comes before it, not just before the cast that follows it, so that `ptxas` can fill
    the gaps between its slow instructions with the casts.
    """
    releases: list[Op] = field(default_factory=list)


class _Flights:
    """Sinks the waits of one block."""

    def __init__(self, block: ir.Block) -> None:
        self._block = block
        self._pending: list[_Flight] = []

    def run(self) -> None:
        statements = ops(self._block)
        for op in statements:
            if isinstance(op, tile.ReleaseOp):
                readers = [flight for flight in self._pending if op.ring in flight.roots]
                if readers:
                    readers[-1].releases.append(op)
                continue
            blocking = [n for n, flight in enumerate(self._pending) if self._blocks(flight, op)]
            if blocking:
                with before(op):
                    if is_same(self._pending[blocking[-1]].reuses_registers, op):
                        scheduling_fence()
                    self._retire(blocking[-1] + 1)
            if _is_wgmma(op):
                set_attribute(op, "in_flight")
                roots = {access.root for access in accesses(op)}
                self._pending.append(_Flight(op, roots, self._next_operand(op)))
        if self._pending:
            with ir.InsertionPoint(self._block), statements[-1].location:
                self._retire(len(self._pending))

    def _blocks(self, flight: _Flight, op: Op) -> bool:
        """Whether `flight` must be over before `op`."""
        if isinstance(op, scf.YieldOp | scf.ConditionOp | tile.YieldOp | tile.RoleOp):
            return True
        if flight.gemm.result in operands_within(op) and not _chains_to(flight.gemm, op):
            return True
        # Both would queue for the tensor cores, and `ptxas` may serialise every wgmma over it.
        if isinstance(op, tile.GemmOp) and attribute(op, "via") == "mma":
            return True
        if isinstance(op, tile.FetchOp):
            held = [r for f in self._pending for r in f.releases if r.ring == op.ring]
            return len(held) >= shape_of(op.ring)[0] and held[0] in flight.releases
        inside = walk(op)
        if any(map(orders_memory, inside)) or any(map(is_collective, inside[1:])):
            return True
        written = {access.root for access in accesses(op, "shared") if access.writes}
        return bool(written & flight.roots) or is_same(flight.reuses_registers, op)

    def _next_operand(self, gemm: Op) -> Op | None:
        carried = list(self._block.arguments)[1:]
        if not isinstance(self._block.owner, scf.ForOp) or gemm.a not in carried:
            return None
        maker = definer(terminator(self._block).operands[carried.index(gemm.a)])
        while maker is not None and _only_casts(maker) and definer(maker.operands[0]) is not None:
            maker = definer(maker.operands[0])
        return maker

    def _retire(self, count: int) -> None:
        done, self._pending = self._pending[:count], self._pending[count:]
        with done[-1].gemm.location:
            tile.mma_wait(len(self._pending))
        for flight in done:
            result = flight.gemm.result
            if not any(_chains_to(flight.gemm, user) and user.in_flight for user in users(result)):
                settled = tile.SettleOp(result)
                result.replace_all_uses_except(settled.result, settled.operation)
        for release in (release for flight in done for release in flight.releases):
            clone(release, {})
            release.erase()
