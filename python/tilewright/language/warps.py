"""Exchanges between the threads of a warp, and votes of whole ranges."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from mlir import ir

from tilewright_ir.builders import enum_attr
from tilewright_ir.targets import WARP_THREADS

from .allocation import scratch
from .arithmetic import select
from .casts import cast, reinterpret
from .combiners import COMBINERS
from .dtypes import DType, boolean, float32, int32, uint32, uint64, unsigned
from .kernels import thread_id
from .maths import ffs, popcount
from .places import refusal
from .regions import when
from .scalars import Scalar, scalar, static_int
from .schedules import sync_threads
from .trace import by_threads, collective

ALL_LANES = 0xFFFFFFFF
_KINDS = {"sum": "add", "bitand": "and", "bitor": "or"}


def get_lane_idx(warp_size: int | None = None) -> Any:
    return thread_id() % (warp_size or WARP_THREADS)


def get_warp_idx(warp_size: int | None = None) -> Any:
    return thread_id() // (warp_size or WARP_THREADS)


def get_warp_group_idx(warp_size: int | None = None, warps_per_group: int | None = None) -> Any:
    return get_warp_idx(warp_size) // (warps_per_group or 4)


def shuffle_elect(thread_extent: int) -> Any:
    """True in one thread of each `thread_extent`, or with 0 in one of the block."""
    extent = static_int(thread_extent, "the number of threads", 0)
    return (thread_id() % extent if extent else thread_id()) == 0


def _word(value: Any) -> ir.Value:
    return cast(value, uint32).value


def _shuffle(kind: str, value: Any, offset: Any, width: Any, mask: Any) -> Scalar:
    trace, number = by_threads("a shuffle"), scalar(value)
    lanes = static_int(width, "the width of a shuffle", 1)
    if lanes > WARP_THREADS or lanes & lanes - 1:
        raise refusal(f"the width of a shuffle is a power of two up to 32, not {lanes}")
    clamp = (WARP_THREADS - lanes) << 8 | (0 if kind == "up" else WARP_THREADS - 1)
    attributes = {"kind": enum_attr("ShflKindAttr", kind)}

    def moved(word: Scalar, dtype: DType = uint32) -> Scalar:
        operands = [_word(mask), cast(word, dtype).value, _word(offset), _word(clamp)]
        shuffle = trace.effect("nvvm.shfl.sync", operands, [dtype.mlir()], 0, attributes)
        return Scalar(dtype, shuffle.result)

    if number.dtype.is_coded:
        return cast(
            _shuffle(kind, cast(number, number.dtype.decoded), offset, width, mask), number.dtype
        )
    if number.dtype is int32:  # A cast to `uint32` would stop `tile-widen-indices`.
        return moved(number, int32)
    if number.dtype is boolean:
        return cast(moved(number), boolean)
    bits = reinterpret(number, unsigned(number.dtype.bits))
    result = moved(bits)
    if bits.dtype is uint64:
        result = cast(moved(bits >> 32), uint64) << 32 | result
    return reinterpret(cast(result, bits.dtype), number.dtype)


def shfl_sync(value: Any, srcLane: Any, width: int = 32, mask: Any = ALL_LANES) -> Scalar:
    """The value of lane `srcLane` within each group of `width` lanes."""
    return _shuffle("idx", value, srcLane, width, mask)


def shfl_xor(value: Any, delta: Any, width: int = 32, mask: Any = ALL_LANES) -> Scalar:
    """The value of lane `lane ^ delta`."""
    return _shuffle("bfly", value, delta, width, mask)


def shfl_down(value: Any, delta: Any, width: int = 32, mask: Any = ALL_LANES) -> Scalar:
    """The value of lane `lane + delta`, or the thread's own past the end of its group."""
    return _shuffle("down", value, delta, width, mask)


def shfl_up(value: Any, delta: Any, width: int = 32, mask: Any = ALL_LANES) -> Scalar:
    """The value of lane `lane - delta`, or the thread's own before the start of its group."""
    return _shuffle("up", value, delta, width, mask)


def _warp_reduction(name: str) -> Callable[[Any], Scalar]:
    def reduction(value: Any) -> Scalar:
        trace, number = by_threads("a reduction over a warp"), scalar(value)
        dtype = COMBINERS[name].working_type(number.dtype)
        wide = dtype if dtype.bits >= 32 else float32 if dtype.is_float else int32
        kind = "u" * (wide.kind == "uint" and name in ("max", "min")) + _KINDS.get(name, name)
        operands = [cast(number, wide).value, _word(ALL_LANES)]
        op = trace.effect("tile.warp_reduce", operands, [wide.mlir()], 0, {"kind": kind})
        counts = dtype is boolean and name == "sum"
        return cast(Scalar(wide, op.result), wide if counts else number.dtype)

    reduction.__name__ = reduction.__qualname__ = f"warp_reduce_{name}"
    reduction.__doc__ = f"The `{name}` of a value over the lanes of the warp that are here."
    return reduction


warp_reduce_sum, warp_reduce_max, warp_reduce_min = map(_warp_reduction, ("sum", "max", "min"))
warp_reduce_bitand, warp_reduce_bitor = map(_warp_reduction, ("bitand", "bitor"))


def _ballot(predicate: Any, mask: Any) -> Scalar:
    operands = [_word(mask), cast(predicate, boolean).value]
    attributes = {"kind": enum_attr("VoteSyncKindAttr", "ballot")}
    op = by_threads("a vote").effect("nvvm.vote.sync", operands, [uint32.mlir()], 0, attributes)
    return Scalar(uint32, op.result)


def ballot_sync(predicate: Any, mask: Any = ALL_LANES) -> Scalar:
    """One bit for each lane in which the predicate holds, as a `uint64`."""
    return cast(_ballot(predicate, mask), uint64)


def any_sync(predicate: Any, mask: Any = ALL_LANES) -> Any:
    """Whether the predicate holds in any lane."""
    return _ballot(predicate, mask) != 0


def all_sync(predicate: Any, mask: Any = ALL_LANES) -> Any:
    """Whether the predicate holds in every lane."""
    return _ballot(~cast(predicate, boolean), mask) == 0


def activemask() -> Scalar:
    """One bit for each lane that is here, as a `uint64`."""
    return ballot_sync(True)


def match_any_sync(value: Any, mask: Any = ALL_LANES) -> Scalar:
    """One bit for each lane whose value has the same bits as this one's."""
    number = scalar(value)
    bits = number if number.dtype is boolean else reinterpret(number, unsigned(number.dtype.bits))
    operands = [_word(mask), bits.value if bits.dtype is uint64 else _word(bits)]
    attributes = {"kind": enum_attr("MatchSyncKindAttr", "any")}
    op = by_threads("a vote").effect("nvvm.match.sync", operands, [uint32.mlir()], 0, attributes)
    return Scalar(uint32, op.result)


def match_all_sync(value: Any, mask: Any = ALL_LANES) -> Any:
    """One bit for each lane if all have the same value, and else zero."""
    alike = match_any_sync(value, mask)
    return select(alike == _ballot(True, mask), alike, 0)


def syncthreads_count(predicate: Any) -> Any:
    """A barrier for the current range, which gives the number of threads where it holds."""
    threads = collective("a vote of the block").inner.threads
    warps = range(threads.start // WARP_THREADS, -(-threads.stop // WARP_THREADS))
    counts = scratch("shared", len(warps), int32, "votes")
    count = popcount(_ballot(predicate, ALL_LANES))
    with when(get_lane_idx() == ffs(_ballot(True, ALL_LANES)) - 1):
        counts[get_warp_idx() - warps.start] = count
    sync_threads()
    return sum(counts[warp] for warp in range(len(warps)))


def syncthreads_or(predicate: Any) -> Scalar:
    return cast(syncthreads_count(predicate) != 0, int32)


def syncthreads_and(predicate: Any) -> Scalar:
    return cast(syncthreads_count(~cast(predicate, boolean)) == 0, int32)


def sync_warp(mask: Any = None) -> None:
    """A barrier for the lanes of a warp."""
    by_threads("a barrier").effect(
        "nvvm.bar.warp.sync", [_word(ALL_LANES if mask is None else mask)]
    )
