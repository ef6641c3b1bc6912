"""Picks the tiles of a matrix product: of those that suit it, the fastest by a model."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator

from tilewright.math import cdiv, next_power_of_2
from tilewright.symbolic import concrete, maximum, minimum

from .kernels.common import Tiles
from .kernels.factors import SCALE_BLOCK
from .kernels.weights import CHUNK
from .product_model import (
    Product,
    demands,
    duration,
    idle_partners,
    rates_for,
    stage_bytes,
    work_of,
)
from .tiling import Chip

_WIDTHS = {
    **dict.fromkeys((8, 16, 32, 48, 80, 96, 112, 144, 160, 176, 208, 224), (64, 128)),
    64: (32, 48, 64, 80, 96, 112, 128, 256),
    128: (64, 80, 96, 112, 128, 144, 160, 176, 192, 208, 224, 256),
    192: (96, 128, 160, 192),
    256: (128, 160),
}
"""For each height of a tile. There are many, since the best ones fill the last wave of blocks."""
_QUANTIZED_HEIGHTS = 8, 16, 32, 48, 64, 96, 128, 192, 256
_GRAIN = 16
"""The sides of all but the thinnest tiles are multiples of this."""
_SPLITS = (1, 2, 3, 4, 6, 8)
_FEW_STAGES, _ENOUGH_STAGES, _MOST_STAGES = 4, 5, 8
_EPILOGUE_BYTES, _BARRIER_BYTES = 16 * 1024, 1024
_RESULT_BYTES = 2
"""Of an element, usually."""
_PANEL_ROWS = 2048
_VERY_MANY = 150
_CACHED_BYTES = 30 << 20
"""Half of L2. A larger operand would not last there until the next call."""


def fastest(problem: Product, chip: Chip) -> Tiles:
    """Those for the next larger round sizes, so that neighbouring sizes share a route."""
    m, k = map(_rounded, (problem.m, problem.k))
    n = cdiv(problem.n, _GRAIN) * _GRAIN
    tiles = _fastest(concrete(problem._replace(m=m, n=n, k=k)), chip)
    return tiles._replace(stays_inside=_has_slow_edge(problem, tiles))


def _rounded(size: int) -> int:
    """Up, by less than a 16th of itself, and by less than a grain or a 64th."""
    power = next_power_of_2(size)
    grain = maximum(minimum(power // 32, _GRAIN), power // 128, 1)
    return cdiv(size, grain) * grain


def _has_slow_edge(problem: Product, tiles: Tiles) -> bool:
    """Among very many tiles, one that is slow to load makes no difference."""
    sides = (problem.m, tiles.m), (problem.n, tiles.n)
    return any(1 < cdiv(size, side) < _VERY_MANY and -size % side >= 16 for size, side in sides)


@functools.lru_cache(maxsize=4096)
def _fastest(problem: Product, chip: Chip) -> Tiles:
    return ranked(problem, chip)[0]


def ranked(problem: Product, chip: Chip) -> list[Tiles]:
    rates = rates_for(problem)
    return sorted(
        candidates(problem, chip), key=lambda x: duration(demands(problem, x, chip), rates)
    )


def candidates(problem: Product, chip: Chip) -> Iterator[Tiles]:
    shapes = (_quantized_shapes if problem.weight_bits else _shapes)(problem, chip)
    is_b_large = problem.n * problem.k * problem.b_bytes > _CACHED_BYTES
    for shape, splits in itertools.product(shapes, _SPLITS):
        m, n, k = shape[:3]
        rows, columns = cdiv(problem.m, m), cdiv(problem.n, n)
        blocks = rows * columns * problem.layers * splits
        has_waves = blocks > chip.sms
        is_idle = (splits - 1) * cdiv(problem.k, k * splits) * k >= problem.k
        if splits > 1 and (is_idle or blocks > _MOST_STAGES * chip.sms):
            continue
        tiles = shape._replace(
            splits=splits,
            stays_inside=_has_slow_edge(problem, shape),
            # No later wave comes back for a tile of B.
            streams_b=is_b_large and (not has_waves or rows * problem.layers == 1),
        )
        if (tiles := _with_stages(problem, tiles, chip)).stages < 2:
            continue
        partners = idle_partners(problem, tiles)
        is_free = cdiv(blocks + partners, chip.sms) == cdiv(blocks, chip.sms)
        if has_waves and is_free and m >= 128 and min(rows, columns) > 1:
            tiles = tiles._replace(panel=_PANEL_ROWS // m)
        yield tiles
        is_large = m * n >= 128 * 128 and not problem.is_swapped(m) and not problem.is_blocked
        if has_waves and is_large and splits == 1 and not chip.has_tensor_memory:
            yield tiles._replace(shares_last_wave=True)
            if tiles.panel and partners:
                yield tiles._replace(shares_last_wave=True, panel=0)


def _shapes(problem: Product, chip: Chip) -> Iterator[Tiles]:
    for m, n in ((m, n) for m, widths in _WIDTHS.items() for n in widths):
        if _suits(problem, m, n, chip):
            fits_deep = _FEW_STAGES * (m + n) * 256 <= chip.shared_bytes - _EPILOGUE_BYTES
            is_deep = m < 128 and fits_deep and chip.has_warpgroup_mma
            width = n // problem.parts
            is_small = width <= 64 if m % 64 else m == 64 and n <= 128
            threads = 384 if m == 192 else 128 if is_small else 256
            yield Tiles(m, n, (256 if is_deep else 128) // problem.element_bytes, 0, threads)


def _quantized_shapes(problem: Product, chip: Chip) -> Iterator[Tiles]:
    """Each warpgroup decodes 64 or 128 rows of the weights."""
    has_registers = chip.has_warpgroup_mma and not chip.has_tensor_memory
    for m in _QUANTIZED_HEIGHTS:
        if m > (256 if has_registers else 64) or (m > 8 and 2 * problem.m <= m):
            continue
        for n, threads in ((64, 128), (128, 128), (128, 256), (256, 256)):
            fits = n * 128 // threads * m <= (128 * 128 if threads > 128 else 128 * 64)
            if fits and n // problem.parts * 2 >= threads and (n < 256 or m >= 64):
                yield Tiles(m, n, CHUNK, 0, threads)


def _suits(problem: Product, m: int, n: int, chip: Chip) -> bool:
    if problem.parts > 1 and n % (128 if m % 64 or not problem.is_k_major[1] else 32):
        return False
    # Tiles that run along M or N load well only in whole spans of the widest swizzle.
    if not problem.is_k_major[0] and m % 64 and m not in (16, 32):
        return False
    if not problem.is_k_major[1] and n % 64:
        return False
    if problem.is_blocked and SCALE_BLOCK % n:
        return False
    if not chip.has_warpgroup_mma or (problem.element_bytes == 1 and not all(problem.is_k_major)):
        return m in (16, 32, 64, 128) and n in (64, 128)
    if chip.has_tensor_memory and m != 128 and (m > 32 or problem.m > 32):
        return False
    if problem.promote:
        return n <= 128 and (m <= 128 or m == 256)
    return (m, n) != (256, 128) and (m % 64 == 0 or m > 128 or 2 * m >= problem.m)


def _with_stages(problem: Product, tiles: Tiles, chip: Chip) -> Tiles:
    (blocks, steps), size = work_of(problem, tiles), stage_bytes(problem, tiles)
    stages = min((chip.shared_bytes - _EPILOGUE_BYTES) // size, _MOST_STAGES)
    half = (chip.shared_bytes - _EPILOGUE_BYTES) // 2 // size
    if problem.weight_bits:
        stages = min(stages, _FEW_STAGES)
    elif blocks > chip.sms and tiles.m <= 32 and stages >= 6:
        stages //= 2  # Two thin blocks on an SM stream better than one after the other.
    elif chip.sms // 2 < blocks <= chip.sms and _ENOUGH_STAGES <= half < stages < steps:
        # The next kernel finds too few idle SMs, and can then start up beside this one.
        stages = half
    if problem.is_swapped(tiles.m) and tiles.m > 64 and tiles.splits == 1 and blocks > chip.sms:
        # Its result turns in shared memory. Beside the rings, the next tile loads meanwhile.
        left = chip.shared_bytes - _BARRIER_BYTES - tiles.m * tiles.n * _RESULT_BYTES
        stages = min(stages, left // size)
    return tiles._replace(stages=stages)
