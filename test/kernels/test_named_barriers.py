"""Whatever ids the author gives to barriers, the compiler's own keep out of their way."""

import numpy as np
import pytest

import tilewright as tw
import tilewright.language as T

X = np.arange(256, dtype=np.int32)


def meet_in_ptx(number):
    T.ptx.asm("bar.sync $0, 64;", number)


def vote_in_ptx(number):
    T.ptx.asm(f"bar.red.popc.u32 $0, {number}, 64, $1;", True, results="uint32")


def meet_through_a_register(number):
    T.ptx.asm("{ .reg .b32 id; mov.b32 id, $0; barrier.cta.sync.aligned id, 64; }", number)


WAYS = {
    "constant": lambda number, _: T.sync_threads(number, 64),
    "bounded": lambda number, given: T.sync_threads(number // 2 * 2 + given % 2, 64),
    "unbounded": lambda _, given: T.sync_threads(given, 64),
    "operand": lambda number, _: meet_in_ptx(number),
    "vote": lambda number, _: vote_in_ptx(number),
    "register": lambda _, given: meet_through_a_register(given),
}


@pytest.mark.parametrize("number", [0, 15])
@pytest.mark.parametrize("way", WAYS)
def test_an_id_meets_no_barrier_of_the_block_or_of_a_range(launch, way, number):
    @T.prim_func
    def main(given: T.int32, x: T.Tensor((256,), "int32"), out: T.Tensor((256,), "int32")):
        with T.Kernel(1, threads=256):
            half, whole = T.alloc_shared((128,), "int32"), T.alloc_shared((256,), "int32")
            thread = T.get_thread_binding()
            value = T.alloc_var("int32", x[thread])
            for _ in T.serial(3):
                if thread < 64:
                    WAYS[way](number, given)
                with T.ws(1):
                    half[thread - 128] = value
                    T.sync_threads()
                    value = half[255 - thread]
                whole[thread] = value
                T.sync_threads()
                value = whole[255 - thread]
            out[thread] = value

    expected = X
    for _ in range(3):
        expected = np.concatenate([expected[:128], expected[:127:-1]])[::-1]
    kernel = tw.compile(main, out_idx=-1)
    assert (launch(kernel, number, X) == expected).all()
    assert ("meet on an mbarrier" in str(kernel.explain())) == (way in ("unbounded", "register"))


@pytest.mark.parametrize("target", ["sm_80", "sm_90a", "sm_100a"])
@pytest.mark.parametrize("is_known", [True, False])
def test_an_arrival_stays_pending_across_a_pipelined_product(launch, target, is_known):
    @T.prim_func
    def main(given: T.int32, a: T.Tensor((128, 96), "float16"), c: T.Tensor((128, 128), "float32")):
        with T.Kernel(1, threads=256):
            tile, sums = T.alloc_shared((128, 32), a.dtype), T.alloc_fragment((128, 128), c.dtype)
            number = 0 if is_known else given
            with T.ws(0):
                T.named_barrier_arrive(number, 256)
            T.clear(sums)
            for step in T.Pipelined(3, num_stages=2):
                T.copy(a[0, step * 32], tile)
                T.gemm(tile, tile, sums, transpose_B=True)
            with T.ws(1):
                T.sync_threads(number, 256)
            T.copy(sums, c)

    a = np.random.default_rng(0).integers(-3, 4, (128, 96)).astype(np.float16)
    assert (launch(main, 0, a, out_idx=-1, target=target) == np.float32(a) @ a.T).all()


@pytest.mark.parametrize("threads", [48, 128])
def test_an_id_without_a_count_waits_for_the_authors_threads(launch, threads):
    @T.prim_func
    def main(x: T.Tensor((4, 64), "int32"), out: T.Tensor((64,), "int32")):
        with T.Kernel(1, threads=threads):
            row, total = T.alloc_shared((64,), "int32"), T.alloc_fragment((64,), "int32")
            T.clear(total)
            for step in T.Pipelined(4, num_stages=2):
                T.copy(x[step], row)
                T.sync_threads(1)
                for i in T.Parallel(64):
                    total[i] += row[63 - i]
            T.copy(total, out)

    x = X.reshape(4, 64)
    assert (launch(main, x, out_idx=-1) == x.sum(0)[::-1]).all()


def test_more_ranges_than_there_are_ids(launch):
    spans = [(first, last) for first in range(0, 96, 32) for last in range(first + 64, 257, 32)]

    @T.prim_func
    def main(x: T.Tensor((256,), "int32"), out: T.Tensor((256,), "int32")):
        with T.Kernel(1, threads=256):
            row, thread = T.alloc_shared((256,), "int32"), T.get_thread_binding()
            value = T.alloc_var("int32", x[thread])
            for first, last in spans:
                if first <= thread < last:
                    row[thread] = value
                    T.sync_threads()
                    value = row[first + last - 1 - thread]
            out[thread] = value

    expected = X.copy()
    for first, last in spans:
        expected[first:last] = expected[first:last][::-1]
    assert (launch(main, X, out_idx=-1) == expected).all()
