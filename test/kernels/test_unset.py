"""Values that nothing set: refused where that is certain, and otherwise found by `tw.check`."""

import numpy as np
import pytest

import tilewright as tw
import tilewright.language as T

TARGETS = ["sm_80", "sm_90a", "sm_100a"]
ONES = np.ones((64, 64), np.float16)


def product(start, guarded=False):
    @T.prim_func
    def main(n: T.int32, a: T.Tensor((64, 64), "float16"), c: T.Tensor((64, 64), "float32")):
        with T.Kernel(1):
            tile = T.alloc_shared((64, 64), "float16")
            staged = T.alloc_shared((64, 64), "float32")
            acc = T.alloc_fragment((64, 64), "float32")
            T.copy(a, tile)
            if start == "branch" and n > 2:
                T.clear(acc)
            for k in T.serial(n):
                T.gemm(
                    tile, tile, acc, clear_accum=(k == 0) & (n > 2) if start == "flag" else False
                )
            T.copy(acc, staged)
            if not guarded or n > 0:
                T.copy(staged, c)

    return main


def messages(kernel, *args, **options):
    report = tw.check(kernel, *args, **options)
    assert {finding.kind for finding in report.findings} <= {"uninitialized"}, str(report)
    assert "register" not in str(report)
    return " ".join(finding.message for finding in report.findings)


def test_product_into_an_accumulator_that_was_never_cleared():
    with pytest.raises(tw.CompileError, match="`acc` is read here before") as caught:
        tw.compile(product("never"))
    assert "    T.gemm(" in str(caught.value)
    assert "reaches `c`" in str(caught.value)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("start", ["never", "branch", "flag"])
def test_accumulator_that_only_some_paths_clear(start, target):
    kernel = tw.compile(product(start, guarded=True), target=target)
    c = np.zeros((64, 64), np.float32)
    assert "comes from acc" in messages(kernel, 2, ONES, c)
    if start != "never":
        assert not messages(kernel, 3, ONES, c)


@pytest.mark.parametrize("space", ["fragment", "local"])
@pytest.mark.parametrize("use", ["copy", "maximum", "sum", "first trip"])
def test_certain_uses_are_refused(use, space):
    @T.prim_func
    def main(x: T.Tensor((4, 8), "float32"), y: T.Tensor((3, 4), "float32")):
        with T.Kernel(1, threads=1):
            best = getattr(T, f"alloc_{space}")(4, "float32")
            for k in T.serial(3):
                if use == "maximum":
                    T.reduce_max(x, best, clear=False)
                elif use == "sum":
                    for i in T.Parallel(4) if space == "fragment" else T.serial(4):
                        best[i] += x[i, k]
                elif use == "first trip":
                    T.copy(best, y[k, :])
                    T.copy(x[:, k], best)
            T.copy(best, y[0, :])

    with pytest.raises(tw.CompileError, match="`best` is read here before anything has set it"):
        tw.compile(main)


@pytest.mark.parametrize("dtype", ["float32", "float16", "int8", "bool", "float64"])
@pytest.mark.parametrize("way", ["fragment", "staged", "registers", "memory", "one element"])
def test_buffer_that_is_set_in_part(way, dtype):
    size = 1 if way == "one element" else 8

    @T.prim_func
    def main(n: T.int32, y: T.Tensor(size, dtype)):
        with T.Kernel(1, threads=32 if way in ("fragment", "staged") else 1):
            if way in ("fragment", "staged"):
                part = T.alloc_fragment(size, dtype)
                for i in T.Parallel(size):
                    if i < n:
                        part[i if way == "fragment" else (i * 3) % size] = 1
            else:
                part = T.alloc_local(size, dtype)
                for i in T.serial(n) if way == "memory" else T.unroll(size):
                    if i < n:
                        part[i] = 1
            T.copy(part, y)

    kernel, y = tw.compile(main), np.zeros(size, dtype)
    assert not messages(kernel, size, y)
    assert "comes from part" in messages(kernel, size - 1, y)


def test_local_array_is_unset_again_in_each_trip():
    @T.prim_func
    def main(at: T.Tensor(2, "int32"), y: T.Tensor(2, "float32")):
        with T.Kernel(1, threads=1):
            for k in T.serial(at[0] + 2):
                slots = T.alloc_local(4, "float32")
                slots[at[k]] = 1
                y[k] = slots[0]

    y = np.zeros(2, np.float32)
    assert not messages(main, np.array([0, 0], np.int32), y)
    assert "comes from slots[0]" in messages(main, np.array([0, 1], np.int32), y)


def test_unset_values_that_reach_no_result_are_fine(launch):
    @T.prim_func
    def main(x: T.Tensor((3, 50), "float32"), y: T.Tensor((3, 50), "float32")):
        with T.Kernel(1):
            row = T.alloc_fragment(64, "float32")
            last = T.alloc_fragment(64, "float32")
            for k in T.serial(3):
                T.copy(row, last)
                for i in T.Parallel(50):
                    row[i] = x[k, i]
                for i in T.Parallel(64):
                    y[k, i] = row[i] - T.if_then_else(k > 0, last[i], 0)

    x, y = np.arange(150, dtype=np.float32).reshape(3, 50), np.zeros((3, 50), np.float32)
    launch(main, x, y)
    np.testing.assert_array_equal(y, np.diff(x, axis=0, prepend=0))


def two_kernels(written, read, target="sm_90a", accumulate=False):
    @tw.jit(target=target)
    def function(x: T.Tensor((64, 64), "float32")):
        between, y = T.alloc_global((64, 64), "float32"), T.empty((64, 64), "float32")
        with T.Kernel(written) as row:
            T.copy(x[row, :], between[row, :])
        with T.Kernel(1):
            tile = T.alloc_shared((64, 64), "float32")
            T.copy(between, tile)
            if accumulate:
                T.atomic_add(y, tile)
            else:
                T.copy(tile[:read, :], y[:read, :])
        return y

    return function


X = np.ones((64, 64), np.float32)


@pytest.mark.parametrize("target", ["sm_80", "sm_90a"])
def test_scratch_and_outputs_across_kernels(target):
    assert not messages(two_kernels(64, 64, target), X)
    report = tw.check(two_kernels(48, 40, target), X)
    assert [finding.message for finding in report.findings if finding.severity == "warning"] == [
        "a read of between[48, 0], which was never written"
    ]
    report = tw.check(two_kernels(64, 64, target, accumulate=True), X)
    assert not report.ok
    assert "an atomic update of y[0, 0], which was never written" in str(report)


@pytest.mark.parametrize("target", ["sm_80", "sm_90a"])
def test_unwritten_part_of_a_scratch_tensor_must_not_reach_a_result(target):
    report = tw.check(two_kernels(48, 64, target), X)
    assert not report.ok
    assert "comes from between[48, " in report.findings[0].message


def test_addition_to_an_output_that_is_cleared_in_part():
    @tw.jit
    def function(x: T.Tensor((64, 64), "float32"), cleared: T.int32):
        y = T.empty((4, 64), "float32")
        with T.Kernel(4) as row:
            if row < cleared:
                T.clear(y[row, :])
            for i in T.Parallel(64):
                y[row, i] += x[row, i]
        return y

    assert not messages(function, X, 4)
    assert not tw.check(function, X, 3).ok


def test_unset_values_are_followed_from_one_scratch_tensor_to_the_next():
    @tw.jit
    def function(x: T.Tensor((64, 64), "float32"), row: T.int32):
        first, second = T.alloc_global((4, 64), "float32"), T.alloc_global((4, 64), "float32")
        y = T.empty(64, "float32")
        with T.Kernel(3) as b:
            T.copy(x[b, :], first[b, :])
        with T.Kernel(1):
            for i, j in T.Parallel(4, 64):
                second[i, j] = 2 * first[i, j]
        with T.Kernel(1):
            T.copy(second[row, :], y)
        return y

    assert tw.check(function, X, 2).ok
    report = tw.check(function, X, 3)
    assert not report.ok
    assert "got its value from first" in report.findings[0].message


def test_blocks_that_were_left_out_are_not_blamed():
    assert not messages(two_kernels(64, 64), X, blocks=[0])


def test_plain_addition_to_an_output_is_an_error_and_to_zeros_is_not():
    def adding(make):
        @tw.jit
        def function(x: T.Tensor((64, 64), "float32")):
            y = make(64, "float32")
            with T.Kernel(1):
                for i in T.Parallel(32):
                    y[i] += x[0, i]
            return y

        return function

    assert not tw.check(adding(T.empty), X).ok
    assert not messages(adding(T.zeros), X)


def test_what_another_buffer_left_in_the_same_bytes_is_no_contents():
    @T.prim_func
    def main(n: T.int32, y: T.Tensor((2, 128, 256), "float32")):
        with T.Kernel(1, threads=256):
            early = T.alloc_shared((128, 256), "float32")
            late = T.alloc_shared((128, 256), "float32")
            T.fill(early, 1)
            T.copy(early, y[0])
            for i, j in T.Parallel(128, 256):
                if i < n:
                    late[i, j] = 2
            T.copy(late, y[1])

    kernel, y = tw.compile(main), np.zeros((2, 128, 256), np.float32)
    assert kernel.resources.shared_bytes < y.nbytes
    assert not messages(kernel, 128, y)
    assert "comes from late[127, " in messages(kernel, 127, y)


def test_register_in_flight_is_named_by_its_fragment():
    @T.prim_func
    def main(a: T.Tensor((64, 64), "float16"), c: T.Tensor((64, 64), "float32")):
        with T.Kernel(1):
            tile = T.alloc_shared((64, 64), "float16")
            acc = T.alloc_fragment((64, 64), "float32")
            T.copy(a, tile)
            T.wgmma_gemm(tile, tile, acc, clear_accum=True)
            T.wait_wgmma(1)
            T.copy(acc, c)
            T.wait_wgmma(0)

    report = tw.check(tw.compile(main, target="sm_90a"), ONES, X)
    assert "a read of acc while wgmma.mma_async may still be writing it" in str(report)


@pytest.mark.parametrize("keeps_old", [False, True])
def test_exchange_with_scratch_memory_matters_only_if_its_result_is_used(keeps_old):
    @tw.jit
    def swap(x: T.Tensor((64, 64), "float32")):
        slots, y = T.alloc_global(8, "float32"), T.empty(8, "float32")
        with T.Kernel(8, threads=1) as b:
            old = T.atomic_exchange(slots[b], x[0, b])
            y[b] = old if keeps_old else slots[b]
        return y

    assert ("comes from slots[0]" in messages(swap, X)) == keeps_old


def test_output_that_is_written_in_part_fails_a_check_but_not_a_call(monkeypatch):
    report = tw.check(two_kernels(64, 40), X)
    assert not report.ok
    assert [finding.message for finding in report.findings] == [
        "nothing wrote 1,536 of the 4,096 elements of the output y; the first is y[40, 0]"
    ]
    monkeypatch.setenv("TILEWRIGHT_BACKEND", "sim")
    with tw.sim.recording() as reports:
        assert (two_kernels(64, 40)(X)[:40] == 1).all()
    assert not tw.sim.Report.merge(reports).ok
