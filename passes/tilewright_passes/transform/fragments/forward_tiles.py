"""Removes the copies between registers and shared memory that nothing needs."""

from __future__ import annotations

import math

from mlir import ir
from mlir.dialects import scf

from tilewright_ir import tile
from tilewright_ir.diagnostics import remark
from tilewright_ir.targets import WARP_THREADS
from tilewright_ir.types import element_bytes, is_tile, shape_of, space_of

from ...analysis.buffers import label_of, root_of
from ...analysis.effects import accesses, orders_memory
from ...analysis.mma import WARP_ROWS
from ...analysis.registers import OVERHEAD, launch_registers
from ...analysis.structure import (
    Op,
    attribute,
    block_of,
    following,
    kernel_of,
    operands_within,
    parent,
    preceding,
    statement_in,
    target_of,
    threads_of,
    users,
    walk,
)
from ...base import KernelPass
from ...edit import replace


class ForwardTiles(KernelPass):
    """Lets a tile skip a stop in shared memory, or in registers, on its way to an MMA.

    A shared buffer goes if the threads that write it whole only read it back whole, as a tile or as
    the A of a gemm whose warps each have their own rows, and have the registers to keep it:

        tile.write %p to %buffer
        %d = tile.gemm %buffer, %v        ->    %d = tile.gemm %p, %v

    A tile goes if it is a copy of a buffer that is unchanged when its gemm runs. The tensor cores
    then read the buffer, and no thread waits to load it:

        %a = tile.read %buffer
        %d = tile.gemm %a, %b             ->    %d = tile.gemm %buffer, %b

    Neither reaches into a loop, where the author has hoisted the copy on purpose.
    """

    name = "tile-forward-tiles"

    def apply(self, kernel: tile.KernelOp) -> None:
        found = walk(kernel, tile.AllocOp | tile.ReadOp)
        buffers = [op for op in found if space_of(op.result) == "shared"]
        reads = [op for op in found if is_tile(op.result) and space_of(op.source) == "shared"]
        trips = [(op, sources) for op in buffers if (sources := _round_trips(op.result))]
        reads = [op for op in reads if not any(op.source == gone.result for gone, _ in trips)]
        for alloc, sources in trips:
            _keep_in_registers(alloc, sources)
        for read in reads:
            _read_in_place(read)


def _earlier(op: Op) -> list[Op]:
    """The statements that have run just before `op`, latest first, back to the nearest loop."""
    return preceding(op) + (_earlier(parent(op)) if isinstance(parent(op), scf.IfOp) else [])


def _writes(statement: Op, root: ir.Value) -> bool:
    return any(access.writes and access.root == root for access in accesses(statement))


def _takes_own_rows(gemm: tile.GemmOp) -> bool:
    """Whether each warp can give it, from registers, rows of A that no other warp needs."""
    rows = WARP_ROWS * -(-threads_of(gemm).count // WARP_THREADS)
    is_by_rows = attribute(gemm, "policy") != "columns" and shape_of(gemm.result)[0] % rows == 0
    return is_by_rows and not (gemm.transpose_a or gemm.in_flight or target_of(gemm).has_tcgen05)


def _round_trips(buffer: ir.Value) -> list[tuple[Op, Op]] | None:
    """Each reader with the write that it sees, if registers can stand in for the buffer."""

    def is_reader(op: Op) -> bool:
        if not isinstance(op, tile.GemmOp):
            return isinstance(op, tile.ReadOp)
        return op.b != buffer and _takes_own_rows(op)

    def is_writer(op: Op) -> bool:
        return isinstance(op, tile.WriteOp) and not op.accumulate

    uses = users(buffer)
    if (
        not all(is_reader(op) or is_writer(op) for op in uses)
        or len(set(map(threads_of, uses))) > 1
    ):
        return None
    trips = []
    for reader in filter(is_reader, uses):
        write = next((op for op in _earlier(reader) if _writes(op, buffer)), None)
        if write is None or not is_writer(write):
            return None
        trips.append((reader, write))
    for reader, write in trips:
        needed = _registers_between(write, reader) + OVERHEAD
        if needed > (room := launch_registers(kernel_of(write).threads.value, 1)):
            text = f"`{label_of(buffer)}` stays in shared memory"
            reason = f"each thread would need {needed} registers without it, and can have {room}"
            way_out = "use smaller tiles, or read it back sooner"
            remark(write, "copy", f"{text}, because {reason}", taken=False, help=way_out, cost=0.1)
            return None
    return trips


def _registers_between(write: Op, reader: Op) -> int:
    """The most that a thread's tiles take on the way, if they are spread evenly."""
    last, statements = statement_in(block_of(write), reader), following(write)
    assert last is not None
    live: set[ir.Value] = set()
    most = 0
    for number, op in reversed(list(enumerate(statements))):
        inside = {value for inner in walk(op) for value in inner.results}
        afterwards = live | set(op.results)
        live = (live | set(operands_within(op))) - inside
        if number <= statements.index(last):
            most = max(most, *(_bytes({write.value, *held}) for held in (live, afterwards)))
    return most // 4 // threads_of(write).count


def _bytes(values: set[ir.Value]) -> int:
    return sum(math.prod(shape_of(v)) * element_bytes(v) for v in values if is_tile(v))


def _keep_in_registers(alloc: Op, trips: list[tuple[Op, Op]]) -> None:
    for reader, write in trips:
        remark(reader, "copy", f"the tile comes from registers, without `{alloc.label.value}`")
        if isinstance(reader, tile.GemmOp):
            reader.operands[0] = write.value
        else:
            replace(reader, [write.value])
    for op in (*users(alloc.result), alloc):
        op.erase()


def _read_in_place(read: Op) -> None:
    copies, gemms = [read], []
    for copy in copies:
        for user in users(copy.result):
            if isinstance(user, tile.NameOp) and user.layout is None:
                copies.append(user)
            elif isinstance(user, tile.GemmOp) and _may_read_instead(user, copy.result, read):
                gemms.append((user, copy.result))
            else:
                return
    # Without descriptors, each gemm would load it again.
    if len(gemms) != 1 and not (target_of(read).has_wgmma or target_of(read).has_tcgen05):
        return
    for gemm, value in gemms:
        remark(gemm, "copy", f"the gemm reads `{label_of(read.source)}`, without a copy of it")
        gemm.operation.replace_uses_of_with(value, read.source)
    for copy in reversed(copies):
        copy.erase()


def _may_read_instead(gemm: Op, value: ir.Value, read: Op) -> bool:
    earlier = _earlier(gemm)
    if gemm.in_flight or value in list(gemm.operands)[2:] or read not in earlier:
        return False
    between = earlier[: earlier.index(read)]
    # A barrier or a signal in between may hand the buffer to a writer.
    signals = any(orders_memory(op) for each in between for op in walk(each) if not op.regions)
    return not signals and not any(_writes(each, root_of(read.source)) for each in between)
