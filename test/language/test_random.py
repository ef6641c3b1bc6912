"""Philox, against its published test vector and a NumPy version."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tilewright as tw
import tilewright.language as T


def philox(seed, sequence, count):
    words = []
    for block in range(-(-count // 4)):
        c, key = [block, 0, sequence % 2**32, sequence >> 32], [seed % 2**32, seed >> 32]
        for _ in range(10):
            p, q = c[0] * 0xD2511F53, c[2] * 0xCD9E8D57
            c = [q >> 32 ^ c[1] ^ key[0], q % 2**32, p >> 32 ^ c[3] ^ key[1], p % 2**32]
            key = [(key[0] + 0x9E3779B9) % 2**32, (key[1] + 0xBB67AE85) % 2**32]
        words += c
    return words[:count]


def drawing(dtype, draw, count):
    @T.prim_func
    def main(seed: T.uint64, offset: T.int32, out: T.Tensor((64, count), dtype)):
        with T.Kernel(2, threads=32) as block:
            T.rng_init(seed, off=offset)
            for k in range(count):
                out[block * 32 + T.get_thread_binding(), k] = draw()

    return tw.compile(main, out_idx=2)


def test_bits(launch):
    kernel = drawing("uint32", T.rng_rand, 7)
    assert launch(kernel, 0, 0)[0, :4].tolist() == [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]
    seed = 0x123456789ABCDEF
    assert_array_equal(launch(kernel, seed, 5), [philox(seed, n, 12)[5:] for n in range(64)])


def test_uniform_and_normal(launch):
    fractions = (np.array([philox(9, n, 4) for n in range(64)]) + 0.5) / 2**32
    assert_allclose(launch(drawing("float32", T.rng_rand_float, 4), 9, 0), fractions, rtol=1e-6)
    radius, angle = np.sqrt(-2 * np.log(fractions[:, ::2])), fractions[:, 1::2] * 2 * np.pi
    pairs = np.stack([radius * np.sin(angle), radius * np.cos(angle)], -1).reshape(64, 4)
    normal = drawing("float32", lambda: T.rng_rand_float(dist="normal"), 4)
    assert_allclose(launch(normal, 9, 0), pairs, atol=1e-4)


def test_a_parallel_loop_gives_each_element_a_draw_of_its_own(launch):
    @T.prim_func
    def main(out: T.Tensor(256, "uint32")):
        with T.Kernel(1, threads=32):
            T.rng_init(4)
            for i in T.Parallel(256):
                out[i] = T.rng_rand()

    assert sorted(launch(main, out_idx=0)) == sorted(w for n in range(32) for w in philox(4, n, 8))


def test_a_draw_needs_a_generator():
    with pytest.raises(tw.CompileError, match="no generator yet"), T.Builder(), T.Kernel(1):
        T.rng_rand()
