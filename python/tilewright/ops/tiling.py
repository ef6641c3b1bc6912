"""Picks the tiles of all kernels but the product's, by rules that were measured on an H200."""

from __future__ import annotations

import math
from typing import NamedTuple

from tilewright.math import cdiv, next_power_of_2
from tilewright.runtime import driver, machine
from tilewright.runtime.views import Shape
from tilewright.symbolic import maximum, minimum

from .kernels.common import Tiles
from .kernels.decoding import Packing
from .kernels.heads import HeadTiles

_MANY_SCORES = 2**26
_MOST_SCANNED_UNITS = 8
"""A block goes over so many in less time than a kernel of its own would take."""


class Chip(NamedTuple):
    sms: int
    shared_bytes: int
    has_warpgroup_mma: bool
    """If not, products are `mma.sync`, which needs more registers for the same tiles."""
    has_tensor_memory: bool = False
    """If so, products reach their full rate only on 128 rows."""


def chip(ordinal: int | None) -> Chip:
    """That of a GPU, or the one that host arrays would run on."""
    device = machine.default_device() if ordinal is None else driver.device(ordinal)
    chosen = machine.choose("auto", device)
    card = chosen.card
    has_warpgroup_mma = card.has_wgmma or card.has_tcgen05
    return Chip(chosen.sm_count, card.shared_bytes, has_warpgroup_mma, card.has_tcgen05)


def for_groups(rows: int, n: int, element_bytes: int, parts: int, chip: Chip) -> Tiles:
    """For runs of about that many rows. `n` counts the columns of all `parts`."""
    k = 128 // element_bytes
    if not chip.has_warpgroup_mma:
        return Tiles(
            16 if rows <= 16 else 64, 128 * (parts if element_bytes == 1 else 1), k, 2, 128
        )
    # Runs are uneven, so a tile leaves room above their mean.
    m = next((height for height in (16, 32, 64) if 2 * rows <= height), 128)
    width = 256 if element_bytes > 1 and n > 128 and m >= 64 else 128 * parts
    threads = 256 if m * width >= 128 * 128 else 128
    stages = min((chip.shared_bytes - 32768) // ((m + width) * 128), 8)
    return Tiles(m, width, k, stages, threads, streams_b=m < 128)


def for_vector(k: int, parts: int) -> Tiles | None:
    """None if a block cannot hold whole rows."""
    threads = 64 if k <= 512 else 128 if k <= 4096 else 256
    width = max(cdiv(k, 8 * threads), 1) * 8 * threads
    if width * parts > 32768:
        return None
    rows = max(next_power_of_2(64 * threads // width + 1) // 2, parts)
    return Tiles(1, rows, width, 0, threads, streams_b=True)


def for_losses(chip: Chip) -> Tiles:
    if not chip.has_warpgroup_mma:
        return Tiles(64, 128, 64, 3, 128)
    return Tiles(128, 256, 64, 4, 256, panel=16)


def for_row_gradients(columns: int) -> Tiles:
    width = min(max(next_power_of_2(columns), 32), 8192)
    return Tiles(max(2048 // width, 1), width, 0, 0, max(width // 16, 128))


def _head_width(size: int) -> int:
    return next(width for width in (64, 96, 128, 192, 256) if size <= width)


class AttentionWork(NamedTuple):
    q_shape: Shape
    value_size: int
    dtype: str
    seen: int
    """About so many keys a query sees."""
    is_causal: bool
    is_plain: bool = True
    """If not, the tiles divide a mask's blocks."""
    has_second_tile: bool = False
    """A bias or dropout beside the scores leaves them half the registers."""
    has_addends: bool = False
    """What is added to the scores may grow along the keys without bound, as ALiBi does."""


def for_attention(work: AttentionWork, chip: Chip) -> tuple[HeadTiles, bool]:
    """With whether the softmax has a fixed maximum."""
    is_fixed = not work.has_addends and _pays_to_fix_top(work)
    widths = _head_width(work.q_shape[3]), _head_width(work.value_size)
    m, n = _score_tile(work, *widths, is_fixed, chip)
    return HeadTiles(m, min(n, 64) if work.has_second_tile else n, *widths, 2, 2 * m), is_fixed


def _score_tile(
    work: AttentionWork, width: int, value_width: int, is_fixed: bool, chip: Chip
) -> tuple[int, int]:
    batch, heads, queries, _ = work.q_shape
    if not chip.has_warpgroup_mma:
        return 64, 64 if width < 128 else 32 if width == 128 else 16
    usual = 128, 128 if width + value_width <= 320 else 64
    if chip.has_tensor_memory:
        return usual
    if batch * heads * cdiv(queries, 128) <= chip.sms // 2:
        return 64, usual[1]
    # Narrow heads are bound by the exponentials, which more warps hide better.
    if width == 64 and work.seen <= 1024:
        return 64, 64
    is_even = 100 * _busiest(work.q_shape, 192, chip) <= 108 * _busiest(work.q_shape, 128, chip)
    may_be_tall = work.is_plain and is_even
    is_long = work.is_plain and width == 128 and not work.is_causal and work.seen >= 4096
    if is_fixed:
        if may_be_tall and (width <= 96 or is_long):
            return 192, {64: 128, 96: 112, 128: 64}[width]
        return usual
    if work.is_plain and width == 64 and work.is_causal:
        return 128 if work.seen >= 2048 else 64, 192
    if may_be_tall and width <= 96:
        return 192, 112 if width == 64 else 96
    return (128, 144) if is_long else (64, 128) if width == 64 else usual


def _pays_to_fix_top(work: AttentionWork) -> bool:
    """Whether it gains more than its second kernel costs. Weights of float16 lack the range."""
    scores = math.prod(work.q_shape[:3]) * work.seen
    return work.dtype == "bfloat16" and work.seen >= 256 and scores >= _MANY_SCORES


def _busiest(q_shape: Shape, height: int, chip: Chip) -> int:
    """How many queries the busiest SM works through, padding included."""
    batch, heads, queries, _ = q_shape
    return cdiv(batch * heads * cdiv(queries, height), chip.sms) * height


def for_attention_backward(
    size: int, value_size: int, is_plain: bool, has_bias_gradient: bool, chip: Chip
) -> HeadTiles:
    width, value_width = _head_width(size), _head_width(value_size)
    if not chip.has_warpgroup_mma:
        m, n = 32 if width <= 128 else 16, 64 if width < 128 else 32
        return HeadTiles(m, n, width, value_width, 2, 128)
    # The addresses of a bias's gradient need registers too, which smaller tiles leave.
    if width > 128:
        return HeadTiles(32 if has_bias_gradient else 64, 64, width, value_width, 2, 256)
    if width > 64 and has_bias_gradient:
        return HeadTiles(64, 64, width, value_width, 2, 256)
    return HeadTiles(128 if width == 64 and is_plain else 64, 128, width, value_width, 2, 256)


class CacheWork(NamedTuple):
    sequences: int
    tokens: int
    """The queries of all sequences."""
    is_ragged: bool
    heads: int
    kv_heads: int
    size: int
    value_size: int
    element_bytes: int
    capacity: int
    """The most keys that a query can see."""


def for_caches(work: CacheWork, chip: Chip) -> tuple[HeadTiles, Packing, int]:
    """With the number of workers, each of which is a block for each tile of heads."""
    group, queries = work.heads // work.kv_heads, cdiv(work.tokens, max(work.sequences, 1))
    tiles, sharers = _cache_tiles(work, group * queries, chip)
    members = min(max(group, 1), tiles.m)
    height = 1 if queries <= 1 and not work.is_ragged else tiles.m // members
    if work.is_ragged:
        units = work.tokens // height + work.sequences
    else:
        units = work.sequences * cdiv(queries, height)
    lanes = max(work.kv_heads * cdiv(group, members), 1)
    workers = max(chip.sms * sharers // lanes, 1)
    if queries > height:
        # Blocks that run together then have fewer sequences, whose keys they find in L2.
        workers = chip.sms * sharers * minimum(maximum(units // (4 * workers), 1), 4) // lanes
    workers = maximum(minimum(workers, units * cdiv(work.capacity, tiles.n)), 1)
    is_planned = work.is_ragged or units > _MOST_SCANNED_UNITS
    has_few_units = not work.is_ragged and units < workers
    # Merging blocks are few enough to start at once. With few rows, each takes more pieces.
    rows = next_power_of_2(cdiv(members * height * lanes * minimum(units, workers), 8 * chip.sms))
    merged_rows = maximum(minimum(rows, 2048 // next_power_of_2(tiles.value_width)), 1)
    has_one_token = not work.is_ragged and work.tokens == work.sequences > 0
    packing = Packing(group, members, height, is_planned, has_few_units, merged_rows, has_one_token)
    return tiles, packing, workers


def _cache_tiles(work: CacheWork, rows: int, chip: Chip) -> tuple[HeadTiles, int]:
    """With how many blocks share an SM."""
    if work.size > 256:
        if rows > 16 and work.element_bytes == 2 and chip.has_warpgroup_mma:
            return HeadTiles(64, 128, work.size, work.value_size, 1, 256), 1
        m, n = (16 if rows <= 16 else 64, 64) if chip.has_warpgroup_mma else (16, 32)
        return HeadTiles(m, n, work.size, work.value_size, 2, 256), 1
    width, value_width = _head_width(work.size), _head_width(work.value_size)
    n = 64 if width <= 128 else 32
    if not chip.has_warpgroup_mma:
        return HeadTiles(16 if rows <= 32 else 64, n // 2, width, value_width, 2, 128), 2
    if rows <= 16 and not chip.has_tensor_memory:
        stages = 2 if width * work.element_bytes > 128 else 3
        return HeadTiles(16, n, width, value_width, stages, 128), 3
    if rows > 128:
        return HeadTiles(128, 2 * n, width, value_width, 2, 256), 1
    return HeadTiles(64, n, width, value_width, 2 if width > 64 else 4, 128), 2


def for_rows(columns: int, dtype: str, has_exponentials: bool = False) -> Tiles:
    width = max(next_power_of_2(columns), 32)
    if width <= 16384:
        rows, threads = max(2048 // width, 1), 128 if width <= 8192 else 256
        if width >= 4096 and columns <= width * 3 // 4:
            width = width * 3 // 4
        return Tiles(rows, width, 0, 0, threads)
    if width > 32768:
        return Tiles(1, 8192, 0, 0, 256)
    if dtype == "float32":
        return Tiles(1, width, 0, 0, 512)
    # Such a row takes all of an SM's registers, so nothing loads while it is summed. Shared memory
    # holds three, which wins unless the row fills its tile and the sum is quick.
    if columns > 24576 and not has_exponentials:
        return Tiles(1, width, 0, 0, 256)
    width = cdiv(columns, 8192) * 8192
    return Tiles(1, width // 2, width, 0, 256)
