"""Matrix products: batched, scaled, split along K, and grouped."""

import tilewright as tw
import tilewright.language as T

from .activations import activate
from .common import FAST_MATH, allow_dependent_launch, strided
from .sums import SCALE_BLOCK, Factors, block_scaled_sum, flipped, in_layer, plain_sum, promoted_sum


def inside(start, last, is_aligned):
    """Moves a tile back to `last`, since TMA is slow to fill rows that lie outside a tensor.

    Along a contiguous dimension its start `is_aligned`, which may leave a few entries outside.
    """
    grain = 16 if is_aligned else 1
    return T.min(start // grain, T.max(T.ceildiv(last, grain), 0)) * grain


# Its tiles and splits are chosen for each shape, to fill the SMs as they are.
@tw.jit(pass_configs={**FAST_MATH, tw.PassConfigKey.TW_DISABLE_STREAM_K: True})
def matmul(
    a, b, bias, scale_a, scale_b, *,
    tiles, out_dtype, transpose_a=False, transpose_b=False, activation=None, scaling=None,
    promote=False,
):  # fmt: skip
    """`activation(a @ b * scales + bias)`. Either operand may be a batch of matrices.

    `scaling` is None, "tensor", "row" or "block". `promote` asks for `promoted_sum`.
    """
    batch, M, N, K = T.dynamic("batch, M, N, K")
    layers = (batch,) if 3 in (a.ndim, b.ndim) else ()
    a: strided("a", (*layers[: a.ndim - 2], *flipped(M, K, transpose_a)), a.dtype)
    b: strided("b", (*layers[: b.ndim - 2], *flipped(K, N, transpose_b)), b.dtype)
    if bias is not None:
        bias: T.Tensor((N,), bias.dtype)
    if scaling is not None:
        blocks_k, blocks_n = T.ceildiv(K, SCALE_BLOCK), T.ceildiv(N, SCALE_BLOCK)
        shape_a, shape_b = {
            "tensor": ((1, 1), (1, 1)),
            "row": ((M, 1), (1, N)),
            "block": ((M, blocks_k), (blocks_k, blocks_n)),
        }[scaling]
        scale_a: T.StridedTensor(shape_a, T.dynamic("scale_a_down, scale_a_across"), "float32")
        scale_b: T.StridedTensor(shape_b, T.dynamic("scale_b_down, scale_b_across"), "float32")
    out = T.empty((*layers, M, N), dtype=out_dtype)
    depth = (batch if layers else 1) * tiles.splits
    if tiles.splits > 1:
        partial = T.alloc_global((depth, M, N), "float32")

    def finished(value, row, column, offset):
        if scaling == "tensor":
            value *= scale_a[0, 0] * scale_b[0, 0]
        elif scaling == "row":
            value *= scale_a[row, 0] * scale_b[0, column]
        if offset is not None:
            value += offset
        return activate(value, activation, out.dtype)

    grid = T.ceildiv(M, tiles.m), T.ceildiv(N, tiles.n), depth
    with T.Kernel(*grid, threads=tiles.threads) as (x, y, z):
        allow_dependent_launch()
        T.use_swizzle(tiles.panel, order="column", enable=tiles.panel > 0)
        row, column, layer = x * tiles.m, y * tiles.n, z // tiles.splits
        own_row, own_column = row, column
        if tiles.stays_inside:
            row = inside(row, M - tiles.m, is_aligned=transpose_a)
            if scaling != "block":
                column = inside(column, N - tiles.n, is_aligned=bias is not None or not transpose_b)
        steps = T.ceildiv(K, tiles.k * tiles.splits)
        start = z % tiles.splits * steps * tiles.k
        factors = Factors(a, b, transpose_a, transpose_b, tiles, layer, row, column)
        if scaling == "block":
            bands = block_scaled_sum(factors, start, steps, scale_a, scale_b)
        else:
            bands = (promoted_sum if promote else plain_sum)(factors, start, steps)

        if bias is not None and tiles.splits == 1:
            bias_tile = T.alloc_shared((tiles.n,), bias.dtype)
            T.copy(bias[column], bias_tile)
        height, result = tiles.m // len(bands), partial if tiles.splits > 1 else out
        if tiles.splits == 1:
            for top, acc in bands:
                for i, j in T.Parallel(height, tiles.n):
                    at, offset = factors.at(i, j), None if bias is None else bias_tile[j]
                    acc[at] = finished(acc[at], row + top + i, column + j, offset)

        if tiles.turns_in_shared_memory:
            [(_, turned)] = bands
            upright = T.alloc_shared((tiles.m, tiles.n), out.dtype)
            for i, j in T.Parallel(tiles.m, tiles.n):
                upright[i, j] = turned[j, i]
            bands = [(0, upright)]

        def store(has_moved):
            first_row, first_column = (row, column) if has_moved else (own_row, own_column)
            if tiles.turns_in_shared_memory and not has_moved:
                T.copy(upright, out[in_layer(out, z, (first_row, first_column))])
                return
            for top, acc in bands:
                for i, j in T.Parallel(height, tiles.n):
                    down, across = first_row + top + i, first_column + j
                    at = (i, j) if tiles.turns_in_shared_memory else factors.at(i, j)
                    if not has_moved or (down >= own_row and across >= own_column):
                        result[in_layer(result, z, (down, across))] = acc[at]

        if tiles.stays_inside and (row < own_row or column < own_column):
            store(has_moved=True)
        else:
            store(has_moved=False)

    if tiles.splits > 1:
        rows, columns = 4, 256
        grid = T.ceildiv(M, rows), T.ceildiv(N, columns), depth // tiles.splits
        with T.Kernel(*grid, threads=128) as (x, y, layer):
            allow_dependent_launch()
            total = T.alloc_fragment((rows, columns), "float32")
            for i, j in T.Parallel(rows, columns):
                row, column = x * rows + i, y * columns + j
                parts = [
                    partial[layer * tiles.splits + s, row, column] for s in range(tiles.splits)
                ]
                offset = None if bias is None else bias[column]
                total[i, j] = finished(sum(parts), row, column, offset)
            T.copy(total, out[in_layer(out, layer, (x * rows, y * columns))])
    return out


@tw.jit
def grouped_matmul(a, b, sizes, *, tiles, transpose_b=False):
    """Multiplies each run of `sizes[g]` rows of `a` by `b[g]`.

    The rows after the last run count as one more, whose matrix lies outside `b` and so is zero.
    """
    groups, M, N, K = T.dynamic("groups, M, N, K")
    a: strided("a", (M, K), a.dtype)
    b: strided("b", (groups, *flipped(K, N, transpose_b)), b.dtype)
    sizes: T.StridedTensor((groups,), (T.dynamic("sizes_stride"),), sizes.dtype)
    out = T.empty((M, N), dtype=a.dtype)

    # Each run starts a tile of its own, so the grid has a spare row of tiles for each.
    grid = T.ceildiv(M, tiles.m) + groups, T.ceildiv(N, tiles.n)
    with T.Kernel(*grid, threads=tiles.threads) as (x, y):
        group, row, end = 0, 0, 0
        first_row, first_tile = 0, 0
        for g in T.serial(groups + 1):
            left = M - first_row
            size = T.if_then_else(g < groups, T.int32(T.clamp(sizes[g], 0, left)), left)
            if first_tile <= x:
                group, row, end = g, first_row + (x - first_tile) * tiles.m, first_row + size
            first_row += size
            first_tile += T.ceildiv(size, tiles.m)

        column = y * tiles.n
        steps = T.if_then_else(row < end and group < groups, T.ceildiv(K, tiles.k), 0)
        factors = Factors(a, b, False, transpose_b, tiles, group, row, column)
        [(_, acc)] = plain_sum(factors, 0, steps)

        result = T.alloc_shared((tiles.m, tiles.n), out.dtype)
        T.copy(acc, result)
        for i, j in T.Parallel(tiles.m, tiles.n):
            if row + i < end:
                out[row + i, column + j] = result[i, j]
    return out
