"""The main loops of a matrix product.

Each returns its tile of the result as bands: pairs of a first row and a fragment for each part.
"""

import tilewright.language as T

from .common import allow_dependent_launch, fragments
from .factors import SCALE_BLOCK

_BAND = 128
_TURNED_ROWS, _TURNED_BLOCKS = 128, 8


@T.macro
def plain_sum(factors, start, steps):
    tiles = factors.tiles
    sums = [factors.zeros(tiles.m) for _ in factors.columns]
    for step in T.Pipelined(steps, num_stages=tiles.stages):
        factors.load(start + step * tiles.k)
        for part, acc in enumerate(sums):
            factors.multiply(acc, part)
    return [(0, sums)]


@T.macro
def promoted_sum(factors, start, steps, scale_a=None, scale_b=None):
    """Tensor cores keep fewer bits of an fp8 sum than float32 has, so they sum one block at a time.

    That takes registers twice over, so a tall tile is done in bands. `scale_a(rows, block)` gives a
    window of scales, and `scale_b(block, block of N)` one, which is read a step ahead.
    """
    tiles = factors.tiles
    height = min(tiles.m, _BAND)
    tops, depths = range(0, tiles.m, height), range(0, tiles.k, SCALE_BLOCK)
    bands = [(top, [factors.zeros(height) for _ in factors.columns]) for top in tops]

    places = [(depth, column) for depth in depths for column in factors.columns if scale_b]
    of_columns, following = (fragments(len(places), (height,)) for _ in range(2))

    def read_ahead(k):
        for (depth, column), scales in zip(places, following, strict=True):
            for i in T.Parallel(height):
                scales[i] = scale_b((k + depth) // SCALE_BLOCK, column // SCALE_BLOCK)

    read_ahead(start)
    for step in T.Pipelined(steps, num_stages=tiles.stages):
        k = start + step * tiles.k
        factors.load(k)
        if scale_a is not None:
            of_rows = T.alloc_shared((len(depths), tiles.m), "float32")
            for block, depth in enumerate(depths):
                rows = slice(factors.row, factors.row + tiles.m)
                T.copy(scale_a(rows, (k + depth) // SCALE_BLOCK), of_rows[block, :])
        for pair in zip(following, of_columns, strict=True):
            T.copy(*pair)
        read_ahead(k + tiles.k)
        for block, depth in enumerate(depths):
            for top, sums in bands:
                for part, acc in enumerate(sums):
                    if scale_a is not None:
                        scales = T.alloc_fragment((height,), "float32")
                        for i in T.Parallel(height):
                            scales[i] = (
                                of_rows[block, top + i] * of_columns[block * len(sums) + part][i]
                            )
                    window = slice(top, top + height), slice(depth, depth + SCALE_BLOCK)
                    term = factors.multiply(factors.zeros(height), part, *window)
                    for i, j in T.Parallel(height, factors.width):
                        at = factors.at(i, j)
                        acc[at] += term[at] if scale_a is None else term[at] * scales[i]
    return bands


@T.macro
def by_columns(scales, rows, source=None):
    """Starts a kernel that transposes block scales, and gives them as `promoted_sum` takes them.

    A step needs one of each row, which TMA can load only if they are neighbours. Row `i` is
    `source(i)`.
    """
    blocks = scales.shape[1]
    turned = T.alloc_global((blocks, T.align_up(rows, 4)), "float32")
    with T.Kernel(T.ceildiv(rows, _TURNED_ROWS), T.ceildiv(blocks, _TURNED_BLOCKS)) as (x, y):
        allow_dependent_launch()
        for j, i in T.Parallel(_TURNED_BLOCKS, _TURNED_ROWS):
            row, block = x * _TURNED_ROWS + i, y * _TURNED_BLOCKS + j
            turned[block, row] = scales[row if source is None else source(row), block]
    return lambda rows, block: turned[block, rows]
