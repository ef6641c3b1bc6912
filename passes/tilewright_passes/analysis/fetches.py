"""What a `tile.fetch` reads, and what it takes to fill its slot."""

from __future__ import annotations

import math

from mlir import ir

from tilewright_ir import tile
from tilewright_ir.attributes import STAGES
from tilewright_ir.types import element_bytes, shape_of

from .buffers import is_ring, root_of, shared_layout, views_of
from .effects import Access, own_accesses
from .structure import Op, ancestors, attribute, body, enclosing, kernel_of, ops, users, walk


def pipelined_loop(op: Op) -> Op | None:
    """The nearest one around it."""
    return next((outer for outer in ancestors(op) if STAGES in outer.attributes), None)


def stages_of(op: Op) -> int:
    loop = pipelined_loop(op)
    return 0 if loop is None else int(attribute(loop, STAGES))


def is_filling(op: Op) -> bool:
    """Whether it is part of a fetch, and so no statement of the threads around that."""
    return enclosing(op, tile.FetchOp) is not None


def counters_of(loop: tile.ParallelOp) -> list[ir.Value]:
    return list(body(loop).arguments)[: len(loop.shape)]


def inputs_of(*statements: Op) -> list[ir.Value]:
    """The values that a fetch, or any statements, take from outside. A fetch's ring is none."""
    inner = [op for statement in statements for op in walk(statement)]
    own = {value for op in inner for value in op.results}
    own.update(v for op in inner for r in op.regions for block in r.blocks for v in block.arguments)
    used = (value for op in inner if not isinstance(op, tile.FetchOp) for value in op.operands)
    return [value for value in dict.fromkeys(used) if value not in own]


def uses_tensor_map(fetch: tile.FetchOp) -> bool:
    """Whether it is one copy of the whole slot by a tensor map, which blocks can share or split."""
    first, *others = ops(body(fetch))
    return isinstance(first, tile.CopyOp) and attribute(first, "via") == "tma" and len(others) == 1


def by_threads(fetch: tile.FetchOp) -> bool:
    """Whether threads move some of its elements, as opposed to one of them starting TMA."""
    movers = walk(fetch, tile.CopyOp | tile.ParallelOp)
    return any(attribute(op, "via", "threads") == "threads" for op in movers)


def size_bytes(fetch: tile.FetchOp) -> int:
    return math.prod(shape_of(fetch.result)) * element_bytes(fetch.result)


def streaming_bytes(kernel: tile.KernelOp) -> int:
    """The size of the rings whose fills, once started, L2 is told to give up first."""
    starts = walk(kernel, tile.TmaLoadOp | tile.AsyncMoveOp)
    roots = {root_of(op.target) for op in starts if attribute(op, "evict") == "first"}
    return sum(shared_layout(root).size_bytes for root in roots if is_ring(root))


def owes_proxy_fence(ring: ir.Value) -> bool:
    """Whether threads fill it, and the tensor cores or TMA use it.

    Those who fill do not wait for their copies, so the fence follows the users' wait.
    """
    fills, uses = _accesses_to(ring)
    return any(not a.is_async_proxy for a in fills) and any(a.is_async_proxy for a in uses)


def can_fence_refills(ring: ir.Value) -> bool:
    """Whether TMA overwrites what threads have read, and a producer is the one to fence that.

    A fence holds up a thread that has copies of its own under way.
    """
    fills, uses = _accesses_to(ring)
    reads = [access for access in uses if not access.writes and not access.is_async_proxy]
    if not fills or not reads:
        return False
    return not any(map(by_threads, walk(kernel_of(fills[0].op), tile.FetchOp)))


def _accesses_to(ring: ir.Value) -> tuple[list[Access], list[Access]]:
    """Those that fill its slots, and the others."""
    uses = (op for view in views_of(ring) for op in users(view) if not isinstance(op, tile.FetchOp))
    found = [access for op in uses for access in own_accesses(op) if access.root == ring]
    return [a for a in found if is_filling(a.op)], [a for a in found if not is_filling(a.op)]
