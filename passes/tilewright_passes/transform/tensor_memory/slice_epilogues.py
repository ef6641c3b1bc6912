"""Works through a large tile from tensor memory a few columns at a time."""

from __future__ import annotations

from mlir import ir
from mlir.dialects import arith, scf

from tilewright_ir import tile
from tilewright_ir.attributes import MAY_ALIAS, SCRATCH
from tilewright_ir.builders import constant
from tilewright_ir.diagnostics import place, remark
from tilewright_ir.layout import Digit, Layout
from tilewright_ir.targets import MAX_THREAD_REGISTERS
from tilewright_ir.types import (
    element_of,
    is_tile,
    layout_attr,
    layout_from,
    layout_of,
    shape_of,
    space_of,
    tile_type,
)

from ...analysis.buffers import label_of, root_of
from ...analysis.effects import accesses, changing_arguments, is_effect_free, orders_memory
from ...analysis.registers import tile_registers
from ...analysis.resources import consumer_registers
from ...analysis.structure import (
    Op,
    ancestors,
    body,
    following,
    identity,
    operands_within,
    origin,
    parent,
    target_of,
    users,
    walk,
)
from ...base import KernelPass
from ...edit import after, at_start, before, move_to_end
from ...windows import part_of

_WORKING_REGISTERS = 56
"""What the work on a tile needs besides."""
_SLICE_REGISTERS = 64
_COLUMN_GRAIN = 16
_HARMLESS = (tile.SyncOp, tile.ProxyFenceOp, tile.StoreWaitOp)
"""What the read of one of the compiler's accumulators can be put off beyond."""


class SliceEpilogues(KernelPass):
    """Puts a read of tensor memory that would spill, and all that uses it, in a loop over columns.

    It needs layouts. Four warps can then own an accumulator of 256 columns. It takes elementwise
    work and writes, with no other effect between them. It runs once before barriers are placed,
    for the author's buffers, and again when the compiler has made its own.

    Before, on sm_100a:

        !all = tensor<128x256xf32, #tile.layout<registers = [2: d1*1, 2: d0*8, 32: d1*8, 2: d0*16],
                                                threads = [4: d1*2, 8: d0*1, 4: d0*32]>>
        tile.kernel @k(%out: !tile.global<128x256xf32>) threads(128) grid(1) {
          %sums = tile.alloc "sums" : !tile.tmem<128x256xf32>
          %v = tile.read %sums : !tile.tmem<128x256xf32> -> !all
          tile.write %v to %out : !all, !tile.global<128x256xf32>
        }

    After:

        scf.for %column = %c0 to %c256 step %c64 : i32 {
          %v = tile.read %columns : !tile.tmem<128x64xf32>
          tile.write %v to %window
    """

    name = "tile-slice-epilogues"

    def apply(self, kernel: tile.KernelOp) -> None:
        if not target_of(kernel).has_tcgen05:
            return
        for read in walk(kernel, tile.ReadOp):
            if space_of(read.source) != "tmem":
                continue
            room = consumer_registers(kernel, MAX_THREAD_REGISTERS) - _WORKING_REGISTERS
            if tile_registers(read.result) <= room:
                continue
            statements = _epilogue(read, kernel)
            width = None if isinstance(statements, str) else _width(read, statements, room)
            if isinstance(statements, str) or width is None:
                reason = statements if isinstance(statements, str) else "no slice divides it"
                text = f"this tile is read whole, because {reason}"
                help = "use more threads, or only elementwise work and writes after the product"
                remark(read, "registers", text, taken=False, help=help, cost=0.1)
            else:
                remark(read, "registers", f"this tile is read and used {width} columns at a time")
                _slice(statements, shape_of(read.result)[1], width)


def _epilogue(read: Op, kernel: tile.KernelOp) -> list[Op] | str:
    """The statements that go into the loop, or why there is none."""
    source = parent(read) if isinstance(users(read.result)[0], scf.YieldOp) else read
    if source != read and not isinstance(source, scf.IfOp):
        return "a loop carries it"
    members, tiles, between = [source], set(source.results), list[Op]()
    is_own = SCRATCH in origin(root_of(read.source)).attributes
    for op in following(source):
        if tiles.isdisjoint(operands_within(op)):
            between += [] if is_effect_free(op) else [op]
            continue
        can_wait = is_own and not any(accesses(each, "shared", "global") for each in members)
        for other in between:
            if not (can_wait and isinstance(other, _HARMLESS)):
                return f"the statement at {place(other)} stands between its uses"
        members.append(op)
        tiles.update(op.results)
        between = []
    inner = [op for member in members for op in walk(member)]
    for op in inner:
        if not _is_elementwise(op, shape_of(read.result), members):
            return f"the statement at {place(op)} needs more than a slice of it"
    feeders = _feeders(inner, changing_arguments(kernel))
    if isinstance(feeders, str):
        return feeders
    touched = [(a, number) for number, op in enumerate(members) for a in accesses(op)]
    may_alias = MAY_ALIAS in kernel.attributes
    for written, number in (pair for pair in touched if pair[0].writes):
        for access, other in touched:
            both_global = space_of(access.root) == space_of(written.root) == "global"
            if other != number and (access.root == written.root or (may_alias and both_global)):
                return f"two of its statements use `{label_of(written.root)}`"
    return feeders + members


def _is_elementwise(op: Op, shape: tuple[int, ...], members: list[Op]) -> bool:
    tiles = [value for value in (*op.operands, *op.results) if is_tile(value)]
    if isinstance(op, tile.ParallelOp):
        transposed = any(1 in list(dims)[:-1] for dims in op.maps)
        return tuple(op.shape) == shape and not transposed
    if any(shape_of(value) != shape for value in tiles):
        return False
    if isinstance(op, scf.YieldOp):
        return op not in members
    if isinstance(op, scf.IfOp):
        return all(map(is_tile, op.results)) or op not in members
    if tiles:
        return isinstance(op, tile.ReadOp | tile.WriteOp | tile.SplatOp | tile.ConvertOp)
    in_parallel = any(isinstance(outer, tile.ParallelOp) for outer in ancestors(op))
    return bool(is_effect_free(op)) or (in_parallel and not orders_memory(op))


def _along_columns(op: Op) -> list[ir.Value]:
    """The tile operands of which a slice needs only a part."""
    if isinstance(op, tile.ParallelOp):
        return [value for value, dims in zip(op.operands, op.maps, strict=False) if 1 in list(dims)]
    return list(filter(is_tile, op.operands))


def _feeders(inner: list[Op], changing: set[ir.Value]) -> list[Op] | str:
    """The constants and reads of unchanging tensors that only these statements use."""
    known = {identity(op) for op in inner}
    found = {identity(origin(v)): origin(v) for op in inner for v in _along_columns(op)}
    feeders = [op for key, op in found.items() if key not in known]
    for op in feeders:
        reads = isinstance(op, tile.ReadOp) and space_of(op.source) == "global"
        movable = isinstance(op, tile.SplatOp) or (reads and root_of(op.source) not in changing)
        if not movable or any(identity(user) not in known for user in users(op.result)):
            return f"it meets the whole tile from {place(op)}"
    return feeders


def _layouts(statements: list[Op]) -> list[tuple[Layout, int]]:
    """Each layout that is sliced, and its dimension of columns."""
    inner = [op for statement in statements for op in walk(statement)]
    tiles = [value for op in inner for value in op.results if is_tile(value)]
    loops = [layout_from(op.layout) for op in inner if isinstance(op, tile.ParallelOp)]
    return [(layout_of(v), len(shape_of(v)) - 1) for v in tiles] + [(each, 1) for each in loops]


def _width(read: Op, statements: list[Op], room: int) -> int | None:
    columns = shape_of(read.result)[1]
    writes = (op for statement in statements for op in walk(statement, tile.WriteOp))
    boxes = [shape_of(op.staging)[-1] for op in writes if op.staging is not None]
    widths = [
        width
        for width in range(_COLUMN_GRAIN, columns, _COLUMN_GRAIN)
        if columns % width == 0
        and all(width % box == 0 for box in boxes)
        and all(_narrowed(*each, columns, width) for each in _layouts(statements))
    ]
    most = columns * min(room, _SLICE_REGISTERS) // tile_registers(read.result)
    return max((width for width in widths if width <= most), default=min(widths, default=None))


def _narrowed(layout: Layout, dim: int, columns: int, width: int) -> Layout | None:
    """The layout of the first `width` columns, if every slice is held alike."""

    def is_cut(digit: Digit) -> bool:
        return digit.along(dim) and digit.size * digit.stride > width

    cut = list(filter(is_cut, layout.register_digits))
    if any(map(is_cut, layout.thread_digits)) or len(cut) != 1 or width % cut[0].stride:
        return None
    if layout.extent(dim) != columns:
        return None
    shorter = Digit(width // cut[0].stride, dim, cut[0].stride)
    registers = [shorter if is_cut(digit) else digit for digit in layout.register_digits]
    return Layout.of(registers, layout.thread_digits)


def _slice(statements: list[Op], columns: int, width: int) -> None:
    with after(statements[-1]):
        loop = scf.ForOp(constant(0), constant(columns), constant(width))
        with ir.InsertionPoint(loop.body):
            scf.YieldOp([])
    move_to_end(statements, loop.body)
    first = loop.induction_variable
    for op in walk(loop):
        for value in filter(is_tile, op.results):
            *rows, _ = shape_of(value)
            layout = _narrowed(layout_of(value), len(rows), columns, width)
            value.set_type(tile_type([*rows, width], element_of(value), layout))
        if isinstance(op, tile.ReadOp | tile.WriteOp):
            number = int(isinstance(op, tile.WriteOp))
            window = op.operands[number]
            with before(op):
                op.operands[number] = part_of(window, len(shape_of(window)) - 1, first, width)
        elif isinstance(op, tile.ParallelOp):
            _slice_loop(op, first, columns, width)


def _slice_loop(op: tile.ParallelOp, first: ir.Value, columns: int, width: int) -> None:
    layout = _narrowed(layout_from(op.layout), 1, columns, width)
    assert layout is not None
    op.attributes["layout"] = layout_attr(layout)
    op.attributes["shape"] = ir.DenseI64ArrayAttr.get([op.shape[0], width])
    column = body(op).arguments[1]
    with at_start(op):
        moved = arith.AddIOp(column, first)
    column.replace_all_uses_except(moved.result, moved.operation)
