"""How threads cover a `tile.gemm` that no tensor core takes.

Each has some rows of some columns. It loads those of A and B for a few steps of K, and each number
then serves a whole column or row of its sums.
"""

from __future__ import annotations

import math

from tilewright_ir import tile
from tilewright_ir.layout import Digit, Layout
from tilewright_ir.targets import VECTOR_BYTES
from tilewright_ir.types import element_bytes, shape_of

from ..records import record
from .conversions import WORD_BYTES
from .mma import shares
from .structure import threads_of

_LANES_DOWN, _LANES_ACROSS = 4, 8
"""A warp's. Eight neighbouring rows of a swizzled buffer lie in different banks."""


@record
class FmaPlan:
    k_step: int
    threads_m: int
    threads_n: int
    result_layout: Layout
    a_layout: Layout
    """Of one step, as is that of B."""
    b_layout: Layout


def plan_fma(gemm: tile.GemmOp) -> FmaPlan:
    """The fewest products and loads for each thread, padding included."""
    (m, n), k = shape_of(gemm.result), shape_of(gemm.a)[0 if gemm.transpose_a else 1]
    widest = VECTOR_BYTES // max(element_bytes(gemm.a), element_bytes(gemm.b), WORD_BYTES)

    def cost(share: tuple[int, int, int]) -> tuple[int, ...]:
        rows, columns = -(-m // share[0]), -(-n // share[1])
        return rows * columns + rows + columns, -share[2], share[0]

    down, across, copies = min(shares(threads_of(gemm).count), key=cost)
    rows, lanes_m, rest_m = _along(0, m, down, _LANES_DOWN, widest if gemm.transpose_a else 1)
    run_n = 1 if gemm.transpose_b else widest
    columns, lanes_n, rest_n = _along(1, n, across, _LANES_ACROSS, run_n)
    result = Layout.of([*columns, *rows], [lanes_n, lanes_m, rest_n, rest_m, Digit(copies)])
    step = math.gcd(k, widest)
    a = _operand(result, 0, step, int(not gemm.transpose_a))
    return FmaPlan(step, down, across, result, a, _operand(result, 1, step, int(gemm.transpose_b)))


def _along(
    dim: int, size: int, threads: int, lanes: int, run: int
) -> tuple[list[Digit], Digit, Digit]:
    """The digits of registers, of lanes and of the other threads, along one dimension."""
    held, lanes = -(-size // threads), math.gcd(threads, lanes)
    run = math.gcd(run, held, size)
    registers = [Digit(run, dim, 1), Digit(held // run, dim, run * threads)]
    return registers, Digit(lanes, dim, run), Digit(threads // lanes, dim, run * lanes)


def _operand(result: Layout, dim: int, step: int, k_dim: int) -> Layout:
    own, along_k = result.project((dim, -1) if k_dim else (-1, dim)), [Digit(step, k_dim, 1)]
    registers = [*along_k, *own.register_digits] if k_dim else [*own.register_digits, *along_k]
    return Layout.of(registers, own.thread_digits)
