"""Plain GEMM source is exact on small integers, whichever schedule the compiler picks."""

import itertools

import ml_dtypes
import numpy as np
import pytest

import tilewright as tw
import tilewright.language as T

DTYPES = {"float16": np.float16, "bfloat16": ml_dtypes.bfloat16}
TRANSPOSES = list(itertools.product((False, True), repeat=2))
WIDTHS = (64, 96, 128, 192, 256)
EVERY = list(itertools.product(DTYPES, TRANSPOSES, WIDTHS, (128, 256), (1, 2, 3, 4)))
# Each width with each transpose, and the other choices in turn.
SAMPLE = [
    (list(DTYPES)[n % 2], flips, width, (128, 256)[n // 2 % 2], 1 + (n + n // 4) % 4)
    for n, (width, flips) in enumerate(itertools.product(WIDTHS, TRANSPOSES))
]


def gemm(
    M,
    N,
    K,
    dtype="float16",
    flips=(False, True),
    width=256,
    threads=256,
    stages=4,
    panel=0,
    **options,
):
    rows, depth, (flip_a, flip_b) = threads // 2, 64, flips

    @T.prim_func
    def main(
        a: T.Tensor((K, M) if flip_a else (M, K), dtype),
        b: T.Tensor((N, K) if flip_b else (K, N), dtype),
        c: T.Tensor((M, N), "float32"),
    ):
        with T.Kernel(T.ceildiv(N, width), T.ceildiv(M, rows), threads=threads) as (x, y):
            left = T.alloc_shared((depth, rows) if flip_a else (rows, depth), dtype)
            right = T.alloc_shared((width, depth) if flip_b else (depth, width), dtype)
            acc = T.alloc_fragment((rows, width), "float32")
            if panel:
                T.use_swizzle(panel)
            T.clear(acc)
            for k in T.Pipelined(T.ceildiv(K, depth), num_stages=stages):
                T.copy(a[k * depth, y * rows] if flip_a else a[y * rows, k * depth], left)
                T.copy(b[x * width, k * depth] if flip_b else b[k * depth, x * width], right)
                T.gemm(left, right, acc, transpose_A=flip_a, transpose_B=flip_b)
            T.copy(acc, c[y * rows, x * width])

    return tw.compile(main, **options)


def check(launch, kernel, m, n, k, dtype="float16", flips=(False, True)):
    rng = np.random.default_rng(m + n + k)
    a, b = (rng.integers(-3, 4, shape).astype(np.float32) for shape in ((m, k), (k, n)))
    c = np.full((m, n), np.nan, np.float32)
    stored = (x.T if flip else x for x, flip in zip((a, b), flips, strict=True))
    launch(kernel, *(np.ascontiguousarray(x).astype(DTYPES[dtype]) for x in stored), c)
    np.testing.assert_array_equal(c, a @ b)


def check_configuration(launch, dtype, flips, width, threads, stages):
    m, n, k = threads // 2 + 24, width + 40, 328
    kernel = gemm(m, n, k, dtype, flips, width, threads, stages)
    check(launch, kernel, m, n, k, dtype, flips)
    assert kernel.resources.spill_bytes == 0


@pytest.mark.parametrize("configuration", SAMPLE, ids=str)
@pytest.mark.slow(after=6)
def test_sample_of_configurations(launch, configuration):
    check_configuration(launch, *configuration)


@pytest.mark.gpu
@pytest.mark.parametrize("configuration", EVERY, ids=str)
def test_every_configuration(launch, configuration):
    check_configuration(launch, *configuration)


@pytest.mark.parametrize("m, n", [(512, 768), (384, 512), (384, 768), (1900, 200)])
def test_persistent_blocks_take_several_tiles_of_even_and_odd_grids(launch, monkeypatch, m, n):
    monkeypatch.setenv("TILEWRIGHT_SIM_SMS", "2")
    check(launch, gemm(m, n, 136), m, n, 136)


@pytest.mark.parametrize("panel", [0, 2])
@pytest.mark.slow(after=1)
def test_dynamic_sizes(launch, monkeypatch, panel):
    monkeypatch.setenv("TILEWRIGHT_SIM_SMS", "2")
    kernel = gemm(T.dynamic("m"), T.dynamic("n"), T.dynamic("k"), panel=panel)
    for sizes in [(300, 520, 72), (1, 8, 8), (130, 77, 93), (128, 256, 0)]:
        check(launch, kernel, *sizes)


@pytest.mark.parametrize("target, stages", [("sm_90a", 2), ("sm_90a", 3), ("sm_80", 3)])
def test_pipeline_without_a_producer_at_every_short_length(launch, target, stages):
    alone = {tw.PassConfigKey.TL_DISABLE_WARP_SPECIALIZED: True}
    shape = {"width": 64, "threads": 128, "stages": stages}
    kernel = gemm(64, 64, T.dynamic("k"), **shape, target=target, pass_configs=alone)
    assert "the threads start filling" in str(kernel.explain())
    for k in (8, 128, 192, 456, 0, 77):
        check(launch, kernel, 64, 64, k)


@pytest.mark.gpu
@pytest.mark.parametrize("m, n, k", [(4096, 4096, 256), (2900, 3848, 200), (8064, 1288, 72)])
@pytest.mark.parametrize("width", [128, 256])
def test_more_tiles_than_sms(launch, m, n, k, width):
    check(launch, gemm(m, n, k, width=width), m, n, k)
    dynamic = gemm(T.dynamic("m"), T.dynamic("n"), T.dynamic("k"), width=width, panel=8)
    check(launch, dynamic, m, n, k)


def test_two_pipelines_whose_stages_do_not_fit_together(launch):
    @T.macro
    def accumulate(a, b, acc):
        left = T.alloc_shared((128, 64), "float16")
        right = T.alloc_shared((64, 256), "float16")
        for k in T.Pipelined(2, num_stages=4):
            T.copy(a[0, k * 64], left)
            T.copy(b[k * 64, 0], right)
            T.gemm(left, right, acc)

    @T.prim_func
    def main(
        a: T.Tensor((128, 128), "float16"),
        b: T.Tensor((128, 256), "float16"),
        c: T.Tensor((128, 256), "float32"),
    ):
        with T.Kernel(1, threads=256):
            acc = T.alloc_fragment((128, 256), "float32")
            T.annotate_min_blocks_per_sm(2)
            T.clear(acc)
            accumulate(a, b, acc)
            accumulate(a, b, acc)
            for i, j in T.Parallel(128, 256):
                c[i, j] = acc[i, j] / 2

    check(launch, main, 128, 256, 128, flips=(False, False))
