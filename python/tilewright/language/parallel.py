"""Loops whose iterations are shared out among the threads."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from tilewright_ir.builders import empty_parallel
from tilewright_ir.layout import blocked
from tilewright_ir.types import layout_attr

from .allocation import MAX_ON_CHIP_ELEMENTS
from .arithmetic import all_of
from .buffers import Size
from .dtypes import int32
from .hints import only_hints
from .layouts import Fragment
from .loops import Loop, Serial, unroll, vectorized
from .nests import MAX_UNROLLED_ITERATIONS, ParallelNest, fuse
from .places import refusal
from .regions import when
from .scalars import Scalar, integer, static
from .trace import current

_ROUND_ITERATIONS = 8


class Parallel(Loop):
    """Independent iterations, shared out among the threads. Each takes effect once."""

    def __init__(
        self,
        *extents: Any,
        coalesced_width: int | None = None,
        loop_layout: Fragment | None = None,
        prefer_async: bool | None = None,
        annotations: Any = None,
    ) -> None:
        only_hints(annotations)
        if not extents:
            raise refusal("`T.Parallel` needs at least one extent")
        self.extents = [integer(extent, "the extent of a parallel loop") for extent in extents]
        if loop_layout is not None and not isinstance(loop_layout, Fragment):
            raise refusal(f"a loop's layout is a `T.Fragment`, not a {type(loop_layout).__name__}")
        self._layout = loop_layout

    def __iter__(self) -> Iterator[Any]:
        raise refusal(
            "plain Python code cannot run a `T.Parallel` loop",
            help="decorate the function with `@T.macro`, or open the loop by `with`",
        )

    @contextmanager
    def opened(self) -> Iterator[Any]:
        with self.indices() as indices:
            yield tuple(indices) if len(indices) > 1 else indices[0]

    @contextmanager
    def indices(self) -> Iterator[list[Scalar]]:
        trace = current()
        with ExitStack() as stack:
            if (nest := trace.inner.nest) is not None:
                loops = [Serial(extent) for extent in self.extents]
                indices = [stack.enter_context(loop) for loop in loops]
                nest.inner += [loop.scope.op for loop in loops if loop.is_static and loop.stop > 0]
                yield indices
                return
            shape = self._round_shape()
            starts = [
                0 if _covers(size, extent) else stack.enter_context(Serial(0, extent, size))
                for size, extent in zip(shape, self.extents, strict=True)
            ]
            variables = stack.enter_context(self._one_round(shape))
            indices = [start + i for start, i in zip(starts, variables, strict=True)]
            inside = [
                i < extent - start
                for i, start, extent, size in zip(
                    variables, starts, self.extents, shape, strict=True
                )
                if not isinstance(extent, int) or extent % size or extent < size
            ]
            with when(all_of(*inside)):
                yield indices

    def _round_shape(self) -> list[int]:
        """The static shape that one `tile.parallel` covers."""
        bounds = [_upper_bound(extent) for extent in self.extents]
        threads = len(current().inner.threads)
        known = [max(bound, 1) for bound in bounds if bound is not None]
        most = min(max(threads, 128) * MAX_UNROLLED_ITERATIONS, MAX_ON_CHIP_ELEMENTS)
        if len(known) == len(bounds) and math.prod(known) <= most:
            return known
        shape, room = [], threads * _ROUND_ITERATIONS
        for bound in reversed(bounds):
            shape.append(max(room if bound is None else min(bound, room), 1))
            room //= shape[-1]
        return shape[::-1]

    @contextmanager
    def _one_round(self, shape: list[int]) -> Iterator[list[Scalar]]:
        trace = current()
        with trace.building():
            loop = empty_parallel(shape).operation
        block = loop.regions[0].blocks[0]
        scope = trace.new_scope(loop, block, "tile.yield")
        scope.nest = ParallelNest(scope, shape, [])
        with trace.inside(scope):
            scope.nest.variables = [Scalar(int32, index) for index in block.arguments]
            yield scope.nest.variables
        fuse(scope.nest)
        if self._layout is not None:
            pinned = self._layout.for_tile(scope.nest.shape, "this loop")
            loop.attributes["layout"] = layout_attr(pinned)
        elif scope.nest.is_by_threads:
            dealt = blocked(tuple(scope.nest.shape), len(scope.threads), _ROUND_ITERATIONS)
            loop.attributes["layout"] = layout_attr(dealt.without_copies(tuple(scope.nest.shape)))


def _upper_bound(extent: Size) -> int | None:
    known: dict[int, int | None] = {}
    pending = [extent]
    while pending:
        size = pending[-1]
        if isinstance(size, int) or size.number is not None or size.operator not in ("min", "max"):
            known[id(pending.pop())] = static(size)
        elif missing := [operand for operand in size.operands if id(operand) not in known]:
            pending += missing
        else:
            bounds = [known[id(operand)] for operand in size.operands]
            found = [bound for bound in bounds if bound is not None]
            is_bounded = found and (size.operator == "min" or len(found) == len(bounds))
            extreme = min if size.operator == "min" else max
            known[id(pending.pop())] = extreme(found) if is_bounded else None
    return known[id(extent)]


def _covers(size: int, extent: Size) -> bool:
    return (bound := _upper_bound(extent)) is not None and bound <= size


@contextmanager
def each(shape: Sequence[Size], per_thread: bool = False) -> Iterator[list[Scalar]]:
    """Every position in a shape: shared out among the threads, or all of them in each thread."""
    if shape and not per_thread:
        with Parallel(*shape).indices() as indices:
            yield indices
        return
    with ExitStack() as stack:
        outer = [stack.enter_context(unroll(size)) for size in shape[:-1]]
        yield outer + [stack.enter_context(vectorized(size)) for size in shape[-1:]]
