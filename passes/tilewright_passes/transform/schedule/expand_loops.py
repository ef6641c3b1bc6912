"""Builds the loops that schedules describe."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache
from itertools import takewhile

from mlir import ir
from mlir.dialects import arith, scf

from tilewright_ir import tile
from tilewright_ir.attributes import AHEAD, ORDER, STAGE, TURN
from tilewright_ir.builders import constant
from tilewright_ir.diagnostics import KernelError, place
from tilewright_ir.targets import WARPGROUP_THREADS
from tilewright_ir.types import element_of, is_tile

from ...analysis.by_hand import ByHand
from ...analysis.dependences import Dependences
from ...analysis.effects import own_accesses
from ...analysis.fetches import inputs_of
from ...analysis.in_flight import Event, InFlight, Step, Wait
from ...analysis.loop_graph import Graph, Statement
from ...analysis.structure import (
    Op,
    attribute,
    block_of,
    blocks,
    body,
    enclosing,
    following,
    is_disabled,
    is_same,
    ops,
    walk,
)
from ...base import KernelPass
from ...edit import (
    after,
    before,
    clone,
    either,
    erase_dead,
    loop_like,
    replace,
    scheduling_fence,
    set_attribute,
    when,
)
from ...steps import first_index, later_bounds, stepped, takes
from .channels import OpenRing, new_channel, open_ring
from .modulo import Schedule

_VISITED = tile.GemmOp | tile.FetchOp | scf.ForOp
Key = tuple[ir.Value, int]
"""A value of the loop's body, in the iteration of that number."""


class ExpandLoops(KernelPass):
    """Builds the prologue, steady state and epilogue of each schedule, and waits for wgmmas.

    It decides nothing. A wait stands before the first statement that depends on its wgmma, and the
    release of a slot moves below the wait for its last reader.

    ```mlir
    scf.for %k = 0 to %n {                         scf.if 0 < %n {
      %a = tile.fetch %ring {order = 1}              fetch 0, gemm 0 {in_flight}
      %d = tile.gemm %a, %b into %c {order = 2}      scf.for %k = 1 to %n {
      tile.release %ring {stage = 1, order = 0}        fetch k, gemm k {in_flight}
    }                                                  tile.mma_wait 1, tile.release
                                                     }
                                                     tile.mma_wait 0, tile.release
                                                   }
    ```
    """

    name = "tile-expand-loops"

    def apply(self, kernel: tile.KernelOp) -> None:
        if not (found := walk(kernel, _VISITED)):
            return
        by_hand, dependences = ByHand(kernel), Dependences(kernel)
        unproduced = dict.fromkeys(op.ring for op in found if AHEAD in op.attributes)
        rings = {ring: open_ring(ring) for ring in unproduced}
        groups = kernel.threads.value // WARPGROUP_THREADS
        turns = cache(lambda: new_channel(kernel, "turn", groups, "turns"))

        def visit(outer: Op, is_async: bool) -> None:
            """Outer blocks come first, since their schedules count on the inner as they were."""
            if not is_async and not is_disabled(kernel, "overlap"):
                is_async = by_hand.mma_in_flight(outer) is None
            dependences.forget()
            if isinstance(outer, scf.ForOp) and _is_scheduled(outer):
                graph = Graph(body(outer), dependences, outer)
                outer = _Expansion(graph, is_async, rings, turns).build()
            for block in blocks(outer):
                if is_async and any(map(_is_blocking_wgmma, ops(block))):
                    dependences.forget()
                    _Expansion(Graph(block, dependences), is_async, rings, turns).build()
                # They are chosen first, since a loop may take in the releases that follow it.
                for op in [op for op in ops(block) if op.regions and walk(op, _VISITED)]:
                    visit(op, is_async)

        visit(kernel, False)
        for fetch in (op for op in walk(kernel, tile.FetchOp) if op.ring in rings):
            rings[fetch.ring].expand(fetch, starts=AHEAD not in fetch.attributes, waits=True)
        erase_dead(kernel)


def _is_blocking_wgmma(op: Op) -> bool:
    return isinstance(op, tile.GemmOp) and attribute(op, "via") == "wgmma" and not op.in_flight


def _opening(events: list[Event], first: Statement) -> Statement:
    """A turn of arithmetic also takes in the releases just before its first statement.

    With no such arrival to follow, `ptxas` passes the turn on before most of that arithmetic.
    """
    statements = [None if isinstance(event, Wait) else event.statement for event in events]
    for each in reversed(statements[: statements.index(first)] if not first.via else []):
        if each is None or not each.is_release:
            break
        first = each
    return first


def _is_scheduled(loop: scf.ForOp) -> bool:
    ordered = (op for op in walk(loop)[1:] if ORDER in op.attributes)
    return any(is_same(enclosing(op, scf.ForOp), loop) for op in ordered)


def _schedule_of(graph: Graph) -> Schedule:
    """Reads it from the statements, and leaves them with no trace of it."""
    if graph.loop is None:
        return Schedule.serial(graph)
    stages = {each: attribute(each.op, STAGE, 0) for each in graph.statements}
    order = sorted(graph.statements, key=lambda each: attribute(each.op, ORDER, -1))
    turn = [each for each in order if TURN in each.op.attributes]
    for each in order:
        for name in {STAGE, ORDER, TURN}.intersection(dict(each.op.attributes)):
            del each.op.attributes[name]
    schedule = Schedule(stages, order, turn)
    if graph.guard is not None and schedule.last_stage > 1:
        raise KernelError(graph.guard.location, "a loop under a guard has at most two stages")
    if (broken := schedule.broken_edge(graph)) is not None:
        late, early = broken
        message = f"the schedule does not keep this after the statement at {place(early.op)}"
        raise KernelError(late.op.location, message)
    return schedule


class _Expansion:
    """Builds one block. With one stage its statements only move; with more, trips copy them."""

    def __init__(
        self,
        graph: Graph,
        is_async: bool,
        rings: dict[ir.Value, OpenRing],
        turns: Callable[[], ir.Value],
    ) -> None:
        self._graph, self._loop, self._rings, self._turns = graph, graph.loop, rings, turns
        self._schedule, self._vias = _schedule_of(graph), ("wgmma",) * is_async
        self._parts = self._schedule.events(InFlight(graph, self._vias))
        self._last, self._index = self._schedule.last_stage, graph.index
        self._values: dict[Key, ir.Value] = {}

    def build(self) -> Op:
        """Returns the op that now holds the statements."""
        early = [(s.op, attribute(s.op, AHEAD, 0)) for s in self._graph.fetches()]
        for trips in range(max((ahead for _, ahead in early), default=0)):
            with before(self._loop), when(takes(self._loop, self._loop.lowerBound)):
                for fetch in (op for op, ahead in early if trips < ahead):
                    self._start(fetch, self._loop.lowerBound, trips)
        if self._last:
            return self._replace_loop()
        statements = [each.op for each in self._graph.statements]
        for op in (op for op in self._graph.free.values() if block_of(op) == self._graph.block):
            op.move_before(statements[0])
        with after(statements[-1]):
            self._end = constant(0).owner
        with before(self._end):
            self._emit(self._parts[1], self._schedule.turn)
        return self._loop

    def _start(self, fetch: Op, index: ir.Value, trips: int) -> None:
        """Starts the fill that is due so many trips after that index, if the loop gets there."""
        later, exists = stepped(self._loop, index, trips)
        values, self._values = self._values, {(self._index, 0): later}
        with when(exists), fetch.location:
            self._rings[fetch.ring].start(copy := self._copy(fetch, 0))
        copy.erase()
        self._values = values

    def _replace_loop(self) -> Op:
        loop, releases = self._loop, self._releases_after()

        def too_short() -> Sequence[ir.Value]:
            results = loop.initArgs if self._last == 1 else loop.clone().results
            for op in releases:
                op.clone()
            return list(results)

        with before(loop):
            indices = [loop.lowerBound]
            if self._graph.guard is not None:
                indices = [first_index(loop, loop.lowerBound, self._lets_through)]
            runs = takes(loop, indices[0])
            for trips in range(1, self._last):
                index, exists = stepped(loop, indices[0], trips)
                indices, runs = [*indices, index], arith.andi(runs, exists)
            choice = either(
                runs, loop.results, lambda: self._pipeline(indices, releases), too_short
            )
        for op in releases:
            op.erase()
        replace(loop, list(choice.results))
        return choice

    def _releases_after(self) -> list[Op]:
        """Those that follow the loop and need not wait for its epilogue."""
        epilogue = self._parts[2]
        steps = [s for e in epilogue for s in (e.done if isinstance(e, Wait) else [e])]
        busy = {root for each, _ in steps for root in each.summary.reads | each.summary.writes}
        releases = takewhile(lambda op: isinstance(op, tile.ReleaseOp), following(self._loop))
        busy.update(fetch.op.ring for fetch in self._graph.fetches())
        return [op for op in releases if own_accesses(op)[0].root not in busy]

    def _pipeline(self, indices: list[ir.Value], releases: list[Op]) -> list[ir.Value]:
        loop, last, yielded = self._loop, self._last, self._graph.yielded
        prologue, steady, epilogue = self._parts
        self._values = {(self._index, number): index for number, index in enumerate(indices)}
        self._values.update(((v, 0), init) for v, init in zip(yielded, loop.initArgs, strict=True))
        self._emit(prologue)
        state = self._state()
        new = loop_like(loop, *later_bounds(loop, indices[-1]), list(map(self._value, state)))
        index, *carried = new.body.arguments

        def trip() -> list[ir.Value]:
            # Analyses can follow an earlier index that is computed, and not one that is carried.
            for back in range(1, last + 1) if self._graph.guard is None else ():
                distance = arith.muli(loop.step, constant(back, index.type))
                self._values[self._index, last - back] = arith.subi(index, distance)
            self._emit(steady, self._schedule.turn)
            return [self._value((value, iteration + 1)) for value, iteration in state]

        self._values = {(self._index, last): index, **dict(zip(state, carried, strict=True))}
        with ir.InsertionPoint(new.body):
            if self._graph.guard is None:
                scf.YieldOp(trip())
            else:
                condition = self._value((self._graph.condition, last))
                scf.YieldOp(list(either(condition, carried, trip, lambda: carried).results))
        self._values = dict(zip(state, new.results, strict=True))
        for op in releases:
            op.clone()
        self._emit(epilogue)
        return [self._value((value, last)) for value in yielded]

    def _lets_through(self, index: ir.Value) -> ir.Value:
        self._values = {(self._index, 0): index}
        return self._value((self._graph.condition, 0))

    def _state(self) -> list[Key]:
        """What one trip of the steady state takes from earlier ones."""
        graph, last = self._graph, self._last
        wanted = [(value, last) for value in graph.yielded]
        for each, stage in self._schedule.stages.items():
            index = [self._index] * (AHEAD in each.op.attributes)
            wanted += [(value, last - stage) for value in inputs_of(each.op) + index]
        state: dict[Key, None] = {}
        for value, iteration in map(self._canonical, wanted):
            if value in graph.free:
                wanted += [(operand, iteration) for operand in graph.free[value].operands]
                continue
            is_own = value in graph.makers or value == self._index
            stage = self._schedule.stages[graph.makers[value]] if value in graph.makers else 0
            is_earlier = value in graph.yielded or (is_own and stage + iteration < last)
            if is_earlier and (value, iteration) not in state:
                state[value, iteration] = None
                wanted.append((value, iteration + 1))
        return list(state)

    def _canonical(self, key: Key) -> Key:
        value, iteration = key
        while iteration and value in self._graph.yielded:
            value, iteration = self._graph.yielded[value], iteration - 1
        return value, iteration

    def _value(self, key: Key) -> ir.Value:
        value, iteration = key = self._canonical(key)
        if key not in self._values and value in self._graph.free:
            self._copy(self._graph.free[value], iteration)
        return self._values.get(key, value)

    def _copy(self, op: Op, iteration: int) -> Op:
        new = clone(op, {v: self._value((v, iteration)) for v in inputs_of(op)})
        self._values.update(
            ((v, iteration), w) for v, w in zip(op.results, new.results, strict=True)
        )
        return new

    def _emit(self, events: list[Event], turn: Sequence[Statement] = ()) -> None:
        turn = [each for each in turn if not each.is_release]
        opening = _opening(events, turn[0]) if turn else None
        readers, carried = list[Step](), set(self._graph.yielded.values())
        for event in events:
            if isinstance(event, Wait):
                self._wait(event)
                continue
            each, iteration = event
            if each.via == "wgmma":
                if readers and each.op.acc is None and not is_tile(each.op.a):
                    self._finish(readers)
                readers = []
            elif (
                isinstance(each.op, tile.ParallelOp)
                and carried.intersection(each.op.results)
                and any(edge.source.via == "wgmma" for edge in each.inputs)
            ):
                readers.append(event)
            if each is opening:
                tile.AwaitOp(self._turns())
                if not isinstance(each.op, tile.GemmOp):
                    scheduling_fence()
            if (ahead := attribute(each.op, AHEAD)) is not None:
                self._start(each.op, self._value((self._index, iteration)), ahead)
            if self._last:
                op = self._copy(each.op, iteration)
            else:
                (op := each.op).move_before(self._end)
            if each.via in self._vias:
                set_attribute(op, "in_flight")
            if turn and each is turn[-1]:
                tile.release(self._turns())

    def _wait(self, wait: Wait) -> None:
        with wait.done[-1].statement.op.location:
            if wait.frees_registers:
                scheduling_fence()
            tile.mma_wait(wait.pending)
            for each, iteration in wait.results:
                self._settle(each.op.result, iteration)

    def _finish(self, readers: list[Step]) -> None:
        """These add up what MMAs gave, and nothing else keeps them from drifting past the next MMA,
        which needs the registers that they read.
        """
        for each, iteration in readers:
            with each.op.location:
                for result in each.op.results:
                    if isinstance(element_of(result), ir.F32Type):
                        self._settle(result, iteration)
        scheduling_fence()

    def _settle(self, result: ir.Value, iteration: int) -> None:
        value = self._value((result, iteration))
        settled = tile.SettleOp(value)
        if self._last:
            self._values[result, iteration] = settled.result
        else:
            value.replace_all_uses_except(settled.result, settled.operation)
