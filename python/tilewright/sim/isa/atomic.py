"""atom and red. Threads that share an address take turns, by default in lane order."""

from __future__ import annotations

import numpy as np

from tilewright.sim.check.events import Actor, Effect, Unit
from tilewright.sim.isa.decoder import Decoder, rule
from tilewright.sim.isa.elementwise import Function
from tilewright.sim.isa.floating import FLOAT_TYPES, extreme, format_of
from tilewright.sim.isa.load_store import vector_bytes
from tilewright.sim.isa.ordering import Ordering, yield_if_spinning
from tilewright.sim.machine import access
from tilewright.sim.machine.block import Block
from tilewright.sim.machine.op import Step
from tilewright.sim.machine.registers import Undefined
from tilewright.sim.machine.shuffle import Shuffle
from tilewright.sim.machine.threads import Threads
from tilewright.sim.ptx.types import INTEGER_TYPES, STORAGE, Array

_TYPES = (*INTEGER_TYPES, *FLOAT_TYPES)
REDUCTIONS: dict[str, np.ufunc] = {
    "add": np.add,
    "min": np.minimum,
    "max": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
}
OPERATIONS: dict[str, Function] = {
    **REDUCTIONS,
    "inc": lambda old, bound: np.where(old >= bound, 0, old + 1),
    "dec": lambda old, bound: np.where((old == 0) | (old > bound), bound, old - 1),
    "exch": lambda old, new: new,
    "cas": lambda old, expected, new: np.asarray(np.where(old == expected, new, old)),
}


def combine(name: str, type_name: str, flushes: bool, *data: Array) -> Array:
    """Applies an operation to the old bytes and those of its operands."""
    if (name, type_name) == ("cas", "b128"):
        return np.where((data[0] == data[1]).all(axis=1, keepdims=True), data[2], data[0])
    if name == "exch":
        return data[1]
    if type_name not in FLOAT_TYPES or name == "cas":
        return OPERATIONS[name](*(part.view(STORAGE[type_name]) for part in data)).view(np.uint8)
    form = format_of(type_name)
    a, b = map(form.decode, data)
    if name != "add":
        return form.encode(extreme(a, b, name == "max")).view(np.uint8)
    total = form.flush(form.flush(a) + form.flush(b)) if flushes else a + b
    return form.encode(total).view(np.uint8)


def update(
    block: Block,
    actor: Actor,
    piece: access.Piece,
    operation: tuple[str, str],
    operands: list[Array],
    undefined: Undefined | None = None,
    replaces: bool = False,
) -> tuple[Array, Undefined | None]:
    """Applies an (operation, type) to each row in turn, and returns the bytes that each found."""
    starts = piece.starts
    # Subnormal float32 values survive in shared memory and in bulk reductions, but not otherwise.
    flushes = (operation[1], piece.region.space, actor.unit) == ("f32", "global", Unit.THREAD)
    if operation[1] == "f32.ftz":  # A tensor map can ask for it.
        operation, flushes = (operation[0], "f32"), True
    replaces |= operation[0] == "exch"
    found = access.undefined_in(block, actor, piece, Effect.WRITE if replaces else Effect.UPDATE)
    if piece.region.space == "global":
        block.machine.journal.keep(piece.region, starts, piece.width)
    cells = piece.region.rows(piece.width)
    before = cells[starts]
    old = before.copy()
    for turn in _turns(starts, block.machine.shuffle):
        old[turn] = cells[starts[turn]]
        cells[starts[turn]] = combine(*operation, flushes, old[turn], *(o[turn] for o in operands))
    access.mark(block, actor, piece, undefined or (None if replaces else found))
    access.note(block, actor, piece, Effect.UPDATE)
    block.machine.changes += not np.array_equal(before, cells[starts])
    return old, found


def _turns(starts: Array, shuffle: Shuffle | None) -> list[Array]:
    """Groups rows so that no group has an address twice, keeping their order."""
    rows = np.array(shuffle.permuted(range(len(starts)))) if shuffle else np.arange(len(starts))
    order = rows[np.argsort(starts[rows], kind="stable")]
    ordered = starts[order]
    turn = np.arange(len(starts)) - np.searchsorted(ordered, ordered)
    return [order[turn == number] for number in range(turn.max() + 1)]


def _update_bytes(block: Block, actor: Actor, rows: access.Rows, name: str, operand: Array) -> bool:
    """Does an `and` or an `or` that can change one byte of each word, as an access to that byte.

    Four bits are stored so. Clearing them counts as setting the byte.
    """
    changed = operand != (0xFF if name == "and" else 0)
    if changed.sum(axis=1).max() > 1 or (rows.addresses % rows.width).any():
        return False
    row, byte = changed.nonzero()
    narrow = access.Rows(rows.space, rows.addresses[row] + byte, 1, rows.lanes[row], 1)
    values = operand[row, byte, None]
    sets = name == "and" and bool(np.isin(values, (0x0F, 0xF0)).all())
    for piece in access.locate(block, actor, narrow, Effect.UPDATE):
        update(block, actor, piece, (name, "u8"), [values[piece.chosen]], replaces=sets)
    return True


@rule("atom", "red")
def _atom(d: Decoder) -> Step:
    d.cache_hints()
    d.ignore("noftz")
    order, name = Ordering.of(d, "relaxed"), d.choice(OPERATIONS)
    is_wide = name in ("exch", "cas") and d.flag("b128")
    t, results = "b128" if is_wide else d.choice(_TYPES), None
    if d.name == "atom":
        results = d.halves(d.result) if is_wide else d.result_vector(t)
    pointer, count = d.pointer(d.space()), 2 if name == "cas" else 1
    sources = [d.halves(d.source) if is_wide else d.source_vector(t) for _ in range(count)]
    width, dtype = (16, STORAGE["b64"]) if is_wide else (vector_bytes(d, sources[0], t), STORAGE[t])
    is_masking = results is None and name in ("and", "or") and not order.releases

    def step(block: Block, threads: Threads) -> int | None:
        actor, registers = block.actor(threads, scope=order.scope), block.registers
        rows = access.Rows.per_thread(pointer.space, pointer.each(block, threads), width, threads)
        operands = [registers.gather_bytes(source, threads) for source in sources]
        given, found = registers.undefined_in(sources[-1], threads), None
        if is_masking and given is None and _update_bytes(block, actor, rows, name, operands[0]):
            return None
        old = np.zeros_like(operands[0])
        for piece in access.locate(block, actor, rows, Effect.UPDATE):
            parts, flags = [o[piece.chosen] for o in operands], given and given.rows(piece.chosen)
            old[piece.chosen], undefined = update(block, actor, piece, (name, t), parts, flags)
            if undefined is not None:
                found = found or Undefined(np.zeros(old.shape, np.bool_), undefined.origin)
                found.bytes[piece.chosen] = undefined.bytes
            block.machine.signals.publish(block, actor, piece, order.releases, continues=True)
            if results is not None:
                block.machine.signals.receive(block, actor, piece, order.acquires)
        if results is None:
            return None
        registers.scatter(results, old.view(dtype), threads, found)
        return yield_if_spinning(block, threads, rows.addresses.tobytes() + old.tobytes())

    return step
