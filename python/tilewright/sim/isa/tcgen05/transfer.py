"""Moves data into and out of tensor memory: tcgen05.ld, st and cp, and the waits for ld and st."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from tilewright.sim.check.events import Actor, Completion, Unit
from tilewright.sim.check.lending import Loan
from tilewright.sim.isa.converge import whole_groups
from tilewright.sim.isa.decoder import Decoder, Pointer, rule
from tilewright.sim.isa.floating import extreme
from tilewright.sim.isa.groups import Groups
from tilewright.sim.isa.operands import read_chunks
from tilewright.sim.isa.product import PADDED_BITS, unpack
from tilewright.sim.isa.swizzle import CHUNK_BYTES, chunks
from tilewright.sim.isa.tcgen05 import common
from tilewright.sim.limits import TENSOR_LANES, WARP_THREADS
from tilewright.sim.machine import access
from tilewright.sim.machine.block import Block
from tilewright.sim.machine.op import Step
from tilewright.sim.machine.registers import Undefined
from tilewright.sim.machine.tensor_memory import CELL_BYTES, TensorMemory
from tilewright.sim.machine.threads import Threads
from tilewright.sim.ptx.types import STORAGE, Array

# For each shape: its registers per repeat, and the row and column of thread t's register r. The
# two halves of 16x32bx2 count as 32 rows.
_SHAPES: dict[str, tuple[int, Callable[[Array, Array], tuple[Array, Array]]]] = {
    "32x32b": (1, lambda t, r: (t, r)),
    "16x32bx2": (1, lambda t, r: (t, r)),
    "16x64b": (1, lambda t, r: (t // 4 + 8 * (t % 2), 2 * r + t // 2 % 2)),
    "16x128b": (2, lambda t, r: (t // 4 + 8 * (r % 2), 4 * (r // 2) + t % 4)),
    "16x256b": (4, lambda t, r: (t // 4 + 8 * (r // 2 % 2), 8 * (r // 4) + 2 * (t % 4) + r % 2)),
}
_REPEATS = tuple(f"x{1 << power}" for power in range(8))

_LANES = np.arange(TENSOR_LANES)
# For each shape and multicast of tcgen05.cp: the bytes of a row, and the row that each lane gets.
_COPIES = {
    ("128x256b", ""): (32, _LANES),
    ("128x128b", ""): (16, _LANES),
    ("64x128b", "warpx2::02_13"): (16, _LANES % 64),
    ("64x128b", "warpx2::01_23"): (16, _LANES % 32 + _LANES // 64 * 32),
    ("32x128b", "warpx4"): (16, _LANES % 32),
}


class _Pending:
    """The loads and the stores that their threads have not awaited."""

    def __init__(self, block: Block) -> None:
        self.of: dict[str, Groups[tuple[Completion, list[Loan]]]] = {"ld": Groups(), "st": Groups()}


@dataclass(frozen=True)
class _Footprint:
    """The cells that a warp moves, relative to its address."""

    pointer: Pointer
    lanes: Array
    offsets: Array
    words: int
    # For each (thread, register) in turn, its word among the rows.
    order: Array
    # Whether a word is the low halves of two cells.
    is_packed: bool

    @staticmethod
    def of(d: Decoder, is_packed: bool, registers: int) -> _Footprint:
        d.ignore("sync", "aligned", "b32")
        shape, repeats = d.choice(_SHAPES), int(d.choice(_REPEATS)[1:])
        per_repeat, place = _SHAPES[shape]
        if registers != per_repeat * repeats:
            raise d.malformed(f"expected {per_repeat * repeats} registers, found {registers}")
        rows, columns = place(np.arange(WARP_THREADS)[:, None], np.arange(registers))
        pointer, lanes, words = d.pointer("tensor"), np.arange(rows.max() + 1), columns.max() + 1
        offsets = np.zeros_like(lanes)
        if shape == "16x32bx2":
            lanes, offsets = lanes % 16, lanes // 16 * d.count()
        order = (rows * words + columns).ravel()
        return _Footprint(pointer, lanes, offsets, int(words), order, is_packed)

    def cells(self, block: Block, threads: Threads) -> access.Piece:
        addresses = self.pointer.each(block, threads).reshape(-1, WARP_THREADS) & 0xFFFFFFFF
        if np.count_nonzero(addresses != addresses[:, :1]):
            block.halt("divergence", "the lanes of a warp must give the same address", threads)
        lanes = _own_lanes(block, threads, (addresses[:, :1] >> 16) + self.lanes)
        columns = ((addresses[:, :1] & 0xFFFF) + self.offsets).ravel()
        for column in set(columns.tolist()) if self.is_packed else ():
            common.check_column(block, threads, "a packed access", column, grain=2)
        users, count = np.repeat(threads.leaders, len(self.lanes)), self.words << self.is_packed
        return block.state(TensorMemory).cells(block, lanes.ravel(), columns, count, users)

    def to_registers(self, rows: Array) -> Array:
        if self.is_packed:
            rows = np.ascontiguousarray(rows.view(np.uint16)[:, ::2])
        words = rows.view(np.uint32).reshape(-1, len(self.order)).take(self.order, axis=1)
        return words.reshape(len(words) * WARP_THREADS, -1)

    def to_rows(self, registers: Array) -> Array:
        words = np.empty((registers.size // 4 // len(self.order), len(self.order)), np.uint32)
        words[:, self.order] = registers.view(np.uint32).reshape(words.shape)
        words = words.reshape(-1, self.words)
        cells = words.view(np.uint16).astype(np.uint32) if self.is_packed else words
        return cells.view(registers.dtype)


def _own_lanes(block: Block, threads: Threads, lanes: Array) -> Array:
    """The lanes that each warp reaches, given those that it names. It has a quarter of them."""
    warps = threads.leaders // WARP_THREADS
    reached = lanes % WARP_THREADS + warps[:, None] % 4 * WARP_THREADS
    if (strays := (lanes != reached).any(axis=1)).any():
        warp, named = int(warps[strays][0]), lanes[strays][0]
        block.report(
            # TileLang gives every warp the first quarter's address, and gets each warp's own.
            "tensor-first-lanes" if lanes[strays].max() < WARP_THREADS else "tensor-lanes",
            f"warp {warp} names lanes {named.min()}-{named.max()} of tensor memory, "
            f"but can reach only lanes {warp % 4 * 32}-{warp % 4 * 32 + 31}",
            threads.pick(threads.index[np.repeat(strays, WARP_THREADS)]),
            help="add (warp % 4) << 21 to the address",
        )
    return reached


def _begin(block: Block, threads: Threads, kind: str, loans: list[Loan]) -> Actor:
    completion = Completion(f"tcgen05.wait::{kind}")
    block.state(_Pending).of[kind].add(threads, (completion, loans))
    return block.actor(threads, Unit.TENSOR_LOAD_STORE, completion, collective=True)


def _reduction(d: Decoder) -> Callable[[Block, Threads, Array, Undefined | None], None]:
    """Writes the least or the greatest of the values that each thread loads."""
    is_max, t = d.choice(("min", "max")) == "max", d.choice(("f32", "u32", "s32"))
    result, takes_size, keeps_nan = d.result_vector(t), d.flag("abs"), d.flag("NaN")

    def reduce(block: Block, threads: Threads, words: Array, found: Undefined | None) -> None:
        values = abs(words.view(STORAGE[t])) if takes_size else words.view(STORAGE[t])
        while values.shape[1] > 1:
            values = extreme(values[:, ::2], values[:, 1::2], is_max, keeps_nan)
        undefined = found and Undefined(
            found.bytes.any(1, keepdims=True).repeat(4, 1), found.origin
        )
        block.registers.scatter(result, values, threads, undefined)

    return reduce


@rule("tcgen05.ld")
def _ld(d: Decoder) -> Step:
    results = d.result_vector("b32")
    reduce = _reduction(d) if d.flag("red") else None
    footprint = _Footprint.of(d, d.flag("pack::16b"), len(results))
    d.lent += d.writes
    lent = frozenset(d.lent)

    def load(block: Block, threads: Threads) -> None:
        loans: list[Loan] = []
        actor = _begin(block, threads, "ld", loans)
        data, undefined = access.read(block, actor, footprint.cells(block, threads))
        if undefined is not None:
            flags = footprint.to_registers(undefined.bytes).view(np.bool_)
            undefined = Undefined(flags, undefined.origin)
        values = footprint.to_registers(data)
        block.registers.scatter(results, values, threads, undefined)
        if reduce:
            reduce(block, threads, values, undefined)
        # ptxas orders a use of the registers by itself, and CUTLASS counts on that.
        loans.append(block.lending.lend(actor, lent, is_written=True, rule="tcgen05-wait"))

    return whole_groups(WARP_THREADS, load)


@rule("tcgen05.st")
def _st(d: Decoder) -> Step:
    if not d.terms:
        raise d.malformed("an operand is missing")
    values = d.source_vector("b32", d.terms.pop())
    footprint = _Footprint.of(d, d.flag("unpack::16b"), len(values))

    def store(block: Block, threads: Threads) -> None:
        actor, registers = _begin(block, threads, "st", []), block.registers
        data = footprint.to_rows(registers.gather_bytes(values, threads))
        found = registers.undefined_in(values, threads)
        undefined = found and Undefined(footprint.to_rows(found.bytes), found.origin)
        access.write(block, actor, footprint.cells(block, threads), data, undefined)

    return whole_groups(WARP_THREADS, store)


@rule("tcgen05.wait::ld", "tcgen05.wait::st")
def _wait(d: Decoder) -> Step:
    d.ignore("sync", "aligned")
    kind = d.name[-2:]

    def wait(block: Block, threads: Threads) -> None:
        groups, now = block.state(_Pending).of[kind], block.machine.tick()
        groups.commit(threads)
        for bits, (completion, loans) in groups.wait(threads, 0):
            completion.wait(block.subset(bits), now)
            block.lending.settle(loans, bits)

    return whole_groups(WARP_THREADS, wait)


@rule("tcgen05.cp")
def _cp(d: Decoder) -> Step:
    size = common.take_group(d)
    form = d.choice([shape for shape, _ in _COPIES]), d.option([cast for _, cast in _COPIES])
    if form not in _COPIES:
        raise d.malformed("this shape needs another multicast")
    row_bytes, sources = _COPIES[form]
    bits = PADDED_BITS[d.choice(PADDED_BITS)] if d.flag("b8x16") else 0
    target, descriptor, rows = d.pointer("tensor"), d.source("b64"), int(sources.max()) + 1

    def copy(block: Block, thread: Threads, address: int) -> None:
        common.check_column(block, thread, "the target of a copy", address)
        actor = common.issue(block, thread, Unit.TENSOR_COPY)
        addresses = chunks(common.shared_matrix(block, thread, descriptor), rows, row_bytes, True)
        for peer in common.group_blocks(block, thread, size):
            data, found = read_chunks(block, actor, peer.rank, addresses)
            if bits:
                data, found = unpack(data, found, bits, CHUNK_BYTES)
                data = data << 2 if bits == 4 else data  # To the middle of the byte.
            undefined = found and Undefined(found.bytes.reshape(rows, -1)[sources], found.origin)
            memory, count = peer.state(TensorMemory), row_bytes // CELL_BYTES
            piece = memory.block_of_cells(block, actor, address, _LANES, count)
            access.write(block, actor, piece, data.reshape(rows, -1)[sources], undefined)

    return common.from_one_thread(target, copy)
