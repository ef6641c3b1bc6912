"""Shares out attention to caches among workers, by the lengths that the device finds.

A unit is some queries of one sequence. All units' steps along their keys stand in one line, and
each worker takes an equal run of it. A unit that a run's end cuts is done in pieces, which a second
kernel merges.
"""

import math
from typing import NamedTuple

import tilewright as tw
import tilewright.language as T

from .common import LOWEST, allow_dependent_launch, fragments
from .online_softmax import beside_sink

_UNIT_COST = 2
"""What starting and ending a unit is worth in steps."""
_AT_ONCE = 512
_MERGED_ENTRIES = 4096
"""What a block loads at a time."""


class Unit(NamedTuple):
    sequence: T.int32
    token: T.int32
    """Where its first query lies."""
    count: T.int32
    level: T.int32
    """The key that its first query is level with."""
    low: T.int32
    high: T.int32
    """Its queries see no key below `low`, and none from `high` on."""
    start: T.int32
    steps: T.int32

    @property
    def cost(self):
        return T.if_then_else(self.count > 0, self.steps + _UNIT_COST, 0)


class Units:
    def __init__(self, batch, tokens, capacity, lengths, offsets, rules, height, width):
        """Each sequence has `tokens` queries, or with `offsets` a share of them.

        A unit has `height` of them, and a step `width` keys.
        """
        self.tokens, self.capacity, self.lengths, self.offsets = tokens, capacity, lengths, offsets
        self.batch, self.rules, self.height, self.width = batch, rules, height, width
        self.count = batch * T.ceildiv(tokens, height)
        if offsets is not None:
            self.count = tokens // height + batch
            self.owners = T.alloc_global((self.count, 2), "int32")
            """Each unit's sequence, and which of its units it is."""
            self.bounds = T.alloc_global((batch + 1,), "int32")
            """The offsets, made to ascend within the tokens."""

    def tokens_of(self, sequence):
        if self.offsets is None:
            return 0, self.tokens
        return self.bounds[sequence], self.bounds[sequence + 1]

    def __getitem__(self, number):
        if self.offsets is None:
            sequence, part = divmod(number, T.max(T.ceildiv(self.tokens, self.height), 1))
        else:
            sequence, part = self.owners[number, 0], self.owners[number, 1]
        first, end = self.tokens_of(sequence)
        token = first + part * self.height
        count = T.clamp(end - token, 0, self.height)
        length = self.capacity
        if self.lengths is not None:
            length = T.int32(T.clamp(self.lengths[sequence], 0, length))
        level, before, after = length - (end - token), self.rules.before, self.rules.after
        low = 0 if before is None else T.clamp(level - before, 0, length)
        high = length if after is None else T.clamp(level + count + after, low, length)
        start = low // self.width
        steps = T.if_then_else(low < high, T.ceildiv(high, self.width) - start, 0)
        return Unit(sequence, token, count, level, low, high, start, steps)


def _run_length(total, workers):
    return T.max(T.ceildiv(total, workers), 1)


@T.macro
def plan_runs(units, workers):
    """Starts a kernel that finds, for each worker, what `find_run` would."""
    ends = T.alloc_global((units.count,), "int32")
    runs = T.alloc_global((workers, 4), "int32")
    with T.Kernel(1, threads=_AT_ONCE):
        allow_dependent_launch(is_early=True)
        sums = T.alloc_shared((_AT_ONCE,), "int32")
        thread = T.get_thread_binding()

        @T.macro
        def running_sums(count, term, keep):
            total = 0
            for start in T.serial(0, count, _AT_ONCE):
                number = start + thread
                sums[thread] = own = term(number) if number < count else 0
                T.cumsum(sums)
                if number < count:
                    keep(number, total + sums[thread] - own, total + sums[thread])
                total += sums[_AT_ONCE - 1]
            return total

        @T.macro
        def own_units(sequence, start, stop):
            for number in T.serial(start, stop):
                units.owners[number, 0], units.owners[number, 1] = sequence, number - start

        @T.macro
        def keep_end(number, start, stop):
            ends[number] = stop

        def unit_count(sequence):
            first, end = units.tokens_of(sequence)
            return T.ceildiv(end - first, units.height)

        count = units.count
        if units.offsets is not None:
            least = 0
            for start in T.serial(0, units.batch + 1, _AT_ONCE):
                sums[thread] = T.clamp(units.offsets[start + thread], least, units.tokens)
                T.cummax(sums)
                units.bounds[start + thread], least = sums[thread], sums[_AT_ONCE - 1]
            T.clear(units.owners)
            count = running_sums(units.batch, unit_count, own_units)
        total = running_sums(count, lambda number: units[number].cost, keep_end)
        length = _run_length(total, workers)
        for worker in T.serial(thread, workers, _AT_ONCE):
            if worker * length >= total:
                runs[worker, 0] = runs[worker, 2] = 0
            if (worker + 1) * length > total:
                runs[worker, 1] = count if worker * length < total else 0
            runs[worker, 3] = length
        for number in T.serial(thread, count, _AT_ONCE):
            start, stop = ends[number - 1], ends[number]
            for worker in T.serial(T.ceildiv(start, length), T.ceildiv(stop, length)):
                runs[worker, 0], runs[worker, 2] = number, start
            for worker in T.serial(start // length, stop // length):
                runs[worker, 1] = number + 1
    return runs


@T.macro
def find_run(units, worker, workers):
    """Its first unit, the one after its last, where the first starts, and the length of a run."""
    total = 0
    for number in T.serial(units.count):
        total += units[number].cost
    length = _run_length(total, workers)
    first, last, position, end = 0, 0, 0, 0
    for number in T.serial(units.count):
        if end < (worker + 1) * length:
            last = number + 1
        end += units[number].cost
        if end <= worker * length:
            first, position = number + 1, end
    return first, last, position, length


class Piece:
    """What a worker does of the unit that starts at `position`."""

    def __init__(self, unit, position, worker, length):
        low = worker * length - position
        self.start, self.stop = (
            unit.start + T.clamp(n, 0, unit.steps) for n in (low, low + length)
        )
        self.is_first = low <= 0
        self.count = (position + T.max(unit.steps, 1) - 1) // length - position // length + 1
        """How many pieces the unit has."""
        self.exists = self.is_first | (low < unit.steps)
        self.slot = 2 * worker + T.int32(self.is_first)


class Pieces:
    """The results of cut units. Each worker has two slots, for its first piece and its last."""

    def __init__(self, workers, cuts, lanes, rows, width):
        self.sums = T.alloc_global((2 * workers, lanes, rows, width), "float32")
        self.statistics = T.alloc_global((2 * workers, lanes, 2, rows), "float32")
        """Each row's greatest score, and the sum of its weights."""
        self.cuts = T.alloc_global((cuts, lanes, 5), "int32")
        """For each unit, or for the one that starts in each run and leaves it: its pieces, the
        first one's worker, and its sequence, token and count."""


@T.macro
def merge(units, pieces, scoring_of, sink_of, store, store_lse, height):
    """Starts a kernel that merges pieces, `height` rows in each block.

    It also gives the tokens of no sequence the result of a query that sees nothing.
    """
    cuts, lanes, _ = pieces.cuts.shape
    rows, width = pieces.sums.shape[2:]
    at_once = max(_MERGED_ENTRIES // (height * tw.next_power_of_2(width)), 2)
    with T.Kernel(T.ceildiv(rows, height), lanes, cuts, threads=128) as (x, lane, cut):
        allow_dependent_launch(is_early=True)
        count, worker, *place = (pieces.cuts[cut, lane, n] for n in range(5))
        if units.offsets is not None:
            for start, stop in ((0, units.bounds[0]), (units.bounds[units.batch], units.tokens)):
                for token in T.serial(start + cut * units.height, stop, cuts * units.height):
                    stray = 0, token, T.min(stop - token, units.height)
                    for i, j in T.Parallel(height, width):
                        store(stray, lane, x * height + i, j, 0.0)
                    for i in T.Parallel(height):
                        sink = sink_of(lane, x * height + i)
                        store_lse(stray, lane, x * height + i, -math.inf if sink is None else sink)
        if count > 1:
            scale = scoring_of(lane).log2_scale
            # Each of the first indices merges some pieces by itself, and then they all meet.
            sums, terms = fragments(2, (at_once, height, width))
            tops, totals, shares = fragments(3, (at_once, height))
            top, total, factor = fragments(3, (height,))
            acc, first = T.alloc_fragment((height, width), "float32"), x * height

            def slot(n):
                return T.Select(n < count, 2 * (worker + n) + T.int32(n == 0), -1)

            def share(part, whole):
                return T.if_then_else(whole == 0, 0.0, part / whole)

            T.clear(sums)
            T.clear(totals)
            T.fill(tops, LOWEST)
            for start in T.serial(0, count, at_once):
                for n, i, j in T.Parallel(at_once, height, width):
                    terms[n, i, j] = pieces.sums[slot(start + n), lane, first + i, j]
                for n, i in T.Parallel(at_once, height):
                    own = [pieces.statistics[slot(start + n), lane, k, first + i] for k in (0, 1)]
                    own_top = T.Select(start + n < count, own[0], LOWEST)
                    new_top = T.max(tops[n, i], own_top)
                    weight = own[1] * T.exp2((own_top - new_top) * scale)
                    totals[n, i] = totals[n, i] * T.exp2((tops[n, i] - new_top) * scale) + weight
                    tops[n, i], shares[n, i] = new_top, share(weight, totals[n, i])
                for n, i, j in T.Parallel(at_once, height, width):
                    sums[n, i, j] = (
                        sums[n, i, j] * (1 - shares[n, i]) + terms[n, i, j] * shares[n, i]
                    )
            T.reduce_max(tops, top, dim=0)
            for n, i in T.Parallel(at_once, height):
                totals[n, i] *= T.exp2((tops[n, i] - top[i]) * scale)
            T.reduce_sum(totals, total, dim=0)
            for n, i, j in T.Parallel(at_once, height, width):
                sums[n, i, j] *= share(totals[n, i], total[i])
            T.reduce_sum(sums, acc, dim=0)
            for i in T.Parallel(height):
                factor[i], lse, _ = beside_sink(top[i], total[i], scale, sink_of(lane, first + i))
                store_lse(place, lane, first + i, lse)
            for i, j in T.Parallel(height, width):
                store(place, lane, first + i, j, acc[i, j] * factor[i])
