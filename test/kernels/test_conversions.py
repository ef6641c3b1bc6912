"""Tiles that change layouts or memories, by the cheapest way."""

import itertools
import re

import numpy as np
import pytest

import tilewright as tw
import tilewright.language as T


def integers(shape, dtype, seed=0):
    return np.random.default_rng(seed).integers(-3, 4, shape).astype(dtype)


def remarks(kernel, topic):
    return [remark for remark in kernel.variants[0].remarks if remark.topic == topic]


def ptx(kernel):
    return kernel.get_kernel_source()


LAYOUTS = {
    "runs": lambda i, j: (i * 2 + j // 8, j % 8),
    "pairs": lambda i, j: (
        i // 16 * 32 + i % 8 * 4 + j % 8 // 2,
        j // 8 * 4 + i // 8 % 2 * 2 + j % 2,
    ),
    "dealt": lambda i, j: (i // 16 * 32 + i % 2 * 16 + j, i % 16 // 2),
}


@pytest.mark.parametrize(
    ("dtype", "source", "target"),
    [
        (dtype, *pair)
        for dtype, pair in zip(
            ["float16", "float32", "int8", "int64", "bool", "float16"],
            itertools.permutations(LAYOUTS, 2),
            strict=True,
        )
    ],
)
def test_elements_that_stay_in_their_warp(launch, dtype, source, target):
    @T.prim_func
    def main(x: T.Tensor((32, 16), dtype), out: T.Tensor((32, 16), dtype)):
        with T.Kernel(1, threads=64):
            first, second = (T.alloc_fragment((32, 16), dtype) for _ in range(2))
            layouts = (T.Fragment((32, 16), LAYOUTS[name]) for name in (source, target))
            T.annotate_layout(dict(zip((first, second), layouts, strict=True)))
            T.copy(x, first)
            T.clear(x)
            T.copy(first, second)
            T.copy(second, out)

    x = np.random.default_rng(0).integers(0, 2 if dtype == "bool" else 120, (32, 16)).astype(dtype)
    kernel = tw.compile(main, out_idx=[-1])
    np.testing.assert_array_equal(launch(kernel, x.copy()), x)
    (conversion,) = remarks(kernel, "conversion")
    assert conversion.help and 0 < conversion.cost < 1
    assert ("shuffles" in conversion.text) == ("shfl.sync.idx" in ptx(kernel))
    assert "shuffles" in conversion.text or dtype == "int64" or "dealt" in (source, target)


def two_products(rows, threads, middle, target="sm_90a", dtype="float16"):
    """`middle` takes the first product to the second."""

    @T.prim_func
    def main(
        x: T.Tensor((rows, 64), dtype),
        y: T.Tensor((64, 64), dtype),
        out: T.Tensor((rows, 64), "float32"),
    ):
        with T.Kernel(1, threads=threads):
            left, right = T.alloc_shared((rows, 64), dtype), T.alloc_shared((64, 64), dtype)
            first, second = (T.alloc_fragment((rows, 64), "float32") for _ in range(2))
            T.copy(x, left)
            T.copy(y, right)
            T.clear(second)
            for _ in T.serial(2):
                T.gemm(left, right, first, transpose_B=True, clear_accum=True)
                middle(first, right, second)
            T.copy(second, out)

    return tw.compile(
        main, out_idx=[-1], target=target, pass_configs={"tw.disable_more_threads": True}
    )


def check_two_products(launch, kernel, rows, between=lambda first: first):
    x, y = integers((rows, 64), np.float16), integers((64, 64), np.float16, 1)
    first = x.astype(np.float32) @ y.T
    np.testing.assert_array_equal(launch(kernel, x, y), 2 * between(first) @ y.T)


@T.macro
def copied_to_shared(first, right, second):
    weights = T.alloc_shared(first.shape, "float16")
    T.copy(first, weights)
    T.gemm(weights, right, second, transpose_B=True)


@T.macro
def stored_to_shared(first, right, second):
    weights = T.alloc_shared(first.shape, "float16")
    for i, j in T.Parallel(*first.shape):
        weights[i, j] = first[i, j]
    T.gemm(weights, right, second, transpose_B=True)


@pytest.mark.parametrize("target", ["sm_80", "sm_90a", "sm_100a"])
@pytest.mark.parametrize("middle", [copied_to_shared, stored_to_shared])
def test_weights_skip_shared_memory(launch, middle, target):
    kernel = two_products(128, 128, middle, target)
    check_two_products(launch, kernel, 128)
    assert not remarks(kernel, "conversion")
    assert ('"weights"' in kernel.mlir("scheduled")) == (target == "sm_100a")


def test_a_transposed_store_uses_stmatrix(launch):
    @T.macro
    def middle(first, right, second):
        weights = T.alloc_shared((64, 64), "float16")
        for i, j in T.Parallel(64, 64):
            weights[j, i] = first[i, j]
        T.gemm(right, weights, second)

    x, y = integers((64, 64), np.float16), integers((64, 64), np.float16, 1)
    kernel = two_products(64, 128, middle)
    np.testing.assert_array_equal(launch(kernel, x, y), 2 * y @ (x.astype(np.float32) @ y.T).T)
    assert re.search(r"stmatrix\S*\.trans", ptx(kernel)) and not remarks(kernel, "banks")


def test_one_warp_transposes_by_movmatrix(launch):
    @T.macro
    def middle(first, right, second):
        weights = T.alloc_fragment((64, 64), "float16")
        T.copy(first, weights)
        T.gemm(weights, right, second, transpose_A=True, transpose_B=True)

    kernel = two_products(64, 32, middle, "sm_80")
    check_two_products(launch, kernel, 64, np.transpose)
    assert "movmatrix" in ptx(kernel) and "layout conversion" not in kernel.mlir("scheduled")


@pytest.mark.parametrize("target", ["sm_80", "sm_90a"])
def test_three_exchanges_of_a_thin_product_share_two_barriers(launch, target):
    @T.macro
    def middle(first, right, second):
        most, total = (T.alloc_fragment((16,), "float32") for _ in range(2))
        weights = T.alloc_fragment((16, 64), "float16")
        T.reduce_max(first, most, dim=1)
        for i, j in T.Parallel(16, 64):
            first[i, j] -= most[i]
        T.reduce_sum(first, total, dim=1)
        T.copy(first, weights)
        T.gemm(weights, right, second, transpose_B=True)
        for i, j in T.Parallel(16, 64):
            second[i, j] += total[i]

    x, y = integers((16, 64), np.float16), integers((64, 64), np.float16, 1)
    first = x.astype(np.float32) @ y.T
    first -= first.max(1, keepdims=True)
    kernel = two_products(16, 128, middle, target)
    np.testing.assert_array_equal(launch(kernel, x, y), 2 * (first @ y.T + first.sum(1)[:, None]))
    loop = kernel.mlir("scheduled").rpartition("scf.for")[2].partition("scf.yield")[0]
    assert loop.count("tile.sync") == 2


@pytest.mark.parametrize("target", ["sm_80", "sm_90a", "sm_100a"])
@pytest.mark.parametrize("is_overwritten", [False, True])
def test_a_gemm_reads_the_buffer_behind_a_copy(launch, target, is_overwritten):
    @T.prim_func
    def main(x: T.Tensor((128, 32), "float16"), out: T.Tensor((128, 128), "float32")):
        with T.Kernel(1, threads=128):
            left, right = (T.alloc_shared((128, 32), "float16") for _ in range(2))
            held, acc = (
                T.alloc_fragment((128, 32), "float16"),
                T.alloc_fragment(out.shape, "float32"),
            )
            T.copy(x, left)
            T.copy(x, right)
            T.copy(left, held)
            if is_overwritten:
                T.clear(left)
            T.gemm(held, right, acc, transpose_B=True, clear_accum=True)
            T.copy(acc, out)

    x, kernel = integers((128, 32), np.float16), tw.compile(main, out_idx=[-1], target=target)
    np.testing.assert_array_equal(launch(kernel, x), x.astype(np.float32) @ x.T)
    assert ("tile.read" in kernel.mlir("values")) == is_overwritten


@pytest.mark.parametrize("is_loaded", [False, True])
def test_a_tile_is_computed_twice_unless_its_memory_may_change(launch, is_loaded):
    @T.prim_func
    def main(x: T.Tensor((128,), "float32"), out: T.Tensor((128, 128), "float32")):
        with T.Kernel(1, threads=128):
            doubled = T.alloc_fragment((128,), "float32")
            for i in T.Parallel(128):
                doubled[i] = (x[i] if is_loaded else i) * 2
            T.clear(x)
            for i, j in T.Parallel(128, 128):
                out[i, j] = doubled[i] - doubled[j]

    x, kernel = np.arange(128, dtype=np.float32), tw.compile(main, out_idx=[-1])
    np.testing.assert_array_equal(launch(kernel, x.copy()), 2 * (x[:, None] - x))
    assert bool(remarks(kernel, "conversion")) == is_loaded


def test_a_conversion_leaves_the_loop(launch):
    @T.prim_func
    def main(x: T.Tensor((64, 64), "float16"), out: T.Tensor((64, 64), "float32")):
        with T.Kernel(1, threads=128):
            held = T.alloc_shared((64, 64), "float16")
            first, second = (T.alloc_fragment((64, 64), "float32") for _ in range(2))
            weights = T.alloc_fragment((64, 64), "float16")
            T.copy(x, held)
            T.gemm(held, held, first, clear_accum=True)
            T.clear(second)
            for step in T.serial(8):
                for i, j in T.Parallel(64, 64):
                    weights[i, j] = first[j, i] + step
                T.gemm(weights, held, second)
            T.copy(second, out)

    x, kernel = integers((64, 64), np.float16), tw.compile(main, out_idx=[-1])
    first = x.astype(np.float32) @ x
    np.testing.assert_array_equal(launch(kernel, x), (8 * first.T + 28) @ x)
    assert (
        "tile.write" not in kernel.mlir("scheduled").rpartition("scf.for")[2].split("scf.yield")[0]
    )


@pytest.mark.parametrize("target", ["sm_80", "sm_90a"])
def test_scattered_rows_of_a_product_leave_in_whole_vectors(launch, target):
    @T.prim_func
    def main(
        x: T.Tensor((64, 64), "float16"),
        rows: T.Tensor((64,), "int32"),
        out: T.Tensor((60, 64), "float16"),
    ):
        with T.Kernel(1, threads=128):
            held, acc = T.alloc_shared((64, 64), "float16"), T.alloc_fragment((64, 64), "float32")
            T.copy(x, held)
            T.gemm(held, held, acc, clear_accum=True)
            for i, j in T.Parallel(64, 64):
                out[rows[i], j] = acc[i, j] + rows[i]

    x, rows = integers((64, 64), np.float16), np.arange(64, dtype=np.int32) * 5 % 64
    kernel = tw.compile(main, out_idx=[-1], target=target)
    expected = (x.astype(np.float32) @ x + rows[:, None])[np.argsort(rows)]
    np.testing.assert_array_equal(launch(kernel, x, rows), expected[:60])
    assert set(re.findall(r"st\.global\S*", ptx(kernel))) == {"st.global.v4.b32"}


@pytest.mark.parametrize("columns", [16, 64])
def test_float32_sums_pass_through_shared_memory_without_bank_conflicts(launch, columns):
    @T.prim_func
    def main(x: T.Tensor((64, 64), "float16"), out: T.Tensor((64, columns), "float32")):
        with T.Kernel(1, threads=128):
            held, sums = T.alloc_shared(x.shape, "float16"), T.alloc_shared(out.shape, "float32")
            acc = T.alloc_fragment(out.shape, "float32")
            T.copy(x, held)
            T.clear(sums)
            for _ in T.serial(2):
                T.copy(sums, acc)
                T.gemm(held, held[:columns, :], acc, transpose_B=True)
                T.copy(acc, sums)
            T.copy(sums, out)

    x, kernel = integers((64, 64), np.float16), tw.compile(main, out_idx=[-1])
    np.testing.assert_array_equal(launch(kernel, x), 2 * x.astype(np.float32) @ x[:columns].T)
    assert not remarks(kernel, "banks")


@pytest.mark.parametrize("is_scaled", [False, True])
def test_an_operand_that_a_loop_keeps_waits_in_shared_memory(launch, is_scaled):
    @T.prim_func
    def main(x: T.Tensor((192, 64), "float16"), out: T.Tensor((64, 64), "float32")):
        with T.Kernel(1, threads=128):
            held, acc = (
                T.alloc_fragment((64, 64), "float16"),
                T.alloc_fragment(out.shape, "float32"),
            )
            right = T.alloc_shared((64, 64), "float16")
            T.copy(x[0, 0], held)
            if is_scaled:
                for i, j in T.Parallel(64, 64):
                    held[i, j] *= 2
            T.clear(acc)
            for k in T.Pipelined(3, num_stages=2):
                T.copy(x[k * 64, 0], right)
                T.gemm(held, right, acc)
            T.copy(acc, out)

    x, kernel = integers((192, 64), np.float16), tw.compile(main, out_idx=[-1], target="sm_90a")
    expected = (1 + is_scaled) * x[:64].astype(np.float32) @ x.reshape(3, 64, 64).sum(0)
    np.testing.assert_array_equal(launch(kernel, x), expected)
    assert all("A from shared memory" in remark.text for remark in remarks(kernel, "gemm"))
