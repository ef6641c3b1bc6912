"""Sends computed tiles to memory whole, and by the shortest way."""

from __future__ import annotations

from typing import NamedTuple

from mlir import ir

from tilewright_ir import tile
from tilewright_ir.attributes import MAY_ALIAS
from tilewright_ir.builders import empty_parallel
from tilewright_ir.diagnostics import remark
from tilewright_ir.linear import Int
from tilewright_ir.targets import MAX_THREAD_REGISTERS
from tilewright_ir.types import (
    buffer_type,
    element_bytes,
    element_of,
    integer,
    shape_of,
    space_of,
    tile_type,
)

from ...analysis.affine import Bounds, build
from ...analysis.buffers import label_of, root_of
from ...analysis.code_size import points_held
from ...analysis.effects import accesses, effects_within
from ...analysis.slices import product_tiles
from ...analysis.structure import (
    Op,
    block_of,
    body,
    following,
    is_defined_in,
    kernel_of,
    ops,
    terminator,
    threads_of,
    users,
    walk,
)
from ...analysis.uniformity import Uniformity
from ...base import KernelPass
from ...edit import (
    after,
    before,
    clone,
    erase_dead,
    is_unused,
    rebuilt,
    replace,
    set_yield,
)


class _Store(NamedTuple):
    """An op that stores each element of a window."""

    op: Op
    start: list[Int]
    dims: list[int]
    order: list[int]
    """The loop's dimension for each of the window's."""


class ForwardStores(KernelPass):
    """Makes whole-tile writes of a loop's stores, and lets a product skip a stop in shared memory.

    A `tile.parallel` that stores or adds each element of a product to a window yields a tile
    instead, which `stmatrix` and TMA can then move. So does one that computes a gemm's A:

        tile.parallel ins(%x = %d[i, j]) {        %t = tile.parallel ... { tile.yield %x }
          tile.store %x, %buffer[i, j]      ->    tile.write %t to %buffer
        }

    If the rows of a product are scattered, the stores get a loop of their own, for a wider layout.

    A product goes straight to global memory if a shared buffer only passes it on.
    `tile-stage-writes` then stages it in small pieces for each warp, which needs a fraction of the
    memory and no barrier. A copy whose instructions the author chose stays, and so does that of
    a transposed product.
    """

    name = "tile-forward-stores"

    def apply(self, kernel: tile.KernelOp) -> None:
        products, bounds, uniformity = product_tiles(kernel), Bounds(), Uniformity(kernel)
        if not products:
            return
        loops = [op for op in walk(kernel, tile.ParallelOp) if len(op.shape) == 2]
        plans = [(loop, _window_stores(loop, products, bounds, uniformity)) for loop in loops]
        for loop, stores in plans:
            if stores:
                _lift(loop, stores)
            elif (store := _narrowing_scatter(loop, products)) is not None:
                _store_apart(loop, store)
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
        and not _is_transposed(write.value, products)
    )


def _is_transposed(value: ir.Value, products: set[ir.Value]) -> bool:
    """A thread then holds no neighbours in a row, and only `stmatrix` stores it well."""
    if not isinstance(loop := value.owner, tile.ParallelOp):
        return False
    orders = dict(zip([*loop.inputs, *loop.results], map(list, loop.maps), strict=True))
    return any(orders[v] == orders[value][::-1] for v in loop.inputs if v in products)


def _candidates(loop: tile.ParallelOp, products: set[ir.Value]) -> list[Op]:
    """The stores and additions that may gain as whole tiles, and can wait for the loop's end."""
    found = []
    for op in ops(body(loop)):
        adds = isinstance(op, tile.AtomicOp) and op.kind.value == "add" and op.order is None
        if isinstance(op, tile.StoreOp) or (adds and is_unused(op.result)):
            found.append(op)
    if not found or effects_within(loop):
        return []
    touched = accesses(loop, "global", "shared")
    roots, may_alias = [a.root for a in touched], MAY_ALIAS in kernel_of(loop).attributes
    shape, taken = tuple(loop.shape), {shape_of(v) for v in loop.inputs if v in products}

    def gains(op: Op) -> bool:
        if space_of(op.buffer) == "global":
            return shape in taken and not may_alias
        if space_of(op.buffer) != "shared" or isinstance(op, tile.AtomicOp):
            return False
        # What comes from global memory is better fetched ahead.
        is_computed = all(space_of(root) == "shared" for root in roots)
        is_operand = any(gemm.a == op.buffer for gemm in users(op.buffer, tile.GemmOp))
        fits = points_held(loop) <= MAX_THREAD_REGISTERS
        return shape in taken or shape[::-1] in taken or (is_operand and is_computed and fits)

    return [
        op
        for op in filter(gains, found)
        if op.buffer == root_of(op.buffer)
        and roots.count(op.buffer) == 1 + isinstance(op, tile.AtomicOp)
    ]


def _window_stores(
    loop: tile.ParallelOp, products: set[ir.Value], bounds: Bounds, uniformity: Uniformity
) -> list[_Store]:
    found = []
    for op in _candidates(loop, products):
        parts = [bounds.form(i).split(lambda v: is_defined_in(v, loop)) for i in op.indices]
        moving = {dim: dict(inside.terms) for dim, (inside, _) in enumerate(parts) if inside.terms}
        steps = [{variable: 1} for variable in list(body(loop).arguments)[:2]]
        # Only `stmatrix` can transpose.
        orders = [[0, 1], [1, 0]] if space_of(op.buffer) == "shared" else [[0, 1]]
        order = next((o for o in orders if list(moving.values()) == [steps[d] for d in o]), None)
        if order is None or any(index.type.width != 32 for index in op.indices):
            continue
        start = [outside for _, outside in parts]
        if not any(uniformity.varies(v, threads_of(loop)) for form in start for v in form.terms):
            found.append(_Store(op, start, list(moving), order))
    return found


def _narrowing_scatter(loop: tile.ParallelOp, products: set[ir.Value]) -> Op | None:
    """The loop's only effect, if that is to store a product in a narrower type to global memory."""
    written = [access.op for access in accesses(loop) if access.writes]
    if loop.results or loop.layout is not None or len(written) != 1:
        return None
    (store,), widest = written, max(map(element_bytes, loop.inputs), default=0)
    if not isinstance(store, tile.StoreOp) or space_of(store.buffer) != "global":
        return None
    return store if element_bytes(store.buffer) < widest and _candidates(loop, products) else None


def _store_apart(loop: tile.ParallelOp, store: Op) -> None:
    """A second loop can have a layout with wider stores, for a conversion of the narrow tile."""
    count = len(loop.inputs)
    with before(loop):
        inputs = list(zip(loop.inputs, loop.maps, strict=True))
        result = tile_type(list(loop.shape), store.value.type), [0, 1]
        first = empty_parallel(list(loop.shape), inputs, [result])
        with ir.InsertionPoint(body(first)):
            values = dict(zip(body(loop).arguments, body(first).arguments, strict=True))
            for op in ops(body(loop))[: ops(body(loop)).index(store)]:
                clone(op, values)
            tile.yield_([values.get(store.value, store.value)])
        store.operands[0] = body(loop).add_argument(store.value.type, store.location)
    erase_dead(loop)
    inputs.append((first.results[0], [0, 1]))
    for number in reversed(range(count)):
        if is_unused(body(loop).arguments[2 + number]):
            body(loop).erase_argument(2 + number)
            del inputs[number]
    second = rebuilt(loop, [value for value, _ in inputs], [])
    maps = [ir.DenseI64ArrayAttr.get(list(dims)) for _, dims in inputs]
    second.attributes["maps"] = ir.ArrayAttr.get(maps)
    loop.erase()


def _lift(loop: tile.ParallelOp, found: list[_Store]) -> None:
    values = [op.value if isinstance(op, tile.StoreOp) else op.values[0] for op, *_ in found]
    shapes = [[loop.shape[dim] for dim in store.order] for store in found]
    count, types = len(loop.results), map(tile_type, shapes, (value.type for value in values))
    set_yield(body(loop), [*terminator(body(loop)).operands, *values])
    new = rebuilt(loop, list(loop.operands), [*(result.type for result in loop.results), *types])
    maps = [ir.DenseI64ArrayAttr.get(store.order) for store in found]
    new.attributes["maps"] = ir.ArrayAttr.get([*loop.maps, *maps])
    replace(loop, list(new.results)[:count])
    for (op, start, dims, _), result in zip(found, list(new.results)[count:], strict=True):
        target, space = op.buffer, space_of(op.buffer)
        assert space is not None
        with after(new), op.location:
            is_whole = shape_of(target) == shape_of(result) and start == [Int()] * 2
            if space == "global" or not is_whole:
                kind = buffer_type(space, shape_of(result), element_of(result))
                target = tile.slice(
                    kind, target, [build(form, integer(32)) for form in start], dims
                )
            tile.write(result, target, accumulate=isinstance(op, tile.AtomicOp))
        op.erase()
