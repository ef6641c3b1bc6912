"""Products of runs of rows, each with a matrix of its own.

A kernel first lists the tiles of rows. Each entry of that list is a matrix's number, the tile's
first row and its run's end. One more entry has the number of tiles, and the end of the last run.
"""

import tilewright as tw
import tilewright.language as T

from .activations import GATES, finish
from .common import FAST_MATH, allow_dependent_launch, any_array, declared, named
from .factors import Factors, flipped
from .sums import by_columns, plain_sum, promoted_sum

_AT_ONCE = 256
_PANEL_ROWS = 1024


@T.macro
def each_run(sizes, rows, height, keep):
    """Calls `keep(group, first_row, end, first_tile)` in some thread, and gives both totals.

    It needs a block of `_AT_ONCE` threads.
    """
    row_sums = T.alloc_shared((_AT_ONCE,), "int64")
    tile_sums = T.alloc_shared((_AT_ONCE,), "int32")
    thread, row_total, tile_total = T.get_thread_binding(), T.int64(0), 0
    for start in T.serial(0, sizes.shape[0], _AT_ONCE):
        row_sums[thread] = size = T.int64(T.clamp(sizes[start + thread], 0, rows))
        T.cumsum(row_sums)
        first, end = (T.int32(T.min(row_total + row_sums[thread] - n, rows)) for n in (size, 0))
        tile_sums[thread] = count = T.ceildiv(end - first, height)
        T.cumsum(tile_sums)
        keep(start + thread, first, end, tile_total + tile_sums[thread] - count)
        row_total += row_sums[_AT_ONCE - 1]
        tile_total += tile_sums[_AT_ONCE - 1]
    return tile_total, T.int32(T.min(row_total, rows))


@T.macro
def list_run(listed, height, group, first, end, first_tile):
    for tile in T.serial(T.ceildiv(end - first, height)):
        for n, value in enumerate((group, first + tile * height, end)):
            listed[first_tile + tile, n] = value


@T.macro
def multiply_runs(listed, a, b, scales, tiles, blocks, form, store, sources=None):
    """Starts the kernel of the products. `form` is `transpose_b` and the activation.

    `store(acc, at, row, end, column)` takes each tile of the result, or band of one. Blocks walk
    the tiles in panels, and neighbours have the same rows.
    """
    transpose_b, activation = form
    parts, panel = 2 if activation in GATES else 1, _PANEL_ROWS // tiles.m
    depth, columns = flipped(*b.shape[1:], transpose_b)
    N, width = columns // parts, tiles.n // parts
    pairs = T.ceildiv(N, 2 * width)
    with T.Kernel(blocks, threads=tiles.threads) as block:
        allow_dependent_launch()
        count = T.clamp(listed[listed.shape[0] - 1, 0], 0, listed.shape[0])
        for work in T.serial(block, count * pairs * 2, blocks):
            top, rest = divmod(work // 2, T.max(panel * pairs, 1))
            across, down = divmod(rest, T.clamp(count - top * panel, 1, panel))
            group, row, end = (T.max(listed[top * panel + down, n], 0) for n in range(3))
            column = (T.max(across, 0) * 2 + work % 2) * width
            starts = [column + part * N for part in range(parts)]
            factors = Factors(a, b, False, transpose_b, tiles, group, row, starts, sources)
            steps = T.ceildiv(depth, tiles.k)
            if scales is None:
                bands = plain_sum(factors, 0, steps)
            else:
                bands = promoted_sum(
                    factors,
                    0,
                    steps,
                    scales[0],
                    lambda *at: scales[1][(group, *flipped(*at, transpose_b))],
                )
            for offset, sums in bands:
                if activation is not None:
                    for at in T.Parallel(*sums[0].shape):
                        sums[0][at] = finish([acc[at] for acc in sums], activation, T.bfloat16)
                store(sums[0], factors.at, row + offset, end, column)


@tw.jit(pass_configs=FAST_MATH)
def grouped_matmul(a, b, sizes, scale_a, scale_b, *, tiles, blocks, transpose_b, activation, dtype):
    """Multiplies each run of `sizes[g]` rows of `a` by `b[g]`. Rows after the last give zeros."""
    named("grouped_matmul", tiles.m, tiles.n, tiles.k)
    groups, M, N, K = T.dynamic("groups, M, N, K")
    a = declared(a, "a", (M, K))
    b = declared(b, "b", (groups, *flipped(K, N * (1 + (activation in GATES)), transpose_b)))
    sizes = declared(sizes, "sizes", (groups,))
    scale_a, scale_b = any_array(scale_a, "scale_a"), any_array(scale_b, "scale_b")
    out = T.empty((M, N), dtype=dtype)
    listed = T.alloc_global((M // tiles.m + groups + 1, 4), "int32")

    with T.Kernel(blocks, threads=_AT_ONCE) as block:
        allow_dependent_launch()

        def keep(*run):
            if block == 0:
                list_run(listed, tiles.m, *run)

        count, end = each_run(sizes, M, tiles.m, keep)
        if block == 0 and T.get_thread_binding() == 0:
            listed[listed.shape[0] - 1, 0] = count
        for row in T.serial(end + block, M, blocks):
            T.clear(out[row, :])

    def store(acc, at, row, end, column):
        height, width = at(*acc.shape)
        if row + height <= end and at(0, 1) == (0, 1):
            T.copy(acc, out[row, column])
        else:
            for i, j in T.Parallel(height, width):
                if row + i < end:
                    out[row + i, column + j] = acc[at(i, j)]

    scales = None if scale_a is None else (by_columns(scale_a, M), scale_b)
    multiply_runs(listed, a, b, scales, tiles, blocks, (transpose_b, activation), store)
    return out


@tw.jit
def outer_products(a, b, sizes, *, tiles):
    """For each run of rows, `a[run].T @ b[run]`: the gradient of a grouped product's matrices."""
    named("grouped_matmul_backward", tiles.m, tiles.n, tiles.k)
    groups, M, N, K = T.dynamic("groups, M, N, K")
    a, b = declared(a, "a", (M, K)), declared(b, "b", (M, N))
    sizes = declared(sizes, "sizes", (groups,))
    out = T.empty((groups, K, N), dtype=a.dtype)
    runs = T.alloc_global((groups, 2), "int32")

    with T.Kernel(1, threads=_AT_ONCE):

        def keep(group, first, end, _):
            runs[group, 0], runs[group, 1] = first, end

        each_run(sizes, M, tiles.k, keep)

    grid = T.ceildiv(K, tiles.m), T.ceildiv(N, tiles.n), groups
    with T.Kernel(*grid, threads=tiles.threads) as (x, y, group):
        factors = Factors(a, b, True, False, tiles, 0, x * tiles.m, [y * tiles.n])
        acc, first, end = factors.zeros(tiles.m), runs[group, 0], runs[group, 1]
        for step in T.Pipelined(T.ceildiv(end - first, tiles.k), num_stages=tiles.stages):
            row = first + step * tiles.k
            factors.load(row)
            if row + tiles.k > end:
                for tile in (factors.a_tile, *factors.b_tiles):
                    for i, j in T.Parallel(*tile.shape):
                        if row + i >= end:
                            tile[i, j] = 0
            factors.multiply(acc, 0)
        T.copy(acc, out[group, x * tiles.m, y * tiles.n])
    return out
