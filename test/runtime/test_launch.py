"""The CUDA path. Tests that take `cupy` run against the fake driver and against a real one."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tilewright as tw
import tilewright.language as T
from tilewright import tables


def test_reused_plans_follow_addresses_scalars_and_shapes(cupy, axpy, ints):
    kernel, results = tw.compile(axpy, out_idx=-1), []
    for a, size in [(2.0, 300), (0.5, 300), (3, 300), (np.float32(-1), 8), (2.0, 300)]:
        x, y = ints(size), ints(size)
        results.append((kernel(a, cupy.asarray(x), cupy.asarray(y)), a * x + y))
    for out, expected in results:
        assert isinstance(out, cupy.ndarray)
        assert_array_equal(out.get(), expected)


def test_tensor_maps_follow_their_tensors(cupy, matmul, ints):
    kernel = tw.compile(matmul, out_idx=-1)
    assert "cp.async.bulk.tensor" in kernel.get_kernel_source()
    pairs = [(ints(m, 40, dtype="f2"), ints(40, 72, dtype="f2")) for m in (130, 130, 1)]
    moved = [list(map(cupy.asarray, pair)) for pair in pairs]
    for (a, b), on_device in [*zip(pairs, moved, strict=True)] * 2:
        assert_array_equal(kernel(*on_device).get(), a.astype("f4") @ b)
    assert len(kernel.variants) == 1


def test_a_misaligned_address_gets_its_own_variant_under_the_same_plan(cupy, axpy, ints):
    kernel, x = tw.compile(axpy, out_idx=-1), ints(516)
    moved = cupy.asarray(x)
    for start in (0, 1, 4, 3):
        part = slice(start, start + 512)
        assert_array_equal(kernel(1.0, moved[part], moved[:512]).get(), x[part] + x[:512])
    assert len(kernel.variants) == 2


def test_a_wrong_argument_is_caught_after_a_right_one(cupy, axpy, ints):
    kernel, x = tw.compile(axpy, out_idx=-1), cupy.asarray(ints(8))
    kernel(1.0, x, x)
    for args, message in [
        ((1.0, x, x[:4]), "its shape is"),
        ((1.0, x, ints(8)), "it is on the host, and `x` on GPU 0"),
        ((x, x, x), "must be a number"),
        ((1.0, x, 1.0), "must be an array"),
        ((1.0, x), "takes 3 arguments"),
    ]:
        with pytest.raises(tw.LaunchError, match=message):
            kernel(*args)


def test_an_integer_that_shapes_the_launch_is_part_of_its_plan(cupy):
    @T.prim_func
    def mark(count: T.int32, value: T.int32, out: T.Tensor((8,), "int32")):
        with T.Kernel(count, threads=1) as block:
            out[block] = value

    kernel, out = tw.compile(mark), cupy.asarray(np.zeros(8, np.int32))
    for count, value in [(6, 1), (6, 2), (3, 4), (0, 5)]:
        kernel(count, value, out)
    assert out.get().tolist() == [4, 4, 4, 2, 2, 2, 0, 0]
    with pytest.raises(tw.LaunchError, match="does not fit int32"):
        kernel(3, 2**31, out)


def test_a_returned_argument_is_the_one_that_was_passed(cupy, ints):
    @tw.jit
    def negate(x):
        x: T.Tensor((4,), "float32")
        old = T.empty((4,), "float32")
        with T.Kernel(1, threads=4):
            for i in T.Parallel(4):
                old[i] = x[i]
                x[i] = -x[i]
        return x, old

    for values in (ints(4), ints(4)):
        new, old = negate(x := cupy.asarray(values))
        assert new is x
        assert_array_equal([new.get(), old.get()], [-values, values])


def test_repeated_calls_of_a_jit_function_notice_every_change(cupy, ints, monkeypatch):
    offset = 0

    @tw.jit
    def affine(x, scale: T.float32, y, times=1):
        size = T.const("size")
        x: T.Tensor((size,), "float32")
        y: T.Tensor((size,), "float32")
        out = T.empty((size,), "float32")
        with T.Kernel(1, threads=32):
            for i in T.Parallel(size):
                out[i] = x[i] * scale * times + offset - y[i]
        return out

    def check_all():
        x, y = ints(8), ints(8)
        a, b = cupy.asarray(x), cupy.asarray(y)
        assert_array_equal(affine(a, 2.0, b).get(), 2 * x - y + offset)
        assert_array_equal(affine(b, 3.0, a).get(), 3 * y - x + offset)
        assert_array_equal(affine(a[:4], 2.0, b[4:]).get(), 2 * x[:4] - y[4:] + offset)
        assert_array_equal(affine(y=a, scale=2.0, x=b).get(), 2 * y - x + offset)
        assert_array_equal(affine(x=a, scale=2.0, y=b).get(), 2 * x - y + offset)
        assert_array_equal(affine(a, 2.0, b, times=5).get(), 10 * x - y + offset)

    check_all()
    with monkeypatch.context() as patch:
        patch.setattr(affine, "resolve", None)
        check_all()
    offset = 7
    check_all()
    with pytest.raises(tw.LaunchError, match="cannot take `y`"):
        affine(cupy.asarray(ints(8)), 2.0, ints(8))


def test_threads_share_a_kernel(cupy, axpy, ints, monkeypatch):
    monkeypatch.setattr(tables, "_REMEMBERED", 3)
    kernel, x = tw.compile(axpy, out_idx=-1), ints(64)
    moved = cupy.asarray(x)
    with ThreadPoolExecutor(4) as pool:
        outs = list(pool.map(lambda a: kernel(float(a), moved, moved), range(24)))
    assert_array_equal([out.get() for out in outs], np.arange(1, 25)[:, None] * x)


def test_host_arrays_go_to_the_gpu_and_back(cupy, axpy, ints):
    kernel, whole, y = tw.compile(axpy), ints(40), ints(20)
    expected = np.concatenate([whole[:20], 2 * whole[:20] + y])
    kernel(2.0, whole[:20], y, whole[20:])
    assert_array_equal(whole, expected)
    kernel(1.0, y, y, y)
    assert_array_equal(y, 2 * (expected[20:] - 2 * expected[:20]))


def test_a_host_view_with_gaps_changes_only_its_elements(cupy, ints):
    @T.prim_func
    def double(x: T.StridedTensor((4, 3), (8, 1), "float32")):
        with T.Kernel(1, threads=32):
            for i, j in T.Parallel(4, 3):
                x[i, j] *= 2

    whole = ints(4, 8)
    expected = whole * [1, 2, 2, 2, 1, 1, 1, 1]
    tw.compile(double)(whole[:, 1:4])
    assert_array_equal(whole, expected)


def test_device_arrays_can_be_simulated(cupy, axpy, ints, monkeypatch):
    kernel, x = tw.compile(axpy), ints(20)
    moved, out = cupy.asarray(x), cupy.asarray(0 * x)
    assert tw.check(kernel, 1.0, moved, moved, out).ok
    assert not out.get().any()
    monkeypatch.setenv("TILEWRIGHT_BACKEND", "sim")
    with tw.sim.recording() as reports:
        kernel(1.0, moved, moved, out)
    assert_array_equal(out.get(), 2 * x)
    assert len(reports) == 1


def test_a_later_launch_of_any_size_only_encodes_its_maps_and_starts(
    fake_driver, fake_cupy, matmul, ints
):
    kernel = tw.compile(matmul)
    a, c = fake_cupy.asarray(ints(64, 64, dtype="f2")), fake_cupy.asarray(ints(64, 64))
    kernel(a, fake_cupy.asarray(a.host), c)
    fake_driver.contexts.append(100)
    fake_driver.calls.clear()
    fake_cupy.state.stream = 7
    kernel.perform = None
    kernel(a[:40], fake_cupy.asarray(a.host), c[:40])
    maps = ["cuTensorMapEncodeTiled"] * 3
    assert fake_driver.calls == ["cuCtxGetCurrent", *maps, "cuLaunchKernelEx"]
    assert fake_driver.streams == [0, 7]


def test_a_launch_goes_to_the_arguments_gpu_and_no_other(fake_driver, fake_cupy, matmul, ints):
    kernel, a = tw.compile(matmul, out_idx=-1), ints(32, 32, dtype="f2")
    fake_cupy.cuda.Device(1)
    c = kernel(fake_cupy.asarray(a), fake_cupy.asarray(a))
    assert_array_equal(c.get(), a.astype("f4") @ a)
    assert [v.machine.architecture for v in kernel.variants] == ["sm_90a", "sm_86"]
    assert (c.device.id, fake_driver.retained, fake_driver.contexts) == (1, {1}, [0])


def test_arrays_on_two_gpus(fake_cupy, axpy, ints):
    x = fake_cupy.asarray(ints(4))
    fake_cupy.cuda.Device(1)
    with pytest.raises(tw.LaunchError, match="`y`: it is on GPU 1, and `x` on GPU 0"):
        tw.compile(axpy)(1.0, x, fake_cupy.asarray(ints(4)), x)


def test_a_target_that_the_gpu_cannot_run(fake_driver, fake_cupy, axpy, ints, monkeypatch):
    kernel, x = tw.compile(axpy, out_idx=-1, target="sm_100a"), ints(4)
    assert_array_equal(kernel(1.0, x, x), 2 * x)
    assert "cuLaunchKernelEx" not in fake_driver.calls
    refusal = r"GPU 0 \(Fake H100, sm_90\) cannot run sm_100a code"
    with pytest.raises(tw.LaunchError, match=refusal):
        kernel(1.0, fake_cupy.asarray(x), fake_cupy.asarray(x))
    monkeypatch.setenv("TILEWRIGHT_BACKEND", "cuda")
    with pytest.raises(tw.LaunchError, match=refusal):
        kernel(1.0, x, x)


def test_more_shared_memory_than_this_gpu_has(fake_cupy):
    @T.prim_func
    def large(x: T.Tensor((128, 256), "float32")):
        with T.Kernel(1, threads=256):
            tile = T.alloc_shared((128, 256), "float32")
            T.copy(x, tile)
            x[0, 0] = tile[1, 1]

    fake_cupy.cuda.Device(1)
    with pytest.raises(tw.LaunchError, match=r"needs 131072 bytes .* can have 101376"):
        tw.compile(large)(fake_cupy.empty((128, 256), "f4"))


def test_a_large_cluster_launches_if_the_gpu_can_hold_it(fake_driver, monkeypatch):
    def ranks(size):
        @T.prim_func
        def main(out: T.Tensor((size,), "int32")):
            with T.ClusterKernel(size, cluster_dims=size, threads=32) as block:
                out[block] = T.block_rank_in_cluster()

        return main

    out = np.zeros(12, np.int32)
    tw.compile(ranks(12))(out)
    assert out.tolist() == list(range(12))
    monkeypatch.setattr(type(fake_driver), "cuOccupancyMaxActiveClusters", lambda *_: (0, 0))
    with pytest.raises(tw.LaunchError, match=r"cannot hold a cluster of main_kernel: 16 blocks"):
        tw.compile(ranks(16))(np.zeros(16, np.int32))


def test_every_driver_failure_is_reported_and_changes_nothing(fake_driver, matmul, ints):
    a, c = ints(64, 64, dtype="f2"), np.zeros((64, 64), "f4")
    for name in [
        "cuMemAlloc",
        "cuMemcpyHtoD",
        "cuModuleLoadData",
        "cuModuleGetFunction",
        "cuFuncSetAttribute",
        "cuTensorMapEncodeTiled",
        "cuLaunchKernelEx",
        "cuStreamSynchronize",
    ]:
        fake_driver.failing = {name}
        with pytest.raises(tw.LaunchError, match="CUDA_ERROR_ILLEGAL_ADDRESS: an illegal memory"):
            tw.compile(matmul)(a, a, c)
        assert (c.any(), fake_driver.memory, fake_driver.contexts) == (False, {}, [0]), name
