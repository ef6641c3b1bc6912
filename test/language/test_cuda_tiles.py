"""CUDA C++ that works on the registers of fragments, and on the operands of products."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tilewright as tw
import tilewright.language as T

SOURCE = r"""
#include <tl_templates/cuda/instruction/wgmma.h>
template <int N> __device__ void number(float *own) {
  for (int n = 0; n < N; ++n) own[n] += 1000 * threadIdx.x + 100 * n;
}
template <int N> __device__ int length(const float (&)[N]) { return N; }
template <tl::DataType In, tl::DataType Out, int K, class T, class S>
__device__ void start_product(S *sums, T *a, T *b) {
  tl::GmmaDescriptor left, right;
  tl::initialize_wgmma_descriptor<1, 1, 64>(left, a);
  tl::initialize_wgmma_descriptor<1, 1, 64>(right, b);
  tl::warpgroup_fence_operand(sums, 12);
  tl::warpgroup_arrive();
#pragma unroll
  for (int k = 0; k < 4; ++k)
    tl::wgmma_ss<In, In, Out, 64, 24, K, false, false>(left + 2 * k, right + 2 * k,
                                                       (uint32_t *)sums, k > 0);
  tl::warpgroup_commit_batch();
}
__device__ void set_swizzled(half_t *rows) {
  int row = threadIdx.x % 64;
  if (threadIdx.x < 64)
    for (int j = 0; j < 64; ++j) rows[row * 64 + (j ^ row % 8 * 8)] = float(row == j);
}
__device__ void store_box(const CUtensorMap &map, const void *from) {
  asm volatile("cp.async.bulk.tensor.1d.global.shared::cta.bulk_group [%0, {0}], [%1];"
               ::"l"(&map), "r"(smem_ptr_to_uint(from)) : "memory");
}
__device__ int swap_in_branches(int x) {
  int got;
  if (threadIdx.x & 1) asm volatile("shfl.sync.bfly.b32 %0, %1, 1, 31, -1;" : "=r"(got) : "r"(x));
  else asm volatile("shfl.sync.bfly.b32 %0, %1, 1, 0x1f, -1;" : "=r"(got) : "r"(-x));
  return got;
}
"""
RANDOM = np.random.default_rng(0)


def small(*shape, dtype="float16"):
    return RANDOM.integers(-3, 4, shape).astype(dtype)


def sums_place(i, j):
    return i // 16 * 32 + i % 8 * 4 + j % 8 // 2, j // 8 * 4 + i % 16 // 8 * 2 + j % 2


def test_registers_are_in_the_order_of_the_annotation(launch):
    def place(i, j):
        return i // 2 * 4 + j // 3, j % 3 * 2 + i % 2

    @T.prim_func
    def main(x: T.Tensor((16, 12), "float32"), out: T.Tensor((16, 12), "float32")):
        with T.Kernel(1, threads=32, prelude=SOURCE):
            tile, row = T.alloc_fragment((16, 12), "float32"), T.alloc_local(5, "float32")
            T.annotate_layout({tile: T.Fragment((16, 12), place)})
            T.copy(x, tile)
            T.call_extern("handle", "number<6>", tile.data)
            T.copy(tile, out)
            T.sync_threads()
            if T.get_thread_binding() == 0:
                out[0, 0] = T.call_extern("int32", "length", row.data)

    kernel, x = tw.compile(main, out_idx=-1), small(16, 12, dtype="float32")
    thread, register = place(*np.indices((16, 12)))
    expected = x + 1000 * thread + 100 * register
    expected[0, 0] = 5
    assert_array_equal(launch(kernel, x), expected)
    assert "st.local" not in kernel.get_kernel_source()


def numbered_product(threads):
    @T.prim_func
    def main(b: T.Tensor((32, 64), "float16"), out: T.Tensor((64, 32), "float32")):
        with T.Kernel(1, threads=threads, prelude=SOURCE):
            left, right = T.alloc_shared((64, 64), "float16"), T.alloc_shared((32, 64), "float16")
            sums = T.alloc_fragment((64, 32), "float32")
            T.copy(b, right)
            T.call_extern("handle", "set_swizzled", T.address_of(left[0, 0]))
            T.fence_proxy_async()
            T.sync_threads()
            T.wgmma_gemm(left, right, sums, transpose_B=True, clear_accum=True)
            T.wait_wgmma(0)
            T.call_extern("handle", "number<16>", T.address_of(sums[0, 0]))
            T.copy(sums, out)

    return main


def test_operands_and_sums_of_a_wgmma_lie_as_the_hardware_has_them(launch):
    b, (thread, register) = small(32, 64), sums_place(*np.indices((64, 32)))
    out = launch(numbered_product(128), b, out_idx=[-1], target="sm_90a")
    assert_array_equal(out, b.T + 1000 * thread + 100 * register)


def test_sums_that_two_warpgroups_share_have_no_known_order():
    with pytest.raises(tw.CompileError, match="laid out for 128 threads"):
        tw.compile(numbered_product(256), target="sm_90a").get_kernel_source()


@pytest.mark.parametrize(
    ("dtype", "sums", "names"),
    [
        ("float16", "float32", "kFloat16, tl::DataType::kFloat32, 16"),
        ("float32", "float32", "kTensorFloat32, tl::DataType::kFloat32, 8"),
        ("int8", "int32", "kInt8, tl::DataType::kInt32, 32"),
    ],
)
def test_a_product_that_the_cpp_starts(launch, dtype, sums, names):
    depth = 128 // np.dtype(dtype).itemsize

    @T.prim_func
    def main(
        a: T.Tensor((64, depth), dtype),
        b: T.Tensor((24, depth), dtype),
        out: T.Tensor((64, 24), sums),
    ):
        with T.Kernel(1, threads=128, prelude=SOURCE):
            left, right = T.alloc_shared((64, depth), dtype), T.alloc_shared((24, depth), dtype)
            total = T.alloc_fragment((64, 24), sums)
            T.annotate_layout({x: tw.layout.make_swizzled_layout(x) for x in (left, right)})
            T.annotate_layout({total: T.Fragment((64, 24), sums_place)})
            T.copy(a, left, disable_tma=True)
            T.copy(b, right, disable_tma=True)
            T.fence_proxy_async()
            T.sync_threads()
            T.call_extern("handle", f"start_product<tl::DataType::{names}>", total, left, right)
            T.wait_wgmma(0)
            T.copy(total, out)

    a, b = small(64, depth, dtype=dtype), small(24, depth, dtype=dtype)
    out = launch(main, a, b, out_idx=[-1], target="sm_90a")
    assert_array_equal(out, a.astype(sums) @ b.T.astype(sums))


def test_stores_that_the_cpp_starts_are_committed(launch):
    @T.prim_func
    def main(x: T.Tensor((32,), "float32"), out: T.Tensor((32,), "float32")):
        with T.Kernel(1, threads=32, prelude=SOURCE):
            row, me = T.alloc_shared(32, "float32"), T.get_thread_binding()
            for adds in (False, True):
                row[me] = x[me]
                T.fence_proxy_async()
                T.sync_threads()
                if me == 0:
                    if adds:
                        T.call_extern("handle", "tl::tma_store_add", row, out, 128)
                    else:
                        T.call_extern("handle", "store_box", T.ptx.tensor_map(out, [32]), row)
                    T.tma_store_arrive()
                    T.tma_store_wait(0, read=False)
                T.sync_threads()

    x = small(32, dtype="float32")
    assert_array_equal(launch(main, x, out_idx=[-1], target="sm_90a"), 2 * x)


def test_lanes_meet_at_different_shuffles(launch):
    @T.prim_func
    def main(out: T.Tensor((64,), "int32")):
        with T.Kernel(1, threads=64, prelude=SOURCE):
            me = T.get_thread_binding()
            out[me] = T.call_extern("int32", "swap_in_branches", me)

    partner = np.arange(64) ^ 1
    assert_array_equal(launch(main, out_idx=[0]), np.where(partner % 2, partner, -partner))


def test_shuffles_with_different_masks_do_not_meet(launch):
    """The upper lanes are held back, so the lower ones wait at the second shuffle meanwhile."""

    @T.prim_func
    def main(out: T.Tensor((32,), "int32")):
        with T.Kernel(1, threads=64):
            late, me = T.alloc_barrier(1), T.get_thread_binding()
            value = T.alloc_var("int32", me)
            if me < 32:
                if me >= 16:
                    T.ptx.mbarrier_wait(late, 0)
                    text = "shfl.sync.bfly.b32 $0, $1, 1, 31, 0xffff0000;"
                    value = T.ptx.asm(text, value, results="int32")
                text = "shfl.sync.bfly.b32 $0, $1, 16, 31, 0xffffffff;"
                out[me] = T.ptx.asm(text, value, results="int32")
            if me == 32:
                T.ptx.mbarrier_arrive(late)

    lanes = np.arange(32)
    out = launch(main, out_idx=[0], target="sm_90a")
    assert_array_equal(out, np.where(lanes < 16, lanes ^ 17, lanes ^ 16))


def with_own_layout():
    rows = T.alloc_shared((8, 8), "float32")
    T.annotate_layout({rows: T.Layout((8, 8), lambda i, j: (j, i))})
    return rows


def later_element():
    tile = T.alloc_fragment(32, "float32")
    T.annotate_layout({tile: T.Fragment((32,), lambda i: (i, 0))})
    return T.address_of(tile[1])


@pytest.mark.parametrize(
    ("argument", "message"),
    [(with_own_layout, "would not find its `T.Layout`"), (later_element, "its first element")],
)
def test_pointers_that_would_mislead_are_refused(argument, message):
    with pytest.raises(tw.CompileError, match=message), T.Builder(), T.Kernel(1, threads=32):
        T.call_extern("handle", "number<1>", argument())
