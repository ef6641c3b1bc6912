"""The two products of an attention step on Blackwell, instruction by instruction.

The first takes its A from tensor memory, as P @ V does: 16 ones times 16 twos make 32. The second
takes both operands from shared memory, as Q @ K does: 16 ones times 16 ones make 16. The compiler
adds no ordering around `T.ptx`, so every fence, commit and wait here is needed.
"""

import numpy as np

import tilewright as tw
import tilewright.language as T

ROWS, DEPTH = 128, 16
COLUMNS = 256
"""Of tensor memory: 8 for P, then the results at these two places."""
OUTPUT_AT, SCORES_AT = 32, 64
TWO_ONES = 0x3F803F80
"""A cell holds two neighbouring bfloat16 numbers of A."""


def descriptor(matrix):
    """`matrix[k // 8, row, k % 8]` is the K-major layout with no swizzle."""
    return T.ptx.tcgen05_descriptor(matrix, leading_bytes=matrix.shape[1] * 16, stride_bytes=128)


@T.macro
def sync_tensor_memory():
    T.ptx.tcgen05_fence_before()
    T.sync_threads()
    T.ptx.tcgen05_fence_after()


@T.macro
def await_product(done, parity):
    T.ptx.mbarrier_wait(done, parity)
    T.ptx.tcgen05_fence_after()


@T.macro
def copy_out(source, out):
    """Each thread fetches its row, 16 columns at a time."""
    part = T.alloc_local((16,), "float32")
    for first in T.serial(0, out.shape[1], 16):
        T.ptx.tcgen05_ld(part, source + first)
        T.ptx.tcgen05_wait_ld(part)
        T.copy(part, out[T.get_thread_binding(), first : first + 16])


@tw.jit(out_idx=[0, 1], target="sm_100a")
def two_products():
    @T.prim_func
    def main(output: T.Tensor((ROWS, 16), "float32"), scores: T.Tensor((ROWS, 128), "float32")):
        with T.Kernel(1, threads=ROWS):
            thread, warp = T.get_thread_binding(), T.get_warp_idx()
            v = T.alloc_shared((DEPTH // 8, 16, 8), "bfloat16")
            q = T.alloc_shared((DEPTH // 8, ROWS, 8), "bfloat16")
            k = T.alloc_shared((DEPTH // 8, 128, 8), "bfloat16")
            mailbox = T.alloc_shared((1,), "uint32")
            done = T.alloc_barrier(1)
            p = T.alloc_local((DEPTH // 2,), "uint32")

            if warp == 0:
                T.ptx.tcgen05_alloc(mailbox, COLUMNS)
                T.ptx.tcgen05_relinquish()
            sync_tensor_memory()
            base = mailbox[0]
            own_lanes = base + (warp * 32 << 16)

            T.fill(v, 2)
            T.fill(q, 1)
            T.fill(k, 1)
            T.ptx.fence_proxy_async()
            T.fill(p, TWO_ONES)
            T.ptx.tcgen05_st(own_lanes, p)
            T.ptx.tcgen05_wait_st()
            sync_tensor_memory()

            if thread == 0:
                shape = T.ptx.instruction_descriptor(ROWS, 16, "bf16")
                T.ptx.tcgen05_mma(base + OUTPUT_AT, base, descriptor(v), shape, accumulate=False)
                T.ptx.tcgen05_commit(done)
            await_product(done, 0)
            copy_out(own_lanes + OUTPUT_AT, output)
            # Every thread must have seen the barrier's first phase before the second can end.
            T.sync_threads()

            if thread == 0:
                shape = T.ptx.instruction_descriptor(ROWS, 128, "bf16")
                operands = descriptor(q), descriptor(k)
                T.ptx.tcgen05_mma(base + SCORES_AT, *operands, shape, accumulate=False)
                T.ptx.tcgen05_commit(done)
            await_product(done, 1)
            copy_out(own_lanes + SCORES_AT, scores)

            sync_tensor_memory()
            if warp == 0:
                T.ptx.tcgen05_dealloc(base, COLUMNS)

    return main


if __name__ == "__main__":
    kernel = two_products()
    print(report := tw.check(kernel))
    assert not report.findings
    output, scores = kernel()
    np.testing.assert_array_equal(output, 32)
    np.testing.assert_array_equal(scores, 16)
    print("P @ V is 32 everywhere, and Q @ K is 16.")
