"""Finds the stage and the order of each statement of a loop."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from tilewright_ir.targets import WARPGROUP_THREADS
from tilewright_ir.types import space_of

from ...analysis.in_flight import Event, InFlight, Step, Wait
from ...analysis.latencies import MMA_LATENCY, Cycles, cycles_of
from ...analysis.loop_graph import Graph, Statement
from ...analysis.registers import tile_registers
from ...analysis.structure import threads_of
from ...records import record

ASYNC_MMAS = ("wgmma", "tcgen05")
_MOVE_CYCLES = 4
"""For each warpgroup. A tile that is alive twice is copied after its wait, which nothing hides."""


@record
class Schedule:
    """Each trip runs the statements in `order`, those of stage `s` for the iteration `s` back."""

    stages: dict[Statement, int]
    order: list[Statement]
    turn: Sequence[Statement] = ()
    """The stretch of a trip that the warpgroups run one at a time."""

    @staticmethod
    def serial(graph: Graph) -> Schedule:
        """One stage, in the order of the source."""
        return Schedule(dict.fromkeys(graph.statements, 0), graph.statements)

    @property
    def last_stage(self) -> int:
        return max(self.stages.values(), default=0)

    def events(self, flights: InFlight) -> tuple[list[Event], list[Event], list[Event]]:
        """The prologue, one trip of the steady state, and the epilogue.

        Both that trip and the epilogue number iterations as if they came right after the prologue.
        """
        last = self.last_stage

        def steps(trips: range, iterations: int) -> list[Step]:
            every = (Step(s, trip - self.stages[s]) for trip in trips for s in self.order)
            return [step for step in every if 0 <= step.iteration < iterations]

        prologue = flights.run(steps(range(last), last), drains=False)
        steady = flights.repeat(steps(range(last, last + 1), last + 1))
        return prologue, steady, flights.run(steps(range(last, 2 * last), last), drains=True)

    def broken_edge(self, graph: Graph) -> tuple[Statement, Statement] | None:
        """A statement, and one that it does not follow though it must."""
        places = {each: place for place, each in enumerate(self.order)}
        for each, edges in graph.edges.items():
            for source, distance, value in edges:
                stage = self.stages[source] - distance
                if (stage, places[source]) >= (self.stages[each], places[each]):
                    return each, source
                # No loop carries a window.
                if value is not None and space_of(value) and stage != self.stages[each]:
                    return each, source
        return None


class Estimate(NamedTuple):
    schedule: Schedule
    cycles: float
    """Of a trip, for a warpgroup that has the SM to itself."""
    registers: int
    events: list[Event]


class Search:
    """Stages come from cuts of the graph at an MMA, and orders from starting the MMAs first."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.groups = max(threads_of(graph.loop).count // WARPGROUP_THREADS, 1)
        self.mmas = [each for each in graph.statements if each.via in ASYNC_MMAS]
        self.cycles: dict[Statement, Cycles] = {s: cycles_of(s.op) for s in graph.statements}
        self._registers = {value: tile_registers(value) for value in graph.makers}
        self._followers: dict[Statement, list[Statement]] = {s: [] for s in graph.statements}
        for each, edges in graph.edges.items():
            for source, distance, value in edges:
                if source is not each and (distance == 0 or value is not None):
                    self._followers[source].append(each)
        self.serial = self.estimate(Schedule.serial(graph))

    def candidates(self) -> Iterator[Estimate]:
        cuts = [frozenset[Statement]()]
        for mma in self.mmas:
            cuts.append(self.delayed([mma]))
            # Results in tensor memory run ahead through the slots of their channel.
            if mma.via == "wgmma":
                cuts.append(self.delayed(s for s in self._followers[mma] if s not in self.mmas))
        if all(mma.via == "wgmma" for mma in self.mmas):
            cuts.append(self.delayed(s for s in self.graph.statements if s.is_release))
        for late in dict.fromkeys(cut for cut in cuts if not cut.issuperset(self.mmas)):
            stages = {each: int(each in late) for each in self.graph.statements}
            rest = sorted(self.graph.statements, key=stages.__getitem__)
            early, others = ([s for s in self.mmas if stages[s] == n] for n in (0, 1))
            if late and not others and self.graph.guard is not None:
                continue  # Slots would be held over the iterations that are left out.
            # The next result that the threads need is the first MMA's, so no delayed one leads.
            for count in range(1 if others else len(early), len(early) + 1):
                wanted = [*early[:count], *others, *early[count:], *rest]
                schedule = Schedule(stages, self.ordered(stages, wanted))
                if schedule.broken_edge(self.graph) is None:
                    yield self.estimate(schedule)

    def with_early_writes(self, chosen: Estimate) -> Estimate:
        """Lets no wgmma pass a write to global memory that the source has beside an earlier one.

        To start a second, a warp waits for the first. In that time the write could have drained.
        """
        stages, order = chosen.schedule.stages, list(chosen.schedule.order)
        running, writes = None, list[Statement]()
        for each in self.graph.statements:
            if each.via == "wgmma":
                place = order.index(each)
                passed = [w for w in writes if order.index(w) > place and stages[w] == stages[each]]
                order[place:place], running, writes = passed, each, []
            elif any(edge.source is running and edge.value for edge in each.inputs):
                running = None
            elif running and "global" in map(space_of, each.summary.writes):
                writes.append(each)
        if order == chosen.schedule.order:
            return chosen
        return self.estimate(Schedule(stages, self.ordered(stages, order)))

    def delayed(self, seeds: Iterable[Statement]) -> frozenset[Statement]:
        """Those, all that depends on them, and what they take that is dearer to hold."""
        late = list(dict.fromkeys(seeds))
        for each in late:
            late += [other for other in dict.fromkeys(self._followers[each]) if other not in late]
        for each in reversed(self.graph.statements):
            followers = self._followers[each]
            if each.via or each in late or not followers or not set(late).issuperset(followers):
                continue
            taken = sum(self._registers[e.value] for e in each.inputs if e.value is not None)
            is_read = any(edge.source is each and edge.value for s in late for edge in s.inputs)
            if is_read and taken <= sum(self._registers[value] for value in each.op.results):
                late.append(each)
        return frozenset(late)

    def ordered(self, stages: dict[Statement, int], wanted: list[Statement]) -> list[Statement]:
        """Each in turn, after all that it needs of the same trip. Slots go back when they can."""
        position = {each: number for number, each in enumerate(self.graph.statements)}
        needs = {
            each: sorted(
                {e.source for e in edges if stages[e.source] - e.distance == stages[each]},
                key=position.__getitem__,
            )
            for each, edges in self.graph.edges.items()
        }
        order: dict[Statement, None] = {}
        releases = [each for each in self.graph.statements if each.is_release]

        def give_back() -> None:
            order.update((s, None) for s in releases if all(n in order for n in needs[s]))

        def place(each: Statement) -> None:
            if each not in order:
                for other in needs[each]:
                    place(other)
                order[each] = None
                give_back()

        give_back()
        for each in wanted:
            place(each)
        return list(order)

    def estimate(self, schedule: Schedule) -> Estimate:
        _, events, _ = schedule.events(InFlight(self.graph, ASYNC_MMAS))
        registers, moves = self._pressure(schedule, events)
        now = free = start = 0.0
        ends: dict[Step, float] = {}
        for trip in range(3):
            start = now
            for event in events:
                if isinstance(event, Wait):
                    mma, iteration = event.done[-1]
                    now = max(now, ends.get(Step(mma, iteration + trip), 0))
                    continue
                cycles = self.cycles[event.statement]
                now += cycles.issue
                if cycles.tensor:
                    free = max(free, now) + cycles.tensor
                    ends[Step(event.statement, event.iteration + trip)] = free + MMA_LATENCY
            now += moves * _MOVE_CYCLES * self.groups
        return Estimate(schedule, now - start, registers, events)

    def _pressure(self, schedule: Schedule, events: list[Event]) -> tuple[int, int]:
        """The most registers that the loop's tiles take, and the moves at the end of a trip."""
        length = len(events)
        starts = {e.statement: n for n, e in enumerate(events) if isinstance(e, Step)}
        ends = {s: n for n, e in enumerate(events) if isinstance(e, Wait) for s, _ in e.done}
        births = {v: schedule.stages[s] * length + starts[s] for v, s in self.graph.makers.items()}
        deaths = dict(births)
        for each in self.graph.statements:
            for _, distance, value in (edge for edge in each.inputs if edge.value is not None):
                place = ends[each] if each in ends and value == each.op.a else starts[each]
                time = (schedule.stages[each] + distance) * length + place
                deaths[value] = max(deaths[value], time)
        load, moves = [0] * length, 0
        for value, count in self._registers.items():
            moves += count * (deaths[value] - births[value] > length)
            for time in range(births[value], deaths[value]) if count else ():
                load[time % length] += count
        # A copy finds no op whose operand's registers it could take over.
        return max(load, default=0) + moves, moves
