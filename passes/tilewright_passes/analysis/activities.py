"""What a statement of a scheduled kernel keeps its threads at, and how much work that is."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from mlir import ir
from mlir.dialects import arith, nvvm, scf

from tilewright_ir import tile
from tilewright_ir.attributes import CLUSTER, LEADER_SCOPE, PREFETCH, SCRATCH, WORK_LOOP, WORKSPACE
from tilewright_ir.targets import WARPGROUP_THREADS, WGMMA_ROWS
from tilewright_ir.types import element_bytes, element_of, is_tile, shape_of, space_of

from .buffers import is_at_address, label_of, window_of
from .effects import (
    ELEMENT_OPS,
    Access,
    accesses,
    is_collective,
    own_accesses,
    own_effects,
    pointer_accesses,
    ptx_of,
)
from .instructions import Effect
from .structure import (
    LOOPS,
    Op,
    ancestors,
    argument_attribute,
    attribute,
    definer,
    following,
    is_within,
    kernel_of,
    operands_within,
    origin,
    threads_of,
    trip_count,
    walk,
)

Kind = Literal["wait", "copy", "product", "compute"]

_WAITS: dict[type, str] = {
    tile.MmaWaitOp: "the tensor cores",
    tile.AsyncWaitOp: "cp.async copies",
    tile.StoreWaitOp: "TMA stores",
    tile.ClusterSyncOp: "the cluster",
    tile.TensorAcquireOp: "tensor memory",
    tile.TensorFreeOp: "the other threads",
    nvvm.BarrierOp: "the other threads",
}
_OPCODES: list[tuple[re.Pattern[str], Kind]] = [
    (
        re.compile(r"\b(mbarrier\.\w+_wait|(\w+\.)+wait\w*|bar(rier)?(\.cta)?\.(sync|red))\b"),
        "wait",
    ),
    (re.compile(r"\b(wgmma\.mma_async|tcgen05\.mma|mma\.sync)\b"), "product"),
    (re.compile(r"\b(cp\.(reduce\.)?async(?!\S*(commit|mbarrier\.arrive))|tcgen05\.cp)\b"), "copy"),
]
_WGMMA = re.compile(r"\bwgmma\.mma_async\S*\.m64n(\d+)k(\d+)")
_WGMMA_DEPTH_BYTES = 32
_FREE = (tile.SplatOp, tile.UndefOp, tile.SettleOp, tile.NameOp, arith.ConstantOp)


@dataclass(frozen=True)
class Activity:
    kind: Kind
    label: str = ""
    """For a wait, what it waits for. Names stand in backticks."""


@dataclass(frozen=True)
class Traffic:
    argument: int | None
    """None for a tensor at an address that the kernel computed."""
    writes: bool
    size_bytes: int | None
    """None if it is not known while compiling."""


@dataclass(frozen=True)
class Work:
    """What all threads of its range do when some statements run once."""

    flops: int = 0
    mma_bytes: int = 0
    """In the unit of `Target.mma_bytes_per_cycle`."""
    has_other_products: bool = False
    """Those whose size, or whose cost to the tensor cores, is not known."""
    traffic: tuple[Traffic, ...] = ()


def activity_of(op: Op) -> Activity | None:
    """That of a statement taken whole. None for bookkeeping: indices, fences and arrivals."""
    if isinstance(op, scf.WhileOp) and WORK_LOOP not in op.attributes and (polled := _polled(op)):
        return Activity("wait", polled)
    if (awaited := _awaited(op)) is not None:
        return Activity("wait", awaited)
    if isinstance(op, tile.GemmOp | tile.TensorMmaOp):
        names = (
            f"`{label_of(value)}`" if space_of(value) else "registers" for value in (op.a, op.b)
        )
        return Activity("product", " @ ".join(names))
    if (text := ptx_of(op)) is not None:
        found = ((pattern.search(text), kind) for pattern, kind in _OPCODES)
        return next((Activity(kind, f"`{match[0]}`") for match, kind in found if match), None)
    if _copies(op):
        sides = [
            ", ".join(
                dict.fromkeys(f"`{label_of(a.buffer)}`" for a in _ends(op) if a.writes == side)
            )
            for side in (False, True)
        ]
        target = "L2" if PREFETCH in op.attributes else sides[1]
        return Activity("copy", f"{sides[0] or 'registers'} to {target or 'registers'}")
    return Activity("compute") if any(map(_computes, walk(op))) else None


def _awaited(op: Op) -> str | None:
    if isinstance(op, tile.WaitOp):
        barriers = origin(op.barriers)
        name, _, state = (label := barriers.label.value).rpartition(" ")
        if SCRATCH in barriers.attributes and state in ("full", "empty"):
            names = _rings_of(barriers, name)
            return f"{names} to be {'filled' if state == 'full' else 'free'}"
        return f"the mbarrier `{label}`"
    if isinstance(op, tile.SyncOp):
        return None if op.no_wait else "the other threads" if op.id is None else "a named barrier"
    if isinstance(op, nvvm.GriddepcontrolOp) and Effect.LAUNCH in own_effects(op):
        return "the kernel before"
    return _WAITS.get(type(op))


def _rings_of(barriers: Op, channel: str) -> str:
    """Rings that TMA fills in step share the barriers of the first."""
    loads = walk(kernel_of(barriers), tile.TmaLoadOp)
    own = [
        label_of(op.target) for op in loads if origin(op.barriers).label.value == f"{channel} full"
    ]
    return " and ".join(f"`{name}`" for name in dict.fromkeys(own or [channel]))


def _polled(loop: Op) -> str | None:
    """What a loop waits for, if it does nothing but look at that."""
    inner = walk(loop)[1:]
    if any(map(is_collective, inner)):
        return None
    for op in inner:
        if isinstance(op, tile.AtomicOp) and op.kind.value in ("load", "cas"):
            return f"`{label_of(op.buffer)}` to change"
        if ptx_of(op) is not None and Effect.WAITS | Effect.MBARRIER in own_effects(op):
            return "an mbarrier"
    return None


def _copies(op: Op) -> bool:
    if isinstance(op, tile.ReadOp | tile.WriteOp):
        return bool(accesses(op, "global"))
    if isinstance(op, tile.ParallelOp):
        return bool(walk(op, tile.AsyncMoveOp))
    kinds = tile.TmaLoadOp | tile.TmaStoreOp | tile.AsyncCopyOp | tile.CopyOp | tile.TensorCopyOp
    return isinstance(op, kinds)


def _ends(op: Op) -> list[Access]:
    """The source and the target of a copy."""
    if isinstance(op, tile.ParallelOp):
        return [access for move in walk(op, tile.AsyncMoveOp) for access in own_accesses(move)]
    return accesses(op, "global") if isinstance(op, tile.WriteOp) else own_accesses(op)


def _computes(op: Op) -> bool:
    if isinstance(op, _FREE) or (op.regions and not isinstance(op, tile.ParallelOp)):
        return False
    if isinstance(op, tile.ParallelOp) or accesses(op, "global", "shared", "tmem"):
        return True
    return any(is_tile(value) or isinstance(value.type, ir.FloatType) for value in op.results)


def loads_of(statements: Sequence[Op]) -> str:
    """The tensors whose loads may hold them up. A thread waits for one at its first use."""
    sources = [definer(value) for op in statements for value in op.operands]
    reads = [op for op in sources if isinstance(op, tile.ReadOp) and _first_user(op) in statements]
    found = (a for op in (*reads, *statements) for a in accesses(op, "global") if not a.writes)
    return ", ".join(dict.fromkeys(f"`{label_of(access.buffer)}`" for access in found))


def _first_user(read: tile.ReadOp) -> Op:
    return next(op for op in following(read) if read.result in operands_within(op))


def work_of(statements: Sequence[Op]) -> Work:
    """Both sides of a branch inside them count, and so does what a mask leaves out."""
    flops, mma_bytes, has_others = 0, 0, False
    traffic: list[Traffic] = []
    for statement in statements:
        for op in walk(statement):
            times = _times(op, statement)
            traffic += _traffic(op, times)
            if (activity := None if op.regions else activity_of(op)) and activity.kind == "product":
                own_flops, own_bytes = _size_of_product(op)
                flops += own_flops * (times or 0)
                mma_bytes += own_bytes * (times or 0)
                has_others |= times is None or not own_bytes
    return Work(flops, mma_bytes, has_others, tuple(traffic))


def _times(op: Op, statement: Op) -> int | None:
    """How often it runs, over all threads if each runs it by itself."""
    around = [outer for outer in ancestors(op) if is_within(outer, statement)]
    counts = [
        trip_count(o) if isinstance(o, scf.ForOp) else None for o in around if isinstance(o, LOOPS)
    ]
    points = [math.prod(outer.shape) for outer in around if isinstance(outer, tile.ParallelOp)]
    if isinstance(op, (*ELEMENT_OPS, tile.AsyncMoveOp)):
        counts += points or [threads_of(op).count]
    elif scope := attribute(op, LEADER_SCOPE):
        counts.append(max(threads_of(op).count // scope, 1))
    return None if None in counts else math.prod(count or 0 for count in counts)


def _traffic(op: Op, times: int | None) -> Iterator[Traffic]:
    """That of the kernel's own tensors. The compiler's workspaces stay in L2."""
    if PREFETCH in op.attributes:
        return
    for access in own_accesses(op) or pointer_accesses(op):
        if space_of(access.buffer) != "global" or argument_attribute(access.root, WORKSPACE):
            continue
        if isinstance(op, tile.AtomicOp) and op.kind.value == (
            "load" if access.writes else "store"
        ):
            continue
        size = None
        if times is not None and ptx_of(op) is None:
            is_element = isinstance(op, (*ELEMENT_OPS, tile.AsyncMoveOp))
            elements = 1 if is_element else math.prod(shape_of(access.buffer))
            size = times * elements * element_bytes(access.buffer)
            if isinstance(op, tile.TmaLoadOp) and op.multicast:
                size //= attribute(kernel_of(op), CLUSTER, 1)
        is_elsewhere = is_at_address(window_of(access.buffer).base)
        yield Traffic(None if is_elsewhere else access.root.arg_number, access.writes, size)


def _size_of_product(op: Op) -> tuple[int, int]:
    """Its operations and its `mma_bytes`, or zero for what is not known."""
    if (text := ptx_of(op)) is not None:
        groups = threads_of(op).count // WARPGROUP_THREADS
        shapes = [(groups * WGMMA_ROWS * int(n), int(k)) for n, k in _WGMMA.findall(text)]
        return sum(2 * sums * k for sums, k in shapes), sum(
            s * _WGMMA_DEPTH_BYTES for s, _ in shapes
        )
    is_gemm = isinstance(op, tile.GemmOp)
    sums, size = math.prod(shape_of(op.result if is_gemm else op.d)), element_bytes(op.a)
    depth = shape_of(op.a)[-2 if op.transpose_a else -1]
    is_packed = not is_gemm and len(op.scales) > 0 and isinstance(element_of(op.a), ir.IntegerType)
    # The tensor cores take `f64` at a rate of its own.
    return 2 * sums * depth * (1 + is_packed), sums * depth * size * (size < 8)
