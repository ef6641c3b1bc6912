"""Picks the tiles of all kernels but the product's, by rules that were measured on an H200."""

from __future__ import annotations

from typing import NamedTuple

from tilewright.math import cdiv, next_power_of_2
from tilewright.runtime import driver, machine
from tilewright.runtime.views import Shape

from .kernels.common import Tiles
from .kernels.decoding import MAX_SPLITS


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


def for_groups(m: int, n: int, groups: int, chip: Chip) -> Tiles:
    if not chip.has_warpgroup_mma:
        return Tiles(64, 128, 64, 3, 128)
    if m <= 64 * groups:
        return Tiles(64, 128, 64, 4, 128)
    return Tiles(128, 256, 64, 4, 256) if n > 128 else Tiles(128, 128, 64, 6, 256)


def _head_width(size: int) -> int:
    return next(width for width in (64, 96, 128, 256) if size <= width)


def for_attention(q_shape: Shape, keys: int, causal: bool, chip: Chip) -> Tiles:
    batch, heads, queries, size = q_shape
    width = _head_width(size)
    if not chip.has_warpgroup_mma:
        return Tiles(64, {128: 32, 256: 16}.get(width, 64), width, 2, 128)
    usual = Tiles(128, 128 if width < 256 else 64, width, 2, 256)
    if chip.has_tensor_memory:
        return usual
    if batch * heads * cdiv(queries, 128) <= chip.sms // 2:
        return usual._replace(m=64, threads=128)
    # Narrow heads are bound by the exponentials, which more warps hide better.
    seen = keys - queries // 2 if causal else keys
    if width == 64 and seen <= 1024:
        return Tiles(64, 64, width, 2, 128)
    if width == 64 and causal:
        return Tiles(64, 192, width, 2, 128)
    if width <= 96 and _busiest(q_shape, 192, chip) <= 1.08 * _busiest(q_shape, 128, chip):
        return Tiles(192, 96, width, 2, 384)
    return Tiles(64, 128, width, 2, 128) if width == 64 else usual


def _busiest(q_shape: Shape, height: int, chip: Chip) -> int:
    """How many queries the busiest SM works through, padding included."""
    batch, heads, queries, _ = q_shape
    return cdiv(batch * heads * cdiv(queries, height), chip.sms) * height


def for_attention_backward(size: int, chip: Chip) -> Tiles:
    width = _head_width(size)
    if not chip.has_warpgroup_mma:
        return Tiles(32 if width < 256 else 16, 64 if width < 128 else 32, width, 2, 128)
    if width == 256:
        return Tiles(64, 64, width, 2, 256)
    return Tiles(128 if width == 64 else 64, 128, width, 2, 256)


def for_decoding(q_shape: Shape, k_shape: Shape, is_latent: bool, chip: Chip) -> Tiles:
    (batch, heads, queries, size), (_, kv_heads, keys, _) = q_shape, k_shape
    rows, width = heads // kv_heads * queries, size if is_latent else _head_width(size)
    if not is_latent:
        tiles = Tiles(64, 64 if width < 256 else 32, width, 3, 128)
        if not chip.has_warpgroup_mma:
            tiles = tiles._replace(m=16, stages=2)
    elif chip.has_warpgroup_mma:
        tiles = Tiles(16 if rows <= 16 else 64, 64, width, 2, 256)
    else:
        tiles = Tiles(16, 32, width, 2, 256)
    units = batch * kv_heads * cdiv(rows, tiles.m)
    steps = cdiv(keys, tiles.n)

    def duration(splits: int) -> int:
        return cdiv(units * splits, chip.sms) * (cdiv(steps, splits) + 4)

    return tiles._replace(splits=min(range(1, min(max(steps, 1), MAX_SPLITS) + 1), key=duration))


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
