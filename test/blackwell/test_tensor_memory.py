"""TileLang's explicit names for tensor memory, and the errors in using them."""

import ml_dtypes
import numpy as np
import pytest

import tilewright as tw
import tilewright.language as T


@pytest.fixture(autouse=True)
def blackwell(monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_TARGET", "sm_100a")


def integers(*shape, dtype=np.float16):
    return np.random.default_rng(shape).integers(-3, 4, shape).astype(dtype)


@pytest.mark.parametrize(
    "shape, dtype, threads",
    [
        ((128, 40), "float32", 128),
        ((64, 8), "int32", 384),
        ((256, 48), "float16", 256),
        ((192, 32), "int8", 256),
        ((128, 272), "uint16", 512),
    ],
    ids=str,
)
def test_copies_keep_every_element(launch, shape, dtype, threads):
    half = shape[1] // 2 if shape[1] % 32 == 0 else 0

    @T.prim_func
    def main(x: T.Tensor(shape, dtype), y: T.Tensor(shape, dtype)):
        with T.Kernel(1, threads=threads):
            held = T.alloc_tmem((2, *shape), dtype)
            staged = T.alloc_shared(shape, dtype)
            T.copy(x, held[1])
            T.fill(held[0], 7)
            T.copy(held[1, :, half:], held[0, :, half:])
            T.copy(held[0], staged)
            T.copy(staged, y)

    x = np.random.default_rng(0).integers(0, 127, shape).astype(dtype)
    launch(main, x, y := np.zeros_like(x))
    np.testing.assert_array_equal(y, np.where(np.arange(shape[1]) < half, 7, x))


@pytest.mark.parametrize("threads", [128, 256])
@pytest.mark.parametrize("blocking", [False, True])
def test_a_result_becomes_the_next_a(launch, threads, blocking):
    @T.macro
    def multiply(a, b, c, barrier, parity):
        if blocking:
            T.gemm(a, b, c, clear_accum=True)
        else:
            T.tcgen05_gemm(a, b, c, clear_accum=True, mbar=barrier)
            T.mbarrier_wait_parity(barrier, parity)

    @T.prim_func
    def main(
        a: T.Tensor((3, 128, 32), "float16"),
        b: T.Tensor((32, 32), "float16"),
        c: T.Tensor((3, 128, 32), "float32"),
    ):
        with T.Kernel(1, threads=threads):
            left, right = T.alloc_shared((128, 32), "float16"), T.alloc_shared((32, 32), "float16")
            sums, narrow = T.alloc_tmem((128, 32), "float32"), T.alloc_tmem((128, 32), "float16")
            done = T.alloc_barrier([1, 1])
            T.copy(b, right)
            for n in T.serial(3):
                T.copy(a[n], left)
                multiply(left, right, sums, done[0], n)
                T.copy(sums, narrow)
                multiply(narrow, right, sums, done[1], n)
                T.copy(sums, c[n])
            T.deallocate_tmem(sums)

    a, b, c = integers(3, 128, 32), integers(32, 32), np.zeros((3, 128, 32), np.float32)
    launch(main, a, b, c)
    np.testing.assert_array_equal(c, a.astype(np.float64) @ b @ b)


def test_scales_with_one_word_a_row_and_blocks_of_128(launch):
    @T.prim_func
    def main(
        a: T.Tensor((128, 512), "float8_e4m3fn"),
        b: T.Tensor((512, 256), "float8_e5m2"),
        words: T.Tensor((384,), "uint32"),
        c: T.Tensor((128, 256), "float32"),
    ):
        with T.Kernel(1, threads=256):
            left, right = T.alloc_shared((128, 128), a.dtype), T.alloc_shared((128, 256), b.dtype)
            fetched = T.alloc_shared((384,), "uint32")
            scales, sums = T.alloc_tmem((128, 12), "uint32"), T.alloc_tmem((128, 256), "float32")
            done = T.alloc_barrier(1)
            T.copy(words, fetched)
            T.tcgen05_sf_warp_transpose(fetched)
            T.tcgen05_cp_warpx4(fetched[:128], scales)
            T.tcgen05_cp_warpx4(fetched[128:], scales, 4)
            for k in T.serial(4):
                T.copy(a[0, k * 128], left)
                T.copy(b[k * 128, 0], right)
                T.tcgen05_gemm_blockscaled(
                    *(left, right, sums, scales[:, :4], scales[:, 4:]),
                    clear_accum=k == 0,
                    mbar=done,
                    k_start=k * 128,
                    sf_a_granularity_k=128,
                    sf_b_granularity_k=128,
                )
                T.mbarrier_wait_parity(done, k)
            T.copy(sums, c)

    a = integers(128, 512, dtype=ml_dtypes.float8_e4m3fn)
    b = integers(512, 256, dtype=ml_dtypes.float8_e5m2)
    powers, c = integers(384, 4, dtype=np.int32), np.zeros((128, 256), np.float32)
    launch(main, a, b, (powers + 127).astype(np.uint8).view(np.uint32).ravel(), c)
    factors = np.repeat(np.exp2(powers), 128, axis=1)
    expected = (a.astype(np.float64) * factors[:128]) @ (b.astype(np.float64) * factors[128:].T)
    np.testing.assert_array_equal(c, expected)


def wide_buffers(together):
    @T.prim_func
    def main(out: T.Tensor((2, 128, 16), "float32")):
        with T.Kernel(1, threads=512):
            first = T.alloc_tmem((128, 384), "float32")
            second = T.alloc_tmem((128, 256), "float32")
            T.fill(first, 1)
            if together:
                T.fill(second, 2)
            T.copy(first[:, 368:], out[0])
            if not together:
                T.fill(second, 2)
            T.copy(second[:, :16], out[1])

    return tw.compile(main, out_idx=[0])


def test_buffers_that_take_turns_share_columns(launch):
    assert launch(wide_buffers(together=False)).mean(axis=(1, 2)).tolist() == [1, 2]


def test_too_many_columns_lists_the_buffers():
    with pytest.raises(tw.CompileError, match="needs 640 columns of tensor memory") as error:
        wide_buffers(together=True).get_kernel_source()
    assert "`first` takes 384 columns: 128x384 f32" in str(error.value)
    assert "`second` takes 256 columns: 128x256 f32" in str(error.value)


def shared(*shape, dtype="float16"):
    return T.alloc_shared(shape, dtype)


def tmem(*shape, dtype="float32"):
    return T.alloc_tmem(shape, dtype)


def mma(a, b, c, **options):
    T.tcgen05_gemm(a, b, c, mbar=None, **options)


def scaled(dtype="float8_e4m3fn", rows=128, block=32, start=0, width=4, flip=True, sums="float32"):
    T.tcgen05_gemm_blockscaled(
        *(shared(rows, 64, dtype=dtype), shared(64, 64, dtype=dtype), tmem(rows, 64, dtype=sums)),
        *(tmem(128, width, dtype="uint32"), tmem(128, 4, dtype="uint32")),
        transpose_B=flip,
        k_start=start,
        sf_a_granularity_k=block,
        sf_b_granularity_k=block,
    )


def mixed_groups():
    mma(shared(128, 16), shared(16, 16), tmem(128, 32), use_2cta=True)
    mma(shared(128, 16), shared(16, 16), tmem(128, 16))


MISUSES = {
    "needs sm_100a, but the target is sm_90a": (lambda: T.clear(tmem(64, 8)), {"target": "sm_90a"}),
    "a multiple of 64 rows, but `tmem` is 32x8": (lambda: T.clear(tmem(32, 8)), {}),
    "8, 16 or 32 bits, not f64": (lambda: T.clear(tmem(64, 8, dtype="float64")), {}),
    "a block with a whole warp": (lambda: T.clear(tmem(64, 8)), {"threads": 16}),
    "only whole warpgroups can copy": (lambda: T.clear(tmem(64, 8)), {"threads": 64}),
    "can only be copied or multiplied": (lambda: T.clear(tmem(64, 8)[0, 0]), {}),
    "multiples of 128 rows and of 8 columns": (lambda: T.clear(tmem(128, 16)[:, 4:12]), {}),
    "must be in tensor memory": (lambda: mma(shared(64, 16), shared(16, 16), shared(64, 16)), {}),
    "tcgen05 cannot read": (
        lambda: mma(T.alloc_fragment((64, 16), "float16"), shared(16, 16), tmem(64, 16)),
        {},
    ),
    "accumulates in float32": (
        lambda: mma(shared(64, 16), shared(16, 16), tmem(64, 16, dtype="float16")),
        {},
    ),
    "truncates float32 operands": (
        lambda: T.gemm(shared(64, 8, dtype="float32"), shared(8, 8, dtype="float32"), tmem(64, 8)),
        {},
    ),
    "K is 24, not a multiple of 16": (
        lambda: mma(shared(64, 24), shared(24, 16), tmem(64, 16)),
        {},
    ),
    "in the same lanes as the result": (
        lambda: mma(tmem(192, 16, dtype="float16")[:128], shared(16, 16), tmem(128, 16)),
        {},
    ),
    "no descriptor can name": (
        lambda: mma(shared(64, 32)[:, 8:24], shared(16, 16), tmem(64, 16)),
        {},
    ),
    "allocates its own": (lambda: (T.clear(tmem(64, 8)), T.ptx.tcgen05_alloc(0, 32)), {}),
    "a pair needs clusters of two": (mixed_groups, {}),
    "cannot mix those with a pair's": (mixed_groups, {"cluster_dims": 2}),
    "multiple of 128 rows": (lambda: scaled(rows=64), {}),
    "block-scaled product accumulates in float32": (lambda: scaled(sums="int32"), {}),
    "cannot multiply float16 by float16": (lambda: scaled("float16"), {}),
    "covers a multiple of 32 numbers": (lambda: scaled(block=16), {}),
    "both cover 16 numbers, or both 32": (lambda: scaled("uint8", block=64), {}),
    "must be M x K and N x K": (lambda: scaled("uint8", flip=False), {}),
    "`k_start` must be a multiple of 64": (lambda: scaled("uint8", start=32), {}),
    "are 128 x 8 words": (lambda: scaled(rows=256), {}),
    "a row of 32-bit words": (lambda: T.tcgen05_cp_warpx4(shared(128), tmem(128, 4)), {}),
    "start on a 16-byte boundary": (
        lambda: T.tcgen05_cp_warpx4(shared(130, dtype="uint32")[2:], tmem(128, 4)),
        {},
    ),
}


@pytest.mark.parametrize("message", MISUSES)
def test_misuse_is_refused_at_its_line(message):
    statement, options = MISUSES[message]
    options = {"target": "sm_100a", **options}
    target = options.pop("target")
    with pytest.raises(tw.CompileError) as error:
        with T.Builder() as builder, T.Kernel(2, **options):
            statement()
        tw.compile(builder.finish(), target=target).get_kernel_source()
    assert message in str(error.value)
    assert "test_tensor_memory.py" in str(error.value)


def test_a_staged_operand_is_ordered_even_where_the_author_places_barriers(launch):
    @T.prim_func
    def main(
        a: T.Tensor((128, 64), "float16"),
        b: T.Tensor((64, 64), "float16"),
        out: T.Tensor((128, 64), "float32"),
    ):
        with T.Kernel(1):
            sums = T.alloc_tmem((128, 64), "float32")
            held = T.alloc_fragment((128, 64), "float32")
            right = T.alloc_fragment((64, 64), "float16")
            T.copy(b, right)
            for step in T.serial(3):
                T.gemm(a, right, sums, clear_accum=step == 0)
            T.sync_threads()
            T.copy(sums, held)
            T.copy(held, out)

    random = np.random.default_rng(0)
    a, b = (random.integers(-3, 4, (rows, 64)).astype(np.float16) for rows in (128, 64))
    by_hand = {tw.PassConfigKey.TL_DISABLE_THREAD_STORAGE_SYNC: True}
    out = launch(main, a, b, out_idx=2, pass_configs=by_hand)
    assert (out == 3 * a.astype(np.float32) @ b).all()
    assert "tile.scratch" in main.script()


@pytest.mark.parametrize("transposes", [False, True])
def test_accumulators_of_64_rows_are_folded_to_fit(launch, transposes):
    shape = (128, 64) if transposes else (64, 128)

    @T.prim_func
    def main(
        a: T.Tensor((5, 64, 64), "float16"),
        b: T.Tensor(shape, "float16"),
        out: T.Tensor((5, 64, 128), "float32"),
    ):
        with T.Kernel(1, threads=128):
            left, right = T.alloc_shared((5, 64, 64), "float16"), T.alloc_shared(shape, "float16")
            sums = [T.alloc_tmem((64, 128), "float32") for _ in range(5)]
            held, done = T.alloc_fragment((64, 128), "float32"), T.alloc_barrier([1] * 5)
            T.copy(a, left)
            T.copy(b, right)
            for n in range(5):
                T.tcgen05_gemm(
                    left[n], right, sums[n], transpose_B=transposes, clear_accum=True, mbar=done[n]
                )
            for n in range(5):
                T.mbarrier_wait_parity(done[n], 0)
                T.copy(sums[n], held)
                T.copy(held, out[n])

    random = np.random.default_rng(0)
    a, b = (random.integers(-3, 4, each).astype("float16") for each in ((5, 64, 64), shape))
    kernel = tw.compile(main, out_idx=2, target="sm_100a")
    np.testing.assert_array_equal(launch(kernel, a, b), a @ (b.T if transposes else b))
    assert str(kernel.explain()).count("folded into half its columns") >= 1
