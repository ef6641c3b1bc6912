"""Types of four bits, e8m0, rounding modes and vectors, against ml_dtypes and NumPy."""

import re

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tilewright as tw
import tilewright.language as T

NIBBLES = ["int4", "uint4", "float4_e2m1fn"]
BYTES = np.random.default_rng(0).permutation(256).astype(np.uint8)


def unpacked(packed, dtype):
    codes = np.stack([packed & 15, packed >> 4], -1).reshape(*packed.shape[:-1], -1)
    return codes.astype(np.uint8).view(dtype).astype(np.float32)


def test_casts_to_fp4_and_e8m0(apply):
    grid = np.arange(-56, 57, dtype=np.float32) / 8
    beside = [np.nextafter(grid, side) for side in np.float32([-9, 9])]
    x = np.concatenate([grid, *beside, np.float32([-0.0, np.inf, -np.inf, 1e30, 2e-39, 7e-39])])
    code, value, scale = apply(
        lambda x: (
            T.reinterpret(T.float4_e2m1fn(x), T.uint8),
            T.float32(T.float4_e2m1fn(x)),
            T.float32(T.float8_e8m0fnu(x)),
        ),
        x,
    )
    expected = np.clip(x, -6, 6).astype(ml_dtypes.float4_e2m1fn)
    assert_array_equal(code, expected.view(np.uint8))
    assert_array_equal(value, expected.astype(np.float32))
    above = 2 ** np.ceil(np.log2(np.clip(abs(x).astype(np.float64), 2.0**-127, 2.0**127)))
    assert_array_equal(scale, above)
    assert [T.float4_e2m1fn(float(n)).number for n in x] == value.tolist()
    assert [T.float8_e8m0fnu(float(n)).number for n in x] == scale.tolist()


def test_every_e8m0_code(apply):
    scales = BYTES.view(ml_dtypes.float8_e8m0fnu)
    value, same = apply(lambda x: (x * 1.0, T.float8_e8m0fnu(x * 1.0)), scales)
    assert_array_equal(value, scales.astype(np.float32))
    assert_array_equal(same.view(np.uint8), BYTES)


def test_casts_to_four_bit_integers(apply):
    x = np.arange(-20, 20, dtype=np.int32)
    found = apply(lambda x: (T.int4(x) + 0, T.uint4(x) - 1, T.int4(x * 0.9) * 1), x)
    expected = [(x + 8) % 16 - 8, x % 16 - 1, np.clip(np.trunc(x * np.float32(0.9)), -8, 7)]
    assert_array_equal(found, expected)


@pytest.mark.parametrize("dtype", NIBBLES)
def test_unpacking_and_packing_by_tiles(launch, dtype):
    @tw.jit
    def twice(x):
        rows, width = T.dynamic("rows"), T.const("width")
        x: T.Tensor((rows, width), dtype)
        wide, again = T.empty((rows, width), "float32"), T.empty((rows, width), dtype)
        with T.Kernel(T.ceildiv(rows, 8), threads=32) as block:
            tile, held = T.alloc_shared((8, width), dtype), T.alloc_fragment((8, width), "float32")
            T.copy(x[block * 8, 0], tile)
            T.copy(tile, held)
            T.copy(held, wide[block * 8, 0])
            T.copy(held, again[block * 8, 0])
        return wide, again

    x = np.resize(BYTES, (11, 32))
    wide, again = launch(twice, x)
    assert_array_equal(wide, unpacked(x, dtype))
    assert_array_equal(again, x)
    assert not re.search(r"\b(red|atom)\.", twice.get_kernel_source(x))


@pytest.mark.parametrize("space", ["global", "shared"])
def test_threads_that_share_a_byte_keep_each_others_halves(launch, space):
    size = T.dynamic("size")

    @T.prim_func
    def main(x: T.Tensor(size, "uint4")):
        with T.Kernel(1, threads=32):
            me, own = (
                T.get_thread_binding(),
                x if space == "global" else T.alloc_shared(32, "uint4"),
            )
            T.copy(x[0:32], own[0:32])
            if me % 3:
                own[me] = me
            T.copy(own[0:32], x[0:32])

    launch(main, x := np.full(16, 0x77, np.int8))
    at = np.arange(32)
    assert_array_equal(unpacked(x.view(np.uint8), "uint4"), np.where(at % 3, at % 16, 7))


def test_halves_of_new_memory_and_a_vectorized_run(launch):
    @T.prim_func
    def main(x: T.Tensor(6, "uint4"), y: T.Tensor(128, "uint4")):
        with T.Kernel(1, threads=32):
            me, staged = T.get_thread_binding(), T.alloc_shared(32, "uint4")
            staged[me] = me
            x[me] = staged[31 - me]
            for k in T.vectorized(4):
                y[me * 4 + k] = me + k

    kernel = tw.compile(main, out_idx=[0, 1])
    x, y = launch(kernel)
    assert unpacked(x, "uint4").tolist() == [15, 14, 13, 12, 11, 10]
    assert_array_equal(unpacked(y, "uint4"), np.add.outer(range(32), range(4)).ravel() % 16)
    assert kernel.get_kernel_source().count("red.global.or") == 1


@pytest.mark.parametrize(
    "a_type, b_type, sums", [("int4", "int4", "int32"), ("bfloat16", "float4_e2m1fn", "float32")]
)
def test_a_product_of_four_bit_operands(launch, ints, a_type, b_type, sums):
    @T.prim_func
    def main(
        a: T.Tensor((64, 128), a_type), b: T.Tensor((32, 128), b_type), c: T.Tensor((64, 32), sums)
    ):
        with T.Kernel(1):
            left, right = T.alloc_shared((64, 64), a_type), T.alloc_shared((32, 64), b_type)
            total = T.alloc_fragment((64, 32), sums)
            T.clear(total)
            for k in T.Pipelined(2, num_stages=2):
                T.copy(a[0, k * 64], left)
                T.copy(b[0, k * 64], right)
                T.gemm(left, right, total, transpose_B=True)
            T.copy(total, c)

    b = np.resize(BYTES[:251], (32, 64))
    a = np.resize(BYTES[:241], (64, 64)) if a_type == "int4" else ints((64, 128), a_type)
    left = unpacked(a, a_type) if a_type == "int4" else a.astype(np.float32)
    assert_array_equal(launch(main, a, b, out_idx=2), left @ unpacked(b, b_type).T)


def test_pytorch_gets_its_own_packed_type():
    torch = pytest.importorskip("torch")

    @tw.jit
    def quantised(x: T.Tensor(64, "float32")):
        y = T.empty(64, T.float4_e2m1fn)
        with T.Kernel(1, threads=32):
            T.copy(x, y)
        return y

    y = quantised(torch.full((64,), 1.4))
    assert y.dtype == torch.float4_e2m1fn_x2 == T.float4_e2m1fn.as_torch()
    assert y.view(torch.uint8).tolist() == [0x33] * 32


def test_what_cannot_be_packed_is_refused():
    with pytest.raises(tw.CompileError, match="share a byte"), T.Builder() as b:
        b.tensor("x", (4, 7), "int4")
    with pytest.raises(tw.CompileError, match="one to a byte"), T.Builder(), T.Kernel(1):
        T.view(T.alloc_local(8, "int4"), dtype="int32")
    with pytest.raises(tw.CompileError, match="no atomic"), T.Builder(), T.Kernel(1):
        T.atomic_add(T.alloc_shared(8, "int4")[0], 1)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float8_e4m3fn", "float4_e2m1fn"])
def test_rounding_modes(apply, dtype):
    codes = np.arange(1 << T.dtype(dtype).bits).astype(f"u{T.dtype(dtype).bytes}")
    with np.errstate(invalid="ignore"):
        levels = np.unique(codes.view(dtype).astype(np.float32))
    levels, random = levels[np.isfinite(levels)], np.random.default_rng(1)
    at = random.integers(0, len(levels) - 1, 256)
    low, high, eighths = levels[at], levels[at + 1], random.integers(1, 8, 256)
    x = (low + (high.astype(np.float64) - low) * eighths / 8).astype(np.float32)
    bits = (random.integers(0, 8, 256) * 2 + 1).astype(np.uint32) << 28

    def modes(x, exact, bits):
        directed = [T.cast(y, dtype, round=mode) for y in (x, exact) for mode in ("rm", "rp", "rz")]
        return tuple(map(T.float32, [*directed, T.cast(x, dtype, round="rs", rbits=bits)]))

    inner, outer = np.where(x < 0, high, low), np.where(x < 0, low, high)
    leaves = np.where(x < 0, 8 - eighths, eighths) / 8 + bits / 2**32 >= 1
    expected = [low, high, inner, low, low, low, np.where(leaves, outer, inner)]
    assert_array_equal(apply(modes, x, low, bits), expected)


def test_rounding_to_integers_and_what_is_refused(apply):
    x = np.float32([-2.5, -1.5, -0.2, 0.5, 1.5, 2.7])
    found = apply(lambda x: tuple(T.cast(x, "int8", round=m) for m in ("rn", "rz", "rp", "rm")), x)
    assert_array_equal(found, [np.rint(x), np.trunc(x), np.ceil(x), np.floor(x)])
    for options in ({"round": "up"}, {"round": "rs"}, {"sat": False}):
        with pytest.raises(tw.CompileError):
            T.cast(1.0, "float8_e5m2", **options)


def test_vectors(launch):
    @T.prim_func
    def main(
        x: T.Tensor((32, 2), "float16x4"),
        y: T.Tensor((32, 8), "float16"),
        z: T.Tensor(32, "uint32"),
    ):
        with T.Kernel(1, threads=32):
            me, most = T.get_thread_binding(), T.alloc_var("float16x2")
            staged = T.alloc_shared((32, 2), "float16x4")
            T.copy(x, staged)
            y[me, T.Ramp(0, 1, 4)] = staged[me, 0] * 2 + staged[me, 1]
            y[me, T.Ramp(4, 1, 4)] = T.cast(T.Broadcast(me, 4), "float16x4")
            for k in range(4):
                most = T.max2(most, T.abs2(T.view(staged, dtype="float16x2")[me, k]))
            z[me] = T.reinterpret(T.fma2(most, T.sub2(T.add2(most, 1), most), 0), "uint32")

    x = (np.arange(256) % 19 - 9).astype(np.float16).reshape(32, 8)
    y, z = launch(main, x, out_idx=[1, 2])
    assert_array_equal(y[:, :4], x[:, :4] * 2 + x[:, 4:])
    assert_array_equal(y[:, 4:], np.indices((32, 4))[0])
    assert_array_equal(z.view(np.float16).reshape(32, 2), abs(x).reshape(32, 4, 2).max(1))


def test_loads_and_stores_of_a_stated_width(launch):
    @T.prim_func
    def main(
        x: T.Tensor((32, 16), "uint8"),
        y: T.Tensor((32, 4), "float32"),
        z: T.Tensor((32, 8), "float32"),
    ):
        with T.Kernel(1, threads=32):
            me, staged = T.get_thread_binding(), T.alloc_shared((32, 4), "int32")
            T.sts128(staged[me, 0], T.ldg128(x[me, 0], me != 3))
            T.stg64(y[me, 0], T.lds64(staged[me, 2]))
            T.stg32(y[me, 2], T.lds32(staged[me, 0]), me > 0)
            codes = T.reinterpret(T.ldg32(x[me, 4]), "float4_e2m1fnx8")
            z[me, T.Ramp(0, 1, 8)] = codes

    x, kernel = np.resize(BYTES % 127, (32, 16)), tw.compile(main, out_idx=2)
    z = launch(kernel, x, y := np.zeros((32, 4), np.float32))
    expected = np.pad(x.view(np.uint32)[:, [2, 3, 0]], [(0, 0), (0, 1)])
    expected[3], expected[0, 2] = 0, 0
    assert_array_equal(y.view(np.uint32), expected)
    assert_array_equal(z, unpacked(x[:, 4:8], "float4_e2m1fn"))
    assert re.search(r"ld\.global\S*\.v(4\.b32|2\.b64)", kernel.get_kernel_source())


@pytest.mark.parametrize(
    ("dtype", "is_signed"), [("float16", False), ("float16", True), ("bfloat16", False)]
)
def test_nibbles_of_a_word_become_floats_two_at_a_time(launch, dtype, is_signed):
    @T.prim_func
    def main(words: T.Tensor((512,), "int32"), out: T.Tensor((512, 8), dtype)):
        with T.Kernel(1, threads=128):
            for i, j in T.Parallel(512, 8):
                nibble = words[i] << 28 - 4 * j >> 28 if is_signed else words[i] >> 4 * j & 15
                out[i, j] = T.cast(nibble, dtype)

    words = np.random.default_rng(0).integers(-(2**31), 2**31, 512).astype(np.int32)
    kernel, expected = tw.compile(main, out_idx=1), words[:, None] >> 4 * np.arange(8) & 15
    got = launch(kernel, words).astype(np.float32)
    np.testing.assert_array_equal(got, (expected ^ 8) - 8 if is_signed else expected)
    assert "cvt.rn" not in kernel.get_kernel_source()
