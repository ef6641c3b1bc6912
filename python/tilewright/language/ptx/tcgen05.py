"""Blackwell's tensor cores and their memory. An address there is `lane << 16 | column`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tilewright_ir.descriptors import INPUT_TYPES, Instruction

from ..buffers import Buffer, Cell
from ..casts import cast
from ..dtypes import boolean, uint16, uint64
from ..places import refusal
from ..scalars import Scalar, scalar, static, static_int
from .inline import address_in, names, one_of, registers, run, wait_for, word
from .ordering import barrier_address

_NEEDS = "tcgen05"
_COLUMNS = (32, 64, 128, 256, 512)
_REGISTERS_PER_REPEAT = {"32x32b": 1, "16x64b": 1, "16x128b": 2, "16x256b": 4, "16x32bx2": 1}
_MAX_REGISTERS = 128
_COPIES = (
    "128x256b",
    "128x128b",
    "4x256b",
    "64x128b.warpx2::02_13",
    "64x128b.warpx2::01_23",
    "32x128b.warpx4",
)


def _group(cta_group: int) -> str:
    return f"cta_group::{one_of(cta_group, (1, 2), '`cta_group`')}"


def _cells(value: Any, what: str = "a place in tensor memory") -> Scalar:
    return address_in("tmem", value, what)


def _column_count(columns: Any) -> Scalar:
    if (count := static(columns)) is not None:
        one_of(count, _COLUMNS, "the number of columns")
    return word(columns, "the number of columns")


def tcgen05_alloc(mailbox: Any, columns: Any, cta_group: int = 1) -> None:
    """One whole warp takes columns, and their address is written to a word of shared memory."""
    text = f"tcgen05.alloc.{_group(cta_group)}.sync.aligned.shared::cta.b32 [$0], $1;"
    run(text, [address_in("shared", mailbox, "the mailbox"), _column_count(columns)], _NEEDS)


def tcgen05_dealloc(start: Any, columns: Any, cta_group: int = 1) -> None:
    """One whole warp gives back what `tcgen05_alloc` took."""
    text = f"tcgen05.dealloc.{_group(cta_group)}.sync.aligned.b32 $0, $1;"
    run(text, [_cells(start), _column_count(columns)], _NEEDS)


def tcgen05_relinquish(cta_group: int = 1) -> None:
    """One whole warp says that the block will allocate no more."""
    run(f"tcgen05.relinquish_alloc_permit.{_group(cta_group)}.sync.aligned;", (), _NEEDS)


def _form(cells: Sequence[Cell], shape: str, packing: str, split: Any) -> tuple[str, str]:
    """The modifiers of a load or store, and the operand that follows its address."""
    each = _REGISTERS_PER_REPEAT[one_of(shape, _REGISTERS_PER_REPEAT, "the shape")]
    count = len(cells)
    if count & count - 1 or not each <= count <= _MAX_REGISTERS:
        raise refusal(
            f"{shape} moves a power of two from {each} to {_MAX_REGISTERS} registers, not {count}"
        )
    if (shape == "16x32bx2") != (split is not None):
        raise refusal("`split` is for the shape 16x32bx2, which needs it")
    offset = "" if split is None else f", {static_int(split, '`split`', 0)}"
    return f"sync.aligned.{shape}.x{count // each}{packing}.b32", offset


def tcgen05_ld(
    row: Any, source: Any, shape: str = "32x32b", *, pack: bool = False, split: Any = None
) -> None:
    """One whole warp starts to load a local row, from its own quarter of the lanes."""
    cells = registers(row, "what is loaded")
    form, offset = _form(cells, shape, ".pack::16b" * bool(pack), split)
    text = f"tcgen05.ld.{form} {names(0, len(cells))}, [${len(cells)}]{offset};"
    values = run(text, [_cells(source)], _NEEDS, [cell.dtype for cell in cells])
    for cell, value in zip(cells, values, strict=True):
        cell.write(value)


def tcgen05_st(
    target: Any, row: Any, shape: str = "32x32b", *, unpack: bool = False, split: Any = None
) -> None:
    """One whole warp starts to store a local row, to its own quarter of the lanes."""
    cells = registers(row, "what is stored")
    form, offset = _form(cells, shape, ".unpack::16b" * bool(unpack), split)
    text = f"tcgen05.st.{form} [$0]{offset}, {names(1, len(cells))};"
    run(text, [_cells(target), *(cell.read() for cell in cells)], _NEEDS)


def tcgen05_wait_ld(*rows: Any) -> None:
    """Waits for the warp's loads. Pass the rows that are read next."""
    wait_for("tcgen05.wait::ld.sync.aligned;", rows, _NEEDS)


def tcgen05_wait_st() -> None:
    run("tcgen05.wait::st.sync.aligned;", (), _NEEDS)


def tcgen05_fence_before() -> None:
    """Goes between this thread's tcgen05 instructions and a barrier that hands them over."""
    run("tcgen05.fence::before_thread_sync;", (), _NEEDS)


def tcgen05_fence_after() -> None:
    """Goes between a barrier and this thread's tcgen05 instructions that rely on it."""
    run("tcgen05.fence::after_thread_sync;", (), _NEEDS)


def tcgen05_mma(
    d: Any,
    a: Any,
    b: Any,
    instruction: Any,
    *,
    accumulate: Any = True,
    cta_group: int = 1,
    scales: Sequence[Any] | None = None,
    kind: str | None = None,
    block: int | None = None,
) -> None:
    """One thread starts a product. `a` is a descriptor, or a 32-bit address in tensor memory.

    `instruction` comes from `instruction_descriptor`, or is a number and comes with its `kind`.
    """
    if isinstance(instruction, Instruction):
        block = block or (16 if instruction.scale_type == "ue4m3" else None)
        kind, instruction = instruction.kind, instruction.descriptor
    kind = one_of(kind or "", INPUT_TYPES, "the kind")
    if kind.startswith("mx") != (scales is not None) or (scales is not None and len(scales) != 2):
        raise refusal("`scales` is the addresses of A's and B's, for the block-scaled kinds alone")
    by_descriptor = not isinstance(a, Buffer) and scalar(a).dtype.bits == 64
    operands = [
        _cells(d, "the accumulator"),
        word(a, "a descriptor", uint64) if by_descriptor else _cells(a, "A"),
        word(b, "a descriptor", uint64),
        word(instruction, "an instruction descriptor"),
        cast(accumulate, boolean),
        *(_cells(place, "a scale") for place in scales or ()),
    ]
    name, fields = f"tcgen05.mma.{_group(cta_group)}.kind::{kind}", "$2, $3, $4"
    if scales is not None:
        sizes = (32, 16) if kind == "mxf4nvf4" else (32,)
        name += f".block_scale.block{one_of(block or 32, sizes, f'the block of {kind}')}"
        fields = "$2, $3, [$5], [$6], $4"
    run(f"{name} [$0], {'$1' if by_descriptor else '[$1]'}, {fields};", operands, _NEEDS)


def tcgen05_cp(target: Any, source: Any, shape: str, cta_group: int = 1) -> None:
    """One thread starts a copy from the matrix that a descriptor names."""
    text = f"tcgen05.cp.{_group(cta_group)}.{one_of(shape, _COPIES, 'the shape')} [$0], $1;"
    run(text, [_cells(target), word(source, "a descriptor", uint64)], _NEEDS)


def tcgen05_commit(barrier: Any, multicast: Any = None, cta_group: int = 1) -> None:
    """Arrives once when this thread's products and copies are done, here or in masked blocks."""
    name = f"tcgen05.commit.{_group(cta_group)}.mbarrier::arrive::one.shared::cluster"
    if multicast is None:
        run(f"{name}.b64 [$0];", [barrier_address(barrier)], _NEEDS)
    else:
        operands = [barrier_address(barrier), word(multicast, "a mask of blocks", uint16)]
        run(f"{name}.multicast::cluster.b64 [$0], $1;", operands, _NEEDS)
