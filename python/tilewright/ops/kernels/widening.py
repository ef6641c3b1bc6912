"""How the tiles of an fp8 cache become operands of the queries' type."""

import tilewright.language as T

_MMA_ROWS, _WARP_THREADS = 16, 32


class Widening:
    """Products of so few rows that they are `mma.sync` take fp8 tiles through registers.

    A head's entries are then reordered so that those of one thread lie together in the cache. Any
    order is right, as long as the queries and the result follow it.
    """

    def __init__(self, cache_dtype, dtype, tiles, is_latent):
        self.dtype, self.tiles = dtype, tiles
        self.is_in_registers = cache_dtype != dtype and tiles.m == _MMA_ROWS and not is_latent
        self.weight_dtype = T.float16 if self.is_in_registers else dtype
        """That of the values too. One instruction widens two of them to float16."""

    def key_column(self, j):
        """The entry that is column `j` of the queries and keys."""
        return j % 8 // 2 * (self.tiles.width // 4) + j // 8 * 2 + j % 2

    def value_column(self, j):
        """The entry that is column `j` of the values and the result."""
        if not self.is_in_registers:
            return j
        share = self.tiles.value_width * _WARP_THREADS // self.tiles.threads
        return j // share * share + j % 8 * (share // 8) + j % share // 8

    def queries(self, tile):
        if not self.is_in_registers:
            return tile
        return _reordered(tile, self.key_column, T.alloc_shared(tile.shape, self.dtype))

    def keys(self, tile):
        return self._widened(tile, self.key_column, self.dtype)

    def values(self, tile):
        return self._widened(tile, self.value_column, self.weight_dtype)

    def _widened(self, tile, column, dtype):
        if self.is_in_registers:
            return _reordered(tile, column, T.alloc_fragment(tile.shape, dtype))
        if tile.dtype == dtype:
            return tile
        widened = T.alloc_shared(tile.shape, dtype)
        T.copy(tile, widened)
        return widened


@T.macro
def _reordered(tile, column, target):
    for i, j in T.Parallel(*tile.shape):
        target[i, j] = tile[i, column(j)]
    return target
