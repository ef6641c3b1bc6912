"""The ops that say where in the grid and the block a thread is."""

from __future__ import annotations

from tilewright_ir.attributes import CLUSTER
from tilewright_ir.linear import Int

from ...analysis.affine import most_blocks
from ...analysis.structure import attribute, grid_of, is_persistent
from ...launch import Param
from ...limits import USUAL_BLOCKS
from ..engine import Lowering, pointwise
from ..nodes import Node


def cluster_size(cx: Lowering) -> int:
    size: int = attribute(cx.kernel, CLUSTER, 1)
    return size


def cluster_rank(cx: Lowering) -> Int:
    return cx.ids.index("cluster.ctarank", cluster_size(cx))


@pointwise("tile.thread_id")
def _thread_id(cx: Lowering, node: Node) -> Int:
    return cx.range.thread + cx.range.threads.first


@pointwise("tile.cluster_rank")
def _cluster_rank(cx: Lowering, node: Node) -> Int:
    return cluster_rank(cx)


@pointwise("tile.block_id")
def _block_id(cx: Lowering, node: Node) -> Int:
    return cx.ids.block(cx.kernel, node.op.axis.value)


@pointwise("tile.grid_size")
def _grid_size(cx: Lowering, node: Node) -> Int:
    axis = node.op.axis.value
    if (size := grid_of(cx.kernel)[axis]) is not None:
        return Int(size)
    most = most_blocks(cx.kernel, axis)
    if is_persistent(cx.kernel):
        return cx.ints.counter(cx.signature.get(Param("grid", dim=axis), "i32"), most=most)
    return cx.ints.counter(cx.ids.special(f"nctaid.{'xyz'[axis]}"), least=1, most=most)


@pointwise("tile.worker_id")
def _worker_id(cx: Lowering, node: Node) -> Int:
    # ptxas makes `%clusterid` with a division, after which it no longer knows it to be uniform.
    return cx.ints.quotient(cx.ids.index("ctaid.x", USUAL_BLOCKS), cluster_size(cx))


@pointwise("tile.worker_count")
def _worker_count(cx: Lowering, node: Node) -> Int:
    size = cluster_size(cx)
    blocks = cx.ints.counter(cx.ids.special("nctaid.x"), least=size, most=USUAL_BLOCKS)
    return cx.ints.quotient(blocks, size)
