"""TVM's `attr` scopes, and the reduction over threads that is written under one."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import tilewright.language as T
from tilewright.language.allocation import scratch
from tilewright.language.buffers import Cell, cell_of
from tilewright.language.independence import strides_along
from tilewright.language.kernels import thread_id
from tilewright.language.loops import Serial
from tilewright.language.places import refusal
from tilewright.language.regions import Region
from tilewright.language.scalars import Scalar, scalar, static
from tilewright.language.trace import collective, current
from tilewright_ir.targets import VECTOR_BYTES, WARP_THREADS

__all__ = ["attr", "comm_reducer", "tvm_thread_allreduce"]

_LEAST_COPY_BYTES = 4
_ROW_COPY = [("global", False, {-1: 1}), ("shared", True, {-1: 1})]


@dataclass(frozen=True)
class comm_reducer:
    combiner: Callable[[Any, Any], Any]
    identity: Sequence[Any]


class attr(Region):
    def __init__(self, node: Any, attr_key: str, value: Any) -> None:
        if attr_key not in ("async_scope", "reduce_scope"):
            raise refusal(f"the attribute is async_scope or reduce_scope, not {attr_key!r}")
        if attr_key == "reduce_scope" and not isinstance(node, comm_reducer):
            raise refusal("a reduce_scope needs a `T.comm_reducer`")
        self._mark = _AsyncScope() if attr_key == "async_scope" else node

    def opened(self) -> AbstractContextManager[None]:
        return current().under(self._mark)


class _AsyncScope:
    """A vectorized loop that only copies rows to shared memory starts them by `cp.async`."""

    def replace(self, loop: Serial, index: Scalar, accesses: Sequence[tuple[Cell, bool]]) -> bool:
        def strides(cell: Cell) -> dict[int, int | None]:
            """For each index that moves, counted from the end."""
            steps = enumerate(strides_along(cell, index, accesses), -len(cell.indices))
            return {axis: step for axis, step in steps if step != 0}

        moving = [(cell, writes) for cell, writes in accesses if writes or strides(cell)]
        found = [(cell.storage.space, writes, strides(cell)) for cell, writes in moving]
        stores = [op for op in loop.scope.block.operations if op.name == "tile.store"]
        if not stores or found != len(stores) * _ROW_COPY or static(loop.start) != 0:
            return False
        sources, targets = ([cell for cell, _ in moving[first::2]] for first in (0, 1))
        if not all(map(_stores_what_it_loads, stores, sources)):
            return False
        widths = [source.dtype.bytes for source in sources]
        count = math.gcd(static(loop.stop) or 1, VECTOR_BYTES // max(widths))
        if count * min(widths) < _LEAST_COPY_BYTES:
            return False
        with current().inside(loop.scope):
            for store, source, target in zip(stores, sources, targets, strict=True):
                store.erase()
                T.ptx_cp_async(target, source, count)
        with current().before(loop.scope):
            loop.scope.op.operands[2] = T.cast(count, loop.dtype).value
        return True


def _stores_what_it_loads(store: Any, source: Cell) -> bool:
    load = store.operands[0].owner
    return getattr(load, "name", "") == "tile.load" and load.operands[0] == source.storage.value


def tvm_thread_allreduce(count: Any, *operands: Any, dtype: object = None) -> None:
    """Takes a value, a condition, a place for the result and the thread indices to reduce over."""
    trace = collective("`T.tvm_thread_allreduce`")
    if (reducer := trace.innermost(comm_reducer)) is None:
        raise refusal('this belongs under `with T.attr(T.comm_reducer(...), "reduce_scope", 0)`')
    if static(count) != 1 or len(operands) < 4:
        raise refusal("this reduces one value over one or more thread indices")
    value, condition, result, *indices = operands
    cell, extents = cell_of(result, "the result"), T.get_thread_extents()
    total = T.cast(T.Select(condition, value, reducer.identity[0]), cell.dtype)

    def combine(left: Scalar, right: Scalar) -> Scalar:
        return T.cast(reducer.combiner(left, right), cell.dtype)

    for axis in sorted(set(map(_axis_of, indices))):
        total = _over_threads(total, combine, math.prod(extents[:axis]), extents[axis])
    cell.write(total)


def _axis_of(index: Any) -> int:
    for axis, binding in enumerate(T.get_thread_bindings()):
        if binding.linear == scalar(index).linear:
            return axis
    raise refusal("threads are reduced over an index from `T.get_thread_binding`")


def _over_threads(
    total: Scalar, combine: Callable[[Scalar, Scalar], Scalar], stride: int, extent: int
) -> Scalar:
    """Among the `extent` threads that lie `stride` apart: by shuffles, then in shared memory."""
    while extent % 2 == 0 and WARP_THREADS % (2 * stride) == 0:
        total = combine(total, T.shfl_xor(total, stride))
        stride, extent = 2 * stride, extent // 2
    if extent == 1:
        return total
    thread = thread_id()
    parts = scratch("shared", len(current().launch.scope.threads), total.dtype, "partial results")
    parts[thread] = total
    first = thread - thread // stride % extent * stride
    running = T.alloc_var(total.dtype, parts[first])
    with T.unroll(1, extent) as number:
        running.write(combine(running.read(), parts[first + number * stride]))
    return running.read()
