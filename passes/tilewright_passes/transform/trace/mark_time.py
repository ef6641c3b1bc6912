"""Makes a kernel record a timeline of itself."""

from __future__ import annotations

from collections.abc import Sequence

from mlir import ir

from tilewright_ir import tile
from tilewright_ir.attributes import RECORDS
from tilewright_ir.builders import constant
from tilewright_ir.diagnostics import KernelError
from tilewright_ir.types import integer, shape_of

from ...analysis.marks import Lane, lanes_of, marks_of
from ...analysis.structure import argument_attribute, body, grid_of, is_persistent
from ...base import KernelPass
from ...edit import after, at_end, at_start, before
from ...records import CELL_BYTES, FINISH_CELLS, Row, Table

_NEXT = "%next_mark"
"""The cell of this thread's next mark. LLVM never sees it, so it changes no loop or branch."""
_LEADS, _IDLE = 2**32 - 2, 2**32 - 1
"""Its value in a lane of a block that does not record, and in any other thread."""
_GOLDEN = 0x9E3779B9
"""Its multiples are spread evenly over 32 bits, and fall in step with no side of a grid."""
_TEMPORARIES = ".reg .pred %on; .reg .b32 %time; .reg .b64 %cell;"


class MarkTime(KernelPass):
    """Makes a kernel with a tensor that has `tile.records` note there when each site begins.

    It needs a scheduled kernel and changes nothing in it: the marks are inline PTX that waits for
    nothing, and holds one register. All threads run them, and only the lanes of a few blocks store.
    `analysis/marks.py` says where they stand, and `records.py` what they leave.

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
        arguments = body(kernel).arguments
        tensor = next((v for v in arguments if argument_attribute(v, RECORDS) is not None), None)
        if tensor is None:
            return
        marks = marks_of(kernel)
        lanes = lanes_of(kernel, marks)
        table = _table(kernel, tensor, len(lanes))
        with at_start(kernel):
            base = tile.address(integer(64), tensor, [constant(0)] * 2)
            tile.ptx([], _start(kernel, table, lanes), [base])
        with at_end(kernel):
            tile.ptx([], _end(table), [base])
        for number, mark in enumerate(marks, 1):
            with (after if mark.is_after else before)(mark.anchor):
                tile.ptx([], _mark(table, number), [base])


def _table(kernel: tile.KernelOp, tensor: ir.Value, lanes: int) -> Table:
    table = Table(shape_of(tensor)[0], argument_attribute(tensor, RECORDS).value, lanes)
    if table.rows <= Row.MARKS + 1:
        raise KernelError(
            kernel.location,
            f"the records have no room for the marks of {lanes} threads in each block",
            help="raise `marks`",
        )
    return table


def _scoped(*lines: str) -> str:
    return f"{{ {_TEMPORARIES} {' '.join(lines)} }}"


def _row(table: Table, row: Row) -> str:
    return f"[%cell+{row * table.columns * CELL_BYTES}]"


def _mark(table: Table, number: int) -> str:
    return _scoped(
        f"setp.lt.u32 %on, {_NEXT}, {table.rows * table.columns};",
        f"mad.wide.u32 %cell, {_NEXT}, {CELL_BYTES}, $0;",
        "mov.u32 %time, %clock;",
        f"@%on st.global.v2.u32 [%cell], {{{number}, %time}};",
        f"@%on add.u32 {_NEXT}, {_NEXT}, {table.columns};",
    )


def _start(kernel: tile.KernelOp, table: Table, lanes: Sequence[Lane]) -> str:
    """The grid is cut into as many equal runs as blocks are to record, and one of each does."""
    return f".reg .b32 {_NEXT}; " + _scoped(
        ".reg .b32 %x, %y, %z, %block, %count, %run, %slot, %lane; .reg .b64 %ns;",
        *_place_in_grid(kernel),
        f"div.u32 %run, %count, {table.blocks}; max.u32 %run, %run, 1;",
        "div.u32 %slot, %block, %run;",
        f"mul.lo.u32 %x, %slot, {_GOLDEN}; mul.hi.u32 %x, %x, %run; mad.lo.u32 %x, %slot, %run, %x;",
        f"mov.u32 %y, %tid.x; mov.u32 %lane, {_IDLE};",
        *(
            f"setp.eq.u32 %on, %y, {lane.thread}; selp.u32 %lane, {number}, %lane, %on;"
            for number, lane in enumerate(lanes)
        ),
        f"setp.ne.u32 %on, %lane, {_IDLE}; selp.u32 {_NEXT}, {_LEADS}, {_IDLE}, %on;",
        f"setp.eq.and.u32 %on, %x, %block, %on; setp.lt.and.u32 %on, %slot, {table.blocks}, %on;",
        f"mad.lo.u32 %x, %slot, {table.lanes}, %lane; mad.wide.u32 %cell, %x, {CELL_BYTES}, $0;",
        f"@%on add.u32 {_NEXT}, %x, {Row.MARKS * table.columns};",
        f"@%on mov.u32 %y, %smid; @%on st.global.v2.u32 {_row(table, Row.PLACE)}, {{%block, %y}};",
        "@%on mov.u64 %ns, %globaltimer; mov.u32 %time, %clock;",
        f"@%on st.global.v2.u32 {_row(table, Row.START)}, {{%count, %time}};",
        f"@%on st.global.u64 {_row(table, Row.START_NS)}, %ns;",
    )


def _place_in_grid(kernel: tile.KernelOp) -> list[str]:
    """Sets `%block` and `%count`. Sizes that are known spare each thread a division."""
    sizes = (None, 1, 1) if is_persistent(kernel) else grid_of(kernel)
    lines = ["mov.u32 %block, 0; mov.u32 %count, 1;"]
    for axis, size in zip("xyz", sizes, strict=True):
        if size != 1:
            lines += [
                f"mov.u32 %x, %ctaid.{axis}; mad.lo.u32 %block, %x, %count, %block;",
                f"mov.u32 %x, {size or f'%nctaid.{axis}'}; mul.lo.u32 %count, %count, %x;",
            ]
    return lines


def _end(table: Table) -> str:
    return _scoped(
        ".reg .b32 %x; .reg .b64 %ns;",
        f"setp.ne.u32 %on, {_NEXT}, {_IDLE};",
        "@%on mov.u64 %ns, %globaltimer; mov.u32 %time, %clock;",
        f"mov.u32 %x, %smid; and.b32 %x, %x, {FINISH_CELLS - 1};",
        f"mad.wide.u32 %cell, %x, {CELL_BYTES}, $0;",
        f"@%on red.global.max.u64 [%cell+{table.finish * CELL_BYTES}], %ns;",
        f"setp.lt.u32 %on, {_NEXT}, {_LEADS};",
        f"rem.u32 %x, {_NEXT}, {table.columns}; mad.wide.u32 %cell, %x, {CELL_BYTES}, $0;",
        f"@%on st.global.v2.u32 {_row(table, Row.END)}, {{1, %time}};",
        f"@%on st.global.u64 {_row(table, Row.END_NS)}, %ns;",
    )
