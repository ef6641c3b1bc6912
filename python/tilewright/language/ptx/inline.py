"""Inline PTX, and the addresses and registers that instructions take."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

from ..buffers import Buffer, Cell, Element, Variable, buffer_of, cell_of
from ..casts import cast
from ..dtypes import DType, uint32, uint64
from ..places import refusal
from ..scalars import Scalar, integer, scalar
from ..schedules import Barrier, Barriers, barrier_operands
from ..trace import by_threads, current

T = TypeVar("T")
_PLACEHOLDER = re.compile(r"\$(\$|\d{1,9}|)")
_PRINTABLE = re.compile(r"[ -~\t\r\n]*")


def asm(text: str, *operands: Any, results: Any = ()) -> Any:
    """Runs PTX in which `$0`, `$1`, ... are the results and then the operands.

    `results` is a type, for one result, or a sequence of types, for a tuple of them.
    """
    is_one = not isinstance(results, tuple | list)
    types = [DType(dtype) for dtype in ([results] if is_one else results)]
    numbers = [scalar(operand) for operand in operands]
    if not isinstance(text, str) or not _PRINTABLE.fullmatch(text):
        raise refusal("inline PTX must be a string of ASCII text")
    for name in _PLACEHOLDER.findall(text):
        if name != "$" and not (name and int(name) < len(types) + len(numbers)):
            raise refusal(
                f"`${name}` is none of the {len(types)} results and {len(numbers)} operands",
                help="they count from `$0`, results first; write `$$` for a dollar sign",
            )
    for dtype in (*types, *(number.dtype for number in numbers)):
        if dtype.bits in (4, 8):
            raise refusal(f"PTX has no registers of {dtype}", help="use a type of 16 bits")
    given = run(text, numbers, results=types)
    return given[0] if is_one else tuple(given)


def run(
    text: str,
    operands: Sequence[Scalar] = (),
    needs: str | None = None,
    results: Sequence[DType] = (),
    tied: int = 0,
    ordered: bool = False,
    by_any_thread: bool = False,
) -> list[Scalar]:
    attributes = {"text": text, "needs": needs, "tied": tied or None, "ordered": ordered}
    values, types = [n.value for n in operands], [dtype.mlir() for dtype in results]
    trace = current() if by_any_thread else by_threads("an instruction")
    trace.launch.has_instructions = True
    op = trace.effect("tile.ptx", values, types, 0, attributes)
    return [Scalar(dtype, value) for dtype, value in zip(results, op.results, strict=True)]


def names(first: int, count: int) -> str:
    """Registers as a vector operand."""
    return "{" + ", ".join(f"${number}" for number in range(first, first + count)) + "}"


def address(place: Any) -> Scalar:
    """Of a barrier, an element, or a buffer's first: 64 bits in global memory, and else 32."""
    if isinstance(place, Barrier | Barriers):
        operands, dtype = barrier_operands(place), uint32
    else:
        cell = cell_of(place, "what has an address")
        if cell.storage.space in ("local", "fragment"):
            raise refusal(f"`{cell.storage.name}` is in registers, which have no address")
        operands, dtype = cell.operands(), uint64 if cell.storage.space == "global" else uint32
    return Scalar(dtype, current().value("tile.address", operands, dtype.mlir()))


def address_in(space: str, value: Any, what: str) -> Scalar:
    """A place in that memory stands for its address. Any integer is one already."""
    place = value.cell if isinstance(value, Element) else value
    if isinstance(place, Barrier | Barriers):
        found = "shared"
    else:
        is_place = isinstance(place, Buffer | Cell) and not isinstance(place, Variable)
        found = place.storage.space if is_place else ""
    if found == space:
        return address(place)
    if isinstance(value, Buffer | Barrier | Barriers):
        raise refusal(f"{what} must be an address in {space} memory, not in {found} memory")
    return word(value, what, uint64 if space == "global" else uint32)


def word(value: Any, what: str, dtype: DType = uint32) -> Scalar:
    return cast(integer(value, what), dtype)


def one_of(value: T, choices: Iterable[T], what: str) -> T:
    """For whatever becomes part of an instruction's name."""
    choices = list(choices)
    if not isinstance(value, str | int) or value not in choices:
        raise refusal(f"{what} is one of {', '.join(map(repr, choices))}, not {value!r}")
    return choices[choices.index(value)]


def registers(value: Any, what: str) -> list[Cell]:
    """The elements of a row of 32-bit numbers that the thread has to itself."""
    buffer = buffer_of(value, what).squeezed()
    if buffer.space != "local" or buffer.ndim != 1 or buffer.dtype.bits != 32:
        raise refusal(
            f"{what} must be a row of 32-bit numbers from `T.alloc_local`", buffer.describe()
        )
    return [buffer.at([number]) for number in range(buffer.static_shape(what)[0])]


def update(text: str, cells: Sequence[Cell], needs: str, *operands: Scalar) -> None:
    """Runs an instruction that reads and writes `cells` in place."""
    old = [cell.read() for cell in cells]
    new = run(text, [*old, *operands], needs, [cell.dtype for cell in cells], len(cells))
    for cell, value in zip(cells, new, strict=True):
        cell.write(value)


def wait_for(text: str, buffers: Sequence[Any], needs: str) -> None:
    """A wait or fence that uses of these registers cannot be moved across."""
    update(
        text, [cell for buffer in buffers for cell in registers(buffer, "what is awaited")], needs
    )
