"""Stream-K: all workers share the trips of the logical blocks in a last, partial wave."""

from __future__ import annotations

import math
from collections.abc import Callable

from mlir import ir
from mlir.dialects import arith, scf

from tilewright_ir import tile
from tilewright_ir.builders import constant, empty_parallel
from tilewright_ir.targets import WARPGROUP_THREADS
from tilewright_ir.types import (
    buffer_type,
    element_bytes,
    element_of,
    integer,
    layout_of,
    shape_of,
)

from ...analysis.affine import Bounds
from ...analysis.fetches import size_bytes
from ...analysis.slices import backward_slice
from ...analysis.structure import (
    body,
    constant_of,
    definer,
    following,
    kernel_of,
    ops,
    threads_of,
    trip_count,
    walk,
)
from ...analysis.sums import leading_to_fetches
from ...analysis.work import cost_of
from ...edit import before, in_role, move_to_end, replace, scratch, when
from ...records import record
from ...workspaces import new_workspace
from .counts import Count

MAX_PARTS = 7
"""One worker adds up all parts of a tile, so more of them gain next to nothing."""
_MAX_TRIPS = 2**31 // (2 * MAX_PARTS)
"""So that the arithmetic of a `Tail` fits 32 bits."""

# What one SM takes from L2 in a cycle, by TMA and by its threads.
_FETCHED_BYTES = 64
_LOADED_BYTES = 48
_LATENCY_CYCLES = 1000
"""Of two round trips to L2."""
_SECTOR_BYTES = 32
_OVERDRAW = 3
"""An SM can load three times its share of what device memory delivers."""


@record
class Pace:
    """Of a loop's trips, as `tile.share` has it."""

    cost: int = 1
    is_bound_by_loads: bool = False

    @staticmethod
    def of(loop: scf.ForOp) -> Pace:
        loads = sum(map(size_bytes, walk(loop, tile.FetchOp))) / _FETCHED_BYTES
        products = (
            sum(map(cost_of, walk(loop, tile.GemmOp))) * threads_of(loop).count / WARPGROUP_THREADS
        )
        sums = sum(math.prod(shape_of(each)) * element_bytes(each) for each in loop.results)
        cost = (sums / _LOADED_BYTES + _LATENCY_CYCLES) / max(loads, products)
        return Pace(math.ceil(cost), loads > products)


@record
class Tail:
    """How the trips of the last `tiles` units are cut into parts. With none, no tile is cut.

    Each tile has `equal` parts with a worker each. Its last `rest` trips, if any, are one more
    part, and the workers that are left take those parts in turn. So all tiles are at the same trip
    at the same time, and still share their operands in L2.

    Adding a stored part takes as long as `Pace.cost` trips, and storing one twice that. The worker
    of the first part, the leader, has `lead` trips: so many that it usually finds the others done,
    and need not store its own. The others take their parts before their last whole unit. If there
    is one, the leader therefore has fewer trips, and adds while they still multiply.
    """

    workers: int
    units: Count
    trips: Count
    tiles: Count
    equal: Count
    rest: Count
    lead: Count

    @staticmethod
    def plan(units: Count, workers: int, trips: Count, pace: Pace) -> Tail:
        tiles, cost, store = units % workers, pace.cost, 2 * pace.cost
        follows_waves = units > workers

        def cut() -> list[Count]:
            # One more part must shorten the others by more than it adds to the leader's work.
            equal, price = Count(1), follows_waves.choose(cost, 2 * cost)
            for parts in range(2, MAX_PARTS):
                pays = trips - (store + cost) > price * (parts * (parts - 1) // 2) - 1
                equal = pays.choose(parts, equal)
            equal = equal.at_most(Count(workers) // tiles)
            spare, hidden = Count(workers) - equal * tiles, follows_waves.choose(cost, 0)
            turns = tiles.ceildiv(spare.at_least(1))
            rest = (trips + equal * (hidden + store)) // (equal * turns + 1) - store
            rest = ((spare > 0) & (rest > equal * cost)).choose(rest, 0)
            adding = (equal + rest.at_most(1) - 1) * hidden
            lead = (trips - rest + (equal - 1) * store + adding) // equal - adding
            return [(equal + rest > 1).choose(tiles, 0), equal, rest, lead.at_least(1)]

        # This spares most launches the divisions: could the idle workers gain anything at all?
        idle = (Count(workers) - tiles) * trips.at_most(_MAX_TRIPS // workers)
        may_pay = (tiles > 0) & (trips > store + cost) & (idle > tiles * (store + cost))
        if pace.is_bound_by_loads:
            may_pay &= tiles < workers // _OVERDRAW + 1
        return Tail(workers, units, trips, *may_pay.branch(cut, lambda: (0, 1, 0, trips)))

    @property
    def parts(self) -> Count:
        return self.equal + self.rest.at_most(1)

    def start(self, part: Count) -> Count:
        """The first trip of a part, or the end after the last."""
        others = (part - 1) * (self.trips - self.rest - self.lead) // (self.equal - 1).at_least(1)
        return (part > 0).choose((part > self.equal).choose(self.trips, self.lead + others), 0)

    def tour(self, worker: Count) -> Tour:
        wholes = (self.units - self.tiles - worker).at_least(0).ceildiv(self.workers)

        def count_parts() -> list[Count]:
            left = (self.parts * self.tiles - worker).at_least(0)
            return [(worker < self.equal * self.tiles).choose(1, left.ceildiv(self.spare))]

        (parts,) = (self.tiles > 0).branch(count_parts, lambda: [0])
        first = (worker < self.tiles).choose(wholes, (wholes - 1).at_least(0))
        return Tour(self, worker, wholes + parts, first, parts)

    @property
    def spare(self) -> Count:
        return (Count(self.workers) - self.equal * self.tiles).at_least(1)


@record
class Piece:
    """What a worker has of a unit. A whole one is part 0 of 1."""

    unit: Count
    tile: Count
    """Its number in the tail."""
    part: Count
    parts: Count
    first: Count
    last: Count


@record
class Tour:
    """The turns of one worker: whole units, and among them `parts` parts from `first_part` on."""

    tail: Tail
    worker: Count
    turns: Count
    first_part: Count
    parts: Count

    def piece(self, turn: Count) -> Piece:
        tail, since = self.tail, turn - self.first_part

        def part() -> list[Count]:
            number = self.worker + since * tail.spare
            tile, part = number % tail.tiles, number // tail.tiles
            unit = tail.units - tail.tiles + tile
            return [unit, tile, part, tail.parts, tail.start(part), tail.start(part + 1)]

        def whole() -> list[Count | int]:
            wave = (since < 0).choose(turn, turn - self.parts)
            return [wave * tail.workers + self.worker, 0, 0, 1, 0, tail.trips]

        is_part = (since > -1) & (since < self.parts) if tail.tiles.known != 0 else Count(False)
        return Piece(*is_part.branch(part, whole))


def why_too_long(loop: scf.ForOp) -> str | None:
    bounds = Bounds()
    most = bounds.maximum(bounds.exact(loop.upperBound) - bounds.exact(loop.lowerBound))
    return f"its loop may have more than {_MAX_TRIPS}" if most > _MAX_TRIPS else None


def share_trips(grid: tile.WalkOp, loop: scf.ForOp, pace: Pace) -> None:
    """Lets the loop run a worker's share, and what follows it run once the sums are whole."""
    bounds = backward_slice([loop.lowerBound, loop.upperBound])
    for op in ops(body(grid)):
        if op in bounds:
            op.move_before(grid)
    with before(grid):
        start, known = Count(loop.lowerBound), trip_count(loop)
        trips = (Count(loop.upperBound) - start).at_least(0) if known is None else Count(known)
        total = trips.value
    with before(loop):
        share = tile.share(total, pace.cost, bound_by_loads=pace.is_bound_by_loads)
        first, last = map(Count, share)
        first = first.below(trips)
        loop.operands[0] = (start + first).value
        loop.operands[1] = (start + last.at_least(first + 1).at_most(trips)).value
        leads = first.equals(0)
        for number, initial in enumerate(loop.initArgs, 3):
            if not _is_zero(initial):
                loop.operands[number] = _each(initial, lambda _, own: _or_nothing(own, leads))
        cell = scratch(buffer_type("shared", [1], integer(32)), "stream-K count", 0)

    *epilogue, end = following(loop)
    uses = [list(result.uses) for result in loop.results]
    with before(end), loop.location:
        sums = list(loop.results)
        combine = tile.CombineOp(integer(1), [each.type for each in sums], sums, cell)
        for result, own in zip(combine.sums, uses, strict=True):
            for op, number in [(use.owner, use.operand_number) for use in own]:
                op.operands[number] = result
        releases = [op for op in epilogue if isinstance(op, tile.ReleaseOp)]
        always = {*leading_to_fetches(epilogue), *releases}
        with when(combine.is_whole) as block:
            move_to_end([op for op in epilogue if op not in always], block)
    move_to_end(releases, body(grid))


def _is_zero(value: ir.Value) -> bool:
    op = definer(value)
    return isinstance(op, tile.SplatOp) and constant_of(op.value) == 0


def expand_combine(op: tile.CombineOp, piece: Piece, most_tiles: int, most_slots: int) -> None:
    """Workers store their sums and count themselves. Whoever counts last adds them all up.

    The sum is ((part 0 + part 1) + part 2) + ... whoever that is.
    """
    kernel, zero = kernel_of(op), Count(0)
    counters = new_workspace(kernel, "stream-K counters", [most_tiles], integer(32), zeroed=True)
    spaces = [_Slots(kernel, sums, most_slots) for sums in op.parts]

    def agreed(kind: str, order: str, *values: int) -> Count:
        """Whether one thread's atomic finds that all other parts have been stored."""
        tile.sync()
        with in_role(0, 1):
            at, operands = [piece.tile.below(most_tiles).value], list(map(constant, values))
            found = tile.atomic(kind, counters, at, operands, order=order)
            tile.store(found, op.cell, [zero.value])
            with when(Count(found).equals(piece.parts - 1).value):
                tile.atomic("store", counters, at, [zero.value])
        tile.sync()
        return Count(tile.load(op.cell, [zero.value])).equals(piece.parts - 1)

    with before(op):
        is_shared, leads = piece.parts > 1, piece.part.equals(0)
        (is_late,) = (is_shared & leads).branch(
            lambda: [agreed("load", "acquire")], lambda: [False]
        )
        stores = is_shared & is_late.equals(False)
        branch = scf.IfOp(stores.value, list(op.results.types), has_else=True)
        with ir.InsertionPoint(branch.then_block):
            slot = piece.tile * piece.parts + piece.part
            kept = [
                space.store(own, slot, leads) for space, own in zip(spaces, op.parts, strict=True)
            ]
            scf.YieldOp([agreed("add", "acq_rel", 1).value, *kept])
        with ir.InsertionPoint(branch.else_block):
            scf.YieldOp([Count(True).value, *op.parts])
        is_whole, *sums = branch.results
        first, last = leads.choose(1, 0), Count(is_whole).choose(piece.parts, 0)
        loop = scf.ForOp(first.value, last.value, constant(1), sums)
        with ir.InsertionPoint(loop.body):
            slot = piece.tile * piece.parts + Count(loop.induction_variable)
            pairs = zip(spaces, loop.inner_iter_args, strict=True)
            scf.YieldOp([space.add(own, slot) for space, own in pairs])
    replace(op, [is_whole, *loop.results])


class _Slots:
    """Room for partial sums. A slot holds strips of one sector's width, one after another.

    The rows of which a warp holds pieces of an accumulator then lie together.
    """

    def __init__(self, kernel: tile.KernelOp, sums: ir.Value, slots: int) -> None:
        *rows, columns = shape_of(sums)
        self._slots, self._width = slots, math.gcd(columns, _SECTOR_BYTES // element_bytes(sums))
        shape = [slots, columns // self._width, *rows, self._width]
        self._memory = new_workspace(kernel, "stream-K sums", shape, element_of(sums))

    def store(self, sums: ir.Value, slot: Count, leads: Count) -> ir.Value:
        """Gives what to add the stored parts to: the first part, or else nothing."""

        def put(point: list[ir.Value], own: ir.Value) -> ir.Value:
            tile.store(own, self._memory, self._index(slot, point))
            return _or_nothing(own, leads)

        slot = slot.below(self._slots)
        return _each(sums, put)

    def add(self, sums: ir.Value, slot: Count) -> ir.Value:
        def added(point: list[ir.Value], own: ir.Value) -> ir.Value:
            add = arith.addf if isinstance(own.type, ir.FloatType) else arith.addi
            return add(own, tile.load(self._memory, self._index(slot, point)))

        slot = slot.below(self._slots)
        return _each(sums, added)

    def _index(self, slot: Count, point: list[ir.Value]) -> list[ir.Value]:
        *row, column = point
        strip, within = Count(column) // self._width, Count(column) % self._width
        return [slot.value, strip.value, *row, within.value]


def _or_nothing(own: ir.Value, is_kept: Count) -> ir.Value:
    """Of the two zeros, only the negative one changes no sum."""
    return arith.select(is_kept.value, own, constant(-0.0, own.type))


def _each(sums: ir.Value, visit: Callable[[list[ir.Value], ir.Value], ir.Value]) -> ir.Value:
    """A parallel loop in which each element stays with its thread."""
    shape = shape_of(sums)
    dims = range(len(shape))
    loop = empty_parallel(shape, [(sums, dims)], [(sums.type, dims)], layout_of(sums))
    *point, own = body(loop).arguments
    with ir.InsertionPoint(body(loop)):
        tile.yield_([visit(point, own)])
    return loop.results[0]
