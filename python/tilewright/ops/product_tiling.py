"""Picks the tiles of a matrix product, by a model of its time.

The constants are a least-squares fit to bfloat16 products on an H200: about 200 shapes from 1 to
8192 rows, each timed with the twenty or so candidates that could win.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import NamedTuple

from tilewright.math import cdiv

from .kernels.common import Tiles
from .kernels.sums import SCALE_BLOCK
from .tiling import Chip

_WIDTHS = {
    **dict.fromkeys((8, 16, 32), (64,)),
    **dict.fromkeys((48, 80, 96, 112), (64, 128)),
    64: (32, 48, 64, 80, 96, 112, 128, 256),
    128: (64, 80, 96, 112, 128, 144, 160, 192, 224, 256),
    **dict.fromkeys((176, 208, 224), (128,)),
    256: (128, 160),
}
"""For each height of a tile. There are many, since the best ones fill the last wave of blocks."""
_SPLITS = (1, 2, 3, 4, 8)
_FEW_STAGES, _ENOUGH_STAGES, _MOST_STAGES = 4, 5, 8
_EPILOGUE_BYTES, _BARRIER_BYTES = 16 * 1024, 1024
_RESULT_BYTES = 2
"""Of an element, usually."""
_PANEL_ROWS = 2048
_VERY_MANY = 150
_CACHED_BYTES = 30 << 20
"""Half of L2. A larger operand would not last there until the next call."""

# Rates are for a microsecond, and times in microseconds.
_TENSOR_RATE = 8.2e6
"""Rows x columns x bytes of K, on one SM."""
_SLOWDOWN_AT_FULL_POWER = 0.26
_SM_BYTES, _L2_BYTES, _MEMORY_BYTES, _MERGED_BYTES = 236e3, 18.3e6, 4.15e6, 2.3e6
_PADDING_ROW_COST = 5
"""TMA fills a row outside the tensor that many times slower than it loads one."""
_LOAD_LATENCY, _MERGE_LATENCY = 0.91, 0.65
_STORED_ELEMENTS = 25e3


class Product(NamedTuple):
    m: int
    n: int
    k: int
    layers: int = 1
    element_bytes: int = 2
    is_k_major: tuple[bool, bool] = (True, True)
    """Whether K is the contiguous dimension of each operand."""
    promote: bool = False
    is_blocked: bool = False


@functools.lru_cache(maxsize=1024)
def fastest(problem: Product, chip: Chip) -> Tiles:
    best = min(candidates(problem, chip), key=lambda tiles: duration(problem, tiles, chip))
    return _leaving_room(problem, best, chip)


def _work(problem: Product, tiles: Tiles) -> tuple[int, int]:
    """How many blocks there are, and how many steps each takes along K."""
    blocks = cdiv(problem.m, tiles.m) * cdiv(problem.n, tiles.n) * problem.layers * tiles.splits
    return blocks, cdiv(problem.k, tiles.k * tiles.splits)


def _leaving_room(problem: Product, tiles: Tiles, chip: Chip) -> Tiles:
    """Keeps to half of shared memory, where the next kernel would find too few idle SMs.

    Its blocks can then start up beside these. That is worth a shorter ring only for thin tiles,
    and only if the longer one could not hold all of K at once.
    """
    blocks, steps = _work(problem, tiles)
    stage_bytes = (tiles.m + tiles.n) * tiles.k * problem.element_bytes
    stages = (chip.shared_bytes - _EPILOGUE_BYTES) // 2 // stage_bytes
    is_long = steps > tiles.stages
    if chip.sms // 2 < blocks <= chip.sms and is_long and _ENOUGH_STAGES <= stages < tiles.stages:
        return tiles._replace(stages=stages)
    return tiles


def candidates(problem: Product, chip: Chip) -> Iterator[Tiles]:
    is_b_large = problem.n * problem.k * problem.element_bytes > _CACHED_BYTES
    for m, n in ((m, n) for m, widths in _WIDTHS.items() for n in widths):
        if not _suits(problem, m, n, chip):
            continue
        fits_deep = _FEW_STAGES * (m + n) * 256 <= chip.shared_bytes - _EPILOGUE_BYTES
        is_deep = problem.promote or (m < 128 and fits_deep)
        k = (256 if is_deep and chip.has_warpgroup_mma else 128) // problem.element_bytes
        threads = 128 if n <= (64 if m % 64 else 128) and m < 128 else 256
        stage_bytes = (m + n) * k * problem.element_bytes
        most_stages = min((chip.shared_bytes - _EPILOGUE_BYTES) // stage_bytes, _MOST_STAGES)
        rows, columns = cdiv(problem.m, m), cdiv(problem.n, n)
        # Among very many tiles, one that is slow to load makes no difference.
        stays_inside = any(
            1 < count < _VERY_MANY and padding >= 16
            for count, padding in ((rows, -problem.m % m), (columns, -problem.n % n))
        )
        for splits in _SPLITS:
            blocks = rows * columns * problem.layers * splits
            has_waves = blocks > chip.sms
            # Two thin blocks on an SM stream better than one after the other.
            stages = most_stages // 2 if has_waves and m <= 32 and most_stages >= 6 else most_stages
            # Pairs of blocks share the larger tile, and an odd one out has an idle partner.
            paired = rows if n > m else columns
            partners = paired % 2 * blocks // max(paired, 1)
            is_free = cdiv(blocks + partners, chip.sms) == cdiv(blocks, chip.sms)
            shares = has_waves and is_free and m >= 128 and min(rows, columns) > 1
            panel = _PANEL_ROWS // m if shares else 0
            is_idle = splits > 1 and (splits - 1) * cdiv(problem.k, k * splits) * k >= problem.k
            # No later wave comes back for a tile of B.
            streams_b = is_b_large and (not has_waves or rows * problem.layers == 1)
            tiles = Tiles(m, n, k, stages, threads, splits, panel, stays_inside, streams_b)
            if tiles.turns_in_shared_memory and has_waves:
                # Beside the rings it lets the next tile load during the epilogue.
                left = chip.shared_bytes - _BARRIER_BYTES - m * n * _RESULT_BYTES
                tiles = tiles._replace(stages=min(stages, left // stage_bytes))
            if tiles.stages > 1 and not is_idle and (splits == 1 or not _is_tall_and_odd(m)):
                yield tiles


def _is_tall_and_odd(m: int) -> bool:
    return m > 128 and m % 64 > 0


def _suits(problem: Product, m: int, n: int, chip: Chip) -> bool:
    # Tiles that run along M or N load well only in whole spans of the widest swizzle.
    if not problem.is_k_major[0] and m % 64 and m not in (16, 32):
        return False
    if not problem.is_k_major[1] and n % 64:
        return False
    if problem.is_blocked and (SCALE_BLOCK % n or m > 128):
        return False
    if not chip.has_warpgroup_mma or (problem.element_bytes == 1 and not all(problem.is_k_major)):
        return m in (16, 32, 64, 128) and n in (64, 128)
    if chip.has_tensor_memory and m != 128 and (m > 32 or problem.m > 32):
        return False
    if problem.promote:
        return n <= 128 and not _is_tall_and_odd(m)
    return (m, n) != (256, 128) and (m % 64 == 0 or m > 128 or 2 * m >= problem.m)


def duration(problem: Product, tiles: Tiles, chip: Chip) -> float:
    """In microseconds, leaving out what all tiles have in common."""
    m, n, k, layers, element_bytes, *_ = problem
    blocks, steps = _work(problem, tiles)
    waves = max(cdiv(blocks, chip.sms), 1)
    depth_bytes = steps * tiles.k * element_bytes
    slowdown = 1 + _SLOWDOWN_AT_FULL_POWER * blocks / (waves * chip.sms)
    if problem.promote and tiles.m < 256:  # Smaller tiles leave gaps between their products.
        slowdown *= 1.05
    padding = max(tiles.m - m, 0) + max(tiles.n - n, 0)
    loaded_rows = tiles.m + tiles.n + _PADDING_ROW_COST * padding
    in_flight = max(tiles.stages - 1, 2) * (2 if waves > 1 and tiles.m <= 32 else 1)
    bounds = (
        waves * depth_bytes * tiles.m * tiles.n / _TENSOR_RATE * slowdown,
        waves * depth_bytes * loaded_rows / _SM_BYTES,
        waves * steps * _LOAD_LATENCY / in_flight,
        blocks * depth_bytes * (tiles.m + tiles.n) / _L2_BYTES,
        layers * (m + n) * k * element_bytes / _MEMORY_BYTES,
    )
    # Limits that are nearly reached together slow each other down.
    time = sum(bound**4 for bound in bounds) ** 0.25 + waves * tiles.m * tiles.n / _STORED_ELEMENTS
    if tiles.stays_inside:
        time += tiles.m * tiles.n / _STORED_ELEMENTS
    if tiles.splits > 1:
        time += _MERGE_LATENCY + 4 * layers * m * n * tiles.splits / _MERGED_BYTES
    return time
