"""Matrix products: batched, scaled, gated, quantised, and split along K."""

from typing import NamedTuple

import tilewright as tw
import tilewright.language as T

from .activations import GATES, finish
from .common import FAST_MATH, allow_dependent_launch, declared, named
from .factors import SCALE_BLOCK, Factors, flipped, in_layer
from .sums import by_columns, plain_sum, promoted_sum
from .weights import CHUNK, Format, QuantizedFactors, declared_weights


class Form(NamedTuple):
    """What a product computes."""

    out_dtype: str
    transpose_a: bool = False
    transpose_b: bool = False
    activation: str | None = None
    accumulate: bool = False
    scaling: str | None = None
    """None, "tensor", "row" or "block"."""
    promote: bool = False
    format: Format | None = None
    """That of quantised weights, which are `b` with the table `scale_b`."""
    turns_scales: bool = False
    """Whether the block scales of `a` are first stored by columns."""

    @property
    def parts(self):
        return 2 if self.activation in GATES else 1


def inside(start, last, is_aligned):
    """Moves a tile back to `last`, since TMA is slow to fill rows that lie outside a tensor.

    Along a contiguous dimension its start `is_aligned`, which may leave a few entries outside.
    """
    grain = 16 if is_aligned else 1
    return T.min(start // grain, T.max(T.ceildiv(last, grain), 0)) * grain


def _declared_scales(scale_a, scale_b, scaling, m, n, k):
    blocks_k, blocks_n = T.ceildiv(k, SCALE_BLOCK), T.ceildiv(n, SCALE_BLOCK)
    shape_a, shape_b = {
        "tensor": ((1, 1), (1, 1)),
        "row": ((m, 1), (1, n)),
        "block": ((m, blocks_k), (blocks_k, blocks_n)),
    }[scaling]
    return (
        T.match_buffer(scale_a, shape_a, "float32", T.dynamic("scale_a_down, scale_a_across")),
        T.match_buffer(scale_b, shape_b, "float32", T.dynamic("scale_b_down, scale_b_across")),
    )


@tw.jit(pass_configs=FAST_MATH)
def matmul(a, b, bias, scale_a, scale_b, residual, out, *, ranks, tiles, form):
    """`activation(a @ b * scales + bias) + residual`. Either operand may be a batch of matrices.

    It returns a new array if `out` is None.
    """
    named("matmul", tiles.m, tiles.n, tiles.k)
    T.annotate_pass_configs({tw.PassConfigKey.TW_DISABLE_STREAM_K: not tiles.shares_last_wave})
    batch, M, N, K = T.dynamic("batch, M, N, K")
    layers, parts = (batch,) if 3 in ranks else (), form.parts
    a = declared(a, "a", (*layers[: ranks[0] - 2], *flipped(M, K, form.transpose_a)))
    if form.format is not None:
        weights = declared_weights(b, scale_b, form.format, T.ceildiv(K, CHUNK), N * parts)
    else:
        b = declared(b, "b", (*layers[: ranks[1] - 2], *flipped(K, N * parts, form.transpose_b)))
    bias = declared(bias, "bias", (N * parts,))
    if form.scaling is not None:
        scale_a, scale_b = _declared_scales(scale_a, scale_b, form.scaling, M, N * parts, K)
    residual = declared(residual, "residual", (*layers, M, N))
    is_new = out is None
    out = (
        T.empty((*layers, M, N), form.out_dtype)
        if is_new
        else declared(out, "out", (*layers, M, N))
    )
    depth, width = (batch if layers else 1) * tiles.splits, tiles.n // parts
    if tiles.splits > 1:
        partial = T.alloc_global((depth * parts, M, N), "float32")

    def finished(sums, offsets, row, column):
        for part in range(parts):
            if form.scaling == "tensor":
                sums[part] *= scale_a[0, 0] * scale_b[0, 0]
            elif form.scaling == "row":
                sums[part] *= scale_a[row, 0] * scale_b[0, column + part * N]
            if bias is not None:
                sums[part] += offsets(part)
        return finish(sums, form.activation, out.dtype)

    def with_addends(value, layer, row, column):
        for addend in (residual, out if form.accumulate else None):
            if addend is not None:
                value += addend[in_layer(addend, layer, (row, column))]
        return value

    def row_scale(rows, block):
        return scale_a[rows, block]

    if form.turns_scales:
        row_scale = by_columns(scale_a, M)
    grid = T.ceildiv(M, tiles.m), T.ceildiv(N, width), depth
    with T.Kernel(*grid, threads=tiles.threads) as (x, y, z):
        allow_dependent_launch()
        T.use_swizzle(tiles.panel, order="column", enable=tiles.panel > 0)
        row, column, layer = x * tiles.m, y * width, z // tiles.splits
        own_row, own_column = row, column
        if tiles.stays_inside:
            row = inside(row, M - tiles.m, is_aligned=form.transpose_a or form.turns_scales)
            if form.scaling != "block":
                is_aligned = bias is not None or not form.transpose_b or form.format is not None
                column = inside(column, N - width, is_aligned)
        steps = T.ceildiv(K, tiles.k * tiles.splits)
        start = z % tiles.splits * steps * tiles.k
        columns = [column + part * N for part in range(parts)]
        if form.format is not None:
            factors = QuantizedFactors(a, weights, form.format, tiles, row, columns)
        else:
            factors = Factors(a, b, form.transpose_a, form.transpose_b, tiles, layer, row, columns)
        if form.scaling == "block":
            bands = promoted_sum(factors, start, steps, row_scale, lambda *at: scale_b[at])
        else:
            bands = (promoted_sum if form.promote else plain_sum)(factors, start, steps)

        height, has_addends = tiles.m // len(bands), residual is not None or form.accumulate
        if tiles.splits > 1:
            for top, sums in bands:
                for part, acc in enumerate(sums):
                    for i, j in T.Parallel(height, width):
                        down, across = row + top + i, column + j
                        if not tiles.stays_inside or (down >= own_row and across >= own_column):
                            partial[z * parts + part, down, across] = acc[factors.at(i, j)]
        else:
            if bias is not None:
                bias_tiles = [T.alloc_shared((width,), bias.dtype) for _ in columns]
                for first, tile in zip(columns, bias_tiles, strict=True):
                    T.copy(bias[first], tile)
            for top, sums in bands:
                for i, j in T.Parallel(height, width):
                    at = factors.at(i, j)
                    values = [acc[at] for acc in sums]
                    sums[0][at] = finished(
                        values,
                        lambda part: bias_tiles[part][j],
                        row + top + i,
                        column + j,
                    )
            results = [(top, sums[0]) for top, sums in bands]
            is_turned = factors.is_swapped and tiles.m > 64 and not has_addends
            if is_turned:  # It is too tall for threads to store it transposed.
                upright = T.alloc_shared((tiles.m, width), out.dtype)
                for i, j in T.Parallel(tiles.m, width):
                    upright[i, j] = results[0][1][j, i]
                results = [(0, upright)]

            def store(has_moved):
                first_row, first_column = (row, column) if has_moved else (own_row, own_column)
                if is_turned and not has_moved:
                    T.copy(upright, out[in_layer(out, z, (first_row, first_column))])
                    return
                for top, acc in results:
                    if has_addends:
                        for i, j in T.Parallel(height, width):
                            down, across, at = (
                                first_row + top + i,
                                first_column + j,
                                factors.at(i, j),
                            )
                            if not has_moved or (down >= own_row and across >= own_column):
                                acc[at] = with_addends(acc[at], z, down, across)
                    for i, j in T.Parallel(height, width):
                        down, across = first_row + top + i, first_column + j
                        at = (i, j) if is_turned else factors.at(i, j)
                        if not has_moved or (down >= own_row and across >= own_column):
                            out[in_layer(out, z, (down, across))] = acc[at]

            if tiles.stays_inside and (row < own_row or column < own_column):
                store(has_moved=True)
            else:
                store(has_moved=False)

    if tiles.splits > 1:
        rows, span = 4, 256
        grid = T.ceildiv(M, rows), T.ceildiv(N, span), depth // tiles.splits
        with T.Kernel(*grid, threads=128) as (x, y, layer):
            allow_dependent_launch()
            total = T.alloc_fragment((rows, span), "float32")
            for i, j in T.Parallel(rows, span):
                row, column = x * rows + i, y * span + j
                slots = [(layer * tiles.splits + s) * parts for s in range(tiles.splits)]
                sums = [sum(partial[s + part, row, column] for s in slots) for part in range(parts)]
                value = finished(sums, lambda part: bias[column + part * N], row, column)
                total[i, j] = with_addends(value, layer, row, column)
            T.copy(total, out[in_layer(out, layer, (x * rows, y * span))])
    return out if is_new else None
