"""What is written under `T.attr`, and TVM's spellings of shuffles."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tilewright as tw
import tilewright.language as T


@pytest.mark.parametrize("threads, axis", [((32, 4), 0), ((8, 12), 1), ((96, 1), 0), ((3, 32), 0)])
def test_a_reduction_over_threads(launch, threads, axis):
    shape = threads[::-1]

    @T.prim_func
    def main(x: T.Tensor(shape, "int32"), out: T.Tensor(shape, "int32")):
        with T.Kernel(1, threads=threads):
            index = T.get_thread_bindings()
            total = T.alloc_local(1, "int32")
            null = T.reinterpret(T.uint64(0), dtype="handle")
            with T.attr(T.comm_reducer(lambda a, b: a + b, [0]), "reduce_scope", null):
                T.evaluate(
                    T.tvm_thread_allreduce(1, x[index[1], index[0]], True, total[0], index[axis])
                )
            out[index[1], index[0]] = total[0]

    x = np.arange(np.prod(shape), dtype=np.int32).reshape(shape) ** 2
    expected = np.broadcast_to(x.sum(1 - axis, keepdims=True), shape)
    assert_array_equal(launch(main, x, out_idx=1), expected)


def test_rows_under_async_scope_are_copied_by_cp_async(launch):
    @T.prim_func
    def main(x: T.Tensor((32, 16), "float16"), out: T.Tensor((32, 16), "float16")):
        with T.Kernel(1, threads=32):
            me, rows = T.get_thread_binding(), T.alloc_shared((32, 16), "float16")
            row = T.alloc_local(1, "int32")
            row[0] = 31 - me
            with T.attr("default", "async_scope", 1):
                for k in T.vectorized(8):
                    rows[me, k] = x[31 - me, k]
                    rows[me, 8 + k] = x[row[0], 8 + k]
            T.ptx_commit_group()
            T.ptx_wait_group(0)
            T.sync_threads()
            T.copy(rows, out)

    kernel, x = tw.compile(main, out_idx=1), np.arange(512).astype(np.float16).reshape(32, 16)
    assert_array_equal(launch(kernel, x), x[::-1])
    assert kernel.get_kernel_source().count("cp.async.cg") == 2


def test_an_unknown_attribute_is_refused():
    with pytest.raises(tw.CompileError, match="async_scope or reduce_scope, not 'pragma'"):
        T.attr(0, "pragma", 1)


def test_shuffles_with_the_mask_first(launch):
    @T.prim_func
    def main(out: T.Tensor((4, 32), "int32")):
        with T.Kernel(1, threads=32):
            me, mask = T.get_thread_binding(), T.tvm_warp_activemask()
            T.buffer_store(out, T.tvm_warp_shuffle(mask, me, 3, 16, 32), [0, me])
            out[1, me] = T.tvm_warp_shuffle_up(mask, me, 1, 32, 32)
            out[2, me] = T.tvm_warp_shuffle_down(mask, me, 1, 32, 32)
            out[3, me] = T.tvm_warp_shuffle_xor(mask, T.Max(me, T.meta_var(0)), 1, 32, 32)

    at = np.arange(32)
    expected = [at // 16 * 16 + 3, np.maximum(at - 1, 0), np.minimum(at + 1, 31), at ^ 1]
    assert_array_equal(launch(main, out_idx=0), expected)


def test_a_context_manager_may_enter_names_in_a_table(launch):
    names = {}

    class Named:
        def __init__(self, name):
            self.name = name

        def __enter__(self):
            return names.setdefault(self.name, len(names))

        def __exit__(self, *error):
            pass

    @T.prim_func
    def main(out: T.Tensor((4, 2), "int32")):
        with T.Kernel(4, threads=1) as block:
            for k in T.serial(block + 1):
                with Named("first") as first, Named("second") as second:
                    out[block, first], out[block, second] = k, -k

    assert launch(main, out_idx=[0]).tolist() == [[n, -n] for n in range(4)]
