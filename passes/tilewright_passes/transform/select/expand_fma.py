"""Products that no tensor core takes become loops of fused multiply-adds."""

from __future__ import annotations

from mlir import ir
from mlir.dialects import arith, math, scf

from tilewright_ir import tile
from tilewright_ir.builders import constant, empty_parallel
from tilewright_ir.layout import Layout
from tilewright_ir.types import element_of, layout_of, shape_of, tile_type

from ...analysis.fma import plan_fma
from ...analysis.structure import attribute, body, walk
from ...base import KernelPass
from ...edit import before, replace
from ...windows import part_of
from .select_gemms import converted


class ExpandFma(KernelPass):
    """Turns each `tile.gemm` via `fma` into a loop along K. It needs layouts.

    ```mlir
    %d = tile.gemm %a, %b into %c       %d = scf.for %k step 4 iter_args(%sums = %c) {
        via "fma"                  ->     %a0, ... = tile.unstack (tile.read %a[0, %k])
                                          %b0, ... = tile.unstack (tile.read %b[%k, 0])
                                          tile.parallel { %sums[i, j] + %a0[i] * %b0[j] + ... }
                                        }
    ```
    """

    name = "tile-expand-fma"

    def apply(self, kernel: tile.KernelOp) -> None:
        for gemm in walk(kernel, tile.GemmOp):
            if attribute(gemm, "via") == "fma":
                with before(gemm), gemm.location:
                    result = _product(gemm)
                replace(gemm, [result])


def _product(gemm: tile.GemmOp) -> ir.Value:
    plan, a_dim, b_dim = plan_fma(gemm), int(not gemm.transpose_a), int(gemm.transpose_b)
    bounds = [constant(bound) for bound in (0, shape_of(gemm.a)[a_dim], plan.k_step)]
    steps = scf.ForOp(*bounds, [_start(gemm)])
    with ir.InsertionPoint(steps.body):
        k, sums = steps.body.arguments
        left = _vectors(part_of(gemm.a, a_dim, k, plan.k_step), a_dim, plan.a_layout)
        right = _vectors(part_of(gemm.b, b_dim, k, plan.k_step), b_dim, plan.b_layout)
        loop = _over(sums, [(each, (0,)) for each in left] + [(each, (1,)) for each in right])
        scf.YieldOp(list(loop.results))
    total, *numbers = list(body(loop).arguments)[2:]
    with ir.InsertionPoint(body(loop)):
        for x, y in zip(numbers[: plan.k_step], numbers[plan.k_step :], strict=True):
            x = converted(x, total.type, bool(gemm.unsigned_a))
            y = converted(y, total.type, bool(gemm.unsigned_b))
            is_float = isinstance(total.type, ir.FloatType)
            total = math.fma(x, y, total) if is_float else arith.addi(arith.muli(x, y), total)
        tile.yield_([total])
    return steps.results[0]


def _start(gemm: tile.GemmOp) -> ir.Value:
    zero = constant(0, element_of(gemm.result))
    if gemm.acc is None:
        return tile.splat(gemm.result.type, zero)
    if gemm.keep is None:
        return gemm.acc
    loop = _over(gemm.acc, [])
    with ir.InsertionPoint(body(loop)):
        tile.yield_([arith.select(gemm.keep, body(loop).arguments[2], zero)])
    return loop.results[0]


def _over(sums: ir.Value, others: list[tuple[ir.Value, tuple[int, ...]]]) -> tile.ParallelOp:
    inputs = [(sums, (0, 1)), *others]
    return empty_parallel(shape_of(sums), inputs, [(sums.type, (0, 1))], layout_of(sums))


def _vectors(part: ir.Value, k_dim: int, layout: Layout) -> list[ir.Value]:
    """Reads it, as one vector for each position along K."""
    shape, element = shape_of(part), element_of(part)
    whole = tile.read(tile_type(shape, element, layout), part)
    kind = tile_type([shape[1 - k_dim]], element, layout.project((1 - k_dim,)))
    return list(tile.UnstackOp([kind] * shape[k_dim], whole, k_dim).results)
