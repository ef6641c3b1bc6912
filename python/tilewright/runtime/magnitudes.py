"""Finds which of the usual limits on sizes and grids a call exceeds."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from tilewright.language.sizes import Computed, symbols_in
from tilewright.program import KernelCall, Program, Size, TensorParam
from tilewright.runtime.binding import Bound, Grid
from tilewright.runtime.views import Shape
from tilewright.symbolic import integer
from tilewright_passes.limits import NARROW_ELEMENTS, USUAL_BLOCKS, USUAL_PLANE_BLOCKS, USUAL_SIZE

_INT32_END = 2**31


@dataclass(frozen=True)
class Magnitudes:
    """What one kernel may not assume. Numbers are those of its arguments."""

    negative_sizes: tuple[int, ...]
    """A dynamic size may stand for a stride."""
    large_sizes: tuple[int, ...]
    large_dims: tuple[tuple[int, tuple[int, ...]], ...]
    """The tensors with dimensions beyond the usual size, each with those."""
    wide: tuple[tuple[int, tuple[int, ...]], ...]
    """The sizes and tensors that 32 bits cannot count, each with its long dimensions."""
    exact: tuple[int, ...]
    """The sizes and scalars on which arithmetic must not wrap."""
    has_large_grid: bool
    counts_far: bool
    """The grid covers more points than 32 bits count, whatever the tensors."""


def usual(program: Program) -> list[Magnitudes]:
    """For each kernel, those of a call in which all that is dynamic is small."""

    def least(sizes: tuple[Size, ...]) -> Shape:
        return tuple(size if isinstance(size, int) else 1 for size in sizes)

    shapes = {p.name: least(p.shape) for p in program.params if isinstance(p, TensorParam)}
    return [_judge(program, call, shapes, {}, least(call.grid), False) for call in program.calls]


def of_call(bound: Bound) -> list[Magnitudes]:
    program, sizes = bound.program, _dynamic_sizes(bound)
    shapes = {name: geometry.shape for name, geometry in bound.geometries.items()}
    return [
        _judge(program, call, shapes, sizes, grid, any(_wraps(n, bound.sizes) for n in call.grid))
        for call, grid in zip(program.calls, bound.grids, strict=True)
    ]


def excesses(bound: Bound) -> Iterator[str]:
    """Why a call does not get the usual variant, for an error."""
    for name, geometry in bound.geometries.items():
        if geometry.size > NARROW_ELEMENTS:
            yield f"`{name}`: its {geometry.size} elements need indices of 64 bits"
    for name, size in _dynamic_sizes(bound).items():
        if size > USUAL_SIZE:
            yield f"the size {name} is {size}, so arithmetic on it may wrap"
    for grid in filter(_is_large, bound.grids):
        yield f"its grid is {grid}, so arithmetic on block indices may wrap"


def _dynamic_sizes(bound: Bound) -> dict[str, int]:
    params = {param.name for param in bound.program.params}
    return {name: size for name, size in bound.sizes.items() if name not in params}


def _judge(
    program: Program,
    call: KernelCall,
    shapes: Mapping[str, Shape],
    sizes: Mapping[str, int],
    grid: Grid,
    counts_far: bool,
) -> Magnitudes:
    own = {number: sizes[name] for number, name in enumerate(call.arguments) if name in sizes}
    wide: list[tuple[int, Shape]] = [(n, ()) for n, size in own.items() if not fits(size, 32)]
    large: list[tuple[int, Shape]] = []
    exact = {*sizes, *symbols_in(call.grid)} if counts_far else set()
    for param in program.params:
        if not isinstance(param, TensorParam):
            continue
        shape = shapes[param.name]
        # A view may have an element for each byte.
        parts = param.dtype.itemsize if program.reinterprets else 1
        is_vast = math.prod(shape) * parts > NARROW_ELEMENTS
        if is_vast:
            exact.update(symbols_in(param.shape))
        if param.name not in call.arguments:
            continue
        number = call.arguments.index(param.name)
        if is_vast or counts_far:
            wide.append((number, _dims_beyond(shape, NARROW_ELEMENTS)))
        elif dims := _dims_beyond(shape, USUAL_SIZE):
            large.append((number, dims))
    exact -= {param.name for param in program.params if param.dtype.kind != "i"}
    return Magnitudes(
        tuple(number for number, size in own.items() if size < 0),
        tuple(number for number, size in own.items() if size > USUAL_SIZE),
        tuple(large),
        tuple(wide),
        tuple(number for number, name in enumerate(call.arguments) if name in exact),
        _is_large(grid),
        counts_far,
    )


def fits(size: int, bits: int) -> bool:
    """In a signed integer. A usual size meets only the guards that it must pass anyway."""
    is_usual = bits >= 32 and not (size < 0 or size > USUAL_SIZE)
    return is_usual or bool(-(2 ** (bits - 1)) <= size < 2 ** (bits - 1))


def _dims_beyond(shape: Shape, limit: int) -> tuple[int, ...]:
    return tuple(dim for dim, size in enumerate(shape) if size > limit)


def _is_large(grid: Grid) -> bool:
    return bool(grid[0] > USUAL_BLOCKS or math.prod(grid[:2]) > USUAL_PLANE_BLOCKS)


def _wraps(size: object, values: Mapping[str, int]) -> bool:
    """Whether a kernel that computed it in 32 bits would not get what the launch gets."""
    if not isinstance(size, Computed):
        return False
    is_beyond = abs(integer(size.evaluate(values))) >= _INT32_END
    return bool(is_beyond or any(_wraps(x, values) for x in size.operands))
