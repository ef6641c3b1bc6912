"""Sizes, grids and flat indices that 32 bits cannot hold."""

import math
import mmap

import numpy as np
import pytest

import tilewright as tw
import tilewright.language as T

BLOCK = 1024
ROWS, COLUMNS = 70_001, 65_536
n, rows, columns = T.dynamic("n, rows, columns")


@pytest.fixture(autouse=True)
def simulated(monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_BACKEND", "sim")


def vast(*shape, dtype=np.int8):
    """Zeros that take memory only where they are touched."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    return np.frombuffer(mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE), dtype).reshape(shape)


def run_blocks(function, blocks, *args):
    kernel = tw.compile(function)
    with tw.sim.recording(blocks=blocks) as reports:
        kernel(*args)
    assert not tw.sim.Report.merge(reports).findings
    return kernel.variant_for(*args)


def assert_numbered(function, y):
    """The blocks around each power of two, and the last, leave each element's number modulo 101."""
    last = (y.size - 1) // BLOCK
    blocks = [b for b in (0, 2**21 - 1, 2**21, 2**22) if b < last] + [last]
    run_blocks(function, blocks, y)
    for block in blocks:
        numbers = np.arange(block * BLOCK, min((block + 1) * BLOCK, y.size))
        np.testing.assert_array_equal(y.reshape(-1)[numbers], numbers % 101)


@pytest.mark.parametrize("size", [2**28 + 1, 2**31 - 3, 2**31 + 5, 2**32 + 2000])
def test_long_dimension(size):
    @T.prim_func
    def main(y: T.Tensor(n, "int8")):
        with T.Kernel(T.ceildiv(n, BLOCK)) as bx:
            for i in T.Parallel(BLOCK):
                if bx * BLOCK + i < n:
                    y[bx * BLOCK + i] = (bx * BLOCK + i) % 101

    assert_numbered(main, vast(size))


@pytest.mark.parametrize("shape", [(ROWS, COLUMNS), (rows, columns), (rows, COLUMNS)])
@pytest.mark.parametrize("way", ["divided", "subtracted", "view"])
def test_flat_index(shape, way):
    count = shape[0] * shape[1]

    @T.prim_func
    def main(y: T.Tensor(shape, "int8")):
        with T.Kernel(T.ceildiv(count, BLOCK)) as bx:
            for i in T.Parallel(BLOCK):
                flat = bx * BLOCK + i
                if way == "view":
                    T.reshape(y, count)[flat] = flat % 101
                elif way == "divided":
                    y[flat // shape[1], flat % shape[1]] = flat % 101
                elif flat < count:
                    row = flat // shape[1]
                    y[row, flat - row * shape[1]] = flat % 101

    assert_numbered(main, vast(ROWS, COLUMNS))


def test_view_with_smaller_elements():
    @T.prim_func
    def main(y: T.Tensor(n, "int32")):
        with T.Kernel(T.ceildiv(n, BLOCK // 4)) as bx:
            T.fill(T.view(y, dtype="int8")[bx * BLOCK : (bx + 1) * BLOCK], 1)

    run_blocks(main, [2**22 - 1], y := vast(2**30, dtype=np.int32))
    assert (y[-256:] == 0x01010101).all()


@pytest.mark.parametrize("loop", ["range", "run-time step", "down", "while", "break"])
def test_loop_across_a_long_dimension(loop):
    size, stride = 2**32 + 77, 2**28

    @T.prim_func
    def main(y: T.Tensor(n, "int8"), step: T.int32):
        with T.Kernel(1, threads=32):
            at = T.get_thread_binding()
            if loop == "while":
                while at < n:
                    y[at] += 1
                    at += stride
            elif loop == "down":
                for k in reversed(T.serial(at, n, stride)):
                    y[k] += 1
            else:
                for k in T.serial(at, n, step if loop == "run-time step" else stride):
                    if loop == "break" and y[k] == 9:
                        break
                    y[k] += 1

    run_blocks(main, None, y := vast(size), stride)
    assert y[31::stride].tolist() == [1] * 17


def test_loaded_row_of_a_flat_table():
    @T.prim_func
    def main(table: T.Tensor(n, "int8"), row: T.Tensor(1, "int32"), y: T.Tensor(128, "int8")):
        with T.Kernel(1):
            T.copy(table[row[0] * 128], y)

    table = vast(2**32 + 128)
    table[-128:] = np.arange(128)
    run_blocks(main, None, table, np.int32([2**25]), y := np.zeros(128, np.int8))
    assert y.tolist() == list(range(128))


def test_flat_index_from_scalar_arguments():
    @T.prim_func
    def main(y: T.Tensor(n, "int8"), height: T.int32, width: T.int32):
        with T.Kernel(height, threads=1) as row:
            if (row + 1) * width <= height * width:
                y[(row + 1) * width - 1] = 1

    run_blocks(main, [ROWS - 1], y := vast(ROWS * COLUMNS), ROWS, COLUMNS)
    assert y[-1] == 1


def test_count_of_elements_is_exact_and_hashes_still_wrap():
    @T.prim_func
    def main(x: T.Tensor((rows, columns), "int8"), y: T.Tensor(3, "int64")):
        with T.Kernel(rows, threads=1) as row:
            y[0] = rows * columns
            y[1] = (row * 1664525 + 1013904223) % 1000 + x[row, 0]
            flat = row * columns
            y[2] = T.int32(T.uint32(flat) * 2654435761) // 7 + x[flat // columns, 0]

    row = ROWS - 1
    run_blocks(main, [row], vast(ROWS, COLUMNS), y := np.zeros(3, np.int64))
    wrapped = np.array([row * 1664525 + 1013904223, row * COLUMNS * 2654435761 % 2**32])
    first, second = wrapped.astype(np.int32)
    assert y.tolist() == [ROWS * COLUMNS, first % 1000, second // 7]


def test_grid_over_more_pairs_than_32_bits_count():
    @T.prim_func
    def main(a: T.Tensor(rows, "int32"), b: T.Tensor(columns, "int32"), y: T.Tensor(1, "int32")):
        with T.Kernel(T.ceildiv(rows * columns, BLOCK), threads=1) as bx:
            pair = bx * BLOCK
            y[0] = a[pair // columns] + b[pair % columns]

    a, b, y = np.arange(ROWS, dtype=np.int32), np.ones(COLUMNS, np.int32), np.zeros(1, np.int32)
    run_blocks(main, [ROWS * COLUMNS // BLOCK - 1], a, b, y)
    assert y[0] == ROWS


@pytest.mark.parametrize("way", ["sum", "multiple", "scalars", "unguarded"])
def test_grid_over_more_points_than_any_tensor_has(way):
    @T.prim_func
    def main(
        a: T.Tensor(rows, "int8"), b: T.Tensor(n, "int8"), y: T.Tensor(2, "int32"), k: T.int32
    ):
        total = {"sum": rows + n, "scalars": k * 2}.get(way, 2 * n)
        with T.Kernel(T.ceildiv(total * (2 if way == "unguarded" else 1), BLOCK), threads=1) as bx:
            point = bx * BLOCK
            if way == "unguarded":
                y[0] = 1 + b[point]
            elif point >= n and point < total:
                y[0] = 1

    size = 3 * 2**29
    a, y = vast(size), np.zeros(2, np.int32)
    a[0] = 5
    run_blocks(main, [2**22 if way == "unguarded" else 2 * size // BLOCK - 1], a, a, y, size)
    assert y[0] == 1


def test_two_points_to_an_element():
    @T.prim_func
    def main(y: T.Tensor(n, "int8")):
        with T.Kernel(T.ceildiv(n, BLOCK // 2), threads=1) as bx:
            nibble = bx * BLOCK + BLOCK - 1
            if nibble < 2 * n:
                y[nibble // 2] = 1

    run_blocks(main, [3 * 2**20 - 1], y := vast(3 * 2**29))
    assert y[-1] == 1


def test_sizes_of_a_vast_tensor_in_a_kernel_that_does_not_touch_it():
    @T.prim_func
    def main(x: T.Tensor((rows, columns), "int8"), y: T.Tensor(4, "int64")):
        with T.Kernel(1, threads=1):
            y[0] = x[rows - 1, columns - 1]
        with T.Kernel(1, threads=1):
            y[1], y[2], y[3] = rows * columns, 2 * rows * columns, (rows - 1) * (columns + 1)

    run_blocks(main, None, vast(ROWS, COLUMNS), y := np.zeros(4, np.int64))
    assert y.tolist() == [0, ROWS * COLUMNS, 2 * ROWS * COLUMNS, (ROWS - 1) * (COLUMNS + 1)]


@pytest.mark.parametrize("way", ["load", "atomic", "shuffle", "fragment", "copied", "filled"])
@pytest.mark.parametrize("shape", [(rows, columns), (n,)])
def test_flat_index_that_is_handed_on(shape, way):
    @T.prim_func
    def main(y: T.Tensor(shape, "int8"), tile: T.Tensor(1, "int32")):
        with T.Kernel(1, threads=32):
            lane = T.get_thread_binding()
            held, shared = T.alloc_fragment(32, "int64"), T.alloc_shared(32, "int64")
            if way == "load":
                y[T.index_to_coordinates(tile[0] * BLOCK + lane, shape)] = 1
            elif way == "atomic":
                y[T.index_to_coordinates(T.atomic_max(tile[0], 0) * BLOCK + lane, shape)] = 1
            elif way == "shuffle":
                flat = T.shfl_xor(tile[0] * BLOCK + lane, 1)
                y[T.index_to_coordinates(flat, shape) if len(shape) > 1 else flat] = 1
            else:
                if way == "filled":
                    T.fill(held, tile[0] * BLOCK)
                else:
                    for i in T.Parallel(32):
                        held[i] = tile[0] * BLOCK
                T.copy(held, shared)
                for i in T.Parallel(32):
                    flat = (shared[i] if way == "copied" else held[i]) + i
                    y[T.index_to_coordinates(flat, shape) if len(shape) > 1 else flat] = 1

    y = vast(ROWS * COLUMNS)
    run_blocks(main, None, y.reshape(ROWS, COLUMNS) if len(shape) > 1 else y, np.int32([2**22]))
    assert y[2**32 : 2**32 + 32].all()


def test_hash_that_a_size_of_a_vast_tensor_bounds_wraps():
    @T.prim_func
    def main(x: T.Tensor((rows, columns), "int8"), y: T.Tensor(1, "int32")):
        with T.Kernel(rows, threads=1) as row:
            bucket = row * 1664525 % rows
            if bucket < rows:
                y[0] = bucket + 1 + x[row, 0]

    run_blocks(main, [ROWS - 1], vast(ROWS, COLUMNS), y := np.zeros(1, np.int32))
    assert y == np.int32([ROWS - 1]) * 1664525 % ROWS + 1


def test_hash_of_a_loaded_key_into_a_vast_table_wraps():
    @T.prim_func
    def main(y: T.Tensor((rows, columns), "int8"), key: T.Tensor(1, "int32")):
        with T.Kernel(1, threads=1):
            y[(key[0] * 1664525 >> 3) % rows, 0] = 1

    run_blocks(main, None, y := vast(ROWS, COLUMNS), key := np.int32([987654]))
    assert y[(key * 1664525 >> 3) % ROWS, 0] == 1


def test_only_a_call_beyond_the_limits_gets_another_variant():
    @T.prim_func
    def main(x: T.Tensor(n, "int8"), y: T.Tensor(1, "int32")):
        with T.Kernel(T.ceildiv(n, 256), threads=1) as bx:
            y[0] = T.if_then_else(n * 4 < 0, 1, 0) + T.if_then_else(bx * 2048 < 0, 2, 0)

    y, kernel = np.zeros(1, np.int32), tw.compile(main)
    assert kernel.variant_for(vast(2**28), y) is kernel.variants[0]
    run_blocks(main, [2**20], vast(2**29), y)
    assert y[0] == 3


def test_size_that_is_a_negative_stride():
    step = T.dynamic("step")

    @T.prim_func
    def main(x: T.StridedTensor(4, step, "int32"), y: T.Tensor(1, "int32")):
        with T.Kernel(1, threads=1):
            y[0] = x[1] if step < 0 else -1

    run_blocks(main, None, np.arange(4, dtype=np.int32)[::-1], y := np.zeros(1, np.int32))
    assert y[0] == 2


def test_tiles_of_a_vast_matrix_keep_tma():
    @T.prim_func
    def main(x: T.Tensor((rows, columns), "int8"), y: T.Tensor((64, 128), "int8")):
        with T.Kernel(T.ceildiv(rows, 64)) as bx:
            tile = T.alloc_shared((64, 128), "int8")
            for k in T.Pipelined(2, num_stages=2):
                T.copy(x[bx * 64, k * 128], tile)
                T.copy(tile, y)

    kernel = tw.compile(main, target="sm_90a")
    variant = kernel.variant_for(vast(ROWS, COLUMNS), np.zeros((64, 128), np.int8))
    assert "cp.async.bulk.tensor" in variant.ptx


def test_explicit_tma_beyond_its_coordinates_names_the_tensor():
    @T.prim_func
    def main(y: T.Tensor(n, "int8")):
        with T.Kernel(T.ceildiv(n, 256)) as bx:
            tile = T.alloc_shared(256, "int8")
            T.fill(tile, 1)
            T.tma_copy(tile, y[bx * 256])
            T.tma_store_wait(0)

    with pytest.raises(tw.LaunchError, match="`y`: its 4294967296 elements need indices of 64"):
        tw.compile(main, target="sm_90a").variant_for(vast(2**32))


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(2**31 + 5,), (ROWS, COLUMNS)])
def test_every_element_on_a_gpu(shape, monkeypatch):
    torch = pytest.importorskip("torch")
    monkeypatch.setenv("TILEWRIGHT_BACKEND", "cuda")
    sizes = (rows, columns)[: len(shape)]

    @T.prim_func
    def main(y: T.Tensor(sizes, "int8")):
        with T.Kernel(T.ceildiv(math.prod(sizes), BLOCK)) as bx:
            for i in T.Parallel(BLOCK):
                if bx * BLOCK + i < math.prod(sizes):
                    y[T.index_to_coordinates(bx * BLOCK + i, sizes)] += 1

    tw.compile(main)(y := torch.zeros(shape, dtype=torch.int8, device="cuda"))
    assert (y.min().item(), y.max().item()) == (1, 1)
