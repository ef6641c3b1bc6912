"""Source that TileLang also takes gives the value that it gives there."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tilewright as tw
import tilewright.language as T

SHAPE = (2, 8, 3, 16)
WINDOWS = {
    "inner_integer": (np.s_[1, 2:6, 1, :], (0, 4, 2, 0), np.s_[0, 4:8, 2, :]),
    "column": (np.s_[1, :, 2, 5], (0, 0, 1, 7), np.s_[0, :, 1, 7]),
    "outer_axes": (np.s_[:, 3, :, 9], (0, 1, 0, 2), np.s_[:, 1, :, 2]),
    "implied_slice": (np.s_[1, 2:6, 1], (0, 4, 2, 0), np.s_[0, 4:8, 2]),
    "last_axes": (np.s_[0, 1, :, 0:8], (1, 2, 0, 8), np.s_[1, 2, :, 8:16]),
}


def numbered(shape):
    return np.arange(1, 1 + np.prod(shape), dtype=np.float32).reshape(shape)


def on(launch, statement, x, y, threads=32):
    """Runs a statement of two tensors, and gives the second."""
    with T.Builder("statement") as builder:
        tensors = builder.tensor("x", x.shape, x.dtype), builder.tensor("y", y.shape, y.dtype)
        with T.Kernel(1, threads=threads):
            statement(*tensors)
    launch(builder.finish(), x, y)
    return y


def in_shared(x):
    tile = T.alloc_shared(x.shape, x.dtype)
    T.copy(x, tile)
    return tile


@pytest.mark.parametrize("name", WINDOWS)
def test_an_element_is_read_along_the_axes_of_the_slice(launch, name):
    window, element, meant = WINDOWS[name]
    x, want = numbered(SHAPE), np.zeros(SHAPE, np.float32)
    want[window] = x[meant]
    assert_array_equal(on(launch, lambda x, y: T.copy(x[element], y[window]), x, 0 * x), want)


@pytest.mark.parametrize("move", [lambda a, b: T.copy(b, a), T.atomic_add, T.atomic_max])
@pytest.mark.parametrize("name", ["inner_integer", "column"])
def test_an_element_is_written_along_the_axes_of_the_slice(launch, name, move):
    window, element, meant = WINDOWS[name]
    x, want = numbered(SHAPE), np.zeros(SHAPE, np.float32)
    want[meant] = x[window]
    assert_array_equal(on(launch, lambda x, y: move(y[element], x[window]), x, 0 * x), want)


def test_an_asynchronous_copy_pairs_windows_alike(launch):
    def statement(x, y):
        tile = T.alloc_shared((4, 2, 16), "float32")
        T.async_copy(x[1, 4, 2, 0], tile[:, 1, :])
        T.ptx_wait_group(0)
        T.sync_threads()
        T.copy(tile[:, 1, :], y)

    x = numbered(SHAPE)
    assert_array_equal(on(launch, statement, x, np.zeros((4, 16), np.float32)), x[1, 4:8, 2])


def test_an_element_of_fewer_dimensions_runs_along_its_last(launch):
    x = numbered((8, 32))
    y = on(launch, lambda x, y: T.copy(x[4, 8], y[1, 0:4, 2, :]), x, np.zeros(SHAPE, np.float32))
    assert_array_equal(y[1, 0:4, 2], x[4:8, 8:24])


def test_an_element_of_a_window_stays_in_that_window(launch):
    x = numbered(SHAPE)
    y = on(launch, lambda x, y: T.copy(x[1, :, 2, :][4, 0], y), x, np.zeros((4, 16), np.float32))
    assert_array_equal(y, x[1, 4:8, 2])


def test_a_column_that_an_element_has_no_room_for_is_refused(launch):
    def statement(x, y):
        T.copy(x[:, 3], T.alloc_shared((2, 16), "float32")[1, 0])

    with pytest.raises(tw.CompileError, match=r"(?s)16x1 does not fit.*write a slice"):
        on(launch, statement, numbered((16, 16)), numbered(1))


@pytest.mark.parametrize(
    ("shape", "window", "dim", "axis"),
    [
        ((4, 8), np.s_[1, :], 1, 0),
        ((4, 8), np.s_[1, :], -1, 0),
        ((4, 8), np.s_[1, :], 0, None),
        ((4, 8), np.s_[:, 2], 0, 0),
        ((4, 8), np.s_[:, 2], -1, None),
        ((4, 8), 1, 0, 0),
        ((2, 4, 4), np.s_[1, :, :], 0, 0),
        ((2, 4, 4), np.s_[1, :, :], 2, 1),
        ((2, 4, 4), 1, 1, 1),
    ],
)
def test_the_axis_of_a_scan_of_a_window(launch, shape, window, dim, axis):
    def statement(x, y):
        tile = in_shared(x)
        T.cumsum(tile[window], dim=dim)
        T.copy(tile, y)

    x, want = numbered(shape), numbered(shape)
    if axis is not None:
        want[window] = x[window].cumsum(axis)
    assert_array_equal(on(launch, statement, x, 0 * x), want)


def test_a_scan_from_an_element_counts_the_axes_of_its_destination(launch):
    x = numbered((4, 8))
    y = on(launch, lambda x, y: T.cumsum(x[0, 5], y[:, 2], dim=0), x, 0 * x)
    assert_array_equal(y[:, 2], x[:, 5].cumsum())


def test_a_scan_along_either_of_two_axes_is_refused(launch):
    x = numbered((2, 4, 4))
    with pytest.raises(tw.CompileError, match=r"dim=1 is axis 1 of `x` .* but axis 2"):
        on(launch, lambda x, y: T.cumsum(x[1, :, :], y[1, :, :], dim=1), x, 0 * x)


@pytest.mark.parametrize(
    ("window", "dim", "result", "axis"),
    [
        (np.s_[1, :, :], 1, (1, 8), 0),
        (np.s_[1, :, :], 1, (1, 1, 8), 0),
        (np.s_[1, :, :], 2, (1, 8), 1),
        (np.s_[1, :, :], 2, (8,), 1),
        (np.s_[:, 3, :], -1, (2, 1), 1),
        (np.s_[1, :, :], 0, (8, 8), ()),
        (np.s_[1, :, :], 1, (8,), 1),
        (np.s_[1, 2, :], 0, (1,), 0),
    ],
)
def test_the_axis_of_a_reduction_of_a_window(launch, window, dim, result, axis):
    x, y = numbered((2, 8, 8)), np.zeros(result, np.float32)
    on(launch, lambda x, y: T.reduce_sum(in_shared(x)[window], y, dim=dim), x, y)
    assert_array_equal(y, x[window].sum(axis).reshape(result))


@pytest.mark.parametrize("keeps", [False, True])
def test_a_reduction_reads_its_annotations(launch, keeps):
    x, annotations = np.array([1, np.nan, 3], np.float16), {"nan_propagate": keeps}
    y = on(launch, lambda x, y: T.reduce(x, y, "max", 0, True, 1, annotations), x, x[:1].copy())
    assert_array_equal(y, [np.nan if keeps else 3])


@pytest.mark.parametrize(
    ("source", "target", "swaps"),
    [
        (np.s_[:, :, :], np.s_[:, :, :], True),
        (np.s_[1, :, :], np.s_[2, :, :], True),
        (np.s_[:, 1, :], np.s_[:, 2, :], True),
        (np.s_[:, :, 1], np.s_[:, 2, :], False),
    ],
)
def test_a_transpose_swaps_the_last_two_axes(launch, source, target, swaps):
    x, want = numbered((4, 4, 4)), np.zeros((4, 4, 4), np.float32)
    want[target] = x[source].swapaxes(-1, -2) if swaps else x[source]
    assert_array_equal(on(launch, lambda x, y: T.transpose(x[source], y[target]), x, 0 * x), want)


def test_float8_e5m2_has_an_infinity(launch):
    def statement(x, y):
        x[0] = T.infinity("float8_e5m2")
        y[0], y[1] = T.infinity("float8_e5m2"), x[0]

    x, y = np.zeros(1, T.float8_e5m2.numpy), np.zeros(2, np.float32)
    assert_array_equal(on(launch, statement, x, y, threads=1), [np.inf, np.inf])


def test_the_count_of_64_bits_has_64_bits(launch):
    def statement(x, y):
        y[0] = T.popcount(x[0]) << 40

    x = np.array([0b1011 << 50], np.uint64)
    assert_array_equal(on(launch, statement, x, 0 * x), [3 << 40])


def test_persistent_deals_out_a_short_last_group_as_a_full_one(launch):
    @T.prim_func
    def main(owner: T.Tensor((3, 6), "int32")):
        with T.Kernel(5, threads=1) as worker:
            for i, j in T.Persistent((3, 6), 5, worker, 4, num_stages=2):
                owner[i, j] = worker

    launch(main, owner := np.full((3, 6), -1, np.int32))
    row, column = np.indices((3, 6))
    assert_array_equal(owner, (column // 4 * 12 + row * 4 + column % 4) % 5)
