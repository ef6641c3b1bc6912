"""Launches that may run at the same time never share the counters and sums of a walk."""

import numpy as np
import pytest

import tilewright as tw
import tilewright.language as T

SIDE, DEPTH = 128, 64


@pytest.fixture(params=[("stream_k", 640, 8192), ("dynamic", 4096, 256)], ids=lambda p: p[0])
def case(request):
    torch = pytest.importorskip("torch")
    policy, n, k = request.param

    @T.prim_func
    def main(a: T.Tensor((n, k), "float16"), c: T.Tensor((n, n), "float32")):
        with T.Kernel(n // SIDE, n // SIDE, threads=256) as (x, y):
            left, right = (T.alloc_shared((SIDE, DEPTH), "float16") for _ in range(2))
            acc = T.alloc_fragment((SIDE, SIDE), "float32")
            T.clear(acc)
            for step in T.Pipelined(k // DEPTH, num_stages=3):
                T.copy(a[x * SIDE, step * DEPTH], left)
                T.copy(a[y * SIDE, step * DEPTH], right)
                T.gemm(left, right, acc, transpose_B=True)
            T.copy(acc, c[x * SIDE, y * SIDE])

    kernel = tw.compile(main, out_idx=[-1], pass_configs={"tw.grid_policy": policy})
    inputs = torch.randn(4, n, k, device="cuda", dtype=torch.float16)
    expected = [kernel(a) for a in inputs]
    torch.testing.assert_close(
        expected[0], inputs[0].float() @ inputs[0].float().T, atol=0.1, rtol=1e-3
    )
    return torch, kernel, inputs, expected


@pytest.mark.gpu
def test_streams_give_the_same_bits_side_by_side(case):
    torch, kernel, inputs, expected = case
    streams, results = [torch.cuda.Stream() for _ in inputs], []
    torch.cuda.synchronize()
    for _ in range(20):
        for stream, a in zip(streams, inputs, strict=True):
            with torch.cuda.stream(stream):
                results.append(kernel(a))
    torch.cuda.synchronize()
    assert all(map(torch.equal, results, expected * 20))


@pytest.mark.gpu
def test_graphs_of_one_stream_replay_beside_each_other_and_beside_it(case):
    torch, kernel, inputs, expected = case
    origin, *streams = (torch.cuda.Stream() for _ in inputs)
    graphs, outputs = [torch.cuda.CUDAGraph() for _ in streams], []
    for graph, a in zip(graphs, inputs, strict=False):
        with torch.cuda.graph(graph, stream=origin):
            kernel(a)
            outputs.append(kernel(a))
    for _ in range(20):
        for stream, graph, output in zip(streams, graphs, outputs, strict=True):
            with torch.cuda.stream(stream):
                output.zero_()
                graph.replay()
        with torch.cuda.stream(origin):
            direct = kernel(inputs[-1])
        torch.cuda.synchronize()
        assert all(map(torch.equal, [*outputs, direct], expected))


def test_each_stream_and_each_capture_has_its_own_counters(
    fake_driver, fake_cupy, ints, monkeypatch
):
    fake, seen = type(fake_driver), []
    usual = fake._argument
    monkeypatch.setattr(fake, "_argument", lambda *args: seen.append(usual(*args)) or seen[-1])

    @T.prim_func
    def main(x: T.Tensor((3, 2, 128), "float32"), y: T.Tensor((3, 2, 128), "float32")):
        with T.Kernel(3, threads=128) as block:
            row = T.alloc_shared((128,), "float32")
            for step in T.Pipelined(2, num_stages=2):
                T.copy(x[block, step, :], row)
                for i in T.Parallel(128):
                    y[block, step, i] = row[i] + 1

    kernel = tw.compile(main, pass_configs={"tw.grid_policy": "dynamic"})
    x, y = (fake_cupy.asarray(ints(3, 2, 128)) for _ in range(2))

    def counter(stream, capture=0):
        fake_cupy.state.stream, fake_driver.captures[stream], y.host[...] = stream, capture, 0
        seen.clear()
        kernel(x, y)
        np.testing.assert_array_equal(y.host, x.host + 1)
        (memory,) = (arg for arg in seen if getattr(arg, "size", 0) > x.host.nbytes)
        assert not memory.any()
        return memory.ctypes.data

    first = counter(7)
    assert len({first, counter(8), counter(7, capture=1), counter(7, capture=2)}) == 4
    assert counter(7) == first and fake_driver.calls.count("cuMemsetD8Async") == 1
