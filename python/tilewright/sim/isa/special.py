"""Special registers."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np

from tilewright.sim.limits import RESERVED_SHARED_BYTES, SM_THREADS, WARP_THREADS
from tilewright.sim.machine.block import Block
from tilewright.sim.machine.memory import GRID_WORKSPACE, with_rank
from tilewright.sim.machine.registers import RegisterPlan
from tilewright.sim.ptx.types import Array

# These change as the block runs, so `mov` reads them itself.
CLOCKS = ("%clock", "%clock64", "%globaltimer", "%globaltimer_lo")


def _lane(block: Block) -> Array:
    return np.arange(block.width) % WARP_THREADS


def _thread_index(block: Block) -> Sequence[Array]:
    x, y, _ = block.machine.shape.block
    flat = np.arange(block.width)
    return flat % x, flat // x % y, flat // (x * y)


def _index_in_cluster(block: Block) -> Sequence[int]:
    pairs = zip(block.identity.index, block.machine.shape.cluster, strict=True)
    return [index % size for index, size in pairs]


def _sm(block: Block) -> int:
    (x, y, z), shape = block.identity.index, block.machine.shape
    return (x + shape.grid[0] * (y + shape.grid[1] * z)) % shape.sm_count


def _workspace(block: Block) -> int:
    return GRID_WORKSPACE if block.machine.shape.cooperative else 0


def syncs_grid(registers: RegisterPlan) -> bool:
    """Whether a kernel looks for the memory that a barrier across its grid needs."""
    return any(register.name == "%envreg2" for register in registers.specials)


def _axis(
    read: Callable[[Block], Sequence[Array | int]], axis: int
) -> Callable[[Block], Array | int]:
    return lambda block: read(block)[axis]


_VECTORS: dict[str, Callable[[Block], Sequence[Array | int]]] = {
    "%tid": _thread_index,
    "%ntid": lambda block: block.machine.shape.block,
    "%ctaid": lambda block: block.identity.index,
    "%nctaid": lambda block: block.machine.shape.grid,
    "%clusterid": lambda block: block.cluster.index,
    "%nclusterid": lambda block: block.machine.shape.clusters,
    "%cluster_ctaid": _index_in_cluster,
    "%cluster_nctaid": lambda block: block.machine.shape.cluster,
}

REGISTERS: dict[str, Callable[[Block], Array | int]] = {
    "WARP_SZ": lambda block: WARP_THREADS,
    "%laneid": _lane,
    "%warpid": lambda block: np.arange(block.width) // WARP_THREADS,
    "%nwarpid": lambda block: SM_THREADS // WARP_THREADS,
    "%smid": _sm,
    "%nsmid": lambda block: block.machine.shape.sm_count,
    "%gridid": lambda block: 1,
    "%cluster_ctarank": lambda block: block.rank,
    "%cluster_nctarank": lambda block: math.prod(block.machine.shape.cluster),
    "%is_explicit_cluster": lambda block: block.machine.shape.cluster_blocks > 1,
    "%lanemask_eq": lambda block: 1 << _lane(block),
    "%lanemask_le": lambda block: (2 << _lane(block)) - 1,
    "%lanemask_lt": lambda block: (1 << _lane(block)) - 1,
    "%lanemask_ge": lambda block: 2**32 - (1 << _lane(block)),
    "%lanemask_gt": lambda block: 2**32 - (2 << _lane(block)),
    # Cooperative groups keep their scratch space here.
    "%reserved_smem_offset_1": lambda block: with_rank(RESERVED_SHARED_BYTES // 4, block.rank),
    "%envreg1": lambda block: _workspace(block) >> 32,
    "%envreg2": lambda block: _workspace(block) % 2**32,
    "%dynamic_smem_size": lambda block: block.machine.shape.shared_bytes,
    "%total_smem_size": lambda block: len(block.shared.region.data) - RESERVED_SHARED_BYTES,
} | {
    f"{name}.{letter}": _axis(read, axis)
    for name, read in _VECTORS.items()
    for axis, letter in enumerate("xyz")
}


def is_reserved(name: str) -> bool:
    """Whether PTX defines a special register of this name that has no value here."""
    families = ("%envreg", "%pm", "%reserved_smem", "%aggr_smem", "%current_graph", "%clock")
    return name.startswith((*families, "%globaltimer")) or name in _VECTORS
