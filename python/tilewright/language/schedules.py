"""Hand-written schedules: barriers, copies that complete later, and register budgets."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from mlir import ir

from tilewright_ir.attributes import LEADER_SCOPE
from tilewright_ir.builders import enum_attr
from tilewright_ir.targets import NAMED_BARRIERS, WARP_THREADS
from tilewright_ir.types import barriers_type, layout_attr

from .buffers import Buffer, Size
from .casts import cast
from .copies import as_stored, eviction, paired
from .dtypes import int32
from .hints import only_hints
from .layouts import Fragment
from .places import refusal
from .scalars import integer, plain, static, static_int
from .tiles import are_tiles
from .trace import attribute, by_threads, collective, current, segments

MAX_ARRIVALS = 2**20 - 1
MAX_BARRIERS = 4096


class Barriers:
    """An array of mbarriers. An array of one stands for that one."""

    def __init__(self, arrivals: list[int]) -> None:
        trace = current()
        self.count, self.name, self._launch = len(arrivals), "", trace.launch
        kind = barriers_type(self.count)
        with trace.launch.at_top():
            attributes = {"label": "barriers", "arrivals": arrivals}
            self._op = trace.effect("tile.alloc_barriers", [], [kind], 0, attributes)

    @property
    def value(self) -> ir.Value:
        if current().launch is not self._launch:
            raise refusal(f"`{self.name}` was allocated in another kernel")
        return self._op.result

    def name_as(self, name: str) -> None:
        if not self.name:
            self.name, self._op.attributes["label"] = name, attribute(name)

    def __len__(self) -> int:
        return self.count

    def __iter__(self) -> Iterator[Barrier]:
        return (self[index] for index in range(self.count))

    def __getitem__(self, key: Any) -> Barrier:
        index = integer(key, "the index of a barrier")
        is_plain = isinstance(plain(key), int)
        if is_plain and not -self.count <= index < self.count:
            raise refusal(f"there is no barrier {key} among the {self.count} of `{self.name}`")
        return Barrier(self, index % self.count if is_plain else index)


@dataclass(frozen=True, eq=False)
class Barrier:
    array: Barriers
    index: Size


def barrier_operands(barrier: Any) -> list[ir.Value]:
    """The array and the index, as ops on an mbarrier take them."""
    if isinstance(barrier, Barriers):
        if barrier.count > 1:
            raise refusal(f"`{barrier.name}` holds {barrier.count} barriers", help="index it")
        barrier = barrier[0]
    if not isinstance(barrier, Barrier):
        raise refusal(f"this needs a barrier from `T.alloc_barrier`, not {barrier!r}")
    return [barrier.array.value, cast(barrier.index, int32).value]


def alloc_barrier(arrive_count: Any) -> Barriers:
    """One mbarrier for each count, whose phase ends when that many threads have arrived."""
    counts = arrive_count if isinstance(arrive_count, list | tuple) else [arrive_count]
    arrivals = [static_int(count, "a barrier's count of arrivals", 1) for count in counts]
    if not 0 < len(arrivals) <= MAX_BARRIERS or max(arrivals) > MAX_ARRIVALS:
        raise refusal(f"this takes 1 to {MAX_BARRIERS} counts, each at most {MAX_ARRIVALS}")
    return Barriers(arrivals)


def arrive(mbarrier: Any, size: Any = None, block: Any = None, **options: Any) -> None:
    """`options` are attributes of `tile.arrive`."""
    groups = [[] if x is None else [cast(x, int32).value] for x in (size, block)]
    barriers, index = barrier_operands(mbarrier)
    attributes = {**options, **segments([barriers], [index], *groups)}
    operands = [barriers, index, *groups[0], *groups[1]]
    by_threads("an arrival").effect("tile.arrive", operands, attributes=attributes)


def mbarrier_arrive(mbarrier: Any, cta_id: Any = None) -> None:
    """Each thread arrives once, on the barrier of this block or of the cluster's `cta_id`."""
    arrive(mbarrier, block=cta_id)


def mbarrier_arrive_expect_tx(mbarrier: Any, tx: Any) -> None:
    """Each thread tells the barrier to expect `tx` more bytes, and arrives."""
    arrive(mbarrier, size=tx)


def cp_async_barrier_noinc(barrier: Any) -> None:
    """Each thread arrives once its `async_copy` work so far is done."""
    arrive(barrier, after_copies=True)


def mbarrier_wait_parity(mbarrier: Any, parity: Any) -> None:
    """Waits until the barrier's phase of this parity has ended."""
    number = integer(parity, "a parity")
    operands = [*barrier_operands(mbarrier), cast(number & 1, int32).value]
    by_threads("a wait").effect("tile.wait", operands)


def _named_barrier(barrier_id: Any, count: Any, no_wait: bool) -> None:
    number = integer(barrier_id, "the number of a barrier")
    if not 0 <= (static(number) or 0) < NAMED_BARRIERS:
        raise refusal(f"named barriers are numbered 0 to {NAMED_BARRIERS - 1}, not {number}")
    trace = by_threads("a barrier")
    threads = -(-len(trace.launch.scope.threads) // WARP_THREADS) * WARP_THREADS
    if count is not None:
        given = static_int(count, "the number of threads at a barrier", 1)
        if given % WARP_THREADS or given > threads:
            raise refusal(
                f"a barrier takes whole warps of the {threads} threads, not {given} threads"
            )
        threads = given
    attributes = {"count": threads, "no_wait": no_wait}
    trace.effect("tile.sync", [cast(number, int32).value], attributes=attributes)


def sync_threads(barrier_id: Any = None, arrive_count: Any = None) -> None:
    """A barrier for the current range of threads, or that named one for `arrive_count` threads."""
    if barrier_id is None:
        collective("`T.sync_threads`").effect("tile.sync")
    else:
        _named_barrier(barrier_id, arrive_count, no_wait=False)


def named_barrier_arrive(barrier_id: Any, thread_count: Any) -> None:
    """Arrives on a named barrier without waiting."""
    _named_barrier(barrier_id, thread_count, no_wait=True)


def cluster_sync() -> None:
    """A barrier for every thread of the cluster."""
    collective("`T.cluster_sync`").effect("tile.cluster_sync")


def fence_proxy_async() -> None:
    """Orders this thread's accesses to shared memory before later TMA and wgmma accesses."""
    by_threads("a fence").effect("tile.proxy_fence")


def _transfer(what: str, src: Any, dst: Any, *routes: tuple[str, str]) -> tuple[Buffer, Buffer]:
    collective(what)
    source, target = (buffer.squeezed() for buffer in as_stored(*paired(src, dst)))
    if (source.space, target.space) not in routes:
        allowed = " or ".join(f"from {a} to {b}" for a, b in routes)
        raise refusal(
            f"{what} copies {allowed} memory, not from {source.space} to {target.space}",
            help="use `T.copy`",
        )
    if source.dtype.stored is not target.dtype.stored:
        raise refusal(f"{what} cannot cast {source.dtype} to {target.dtype}", help="use `T.copy`")
    if not are_tiles(source, target):
        raise refusal(
            f"{what} needs static extents and no `T.Layout` on the tensor", help="use `T.copy`"
        )
    return source, target


def tma_copy(
    src: Any,
    dst: Any,
    *,
    barrier: Any = None,
    cluster_mask: int | None = None,
    leader_scope_threads: int | None = None,
    eviction_policy: str | None = None,
    annotations: Any = None,
) -> None:
    """Starts a TMA copy. A load adds its bytes to `barrier`; `tma_store_wait` waits for a store."""
    if cluster_mask is not None:
        advice = "use `T.copy` in a `T.Pipelined` loop, and the compiler adds multicast"
        raise refusal("`T.tma_copy` takes no `cluster_mask`", help=advice)
    only_hints(annotations)
    routes = ("global", "shared"), ("shared", "global")
    source, target = _transfer("`T.tma_copy`", src, dst, *routes)
    sides, hint = [source.value, target.value], dict[str, Any](evict=eviction(eviction_policy))
    if leader_scope_threads is not None:
        hint[LEADER_SCOPE] = scope = static_int(leader_scope_threads, "the leader's scope", 1)
        if scope % WARP_THREADS:
            raise refusal(f"a leader stands for whole warps, not for {scope} threads")
    if target.space == "global":
        current().effect("tile.tma_store", sides, attributes=hint)
    elif barrier is None:
        raise refusal("a TMA load needs a barrier", help="pass `barrier=`, from `T.alloc_barrier`")
    else:
        current().effect("tile.tma_load", [*sides, *barrier_operands(barrier)], attributes=hint)


def tma_store_wait(count: int = 0, read: bool = True) -> None:
    """Waits until at most `count` TMA stores have yet to read their source, or to finish."""
    attributes = {
        "pending": static_int(count, "the number of stores", 0),
        "source_only": bool(read),
    }
    collective("`T.tma_store_wait`").effect("tile.store_wait", attributes=attributes)


def async_copy(
    src: Any,
    dst: Any,
    *,
    coalesced_width: int | None = None,
    annotations: Any = None,
    loop_layout: Fragment | None = None,
) -> None:
    """Starts a copy to shared memory as one `cp.async` group. `ptx_wait_group` waits for it."""
    only_hints(annotations)
    source, target = _transfer("`T.async_copy`", src, dst, ("global", "shared"))
    layout = loop_layout and layout_attr(loop_layout.for_tile(target.shape, "this copy"))
    current().effect("tile.async_copy", [source.value, target.value], attributes={"layout": layout})


def ptx_wait_group(num: int = 0) -> None:
    """Waits until at most `num` groups of `async_copy` are unfinished."""
    pending = static_int(num, "the number of groups", 0)
    by_threads("a wait").effect("tile.async_wait", attributes={"pending": pending})


def set_max_nreg(reg_count: int, is_inc: Any) -> None:
    """Raises or lowers the registers of each thread of the current warpgroups."""
    count = static_int(reg_count, "the number of registers")
    if count % 8 or not 24 <= count <= 256:
        raise refusal(f"the number of registers is a multiple of 8 from 24 to 256, not {count}")
    attributes = {"count": count, "increase": bool(is_inc)}
    collective("`T.set_max_nreg`").effect("tile.set_registers", attributes=attributes)


def inc_max_nreg(reg_count: int) -> None:
    set_max_nreg(reg_count, True)


def dec_max_nreg(reg_count: int) -> None:
    set_max_nreg(reg_count, False)


def _dependent_launch(kind: str) -> None:
    action = enum_attr("GridDepActionAttr", kind)
    by_threads("dependent launch").effect("nvvm.griddepcontrol", attributes={"kind": action})


def pdl_trigger() -> None:
    """Lets the next kernel on the stream start."""
    _dependent_launch("launch_dependents")


def pdl_sync() -> None:
    """Waits until the kernel before has finished. A kernel with this may be started early."""
    _dependent_launch("wait")
