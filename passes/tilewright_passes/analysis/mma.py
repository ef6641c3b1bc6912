"""How warps and tensor-core instructions cover a `tile.gemm`.

`wgmma` and `mma.sync` hold their tiles alike. A warp has 16 rows at a time, and four neighbouring
warps make the 64 rows of a wgmma. Warp `w` is number `w % warps_m` down the rows and
`w // warps_m % warps_n` across the columns; any further warps repeat the work.
"""

from __future__ import annotations

from collections.abc import Iterator

from mlir import ir

from tilewright_ir import tile
from tilewright_ir.layout import Digit, Layout
from tilewright_ir.targets import (
    REGISTERS_PER_SM,
    WARP_THREADS,
    WARPGROUP_THREADS,
    WGMMA_MAX_COLUMNS,
    WGMMA_ROWS,
    in_register_grains,
)
from tilewright_ir.types import element_bytes, element_of, is_tile, shape_of

from ..records import record
from .structure import attribute, threads_of

STEP_BYTES = 32
"""One instruction consumes this much of K."""
WARP_ROWS = 16
COLUMN_GRAIN = 8
ACCUMULATOR_LANES = (Digit(4, 1, 2), Digit(8, 0, 1))
AROUND_WGMMA = 30
"""The registers that one wgmma needs besides its sums."""


@record
class MmaPlan:
    m: int
    n: int
    k: int
    element_bytes: int
    transpose_a: bool
    transpose_b: bool
    warps_m: int
    warps_n: int
    copies: int
    instruction_n: int

    @property
    def instruction_k(self) -> int:
        return STEP_BYTES // self.element_bytes

    @property
    def k_steps(self) -> int:
        return -(-self.k // self.instruction_k)

    @property
    def m_repeats(self) -> int:
        """Repeat `r` of a warp lies `r * 16 * warps_m` rows further down."""
        return -(-self.m // (WARP_ROWS * self.warps_m))

    @property
    def warp_columns(self) -> int:
        """The neighbouring columns that one warp has, padding included."""
        return -(-self.n // (COLUMN_GRAIN * self.warps_n)) * COLUMN_GRAIN

    @property
    def n_repeats(self) -> int:
        return self.warp_columns // self.instruction_n

    @property
    def a_is_k_major(self) -> bool:
        return not self.transpose_a

    @property
    def b_is_k_major(self) -> bool:
        return self.transpose_b

    @property
    def result_layout(self) -> Layout:
        """Registers run through one instruction's, then the column and the row repeats."""
        registers = [Digit(2, 1, 1), Digit(2, 0, 8), Digit(self.warp_columns // 8, 1, 8)]
        threads = [Digit(4, 1, 2), Digit(8, 0, 1), Digit(self.warps_m, 0, WARP_ROWS)]
        return Layout.of(
            [*registers, self._row_repeats],
            [*threads, Digit(self.warps_n, 1, self.warp_columns), Digit(self.copies)],
        )

    @property
    def a_layout(self) -> Layout:
        """Registers run through one instruction's, then the K steps and the row repeats."""
        word = 4 // self.element_bytes
        registers = [Digit(word, 1, 1), Digit(2, 0, 8), Digit(2 * self.k_steps, 1, 4 * word)]
        threads = [Digit(4, 1, word), Digit(8, 0, 1), Digit(self.warps_m, 0, WARP_ROWS)]
        layout = Layout.of(
            [*registers, self._row_repeats], [*threads, Digit(self.warps_n * self.copies)]
        )
        return layout.project((1, 0)) if self.transpose_a else layout

    @property
    def b_layout(self) -> Layout:
        """For `mma.sync`: one instruction's registers, then the K steps and the column repeats."""
        word = 4 // self.element_bytes
        registers = [Digit(word, 0, 1), Digit(2 * self.k_steps, 0, 4 * word)]
        threads = [Digit(4, 0, word), Digit(8, 1, 1), Digit(self.warps_m)]
        layout = Layout.of(
            [*registers, Digit(self.warp_columns // 8, 1, 8)],
            [*threads, Digit(self.warps_n, 1, self.warp_columns), Digit(self.copies)],
        )
        return layout.project((1, 0)) if self.transpose_b else layout

    @property
    def _row_repeats(self) -> Digit:
        return Digit(self.m_repeats, 0, WARP_ROWS * self.warps_m)


def plan_mma(gemm: tile.GemmOp) -> MmaPlan:
    """The plan of a gemm whose `via` has been chosen."""
    plan = plan_wgmma(gemm) if gemm.via.value == "wgmma" else plan_mma_sync(gemm)
    assert plan is not None, "tile-select-gemms checks the shape"
    return plan


def plan_wgmma(gemm: tile.GemmOp) -> MmaPlan | None:
    """None unless whole instructions tile it, with work for every warpgroup."""
    m, n = shape_of(gemm.result)
    integers = isinstance(element_of(gemm.a), ir.IntegerType)
    # Columns of an N-major B must start and end on the narrowest swizzle span.
    grain = COLUMN_GRAIN if gemm.transpose_b else STEP_BYTES // element_bytes(gemm.b)
    plans = []
    for down, across, copies in shares(threads_of(gemm).count // WARPGROUP_THREADS):
        if m % (WGMMA_ROWS * down) or n % (grain * across) or copies > 1:
            continue
        widths = range(_widest_wgmma(gemm) // grain * grain, 0, -grain)
        legal = (w for w in widths if not (integers and w > 24 and w % 16))
        width = next(w for w in legal if n // across % w == 0)
        plans.append(_plan(gemm, 4 * down, across, 1, width))
    by_columns = attribute(gemm, "policy") == "columns"
    return max(plans, key=lambda p: p.warps_n if by_columns else p.warps_m, default=None)


def _widest_wgmma(gemm: tile.GemmOp) -> int:
    """`ptxas` can spill around an instruction, but its sums must fit a thread's registers."""
    registers = in_register_grains(REGISTERS_PER_SM // threads_of(gemm).last)
    return min(WGMMA_MAX_COLUMNS, 2 * (registers - AROUND_WGMMA))


def plan_mma_sync(gemm: tile.GemmOp) -> MmaPlan:
    """The least work for each warp, padding included; then as the policy asks."""
    policy = attribute(gemm, "policy", "square")

    def cost(plan: MmaPlan) -> tuple[int, ...]:
        rows, columns = plan.m_repeats * WARP_ROWS, plan.warp_columns
        if policy == "columns":
            return rows * columns, columns, -plan.copies
        if policy == "rows" or is_tile(gemm.a):
            return rows * columns, rows, -plan.copies
        return rows * columns, rows + columns, rows, -plan.copies

    splits = shares(threads_of(gemm).count // WARP_THREADS)
    return min((_plan(gemm, *share, COLUMN_GRAIN) for share in splits), key=cost)


def shares(count: int) -> Iterator[tuple[int, int, int]]:
    """Each way to set that many workers down and across, with the copies that are left."""
    for down in range(1, count + 1):
        for across in range(1, count // down + 1):
            if count % (down * across) == 0:
                yield down, across, count // (down * across)


def _plan(gemm: tile.GemmOp, warps_m: int, warps_n: int, copies: int, width: int) -> MmaPlan:
    m, n = shape_of(gemm.result)
    k = shape_of(gemm.a)[0 if gemm.transpose_a else 1]
    flips = bool(gemm.transpose_a), bool(gemm.transpose_b)
    return MmaPlan(m, n, k, element_bytes(gemm.a), *flips, warps_m, warps_n, copies, width)
