"""Where a sequence of statements must wait for the MMAs that it has started."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from typing import NamedTuple

from mlir import ir
from mlir.dialects import arith, scf

from tilewright_ir import tile
from tilewright_ir.types import is_tile, shape_of

from .instructions import Effect
from .loop_graph import Graph, Statement
from .mma import plan_mma
from .structure import Op, body, ops, users, walk

_ENDS_MMAS = Effect.MMA_GROUP | Effect.REGISTERS
_HANDS_OVER = Effect.RELEASE | Effect.WAITS
_RING_OPS = tile.FetchOp | tile.ReleaseOp


class Step(NamedTuple):
    """One run of a statement."""

    statement: Statement
    iteration: int


class Wait(NamedTuple):
    done: list[Step]
    pending: int
    """How many later MMAs may go on."""
    results: list[Step]
    """Those of `done` whose result no later MMA has taken over as its accumulator."""
    frees_registers: bool
    """The next statement wants the registers of an operand, which `ptxas` cannot see."""


Event = Step | Wait


@dataclass
class _Flight:
    step: Step
    is_taken_over: bool = False
    releases: list[Step] = field(default_factory=list)
    """Of slots that it reads. They follow its wait."""


class InFlight:
    """Follows one sequence of steps, and puts each wait as late as dependences allow."""

    def __init__(self, graph: Graph, vias: tuple[str, ...] = ("wgmma",)) -> None:
        self._graph, self._vias = graph, vias
        self._flights: list[_Flight] = []
        self._grounded: set[Statement] = set()
        self._accumulates = cache(self._find_accumulated)
        self._overwriter = cache(self._find_overwriter)
        self._ends_all = cache(_ends_all)

    def run(self, steps: Iterable[Step], *, drains: bool) -> list[Event]:
        """Unless it `drains`, an MMA that only feeds the next iteration's may stay in flight."""
        events: list[Event] = []
        for step in steps:
            holders = [flight for flight in self._flights if self._blocks(flight, step)]
            if holders and step.statement.is_release:
                holders[-1].releases.append(step)
                continue
            if holders:
                events += self._retire(holders[-1], self._wants_registers(holders[-1], step))
            events.append(step)
            if step.statement.via in self._vias:
                for flight in self._flights:
                    flight.is_taken_over |= self._takes_over(flight, step)
                self._flights.append(_Flight(step))
        ending = [flight for flight in self._flights if drains or not self._can_cross(flight)]
        return events + (self._retire(ending[-1], False) if ending else [])

    def repeat(self, steps: Iterable[Step]) -> list[Event]:
        """For a steady state, which may run any number of times. It leaves no more in flight."""
        before = [replace(flight, releases=[]) for flight in self._flights]
        self._grounded = set(self._graph.statements) - {f.step.statement for f in before}
        events, self._flights = self.run(steps, drains=False), before
        return events

    def _retire(self, last: _Flight, frees_registers: bool) -> list[Event]:
        count = self._flights.index(last) + 1
        # A ring of one slot loads nothing until that is back, so it waits for no later MMA.
        for flight in self._flights[: count - 1]:
            if any(shape_of(step.statement.ring)[0] == 1 for step in flight.releases):
                return self._retire(flight, False) + self._retire(last, frees_registers)
        done, self._flights = self._flights[:count], self._flights[count:]
        results = [flight.step for flight in done if not flight.is_taken_over]
        wait = Wait([flight.step for flight in done], len(self._flights), results, frees_registers)
        return [wait, *(release for flight in done for release in flight.releases)]

    def _blocks(self, flight: _Flight, step: Step) -> bool:
        """Whether the MMA must be over before the step."""
        statement, (mma, started) = step.statement, flight.step
        sources = [Step(edge.source, step.iteration - edge.distance) for edge in statement.inputs]
        if flight.step in sources and not self._takes_over(flight, step):
            return True
        for release in flight.releases:
            ring = release.statement.ring
            is_next = statement.is_release and statement.op.ring == release.statement.op.ring
            if is_next or release in sources or ring in statement.summary.writes:
                return True
        written = statement.summary.writes & mma.summary.reads
        if written and (started == step.iteration or written.difference(self._graph.slots)):
            return True
        if statement.summary.effects & _HANDS_OVER and mma.summary.reads - self._only_fetched:
            return True
        return self._ends_all(statement) or self._wants_registers(flight, step)

    @cached_property
    def _only_fetched(self) -> set[ir.Value]:
        """The slots that no barrier of the author's can hand over, as no thread writes them."""
        own = (s for s in self._graph.statements if not isinstance(s.op, _RING_OPS))
        return set(self._graph.slots).difference(*(each.summary.writes for each in own))

    def _takes_over(self, flight: _Flight, step: Step) -> bool:
        return self._accumulates(step.statement, step.iteration) == flight.step

    def _wants_registers(self, flight: _Flight, step: Step) -> bool:
        mma, started = flight.step
        return step.iteration > started and self._overwriter(mma) is step.statement

    def _can_cross(self, flight: _Flight) -> bool:
        """Only a cycle of MMAs keeps its accumulator in the same registers."""
        mma = earlier = flight.step.statement
        if flight.releases or is_tile(mma.op.a) or mma in self._grounded:
            return False
        for _ in self._graph.statements:
            if (step := self._accumulates(earlier, 0)) is None or step.statement is mma:
                return step is not None
            earlier = step.statement
        return False

    def _find_accumulated(self, mma: Statement, iteration: int) -> Step | None:
        """The MMA whose result this one can take as its accumulator while that is in flight."""
        acc = mma.op.acc if mma.via else None
        edge = None if acc is None else self._graph.source_of(acc)
        if edge is None or edge.source.via != mma.via or edge.distance > 1:
            return None
        if any(len(self._readers(value)) > 1 for value in (acc, edge.value)):
            return None
        if mma.via == "wgmma":
            plans = plan_mma(edge.source.op), plan_mma(mma.op)
            if len({(plan.instruction_n, plan.instruction_k) for plan in plans}) > 1:
                return None
        return Step(edge.source, iteration - edge.distance)

    def _readers(self, value: ir.Value) -> list[Op]:
        """Leaving out the iterations that a guard skips."""
        guard = self._graph.guard
        found = users(value)
        return found if guard is None else [op for op in found if not _skips(op, guard)]

    def _find_overwriter(self, mma: Statement) -> Statement | None:
        """The statement that computes the next iteration's A, if this one's is in registers.

        It is the one before any cast, so that `ptxas` can fill the gaps between its slow
        instructions with the cast's.
        """
        maker = self._graph.makers.get(mma.op.a) if is_tile(mma.op.a) else None
        while maker is not None and _only_casts(maker.op) and maker.inputs:
            maker = maker.inputs[0].source
        return maker


def _skips(op: Op, guard: Op) -> bool:
    return bool(op.operation.block == body(guard, 1))


def _only_casts(op: Op) -> bool:
    if isinstance(op, tile.ParallelOp) and len(op.operands) == 1:
        return all(isinstance(inner, arith.TruncFOp) for inner in ops(body(op))[:-1])
    return isinstance(op, tile.ConvertOp)


def _ends_all(statement: Statement) -> bool:
    op = statement.op
    # A `mma.sync` would queue for the tensor cores too, and `ptxas` may serialise all over it.
    if statement.summary.effects & _ENDS_MMAS or statement.via == "mma":
        return True
    if isinstance(op, scf.IfOp):
        roles = walk(op, tile.RoleOp)
        return bool(walk(op, tile.GemmOp) or (roles and statement.summary.is_tile_statement))
    is_compound = isinstance(op, scf.ForOp | scf.WhileOp | tile.RoleOp)
    return is_compound and statement.summary.is_tile_statement
