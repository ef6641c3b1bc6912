"""Loads and stores: finds the memory behind addresses, moves the bytes and tells the checker."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from tilewright.sim import _core
from tilewright.sim.check import lifetime, races
from tilewright.sim.check.events import Access, Actor, Effect, Unit
from tilewright.sim.fresh import Fresh
from tilewright.sim.machine.memory import RANK_SHIFT, SLOT_BITS, SPACE_BASE, Region, Window
from tilewright.sim.machine.registers import Origin, Undefined
from tilewright.sim.machine.threads import Threads
from tilewright.sim.ptx.types import Array

if TYPE_CHECKING:
    from tilewright.sim.machine.block import Block

_ALL = slice(None)
_MAX_LOCATED = 1024
# To look up the member of an enum takes as long as a call.
_READ, _WRITE, _THREAD = Effect.READ, Effect.WRITE, Unit.THREAD
_SHARED_SLOT, _LOCAL_SLOT = (SPACE_BASE[space] >> SLOT_BITS for space in ("shared", "local"))


@dataclass(eq=False, slots=True)
class Rows:
    """Rows of `width` bytes at addresses in a state space, each on behalf of a row of `lanes`."""

    space: str
    addresses: Array
    width: int
    lanes: Array
    align_bytes: int
    # For rows in shared memory that are used again and again: the same bytes in fewer and longer
    # rows, which are quicker to check.
    runs: Rows | None = None

    @staticmethod
    def per_thread(space: str, addresses: Array, width: int, threads: Threads) -> Rows:
        return Rows(space, addresses, width, threads.column, width)

    @staticmethod
    def shared_by(space: str, addresses: Array, width: int, threads: Array, align: int) -> Rows:
        """Rows that are all touched on behalf of all of `threads`."""
        lanes = np.ndarray((len(addresses), len(threads)), threads.dtype, threads, 0, (0, 8))
        return Rows(space, addresses, width, lanes, align)

    def with_runs(self) -> Rows:
        """For rows that are all touched on behalf of the same threads."""
        starts, width = np.unique(self.addresses), self.width
        while len(starts) % 2 == 0 and np.array_equal(starts[::2] + width, starts[1::2]):
            starts, width = starts[::2], 2 * width
        runs = Rows(self.space, starts.copy(), width, self.lanes[: len(starts)], 1)
        return dataclasses.replace(self, runs=runs)


@dataclass(slots=True)
class Piece:
    """Those of some rows, picked by `chosen`, that lie in one region."""

    region: Region
    chosen: Array | slice
    starts: Array
    width: int
    lanes: Array


def load(block: Block, actor: Actor, rows: Rows) -> tuple[Array, Undefined | None]:
    """Reads bytes shaped (rows, width). A row that is out of bounds reads as zero."""
    if rows.runs is None or not (found := _located_before(block, actor, rows, rows.runs)):
        return read_pieces(block, actor, rows, locate(block, actor, rows, _READ))
    piece, runs = found
    races.check(block, runs.region, Access(actor, _READ, runs.starts, runs.width, runs.lanes))
    data = _core.take_rows(piece.region.data, piece.starts, piece.width)
    if runs.region.reuse is None and _is_written(runs):
        return data, None
    return data, undefined_in(block, actor, piece)


def _located_before(
    block: Block, actor: Actor, rows: Rows, runs: Rows
) -> tuple[Piece, Piece] | None:
    """The pieces of some rows and of their runs, if all lie in the block's own shared memory."""
    if found := block.located.get(rows):
        lifetime.visit(block, actor, block)
        return found
    window, base = block.shared, SPACE_BASE[rows.space]
    low, last, shift = window.low - base, window.high - rows.width - base, base - window.origin
    starts = _core.offsets_within(rows.addresses, low, last, rows.align_bytes, shift)
    if starts is None:
        return None
    coarse = Piece(window.region, _ALL, runs.addresses + shift, runs.width, runs.lanes)
    if len(block.located) > _MAX_LOCATED:
        block.located.clear()
    found = block.located[rows] = _piece(block, actor, rows, window, _ALL, starts), coarse
    return found


def _is_written(piece: Piece) -> bool:
    assert piece.region.undefined is not None
    return _core.rows_are_all(piece.region.undefined, piece.starts, piece.width, False)


def read_pieces(
    block: Block, actor: Actor, rows: Rows, pieces: list[Piece]
) -> tuple[Array, Undefined | None]:
    if len(pieces) == 1 and pieces[0].chosen is _ALL:
        return read(block, actor, pieces[0])
    data = np.zeros((len(rows.addresses), rows.width), np.uint8)
    flags, origin = np.zeros(data.shape, np.bool_), None
    for piece in pieces:
        data[piece.chosen], undefined = read(block, actor, piece)
        if undefined is not None:
            flags[piece.chosen], origin = undefined.bytes, undefined.origin
    return data, Undefined(flags, origin) if origin else None


def store(
    block: Block, actor: Actor, rows: Rows, data: Array, undefined: Undefined | None = None
) -> list[Piece]:
    """Writes bytes shaped (rows, width). A row that is out of bounds is dropped."""
    found = rows.runs and _located_before(block, actor, rows, rows.runs)
    pieces = [found[0]] if found else locate(block, actor, rows, _WRITE)
    for piece in pieces:
        part = data if piece.chosen is _ALL else data[piece.chosen]
        write(block, actor, piece, part, undefined and undefined.rows(piece.chosen))
    return pieces


def read(block: Block, actor: Actor, piece: Piece) -> tuple[Array, Undefined | None]:
    note(block, actor, piece, _READ)
    data = _core.take_rows(piece.region.data, piece.starts, piece.width)
    return data, undefined_in(block, actor, piece)


def undefined_in(
    block: Block, actor: Actor, piece: Piece, effect: Effect = Effect.READ
) -> Undefined | None:
    region = piece.region
    if region.fresh is not None:
        return _check_written(block, actor, piece, region.fresh, effect)
    if region.undefined is None:
        return None
    stale = None
    if region.reuse is not None:
        stale = region.reuse.stale(actor.op, piece.starts, piece.width, effect is not _READ)
    if stale is None and _is_written(piece):
        return None
    flags = _core.take_rows(region.undefined, piece.starts, piece.width)
    if stale is not None:
        flags |= stale
    row, byte = divmod(int(flags.argmax()), piece.width)
    offset = int(piece.starts[row]) + byte
    writer = region.shadow.last_write(offset) if region.shadow else None
    origin = writer.origin if writer else region.origins.get(offset)
    if origin and (stale is None or not stale[row, byte]):
        return Undefined(flags, origin)
    name = block.machine.names.shared(offset, actor.op) if region.reuse else region.describe(offset)
    what = f"{name}, which was never written"
    return Undefined(flags, Origin(what, actor.witness("read")))


def _check_written(
    block: Block, actor: Actor, piece: Piece, fresh: Fresh, effect: Effect
) -> Undefined | None:
    """Kernels load whole tiles of a tensor that is written in part, and compute on the padding.

    So a read is only a warning, and becomes an error where its value reaches a result.
    """
    flags = fresh.unwritten(piece.starts - piece.region.fresh_start, piece.width)
    if flags is None:
        return None
    row, byte = divmod(int(flags.argmax()), piece.width)
    what = f"{piece.region.describe(int(piece.starts[row]) + byte)}, which was never written"
    if fresh.unset_source is not None:
        what += f" or got its value from {fresh.unset_source}"
    undefined = Undefined(flags, Origin(what, actor.witness("read"), tensor=fresh.name))
    if effect is Effect.WRITE:
        return undefined  # An exchange, whose result may well be dropped.
    reads = effect is Effect.READ
    block.report(
        "unwritten-read" if reads else "unwritten-update",
        f"{'a read' if reads else 'an atomic update'} of {what}",
        actor.threads.pick(piece.lanes[flags.any(axis=1)]),
        role="read" if reads else "update",
        help=fresh.advice,
    )
    return undefined if reads else None


def write(
    block: Block, actor: Actor, piece: Piece, data: Array, undefined: Undefined | None = None
) -> None:
    region, unchanged = piece.region, None
    if region.space == "global":
        block.machine.journal.keep(region, piece.starts, piece.width)
    if len(data) != len(piece.starts):
        data = np.broadcast_to(data, (len(piece.starts), piece.width))
    if actor.unit is _THREAD and actor.scope is None and region.shadow is not None:
        unchanged, collides = _core.put_rows_and_compare(region.data, piece.starts, data)
        if collides:
            _check_collisions(block, actor, piece, data, undefined)
    else:
        _core.put_rows(region.data, piece.starts, data)
    mark(block, actor, piece, undefined)
    effect = _WRITE if actor.scope is None else Effect.UPDATE
    origin = undefined.origin if undefined else None
    access = Access(actor, effect, piece.starts, piece.width, piece.lanes, origin)
    races.check(block, region, access, unchanged)
    block.machine.changes += 1


def note(block: Block, actor: Actor, piece: Piece, effect: Effect) -> None:
    """Tells the checker of an access whose bytes the caller moves."""
    races.check(block, piece.region, Access(actor, effect, piece.starts, piece.width, piece.lanes))


def mark(block: Block, actor: Actor, piece: Piece, undefined: Undefined | None) -> None:
    """Records which stored bytes are undefined. A result in global memory may have none."""
    region = piece.region
    if (fresh := region.fresh) is not None:
        starts = piece.starts - region.fresh_start
        is_unset = undefined and undefined.origin.tensor and undefined.bytes.any()
        if undefined and is_unset and fresh.admits(undefined.bytes):
            fresh.unset_source = fresh.unset_source or undefined.origin.tensor
            return fresh.mark(starts, piece.width, ~undefined.bytes)
        fresh.mark(starts, piece.width)
    if region.reuse is not None:
        region.reuse.record_write(actor.op, piece.starts, piece.width)
    if region.undefined is not None and undefined is None:
        _core.fill_rows(region.undefined, piece.starts, piece.width, False)
    elif region.undefined is not None and undefined is not None:
        region.rows(piece.width, flags=True)[piece.starts] = undefined.bytes
        if region.shadow is None:
            offsets = (piece.starts[:, None] + np.arange(piece.width))[undefined.bytes]
            region.origins.update(dict.fromkeys(offsets.tolist(), undefined.origin))
    elif undefined is not None and undefined.bytes.any():
        row, byte = divmod(int(undefined.bytes.argmax()), piece.width)
        threads = actor.threads.pick(piece.lanes[undefined.bytes.any(axis=1)])
        target = region.describe(int(piece.starts[row]) + byte)
        block.report_undefined(f"is stored to {target}", undefined.origin, threads)


def _check_collisions(
    block: Block, actor: Actor, piece: Piece, data: Array, undefined: Undefined | None
) -> None:
    """Finds threads whose value another thread of the same instruction overwrote."""
    lost = piece.region.rows(piece.width)[piece.starts] != data
    if undefined is not None:
        lost &= ~undefined.bytes
    if np.count_nonzero(lost):
        start = int(piece.starts[lost.any(axis=1).argmax()])
        message = (
            f"several threads store different values to {piece.region.describe(start)} at once"
        )
        witness = actor.witness("write", actor.threads.pick(piece.lanes[piece.starts == start]))
        machine, help = block.machine, "let one thread store, or use an atomic"
        verdicts = machine.doubts if machine.program.sums_across_lanes else machine.findings
        verdicts.add("store-collision", message, [witness], help)


def locate(block: Block, actor: Actor, rows: Rows, effect: Effect) -> list[Piece]:
    """Sorts rows by region, and reports and drops those that are misaligned or out of bounds."""
    if not len(rows.addresses):
        return []
    base, addresses = SPACE_BASE[rows.space], rows.addresses
    window = find_window(block, rows.space, addresses.item(0) + base)
    if window is not None and (window.is_writable or effect is Effect.READ):
        low, last = window.low - base, window.high - rows.width - base
        starts = _core.offsets_within(addresses, low, last, rows.align_bytes, base - window.origin)
        if starts is not None and (
            window.elements is None or not window.strays(addresses + base, rows.width).any()
        ):
            return [_piece(block, actor, rows, window, _ALL, starts)]
    return _locate_each(block, actor, rows, effect)


def find_window(block: Block, space: str, address: int) -> Window | None:
    """The memory of a state space in whose slot a generic address lies."""
    slot = address >> SLOT_BITS
    if slot == _SHARED_SLOT:
        if space == "shared":
            return block.shared
        rank = address - SPACE_BASE["shared"] >> RANK_SHIFT
        peers = block.cluster.blocks
        is_reachable = space in ("generic", "shared::cluster") and rank < len(peers)
        window: Window | None = peers[rank].shared if is_reachable else block.shared
    elif slot == _LOCAL_SLOT:
        window = block.local
    else:
        window = block.machine.windows.at(address)
    if window is not None and (space == "generic" or space.startswith(window.region.space)):
        return window
    return None


def _piece(
    block: Block, actor: Actor, rows: Rows, window: Window, chosen: Array | slice, starts: Array
) -> Piece:
    region, lanes = window.region, rows.lanes if chosen is _ALL else rows.lanes[chosen]
    if region.space == "local":
        starts += lanes[:, 0] * (window.high - window.low)
    elif region.owner is not None:
        lifetime.visit(block, actor, region.owner)
    elif region.pager is not None:
        region.pager(starts + region.host_address, rows.width)
    return Piece(region, chosen, starts, rows.width, lanes)


def _locate_each(block: Block, actor: Actor, rows: Rows, effect: Effect) -> list[Piece]:
    def fault(rule: str, bad: Array, problem: str) -> None:
        verb = "read" if effect is Effect.READ else "write"
        message = f"a {verb} of {rows.width} bytes {problem}"
        threads = actor.threads.pick(rows.lanes[bad])
        block.report(rule, message, threads, role=verb)

    generic = rows.addresses + SPACE_BASE[rows.space]
    in_shared = generic >> SLOT_BITS == _SHARED_SLOT
    elsewhere = block.machine.windows.keys_of(generic)
    keys = np.where(in_shared, generic >> RANK_SHIFT << RANK_SHIFT, elsewhere)
    pieces = []
    for key in np.unique(keys):
        here = keys == key
        window = find_window(block, rows.space, int(generic[here][0]))
        if window is None:
            space, address = rows.space.partition(":")[0], int(rows.addresses[here][0])
            fault(
                "wild-address", here, f"at {space} address {address % 2**64:#x} is in no allocation"
            )
            continue
        outside = here & ((generic < window.low) | (generic > window.high - rows.width))
        crooked = here & ~outside & (generic % rows.align_bytes != 0)
        if outside.any():
            offset, size = int(generic[outside][0]) - window.low, window.high - window.low
            problem = f"at byte {offset:,} of {window.name}, which has {size:,} bytes"
            fault("out-of-bounds", outside, problem)
        if crooked.any():
            place = window.region.describe(int(generic[crooked][0]) - window.origin)
            problem = f"at {place} is misaligned: it needs a multiple of {rows.align_bytes}"
            fault("misaligned", crooked, problem)
        good = here & ~outside & ~crooked
        if good.any() and (strays := window.strays(generic[good], rows.width)).any():
            stray = np.flatnonzero(good)[strays]
            offset = int(generic[stray[0]]) - window.low
            fault(
                "out-of-bounds",
                stray,
                f"at byte {offset:,} of {window.name} is between its elements",
            )
            good[stray] = False
        if good.any() and effect is not Effect.READ and not window.is_writable:
            fault("read-only", good, f"to {window.name}, which is read-only")
        elif good.any():
            pieces.append(_piece(block, actor, rows, window, good, generic[good] - window.origin))
    return pieces
