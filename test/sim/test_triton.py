"""PTX from Triton gives right results and no errors."""

import ml_dtypes
import numpy as np
import pytest

from . import triton_kernels as kernels
from .kernels import aligned, kinds, small_integers
from .triton_kernels import Tiles, prepare

# Triton's sm_100 code leaves out the tcgen05 fences, which is a warning.
ARCHITECTURES = pytest.mark.parametrize("arch", [90, 100])


@ARCHITECTURES
@pytest.mark.parametrize("k_major", [True, False])
def test_tma_gemm(arch, k_major):
    a, b = small_integers((200, 328), np.float16), small_integers((328, 136), np.float16, 1)
    c = aligned(np.zeros((200, 136), np.float16))
    left = Tiles(a, (128, 64)) if k_major else Tiles(aligned(a.T), (64, 128))
    right = Tiles(aligned(b.T), (128, 64)) if k_major else Tiles(b, (64, 128))
    args, sizes = [left, right, Tiles(c, (128, 128)), 328], {"BM": 128, "BN": 128, "BK": 64}
    launch = prepare(kernels.tma_gemm, args, (2, 2), arch=arch, A_K=k_major, B_K=k_major, **sizes)
    assert {90: "wgmma.mma_async", 100: "tcgen05.mma"}[arch] in launch.ptx
    assert kinds(launch.run()) == {90: [], 100: ["missing-fence?"]}[arch]
    assert (c == a.astype(np.float32) @ b).all()


def test_mma_sync_gemm():
    launch, check = kernels.mma_sync_gemm(128, 128, 128)
    assert "mma.sync" in launch.ptx
    assert kinds(launch.run()) == []
    check()


def test_softmax():
    x = aligned(np.random.default_rng(0).normal(size=(3, 1000)).astype(np.float32))
    y = aligned(np.zeros_like(x))
    assert kinds(prepare(kernels.softmax, [x, y, 1000], 3, BLOCK=1024).run()) == []
    np.testing.assert_allclose(y, np.exp(x) / np.exp(x).sum(1, keepdims=True), rtol=1e-5)


@ARCHITECTURES
def test_attention(arch):
    launch, check = kernels.attention_of(256, arch)
    assert kinds(launch.run()) == {90: [], 100: ["missing-fence?"]}[arch]
    check()


@pytest.mark.parametrize(("element", "group"), [("e4m3", 32), ("e2m1", 32), ("e2m1", 16)])
def test_block_scaled_gemm(element, group):
    k, pack = 512, 1 if element == "e4m3" else 2
    dtype = ml_dtypes.float8_e4m3fn if pack == 1 else ml_dtypes.float4_e2m1fn
    values = small_integers((2, 128, k), dtype)
    powers = np.random.default_rng(0).integers(-1, 2, (2, 128, k // group))
    scales = (powers + 127).astype("u1") if group == 32 else (2.0**powers).astype("float8_e4m3fn")
    scales = aligned(scales.reshape(2, 4, 32, -1, 4).transpose(0, 3, 2, 1, 4))
    codes = values.view(np.uint8)
    stored = values if pack == 1 else aligned(codes[..., ::2] | codes[..., 1::2] << 4)
    c = aligned(np.zeros((128, 128), np.float32))
    args = [Tiles(stored[0], (128, 128)), scales[0], Tiles(stored[1], (128, 128)), scales[1], c, k]
    constants = {"FORMAT": element, "PACK": pack, "GROUP": group, "BK": 128 * pack}
    launch = prepare(kernels.scaled_gemm, args, 1, arch=100, **constants)
    assert "block_scale" in launch.ptx
    assert launch.run().ok
    a, b = values.astype(np.float32) * np.repeat(2.0**powers, group, axis=2)
    assert (c == a @ b.T).all()


@pytest.mark.parametrize(("columns", "expected"), [(24, []), (22, ["protocol"])])
def test_tensor_maps_built_on_the_device_are_held_to_the_drivers_rules(columns, expected):
    x, y = small_integers((40, columns), np.float32), aligned(np.zeros((40, columns), np.float32))
    launch = prepare(kernels.device_maps, [x, y, 40, columns], 3)
    assert "tensormap.replace" in launch.ptx
    assert kinds(launch.run()) == expected
    assert (y == (0 if expected else 2 * x)).all()
