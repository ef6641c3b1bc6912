"""Refuses parallel loops whose result depends on which thread runs which iteration."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator

from mlir import ir

from tilewright_ir import tile
from tilewright_ir.attributes import ONE_COPY
from tilewright_ir.diagnostics import KernelError, place
from tilewright_ir.types import is_scalar, layout_from, shape_of, space_of

from ...analysis.buffers import label_of, root_of
from ...analysis.effects import Access, accesses, accesses_by_root, is_effect_free, orders_memory
from ...analysis.expressions import sources
from ...analysis.structure import (
    Op,
    body,
    enclosing,
    is_defined_in,
    is_same,
    is_within,
    origin,
    threads_of,
    users,
    walk,
)
from ...analysis.uniformity import Uniformity
from ...base import KernelPass


class CheckShares(KernelPass):
    """Checks each `tile.parallel` that has no layout to say which thread runs an iteration.

    It may use no value that differs between threads. What it leaves in a local buffer is one
    thread's share of a result, which is of use only to combine with the others. It changes nothing.

    Before:

        tile.kernel @k(%x: !tile.global<32x8xi32>) threads(32) grid(1) {
          %t = tile.thread_id
          tile.parallel (%i) in [8] { tile.store %i, %x[%t, %i] : !tile.global<32x8xi32> }
        }

    After:

        error: ... share out this work, but it uses a value that differs between them
    """

    name = "tile-check-shares"

    def apply(self, kernel: tile.KernelOp) -> None:
        uniformity, locals_ = Uniformity(kernel), accesses_by_root(kernel, "local")
        for loop in filter(_is_shared_out, walk(kernel, tile.ParallelOp)):
            refuse_own_values(loop, uniformity, locals_)
            _check_filling(loop, locals_)
        for loop in walk(kernel, tile.ParallelOp):
            _check_copies(loop)
        for found in locals_.values():
            _check_uses(found)


def _check_copies(loop: tile.ParallelOp) -> None:
    if ONE_COPY not in loop.attributes:
        return
    if (named := layout_from(loop.layout).threads) != threads_of(loop).count:
        raise KernelError(
            loop.location,
            f"{threads_of(loop)} use registers of a fragment that is laid out for {named} threads",
            help="give it a `T.Fragment` for these threads, by `T.annotate_layout`",
        )


def _is_shared_out(loop: tile.ParallelOp) -> bool:
    return loop.layout is None and threads_of(loop).count > 1


def refuse_own_values(
    loop: tile.ParallelOp, uniformity: Uniformity, locals_: dict[ir.Value, list[Access]]
) -> None:
    threads = threads_of(loop)
    own: dict[ir.Value, Op] = {}
    """The values that differ by thread, and where that starts."""

    def cause(value: ir.Value) -> Op | None:
        if value in own or is_defined_in(value, loop) or not uniformity.varies(value, threads):
            return own.get(value)
        if space_of(value) != "local":
            return origin(value)
        for store in _latest_stores(locals_.get(root_of(value), []), loop):
            scalars = filter(is_scalar, store.operands)
            if any(uniformity.varies(scalar, threads) for scalar in scalars):
                return store
            if uniformity.divergent_control(store, threads) or not threads_of(store).holds(threads):
                return store
        return None

    for op in walk(loop)[1:]:
        causes = (found for found in map(cause, op.operands) if found is not None)
        source = op if isinstance(op, tile.ThreadIdOp) else next(causes, None)
        if source is None:
            continue
        if op.regions or not op.results or not is_effect_free(op):
            raise KernelError(
                op.location,
                f"{threads} share out this work, but it uses a value that differs between them",
                [f"the value comes from {place(source)}"],
                "a `T.serial` loop over the elements gives each thread all of the work",
            )
        own.update((result, source) for result in op.results if uniformity.varies(result, threads))


def _latest_stores(found: list[Access], loop: tile.ParallelOp) -> list[Op]:
    """The threads' own stores that give a local buffer the contents which `loop` only reads."""
    if any(access.writes and is_within(access.op, loop) for access in found):
        return []
    earlier = itertools.takewhile(lambda access: not is_within(access.op, loop), found)
    stores = [access.op for access in earlier if access.writes][::-1]
    stores = list(itertools.takewhile(lambda op: not enclosing(op, tile.ParallelOp), stores))
    return stores[:1] if stores and math.prod(shape_of(found[0].root)) == 1 else stores


def _only_a_share(store: Op, *notes: str) -> KernelError:
    return KernelError(
        store.location,
        f"each thread has its own `{label_of(store.buffer)}`, "
        "but runs only some iterations of a parallel loop",
        notes,
        "use `T.serial` to fill it in every thread, or a fragment or a reducer to share it out",
    )


def _check_filling(loop: tile.ParallelOp, locals_: dict[ir.Value, list[Access]]) -> None:
    inside = accesses(loop)
    stores = [a for a in inside if a.writes and not is_defined_in(a.root, loop)]
    serves_others = any(
        space_of(a.buffer) == "fragment" or (a.writes and space_of(a.buffer) != "local")
        for a in inside
    ) or any(not op.regions and orders_memory(op) for op in walk(loop))
    for store in (access for access in stores if space_of(access.buffer) == "local"):
        if all(a.writes or is_within(a.op, loop) for a in locals_[store.root]):
            continue
        positions = sources(store.op.indices, loop, lambda v: isinstance(v.owner, tile.LoadOp))
        if not serves_others or any(value in positions for value in body(loop).arguments):
            raise _only_a_share(store.op)


def _check_uses(found: list[Access]) -> None:
    """Refuses a share that is taken for the whole."""
    latest = None
    for access in found:
        op, reader = access.op, enclosing(access.op, tile.ParallelOp)
        if access.writes:
            latest = None if reader is None or not _is_shared_out(reader) else (op, reader)
        if access.writes or latest is None or is_same(reader, (writer := latest[1])):
            continue
        threads = threads_of(writer)
        if reader is None:
            is_misused = any(
                space_of(store.buffer) == "global" or not threads_of(store).holds(threads)
                for store in _stores_of(op.result)
            )
        else:
            goes_on = any(other.writes and is_within(other.op, reader) for other in found)
            is_misused = _is_shared_out(reader) and not (goes_on or _is_kept_for(reader, *latest))
        if is_misused:
            raise _only_a_share(latest[0], f"{place(op)} takes one thread's share for the whole")


def _is_kept_for(reader: tile.ParallelOp, store: tile.StoreOp, writer: tile.ParallelOp) -> bool:
    """Whether each iteration fills an array, for the same iteration of a later loop to read.

    With an iteration for each thread, two loops of one shape are shared out alike.
    """
    loads = (
        op for op in map(origin, sources([store.value], writer)) if isinstance(op, tile.LoadOp)
    )
    fills = math.prod(shape_of(store.buffer)) > 1 and all(op.buffer != store.buffer for op in loads)
    is_alike = list(reader.shape) == list(writer.shape)
    return fills and is_alike and math.prod(writer.shape) <= threads_of(writer).count


def _stores_of(value: ir.Value) -> Iterator[tile.StoreOp]:
    """Those of what one thread computes from `value`."""
    values, seen = [value], {value}
    for each in values:
        for user in users(each):
            if isinstance(user, tile.StoreOp) and user.value == each:
                yield user
            elif not user.regions and is_effect_free(user):
                values += [result for result in user.results if result not in seen]
                seen.update(user.results)
