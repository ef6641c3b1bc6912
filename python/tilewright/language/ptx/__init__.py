"""`T.ptx`: single instructions, which each thread runs just as they are written.

The compiler adds no barrier, fence or wait around them. docs/ptx.md is their reference.
"""

from .descriptors import instruction_descriptor, tcgen05_descriptor, wgmma_descriptor
from .inline import address, asm
from .ordering import (
    cluster_arrive,
    cluster_wait,
    elect_sync,
    fence_mbarrier_init,
    fence_proxy_async,
    mapa,
    mbarrier_arrive,
    mbarrier_expect_tx,
    mbarrier_init,
    mbarrier_inval,
    mbarrier_try_wait,
    mbarrier_wait,
)
from .tcgen05 import (
    tcgen05_alloc,
    tcgen05_commit,
    tcgen05_cp,
    tcgen05_dealloc,
    tcgen05_fence_after,
    tcgen05_fence_before,
    tcgen05_ld,
    tcgen05_mma,
    tcgen05_relinquish,
    tcgen05_st,
    tcgen05_wait_ld,
    tcgen05_wait_st,
)
from .tma import bulk_commit, bulk_load, bulk_store, bulk_wait, tensor_map, tma_load, tma_store
from .wgmma import wgmma_commit, wgmma_fence, wgmma_mma, wgmma_wait

__all__ = [
    "address",
    "asm",
    "bulk_commit",
    "bulk_load",
    "bulk_store",
    "bulk_wait",
    "cluster_arrive",
    "cluster_wait",
    "elect_sync",
    "fence_mbarrier_init",
    "fence_proxy_async",
    "instruction_descriptor",
    "mapa",
    "mbarrier_arrive",
    "mbarrier_expect_tx",
    "mbarrier_init",
    "mbarrier_inval",
    "mbarrier_try_wait",
    "mbarrier_wait",
    "tcgen05_alloc",
    "tcgen05_commit",
    "tcgen05_cp",
    "tcgen05_dealloc",
    "tcgen05_descriptor",
    "tcgen05_fence_after",
    "tcgen05_fence_before",
    "tcgen05_ld",
    "tcgen05_mma",
    "tcgen05_relinquish",
    "tcgen05_st",
    "tcgen05_wait_ld",
    "tcgen05_wait_st",
    "tensor_map",
    "tma_load",
    "tma_store",
    "wgmma_commit",
    "wgmma_descriptor",
    "wgmma_fence",
    "wgmma_mma",
    "wgmma_wait",
]
