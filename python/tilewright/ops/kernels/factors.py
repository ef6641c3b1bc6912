"""How a block of a matrix product loads and multiplies its tiles."""

import tilewright.language as T

SCALE_BLOCK = 128
"""How many entries along K, and columns of B, share a block scale."""
_ALL = slice(None)


def flipped(first, second, is_transposed):
    return (second, first) if is_transposed else (first, second)


def in_layer(tensor, layer, position):
    """An index into a batch of matrices, or into a matrix that all layers share."""
    return (layer, *position) if len(tensor.shape) == 3 else position


class Factors:
    """A block's way along K through `a` and `b`, however those are stored.

    Its columns are in one part, or for a gated product in two, which start at `columns`.
    """

    def __init__(self, a, b, transpose_a, transpose_b, tiles, layer, row, columns, sources=None):
        """With `sources`, row `i` is `a[sources[i]]`."""
        self.a, self.b, self.transpose_a, self.transpose_b = a, b, transpose_a, transpose_b
        self.tiles, self.layer, self.row, self.columns = tiles, layer, row, columns
        self.sources, self.width = sources, tiles.n // len(columns)
        self.a_tile = T.alloc_shared(flipped(tiles.m, tiles.k, transpose_a), a.dtype)
        self.b_tiles = [self.new_b_tile() for _ in columns]
        # A wgmma has 64 rows but any number of columns, so odd heights are computed transposed.
        self.is_swapped = tiles.m % 64 > 0

    def new_b_tile(self):
        return T.alloc_shared(flipped(self.tiles.k, self.width, self.transpose_b), self.b.dtype)

    def at(self, i, j):
        """Where an accumulator has row `i` and column `j`."""
        return flipped(i, j, self.is_swapped)

    def source(self, i):
        """The row of `a` that is the tile's row `i`."""
        return self.row + i if self.sources is None else self.sources[self.row + i]

    def zeros(self, rows):
        acc = T.alloc_fragment(self.at(rows, self.width), "float32")
        T.clear(acc)
        return acc

    def load(self, k):
        if self.sources is None:
            at = in_layer(self.a, self.layer, flipped(self.row, k, self.transpose_a))
            T.copy(self.a[at], self.a_tile, eviction_policy="evict_normal")
        else:
            _gather(self, k)
        for column, tile in zip(self.columns, self.b_tiles, strict=True):
            self.load_b(k, column, tile, "evict_first" if self.tiles.streams_b else "evict_normal")

    def load_b(self, k, column, tile, policy):
        at = in_layer(self.b, self.layer, flipped(k, column, self.transpose_b))
        T.copy(self.b[at], tile, eviction_policy=policy)

    def multiply(self, acc, part, rows=_ALL, depths=_ALL):
        """Adds the product of the loaded tiles, or of some of their rows and depths."""
        left = self.a_tile[flipped(rows, depths, self.transpose_a)]
        right = self.b_tiles[part][flipped(depths, _ALL, self.transpose_b)]
        if self.is_swapped:
            T.gemm(right, left, acc, not self.transpose_b, not self.transpose_a)
        else:
            T.gemm(left, right, acc, self.transpose_a, self.transpose_b)
        return acc


@T.macro
def _gather(factors, k):
    for i, j in T.Parallel(*factors.a_tile.shape):
        factors.a_tile[i, j] = factors.a[factors.source(i), k + j]
