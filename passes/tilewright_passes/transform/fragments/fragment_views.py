"""Keeps windows and reshaped views of fragments in registers."""

from __future__ import annotations

import math
from functools import reduce

from mlir import ir
from mlir.dialects import arith

from tilewright_ir import tile
from tilewright_ir.builders import constant, empty_parallel
from tilewright_ir.linear import Int
from tilewright_ir.types import buffer_type, element_of, integer, shape_of, space_of, tile_type

from ...analysis.affine import Bounds, build
from ...analysis.buffers import label_of, root_of, window_of
from ...analysis.effects import Access, accesses, has_side_effects, is_effect_free
from ...analysis.fragments import is_held_whole
from ...analysis.structure import (
    Op,
    block_of,
    body,
    definer,
    enclosing,
    identity,
    is_defined_in,
    ops,
    origin,
    statement_in,
    threads_of,
    walk,
)
from ...analysis.uniformity import Uniformity
from ...base import KernelPass
from ...edit import after, before, is_unused, move_to_end, read, show_index, when
from ...records import record
from .split_fragments import split_fragments


class FragmentViews(KernelPass):
    """Rewrites accesses to reshaped views and windows of a fragment as accesses to all of it.

    A statement that uses a reshaped view gets a fragment of that shape, through `tile.reshape`. An
    op on a window becomes a `tile.parallel`. A loop whose indices add constants to multiples of its
    variables gets the fragment in parts, after serial loops are unrolled to give those constants:

        tile.parallel (%i, %j) in [64, 16] {         %pairs = tile.reshape %f -> 64x16x2
          tile.load %f[%i, 2 * %j + 1]         ->    %even, %odd = tile.unstack %pairs axis 2
                                                     tile.parallel ... tile.load %odd[%i, %j]

    A loop that indexes its largest fragment at a uniform offset runs over all of that fragment
    instead, under a guard, so that each element stays with its thread. `tile-stage-fragments` takes
    what is left.
    """

    name = "tile-fragment-views"

    def apply(self, kernel: tile.KernelOp) -> None:
        for statement, view in _reshaping_statements(kernel):
            _reshape_around(statement, view)
        for op in walk(kernel, tile.CopyOp | tile.ReadOp | tile.WriteOp):
            if any(map(_is_window, op.operands)) and "accumulate" not in op.attributes:
                _as_loop(op)
        split_fragments(kernel)
        bounds, uniformity = Bounds(), Uniformity(kernel)
        shifts = [_shift_of(loop, bounds, uniformity) for loop in walk(kernel, tile.ParallelOp)]
        for shift in filter(None, shifts):
            _apply(shift)
        erase_unused_views(kernel)


def erase_unused_views(kernel: tile.KernelOp) -> None:
    for view in reversed(walk(kernel, tile.SliceOp | tile.ReinterpretOp)):
        if is_unused(view.result):
            view.erase()


def _fragment_like(value: ir.Value, label: str) -> ir.Value:
    return tile.alloc(buffer_type("fragment", shape_of(value), element_of(value)), label)


def _reshaping_statements(kernel: tile.KernelOp) -> list[tuple[Op, ir.Value]]:
    """Each statement that all its threads reach, and that uses a fragment in one new shape only."""
    uniformity = Uniformity(kernel)
    found: dict[tuple[int, ir.Value], tuple[Op, set[ir.Value]]] = {}
    for access in accesses(kernel, "fragment"):
        statement = enclosing(access.op, tile.ParallelOp) or access.op
        _, bases = found.setdefault((identity(statement), access.root), (statement, set()))
        bases.add(window_of(access.buffer).base)
    return [
        (statement, view)
        for (_, root), (statement, (view, *others)) in found.items()
        if not others
        and view != root
        and element_of(view) == element_of(root)
        and not uniformity.divergent_control(statement, threads_of(statement))
    ]


def _reshape_around(statement: Op, view: ir.Value) -> None:
    def reshape(source: ir.Value, target: ir.Value) -> None:
        reshaped = tile.reshape(tile_type(shape_of(target), element_of(target)), read(source))
        tile.write(reshaped, target)

    root = root_of(view)
    inside = [access for access in accesses(statement, "fragment") if access.root == root]
    with before(statement):
        twin = _fragment_like(view, f"{label_of(root)}, reshaped")
        reshape(root, twin)
    if any(access.writes for access in inside):
        with after(statement):
            reshape(twin, root)
    for access in inside:
        with before(access.op):
            window = twin if access.buffer == view else origin(access.buffer).clone().result
        if window != twin:
            origin(window).operands[0] = twin
        access.op.operation.replace_uses_of_with(access.buffer, window)


def _is_window(value: ir.Value) -> bool:
    if space_of(value) != "fragment" or not isinstance(op := origin(value), tile.SliceOp):
        return False
    return bool(shape_of(value)) and op.source == root_of(value)


def _as_loop(op: Op) -> None:
    """A tile that is read or written passes through a fragment of the window's shape."""
    with before(op):
        if isinstance(op, tile.CopyOp):
            if root_of(op.source) == root_of(op.target):
                return
            _copy_elements(op.source, op.target)
        elif isinstance(op, tile.ReadOp):
            part = _fragment_like(op.source, f"part of {label_of(op.source)}")
            _copy_elements(op.source, part)
            op.result.replace_all_uses_with(read(part))
        elif isinstance(splat := definer(op.value), tile.SplatOp):
            _copy_elements(splat.value, op.target)
        else:
            part = _fragment_like(op.target, f"part of {label_of(op.target)}")
            tile.write(op.value, part)
            _copy_elements(part, op.target)
    op.erase()


def _copy_elements(source: ir.Value, target: ir.Value) -> None:
    """`source` is a buffer, or one scalar for every element."""
    block = body(empty_parallel(shape_of(target)))

    def element(buffer: ir.Value) -> tuple[ir.Value, list[ir.Value]]:
        if not _is_window(buffer):
            return buffer, list(block.arguments)
        window = origin(buffer)
        indices = list(window.indices)
        for dim, step in zip(window.dims, block.arguments, strict=True):
            wide = step if step.type == indices[dim].type else arith.extsi(indices[dim].type, step)
            indices[dim] = arith.addi(indices[dim], wide)
        return window.source, indices

    with ir.InsertionPoint(block):
        tile.store(tile.load(*element(source)) if space_of(source) else source, *element(target))
        tile.yield_([])


@record
class _Shift:
    """Each index of the accesses is a variable of the loop, or none, plus an offset."""

    loop: tile.ParallelOp
    accesses: list[Access]
    dims: list[int | None]
    offsets: list[Int]
    stays_inside: bool


def _shift_of(loop: tile.ParallelOp, bounds: Bounds, uniformity: Uniformity) -> _Shift | None:
    by_buffer: dict[ir.Value, list[Access]] = {}
    for access in accesses(loop, "fragment"):
        by_buffer.setdefault(access.buffer, []).append(access)
    if not by_buffer or loop.layout is not None or loop.operands or loop.results:
        return None
    fragment, *others = sorted(by_buffer, key=lambda buffer: -math.prod(shape_of(buffer)))
    own, shape = by_buffer[fragment], shape_of(fragment)
    if fragment != root_of(fragment) or any(isinstance(a.op, tile.AtomicOp) for a in own):
        return None
    forms = [bounds.form(index) for index in own[0].op.indices]
    if any([bounds.form(index) for index in access.op.indices] != forms for access in own):
        return None
    variables = list(body(loop).arguments)
    parts = [form.split(lambda value: value in variables) for form in forms]
    if any(list(varying.terms.values()) not in ([], [1]) for varying, _ in parts):
        return None
    dims = [next(map(variables.index, varying.terms), None) for varying, _ in parts]
    used = [dim for dim in dims if dim is not None]
    points = math.prod(loop.shape[dim] for dim in used)
    if len(set(used)) < len(used) or points != math.prod(loop.shape):
        return None
    offsets = [offset for _, offset in parts]
    if not used and is_held_whole(fragment):
        return None
    if any(offset != Int() for offset in offsets) or None in dims:
        # The other fragments may now need shared memory, which must be the smaller cost.
        if others and math.prod(shape_of(others[0])) >= math.prod(shape):
            return None
    elif all(index in variables for access in own for index in access.op.indices):
        return None
    for value in (value for offset in offsets for value in offset.terms):
        is_uniform = not uniformity.varies(value, threads_of(loop))
        if not (is_uniform and value.type == integer(32) and _is_invariant(value, loop)):
            return None
    stays_inside = all(
        bounds.minimum(form) >= 0 and bounds.maximum(form) < size
        for form, size in zip(forms, shape, strict=True)
    )
    # An iteration whose element lies outside the fragment is lost, so it must have no effect.
    is_safe = stays_inside or _has_no_effect_without(loop, own)
    return _Shift(loop, own, dims, offsets, stays_inside) if is_safe else None


def _has_no_effect_without(loop: tile.ParallelOp, own: list[Access]) -> bool:
    """Whether an iteration that makes none of these accesses does nothing at all."""
    effects = [op for op in walk(loop) if not op.regions and has_side_effects(op)]
    holders = (block_of(access.op) for access in own)
    return any(all(statement_in(block, op) is not None for op in effects) for block in holders)


def _is_invariant(value: ir.Value, loop: tile.ParallelOp, depth: int = 8) -> bool:
    """Whether it can be computed before the loop."""
    if not is_defined_in(value, loop):
        return True
    op = definer(value)
    if op is None or not depth or op.regions or block_of(op) != body(loop):
        return False
    return is_effect_free(op) and all(_is_invariant(v, loop, depth - 1) for v in op.operands)


def _hoist(value: ir.Value, loop: tile.ParallelOp) -> None:
    if is_defined_in(value, loop):
        op = origin(value)
        for operand in op.operands:
            _hoist(operand, loop)
        op.move_before(loop)


def _show_corners(shift: _Shift, offsets: list[ir.Value]) -> None:
    """Iterations outside the fragment are lost without a trace, which `tw.check` must report."""
    steps = [0 if dim is None else shift.loop.shape[dim] - 1 for dim in shift.dims]
    last = [arith.addi(first, constant(n)) for first, n in zip(offsets, steps, strict=True)]
    for corner in (offsets, last):
        show_index(shift.accesses[0].buffer, corner)


def _apply(shift: _Shift) -> None:
    loop, order = shift.loop, arith.CmpIPredicate
    for value in (value for offset in shift.offsets for value in offset.terms):
        _hoist(value, loop)
    with before(loop):
        offsets = [build(offset, integer(32)) for offset in shift.offsets]
        if not shift.stays_inside and any(block_of(a.op) == body(loop) for a in shift.accesses):
            _show_corners(shift, offsets)
        block = body(empty_parallel(shape_of(shift.accesses[0].buffer)))
    with ir.InsertionPoint(block), loop.location:
        old = [constant(0)] * len(loop.shape)
        tests = []
        for index, dim, offset, form in zip(
            block.arguments, shift.dims, offsets, shift.offsets, strict=True
        ):
            position = index if form == Int() else arith.subi(index, offset)
            extent = constant(1 if dim is None else loop.shape[dim])
            tests += [
                arith.cmpi(order.sge, position, constant(0)),
                arith.cmpi(order.slt, position, extent),
            ]
            if dim is not None:
                old[dim] = position
        with when(reduce(arith.andi, tests, constant(1, integer(1)))) as guarded:
            move_to_end(ops(body(loop))[:-1], guarded)
        tile.yield_([])
    for variable, position in zip(body(loop).arguments, old, strict=True):
        variable.replace_all_uses_with(position)
    for access in shift.accesses:
        first = len(access.op.operands) - len(block.arguments)
        for number, index in enumerate(block.arguments):
            access.op.operands[first + number] = index
    loop.erase()
