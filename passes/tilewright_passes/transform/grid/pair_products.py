"""Lets two blocks that need the same B multiply it together."""

from __future__ import annotations

from dataclasses import replace

from mlir import ir
from mlir.dialects import arith, scf

from tilewright_ir import tile
from tilewright_ir.attributes import ROLE
from tilewright_ir.builders import constant
from tilewright_ir.diagnostics import place, remark
from tilewright_ir.shared_layout import SharedLayout
from tilewright_ir.tensor_layout import COLUMNS, INSTRUCTION_COLUMNS, LANES
from tilewright_ir.types import buffer_type, element_bytes, element_of, shape_of, space_of

from ...analysis.accumulators import webs_of
from ...analysis.buffers import label_of, root_of, swizzle_of, window_of
from ...analysis.fetches import inputs_of, uses_tensor_map
from ...analysis.mma_warp import steering, thread_uses
from ...analysis.structure import (
    Op,
    attribute,
    body,
    carries,
    definer,
    enclosing,
    ops,
    origin,
    users,
    walk,
    walk_of,
)
from ...analysis.tcgen05 import PAIR, is_tcgen05
from ...analysis.tensor_memory import Claim, pack_columns, tensor_layout
from ...analysis.tma import plan_boxes
from ...base import KernelPass
from ...edit import before, set_attribute
from ...windows import part_of

_HALF_GRAIN = 32
"""Each block's half of N is a multiple of this, which every type and layout of B allows."""


class PairProducts(KernelPass):
    """Replaces the multicast of B by `pair` products, for which each block keeps half of it.

        %b = tile.fetch %ring {multicast}          %b = tile.fetch %ring    // this rank's half
            -> !tile.shared<256x64xf16>      =>        -> !tile.shared<128x64xf16>
        tile.gemm %a, %b via "tcgen05"             tile.gemm %a, %b via "tcgen05" {pair}

    It needs the pairs of `tile-plan-walk`. A pair's instruction covers 256 rows and reads each
    half of B once, which halves that operand's shared memory and traffic. A kernel has one kind
    of tcgen05 instruction, so every product must qualify.
    """

    name = "tile-pair-products"

    def apply(self, kernel: tile.KernelOp) -> None:
        if (grid := walk_of(kernel)) is None or grid.pair_axis is None:
            return
        if not (gemms := [op for op in walk(kernel, tile.GemmOp) if is_tcgen05(op)]):
            return
        if reason := _why_not(kernel, gemms):
            text = f"each block multiplies alone, because {reason}"
            help = "multiply whole loaded tiles of 128 rows, in a loop that only accumulates"
            remark(gemms[0], "gemm", text, taken=False, help=help, cost=0.1)
            return
        for gemm in gemms:
            set_attribute(gemm, "pair")
            text = f"pairs of blocks multiply together, each with half of `{label_of(gemm.b)}`"
            remark(gemm, "gemm", text)
        halved = {root_of(gemm.b): _column_dim(gemm) for gemm in gemms}
        rings = {root_of(gemm.a) for gemm in gemms} | halved.keys()
        for fetch in (op for op in walk(kernel, tile.FetchOp) if op.ring in rings):
            if fetch.multicast:
                del fetch.attributes["multicast"]
            if fetch.ring in halved:
                _fetch_half(fetch, halved[fetch.ring])
        for ring, dim in halved.items():
            _halve(ring, dim + 1)


def _column_dim(gemm: Op) -> int:
    return 0 if gemm.transpose_b else 1


def _why_not(kernel: tile.KernelOp, gemms: list[Op]) -> str | None:
    if ROLE not in gemms[0].attributes:
        return "no warp of its own issues the products"
    if attribute(walk_of(kernel), "pair_axis") in steering(gemms).block_axes:
        return "the two blocks may not run the same products"
    sums = (tensor_layout(web.gemms[0].result) for web in webs_of(gemms))
    if pack_columns(Claim(None, layout.columns) for layout in sums)[1] > COLUMNS:
        return "their accumulators do not all fit tensor memory at once"
    by_threads, fetches = thread_uses(kernel), walk(kernel, tile.FetchOp)
    for gemm in gemms:
        (m, n), where = shape_of(gemm.result), f"the product at {place(gemm)}"
        if m % LANES or n % (PAIR * _HALF_GRAIN) or n > INSTRUCTION_COLUMNS:
            return f"{where} is {m} x {n}"
        for operand in (gemm.a, gemm.b):
            own = [op for op in fetches if space_of(operand) and op.ring == root_of(operand)]
            whole = (
                isinstance(definer(operand), tile.FetchOp) and root_of(operand) not in by_threads
            )
            if not whole or not all(map(uses_tensor_map, own)):
                return f"an operand of {where} is not a whole tile that only TMA and products use"
        if not all(op.multicast and _can_halve(op, _column_dim(gemm)) for op in own):
            return f"they cannot each fetch half of the B of {where}"
        if not _accumulates_plainly(gemm):
            return f"a branch or a mask stands in the way of {where}"
    return None


def _can_halve(fetch: Op, dim: int) -> bool:
    readers = users(fetch.result)
    if not all(
        is_tcgen05(op) and op.a != fetch.result and _column_dim(op) == dim for op in readers
    ):
        return False
    shape = tuple(n // PAIR if d == dim else n for d, n in enumerate(shape_of(fetch.result)))
    layout = SharedLayout(shape, element_bytes(fetch.result), swizzle_of(fetch.ring) or 0)
    far, near = (replace(window_of(v), shape=shape) for v in (*inputs_of(fetch), fetch.result))
    return plan_boxes(far, near, layout) is not None


def _accumulates_plainly(gemm: Op) -> bool:
    """Whether its loops alone decide if it adds, and no later pass will copy it for a mask."""
    loop = enclosing(gemm, scf.ForOp)
    if loop is not None and walk(loop, tile.ParallelOp):
        return False
    reached = [gemm.result]
    for value in reached:
        op = origin(value)
        if is_tcgen05(op):
            sources = [] if op.acc is None else [op.acc]
        else:
            sources = [v for c in carries(op) if value in c.targets for v in c.source_values]
            if sources and not (isinstance(op, scf.ForOp) and any(map(is_tcgen05, walk(op)))):
                return False
        reached += [source for source in sources if source not in reached]
    return True


def _halve(buffer: ir.Value, dim: int) -> None:
    shape = [n // PAIR if d == dim else n for d, n in enumerate(shape_of(buffer))]
    buffer.set_type(buffer_type("shared", shape, element_of(buffer)))


def _fetch_half(fetch: Op, dim: int) -> None:
    copy = ops(body(fetch))[0]
    half = shape_of(copy.source)[dim] // PAIR
    with before(fetch):
        offset = arith.muli(tile.cluster_rank(), constant(half))
        copy.operands[0] = part_of(copy.source, dim, offset, half)
    _halve(copy.target, dim)
    _halve(fetch.result, dim)
