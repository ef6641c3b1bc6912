"""Connects tcgen05 MMAs with the author's threads by channels."""

from __future__ import annotations

from mlir import ir

from tilewright_ir import tile
from tilewright_ir.attributes import BLOCKS_PER_SM, RING, ROLE
from tilewright_ir.builders import constant
from tilewright_ir.diagnostics import remark
from tilewright_ir.tensor_layout import COLUMNS
from tilewright_ir.types import buffer_type, element_of, shape_of, space_of

from ...analysis.accumulator_slots import LiveRange, Slots, columns_of, plan_slots, share_slots
from ...analysis.buffers import overlap, placement
from ...analysis.channels import MMA
from ...analysis.effects import accesses
from ...analysis.lifetimes import scope_of
from ...analysis.mma_warp import fetched_operands, is_produced
from ...analysis.structure import LOOPS, Op, blocks, ops, origin, walk
from ...base import KernelPass
from ...edit import after, at_start, before, replace, scratch, set_attribute, slot_of
from ..schedule.channels import await_mmas, channel_of, in_role_of, new_channel


class ConnectMma(KernelPass):
    """Replaces each blocking `tile.tensor_mma` by its start, and channel ops that wait for it.

    Without a role, the threads wait at once. With `tile.role = "mma"`, they wait only before they
    touch what it uses, and the MMA warp waits for them only if it needs what they provide. It needs
    placed shared buffers. Ops marked * get that role too:

        %d = tile.alloc             %n = tile.acquire %sums *
        tile.tensor_mma into %d     tile.tensor_mma into %slots[%n] *
                                ->  tile.commit %sums[%n] *
        tile.read %d                %m = tile.await %sums
                                    tile.read %slots[%m]
                                    tile.release %sums

    MMAs that come after the threads have touched the accumulator or an operand get a channel the
    other way: the threads commit what they wrote, and the tensor cores release it. If there are
    too few columns for slots, every MMA passes that way. Every wait is for something earlier in the
    serial program, so none can deadlock.
    """

    name = "tile-connect-mma"

    def apply(self, kernel: tile.KernelOp) -> None:
        mmas = [op for op in walk(kernel, tile.TensorMmaOp) if op.blocking]
        for op in mmas:
            del op.attributes["blocking"]
            if ROLE not in op.attributes:
                with after(op):
                    tile.release(await_mmas(kernel, "product"))
        if moved := [op for op in mmas if ROLE in op.attributes]:
            _connect_warp(kernel, moved, "pair" if moved[0].pair else None)


def _connect_warp(kernel: tile.KernelOp, mmas: list[Op], scope: str | None) -> None:
    shared = share_slots(kernel, mmas)
    if (needed := columns_of(shared)) > COLUMNS:
        text = f"the threads wait for each product, as running ahead would take {needed} columns"
        remark(mmas[0], "schedule", text, taken=False, help="use narrower tiles", cost=0.3)
        with before(mmas[0]):
            inputs = new_channel(kernel, "inputs", scope=scope)
        for op in mmas:
            _hand_over(inputs, [op], None, waits=True)
    else:
        remark(mmas[0], "roles", "a warp of its own issues the products, and runs ahead")
        set_attribute(kernel, BLOCKS_PER_SM, plan_slots(kernel, shared))
        for slots in shared:
            connector = _Connector(kernel, slots, scope)
            for live in slots.ranges:
                connector.connect(live)
    # Before threads write a buffer on the bytes of a ring, the MMA warp must be done with that.
    written = {a.root for a in accesses(kernel, "shared") if a.writes and not is_produced(a.root)}
    rings = dict.fromkeys(ring for op in mmas for ring in fetched_operands(op))
    reused = (r for r in rings if any(overlap(placement(r), placement(v)) for v in written))
    for end in dict.fromkeys(scope_of([ring])[-1] for ring in reused):
        with after(end):
            tile.release(await_mmas(kernel, "operands", MMA, scope))


def _hand_over(inputs: ir.Value, run: list[Op], number: ir.Value | None, waits: bool) -> None:
    """The MMA warp runs these statements once the threads have reached them."""
    with before(run[0]):
        tile.commit(inputs, tile.acquire(inputs) if number is None else number)
        in_role_of(MMA, tile.AwaitOp(inputs))
    with after(run[-1]):
        in_role_of(MMA, tile.ReleaseOp(inputs))
        if waits:
            tile.drain(inputs)


def _new_ring(label: str, count: int, like: ir.Value) -> ir.Value:
    ring = scratch(buffer_type("tmem", (count, *shape_of(like)), element_of(like)), label)
    set_attribute(origin(ring), RING)
    return ring


class _Connector:
    """Gives their channels to accumulators that share slots."""

    def __init__(self, kernel: tile.KernelOp, slots: Slots, scope: str | None) -> None:
        first = slots.ranges[0]
        with at_start(kernel), first.mmas[0].location:
            self._ring = _new_ring("accumulator", slots.count, first.buffer)
            self._operands = {t: _new_ring("operand", 1, a) for t, a in slots.operands.items()}
            self._inputs = new_channel(kernel, "inputs", scope=scope)
        self._sums = channel_of(self._ring, scope) if slots.runs_ahead else None

    def connect(self, live: LiveRange) -> None:
        alloc, *statements = live.statements
        using = [op for op in statements if live.is_used_in(op)]
        with after(statements[-1]):
            end = constant(0).owner
        if self._sums is None:
            with before(alloc):
                view = slot_of(self._ring, constant(0))
        else:
            view = self._connect_start(live, self._sums, using, end)
        settled = self._connect_block(live, using, settled=True)
        with before(end):
            if not settled:
                tile.drain(self._inputs)
            if self._sums is not None:
                tile.release(self._sums)
        replace(alloc, [view])
        for operand in (op.a for op in live.mmas if space_of(op.a) == "tmem"):
            with before(origin(operand)):
                view = slot_of(self._operands[operand.type], constant(0))
            replace(origin(operand), [view])

    def _connect_start(self, live: LiveRange, sums: ir.Value, using: list[Op], end: Op) -> ir.Value:
        """The MMA warp goes first, as far as it can alone. Returns the slot as threads get it."""
        alloc = live.statements[0]
        with before(alloc):
            number = in_role_of(MMA, tile.AcquireOp(sums)).result
            slot = slot_of(self._ring, number)
        for mma in live.mmas:
            mma.operation.replace_uses_of_with(live.buffer, slot)
        with after(live.take_run(using)[-1] if live.starts_alone else alloc):
            in_role_of(MMA, tile.CommitOp(sums, number))
        with before(using[0] if using else end):
            return slot_of(self._ring, tile.await_(sums))

    def _connect_block(self, live: LiveRange, using: list[Op], settled: bool) -> bool:
        """`settled` says that the threads have waited for every MMA so far. So does the result."""
        number = None
        while using:
            op = using[0]
            if live.starts_run(op):
                # The threads wait at once if they could change a shared operand.
                run = live.take_run(using)
                _hand_over(self._inputs, run, number, settled := live.reads_from_threads(run[-1]))
                number = None
            elif live.has_mma(using.pop(0)):
                entry = settled and not isinstance(op, LOOPS)
                inner = ([o for o in ops(block) if live.is_used_in(o)] for block in blocks(op))
                settled = all([settled, *(self._connect_block(live, o, entry) for o in inner)])
            elif not settled:
                following = next(filter(live.has_mma, using), None)
                with before(op):
                    if following is not None and live.starts_run(following):
                        number = tile.acquire(self._inputs)
                    else:
                        tile.drain(self._inputs)
                settled = True
        return settled
