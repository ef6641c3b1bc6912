"""Hand-written layouts."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tilewright as tw
import tilewright.language as T
from tilewright import layout


def test_inference_picks_the_least_replication(launch):
    @T.prim_func
    def main(s: T.Tensor(4, "float32"), out: T.Tensor((2, 128, 4), "float32")):
        with T.Kernel(1, threads=128):
            pinned = T.alloc_fragment((128, 4), "float32")
            free = T.alloc_fragment((128, 4), "float32")
            row = T.alloc_fragment(4, "float32")
            T.annotate_layout({pinned: T.Fragment(pinned.shape, lambda i, j: (i, j))})
            T.copy(s, row)
            for i, j in T.Parallel(128, 4):
                pinned[i, j] = row[j]
            for i, j in T.Parallel(128, 4):
                free[i, j] = row[j]
            T.copy(pinned, out[0])
            T.copy(free, out[1])

    kernel, s = tw.compile(main, out_idx=1), np.arange(4, dtype=np.float32)
    assert (launch(kernel, s) == s).all()
    assert [kernel.layouts[name].registers for name in ("pinned", "free", "row")] == [4, 4, 4]


def test_a_loop_may_not_write_what_its_threads_do_not_own_even_in_dead_code():
    loop = T.Fragment((8, 4), lambda i, j, n: (i * 4 + n % 4 + n // 4 * 32, j), replicate=8)
    owners = T.Fragment((8, 4), lambda i, j, n: (i * 4 + j + n * 32, 0), replicate=2)

    @T.prim_func
    def main():
        with T.Kernel(1, threads=64):
            tile = T.alloc_fragment((8, 4), "float32")
            T.annotate_layout({tile: owners})
            for i, j in T.Parallel(8, 4, loop_layout=loop):
                tile[i, j] = 1

    with pytest.raises(tw.CompileError, match=r"Layout infer conflict: thread 0 .*`tile\[0, 1\]`"):
        tw.compile(main)


@pytest.mark.parametrize("by_copy", [False, True])
def test_a_replicated_fragment_is_written_out_once_from_registers(launch, ints, by_copy):
    @T.prim_func
    def main(x: T.Tensor(128, "float32"), out: T.Tensor(128, "float32")):
        with T.Kernel(1, threads=128):
            tile = T.alloc_fragment(128, "float32")
            T.annotate_layout({tile: layout.make_fully_replicated_layout_fragment(tile, 128)})
            for i in T.serial(128):
                tile[i] = x[i]
            if by_copy:
                T.copy(tile, out)
            else:
                for i in T.Parallel(128):
                    out[i] += tile[i]

    kernel = tw.compile(main)
    launch(kernel, x := ints(128), out := np.zeros(128, np.float32))
    assert_array_equal(out, x)
    assert kernel.layouts["tile"].replication == 128
    assert (kernel.resources.shared_bytes, kernel.resources.local_bytes) == (0, 0)


@pytest.mark.parametrize(
    "owner",
    [
        lambda i, j: i % 8 * 4 + j // 2 % 4 + i // 8 * 32,
        lambda i, j: j * 4 + i % 4,
        lambda i, j: T.floordiv(j, 4) + (i * 4 if i < 16 else 0),
    ],
)
def test_a_loop_layout_says_which_thread_runs_each_iteration(launch, owner):
    @T.prim_func
    def main(out: T.Tensor((16, 16), "int32")):
        with T.Kernel(1, threads=64):
            for i, j in T.Parallel(16, 16, loop_layout=T.Fragment((16, 16), None, owner)):
                out[i, j] = T.get_thread_binding()

    assert launch(main, out_idx=0).tolist() == [[owner(i, j) for j in range(16)] for i in range(16)]


@pytest.mark.parametrize(
    ("make", "span"),
    [
        (layout.make_linear_layout, 0),
        (layout.make_quarter_bank_swizzled_layout, 32),
        (layout.make_half_bank_swizzled_layout, 64),
        (layout.make_swizzled_layout, 128),
    ],
)
def test_shared_layouts_change_no_result(launch, ints, make, span):
    @T.prim_func
    def main(x: T.Tensor((64, 64), "float16"), out: T.Tensor((64, 64), "float32")):
        with T.Kernel(1):
            tile, total = T.alloc_shared((64, 64), "float16"), T.alloc_fragment((64, 64), "float32")
            T.annotate_layout({tile: make(tile)})
            T.copy(x, tile)
            T.gemm(tile, tile, total, clear_accum=True)
            T.copy(total, out)

    kernel, x = tw.compile(main, out_idx=1), ints((64, 64), np.float16)
    assert f'tile.alloc "tile" {{swizzle = {span} ' in main.script()
    assert_array_equal(launch(kernel, x), x.astype(float) @ x)


def test_a_tensor_layout_moves_its_elements(launch, ints):
    blocked = T.Layout((12, 16), lambda i, j: [j // 4, i, j % 4])

    @T.prim_func
    def main(x: T.Tensor((16, 16), "float32"), out: T.Tensor((12, 16), "float32")):
        with T.Kernel(1):
            tile = T.alloc_fragment((16, 16), "float32")
            T.annotate_layout({out: blocked})
            T.copy(x, tile)
            T.copy(tile, out[0, 0])
            T.atomic_add(out[0, 0], tile)

    x = ints((16, 16))
    want = 2 * x[:12].reshape(12, 4, 4).transpose(1, 0, 2)
    assert_array_equal(launch(main, x, out_idx=1).ravel(), want.ravel())


def test_products_and_reductions_follow_a_tensor_layout(launch, ints):
    Row = T.Tensor(16, "float32")

    @T.prim_func
    def main(
        x: T.Tensor((16, 16), "float16"),
        product: T.Tensor((16, 16), "float32"),
        sums: Row,
        best: Row,
        where: T.Tensor(16, "int32"),
    ):
        with T.Kernel(1):
            backwards = T.Layout((16,), lambda i: [15 - i])
            flipped = T.Layout((16, 16), lambda i, j: [j, i])
            T.annotate_layout(
                {product: flipped, sums: backwards, best: backwards, where: backwards}
            )
            T.gemm(x, x, product)
            T.reduce_sum(product, sums, clear=False)
            T.reduce_argmax(x, where, values=best)

    x, product, sums = ints((16, 16), np.float16), ints((16, 16)), np.arange(16, dtype="f4")
    want = product.T + x.astype("f4") @ x
    best, where = launch(main, x, product, sums, out_idx=[3, 4])
    assert_array_equal(product.T, want)
    assert_array_equal(sums, np.arange(16) + want.sum(1)[::-1])
    assert_array_equal([best[::-1], where[::-1]], [x.max(1), x.argmax(1)])
