"""A software pipeline is right whichever iterations a condition or a `break` leaves out."""

import numpy as np
import pytest

import tilewright as tw
import tilewright.language as T

STEPS = 5
PATTERNS = ["00000", "10000", "00001", "11111", "01010", "11011"]


def two_layers(leaves_out, has_second_mma):
    @T.prim_func
    def main(
        x: T.Tensor((128, 64), "float16"),
        w: T.Tensor((STEPS, 64, 64), "float16"),
        live: T.Tensor((STEPS,), "int32"),
        out: T.Tensor((128, 64), "float32"),
    ):
        with T.Kernel(1, threads=256):
            rows = T.alloc_shared((128, 64), "float16")
            up, down = [T.alloc_shared((64, 64), "float16") for _ in range(2)]
            hidden, acc = [T.alloc_fragment((128, 64), "float32") for _ in range(2)]
            active = T.alloc_fragment((128, 64), "float16")
            T.copy(x, rows)
            T.clear(acc)
            for step in T.Pipelined(STEPS, num_stages=3):
                if leaves_out == "the rest" and live[step] == 0:
                    break
                if leaves_out != "a step" or live[step] != 0:
                    T.copy(w[step, :, :], up)
                    if has_second_mma:
                        T.gemm(rows, up, hidden, clear_accum=True)
                        for i, j in T.Parallel(128, 64):
                            active[i, j] = T.max(hidden[i, j], step)
                        T.copy(w[STEPS - 1 - step, :, :], down)
                    if leaves_out != "an MMA" or live[step] != 0:
                        T.gemm(*((active, down) if has_second_mma else (rows, up)), acc)
            T.copy(acc, out)

    return main


@pytest.mark.parametrize("has_second_mma", [False, True])
@pytest.mark.parametrize(
    ("leaves_out", "has_producer"),
    [("a step", True), ("an MMA", True), ("the rest", True), ("an MMA", False)],
)
def test_only_the_live_iterations_count(launch, leaves_out, has_producer, has_second_mma):
    options = {"tl.disable_warp_specialized": not has_producer}
    kernel = tw.compile(two_layers(leaves_out, has_second_mma), out_idx=[-1], pass_configs=options)
    rng = np.random.default_rng(0)
    x, w = rng.integers(-2, 3, (128, 64)), rng.integers(-2, 3, (STEPS, 64, 64))
    terms = [
        np.maximum(x @ w[step], step) @ w[-1 - step] if has_second_mma else x @ w[step]
        for step in range(STEPS)
    ]
    for pattern in PATTERNS:
        live = np.array(list(pattern), np.int32)
        counted = np.cumprod(live) if leaves_out == "the rest" else live
        got = launch(kernel, x.astype(np.float16), w.astype(np.float16), live)
        np.testing.assert_array_equal(got, np.tensordot(counted, terms, 1), pattern)
