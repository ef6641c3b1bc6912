"""Where operands and scales lie in tensor memory, and what each Blackwell chip can multiply."""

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


def shifted_product(a_start, sums_start):
    @T.prim_func
    def main(
        n: T.int32,
        a: T.Tensor((128, 64), "float16"),
        b: T.Tensor((32, 32), "float16"),
        c: T.Tensor((128, 64), "float32"),
    ):
        with T.Kernel(1):
            left, right = T.alloc_tmem((128, 64), "float16"), T.alloc_shared((32, 32), "float16")
            sums = T.alloc_tmem((128, 64), "float32")
            T.copy(a, left)
            T.copy(b, right)
            T.clear(sums)
            k, j = a_start(n), sums_start(n)
            T.gemm(left[:, k : k + 32], right, sums[:, j : j + 32])
            T.copy(sums, c)

    return main


def test_operands_may_start_at_any_fourth_column(launch):
    a, b, expected = integers(128, 64), integers(32, 32), np.zeros((128, 64))
    expected[:, 12:44] = np.float32(a[:, 24:56]) @ b
    main = shifted_product(lambda n: 8 * n, lambda n: 4 * n)
    assert (launch(main, 3, a, b, out_idx=-1) == expected).all()


@pytest.mark.parametrize(
    "a_start, sums_start, words",
    [
        (lambda n: 2, lambda n: 0, "`left` must start .* of 8 columns"),
        (lambda n: 0, lambda n: 5, "`sums` must start .* of 4 columns"),
        (lambda n: 0, lambda n: 6, "`sums` must start .* of 4 columns"),
        (lambda n: 4 * n, lambda n: 0, r"run time as `8 \* n`"),
        (lambda n: 0, lambda n: n, r"run time as `4 \* n`"),
    ],
)
def test_a_misaligned_operand_is_refused_at_its_line(a_start, sums_start, words):
    with pytest.raises(tw.CompileError, match=words) as error:
        tw.compile(shifted_product(a_start, sums_start))
    assert "T.gemm(left" in str(error.value)


@pytest.mark.parametrize("place", [lambda x, n: x[0, 3], lambda x, n: x[:, 4 * n + 1 : 4 * n + 9]])
def test_an_instruction_on_an_odd_column_of_a_buffer_is_refused(place):
    @T.prim_func
    def main(n: T.int32, descriptor: T.uint64):
        with T.Kernel(1):
            cells = T.alloc_tmem((128, 64), "float32")
            T.ptx.tcgen05_cp(place(cells, n), descriptor, "128x256b")

    with pytest.raises(tw.CompileError, match="`cells` starts at an odd column"):
        tw.compile(main)


def test_every_matrix_of_a_buffer_of_odd_width_is_aligned(launch):
    @T.prim_func
    def main(a: T.Tensor((256, 16), "float16"), c: T.Tensor((256, 16), "float32")):
        with T.Kernel(1):
            tile, sums = T.alloc_shared((256, 16), "float16"), T.alloc_tmem((2, 256, 17), "float32")
            T.copy(a, tile)
            T.gemm(tile, tile[:16], sums[1, :, :16], clear_accum=True)
            T.copy(sums[1, :, :16], c)

    a = integers(256, 16)
    assert (launch(main, a, out_idx=-1) == np.float32(a) @ a[:16]).all()


def scaled_steps(dtype, depth_bytes, block, groups, column=0):
    """Three products along K. Each copies `groups` of scales into a buffer with room for eight."""
    depth = depth_bytes * (2 if dtype == "uint8" else 1)

    @T.prim_func
    def main(
        a: T.Tensor((128, depth_bytes), dtype),
        words: T.Tensor((3, 128 * groups), "uint32"),
        c: T.Tensor((128, 128), "float32"),
    ):
        with T.Kernel(1):
            tile, fetched = (
                T.alloc_shared(a.shape, dtype),
                T.alloc_shared((128 * groups,), "uint32"),
            )
            sums, scales = T.alloc_tmem((128, 128), "float32"), T.alloc_tmem((128, 32), "uint32")
            done = T.alloc_barrier(1)
            T.copy(a, tile)
            for step in T.serial(3):
                T.copy(words[step], fetched)
                T.tcgen05_sf_warp_transpose(fetched)
                T.tcgen05_cp_warpx4(fetched, scales, column)
                T.tcgen05_gemm_blockscaled(
                    *(tile, tile, sums, scales, scales),
                    transpose_B=True,
                    clear_accum=step == 0,
                    mbar=done,
                    k_start=step * depth,
                    sf_a_granularity_k=block,
                    sf_b_granularity_k=block,
                )
                T.mbarrier_wait_parity(done, step)
            T.copy(sums, c)

    return main


@pytest.mark.parametrize(
    "target, dtype, depth_bytes, groups",
    [
        ("sm_100a", "float8_e4m3fn", 128, 1),
        ("sm_110a", "float8_e4m3fn", 64, 1),
        ("sm_100a", "float8_e4m3fn", 256, 1),
        ("sm_103a", "uint8", 128, 2),
    ],
)
def test_a_product_reads_its_scales_from_the_first_column(
    launch, target, dtype, depth_bytes, groups
):
    if dtype == "uint8":
        values = integers(128, 2 * depth_bytes, dtype=ml_dtypes.float4_e2m1fn)
        a = values.view(np.uint8)[:, ::2] | values.view(np.uint8)[:, 1::2] << 4
    else:
        a = values = integers(128, depth_bytes, dtype=ml_dtypes.float8_e4m3fn)
    powers, depth = integers(3, groups, 128, 4, dtype=np.int32) // 2, values.shape[1]
    expected = 0
    for step in range(3):
        blocks = (step * depth % 128 + np.arange(depth)) // 32
        scaled = np.float64(values) * np.exp2(powers[step, blocks // 4 % groups, :, blocks % 4].T)
        expected += scaled @ scaled.T
    words = (powers + 127).astype(np.uint8).view(np.uint32).reshape(3, -1)
    main = scaled_steps(dtype, depth_bytes, 32, groups)
    assert (launch(main, a, words, out_idx=-1, target=target) == expected).all()


@pytest.mark.parametrize(
    "options, words",
    [
        ((256, 32, 2), "reads only the first 4 columns of `scales`, whose scales cover 128 of"),
        ((128, 32, 1, 1), "`scales` must start .* of 4 columns"),
    ],
)
def test_scales_that_no_product_could_read_are_refused(options, words):
    with pytest.raises(tw.CompileError, match=words):
        tw.compile(scaled_steps("float8_e4m3fn", *options))


def integer_product(allocate):
    @T.prim_func
    def main(a: T.Tensor((128, 64), "int8"), c: T.Tensor((128, 128), "int32")):
        with T.Kernel(1):
            tile, sums = T.alloc_shared((128, 64), "int8"), allocate((128, 128), "int32")
            T.copy(a, tile)
            T.gemm(tile, tile, sums, transpose_B=True, clear_accum=True)
            T.copy(sums, c)

    return main


@pytest.mark.parametrize("target, instruction", [("sm_103", "mma.sync"), ("sm_110", "tcgen05.mma")])
def test_integers_use_tcgen05_only_where_it_has_them(launch, target, instruction):
    kernel = tw.compile(integer_product(T.alloc_fragment), -1, target)
    a = integers(128, 64, dtype=np.int8)
    assert (launch(kernel, a) == np.int32(a) @ a.T).all()
    assert instruction in kernel.get_kernel_source()
    assert f".target {target}a" in kernel.get_kernel_source()


def test_integers_in_tensor_memory_are_refused_on_sm_103():
    with pytest.raises(tw.CompileError, match="multiplies no integers on sm_103a"):
        tw.compile(integer_product(T.alloc_tmem), target="sm_103a")

    @T.prim_func
    def by_hand(descriptor: T.uint64):
        with T.Kernel(1):
            T.ptx.tcgen05_mma(0, descriptor, descriptor, 0, kind="i8")

    with pytest.raises(tw.CompileError, match="needs sm_100a, but the target is sm_103a"):
        tw.compile(by_hand, target="sm_103a")
