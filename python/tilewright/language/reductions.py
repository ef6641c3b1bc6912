"""Reductions and scans along one axis of a buffer."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from .allocation import alloc_var, allocate, scratch
from .arithmetic import all_of, any_of, maximum, minimum, select
from .buffers import Buffer, Shape, Size, buffer_of, place_of, spell
from .casts import cast
from .combiners import COMBINERS, Combiner, combiner_named
from .copies import copy, fill, outgrows_registers, paired, read_tile, write_tile
from .dtypes import DType, boolean, int32, promote
from .loops import Serial, unroll
from .parallel import each
from .places import refusal
from .scalars import Scalar, static_int
from .tiles import Tile, is_per_thread, mapped, reduced, simplest, squeeze
from .trace import collective, current

_PIECE_SHARE = 64
"""The elements that each thread takes at a time of a window too large for one tile."""


def _axis(dim: int, source: Buffer, counts_integers: bool) -> tuple[Buffer, int]:
    """A window with the axis that `dim` names, and its number there.

    The integers of a subscript such as `x[i, :]` count as axes if `counts_integers`, or if the
    window has no such axis without them.
    """
    axes = source.axes if counts_integers or not -source.ndim <= dim < source.ndim else source.dims
    if not -len(axes) <= dim < len(axes):
        raise refusal(f"`{source.name}` has no axis {dim}", source.describe())
    window = source if axes[dim] in source.dims else source.unsqueezed()
    return window, window.dims.index(axes[dim])


def _is_reduction_of(shape: Shape, dim: int, result: Shape) -> bool:
    """Whether `result` is `shape` without that axis, or with one element along it."""
    if not -len(shape) <= dim < len(shape):
        return False
    before, after = shape[:dim], shape[dim:][1:]
    return result in (before + after, (*before, 1, *after))


def _operands(buffer: Any, out: Any, dim: Any) -> tuple[Buffer, Buffer, int]:
    source, target = buffer_of(buffer, "what is reduced"), buffer_of(out, "the result")
    number = static_int(dim, "the axis")
    have, want = (side.unsqueezed().static_shape("a reduction") for side in (source, target))
    source, axis = _axis(number, source, _is_reduction_of(have, number, want))
    shape = source.static_shape("a reduction")
    rest = shape[:axis] + shape[axis + 1 :]
    if squeeze(rest) != squeeze(target.static_shape("a reduction")):
        raise refusal(
            f"reducing axis {axis} of {spell(shape)} leaves {spell(rest)}, "
            f"but `{target.name}` here is {spell(target.shape)}",
            source.describe(),
            target.describe(),
        )
    return source, simplest(target), axis


def reduce(
    buffer: Any,
    out: Any,
    reduce_type: str,
    dim: int = -1,
    clear: bool = True,
    batch: int = 1,
    annotations: Any = None,
    *,
    nan_propagate: bool = False,
) -> None:
    """Reduces `buffer` along `dim` into `out`. Unless `clear`, what `out` held joins in, once."""
    source, target, axis = _operands(buffer, out, dim)
    combiner = combiner_named(reduce_type.removeprefix("abs"))
    dtype = combiner.working_type(promote(source.dtype, target.dtype))
    if (annotations or {}).get("nan_propagate", nan_propagate) and dtype.is_float:
        combiner = combiner.keeping_nan()

    def term(x: Scalar) -> Scalar:
        return abs(cast(x, dtype)) if reduce_type.startswith("abs") else cast(x, dtype)

    def total_of(part: Buffer) -> Tile:
        tile = read_tile(part)
        tile = mapped(term, dtype, tile) if reduce_type.startswith("abs") else tile.converted(dtype)
        return reduce_tile(tile, axis, combiner)

    def join(total: Tile, result: Buffer, keeps: bool) -> None:
        if keeps:
            total = mapped(combiner.combine, result.dtype, read_tile(result), total)
        write_tile(total, result)

    def reduce_part(part: Buffer, result: Buffer) -> None:
        others = [n for n, size in enumerate(part.shape) if size != 1 and n != axis]
        if not outgrows_registers(part):
            join(total_of(part), simplest(result), not clear)
        elif others:
            _in_pieces(part, others[0], lambda piece, at: reduce_part(piece, result.squeezed()[at]))
        else:
            partial = scratch("fragment", 1, dtype, "partial")
            fill(partial, combiner.identity(dtype))
            _in_pieces(part, axis, lambda piece, _: join(total_of(piece), partial, True))
            join(read_tile(partial), simplest(result), not clear)

    if is_per_thread(source, target):
        _reduce_in_thread(source, target, axis, combiner, dtype, term, bool(clear))
    elif source.storage.root is target.storage.root:
        join(total_of(source), target, not clear)
    else:
        reduce_part(source, target)


def _in_pieces(source: Buffer, dim: int, visit: Callable[[Buffer, slice], None]) -> None:
    """Loops over pieces along a dimension. They fit the registers, unless one step is too much."""
    shape = source.static_shape("a reduction")
    length, room = shape[dim], len(current().inner.threads) * _PIECE_SHARE
    size = max(room * length // math.prod(shape), 1)

    def visit_from(first: Size, count: int) -> None:
        along = slice(first, first + count)
        visit(source[(*[slice(None)] * dim, along)], along)

    with Serial(length // size) as number:
        visit_from(number * size, size)
    if rest := length % size:
        visit_from(length - rest, rest)


def reduce_tile(tile: Tile, axis: int, combiner: Combiner) -> Tile:
    identity = combiner.identity(tile.dtype)
    return reduced([tile], [identity], axis, lambda a, b: [combiner.combine(*a, *b)])[0]


def _reduce_in_thread(
    source: Buffer,
    target: Buffer,
    axis: int,
    combiner: Combiner,
    dtype: DType,
    term: Callable[[Scalar], Scalar],
    clear: bool,
) -> None:
    rest, flat = source.shape[:axis] + source.shape[axis + 1 :], target.squeezed()
    with each(rest, per_thread=True) as position:
        long = [index for index, size in zip(position, rest, strict=True) if size != 1]
        cell = flat.at(long or [0] * flat.ndim)
        total = alloc_var(dtype, combiner.identity(dtype) if clear else cell.read())
        with unroll(source.shape[axis]) as step:
            element = source.at([*position[:axis], step, *position[axis:]]).read()
            total.write(combiner.combine(total, term(element)))
        cell.write(total)


def _reduction(name: str) -> Callable[..., None]:
    def reduction(
        buffer: Any,
        out: Any,
        dim: int = -1,
        clear: bool = True,
        batch: int = 1,
        nan_propagate: bool = False,
        annotations: Any = None,
    ) -> None:
        reduce(buffer, out, name, dim, clear, batch, annotations, nan_propagate=nan_propagate)

    reduction.__name__ = reduction.__qualname__ = f"reduce_{name}"
    reduction.__doc__ = f"`reduce` with the operation `{name}`."
    return reduction


reduce_sum, reduce_max, reduce_min = map(_reduction, ("sum", "max", "min"))
reduce_abssum, reduce_absmax = map(_reduction, ("abssum", "absmax"))
reduce_bitand, reduce_bitor, reduce_bitxor = map(_reduction, ("bitand", "bitor", "bitxor"))


def _reduce_to_index(name: str, buffer: Any, out: Any, dim: int, values: Any) -> None:
    collective(f"`T.reduce_arg{name}`")
    source, target, axis = _operands(buffer, out, dim)
    if target.dtype.kind not in ("int", "uint") or "local" in (source.space, target.space):
        raise refusal(
            "positions go from a tile to an integer tile", source.describe(), target.describe()
        )
    dtype = COMBINERS[name].working_type(source.dtype)
    tile, nowhere = read_tile(source).converted(dtype), int32.limits[1]

    def better(a: list[Scalar], b: list[Scalar]) -> list[Scalar]:
        (x, i), (y, j) = a, b
        wins = (x > y) if name == "max" else (x < y)
        ties = x == y
        if dtype.is_float:
            wins, ties = wins | ((x == x) & (y != y)), ties | ((x != x) & (y != y))
        first = wins | (ties & (i < j))
        return [select(first, x, y), select(first, i, j)]

    positions = mapped(lambda at, _: at[axis], int32, tile, indexed=True)
    worst = float("nan") if dtype.is_float else COMBINERS[name].identity(dtype)
    best, where = reduced([tile, positions], [worst, nowhere], axis, better)
    write_tile(where, target)
    if values is not None:
        write_tile(best, _operands(buffer, values, dim)[1])


def reduce_argmax(buffer: Any, out: Any, dim: int = -1, values: Any = None) -> None:
    """The first position of the greatest element, and in `values` that element. A NaN loses."""
    _reduce_to_index("max", buffer, out, dim, values)


def reduce_argmin(buffer: Any, out: Any, dim: int = -1, values: Any = None) -> None:
    """The first position of the least element, and in `values` that element. A NaN loses."""
    _reduce_to_index("min", buffer, out, dim, values)


def _scan_axis(dim: int, source: Buffer) -> tuple[Buffer, int]:
    """TileLang scans windows of matrices alone, and counts the integers of their subscripts."""
    window, axis = _axis(dim, source, len(source.axes) <= 2)
    along, other = window.dims[axis], source.axes[dim]
    if other != along and other in source.dims:
        raise refusal(
            f"dim={dim} is axis {source.axes.index(other)} of `{source.name}` if the integers of "
            f"the subscript count, but axis {source.axes.index(along)} if they do not",
            source.describe(),
            help="index first, as in `x[b]` or `x[:, h, :][:, :]`, and count the axes that remain",
        )
    return window, axis


def _scan(combiner: Combiner, src: Any, dst: Any, dim: int, reverse: bool) -> None:
    source, target = paired(src, src if dst is None else dst, "scan")
    sides = (place_of(side, "what is scanned") for side in (src, dst) if side is not None)
    written = next((side for side in sides if isinstance(side, Buffer)), source)
    window, axis = _scan_axis(static_int(dim, "the axis"), written)
    shape = window.static_shape("a scan")
    dtype = combiner.working_type(promote(source.dtype, target.dtype))
    length, sign = shape[axis], 1 if reverse else -1
    is_own = is_per_thread(source, target)
    running = Buffer(allocate("local" if is_own else "fragment", shape, dtype, "scan"))
    copy(source, running)

    def moved(position: list[Scalar], index: Any) -> list[Any]:
        return [*position[:axis], index, *position[axis + 1 :]]

    if is_own:
        steps = unroll(length - 2, -1, -1) if reverse else unroll(1, length)
        with steps as step, each([*shape[:axis], 1, *shape[axis + 1 :]], True) as position:
            cell = running.at(moved(position, step))
            cell.write(combiner.combine(running.at(moved(position, step + sign)), cell))
    else:
        # Each round joins every element with the one that is twice as far back as before.
        published = scratch("shared", shape, dtype, "scan")
        for distance in (1 << n for n in range((length - 1).bit_length())):
            copy(running, published)
            with each(shape) as position:
                other, cell = position[axis] + sign * distance, running.at(position)
                inside = other < length if reverse else other >= 0
                nearest = minimum(other, length - 1) if reverse else maximum(other, 0)
                joined = combiner.combine(published.at(moved(position, nearest)), cell)
                cell.write(select(inside, joined, cell))
    copy(running, target)


def cumsum(
    src: Any, dst: Any = None, dim: int = 0, reverse: bool = False, annotations: Any = None
) -> None:
    """The running sums along `dim`, each including its own element. In place without `dst`."""
    _scan(COMBINERS["sum"], src, dst, dim, reverse)


def cummax(
    src: Any, dst: Any = None, dim: int = 0, reverse: bool = False, annotations: Any = None
) -> None:
    """The running maxima along `dim`. In place without `dst`."""
    _scan(COMBINERS["max"], src, dst, dim, reverse)


def _quantifier(combine: Callable[..., Any], start: bool, values: tuple[Any, ...]) -> Any:
    if len(values) != 1 or not isinstance(values[0], Buffer):
        return combine(*values)
    result = alloc_var(boolean, start)
    with each(values[0].shape, per_thread=True) as position:
        result.write(combine(result.read(), values[0].at(position).read()))
    return result.read()


def any_of_(*values: Any) -> Any:
    """Whether any element of a buffer, or any of several conditions, holds."""
    return _quantifier(any_of, False, values)


def all_of_(*values: Any) -> Any:
    """Whether every element of a buffer, or each of several conditions, holds."""
    return _quantifier(all_of, True, values)
