"""Notes to the simulator: comments in the PTX that say what addresses and registers cannot.

`ptxas` skips them, and drops whatever only they use. docs/simulator.md gives their syntax.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from mlir import ir

from tilewright_ir import tile
from tilewright_ir.attributes import SCRATCH
from tilewright_ir.linear import Int, Sum
from tilewright_ir.types import is_barriers, shape_of, space_of

from ..analysis.affine import Bounds
from ..analysis.buffers import is_ring, label_of
from ..analysis.effects import own_accesses
from ..analysis.structure import definer, origin
from .emitter import Condition, constraint_of
from .engine import Lowering
from .nodes import Node
from .registers import Scalar, bits_of
from .upstream import type_of

_ON_CHIP = ("shared", "local", "tmem")


class _Axis(NamedTuple):
    """What an access covers along one dimension of its buffer."""

    size: int
    extent: int
    indices: tuple[ir.Value, ...]
    """Their sum is its start."""


class IndexNotes:
    """Has the simulator check each access to a buffer on the chip that is not proved to be inside.

    An address would show neither which buffer was meant, nor an index so large that it wraps.
    """

    def __init__(self) -> None:
        self._bounds = Bounds()

    def __call__(self, cx: Lowering, node: Node) -> None:
        for buffer, axes in _accessed(node):
            starts = [_starts(cx, axis) for axis in axes]
            pairs = list(zip(axes, starts, strict=True))[is_ring(buffer) :]
            if not all(self._is_inside(*pair) for pair in pairs):
                _note_indices(cx, node, buffer, *zip(*pairs, strict=True))

    def _is_inside(self, axis: _Axis, starts: Sequence[Int]) -> bool:
        last = axis.size - axis.extent
        if all(start.low >= 0 and start.high <= last for start in starts):
            return True
        # These ranges include the padding of a parallel loop, and the bounds of the source do not.
        form = sum(map(self._bounds.exact, axis.indices), Int())
        return self._bounds.minimum(form) >= 0 and self._bounds.maximum(form) <= last


def _accessed(node: Node) -> Iterator[tuple[ir.Value, list[_Axis]]]:
    """The whole buffers and barrier arrays that an op indexes, or takes a window of."""
    op = node.op
    if not node.name.startswith("tile.") or isinstance(op, tile.SliceOp):
        return
    for value in node.operands:
        if space_of(value) not in _ON_CHIP and not is_barriers(value):
            continue
        indices = list(getattr(op, "indices", ()))
        if space_of(value) not in _ON_CHIP:
            if SCRATCH not in (alloc := origin(value)).attributes:
                yield value, [_Axis(len(alloc.arrivals), 1, tuple(indices or [op.index]))]
        elif indices:
            yield _in_whole(value, [(1, (index,)) for index in indices])
        elif isinstance(definer(value), tile.SliceOp):
            yield _in_whole(value, [(size, ()) for size in shape_of(value)])


def _in_whole(
    buffer: ir.Value, spans: list[tuple[int, tuple[ir.Value, ...]]]
) -> tuple[ir.Value, list[_Axis]]:
    while isinstance(window := definer(buffer), tile.SliceOp):
        along = dict(zip(window.dims, spans, strict=True))
        spans = []
        for dim, start in enumerate(window.indices):
            extent, indices = along.get(dim, (1, ()))
            spans.append((extent, (start, *indices)))
        buffer = window.source
    return buffer, [_Axis(size, *span) for size, span in zip(shape_of(buffer), spans, strict=True)]


def _starts(cx: Lowering, axis: _Axis) -> list[Int]:
    """For each point."""
    columns = [
        [cx.registers.exact(scalar, type_of(index)) for scalar in cx.points(index)]
        for index in axis.indices
    ]
    return [sum(row[1:], row[0]) for row in zip(*columns, strict=True)]


def _note_indices(
    cx: Lowering,
    node: Node,
    buffer: ir.Value,
    axes: Sequence[_Axis],
    starts: Sequence[Sequence[Int]],
) -> None:
    """Points whose indices differ by constants share a note, for the box around them."""
    groups: dict[tuple[Condition, tuple[Sum, ...]], list[list[int]]] = {}
    for guard, *index in zip(cx.guards, *starts, strict=True):
        if guard is not False:
            key = guard, tuple(start.sum for start in index)
            groups.setdefault(key, []).append([start.const for start in index])
    writes = {a.writes for a in own_accesses(node.op) if label_of(a.buffer) == label_of(buffer)}
    is_stand_in = space_of(buffer) == "local" and SCRATCH in origin(buffer).attributes
    verb = "use" if is_stand_in or not writes else "write" if True in writes else "read"
    bits = 64 if any(type_of(index) == "i64" for axis in axes for index in axis.indices) else 32
    for (guard, sums), rows in groups.items():
        consts = list(zip(*rows, strict=True))
        values = [cx.ints.value(Int(min(c), s), bits) for c, s in zip(consts, sums, strict=True)]
        extents = [axis.extent + max(c) - min(c) for axis, c in zip(axes, consts, strict=True)]
        lists = [f"${n}" for n in range(len(values))], extents, [axis.size for axis in axes]
        text = f"index.{verb}.s{bits} {_quoted(label_of(buffer))}, {', '.join(map(_braced, lists))}"
        constraints = [constraint_of(f"i{bits}")] * len(values)
        if guard is not True:
            text, constraints, values = (
                f"@${len(values)} {text}",
                [*constraints, "b"],
                [*values, guard],
            )
        _note(cx, text, constraints, values)


def unset(cx: Lowering, name: str, type: str, is_zero: bool = False) -> ir.Value:
    """A register that nothing has set. LLVM would fold its own `undef` out of sight.

    On a GPU it holds anything, unless it `is_zero`.
    """
    held = "i16" if type in ("i1", "i8") else type
    constraints, operands = [f"={constraint_of(held)}"], []
    if is_zero:
        constraints, operands = [*constraints, "0"], [cx.emit.zero(held)]
    value = _note(cx, f"unset {_quoted(name)}, $0", constraints, operands, held).result
    return value if held == type else cx.emit.pure("arith.trunci", type, value)


def unset_many(cx: Lowering, name: str, type: str, count: int) -> list[list[Scalar]]:
    """In groups that fill a register each, so that narrow elements need no packing."""
    if bits_of(type) not in (8, 16) or count % (per_word := 32 // bits_of(type)):
        return [[unset(cx, name, type)] for _ in range(count)]
    words = (unset(cx, name, "i32") for _ in range(count // per_word))
    return [cx.registers.from_words([word], type) for word in words]


def unset_array(
    cx: Lowering, name: str, pointer: ir.Value, shape: Sequence[int], size: int
) -> None:
    """Names a new array in local memory, whose elements have `size` bytes."""
    _note(cx, f"unset.array {_quoted(name)}, $0, {_braced(shape)}, {size}", ["l"], [pointer])


def mapped(cx: Lowering, address: ir.Value, size_bytes: Int) -> ir.Value:
    """The same address. The simulator has addresses of its own, and gives its own for it."""
    operands = [address, cx.ints.value(size_bytes, 64)]
    return _note(cx, "map $0, $2", ["=l", "0", "l"], operands, "i64").result


def _note(
    cx: Lowering,
    text: str,
    constraints: Sequence[str],
    operands: Sequence[ir.Value],
    result: str | None = None,
) -> ir.Operation:
    return cx.emit.assembly(f"//@sim {text};", constraints, operands, result)


def _braced(items: Sequence[object]) -> str:
    return f"{{{', '.join(map(str, items))}}}"


def _quoted(name: str) -> str:
    return '"' + re.sub(rb"\W", lambda byte: b"\\%03o" % byte[0][0], name.encode()).decode() + '"'
