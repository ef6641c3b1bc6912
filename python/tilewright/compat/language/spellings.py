"""Other names that TileLang and TVM have for what the language does."""

from __future__ import annotations

import math
from typing import Any

import tilewright.language as T
from tilewright.compat import tvm
from tilewright.language.combiners import COMBINERS
from tilewright.language.places import refusal
from tilewright.language.scalars import Scalar

And, Or = T.all_of, T.any_of
Buffer = FragmentBuffer = LocalBuffer = SharedBuffer = T.Tensor
DataType, PrimExpr = tvm.DataType, tvm.PrimExpr
IntImm, FloatImm, Var = tvm.IntImm, tvm.FloatImm, tvm.Var
Max, Min = T.max, T.min
Serial, Unroll, Vectorized, parallel = T.serial, T.unroll, T.vectorized, T.Parallel
WarpSpecialize = T.ws
ballot = T.ballot_sync
barrier_arrive = ptx_arrive_barrier = T.mbarrier_arrive
barrier_wait = T.mbarrier_wait_parity
broadcast, ramp = T.Broadcast, T.Ramp
c2d_im2col = T.im2col
call_pure_extern = T.call_extern
cdiv = T.ceildiv
fabs, fmod = T.abs, T.truncmod
float8_e4m3, half, float, double = T.float8_e4m3fn, T.float16, T.float32, T.float64
gemm_v1 = gemm_v2 = T.gemm
get_warp_idx_sync = T.get_warp_idx
handle = T.ptr
inline = T.macro
short, int, uint, long, ulong = T.int16, T.int32, T.uint32, T.int64, T.uint64
symbolic = T.dynamic
cluster_arrive, cluster_wait = T.ptx.cluster_arrive, T.ptx.cluster_wait
make_tensor_from_addr = T.make_tensor
mbarrier_expect_tx = T.ptx.mbarrier_expect_tx
tcgen05_after_thread_sync = T.ptx.tcgen05_fence_after
tcgen05_before_thread_sync = T.ptx.tcgen05_fence_before


def Cast(dtype: object, value: Any) -> Scalar:
    return T.cast(value, dtype)


def annotate_compile_flags(flags: Any) -> None:
    T.annotate_pass_configs({"tl.device_compile_flags": flags})


def extract_lane(vector: Any, lane: Any) -> Any:
    return vector[lane]


def tvm_storage_sync(storage_scope: str) -> None:
    if storage_scope not in ("shared", "shared.dyn", "warp"):
        raise refusal(f"the scope is shared, shared.dyn or warp, not {storage_scope!r}")
    (T.sync_warp if storage_scope == "warp" else T.sync_threads)()


def buffer_store(buffer: Any, value: Any, indices: Any) -> None:
    buffer[indices] = value


def call_intrin(dtype: object, func_name: str, *args: Any) -> Any:
    """The function of `T` that has the intrinsic's name."""
    name = func_name.partition(".")[2]
    if name in ("max_nan", "min_nan"):
        return T.cast(COMBINERS[name[:3]].keeping_nan().combine(*args), dtype)
    return getattr(T, name)(*args)


def type_annotation(dtype: object) -> Any:
    return T.dtype(dtype)


def tvm_access_ptr(ptype: Any, data: Any, offset: Any, extent: Any, rw_mask: Any) -> Any:
    """The address of the element with that number, where the buffer is read as that type."""
    flat = T.view(data, [math.prod(data.shape) * data.dtype.bits // ptype.bits], ptype)
    return T.access_ptr(flat[offset])


def cluster_arrive_relaxed() -> None:
    T.ptx.cluster_arrive(relaxed=True)


def thread_binding(start: Any, stop: Any = None, thread: str = "threadIdx.x") -> Scalar:
    """`get_thread_binding` by CUDA's name for the axis. The range must be the block's."""
    axes = ["threadIdx.x", "threadIdx.y", "threadIdx.z"]
    if thread not in axes:
        raise refusal(f"the axis is one of {', '.join(axes)}, not {thread!r}")
    extent = T.get_thread_extent(axes.index(thread))
    if ((0, start) if stop is None else (start, stop)) != (0, extent):
        raise refusal(f"{thread} runs from 0 to {extent}", help="set `T.Kernel(threads=...)`")
    return T.get_thread_binding(axes.index(thread))


def _mask_first(shuffle: Any) -> Any:
    def reordered(mask: Any, value: Any, lane: Any, width: Any, warp_size: Any) -> Any:
        return shuffle(value, lane, width, mask)

    return reordered


tvm_warp_shuffle, tvm_warp_shuffle_up, tvm_warp_shuffle_down, tvm_warp_shuffle_xor = map(
    _mask_first, (T.shfl_sync, T.shfl_up, T.shfl_down, T.shfl_xor)
)
tvm_warp_activemask = T.activemask

_IMPORTED = ("annotations", "Any", "COMBINERS", "Scalar", "T", "math", "refusal", "tvm")
__all__ = [name for name in globals() if name not in _IMPORTED and not name.startswith("_")]
