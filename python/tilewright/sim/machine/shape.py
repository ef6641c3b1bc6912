"""The dimensions of a launch, and the rules that the driver holds them to."""

from __future__ import annotations

import math
import numbers
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from tilewright.errors import LaunchError
from tilewright.sim import limits
from tilewright.sim.report import Dim3, plural

Dims = int | Sequence[int]


def dim3(name: str, value: Dims, fill: int = 1) -> Dim3:
    """One to three integers, padded with `fill`, which is also the least that is allowed."""
    items = np.atleast_1d(np.array(value, object)).tolist()
    if not 1 <= len(items) <= 3 or not all(
        isinstance(item, numbers.Integral) and int(item) >= fill for item in items
    ):
        raise LaunchError(f"{name} must be one to three integers of at least {fill}, not {value!r}")
    x, y, z = [*map(int, items), fill, fill][:3]
    return x, y, z


def indices(extent: Dim3) -> Iterator[Dim3]:
    """Every index below an extent, with x varying fastest."""
    return ((x, y, z) for z in range(extent[2]) for y in range(extent[1]) for x in range(extent[0]))


@dataclass(frozen=True)
class Shape:
    grid: Dim3
    block: Dim3
    cluster: Dim3
    shared_bytes: int
    sm_count: int
    cooperative: bool = False

    @property
    def block_threads(self) -> int:
        return math.prod(self.block)

    @property
    def cluster_blocks(self) -> int:
        return math.prod(self.cluster)

    @property
    def clusters(self) -> Dim3:
        return self.cluster_of(self.grid)

    def cluster_of(self, block: Dim3) -> Dim3:
        x, y, z = (index // size for index, size in zip(block, self.cluster, strict=True))
        return x, y, z

    def blocks_of(self, cluster: Dim3) -> list[Dim3]:
        """The blocks of a cluster, by rank."""
        x, y, z = (index * size for index, size in zip(cluster, self.cluster, strict=True))
        return [(x + i, y + j, z + k) for i, j, k in indices(self.cluster)]

    def resident_clusters(self, static_bytes: int) -> int:
        """How many clusters fit the GPU at once. Registers are not counted: ptxas assigns them."""
        per_sm = min(
            limits.SM_BLOCKS,
            limits.SM_THREADS // self.block_threads,
            limits.SM_SHARED_BYTES // (static_bytes + self.shared_bytes),
        )
        return max(min(self.sm_count * per_sm // self.cluster_blocks, sys.maxsize), 1)

    def broken_rules(
        self, directives: Mapping[str, tuple[int, ...]], static_bytes: int
    ) -> Iterator[str]:
        for name, extent, most in (
            ("grid", self.grid, limits.MAX_GRID),
            ("block", self.block, limits.MAX_BLOCK),
        ):
            if any(size > limit for size, limit in zip(extent, most, strict=True)):
                yield f"the {name} is {extent}, and may be at most {most}"
        most_threads = math.prod(directives.get("maxntid", (limits.MAX_BLOCK_THREADS,)))
        most_threads = min(most_threads, limits.MAX_BLOCK_THREADS)
        if self.block_threads > most_threads:
            yield f"a block has {self.block_threads} threads, and may have at most {most_threads}"
        for key, name, extent in (
            ("reqntid", "block", self.block),
            ("reqnctapercluster", "cluster", self.cluster),
        ):
            if key in directives and dim3(f".{key}", directives[key]) != extent:
                yield f"the {name} is {extent}, but the kernel has .{key} {directives[key]}"
        if self.cluster_blocks > limits.MAX_CLUSTER_BLOCKS:
            yield f"a cluster has {self.cluster_blocks} blocks, over {limits.MAX_CLUSTER_BLOCKS}"
        if any(size % step for size, step in zip(self.grid, self.cluster, strict=True)):
            yield f"the grid {self.grid} is not a whole number of clusters of {self.cluster}"
        used = static_bytes - limits.RESERVED_SHARED_BYTES + self.shared_bytes
        most_bytes = limits.SM_SHARED_BYTES - limits.RESERVED_SHARED_BYTES
        if used > most_bytes:
            yield f"a block has {used:,} bytes of shared memory, and may have {most_bytes:,}"
        elif self.cooperative:
            room = self.resident_clusters(static_bytes) * self.cluster_blocks
            if (count := math.prod(self.grid)) > room:
                yield (
                    f"a cooperative launch needs its {count:,} blocks on the GPU at once, and "
                    f"{plural(self.sm_count, 'SM')} can hold {room:,} of them"
                )
