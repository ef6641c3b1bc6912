"""The tile language. Import it as `T`; docs/language.md is its reference."""

# ruff: noqa: F401

from typing import Any as _Any

from ..collector import paused as _paused
from ..fallback import compat as _compat

with _paused():  # These import MLIR and most of the other modules.
    from . import arithmetic, debugging, dtypes, entry, maths, ptx, reductions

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
from .builder import Builder, PrimFunc, annotate_name, annotate_pass_configs, func_attr
from .casts import cast, reinterpret
from .copies import clear, copy, fill, im2col, transpose
from .cuda import address_of, call_extern, import_source
from .debugging import assume, device_assert, region
from .derivatives import derivative
from .dtypes import (
    bfloat16,
    float4_e2m1fn,
    float8_e4m3fn,
    float8_e5m2,
    float8_e8m0fnu,
    float16,
    float32,
    float64,
    int4,
    int8,
    int16,
    int32,
    int64,
    tfloat32,
    uint4,
    uint8,
    uint16,
    uint32,
    uint64,
)
from .entry import const, match_buffer, prim_func
from .gathers import access_ptr, ptx_commit_group, ptx_cp_async
from .grids import make_tensor, sync_grid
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
    use_swizzle,
    ws,
)
from .layouts import Fragment, Layout, annotate_layout
from .loops import Persistent, Pipelined, grid, index_to_coordinates, serial, unroll, vectorized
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
    nextafter,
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
from .random import rng_init, rng_rand, rng_rand_float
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
from .regions import Else, If, Then, if_then_else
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
from .vectors import Broadcast, Ramp
from .walker.branches import thread_return
from .walker.functions import macro
from .walker.statements import loop_break
from .warps import (
    activemask,
    all_sync,
    any_sync,
    ballot_sync,
    get_lane_idx,
    get_warp_group_idx,
    get_warp_idx,
    match_all_sync,
    match_any_sync,
    shfl_down,
    shfl_sync,
    shfl_up,
    shfl_xor,
    shuffle_elect,
    sync_warp,
    syncthreads_and,
    syncthreads_count,
    syncthreads_or,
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
__exp = maths.fast_exp
__exp10 = maths.fast_exp10
__log = maths.fast_log
__log2 = maths.fast_log2
__log10 = maths.fast_log10
__sin = maths.fast_sin
__tan = maths.fast_tan
all_of = reductions.all_of_
any_of = reductions.any_of_


def __getattr__(name: str) -> _Any:
    """Vector types; TileLang's other spellings and hints; and `__all__`, which lists those."""
    if (vector := dtypes.named(name)) is not None and vector.lanes > 1:
        return vector
    globals()[name] = found = _compat("language").attribute(name)
    return found


def __dir__() -> list[str]:
    return __getattr__("__all__")
