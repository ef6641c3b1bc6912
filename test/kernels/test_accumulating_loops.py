"""Loops that gather values for one reduction after them."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tilewright as tw
import tilewright.language as T

RANDOM = np.random.default_rng(0)
FOLDS = "each thread combines its own elements"


@pytest.mark.parametrize("width", [512, 500])
def test_a_reducer_waits_for_the_end_of_its_loop(launch, width):
    @T.prim_func
    def main(x: T.Tensor((5, 3, width), "float32"), out: T.Tensor((3, 3), "float32")):
        with T.Kernel(1, threads=64):
            rows, dots = T.alloc_fragment((3, width), "float32"), T.alloc_reducer((3, 3), "float32")
            T.reducer_init(dots)
            for step in T.serial(5):
                T.copy(x[step, :, :], rows)
                for a in T.serial(3):
                    for b in T.serial(3):
                        for j in T.Parallel(width):
                            T.reducer_update(dots[a, b], rows[a, j] * rows[b, j])
            T.finalize_reducer(dots)
            T.copy(dots, out)

    kernel = tw.compile(main, out_idx=-1)
    x = RANDOM.integers(-3, 4, (5, 3, width)).astype("float32")
    assert_array_equal(launch(kernel, x), np.einsum("saj,sbj->ab", x, x))
    assert FOLDS in str(kernel.explain())
    assert "`dots` goes through shared memory" not in str(kernel.explain())


def running(step, dtype="int32"):
    @T.prim_func
    def main(x: T.Tensor((7, 2, 1024), dtype), out: T.Tensor((2,), dtype)):
        with T.Kernel(1, threads=64):
            kept, total = T.alloc_fragment((2, 1024), dtype), T.alloc_fragment(2, dtype)
            T.copy(x[0, :, :], kept)
            for outer in T.serial(2):
                for inner in T.serial(3):
                    for i, j in T.Parallel(2, 1024):
                        kept[i, j] = step(kept[i, j], x[1 + 3 * outer + inner, i, j], T.Select)
            T.reduce_sum(kept, total)
            T.copy(total, out)

    return tw.compile(main, out_idx=-1)


STEPS = {
    "adds": (lambda old, new, where: old + new, True),
    "adds some": (lambda old, new, where: where(new > 0, old + new, old), True),
    "starts again": (lambda old, new, where: where(new > 0, old + new, new), False),
    "looks at the sum": (lambda old, new, where: where(old > 0, old + new, old), False),
    "counts twice": (lambda old, new, where: (old + new) + old, False),
    "scales": (lambda old, new, where: old * new + 1, False),
    "takes the larger": (lambda old, new, where: where(old > new, old, new), False),
}


@pytest.mark.parametrize("name", STEPS)
def test_only_what_accumulates_is_folded(launch, name):
    step, folds = STEPS[name]
    kernel, x = running(step), RANDOM.integers(-3, 4, (7, 2, 1024), "int32")
    kept = x[0]
    for new in x[1:]:
        kept = step(kept, new, np.where)
    assert_array_equal(launch(kernel, x), kept.sum(1))
    assert (FOLDS in str(kernel.explain())) == folds


def test_floats_are_added_as_written():
    assert FOLDS not in str(running(STEPS["adds"][0], "float32").explain())


def test_sums_in_a_local_buffer_are_not_put_off():
    @T.prim_func
    def main(x: T.Tensor((64, 2, 8, 32), "float32"), out: T.Tensor((8, 32), "float32"), n: T.int32):
        with T.Kernel(1, threads=32):
            sums, me = T.alloc_local((8,), "float32"), T.get_thread_binding()
            T.clear(sums)
            for step in T.serial(n):
                for k in T.unroll(8):
                    sums[k] += x[step, 0, k, me] * x[step, 1, k, me]
                if step % 3 == 0:
                    T.ptx.asm("pmevent 1;")
            for k in T.unroll(8):
                out[k, me] = sums[k]

    lines = tw.compile(main).get_kernel_source().splitlines()
    sums, loads = (
        [n for n, line in enumerate(lines) if op in line] for op in ("fma.", "ld.global")
    )
    assert loads[0] < sums[0]
    assert not any("bra" in line for line in lines[loads[0] : sums[7]])
