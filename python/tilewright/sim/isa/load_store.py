"""ld and st."""

from __future__ import annotations

import numpy as np

from tilewright.sim.check.events import Effect
from tilewright.sim.isa.control import by_value
from tilewright.sim.isa.decoder import Decoder, Pointer, rule
from tilewright.sim.isa.ordering import Ordering, yield_if_spinning
from tilewright.sim.limits import SM_SHARED_BYTES
from tilewright.sim.machine import access
from tilewright.sim.machine.block import Block
from tilewright.sim.machine.memory import SLOT_BITS, SPACE_BASE
from tilewright.sim.machine.op import Step
from tilewright.sim.machine.registers import Origin, Undefined, Vector
from tilewright.sim.machine.threads import Threads
from tilewright.sim.ptx.types import STORAGE, DType

_LINE_BYTES = 128
_CACHE_OPERATORS = ("ca", "cg", "cs", "lu", "cv", "wb", "wt", "nc")


def vector_bytes(d: Decoder, vector: Vector, type_name: str) -> int:
    """Takes the .v modifier, and gives the size of the whole access."""
    length = int(d.option(("v2", "v4", "v8"), "v1")[1:])
    if length != len(vector):
        raise d.malformed(f"expected {length} values, found {len(vector)}")
    return length * STORAGE[type_name].itemsize


@rule("ld", "ldu")
def _ld(d: Decoder) -> Step:
    d.cache_hints()
    d.ignore(*_CACHE_OPERATORS)
    order, is_wide = Ordering.of(d), d.flag("b128")
    t = "b64" if is_wide else d.type()
    results = d.halves(d.result) if is_wide else d.result_vector(t)
    pointer, dtype = d.pointer(d.space()), STORAGE[t]
    width = 16 if is_wide else vector_bytes(d, results, t)

    def step(block: Block, threads: Threads) -> int | None:
        actor = block.actor(threads, scope=order.scope)
        rows = access.Rows.per_thread(pointer.space, pointer.each(block, threads), width, threads)
        pieces = access.locate(block, actor, rows, Effect.READ)
        data, undefined = access.read_pieces(block, actor, rows, pieces)
        block.registers.scatter(results, data.view(dtype), threads, undefined)
        if order.scope is None:
            return None
        for piece in pieces:
            block.machine.signals.receive(block, actor, piece, order.acquires)
        return yield_if_spinning(block, threads, rows.addresses.tobytes() + data.tobytes())

    if d.instruction.used_bytes is not None and order.scope is None:
        return _partial_load(pointer, results, dtype, d.instruction.used_bytes, step)
    return _parameter_load(d, pointer, results, dtype) or step


def _partial_load(pointer: Pointer, results: Vector, dtype: DType, used: int, whole: Step) -> Step:
    """A load that the compiler widened over bytes that it does not need, which are not touched."""
    width = len(results) * dtype.itemsize
    is_used = np.array([used >> byte & 1 for byte in range(width)], np.bool_)
    runs = np.flatnonzero(np.diff(is_used, prepend=False, append=False)).reshape(-1, 2).tolist()

    def step(block: Block, threads: Threads) -> int | None:
        actor, addresses = block.actor(threads), pointer.each(block, threads)
        if np.count_nonzero(addresses % width):
            return whole(block, threads)  # To report the misalignment.
        data = np.zeros((len(addresses), width), np.uint8)
        flags, lanes = np.tile(~is_used, (len(addresses), 1)), threads.index[:, None]
        origin = Origin("a byte outside the load's used_bytes_mask", actor.witness("read"))
        for start, end in runs:
            rows = access.Rows(pointer.space, addresses + start, end - start, lanes, 1)
            data[:, start:end], undefined = access.load(block, actor, rows)
            if undefined is not None:
                flags[:, start:end], origin = undefined.bytes, undefined.origin
        block.registers.scatter(results, data.view(dtype), threads, Undefined(flags, origin))
        return None

    return step


def _parameter_load(d: Decoder, pointer: Pointer, results: Vector, dtype: DType) -> Step | None:
    """A shorter way for a kernel parameter at a fixed, valid address."""
    if pointer.space != "param" or pointer.base.register.constant is None:
        return None
    start, width = pointer.base.register.constant + pointer.offset, len(results) * dtype.itemsize
    if start % width or not 0 <= start <= d.symbols.sizes["param"] - width:
        return None

    def step(block: Block, threads: Threads) -> None:
        data = block.machine.windows[SPACE_BASE["param"] >> SLOT_BITS].region.data
        block.registers.scatter(
            results, data[np.newaxis, start : start + width].view(dtype), threads
        )

    return step


@rule("st")
def _st(d: Decoder) -> Step:
    d.cache_hints()
    d.ignore(*_CACHE_OPERATORS)
    order, is_wide, pointer = Ordering.of(d), d.flag("b128"), d.pointer(d.space())
    t = "b64" if is_wide else d.type()
    values = d.halves(d.source) if is_wide else d.source_vector(t)
    width = 16 if is_wide else vector_bytes(d, values, t)

    def step(block: Block, threads: Threads) -> None:
        actor, registers = block.actor(threads, scope=order.scope), block.registers
        rows = access.Rows.per_thread(pointer.space, pointer.each(block, threads), width, threads)
        data, undefined = (
            registers.gather_bytes(values, threads),
            registers.undefined_in(values, threads),
        )
        pieces = access.store(block, actor, rows, data, undefined)
        if order.scope is not None:
            for piece in pieces:
                block.machine.signals.publish(block, actor, piece, order.releases, continues=False)

    return step


@rule("st.bulk")
def _zero(d: Decoder) -> Step:
    d.ignore("weak")
    pointer, size = d.pointer(d.space()), d.source("u32")
    if d.literal():
        raise d.malformed("the value must be 0")

    def step(block: Block, threads: Threads) -> None:
        for width, part in by_value(threads, block.defined(size, threads)[threads.select]):
            if width % 8 or width > SM_SHARED_BYTES:
                message = f"st.bulk has {width:,} bytes, and needs a multiple of 8 that fits an SM"
                block.halt("invalid-operand", message, part)
            if width:
                rows = access.Rows(
                    pointer.space, pointer.each(block, part), width, part.index[:, None], 8
                )
                access.store(
                    block, block.actor(part), rows, np.zeros((len(part.index), width), np.uint8)
                )

    return step


@rule("discard.L2")
def _discard(d: Decoder) -> Step:
    """The bytes may then hold anything. They keep their values here, but it races as a write."""
    pointer, width = d.pointer(d.space()), d.literal()
    if width != _LINE_BYTES:
        raise d.malformed(f"the size must be {_LINE_BYTES}")

    def step(block: Block, threads: Threads) -> None:
        actor = block.actor(threads)
        rows = access.Rows.per_thread(pointer.space, pointer.each(block, threads), width, threads)
        for piece in access.locate(block, actor, rows, Effect.WRITE):
            access.note(block, actor, piece, Effect.WRITE)

    return step
