"""Updates that collide in a regular pattern become a reduction after their loop."""

from __future__ import annotations

import math
from contextlib import ExitStack
from typing import NamedTuple

import numpy as np
from mlir import ir
from mlir.dialects import arith

from tilewright_ir import tile
from tilewright_ir.attributes import ANY_ORDER
from tilewright_ir.builders import constant, elementwise, empty_parallel, reduction
from tilewright_ir.layout import Digit, fit_digits
from tilewright_ir.types import buffer_type, element_of, integer, shape_of, space_of, tile_type

from ...analysis.buffers import label_of
from ...analysis.collisions import Collisions
from ...analysis.expressions import sources
from ...analysis.fragments import is_held_whole, is_reducer
from ...analysis.structure import Op, block_of, body, definer, int_of, is_defined_in, origin
from ...analysis.tables import Table
from ...analysis.updates import EITHER, Combiner, Update
from ...edit import after, before, read, set_attribute, when
from ...records import record
from ...rewrites import recomputed


@record
class Pattern:
    """How the element that an iteration updates follows from the digits of its number."""

    digits: list[Digit]
    """Most significant first. Iterations that differ only in those without a stride collide."""
    starts: list[int | None]
    """The indices of the first iteration's element, where they are constant."""
    is_static: bool
    """The elements are known, and lie in a fragment, where combining with nothing does no harm."""
    irregular: tuple[int, ...] = ()
    """If digits do not give the element, the dimensions of the loop that it depends on.

    Each has a digit of its own, and the iterations that are left may still collide.
    """


class _Partial(NamedTuple):
    fragment: ir.Value
    combiner: Combiner


def pattern_of(
    loop: tile.ParallelOp, store: tile.StoreOp, collisions: Collisions
) -> Pattern | None:
    tables = collisions.tables
    spreads = [tables.spread(index) for index in store.indices]
    if any(spread.loose or spread.table.ndim > len(tables.shape) for spread in spreads):
        return None
    for value in sources(store.indices, loop):
        if origin(value).regions and origin(value) != loop:
            return None
    zeros = np.zeros(tables.shape, np.int64)
    moves = np.stack([zeros, *(zeros + s.table - s.table.flat[0] for s in spreads)], -1)[..., 1:]
    starts = [int(spread.table.flat[0]) if spread.is_exact else None for spread in spreads]
    is_known = None not in starts and collisions.may_be_inside(store).all()
    is_static = bool(is_known) and space_of(store.buffer) == "fragment"
    if (digits := _digits_of(moves)) is not None:
        return Pattern(digits, starts, is_static)
    dims = tuple(dim for dim in range(zeros.ndim) if np.diff(moves, axis=dim).any())
    digits = [Digit(n, dim, int(dim in dims)) for dim, n in enumerate(tables.shape) if n > 1]
    if len(dims) == len(digits):
        return None
    return Pattern(digits, [None] * len(starts), is_static, dims)


def _digits_of(moves: Table) -> list[Digit] | None:
    """`moves` has, along its last axis, how far each index of a point is from the first's."""
    *shape, rank = moves.shape
    digits: list[Digit] = []
    for dim in range(len(shape)):
        along = moves[tuple(slice(None) if d == dim else 0 for d in range(len(shape)))]
        found = fit_digits(along) if rank else [Digit(len(along))]
        if found is None:
            return None
        digits += found[::-1]
    digits = [digit for digit in digits if digit.size > 1]
    expected = np.zeros([*(digit.size for digit in digits), rank], np.int64)
    positions = np.indices(expected.shape[:-1], sparse=True)
    for number, digit in enumerate(digits):
        if digit.stride:
            expected[..., digit.dim] += positions[number] * digit.stride
    reach = [0] * rank
    for digit in sorted((digit for digit in digits if digit.stride), key=lambda d: d.stride):
        if digit.stride <= reach[digit.dim]:
            return None
        reach[digit.dim] += (digit.size - 1) * digit.stride
    return digits if np.array_equal(expected.ravel(), moves.ravel()) else None


def reduce_after(
    loop: tile.ParallelOp, scope: Op, updates: list[Update], pattern: Pattern
) -> Op | None:
    """Each iteration combines into an element of its own. Those meet after `scope`.

    `scope` is the loop, or for a static pattern a statement around it. An irregular pattern
    gives the loop in which they meet.
    """
    first, point = updates[0], list(body(loop).arguments)
    label = f"updates of {label_of(first.store.buffer)}"
    is_sure = pattern.is_static or any(block_of(u.store) == body(loop) for u in updates)
    kinds = [(first.old.type, first.combiner), *([] if is_sure else [(integer(1), EITHER)])]
    partials = []
    with before(scope):
        for scalar, combiner in kinds:
            fragment = tile.alloc(buffer_type("fragment", list(loop.shape), scalar), label)
            tile.write(
                tile.splat(tile_type(list(loop.shape), scalar), combiner.start(scalar)), fragment
            )
            partials.append(_Partial(fragment, combiner))
    last = None
    with after(scope), first.store.location:
        totals = [_totals(partial, pattern, scope != loop) for partial in partials]
        if _is_one_register(first.store, pattern):
            indices = [constant(start or 0) for start in pattern.starts]
            _combine(first.store, indices, tile.load(totals[0], [constant(0)]), first.combiner)
        else:
            last = _apply(loop, first.store, totals, first.combiner, pattern)
    for update in updates:
        with before(update.load):
            update.old.replace_all_uses_with(tile.load(partials[0].fragment, point))
        with before(update.store):
            tile.store(update.new, partials[0].fragment, point)
            for flags, _ in partials[1:]:
                tile.store(constant(1, integer(1)), flags, point)
        discard(update)
    return last if pattern.irregular else None


def _is_one_register(store: tile.StoreOp, pattern: Pattern) -> bool:
    """Whether all iterations update one known element of a reducer that each thread can hold."""
    is_small = is_reducer(store.buffer) and is_held_whole(store.buffer)
    is_one = None not in pattern.starts and not any(digit.stride for digit in pattern.digits)
    return is_small and is_one and pattern.is_static


def discard(update: Update) -> None:
    """Erases the accesses of an update, and their conversions, once `old` has no use."""
    narrowing = None if update.store.value == update.new else definer(update.store.value)
    widening = None if update.old == update.load.result else definer(update.old)
    for op in (update.store, narrowing, widening, update.load):
        if op is not None:
            op.erase()


def _runs(pattern: Pattern) -> list[list[int]]:
    """The numbers of the digits that are left, grouped where they count through evenly."""
    kept = [digit for digit in pattern.digits if digit.stride]
    runs: list[list[int]] = []
    for number in sorted(range(len(kept)), key=lambda n: (kept[n].dim, -kept[n].stride)):
        digit, last = kept[number], kept[runs[-1][-1]] if runs else Digit(1)
        if last.dim == digit.dim and last.stride == digit.stride * digit.size:
            runs[-1].append(number)
        else:
            runs.append([number])
    return runs


def _reshaped(value: ir.Value, shape: list[int]) -> ir.Value:
    kind = tile_type(shape, element_of(value))
    return value if value.type == kind else tile.reshape(kind, value)


def _totals(partial: _Partial, pattern: Pattern, is_carried: bool) -> ir.Value:
    """A fragment with a dimension for each of `_runs`, or else of one element."""
    value, combiner = read(partial.fragment), partial.combiner
    scalar = element_of(value)
    if isinstance(scalar, ir.FloatType) and scalar.width < 32:
        scalar = ir.F32Type.get()
        value = elementwise(scalar, lambda x: arith.extf(scalar, x), value)
    sizes = [digit.size for digit in pattern.digits]
    # Dimensions of size one go by a map, since padding would send a reshape through memory.
    value = _permuted(value, [dim for dim, size in enumerate(shape_of(value)) if size > 1])
    value = _reshaped(value, sizes or [1])
    for axis in reversed([n for n, digit in enumerate(pattern.digits) if not digit.stride]):
        (value,) = reduction(
            [value], [combiner.start(scalar)], axis, lambda a, b: [combiner(*a, *b)]
        )
        if is_carried:
            set_attribute(origin(value), ANY_ORDER)
    runs, kept = _runs(pattern), shape_of(value)
    value = _permuted(value, [number for run in runs for number in run])
    value = _reshaped(value, [math.prod(kept[number] for number in run) for run in runs] or [1])
    totals = tile.alloc(
        buffer_type("fragment", shape_of(value), scalar), label_of(partial.fragment)
    )
    tile.write(value, totals)
    return totals


def _permuted(value: ir.Value, order: list[int]) -> ir.Value:
    """The tile with these of its dimensions. It has at least one."""
    shape = [shape_of(value)[dim] for dim in order] or [1]
    if tuple(shape) == shape_of(value) and order == sorted(order):
        return value
    dims = [order.index(dim) if dim in order else -1 for dim in range(len(shape_of(value)))]
    op = empty_parallel(
        shape, [(value, dims)], [(tile_type(shape, element_of(value)), range(len(shape)))]
    )
    with ir.InsertionPoint(body(op)):
        tile.yield_([body(op).arguments[len(shape)]])
    return op.results[0]


def _apply(
    loop: tile.ParallelOp,
    store: tile.StoreOp,
    totals: list[ir.Value],
    combiner: Combiner,
    pattern: Pattern,
) -> Op:
    """Emits the loop that combines each total into its element."""
    block = body(made := empty_parallel(shape_of(totals[0])))
    point, kept = list(block.arguments), [digit for digit in pattern.digits if digit.stride]

    starts = dict(zip(store.indices, pattern.starts, strict=True))
    remaining = {body(loop).arguments[d]: v for d, v in zip(pattern.irregular, point, strict=False)}

    def at_origin(value: ir.Value) -> ir.Value | None:
        if (start := starts.get(value)) is not None:
            return constant(start, value.type)
        if not is_defined_in(value, loop):
            return value
        return remaining.get(value, constant(0)) if origin(value) == loop else None

    with ir.InsertionPoint(block):
        with ExitStack() as stack:
            for flags in totals[1:]:
                stack.enter_context(when(tile.load(flags, point)))
            indices = recomputed(list(store.indices), at_origin)
            assert indices is not None
            for run, variable in zip([] if remaining else _runs(pattern), point, strict=False):
                dim, stride = kept[run[-1]].dim, kept[run[-1]].stride
                kind = indices[dim].type
                step = variable if kind == variable.type else arith.extsi(kind, variable)
                # Registers serve a fragment only where its indices are the variables themselves.
                step = step if stride == 1 else arith.muli(step, constant(stride, kind))
                indices[dim] = step if int_of(indices[dim]) == 0 else arith.addi(indices[dim], step)
            _combine(store, indices, tile.load(totals[0], point), combiner)
        tile.yield_([])
    return made


def _combine(
    store: tile.StoreOp, indices: list[ir.Value], total: ir.Value, combiner: Combiner
) -> None:
    old = _resized(tile.load(store.buffer, indices), total.type)
    tile.store(_resized(combiner(old, total), element_of(store.buffer)), store.buffer, indices)


def _resized(value: ir.Value, scalar: ir.Type) -> ir.Value:
    if value.type == scalar:
        return value
    is_float, widens = isinstance(scalar, ir.FloatType), scalar.width > value.type.width
    return (((arith.trunci, arith.extsi), (arith.truncf, arith.extf))[is_float][widens])(
        scalar, value
    )
