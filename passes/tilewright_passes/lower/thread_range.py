"""Which thread this is, within the block and within a range."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property

import numpy as np
from mlir import ir

from tilewright_ir.builders import enum_attr
from tilewright_ir.layout import Layout
from tilewright_ir.linear import Int
from tilewright_ir.targets import WARP_THREADS, Target

from ..analysis.affine import most_blocks
from ..analysis.structure import Op, Threads
from .emitter import Condition, Emitter
from .integers import Integers


class ThreadIds:
    """The special registers of one kernel, each read once at its entry."""

    def __init__(self, emit: Emitter, ints: Integers, count: int, target: Target) -> None:
        self.emit, self.ints, self.count, self.target = emit, ints, count, target

    def special(self, name: str) -> ir.Value:
        with self.emit.at_entry():
            return self.emit.pure(f"nvvm.read.ptx.sreg.{name}", "i32")

    def index(self, register: str, count: int) -> Int:
        """One that counts up to `count`, and that all threads of the block share."""
        return Int() if count == 1 else self.ints.counter(self.special(register), most=count - 1)

    def block(self, kernel: Op, axis: int) -> Int:
        return self.index(f"ctaid.{'xyz'[axis]}", most_blocks(kernel, axis))

    def _as_thread(self, value: ir.Value) -> Int:
        sample = np.arange(WARP_THREADS) % self.count
        return self.ints.atom(value, 32, 0, self.count - 1, 1, sample)

    @cached_property
    def thread(self) -> Int:
        return Int() if self.count == 1 else self._as_thread(self.special("tid.x"))

    @contextmanager
    def read_anew(self) -> Iterator[None]:
        """What follows from the ids is computed here, and not held from before a loop."""
        kept = self.thread, self.lane
        self.thread = self._as_thread(
            self.emit.assembly("mov.u32 $0, %tid.x;", ["=r"], [], "i32").result
        )
        self.lane = self.ints.remainder(self.thread, WARP_THREADS)
        yield
        self.thread, self.lane = kept

    @cached_property
    def lane(self) -> Int:
        with self.emit.at_entry():
            return self.ints.remainder(self.thread, WARP_THREADS)

    @cached_property
    def warp(self) -> Int:
        """The shuffle shows ptxas that it is uniform, so what follows can use uniform registers."""
        emit = self.emit
        with emit.at_entry():
            warp = self.ints.quotient(self._as_thread(self.special("tid.x")), WARP_THREADS)
            if warp.is_constant or self.count % WARP_THREADS:
                return warp
            value = shuffle(emit, "idx", emit.constant(-1), self.ints.value(warp), 0)
            return self.ints.atom(value, 32, 0, warp.high, 1, 0)

    def inside(self, threads: Threads, outer: Threads) -> Condition:
        """Whether a thread of `outer` is one of `threads`."""
        by_warps = all(end % WARP_THREADS == 0 for end in (threads.first, threads.last))
        number, unit = (self.warp, WARP_THREADS) if by_warps else (self.thread, 1)
        first, last = Int(threads.first // unit), Int(threads.last // unit)
        after = threads.first == outer.first or self.ints.less(first - 1, number)
        before = threads.last == outer.last or self.ints.less(number, last)
        return self.emit.both(after, before)


class ThreadRange:
    """The threads that run the current op. Their numbers count from the first of them."""

    def __init__(self, ids: ThreadIds, threads: Threads) -> None:
        self.ids, self.threads = ids, threads
        self.count = threads.count
        self.is_whole_warps = threads.in_units_of(WARP_THREADS)

    @property
    def thread(self) -> Int:
        return self._renumbered(self.ids.thread, self.threads.first, self.count)

    @property
    def warp(self) -> Int:
        """For a range of whole warps."""
        first = self.threads.first // WARP_THREADS
        return self._renumbered(self.ids.warp, first, self.count // WARP_THREADS)

    def _renumbered(self, number: Int, first: int, count: int) -> Int:
        if count == 1 or self.count == self.ids.count:
            return Int() if count == 1 else number
        emit, ints = self.ids.emit, self.ids.ints

        def make() -> Int:
            # An op of its own, since the range of the result holds only here.
            operands = ints.value(number), emit.constant(first)
            sample = number.sample if number.sample is None else number.sample % count
            value = emit.op("arith.subi", operands, ["i32"]).result
            return ints.atom(value, 32, 0, count - 1, 1, sample)

        return emit.memo(("renumbered", number, first, count), make)

    def is_first(self) -> Condition:
        return self.ids.ints.equal(self.thread, Int())

    def elect_in_warp(self) -> Condition:
        """One lane of each warp, and always the same. The warp must be converged."""
        if self.is_whole_warps and self.ids.target.has_tma:
            return self.ids.emit.op("nvvm.elect.sync", (), ["i1"]).result
        first_lane = self.ids.ints.equal(self.ids.lane, Int())
        starts_warp = self.threads.first % WARP_THREADS == 0
        return first_lane if starts_warp else self.ids.emit.either(first_lane, self.is_first())

    def elect(self, scope: int | None = None) -> Condition:
        """One thread of the range, or of each `scope` threads of it, and always the same."""
        if not self.is_whole_warps:
            return self.leads(scope)
        return self.ids.emit.both(self.leads(scope), self.elect_in_warp())

    def leads(self, scope: int | None = None) -> Condition:
        """The warp of that thread, or the thread itself if the range is not whole warps."""
        is_whole, ints = self.is_whole_warps, self.ids.ints
        if scope is None or scope >= self.count:
            return ints.equal(self.warp, Int()) if is_whole else self.is_first()
        number, period = (self.warp, scope // WARP_THREADS) if is_whole else (self.thread, scope)
        return ints.equal(ints.remainder(number, period), Int())

    def lane_mask(self) -> Int:
        """The lanes of this thread's warp that belong to the range."""
        if self.is_whole_warps:
            return Int(-1)
        emit, ints = self.ids.emit, self.ids.ints
        first, last = self.threads.first, self.threads.last
        head = -1 << first % WARP_THREADS
        tail = (1 << (last - 1) % WARP_THREADS + 1) - 1
        if first // WARP_THREADS == (last - 1) // WARP_THREADS:
            return Int(head & tail)
        mask = emit.constant(-1)
        for thread, lanes in ((first, head), (last - 1, tail)):
            here = ints.equal(self.ids.warp, Int(thread // WARP_THREADS))
            mask = emit.select(here, "i32", emit.constant(lanes), mask)
        return ints.atom(mask)

    def sync_warp(self) -> None:
        if self.count > 1:
            self.ids.emit.op("nvvm.bar.warp.sync", [self.ids.ints.value(self.lane_mask())])

    def coordinates(self, layout: Layout, rank: int, thread: Int | None = None) -> list[Int]:
        """A thread's share of the coordinates of its elements; by default this thread's."""
        coordinates = [Int()] * rank
        for digit, position in zip(layout.thread_digits, self._digits(layout, thread), strict=True):
            if digit.stride:
                coordinates[digit.dim] += position * digit.stride
        return coordinates

    def holds_first_copy(self, layout: Layout, thread: Int | None = None) -> Condition:
        pairs = zip(layout.thread_digits, self._digits(layout, thread), strict=True)
        copy = sum((position for digit, position in pairs if not digit.stride), Int())
        return self.ids.ints.equal(copy, Int())

    def _digits(self, layout: Layout, thread: Int | None) -> list[Int]:
        ints, number = self.ids.ints, self.thread if thread is None else thread
        sizes = [digit.size for digit in layout.thread_digits]
        return [
            ints.remainder(ints.quotient(number, math.prod(sizes[:place])), size)
            for place, size in enumerate(sizes)
        ]


def shuffle(
    emit: Emitter, kind: str, mask: ir.Value, word: ir.Value, lane: int | ir.Value
) -> ir.Value:
    lane = emit.constant(lane) if isinstance(lane, int) else lane
    operands = mask, word, lane, emit.constant(WARP_THREADS - 1)
    return emit.op("nvvm.shfl.sync", operands, ["i32"], kind=enum_attr("ShflKindAttr", kind)).result
