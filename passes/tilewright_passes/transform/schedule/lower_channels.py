"""Turns channels into barriers."""

from __future__ import annotations

from contextlib import nullcontext

from mlir import ir
from mlir.dialects import arith

from tilewright_ir import tile
from tilewright_ir.attributes import CLUSTER
from tilewright_ir.builders import constant
from tilewright_ir.targets import WARP_THREADS, WARPGROUP_THREADS
from tilewright_ir.types import integer

from ...analysis.named_barriers import free_ids
from ...analysis.structure import (
    Op,
    Threads,
    attribute,
    kernel_of,
    parent,
    preceding,
    threads_of,
    users,
    walk,
)
from ...base import KernelPass
from ...edit import at_end, before, in_role, new_barriers, replace, set_attribute, variable

_BY_ONE_THREAD = ("one", "mma")


class LowerChannels(KernelPass):
    """Gives each slot of a channel a `full` and an `empty` mbarrier, and turns a named barrier.

    Each side counts its way round the ring, so no trip count is special. The arrival counts follow
    from who commits and releases. The counters are local buffers, for `tile-promote`.

        %n = tile.acquire %a    ->  tile.wait %a_empty[%n] parity %previous_lap
        tile.commit %a[%n]      ->  tile.arrive %a_full[%n] {once_per = "warp"}
        %m = tile.await %a      ->  tile.wait %a_full[%m] parity %lap
        tile.release %a         ->  tile.arrive %a_empty[%oldest] {once_per = "warp"}
    """

    name = "tile-lower-channels"

    def apply(self, kernel: tile.KernelOp) -> None:
        channels = walk(kernel, tile.ChannelOp)
        paired = any(attribute(op, "scope") == "pair" for op in channels)
        for channel in channels:
            if (uses := users(channel.result)) and attribute(channel, "scope") == "turns":
                _lower_turns(channel, uses)
            elif uses:
                _Ring(channel, paired).lower()
            channel.erase()


class _Ring:
    def __init__(self, channel: tile.ChannelOp, paired: bool) -> None:
        self._channel, self._depth, self._paired = channel.result, channel.depth.value, paired
        self._scope, label = attribute(channel, "scope"), channel.label.value
        self._blocks = attribute(kernel_of(channel), CLUSTER, 1)
        self._counts = _Counts(channel, self._depth)
        commits = users(self._channel, tile.CommitOp)
        self._alone = all(attribute(op, "by") in _BY_ONE_THREAD for op in commits)
        with before(channel):
            self._full = new_barriers(f"{label} full", self._depth, self._arrivals(commits) or 1)
            count = self._arrivals(users(self._channel, tile.ReleaseOp))
            self._empty = new_barriers(f"{label} empty", self._depth, count) if count else None

    def _arrivals(self, signals: list[Op]) -> int:
        """How many one slot's barrier gets from these commits, or releases, in one lap."""
        total, parties = 0, {(threads_of(op), attribute(op, "by")): op for op in signals}
        for (threads, by), op in parties.items():
            warps = (threads.last - 1) // WARP_THREADS - threads.first // WARP_THREADS + 1
            each = 1 if by in _BY_ONE_THREAD else warps + (threads.count if by == "copies" else 0)
            gathers = by != "mma" if self._scope == "pair" else self._is_everywhere(op)
            total += each * (self._blocks if gathers else 1)
        return total

    def _is_everywhere(self, signal: Op) -> bool:
        """Whether it arrives in each block. Otherwise, in a pair, it does in the even one."""
        if self._scope == "pair":
            return bool(attribute(signal, "by") == "mma")
        return self._scope == "cluster" and isinstance(signal, tile.ReleaseOp)

    def lower(self) -> None:
        for load in users(self._channel, tile.TmaLoadOp):
            load.operation.replace_uses_of_with(load.barriers, self._full)
            if self._scope == "pair":
                set_attribute(load, "pair")
        for op in users(self._channel):
            with before(op):
                results = self._emit(op, threads_of(op))
            replace(op, results)

    def _emit(self, op: Op, threads: Threads) -> list[ir.Value]:
        if isinstance(op, tile.CommitOp):
            self._arrive(op, self._full, op.index)
        elif isinstance(op, tile.DrainOp):
            count = tile.load(self._counts.counter(op, tile.AcquireOp), [])
            for _ in range(self._depth):
                self._wait_until_free(*self._counts.position(count), threads)
                count = self._counts.following(count)
            if self._leaves_warps_out(threads):
                tile.sync()
        else:
            slot, lap = self._counts.advance(op)
            if isinstance(op, tile.AcquireOp):
                self._wait_until_free(slot, lap, threads)
            elif isinstance(op, tile.AwaitOp):
                tile.wait(self._full, slot, lap)
            else:
                self._arrive(op, self._empty, slot)
            return [slot for _ in op.results]
        return []

    def _wait_until_free(self, slot: ir.Value, lap: ir.Value, threads: Threads) -> None:
        if self._empty is not None:
            previous = arith.xori(lap, constant(1))
            first_warp = in_role(threads.first, threads.first + WARP_THREADS)
            with first_warp if self._leaves_warps_out(threads) else nullcontext():
                tile.wait(self._empty, slot, previous)

    def _leaves_warps_out(self, threads: Threads) -> bool:
        """A warp that waits but never commits could fall a lap behind."""
        return self._alone and threads.count > WARP_THREADS and threads.in_units_of(WARP_THREADS)

    def _arrive(self, op: Op, barriers: ir.Value, slot: ir.Value) -> None:
        by, everywhere = attribute(op, "by"), self._is_everywhere(op)
        if by == "mma":
            tile.tensor_commit(barriers, slot, everywhere=everywhere, pair=self._paired)
        elif by == "one" and (load := preceding(op)[0]) in users(barriers, tile.TmaLoadOp):
            set_attribute(load, "arrive")  # Its count of bytes carries the arrival.
        else:
            if by == "copies":
                tile.arrive(barriers, slot, after_copies=True)
            block = constant(0) if self._scope == "pair" else None
            once_per = "range" if by == "one" else "warp"
            tile.arrive(barriers, slot, block=block, everywhere=everywhere, once_per=once_per)


class _Counts:
    """How many slots of a channel each range of threads has acquired, awaited and released."""

    def __init__(self, channel: Op, depth: int) -> None:
        self._channel, self._depth = channel, depth
        self._counters: dict[tuple[Threads, type], ir.Value] = {}

    def counter(self, op: Op, kind: type) -> ir.Value:
        if (key := (threads_of(op), kind)) not in self._counters:
            with before(self._channel):
                self._counters[key] = variable("slot", integer(32))
        return self._counters[key]

    def following(self, count: ir.Value) -> ir.Value:
        """Two laps are all that need telling apart. Selects are cheaper than a division."""
        count = arith.addi(count, constant(1))
        if self._depth.bit_count() == 1:
            return count
        wraps = arith.cmpi(arith.CmpIPredicate.eq, count, constant(2 * self._depth))
        return arith.select(wraps, constant(0), count)

    def position(self, count: ir.Value) -> tuple[ir.Value, ir.Value]:
        """The slot, and the parity of its lap."""
        depth = constant(self._depth)
        if self._depth.bit_count() == 1:
            return arith.remui(count, depth), arith.andi(arith.divui(count, depth), constant(1))
        second = arith.cmpi(arith.CmpIPredicate.uge, count, depth)
        slot = arith.select(second, arith.subi(count, depth), count)
        return slot, arith.extui(integer(32), second)

    def advance(self, op: Op) -> tuple[ir.Value, ir.Value]:
        """Emits the position before `op`, and counts it."""
        count = tile.load(counter := self.counter(op, type(op)), [])
        tile.store(self.following(count), counter, [])
        return self.position(count)


def _lower_turns(channel: tile.ChannelOp, uses: list[Op]) -> None:
    """Each warpgroup waits on a barrier of its own, and arrives on that of the next.

    The last gives the first its first turn, and the first takes the turn that is left at the end.
    """
    threads, groups = threads_of(uses[0]), channel.depth.value
    ids, counts = free_ids(kernel_of(channel), groups), _Counts(channel, 1)
    with before(channel):
        thread = arith.subi(tile.thread_id(), constant(threads.first))
        group = arith.floordivsi(thread, constant(WARPGROUP_THREADS))
        successor = tile.floormod(arith.addi(group, constant(1)), constant(groups))
        if ids is None:
            barriers = new_barriers(channel.label.value, groups, WARPGROUP_THREADS)

    def signal(number: ir.Value, waiter: Op | None = None) -> None:
        if ids is not None:
            name = arith.addi(number, constant(ids.start))
            tile.sync(id=name, count=2 * WARPGROUP_THREADS, no_wait=waiter is None)
        elif waiter is None:
            tile.arrive(barriers, number)
        else:
            tile.wait(barriers, number, counts.advance(waiter)[1])

    with before(channel), in_role(threads.last - WARPGROUP_THREADS, threads.last):
        signal(constant(0))
    for op in uses:
        waits = isinstance(op, tile.AwaitOp)
        with before(op):
            signal(group if waits else successor, op if waits else None)
        replace(op, [group] if waits else [])
    if ids is not None:
        with at_end(parent(channel)), in_role(threads.first, threads.first + WARPGROUP_THREADS):
            signal(constant(0), channel)
