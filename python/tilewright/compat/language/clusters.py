"""A block's place among the clusters, and `T.copy_cluster`, by stores of the threads."""

from __future__ import annotations

import math
from typing import Any

import tilewright.language as T
from tilewright.language.buffers import Buffer
from tilewright.language.copies import paired
from tilewright.language.places import refusal
from tilewright.language.ptx.inline import run
from tilewright.language.regions import when
from tilewright.language.scalars import static_int
from tilewright.language.schedules import arrive
from tilewright.language.trace import current
from tilewright_ir.attributes import CLUSTER

__all__ = [
    "copy_cluster",
    "get_cluster_dims",
    "get_cluster_extent",
    "get_cluster_extents",
    "get_cluster_id",
    "get_cluster_ids",
    "get_cluster_size",
]


def get_cluster_size() -> int:
    attributes = current().launch.op.attributes
    return attributes[CLUSTER].value if CLUSTER in attributes else 1


def get_cluster_dims() -> list[int]:
    return [get_cluster_size(), 1, 1]


def get_cluster_id(dim: int = 0) -> Any:
    return T.get_block_binding(dim) // get_cluster_dims()[dim]


def get_cluster_ids() -> list[Any]:
    return [get_cluster_id(dim) for dim in range(len(T.get_block_bindings()))]


def get_cluster_extent(dim: int = 0) -> Any:
    return T.ceildiv(T.get_block_extent(dim), get_cluster_dims()[dim])


def get_cluster_extents() -> list[Any]:
    return [get_cluster_extent(dim) for dim in range(3)]


def copy_cluster(
    src: Any,
    dst: Any,
    *,
    dst_block: Any = None,
    cluster_mask: Any = None,
    remote_barrier: Any = None,
    eviction_policy: str | None = None,
    coalesced_width: int | None = None,
    loop_layout: Any = None,
) -> None:
    """Copies to the block `dst_block`, or gives the blocks of a mask what their first loads."""
    source, target = (buffer.squeezed() for buffer in paired(src, dst))
    if dst_block is not None and cluster_mask is not None:
        raise refusal("this takes `dst_block` or `cluster_mask`, not both")
    if dst_block is not None:
        _send(source, target, dst_block)
        if remote_barrier is not None:
            run("fence.acq_rel.cluster;", (), "tma")
            T.sync_threads()
            arrive(remote_barrier, block=dst_block, once_per="range")
        return
    if remote_barrier is not None:
        raise refusal("`remote_barrier` needs `dst_block`")
    mask = static_int(cluster_mask or 0, "the mask of blocks", 0)
    first, *others = [rank for rank in range(mask.bit_length()) if mask >> rank & 1] or [0]
    own = T.block_rank_in_cluster()
    with when(T.all_of(*(own != rank for rank in others))):
        T.copy(source, target, eviction_policy=eviction_policy)
    if others:
        T.cluster_sync()
        with when(own == first):
            for rank in others:
                _send(target, target, rank)
        T.cluster_sync()


def _send(source: Buffer, target: Buffer, rank: Any) -> None:
    bits = target.dtype.bits
    if {source.space, target.space} != {"shared"} or bits < 8 or target.dtype.lanes > 1:
        raise refusal(
            "blocks can only send numbers of whole bytes, from shared to shared memory",
            source.describe(),
            target.describe(),
        )
    with T.Parallel(math.prod(target.shape)) as number:
        position = tuple(T.index_to_coordinates(number, target.shape))
        value = T.reinterpret(T.cast(source[position], target.dtype), f"uint{bits}")
        operands = [T.ptx.address(target[position]), T.cast(rank, T.uint32)]
        text = "{ .reg .b32 far; mapa.shared::cluster.u32 far, $0, $1; "
        text += f"st.shared::cluster.b{bits} [far], $2; }}"
        word = T.cast(value, f"uint{max(bits, 16)}")
        run(text, [*operands, word], "tma", by_any_thread=True)
    T.ptx.fence_proxy_async("all")
