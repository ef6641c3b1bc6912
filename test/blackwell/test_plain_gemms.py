"""Plain `T.gemm` source on tcgen05. Small integers make every result exact."""

import ml_dtypes
import numpy as np
import pytest

import tilewright as tw
import tilewright.language as T

TYPES = {
    "float16": np.float16,
    "bfloat16": ml_dtypes.bfloat16,
    "tfloat32": np.float32,
    "float8_e4m3fn": ml_dtypes.float8_e4m3fn,
    "float8_e5m2": ml_dtypes.float8_e5m2,
    "int8": np.int8,
    "uint8": np.uint8,
}
ISSUER, TWO_SLOTS = "a warp of its own issues the products", "the accumulator has two slots"
PAIRS = "pairs of blocks multiply together"


@pytest.fixture(autouse=True)
def few_sms(monkeypatch):
    """Each persistent block then has several tiles."""
    monkeypatch.setenv("TILEWRIGHT_TARGET", "sm_100a")
    monkeypatch.setenv("TILEWRIGHT_SIM_SMS", "2")


def integers(*shape, dtype="float16", seed=0):
    low = 0 if dtype == "uint8" else -3
    return np.random.default_rng([seed, *shape]).integers(low, 4, shape).astype(TYPES[dtype])


def product(a, b):
    return a.astype(np.float64) @ b.astype(np.float64)


def gemm(M, N, K, tile, dtype="float16", flips=(False, False), threads=128, stages=3, **configs):
    (m, n, k), (flip_a, flip_b) = tile, flips
    sums = "int32" if "int" in dtype else "float32"

    @T.prim_func
    def main(
        a: T.Tensor((K, M) if flip_a else (M, K), dtype),
        b: T.Tensor((N, K) if flip_b else (K, N), dtype),
        c: T.Tensor((M, N), sums),
    ):
        with T.Kernel(T.ceildiv(N, n), T.ceildiv(M, m), threads=threads) as (x, y):
            left = T.alloc_shared((k, m) if flip_a else (m, k), dtype)
            right = T.alloc_shared((n, k) if flip_b else (k, n), dtype)
            acc = T.alloc_fragment((m, n), sums)
            T.use_swizzle(4)
            T.clear(acc)
            for step in T.Pipelined(T.ceildiv(K, k), num_stages=stages):
                T.copy(a[step * k, y * m] if flip_a else a[y * m, step * k], left)
                T.copy(b[x * n, step * k] if flip_b else b[step * k, x * n], right)
                T.gemm(left, right, acc, transpose_A=flip_a, transpose_B=flip_b)
            T.copy(acc, c[y * m, x * n])

    return tw.compile(main, pass_configs=configs)


def check(launch, kernel, m, n, k, dtype="float16", flips=(False, False)):
    """Returns what the compiler said of the variant that ran."""
    a, b = integers(m, k, dtype=dtype), integers(k, n, dtype=dtype, seed=1)
    c = np.full((m, n), -99, np.int32 if "int" in dtype else np.float32)
    stored = [(x.T if flip else x).copy() for x, flip in zip((a, b), flips, strict=True)]
    launch(kernel, *stored, c)
    np.testing.assert_array_equal(c, product(a, b))
    return str(kernel.explain(*stored, c))


@pytest.mark.parametrize(
    "tile, dtype, flips, threads, instruction",
    [
        ((128, 256, 64), "float16", (False, False), 256, "m128n256k16"),
        ((128, 128, 32), "bfloat16", (True, True), 128, "m128n128k16"),
        ((64, 72, 16), "float16", (True, True), 128, "m64n72k16"),
        ((64, 96, 64), "bfloat16", (False, False), 256, "m64n96k16"),
        ((192, 48, 32), "float16", (False, False), 384, "m64n48k16"),
        ((256, 128, 32), "float16", (False, True), 256, "m128n128k16"),
        ((128, 384, 32), "float16", (False, False), 512, "m128n192k16"),
        ((64, 512, 32), "float16", (False, False), 256, "m64n256k16"),
        ((64, 320, 32), "bfloat16", (False, True), 128, "m64n160k16"),
        ((64, 320, 16), "float16", (False, True), 640, "m64n160k16"),
        ((128, 64, 32), "tfloat32", (False, True), 128, "m128n64k8"),
        ((128, 64, 128), "float8_e4m3fn", (False, True), 128, "m128n64k32"),
        ((128, 128, 64), "float8_e5m2", (True, False), 256, "m128n128k32"),
        ((64, 32, 64), "int8", (True, False), 128, "m64n32k32"),
        ((128, 48, 32), "uint8", (False, True), 128, "m128n48k32"),
    ],
    ids=str,
)
@pytest.mark.slow(after=5)
def test_shapes_types_and_transposes(launch, tile, dtype, flips, threads, instruction):
    sizes = tile[0] + 16, tile[1] + 48 - tile[1] % 16, 4 * tile[2] + 16
    kernel = gemm(*sizes, tile, dtype, flips, threads)
    said = check(launch, kernel, *sizes, dtype, flips)
    assert f"tcgen05.mma {instruction}" in said
    assert ISSUER in said
    assert kernel.resources.spill_bytes == 0


@pytest.mark.parametrize(
    "tile, options, reason",
    [
        ((32, 64, 32), {}, "M is 32, not a multiple of 64"),
        ((128, 24, 32), {}, "N is 24, not a multiple of 16"),
        ((64, 64, 24), {}, "K is 24, not a multiple of 16"),
        ((64, 64, 32), {"threads": 64}, "are not whole warpgroups"),
        ((64, 64, 32), {"dtype": "tfloat32"}, "a float32 B only as N x K"),
        ((64, 64, 32), {"tl.disable_wgmma": True}, "tcgen05 is turned off"),
    ],
    ids=str,
)
def test_what_tcgen05_cannot_serve_uses_mma_sync(launch, tile, options, reason):
    kernel = gemm(64, 64, 96, tile, **options)
    assert reason in check(launch, kernel, 64, 64, 96, options.get("dtype", "float16"))
    assert "tcgen05" not in kernel.get_kernel_source()


def test_persistent_blocks_fill_one_accumulator_while_they_write_the_other(launch):
    kernel = gemm(384, 768, 128, (128, 256, 64), threads=256, **{"tw.disable_multicast": True})
    assert TWO_SLOTS in check(launch, kernel, 384, 768, 128)


def test_an_accumulator_of_all_the_columns_has_one_slot(launch):
    kernel = gemm(512, 512, 64, (256, 256, 32), threads=512, stages=2)
    assert "two would take 1024 of 512 columns" in check(launch, kernel, 512, 512, 64)


@pytest.mark.parametrize("rows, threads", [(256, 512), (512, 1024)])
def test_such_an_accumulator_still_compiles_for_hopper(monkeypatch, rows, threads):
    monkeypatch.setenv("TILEWRIGHT_TARGET", "sm_90a")
    kernel = gemm(rows, 256, 64, (rows, 256, 32), threads=threads, stages=2)
    assert kernel.resources.spill_bytes > 0
    assert "wgmma m64n" in check(lambda run, *arrays: run(*arrays), kernel, rows, 256, 64)


@pytest.mark.parametrize(
    "rows, tile, dtype, flips",
    [
        (5 * 128, (128, 256, 64), "float16", (False, False)),
        (4 * 128 - 8, (128, 192, 64), "bfloat16", (True, True)),
        (2 * 256, (256, 256, 128), "float8_e4m3fn", (False, True)),
    ],
    ids=str,
)
def test_large_tiles_go_to_pairs(launch, rows, tile, dtype, flips):
    kernel = gemm(T.dynamic("m"), T.dynamic("n"), 320, tile, dtype, flips, 2 * tile[0])
    assert PAIRS in check(launch, kernel, rows, 400, 320, dtype, flips)
    assert "tcgen05.mma.cta_group::2" in kernel.get_kernel_source()


def test_blocks_that_cannot_pair_still_share_tiles(launch):
    kernel = gemm(T.dynamic("m"), T.dynamic("n"), 256, (192, 160, 64), threads=384)
    assert "each block multiplies alone" in check(launch, kernel, 500, 400, 256)
    assert "multicast::cluster" in kernel.get_kernel_source()


@pytest.mark.parametrize("depth", [0, 8, 64, 200])
def test_any_trip_count(launch, depth):
    check(launch, gemm(256, 256, T.dynamic("k"), (128, 128, 64)), 256, 256, depth)


def test_operands_that_tma_cannot_fetch(launch):
    said = check(launch, gemm(130, 70, 99, (128, 64, 32)), 130, 70, 99)
    assert "the threads copy" in said
    assert ISSUER in said


@pytest.mark.parametrize("key", ["tl.disable_warp_specialized", "tw.disable_overlap"])
def test_without_an_issuer_the_threads_wait(launch, key):
    said = check(
        launch, gemm(256, 128, 160, (128, 128, 32), threads=256, **{key: True}), 256, 128, 160
    )
    assert "the threads wait for each product" in said
    assert "the accumulator stays in tensor memory" in said


def variations(how, stages):
    """One loop of products with something else going on. `steps` has a number for each block."""

    @T.prim_func
    def main(
        a: T.Tensor((384, 128), "float16"),
        b: T.Tensor((128, 64), "float16"),
        steps: T.Tensor((3,), "int32"),
        c: T.Tensor((384, 64), "float32"),
    ):
        with T.Kernel(3, threads=256) as x:
            left = T.alloc_shared((128, 32), "float16")
            right = T.alloc_shared((32, 64), "float16")
            held = T.alloc_fragment((128, 32), "float16")
            acc = T.alloc_fragment((128, 64), "float32")
            old = T.alloc_fragment((128, 64), "float32")
            T.fill(acc, 5 if how == "start" else 0)
            T.clear(old)
            for k in T.Pipelined(steps[x], num_stages=stages):
                T.copy(a[x * 128, k * 32], left)
                T.copy(b[k * 32, 0], right)
                if how == "branch":
                    if k != 1:
                        T.gemm(left, right, acc)
                elif how == "restart":
                    T.gemm(left, right, acc, clear_accum=k == 2)
                elif how == "registers":
                    for i, j in T.Parallel(128, 32):
                        held[i, j] = 2 * left[i, j]
                    T.gemm(held, right, acc)
                else:
                    if how == "in place":
                        for i, j in T.Parallel(32, 64):
                            right[i, j] *= 2
                    if how == "rescale":
                        for i, j in T.Parallel(128, 64):
                            acc[i, j] *= 2
                    if how == "previous":
                        T.copy(acc, old)
                    T.gemm(left, right, acc)
                    if how == "twice":
                        T.gemm(left, right, acc)
                    if how == "two sums":
                        T.gemm(left, right, old)
            for i, j in T.Parallel(128, 64):
                c[x * 128 + i, j] = acc[i, j] + old[i, j]

    return main


WEIGHTS = {
    "start": lambda k, count: 1,
    "branch": lambda k, count: k != 1,
    "restart": lambda k, count: k >= 2 or count <= 2,
    "registers": lambda k, count: 2,
    "in place": lambda k, count: 2,
    "rescale": lambda k, count: 2.0 ** (count - 1 - k),
    "previous": lambda k, count: 1 + (k < count - 1),
    "twice": lambda k, count: 2,
    "two sums": lambda k, count: 2,
}


@pytest.mark.parametrize("stages", [0, 2])
@pytest.mark.parametrize("how", WEIGHTS)
def test_accumulators_that_threads_and_branches_also_touch(launch, how, stages):
    a, b, steps = integers(384, 128), integers(128, 64), np.array([4, 0, 1], np.int32)
    kernel, c = tw.compile(variations(how, stages)), np.full((384, 64), np.nan, np.float32)
    launch(kernel, a, b, steps, c)
    weights = [[WEIGHTS[how](k, count) * (k < count) for k in range(4)] for count in steps]
    weighted = a * np.kron(weights, np.ones((128, 32)))
    np.testing.assert_array_equal(c, product(weighted, b) + 5 * (how == "start"))
    assert (ISSUER in str(kernel.explain())) == bool(stages)


@pytest.mark.parametrize("stages", [0, 2])
def test_an_accumulator_that_is_only_read_inside_its_loop(launch, stages):
    @T.prim_func
    def main(
        a: T.Tensor((64, 128), "float16"),
        b: T.Tensor((128, 64), "float16"),
        c: T.Tensor((2, 4, 64, 64), "float32"),
    ):
        with T.Kernel(1):
            left, right = T.alloc_shared((64, 32), "float16"), T.alloc_shared((32, 64), "float16")
            total, term = (T.alloc_fragment((64, 64), "float32") for _ in range(2))
            T.clear(total)
            for k in T.Pipelined(4, num_stages=stages):
                T.copy(a[0, k * 32], left)
                T.copy(b[k * 32, 0], right)
                T.gemm(left, right, term, clear_accum=True)
                T.copy(term, c[0, k])
                T.gemm(left, right, total)
                T.copy(total, c[1, k])

    a, b = integers(64, 128), integers(128, 64)
    terms = product(a.reshape(64, 4, 32).swapaxes(0, 1), b.reshape(4, 32, 64))
    np.testing.assert_array_equal(launch(main, a, b, out_idx=[2]), [terms, terms.cumsum(0)])


def test_more_accumulators_than_columns(launch):
    @T.prim_func
    def main(
        a: T.Tensor((64, 64), "float16"),
        b: T.Tensor((3, 64, 192), "float16"),
        c: T.Tensor((3, 64, 192), "float32"),
    ):
        with T.Kernel(1, threads=256):
            left = T.alloc_shared((64, 32), "float16")
            rights = [T.alloc_shared((32, 192), "float16") for _ in range(3)]
            sums = [T.alloc_fragment((64, 192), "float32") for _ in range(3)]
            for acc in sums:
                T.clear(acc)
            for k in T.Pipelined(2, num_stages=2):
                T.copy(a[0, k * 32], left)
                for n, (right, acc) in enumerate(zip(rights, sums, strict=True)):
                    T.copy(b[n, k * 32, 0], right)
                    T.gemm(left, right, acc)
            for n, acc in enumerate(sums):
                T.copy(acc, c[n, 0, 0])

    a, b, c = integers(64, 64), integers(3, 64, 192), np.zeros((3, 64, 192), np.float32)
    launch(kernel := tw.compile(main), a, b, c)
    np.testing.assert_array_equal(c, product(a, b))
    assert "keeping it would take 576 columns" in str(kernel.explain())


def test_warpgroups_with_products_of_their_own(launch):
    @T.prim_func
    def main(
        a: T.Tensor((2, 64, 64), "float16"),
        b: T.Tensor((64, 64), "float16"),
        c: T.Tensor((2, 64, 64), "float32"),
    ):
        with T.Kernel(1, threads=256):
            right = T.alloc_shared((64, 64), "float16")
            T.copy(b, right)
            for group in (0, 1):
                with T.ws(group):
                    left = T.alloc_fragment((64, 64), "float16")
                    acc = T.alloc_fragment((64, 64), "float32")
                    T.copy(a[group], left)
                    T.gemm(left, right, acc, clear_accum=True)
                    T.copy(acc, c[group])

    a, b, c = integers(2, 64, 64), integers(64, 64), np.zeros((2, 64, 64), np.float32)
    launch(kernel := tw.compile(main), a, b, c)
    np.testing.assert_array_equal(c, product(a, b))
    assert "with A from registers, through tensor memory" in str(kernel.explain())


@pytest.mark.parametrize("rows, threads", [(128, 128), (256, 256)])
def test_few_threads_write_a_large_accumulator_in_slices(launch, rows, threads):
    M, K = T.dynamic("m"), T.dynamic("k")

    @T.prim_func
    def main(
        a: T.Tensor((M, K), "float16"),
        b: T.Tensor((K, 256), "float16"),
        bias: T.Tensor((256,), "float32"),
        c: T.Tensor((M, 256), "float16"),
    ):
        with T.Kernel(T.ceildiv(M, rows), threads=threads) as x:
            left = T.alloc_shared((rows, 32), "float16")
            right = T.alloc_shared((32, 256), "float16")
            acc, row = T.alloc_fragment((rows, 256), "float32"), T.alloc_fragment((256,), "float32")
            T.use_swizzle(4)
            T.copy(bias, row)
            T.clear(acc)
            for k in T.Pipelined(T.ceildiv(K, 32), num_stages=4):
                T.copy(a[x * rows, k * 32], left)
                T.copy(b[k * 32, 0], right)
                T.gemm(left, right, acc)
            for i, j in T.Parallel(rows, 256):
                acc[i, j] = T.max(acc[i, j] + row[j], j - i)
            T.copy(acc, c[x * rows, 0])

    a, b, bias = integers(2 * rows + 9, 96), integers(96, 256), integers(256, dtype="tfloat32")
    floor = np.arange(256) - np.arange(len(a))[:, None] % rows
    kernel = tw.compile(main, out_idx=[3])
    np.testing.assert_array_equal(
        launch(kernel, a, b, bias), np.maximum(product(a, b) + bias, floor)
    )
    assert "columns at a time" in str(kernel.explain())
    assert kernel.resources.spill_bytes == 0


@pytest.mark.parametrize("start", [0, 5])
def test_pairs_with_two_products_a_start_value_and_any_trip_count(launch, start):
    K = T.dynamic("k")

    @T.prim_func
    def main(
        a: T.Tensor((768, K), "float16"),
        b: T.Tensor((2, 128, K), "float16"),
        c: T.Tensor((768, 128), "float32"),
        steps: T.int32,
    ):
        with T.Kernel(6, threads=256) as x:
            T.annotate_min_blocks_per_sm(1)
            left = T.alloc_shared((128, 32), "float16")
            gate, up = (T.alloc_shared((128, 32), "float16") for _ in range(2))
            first, second = (T.alloc_fragment((128, 128), "float32") for _ in range(2))
            T.fill(first, start)
            T.clear(second)
            for k in T.Pipelined(steps, num_stages=3):
                T.copy(a[x * 128, k * 32], left)
                T.copy(b[0, 0, k * 32], gate)
                T.copy(b[1, 0, k * 32], up)
                T.gemm(left, gate, first, transpose_B=True)
                T.gemm(left, up, second, transpose_B=True)
            for i, j in T.Parallel(128, 128):
                c[x * 128 + i, j] = first[i, j] * (second[i, j] + 1)

    a, b, kernel = integers(768, 128), integers(2, 128, 128), tw.compile(main, out_idx=[2])
    for steps in (0, 1, 4):
        first, second = product(a[:, : 32 * steps], b[..., : 32 * steps].mT)
        np.testing.assert_array_equal(launch(kernel, a, b, steps), (first + start) * (second + 1))
    assert PAIRS in str(kernel.explain())
