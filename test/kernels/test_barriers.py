"""The compiler's barriers beside the author's."""

import numpy as np
import pytest

import tilewright as tw
import tilewright.language as T

NO_BARRIERS = {tw.PassConfigKey.TL_DISABLE_THREAD_STORAGE_SYNC: True}
X = np.arange(256, dtype=np.int32)


def test_no_barrier_holds_back_the_role_that_an_earlier_one_waits_for(launch):
    @T.prim_func
    def main(x: T.Tensor((256,), "int32"), out: T.Tensor((256,), "int32")):
        with T.Kernel(1, threads=256):
            table = T.alloc_shared((256,), "int32")
            message = T.alloc_shared((256,), "int32")
            sent = T.alloc_barrier(128)
            table[T.get_thread_binding()] = x[T.get_thread_binding()]
            with T.ws(0):
                T.mbarrier_wait_parity(sent, 0)
                T.copy(message, out)
            with T.ws(1):
                for i in T.Parallel(256):
                    message[i] = table[255 - i]
                T.mbarrier_arrive(sent)

    np.testing.assert_array_equal(launch(main, X, out_idx=1), X[::-1])


def test_a_barrier_between_nested_ranges_leaves_out_a_waiting_role(launch):
    @T.prim_func
    def main(x: T.Tensor((256,), "int32"), out: T.Tensor((256,), "int32")):
        with T.Kernel(1, threads=256):
            table = T.alloc_shared((256,), "int32")
            message = T.alloc_shared((256,), "int32")
            sent, thread = T.alloc_barrier(32), T.get_thread_binding()
            if thread >= 128:
                T.mbarrier_wait_parity(sent, 0)
                T.copy(message, out)
            if thread < 128:
                for i in T.Parallel(256):
                    table[i] = x[i]
            if thread < 32:
                for i in T.Parallel(256):
                    message[i] = table[255 - i]
                T.mbarrier_arrive(sent)

    np.testing.assert_array_equal(launch(main, X, out_idx=1), X[::-1])


def reversal(syncs):
    @T.prim_func
    def main(x: T.Tensor((256,), "int32"), out: T.Tensor((256,), "int32")):
        with T.Kernel(1, threads=128):
            tile = T.alloc_shared((256,), "int32")
            for i in T.Parallel(256):
                tile[255 - i] = x[i]
            if syncs:
                T.sync_threads()
            T.copy(tile, out)

    return tw.compile(main, pass_configs=NO_BARRIERS)


def test_with_barriers_off_the_authors_are_the_only_ones(launch):
    launch(kernel := reversal(syncs=True), X, out := np.zeros_like(X))
    np.testing.assert_array_equal(out, X[::-1])
    assert kernel.mlir().count("tile.sync") == 1
    assert "race" in {finding.kind for finding in tw.check(reversal(syncs=False), X, out).findings}


def test_with_barriers_off_one_statement_still_orders_itself(launch):
    @T.prim_func
    def main(x: T.Tensor((256,), "int32"), total: T.Tensor((1,), "int32")):
        with T.Kernel(1, threads=128):
            T.copy(x[0:200], x[56:256])
            T.sync_threads()
            T.reduce_sum(x, total, dim=0)

    launch(main, x := X.copy(), total := np.zeros(1, np.int32), pass_configs=NO_BARRIERS)
    np.testing.assert_array_equal(x, [*X[:56], *X[:200]])
    assert total[0] == x.sum()


def test_with_barriers_off_a_persistent_block_finishes_a_tile_before_the_next(launch, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_SIM_SMS", "1")

    @T.prim_func
    def main(x: T.Tensor((3, 256), "int32"), out: T.Tensor((3, 256), "int32")):
        with T.Kernel(3, threads=128) as block:
            T.annotate_min_blocks_per_sm(1)
            row = T.alloc_shared((256,), "int32")
            turned = T.alloc_shared((256,), "int32")
            for _ in T.Pipelined(2, num_stages=2):
                T.copy(x[block, :], row)
                for i in T.Parallel(256):
                    turned[i] = row[i]
            T.sync_threads()
            for i in T.Parallel(256):
                out[block, i] = turned[255 - i]

    x = np.arange(768, dtype=np.int32).reshape(3, 256)
    kernel = tw.compile(main, out_idx=1, pass_configs=NO_BARRIERS)
    assert "tile.worker_id" in kernel.mlir() or kernel.target == "sm_80"
    np.testing.assert_array_equal(launch(kernel, x), x[:, ::-1])


def test_what_a_waiting_role_wrote_is_ordered_after_the_role_that_frees_it(launch):
    @T.prim_func
    def main(x: T.Tensor((256,), "int32"), out: T.Tensor((256,), "int32")):
        with T.Kernel(1, threads=256):
            table = T.alloc_shared((256,), "int32")
            asked, answered = T.alloc_barrier(128), T.alloc_barrier(128)
            with T.ws(0):
                for i in T.Parallel(256):
                    table[i] = x[i]
                T.mbarrier_arrive(asked)
                T.mbarrier_wait_parity(answered, 0)
            with T.ws(1):
                T.mbarrier_wait_parity(asked, 0)
                T.mbarrier_arrive(answered)
            for i in T.Parallel(256):
                out[i] = table[255 - i]

    np.testing.assert_array_equal(launch(main, X, out_idx=1), X[::-1])


@pytest.mark.parametrize("gemm", [T.gemm, T.gemm_v1, T.gemm_v2])
def test_a_product_is_ordered_where_the_author_has_nothing_that_could(launch, gemm):
    @T.prim_func
    def main(x: T.Tensor((32, 32), "float16"), out: T.Tensor((32, 32), "float32")):
        with T.Kernel(1, threads=128):
            tile, total = T.alloc_shared((32, 32), "float16"), T.alloc_fragment((32, 32), "float32")
            for i, j in T.Parallel(32, 32):
                tile[i, j] = x[j, i]
            gemm(tile, tile, total, clear_accum=True)
            T.copy(total, out)

    x = (np.arange(1024).reshape(32, 32) % 5).astype(np.float16)
    got = launch(main, x, out_idx=1, pass_configs=NO_BARRIERS)
    np.testing.assert_array_equal(got, x.T @ x.T)


def test_buffers_that_only_lend_their_bytes_to_tma_share_one_fence(launch):
    @T.prim_func
    def main(x: T.Tensor((64, 128), "int32"), out: T.Tensor((64, 128), "int32")):
        with T.Kernel(1024, threads=128) as block:
            first, last = T.alloc_shared((64, 128), "int32"), T.alloc_shared((64, 128), "int32")
            tile = T.alloc_fragment((64, 128), "int32")
            T.copy(x, tile)
            for _ in T.unroll(3):
                T.copy(tile, first)
                for i, j in T.Parallel(64, 128):
                    tile[i, j] = first[63 - i, j] + 1
            for i, j in T.Parallel(64, 128):
                last[i, 127 - j] = tile[i, j]
            if block == 0:
                T.copy(last, out)

    kernel = tw.compile(main, out_idx=1, target="sm_90a")
    assert "take turns" in str(kernel.explain())
    assert kernel.get_kernel_source().count("fence.proxy.async") == 1
    assert not tw.check(kernel, np.zeros((64, 128), np.int32), blocks=[0]).findings
