"""The tile language. Import it as `T`; docs/language.md is its reference."""

# ruff: noqa: F401

import types as _types
from typing import Any as _Any

from . import arithmetic, compatibility, debugging, dtypes, lacking, maths, ptx, reductions
from .allocation import (
    alloc_buffer,
    alloc_fragment,
    alloc_global,
    alloc_local,
    alloc_shared,
    alloc_var,
    empty,
    reshape,
    view,
    zeros,
)
from .arithmetic import (
    align_up,
    bitwise_and,
    bitwise_not,
    bitwise_or,
    bitwise_xor,
    ceildiv,
    floordiv,
    floormod,
    shift_left,
    shift_right,
    truncdiv,
    truncmod,
)
from .atomics import (
    atomic_add,
    atomic_addx2,
    atomic_addx4,
    atomic_and,
    atomic_cas,
    atomic_exchange,
    atomic_load,
    atomic_max,
    atomic_min,
    atomic_or,
    atomic_store,
    atomic_xor,
)
from .builder import Builder, PrimFunc, annotate_pass_configs, func_attr
from .casts import Cast, cast, reinterpret
from .compatibility import (
    annotate_consumer_reg_alloc,
    annotate_l2_hit_ratio,
    annotate_producer_reg_dealloc,
    annotate_restrict_buffers,
    evaluate,
    no_set_max_nreg,
    tma_store_arrive,
)
from .copies import clear, copy, fill, im2col, transpose
from .debugging import assume, device_assert
from .dtypes import (
    bfloat16,
    float8_e4m3fn,
    float8_e5m2,
    float16,
    float32,
    float64,
    int8,
    int16,
    int32,
    int64,
    tfloat32,
    uint8,
    uint16,
    uint32,
    uint64,
)
from .entry import const, match_buffer, prim_func
from .gathers import access_ptr, ptx_commit_group, ptx_cp_async
from .kernels import (
    ClusterKernel,
    Kernel,
    annotate_min_blocks_per_sm,
    annotate_safe_value,
    block_rank_in_cluster,
    get_block_binding,
    get_block_bindings,
    get_block_extent,
    get_block_extents,
    get_thread_binding,
    get_thread_bindings,
    get_thread_extent,
    get_thread_extents,
    thread_binding,
    use_swizzle,
    ws,
)
from .layouts import Fragment, Layout, annotate_layout
from .loops import Persistent, Pipelined, index_to_coordinates, serial, unroll, vectorized
from .maths import (
    acos,
    acosh,
    asin,
    asinh,
    atan,
    atan2,
    atanh,
    cbrt,
    ceil,
    clamp,
    clz,
    copysign,
    cos,
    cosh,
    erf,
    erfc,
    exp,
    exp2,
    exp10,
    expm1,
    fast_rcp,
    floor,
    fma,
    hypot,
    ieee_add,
    ieee_fdiv,
    ieee_fmaf,
    ieee_frcp,
    ieee_fsqrt,
    ieee_mul,
    ieee_sub,
    infinity,
    isfinite,
    isinf,
    isnan,
    log,
    log1p,
    log2,
    log10,
    max_value,
    min_value,
    nearbyint,
    popcount,
    rsqrt,
    sigmoid,
    sin,
    sinh,
    sqrt,
    tan,
    tanh,
    trunc,
)
from .parallel import Parallel
from .products import GemmWarpPolicy, dp4a, gemm, wait_wgmma, wgmma_gemm
from .reducers import alloc_reducer, finalize_reducer, reducer_init, reducer_update
from .reductions import (
    cummax,
    cumsum,
    reduce,
    reduce_absmax,
    reduce_abssum,
    reduce_argmax,
    reduce_argmin,
    reduce_bitand,
    reduce_bitor,
    reduce_bitxor,
    reduce_max,
    reduce_min,
    reduce_sum,
)
from .regions import if_then_else
from .scalars import dynamic
from .schedules import (
    alloc_barrier,
    async_copy,
    cluster_sync,
    cp_async_barrier_noinc,
    dec_max_nreg,
    fence_proxy_async,
    inc_max_nreg,
    mbarrier_arrive,
    mbarrier_arrive_expect_tx,
    mbarrier_wait_parity,
    named_barrier_arrive,
    pdl_sync,
    pdl_trigger,
    ptx_wait_group,
    set_max_nreg,
    sync_threads,
    tma_copy,
    tma_store_wait,
)
from .specs import Ref, StridedTensor, Tensor, ptr
from .tensor_cores import (
    alloc_cluster_barrier,
    alloc_tmem,
    deallocate_tmem,
    tcgen05_cp_warpx4,
    tcgen05_gemm,
    tcgen05_gemm_blockscaled,
    tcgen05_mma_arrive,
    tcgen05_sf_warp_transpose,
)
from .walker.functions import macro
from .walker.statements import loop_break
from .warps import (
    all_sync,
    any_sync,
    ballot_sync,
    get_lane_idx,
    get_warp_group_idx,
    get_warp_idx,
    shfl_down,
    shfl_sync,
    shfl_up,
    shfl_xor,
    shuffle_elect,
    sync_warp,
    warp_reduce_bitand,
    warp_reduce_bitor,
    warp_reduce_max,
    warp_reduce_min,
    warp_reduce_sum,
)

# Names that Python or this package also has.
abs = arithmetic.absolute
max = arithmetic.maximum
min = arithmetic.minimum
pow = arithmetic.power
Not = arithmetic.logical_not
Select = arithmetic.select
print = debugging.print_
dtype = dtypes.DType
bool = dtypes.boolean
round = maths.round_
__cos = maths.fast_cos
__ffs = maths.ffs
__ldg = compatibility.ldg
__exp = maths.fast_exp
__exp10 = maths.fast_exp10
__log = maths.fast_log
__log2 = maths.fast_log2
__log10 = maths.fast_log10
__sin = maths.fast_sin
__tan = maths.fast_tan
all_of = reductions.all_of_
any_of = reductions.any_of_

# Other spellings that TileLang has.
And, Or = all_of, any_of
Buffer = FragmentBuffer = LocalBuffer = SharedBuffer = Tensor
Serial, Unroll, Vectorized, parallel = serial, unroll, vectorized, Parallel
WarpSpecialize = ws
ballot = ballot_sync
barrier_arrive, barrier_wait = mbarrier_arrive, mbarrier_wait_parity
c2d_im2col = im2col
cdiv = ceildiv
disable_warp_group_reg_alloc = no_set_max_nreg
fabs, fmod = abs, truncmod
float8_e4m3, half, float, double = float8_e4m3fn, float16, float32, float64
get_warp_idx_sync = get_warp_idx
handle = ptr
inline = macro
short, int, uint, long, ulong = int16, int32, uint32, int64, uint64
symbolic = dynamic
cluster_arrive, cluster_wait = ptx.cluster_arrive, ptx.cluster_wait
tcgen05_after_thread_sync = ptx.tcgen05_fence_after
tcgen05_before_thread_sync = ptx.tcgen05_fence_before
warpgroup_wait = wait_wgmma

__all__ = sorted(
    name
    for name, value in globals().items()
    if not name.startswith("_") and not isinstance(value, _types.ModuleType)
)


def __getattr__(name: str) -> _Any:
    raise lacking.lacking_name(name, __all__)
