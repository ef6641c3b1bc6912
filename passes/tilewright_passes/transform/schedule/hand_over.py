"""How an accumulator passes between the author's threads and the warp that issues products.

An accumulator holds a slot for a stretch of statements, its *tenancy*. Within that, an *episode* is
a run of statements in which only products touch it. Three arrays of mbarriers order the two sides:

| Barrier | Who arrives, and when | Who waits, and when |
|---|---|---|
| `free` | each warp, when a tenancy ends | the issuer, when that slot's next one starts |
| `ready` | each warp, when an episode starts | the issuer, at once |
| `done` | the tensor cores, when an episode ends | each warp, before it next touches the buffer |

An episode that opens a tenancy and takes nothing from the threads needs no `ready`. That is where
the issuer runs ahead. Every wait is for something earlier in the serial program, so none can
deadlock, and no side gets more than a lap ahead on a barrier.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from mlir import ir
from mlir.dialects import arith

from tilewright_ir import tile
from tilewright_ir.builders import constant
from tilewright_ir.targets import WARP_THREADS
from tilewright_ir.types import buffer_type, element_of, integer, shape_of, space_of

from ...analysis.buffers import is_ring, overlap, placement, root_of
from ...analysis.effects import accesses
from ...analysis.issuer import ISSUER, ring_operands
from ...analysis.structure import LOOPS, Op, ancestors, blocks, definer, identity, ops, walk
from ...analysis.tcgen05 import PAIR
from ...analysis.tensor_memory import touches
from ...edit import after, at_start, before, new_barriers, replace, scratch, set_attribute, variable


def aliases_of(ring: ir.Value, kernel: tile.KernelOp) -> list[Op]:
    """The ops that write other buffers which have been placed on bytes of a ring."""
    others = (a for a in accesses(kernel, "shared") if a.writes and a.root != ring)
    return [a.op for a in others if overlap(placement(ring), placement(a.root))]


def _holding(inner: list[Op]) -> set[int]:
    return {identity(outer) for op in inner for outer in (op, *ancestors(op))}


def _is_streamed(operand: ir.Value, changed: set[ir.Value]) -> bool:
    """Whether it comes straight from the producer."""
    return is_ring(root_of(operand)) and root_of(operand) not in changed


@dataclass
class Tenancy:
    buffer: ir.Value
    products: list[Op]
    statements: list[Op]
    """The first is the allocation."""

    def dependent(self, changed: set[ir.Value]) -> list[Op]:
        """The products with an operand that the threads provide."""
        return [
            op for op in self.products if not all(_is_streamed(v, changed) for v in (op.a, op.b))
        ]

    def thread_touches(self) -> list[Op]:
        """The reads and writes of the accumulator, and of its products' operands."""
        buffers = [self.buffer, *(op.a for op in self.products if space_of(op.a) == "tmem")]
        return [op for v in buffers for op in touches(v) if not isinstance(op, tile.TensorMmaOp)]

    def starts_alone(self, changed: set[ir.Value]) -> bool:
        """Whether its first episode needs nothing from the threads."""
        needy = _holding(self.dependent(changed) + self.thread_touches())
        using = needy | _holding(self.products)
        return next(identity(op) for op in self.statements if identity(op) in using) not in needy


class Exchange:
    """The slots, barriers and counters of accumulators that take turns."""

    def __init__(self, kernel: tile.KernelOp, first: Tenancy, slots: int) -> None:
        self._kernel, self._slots, self._pair = kernel, slots, bool(first.products[0].pair)
        self._operands: dict[str, ir.Value] = {}
        self._ready: ir.Value | None = None
        self._warps = kernel.threads.value // WARP_THREADS * (PAIR if self._pair else 1)
        shape = (slots, *shape_of(first.buffer))
        with at_start(kernel), first.products[0].location:
            self._ring = scratch(
                buffer_type("tmem", shape, element_of(first.buffer)), "accumulator"
            )
            self._free = new_barriers("accumulator free", slots, self._warps)
            self._done = new_barriers("accumulator done", slots, 1)
            self._tenancies, self._episodes, self._handovers = (
                variable(name, integer(32)) for name in ("tenancies", "episodes", "handovers")
            )

    def arrange(
        self, tenancy: Tenancy, changed: set[ir.Value], aliases: Mapping[ir.Value, list[Op]]
    ) -> set[int]:
        """Orders one tenancy. Returns the statements that are part of an episode."""
        overwrites = [op for p in tenancy.products for r in ring_operands(p) for op in aliases[r]]
        self._products = _holding(tenancy.products)
        self._dependent = _holding(tenancy.dependent(changed))
        self._touching = _holding(tenancy.thread_touches() + overwrites)
        self._changed, self._covered = changed, set[int]()
        alloc, *statements = tenancy.statements
        with before(alloc):
            slot, lap = self._turn(_counted(self._tenancies))
            view = tile.slice(
                alloc.result.type, self._ring, [slot, constant(0), constant(0)], [1, 2]
            )
            _for_issuer(tile.WaitOp(self._free, slot, arith.xori(lap, constant(1))))
            # Without one episode for certain, nothing would keep the threads from lapping it.
            is_certain = any(map(self._opens_episode, statements))
            if not is_certain:
                self._commit()
        with after(statements[-1]):
            release = self._arrive(self._free, slot)
        if not self._block(statements, settled=is_certain, opening=is_certain):
            self._await(release)
        replace(alloc, [view])
        for product in tenancy.products:
            _for_issuer(product)
            if space_of(product.a) == "tmem":
                replace(definer(product.a), [self._operand(product)])
        return self._covered

    def _opens_episode(self, op: Op) -> bool:
        return (
            isinstance(op, tile.TensorMmaOp) and identity(op) in self._products
        ) or self._runs_alone(op)

    def _runs_alone(self, op: Op) -> bool:
        key = identity(op)
        return key in self._products and key not in self._dependent and key not in self._touching

    def _block(self, statements: list[Op], settled: bool, opening: bool = False) -> bool:
        """`settled` says that the threads have awaited every episode so far. So does the result."""
        using = [op for op in statements if identity(op) in self._products | self._touching]
        while using:
            op = using.pop(0)
            if self._opens_episode(op):
                episode = [op]
                while self._runs_alone(op) and using and self._runs_alone(using[0]):
                    episode.append(using.pop(0))
                if not (opening and self._runs_alone(op)):
                    self._hand_over(op, settled)
                settled = self._close(episode)
            elif identity(op) not in self._products:
                if not settled:
                    self._await(op)
                settled = True
            else:
                entry = settled and not isinstance(op, LOOPS)
                ends = [self._block(ops(block), entry) for block in blocks(op)]
                settled = settled and all(ends)
            opening = False
        return settled

    def _hand_over(self, op: Op, settled: bool) -> None:
        if self._ready is None:
            with at_start(self._kernel), op.location:
                self._ready = new_barriers("accumulator ready", 1, self._warps)
        if not settled:
            self._await(op)
        with before(op):
            self._arrive(self._ready, constant(0))
            parity = arith.andi(_counted(self._handovers), constant(1))
            _for_issuer(tile.WaitOp(self._ready, constant(0), parity))

    def _close(self, episode: list[Op]) -> bool:
        """Threads wait at once if they could change a shared operand. Returns whether they do."""
        last = episode[-1]
        self._covered.update(map(identity, episode))
        operands = [v for op in walk(last, tile.TensorMmaOp) for v in (op.a, op.b)]
        at_once = not self._runs_alone(last) and any(
            space_of(v) == "shared" and not _is_streamed(v, self._changed) for v in operands
        )
        with after(last):
            self._commit()
            if at_once:
                self._wait_for_last()
        return at_once

    def _commit(self) -> None:
        slot, _ = self._turn(_counted(self._episodes))
        _for_issuer(tile.TensorCommitOp(self._done, slot, everywhere=self._pair, pair=self._pair))

    def _await(self, op: Op) -> None:
        with before(op):
            self._wait_for_last()

    def _wait_for_last(self) -> None:
        """It passes at once if there has been no episode, or if the last has been awaited."""
        tile.wait(self._done, *self._turn(arith.subi(tile.load(self._episodes, []), constant(1))))

    def _arrive(self, barriers: ir.Value, index: ir.Value) -> Op:
        """Returns the first op that it emits."""
        leader = constant(0)
        arrival = tile.ArriveOp(barriers, index, block=leader if self._pair else None)
        set_attribute(arrival, "once_per", "warp")
        return leader.owner

    def _turn(self, count: ir.Value) -> tuple[ir.Value, ir.Value]:
        """The slot of a turn, and the parity of its lap."""
        lap = arith.shrui(count, constant(self._slots.bit_length() - 1))
        return arith.andi(count, constant(self._slots - 1)), arith.andi(lap, constant(1))

    def _operand(self, product: Op) -> ir.Value:
        kind = product.a.type
        if str(kind) not in self._operands:
            with at_start(self._kernel), product.location:
                self._operands[str(kind)] = scratch(kind, "operand")
        return self._operands[str(kind)]


def _counted(counter: ir.Value) -> ir.Value:
    """What a counter holds before it goes up by one."""
    count = tile.load(counter, [])
    tile.store(arith.addi(count, constant(1)), counter, [])
    return count


def _for_issuer(op: Op) -> None:
    set_attribute(op, ISSUER)
