"""Removes a hand-written stop in shared memory from a product's way out."""

from __future__ import annotations

from dataclasses import dataclass

from mlir import ir

from tilewright_ir import tile
from tilewright_ir.diagnostics import remark
from tilewright_ir.linear import Int
from tilewright_ir.types import buffer_type, element_of, integer, shape_of, space_of, tile_type

from ...analysis.affine import Bounds, build
from ...analysis.buffers import label_of, root_of
from ...analysis.effects import accesses, scheduled_by_hand
from ...analysis.slices import product_tiles
from ...analysis.structure import (
    Op,
    block_of,
    body,
    is_defined_in,
    ops,
    terminator,
    threads_of,
    users,
    walk,
)
from ...analysis.uniformity import Uniformity
from ...base import KernelPass
from ...edit import after, before, following, is_unused, rebuilt, replace, set_yield

_Store = tuple[Op, list[Int], list[int]]
"""An op that stores element `(i, j)` of a window, with the window's start and dimensions."""


@dataclass(frozen=True)
class ForwardStores(KernelPass):
    """Writes a product straight to global memory if a shared buffer only passes it on.

    `tile-stage-writes` then stages it in small pieces for each warp, which needs a fraction of the
    memory and no barrier. A copy whose instructions the author chose stays. A `tile.parallel` that
    stores or adds each element of a product to a window yields a tile instead, for the same end.
    """

    name = "tile-forward-stores"

    def apply(self, kernel: tile.KernelOp) -> None:
        if scheduled_by_hand(kernel):
            return
        if "tile.may_alias" not in kernel.attributes:
            products, bounds, uniformity = product_tiles(kernel), Bounds(), Uniformity(kernel)
            loops = [op for op in walk(kernel, tile.ParallelOp) if _covers_one_of(op, products)]
            plans = [(loop, _window_stores(loop, bounds, uniformity)) for loop in loops]
            for loop, stores in plans:
                if stores:
                    _lift(loop, stores)
        products = product_tiles(kernel)
        for alloc in walk(kernel, tile.AllocOp):
            uses = users(alloc.result) if space_of(alloc.result) == "shared" else []
            writes = [op for op in uses if isinstance(op, tile.WriteOp)]
            copies = [op for op in uses if isinstance(op, tile.CopyOp)]
            if (
                len(uses) == 2
                and writes
                and copies
                and _only_passes_on(writes[0], copies[0], products)
            ):
                name = label_of(alloc.result)
                remark(copies[0], "copy", f"the tile goes out from registers, without `{name}`")
                with before(copies[0]):
                    tile.write(writes[0].value, copies[0].target)
                for op in (*uses, alloc):
                    op.erase()


def _only_passes_on(write: Op, copy: Op, products: set[ir.Value]) -> bool:
    return (
        not write.accumulate
        and copy.via is None
        and space_of(copy.target) == "global"
        and block_of(copy) == block_of(write)
        and write.value in products
        and copy in following(write)
    )


def _covers_one_of(loop: tile.ParallelOp, tiles: set[ir.Value]) -> bool:
    shape = tuple(loop.shape)
    return len(shape) == 2 and any(v in tiles and shape_of(v) == shape for v in loop.inputs)


def _window_stores(loop: tile.ParallelOp, bounds: Bounds, uniformity: Uniformity) -> list[_Store]:
    found, roots = [], [access.root for access in accesses(loop, "global")]
    for op in ops(body(loop)):
        adds = isinstance(op, tile.AtomicOp) and op.kind.value == "add" and op.order is None
        if not isinstance(op, tile.StoreOp) and not (adds and is_unused(op.result)):
            continue
        if op.buffer != root_of(op.buffer) or roots.count(op.buffer) != 1 + adds:
            continue
        parts = [bounds.form(i).split(lambda v: is_defined_in(v, loop)) for i in op.indices]
        moving = {dim: dict(inside.terms) for dim, (inside, _) in enumerate(parts) if inside.terms}
        steps = [{variable: 1} for variable in list(body(loop).arguments)[:2]]
        if list(moving.values()) != steps or any(i.type.width != 32 for i in op.indices):
            continue
        start = [outside for _, outside in parts]
        if not any(uniformity.varies(v, threads_of(loop)) for form in start for v in form.terms):
            found.append((op, start, list(moving)))
    return found


def _lift(loop: tile.ParallelOp, found: list[_Store]) -> None:
    shape = list(loop.shape)
    values = [op.value if isinstance(op, tile.StoreOp) else op.values[0] for op, _, _ in found]
    count, types = len(loop.results), [tile_type(shape, value.type) for value in values]
    set_yield(body(loop), [*terminator(body(loop)).operands, *values])
    new = rebuilt(loop, list(loop.operands), [*(result.type for result in loop.results), *types])
    whole = [ir.DenseI64ArrayAttr.get([0, 1])] * len(found)
    new.attributes["maps"] = ir.ArrayAttr.get([*loop.maps, *whole])
    replace(loop, list(new.results)[:count])
    for (op, start, dims), result in zip(found, list(new.results)[count:], strict=True):
        with after(new), op.location:
            indices = [build(form, integer(32)) for form in start]
            kind = buffer_type("global", shape, element_of(result))
            target = tile.slice(kind, op.buffer, indices, dims)
            tile.write(result, target, accumulate=isinstance(op, tile.AtomicOp))
        op.erase()
