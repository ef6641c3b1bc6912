"""Atomic updates of one element, or of every element of a window."""

from __future__ import annotations

from typing import Any

from .allocation import allocate
from .buffers import Buffer, Cell, buffer_of, cell_of, place_of
from .casts import cast
from .copies import elements, outgrows_registers, paired
from .parallel import each
from .places import refusal
from .scalars import Scalar
from .tiles import Tile, are_tiles, simplest
from .trace import current, segments

_ORDERS: dict[str | None, str | None] = {
    None: None,
    "relaxed": None,
    "consume": "acquire",
    **{order: order for order in ("acquire", "release", "acq_rel", "seq_cst")},
}
_KINDS = {"sum": "add", "bitand": "and", "bitor": "or", "bitxor": "xor"}


def _atomic(kind: str, cell: Cell, values: list[Any], order: str | None) -> Scalar:
    dtype = cell.dtype
    if order not in _ORDERS:
        raise refusal(
            f"the memory order is one of {', '.join(filter(None, _ORDERS))}, not {order!r}"
        )
    if cell.storage.space == "local":
        raise refusal(
            f"each thread has its own `{cell.storage.name}`, so it needs no atomic",
            help="use an ordinary assignment",
        )
    is_plain = dtype.kind != "bool" and not (dtype.is_fp8 or dtype.is_coded or dtype.lanes > 1)
    if not is_plain or (dtype.is_float and kind in ("and", "or", "xor")):
        raise refusal(f"there is no atomic `{kind}` of {dtype}")
    if dtype.kind == "uint" and kind in ("max", "min"):
        kind = f"u{kind}"
    numbers = [cast(value, dtype).value for value in values]
    buffer, *indices = cell.operands()
    attributes = {"kind": kind, "order": _ORDERS[order], **segments([buffer], indices, numbers)}
    op = current().effect(
        "tile.atomic", [buffer, *indices, *numbers], [dtype.mlir()], 0, attributes
    )
    return Scalar(dtype, op.result)


def atomic_combine(name: str, cell: Cell, value: Any) -> None:
    """The atomic form of a reduction's operation."""
    _atomic(_KINDS.get(name, name), cell, [value], None)


def _update(kind: str, dst: Any, value: Any, order: str | None, return_prev: bool) -> Scalar | None:
    place = place_of(dst, "the destination of an atomic")
    if return_prev and isinstance(place, Buffer) and place.shape == (1,):
        place = cell_of(place, "")
    if isinstance(place, Cell) and not isinstance(value, Buffer):
        return _atomic(kind, place, [value], order)
    if return_prev:
        raise refusal("only an atomic on one element can return what it held")
    if not isinstance(value, Buffer):
        with elements(buffer_of(place, "")) as (cell,):
            _atomic(kind, cell, [value], order)
        return None
    source, target = map(simplest, paired(value, place, "atomic"))
    is_plain_add = kind == "add" and _ORDERS.get(order, order) is None and target.dtype.bits > 8
    if is_plain_add and are_tiles(source, target) and not outgrows_registers(source):
        Tile.read(source).write(target, accumulate=True)
        return None
    with elements(source, target) as (read, written):
        _atomic(kind, written, [read], order)
    return None


def _updater(kind: str) -> Any:
    def update(
        dst: Any,
        value: Any,
        memory_order: str | None = None,
        return_prev: bool = False,
        use_tma: bool = False,
        annotations: Any = None,
    ) -> Scalar | None:
        return _update(kind, dst, value, memory_order, return_prev)

    update.__name__ = update.__qualname__ = f"atomic_{kind}"
    update.__doc__ = f"Atomic `{kind}` on an element, whose old value it returns, or on a window."
    return update


atomic_add, atomic_max, atomic_min = map(_updater, ("add", "max", "min"))
atomic_and, atomic_or, atomic_xor = map(_updater, ("and", "or", "xor"))
atomic_exchange = _updater("exchange")


def _add_run(count: int, dst: Any, value: Any, return_prev: bool) -> Buffer | None:
    target, source = (cell_of(x, "an operand").window([count]) for x in (dst, value))
    held = Buffer(allocate("local", count, target.dtype)) if return_prev else None
    with each([count], per_thread=True) as position:
        old = _atomic("add", target.at(position), [source.at(position)], None)
        if held is not None:
            held.at(position).write(old)
    return held


def atomic_addx2(dst: Any, value: Any, return_prev: bool = False) -> Buffer | None:
    """Adds the two elements from `value` on to the two from `dst` on, each atomically.

    With `return_prev` it gives what they held, as a local buffer.
    """
    return _add_run(2, dst, value, return_prev)


def atomic_addx4(dst: Any, value: Any, return_prev: bool = False) -> Buffer | None:
    """As `atomic_addx2`, for four elements."""
    return _add_run(4, dst, value, return_prev)


def atomic_cas(dst: Any, expected: Any, value: Any, memory_order: str | None = None) -> Scalar:
    """Stores `value` if the element holds `expected`, and returns what it held."""
    return _atomic("cas", cell_of(dst, "the destination"), [expected, value], memory_order)


def atomic_load(src: Any, memory_order: str = "seq_cst") -> Scalar:
    if memory_order in ("release", "acq_rel"):
        raise refusal(f"a load cannot have the memory order {memory_order}")
    return _atomic("load", cell_of(src, "the source"), [], memory_order)


def atomic_store(dst: Any, src: Any, memory_order: str = "seq_cst") -> None:
    if memory_order in ("consume", "acquire", "acq_rel"):
        raise refusal(f"a store cannot have the memory order {memory_order}")
    _atomic("store", cell_of(dst, "the destination"), [src], memory_order)
