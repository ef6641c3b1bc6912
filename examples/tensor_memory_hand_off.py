"""One warpgroup hands a tile to another through Blackwell's tensor memory, with `T.ptx`.

`tcgen05.wait::st` orders a store only for its own warp. Without a fence, a barrier and a fence
between the store and the load, the reader may get cells that nothing has written. `tw.check` finds
that race on any machine, and names both lines.
"""

import numpy as np

import tilewright as tw
import tilewright.language as T

ROWS, COLUMNS = 128, 32


@T.macro
def sync_tensor_memory():
    T.ptx.tcgen05_fence_before()
    T.sync_threads()
    T.ptx.tcgen05_fence_after()


@tw.jit(out_idx=[0], target="sm_100a")
def hand_off(ordered):
    @T.prim_func
    def main(out: T.Tensor((ROWS, COLUMNS), "uint32")):
        with T.Kernel(1, threads=256):
            warp, row = T.get_warp_idx(), T.get_thread_binding() % ROWS
            mailbox = T.alloc_shared((1,), "uint32")
            words = T.alloc_local((COLUMNS,), "uint32")
            if warp == 0:
                T.ptx.tcgen05_alloc(mailbox, COLUMNS)
                T.ptx.tcgen05_relinquish()
            sync_tensor_memory()
            base = mailbox[0]
            own_lanes = base + (warp % 4 * 32 << 16)

            if warp < 4:
                for column in T.unroll(COLUMNS):
                    words[column] = row * COLUMNS + column + 1
                T.ptx.tcgen05_st(own_lanes, words)
                T.ptx.tcgen05_wait_st()
            if ordered:
                sync_tensor_memory()
            if warp >= 4:
                T.ptx.tcgen05_ld(words, own_lanes)
                T.ptx.tcgen05_wait_ld(words)
                for column in T.unroll(COLUMNS):
                    out[row, column] = words[column]

            sync_tensor_memory()
            if warp == 0:
                T.ptx.tcgen05_dealloc(base, COLUMNS)

    return main


if __name__ == "__main__":
    racy = tw.check(hand_off(ordered=False))
    print(racy)
    assert [finding.kind for finding in racy.findings] == ["race"]

    kernel = hand_off(ordered=True)
    print(report := tw.check(kernel))
    assert not report.findings
    np.testing.assert_array_equal(kernel(), np.arange(1, ROWS * COLUMNS + 1).reshape(ROWS, COLUMNS))
    print("With the hand-off ordered, every value arrives.")
