"""Copies, windows, views, loops over them, and atomics."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tilewright as tw
import tilewright.language as T

ALLOCATORS = [T.alloc_shared, T.alloc_fragment]


@pytest.mark.parametrize("allocate", ALLOCATORS)
@pytest.mark.parametrize(("dtype", "value"), [("int8", -5), ("bool", True), ("float8_e5m2", -1.5)])
def test_fill_of_a_buffer_and_of_a_window(launch, allocate, dtype, value):
    @T.prim_func
    def main(out: T.Tensor((8, 48), dtype)):
        with T.Kernel(1):
            tile = allocate((8, 48), dtype)
            T.clear(tile)
            T.fill(tile[2:5, 7:], value)
            tile[-1, :] = value
            T.copy(tile, out)

    want = np.zeros((8, 48))
    want[2:5, 7:] = want[-1] = value
    assert_array_equal(launch(main, out_idx=0).astype(float), want)


@pytest.mark.parametrize("allocate", ALLOCATORS)
def test_reads_outside_give_the_safe_value_and_writes_are_dropped(launch, ints, allocate):
    @T.prim_func
    def main(x: T.Tensor((10, 12), "int32"), out: T.Tensor((15, 15), "int32"), at: T.int32):
        with T.Kernel(1):
            tile = allocate((16, 16), "int32")
            T.annotate_safe_value({x: -99})
            T.copy(x[at, at], tile)
            T.copy(tile, out[0, 0])

    backing, x = np.zeros((16, 15), np.int32), ints((10, 12), np.int32)
    launch(main, x, backing[:15], -2)
    assert_array_equal(backing[:15], np.pad(x, ((2, 3), (2, 1)), constant_values=-99))
    assert not backing[15].any()


def test_dimensions_of_size_one_do_not_count(launch, ints):
    @T.prim_func
    def main(x: T.Tensor((2, 8, 3, 16), "float16"), out: T.Tensor((8, 16), "float32")):
        with T.Kernel(1):
            shared = T.alloc_shared((1, 8, 16), "float16")
            registers = T.alloc_fragment((8, 1, 16), "float32")
            T.copy(x[1, :, 2:3, :], shared)
            T.copy(shared, registers)
            T.copy(registers, out[..., :])

    x = ints((2, 8, 3, 16), np.float16)
    assert_array_equal(launch(main, x, out_idx=1), x[1, :, 2])


def test_a_window_of_a_window_with_bounds_from_memory(launch):
    @T.prim_func
    def main(
        x: T.Tensor((8, 64), "int32"), starts: T.Tensor(1, "int32"), out: T.Tensor(8, "int32")
    ):
        with T.Kernel(1):
            rows = x[2:6, starts[0] : starts[0] + 32]
            T.copy(rows[1][4:12], out)

    x = np.arange(512, dtype=np.int32).reshape(8, 64)
    assert_array_equal(launch(main, x, np.array([5], np.int32), out_idx=2), x[3, 9:17])


@pytest.mark.parametrize("count", [0, 5, 16, 40])
def test_a_run_time_extent_copies_no_further(launch, count):
    @T.prim_func
    def main(x: T.Tensor(64, "int32"), out: T.Tensor(64, "int32"), n: T.int32):
        with T.Kernel(1, threads=32):
            tile = T.alloc_shared(16, "int32")
            T.fill(tile, -1)
            T.copy(x[3 : 3 + n], tile)
            T.copy(tile, out[:16])
            T.copy(x[:n], out[20 : 20 + n])

    x, want = np.arange(1, 65, dtype=np.int32), np.zeros(64)
    launch(main, x, out := np.zeros(64, np.int32), count)
    want[:16], want[20 : 20 + count] = np.where(np.arange(16) < count, x[3:19], -1), x[:count]
    assert_array_equal(out, want)


@pytest.mark.parametrize("allocate", [*ALLOCATORS, T.alloc_local])
def test_overlapping_copy_reads_before_it_writes(launch, allocate):
    @T.prim_func
    def main(x: T.Tensor(40, "int32"), out: T.Tensor(40, "int32")):
        with T.Kernel(1, threads=1 if allocate is T.alloc_local else 32):
            tile = allocate(40, "int32")
            T.copy(x, tile)
            T.copy(tile[:37], tile[3:])
            T.copy(tile, out)

    assert launch(main, np.arange(40, dtype=np.int32), out_idx=1).tolist() == [0, 1, 2, *range(37)]


def test_copy_of_more_than_the_registers_hold(launch, ints):
    @T.prim_func
    def main(x: T.Tensor((100, 100), "int8"), out: T.Tensor((100, 100), "int16")):
        with T.Kernel(1, threads=32):
            T.copy(x, out)

    assert_array_equal(launch(main, x := ints((100, 100), np.int8), out_idx=1), x)


@pytest.mark.parametrize("allocate", ALLOCATORS)
def test_transpose_in_place(launch, ints, allocate):
    @T.prim_func
    def main(x: T.Tensor((24, 24), "float32")):
        with T.Kernel(1):
            tile = allocate((24, 24), "float32")
            T.copy(x, tile)
            T.transpose(tile, tile)
            T.copy(tile, x)

    x = ints((24, 24))
    launch(main, got := x.copy())
    assert_array_equal(got, x.T)


@pytest.mark.parametrize("allocate", ALLOCATORS)
def test_views_share_their_bytes(launch, ints, allocate):
    @T.prim_func
    def main(x: T.Tensor((4, 32), "int16"), out: T.Tensor((2, 2, 16), "int32")):
        with T.Kernel(1, threads=32):
            tile = allocate((8, 16), "int16")
            T.copy(T.reshape(x, (8, 16)), tile)
            T.copy(T.view(tile, dtype="int32"), T.Tensor((8, 8), "int32", out.data))

    x = ints((4, 32), np.int16)
    assert launch(main, x, out_idx=1).tobytes() == x.tobytes()


def test_a_view_of_run_time_size_cannot_outgrow_its_tensor(launch):
    def kernel(shape):
        @T.prim_func
        def main(x: T.Tensor((m, n), "int32")):
            flat = T.reshape(x, shape)
            with T.Kernel(1, threads=32):
                for point in T.Parallel(*flat.shape, 1):
                    flat[point[:-1]] = 1

        return main

    m, n = T.dynamic("m, n")
    exact, rounded_up = kernel([n * m]), kernel([T.ceildiv(m * n, 4), 4])
    assert "tile.assert" not in exact.script()
    for func, shape in [(exact, (3, 5)), (rounded_up, (2, 6))]:
        launch(func, x := np.zeros(shape, np.int32))
        assert x.all()
    assert "a view of `x` is larger than it" in str(
        tw.check(rounded_up, np.zeros((3, 5), np.int32))
    )


def test_im2col(launch, ints):
    @T.prim_func
    def main(images: T.Tensor((2, 5, 6, 4), "float32"), out: T.Tensor((32, 48), "float32")):
        with T.Kernel(2, 3) as (row, column):
            tile = T.alloc_shared((16, 16), "float32")
            T.im2col(images, tile, row, column, 3, 2, 1, 1)
            T.copy(tile, out[row * 16, column * 16])

    images = ints((2, 5, 6, 4))
    padded = np.pad(images, ((0, 0), (1, 1), (1, 1), (0, 0)))
    patches = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (1, 2))[:, ::2, ::2]
    want = np.pad(patches.transpose(0, 1, 2, 4, 5, 3).reshape(18, 36), ((0, 14), (0, 12)))
    assert_array_equal(launch(main, images, out_idx=1), want)


def test_nested_parallel_loops_are_one_loop(launch):
    @T.prim_func
    def main(out: T.Tensor((4, 64), "int32")):
        with T.Kernel(1):
            tile = T.alloc_fragment((4, 64), "int32")
            for i in T.Parallel(4):
                first = i * 64
                for j in T.Parallel(64):
                    tile[i, j] = first + j
            T.copy(tile, out)

    kernel = tw.compile(main, out_idx=0)
    assert_array_equal(launch(kernel).ravel(), np.arange(256))
    assert kernel.layouts["tile"].registers == 2


def test_nested_parallel_loop_sees_what_the_outer_one_read(launch, ints):
    @T.prim_func
    def main(x: T.Tensor((4, 64), "float32")):
        with T.Kernel(1):
            for i in T.Parallel(4):
                first = x[i, 0]
                for j in T.Parallel(64):
                    x[i, j] -= first

    x = ints((4, 64)) + 5
    launch(main, got := x.copy())
    assert_array_equal(got, x - x[:, :1])


def test_parallel_loop_of_run_time_extents(launch):
    rows, columns = T.dynamic("rows, columns")

    @T.prim_func
    def main(x: T.Tensor((rows, columns), "int32")):
        with T.Kernel(1, threads=32):
            for i, j in T.Parallel(rows - 1, columns):
                x[i, j] += i * 1000 + j

    kernel = tw.compile(main)
    for shape in [(1, 5), (4, 300), (7, 1)]:
        launch(kernel, x := np.zeros(shape, np.int32))
        assert_array_equal(x[:-1], np.arange(shape[0] - 1)[:, None] * 1000 + np.arange(shape[1]))
        assert not x[-1].any()


@pytest.mark.parametrize(("domain", "group"), [((3, 8), 4), ((5, 7), 3), ((2, 3, 2), 8)])
def test_persistent_visits_each_point_once(launch, domain, group):
    @T.prim_func
    def main(visits: T.Tensor(domain, "int32")):
        with T.Kernel(4, threads=1) as worker:
            for point in T.Persistent(domain, 4, worker, group):
                visits[point] += 1

    launch(main, visits := np.zeros(domain, np.int32))
    assert (visits == 1).all()


@pytest.mark.parametrize("dtype", ["int32", "uint32", "int64", "float32", "float16"])
def test_atomics_on_elements(launch, dtype):
    @T.prim_func
    def main(x: T.Tensor(96, dtype), out: T.Tensor(3, dtype)):
        with T.Kernel(3, threads=64) as block:
            for i in T.Parallel(32):
                T.atomic_add(out[0], x[block * 32 + i])
                T.atomic_max(out[1], x[block * 32 + i])
                T.atomic_min(out[2], x[block * 32 + i])

    x = (np.arange(96) % 13 - 4).astype(dtype)
    launch(main, x, out := np.full(3, 2, dtype))
    assert_array_equal(out, [x.sum(dtype=dtype) + 2, x.max(), x.min()])


def test_atomic_result_is_computed_once(launch, ints):
    @T.prim_func
    def main(
        x: T.Tensor(300, "float32"), count: T.Tensor(1, "int32"), out: T.Tensor(300, "float32")
    ):
        with T.Kernel(1):
            for i in T.Parallel(300):
                if x[i] > 0:
                    slot = T.atomic_add(count[0], 1, return_prev=True)
                    if slot < 300:
                        out[slot] = x[i]

    launch(main, x := ints(300), count := np.zeros(1, np.int32), out := np.zeros(300, np.float32))
    assert_array_equal(np.sort(out[: count[0]]), np.sort(x[x > 0]))


def test_atomics_on_tiles(launch, ints):
    @T.prim_func
    def main(x: T.Tensor((3, 8, 16), "float32"), out: T.Tensor((3, 6, 16), "float32")):
        with T.Kernel(3) as block:
            tile = T.alloc_fragment((8, 16), "float32")
            T.copy(x[block, :, :], tile)
            T.atomic_add(out[0, 0, 0], tile)
            T.atomic_max(out[1, 0:8, :], tile)
            for i, j in T.Parallel(6, 4):
                T.atomic_addx4(out[2, i, j * 4], x[block, i, j * 4])

    launch(main, x := ints((3, 8, 16)), out := np.zeros((3, 6, 16), np.float32))
    assert_array_equal(out, [x.sum(0)[:6], x.max(0, initial=0)[:6], x.sum(0)[:6]])


def test_an_atomic_on_a_window_happens_once_and_on_an_element_in_each_thread(launch):
    @T.prim_func
    def main(counts: T.Tensor(2, "int32")):
        with T.Kernel(1, threads=64):
            T.atomic_add(counts[0:1], 1)
            T.atomic_add(counts[1], 1)

    launch(main, counts := np.zeros(2, np.int32))
    assert counts.tolist() == [1, 64]


def test_a_lock_from_compare_and_swap(launch):
    @T.prim_func
    def main(lock: T.Tensor(1, "int32"), total: T.Tensor(1, "int32")):
        with T.Kernel(4, threads=1) as block:
            while T.atomic_cas(lock[0], 0, 1, "acquire") != 0:
                pass
            total[0] += block
            T.atomic_store(lock[0], 0, "release")

    launch(main, np.zeros(1, np.int32), total := np.zeros(1, np.int32))
    assert total[0] == 6


@pytest.mark.gpu
@pytest.mark.parametrize("is_dynamic", [False, True])
def test_offsets_past_two_to_the_31(launch, is_dynamic):
    torch = pytest.importorskip("torch")
    shape = (2**16 + 64, 2**15)
    declared = T.dynamic("rows, columns") if is_dynamic else shape

    @T.prim_func
    def main(x: T.Tensor(declared, "int8")):
        with T.Kernel(1):
            tile = T.alloc_shared((32, 128), "int8")
            T.copy(x[2**16, 128], tile)
            T.copy(tile, x[2**16 + 32, 256])
            for i, j in T.Parallel(32, 128):
                x[2**16 + 32 + i, j] = x[2**16 + i, 128 + j] + 1

    x = torch.zeros(shape, dtype=torch.int8, device="cuda")
    x[2**16 : 2**16 + 32, 128:256] = source = torch.randint(
        1, 99, (32, 128), dtype=torch.int8
    ).cuda()
    launch(main, x)
    assert torch.equal(x[-32:, 256:384], source)
    assert torch.equal(x[-32:, :128], source + 1)
    assert not x[: 2**16].any()


def along_a_long_row(size):
    @T.prim_func
    def main(x: T.Tensor(size, "int8")):
        with T.Kernel(4) as block:
            for k in T.serial(4):
                for i in T.Parallel(128):
                    x[block * 2**29 + k * 2**28 + i] = block * 4 + k + 1

    return main


def test_indices_are_as_wide_as_the_longest_dimension_needs():
    for size, width in [(2**31 - 1, "i32"), (2**31, "i64")]:
        lines = along_a_long_row(size).script().splitlines()
        assert {line.split()[-1] for line in lines if "arith.muli" in line} == {width}


@pytest.mark.gpu
def test_one_dimension_longer_than_two_to_the_31(launch):
    torch = pytest.importorskip("torch")
    x = torch.zeros(2**31 + 2**28 + 64, dtype=torch.int8, device="cuda")
    launch(along_a_long_row(len(x)), x)
    assert x[2**31 :: 2**28].tolist() == [15, 16]


@pytest.mark.parametrize("target", ["sm_80", "sm_90a", "sm_100a"])
@pytest.mark.parametrize("allocate", [T.alloc_shared, T.alloc_fragment])
def test_a_float64_gemm_keeps_every_bit(launch, ints, target, allocate):
    @T.prim_func
    def product(
        a: T.Tensor((64, 32), "float64"),
        b: T.Tensor((24, 32), "float64"),
        c: T.Tensor((64, 24), "float64"),
    ):
        with T.Kernel(1):
            x, y = allocate((64, 16), "float64"), T.alloc_shared((24, 16), "float64")
            total = T.alloc_fragment((64, 24), "float64")
            for k in T.Pipelined(2, num_stages=2):
                T.copy(a[0, k * 16], x)
                T.copy(b[0, k * 16], y)
                T.gemm(x, y, total, transpose_B=True, clear_accum=k == 0)
            T.copy(total, c)

    a, b = ints((64, 32), np.float64) + 2**40, ints((24, 32), np.float64)
    assert_array_equal(launch(product, a, b, out_idx=-1, target=target), a @ b.T)
