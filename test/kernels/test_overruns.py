"""`tw.check` reports an index that leaves a buffer on the chip, by the author's names."""

import numpy as np
import pytest

import tilewright as tw
import tilewright.language as T


def overrun(function, *index, dtype=np.int32, **options):
    """The one finding, or None. The kernel takes the indices and 64x64 floats."""
    kernel = tw.compile(function, **options)
    report = tw.check(kernel, np.array(index, dtype), np.ones((64, 64), np.float32))
    if not report.findings:
        return None
    (finding,) = report.findings
    assert (finding.kind, finding.severity) == ("out-of-bounds", "error"), str(report)
    return finding


def elements(space, access, index_type="int32"):
    @T.prim_func
    def main(at: T.Tensor(1, index_type), y: T.Tensor((64, 64), "float32")):
        with T.Kernel(1, threads=1 if space == "local" else 32):
            allocate = getattr(T, f"alloc_{space}")
            low = allocate(64, "float32")
            middle = allocate(64, "float32")
            high = allocate(64, "float32")
            for buffer in (low, middle, high):
                T.fill(buffer, 1)
            if access == "write":
                middle[at[0]] = 5
            elif access == "read":
                y[3, 0] = middle[at[0]]
            else:
                T.atomic_add(middle[at[0]], 1)
            low[at[0] % 64] = high[at[0] % 64] = 2
            for row, buffer in enumerate((low, middle, high)):
                T.copy(buffer, y[row, :])

    return main


@pytest.mark.parametrize(
    ("space", "access"),
    [(space, access) for space in ("shared", "local", "fragment") for access in ("read", "write")]
    + [("shared", "atomic")],
)
def test_element_outside_its_buffer(space, access):
    function, verb = elements(space, access), "read" if access == "read" else "write"
    assert overrun(function, 0) is overrun(function, 63) is None
    # Four times the last wraps to the offset of the first element.
    for index in (64, -1, 130, 100_000, 2**30):
        finding = overrun(function, index)
        assert f"a {verb} of middle[{index}] is outside middle" in finding.message
        assert "middle[at[0]]" in str(finding)


def test_index_beyond_32_bits():
    finding = overrun(elements("shared", "write", "int64"), 2**32 + 1, dtype=np.int64)
    assert "middle[4294967297]" in finding.message


@pytest.mark.parametrize("target", ["sm_80", "sm_90a"])
@pytest.mark.parametrize("use", ["load", "store", "fill", "to fragment", "add"])
def test_window_that_hangs_over(use, target):
    @T.prim_func
    def main(at: T.Tensor(1, "int32"), y: T.Tensor((64, 64), "float32")):
        with T.Kernel(1):
            rows = T.alloc_shared((32, 64), "float32")
            other = T.alloc_shared((32, 64), "float32")
            part = T.alloc_fragment((16, 64), "float32")
            T.fill(rows, 1)
            T.fill(other, 2)
            start = at[0] * 8
            window = rows[start : start + 16, :]
            if use == "load":
                T.copy(y[:16, :], window)
            elif use == "store":
                T.copy(window, y[:16, :])
            elif use == "fill":
                T.clear(window)
            elif use == "add":
                T.atomic_add(window, y[:16, :])
            else:
                T.copy(window, part)
                T.copy(part, y[:16, :])
            for i, j in T.Parallel(32, 64):
                y[32 + i, j] = rows[i, j] + other[31 - i, j]

    assert overrun(main, 2, target=target) is None
    assert "rows[32, 0] is outside rows" in overrun(main, 3, target=target).message
    assert "rows[-8, 0] is outside rows" in overrun(main, -1, target=target).message


@pytest.mark.parametrize("target", ["sm_80", "sm_90a", "sm_100a"])
def test_operand_of_a_product_that_reaches_into_the_other(target):
    @T.prim_func
    def main(at: T.Tensor(1, "int32"), y: T.Tensor((64, 64), "float32")):
        with T.Kernel(1):
            left = T.alloc_shared((2, 64, 64), "float16")
            right = T.alloc_shared((64, 64), "float16")
            total = T.alloc_fragment((64, 64), "float32")
            T.fill(left, 1)
            T.fill(right, 1)
            T.gemm(left[at[0]], right, total, clear_accum=True)
            T.copy(total, y)

    assert overrun(main, 1, target=target) is None
    assert "a read of left[2, 0, 0]" in overrun(main, 2, target=target).message


def test_column_that_lands_in_the_next_row_and_only_the_threads_at_fault():
    @T.prim_func
    def main(at: T.Tensor(1, "int32"), y: T.Tensor((64, 64), "float32")):
        with T.Kernel(1, threads=64):
            größe = T.alloc_shared((4, 50), "float32")
            T.clear(größe)
            for j in T.Parallel(50):
                y[0, j] = größe[1, j + at[0]]

    assert overrun(main, 0) is None
    finding = overrun(main, 1)
    assert "größe[1, 50] is outside größe, whose shape is (4, 50)" in finding.message
    assert finding.sites[0].threads.startswith("thread ")


@pytest.mark.parametrize("size", [1, 4])
def test_local_array_that_lives_in_registers(size):
    @T.prim_func
    def main(at: T.Tensor(1, "int32"), y: T.Tensor((64, 64), "float32")):
        with T.Kernel(1, threads=1):
            kept = T.alloc_local(size, "float32")
            T.clear(kept)
            for k in T.unroll(6):
                if k < at[0]:
                    kept[k] = y[0, k]
            y[1, 0] = kept[0]

    assert overrun(main, size) is None
    assert f"kept[{size}] is outside" in overrun(main, 6).message


def test_barrier_past_the_end_of_its_array():
    @T.prim_func
    def main(at: T.Tensor(1, "int32"), y: T.Tensor((64, 64), "float32")):
        with T.Kernel(1, threads=32):
            full = T.alloc_barrier([32, 32])
            empty = T.alloc_barrier([32, 32])
            T.mbarrier_arrive(full[at[0]])
            T.mbarrier_arrive(empty[1])

    assert overrun(main, 1) is None
    assert "full[2] is outside full" in overrun(main, 2).message


def test_indices_that_are_proved_inside_leave_no_note():
    @T.prim_func
    def main(x: T.Tensor((300, 64), "float16"), y: T.Tensor((50, 64), "float16")):
        with T.Kernel(1):
            tile = T.alloc_shared((50, 64), "float16")
            for k in T.Pipelined(6, num_stages=3):
                T.copy(x[k * 50, 0], tile)
                for i, j in T.Parallel(50, 64):
                    y[i, j] += tile[49 - i, (j + k) % 64]

    assert "//@sim" not in tw.compile(main).get_kernel_source()
