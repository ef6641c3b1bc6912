"""Ways of writing that released TileLang packages rely on."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tilewright as tw
import tilewright.language as T


def test_if_then_else_as_regions(launch):
    def plain_python(out, me):
        with T.If(me % 3 == 0):
            with T.Then():
                out[0, me] = 1
            with T.Else():
                out[0, me] = 2

    @T.prim_func
    def main(out: T.Tensor((2, 32), "int32")):
        with T.Kernel(1, threads=32):
            me, number = T.get_thread_binding(), 5
            plain_python(out, me)
            with T.If(me < 4), T.Then():
                number = me
            out[1, me] = number

    at = np.arange(32)
    assert_array_equal(launch(main, out_idx=0), [2 - (at % 3 == 0), np.where(at < 4, at, 5)])


def test_thread_return_ends_the_thread_from_a_macro(launch):
    @T.macro
    def stop_at(k, me):
        if k == me:
            T.thread_return()

    @T.prim_func
    def main(out: T.Tensor(32, "int32")):
        with T.Kernel(1, threads=32):
            me = T.get_thread_binding()
            for k in range(8):
                stop_at(k, me)
                out[me] += 1
            out[me] += 100

    launch(main, out := np.zeros(32, np.int32))
    assert out.tolist() == [*range(8), *[108] * 24]


def test_thread_return_in_plain_python_is_refused():
    with pytest.raises(tw.CompileError, match="statement of its own"), T.Builder(), T.Kernel(1):
        T.thread_return()


def test_grid_counts_with_the_last_index_fastest(launch):
    @T.prim_func
    def main(rows: T.int32, out: T.Tensor((3, 4), "int32")):
        with T.Kernel(1, threads=1):
            count = 0
            for i, j in T.grid(rows, 4):
                out[i, j] = count = count + 1

    launch(main, 2, out := np.zeros((3, 4), np.int32))
    assert out.ravel().tolist() == [*range(1, 9), 0, 0, 0, 0]


def test_matches_and_votes_of_the_block(launch):
    @T.prim_func
    def main(out: T.Tensor((7, 80), "int64")):
        with T.Kernel(1, threads=80):
            me = T.get_thread_binding()
            out[0, me] = T.activemask()
            out[1, me] = T.match_any_sync(T.float32(me // 4))
            out[2, me] = T.match_all_sync(T.int64(me < 40))
            out[3, me] = T.syncthreads_count(me % 3 == 0)
            out[4, me] = T.syncthreads_or(me == 79)
            out[5, me] = T.syncthreads_and(me < 79)
            out[6, me] = T.syncthreads_and(me < 80)

    at = np.arange(80)
    lanes = np.where(at < 64, 2**32 - 1, 2**16 - 1)
    rows = [lanes, 15 << at % 32 // 4 * 4, lanes * (at // 32 != 1), 27, 1, 0, 1]
    assert_array_equal(launch(main, out_idx=0), np.broadcast_arrays(*rows))


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_nextafter(apply, dtype):
    values = np.array([0, -0.0, 1, -1, 1e-7, np.finfo(dtype).max, np.inf, -np.inf, np.nan], dtype)
    x, y = (each.ravel() for each in np.meshgrid(values, values))
    with np.errstate(over="ignore"):
        assert_array_equal(apply(T.nextafter, x, y), np.nextafter(x, y))


def test_paired_atomics_give_what_was_there(launch):
    @T.prim_func
    def main(total: T.Tensor(8, "float32"), x: T.Tensor(8, "float32")):
        with T.Kernel(1, threads=2):
            first = T.get_thread_binding() * 4
            old = T.atomic_addx4(total[first], x[first], return_prev=True)
            for k in range(4):
                x[first + k] = old[k]

    launch(main, total := np.arange(8, dtype=np.float32), x := np.ones(8, np.float32))
    assert (total.tolist(), x.tolist()) == ([*range(1, 9)], [*range(8)])


def test_a_thread_reads_what_the_layout_let_it_copy_with_no_barrier(launch):
    rows = T.Fragment((32, 16), lambda i, j: (i, j))

    @T.prim_func
    def main(x: T.Tensor((32, 16), "float32"), out: T.Tensor(32, "float32")):
        with T.Kernel(1, threads=32):
            me, held = T.get_thread_binding(), T.alloc_shared((32, 16), "float32")
            T.async_copy(x, held, loop_layout=rows)
            T.ptx_wait_group(0)
            out[me] = held[me, 0] + held[me, 15]

    x = np.arange(512, dtype=np.float32).reshape(32, 16)
    configs = {tw.PassConfigKey.TL_DISABLE_THREAD_STORAGE_SYNC: True}
    assert_array_equal(launch(main, x, out_idx=1, pass_configs=configs), x[:, 0] + x[:, 15])


@pytest.mark.parametrize("count, expected", [(1, [-1, 7, 7]), (2, [1, 0, 7]), (3, [1, 0, 7])])
def test_a_run_time_extent_opposite_one_element(launch, count, expected):
    @T.prim_func
    def main(n: T.int32, x: T.Tensor(3, "int32"), out: T.Tensor(3, "int32")):
        with T.Kernel(1, threads=32):
            held = T.alloc_fragment(1, "int32")
            T.fill(held, -1)
            T.copy(x[1:n], held)
            T.copy(held, out[0:1])
            T.clear(held)
            T.copy(held, out[1:n])

    launch(main, count, np.arange(3, dtype=np.int32), out := np.full(3, 7, np.int32))
    assert out.tolist() == expected


def test_a_tensor_gives_its_name_to_a_number_and_a_local_buffer_takes_any_layout(launch):
    @T.prim_func
    def main(gain: T.Tensor(32, "float32"), out: T.Tensor(32, "float32")):
        with T.Kernel(1, threads=32):
            own = T.alloc_local(1, "float32")
            T.annotate_layout({own: T.Fragment(1, forward_thread_fn=lambda i: i)})
            own[0] = gain[T.get_thread_binding()]
            if own[0] >= 0:
                gain = own[0] + 1
                out[T.get_thread_binding()] = gain * gain

    assert_array_equal(launch(main, x := np.arange(32, dtype=np.float32), out_idx=1), (x + 1) ** 2)


def test_further_keywords_are_compiled_in(launch):
    @tw.jit
    def shifted(x, **options):
        x: T.Tensor(4, "int32")
        with T.Kernel(1, threads=32):
            for i in T.Parallel(4):
                x[i] += options.get("by", 1)

    x = np.zeros(4, np.int32)
    for options in ({}, {"by": 10}, {"by": 100}, {"by": 10}):
        shifted(x, **options)
    assert x.tolist() == [121] * 4


def test_a_fragment_derived_from_another(launch):
    quad = T.Fragment((2, 4), lambda i, j: (i * 2 + j // 2, j % 2))
    derived = quad.repeat([2, 4], True, lower_dim_first=False).repeat([1, 2]).replicate(2)

    def place(i, j, copy):
        return i % 2 * 2 + j % 4 // 2 + (
            i // 2 + j % 16 // 4 * 2
        ) * 4 + copy * 32, j % 2 + j // 16 * 2

    assert derived.is_equal(T.Fragment((4, 32), place, replicate=2)) and not derived.is_equal(quad)

    @T.prim_func
    def main(out: T.Tensor((4, 32), "int32")):
        with T.Kernel(1, threads=64):
            for i, j in T.Parallel(4, 32, loop_layout=derived):
                out[i, j] = T.get_thread_binding()

    assert_array_equal(launch(main, out_idx=0), place(*np.indices((4, 32)), 0)[0])


def test_typed_constants_are_computed_outside_any_kernel():
    assert float(T.max_value(T.float4_e2m1fn) * 2**-126) == 6 * 2**-126
    assert float(T.float32(1) / 3 + T.float16(0.1)) == np.float32(1) / 3 + np.float16(0.1)


def test_what_one_role_leaves_in_a_local_buffer_says_nothing_of_another(launch):
    @T.prim_func
    def main(
        rows: T.Tensor(1, "int32"), x: T.Tensor((2, 128), "int32"), y: T.Tensor((2, 128), "int32")
    ):
        with T.Kernel(1, threads=256):
            me, own = T.get_thread_binding(), T.alloc_local(2, "int32")
            with T.ws(0):
                own[0] = me
                y[0, me] = own[0]
            with T.ws(1):
                own[0] = rows[0]
                T.copy(x[own[0], :], y[1, :])

    x = np.arange(256, dtype=np.int32).reshape(2, 128)
    assert_array_equal(launch(main, np.int32([1]), x, out_idx=2), x)


def test_a_flag_that_a_parallel_loop_sets_can_guard_another(launch):
    @T.prim_func
    def main(
        scale: T.Tensor((3, 64), "int32"),
        x: T.Tensor((3, 64, 8), "int32"),
        ran: T.Tensor(3, "int32"),
    ):
        with T.Kernel(3) as block:
            moved, are_small = T.alloc_var("int32"), T.alloc_local(1, "bool")
            are_small[0] = True
            for i in T.Parallel(64):
                are_small[0] = are_small[0] and scale[block, i] < 5
                if scale[block, i] != 1:
                    moved = 7
            if moved == 7:
                for i, j in T.Parallel(64, 8):
                    x[block, i, j] *= scale[block, i] if are_small[0] else -1
            ran[block] = moved

    scale, x = np.ones((3, 64), np.int32), np.ones((3, 64, 8), np.int32)
    scale[1, 50], scale[2, 3] = 2, 9
    assert launch(main, scale, x, out_idx=2).tolist() == [0, 7, 7]
    assert_array_equal(x[..., 5], [scale[0], scale[1], [-1] * 64])


def test_the_halves_of_a_fragment_meet_in_registers(launch):
    @T.prim_func
    def main(x: T.Tensor((64, 256), "float32"), y: T.Tensor((64, 128), "float32")):
        with T.Kernel(1):
            both, upper = (
                T.alloc_fragment((64, 256), "float32"),
                T.alloc_fragment((64, 128), "float32"),
            )
            T.copy(x, both)
            T.copy(both[:, 128:], upper)
            for i, j in T.Parallel(64, 128):
                y[i, j] = both[i, j] - upper[i, j]

    kernel, x = (
        tw.compile(main, out_idx=1),
        np.arange(2**14, dtype=np.float32).reshape(64, 256) % 97,
    )
    assert_array_equal(launch(kernel, x), x[:, :128] - x[:, 128:])
    assert kernel.resources.shared_bytes == 0


def test_a_loop_that_fills_a_column_in_each_trip_stays_a_loop(launch):
    @T.prim_func
    def main(x: T.Tensor((16, 8, 32), "int32"), y: T.Tensor((16, 8), "int32")):
        with T.Kernel(1):
            rows, best = T.alloc_fragment((16, 32), "int32"), T.alloc_fragment(16, "int32")
            columns = T.alloc_fragment((16, 8), "int32")
            for k in range(8):
                T.copy(x[:, k, :], rows)
                T.reduce_max(rows, best, dim=1)
                for i in T.Parallel(16):
                    columns[i, k] = best[i]
            T.copy(columns, y)

    kernel, x = tw.compile(main, out_idx=1), np.arange(4096, dtype=np.int32).reshape(16, 8, 32) % 97
    assert_array_equal(launch(kernel, x), x.max(2))
    assert kernel.resources.shared_bytes == 0
    assert "part of" not in str(kernel.explain())


def test_a_tensor_gives_its_name_to_a_number_that_only_a_macro_takes(launch):
    @T.macro
    def put(target, value):
        target[0] = value

    @T.prim_func
    def main(scale: T.Tensor(1, "int32"), out: T.Tensor(1, "int32")):
        with T.Kernel(1, threads=1):
            scale = scale[0] + 1
            put(out, scale)

    assert_array_equal(launch(main, np.int32([4]), out_idx=1), [5])


def test_a_number_hides_a_tensor_only_in_its_branch(launch):
    @T.prim_func
    def main(scale: T.Tensor(4, "int32"), out: T.Tensor(4, "int32")):
        with T.Kernel(1, threads=1):
            for k in T.serial(4):
                out[k] = scale[k]
                if k > 1:
                    scale = out[k] + 1
                    out[k] = scale * scale

    assert_array_equal(launch(main, np.int32([1, 2, 3, 4]), out_idx=1), [1, 2, 16, 25])
