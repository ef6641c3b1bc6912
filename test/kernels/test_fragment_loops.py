"""Fragments that serial loops and strided indices reach into, and that stay in registers."""

import numpy as np
import pytest

import tilewright as tw
import tilewright.language as T

ROWS, COLUMNS = 64, 32


@T.macro
def serial_columns(f, g, w):
    for i in T.Parallel(ROWS):
        for j in T.serial(COLUMNS):
            g[i, j] = f[i, j] * 2 + j


@T.macro
def serial_rows(f, g, w):
    for i in T.serial(ROWS):
        for j in T.Parallel(COLUMNS):
            g[i, j] = f[i, j] - i


@T.macro
def vectors(f, g, w):
    for i, j in T.Parallel(ROWS, COLUMNS // 4):
        for v in T.vectorized(4):
            g[i, j * 4 + v] = f[i, j * 4 + v] + v


@T.macro
def running_sum(f, g, w):
    for i in T.Parallel(ROWS):
        for k in T.serial(COLUMNS):
            g[i, k] = f[i, k]
            if k > 0:
                g[i, k] += g[i, k - 1]


@T.macro
def dot_inside(f, g, w):
    total, weights = T.alloc_fragment((ROWS,), "float32"), T.alloc_fragment((COLUMNS,), "float32")
    T.copy(w, weights)
    T.clear(total)
    for i in T.Parallel(ROWS):
        for k in T.serial(COLUMNS):
            total[i] += f[i, k] * weights[k]
    for i, j in T.Parallel(ROWS, COLUMNS):
        g[i, j] = total[i]


@T.macro
def dot_outside(f, g, w):
    total = T.alloc_fragment((ROWS,), "float32")
    T.clear(total)
    for k in T.serial(COLUMNS):
        for i in T.Parallel(ROWS):
            total[i] += f[i, k] * w[k]
    for i, j in T.Parallel(ROWS, COLUMNS):
        g[i, j] = total[i]


@T.macro
def group_maxima(f, g, w):
    for i, j in T.Parallel(ROWS, COLUMNS // 8):
        most = f[i, j * 8]
        for v in T.serial(1, 8):
            most = T.max(most, f[i, j * 8 + v])
        for v in T.serial(8):
            g[i, j * 8 + v] = most


@T.macro
def swapped_pairs(f, g, w):
    for i, j in T.Parallel(ROWS, COLUMNS // 2):
        g[i, 2 * j], g[i, 2 * j + 1] = f[i, 2 * j + 1], -f[i, 2 * j]


@T.macro
def swapped_halves(f, g, w):
    for i, j in T.Parallel(ROWS, COLUMNS // 2):
        g[i, j], g[i, j + COLUMNS // 2] = f[i, j + COLUMNS // 2], f[i, j]


@T.macro
def outer_products(f, g, w):
    T.clear(g)
    for k in T.serial(4):
        for i, j in T.Parallel(ROWS, COLUMNS):
            g[i, j] += f[i, k] * w[j]
    for i, j in T.Parallel(ROWS, COLUMNS):
        for k in T.serial(4, 8):
            g[i, j] += f[i, k] * w[j]


CASES = {
    serial_columns: lambda f, w: f * 2 + np.arange(COLUMNS),
    serial_rows: lambda f, w: f - np.arange(ROWS)[:, None],
    vectors: lambda f, w: f + np.arange(COLUMNS) % 4,
    running_sum: lambda f, w: f.cumsum(1),
    dot_inside: lambda f, w: (f @ w)[:, None] + 0 * f,
    dot_outside: lambda f, w: (f @ w)[:, None] + 0 * f,
    group_maxima: lambda f, w: f.reshape(ROWS, -1, 8).max(2).repeat(8, 1),
    swapped_pairs: lambda f, w: (f.reshape(-1, 2)[:, ::-1] * [1, -1]).reshape(f.shape),
    swapped_halves: lambda f, w: np.roll(f, COLUMNS // 2, 1),
    outer_products: lambda f, w: f[:, :8].sum(1)[:, None] * w,
}


def kernel_around(statements, is_product, **options):
    @T.prim_func
    def main(
        x: T.Tensor((ROWS, COLUMNS), "float16"),
        w: T.Tensor((COLUMNS,), "float32"),
        out: T.Tensor((ROWS, COLUMNS), "float32"),
    ):
        with T.Kernel(1, threads=128):
            f, g = (T.alloc_fragment((ROWS, COLUMNS), "float32") for _ in range(2))
            if is_product:
                held = T.alloc_shared((ROWS, COLUMNS), "float16")
                T.copy(x, held)
                T.gemm(held, held[:COLUMNS, :], f, transpose_B=True, clear_accum=True)
            else:
                T.copy(x, f)
            statements(f, g, w)
            T.copy(g, out)

    return tw.compile(main, out_idx=[-1], **options)


def conversions(kernel):
    return [r.text for r in kernel.variants[0].remarks if r.topic == "conversion"]


def check(launch, statements, is_product, **options):
    random = np.random.default_rng(0)
    x = random.integers(-3, 4, (ROWS, COLUMNS)).astype(np.float16)
    w = random.integers(-3, 4, COLUMNS).astype(np.float32)
    f = x.astype(np.float32)
    kernel = kernel_around(statements, is_product, **options)
    expected = CASES[statements](f @ f[:COLUMNS].T if is_product else f, w)
    np.testing.assert_array_equal(launch(kernel, x, w), expected)
    assert not [text for text in conversions(kernel) if "shared memory" in text]
    return kernel


@pytest.mark.parametrize("is_product", [False, True], ids=["loaded", "product"])
@pytest.mark.parametrize("statements", CASES, ids=lambda macro: macro.__name__)
def test_stays_in_registers(launch, statements, is_product):
    kernel = check(launch, statements, is_product)
    if statements in (serial_columns, serial_rows, vectors, swapped_pairs, swapped_halves):
        assert not conversions(kernel)


@pytest.mark.parametrize("target", ["sm_80", "sm_100a"])
def test_a_scan_of_an_accumulator_on_other_targets(launch, target):
    check(launch, running_sum, True, target=target)


def test_fast_math_makes_a_reduction_of_a_serial_sum(launch):
    kernel = check(launch, dot_inside, True, pass_configs={"tl.enable_fast_math": True})
    assert not conversions(kernel)


def test_a_serial_sum_keeps_its_order(launch):
    x, w = np.ones((ROWS, COLUMNS), np.float16), np.ones(COLUMNS, np.float32)
    w[0] = 2**24
    out = launch(kernel_around(dot_inside, False), x, w)
    np.testing.assert_array_equal(out, np.full_like(out, 2**24))


@pytest.mark.parametrize(("length", "used", "is_staged"), [(4096, 3, True), (64, 60, False)])
def test_a_loop_over_the_start_of_a_fragment(launch, length, used, is_staged):
    @T.prim_func
    def main(x: T.Tensor((length,), "float32"), out: T.Tensor((used, 128), "float32")):
        with T.Kernel(1, threads=128):
            f = T.alloc_fragment((length,), "float32")
            T.copy(x, f)
            for i, j in T.Parallel(used, 128):
                out[i, j] = f[i] + j

    kernel, x = tw.compile(main, out_idx=[-1]), np.arange(length, dtype=np.float32) * 1000
    np.testing.assert_array_equal(launch(kernel, x), x[:used, None] + np.arange(128))
    assert any("covers little of it" in text for text in conversions(kernel)) == is_staged
