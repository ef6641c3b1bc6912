"""The statements of a block, and the dependences between them within and across iterations."""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple, cast

from mlir import ir
from mlir.dialects import scf

from tilewright_ir import tile
from tilewright_ir.types import shape_of

from .dependences import Dependences, Summary, conflicts
from .effects import own_accesses
from .instructions import Effect
from .signals import Signals
from .slices import is_repeatable
from .structure import Op, attribute, body, kernel_of, operands_within, ops, terminator, walk


class Edge(NamedTuple):
    source: Statement
    distance: int
    """How many iterations earlier the source runs."""
    value: ir.Value | None = None
    """The result of the source that is used. None if memory or an effect orders the two."""


@dataclass(eq=False)
class Statement:
    op: Op
    summary: Summary
    """A slot that the block fetches and releases stands in it for its ring."""
    inputs: list[Edge] = field(default_factory=list)
    """The values that it takes and, for a fetch, the release that frees its slot."""

    @cached_property
    def via(self) -> str | None:
        """For an MMA, its instruction."""
        return attribute(self.op, "via") if isinstance(self.op, tile.GemmOp) else None

    def __post_init__(self) -> None:
        self.is_release = isinstance(self.op, tile.ReleaseOp)
        self.ring = next(iter(self.summary.writes), None) if self.is_release else None
        """That of a release, which may name it by its channel."""


class Graph:
    """One iteration of a `scf.for`, or one run of any other block.

    Scalars and windows that follow from the loop's index alone are `free`: they are no statements,
    and whoever needs one computes it. If all else in the loop stands under one such condition,
    that is the `guard`, and the iterations are those that it lets through.
    """

    def __init__(self, block: ir.Block, dependences: Dependences, loop: Op | None = None) -> None:
        self.block, self.loop = block, cast(scf.ForOp, loop)
        self.index: ir.Value = None if loop is None else loop.induction_variable
        self.guard: scf.IfOp | None = None
        self.is_steady = False
        """Whether the tensors that the kernel only reads are the same throughout the loop."""
        self.free: dict[ir.Value, Op] = {}
        self.yielded: dict[ir.Value, ir.Value] = {}
        """What each carried value is in the next iteration."""
        self.slots: dict[ir.Value, Statement] = {}
        """The release of each slot that is also fetched here."""
        own = ops(block)
        if loop is not None:
            own = self._open(loop, dependences)
        elif not isinstance(block.owner, tile.KernelOp):
            own.pop()
        self.statements = [Statement(op, dependences.of(op)) for op in own]
        self.makers = {value: each for each in self.statements for value in each.op.results}
        for each in self.statements:
            values = dict.fromkeys(operands_within(each.op))
            each.inputs = [edge for value in values if (edge := self.source_of(value))]
        for ring in dict.fromkeys(s.ring for s in self.statements if s.ring is not None):
            self._name_slots(ring)

    def source_of(self, value: ir.Value) -> Edge | None:
        for distance in range(len(self.yielded) + 1):
            if value in self.makers:
                return Edge(self.makers[value], distance, value)
            value = self.yielded.get(value, value)
        return None

    @cached_property
    def edges(self) -> dict[Statement, list[Edge]]:
        """All that must come before each statement."""
        edges = {each: list(each.inputs) for each in self.statements}
        active = [s for s in self.statements if s.summary != _NOTHING]
        lasting = {each: self._across_iterations(each) for each in active}
        for number, late in enumerate(active):
            for early in active[:number]:
                in_turn = _takes_turns(early.op, late.op)
                if in_turn or conflicts(early.summary, late.summary):
                    edges[late].append(Edge(early, 0))
                if in_turn or conflicts(lasting[late], lasting[early]):
                    edges[early].append(Edge(late, 1))
        return edges

    def _across_iterations(self, statement: Statement) -> Summary:
        """Each iteration has its own slots, and a clock read keeps its place within its own."""
        summary, slots = statement.summary, self.slots.keys()
        reads, writes = summary.reads.difference(slots), summary.writes.difference(slots)
        return replace(summary, reads=reads, writes=writes, is_tile_statement=False)

    def _open(self, loop: scf.ForOp, dependences: Dependences) -> list[Op]:
        carried = list(self.block.arguments)[1:]
        self.yielded = dict(zip(carried, terminator(self.block).operands, strict=True))
        orders = dependences.of(loop).effects & (Effect.ACQUIRE | Effect.LAUNCH)
        self.is_steady = not orders or Signals(kernel_of(loop)).is_steady(loop)
        bound = set(carried)

        def statements(block: ir.Block) -> list[Op]:
            found = []
            for op in ops(block)[:-1]:
                is_plain = not op.regions and (self.is_steady or not isinstance(op, tile.LoadOp))
                is_plain = is_plain and bound.isdisjoint(op.operands)
                if is_plain and is_repeatable(op, dependences.changing):
                    self.free.update(dict.fromkeys(op.results, op))
                else:
                    found.append(op)
                    bound.update(op.results)
            return found

        own = statements(self.block)
        if len(own) != 1 or not isinstance(own[0], scf.IfOp) or own[0].operands[0] in bound:
            return own
        if (passed := self._passed_through(own[0])) is None:
            return own
        self.guard, self.block, self.yielded = own[0], body(own[0]), passed
        self.condition: ir.Value = own[0].condition
        return statements(self.block)

    def _passed_through(self, guard: scf.IfOp) -> dict[ir.Value, ir.Value] | None:
        """What an iteration yields if it is let through. None if the others do anything."""
        otherwise = [op for block in guard.regions[1].blocks for op in ops(block)]
        if len(otherwise) > 1:
            return None
        passed = dict(self.yielded)
        for argument, value in self.yielded.items():
            skipped = value
            if value in list(guard.results):
                skipped = otherwise[0].operands[value.result_number]
                passed[argument] = terminator(body(guard)).operands[value.result_number]
            if skipped != argument:
                return None
        return passed

    def _name_slots(self, ring: ir.Value) -> None:
        """Tells the slots of a ring apart, if the block itself takes and gives back each."""
        touching = [s for s in self.statements if ring in s.summary.reads | s.summary.writes]
        held: deque[Statement] = deque()
        pairs, named = [], {}
        for each in touching:
            if isinstance(each.op, tile.FetchOp):
                held.append(each)
                named[each] = {each.op.result}
            elif not held or _holds_channel_ops(each.op, ring):
                return
            elif each.is_release:
                pairs.append((held.popleft(), each))
                named[each] = {pairs[-1][0].op.result}
            else:
                named[each] = {fetch.op.result for fetch in held}
        if held:
            return
        for each, slots in named.items():
            both = each.summary.reads, each.summary.writes
            reads, writes = (old - {ring} | slots if ring in old else old for old in both)
            each.summary = replace(each.summary, reads=reads, writes=writes)
        for number, (fetch, release) in enumerate(pairs):
            self.slots[fetch.op.result] = release
            laps, earlier = divmod(number - shape_of(ring)[0], len(pairs))
            fetch.inputs.append(Edge(pairs[earlier][1], -laps))

    def fetches(self) -> list[Statement]:
        return [self.makers[slot] for slot in self.slots]


_NOTHING = Summary(frozenset(), frozenset(), Effect.NONE, False, False, False)


def _holds_channel_ops(op: Op, ring: ir.Value) -> bool:
    inner = walk(op, tile.FetchOp | tile.ReleaseOp) if op.regions else []
    return any(access.root == ring for each in inner for access in own_accesses(each))


def _takes_turns(first: Op, second: Op) -> bool:
    """A ring's slots are taken in order, and given back in order."""
    is_alike = isinstance(first, tile.FetchOp | tile.ReleaseOp) and type(first) is type(second)
    return is_alike and bool(first.ring == second.ring)
