"""A model of the time of a matrix product.

`benchmarks/tiles.py` fits its rates, and checks them on shapes that the fit did not see.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from tilewright.math import cdiv

from .kernels.common import Tiles
from .tiling import Chip

_PADDING_ROW_COST = 5
"""TMA fills a row outside the tensor that many times slower than it loads one."""
_REGISTERS_BESIDE_SUMS = 56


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
    parts: int = 1
    """Two if half of the columns gate the others."""
    weight_bits: int = 0
    """Of an entry of B, if that is quantised."""

    @property
    def b_bytes(self) -> float:
        return self.weight_bits / 8 or self.element_bytes

    def is_swapped(self, height: int) -> bool:
        """Whether tiles of that height are computed transposed."""
        return bool(self.weight_bits or height % 64)


class Demands(NamedTuple):
    """What a kernel asks of each resource. As rates, the microseconds that a unit of each takes."""

    # These overlap. Up to `l2_bytes` they are those of the busiest SM.
    multiplies: Any
    """Rows x columns x bytes of K."""
    crowded_multiplies: Any
    """Those again, times the share of SMs that work: the clock falls as they draw power."""
    shared_bytes: Any
    loaded_bytes: Any
    load_latencies: Any
    """Steps, over how many are under way at once."""
    waits: Any
    """Steps of one block after another, and their multiplies, where a block waits for each."""
    awaited_multiplies: Any
    decoded_weights: Any
    l2_bytes: Any
    memory_bytes: Any
    # These add.
    stored: Any
    turned: Any
    """Elements that are stored transposed, as `stored` are the others."""
    moved: Any
    rounds: Any
    merges: Any
    merged_bytes: Any
    clusters: Any
    shared_tiles: Any
    """Elements of the tiles of a last wave whose steps blocks share."""
    sharpness: Any
    """As a rate, the order of the norm that joins those that overlap."""


RATES = Demands(
    multiplies=8e-08,
    crowded_multiplies=7.79e-08,
    shared_bytes=4.27e-06,
    loaded_bytes=6.42e-06,
    load_latencies=0.923,
    waits=0.198,
    awaited_multiplies=3.13e-09,
    decoded_weights=0.0,
    l2_bytes=6.02e-08,
    memory_bytes=2.31e-07,
    stored=8.69e-05,
    turned=0.000109,
    moved=3.6e-05,
    rounds=0.47,
    merges=1.81,
    merged_bytes=4.4e-07,
    clusters=0.626,
    shared_tiles=0.000247,
    sharpness=7.47,
)
QUANTIZED_RATES = Demands(
    multiplies=9.63e-08,
    crowded_multiplies=4e-08,
    shared_bytes=1.82e-07,
    loaded_bytes=3.46e-13,
    load_latencies=0.468,
    waits=0.139,
    awaited_multiplies=5.52e-08,
    decoded_weights=1.86e-05,
    l2_bytes=2.57e-15,
    memory_bytes=2.4e-07,
    stored=0.000193,
    turned=5.79e-05,
    moved=1.26e-05,
    rounds=1.35,
    merges=1.26,
    merged_bytes=3.06e-07,
    clusters=0.506,
    shared_tiles=0.000309,
    sharpness=1.86,
)


def rates_for(problem: Product) -> Demands:
    return QUANTIZED_RATES if problem.weight_bits else RATES


def work_of(problem: Product, tiles: Tiles) -> tuple[int, int]:
    """How many blocks there are, and how many steps each takes along K."""
    blocks = cdiv(problem.m, tiles.m) * cdiv(problem.n, tiles.n) * problem.layers * tiles.splits
    return blocks, cdiv(problem.k, tiles.k * tiles.splits)


def idle_partners(problem: Product, tiles: Tiles) -> int:
    """Pairs of blocks share the larger tile, and an odd one out has a partner that only loads."""
    shares_b = tiles.n * problem.b_bytes > tiles.m * problem.element_bytes
    paired = cdiv(problem.m, tiles.m) if shares_b else cdiv(problem.n, tiles.n)
    return paired % 2 * work_of(problem, tiles)[0] // max(paired, 1)


def stage_bytes(problem: Product, tiles: Tiles) -> int:
    return int((tiles.m * problem.element_bytes + tiles.n * problem.b_bytes) * tiles.k)


def demands(problem: Product, tiles: Tiles, chip: Chip) -> Demands:
    (blocks, steps), size, m, n = work_of(problem, tiles), stage_bytes(problem, tiles), *tiles[:2]
    is_swapped, depth_bytes = problem.is_swapped(m), tiles.k * problem.element_bytes
    if tiles.shares_last_wave and tiles.panel:
        blocks += idle_partners(problem, tiles)
    waves = blocks / chip.sms if tiles.shares_last_wave else max(cdiv(blocks, chip.sms), 1)
    registers = m * n + (tiles.threads + 32) * _REGISTERS_BESIDE_SUMS
    registers += n * tiles.k // 2 if problem.weight_bits else 0
    room = chip.shared_bytes // (size * tiles.stages + 2048), 65536 // registers
    sharers = max(min(*room, cdiv(blocks, chip.sms)), 1)
    rounds, trips = waves if sharers == 1 else cdiv(int(waves), sharers), waves * steps

    multiplies = trips * depth_bytes * m * n
    if problem.promote and m < 256:  # Smaller tiles leave gaps between their products.
        multiplies *= 1.1
    # Each instruction reads 64 rows of its left operand, unless that is decoded, and all the right.
    left, right = (n, m) if is_swapped else (m, n)
    operand_rows = left // 64 * right + (0 if problem.weight_bits else left)
    padding = max(m - problem.m, 0) + max(n - problem.n, 0)
    is_awaited = problem.weight_bits or problem.promote
    shared = max(m * problem.element_bytes, n * problem.b_bytes) * tiles.k / 2 if tiles.panel else 0
    results = problem.layers * problem.m * problem.n
    return Demands(
        multiplies=multiplies,
        crowded_multiplies=multiplies * min(blocks / (waves * chip.sms), 1),
        shared_bytes=trips * (operand_rows * depth_bytes + size),
        loaded_bytes=trips * (size + _PADDING_ROW_COST * padding * depth_bytes),
        load_latencies=rounds * steps / max(tiles.stages - 1, 1),
        waits=rounds * steps * (n * 2 / tiles.threads if problem.weight_bits else 1),
        awaited_multiplies=multiplies * rounds / waves * 128 / tiles.threads * bool(is_awaited),
        decoded_weights=trips * n * tiles.k if problem.weight_bits else 0,
        l2_bytes=blocks * steps * (size - shared),
        memory_bytes=problem.layers
        * problem.k
        * (problem.m * problem.element_bytes + problem.n * problem.b_bytes),
        stored=0 if is_swapped else rounds * m * n,
        turned=rounds * m * n if is_swapped else 0,
        moved=m * n if tiles.stays_inside else 0,
        rounds=rounds,
        merges=tiles.splits > 1,
        merged_bytes=4 * results * tiles.splits if tiles.splits > 1 else 0,
        clusters=tiles.panel > 0,
        shared_tiles=m * n if tiles.shares_last_wave else 0,
        sharpness=1,
    )


def duration(asked: Demands, rates: Demands) -> Any:
    """In microseconds, leaving out what all tiles have in common. The demands may be arrays."""
    times = Demands(*[amount * rate for amount, rate in zip(asked, rates, strict=True)])
    bounds = (
        times.multiplies + times.crowded_multiplies,
        times.shared_bytes,
        times.loaded_bytes,
        times.load_latencies,
        times.waits + times.awaited_multiplies,
        times.decoded_weights,
        times.l2_bytes,
        times.memory_bytes,
    )
    # Limits that are nearly reached together slow each other down.
    overlapped = sum(bound**rates.sharpness for bound in bounds) ** (1 / rates.sharpness)
    return overlapped + sum(times[Demands._fields.index("stored") : -1])
