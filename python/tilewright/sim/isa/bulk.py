"""Bulk and tensor copies. The bytes move at once; the checker holds them in flight."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from tilewright.sim.check.clocks import Scope
from tilewright.sim.check.events import Actor, Completion, Effect, Unit
from tilewright.sim.check.findings import Halt
from tilewright.sim.isa import atomic, boxes, tiles
from tilewright.sim.isa.control import by_value
from tilewright.sim.isa.decoder import Decoder, Pointer, rule
from tilewright.sim.isa.groups import Groups
from tilewright.sim.isa.load_store import vector_bytes
from tilewright.sim.isa.swizzle import CHUNK_BYTES
from tilewright.sim.machine import access, mbarrier
from tilewright.sim.machine.block import Block
from tilewright.sim.machine.memory import UNWRITTEN_BYTE, rank_of, with_rank
from tilewright.sim.machine.op import Step
from tilewright.sim.machine.registers import Operand, Origin, Undefined
from tilewright.sim.machine.threads import Threads
from tilewright.sim.ptx.syntax import Address
from tilewright.sim.ptx.types import Array, unsigned

_ON_MBARRIER = "mbarrier::complete_tx::bytes"
_MBARRIER_WAIT = "a wait on its mbarrier"


class _BulkGroups:
    """Copies to global memory. Each is awaited in two steps: its read, and then its write."""

    def __init__(self, block: Block) -> None:
        self._block = block
        self.reads: Groups[Completion] = Groups()
        self.writes: Groups[Completion] = Groups()

    def begin(self, thread: Threads, reduces: bool) -> tuple[Actor, Actor]:
        """The reader and the writer of a new copy."""
        read = Completion("cp.async.bulk.commit_group and wait_group.read")
        write = Completion("cp.async.bulk.commit_group and wait_group, without .read")
        self.reads.add(thread, read)
        self.writes.add(thread, write)
        scope, actor = Scope.GPU if reduces else None, self._block.actor
        return actor(thread, Unit.BULK_COPY, read), actor(
            thread, Unit.BULK_COPY, write, scope=scope
        )


def _each_thread(action: Callable[[Block, Threads], None]) -> Step:
    def step(block: Block, threads: Threads) -> None:
        if len(threads.index) == 1:
            return action(block, threads)
        opcode = block.op.opcode
        is_idempotent = ".bulk_group" in opcode and ".reduce" not in opcode
        for issuers in _alike(block, threads) if is_idempotent else threads.groups(1):
            action(block, issuers)

    return step


def _alike(block: Block, threads: Threads) -> list[Threads]:
    """Splits threads by all their operands. The same store by many of them is as good as one."""
    parts = [threads]
    for register in block.op.reads:
        values = block.registers.read(Operand.of(register, unsigned(register.size_bytes)))
        parts = [part for whole in parts for _, part in by_value(whole, values[whole.select])]
    return parts


def ranks_in(block: Block, thread: Threads, mask: Operand) -> list[int]:
    """The blocks that a multicast mask names."""
    bits, count = block.uniform(mask, thread), len(block.cluster.blocks)
    if bits >> count:
        message = f"the mask {bits:#x} names a block outside this cluster of {count}"
        block.halt("invalid-operand", message, thread)
    return [rank for rank in range(count) if bits >> rank & 1]


@dataclass(frozen=True)
class _Delivery:
    """Where a copy into shared memory lands, and the mbarriers that count its bytes."""

    target: Pointer
    barrier: Pointer
    mask: Operand | None
    is_paired: bool

    @staticmethod
    def of(d: Decoder, target: Pointer) -> _Delivery:
        d.choice((_ON_MBARRIER,))
        is_paired = d.option(("cta_group::1", "cta_group::2")) == "cta_group::2"
        barrier = d.pointer("shared::cluster" if is_paired else target.space)
        mask = d.source("u16") if d.flag("multicast::cluster") else None
        return _Delivery(target, barrier, mask, is_paired)

    def run(
        self, block: Block, reader: Actor, size_bytes: int, write: Callable[[Actor, int], object]
    ) -> None:
        """Calls `write` for each destination. Any of their barriers shows that the read is over."""
        thread = reader.threads
        address, signal = self.target.uniform(block, thread), self.barrier.uniform(block, thread)
        pairs = [(address, signal)]
        if self.mask is not None:
            # In a pair, the signal goes to the block of the same parity as the named mbarrier's.
            pairs = [
                (
                    with_rank(address, rank),
                    with_rank(signal, rank & ~1 | rank_of(signal) & 1 if self.is_paired else rank),
                )
                for rank in ranks_in(block, thread, self.mask)
            ]
        for address, signal in pairs:
            if rank_of(address ^ signal) > self.is_paired:
                message = "the copy's mbarrier is not in the block that receives its bytes"
                block.report("invalid-operand", message, thread)
            barrier = mbarrier.find(block, thread, self.barrier.space, signal)
            completion = Completion(_MBARRIER_WAIT)
            writer = block.actor(thread, reader.unit, completion, scope=reader.scope)
            write(writer, address)
            barrier.track(reader, thread.bits)
            barrier.track(writer, thread.bits)
            barrier.complete_bytes(block, thread, size_bytes)


def _write(
    block: Block,
    actor: Actor,
    reduction: tuple[str, str] | None,
    rows: access.Rows,
    data: Array,
    undefined: Undefined | None,
) -> None:
    if reduction is None:
        access.store(block, actor, rows, data, undefined)
        return
    for piece in access.locate(block, actor, rows, Effect.UPDATE):
        operand = np.ascontiguousarray(data[piece.chosen])
        flags = undefined and undefined.rows(piece.chosen)
        atomic.update(block, actor, piece, reduction, [operand], flags)


def _parts(
    block: Block, thread: Threads, whole: access.Rows, starts: Array, width: int
) -> access.Rows:
    """Some of the bytes of a copy's one row."""
    if (address := int(whole.addresses[0])) % CHUNK_BYTES:
        message = f"a bulk copy at {address:#x} is misaligned: it needs a multiple of {CHUNK_BYTES}"
        block.halt("misaligned", message, thread)
    return access.Rows.shared_by(whole.space, address + starts, width, thread.index, 1)


def _copy_masked(
    block: Block, actors: tuple[Actor, Actor], source: access.Rows, target: access.Rows, mask: int
) -> None:
    """Copies the bytes of each chunk that a mask names. The others are not touched."""
    (reader, writer), is_named = actors, mask >> np.arange(CHUNK_BYTES) & 1
    for first, end in (
        np.flatnonzero(np.diff(is_named, prepend=0, append=0)).reshape(-1, 2).tolist()
    ):
        starts = np.arange(first, source.width, CHUNK_BYTES)
        read, written = (
            _parts(block, reader.threads, x, starts, end - first) for x in (source, target)
        )
        access.store(block, writer, written, *access.load(block, reader, read))


def _read_between(
    block: Block, reader: Actor, source: access.Rows, left: int, right: int
) -> tuple[Array, Undefined | None]:
    """Leaves out some bytes at each end, which arrive with no value."""
    if max(left, right) >= CHUNK_BYTES:
        message = f"a bulk copy ignores {max(left, right)} bytes at one end, and may ignore 15"
        block.halt("invalid-operand", message, reader.threads)
    data, found = np.full((1, source.width), UNWRITTEN_BYTE, np.uint8), None
    flags = np.ones(data.shape, np.bool_)
    if (end := source.width - right) > left:
        rows = _parts(block, reader.threads, source, np.array([left]), end - left)
        data[:, left:end], found = access.load(block, reader, rows)
        flags[:, left:end] = found.bytes if found else False
    origin = (
        found.origin if found else Origin("a byte that the copy ignores", reader.witness("copy"))
    )
    return data, Undefined(flags, origin) if flags.any() else None


@rule("cp.async.bulk", "cp.reduce.async.bulk")
def _bulk(d: Decoder) -> Step:
    mask = d.source("u16", d.terms.pop()) if d.terms and d.flag("cp_mask") else None
    d.cache_hints()
    d.ignore("noftz")
    reduction = (d.choice(atomic.OPERATIONS), d.type()) if "reduce" in d.name else None
    target, source, size = d.pointer(d.space()), d.pointer(d.space()), d.source("u32")
    margins = d.sources("u32", "u32") if d.flag("ignore_oob") else []
    delivery = None if d.flag("bulk_group") else _Delivery.of(d, target)
    if (mask and delivery) or (margins and not delivery):
        raise d.malformed(
            ".cp_mask is for copies to global memory, and .ignore_oob for those from it"
        )

    def copy(block: Block, thread: Threads) -> None:
        width = block.uniform(size, thread)
        if width % CHUNK_BYTES:
            message = f"a bulk copy has {width} bytes, which is no multiple of {CHUNK_BYTES}"
            block.halt("invalid-operand", message, thread)
        if not width:
            return

        def rows(space: str, address: int) -> access.Rows:
            return access.Rows.shared_by(
                space, np.array([address]), width, thread.index, CHUNK_BYTES
            )

        def write(actor: Actor, address: int) -> None:
            _write(block, actor, reduction, rows(target.space, address), data, undefined)

        if delivery is None:
            reader, writer = block.state(_BulkGroups).begin(thread, reduction is not None)
        else:
            scope = Scope.CLUSTER if reduction else None
            reader = block.actor(thread, Unit.BULK_COPY, Completion(_MBARRIER_WAIT), scope=scope)
        origin = rows(source.space, source.uniform(block, thread))
        if mask is not None:
            to = rows(target.space, target.uniform(block, thread))
            return _copy_masked(block, (reader, writer), origin, to, block.uniform(mask, thread))
        if margins:
            left, right = (block.uniform(margin, thread) for margin in margins)
            data, undefined = _read_between(block, reader, origin, left, right)
        elif pieces := access.locate(block, reader, origin, Effect.READ):
            data, undefined = access.read(block, reader, pieces[0])
        else:
            raise Halt
        if delivery is None:
            write(writer, target.uniform(block, thread))
        else:
            delivery.run(block, reader, width, write)

    return _each_thread(copy)


@dataclass(frozen=True)
class _BoxOperand:
    """A tensor map with coordinates in it."""

    mode: str
    map: Pointer
    coordinates: list[Operand]

    @staticmethod
    def of(d: Decoder, modes: tuple[str, ...]) -> _BoxOperand:
        mode, term = d.option(modes, "tile"), d.term()
        rank = int(d.choice(("1d", "2d", "3d", "4d", "5d"))[0])
        count = 5 if mode.endswith("4") else rank
        if not isinstance(term, Address) or [len(d.items(each)) for each in term.extra] != [count]:
            raise d.malformed(f"expected [map, {{{count} coordinates}}]")
        coordinates = [d.source("s32", item) for item in d.items(term.extra[0])]
        return _BoxOperand(mode, d.pointer("generic", term), coordinates)

    def find(
        self, block: Block, thread: Threads, offsets: Sequence[Operand], stores: str = ""
    ) -> boxes.Box:
        """`stores` is the opcode, if the copy goes to global memory."""
        at = [block.uniform(coordinate, thread) for coordinate in self.coordinates]
        moves = [block.uniform(offset, thread) for offset in offsets] or [0] * (len(at) - 2)
        found = tiles.read_map(block, thread, self.map.uniform(block, thread))
        try:
            if stores:
                # A scatter drops a row below zero, as it does one past the end.
                starts = at[:1] if self.mode == "tile::scatter4" else at
                boxes.check_store(found, starts, "reduce" in stores)
            return boxes.place(found, self.mode, at, moves)
        except boxes.Refused as reason:
            block.halt(reason.rule, str(reason), thread)


@rule("cp.async.bulk.tensor", "cp.reduce.async.bulk.tensor")
def _tensor(d: Decoder) -> Step:
    d.cache_hints()
    to, _ = d.space(), d.space()
    return _each_thread(_tensor_store(d) if to == "global" else _tensor_load(d, to))


def _tensor_load(d: Decoder, space: str) -> Callable[[Block, Threads], None]:
    target, operand = d.pointer(space), _BoxOperand.of(d, ("tile", "tile::gather4", "im2col"))
    offsets = []
    if operand.mode == "im2col" and len(d.terms) > 1:  # They come between the barrier and the mask.
        offsets = [d.source("u16", item) for item in d.items(d.terms.pop(1))]
        if len(offsets) != len(operand.coordinates) - 2:
            raise d.malformed(f"expected {len(operand.coordinates) - 2} im2col offsets")
    delivery = _Delivery.of(d, target)

    def load(block: Block, thread: Threads) -> None:
        box = operand.find(block, thread, offsets)
        reader = block.actor(thread, Unit.BULK_COPY, Completion(_MBARRIER_WAIT))
        data, undefined = tiles.read_global(block, reader, box)

        def write(writer: Actor, address: int) -> None:
            tiles.write_shared(block, writer, box, (space, address), data, undefined)

        delivery.run(block, reader, box.size_bytes, write)

    return load


def _tensor_store(d: Decoder) -> Callable[[Block, Threads], None]:
    d.choice(("bulk_group",))
    name = d.choice(atomic.OPERATIONS) if "reduce" in d.name else ""
    operand = _BoxOperand.of(d, ("tile", "tile::scatter4", "im2col_no_offs"))
    source, opcode = d.pointer("shared"), d.name

    def store(block: Block, thread: Threads) -> None:
        box = operand.find(block, thread, (), opcode)
        reader, writer = block.state(_BulkGroups).begin(thread, bool(name))
        data, undefined = tiles.read_shared(block, reader, box, source.uniform(block, thread))
        reduction = (name, box.map.element.name.replace("tf32", "f32")) if name else None
        write = functools.partial(_write, block, writer, reduction)
        tiles.write_global(block, thread, box, data, undefined, write)

    return store


@rule("cp.async.bulk.commit_group")
def _commit(d: Decoder) -> Step:
    def step(block: Block, threads: Threads) -> None:
        groups = block.state(_BulkGroups)
        groups.reads.commit(threads)
        groups.writes.commit(threads)

    return step


@rule("cp.async.bulk.wait_group")
def _wait(d: Decoder) -> Step:
    only_reads, allowed = d.flag("read"), d.count()

    def step(block: Block, threads: Threads) -> None:
        groups, now = block.state(_BulkGroups), block.machine.tick()
        for kind in (groups.reads,) if only_reads else (groups.reads, groups.writes):
            for bits, completion in kind.wait(threads, allowed):
                completion.wait(block.subset(bits), now)

    return step


@rule("st.async", "red.async")
def _store_async(d: Decoder) -> Step:
    d.ignore("weak", "relaxed", "cluster")
    name, t = d.choice(atomic.OPERATIONS) if "red" in d.name else "", d.type()
    target, values = d.pointer(d.space()), d.source_vector(t)
    width, delivery = vector_bytes(d, values, t), _Delivery.of(d, target)

    def store(block: Block, thread: Threads) -> None:
        data = block.registers.gather_bytes(values, thread)
        undefined = block.registers.undefined_in(values, thread)

        def write(actor: Actor, address: int) -> None:
            rows = access.Rows.per_thread(target.space, np.array([address]), width, thread)
            _write(block, actor, (name, t) if name else None, rows, data, undefined)

        scope = Scope.CLUSTER if name else None
        issue = block.actor(thread, Unit.ST_ASYNC, Completion(_MBARRIER_WAIT), scope=scope)
        delivery.run(block, issue, width, write)

    return _each_thread(store)
