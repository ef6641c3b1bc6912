"""The main loops of a matrix product.

Each returns its tile of the result as bands: pairs of a first row and a fragment.
"""

import tilewright.language as T

SCALE_BLOCK = 128
"""How many entries along K, and columns of B, share a block scale."""
_BAND = 128
_ALL = slice(None)


def flipped(first, second, is_transposed):
    return (second, first) if is_transposed else (first, second)


def in_layer(tensor, layer, position):
    """An index into a batch of matrices, or into a matrix that all layers share."""
    return (layer, *position) if len(tensor.shape) == 3 else position


class Factors:
    """A block's way along K through `a` and `b`, however those are stored."""

    def __init__(self, a, b, transpose_a, transpose_b, tiles, layer, row, column):
        self.a, self.b, self.transpose_a, self.transpose_b = a, b, transpose_a, transpose_b
        self.tiles, self.layer, self.row, self.column = tiles, layer, row, column
        self.a_tile = T.alloc_shared(flipped(tiles.m, tiles.k, transpose_a), a.dtype)
        self.b_tile = T.alloc_shared(flipped(tiles.k, tiles.n, transpose_b), b.dtype)
        # A wgmma has 64 rows but any number of columns, so odd heights are computed transposed.
        self.is_swapped = tiles.m % 64 > 0

    def at(self, i, j):
        """Where an accumulator has row `i` and column `j`."""
        return flipped(i, j, self.is_swapped)

    def zeros(self, rows):
        acc = T.alloc_fragment(self.at(rows, self.tiles.n), "float32")
        T.clear(acc)
        return acc

    def load(self, k):
        in_a = in_layer(self.a, self.layer, flipped(self.row, k, self.transpose_a))
        in_b = in_layer(self.b, self.layer, flipped(k, self.column, self.transpose_b))
        T.copy(self.a[in_a], self.a_tile)
        policy = "evict_first" if self.tiles.streams_b else None
        T.copy(self.b[in_b], self.b_tile, eviction_policy=policy)

    def multiply(self, acc, rows=_ALL, depths=_ALL):
        """Adds the product of the loaded tiles, or of part of them."""
        left = self.a_tile[flipped(rows, depths, self.transpose_a)]
        right = self.b_tile[flipped(depths, _ALL, self.transpose_b)]
        if self.is_swapped:
            T.gemm(right, left, acc, not self.transpose_b, not self.transpose_a)
        else:
            T.gemm(left, right, acc, self.transpose_a, self.transpose_b)
        return acc


@T.macro
def plain_sum(factors, start, steps):
    tiles = factors.tiles
    acc = factors.zeros(tiles.m)
    for step in T.Pipelined(steps, num_stages=tiles.stages):
        factors.load(start + step * tiles.k)
        factors.multiply(acc)
    return [(0, acc)]


@T.macro
def promoted_sum(factors, start, steps):
    """Tensor cores keep fewer bits of an fp8 sum than float32 has, so they sum only one step.

    That takes registers twice over, so a tall tile is done in bands.
    """
    tiles = factors.tiles
    height = min(tiles.m, _BAND)
    bands = [(top, factors.zeros(height)) for top in range(0, tiles.m, height)]
    for step in T.Pipelined(steps, num_stages=tiles.stages):
        factors.load(start + step * tiles.k)
        for top, acc in bands:
            part = factors.multiply(factors.zeros(height), rows=slice(top, top + height))
            for i, j in T.Parallel(*acc.shape):
                acc[i, j] += part[i, j]
    return bands


@T.macro
def block_scaled_sum(factors, start, steps, scale_a, scale_b):
    """Scales the product of each block. The scales are read a step ahead, to hide their latency."""
    tiles = factors.tiles
    blocks = [slice(first, first + SCALE_BLOCK) for first in range(0, tiles.k, SCALE_BLOCK)]

    def row_scales(k):
        scales = T.alloc_fragment((tiles.m,), "float32")
        down, across = k // SCALE_BLOCK, factors.column // SCALE_BLOCK
        for i in T.Parallel(tiles.m):
            scales[i] = scale_a[factors.row + i, down] * scale_b[down, across]
        return scales

    acc = factors.zeros(tiles.m)
    current = [row_scales(start + block.start) for block in blocks]
    for step in T.Pipelined(steps, num_stages=tiles.stages):
        k = start + step * tiles.k
        factors.load(k)
        parts = [factors.multiply(factors.zeros(tiles.m), depths=block) for block in blocks]
        following = [row_scales(k + tiles.k + block.start) for block in blocks]
        for part, scales, next_scales in zip(parts, current, following, strict=True):
            for i, j in T.Parallel(tiles.m, tiles.n):
                acc[factors.at(i, j)] += part[factors.at(i, j)] * scales[i]
            T.copy(next_scales, scales)
    return [(0, acc)]
