"""Makes a kernel record a timeline of itself."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from mlir import ir

from tilewright_ir import tile
from tilewright_ir.attributes import RECORDS
from tilewright_ir.builders import constant
from tilewright_ir.diagnostics import KernelError
from tilewright_ir.types import element_of, integer, shape_of

from ...analysis.marks import Lane, lanes_of, marks_of
from ...analysis.structure import argument_attribute, body, grid_of, is_persistent
from ...base import KernelPass
from ...edit import after, at_end, at_start, before
from ...mark_table import CELL_BYTES, END, FINISH_CELLS, Row, Table

_NEXT = "%next_mark"
"""The offset of this thread's next mark. LLVM never sees it, so it changes no loop or branch."""
_LEADS, _IDLE = 2**32 - 2, 2**32 - 1
"""Its value in a lane of a block that does not record, and in any other thread."""
_GOLDEN = 0x9E3779B9
"""Its multiples are spread evenly over 32 bits, and fall in step with no side of a grid."""
_TEMPORARIES = ".reg .pred %on; .reg .b32 %time; .reg .b64 %cell;"


class MarkTime(KernelPass):
    """Makes a kernel with a tensor that has `tile.records` note there when each site begins.

    It needs a scheduled kernel and changes nothing in it: the marks are inline PTX that waits for
    nothing, and holds one register. All threads run them, and only the lanes of a few blocks store.
    `analysis/marks.py` says where they stand, and `mark_table.py` what they leave.

    Before:

        tile.kernel @k(%marks: !tile.global<512x2xi32> {tile.records = 1}) threads(64) grid(1) {
          tile.sync
        }

    After:

        %base = tile.address
        tile.ptx ".reg .b32 %next_mark;
        tile.ptx "...{1, ...}
        tile.sync
        tile.ptx "...{2, ...}
        tile.ptx "...red.global.max.u64
    """

    name = "tile-mark-time"

    def apply(self, kernel: tile.KernelOp) -> None:
        found = ((value, argument_attribute(value, RECORDS)) for value in body(kernel).arguments)
        tensor, blocks = next((pair for pair in found if pair[1] is not None), (None, None))
        if blocks is None:
            return
        marks = marks_of(kernel)
        lanes = lanes_of(kernel, marks)
        table = _table(kernel, tensor, blocks.value, len(lanes))
        with at_start(kernel):
            base = tile.address(integer(64), tensor, [constant(0)] * 2)
            tile.ptx([], _start(kernel, table, lanes), [base])
        with at_end(kernel):
            tile.ptx([], _end(table), [base])
        for number, mark in enumerate(marks, 1):
            with (after if mark.is_after else before)(mark.anchor):
                tile.ptx([], _mark(table, number), [base])


def _table(kernel: tile.KernelOp, tensor: ir.Value, blocks: int, lanes: int) -> Table:
    cells, *rest = shape_of(tensor) or (0,)
    if cells is None or rest != [2] or element_of(tensor) != integer(32):
        raise KernelError(kernel.location, "the records are a fixed number of rows of two `i32`")
    table = Table(cells, blocks, lanes)
    if table.marks < 1:
        raise KernelError(
            kernel.location,
            f"the records have no room for the marks of {lanes} threads in each block",
            help="raise `marks`",
        )
    return table


def _scoped(*lines: str) -> str:
    return f"{{ {_TEMPORARIES} {' '.join(lines)} }}"


def _locate(offset: str) -> str:
    """`ptxas` makes twice the instructions of a `mad.wide`."""
    return f"cvt.u64.u32 %cell, {offset}; add.u64 %cell, %cell, $0;"


def _store(table: Table, row: int, value: str) -> str:
    """Into the cell that is so many rows below `%cell`."""
    type = "v2.u32" if "," in value else "u64"
    return f"@%on st.global.{type} [%cell+{row * table.row_bytes}], {value};"


def _mark(table: Table, number: int) -> str:
    return _scoped(
        f"setp.lt.u32 %on, {_NEXT}, {(Row.MARKS + table.marks) * table.row_bytes};",
        _locate(_NEXT),
        "mov.u32 %time, %clock;",
        _store(table, 0, f"{{{number}, %time}}"),
        f"@%on add.u32 {_NEXT}, {_NEXT}, {table.row_bytes};",
    )


def _start(kernel: tile.KernelOp, table: Table, lanes: Sequence[Lane]) -> str:
    return f".reg .b32 {_NEXT}; " + _scoped(
        ".reg .b32 %x, %lane, %block, %count, %run, %slot; .reg .f32 %f, %g; .reg .b64 %ns;",
        f"mov.u32 %x, %tid.x; mov.u32 %lane, {_IDLE};",
        *(
            f"setp.eq.u32 %on, %x, {lane.thread}; "
            f"selp.u32 %lane, {number * CELL_BYTES}, %lane, %on;"
            for number, lane in enumerate(lanes)
        ),
        f"setp.ne.u32 %on, %lane, {_IDLE}; selp.u32 {_NEXT}, {_LEADS}, {_IDLE}, %on;",
        *_place_in_grid(kernel),
        *_choose_blocks(table.blocks),
        f"mad.lo.u32 %x, %slot, {table.lanes * CELL_BYTES}, %lane;",
        _locate("%x"),
        f"@%on add.u32 {_NEXT}, %x, {Row.MARKS * table.row_bytes};",
        "mov.u32 %x, %smid; mov.u64 %ns, %globaltimer; mov.u32 %time, %clock;",
        _store(table, Row.PLACE, "{%block, %x}"),
        _store(table, Row.START, "{%count, %time}"),
        _store(table, Row.START_NS, "%ns"),
    )


def _place_in_grid(kernel: tile.KernelOp) -> Iterator[str]:
    """Sets `%block` and `%count`."""
    yield "mov.u32 %block, 0; mov.u32 %count, 1;"
    for axis, size in zip(
        "xyz", (None, 1, 1) if is_persistent(kernel) else grid_of(kernel), strict=True
    ):
        if size != 1:
            yield f"mov.u32 %x, %ctaid.{axis}; mad.lo.u32 %block, %x, %count, %block;"
            yield f"mov.u32 %x, %nctaid.{axis}; mul.lo.u32 %count, %count, %x;"


def _choose_blocks(blocks: int) -> Iterator[str]:
    """Cuts the grid into that many runs, and leaves `%on` set in one block of each, `%slot`.

    Every thread pays for this, so the quotients are rough. An error can only leave a slot empty.
    """
    yield (
        f"mul.hi.u32 %run, %count, {-(-(2**32) // blocks)};"
        if blocks > 1
        else "mov.u32 %run, %count;"
    )
    yield "max.u32 %run, %run, 1; cvt.rn.f32.u32 %f, %run; rcp.approx.ftz.f32 %f, %f;"
    yield "cvt.rn.f32.u32 %g, %block; add.f32 %g, %g, 0.5; mul.f32 %f, %f, %g;"
    yield f"cvt.rzi.u32.f32 %slot, %f; setp.lt.and.u32 %on, %slot, {blocks}, %on;"
    yield f"mul.lo.u32 %x, %slot, {_GOLDEN}; mul.hi.u32 %x, %x, %run;"
    yield "mad.lo.u32 %x, %slot, %run, %x; setp.eq.and.u32 %on, %x, %block, %on;"


def _end(table: Table) -> str:
    return _scoped(
        ".reg .b32 %x; .reg .b64 %ns;",
        "mov.u64 %ns, %globaltimer; mov.u32 %time, %clock;",
        f"setp.lt.u32 %on, {_NEXT}, {_LEADS};",
        _locate(_NEXT),
        _store(table, 0, f"{{{END}, %time}}"),
        _store(table, 1, "%ns"),
        # An address that depends on the thread spares it the code by which a warp combines updates.
        f"mov.u32 %x, %smid; add.u32 %x, %x, {_NEXT}; and.b32 %x, %x, {FINISH_CELLS - 1};",
        f"setp.ne.u32 %on, {_NEXT}, {_IDLE}; mul.lo.u32 %x, %x, {CELL_BYTES};",
        _locate("%x"),
        f"@%on red.global.max.u64 [%cell+{table.finish * CELL_BYTES}], %ns;",
    )
